"""How a dense pass divides X into blocks, and what each block prefetches.

Conditions use `&` and `|`, because each `and` or `or` adds a branch that Numba is slow to compile.
"""

from ... import tuning
from ..contract import Array
from .dense import MAX_NARROW_COLUMNS, TILE_VECTORS, DenseBlock
from .internals import inline_subroutine
from .maths import get_itemsize
from .sums import get_run_length
from .vectors import MAX_LANES, get_address, get_lane_count, get_pointer, minimum

# Partial sums are flushed after this many rows, which keeps the promised accuracy. In float32,
# that is 8 of the runs of `dense.rmatvec`.
FLOAT32_BINARY_FLUSH_ROWS = 128
FLOAT32_SOFTMAX_FLUSH_ROWS = 64
FLOAT64_FLUSH_ROWS = 1024
FLOAT32_COLUMN_RUNS = 4  # A float32 block of columns has this many runs, and is always flushed.
FLOAT64_COLUMN_FLUSH_BLOCKS = 4  # In float64, blocks of columns are flushed in groups of this many.


@inline_subroutine
def should_read_sequentially(X: Array, output_count: int) -> bool:
    """Return whether the rows come from main memory, and suit the hardware prefetcher."""
    itemsize = get_itemsize(X)
    column_count = X.shape[1]
    has_suitable_rows = (
        (X.strides[1] == itemsize)
        & (column_count > TILE_VECTORS * get_lane_count(X))
        & (column_count * itemsize <= tuning.IN_ORDER_BYTES)
    )
    return has_suitable_rows & (output_count == 1) & (X.size * itemsize > tuning.CACHED_BYTES)


@inline_subroutine
def plan_blocks(X: Array, output_count: int) -> tuple[bool, bool, int, int]:
    """Return `(is_row_major, is_narrow, block_rows, flush_rows)`. Narrow blocks are transposed."""
    itemsize = get_itemsize(X)
    is_float32 = itemsize == 4
    column_count = X.shape[1]
    row_bytes = column_count * itemsize
    is_row_major = (X.strides[0] != itemsize) | ((X.strides[1] == itemsize) & (column_count != 1))
    has_short_rows = (column_count >= 2) & (column_count <= MAX_NARROW_COLUMNS)
    is_narrow = is_row_major & has_short_rows & (X.strides[0] == row_bytes)
    if is_narrow or not is_row_major:
        if is_float32:
            block_rows = FLOAT32_COLUMN_RUNS * get_run_length(X) * get_lane_count(X)
            return is_row_major, is_narrow, block_rows, block_rows
        block_rows = tuning.COLUMN_RUN_BYTES // itemsize
        return is_row_major, is_narrow, block_rows, FLOAT64_COLUMN_FLUSH_BLOCKS * block_rows

    max_bytes = minimum(output_count, 2) * tuning.BLOCK_BYTES
    if should_read_sequentially(X, output_count):
        max_bytes = tuning.STREAMED_BYTES
    block_rows = tuning.BLOCK_ROWS
    if minimum(block_rows, len(X)) * row_bytes > max_bytes:
        block_rows = (max_bytes // row_bytes) & -MAX_LANES
    flush_rows = FLOAT64_FLUSH_ROWS
    if is_float32:
        flush_rows = FLOAT32_BINARY_FLUSH_ROWS if output_count == 1 else FLOAT32_SOFTMAX_FLUSH_ROWS
    return True, False, minimum(block_rows, flush_rows) or MAX_LANES, flush_rows


@inline_subroutine
def get_block(
    X: Array,
    is_row_major: bool,
    first_row: int,
    row_count: int,
    product_index: int,
    product_count: int,
) -> DenseBlock:
    """Return a view of `row_count` rows for one product.

    `product_count` products, which is 0, 1 or 2, share the prefetching of the next block equally,
    and `product_index` selects this one's share.
    """
    row_step, column_step = X.strides
    itemsize = get_itemsize(X)
    column_count = X.shape[1]
    values = get_pointer(X) + first_row * (row_step // itemsize)
    next_block = get_address(values) + row_count * row_step
    share_address = next_block + product_index * row_count * (row_step >> 1)
    step_shift = product_count >> 1  # Two products each prefetch at half the rate.
    should_prefetch = (X.size * itemsize > tuning.CACHED_BYTES) & (product_count > 0)
    if is_row_major:
        address = share_address if should_prefetch else 0
        prefetching = address, row_step >> step_shift, column_step >> step_shift
        return DenseBlock(values, row_count, column_count, row_step // itemsize, *prefetching)
    should_prefetch &= column_count * row_count * itemsize <= tuning.WIDE_BLOCK_BYTES
    address = share_address if should_prefetch else 0
    prefetching = address, column_step, row_step >> step_shift
    return DenseBlock(values, column_count, row_count, column_step // itemsize, *prefetching)
