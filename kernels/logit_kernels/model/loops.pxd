cpdef scale_in_place(array, double factor)
cpdef double add_ridge(
    double l2, factors, theta, gradient, Py_ssize_t column_count, Py_ssize_t output_count
) except? -1
