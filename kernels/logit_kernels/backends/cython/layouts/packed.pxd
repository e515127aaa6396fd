# cython: cdivision=True
# The layout of packed rows, whose format backends/packing.pxd defines.
#
# The pass works on *slots*, which are the columns that are not empty. The slots in panels are
# treated as the columns of a dense block, and those in slices have tables, as in sparse.pxd. It has
# no Gram product, since callers unpack a slab for that.

from libc.math cimport NAN
from libc.stdint cimport int64_t, uint16_t, uint32_t
from libc.string cimport memset

from logit_kernels.backends.cython.layouts.base cimport define_base_layout
from logit_kernels.backends.cython.layouts.dense cimport (
    add_block_scores, add_block_sums, flush_partial_sums, get_score_operands,
)
from logit_kernels.backends.cython.layouts.dense_plan cimport (
    choose_flush_rows, choose_tiled_rows, plan_partial_sums, should_tile,
)
from logit_kernels.backends.cython.plan cimport (
    Chunk, Layout, Plan, RowBlock, Workspace, get_chunk, get_table_width, reserve_values,
    round_to_cache_lines, set_block_rows,
)
from logit_kernels.backends.cython.products.block cimport Block
from logit_kernels.backends.cython.products.panels cimport (
    MATVEC, RMATVEC, WIDEN, PanelBlock, multiply_panels,
)
from logit_kernels.backends.cython.products.slices cimport Slice, multiply_slice
from logit_kernels.backends.cython.simd.convert cimport convert_values, gather_values
from logit_kernels.backends.cython.simd.sums cimport (
    FLUSH_INTERVAL, add_with_error, choose_flush_entry,
)
from logit_kernels.backends.cython.simd.vectors cimport (
    IS_FLOAT32, LANES, MAX_SUM_DEPTH, real, round_up,
)
from logit_kernels.backends.cython.task cimport SUCCESS, SUM_NONE, SUM_SQUARES, Array, Task
from logit_kernels.backends.cython.tuning cimport BLOCK_ROWS, PANEL_BLOCK_BYTES, WIDE_BLOCK_BYTES
from logit_kernels.backends.packing cimport (
    FLOAT64, PANEL_ROWS, SEGMENT_ENTRIES, SLICE_ROWS, Packing, Panels, Slices, slot_index,
)

cdef enum:
    WIDENED_COLUMNS = 64  # So many panel columns at a time are widened into the tile.


cdef inline Py_ssize_t count_slice_table_values(const Task *task) noexcept nogil:
    """Return the size of a table for the slices, including the slots that their padding refers to."""
    if not task.packing.slice_group_count:
        return 0
    return (task.packing.sparse_slot_count + SLICE_ROWS) * get_table_width(task)


cdef inline Py_ssize_t choose_panel_rows(const Packing *packing) noexcept nogil:
    cdef Py_ssize_t group, row_bytes = 0
    for group in range(packing.panel_group_count):
        row_bytes += packing.panels[group].column_count * packing.panels[group].itemsize
    cdef Py_ssize_t cached_rows = PANEL_BLOCK_BYTES // max(1, row_bytes) // PANEL_ROWS * PANEL_ROWS
    if 2 * PANEL_ROWS * row_bytes <= WIDE_BLOCK_BYTES:  # One panel does not repay reducing its sums.
        cached_rows = max(cached_rows, 2 * PANEL_ROWS)
    return max(PANEL_ROWS, min(MAX_SUM_DEPTH * LANES, BLOCK_ROWS, cached_rows))


cdef inline void plan_packed(Plan *plan) noexcept nogil:
    cdef const Task *task = plan.task
    cdef Py_ssize_t row_count
    plan.has_slot_sums = True
    plan.is_tiled = should_tile(task)
    plan.is_in_place &= task.output_count <= 2  # With more, widening once is faster than for each.
    plan.dense_value_count = <double>task.row_count * task.column_count
    if task.packing.slice_group_count:
        row_count = task.packing.window_rows
    elif plan.is_tiled:
        row_count = choose_tiled_rows(task)
    else:
        row_count = choose_panel_rows(task.packing)
    plan.flush_rows = row_count if IS_FLOAT32 and not plan.is_tiled else choose_flush_rows(plan, row_count)
    set_block_rows(plan, row_count, PANEL_ROWS)
    plan.max_chunk_count = max(2, task.row_count // plan.block_rows)

    plan_partial_sums(plan)
    cdef Py_ssize_t vector_count = (task.coef.data != NULL) + (task.direction.data != NULL)
    plan.parameter_size = vector_count * (task.output_count * plan.coef_stride + count_slice_table_values(task))
    if not plan.is_in_place:
        plan.tile_size = WIDENED_COLUMNS * plan.line_stride
    if task.sum_kind != SUM_NONE and task.packing.slice_group_count:
        plan.slice_sums_size = count_slice_table_values(task)
        plan.flushed_size = task.packing.compensated_slot_count * get_table_width(task)


cdef inline Py_ssize_t split_at_windows(const Plan *plan, int chunk) noexcept nogil:
    """Return the start of `chunk`, at the nearest start of a window of slices or of a panel."""
    cdef const Task *task = plan.task
    cdef Py_ssize_t unit = task.packing.window_rows if task.packing.slice_group_count else PANEL_ROWS
    return min(task.row_count, (task.row_count * chunk // plan.chunk_count + unit // 2) // unit * unit)


cdef inline void gather_slot_coef(
    const Packing *packing, const Array *coef, Py_ssize_t output, Py_ssize_t first_slot, Py_ssize_t slot_count,
    real *out, Py_ssize_t out_stride,
) noexcept nogil:
    """Write one output's coefficients for the values that some slots store, which may be scaled."""
    cdef Py_ssize_t i
    gather_values(
        coef, coef.data + output * coef.row_step, coef.column_step, packing.columns + first_slot,
        slot_count, out, out_stride,
    )
    if packing.divisors != NULL:
        for i in range(slot_count):
            out[i * out_stride] /= packing.divisors[first_slot + i]


cdef inline const real *copy_panel_coef(const Plan *plan, const Array *coef, char **memory) noexcept nogil:
    cdef const Task *task = plan.task
    cdef Py_ssize_t output
    if coef.data == NULL:
        return NULL
    cdef real *copy = reserve_values(memory, task.output_count * plan.coef_stride)
    for output in range(task.output_count):
        gather_slot_coef(task.packing, coef, output, 0, task.column_count, copy + output * plan.coef_stride, 1)
    return copy


cdef inline const real *copy_slice_coef(const Task *task, const Array *coef, char **memory) noexcept nogil:
    cdef Py_ssize_t output, size = count_slice_table_values(task), width = get_table_width(task)
    if coef.data == NULL or size == 0:
        return NULL
    cdef real *table = reserve_values(memory, size)
    cdef Py_ssize_t first_padding = task.packing.sparse_slot_count if width == 1 else 0
    memset(table + first_padding, 0, (size - first_padding) * sizeof(real))
    for output in range(task.output_count):
        gather_slot_coef(
            task.packing, coef, output, task.column_count, task.packing.sparse_slot_count,
            table + output, width,
        )
    return table


cdef inline bint has_nan(const Array *coef, Py_ssize_t output, Py_ssize_t column_count) noexcept nogil:
    cdef real values[64]
    cdef Py_ssize_t i, count, start = 0
    cdef bint is_found = False
    while start < column_count:
        count = min(64, column_count - start)
        convert_values(
            coef, coef.data + output * coef.row_step + start * coef.column_step, coef.column_step,
            count, values,
        )
        for i in range(count):
            is_found |= values[i] != values[i]
        start += count
    return is_found


cdef inline void propagate_nan_coef(Plan *plan, char **memory) noexcept nogil:
    """Set an output's intercept to NaN if any of its coefficients is.

    The matrix that was packed stored zeros that packing has dropped, and 0 times NaN is NaN.
    """
    cdef const Task *task = plan.task
    cdef Py_ssize_t output
    if plan.intercept == NULL:
        plan.intercept = reserve_values(memory, task.output_count)
        memset(plan.intercept, 0, task.output_count * sizeof(real))
    for output in range(task.output_count):
        if has_nan(&task.coef, output, task.packed_width):
            plan.intercept[output] = NAN


cdef inline void copy_packed_parameters(Plan *plan, char **memory) noexcept nogil:
    cdef const Task *task = plan.task
    cdef const Array *centre = &task.centre
    plan.coef = copy_panel_coef(plan, &task.coef, memory)
    plan.direction = copy_panel_coef(plan, &task.direction, memory)
    plan.slice_coef = copy_slice_coef(task, &task.coef, memory)
    plan.slice_direction = copy_slice_coef(task, &task.direction, memory)
    if task.coef.data != NULL and task.packing.has_stored_zeros and task.packed_width > task.column_count:
        propagate_nan_coef(plan, memory)
    if centre.data != NULL:
        plan.centre = reserve_values(memory, task.column_count)
        gather_values(centre, centre.data, centre.row_step, task.packing.columns, task.column_count, plan.centre, 1)


cdef inline int start_packed_chunk(const Plan *plan, Workspace *work, Chunk *chunk) noexcept nogil:
    memset(work.flushed_sums, 0, plan.flushed_size * sizeof(double))
    return SUCCESS


# The panels.


cdef inline PanelBlock get_panel_block(
    const Plan *plan, const Panels *group, const RowBlock *rows, bint is_rmatvec
) noexcept nogil:
    """Return the block's part of one group of panels. Two products each prefetch half of the next."""
    cdef PanelBlock block
    cdef bint has_two_products = plan.coef != NULL and plan.task.sum_kind != SUM_NONE
    cdef Py_ssize_t panel_bytes = group.column_count * PANEL_ROWS * group.itemsize
    block.panel_count = (rows.count + PANEL_ROWS - 1) // PANEL_ROWS
    block.column_count = group.column_count
    block.result_scale = 1
    block.stride = group.column_count * PANEL_ROWS
    block.values = group.values + rows.start // PANEL_ROWS * panel_bytes
    block.prefetch_step = PANEL_ROWS * group.itemsize // (2 if has_two_products else 1)
    block.prefetch_address = block.values + block.panel_count * panel_bytes
    if has_two_products and is_rmatvec:
        block.prefetch_address += block.panel_count * panel_bytes // 2
    return block


cdef inline Block widen_columns(
    Workspace *work, const Panels *group, PanelBlock *block, Py_ssize_t max_count, Py_ssize_t row_count
) noexcept nogil:
    """Widen the next columns of `block` into the tile, advance it, and return them as column-major."""
    block.column_count = min(WIDENED_COLUMNS, max_count)
    multiply_panels(WIDEN, group.value_type, block, NULL, work.tile)
    block.values += block.column_count * PANEL_ROWS * group.itemsize
    return Block(work.tile, block.column_count, row_count, block.panel_count * PANEL_ROWS, NULL, 0, 0, False, True)


cdef inline void transform_slot(const Plan *plan, Py_ssize_t slot, Py_ssize_t row_count, real *values) noexcept nogil:
    """Centre and square one slot's widened values, as the task requires, in their stored scale."""
    cdef const Packing *packing = plan.task.packing
    cdef real divisor = packing.divisors[slot] if packing.divisors != NULL else 1
    cdef real centre = plan.centre[slot] if plan.centre != NULL else 0
    cdef Py_ssize_t i
    if centre != 0:
        for i in range(row_count):
            values[i] = (values[i] / divisor - centre) * divisor
    if plan.task.sum_kind == SUM_SQUARES:
        for i in range(row_count):
            values[i] *= values[i] * (1 / divisor)


cdef inline void add_panel_scores(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil:
    cdef const real *coef
    cdef real *scores
    cdef Py_ssize_t output_count = get_score_operands(plan, work, &coef, &scores)
    cdef Py_ssize_t group_index, output, slot = 0, stop = 0
    cdef const Panels *group
    cdef PanelBlock block
    cdef Block widened
    for group_index in range(plan.task.packing.panel_group_count):
        group = &plan.task.packing.panels[group_index]
        block = get_panel_block(plan, group, rows, False)
        stop += group.column_count
        if plan.is_in_place:
            for output in range(output_count):
                multiply_panels(
                    MATVEC, group.value_type, &block, coef + output * plan.coef_stride + slot,
                    scores + output * plan.line_stride,
                )
                block.prefetch_step = 0  # The first output has prefetched the next block.
            slot = stop
        while slot < stop:
            widened = widen_columns(work, group, &block, stop - slot, rows.count)
            add_block_scores(plan, work, &widened, False, coef + slot, output_count, scores)
            slot += widened.line_count


cdef inline void add_panel_sums(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    cdef Py_ssize_t group_index, output, i, slot = 0, stop = 0
    cdef const Panels *group
    cdef PanelBlock block
    cdef Block widened
    for group_index in range(plan.task.packing.panel_group_count):
        group = &plan.task.packing.panels[group_index]
        block = get_panel_block(plan, group, rows, True)
        stop += group.column_count
        if plan.is_in_place:
            for output in range(plan.task.output_count):
                multiply_panels(
                    RMATVEC, group.value_type, &block, work.scores + output * plan.line_stride,
                    work.partial_sums + output * plan.coef_stride + slot,
                )
                block.prefetch_step = 0
            slot = stop
        while slot < stop:
            widened = widen_columns(work, group, &block, stop - slot, rows.count)
            for i in range(widened.line_count):
                transform_slot(plan, slot + i, rows.count, work.tile + i * widened.stride)
            add_block_sums(plan, work, &widened, False, chunk, slot)
            slot += widened.line_count


# The slices. A block is one window of them.


cdef inline void multiply_window(
    bint is_matvec, const Plan *plan, const Slices *group, const slot_index *slots, Py_ssize_t window,
    real *table, real *scores,
) noexcept nogil:
    """Add the window's product with `table` to `scores`, or else its transpose's with `scores` to `table`."""
    cdef const Task *task = plan.task
    cdef real values[SLICE_ROWS * SEGMENT_ENTRIES]
    cdef Array stored_type
    cdef Slice part
    cdef int64_t slice_index, start
    cdef Py_ssize_t entry
    memset(&stored_type, 0, sizeof(Array))
    stored_type.kind = (<const char *>b"?uiuifif")[group.value_type]  # These follow packing.pxd's types.
    stored_type.itemsize = group.itemsize
    for slice_index in range(group.window_starts[window], group.window_starts[window + 1]):
        start = group.slice_starts[slice_index]
        part.rows = group.segment_rows + slice_index * SLICE_ROWS
        part.entry_count = group.slice_starts[slice_index + 1] - start
        part.values = <const real *>(group.values + start * group.itemsize) if group.values != NULL else NULL
        if part.values != NULL and (group.value_type != FLOAT64 or task.sum_kind == SUM_SQUARES):
            convert_values(&stored_type, <const char *>part.values, group.itemsize, part.entry_count, values)
            part.values = values
            if task.sum_kind == SUM_SQUARES:
                for entry in range(part.entry_count):
                    values[entry] *= values[entry]
        multiply_slice(is_matvec, slots + start, &part, table, task.output_count, scores, plan.line_stride)


cdef inline void flush_window_sums(
    const Plan *plan, Workspace *work, const Slices *group, const slot_index *slots, Py_ssize_t window, double *table
) noexcept nogil:
    """Flush the slots of the window's flush entries. Any other slot flushes the last compensated one."""
    cdef int64_t interval, entry
    cdef int64_t start = group.slice_starts[group.window_starts[window]]
    cdef int64_t stop = group.slice_starts[group.window_starts[window + 1]]
    cdef Py_ssize_t i, first, width = get_table_width(plan.task)
    for interval in range(start // <int>FLUSH_INTERVAL, stop // <int>FLUSH_INTERVAL + 1):
        entry = choose_flush_entry(interval)
        if start <= entry < stop:
            first = min(<Py_ssize_t>slots[entry], plan.task.packing.compensated_slot_count - 1) * width
            for i in range(first, first + plan.task.output_count):
                table[i] = add_with_error(work.flushed_sums + i, table[i])


cdef inline void multiply_slice_group(
    bint is_matvec, const Plan *plan, Workspace *work, const Slices *group, const slot_index *slots,
    Py_ssize_t window, real *table, real *scores,
) noexcept nogil:
    multiply_window(is_matvec, plan, group, slots, window, table, scores)
    if not is_matvec and plan.task.packing.compensated_slot_count:
        flush_window_sums(plan, work, group, slots, window, <double *>table)


cdef inline void multiply_slices(
    bint is_matvec, const Plan *plan, Workspace *work, RowBlock *rows, real *table, real *scores
) noexcept nogil:
    cdef const Packing *packing = plan.task.packing
    cdef const Slices *group
    cdef Py_ssize_t group_index, window = rows.start // packing.window_rows
    if IS_FLOAT32:  # A matrix with slices always runs in the float64 build.
        return
    for group_index in range(packing.slice_group_count):
        group = &packing.slices[group_index]
        if packing.has_wide_slots:
            multiply_slice_group(is_matvec, plan, work, group, <const uint32_t *>group.slots, window, table, scores)
        else:
            multiply_slice_group(is_matvec, plan, work, group, <const uint16_t *>group.slots, window, table, scores)


cdef inline void packed_matvec(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil:
    cdef const real *table
    cdef int is_direction
    add_panel_scores(plan, work, rows)
    for is_direction in range(2):
        table = plan.slice_direction if is_direction else plan.slice_coef
        if table != NULL:
            multiply_slices(
                True, plan, work, rows, <real *>table,
                work.direction_scores if is_direction else work.scores,
            )


cdef inline void packed_rmatvec(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    cdef Py_ssize_t output, padding_count = round_up(rows.count, PANEL_ROWS) - rows.count
    if padding_count:  # The products read whole panels, so the rows past the end need results of 0.
        for output in range(plan.task.output_count):
            memset(work.scores + output * plan.line_stride + rows.count, 0, padding_count * sizeof(real))
    add_panel_sums(plan, work, rows, chunk)
    multiply_slices(False, plan, work, rows, <real *>chunk.slice_sums, work.scores)


cdef inline void finish_packed_chunk(const Plan *plan, Workspace *work, Chunk *chunk) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(plan.flushed_size):
        chunk.slice_sums[i] += work.flushed_sums[i]


cdef inline void add_packed_chunks(const Plan *plan) noexcept nogil:
    """Add all chunks into the first, and write each slot's sum to its column, in X's own scale."""
    cdef const Task *task = plan.task
    cdef const Packing *packing = task.packing
    cdef const Chunk *total = get_chunk(plan, 0)
    cdef const int64_t *slice_columns = packing.columns + packing.dense_slot_count
    cdef const double *chunk_sums
    cdef double *sums
    cdef Py_ssize_t i, output, slot, width = get_table_width(task)
    cdef int index
    for index in range(1, plan.chunk_count):
        chunk_sums = get_chunk(plan, index).sums  # A chunk's slice sums follow these in memory.
        for i in range(round_to_cache_lines(plan.sum_rows * plan.sum_columns) + plan.slice_sums_size):
            total.sums[i] += chunk_sums[i]
    for output in range(task.output_count):
        sums = task.sums + output * (task.packed_width + task.with_intercept)
        for slot in range(packing.dense_slot_count):
            sums[packing.columns[slot]] = total.sums[output * plan.sum_columns + slot]
        for slot in range(packing.sparse_slot_count):
            sums[slice_columns[slot]] = total.slice_sums[slot * width + output]
        if task.with_intercept:
            sums[task.packed_width] = total.sums[(output + 1) * plan.sum_columns - 1]
        if packing.divisors != NULL:
            for slot in range(packing.dense_slot_count + packing.sparse_slot_count):
                sums[packing.columns[slot]] /= packing.divisors[slot]
                if task.sum_kind == SUM_SQUARES and slot >= packing.dense_slot_count:  # See `transform_slot`.
                    sums[packing.columns[slot]] /= packing.divisors[slot]


cdef inline void define_packed_layout(Layout *layout) noexcept nogil:
    define_base_layout(layout)  # The products read packed rows in place, so `read_block` does nothing.
    layout.plan = plan_packed
    layout.find_chunk_start = split_at_windows
    layout.copy_parameters = copy_packed_parameters
    layout.start_chunk = start_packed_chunk
    layout.matvec = packed_matvec
    layout.rmatvec = packed_rmatvec
    layout.finish_block = flush_partial_sums
    layout.finish_chunk = finish_packed_chunk
    layout.add_chunks = add_packed_chunks
