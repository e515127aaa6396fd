# cython: cdivision=True
"""Loops over a model's parameters. On a small problem, NumPy's overhead would exceed a pass.

Every array is contiguous float64, except the `theta` of `add_ridge`.
"""

cimport numpy as cnp
from libc.math cimport fabs

cnp.import_array()


cpdef scale_in_place(array, double factor):
    cdef double *values = <double *>cnp.PyArray_DATA(array)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(array)):
        values[i] *= factor


cpdef double add_ridge(
    double l2, factors, theta, gradient, Py_ssize_t column_count, Py_ssize_t output_count
) except? -1:
    """Return l2 / 2 Σ factors w² for the coefficients w in `theta`, and add its gradient in place.

    `factors` has one entry for each column, or is None for ones. `gradient` may be None.
    """
    theta = cnp.PyArray_FROM_OTF(theta, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)
    cdef const double *w = <const double *>cnp.PyArray_DATA(theta)
    cdef const double *column_factors = NULL if factors is None else <double *>cnp.PyArray_DATA(factors)
    cdef double *slopes = NULL if gradient is None else <double *>cnp.PyArray_DATA(gradient)
    cdef Py_ssize_t output, column, index, stride = cnp.PyArray_SIZE(theta) // output_count
    cdef double scaled, sum_of_squares = 0
    for output in range(output_count):
        for column in range(column_count):
            index = output * stride + column
            scaled = w[index] if column_factors == NULL else w[index] * column_factors[column]
            sum_of_squares += scaled * w[index]
            if slopes != NULL:
                slopes[index] += l2 * scaled
    return l2 / 2 * sum_of_squares


def sum_absolute_changes(weights, before, after):
    """Return Σ weights (|after| − |before|). If `before` is None, it counts as 0.

    The differences are taken term by term, so that a small change is not lost in two large sums.
    """
    cdef const double *scales = <const double *>cnp.PyArray_DATA(weights)
    cdef const double *old = NULL if before is None else <double *>cnp.PyArray_DATA(before)
    cdef const double *new = <const double *>cnp.PyArray_DATA(after)
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(weights)):
        total += scales[i] * (fabs(new[i]) - (0 if old == NULL else fabs(old[i])))
    return total
