"""The NumPy backend: products by BLAS and SciPy, and whole-array arithmetic, mostly in place."""

import math
import sys
from functools import cache
from typing import Any

import numpy as np
from scipy.special import expit

from .blockwise import FLOAT32, FLOAT64, Block, Blockwise
from .contract import (
    CURVATURE,
    LOSS,
    LOSS_AND_RESIDUAL,
    PROBABILITY,
    RESIDUAL,
    ROW_LOSS,
    Array,
    Model,
    SparseRows,
    Sums,
)
from .scipy_internals import add_column_products, add_row_products

# BLAS and SciPy may add terms sequentially. A *run* of this many rows keeps the promised accuracy
# of a sum. The keys are the dtype characters of float32 and float64.
RUN_ROWS = {"f": 16, "d": 768}
# BLAS multiplies a vector by an adjacent column in at least four lanes, each with its own sum.
COLUMN_RUN_ROWS = 48
SPARSE_RUN_ROWS = RUN_ROWS["d"]
MIN_ENTRIES_PER_RUN_SUM = 2  # With fewer, separate sums for each run cost more than flushes.
MAX_UNBATCHED_RUNS = 4  # A loop over so few runs has less overhead than a batched product.
# After each run of sparse rows, one entry in so many moves its column's sum to the totals.
FLUSH_INTERVAL = 128
# An operand of the array's own type takes half the time of a Python number.
ONES = {dtype: np.ones((), dtype) for dtype in (FLOAT32, FLOAT64)}


def compute_linear_predictor(block: Block, model: Model, out: Array) -> None:
    _matvec(block.X, model, block.offset, out)


def score(block: Block, model: Model, out: Array) -> None:
    z = _matvec(block.X, model, block.offset, out)
    if model.is_softmax:
        out[:], _ = _apply_softmax_link(PROBABILITY, z, None, None, None)
    else:
        expit(z, z)


def compute_row_losses(block: Block, model: Model, out: Array) -> None:
    z = _matvec(block.X, model, block.offset)
    apply_link(ROW_LOSS, model.is_softmax, z, block.y, block.weights, out=out)


def log_loss(block: Block, model: Model) -> Sums:
    z = _matvec(block.X, model, block.offset)
    return apply_link(LOSS, model.is_softmax, z, block.y, block.weights)


def gradient(block: Block, model: Model) -> Sums:
    return _compute_sums(RESIDUAL, block, model)


def loss_and_gradient(block: Block, model: Model) -> Sums:
    return _compute_sums(LOSS_AND_RESIDUAL, block, model)


def hessp(block: Block, model: Model, direction: Model) -> Sums:
    return _compute_sums(CURVATURE, block, model, _matvec(block.X, direction, None))


def _compute_sums(quantity: int, block: Block, model: Model, change: Array | None = None) -> Sums:
    z = _matvec(block.X, model, block.offset)
    apply_family_link = _apply_softmax_link if model.is_softmax else _apply_binary_link
    results, loss = apply_family_link(quantity, z, block.y, block.weights, change)
    sums = rmatvec(block.X, results, model.intercept is not None)
    return Sums(loss, len(z) if block.weights is None else _sum_in_float64(block.weights), sums)


def apply_link(
    quantity: int,
    is_softmax: bool,
    z: Array,
    y: Array | None = None,
    weights: Array | None = None,
    change: Array | None = None,
    out: Array | None = None,
) -> Sums:
    if quantity == PROBABILITY and not is_softmax:
        expit(_as_precision(z, z), out)
        return Sums(0.0, len(z))
    apply_family_link = _apply_softmax_link if is_softmax else _apply_binary_link
    results, loss = apply_family_link(quantity, z, y, weights, change)
    if out is not None and len(out):
        out[:] = results
    return Sums(loss, len(z) if weights is None else _sum_in_float64(weights))


def _as_precision(values: Any, like: Array) -> Array:
    """Return `values` as float32 if `like` is, and otherwise as float64."""
    dtype = FLOAT32 if like.dtype.char == "f" else FLOAT64
    return values if values.dtype is dtype else values.astype(dtype)


def _match_index_types(X: SparseRows) -> SparseRows:
    """Return X with indices of one type. SciPy would convert all of them in every call."""
    if X.starts.dtype is X.columns.dtype:
        return X
    if len(X.values) < 2**31:
        return SparseRows(X.values, X.columns, X.starts.astype(X.columns.dtype), X.shape)
    return SparseRows(X.values, X.columns.astype(np.int64), X.starts.astype(np.int64), X.shape)


def _sum_pairwise(terms: Array) -> Array:
    """Return the sum over the first axis, overwriting `terms`. NumPy would add sequentially."""
    while len(terms) > 1:
        half = (len(terms) + 1) // 2
        terms[: len(terms) - half] += terms[half:]
        terms = terms[:half]
    return terms[0]


def _multiply_dense(left: Array, right: Array, matrix: Array, out: Array | None = None) -> Array:
    """Return `left @ right`. `dot` has less overhead, but would copy a strided `matrix`."""
    return left.dot(right, out) if matrix.flags.forc else np.matmul(left, right, out)


def _matvec(
    X: Array | SparseRows, model: Model, offset: Array | None, out: Array | None = None
) -> Array:
    if type(X) is not SparseRows:
        z = _multiply_dense(X, model.coef.T, X, out)  # type: ignore[arg-type]
    else:
        z = np.empty((X.shape[0], *model.coef.shape[:-1])) if out is None else out
        z.fill(0)
        table = np.ascontiguousarray(model.coef.T, FLOAT64)
        add_row_products(_match_index_types(X), table, z)
    if model.intercept is not None:
        z += model.intercept
    if offset is not None:
        z += offset
    return z


def _apply_binary_link(
    quantity: int, z: Array, y: Array | None, weights: Array | None, change: Array | None
) -> tuple[Array, float]:
    """Return each row's `quantity`, and the summed loss if `quantity` includes it."""
    z = _as_precision(z, z)
    odds = np.exp(z)
    loss = 0.0
    if quantity == CURVATURE:
        results = _compute_smaller_odds(odds)
        results /= np.square(1 + results)
        if change is not None:
            results *= change
    else:
        y = _as_precision(y, z)
        if quantity != RESIDUAL:
            losses, loss = _compute_binary_losses(z, odds, y, weights)
            if quantity != LOSS_AND_RESIDUAL:
                return losses, loss
        results = _compute_binary_residuals(odds, y)
    if weights is not None:
        results *= weights
    return results, loss


def _compute_smaller_odds(odds: Array) -> Array:
    """Return exp(-|z|), the odds of the less likely class."""
    inverse = np.reciprocal(odds)
    return np.minimum(odds, inverse, out=inverse)


def _compute_binary_losses(
    z: Array, odds: Array, y: Array, weights: Array | None
) -> tuple[Array, float]:
    """Return the weighted losses and their sum. Neither term is negative, so none cancels."""
    label_errors = (z >= 0) - y
    logarithms = _compute_smaller_odds(odds)
    np.log1p(logarithms, logarithms)
    losses = label_errors * z
    losses += logarithms
    if weights is not None:
        losses *= weights
    loss = _sum_in_float64(losses)
    if math.isnan(loss):  # An infinite score for the right class has given 0 × inf.
        losses[np.isinf(z) & (label_errors == 0)] = 0
        loss = _sum_in_float64(losses)
    return losses, loss


def _compute_binary_residuals(odds: Array, y: Array) -> Array:
    """Return p - y as ((1 - y) odds - y) / (1 + odds), overwriting `odds`.

    For a label of 0 or 1, one term of the numerator is 0, so nothing cancels.
    """
    one = ONES[y.dtype]
    residuals = one - y
    residuals *= odds
    residuals -= y
    odds += one
    residuals /= odds
    if math.isnan(residuals.dot(residuals)):  # Where the odds have overflowed, p is 1.
        np.subtract(one, y, residuals, where=np.isinf(odds))
    return residuals


def _apply_softmax_link(
    quantity: int, z: Array, y: Any, weights: Array | None, change: Any
) -> tuple[Array, float]:
    """Return each row's `quantity`, and the summed loss if `quantity` includes it."""
    z = np.ascontiguousarray(z.T)  # NumPy reduces far faster when the long axis is contiguous.
    max_score = z.max(axis=0)
    is_max = z == max_score
    gaps = z - max_score
    if not np.isfinite(max_score).all():
        gaps[is_max] = 0
    terms = np.exp(gaps)
    # Sums that leave out the largest term, or the label's, stay accurate when it dominates.
    other_terms = _sum_pairwise(terms - is_max) + _as_precision(is_max.sum(axis=0) - 1, z)
    p = terms / (1 + other_terms)
    if quantity == PROBABILITY:
        return p.T, 0.0
    loss = 0.0
    if quantity == CURVATURE:
        # The change is measured from the likeliest class's, so that nothing cancels.
        change = change.T - (change.T * is_max).sum(axis=0) / is_max.sum(axis=0, dtype=z.dtype)
        p *= change - (p * change).sum(axis=0)
    else:
        label_index = y.astype(np.intp), np.arange(len(y))
        losses = np.log1p(other_terms) - gaps[label_index]
        if weights is not None:
            losses *= weights
        loss = _sum_in_float64(losses)
        if quantity in (ROW_LOSS, LOSS):
            return losses, loss
        p[label_index] = 0
        p[label_index] = -_sum_pairwise(p.copy())
    if weights is not None:
        p *= weights
    return p.T, loss


@cache
def _get_flush_offsets(count: int) -> Array:
    """Return one entry of each of `count` intervals, at random, so that no column is missed."""
    offsets = np.random.default_rng(0).integers(FLUSH_INTERVAL, size=count)
    return offsets + FLUSH_INTERVAL * np.arange(count)


def _sum_sparse_rows(X: SparseRows, factors: Array) -> Array:
    """Return `X.T @ factors`, with about one run of rows in any sequential sum."""
    row_count, column_count = X.shape
    shape = column_count, *factors.shape[1:]
    if row_count <= SPARSE_RUN_ROWS:
        sums = np.zeros(shape)
        add_column_products(X, 0, row_count, factors, sums)
        return sums
    starts = range(0, row_count, SPARSE_RUN_ROWS)
    if MIN_ENTRIES_PER_RUN_SUM * len(starts) * column_count > len(X.values):
        return _sum_with_sampled_flushes(X, factors, np.zeros(shape))
    run_sums = np.zeros((len(starts), *shape))
    for start, sums in zip(starts, run_sums, strict=True):
        add_column_products(X, start, min(row_count, start + SPARSE_RUN_ROWS), factors, sums)
    return run_sums.sum(axis=0)


def _sum_with_sampled_flushes(X: SparseRows, factors: Array, sums: Array) -> Array:
    """Return `X.T @ factors`, where separate sums for each run would cost more than the product.

    After each run, the columns of a sample of its entries move from the zeroed `sums` to totals. A
    column is thus flushed in proportion to its entries, as its rounding error grows.
    """
    row_count = X.shape[0]
    sample_size = int(X.starts[-1]) // FLUSH_INTERVAL
    offsets = _get_flush_offsets(1 << sample_size.bit_length())[:sample_size]
    sampled_columns = X.columns.take(offsets).astype(np.intp)
    bounds = (X.starts[:-1:SPARSE_RUN_ROWS] // FLUSH_INTERVAL).tolist()
    totals = np.zeros(sums.shape)
    for run, start in enumerate(range(0, row_count, SPARSE_RUN_ROWS)):
        if run > 0:
            columns = sampled_columns[bounds[run - 1] : bounds[run]]
            totals[columns] += sums[columns]  # NumPy adds only once to a repeated column.
            sums[columns] = 0
        add_column_products(X, start, min(row_count, start + SPARSE_RUN_ROWS), factors, sums)
    totals += sums
    return totals


def _sum_dense_rows(X: Array, factors: Array) -> Array:
    """Return `factors @ X` for a vector of factors, summing its runs in float64."""
    row_count, column_count = X.shape
    run_length = RUN_ROWS.get(factors.dtype.char, RUN_ROWS["d"])
    if run_length < COLUMN_RUN_ROWS and X.strides[0] == X.itemsize:
        run_length = COLUMN_RUN_ROWS
    if row_count <= run_length:
        return _multiply_dense(factors, X, X)
    run_count = row_count // run_length
    tail_start = run_count * run_length
    multiply = np.ndarray.dot if X.flags.c_contiguous else np.matmul
    sums = multiply(factors[tail_start:], X[tail_start:]).astype(FLOAT64, copy=False)
    if run_count <= MAX_UNBATCHED_RUNS:
        for start in range(0, tail_start, run_length):
            run = slice(start, start + run_length)
            sums += multiply(factors[run], X[run])
        return sums
    run_factors = factors[:tail_start].reshape(run_count, 1, run_length)
    run_sums = run_factors @ X[:tail_start].reshape(run_count, run_length, column_count)
    sums += np.ones(run_count).dot(run_sums[:, 0].astype(FLOAT64, copy=False))
    return sums


def _sum_dense_table(X: Array, factors: Array) -> Array:
    """Return `factors.T @ X` for several outputs.

    It multiplies in float64, because float32's short runs would each fill a whole table of sums.
    """
    sums = np.zeros((factors.shape[1], X.shape[1]))
    for start in range(0, len(X), RUN_ROWS["d"]):
        run = slice(start, start + RUN_ROWS["d"])
        sums += factors[run].T.astype(FLOAT64, copy=False) @ X[run].astype(FLOAT64, copy=False)
    return sums


def rmatvec(X: Array | SparseRows, factors: Array, with_intercept: bool) -> Array:
    if type(X) is SparseRows:
        factors = np.ascontiguousarray(factors, FLOAT64)
        sums = _sum_sparse_rows(_match_index_types(X), factors).T
    elif factors.ndim == 2:
        sums = _sum_dense_table(X, factors)  # type: ignore[arg-type]
    else:
        sums = _sum_dense_rows(X, np.ascontiguousarray(factors))  # type: ignore[arg-type]
    if with_intercept:
        intercept_sums = np.ascontiguousarray(factors.T).sum(-1, FLOAT64, keepdims=True)
        sums = np.concatenate([sums, intercept_sums], -1)
    return np.ascontiguousarray(sums, FLOAT64)


def sandwich(X: Array | SparseRows, factors: Array, with_intercept: bool) -> Array:
    roots = np.sqrt(factors)[:, None]
    if isinstance(X, SparseRows):
        from scipy.sparse import csr_array, hstack

        parts = [csr_array(X[:3], X.shape) * roots]
        if with_intercept:
            parts.append(roots)
        scaled = hstack(parts, "csr")
        return (scaled.T @ scaled).toarray()
    row_count, column_count = X.shape
    size = column_count + 1 if with_intercept else column_count
    scaled = np.empty((row_count, size), X.dtype, "F" if X.strides[0] < X.strides[1] else "C")
    np.multiply(X, roots, out=scaled[:, :column_count])
    scaled[:, column_count:] = roots
    # NumPy sends the product of an array with its own transpose to BLAS's symmetric routine.
    return (scaled.T @ scaled).astype(np.float64, copy=False)


def _sum_in_float64(values: Array) -> float:
    return float(np.add.reduce(values, None, np.float64))


BACKEND = Blockwise(sys.modules[__name__], is_compiled=False)
