# cython: cdivision=True
# The two products of a dense `Block`, for a few outputs. tiles.pxd has those for many, and
# single_output.pxd takes most of the lines if there is one.
#
#     matvec:   out[c, i] += Σⱼ block[i, j] factors[c, j]    (a dot product for each line i)
#     rmatvec:  out[c, j] += Σᵢ block[i, j] factors[c, i]    (a linear combination of the lines)
#
# Row-major data uses `matvec` for scores and `rmatvec` for gradients, and column-major the reverse.
#
# Both are register-blocked. A *tile* has an accumulator, sums[4 * c + t], for each of up to
# TILE_OUTPUTS outputs c and four vectors t, so one load serves several multiplications. In `matvec`
# the vectors come from different lines, and in `rmatvec` from one. Callers pass a tile's sizes as
# constants, so that the compiler unrolls these loops and keeps the arrays in registers.
#
# In float32, an accumulator takes only PARTIAL_SUM_TERMS terms, which bounds the rounding error.

from logit_kernels.backends.cython.products.block cimport Block
from logit_kernels.backends.cython.products.short_lines cimport multiply_short_lines
from logit_kernels.backends.cython.products.single_output cimport batched_matvec, paired_rmatvec
from logit_kernels.backends.cython.simd.vectors cimport (
    IS_FLOAT32, LANES, LANE_INDICES, PARTIAL_SUM_TERMS, add_lane_pairs, keep_in_register, load,
    load_first, prefetch, prevent_inlining, real, select_if_less, splat, store, sum_each_vector, vec,
)

cdef extern from *:
    enum:
        GROUP_LINES "(LANES < 4 ? LANES : 4)"  # `matvec` reads this many lines together.
        TILE_OUTPUTS "(VECTOR_BYTES == 64 ? 4 : 2)"  # The accumulators fill half of the registers.

cdef enum:
    SINGLE_OUTPUT_LINES = 16  # An `rmatvec` tile of one output has this many: two float32 partial sums.


cdef inline bint is_prefetch_contiguous(const Block *block) noexcept nogil:
    """Return whether the lines to prefetch are adjacent in memory.

    The products then prefetch in address order, not in tile order, so that the hardware prefetcher
    also detects the stream.
    """
    return block.prefetch_line_step == block.line_length * block.prefetch_value_step


cdef inline bint suits_single_output(const Block *block) noexcept nogil:
    """Return whether single_output.pxd can prefetch for `block`, and is faster than short_lines.pxd."""
    return 2 * block.line_length > LANES and (block.prefetch_address == NULL or is_prefetch_contiguous(block))


cdef inline void skip_lines(Block *block, Py_ssize_t line_count) noexcept nogil:
    block.values = <const real *>block.values + line_count * block.stride
    block.line_count -= line_count
    if block.prefetch_address != NULL:
        block.prefetch_address += line_count * block.prefetch_line_step


cdef inline void accumulate_group_products(
    Block *block, const real **lines, const char **prefetch_addresses, Py_ssize_t j,
    Py_ssize_t tail_length, const real *factors, Py_ssize_t factor_stride, int output_count,
    vec *sums,
) noexcept nogil:
    """Add the products of each line's vector at index `j` to `sums`.

    `tail_length` is the number of values in the lines' last vector, or 0 for any other vector.
    """
    cdef vec x[4]
    cdef vec factor
    cdef int c, t
    for t in range(GROUP_LINES):
        x[t] = load_first(lines[t] + j, tail_length) if tail_length else load(lines[t] + j)
        if output_count > 1:
            keep_in_register(x[t])
        if block.prefetch_address != NULL:
            prefetch(
                prefetch_addresses[t]
                + j * block.prefetch_value_step * (GROUP_LINES if is_prefetch_contiguous(block) else 1)
            )
    for c in range(output_count):
        if tail_length:
            factor = load_first(factors + c * factor_stride + j, tail_length)
        else:
            factor = load(factors + c * factor_stride + j)
        keep_in_register(factor)
        for t in range(GROUP_LINES):
            sums[4 * c + t] = sums[4 * c + t] + x[t] * factor


cdef inline void multiply_line_group(
    Block *block, Py_ssize_t first_line, bint is_full_group, Py_ssize_t tail_start,
    const real *factors, Py_ssize_t factor_stride, int output_count, vec *group_sums,
) noexcept nogil:
    """Multiply GROUP_LINES lines by each output's factors. A partial group repeats its last line.

    In group_sums[c], each line has LANES / GROUP_LINES adjacent lanes that sum to its dot product.
    """
    cdef const real *lines[4]
    cdef const char *prefetch_addresses[4]
    cdef vec sums[16]
    cdef vec partial_sums[16]
    cdef Py_ssize_t i, j, stop
    cdef int c, t
    for t in range(GROUP_LINES):
        i = first_line + t if is_full_group else min(first_line + t, block.line_count - 1)
        lines[t] = <const real *>block.values + i * block.stride
        if block.prefetch_address == NULL:
            prefetch_addresses[t] = NULL
        elif is_prefetch_contiguous(block):
            prefetch_addresses[t] = (
                block.prefetch_address
                + first_line * block.prefetch_line_step
                + t * LANES * block.prefetch_value_step
            )
        else:
            prefetch_addresses[t] = block.prefetch_address + i * block.prefetch_line_step
    for t in range(4 * output_count):
        sums[t] = splat(0)
    accumulate_group_products(
        block, lines, prefetch_addresses, tail_start, block.line_length - tail_start, factors,
        factor_stride, output_count, sums,
    )
    j = 0
    if not IS_FLOAT32:
        while j < tail_start:
            accumulate_group_products(
                block, lines, prefetch_addresses, j, 0, factors, factor_stride, output_count, sums
            )
            j += LANES
    else:
        while j < tail_start:
            for t in range(4 * output_count):
                partial_sums[t] = splat(0)
            stop = min(tail_start, j + PARTIAL_SUM_TERMS * LANES)
            while j < stop:
                accumulate_group_products(
                    block, lines, prefetch_addresses, j, 0, factors, factor_stride, output_count,
                    partial_sums,
                )
                j += LANES
            for t in range(4 * output_count):
                sums[t] = sums[t] + partial_sums[t]
    for c in range(output_count):
        group_sums[c] = add_lane_pairs(sums[4 * c], sums[4 * c + 1])
        if GROUP_LINES == 4:
            group_sums[c] = add_lane_pairs(
                group_sums[c], add_lane_pairs(sums[4 * c + 2], sums[4 * c + 3])
            )


cdef inline void tile_matvec(
    Block *block, Py_ssize_t tail_start, const real *factors, Py_ssize_t factor_stride,
    int output_count, real *out, Py_ssize_t out_stride,
) noexcept nogil:
    """Do `matvec` for up to TILE_OUTPUTS outputs. A line's last vector starts at `tail_start`."""
    cdef vec group_sums[16]
    cdef vec sums
    cdef Py_ssize_t i = 0, first_line
    cdef int c, group
    while i < block.line_count:
        if i + LANES <= block.line_count:
            for group in range(LANES // GROUP_LINES):
                first_line = i + group * GROUP_LINES
                multiply_line_group(
                    block, first_line, True, tail_start, factors, factor_stride, output_count,
                    group_sums + 4 * group,
                )
        else:
            for group in range(LANES // GROUP_LINES):
                first_line = i + group * GROUP_LINES
                for c in range(output_count):
                    group_sums[4 * group + c] = splat(0)
                if first_line < block.line_count:
                    multiply_line_group(
                        block, first_line, False, tail_start, factors, factor_stride, output_count,
                        group_sums + 4 * group,
                    )
        for c in range(output_count):
            sums = group_sums[c]
            if LANES >= 8:
                sums = add_lane_pairs(sums, group_sums[4 + c])
            if LANES == 16:
                sums = add_lane_pairs(sums, add_lane_pairs(group_sums[8 + c], group_sums[12 + c]))
            if i + LANES > block.line_count:  # The rest of this vector may belong to another block.
                sums = select_if_less(LANE_INDICES, splat(block.line_count - i), sums, splat(0))
            store(out + c * out_stride + i, load(out + c * out_stride + i) + sums)
        i += LANES


cdef inline vec multiply_line(const real *line, Py_ssize_t length, const real *factors) noexcept nogil:
    """Return a vector whose lanes sum to line · factors. The line is read in address order."""
    cdef vec total = splat(0), even, odd
    cdef Py_ssize_t j = 0, stop, paired_length = length // (2 * LANES) * 2 * LANES
    while j < paired_length:
        even = odd = splat(0)
        stop = min(paired_length, j + 2 * PARTIAL_SUM_TERMS * LANES) if IS_FLOAT32 else paired_length
        while j < stop:
            even = even + load(line + j) * load(factors + j)
            odd = odd + load(line + j + LANES) * load(factors + j + LANES)
            j += 2 * LANES
        total = total + (even + odd)
    if j + LANES <= length:
        total = total + load(line + j) * load(factors + j)
        j += LANES
    if j < length:
        total = total + load_first(line + j, length - j) * load_first(factors + j, length - j)
    return total


cdef inline void sequential_matvec_body(const Block *block, const real *factors, real *out) noexcept nogil:
    cdef vec sums[16]
    cdef const real *line = <const real *>block.values
    cdef Py_ssize_t i = 0, t, line_count
    while i < block.line_count:
        line_count = min(LANES, block.line_count - i)
        for t in range(LANES):
            sums[t] = splat(0)
            keep_in_register(sums[t])
        for t in range(line_count):
            sums[t] = multiply_line(line, block.line_length, factors)
            line += block.stride
        store(out + i, load(out + i) + sum_each_vector(sums))
        i += LANES


cdef inline void sequential_matvec(const Block *block, const real *factors, real *out) noexcept nogil:
    """Add (line i) · factors to out[i], reading one line at a time.

    The hardware prefetcher cannot follow interleaved reads of lines that share a page, so `matvec`
    takes twice as long to get them from memory.
    """
    function = sequential_matvec_body
    prevent_inlining(function)
    function(block, factors, out)


cdef inline void matvec_body(
    const Block *source, const real *factors, Py_ssize_t factor_stride, Py_ssize_t output_count,
    real *out, Py_ssize_t out_stride,
) noexcept nogil:
    cdef Block block = source[0]
    cdef Py_ssize_t c, finished_line_count = 0
    cdef Py_ssize_t tail_start = (block.line_length - 1) // LANES * LANES
    if output_count == 1 and suits_single_output(&block):
        finished_line_count = batched_matvec(&block, factors, out)
        skip_lines(&block, finished_line_count)
    elif block.line_length <= LANES:
        for c in range(output_count):
            block = source[0]
            finished_line_count = multiply_short_lines(
                True, &block, factors + c * factor_stride, out + c * out_stride
            )
    out += finished_line_count
    while output_count > 0 and block.line_count > 0:
        if output_count >= TILE_OUTPUTS:
            tile_matvec(&block, tail_start, factors, factor_stride, TILE_OUTPUTS, out, out_stride)
        elif output_count == 3:
            tile_matvec(&block, tail_start, factors, factor_stride, 3, out, out_stride)
        elif output_count == 2:
            tile_matvec(&block, tail_start, factors, factor_stride, 2, out, out_stride)
        else:
            tile_matvec(&block, tail_start, factors, factor_stride, 1, out, out_stride)
        block.prefetch_address = NULL  # The first outputs have prefetched the next block.
        factors += TILE_OUTPUTS * factor_stride
        out += TILE_OUTPUTS * out_stride
        output_count -= TILE_OUTPUTS


cdef inline void matvec(
    const Block *source, const real *factors, Py_ssize_t factor_stride, Py_ssize_t output_count,
    real *out, Py_ssize_t out_stride,
) noexcept nogil:
    """Add (line i) · factors[c] to out[c, i]. `out` must have room for whole vectors."""
    function = matvec_body
    prevent_inlining(function)
    function(source, factors, factor_stride, output_count, out, out_stride)


cdef inline void add_rmatvec_tile(
    Block *block, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t j, int vector_count,
    Py_ssize_t tail_length, const real *factors, Py_ssize_t factor_stride, int output_count,
    real *out, Py_ssize_t out_stride,
) noexcept nogil:
    """Do `rmatvec` for the lines start:stop, and for `vector_count` vectors from index `j` on.

    `tail_length` is the number of values in the last vector if that ends the line, and otherwise 0.
    """
    cdef vec sums[16]
    cdef vec x[4]
    cdef vec factor
    cdef const real *line
    cdef real *target
    cdef Py_ssize_t i, prefetch_step = block.prefetch_line_step
    cdef Py_ssize_t prefetch_offset = start * prefetch_step + j * block.prefetch_value_step
    cdef int c, t
    if is_prefetch_contiguous(block):
        prefetch_step = ((vector_count - 1) * LANES + (tail_length or LANES)) * block.prefetch_value_step
        prefetch_offset = start * block.prefetch_line_step + j * (stop - start) * block.prefetch_value_step
    for t in range(16):
        sums[t] = splat(0)
    for i in range(start, stop):
        if IS_FLOAT32 and output_count == 1 and i == start + PARTIAL_SUM_TERMS:
            for t in range(vector_count):  # The unused accumulators keep the first partial sums.
                sums[4 + t] = sums[t]
                sums[t] = splat(0)
        line = <const real *>block.values + i * block.stride + j
        for t in range(vector_count):
            if tail_length and t == vector_count - 1:
                x[t] = load_first(line + t * LANES, tail_length)
            else:
                x[t] = load(line + t * LANES)
            if output_count > 1:
                keep_in_register(x[t])
            if block.prefetch_address != NULL:
                prefetch(block.prefetch_address + prefetch_offset + t * LANES * block.prefetch_value_step)
        prefetch_offset += prefetch_step
        for c in range(output_count):
            factor = splat(factors[c * factor_stride + i])
            for t in range(vector_count):
                sums[4 * c + t] = sums[4 * c + t] + x[t] * factor
    for c in range(output_count):
        for t in range(vector_count):
            target = out + c * out_stride + j + t * LANES
            if IS_FLOAT32 and output_count == 1:
                sums[t] = sums[t] + sums[4 + t]
            store(target, load(target) + sums[4 * c + t])


cdef inline void tile_rmatvec(
    Block *block, const real *factors, Py_ssize_t factor_stride, int output_count, real *out,
    Py_ssize_t out_stride,
) noexcept nogil:
    """Do `rmatvec` for up to TILE_OUTPUTS outputs."""
    cdef Py_ssize_t start = 0, stop, j, remaining_length
    cdef Py_ssize_t tail_length = (block.line_length - 1) % LANES + 1
    while start < block.line_count:
        stop = min(
            block.line_count,
            start + (<int>SINGLE_OUTPUT_LINES if output_count == 1 else <int>PARTIAL_SUM_TERMS),
        )
        j = 0
        while j + 4 * LANES < block.line_length:
            add_rmatvec_tile(block, start, stop, j, 4, 0, factors, factor_stride, output_count, out, out_stride)
            j += 4 * LANES
        remaining_length = block.line_length - j
        if remaining_length <= LANES:
            add_rmatvec_tile(
                block, start, stop, j, 1, tail_length, factors, factor_stride, output_count, out,
                out_stride,
            )
        elif remaining_length <= 2 * LANES:
            add_rmatvec_tile(
                block, start, stop, j, 2, tail_length, factors, factor_stride, output_count, out,
                out_stride,
            )
        elif remaining_length <= 3 * LANES:
            add_rmatvec_tile(
                block, start, stop, j, 3, tail_length, factors, factor_stride, output_count, out,
                out_stride,
            )
        else:
            add_rmatvec_tile(
                block, start, stop, j, 4, tail_length, factors, factor_stride, output_count, out,
                out_stride,
            )
        start = stop


cdef inline void rmatvec_body(
    const Block *source, const real *factors, Py_ssize_t factor_stride, Py_ssize_t output_count,
    real *out, Py_ssize_t out_stride,
) noexcept nogil:
    cdef Block block = source[0]
    cdef Py_ssize_t c, finished_line_count = 0
    if output_count == 1 and block.line_length > LANES and suits_single_output(&block):
        finished_line_count = paired_rmatvec(&block, factors, out)
        skip_lines(&block, finished_line_count)
    elif block.line_length <= LANES:
        for c in range(output_count):
            block = source[0]
            finished_line_count = multiply_short_lines(
                False, &block, factors + c * factor_stride, out + c * out_stride
            )
    factors += finished_line_count
    while output_count > 0 and block.line_count > 0:
        if output_count >= TILE_OUTPUTS:
            tile_rmatvec(&block, factors, factor_stride, TILE_OUTPUTS, out, out_stride)
        elif output_count == 3:
            tile_rmatvec(&block, factors, factor_stride, 3, out, out_stride)
        elif output_count == 2:
            tile_rmatvec(&block, factors, factor_stride, 2, out, out_stride)
        else:
            tile_rmatvec(&block, factors, factor_stride, 1, out, out_stride)
        block.prefetch_address = NULL
        factors += TILE_OUTPUTS * factor_stride
        out += TILE_OUTPUTS * out_stride
        output_count -= TILE_OUTPUTS


cdef inline void rmatvec(
    const Block *source, const real *factors, Py_ssize_t factor_stride, Py_ssize_t output_count,
    real *out, Py_ssize_t out_stride,
) noexcept nogil:
    """Add Σᵢ factors[c, i] * (line i) to out[c]. `out` must have room for whole vectors."""
    function = rmatvec_body
    prevent_inlining(function)
    function(source, factors, factor_stride, output_count, out, out_stride)
