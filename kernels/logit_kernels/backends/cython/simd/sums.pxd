# cython: cdivision=True
# Accurate sums over many rows: short runs in working precision, added to compensated totals.

from libc.stdint cimport int64_t, uint32_t

from logit_kernels.backends.cython.simd.vectors cimport (
    LANES, MAX_SUM_DEPTH, load, real, splat, sum_lanes, vec,
)

cdef enum:
    # Flushing all of a sparse table would cost more than its product. Instead, one entry of each
    # interval of this length flushes its own column, so that frequent columns are flushed often.
    FLUSH_INTERVAL = 128


cdef inline double add_with_error(double *total, double value) noexcept nogil:
    """Add `value` to `total`, and return the rounding error, which is 0 if the total is not finite.

    The error is exact if |total| ≥ |value|.
    """
    cdef double previous_total = total[0]
    total[0] = previous_total + value
    return value - (total[0] - previous_total) if total[0] - total[0] == 0 else 0


cdef inline void add_compensated(double *total_and_error, double value) noexcept nogil:
    """Add `value` by Kahan's method."""
    total_and_error[1] = add_with_error(total_and_error, value + total_and_error[1])


cdef inline double sum_values(const real *values, Py_ssize_t count) noexcept nogil:
    """Sum `count` values, which are padded with zeros to a whole number of vectors."""
    cdef vec sums
    cdef double total = 0
    cdef Py_ssize_t i = 0, stop
    while i < count:
        sums = splat(0)
        stop = min(count, i + MAX_SUM_DEPTH * LANES)
        while i < stop:
            sums = sums + load(values + i)
            i += LANES
        total += sum_lanes(sums)
    return total


cdef inline int64_t choose_flush_entry(int64_t interval) noexcept nogil:
    """Return one entry of this interval, by a 7-bit hash, so that no periodic column is missed."""
    return interval * FLUSH_INTERVAL + ((<uint32_t>interval * 2654435761U) >> 25)
