cdef try_score(backend_name, X, w, intercept, offset)
cdef tuple try_sum(backend_name, int quantity, X, y, w, intercept, weights, offset, bint is_mean)
cdef try_numba_sigmoid(z)
