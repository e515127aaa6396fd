# Array access and indexing that the solver's compiled loops share.

cimport numpy as cnp


cdef inline double *get_values(cnp.ndarray array, Py_ssize_t size) except NULL:
    """Return a pointer to the `size` values of a C-contiguous float64 `array`.

    This is much cheaper than acquiring a memoryview, which matters for small problems.
    """
    if (
        array is None
        or cnp.PyArray_TYPE(array) != cnp.NPY_FLOAT64
        or not cnp.PyArray_IS_C_CONTIGUOUS(array)
        or cnp.PyArray_SIZE(array) != size
    ):
        raise TypeError(f"expected {size} contiguous float64 values")
    return <double *>cnp.PyArray_DATA(array)


cdef inline Py_ssize_t select_index(
    bint condition, Py_ssize_t if_true, Py_ssize_t if_false
) noexcept nogil:
    """Select without a branch, for an unpredictable comparison in an inner loop."""
    return if_false ^ ((if_true ^ if_false) & -<Py_ssize_t>condition)
