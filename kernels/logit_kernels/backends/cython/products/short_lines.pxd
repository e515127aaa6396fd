# cython: cdivision=True
# The products of dense.pxd for lines that fit in one vector, such as rows of a few columns.
#
# One line for each vector would leave most lanes idle, so one load takes several adjacent lines.
# `matvec` permutes each line into a *field* of 2, 4, 8 or 16 lanes, multiplies, and sums each field.
# `rmatvec` leaves the lines as loaded, and permutes each line's factor into that line's lanes.
#
# Both process whole groups of LANES lines, and leave the remaining lines to dense.pxd.

from logit_kernels.backends.cython.products.block cimport Block
from logit_kernels.backends.cython.simd.vectors cimport (
    LANES, VECTOR_BYTES, bits, compute_lane_groups, load, load_first, permute_lanes, prefetch, real,
    reduce_vectors, select_if_less, splat, store, to_bits, vec,
)
from logit_kernels.backends.cython.tuning cimport CACHE_LINE


cdef inline int choose_field_lanes(const Block *block) noexcept nogil:
    """Return the power of two that holds a line, or LANES if lines cannot share a vector."""
    cdef int field_lanes = 2 if block.stride == block.line_length and VECTOR_BYTES > 16 else LANES
    while field_lanes < block.line_length:
        field_lanes *= 2
    return field_lanes


cdef inline void prefetch_group(const Block *block, Py_ssize_t first_line, int field_lanes) noexcept nogil:
    """Issue one prefetch for each cache line that a group of LANES lines can occupy."""
    cdef int t, cache_line_values = LANES * <int>CACHE_LINE // VECTOR_BYTES
    if block.prefetch_address != NULL:
        for t in range(max(1, field_lanes * VECTOR_BYTES // <int>CACHE_LINE)):
            prefetch(
                block.prefetch_address
                + (first_line + t * cache_line_values // field_lanes) * block.prefetch_line_step
            )


cdef inline void short_line_matvec(Block *block, int field_lanes, const real *factors, real *out) noexcept nogil:
    cdef int t, lines_per_vector = LANES // field_lanes, length = block.line_length
    cdef Py_ssize_t i
    cdef const real *line = <const real *>block.values
    cdef vec sums[16]
    cdef vec index_in_field = compute_lane_groups(1) - splat(field_lanes) * compute_lane_groups(field_lanes)
    # A field's padding comes from the last lane, which a partial load sets to zero.
    cdef bits sources = to_bits(
        select_if_less(
            index_in_field, splat(length),
            index_in_field + splat(length) * compute_lane_groups(field_lanes), splat(LANES - 1),
        )
    )
    cdef vec x, factor = permute_lanes(load_first(factors, length), to_bits(index_in_field))
    for i in range(block.line_count // LANES):
        prefetch_group(block, i * LANES, field_lanes)
        for t in range(field_lanes):
            x = load_first(line, lines_per_vector * length)
            sums[t] = (permute_lanes(x, sources) if lines_per_vector > 1 else x) * factor
            line += lines_per_vector * block.stride
        store(out + i * LANES, load(out + i * LANES) + reduce_vectors(sums, field_lanes))


cdef inline void short_line_rmatvec(Block *block, int field_lanes, const real *factors, real *out) noexcept nogil:
    cdef int t, lines_per_vector = LANES // field_lanes, length = block.line_length
    cdef Py_ssize_t i
    cdef const real *line = <const real *>block.values
    cdef real lanes[16]
    cdef vec group_sums[2]
    cdef vec factor, total, line_indices = compute_lane_groups(length)
    cdef vec first = splat(0), second = first, third = first, fourth = first
    for i in range(block.line_count // LANES):
        prefetch_group(block, i * LANES, field_lanes)
        group_sums[0] = group_sums[1] = splat(0)
        for t in range(field_lanes):
            if lines_per_vector > 1:
                factor = permute_lanes(
                    load(factors + i * LANES), to_bits(line_indices + splat(t * lines_per_vector))
                )
            else:
                factor = splat(factors[i * LANES + t])
            group_sums[t % 2] = group_sums[t % 2] + load_first(line, lines_per_vector * length) * factor
            line += lines_per_vector * block.stride
        # Rotating four accumulators gives each a quarter of the terms, which bounds the rounding error.
        total = first + (group_sums[0] + group_sums[1])
        first, second, third, fourth = second, third, fourth, total
    store(lanes, (first + second) + (third + fourth))
    total = load(out)
    for t in range(lines_per_vector):
        total = total + load_first(lanes + t * length, length)
    store(out, total)


cdef inline void dispatch_short_product(
    bint is_matvec, Block *block, int field_lanes, const real *factors, real *out
) noexcept nogil:
    if is_matvec:
        short_line_matvec(block, field_lanes, factors, out)
    else:
        short_line_rmatvec(block, field_lanes, factors, out)


cdef inline Py_ssize_t multiply_short_lines(
    bint is_matvec, Block *block, const real *factors, real *out
) noexcept nogil:
    """Multiply the whole groups of lines, advance `block` past them, and return their line count."""
    cdef Py_ssize_t line_count = block.line_count // LANES * LANES
    cdef int field_lanes = choose_field_lanes(block)
    if field_lanes == LANES:
        dispatch_short_product(is_matvec, block, LANES, factors, out)
    elif field_lanes == 2:
        dispatch_short_product(is_matvec, block, 2, factors, out)
    elif field_lanes == 4 and LANES > 4:
        dispatch_short_product(is_matvec, block, 4, factors, out)
    elif LANES > 8:
        dispatch_short_product(is_matvec, block, 8, factors, out)
    block.values = <const real *>block.values + line_count * block.stride
    block.line_count -= line_count
    block.prefetch_address = NULL
    return line_count
