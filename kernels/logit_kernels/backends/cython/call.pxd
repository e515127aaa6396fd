# Filling in a Task from NumPy arrays. The driver and the fast path both use these functions.
#
# A Task borrows the arrays' memory, so the caller must keep each array alive until the pass ends.

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from logit_kernels.backends.cython.task cimport COLUMN_MAJOR, PACKED, ROW_MAJOR, SPARSE, Array, Task
from logit_kernels.backends.packed cimport PackedRows


cdef struct Call:
    Task task
    bint is_float32  # This selects the build that runs the task.
    bint has_class_axis  # Results have an axis for the classes, even if there is one class.
    double loss  # The loss of a single model is stored here.
    double scalar_intercepts[2]  # These store a Python float: the model's, then the direction's.
    double scalar_offset


cdef inline int describe_array(Array *target, source) except -1:
    """Point `target` at the array `source`. If `source` is None, `target` stays absent."""
    if source is None:
        return 0
    cdef cnp.ndarray array = <cnp.ndarray?>source
    cdef int dimension_count = cnp.PyArray_NDIM(array)
    target.data = <const char *>cnp.PyArray_DATA(array)
    target.row_step = cnp.PyArray_STRIDE(array, 0) if dimension_count > 0 else 0
    target.column_step = cnp.PyArray_STRIDE(array, 1) if dimension_count > 1 else 0
    target.kind = (<cnp.dtype>cnp.PyArray_DESCR(array)).kind
    target.itemsize = cnp.PyArray_ITEMSIZE(array)
    target.is_swapped = cnp.PyArray_ISBYTESWAPPED(array)
    return 0


cdef inline void describe_scalar(Array *target, double *storage, double value) noexcept:
    """Make the absent `target` an array of any shape that repeats `value`, which goes to `storage`."""
    storage[0] = value
    target.data = <const char *>storage
    target.kind = c'f'
    target.itemsize = sizeof(double)


cdef inline int start_call(Call *call, int quantity, source, int class_axis) except -1:
    """Reset `call`. The array `source` sets the precision, and its `class_axis` the class count."""
    cdef cnp.ndarray array = <cnp.ndarray?>source
    memset(&call.task, 0, sizeof(Task))
    call.task.quantity = quantity
    call.task.model_count = 1
    call.task.losses = &call.loss
    call.loss = 0
    call.is_float32 = cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32
    call.has_class_axis = cnp.PyArray_NDIM(array) == 2
    call.task.output_count = cnp.PyArray_DIM(array, class_axis) if call.has_class_axis else 1
    return 0


cdef inline int describe_model(
    Array *coef_target, Array *intercept_target, double *scalar_storage, coef, intercept
) except -1:
    """Describe `coef` with a row for each class. `intercept` is None, a float or an array."""
    describe_array(coef_target, coef)
    if cnp.PyArray_NDIM(coef) == 1:
        coef_target.column_step = coef_target.row_step
        coef_target.row_step = 0
    if intercept is None or cnp.PyArray_Check(intercept):
        return describe_array(intercept_target, intercept)
    describe_scalar(intercept_target, scalar_storage, intercept)
    return 0


# The three functions for X expect `task.row_count` and `task.column_count` to hold its shape.

cdef inline int describe_dense(Call *call, values) except -1:
    cdef Task *task = &call.task
    describe_array(&task.X, values)
    cdef bint has_adjacent_rows = 0 < abs(task.X.row_step) < abs(task.X.column_step)
    task.layout = COLUMN_MAJOR if task.row_count > 1 and (task.column_count == 1 or has_adjacent_rows) else ROW_MAJOR
    return 0


cdef inline int describe_sparse(Call *call, values, indices, indptr) except -1:
    """Describe a CSR matrix. Sparse passes compute in float64."""
    cdef Task *task = &call.task
    call.is_float32 = False
    task.layout = SPARSE
    task.stored_count = task.entry_count = min(len(values), len(indices))
    describe_array(&task.X, values)
    describe_array(&task.indices, indices)
    return describe_array(&task.indptr, indptr)


cdef inline int describe_packed(Call *call, PackedRows values) except -1:
    cdef Task *task = &call.task
    task.layout = PACKED
    task.packing = &values.packing
    task.packed_width = task.column_count
    task.column_count = task.packing.dense_slot_count
    task.entry_count = task.packing.entry_count
    if call.is_float32:
        call.is_float32 = task.packing.slice_group_count == 0 and values.dtype.char == "f"
    return 0


cdef inline void select_rows(Task *task, cnp.ndarray index) noexcept:
    """Restrict a described task to the rows in `index`, which is contiguous int64 and in range."""
    cdef Py_ssize_t row_count = cnp.PyArray_SIZE(index)
    task.entry_count = <Py_ssize_t>(<double>task.stored_count * row_count / max(1, task.row_count))
    task.row_index = <const int64_t *>cnp.PyArray_DATA(index)
    task.row_count = row_count
    if task.layout == COLUMN_MAJOR:  # The selected rows are gathered one at a time.
        task.layout = ROW_MAJOR
