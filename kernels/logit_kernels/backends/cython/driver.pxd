cimport cython

from logit_kernels.backends.cython.call cimport Call
from logit_kernels.backends.cython.task cimport Sigmoid, Strategy, Sweep


@cython.final
cdef class Driver:
    cdef Sweep sweeps[2]  # These are the entry points of the float64 and the float32 build.
    cdef Sigmoid scalar_sigmoids[2]
    cdef Strategy strategy
    cdef readonly bint is_compiled

    cpdef compute_scalar_sigmoid(self, double z)
    cdef compute_float32_sigmoid(self, double z)
    cpdef sigmoid(self, z, out=*)
    cdef int run_call(self, Call *call) except -1
    cdef compute_row_results(self, Call *call, out)
    cdef compute_sums(self, Call *call, int sum_kind)
    cdef compute_product(self, int sum_kind, X, factors, bint with_intercept)


cdef to_numpy_scalar(double value)
cdef int describe_matrix(Call *call, X) except -1
