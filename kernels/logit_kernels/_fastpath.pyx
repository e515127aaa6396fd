# cython: cdivision=True
"""The fast path: calls with common arguments go straight to a backend's pass.

The Python layers take several microseconds, which is longer than a small pass. Each `try_` function
here accepts only arguments that need no conversion. For all others, and for any invalid value, it
returns None. The caller then takes the general path, which also has every error message. Both paths
give the same bits.

The `wrap_` decorators put that attempt in front of a public function, whose Python definition
remains its general path, its docstring and its `__wrapped__`. _block_fastpath.pyx makes the
attempt for the backends other than Cython.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport UINT32_MAX

from logit_kernels._arguments cimport (
    is_c_vector, is_float_type, is_index_vector, is_real_array, is_vector, reduce_sums,
    takes_transposed_route,
)
from logit_kernels._block_fastpath cimport try_numba_sigmoid, try_score, try_sum
from logit_kernels.backends.cython.call cimport (
    Call, describe_array, describe_dense, describe_model, describe_packed, describe_scalar,
    describe_sparse, select_rows, start_call,
)
from logit_kernels.backends.cython.driver cimport Driver, describe_matrix, to_numpy_scalar
from logit_kernels.backends.cython.task cimport (
    CURVATURE, LINEAR_PREDICTOR, LOSS, LOSS_AND_RESIDUAL, SUM_NONE, PROBABILITY, SUM_GRAM,
    SPARSE, SUM_VALUES, Array, Task,
)
from logit_kernels.backends.packed cimport PackedRows
from logit_kernels.model.loops cimport add_ridge, scale_in_place

from functools import update_wrapper

import numpy as np

from logit_kernels.backends import BACKENDS, routes
from logit_kernels.backends.blockwise import QUIET_CONTEXT
from logit_kernels.backends.contract import QUANTITIES, InvalidValueError, Model
from logit_kernels.data.arrays import is_sparse
from logit_kernels.data.design import Dense, DesignWrapper
from logit_kernels.data.loops import is_valid_row_index
from logit_kernels.data.sparse import from_scipy

cnp.import_array()

cdef extern from *:
    enum:  # setup.py defines these from tuning.py.
        BLAS_COLUMNS, FEW_ROWS, SHORT_COLUMN_LENGTH, SLAB_VALUES

cdef Driver driver = BACKENDS["auto"]
cdef object FLOAT32_SCALAR = np.float32


cdef inline bint is_cython(backend) noexcept:
    return type(backend) is str and (<str>backend == "auto" or <str>backend == "cython")


# The Cython backend.

cdef bint try_describe_csr(Call *call, X, list owners) except -1:
    """Describe a SciPy CSR matrix, and append the arrays that the task borrows to `owners`."""
    cdef Task *task = &call.task
    if not (is_sparse(X) and X.format == "csr" and len(X.shape) == 2):
        return False
    task.row_count, task.column_count = X.shape
    values, indices, indptr = X.data, X.indices, X.indptr
    if not (is_real_array(values, 1) and is_float_type(cnp.PyArray_TYPE(values))):
        return False
    if not (is_index_vector(indices, len(values)) and is_index_vector(indptr, task.row_count + 1)):
        return False
    # With fewer entries than columns, softmax takes another route: see `routes.plan_pass`.
    if task.column_count > UINT32_MAX or (task.output_count > 1 and len(values) < task.column_count):
        return False
    owners += [values, indices, indptr]
    describe_sparse(call, values, indices, indptr)
    return True


cdef try_describe_matrix(Call *call, X):
    """Describe an X that takes one fused pass. Return the object that owns its memory, or None."""
    cdef Task *task = &call.task
    if not cnp.PyArray_CheckExact(X) and isinstance(X, DesignWrapper):
        X = X._design.values
    if is_real_array(X, 2):
        task.row_count = cnp.PyArray_DIM(X, 0)
        task.column_count = cnp.PyArray_DIM(X, 1)
        if call.is_float32 and cnp.PyArray_TYPE(X) != cnp.NPY_FLOAT32:
            return None
        if takes_transposed_route(X, SHORT_COLUMN_LENGTH, FEW_ROWS):
            return None
        describe_dense(call, X)
        return X
    if call.is_float32:
        return None
    if type(X) is PackedRows:
        task.row_count, task.column_count = (<PackedRows>X).shape
        describe_packed(call, X)
        return None if task.output_count > 1 and task.entry_count else X
    owners = []
    return owners if try_describe_csr(call, X, owners) else None


cdef bint try_start_call(Call *call, int quantity, w, intercept) except -1:
    """Start `call` with the model. A `w` of shape (d,) or (1, d) is binary, and (k, d) softmax."""
    cdef Task *task = &call.task
    if not ((is_real_array(w, 1) or is_real_array(w, 2)) and is_float_type(cnp.PyArray_TYPE(w))):
        return False
    start_call(call, quantity, w, 0)
    task.is_softmax = task.output_count > 1
    task.with_intercept = intercept is not None
    if task.output_count == 0:
        return False
    cdef bint is_scalar = isinstance(intercept, float) or is_real_array(intercept, 0)
    if task.with_intercept and not (task.output_count == 1 and is_scalar):
        if not is_vector(intercept, task.output_count):
            return False
    describe_model(&task.coef, &task.intercept, &call.scalar_intercepts[0], w, intercept)
    return True


cdef bint try_describe_offset(Call *call, offset) except -1:
    cdef Task *task = &call.task
    if offset is None:
        return True
    if isinstance(offset, float):
        describe_scalar(&task.offset, &call.scalar_offset, offset)
        return True
    if task.output_count > 1 or not is_vector(offset, task.row_count):
        return False
    describe_array(&task.offset, offset)
    return True


cdef inline bint has_matching_shapes(const Task *task, cnp.ndarray w) noexcept:
    cdef Py_ssize_t column_count = task.packed_width or task.column_count
    return task.row_count > 0 and column_count == cnp.PyArray_DIM(w, cnp.PyArray_NDIM(w) - 1)


cdef try_score_row(x, w, intercept):
    """Return the probability of the one row `x` under a binary model."""
    cdef Call call
    cdef double probability
    if not (is_real_array(w, 1) and is_vector(x, cnp.PyArray_DIM(w, 0))):
        return None
    if not try_start_call(&call, PROBABILITY, w, intercept) or call.is_float32:
        return None
    call.task.row_count = 1
    call.task.column_count = cnp.PyArray_DIM(w, 0)
    if call.task.column_count > SHORT_COLUMN_LENGTH:
        return None
    describe_dense(&call, x)
    call.task.X.column_step = call.task.X.row_step
    call.task.X.row_step = 0
    call.task.out = &probability
    driver.run_call(&call)
    return to_numpy_scalar(probability)


cdef bint can_overlap(cnp.ndarray out, value) noexcept:
    """Return whether the array `value` reaches into the memory of the contiguous array `out`."""
    if not cnp.PyArray_Check(value):
        return False
    cdef const char *first = <const char *>cnp.PyArray_DATA(value)
    cdef const char *last = first + cnp.PyArray_ITEMSIZE(value)
    cdef Py_ssize_t extent
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(value)):
        extent = (cnp.PyArray_DIM(value, axis) - 1) * cnp.PyArray_STRIDE(value, axis)
        first += min(extent, 0)
        last += max(extent, 0)
    cdef const char *start = <const char *>cnp.PyArray_DATA(out)
    return first < start + cnp.PyArray_NBYTES(out) and start < last


cdef inline bint is_output(out, int dimension_count, bint is_float32) noexcept:
    """Return whether a pass of this precision can write to `out` directly."""
    return (
        is_real_array(out, dimension_count)
        and cnp.PyArray_TYPE(<cnp.ndarray>out) == <int>(cnp.NPY_FLOAT32 if is_float32 else cnp.NPY_FLOAT64)
        and cnp.PyArray_ISCARRAY(<cnp.ndarray>out)
    )


cdef bint is_row_output(const Call *call, out, X, w, offset) noexcept:
    # A sparse pass can fail midway, and must then leave `out` unchanged.
    return (
        call.task.layout != SPARSE
        and is_output(out, 2 if call.has_class_axis else 1, call.is_float32)
        and cnp.PyArray_DIM(<cnp.ndarray>out, 0) == call.task.row_count
        and cnp.PyArray_SIZE(<cnp.ndarray>out) == call.task.row_count * call.task.output_count
        and not (can_overlap(out, X) or can_overlap(out, w) or can_overlap(out, offset))
    )


cdef try_map_rows(int quantity, X, w, intercept, offset, out):
    """Return each row's linear predictors or probabilities, in `out` unless that is None."""
    cdef Call call
    if not try_start_call(&call, quantity, w, intercept):
        return None
    owner = try_describe_matrix(&call, X)
    if owner is None or not (has_matching_shapes(&call.task, w) and try_describe_offset(&call, offset)):
        return None
    call.has_class_axis = call.task.is_softmax
    if out is not None and not is_row_output(&call, out, X, w, offset):
        return None
    try:
        return driver.compute_row_results(&call, out)
    except InvalidValueError:
        return None


cdef tuple try_sum_rows(int quantity, X, y, w, intercept, weights, offset, bint is_mean):
    cdef Call call
    cdef Task *task = &call.task
    if not try_start_call(&call, quantity, w, intercept):
        return None
    owner = try_describe_matrix(&call, X)
    if owner is None or not (has_matching_shapes(task, w) and try_describe_offset(&call, offset)):
        return None
    # The general path checks whether float32 can hold the weights.
    if weights is not None and (call.is_float32 or not is_vector(weights, task.row_count)):
        return None
    if not is_vector(y, task.row_count):
        return None
    describe_array(&task.labels, y)
    describe_array(&task.weights, weights)
    try:
        gradient = driver.compute_sums(&call, SUM_NONE if quantity == LOSS else SUM_VALUES)
    except InvalidValueError:
        return None
    return reduce_sums(call.loss, task.weight, gradient, is_mean)


def try_linear_predictor(X, coef, intercept):
    """Return a float64 model's linear predictors for the array `X`, or None unless all are finite."""
    if not (cnp.PyArray_CheckExact(coef) and cnp.PyArray_TYPE(coef) == cnp.NPY_FLOAT64):
        return None
    z = try_map_rows(LINEAR_PREDICTOR, X, coef, intercept, None, None)
    if z is None:
        return None
    cdef const double *values = <const double *>cnp.PyArray_DATA(z)
    cdef Py_ssize_t finite_count = 0
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(z)):
        finite_count += isfinite(values[i]) != 0
    return z if finite_count == cnp.PyArray_SIZE(z) else None


# The transposed route of `routes.StagedPasses`, for a float64 binary model.

cdef try_transpose(X, w, intercept, offset):
    """Return the transpose of X as a design, if its pass takes that route."""
    if not (is_real_array(w, 1) and cnp.PyArray_TYPE(w) == cnp.NPY_FLOAT64):
        return None
    if is_real_array(X, 2):
        design = Dense(X)
    elif is_sparse(X) and X.format == "csc":
        design = from_scipy(X)
    else:
        return None
    shape = design.shape
    if len(shape) != 2 or shape[1] != len(w) or shape[0] == 0 or not (intercept is None or isinstance(intercept, float)):
        return None
    if not (offset is None or is_vector(offset, shape[0])):
        return None
    return design.to_transposed() if routes.plan_pass(design, Model(w, None, False)) is routes.TRANSPOSED else None


cdef apply_transposed_link(Call *call, int quantity, transposed, y, w, intercept, weights, offset):
    """Return each row's `quantity`. The loss and the weight are left in `call`."""
    z = driver.compute_product(SUM_VALUES, transposed, w, False)
    for term in (intercept, offset):
        if term is not None:
            QUIET_CONTEXT.copy().run(np.add, z, term, z)
    start_call(call, quantity, z, 1)
    call.task.row_count = len(z)
    describe_array(&call.task.z, z)
    describe_array(&call.task.labels, y)
    describe_array(&call.task.weights, weights)
    return driver.compute_row_results(call, None)


cdef try_transposed_score(X, w, intercept, offset):
    cdef Call call
    transposed = try_transpose(X, w, intercept, offset)
    if transposed is None:
        return None
    try:
        return apply_transposed_link(&call, PROBABILITY, transposed, None, w, intercept, None, offset)
    except InvalidValueError:
        return None


cdef tuple try_transposed_sum(int quantity, X, y, w, intercept, weights, offset, bint is_mean):
    cdef Call link, product
    transposed = try_transpose(X, w, intercept, offset)
    if transposed is None or not is_vector(y, transposed.shape[1]):
        return None
    if not (weights is None or is_vector(weights, len(y))):
        return None
    gradient = None
    try:
        residuals = apply_transposed_link(&link, quantity, transposed, y, w, intercept, weights, offset)
        if quantity != LOSS:
            try_start_call(&product, LINEAR_PREDICTOR, residuals, None)
            describe_matrix(&product, transposed)
            gradient = driver.compute_row_results(&product, None)
    except InvalidValueError:
        return None
    if gradient is not None and intercept is not None:
        gradient = np.append(gradient, QUIET_CONTEXT.copy().run(residuals.sum))
    return reduce_sums(link.loss, link.task.weight, gradient, is_mean)


# The decorators of the five functions.

cdef try_sigmoid(z, out):
    """Return the Cython backend's sigmoid of a number, a vector or a C-contiguous array."""
    if not cnp.PyArray_CheckExact(z):
        if out is None and (isinstance(z, float) or (type(z) is int and -2**63 <= z < 2**63)):
            return driver.compute_scalar_sigmoid(z)
        if out is None and type(z) is FLOAT32_SCALAR:
            return driver.compute_float32_sigmoid(z)
        return None
    cdef int dimension_count = cnp.PyArray_NDIM(z)
    cdef bint is_float32 = cnp.PyArray_TYPE(z) == cnp.NPY_FLOAT32
    if not is_real_array(z, dimension_count) or not (dimension_count == 1 or cnp.PyArray_IS_C_CONTIGUOUS(z)):
        return None
    if out is None:
        out = cnp.PyArray_EMPTY(
            dimension_count, cnp.PyArray_DIMS(z), cnp.NPY_FLOAT32 if is_float32 else cnp.NPY_FLOAT64, 0
        )
    elif not (is_output(out, dimension_count, is_float32) and cnp.PyArray_SAMESHAPE(out, z)):
        return None
    elif out is not z and can_overlap(out, z):
        return None
    return driver.sigmoid(z if dimension_count == 1 else cnp.PyArray_Ravel(z, cnp.NPY_CORDER), out)


def wrap_sigmoid(general_path):
    def sigmoid(z, out=None, *, where=True, backend="auto"):
        result = None
        if where is True and is_cython(backend):
            result = try_sigmoid(z, out)
        elif where is True and out is None and type(backend) is str and backend == "numba":
            result = try_numba_sigmoid(z) if is_real_array(z, 1) else None
        return general_path(z, out, where=where, backend=backend) if result is None else result

    return update_wrapper(sigmoid, general_path)


def wrap_score(general_path):
    def score(X, w, *, intercept=None, offset=None, out=None, backend="auto"):
        result = None
        if not is_cython(backend):
            if out is None:
                result = try_score(backend, X, w, intercept, offset)
        elif offset is None and out is None and is_real_array(X, 1):
            result = try_score_row(X, w, intercept)
        else:
            result = try_map_rows(PROBABILITY, X, w, intercept, offset, out)
            if result is None and out is None:
                result = try_transposed_score(X, w, intercept, offset)
        if result is None:
            return general_path(X, w, intercept=intercept, offset=offset, out=out, backend=backend)
        return result

    return update_wrapper(score, general_path)


cdef int get_quantity(function) except -1:
    return LOSS if function.__name__ == "loss" else QUANTITIES[function.__name__]


cdef inline select_result(int quantity, tuple loss_and_gradient):
    if quantity == LOSS_AND_RESIDUAL:
        return loss_and_gradient
    return loss_and_gradient[0 if quantity == LOSS else 1]


def wrap_reduction(general_path):
    """Wrap `log_loss`, `gradient` or `loss_and_gradient`."""
    cdef int quantity = get_quantity(general_path)

    def reduce_rows(
        X, y, w, *, intercept=None, sample_weight=None, offset=None, reduction="mean", backend="auto"
    ):
        cdef tuple result = None
        cdef bint is_mean = type(reduction) is str and <str>reduction == "mean"
        if is_mean or (type(reduction) is str and <str>reduction == "sum"):
            if is_cython(backend):
                result = try_sum_rows(quantity, X, y, w, intercept, sample_weight, offset, is_mean)
                if result is None:
                    result = try_transposed_sum(quantity, X, y, w, intercept, sample_weight, offset, is_mean)
            else:
                result = try_sum(backend, quantity, X, y, w, intercept, sample_weight, offset, is_mean)
        if result is not None:
            return select_result(quantity, result)
        return general_path(
            X, y, w, intercept=intercept, sample_weight=sample_weight, offset=offset,
            reduction=reduction, backend=backend,
        )

    return update_wrapper(reduce_rows, general_path)


# Repeated passes over one dataset.

@cython.final
cdef class PreparedDataset:
    """A validated dataset in memory, described once for many passes of the Cython backend.

    Its methods take flat parameters in the order of a `ParameterLayout` with no centre.
    """

    cdef Call template
    cdef readonly object dataset
    cdef tuple sparse_arrays  # These keep the task's memory alive if the matrix drops them.
    cdef readonly Py_ssize_t size
    cdef Py_ssize_t column_count
    cdef bint is_fused, has_row_access, accepts_float32

    def __init__(self, dataset, layout):
        cdef Task *task = &self.template.task
        self.dataset = dataset
        self.column_count = layout.column_count
        self.size = layout.size
        coef = np.empty((*layout.family.shape, 0))
        self.is_fused = routes.plan_pass(dataset.X, Model(coef, None, False)) is routes.FUSED
        self.has_row_access = dataset.X.has_row_access
        if not self.is_fused:
            return
        start_call(&self.template, LOSS, coef, 0)
        describe_matrix(&self.template, dataset.X)
        describe_array(&task.labels, dataset.y)
        describe_array(&task.weights, dataset.weights)
        describe_array(&task.offset, dataset.offset)
        task.is_softmax = layout.family.is_softmax
        task.with_intercept = layout.fit_intercept
        values = dataset.X.values
        if task.layout == SPARSE:
            self.sparse_arrays = values.data, values.indices, values.indptr
        self.accepts_float32 = dataset.X.is_dense and values.dtype.char == "f" and dataset.weights is None

    cdef bint try_describe_parameters(self, Call *call, Array *coef, Array *intercept, theta) except -1:
        if not is_c_vector(theta, self.size, cnp.NPY_FLOAT32 if call.is_float32 else cnp.NPY_FLOAT64):
            return False
        describe_array(coef, theta)
        coef.column_step = coef.itemsize
        coef.row_step = self.size // call.task.output_count * coef.itemsize
        if call.task.with_intercept:
            intercept[0] = coef[0]
            intercept.data += self.column_count * coef.itemsize
        return True

    cdef bint try_start_call(self, Call *call, int quantity, theta) except -1:
        if not (self.is_fused and is_real_array(theta, 1)):
            return False
        call[0] = self.template
        call.is_float32 = self.accepts_float32 and cnp.PyArray_TYPE(theta) == cnp.NPY_FLOAT32
        call.task.quantity = quantity
        call.task.losses = &call.loss
        if quantity == CURVATURE:
            call.task.labels.data = NULL
        return self.try_describe_parameters(call, &call.task.coef, &call.task.intercept, theta)

    cdef try_run_call(self, Call *call):
        """Return the flat sums, which are None for the loss alone, or False for an invalid value."""
        cdef cnp.npy_intp size = self.size
        sums = None
        if call.task.quantity != LOSS:
            sums = cnp.PyArray_ZEROS(1, &size, cnp.NPY_FLOAT64, 0)
            call.task.sum_kind = SUM_VALUES
            call.task.sums = <double *>cnp.PyArray_DATA(sums)
        try:
            driver.run_call(call)
        except InvalidValueError:
            return False
        return sums

    def try_loss_and_gradient(self, theta):
        """Return the summed loss and its gradient."""
        cdef Call call
        if not self.try_start_call(&call, LOSS_AND_RESIDUAL, theta):
            return None
        gradient = self.try_run_call(&call)
        return None if gradient is False else (call.loss, gradient)

    def try_hessian(self, theta):
        """Return the summed loss's Hessian, for a binary model on a dense X that is one slab."""
        cdef Call call
        if not self.try_start_call(&call, CURVATURE, theta) or call.task.is_softmax:
            return None
        X = self.dataset.X
        if not (X.is_dense and call.task.row_count <= SLAB_VALUES and self.column_count < BLAS_COLUMNS):
            return None
        try:
            curvatures = driver.compute_row_results(&call, None)
        except InvalidValueError:
            return None
        return driver.compute_product(SUM_GRAM, X, curvatures, call.task.with_intercept)


@cython.final
cdef class PreparedObjective:
    """An Objective's reduction and penalty on a PreparedDataset.

    If the user can replace the dataset's arrays, `get_dataset` returns the current dataset.
    """

    cdef readonly PreparedDataset data
    cdef object get_dataset
    cdef double l2
    cdef bint is_mean

    def __init__(self, PreparedDataset data, get_dataset, double l2, bint is_mean):
        self.data = data
        self.get_dataset = get_dataset
        self.l2 = l2
        self.is_mean = is_mean

    cdef tuple try_evaluate(self, int quantity, theta, direction, rows):
        """Return `(value, gradient)`. For CURVATURE, the second is the product with `direction`."""
        cdef Call call
        cdef Task *task = &call.task
        cdef PreparedDataset data = self.data
        if self.get_dataset is not None and self.get_dataset() is not data.dataset:
            return None
        if not data.try_start_call(&call, quantity, theta):
            return None
        if quantity == CURVATURE:
            if not data.try_describe_parameters(&call, &task.direction, &task.direction_intercept, direction):
                return None
        if rows is not None:
            if not (data.has_row_access and cnp.PyArray_CheckExact(rows) and is_valid_row_index(rows, task.row_count)):
                return None
            select_rows(task, rows)
        gradient = data.try_run_call(&call)
        if gradient is False or not 0 < task.weight < 1e308:
            return None
        cdef double factor = 1 / task.weight if self.is_mean else 1
        cdef double value = call.loss * factor
        if gradient is not None:
            scale_in_place(gradient, factor)
        if self.l2:
            penalised = direction if quantity == CURVATURE else theta
            value += add_ridge(self.l2, None, penalised, gradient, data.column_count, task.output_count)
        return value, gradient


cdef inline tuple try_objective(objective, int quantity, theta, direction, rows):
    cdef PreparedObjective prepared = objective._prepared
    return None if prepared is None else prepared.try_evaluate(quantity, theta, direction, rows)


def wrap_objective_method(general_path):
    """Wrap the method `loss`, `gradient` or `loss_and_gradient` of Objective."""
    cdef int quantity = get_quantity(general_path)

    def evaluate_objective(self, theta, *, rows=None):
        result = try_objective(self, quantity, theta, None, rows)
        return general_path(self, theta, rows=rows) if result is None else select_result(quantity, result)

    return update_wrapper(evaluate_objective, general_path)


def wrap_hessp(general_path):
    def hessp(self, theta, v):
        result = try_objective(self, CURVATURE, theta, v, None)
        return general_path(self, theta, v) if result is None else result[1]

    return update_wrapper(hessp, general_path)
