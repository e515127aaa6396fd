# cython: cdivision=True
# The two products of a block of CSR rows, in float64. Row i has the entries starts[i]:starts[i + 1].
#
# `matvec` gathers from a *table* of coefficients, and `rmatvec` scatters into a table of sums. With
# several outputs, a column's values are adjacent in the table and padded to whole vectors, so one
# vector operation serves LANES outputs of an entry.

from libc.stdint cimport int64_t, uint32_t

from logit_kernels.backends.cython.simd.vectors cimport (
    LANES, ZERO_QUAD, gather_quad, get_lane, keep_first_lanes, load, load_quad, prefetch,
    prevent_inlining, quad, real, round_up, splat, store, sum_quad, vec,
)
from logit_kernels.backends.cython.tuning cimport COLUMN_PREFETCH_ENTRIES, VALUE_PREFETCH_ENTRIES


cdef inline double compute_row_dot(
    const real *values, const uint32_t *columns, int64_t entry, int64_t stop, int64_t block_stop,
    const real *table,
) noexcept nogil:
    """Return the product of the entries entry:stop with a table of one output.

    The last four entries are read even if some belong to later rows, and those are then masked. A
    second loop for them would mispredict its exit in most rows. No read passes `block_stop`.
    """
    cdef quad sums = ZERO_QUAD, last_terms
    cdef double terms[4]
    cdef int t
    while entry + 4 < stop:
        prefetch(values + entry + VALUE_PREFETCH_ENTRIES)
        prefetch(columns + entry + COLUMN_PREFETCH_ENTRIES)
        sums = sums + load_quad(values + entry) * gather_quad(table, columns + entry)
        entry += 4
    prefetch(values + entry + VALUE_PREFETCH_ENTRIES)
    if entry + 4 <= block_stop:
        last_terms = keep_first_lanes(load_quad(values + entry) * gather_quad(table, columns + entry), stop - entry)
    else:
        for t in range(4):
            terms[t] = values[entry + t] * table[columns[entry + t]] if entry + t < stop else 0
        last_terms = load_quad(terms)
    sums = sums + last_terms
    return sum_quad(sums)


cdef inline void scatter_row(
    const real *values, const uint32_t *columns, int64_t entry, int64_t stop, real factor, real *table,
    bint is_prefetching,
) noexcept nogil:
    """Add `factor` times the entries entry:stop to a table of one output."""
    cdef int t
    while entry + 4 <= stop:
        if is_prefetching:
            prefetch(values + entry + VALUE_PREFETCH_ENTRIES)
            prefetch(columns + entry + COLUMN_PREFETCH_ENTRIES)
        for t in range(4):
            table[columns[entry + t]] += values[entry + t] * factor
        entry += 4
    while entry < stop:
        table[columns[entry]] += values[entry] * factor
        entry += 1


cdef inline vec compute_row_dots(
    const real *values, const uint32_t *columns, int64_t entry, int64_t stop, const real *table,
    Py_ssize_t table_width,
) noexcept nogil:
    """Return the products of the entries entry:stop with the first LANES outputs of `table`."""
    cdef vec first = splat(0), second = splat(0)
    while entry + 2 <= stop:
        first = first + splat(values[entry]) * load(table + columns[entry] * table_width)
        second = second + splat(values[entry + 1]) * load(table + columns[entry + 1] * table_width)
        entry += 2
    if entry < stop:
        first = first + splat(values[entry]) * load(table + columns[entry] * table_width)
    return first + second


cdef inline void csr_matvec_body(
    const real *values, const uint32_t *columns, const int64_t *starts, Py_ssize_t row_count,
    const real *table, Py_ssize_t output_count, real *out, Py_ssize_t out_stride,
) noexcept nogil:
    cdef Py_ssize_t i, c, t, table_width = round_up(output_count, LANES)
    cdef int64_t start = starts[0], stop, block_stop = starts[row_count]
    cdef vec sums
    if output_count == 1:
        for i in range(row_count):
            stop = starts[i + 1]
            out[i] += compute_row_dot(values, columns, start, stop, block_stop, table)
            start = stop
        return
    for i in range(row_count):
        c = 0
        while c < output_count:
            sums = compute_row_dots(values, columns, starts[i], starts[i + 1], table + c, table_width)
            for t in range(min(LANES, output_count - c)):
                out[(c + t) * out_stride + i] += get_lane(sums, t)
            c += LANES


cdef inline void csr_matvec(
    const real *values, const uint32_t *columns, const int64_t *starts, Py_ssize_t row_count,
    const real *table, Py_ssize_t output_count, real *out, Py_ssize_t out_stride,
) noexcept nogil:
    """Add (row i) · table[:, c] to out[c, i]. With one output, prefetch the next block."""
    function = csr_matvec_body
    prevent_inlining(function)
    function(values, columns, starts, row_count, table, output_count, out, out_stride)


cdef inline void csr_rmatvec_body(
    const real *values, const uint32_t *columns, const int64_t *starts, Py_ssize_t row_count,
    const real *factors, Py_ssize_t factor_stride, Py_ssize_t output_count, real *table,
    bint is_prefetching,
) noexcept nogil:
    cdef Py_ssize_t i, c, t, table_width = round_up(output_count, LANES)
    cdef int64_t entry
    cdef real lanes[16]
    cdef real *target
    cdef vec row_factors
    if output_count == 1:
        for i in range(row_count):
            if is_prefetching:  # A constant compiles the test out of the row's loop.
                scatter_row(values, columns, starts[i], starts[i + 1], factors[i], table, True)
            else:
                scatter_row(values, columns, starts[i], starts[i + 1], factors[i], table, False)
        return
    for i in range(row_count):
        c = 0
        while c < output_count:
            for t in range(LANES):  # The table's padding receives copies of the last output.
                lanes[t] = factors[min(c + t, output_count - 1) * factor_stride + i]
            row_factors = load(lanes)
            for entry in range(starts[i], starts[i + 1]):
                target = table + columns[entry] * table_width + c
                store(target, load(target) + splat(values[entry]) * row_factors)
            c += LANES


cdef inline void csr_rmatvec(
    const real *values, const uint32_t *columns, const int64_t *starts, Py_ssize_t row_count,
    const real *factors, Py_ssize_t factor_stride, Py_ssize_t output_count, real *table,
    bint is_prefetching,
) noexcept nogil:
    """Add Σᵢ factors[c, i] * (row i) to table[:, c], and prefetch the next block if `is_prefetching`."""
    function = csr_rmatvec_body
    prevent_inlining(function)
    function(values, columns, starts, row_count, factors, factor_stride, output_count, table, is_prefetching)
