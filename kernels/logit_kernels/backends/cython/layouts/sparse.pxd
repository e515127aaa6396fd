# cython: cdivision=True
# The layout of a CSR matrix, whose indices are checked as they are read. It runs only in float64.
#
# With several outputs, the coefficients and the sums are *tables*, in which a column's values for
# all outputs are adjacent and padded to whole vectors.

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from logit_kernels.backends.cython.layouts.base cimport (
    add_chunk_sums, fill_lower_triangle, split_rows_evenly,
)
from logit_kernels.backends.cython.plan cimport (
    Chunk, Layout, Plan, RowBlock, Workspace, copy_vector, get_table_width, reserve_values,
    round_to_cache_lines, set_block_rows,
)
from logit_kernels.backends.cython.products.sparse cimport csr_matvec, csr_rmatvec
from logit_kernels.backends.cython.rows cimport get_row, read_row_values
from logit_kernels.backends.cython.simd.convert cimport convert_values, get_index, is_native
from logit_kernels.backends.cython.simd.sums cimport (
    FLUSH_INTERVAL, add_with_error, choose_flush_entry,
)
from logit_kernels.backends.cython.simd.vectors cimport LANES, real, splat, store
from logit_kernels.backends.cython.task cimport (
    INVALID_VALUE, OUT_OF_MEMORY, SUCCESS, SUM_GRAM, SUM_NONE, SUM_SQUARES, SUM_VALUES, Array, Task,
)
from logit_kernels.backends.cython.tuning cimport BLOCK_ENTRIES, BLOCK_ROWS

cdef enum:
    MIN_FLUSHED_ROWS = 512  # The sums of a chunk with fewer rows are accurate without flushing.
    ROW_PIECE_ENTRIES = 512  # A long row is summed in pieces of this length.
    SAMPLED_MERGE_RATIO = 4  # With more entries for each column, adding the whole table is faster.
    ROW_WORK = 4  # A row's link costs about as much as so many entries.

ctypedef fused indptr_type:
    int32_t
    int64_t


cdef inline Py_ssize_t count_table_values(const Task *task, const Array *coef) noexcept nogil:
    """Return the size of the working copy of `coef`, which is 0 if it is absent or read in place."""
    if coef.data == NULL or (task.output_count == 1 and is_native(coef, coef.column_step)):
        return 0
    return task.column_count * get_table_width(task)


cdef inline void plan_sparse(Plan *plan) noexcept nogil:
    cdef const Task *task = plan.task
    plan.is_in_place &= is_native(&task.X, task.X.row_step)
    set_block_rows(plan, BLOCK_ROWS, 16)
    plan.row_starts_size = plan.line_stride + 1
    plan.parameter_size = count_table_values(task, &task.coef) + count_table_values(task, &task.direction)
    if task.sum_kind != SUM_NONE and task.output_count > 1:
        plan.partial_size = round_to_cache_lines(task.column_count * get_table_width(task))


cdef inline Py_ssize_t split_entries_evenly(const Plan *plan, int chunk) noexcept nogil:
    """Return the start of `chunk` by bisection, so that the chunks have equal work."""
    cdef const Task *task = plan.task
    if task.row_index != NULL:
        return split_rows_evenly(plan, chunk)
    cdef int64_t target_work = (task.entry_count + ROW_WORK * task.row_count) * chunk // plan.chunk_count
    cdef Py_ssize_t low = 0, high = task.row_count, middle
    while low < high:
        middle = (low + high) // 2
        if get_index(&task.indptr, middle) < target_work - ROW_WORK * middle:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline const real *copy_to_table(const Task *task, const Array *coef, char **memory) noexcept nogil:
    cdef Py_ssize_t column, size = count_table_values(task, coef), width = get_table_width(task)
    if size == 0:
        return <const real *>coef.data
    cdef real *table = reserve_values(memory, size)
    if width == 1:
        convert_values(coef, coef.data, coef.column_step, task.column_count, table)
        return table
    for column in range(task.column_count):
        store(table + (column + 1) * width - LANES, splat(0))
        convert_values(
            coef, coef.data + column * coef.column_step, coef.row_step, task.output_count,
            table + column * width,
        )
    return table


cdef inline void copy_sparse_parameters(Plan *plan, char **memory) noexcept nogil:
    plan.coef = copy_to_table(plan.task, &plan.task.coef, memory)
    plan.direction = copy_to_table(plan.task, &plan.task.direction, memory)
    plan.centre = copy_vector(&plan.task.centre, plan.task.column_count, memory)


cdef inline int start_sparse_chunk(const Plan *plan, Workspace *work, Chunk *chunk) noexcept nogil:
    cdef const Task *task = plan.task
    work.tile_capacity = 0
    work.entry_position = 0
    work.flushed_sums = NULL
    if chunk.stop < chunk.start:  # Bisection gives this only if indptr decreases.
        return INVALID_VALUE
    if task.sum_kind == SUM_VALUES and chunk.stop - chunk.start > MIN_FLUSHED_ROWS:
        # Most of this table is never touched, and calloc does not map those pages.
        work.flushed_sums = <double *>calloc(task.column_count * get_table_width(task) + 1, sizeof(double))
        if work.flushed_sums == NULL:
            return OUT_OF_MEMORY
    return SUCCESS


cdef inline bint try_find_adjacent_starts(
    const indptr_type *indptr, int64_t stored_count, int64_t *row_starts, RowBlock *rows
) noexcept nogil:
    """Do `try_find_row_starts` for consecutive rows, by bisection and a loop without branches."""
    cdef uint64_t first = indptr[0], signs = first
    cdef Py_ssize_t i, half, last_row = 0, candidate_count = rows.count
    while candidate_count > 1:  # This finds the last row that starts within BLOCK_ENTRIES.
        half = candidate_count // 2
        last_row += half if <uint64_t>indptr[last_row + half] - first < BLOCK_ENTRIES else 0
        candidate_count -= half
    rows.count = last_row + 1
    row_starts[0] = 0
    for i in range(1, last_row + 2):
        row_starts[i] = <uint64_t>indptr[i] - first
        signs |= <uint64_t>indptr[i] | (<uint64_t>indptr[i] - <uint64_t>indptr[i - 1])
    return signs >> 63 == 0 and indptr[last_row + 1] <= stored_count


cdef inline bint try_find_row_starts(
    const indptr_type *indptr, const int64_t *row_index, int64_t stored_count, int64_t *row_starts, RowBlock *rows
) noexcept nogil:
    """Fill `row_starts`, and end the block once it has BLOCK_ENTRIES. Return False for a bad indptr."""
    cdef int64_t start, stop, entry_count = 0
    cdef Py_ssize_t i, row, first_row = rows.start, max_row_count = rows.count
    if row_index == NULL:
        return try_find_adjacent_starts(indptr + first_row, stored_count, row_starts, rows)
    row_starts[0] = 0
    for i in range(max_row_count):
        row = row_index[first_row + i]
        start = indptr[row]
        stop = indptr[row + 1]
        if not 0 <= start <= stop <= stored_count:
            return False
        entry_count += stop - start
        row_starts[i + 1] = entry_count
        if entry_count >= BLOCK_ENTRIES:
            rows.count = i + 1
            break
    return True


cdef inline bint try_read_columns(const Task *task, int64_t start, int64_t count, uint32_t *copy) noexcept nogil:
    """Return whether `count` column indices are in range, and put them in `copy`.

    `copy` may be NULL only for 32-bit indices.
    They are read as unsigned, so that one comparison also rejects a negative index.
    """
    cdef const uint32_t *indices32 = <const uint32_t *>task.indices.data + start
    cdef const uint64_t *indices64 = <const uint64_t *>task.indices.data + start
    cdef uint32_t max_index32 = 0
    cdef uint64_t max_index = 0
    cdef int64_t entry
    if task.indices.itemsize == 4:
        for entry in range(count):
            max_index32 = max(max_index32, indices32[entry])
        max_index = <int64_t><int32_t>max_index32
        if copy != NULL:
            memcpy(copy, indices32, count * sizeof(uint32_t))
    else:
        for entry in range(count):
            max_index = max(max_index, indices64[entry])
            copy[entry] = <uint32_t>indices64[entry]
    return count == 0 or max_index < <uint64_t>task.column_count


cdef inline bint try_grow_tile(Workspace *work, int64_t entry_count) noexcept nogil:
    """Make room for `entry_count` values and their columns. A row's length has no limit."""
    if entry_count <= work.tile_capacity:
        return True
    if work.tile_capacity:
        free(work.tile)
    work.tile_capacity = entry_count + BLOCK_ENTRIES
    work.tile = <real *>malloc(work.tile_capacity * (sizeof(real) + sizeof(uint32_t)))
    if work.tile == NULL:
        return False
    work.tile_columns = <uint32_t *>(work.tile + work.tile_capacity)
    return True


cdef inline int read_sparse_block(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil:
    """Point `rows.values` and `rows.columns` at X itself if possible, and otherwise at the tile."""
    cdef const Task *task = plan.task
    cdef const Array *X = &task.X
    cdef bint is_valid
    if task.indptr.itemsize == 4:
        is_valid = try_find_row_starts(
            <const int32_t *>task.indptr.data, rows.row_index, task.stored_count, work.row_starts, rows
        )
    else:
        is_valid = try_find_row_starts(
            <const int64_t *>task.indptr.data, rows.row_index, task.stored_count, work.row_starts, rows
        )
    if not is_valid:
        return INVALID_VALUE
    cdef int64_t entry_count = work.row_starts[rows.count]
    if not try_grow_tile(work, entry_count):
        return OUT_OF_MEMORY

    # Consecutive rows are one run of adjacent entries. Selected rows are one run each.
    cdef bint is_selected = rows.row_index != NULL
    cdef bint copies_columns = is_selected or task.indices.itemsize != 4
    cdef int64_t source = 0, target, length, entry
    cdef Py_ssize_t run
    for run in range(rows.count if is_selected else 1):
        source = get_index(&task.indptr, get_row(rows, run))
        target = work.row_starts[run]
        length = work.row_starts[run + 1] - target if is_selected else entry_count
        if length and not try_read_columns(
            task, source, length, work.tile_columns + target if copies_columns else NULL
        ):
            return INVALID_VALUE
        if not plan.is_in_place:
            convert_values(X, X.data + source * X.row_step, X.row_step, length, work.tile + target)
    rows.values = <const real *>X.data + source if plan.is_in_place else work.tile
    rows.columns = work.tile_columns if copies_columns else <uint32_t *>task.indices.data + source
    if plan.centre != NULL:
        for entry in range(entry_count):
            work.tile[entry] -= plan.centre[rows.columns[entry]]
    if task.sum_kind == SUM_SQUARES:
        for entry in range(entry_count):
            work.tile[entry] *= work.tile[entry]
    return SUCCESS


cdef inline void add_long_row_scores(
    const Plan *plan, Workspace *work, const RowBlock *rows, Py_ssize_t row, const real *coef, real *scores
) noexcept nogil:
    """Add one row's scores in compensated pieces. If X is a transposed CSC matrix, they sum over samples."""
    cdef Py_ssize_t output, output_count = plan.task.output_count
    cdef int64_t piece[2]
    cdef int64_t stop = work.row_starts[row + 1]
    cdef real *errors = work.row_errors
    memset(errors, 0, output_count * sizeof(real))
    piece[0] = work.row_starts[row]
    while piece[0] < stop:
        piece[1] = min(stop, piece[0] + ROW_PIECE_ENTRIES)
        csr_matvec(rows.values, rows.columns, piece, 1, coef, output_count, errors, 1)
        for output in range(output_count):
            errors[output] = add_with_error(<double *>scores + output * plan.line_stride + row, errors[output])
        piece[0] = piece[1]


cdef inline void add_sparse_scores(
    const Plan *plan, Workspace *work, RowBlock *rows, const real *coef, real *scores
) noexcept nogil:
    cdef Py_ssize_t row_count = rows.count
    # A row with BLOCK_ENTRIES always ends its block, so only the last can be that long.
    if work.row_starts[row_count] - work.row_starts[row_count - 1] >= BLOCK_ENTRIES:
        row_count -= 1
        add_long_row_scores(plan, work, rows, row_count, coef, scores)
    csr_matvec(
        rows.values, rows.columns, work.row_starts, row_count, coef, plan.task.output_count, scores,
        plan.line_stride,
    )


cdef inline void sparse_matvec(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil:
    if plan.coef != NULL and plan.task.column_count:
        add_sparse_scores(plan, work, rows, plan.coef, work.scores)
    if plan.direction != NULL and plan.task.column_count:
        add_sparse_scores(plan, work, rows, plan.direction, work.direction_scores)


cdef inline double *get_sum_table(const Plan *plan, Workspace *work, Chunk *chunk) noexcept nogil:
    """Return the table of sums. With one output, the chunk's sums already have that form."""
    return chunk.sums if plan.task.output_count == 1 else <double *>work.partial_sums


cdef inline void sparse_rmatvec(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    csr_rmatvec(
        rows.values, rows.columns, work.row_starts, rows.count, work.scores, plan.line_stride,
        plan.task.output_count, <real *>get_sum_table(plan, work, chunk),
        plan.coef == NULL and plan.direction == NULL,  # Otherwise `matvec` has prefetched.
    )


cdef inline int add_sparse_gram(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    """Add each pair of a row's entries once, to either triangle, and half of each square.

    `add_sparse_chunks` then adds the matrix to its transpose.
    """
    cdef int status = plan.layout.read_block(plan, work, rows)
    if status != SUCCESS:
        return status
    cdef const real *factors = read_row_values(&plan.task.factors, rows, 0, work.scores)
    cdef const real *values = rows.values
    cdef const uint32_t *columns = rows.columns
    cdef Py_ssize_t row, size = plan.sum_columns
    cdef int64_t first, second, stop
    cdef double scaled_value
    cdef double *sums = chunk.sums
    cdef double *line
    for row in range(rows.count):
        stop = work.row_starts[row + 1]
        for first in range(work.row_starts[row], stop):
            scaled_value = factors[row] * values[first]
            line = sums + columns[first] * size
            line[columns[first]] += 0.5 * scaled_value * values[first]
            for second in range(first + 1, stop):
                line[columns[second]] += scaled_value * values[second]
            if plan.task.with_intercept:
                line[size - 1] += scaled_value
        if plan.task.with_intercept:
            sums[size * size - 1] += 0.5 * factors[row]
    return SUCCESS


cdef inline void move_column_sums(
    const Task *task, double *source, double *target, const Array *indices, int64_t first_entry,
    int64_t start, int64_t stop,
) noexcept nogil:
    """Move the sums of some columns from the table `source` to the table `target`.

    They are the columns of the entries from `start` to `stop` that `choose_flush_entry` selects.
    `indices` begins at the entry `first_entry`.
    """
    cdef Py_ssize_t i, first, width = get_table_width(task)
    cdef int64_t interval, entry
    for interval in range(start // <int>FLUSH_INTERVAL, stop // <int>FLUSH_INTERVAL + 1):
        entry = choose_flush_entry(interval)
        if start <= entry < stop:
            first = get_index(indices, entry - first_entry) * width
            for i in range(first, first + task.output_count):
                if source[i] != 0:
                    source[i] = add_with_error(target + i, source[i])


cdef inline void flush_sparse_sums(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    cdef const Task *task = plan.task
    cdef Array indices = task.indices
    cdef int64_t first_entry = 0
    if work.flushed_sums == NULL:
        return
    if task.row_index == NULL:
        work.entry_position = get_index(&task.indptr, rows.start)
    else:  # The block's copy of its columns serves as part of a matrix of just the selected rows.
        indices.data = <const char *>rows.columns
        first_entry = work.entry_position
        indices.itemsize = sizeof(uint32_t)
    cdef int64_t stop = work.entry_position + work.row_starts[rows.count]
    move_column_sums(task, get_sum_table(plan, work, chunk), work.flushed_sums, &indices, first_entry, work.entry_position, stop)
    work.entry_position = stop


cdef inline void finish_sparse_chunk(const Plan *plan, Workspace *work, Chunk *chunk) noexcept nogil:
    """Move the flushed sums back into the table, and transpose that into the chunk's sums."""
    cdef const Task *task = plan.task
    cdef double *table = get_sum_table(plan, work, chunk)
    cdef Py_ssize_t i, column, output, width = get_table_width(task)
    if chunk.status == SUCCESS and work.flushed_sums != NULL:
        # The same flush entries find all the columns that were flushed, but each misses the cache.
        if task.row_index == NULL and task.entry_count < <Py_ssize_t>SAMPLED_MERGE_RATIO * task.column_count * plan.chunk_count:
            move_column_sums(
                task, work.flushed_sums, table, &task.indices, 0, get_index(&task.indptr, chunk.start), work.entry_position
            )
        else:
            for i in range(task.column_count * width):
                table[i] += work.flushed_sums[i]
    if plan.partial_size:
        for column in range(task.column_count):
            for output in range(task.output_count):
                chunk.sums[output * plan.sum_columns + column] = table[column * width + output]
    free(work.flushed_sums)
    if work.tile_capacity:
        free(work.tile)


cdef inline void add_sparse_chunks(const Plan *plan) noexcept nogil:
    add_chunk_sums(plan)
    if plan.task.sum_kind == SUM_GRAM:
        fill_lower_triangle(plan.task.sums, plan.sum_columns, True)


cdef inline void define_sparse_layout(Layout *layout) noexcept nogil:
    layout.plan = plan_sparse
    layout.find_chunk_start = split_entries_evenly
    layout.copy_parameters = copy_sparse_parameters
    layout.start_chunk = start_sparse_chunk
    layout.read_block = read_sparse_block
    layout.matvec = sparse_matvec
    layout.rmatvec = sparse_rmatvec
    layout.gram = add_sparse_gram
    layout.finish_block = flush_sparse_sums
    layout.finish_chunk = finish_sparse_chunk
    layout.add_chunks = add_sparse_chunks
