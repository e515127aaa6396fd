"""Conversion of the X of a fit or a prediction to a design, with a column for each level.

An "input" column is one of X as the user passed it, where a category is a single column.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from .._packed import Packed
from ..backends.contract import Array
from ..backends.routes import get_backend
from ..data import arrays, categories, checks, columns, conversion, frames
from ..data.categories import Encoding
from ..data.coefficient_labels import get_column_labels
from ..data.design import Design
from ..data.table import Table


def read_design(X: Any, fitted_encoding: Encoding | None = None) -> tuple[Design, Encoding | None]:
    """Return X's design, and its encoding if it was read column by column.

    For a prediction, `fitted_encoding` tells which columns were categories in the fit.
    """
    if type(X) is np.ndarray:
        return conversion.as_design(X), None
    if isinstance(X, Packed):
        return X._design, X._encoding
    if arrays.is_lazy(X):
        if frames.is_frame(X):
            schema = frames.get_schema_frame(X)
            if fitted_encoding is not None or frames.can_have_levels(schema):
                _reject_lazy_categories(schema)
    elif frames.is_frame(X) and (fitted_encoding is not None or frames.can_have_levels(X)):
        table = Table(X, fitted_encoding)
        return table.to_design(), table.encoding
    return conversion.as_design(X), None


def _reject_lazy_categories(schema: Any) -> None:
    for name, column in schema.items():
        if columns.is_categorical(column) or column.dtype.type is str:
            raise TypeError(
                f"X is a Dask frame with categories or strings in column {name!r}. Call .compute() "
                "on it, or encode that column as numbers."
            )


def with_categories_as_numbers(X: Any) -> Any:
    """Return X with its categorical columns converted to numbers, as release 0.1.0 read them."""
    if not (frames.is_frame(X) and frames.can_have_levels(frames.get_schema_frame(X))):
        return X
    if arrays.is_lazy(X):
        return X.map_partitions(_as_numbers, schema=_as_numbers(frames.get_schema_frame(X)))
    return _as_numbers(X)


def _as_numbers(frame: Any) -> Array:
    named_columns = zip(frames.get_column_names(frame), frames.get_columns(frame), strict=True)
    return np.column_stack(
        [arrays.convert_column(column, "X", name) for name, column in named_columns]
    )


def has_levels(encoding: Encoding | None) -> bool:
    return any(levels is not None for _, levels in encoding or ())


def find_used_levels(X: Design, weights: Array | None) -> Array:
    """Return a mask of the levels that occur in a row of positive weight.

    It has an entry for each column of X. Those of numeric columns have no meaning.
    """
    counts = np.ones(X.shape[0]) if weights is None else (weights > 0).astype(float)
    return get_backend("auto").rmatvec(X, counts, False) > 0


def encode_new_level(input_index: int) -> int:
    """Return the entry of `unknown_levels` that stands for any new level of an input column."""
    return -1 - input_index


def make_unseen_level_error(name: Hashable, level: Hashable) -> ValueError:
    return ValueError(
        f"X has the level {level!r} in column {name!r}, which the fit did not see. Drop its rows. "
        "Only a penalised column, with handle_unknown='ignore', gives it a coefficient of 0."
    )


def align_coefficients(
    coef: Array,
    X: Design,
    encoding: Encoding,
    fitted_encoding: Encoding,
    unknown_levels: tuple[int, ...],
) -> Array:
    """Return `coef`, whose columns follow `fitted_encoding`, rearranged for X's `encoding`.

    A level that the fit did not see gets 0, which is its optimum under a penalty. Without a
    penalty it has no coefficient, so a row with one of `unknown_levels` raises. Each of those is a
    column of `coef`, or a result of `encode_new_level`.
    """
    fitted_columns = categories.match_columns(encoding, fitted_encoding)
    if unknown_levels:
        is_used = find_used_levels(X, None)
        unknown_keys = set(unknown_levels)
        for input_index, span in enumerate(categories.iterate_spans(encoding)):
            name, levels = encoding[input_index]
            new_level_key = encode_new_level(input_index)
            for column, level in enumerate(levels or (), span.start):
                key = fitted_columns[column] if fitted_columns[column] >= 0 else new_level_key
                if is_used[column] and key in unknown_keys:
                    raise make_unseen_level_error(name, level)
    return np.where(fitted_columns >= 0, coef[:, fitted_columns], 0)


def compute_column_norms(coef: Array, encoding: Encoding) -> Array:
    """Return the Euclidean norm of each frame column's coefficients, for each row of `coef`."""
    norms = [np.linalg.norm(coef[:, span], axis=1) for span in categories.iterate_spans(encoding)]
    return np.column_stack(norms)


def require_rows_and_columns(X: Design) -> None:
    checks.require_2d_shape(X.shape)
    for count, axis_name in zip(X.shape, ("sample", "feature"), strict=True):
        if count == 0:
            raise ValueError(
                f"X has 0 {axis_name}(s) (shape={X.shape}) while a minimum of 1 is required."
            )


def get_input_names(X: Any, encoding: Encoding | None) -> list[Hashable] | None:
    """Return the names of the input columns, or None if X has none."""
    if encoding is not None:
        return [name for name, _ in encoding]
    return frames.get_column_names(X) if frames.is_frame(X) else None


def get_unexpanded_labels(X: Any) -> list[str] | None:
    """Return X's column labels as strings, with one for each category, or None if it has none."""
    if type(X) is np.ndarray:
        return None
    if isinstance(X, Packed) and X._encoding is not None:
        return [str(name) for name, _ in X._encoding]
    return get_column_labels(X)


def make_coef_names(
    encoding: Encoding | None, names: Iterable[Hashable] | None, column_count: int
) -> list[str]:
    """Return a unique name for each column of the design. Without `names`, they are x0, x1, …."""
    if encoding is not None:
        return categories.expand_names(encoding)
    if names is None:
        return [f"x{j}" for j in range(column_count)]
    return categories.make_unique(list(map(str, names)))


def with_column_name(error: checks.NonFiniteError, X: Any, encoding: Encoding | None) -> Exception:
    """Return `error` with its design column replaced by the input column's name, if X has names."""
    value, column = error.args
    names = get_input_names(X, encoding)
    if encoding is not None:
        column = sum(span.stop <= column for span in categories.iterate_spans(encoding))
    return error if names is None else type(error)(value, names[column])
