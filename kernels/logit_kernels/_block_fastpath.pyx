# cython: cdivision=True
"""The fast path of the Python, NumPy and Numba backends. _fastpath.pyx describes its contract.

It serves a binary model on a dense or CSR matrix that needs no conversion, once the backend has been
loaded. It cuts the rows as backends/blockwise.py does, so that both give the same bits.
"""

cimport cython
cimport numpy as cnp
from libc.float cimport DBL_MAX
from libc.stdint cimport int64_t

from logit_kernels._arguments cimport (
    is_c_vector, is_float_type, is_index_vector, is_real_array, is_vector, reduce_sums,
    takes_transposed_route,
)
from logit_kernels.backends.cython.task cimport LOSS, PROBABILITY

import numpy as np

from logit_kernels.backends import BACKENDS
from logit_kernels.backends.blockwise import (
    FLOAT64, OPERATION_NAMES, QUIET_CONTEXT, SPARSE_ENTRY_WORK, Block, Blockwise, plan_chunk_bounds,
)
from logit_kernels.backends.contract import InvalidValueError, Model, SparseRows
from logit_kernels.backends.threads.pool import run_chunks
from logit_kernels.data.arrays import is_sparse
from logit_kernels.data.design import Dense
from logit_kernels.data.loops import has_valid_structure
from logit_kernels.data.sparse import Sparse

cnp.import_array()

cdef extern from *:
    enum:  # setup.py defines these from tuning.py.
        FEW_ROWS, LINK_WORK, MIN_SPARSE_SPLIT_WORK, MIN_SPLIT_WORK, SHORT_COLUMN_LENGTH, SLAB_ROWS

cdef dict backends = BACKENDS
cdef object NO_SUMS = np.empty((0, 0))
cdef object create_tuple = tuple.__new__  # It skips the Python code of a named tuple's constructor.
cdef dict direct_calls = {}  # These are results of `get_direct_call`, by name and type numbers.


cdef inline create_vector(cnp.npy_intp length, int type_number):
    return cnp.PyArray_EMPTY(1, &length, type_number, 0)


cdef inline create_sums(Py_ssize_t row_count, Py_ssize_t column_count):
    cdef cnp.npy_intp[2] shape = [row_count, column_count]
    return cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, 0)


cdef inline reshape_vector(cnp.ndarray vector, Py_ssize_t row_count, Py_ssize_t column_count):
    cdef cnp.npy_intp[2] lengths = [row_count, column_count]
    cdef cnp.PyArray_Dims shape
    shape.ptr = lengths
    shape.len = 2
    return cnp.PyArray_Newshape(vector, &shape, cnp.NPY_CORDER)


cdef inline as_column(cnp.ndarray vector):
    return reshape_vector(vector, cnp.PyArray_SIZE(vector), 1)


cdef bint are_values_in_range(const cython.floating *values, Py_ssize_t count, double maximum) noexcept:
    cdef Py_ssize_t i
    cdef cython.floating limit = maximum, invalid = 0
    for i in range(count):  # The compiler vectorises a selection, but not a count.
        invalid = invalid if (values[i] >= 0) & (values[i] <= limit) else 1
    return invalid == 0


cdef bint is_in_range(cnp.ndarray vector, double maximum) noexcept:
    if cnp.PyArray_TYPE(vector) == cnp.NPY_FLOAT32:
        return are_values_in_range(<const float *>cnp.PyArray_DATA(vector), cnp.PyArray_SIZE(vector), maximum)
    return are_values_in_range(<const double *>cnp.PyArray_DATA(vector), cnp.PyArray_SIZE(vector), maximum)


cdef tuple get_numba_call(backend, str name, int type_number, int index_type_number):
    """Return `get_direct_call` of backends/numba/operations.py. A dense pass has the index type −1."""
    key = name, type_number, index_type_number
    call = direct_calls.get(key)
    if call is None:
        index_dtype = None if index_type_number < 0 else cnp.PyArray_DescrFromType(index_type_number)
        call = backend.kernels.get_direct_call(name, cnp.PyArray_DescrFromType(type_number), index_dtype)
        direct_calls[key] = call
    return call


@cython.final
@cython.freelist(1)
cdef class BlockCall:
    """The checked arguments of one call. Every array has the pass's precision."""

    cdef object backend, X, y, w, intercept, weights, offset, out
    cdef int quantity, type_number
    cdef Py_ssize_t row_count, column_count
    cdef bint is_compiled, is_sparse
    cdef list chunk_bounds  # It is None if there is only one chunk.
    cdef object design

    cdef bint try_set_model(self, backend_name, int quantity, X, w, intercept, offset) except -1:
        self.backend = backends.get(backend_name) if type(backend_name) is str else None
        if type(self.backend) is not Blockwise or not (intercept is None or isinstance(intercept, float)):
            return False
        if not (is_real_array(w, 1) and is_float_type(cnp.PyArray_TYPE(w))):
            return False
        self.is_compiled = self.backend.is_compiled
        self.quantity = quantity
        self.type_number = cnp.PyArray_TYPE(w)
        self.column_count = cnp.PyArray_DIM(w, 0)
        self.w = w
        self.intercept = intercept
        self.offset = offset
        if not (self.try_set_dense(X) if is_real_array(X, 2) else self.try_set_csr(X)):
            return False
        return (
            self.row_count > 0
            and self.column_count > 0
            and is_c_vector(w, self.column_count, self.type_number)
            and (offset is None or is_c_vector(offset, self.row_count, self.type_number))
        )

    cdef bint try_set_dense(self, cnp.ndarray X) except -1:
        cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(X)
        self.X = X
        self.row_count = cnp.PyArray_DIM(X, 0)
        if not (
            cnp.PyArray_TYPE(X) == self.type_number
            and cnp.PyArray_DIM(X, 1) == self.column_count
            and cnp.PyArray_ISBEHAVED_RO(X)
            and (cnp.PyArray_STRIDE(X, 0) == itemsize or cnp.PyArray_STRIDE(X, 1) == itemsize)
        ):
            return False
        if not self.is_compiled:
            return self.row_count <= SLAB_ROWS
        cdef double work = <double>self.row_count * (self.column_count + LINK_WORK) * itemsize
        if work >= MIN_SPLIT_WORK:
            self.split_rows(Dense(X), work)
        return not takes_transposed_route(X, SHORT_COLUMN_LENGTH, FEW_ROWS)

    cdef bint try_set_csr(self, X) except -1:
        if not (self.type_number == cnp.NPY_FLOAT64 and is_sparse(X) and X.format == "csr"):
            return False
        shape, values, columns, starts = X.shape, X.data, X.indices, X.indptr
        if len(shape) != 2 or shape[1] != self.column_count or not is_real_array(values, 1):
            return False
        cdef Py_ssize_t entry_count = cnp.PyArray_DIM(values, 0)
        self.is_sparse = True
        self.row_count = shape[0]
        if not (
            self.row_count <= SLAB_ROWS
            and is_c_vector(values, entry_count, cnp.NPY_FLOAT64)
            and is_index_vector(columns, entry_count)
            and is_index_vector(starts, self.row_count + 1)
        ):
            return False
        if self.is_compiled:
            work = (<Py_ssize_t>SPARSE_ENTRY_WORK * entry_count + LINK_WORK * self.row_count) * sizeof(double)
            if work >= MIN_SPARSE_SPLIT_WORK:
                self.split_rows(Sparse(X), work)
                return True
            starts = cnp.PyArray_FROM_OT(starts, cnp.NPY_INT64)
            if (<const int64_t *>cnp.PyArray_DATA(starts))[0] != 0:
                return False
        elif not (has_valid_structure(columns, starts, self.column_count) and starts[0] == 0):
            return False
        self.X = create_tuple(SparseRows, (values, columns, starts, shape))
        return True

    cdef int split_rows(self, design, double work) except -1:
        self.design = design
        self.chunk_bounds = plan_chunk_bounds(design, work, 0 if self.quantity == PROBABILITY else self.column_count)
        return 0

    cdef bint try_set_labels(self, y, weights) except -1:
        """The Numba backend checks the values in its pass."""
        if not is_vector(y, self.row_count):
            return False
        if not is_c_vector(y, self.row_count, self.type_number):
            # Rounding a wider float could make an invalid label valid.
            if self.row_count > SLAB_ROWS or cnp.PyArray_ISFLOAT(y):
                return False
            y = cnp.PyArray_Cast(y, self.type_number)
        # The general path checks whether float32 can hold the weights.
        if weights is not None and not (
            self.type_number == cnp.NPY_FLOAT64 and is_c_vector(weights, self.row_count, cnp.NPY_FLOAT64)
        ):
            return False
        self.y = y
        self.weights = weights
        return self.is_compiled or (is_in_range(y, 1) and (weights is None or is_in_range(weights, DBL_MAX)))

    cdef call_kernel(self):
        """Call the Python or the NumPy backend. A sum returns its `Sums`."""
        block = create_tuple(Block, (self.X, self.y, self.weights, self.offset))
        model = Model(self.w, self.intercept, False)
        if self.quantity == PROBABILITY:
            return QUIET_CONTEXT.copy().run(self.backend.kernels.score, block, model, self.out)
        return QUIET_CONTEXT.copy().run(getattr(self.backend.kernels, OPERATION_NAMES[self.quantity]), block, model)

    cdef select_rows(self, array, int chunk):
        return array if self.chunk_bounds is None else array[self.chunk_bounds[chunk] : self.chunk_bounds[chunk + 1]]

    cdef select_sparse_rows(self, int chunk):
        if self.chunk_bounds is None:
            return self.X
        return self.design.read_block(self.chunk_bounds[chunk], self.chunk_bounds[chunk + 1], FLOAT64)

    cpdef tuple run_numba_chunk(self, int chunk):
        """Return `(loss, weight, gradient)`. backends/numba/passes.py documents the arguments."""
        cdef Py_ssize_t sum_count = self.column_count + (self.intercept is not None)
        cdef bint has_gradient = self.quantity > LOSS
        if self.is_sparse:
            values, columns, starts, _ = self.select_sparse_rows(chunk)
            call = get_numba_call(self.backend, "sparse_pass", self.type_number, cnp.PyArray_TYPE(columns))
        else:
            call = get_numba_call(self.backend, "dense_pass", self.type_number, -1)
        run_pass, no_vector, no_table, intercepts = call
        if self.intercept is not None:
            intercepts = create_vector(1, self.type_number)
            intercepts[0] = self.intercept
        y = no_vector if self.y is None else self.select_rows(self.y, chunk)
        weights = no_vector if self.weights is None else self.select_rows(self.weights, chunk)
        offset = no_table if self.offset is None else as_column(self.select_rows(self.offset, chunk))
        out = no_table if self.out is None else as_column(self.select_rows(self.out, chunk))
        if self.is_sparse:
            coef = as_column(self.w)
            sums = create_sums(self.column_count + 1, 1) if has_gradient else NO_SUMS
            loss, weight = run_pass(
                self.quantity, None, values, columns, starts, self.column_count, coef, intercepts,
                coef, intercepts, y, weights, offset, out, sums,
            )
            return loss, weight, sums.ravel()[:sum_count] if has_gradient else None
        coef = reshape_vector(self.w, 1, self.column_count)
        sums = create_sums(1, sum_count) if has_gradient else NO_SUMS
        loss, weight = run_pass(
            self.quantity, None, self.select_rows(self.X, chunk), coef, intercepts, coef, intercepts,
            y, weights, offset, out, sums,
        )
        return loss, weight, sums[0] if has_gradient else None

    cdef tuple run_numba(self):
        """Return the sums of `run_numba_chunk`, or None if a label, weight or index is invalid."""
        if self.chunk_bounds is None:
            results = self.run_numba_chunk(0)
            return None if results[1] < 0 else results
        cdef double loss = 0, weight = 0
        cdef double *totals = NULL
        cdef const double *terms
        cdef Py_ssize_t j
        gradient = None
        try:
            chunk_results = run_chunks(self.run_numba_chunk, len(self.chunk_bounds) - 1)
        except InvalidValueError:
            return None
        for chunk_loss, chunk_weight, chunk_gradient in chunk_results:
            if chunk_weight < 0:
                return None
            loss += <double>chunk_loss
            weight += <double>chunk_weight
            if gradient is None:
                gradient = chunk_gradient
                continue
            totals = <double *>cnp.PyArray_DATA(gradient)
            terms = <const double *>cnp.PyArray_DATA(chunk_gradient)
            for j in range(cnp.PyArray_SIZE(gradient)):
                totals[j] += terms[j]
        return loss, weight, gradient


cdef try_score(backend_name, X, w, intercept, offset):
    cdef BlockCall call = BlockCall.__new__(BlockCall)
    cdef bint is_one_row = offset is None and is_real_array(X, 1)
    if is_one_row:
        X = reshape_vector(X, 1, cnp.PyArray_SIZE(X))
    if not call.try_set_model(backend_name, PROBABILITY, X, w, intercept, offset):
        return None
    call.out = create_vector(call.row_count, call.type_number)
    if not call.is_compiled:
        call.call_kernel()
    elif call.run_numba() is None:
        return None
    return call.out[0] if is_one_row else call.out


cdef tuple try_sum(backend_name, int quantity, X, y, w, intercept, weights, offset, bint is_mean):
    """Return `(loss, gradient)`."""
    cdef BlockCall call = BlockCall.__new__(BlockCall)
    if not (call.try_set_model(backend_name, quantity, X, w, intercept, offset) and call.try_set_labels(y, weights)):
        return None
    if not call.is_compiled:
        sums = call.call_kernel()
        return reduce_sums(sums.loss, sums.weight, sums.gradient, is_mean)
    cdef tuple results = call.run_numba()
    return None if results is None else reduce_sums(results[0], results[1], results[2], is_mean)


cdef try_numba_sigmoid(z):
    backend = backends.get("numba")
    cdef Py_ssize_t count = cnp.PyArray_SIZE(z)
    cdef int type_number = cnp.PyArray_TYPE(z)
    if backend is None or not (is_float_type(type_number) and is_c_vector(z, count, type_number)):
        return None
    if count * LINK_WORK * cnp.PyArray_ITEMSIZE(z) >= MIN_SPLIT_WORK:
        return None
    link_pass, no_vector, no_table, zeros = get_numba_call(backend, "link_pass", type_number, -1)
    out = create_vector(count, type_number)
    link_pass(PROBABILITY, None, as_column(z), no_table, zeros, no_vector, no_vector, as_column(out))
    return out
