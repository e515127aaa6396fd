"""An implementation of the contract on top of kernels that each take one block of plain arrays.

The Python, NumPy and Numba backends are modules of such kernels. The rows are split into chunks, by
shape alone, and each chunk into blocks, which are converted one at a time.
"""

import math
import operator
from collections.abc import Callable
from contextvars import Context
from functools import partial, reduce
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .. import tuning
from .contract import (
    LOSS,
    PROBABILITY,
    QUANTITIES,
    ROW_LOSS,
    Array,
    LinkResult,
    Matrix,
    Model,
    Rows,
    SparseRows,
    Sums,
)
from .threads import pool

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
MIN_SPLIT_WORK = tuning.MIN_SPLIT_WORK
MIN_SPARSE_SPLIT_WORK = tuning.MIN_SPARSE_SPLIT_WORK
SLAB_ROWS = tuning.SLAB_ROWS
OPERATION_NAMES = {quantity: name for name, quantity in QUANTITIES.items()}

SPARSE_ENTRY_WORK = 4  # A sparse entry costs about as much as so many dense values.
MIN_WORK_PER_SUM = 64  # A chunk must read this many bytes for each sum that it returns.
MIN_VALUES_PER_SUM = 4  # A block must have this many values for each sum that it returns.
MIN_BLOCK_ROWS = 16  # This is one vector of rows in the widest build.
MIN_SANDWICH_ROWS = 256  # BLAS needs about this many rows to reach its speed.
SPARSE_BLOCK_SLABS = 4  # A sparse block that needs no conversion has this many slabs of rows.


class Block(NamedTuple):
    """Consecutive rows of a dataset. Only `X` has been converted to the pass's precision."""

    X: Array | SparseRows
    y: Array | None
    weights: Array | None
    offset: Array | None


def _slice_rows(array: Array | None, start: int, stop: int) -> Array | None:
    return None if array is None else array[start:stop]


def _choose_precision(like: Array, is_dense: bool = True) -> np.dtype:
    return FLOAT32 if like.dtype.char == "f" and is_dense else FLOAT64


def _are_ready(dtype: np.dtype, *arrays: Array | None) -> bool:
    """Return whether a compiled kernel can read all `arrays` without a copy."""
    return all(
        array is None or (array.dtype is dtype and array.flags.c_contiguous) for array in arrays
    )


def _add_result(total: Any, term: Any) -> Any:
    """Add two blocks' results, which are None for a kernel that writes to an output array."""
    with np.errstate(invalid="ignore", over="ignore"):
        return None if total is None else operator.iadd(total, term)


def _create_quiet_context() -> Context:
    context = Context()
    context.run(np.seterr, all="ignore")
    return context


# NumPy keeps its error state in a context variable. Entering a copy of this context takes a tenth
# of the time of `np.errstate`.
QUIET_CONTEXT = _create_quiet_context()


def _call_ignoring_errors(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a kernel that is not compiled, in which NumPy would warn about infinite scores."""
    return QUIET_CONTEXT.copy().run(function, *arguments)


def _evaluate_stack(kernel: Callable[[Block, Model], Sums], block: Block, stack: Model) -> Sums:
    results = [kernel(block, model) for model in stack.split_stack()]
    gradient = None
    if results[0].gradient is not None:
        gradient = np.vstack([sums.gradient for sums in results])
    return Sums(np.array([sums.loss for sums in results]), results[0].weight, gradient)


def plan_chunks(work: float, sum_count: int) -> int:
    """Return the number of chunks, a power of two, for chunks that each return `sum_count` sums.

    Few large chunks cost less to dispatch and add up, and many small ones balance the load better.
    """
    if work < MIN_SPLIT_WORK:
        return 1
    max_count = min(math.sqrt(work / tuning.PYTHON_CHUNK_WORK), pool.get_max_chunks())
    if sum_count:
        memory_limit = max(2, tuning.SUMS_BYTES / (FLOAT64.itemsize * sum_count))
        max_count = min(max_count, work / (MIN_WORK_PER_SUM * sum_count), memory_limit)
    return 2 ** int(math.log2(max(1, max_count)))


def plan_chunk_bounds(X: Matrix, work: float, sum_count: int) -> list[int]:
    """Return the first row of each chunk, and then the row count."""
    chunk_count = plan_chunks(work, sum_count)
    if sum_count and chunk_count > 2 and not X.is_dense:
        # Each sparse chunk fills and flushes its own tables, so one for each thread is enough.
        chunk_count = min(chunk_count, max(2, pool.get_thread_count()))
    return X.split_rows(chunk_count)


def _estimate_work(X: Matrix, dtype: np.dtype, output_count: int) -> float:
    """Return the cost of a pass with `output_count` scores for each row, in bytes read."""
    values = X.entry_count * (1 if X.is_dense else SPARSE_ENTRY_WORK) * (output_count + 1) / 2
    return (values + X.shape[0] * output_count * tuning.LINK_WORK) * dtype.itemsize


class Blockwise:
    """A backend whose `kernels` have a function for each operation. Compiled ones use the pool."""

    def __init__(self, kernels: ModuleType, is_compiled: bool) -> None:
        self.kernels = kernels
        self.is_compiled = is_compiled

    def _is_single_chunk(self, X: Matrix, work: float) -> bool:
        """Only a compiled kernel can share its work among the pool's threads."""
        min_work = MIN_SPLIT_WORK if X.is_dense else MIN_SPARSE_SPLIT_WORK
        return not self.is_compiled or work < min_work

    def _get_single_block(self, rows: Rows, dtype: np.dtype, output_count: int) -> Block | None:
        """Return all the rows as one block, or None if a pass would split or convert them."""
        X = rows.X
        if rows.index is not None or X.shape[0] > SLAB_ROWS or not X.can_read_without_copy(dtype):
            return None
        if not X.is_dense and X.is_column_major:
            return None
        if not self._is_single_chunk(X, _estimate_work(X, dtype, output_count)):
            return None
        return Block(X.read_block(0, X.shape[0], dtype), rows.y, rows.weights, rows.offset)

    def _reduce_blocks[Result](
        self, run_block: Callable[[int, int], Result], chunk_bounds: list[int], block_rows: int
    ) -> Result:
        """Return the sum of `run_block(start, stop)`, in an order that no thread count changes."""

        def run_chunk(chunk: int) -> Result:
            stop = chunk_bounds[chunk + 1]
            # An empty chunk runs one empty block, to get a result of the right shape.
            starts = range(chunk_bounds[chunk], stop, block_rows) or [stop]
            results = (run_block(start, min(stop, start + block_rows)) for start in starts)
            return reduce(_add_result, results)

        chunk_count = len(chunk_bounds) - 1
        row_count = chunk_bounds[-1]
        is_single_block = chunk_count == 1 and row_count <= block_rows
        if self.is_compiled:
            if is_single_block:
                return run_block(0, row_count)
            return reduce(_add_result, pool.run_chunks(run_chunk, chunk_count))
        with np.errstate(all="ignore"):
            if is_single_block:
                return run_block(0, row_count)
            return reduce(_add_result, map(run_chunk, range(chunk_count)))

    def _run_pass[Result](
        self,
        kernel: Callable[[Block, slice], Result],
        rows: Rows,
        dtype: np.dtype,
        output_count: int,
        sum_count: int,
    ) -> Result:
        """Return the sum of `kernel(block, row_slice)`, which has `sum_count` numbers."""
        X = rows.X.to_row_major()
        if (index := rows.index) is not None:
            arrays = rows.y, rows.weights, rows.offset
            X = X.take_rows(index)
            rows = Rows(X, *(None if array is None else array[index] for array in arrays))
        row_count = X.shape[0]

        def run_block(start: int, stop: int) -> Result:
            block = Block(
                X.read_block(start, stop, dtype),
                _slice_rows(rows.y, start, stop),
                _slice_rows(rows.weights, start, stop),
                _slice_rows(rows.offset, start, stop),
            )
            return kernel(block, slice(start, stop))

        work = _estimate_work(X, dtype, output_count)
        chunk_bounds = [0, row_count]
        if not self._is_single_chunk(X, work):
            chunk_bounds = plan_chunk_bounds(X, work, sum_count)

        block_rows = SLAB_ROWS
        values_per_row = X.entry_count // max(row_count, 1) + 1
        if not X.can_read_without_copy(dtype):
            block_rows = min(SLAB_ROWS, tuning.SLAB_VALUES // values_per_row)
        elif (
            self.is_compiled
            and row_count > SLAB_ROWS
            and _are_ready(dtype, rows.y, rows.weights, rows.offset)
        ):
            block_rows = row_count if X.is_dense else SPARSE_BLOCK_SLABS * SLAB_ROWS
        min_values = min(MIN_VALUES_PER_SUM * sum_count, tuning.BLAS_SLAB_VALUES)
        has_many_sums = sum_count > values_per_row * output_count
        min_rows = MIN_SANDWICH_ROWS if has_many_sums else MIN_BLOCK_ROWS
        block_rows = max(block_rows, min_values // values_per_row, min_rows)
        return self._reduce_blocks(run_block, chunk_bounds, block_rows)

    def _map_rows(
        self, kernel: Callable[..., None], rows: Rows, model: Model, row_shape: tuple[int, ...]
    ) -> Array:
        """Return the array that `kernel` fills, with a result of `row_shape` for each row."""
        dtype = _choose_precision(model.coef, rows.X.is_dense)
        out = np.empty((rows.X.shape[0], *row_shape), dtype)
        output_count = math.prod(model.coef.shape[:-1])
        block = self._get_single_block(rows, dtype, output_count)
        if block is None:

            def fill_rows(block: Block, row_slice: slice) -> None:
                kernel(block, model, out[row_slice])

            self._run_pass(fill_rows, rows, dtype, output_count, 0)
        elif self.is_compiled:
            kernel(block, model, out)
        else:
            _call_ignoring_errors(kernel, block, model, out)
        return out

    def _sum_rows(
        self, kernel: Callable[..., Sums], rows: Rows, model: Model, *arguments: Model
    ) -> Sums:
        """Return the sum of `kernel(block, model, *arguments)` over the blocks."""
        dtype = _choose_precision(model.coef, rows.X.is_dense)
        output_count = math.prod(model.coef.shape[:-1])
        if model.stack_size:
            kernel = partial(_evaluate_stack, kernel)
        block = self._get_single_block(rows, dtype, output_count)
        if block is None:

            def sum_block(block: Block, _: slice) -> Sums:
                return kernel(block, model, *arguments)

            return self._run_pass(sum_block, rows, dtype, output_count, model.coef.size)
        if self.is_compiled:
            return kernel(block, model, *arguments)
        return _call_ignoring_errors(kernel, block, model, *arguments)

    def compute_linear_predictor(self, rows: Rows, model: Model) -> Array:
        row_shape = model.coef.shape[:-1]
        return self._map_rows(self.kernels.compute_linear_predictor, rows, model, row_shape)

    def score(self, rows: Rows, model: Model) -> Array:
        return self._map_rows(self.kernels.score, rows, model, model.coef.shape[:-1])

    def compute_row_losses(self, rows: Rows, model: Model) -> Array:
        return self._map_rows(self.kernels.compute_row_losses, rows, model, ())

    def log_loss(self, rows: Rows, model: Model) -> Sums:
        return self._sum_rows(self.kernels.log_loss, rows, model)

    def gradient(self, rows: Rows, model: Model) -> Sums:
        return self._sum_rows(self.kernels.gradient, rows, model)

    def loss_and_gradient(self, rows: Rows, model: Model) -> Sums:
        return self._sum_rows(self.kernels.loss_and_gradient, rows, model)

    def hessp(self, rows: Rows, model: Model, direction: Model, z: Array | None = None) -> Sums:
        return self._sum_rows(self.kernels.hessp, rows, model, direction)

    def compute_scalar_sigmoid(self, z: float) -> float:
        return self.sigmoid(np.array([z]))[0]

    def sigmoid(self, z: Array, out: Array | None = None) -> Array:
        return self.apply_link(PROBABILITY, False, z, out=out).values

    def apply_link(
        self,
        quantity: int,
        is_softmax: bool,
        z: Array,
        *,
        y: Array | None = None,
        weights: Array | None = None,
        change: Array | None = None,
        out: Array | None = None,
    ) -> LinkResult:
        if out is not None:
            values = out
        elif quantity == LOSS:
            values = np.empty(0, _choose_precision(z))
        else:
            values = np.empty(len(z) if quantity == ROW_LOSS else z.shape, _choose_precision(z))

        def run_block(start: int, stop: int) -> Sums:
            arrays = (_slice_rows(array, start, stop) for array in (z, y, weights, change, values))
            return self.kernels.apply_link(quantity, is_softmax, *arrays)

        chunk_count = plan_chunks(z.size * tuning.LINK_WORK * values.itemsize, 0)
        chunk_bounds = [len(z) * chunk // chunk_count for chunk in range(chunk_count + 1)]
        is_in_place = self.is_compiled and _are_ready(values.dtype, z, y, weights, change)
        block_rows = len(z) + 1 if is_in_place else SLAB_ROWS
        sums = self._reduce_blocks(run_block, chunk_bounds, block_rows)
        return LinkResult(values, sums.loss, sums.weight)

    def _sum_products(
        self, kernel: Callable[..., Array], X: Matrix, factors: Array, sum_count: int
    ) -> Array:
        """Return the sum of `kernel(X, factors)` over the blocks, which has `sum_count` numbers."""

        def multiply_block(block: Block, row_slice: slice) -> Array:
            return kernel(block.X, factors[row_slice])

        dtype = _choose_precision(factors, X.is_dense)
        output_count = math.prod(factors.shape[1:])
        return self._run_pass(multiply_block, Rows(X), dtype, output_count, sum_count)

    def rmatvec(self, X: Matrix, factors: Array, with_intercept: bool) -> Array:
        kernel = partial(self.kernels.rmatvec, with_intercept=with_intercept)
        return self._sum_products(kernel, X, factors, X.shape[1] * math.prod(factors.shape[1:]))

    def sandwich(self, X: Matrix, factors: Array, with_intercept: bool) -> Array:
        kernel = partial(self.kernels.sandwich, with_intercept=with_intercept)
        return self._sum_products(kernel, X, factors, (X.shape[1] + 1) ** 2)

    def compute_sandwich_diagonal(self, X: Matrix, factors: Array, with_intercept: bool) -> Array:
        def sum_squares(X: Array | SparseRows, factors: Array) -> Array:
            squares = X._replace(values=X.values**2) if isinstance(X, SparseRows) else X * X
            return self.kernels.rmatvec(squares, factors, with_intercept)

        sum_count = X.shape[1] * math.prod(factors.shape[1:])
        return self._sum_products(sum_squares, X, factors, sum_count)
