# cython: cdivision=True
# The block sizes and prefetching of dense layouts. They depend only on the shape, the build
# and the CPU's strategy.

from logit_kernels.backends.cython.plan cimport Plan, round_to_cache_lines, set_block_rows
from logit_kernels.backends.cython.products.single_output cimport BATCH_LINES
from logit_kernels.backends.cython.simd.convert cimport is_native
from logit_kernels.backends.cython.simd.vectors cimport (
    IS_FLOAT32, LANES, PARTIAL_SUM_TERMS, VECTOR_BYTES, real,
)
from logit_kernels.backends.cython.task cimport SUM_GRAM, SUM_NONE, Array, Strategy, Task
from logit_kernels.backends.cython.tuning cimport (
    BLOCK_BYTES, BLOCK_ROWS, CACHED_BYTES, COLUMN_RUN_BYTES, IN_ORDER_BYTES, MANY_CLASSES,
    QUARTERED_BLOCK_BYTES, QUARTERED_BLOCK_ROWS, STREAMED_BYTES, TILE_BYTES, WIDE_BLOCK_BYTES, WIDE_TILE_COLUMNS,
)

cdef enum:
    MIN_ALIGNED_ROWS = 32  # Fewer rows do not repay an aligned copy of the coefficients.


cdef inline bint should_tile(const Task *task) noexcept nogil:
    return task.output_count >= MANY_CLASSES and task.row_count > 8


cdef inline Py_ssize_t choose_tiled_rows(const Task *task) noexcept nogil:
    """Keep the scores in the L2 cache, but use enough rows to repay reading the coefficients."""
    cdef Py_ssize_t cached_rows = WIDE_BLOCK_BYTES // (task.output_count * sizeof(real)) // 64 * 64
    cdef Py_ssize_t min_rows = 64 if task.column_count < 64 else 128 if task.column_count < WIDE_TILE_COLUMNS else 256
    return max(min_rows, min(BLOCK_ROWS, cached_rows))


cdef inline bint is_block_reused(const Task *task) noexcept nogil:
    """Return whether each value of a block is used many times, so that it may come from L2."""
    return task.output_count > 1 or task.sum_kind == SUM_GRAM


cdef inline Py_ssize_t get_row_bytes(const Task *task) noexcept nogil:
    return max(1, task.column_count + (task.sum_kind == SUM_GRAM)) * sizeof(real)


cdef inline Py_ssize_t choose_row_major_rows(Plan *plan) noexcept nogil:
    """Return the block size, and choose between software and hardware prefetching."""
    cdef const Task *task = plan.task
    cdef Py_ssize_t row_bytes = get_row_bytes(task), block_bytes = BLOCK_BYTES, row_count = 8
    cdef bint is_reused = is_block_reused(task), has_sums = task.sum_kind != SUM_NONE
    if is_reused:
        block_bytes = 2 * BLOCK_BYTES if 64 * row_bytes <= 2 * BLOCK_BYTES else WIDE_BLOCK_BYTES
    if row_bytes <= BLOCK_BYTES:
        row_count = max(16, min(BLOCK_ROWS, block_bytes // row_bytes // 16 * 16))
    if is_reused or not plan.is_in_place:
        return row_count
    if row_count > BATCH_LINES:
        row_count -= row_count % BATCH_LINES
    cdef const Strategy *strategy = task.strategy
    cdef bint is_past_cache = plan.is_prefetching
    if row_bytes > (strategy.max_summed_row_bytes if has_sums else strategy.max_scored_row_bytes):
        plan.is_prefetching = False
    if strategy.reads_quarters and not (has_sums or plan.is_prefetching):
        plan.is_quartered = True
        row_count = min(QUARTERED_BLOCK_ROWS, QUARTERED_BLOCK_BYTES // row_bytes)
        return max(BATCH_LINES, row_count - row_count % BATCH_LINES)
    if task.factors.data != NULL and not is_past_cache:
        return BLOCK_ROWS  # Only `rmatvec` reads the block, so it need not stay in cache.
    if strategy.reads_in_order and is_past_cache and not plan.is_prefetching:
        plan.is_in_order = 2 * VECTOR_BYTES < row_bytes <= IN_ORDER_BYTES
        if has_sums and 8 * row_bytes <= STREAMED_BYTES:
            row_count = min(BLOCK_ROWS, max(8, STREAMED_BYTES // row_bytes // LANES * LANES, LANES))
    return row_count


cdef inline Py_ssize_t choose_column_major_rows(Plan *plan) noexcept nogil:
    """Return the block size, and stop prefetching where the next block would not stay in cache."""
    cdef const Task *task = plan.task
    cdef Py_ssize_t row_bytes = get_row_bytes(task), row_count = COLUMN_RUN_BYTES // sizeof(real)
    cdef bint is_reused = is_block_reused(task)
    if plan.is_in_place and not is_reused and task.sum_kind == SUM_NONE:
        row_count *= 8  # The block is read only once, so it need not stay in cache.
        plan.is_prefetching = False
    elif not plan.is_prefetching and not is_reused:
        row_count *= 2
    if row_count * row_bytes > WIDE_BLOCK_BYTES:
        plan.is_prefetching = False
    if is_reused or not plan.is_in_place:
        row_count = min(row_count, max(16, TILE_BYTES // row_bytes // 16 * 16))
    return row_count


cdef inline Py_ssize_t choose_flush_rows(const Plan *plan, Py_ssize_t block_rows) noexcept nogil:
    """Return the rows that partial sums may hold, so that no term passes through over MAX_SUM_DEPTH additions."""
    cdef const Task *task = plan.task
    if plan.is_tiled:
        return 64 * block_rows
    if not IS_FLOAT32 or task.sum_kind == SUM_NONE:
        return 64 * min(16, block_rows)
    if task.sum_kind == SUM_GRAM:
        return block_rows
    if not plan.is_row_major:
        return min(block_rows, 4 * PARTIAL_SUM_TERMS * LANES)
    cdef Py_ssize_t max_rows = 16 * LANES if task.column_count <= LANES else 64 if is_block_reused(task) else 128
    return min(max_rows, 8 * block_rows)


cdef inline void plan_partial_sums(Plan *plan) noexcept nogil:
    cdef const Task *task = plan.task
    # Tiled products can add straight into the totals, which float64 avoids only over many rows.
    cdef bint is_direct = plan.is_tiled and (IS_FLOAT32 or task.row_count <= 4 * plan.flush_rows)
    if task.sum_kind != SUM_NONE and not is_direct:
        plan.partial_size = plan.sum_rows * plan.coef_stride


cdef inline Py_ssize_t count_dense_copy_values(const Plan *plan, const Array *coef) noexcept nogil:
    """Return the size of the working copy of `coef`, which is 0 if it is absent or read in place."""
    cdef const Task *task = plan.task
    if coef.data == NULL:
        return 0
    # An aligned copy is worth its cost only over many rows, or to put a direction next to it.
    cdef bint needs_copy = task.row_count > MIN_ALIGNED_ROWS or task.direction.data != NULL
    if task.output_count == 1 and is_native(coef, coef.column_step) and not needs_copy:
        return 0
    return task.output_count * plan.coef_stride


cdef inline void plan_dense(Plan *plan, bint is_row_major) noexcept nogil:
    cdef const Task *task = plan.task
    cdef Py_ssize_t row_count
    plan.is_row_major = is_row_major
    plan.is_tiled = should_tile(task)
    plan.is_in_place &= is_native(&task.X, task.X.column_step if is_row_major else task.X.row_step)
    plan.is_prefetching = task.row_count * task.column_count * task.X.itemsize > CACHED_BYTES
    plan.dense_value_count = <double>task.row_count * task.column_count
    if plan.is_tiled:
        row_count = choose_tiled_rows(task)
    elif task.row_count <= 8:
        row_count = 8
    elif is_row_major:
        row_count = choose_row_major_rows(plan)
    else:
        row_count = choose_column_major_rows(plan)
    plan.flush_rows = choose_flush_rows(plan, row_count)
    if IS_FLOAT32 and task.sum_kind != SUM_NONE:
        row_count = min(row_count, plan.flush_rows)
    set_block_rows(plan, row_count, 16)
    if plan.is_tiled:
        plan.max_chunk_count = max(2, task.row_count // plan.block_rows)

    if task.sum_kind == SUM_GRAM and not is_row_major:
        plan.coef_stride += round_to_cache_lines(LANES)  # Its rows start mid-vector, and so end later.
    plan_partial_sums(plan)
    plan.parameter_size = count_dense_copy_values(plan, &task.coef) + count_dense_copy_values(plan, &task.direction)
    if not plan.is_in_place and is_row_major:
        plan.tile_size = min(plan.block_rows, task.row_count) * plan.coef_stride
    elif not plan.is_in_place:
        plan.tile_size = (task.column_count + 1) * plan.line_stride


cdef inline void plan_row_major(Plan *plan) noexcept nogil:
    plan_dense(plan, True)


cdef inline void plan_column_major(Plan *plan) noexcept nogil:
    plan_dense(plan, False)
