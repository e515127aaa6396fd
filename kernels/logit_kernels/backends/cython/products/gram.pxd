# cython: cdivision=True
# The Gram matrix of a row-major block, which is the sum of its rows' outer products.
#
# The upper triangle is covered by the register tiles of tiles.pxd: TILE_HEIGHT rows of the result by
# TILE_VECTORS vectors. For each row x of the block, a tile adds x[top + c] times the vectors of x
# from index `left` on. A tile on the diagonal also writes below it, which callers ignore.

from logit_kernels.backends.cython.products.block cimport Block
from logit_kernels.backends.cython.products.tiles cimport TILE_HEIGHT, TILE_VECTORS
from logit_kernels.backends.cython.simd.vectors cimport (
    LANES, MAX_SUM_DEPTH, keep_in_register, load, prefetch, prevent_inlining, real, round_up, splat,
    store, vec,
)
from logit_kernels.backends.cython.tuning cimport CACHE_LINE


cdef inline void add_gram_tile(
    int height, int vector_count, Block *block, Py_ssize_t top, Py_ssize_t left, real *out
) noexcept nogil:
    """Add the tile of the Gram matrix whose first entry is out[top, left]."""
    cdef vec sums[24]
    cdef vec x[4]
    cdef vec factor, zero = splat(0)
    cdef const real *line = <const real *>block.values
    cdef const char *prefetch_address = block.prefetch_address
    cdef real *target
    cdef Py_ssize_t i, start = 0, stride = block.stride, prefetch_step = block.prefetch_line_step
    cdef int c, t
    keep_in_register(zero)  # Otherwise the compiler clears `sums` in memory, with memset.
    while start < block.line_count:
        for c in range(height):
            for t in range(vector_count):
                sums[4 * c + t] = zero
        for i in range(min(MAX_SUM_DEPTH, block.line_count - start)):
            for t in range(vector_count):
                x[t] = load(line + left + t * LANES)
                keep_in_register(x[t])
            for c in range(height):
                factor = splat(line[top + c])
                for t in range(vector_count):
                    sums[4 * c + t] = sums[4 * c + t] + x[t] * factor
            prefetch(prefetch_address)
            line += stride
            prefetch_address += prefetch_step
        for c in range(height):
            for t in range(vector_count):
                target = out + (top + c) * stride + left + t * LANES
                if top + c < block.line_length:
                    store(target, load(target) + sums[4 * c + t])
        start += MAX_SUM_DEPTH
    block.prefetch_address = prefetch_address


cdef inline void dispatch_gram_tile(
    int vector_count, Block *block, Py_ssize_t top, Py_ssize_t left, real *out
) noexcept nogil:
    """Call `add_gram_tile` with a constant height, so that its loops are unrolled."""
    cdef Py_ssize_t height = block.line_length - top
    if height > 4:
        add_gram_tile(TILE_HEIGHT, vector_count, block, top, left, out)
    elif height > 2:
        add_gram_tile(4, vector_count, block, top, left, out)
    else:
        add_gram_tile(2, vector_count, block, top, left, out)


cdef inline void add_outer_products_body(Block *block, real *out) noexcept nogil:
    cdef Py_ssize_t top = 0, left, vector_count, tile_width = TILE_VECTORS * LANES
    cdef Py_ssize_t padded_length = round_up(block.line_length, LANES)
    cdef Py_ssize_t estimated_tile_count = (
        (padded_length // <int>TILE_HEIGHT + 1) * (padded_length // tile_width + 1) // 2 + 1
    )
    # Each tile prefetches an equal part of the next block.
    block.prefetch_line_step = min(CACHE_LINE, block.prefetch_line_step // estimated_tile_count + 1)
    if block.prefetch_address == NULL:  # Prefetching a cached address saves the tiles a branch.
        block.prefetch_address = <const char *>block.values
        block.prefetch_line_step = 0
    while top < block.line_length:
        left = top // LANES * LANES
        while left < padded_length:
            vector_count = min(tile_width, padded_length - left) // LANES
            if TILE_VECTORS == 4 and vector_count == 4:
                dispatch_gram_tile(4, block, top, left, out)
            elif TILE_VECTORS == 4 and vector_count == 3:
                dispatch_gram_tile(3, block, top, left, out)
            elif vector_count == 2:
                dispatch_gram_tile(2, block, top, left, out)
            else:
                dispatch_gram_tile(1, block, top, left, out)
            left += tile_width
        top += TILE_HEIGHT


cdef inline void add_outer_products(Block *block, real *out) noexcept nogil:
    """Add the upper triangle of the Gram matrix to `out`, which has the block's stride."""
    function = add_outer_products_body
    prevent_inlining(function)
    function(block, out)
