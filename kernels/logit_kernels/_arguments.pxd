# cython: cdivision=True
# The tests of a user's arguments, and the reduction, which the fast paths share.

cimport numpy as cnp
from libc.math cimport INFINITY

from logit_kernels.model.loops cimport scale_in_place


cdef inline bint is_real_type(int type_number) noexcept:
    return type_number <= cnp.NPY_LONGDOUBLE or type_number == cnp.NPY_FLOAT16


cdef inline bint is_real_array(value, int dimension_count) noexcept:
    """Return whether `value` is an ndarray, and no subclass, of booleans, integers or floats."""
    return (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_NDIM(<cnp.ndarray>value) == dimension_count
        and is_real_type(cnp.PyArray_TYPE(<cnp.ndarray>value))
    )


cdef inline bint is_vector(value, Py_ssize_t length) noexcept:
    return is_real_array(value, 1) and cnp.PyArray_DIM(<cnp.ndarray>value, 0) == length


cdef inline bint is_c_vector(value, Py_ssize_t length, int type_number) noexcept:
    """Return whether `value` is a contiguous, aligned vector in native byte order."""
    return (
        is_vector(value, length)
        and cnp.PyArray_TYPE(<cnp.ndarray>value) == type_number
        and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)
    )


cdef inline bint is_index_vector(value, Py_ssize_t length) noexcept:
    return is_c_vector(value, length, cnp.NPY_INT32) or is_c_vector(value, length, cnp.NPY_INT64)


cdef inline bint is_float_type(int type_number) noexcept:
    return type_number == cnp.NPY_FLOAT64 or type_number == cnp.NPY_FLOAT32


cdef inline bint takes_transposed_route(cnp.ndarray X, Py_ssize_t short_length, Py_ssize_t few_rows) noexcept:
    """Return whether a dense X may be too wide for one fused pass: see `routes.plan_pass`."""
    cdef Py_ssize_t min_row_count = short_length if cnp.PyArray_IS_F_CONTIGUOUS(X) else few_rows
    return cnp.PyArray_DIM(X, 1) > short_length and cnp.PyArray_DIM(X, 0) < min_row_count


cdef inline tuple reduce_sums(double loss, double weight, gradient, bint is_mean):
    """Return `(loss, gradient)`, divided by `weight` if `is_mean`, or None for an invalid weight."""
    if not 0 < weight < INFINITY:
        return None
    if not is_mean:
        return loss, gradient
    if gradient is not None:
        scale_in_place(gradient, 1 / weight)
    return loss / weight, gradient
