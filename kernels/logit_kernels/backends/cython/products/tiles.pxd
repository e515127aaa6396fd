# cython: cdivision=True
# The dense products for many outputs, as matrix multiplication after Goto and van de Geijn.
#
# They compute out += factors @ M, where M is a block or its transpose, in three levels:
#
# 1. `multiply_tiled` copies a submatrix of M into contiguous *strips*, which stay in the L2 cache. A
#    strip has `depth` rows of M, and is one or TILE_VECTORS vectors wide.
# 2. `multiply_strips` takes TILE_HEIGHT rows of `factors`, which stay in L1, through every strip.
# 3. `multiply_tile` accumulates their product with one strip, a *tile* of `out`, in registers.

from logit_kernels.backends.cython.products.block cimport Block
from logit_kernels.backends.cython.simd.vectors cimport (
    IS_FLOAT32, LANES, add_widened, keep_in_register, load, load_first, prefetch, prevent_inlining,
    real, round_up, select_alternate_lanes, splat, store, vec,
)
from logit_kernels.backends.cython.tuning cimport CACHE_LINE

cdef extern from *:
    enum:
        # A tile's accumulators and operands fill the vector registers.
        TILE_HEIGHT "6"
        TILE_VECTORS "(VECTOR_BYTES == 64 ? 4 : 2)"
        # In a sum over rows, these bound the terms of one accumulator, and the terms of one tile.
        TILE_SUM_TERMS "(IS_FLOAT32 ? 16 : 128)"
        TOTAL_STRIP_DEPTH "128"
        # All strips together have at most these numbers of rows and columns.
        MAX_STRIP_DEPTH "256"
        MAX_STRIPS_WIDTH "(IS_FLOAT32 ? 256 : 128)"

cdef struct TiledProduct:  # These are the operands of out[c] += Σᵢ factors[c, i] * M[i].
    const real *factors
    Py_ssize_t factor_stride, output_count
    void *out
    Py_ssize_t out_stride
    bint is_total  # If so, `out` is float64, and holds sums over rows with the documented accuracy.
    real *strips  # It has room for MAX_STRIP_DEPTH * MAX_STRIPS_WIDTH values.
    const char *prefetch_address
    Py_ssize_t prefetch_step  # The address advances by this many bytes for each row of a strip.


cdef inline void transpose_vectors(vec *vectors) noexcept nogil:
    """Transpose the square matrix of LANES vectors in place, in log2(LANES) rounds of shuffles."""
    cdef vec shuffled[16]
    cdef int t, width = LANES
    while width > 1:
        for t in range(LANES // 2):
            shuffled[t] = select_alternate_lanes(vectors[2 * t], vectors[2 * t + 1], 0)
            shuffled[LANES // 2 + t] = select_alternate_lanes(vectors[2 * t], vectors[2 * t + 1], 1)
        for t in range(LANES):
            vectors[t] = shuffled[t]
        width //= 2


cdef inline void write_transposed_body(
    const real *lines, Py_ssize_t stride, Py_ssize_t line_count, Py_ssize_t row_count, real *out
) noexcept nogil:
    cdef vec square[16]
    cdef Py_ssize_t i = 0, c, left, row
    cdef int t
    while i + LANES <= row_count and line_count >= LANES:
        for c in range((line_count + LANES - 1) // LANES):
            left = min(c * LANES, line_count - LANES)  # The last square overlaps the previous one.
            for t in range(LANES):
                square[t] = load(lines + (left + t) * stride + i)
            transpose_vectors(square)
            for t in range(LANES):
                store(out + (i + t) * line_count + left, square[t])
        i += LANES
    for c in range(line_count):
        for row in range(i, row_count):
            out[row * line_count + c] = lines[c * stride + row]


cdef inline void write_transposed(
    const real *lines, Py_ssize_t stride, Py_ssize_t line_count, Py_ssize_t row_count, real *out
) noexcept nogil:
    """Set out[i, c] to lines[c, i]. `out` is contiguous, with the shape (row_count, line_count)."""
    function = write_transposed_body
    prevent_inlining(function)
    function(lines, stride, line_count, row_count, out)


cdef inline void copy_to_strip(
    const Block *block, bint is_transposed, Py_ssize_t top, Py_ssize_t depth, Py_ssize_t left,
    real *out, Py_ssize_t out_stride,
) noexcept nogil:
    """Copy M[top : top + depth, left : left + LANES] to `out`."""
    cdef const real *values = <const real *>block.values
    cdef const real *lines[16]
    cdef vec square[16]
    cdef Py_ssize_t i = 0, value_count = min(LANES, block.line_length - left)
    cdef int t
    if not is_transposed:
        for i in range(depth):
            lines[0] = values + (top + i) * block.stride + left
            store(
                out + i * out_stride,
                load(lines[0]) if value_count == LANES else load_first(lines[0], value_count),
            )
        return
    for t in range(LANES):
        lines[t] = values + min(left + t, block.line_count - 1) * block.stride + top
    while i < depth:
        for t in range(LANES):
            square[t] = load(lines[t] + i) if i + LANES <= depth else load_first(lines[t] + i, depth - i)
        transpose_vectors(square)
        for t in range(LANES):
            store(out + (i + t) * out_stride, square[t])
        i += LANES


cdef inline void multiply_tile(
    int height, int vector_count, const real **factors, const real *strip, Py_ssize_t depth,
    TiledProduct *product, real *tile,
) noexcept nogil:
    """Set `tile` to the product of `height` rows of factors with `strip`."""
    cdef vec sums[24]
    cdef vec x[4]
    cdef vec factor
    cdef Py_ssize_t i = 0, stop, max_terms = TILE_SUM_TERMS if product.is_total else MAX_STRIP_DEPTH
    cdef int c, t
    cdef const char *prefetch_address = product.prefetch_address
    cdef Py_ssize_t prefetch_step = product.prefetch_step
    cdef vec zero = splat(0)
    keep_in_register(zero)  # Otherwise the compiler turns the loops that store it into memset.
    for c in range(height):
        for t in range(vector_count):
            store(tile + (c * TILE_VECTORS + t) * LANES, zero)
    while i < depth:
        for c in range(height):
            for t in range(vector_count):
                sums[4 * c + t] = zero
        stop = min(depth, i + max_terms)
        while i < stop:
            for t in range(vector_count):
                x[t] = load(strip + t * LANES)
                keep_in_register(x[t])
            for c in range(height):
                factor = splat(factors[c][i])
                for t in range(vector_count):
                    sums[4 * c + t] = sums[4 * c + t] + x[t] * factor
            prefetch(prefetch_address)
            prefetch_address += prefetch_step
            strip += vector_count * LANES
            i += 1
        for c in range(height):
            for t in range(vector_count):
                store(
                    tile + (c * TILE_VECTORS + t) * LANES,
                    load(tile + (c * TILE_VECTORS + t) * LANES) + sums[4 * c + t],
                )
    product.prefetch_address = prefetch_address


cdef inline void dispatch_tile(
    int vector_count, Py_ssize_t height, const real **factors, const real *strip, Py_ssize_t depth,
    TiledProduct *product, real *tile,
) noexcept nogil:
    """Call `multiply_tile` with a constant height, so that its loops are unrolled."""
    if height > 4:
        multiply_tile(TILE_HEIGHT, vector_count, factors, strip, depth, product, tile)
    elif height > 2:
        multiply_tile(4, vector_count, factors, strip, depth, product, tile)
    else:
        multiply_tile(2, vector_count, factors, strip, depth, product, tile)


cdef inline void add_tile(
    const real *tile, Py_ssize_t height, Py_ssize_t width, char *out, const TiledProduct *product
) noexcept nogil:
    """Add tile[:height, :width] to `out`, which points into `product.out`."""
    cdef Py_ssize_t c, j
    cdef double *totals
    cdef real *sums
    for c in range(height):
        totals = <double *>out + c * product.out_stride
        sums = <real *>out + c * product.out_stride
        if IS_FLOAT32 and product.is_total:
            for j in range(width // LANES):
                add_widened(totals + j * LANES, load(tile + j * LANES))
            for j in range(width // LANES * LANES, width):
                totals[j] += tile[j]
        elif width % LANES == 0:
            for j in range(width // LANES):
                store(sums + j * LANES, load(sums + j * LANES) + load(tile + j * LANES))
        else:
            for j in range(width):
                sums[j] += tile[j]
        tile += TILE_VECTORS * LANES


cdef inline Py_ssize_t choose_strip_width(Py_ssize_t remaining_width) noexcept nogil:
    return TILE_VECTORS * LANES if remaining_width > (TILE_VECTORS - 1) * LANES else LANES


cdef inline void multiply_strips(
    TiledProduct *product, Py_ssize_t top, Py_ssize_t depth, Py_ssize_t left, Py_ssize_t width
) noexcept nogil:
    """Add the product with M[top : top + depth, left : left + width], which the strips hold."""
    cdef const real *factors[TILE_HEIGHT]
    cdef const real *strip
    cdef real tile[6 * 4 * 16]  # This is the largest tile of any build.
    cdef char *out
    cdef Py_ssize_t first_output = 0, height, j, cache_line
    cdef Py_ssize_t itemsize = 8 if product.is_total else sizeof(real)
    cdef Py_ssize_t tile_width = TILE_VECTORS * LANES
    cdef int c
    while first_output < product.output_count:
        height = min(<Py_ssize_t>TILE_HEIGHT, product.output_count - first_output)
        j = 0
        for c in range(TILE_HEIGHT):  # Select these outputs' factors, and prefetch the next ones.
            factors[c] = product.factors + (first_output + min(c, height - 1)) * product.factor_stride + top
            for cache_line in range(depth * <int>sizeof(real) // <int>CACHE_LINE):
                prefetch(
                    <const char *>(factors[c] + TILE_HEIGHT * product.factor_stride) + CACHE_LINE * cache_line
                )
        while j < width:
            out = <char *>product.out + (first_output * product.out_stride + left + j) * itemsize
            strip = product.strips + j * round_up(depth, LANES)
            for c in range(TILE_HEIGHT):
                for cache_line in range(tile_width * itemsize // <int>CACHE_LINE):
                    prefetch(out + c * product.out_stride * itemsize + CACHE_LINE * cache_line + (CACHE_LINE - 1))
            if choose_strip_width(width - j) == tile_width:
                dispatch_tile(TILE_VECTORS, height, factors, strip, depth, product, tile)
            else:
                dispatch_tile(1, height, factors, strip, depth, product, tile)
            if width - j >= tile_width:
                add_tile(tile, height, tile_width, out, product)
            else:
                add_tile(tile, height, min(choose_strip_width(width - j), width - j), out, product)
            j += choose_strip_width(width - j)
        first_output += TILE_HEIGHT


cdef inline void multiply_tiled_body(const Block *block, bint is_transposed, TiledProduct *product) noexcept nogil:
    cdef Py_ssize_t row_count = block.line_length if is_transposed else block.line_count
    cdef Py_ssize_t column_count = block.line_count if is_transposed else block.line_length
    cdef Py_ssize_t top, depth, max_depth, left = 0, width, j, t
    # Only a contiguous block is prefetched. Otherwise a cached address saves the tiles a branch.
    product.prefetch_address = <const char *>product.strips
    product.prefetch_step = 0
    if block.prefetch_address != NULL and block.prefetch_line_step == block.line_length * block.prefetch_value_step:
        product.prefetch_address = block.prefetch_address
        product.prefetch_step = min(
            <Py_ssize_t>CACHE_LINE,
            TILE_VECTORS * LANES * block.prefetch_value_step
            // ((product.output_count + (TILE_HEIGHT - 1)) // <int>TILE_HEIGHT),
        )
    while left < column_count:
        top = 0
        width = min(MAX_STRIPS_WIDTH, column_count - left)
        while top < row_count:
            max_depth = TOTAL_STRIP_DEPTH if product.is_total or not IS_FLOAT32 else MAX_STRIP_DEPTH
            depth = min(max_depth, row_count - top)
            j = 0
            while j < width:
                for t in range(choose_strip_width(width - j) // LANES):
                    copy_to_strip(
                        block, is_transposed, top, depth, left + j + t * LANES,
                        product.strips + j * round_up(depth, LANES) + t * LANES, choose_strip_width(width - j),
                    )
                j += choose_strip_width(width - j)
            multiply_strips(product, top, depth, left, width)
            top += depth
        left += width


cdef inline void multiply_tiled(const Block *block, bint is_transposed, TiledProduct *product) noexcept nogil:
    """Compute `matvec` of dense.pxd if `is_transposed`, and otherwise its `rmatvec`.

    The block's lines are the columns of M in the first case, and its rows in the second.
    """
    function = multiply_tiled_body
    prevent_inlining(function)
    function(block, is_transposed, product)
