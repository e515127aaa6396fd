# cython: cdivision=True
# The two products of one packed slice, in float64. backends/packing.pxd defines its format, and
# sparse.pxd the tables.
#
# A slice interleaves SLICE_ROWS rows that are padded to one length, so one loop advances them all,
# each with its own accumulator. Its exit is mispredicted once for the slice, where CSR's is for each
# row. The table is read with scalar loads, which are faster than gather instructions.

from libc.stdint cimport uint16_t, uint32_t, uint8_t
from libc.string cimport memcpy

from logit_kernels.backends.cython.simd.vectors cimport (
    LANES, keep_in_register, load, real, round_up, splat, store, vec,
)
from logit_kernels.backends.packing cimport SLICE_ROWS, slot_index

cdef extern from * nogil:
    void keep_scalar_in_register "keep_in_register"(real value)  # This prevents vectorisation.
    enum: IS_LITTLE_ENDIAN "PY_LITTLE_ENDIAN"

cdef struct Slice:
    const real *values  # It is NULL if all values are 1.
    const uint8_t *rows  # These are the SLICE_ROWS rows' indices in their window.
    Py_ssize_t entry_count  # This includes the padding.


cdef inline void multiply_single_output(
    bint is_matvec, const slot_index *slots, const real *values, Slice *part, real *table, real *scores
) noexcept nogil:
    cdef real row_values[SLICE_ROWS]  # These are the rows' sums in matvec, and their factors in rmatvec.
    cdef uint32_t slot, slot_pair = 0
    cdef const slot_index *end = slots + part.entry_count
    cdef int t
    for t in range(SLICE_ROWS):
        row_values[t] = 0 if is_matvec else scores[part.rows[t]]
    while slots != end:
        for t in range(SLICE_ROWS):
            slot = slots[t]
            if slot_index is uint16_t and IS_LITTLE_ENDIAN:
                if t % 2 == 0:  # Loads limit this loop's speed, so one load reads two slots.
                    memcpy(&slot_pair, slots + t, 4)
                slot = slot_pair >> 16 if t % 2 else slot_pair & 0xffff
            if is_matvec:
                row_values[t] += table[slot] if values == NULL else values[t] * table[slot]
                keep_scalar_in_register(row_values[t])
            else:
                table[slot] += row_values[t] if values == NULL else values[t] * row_values[t]
        slots += SLICE_ROWS
        if values != NULL:
            values += SLICE_ROWS
    if is_matvec:
        for t in range(SLICE_ROWS):
            scores[part.rows[t]] += row_values[t]


cdef inline void multiply_output_vector(
    bint is_matvec, const slot_index *slots, Slice *part, real *table, Py_ssize_t table_width,
    Py_ssize_t output_count, real *scores, Py_ssize_t score_stride,
) noexcept nogil:
    """Do `multiply_slice` for up to LANES outputs, with one output in each lane."""
    cdef vec row_values[SLICE_ROWS]
    cdef real lanes[SLICE_ROWS * 16]
    cdef real *table_row
    cdef vec value = splat(1)
    cdef Py_ssize_t position, c
    cdef int t
    if not is_matvec:
        for c in range(LANES):
            for t in range(SLICE_ROWS):
                lanes[t * LANES + c] = scores[min(c, output_count - 1) * score_stride + part.rows[t]]
    for t in range(SLICE_ROWS):
        row_values[t] = splat(0) if is_matvec else load(lanes + t * LANES)
        keep_in_register(row_values[t])
    for position in range(part.entry_count // SLICE_ROWS):
        for t in range(SLICE_ROWS):
            table_row = table + slots[position * SLICE_ROWS + t] * table_width
            if part.values != NULL:
                value = splat(part.values[position * SLICE_ROWS + t])
            if is_matvec:
                row_values[t] = row_values[t] + value * load(table_row)
            else:
                store(table_row, load(table_row) + value * row_values[t])
    if is_matvec:
        for t in range(SLICE_ROWS):
            keep_in_register(row_values[t])
            store(lanes + t * LANES, row_values[t])
        for c in range(output_count):
            for t in range(SLICE_ROWS):
                scores[c * score_stride + part.rows[t]] += lanes[t * LANES + c]


cdef inline void multiply_slice(
    bint is_matvec, const slot_index *slots, Slice *part, real *table, Py_ssize_t output_count,
    real *scores, Py_ssize_t score_stride,
) noexcept nogil:
    """Add (row i) · table[:, c] to scores[c, i] if `is_matvec`, or else scores[c, i] * (row i) to table[:, c]."""
    cdef Py_ssize_t c = 0
    if output_count == 1 and part.values == NULL:  # A constant NULL compiles the multiplications out.
        multiply_single_output(is_matvec, slots, NULL, part, table, scores)
    elif output_count == 1:
        multiply_single_output(is_matvec, slots, part.values, part, table, scores)
    else:
        while c < output_count:
            multiply_output_vector(
                is_matvec, slots, part, table + c, round_up(output_count, LANES),
                min(LANES, output_count - c), scores + c * score_stride, score_stride,
            )
            c += LANES
