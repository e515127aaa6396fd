"""Each backend's sigmoid as a NumPy ufunc, which containers such as a Series know how to apply."""

cimport numpy as cnp

from logit_kernels.backends import NAMES
from logit_kernels.backends.routes import get_backend

cnp.import_array()
cnp.import_ufunc()

cdef extern from "<fenv.h>":
    int feclearexcept(int exceptions)
    int FE_ALL_EXCEPT

cdef struct Loop:
    int backend_index
    int type_number

cdef enum:
    BACKEND_COUNT = 4

# NumPy keeps pointers to these arrays. float64 comes first, so that it is the type for integers.
cdef list UFUNC_NAMES = [f"{name}_sigmoid".encode() for name in NAMES]
cdef char[4] loop_types = [cnp.NPY_FLOAT64, cnp.NPY_FLOAT64, cnp.NPY_FLOAT32, cnp.NPY_FLOAT32]
cdef cnp.PyUFuncGenericFunction loop_functions[2]
cdef Loop loops[BACKEND_COUNT][2]
cdef void *loop_pointers[BACKEND_COUNT][2]


cdef view_values(char *values, cnp.npy_intp count, cnp.npy_intp step, int type_number):
    return cnp.PyArray_New(cnp.ndarray, 1, &count, type_number, &step, values, 0, cnp.NPY_ARRAY_WRITEABLE, None)


cdef int apply_backend(char **operands, cnp.npy_intp *counts, cnp.npy_intp *steps, Loop *loop) except -1 with gil:
    """Apply a backend to one run of values."""
    backend = get_backend(NAMES[loop.backend_index])
    z = view_values(operands[0], counts[0], steps[0], loop.type_number)
    out = view_values(operands[1], counts[0], steps[1], loop.type_number)
    if cnp.PyArray_IS_C_CONTIGUOUS(out):
        backend.sigmoid(z, out)
    else:
        out[...] = backend.sigmoid(z)
    feclearexcept(FE_ALL_EXCEPT)  # NumPy would warn about lanes whose results the kernel discards.
    return 0


cdef create_ufunc(int backend_index):
    cdef int i
    for i in range(2):
        # NumPy ignores the function's result, and raises any exception that it has left set.
        loop_functions[i] = <cnp.PyUFuncGenericFunction><void *>apply_backend
        loops[backend_index][i] = Loop(backend_index, loop_types[2 * i])
        loop_pointers[backend_index][i] = &loops[backend_index][i]
    ufunc = cnp.PyUFunc_FromFuncAndData(
        loop_functions, loop_pointers[backend_index], loop_types, 2, 1, 1, cnp.PyUFunc_None,
        UFUNC_NAMES[backend_index], "Compute 1 / (1 + exp(-x)).", 0,
    )
    # Dask pickles a ufunc, as a reference to its name in its module.
    ufunc.__module__ = __name__
    globals()[ufunc.__name__] = ufunc
    return ufunc


SIGMOID_UFUNCS = {NAMES[index]: create_ufunc(index) for index in range(BACKEND_COUNT)}
