"""Generators of synthetic matrices, each of which resembles a kind of real data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .cases import Case

Generator = np.random.Generator


def _generate_normal(case: Case, rng: Generator) -> np.ndarray:
    shape = (case.columns, case.rows) if case.layout == "F" else (case.rows, case.columns)
    X = rng.standard_normal(shape, np.dtype(case.precision))
    X = X.T if case.layout == "F" else X
    if case.source == "correlated":
        X += rng.standard_normal((case.rows, 5)) @ rng.standard_normal((5, case.columns))
        X *= 10 ** rng.uniform(-1, 1, case.columns)
    return (X * 20).astype(np.int8) if case.variant == "int8-data" else X


def _generate_counts(case: Case, rng: Generator) -> np.ndarray:
    """Return Poisson counts whose column means range from 0.1 to 100."""
    means = np.geomspace(0.1, 100, case.columns)
    return rng.poisson(means, (case.rows, case.columns)).astype(case.precision)


def _generate_genotypes(case: Case, rng: Generator) -> np.ndarray:
    frequencies = rng.uniform(0.02, 0.5, case.columns)
    return rng.binomial(2, frequencies, (case.rows, case.columns)).astype(case.precision)


def _generate_pixels(case: Case, rng: Generator) -> np.ndarray:
    """Return intensities from 0 to 255, mostly zero in the outer columns, like scanned digits."""
    is_nonzero = (
        rng.random((case.rows, case.columns), np.float32) < 0.6 * np.hanning(case.columns) ** 3
    )
    return (rng.integers(1, 256, is_nonzero.shape, np.uint8) * is_nonzero).astype(case.precision)


def _assemble_sparse(case: Case, columns: np.ndarray, row_lengths: np.ndarray) -> Any:
    import scipy.sparse

    index_dtype = np.int32 if max(len(columns), case.columns) < 2**31 else np.int64
    parts = columns.astype(index_dtype), np.r_[0, row_lengths.cumsum()].astype(index_dtype)
    X = scipy.sparse.csr_array(
        (np.ones(len(columns), case.precision), *parts), (case.rows, case.columns)
    )
    X.sum_duplicates()
    return X.asformat(case.layout)


def _generate_sparse(case: Case, rng: Generator) -> Any:
    row_lengths = rng.poisson(case.entries, case.rows)
    positions = rng.random(row_lengths.sum())
    # Word frequencies follow Zipf's law, so a few columns are in most rows.
    if case.source == "text":
        positions = 10 * ((case.columns / 10 + 1) ** positions - 1) / case.columns
    return _assemble_sparse(case, positions * case.columns, row_lengths)


def _generate_codes(
    rows: int, category_count: int, total_level_count: int, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return skewed codes of shape (rows, category_count), and each category's level count."""
    proportions = np.geomspace(1, 100, category_count)
    level_counts = 2 + (
        (total_level_count - 2 * category_count) * proportions / proportions.sum()
    ).astype(int)
    level_counts[-1] += total_level_count - level_counts.sum()
    return (level_counts * rng.random((rows, category_count)) ** 1.5).astype(np.int32), level_counts


def _generate_one_hot(case: Case, rng: Generator) -> Any:
    codes, level_counts = _generate_codes(case.rows, case.entries, case.columns, rng)
    return _assemble_sparse(
        case,
        (codes + level_counts.cumsum() - level_counts).ravel(),
        np.full(case.rows, case.entries),
    )


def _generate_hashed(case: Case, rng: Generator) -> Any:
    """Return categories with 50,000 levels in total, each hashed to a random column."""
    codes, level_counts = _generate_codes(case.rows, case.entries, 50_000, rng)
    columns = rng.integers(case.columns, size=level_counts.sum())[
        codes + level_counts.cumsum() - level_counts
    ]
    return _assemble_sparse(case, columns.ravel(), np.full(case.rows, case.entries))


def generate_frame(case: Case, rng: Generator) -> Any:
    """Return a data frame with four numeric columns, followed by categorical ones."""
    import pandas as pd

    codes, level_counts = _generate_codes(case.rows, case.entries - 4, case.columns - 4, rng)
    frame = pd.DataFrame(rng.standard_normal((case.rows, 4))).add_prefix("x")
    for j, size in enumerate(level_counts):
        frame[f"c{j}"] = pd.Categorical.from_codes(codes[:, j], [f"l{i:05}" for i in range(size)])
    return frame


SOURCES: dict[str, Callable[[Case, Generator], Any]] = {
    "counts": _generate_counts,
    "genotypes": _generate_genotypes,
    "pixels": _generate_pixels,
    "one_hot": _generate_one_hot,
    "hashed": _generate_hashed,
}


def generate_matrix(case: Case, rng: Generator) -> Any:
    default_generator = _generate_sparse if case.is_sparse else _generate_normal
    return SOURCES.get(case.source, default_generator)(case, rng)
