# cython: cdivision=True
# A pass over the rows, for any layout. Each block is read once, and is scored, linked and summed
# while it is in cache.
#
# The chunks of a dense binary pass depend on the shape alone, and their sums are added in a fixed
# order, so the number of threads does not change its result.

from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from logit_kernels.backends.cython.losses.block_link cimport compute_results
from logit_kernels.backends.cython.plan cimport (
    Chunk, Layout, Plan, RowBlock, Workspace, copy_vector, get_chunk, reserve_bytes, reserve_values,
    round_to_cache_lines,
)
from logit_kernels.backends.cython.products.tiles cimport MAX_STRIPS_WIDTH, MAX_STRIP_DEPTH
from logit_kernels.backends.cython.simd.sums cimport add_with_error, sum_values
from logit_kernels.backends.cython.simd.vectors cimport real, round_up
from logit_kernels.backends.cython.task cimport (
    CURVATURE, OUT_OF_MEMORY, SUCCESS, SUM_GRAM, SUM_NONE, SUM_VALUES, Task,
)
from logit_kernels.backends.cython.tuning cimport (
    CACHE_LINE, CHUNK_WORK, LINK_WORK, MAX_CHUNKS, STACK_BYTES, SUMS_BYTES,
)


cdef inline double limit_chunks_by_sums(const Plan *plan, double work, double sum_bytes) noexcept nogil:
    """Return the most chunks for which clearing and adding their sums stays small beside `work`."""
    cdef const Task *task = plan.task
    cdef double min_count, limit = work / (8 * sum_bytes)
    if not (task.entry_count or task.output_count > 1 or task.sum_kind == SUM_GRAM):
        return min(limit, max(2, min(max(8, SUMS_BYTES / sum_bytes), task.row_count / 32.0)))
    # These sums are large, so there may be just one chunk for each thread.
    min_count = plan.thread_count
    if task.sum_kind == SUM_GRAM and not task.entry_count:
        min_count = max(2, min(8, work / (64 * sum_bytes)))  # This does not depend on the threads.
    return min(limit, max(min_count, min(SUMS_BYTES / sum_bytes, work / (128 * sum_bytes))))


cdef inline void plan_chunks(Plan *plan) noexcept nogil:
    """Set the numbers of chunks and threads from the work, whose unit is about one byte read."""
    cdef Task *task = plan.task
    cdef double value_count = plan.dense_value_count + 4.0 * task.entry_count
    cdef double uses_per_value = 1 + (task.output_count - 1) / 2.0
    if task.sum_kind == SUM_GRAM:
        uses_per_value = 2 + value_count / task.row_count / 8
    cdef double link_work = <double>task.row_count * task.output_count * LINK_WORK
    cdef double work = (value_count * uses_per_value + link_work) * sizeof(real)
    plan.chunk_count = plan.thread_count = 1
    if work < 4 * CHUNK_WORK:
        return
    plan.thread_count = task.count_threads()
    # Few large chunks cost less to schedule and add, and many small ones balance better.
    cdef double max_count = min(sqrt(work / CHUNK_WORK), <double>MAX_CHUNKS, (task.row_count + 7) // 8)
    cdef double sum_bytes = (plan.sum_rows * plan.sum_columns + plan.slice_sums_size) * sizeof(double)
    if plan.max_chunk_count:
        max_count = min(max_count, plan.max_chunk_count)
    if sum_bytes > 0:
        max_count = min(max_count, limit_chunks_by_sums(plan, work, sum_bytes))
    while 2 * plan.chunk_count <= max_count:  # A power of two divides evenly among most thread counts.
        plan.chunk_count *= 2
    plan.thread_count = min(plan.thread_count, plan.chunk_count)


cdef inline void create_plan(Plan *plan, Task *task, const Layout *layout) noexcept nogil:
    memset(plan, 0, sizeof(Plan))
    plan.task = task
    plan.layout = layout
    plan.sum_columns = task.column_count + task.with_intercept if task.sum_kind != SUM_NONE else 0
    plan.sum_rows = plan.sum_columns if task.sum_kind == SUM_GRAM else task.output_count
    plan.coef_stride = round_to_cache_lines(task.column_count + 1)
    plan.is_in_place = task.centre.data == NULL and task.sum_kind <= SUM_VALUES and task.row_index == NULL
    layout.plan(plan)
    plan_chunks(plan)


cdef inline char *assign_workspace(const Plan *plan, char *memory, Workspace *work) noexcept nogil:
    """Point the arrays of `work` into `memory`, and return the address at which they end."""
    cdef Py_ssize_t output_count = plan.task.output_count
    cdef Py_ssize_t score_count = output_count * plan.line_stride
    work.scores = reserve_values(&memory, score_count)
    work.direction_scores = reserve_values(&memory, score_count if plan.task.quantity == CURVATURE else 0)
    work.labels = reserve_values(&memory, plan.line_stride)
    work.weights = reserve_values(&memory, plan.line_stride)
    work.scratch = reserve_values(&memory, plan.line_stride)
    work.row_errors = reserve_values(&memory, output_count)
    work.intercept_errors = <double *>reserve_bytes(&memory, output_count * sizeof(double))
    work.partial_sums = reserve_values(&memory, plan.partial_size)
    work.tile = reserve_values(&memory, plan.tile_size)
    work.strips = reserve_values(&memory, MAX_STRIP_DEPTH * MAX_STRIPS_WIDTH if plan.is_tiled else 0)
    work.row_starts = <int64_t *>reserve_bytes(&memory, plan.row_starts_size * sizeof(int64_t))
    work.flushed_sums = <double *>reserve_bytes(&memory, plan.flushed_size * sizeof(double))
    return memory


cdef inline void *allocate_memory(Plan *plan, void *stack) noexcept nogil:
    """Allocate all of a pass's memory at once, and copy the parameters into it.

    Return the allocation, which is NULL on failure. The caller frees it unless it is `stack`.
    """
    cdef Task *task = plan.task
    cdef Workspace work
    cdef Py_ssize_t sum_count = round_to_cache_lines(plan.sum_rows * plan.sum_columns) + plan.slice_sums_size
    plan.workspace_bytes = <size_t>assign_workspace(plan, NULL, &work)
    plan.header_bytes = round_up(sizeof(Chunk) + 2 * task.model_count * sizeof(double), CACHE_LINE)
    plan.chunk_bytes = plan.header_bytes + round_up(sum_count * sizeof(double), CACHE_LINE)
    cdef Py_ssize_t parameter_count = plan.parameter_size + 2 * task.output_count
    if task.centre.data != NULL:
        parameter_count += task.column_count
    cdef Py_ssize_t byte_count = (
        parameter_count * sizeof(real)
        + plan.thread_count * plan.workspace_bytes
        + (plan.chunk_count - 1) * plan.chunk_bytes
        + (plan.chunk_bytes if plan.has_slot_sums else plan.header_bytes)  # See `sweep_chunk`.
        + 10 * CACHE_LINE  # This aligns the start, and each of the parameters' arrays.
    )
    cdef void *allocation = stack if byte_count <= STACK_BYTES else malloc(byte_count)
    if allocation == NULL:
        return NULL
    cdef char *memory = <char *>round_up(<size_t>allocation, CACHE_LINE)
    plan.intercept = copy_vector(&task.intercept, task.output_count, &memory)
    plan.direction_intercept = copy_vector(&task.direction_intercept, task.output_count, &memory)
    plan.layout.copy_parameters(plan, &memory)
    plan.workspaces = <char *>reserve_bytes(&memory, plan.thread_count * plan.workspace_bytes)
    plan.chunks = memory
    return allocation


cdef inline void add_intercept_sums(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    cdef Py_ssize_t output
    cdef double block_sum
    for output in range(plan.task.output_count):
        block_sum = sum_values(work.scores + output * plan.line_stride, rows.count)
        work.intercept_errors[output] = add_with_error(
            chunk.sums + (output + 1) * plan.sum_columns - 1, block_sum + work.intercept_errors[output]
        )


cdef inline int process_block(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    cdef const Task *task = plan.task
    if task.sum_kind == SUM_GRAM:
        return plan.layout.gram(plan, work, rows, chunk)
    cdef int status = plan.layout.read_block(plan, work, rows)
    if status == SUCCESS:
        status = compute_results(plan, work, rows, chunk)
    if status == SUCCESS and task.sum_kind != SUM_NONE:
        if task.with_intercept:
            add_intercept_sums(plan, work, rows, chunk)
        plan.layout.rmatvec(plan, work, rows, chunk)
    return status


cdef inline int process_blocks(const Plan *plan, Workspace *work, Chunk *chunk) noexcept nogil:
    cdef RowBlock rows
    cdef int status = plan.layout.start_chunk(plan, work, chunk)
    rows.start = chunk.start
    rows.row_index = plan.task.row_index
    while status == SUCCESS and rows.start < chunk.stop:
        rows.count = min(plan.block_rows, chunk.stop - rows.start)
        status = process_block(plan, work, &rows, chunk)
        if status == SUCCESS and plan.task.sum_kind != SUM_NONE:
            plan.layout.finish_block(plan, work, &rows, chunk)
        rows.start += rows.count
    return status


cdef inline void sweep_chunk(void *context, int index, int worker) noexcept nogil:
    """Process chunk `index` of the plan `context`. The pool calls this on the thread `worker`."""
    cdef const Plan *plan = <const Plan *>context
    cdef Chunk *chunk = get_chunk(plan, index)
    cdef bint is_last = index == plan.chunk_count - 1
    memset(chunk, 0, plan.header_bytes)
    chunk.start = plan.layout.find_chunk_start(plan, index) if index else 0
    chunk.stop = plan.task.row_count if is_last else plan.layout.find_chunk_start(plan, index + 1)
    chunk.losses = <double *>(chunk + 1)
    if is_last and not plan.has_slot_sums:
        chunk.sums = plan.task.sums  # This saves a copy, which matters if there is only one chunk.
    else:
        chunk.sums = <double *>(<char *>chunk + plan.header_bytes)
        chunk.slice_sums = chunk.sums + round_to_cache_lines(plan.sum_rows * plan.sum_columns)
        memset(chunk.sums, 0, plan.chunk_bytes - plan.header_bytes)

    cdef Workspace work
    assign_workspace(plan, plan.workspaces + worker * plan.workspace_bytes, &work)
    memset(work.partial_sums, 0, plan.partial_size * sizeof(real))
    memset(work.intercept_errors, 0, plan.task.output_count * sizeof(double))
    work.unflushed_row_count = 0
    chunk.status = process_blocks(plan, &work, chunk)
    plan.layout.finish_chunk(plan, &work, chunk)


cdef inline int sweep_rows(Task *task, const Layout *layout) noexcept nogil:
    """Run `task`, and return its status."""
    if task.row_count == 0:
        return SUCCESS
    cdef Plan plan
    create_plan(&plan, task, layout)
    cdef char stack[STACK_BYTES]
    cdef void *memory = allocate_memory(&plan, stack)
    if memory == NULL:
        return OUT_OF_MEMORY
    task.run_parallel(sweep_chunk, &plan, plan.chunk_count, plan.thread_count)

    cdef const Chunk *chunk
    cdef int index, status = SUCCESS
    cdef Py_ssize_t model
    for index in range(plan.chunk_count):
        chunk = get_chunk(&plan, index)
        status = max(status, chunk.status)
        task.weight += chunk.weight[0]
        for model in range(task.model_count):
            task.losses[model] += chunk.losses[2 * model]
    if task.weights.data == NULL:
        task.weight = task.row_count
    if task.sum_kind != SUM_NONE:
        layout.add_chunks(&plan)
    if memory != <void *>stack:
        free(memory)
    return status
