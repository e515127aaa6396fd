from logit_kernels.backends.packing cimport Packing

cdef class PackedRows:
    cdef Packing packing
    cdef list arrays  # These own the memory that `packing` points to.
    cdef readonly object dtype, columns, nonzero_counts
    cdef readonly tuple shape

    cdef const void *retain_array(self, array) except? NULL
