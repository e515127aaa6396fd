"""The Numba backend's operations on one block. Each converts its arrays and calls a pass."""

from functools import cache
from typing import Any

import numpy as np

from ..blockwise import FLOAT32, FLOAT64, Block
from ..contract import (
    CURVATURE,
    LINEAR_PREDICTOR,
    LOSS,
    LOSS_AND_RESIDUAL,
    PROBABILITY,
    RESIDUAL,
    ROW_LOSS,
    Array,
    InvalidValueError,
    Model,
    SparseRows,
    Sums,
)
from .compiling import compile_pass
from .internals import Function, get_entry_point
from .vectors import VECTOR_BYTES

NO_SUMS = np.empty((0, 0))
FLOAT64_LANES = VECTOR_BYTES // FLOAT64.itemsize


def compute_linear_predictor(block: Block, model: Model, out: Array) -> None:
    _run_pass(LINEAR_PREDICTOR, block, model, out)


def score(block: Block, model: Model, out: Array) -> None:
    _run_pass(PROBABILITY, block, model, out)


def compute_row_losses(block: Block, model: Model, out: Array) -> None:
    _run_pass(ROW_LOSS, block, model, out)


def log_loss(block: Block, model: Model) -> Sums:
    return _run_pass(LOSS, block, model)


def gradient(block: Block, model: Model) -> Sums:
    return _run_pass(RESIDUAL, block, model)


def loss_and_gradient(block: Block, model: Model) -> Sums:
    return _run_pass(LOSS_AND_RESIDUAL, block, model)


def hessp(block: Block, model: Model, direction: Model) -> Sums:
    return _run_pass(CURVATURE, block, model, None, direction)


def apply_link(
    quantity: int,
    is_softmax: bool,
    z: Array,
    y: Array | None,
    weights: Array | None,
    change: Array | None,
    out: Array,
) -> Sums:
    dtype = out.dtype
    output_count = z.shape[1] if is_softmax else 1
    loss, weight = compile_pass("link_pass", dtype, is_softmax)(
        quantity,
        output_count if is_softmax else None,
        _as_table(z, dtype),
        _as_table(change, dtype),
        _get_zeros(output_count, dtype),
        _as_checked_vector(y, dtype, max(1, output_count - 1), is_softmax),
        _as_checked_vector(weights, dtype, np.inf, False),
        _as_table(out, dtype),
    )
    if weight < 0:
        raise InvalidValueError
    return Sums(loss, weight)


def rmatvec(X: Array | SparseRows, factors: Array, with_intercept: bool) -> Array:
    """Run a pass with no coefficients and `factors` as its offset, whose sums are factorsᵀ X."""
    output_shape = factors.shape[1:]
    intercept = np.zeros(output_shape) if with_intercept else None
    model = Model(np.empty((*output_shape, 0)), intercept, bool(output_shape))
    return _run_pass(LINEAR_PREDICTOR, Block(X, None, None, factors), model).gradient


def sandwich(X: Array | SparseRows, factors: Array, with_intercept: bool) -> Array:
    size = X.shape[1] + 1 if with_intercept else X.shape[1]
    sums = np.zeros((size, size))
    if not isinstance(X, SparseRows):
        compile_pass("dense_sandwich", X.dtype)(X, _as_contiguous(factors, X.dtype), sums)
        return sums
    kernel = compile_pass("sparse_sandwich", FLOAT64, False, X.columns.dtype)
    factors = _as_contiguous(factors, FLOAT64)
    if not kernel(X.values, X.columns, X.starts, X.shape[1], factors, sums):
        raise InvalidValueError
    return sums


def get_direct_call(
    name: str, dtype: np.dtype, index_dtype: np.dtype | None
) -> tuple[Function, Array, Array, Array]:
    """Return `(function, absent_vector, absent_table, zero_intercept)` for the fast path.

    `function` is the binary pass `name` without Numba's dispatch, so it checks no types.
    """
    function = get_entry_point(compile_pass(name, dtype, False, index_dtype))
    return function, _get_absent_array(1, dtype), _get_absent_array(2, dtype), _get_zeros(1, dtype)


def _run_pass(
    quantity: int,
    block: Block,
    model: Model,
    out: Array | None = None,
    direction: Model | None = None,
) -> Sums:
    """Write each row's `quantity` to `out`, or without `out`, return its sums over the rows."""
    X: Any = block.X
    _, y, weights, offset = block
    if quantity < ROW_LOSS:
        y = weights = None
    is_sparse = isinstance(X, SparseRows)
    dtype = FLOAT64 if is_sparse else X.dtype
    column_count = X.shape[1]
    sum_count = column_count if model.intercept is None else column_count + 1
    is_binary = model.coef.ndim == 1
    output_count = 1 if is_binary else len(model.coef)
    class_count = None if is_binary else output_count
    table_width = 0
    if is_sparse:
        table_width = output_count + -output_count % FLOAT64_LANES if output_count > 1 else 1

    has_gradient = out is None and quantity != LOSS
    sums = NO_SUMS
    if has_gradient:
        sums = np.zeros((column_count + 1, table_width) if is_sparse else (output_count, sum_count))
    parameters = _convert_model(model, dtype, output_count, table_width)
    direction_parameters = parameters
    if direction is not None:
        direction_parameters = _convert_model(direction, dtype, output_count, table_width)
    arrays = (
        *parameters,
        *direction_parameters,
        _as_checked_vector(y, dtype, max(1, output_count - 1), model.is_softmax),
        _as_checked_vector(weights, dtype, np.inf, False),
        _as_table(offset, dtype),
        _as_table(out, dtype),
        sums,
    )

    if is_sparse:
        kernel = compile_pass("sparse_pass", dtype, not is_binary, X.columns.dtype)
        loss, weight = kernel(
            quantity, class_count, X.values, X.columns, X.starts, column_count, *arrays
        )
    else:
        kernel = compile_pass("dense_pass", dtype, not is_binary)
        loss, weight = kernel(quantity, class_count, X, *arrays)
    if weight < 0:
        raise InvalidValueError
    if not has_gradient:
        return Sums(loss, weight)
    if is_sparse:
        sums = np.ascontiguousarray(sums[:sum_count, :output_count].T)
    return Sums(loss, weight, sums[0] if is_binary else sums)


@cache
def _get_absent_array(ndim: int, dtype: np.dtype) -> Array:
    return np.empty((0,) * ndim, dtype)


@cache
def _get_zeros(count: int, dtype: np.dtype) -> Array:
    return np.zeros(count, dtype)


def _as_contiguous(values: Array, dtype: np.dtype) -> Array:
    if values.dtype is dtype and values.flags.c_contiguous and values.flags.aligned:
        return values
    with np.errstate(over="ignore"):  # The pass rejects a weight that overflows to infinity.
        return np.array(values, dtype, order="C")


def _as_table(values: Array | None, dtype: np.dtype) -> Array:
    if values is None:
        return _get_absent_array(2, dtype)
    return _as_contiguous(values if values.ndim == 2 else values[:, None], dtype)


def _as_checked_vector(
    values: Array | None, dtype: np.dtype, max_value: float, must_be_integer: bool
) -> Array:
    """Convert labels or weights, and check them first if rounding could make a bad one valid."""
    if values is None:
        return _get_absent_array(1, dtype)
    if dtype is FLOAT32 and values.itemsize > FLOAT32.itemsize and values.dtype.kind == "f":
        are_all_in_range = compile_pass("are_all_in_range", FLOAT64)
        if not are_all_in_range(_as_contiguous(values, FLOAT64), max_value, must_be_integer):
            raise InvalidValueError
    return _as_contiguous(values, dtype)


def _convert_model(
    model: Model, dtype: np.dtype, output_count: int, table_width: int
) -> tuple[Array, Array]:
    """Return `(coef, intercept)` for a pass, with `coef` as a table if `table_width` is not 0."""
    coef = model.coef if model.coef.ndim == 2 else model.coef[None]
    if table_width == output_count:
        coef = coef.T
    elif table_width:
        coef = np.hstack([coef.T, np.zeros((coef.shape[1], table_width - output_count))])
    if model.intercept is None:
        return _as_contiguous(coef, dtype), _get_zeros(output_count, dtype)
    return _as_contiguous(coef, dtype), np.array(model.intercept, dtype, ndmin=1)
