# cython: cdivision=True
# From a block's rows to their results: the scores, the link, the loss and the task's output.

from libc.math cimport INFINITY
from libc.string cimport memcpy

from logit_kernels.backends.cython.losses.links cimport apply_binary_link, apply_softmax_link
from logit_kernels.backends.cython.plan cimport Chunk, Plan, RowBlock, Workspace
from logit_kernels.backends.cython.products.tiles cimport write_transposed
from logit_kernels.backends.cython.rows cimport are_in_range, read_row_values
from logit_kernels.backends.cython.simd.sums cimport add_compensated, sum_values
from logit_kernels.backends.cython.simd.vectors cimport (
    LANES, load, real, round_up, splat, store, vec,
)
from logit_kernels.backends.cython.task cimport (
    INVALID_VALUE, LINEAR_PREDICTOR, NO_MATRIX, PROBABILITY, ROW_LOSS, SUCCESS, Array, Task,
)

cdef extern from *:
    const double MAX_REAL "(IS_FLOAT32 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023)"


cdef inline void initialise_scores(
    const Plan *plan, Workspace *work, RowBlock *rows, const real *intercept, const Array *offset, real *scores
) noexcept nogil:
    """Set scores[output, i] to intercept[output] + offset[i, output]. Either term may be absent."""
    cdef const Task *task = plan.task
    cdef Py_ssize_t output, i
    cdef const real *offsets = NULL
    cdef real *line
    cdef vec start
    for output in range(task.output_count):
        start = splat(intercept[output] if intercept != NULL else 0)
        # All the models of a binary stack share one offset, which is read once.
        if offset.data != NULL and (task.is_softmax or task.model_count == 1 or output == 0):
            offsets = read_row_values(offset, rows, output % (task.output_count // task.model_count), work.scratch)
        line = scores + output * plan.line_stride
        i = 0
        while i < rows.count:
            store(line + i, start + load(offsets + i) if offsets != NULL else start)
            i += LANES


cdef inline bint has_direction(const Plan *plan) noexcept nogil:
    return plan.direction != NULL or plan.task.change.data != NULL


cdef inline const real *compute_scores(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil:
    """Return the block's scores, and put those of any direction in the workspace."""
    cdef const Task *task = plan.task
    cdef const Array *offset = &task.offset
    if task.quantity == PROBABILITY and task.layout == NO_MATRIX and task.output_count == 1:
        return read_row_values(&task.z, rows, 0, work.scores)  # A plain sigmoid reads z in place.
    if task.factors.data != NULL:
        offset = &task.factors
    elif task.z.data != NULL:
        offset = &task.z
    initialise_scores(plan, work, rows, plan.intercept if offset == &task.offset else NULL, offset, work.scores)
    if has_direction(plan):
        initialise_scores(plan, work, rows, plan.direction_intercept, &task.change, work.direction_scores)
    if plan.coef != NULL or plan.direction != NULL:
        plan.layout.matvec(plan, work, rows)
    return work.scores


cdef inline void pad_scores(const Plan *plan, Workspace *work, Py_ssize_t row_count) noexcept nogil:
    """Fill the last vector with rows that are certain of class 0, and so add nothing to any sum."""
    cdef const Task *task = plan.task
    cdef Py_ssize_t output, i, model_outputs = task.output_count // task.model_count
    cdef bint is_zero
    for output in range(task.output_count):
        is_zero = task.quantity == LINEAR_PREDICTOR or (task.is_softmax and output % model_outputs == 0)
        for i in range(output * plan.line_stride + row_count, output * plan.line_stride + round_up(row_count, LANES)):
            work.scores[i] = 0 if is_zero else -INFINITY
            if has_direction(plan):
                work.direction_scores[i] = 0


cdef inline int compute_results(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    """Put the block's results in `work.scores` or the task's output, and add its loss and weight."""
    cdef const Task *task = plan.task
    cdef Py_ssize_t padded_count = round_up(rows.count, LANES)
    cdef Py_ssize_t model_outputs = (
        task.output_count if task.model_count == 1 else task.output_count // task.model_count
    )
    cdef const real *labels = read_row_values(&task.labels, rows, 0, work.labels)
    cdef const real *weights = read_row_values(&task.weights, rows, 0, work.weights)
    if labels != NULL and task.labels.kind != c'b':
        if not are_in_range(&task.labels, rows, labels, max(1, model_outputs - 1), task.is_softmax):
            return INVALID_VALUE
    if weights != NULL:
        if not are_in_range(&task.weights, rows, weights, MAX_REAL, False):
            return INVALID_VALUE
        add_compensated(chunk.weight, sum_values(weights, padded_count))

    cdef const real *scores = compute_scores(plan, work, rows)
    if padded_count > rows.count:
        pad_scores(plan, work, rows.count)

    cdef const real *direction = work.direction_scores if has_direction(plan) else NULL
    cdef Py_ssize_t result_count = 1 if task.quantity == ROW_LOSS else task.output_count
    cdef real *out = <real *>task.out + rows.start * result_count
    cdef real *results = work.scores
    cdef Py_ssize_t model, first
    cdef double loss
    if task.quantity != LINEAR_PREDICTOR:
        if task.out != NULL and task.output_count == 1 and padded_count == rows.count:
            results = out  # The link can write whole vectors straight into the output.
        for model in range(task.model_count):
            first = model * model_outputs * plan.line_stride
            if task.is_softmax:
                loss = apply_softmax_link(
                    task.quantity, padded_count, model_outputs, plan.line_stride, results + first,
                    labels, weights, direction,
                )
            else:
                loss = apply_binary_link(
                    task.quantity, padded_count, scores + first, labels, weights, direction, results + first
                )
            add_compensated(chunk.losses + 2 * model, loss)

    if task.out != NULL and result_count > 1:
        write_transposed(results, plan.line_stride, result_count, rows.count, out)
    elif task.out != NULL and results != out:
        memcpy(out, results, rows.count * sizeof(real))
    return SUCCESS
