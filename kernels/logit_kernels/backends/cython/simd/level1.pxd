# cython: cdivision=True
# The functions of `Level1Table`, for the solver's coordinate descent. It calls them once for each
# coordinate, where BLAS's call overhead and threads would cost more than the arithmetic.

from logit_kernels.backends.cython.simd.vectors cimport (
    LANES, load, load_first, real, splat, sum_lanes, vec,
)
from logit_kernels.backends.level1 cimport Level1Table


cdef inline double compute_dot(const real *a, const real *b, Py_ssize_t count) noexcept nogil:
    """Return a · b. Four accumulators hide the latency of addition."""
    cdef vec first = splat(0), second = first, third = first, fourth = first
    cdef Py_ssize_t i = 0
    while i + 4 * LANES <= count:
        first = first + load(a + i) * load(b + i)
        second = second + load(a + i + LANES) * load(b + i + LANES)
        third = third + load(a + i + 2 * LANES) * load(b + i + 2 * LANES)
        fourth = fourth + load(a + i + 3 * LANES) * load(b + i + 3 * LANES)
        i += 4 * LANES
    while i < count:
        first = first + load_first(a + i, min(LANES, count - i)) * load_first(b + i, min(LANES, count - i))
        i += LANES
    return sum_lanes((first + second) + (third + fourth))


cdef inline void add_product(real *target, double scale, const real *a, const real *b, Py_ssize_t count) noexcept nogil:
    """Add scale * a * b to `target`, element by element. If `b` is NULL, it counts as ones."""
    cdef Py_ssize_t i
    cdef real factor = scale
    if b == NULL:
        for i in range(count):
            target[i] += factor * a[i]
    else:
        for i in range(count):
            target[i] += factor * a[i] * b[i]


cdef inline void define_level1_table(Level1Table *table) noexcept nogil:
    table.dot = <double (*)(const void *, const void *, Py_ssize_t) noexcept nogil>compute_dot
    table.add = <void (*)(void *, double, const void *, const void *, Py_ssize_t) noexcept nogil>add_product
