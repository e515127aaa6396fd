# Level-1 operations in one precision, at the CPU's vector width. Each Cython build exports a table.

cdef struct Level1Table:
    double (*dot)(const void *a, const void *b, Py_ssize_t count) noexcept nogil
    # This adds scale * a * b to `target`, element by element. If `b` is NULL, it counts as ones.
    void (*add)(void *target, double scale, const void *a, const void *b, Py_ssize_t count) noexcept nogil
