# cython: cdivision=True
"""The operations of the backends' contract. Each becomes one Task, which a build runs."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport UINT32_MAX

from logit_kernels.backends.cython.call cimport (
    describe_array, describe_dense, describe_model, describe_packed, describe_sparse, select_rows,
    start_call,
)
from logit_kernels.backends.cython.task cimport (
    CURVATURE, INVALID_VALUE, LINEAR_PREDICTOR, LOSS, LOSS_AND_RESIDUAL, OUT_OF_MEMORY, PROBABILITY,
    RESIDUAL, ROW_LOSS, SUM_GRAM, SUM_NONE, SUM_SQUARES, SUM_VALUES, Task,
)
from logit_kernels.backends.packed cimport PackedRows
from logit_kernels.backends.threads.pool cimport count_threads, run_parallel

from logit_kernels.backends.contract import InvalidValueError, LinkResult, Sums

cnp.import_array()

cdef extern from *:
    """
    #ifdef __x86_64__
    #include <cpuid.h>
    #define read_cpuid(leaf, out) __get_cpuid(leaf, out, out + 1, out + 2, out + 3)
    #define cpu_has __builtin_cpu_supports
    #define cpu_has_avx2() (cpu_has("avx2") && cpu_has("fma") && cpu_has("f16c"))
    #define cpu_has_avx512() \\
        (cpu_has_avx2() && cpu_has("avx512f") && cpu_has("avx512dq") \\
         && cpu_has("avx512bw") && cpu_has("avx512vl"))
    #else
    #define read_cpuid(leaf, out) 0
    #define cpu_has_avx2() 0
    #define cpu_has_avx512() 0
    #endif
    """
    bint read_cpuid(unsigned int leaf, unsigned int *registers)  # They are EAX, EBX, ECX and EDX.
    bint cpu_has_avx2()
    bint cpu_has_avx512()
    enum: MIN_NOGIL_VALUES  # setup.py defines it from tuning.py.

cdef extern from "numpy/arrayscalars.h":
    """
    #define new_float64() PyArrayScalar_New(Double)
    #define set_float64(scalar, value) PyArrayScalar_ASSIGN(scalar, Double, value)
    #define new_float32() PyArrayScalar_New(Float)
    #define set_float32(scalar, value) PyArrayScalar_ASSIGN(scalar, Float, value)
    """
    object new_float64()
    void set_float64(object scalar, double value)
    object new_float32()
    void set_float32(object scalar, float value)


def detect_instruction_sets():
    """Return the names of the instruction sets that this CPU has, narrowest first."""
    names = ["baseline"]
    if cpu_has_avx2():
        names.append("avx2")
    if cpu_has_avx512():
        names.append("avx512")
    return names


def identify_cpu():
    """Return CPUID's vendor and family, or ("", 0) on an architecture other than x86-64."""
    cdef unsigned int registers[4]
    if not read_cpuid(0, registers):
        return "", 0
    words = registers[1], registers[3], registers[2]
    vendor = b"".join([word.to_bytes(4, "little") for word in words]).decode("latin-1")
    read_cpuid(1, registers)
    return vendor, (registers[0] >> 8 & 0xf) + (registers[0] >> 20 & 0xff)


cdef to_numpy_scalar(double value):
    scalar = new_float64()
    set_float64(scalar, value)
    return scalar


cdef int describe_matrix(Call *call, X) except -1:
    """Describe a `contract.Matrix`."""
    call.task.row_count, call.task.column_count = X.shape
    describe_array(&call.task.centre, X.centre)
    values = X.values
    if X.is_dense:
        return describe_dense(call, values)
    if type(values) is PackedRows:
        return describe_packed(call, values)
    if call.task.column_count > UINT32_MAX:
        raise ValueError("X is sparse with an index past 2**32. Split it, or use backend='numpy'.")
    return describe_sparse(call, values.data, values.indices, values.indptr)


cdef int describe_link(Call *call, int quantity, z) except -1:
    start_call(call, quantity, z, 1)
    call.task.row_count = cnp.PyArray_DIM(z, 0)
    return describe_array(&call.task.z, z)


cdef int describe_pass(Call *call, int quantity, rows, model) except -1:
    """Describe a `contract.Rows` and a `contract.Model`."""
    cdef Task *task = &call.task
    coef = model.coef
    intercept = model.intercept
    start_call(call, quantity, coef, 0)
    describe_matrix(call, rows.X)
    index = rows.index
    if index is not None:
        select_rows(task, index)
    task.model_count = model.stack_size or 1
    task.is_softmax = model.is_softmax
    task.with_intercept = intercept is not None
    describe_model(&task.coef, &task.intercept, &call.scalar_intercepts[0], coef, intercept)
    if quantity >= ROW_LOSS:
        describe_array(&task.labels, rows.y)
        describe_array(&task.weights, rows.weights)
    return describe_array(&task.offset, rows.offset)


@cython.final
cdef class Driver:
    """A `contract.Backend` on the two builds of one instruction set, with a `strategies.Strategy`."""

    def __init__(self, float64_build, float32_build, strategy):
        self.strategy = strategy._asdict()
        self.sweeps[0] = <Sweep><size_t>float64_build.SWEEP
        self.sweeps[1] = <Sweep><size_t>float32_build.SWEEP
        self.scalar_sigmoids[0] = <Sigmoid><size_t>float64_build.SCALAR_SIGMOID
        self.scalar_sigmoids[1] = <Sigmoid><size_t>float32_build.SCALAR_SIGMOID
        self.is_compiled = True

    cpdef compute_scalar_sigmoid(self, double z):
        return to_numpy_scalar(self.scalar_sigmoids[0](z))

    cdef compute_float32_sigmoid(self, double z):
        scalar = new_float32()
        set_float32(scalar, self.scalar_sigmoids[1](z))
        return scalar

    cpdef sigmoid(self, z, out=None):
        cdef Call call
        describe_link(&call, PROBABILITY, z)
        return self.compute_row_results(&call, out)

    def compute_linear_predictor(self, rows, model):
        return map_rows(self, LINEAR_PREDICTOR, rows, model)

    def score(self, rows, model):
        return map_rows(self, PROBABILITY, rows, model)

    def compute_row_losses(self, rows, model):
        return map_rows(self, ROW_LOSS, rows, model)

    def log_loss(self, rows, model):
        return sum_rows(self, LOSS, SUM_NONE, rows, model)

    def gradient(self, rows, model):
        return sum_rows(self, RESIDUAL, SUM_VALUES, rows, model)

    def loss_and_gradient(self, rows, model):
        return sum_rows(self, LOSS_AND_RESIDUAL, SUM_VALUES, rows, model)

    def hessp(self, rows, model, direction, z=None):
        cdef Call call
        cdef Task *task = &call.task
        describe_pass(&call, CURVATURE, rows, model)
        describe_model(
            &task.direction, &task.direction_intercept, &call.scalar_intercepts[1],
            direction.coef, direction.intercept,
        )
        task.labels.data = NULL  # The curvature does not depend on the labels.
        if z is not None:
            describe_array(&task.z, z)
            task.coef.data = NULL
        product = self.compute_sums(&call, SUM_VALUES)
        return Sums(call.loss, task.weight, product)

    def rmatvec(self, X, factors, bint with_intercept):
        return self.compute_product(SUM_VALUES, X, factors, with_intercept)

    def sandwich(self, X, factors, bint with_intercept):
        return self.compute_product(SUM_GRAM, X, factors, with_intercept)

    def compute_sandwich_diagonal(self, X, factors, bint with_intercept):
        return self.compute_product(SUM_SQUARES, X, factors, with_intercept)

    def apply_link(self, int quantity, bint is_softmax, z, *, y=None, weights=None, change=None, out=None):
        cdef Call call
        describe_link(&call, quantity, z)
        describe_array(&call.task.labels, y)
        describe_array(&call.task.weights, weights)
        describe_array(&call.task.change, change)
        call.task.is_softmax = is_softmax
        values = self.compute_row_results(&call, out)
        return LinkResult(values, call.loss, call.task.weight)

    cdef compute_product(self, int sum_kind, X, factors, bint with_intercept):
        """Return the sums of a pass in which each row's result is given by `factors`."""
        cdef Call call
        start_call(&call, LINEAR_PREDICTOR, factors, 1)
        describe_matrix(&call, X)
        describe_array(&call.task.factors, factors)
        call.task.with_intercept = with_intercept
        return self.compute_sums(&call, sum_kind)

    cdef compute_row_results(self, Call *call, out):
        """Run `call`, and return each row's results, in `out` unless that is None."""
        cdef Task *task = &call.task
        cdef cnp.npy_intp[2] shape = [0 if task.quantity == LOSS else task.row_count, task.output_count]
        cdef int dimension_count = 2 if call.has_class_axis and task.quantity != ROW_LOSS else 1
        if out is None:
            out = cnp.PyArray_EMPTY(
                dimension_count, shape, cnp.NPY_FLOAT32 if call.is_float32 else cnp.NPY_FLOAT64, 0
            )
        task.out = NULL if task.quantity == LOSS else cnp.PyArray_DATA(out)
        self.run_call(call)
        return out

    cdef compute_sums(self, Call *call, int sum_kind):
        """Run `call`, and return its float64 sums, or None if `sum_kind` is SUM_NONE.

        The loss is left in `call.loss`, and the total weight in `call.task.weight`.
        """
        cdef Task *task = &call.task
        cdef Py_ssize_t width = (task.packed_width or task.column_count) + task.with_intercept
        cdef cnp.npy_intp[2] shape = [width if sum_kind == SUM_GRAM else task.output_count, width]
        cdef bint is_matrix = call.has_class_axis or sum_kind == SUM_GRAM
        sums = None
        task.sum_kind = sum_kind
        if sum_kind != SUM_NONE:
            if is_matrix:
                sums = cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, 0)
            else:
                sums = cnp.PyArray_ZEROS(1, &shape[1], cnp.NPY_FLOAT64, 0)
            task.sums = <double *>cnp.PyArray_DATA(sums)
        self.run_call(call)
        return sums

    cdef int run_call(self, Call *call) except -1:
        cdef Task *task = &call.task
        cdef Sweep sweep = self.sweeps[call.is_float32]
        # A row's link costs about as much as four of its values.
        cdef double value_count = (
            (task.row_count * <double>(task.column_count + 4) + task.entry_count) * task.output_count
        )
        cdef int status
        task.strategy = &self.strategy
        task.count_threads = count_threads
        task.run_parallel = run_parallel
        if value_count < MIN_NOGIL_VALUES:
            status = sweep(task)
        else:
            with nogil:
                status = sweep(task)
        if status == INVALID_VALUE:
            raise InvalidValueError
        if status == OUT_OF_MEMORY:
            raise MemoryError("not enough working memory for X")
        return 0


cdef map_rows(Driver driver, int quantity, rows, model):
    cdef Call call
    describe_pass(&call, quantity, rows, model)
    return driver.compute_row_results(&call, None)


cdef sum_rows(Driver driver, int quantity, int sum_kind, rows, model):
    cdef Call call
    describe_pass(&call, quantity, rows, model)
    stack_losses = None
    if model.stack_size:
        stack_losses = cnp.PyArray_ZEROS(1, <cnp.npy_intp *>&call.task.model_count, cnp.NPY_FLOAT64, 0)
        call.task.losses = <double *>cnp.PyArray_DATA(stack_losses)
    gradient = driver.compute_sums(&call, sum_kind)
    return Sums(call.loss if stack_losses is None else stack_losses, call.task.weight, gradient)
