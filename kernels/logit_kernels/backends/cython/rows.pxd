# cython: cdivision=True
# Reading and checking a block's per-row arrays: labels, weights, offsets and given scores.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from logit_kernels.backends.cython.plan cimport RowBlock
from logit_kernels.backends.cython.simd.convert cimport convert_values, gather_values, is_native
from logit_kernels.backends.cython.simd.vectors cimport (
    INTEGER_THRESHOLD, IS_FLOAT32, LANES, clear_bits, load, prefetch, real, select_if_equal, select_if_less,
    set_bits, splat, store, sum_lanes, vec,
)
from logit_kernels.backends.cython.task cimport Array

cdef enum:
    # A block reads too little of a per-row array for the hardware prefetcher to stay ahead.
    PREFETCHED_ROWS = 512


cdef inline Py_ssize_t get_row(const RowBlock *rows, Py_ssize_t i) noexcept nogil:
    """Return the index in the task's arrays of the block's row `i`."""
    return rows.start + i if rows.row_index == NULL else rows.row_index[rows.start + i]


cdef inline const real *read_row_values(
    const Array *array, const RowBlock *rows, Py_ssize_t column, real *buffer
) noexcept nogil:
    """Return the block's part of one column of `array`, padded with zeros to whole vectors.

    The result is in `buffer` unless it can be read in place. It is NULL if the array is absent.
    """
    if array.data == NULL:
        return NULL
    cdef const char *source = array.data + column * array.column_step
    if rows.count % LANES == 0 and rows.row_index == NULL and is_native(array, array.row_step):
        return <const real *>(source + rows.start * array.row_step)
    store(buffer + (rows.count - 1) // LANES * LANES, splat(0))
    if rows.row_index == NULL:
        convert_values(array, source + rows.start * array.row_step, array.row_step, rows.count, buffer)
    else:
        gather_values(array, source, array.row_step, rows.row_index + rows.start, rows.count, buffer, 1)
    return buffer


cdef inline bint are_in_range(
    const Array *array, const RowBlock *rows, const real *values, real maximum, bint are_integers
) noexcept nogil:
    """Return whether the `values` read from `array` lie in [0, maximum], and are integers if required."""
    cdef vec x, nearest_valid, invalid_lanes = splat(0)
    cdef Py_ssize_t i
    cdef double original
    cdef int64_t is_any_invalid = 0
    if IS_FLOAT32 and array.kind == c'f' and array.itemsize == 8 and not array.is_swapped:
        for i in range(rows.count):  # Rounding to float32 may have made an invalid value valid.
            memcpy(&original, array.data + get_row(rows, i) * array.row_step, 8)
            is_any_invalid |= (original < 0) | (original > maximum) | (are_integers & (original != values[i]))
        if is_any_invalid:
            return False
    i = 0
    while i < rows.count:
        prefetch(values + i + PREFETCHED_ROWS)
        x = load(values + i)
        nearest_valid = select_if_less(splat(maximum), x, splat(maximum), clear_bits(x, splat(-0.0)))
        if are_integers:
            nearest_valid = (nearest_valid + splat(INTEGER_THRESHOLD)) - splat(INTEGER_THRESHOLD)
        invalid_lanes = set_bits(invalid_lanes, select_if_equal(x, nearest_valid, splat(0), splat(1)))
        i += LANES
    return sum_lanes(invalid_lanes) == 0
