"""The passes: serial kernels on arrays, which finish with each block while it is in cache.

compiling.py derives each pass's signature from its annotations, which signatures.py defines. In the
shapes below, X has n rows and d columns, and a row has k outputs. An array with no rows is absent.
"""

import numpy as np

from ... import tuning
from ..contract import CURVATURE, PROBABILITY
from . import dense, sparse
from .dense_plan import FLOAT64_FLUSH_ROWS, get_block, plan_blocks, should_read_sequentially
from .internals import inline_subroutine
from .links import apply_binary_link
from .maths import get_itemsize
from .signatures import (
    ClassCount,
    ColumnIndices,
    InputMatrix,
    InputTable,
    InputVector,
    OutputTable,
    RowStarts,
    SumTable,
)
from .sums import add_compensated, flush_sums
from .vectors import (
    MAX_LANES,
    Pointer,
    allocate_stack_buffer,
    get_lane_count,
    get_pointer,
    keep_alive,
    minimum,
)
from .workspace import (
    INVALID_WEIGHT,
    add_intercept_sums,
    allocate_workspace,
    apply_link,
    are_in_range,
    fill_values,
    initialize_scores,
    pad_to_vectors,
)

SANDWICH_BLOCK_ROWS = 64  # This is 8 runs in float32, which is then flushed, and 1 in float64.


def link_pass(
    quantity: int,
    class_count: ClassCount,
    z: InputTable,
    change: InputTable,
    zeros: InputVector,
    y: InputVector,
    weights: InputVector,
    out: OutputTable,
) -> tuple[float, float]:
    """Apply the link to the linear predictors `z`.

    The fast path calls this without Numba's type checks, and no shape is checked. Every array must
    be aligned, C-contiguous and in the pass's precision.

    Parameters
    ----------
    quantity
        The result to compute, as a constant of contract.py.
    class_count
        k for softmax, or None for a binary model.
    z : (n, k)
    change : (n, k) or absent
        The change of `z` that CURVATURE multiplies. A binary model takes ones if it is absent.
    zeros : (k,)
        Zeros, which stand for the intercept.
    y, weights : (n,) or absent
        The labels, which losses and residuals need, and the rows' weights.
    out : (n, k), (n, 1) for ROW_LOSS, or absent
        It receives each row's result.

    Returns
    -------
    loss, weight
        The sums over the rows. `weight` is INVALID_WEIGHT if a label or weight is out of range.
    """
    stride = minimum(tuning.BLOCK_ROWS, pad_to_vectors(len(z)))
    workspace = allocate_workspace(allocate_stack_buffer(out), out, len(zeros), stride, 0)
    loss = loss_error = weight = weight_error = 0.0
    direct_rows = 0
    if class_count is None and quantity == PROBABILITY:
        # Whole vectors need no copy. This call reads no labels, weights or change.
        direct_rows = len(z) & -MAX_LANES
        scores = unused = get_pointer(z)
        target = get_pointer(out)
        apply_binary_link(quantity, direct_rows, scores, unused, unused, False, unused, target)
    for first_row in range(direct_rows, len(z), tuning.BLOCK_ROWS):
        count = minimum(stride, len(z) - first_row)
        initialize_scores(workspace.scores, stride, first_row, count, zeros, z)
        if quantity == CURVATURE:
            initialize_scores(workspace.change, stride, first_row, count, zeros, change)
            if not len(change):
                fill_values(workspace.change, stride, 1.0)
        block_loss, block_weight = apply_link(
            quantity, class_count, workspace, first_row, count, y, weights, out
        )
        if block_weight < 0:
            return 0.0, INVALID_WEIGHT
        loss, loss_error = add_compensated(loss, loss_error + block_loss)
        weight, weight_error = add_compensated(weight, weight_error + block_weight)
    keep_alive(workspace.owner)
    return loss, weight


@inline_subroutine
def _multiply_block(
    block: dense.DenseBlock,
    is_along_lines: bool,
    class_count: int | None,
    factors: Pointer,
    factor_stride: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Add the product of `block` and `factors` to `out`, summing along its lines or across them."""
    if is_along_lines:
        dense.matvec(block, factors, factor_stride, class_count, out, out_stride)
    else:
        dense.rmatvec(block, factors, factor_stride, 1, class_count, out, out_stride)


def dense_pass(
    quantity: int,
    class_count: ClassCount,
    X: InputMatrix,
    coef: InputTable,
    intercept: InputVector,
    direction: InputTable,
    direction_intercept: InputVector,
    y: InputVector,
    weights: InputVector,
    offset: InputTable,
    out: OutputTable,
    sums: SumTable,
) -> tuple[float, float]:
    """Compute each row's linear predictor and `quantity`, and multiply the results by Xᵀ.

    The fast path calls this without Numba's type checks, and no shape is checked. Every array must
    be aligned, all but `X` must be C-contiguous, and all but `sums` in the pass's precision.

    Parameters
    ----------
    quantity
        The result to compute, as a constant of contract.py.
    class_count
        k for softmax, or None for a binary model.
    X : (n, d)
        Its values must be adjacent along one axis.
    coef : (k, d), or (k, 0) to skip the first product
    intercept : (k,)
        It holds zeros if the model has none.
    direction, direction_intercept
        The vector that the Hessian multiplies, shaped like `coef` and `intercept`. Only CURVATURE
        reads them.
    y, weights : (n,) or absent
        The labels, which losses and residuals need, and the rows' weights.
    offset : (n, k) or absent
    out : (n, k), (n, 1) for ROW_LOSS, or absent
        It receives each row's result.
    sums : float64 (k, d), (k, d + 1) or absent
        The product of the results and X is added to it. A last column takes the intercept's sum.

    Returns
    -------
    loss, weight
        The sums over the rows. `weight` is INVALID_WEIGHT if a label or weight is out of range.
    """
    row_count, column_count = X.shape
    output_count = 1 if class_count is None else class_count
    is_row_major, is_narrow, block_rows, flush_rows = plan_blocks(X, output_count)
    has_row_lines = is_row_major != is_narrow  # A narrow block is transposed.
    stride = minimum(block_rows, pad_to_vectors(row_count))
    sum_stride = pad_to_vectors(column_count)
    sum_size = len(sums) * sum_stride
    transposed_size = column_count * stride if is_narrow else 0
    workspace = allocate_workspace(
        allocate_stack_buffer(out), out, output_count, stride, sum_size + transposed_size
    )
    scores = workspace.scores
    partial_sums = workspace.partial_sums
    transposed_buffer = partial_sums + sum_size
    has_matvec = coef.size > 0
    has_rmatvec = len(sums) * column_count > 0
    is_sequential = should_read_sequentially(X, output_count)
    if is_sequential:
        prefetching_products = 0
    elif has_matvec and has_rmatvec:
        prefetching_products = 2
    else:
        prefetching_products = 1

    loss = loss_error = weight = weight_error = 0.0
    first_row = unflushed_rows = 0
    while first_row < row_count:
        count = minimum(stride, row_count - first_row)
        block = get_block(X, is_row_major, first_row, count, 0, prefetching_products)
        if is_narrow:
            block = dense.transpose_block(block, transposed_buffer, stride)
        initialize_scores(scores, stride, first_row, count, intercept, offset)
        if has_matvec and is_sequential:
            dense.sequential_matvec(block, get_pointer(coef), scores)
        elif has_matvec:
            _multiply_block(
                block, has_row_lines, class_count, get_pointer(coef), column_count, scores, stride
            )
        if quantity == CURVATURE:
            change = workspace.change
            initialize_scores(change, stride, first_row, count, direction_intercept, offset[:0])
            if has_matvec:
                factors = get_pointer(direction)
                _multiply_block(
                    block, has_row_lines, class_count, factors, column_count, change, stride
                )

        block_loss, block_weight = apply_link(
            quantity, class_count, workspace, first_row, count, y, weights, out
        )
        if block_weight < 0:
            return 0.0, INVALID_WEIGHT
        loss, loss_error = add_compensated(loss, loss_error + block_loss)
        weight, weight_error = add_compensated(weight, weight_error + block_weight)

        if len(sums) and sums.shape[1] > column_count:
            intercept_sums = get_pointer(sums) + column_count
            add_intercept_sums(workspace, output_count, count, intercept_sums, column_count + 1)
        if has_rmatvec:
            if not is_narrow:
                last_product = prefetching_products >> 1
                block = get_block(
                    X, is_row_major, first_row, count, last_product, prefetching_products
                )
            _multiply_block(
                block, not has_row_lines, class_count, scores, stride, partial_sums, sum_stride
            )
        first_row += count
        unflushed_rows += count
        if unflushed_rows + stride > flush_rows or first_row == row_count:
            unflushed_rows = 0
            for c in range(len(sums)):
                totals = get_pointer(sums) + c * sums.shape[1]
                flush_sums(partial_sums + c * sum_stride, totals, column_count)
    keep_alive(workspace.owner)
    return loss, weight


def sparse_pass(
    quantity: int,
    class_count: ClassCount,
    values: InputVector,
    columns: ColumnIndices,
    starts: RowStarts,
    column_count: int,
    coef: InputTable,
    intercept: InputVector,
    direction: InputTable,
    direction_intercept: InputVector,
    y: InputVector,
    weights: InputVector,
    offset: InputTable,
    out: OutputTable,
    sums: SumTable,
) -> tuple[float, float]:
    """Run `dense_pass` on the CSR matrix of `values`, `columns` and `starts`.

    `coef`, `direction` and `sums` are the tables of sparse.py, and the last row of `sums` is the
    intercept's. An index that is out of range also gives INVALID_WEIGHT.
    """
    row_count = len(starts) - 1
    output_count = len(intercept)
    width = coef.shape[1] or sums.shape[1]
    stride = minimum(tuning.BLOCK_ROWS, pad_to_vectors(row_count))
    workspace = allocate_workspace(allocate_stack_buffer(out), out, output_count, stride, sums.size)
    scores = workspace.scores
    partial_sums = workspace.partial_sums
    totals = get_pointer(sums)
    loss = loss_error = weight = weight_error = 0.0
    first_row = 0
    while first_row < row_count:
        count = minimum(stride, row_count - first_row)
        X = get_pointer(values), get_pointer(columns), get_pointer(starts) + first_row
        while (
            count > 1 and starts[first_row + count] - starts[first_row] > 2 * tuning.BLOCK_ENTRIES
        ):
            count >>= 1
        if not sparse.has_valid_indices(X, count, len(columns), column_count):
            return 0.0, INVALID_WEIGHT
        initialize_scores(scores, stride, first_row, count, intercept, offset)
        if len(coef):
            sparse.matvec(X, count, get_pointer(coef), width, class_count, scores, stride)
        if quantity == CURVATURE:
            change = workspace.change
            initialize_scores(change, stride, first_row, count, direction_intercept, offset[:0])
            sparse.matvec(X, count, get_pointer(direction), width, class_count, change, stride)

        block_loss, block_weight = apply_link(
            quantity, class_count, workspace, first_row, count, y, weights, out
        )
        if block_weight < 0:
            return 0.0, INVALID_WEIGHT
        loss, loss_error = add_compensated(loss, loss_error + block_loss)
        weight, weight_error = add_compensated(weight, weight_error + block_weight)

        if len(sums):
            add_intercept_sums(workspace, output_count, count, totals + column_count * width, 1)
            sparse.rmatvec(X, count, scores, stride, class_count, partial_sums, width)
            sparse.flush_sampled_columns(X, count, partial_sums, totals, width)
        first_row += count
    if len(sums):
        flush_sums(partial_sums, totals, column_count * width)
    keep_alive(workspace.owner)
    return loss, weight


def dense_sandwich(X: InputMatrix, factors: InputVector, sums: SumTable) -> None:
    """Write Xᵀ diag(factors) X to the zeroed `sums`, whose extra row, if any, is the intercept's.

    Each block's rows are scaled by the roots of their factors. Only the upper triangle is computed.
    """
    row_count, column_count = X.shape
    size = len(sums)
    stride = pad_to_vectors(size)
    memory = np.zeros((SANDWICH_BLOCK_ROWS + size) * stride, X.dtype)
    scaled = get_pointer(memory)
    partial_sums = scaled + SANDWICH_BLOCK_ROWS * stride
    for first_row in range(0, row_count, SANDWICH_BLOCK_ROWS):
        count = minimum(SANDWICH_BLOCK_ROWS, row_count - first_row)
        for i in range(count):
            root = np.sqrt(factors[first_row + i])
            row = scaled + i * stride
            for j in range(column_count):
                row[j] = root * X[first_row + i, j]
            fill_values(row + column_count, size - column_count, root)
        for top in range(0, size, dense.TILE_OUTPUTS):
            left = top & -get_lane_count(X)
            height = minimum(dense.TILE_OUTPUTS, size - top)
            block = dense.DenseBlock(scaled + left, count, size - left, stride, 0, 0, 0)
            target = partial_sums + (top * stride + left)
            dense.rmatvec(block, scaled + top, 1, stride, height, target, stride)
        is_float32 = get_itemsize(X) == 4
        if is_float32 or first_row % FLOAT64_FLUSH_ROWS == 0 or first_row + count == row_count:
            for j in range(size):
                totals = get_pointer(sums) + (j * size + j)
                flush_sums(partial_sums + (j * stride + j), totals, size - j)
    for i in range(size):
        for j in range(i):
            sums[i, j] = sums[j, i]
    keep_alive(memory)


def sparse_sandwich(
    values: InputVector,
    columns: ColumnIndices,
    starts: RowStarts,
    column_count: int,
    factors: InputVector,
    sums: SumTable,
) -> bool:
    """Run `dense_sandwich` on a CSR matrix. Return False if an index is out of range."""
    X = get_pointer(values), get_pointer(columns), get_pointer(starts)
    if not sparse.has_valid_indices(X, len(factors), len(columns), column_count):
        return False
    has_intercept = len(sums) > column_count
    for i, factor in enumerate(factors):
        for entry in range(starts[i], starts[i + 1]):
            sum_row = sums[columns[entry]]
            intercept_term = factor * values[entry]
            for other in range(starts[i], starts[i + 1]):
                sum_row[columns[other]] += factor * (values[entry] * values[other])
            if has_intercept:
                sum_row[column_count] += intercept_term
                sums[column_count, columns[entry]] += intercept_term
        if has_intercept:
            sums[column_count, column_count] += factor
    return True


def are_all_in_range(values: InputVector, max_value: float, must_be_integer: bool) -> bool:
    """Return whether all `values` are in [0, max_value], and integers if `must_be_integer`."""
    return are_in_range(get_pointer(values), len(values), max_value, must_be_integer)
