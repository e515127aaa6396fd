# cython: cdivision=True
# The layouts of a dense X in row-major or column-major order.
#
# A block is a set of *lines* of adjacent values: its rows in the first order, and its columns in
# the second. The two orders therefore exchange the roles of the line products `matvec` and `rmatvec`.

from libc.math cimport sqrt, sqrtf
from libc.string cimport memcpy

from logit_kernels.backends.cython.layouts.base cimport (
    add_chunk_sums, define_base_layout, fill_lower_triangle,
)
from logit_kernels.backends.cython.layouts.dense_plan cimport (
    count_dense_copy_values, plan_column_major, plan_row_major,
)
from logit_kernels.backends.cython.plan cimport (
    Chunk, Layout, Plan, RowBlock, Workspace, copy_vector, reserve_values,
)
from logit_kernels.backends.cython.products.block cimport Block
from logit_kernels.backends.cython.products.dense cimport (
    TILE_OUTPUTS, matvec, rmatvec, sequential_matvec,
)
from logit_kernels.backends.cython.products.gram cimport add_outer_products
from logit_kernels.backends.cython.products.tiles cimport TiledProduct, multiply_tiled
from logit_kernels.backends.cython.rows cimport get_row, read_row_values
from logit_kernels.backends.cython.simd.convert cimport convert_values, is_native
from logit_kernels.backends.cython.simd.sums cimport add_with_error
from logit_kernels.backends.cython.simd.vectors cimport (
    IS_FLOAT32, LANES, load, load_first, prefetch, real, round_up, splat, store, vec,
)
from logit_kernels.backends.cython.task cimport (
    SUCCESS, SUM_GRAM, SUM_NONE, SUM_SQUARES, SUM_VALUES, Array, Task,
)
from logit_kernels.backends.cython.tuning cimport BLOCK_BYTES, MANY_CLASSES

cdef enum:
    GRAM_STRIP_ROWS = 4  # One call of `matvec` fills so many rows of a column-major Gram matrix.


cdef inline const real *copy_dense_coef(const Plan *plan, const Array *coef, char **memory) noexcept nogil:
    cdef Py_ssize_t output, size = count_dense_copy_values(plan, coef)
    if size == 0:
        return <const real *>coef.data
    cdef real *copy = reserve_values(memory, size)
    for output in range(plan.task.output_count):
        convert_values(
            coef, coef.data + output * coef.row_step, coef.column_step, plan.task.column_count,
            copy + output * plan.coef_stride,
        )
    return copy


cdef inline void copy_dense_parameters(Plan *plan, char **memory) noexcept nogil:
    plan.coef = copy_dense_coef(plan, &plan.task.coef, memory)
    plan.direction = copy_dense_coef(plan, &plan.task.direction, memory)
    plan.centre = copy_vector(&plan.task.centre, plan.task.column_count, memory)


cdef inline void start_prefetch(const Plan *plan, RowBlock *rows) noexcept nogil:
    """Have the first product prefetch its share of the next block, so that memory is never idle."""
    cdef const Array *X = &plan.task.X
    cdef Block *block = &rows.dense
    cdef bint has_two_products = (plan.coef != NULL or plan.direction != NULL) and plan.task.sum_kind != SUM_NONE
    block.prefetch_address = X.data + (rows.start + rows.count) * X.row_step if plan.is_prefetching else NULL
    block.prefetch_line_step = X.row_step if plan.is_row_major else X.column_step
    block.prefetch_value_step = X.column_step if plan.is_row_major else X.row_step
    if has_two_products:
        block.prefetch_value_step //= 2
        if plan.is_row_major:
            block.prefetch_line_step //= 2


cdef inline void advance_prefetch(const Plan *plan, Block *block) noexcept nogil:
    """Point the second product's prefetches at the half of the next block that is left."""
    if block.prefetch_address == NULL:
        return
    if plan.is_row_major:
        block.prefetch_address += block.line_count * block.prefetch_line_step
    else:
        block.prefetch_address += block.line_length * block.prefetch_value_step


cdef inline vec transform_vector(
    int sum_kind, bint is_row_major, const real *centre, const real *roots, vec x,
    Py_ssize_t line, Py_ssize_t start, Py_ssize_t count,
) noexcept nogil:
    """Centre the `count` values `x`, then square them or scale them by their rows' `roots`."""
    if centre != NULL:
        x = x - (load_first(centre + start, count) if is_row_major else splat(centre[line]))
    if sum_kind == SUM_GRAM:
        return x * (splat(roots[line]) if is_row_major else load(roots + start))
    return x * x if sum_kind == SUM_SQUARES else x


cdef inline void transform_lines(
    int sum_kind, bint is_row_major, const real *centre, Workspace *work, const Block *block,
    const char *source, Py_ssize_t line_step,
) noexcept nogil:
    """Fill the tile with `transform_vector` of each line of `source`. The roots are in `work.scores`."""
    cdef Py_ssize_t i, j, stride = block.stride, last_start = (block.line_length - 1) // LANES * LANES
    cdef Py_ssize_t last_count = block.line_length - last_start
    cdef const real *roots = work.scores
    cdef const real *line
    cdef real *target = work.tile
    cdef vec last
    if block.line_length == 0:
        return
    for i in range(block.line_count):
        line = <const real *>(source + i * line_step)
        j = 0
        while j < last_start:
            store(target + j, transform_vector(sum_kind, is_row_major, centre, roots, load(line + j), i, j, LANES))
            j += LANES
        last = load_first(line + j, last_count)
        store(target + j, transform_vector(sum_kind, is_row_major, centre, roots, last, i, j, last_count))
        target += stride


cdef inline void convert_lines(
    const Array *X, const Block *block, const char *source, Py_ssize_t line_step, Py_ssize_t value_step, real *tile
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(block.line_count):
        convert_values(X, source + i * line_step, value_step, block.line_length, tile + i * block.stride)


cdef inline void gather_rows(const Array *X, RowBlock *rows, real *tile) noexcept nogil:
    cdef Block *block = &rows.dense
    cdef Py_ssize_t i
    block.prefetch_address = NULL
    for i in range(rows.count):  # All rows are prefetched first, so that their cache misses overlap.
        prefetch(X.data + get_row(rows, i) * X.row_step)
        prefetch(X.data + get_row(rows, i) * X.row_step + (block.line_length - 1) * X.column_step)
    for i in range(rows.count):
        convert_values(
            X, X.data + get_row(rows, i) * X.row_step, X.column_step, block.line_length,
            tile + i * block.stride,
        )


cdef inline int read_dense_block(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil:
    """Point `rows.dense` at X itself if possible, and otherwise at a converted copy in the tile."""
    cdef const Task *task = plan.task
    cdef const Array *X = &task.X
    cdef Block *block = &rows.dense
    cdef const char *source = X.data + rows.start * X.row_step
    cdef Py_ssize_t line_step = X.row_step if plan.is_row_major else X.column_step
    cdef Py_ssize_t value_step = X.column_step if plan.is_row_major else X.row_step
    block.line_count = rows.count if plan.is_row_major else task.column_count
    block.line_length = task.column_count if plan.is_row_major else rows.count
    block.has_column_lines = not plan.is_row_major
    block.is_quartered = plan.is_quartered
    start_prefetch(plan, rows)
    if plan.is_in_place:
        block.values = source
        block.stride = line_step // <Py_ssize_t>sizeof(real)
        return SUCCESS

    block.values = work.tile
    block.stride = plan.coef_stride if plan.is_row_major else plan.line_stride
    if rows.row_index != NULL:
        gather_rows(X, rows, work.tile)
    elif plan.centre != NULL or task.sum_kind > SUM_VALUES:
        if not is_native(X, value_step):
            convert_lines(X, block, source, line_step, value_step, work.tile)
            source = <const char *>work.tile
            line_step = block.stride * sizeof(real)
        if task.sum_kind == SUM_GRAM and plan.is_row_major and plan.centre == NULL:
            # Constant arguments give the commonest case a copy of the loop without branches.
            transform_lines(SUM_GRAM, True, NULL, work, block, source, line_step)
        else:
            transform_lines(task.sum_kind, plan.is_row_major, plan.centre, work, block, source, line_step)
    elif line_step == value_step * block.line_length:  # The lines are adjacent, so one call converts all.
        block.stride = block.line_length
        convert_values(X, source, value_step, block.line_count * block.line_length, work.tile)
    else:
        convert_lines(X, block, source, line_step, value_step, work.tile)
    return SUCCESS


cdef inline void add_block_scores(
    const Plan *plan, Workspace *work, const Block *block, bint is_row_major, const real *coef,
    Py_ssize_t output_count, real *scores,
) noexcept nogil:
    """Add (row i of `block`) · coef[output] to scores[output, i]."""
    cdef TiledProduct product
    cdef Block part = block[0]
    cdef Py_ssize_t start = 0, step = block.line_count
    # Long rows give efficient dot products, and few outputs would not repay transposing them.
    cdef bint prefers_dots = is_row_major and output_count < 2 * MANY_CLASSES and block.line_length >= 32 * LANES
    if plan.is_tiled and not prefers_dots:
        product = TiledProduct(
            coef, plan.coef_stride, output_count, scores, plan.line_stride, False, work.strips, NULL, 0
        )
        multiply_tiled(block, is_row_major, &product)
    elif not is_row_major:
        rmatvec(block, coef, plan.coef_stride, output_count, scores, plan.line_stride)
    elif plan.is_in_order:
        sequential_matvec(block, coef, scores)
        matvec(
            block, coef + plan.coef_stride, plan.coef_stride, output_count - 1,
            scores + plan.line_stride, plan.line_stride,
        )
    else:
        if output_count > TILE_OUTPUTS:  # A few rows at a time stay in the L1 cache for all the outputs.
            step = round_up(BLOCK_BYTES // (2 * block.line_length * sizeof(real)) + 1, LANES)
        while start < block.line_count:
            part.values = <const real *>block.values + start * block.stride
            part.line_count = min(step, block.line_count - start)
            if block.prefetch_address != NULL:
                part.prefetch_address = block.prefetch_address + start * block.prefetch_line_step
            matvec(&part, coef, plan.coef_stride, output_count, scores + start, plan.line_stride)
            start += step


cdef inline void add_block_sums(
    const Plan *plan, Workspace *work, const Block *block, bint is_row_major, Chunk *chunk, Py_ssize_t first_column
) noexcept nogil:
    """Add each row of `block`, times its results, to the sums from `first_column` on."""
    cdef Py_ssize_t output_count = plan.task.output_count
    cdef real *partial_sums = work.partial_sums + first_column
    cdef TiledProduct product
    if plan.is_tiled:
        product = TiledProduct(
            work.scores, plan.line_stride, output_count, chunk.sums + first_column, plan.sum_columns, True,
            work.strips, NULL, 0,
        )
        if plan.partial_size:
            product.out = partial_sums
            product.out_stride = plan.coef_stride
        multiply_tiled(block, not is_row_major, &product)
    elif is_row_major:
        rmatvec(block, work.scores, plan.line_stride, output_count, partial_sums, plan.coef_stride)
    else:
        matvec(block, work.scores, plan.line_stride, output_count, partial_sums, plan.coef_stride)


cdef inline Py_ssize_t get_score_operands(
    const Plan *plan, Workspace *work, const real **coef, real **scores
) noexcept nogil:
    """Set the operands of one product for both the model and the direction, and return its outputs.

    The direction follows the coefficients in memory, and its scores follow theirs.
    """
    coef[0] = plan.coef if plan.coef != NULL else plan.direction
    scores[0] = work.scores if plan.coef != NULL else work.direction_scores
    return plan.task.output_count * (2 if plan.coef != NULL and plan.direction != NULL else 1)


cdef inline void dense_matvec(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil:
    cdef const real *coef
    cdef real *scores
    cdef Py_ssize_t output_count = get_score_operands(plan, work, &coef, &scores)
    if plan.task.column_count:
        add_block_scores(plan, work, &rows.dense, plan.is_row_major, coef, output_count, scores)
    advance_prefetch(plan, &rows.dense)


cdef inline void dense_rmatvec(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    if plan.task.column_count:
        add_block_sums(plan, work, &rows.dense, plan.is_row_major, chunk, 0)


cdef inline void read_scaled_block(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil:
    """Fill the tile with each row times the root of its factor, and `work.scores` with those roots."""
    cdef const real *factors = read_row_values(&plan.task.factors, rows, 0, work.scratch)
    cdef Py_ssize_t i
    for i in range(round_up(rows.count, LANES)):
        work.scores[i] = sqrtf(factors[i]) if IS_FLOAT32 else sqrt(factors[i])
    plan.layout.read_block(plan, work, rows)


cdef inline int add_row_major_gram(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    """Add the upper triangle of the scaled rows' outer products."""
    read_scaled_block(plan, work, rows)
    cdef Block block = rows.dense
    cdef real *intercept_column = work.tile + plan.task.column_count
    cdef Py_ssize_t i
    if plan.task.with_intercept:
        for i in range(rows.count):
            if plan.task.column_count % LANES == 0:  # Stale values in a new vector could be subnormal.
                store(intercept_column + i * block.stride, splat(0))
            intercept_column[i * block.stride] = work.scores[i]
    block.line_length = plan.sum_columns
    add_outer_products(&block, work.partial_sums)
    return SUCCESS


cdef inline int add_column_major_gram(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    """Add the upper triangle of the scaled columns' dot products."""
    read_scaled_block(plan, work, rows)
    cdef Block block = rows.dense
    cdef Py_ssize_t top = 0, size = plan.sum_columns
    if plan.task.with_intercept:
        memcpy(work.tile + plan.task.column_count * block.stride, work.scores, rows.count * sizeof(real))
    while top < size:
        block.values = work.tile + top * block.stride
        block.line_count = size - top
        matvec(
            &block, <const real *>block.values, block.stride, min(GRAM_STRIP_ROWS, size - top),
            work.partial_sums + top * plan.coef_stride + top, plan.coef_stride,
        )
        block.prefetch_address = NULL  # The first strip has prefetched the next block.
        top += GRAM_STRIP_ROWS
    return SUCCESS


cdef inline void flush_partial_sums(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil:
    """Move the partial sums into the chunk's, if they are full. Their rounding errors stay behind."""
    work.unflushed_row_count += rows.count
    cdef bint is_full = work.unflushed_row_count + plan.block_rows > plan.flush_rows
    if not (plan.partial_size and (is_full or rows.start + rows.count == chunk.stop)):
        return
    cdef bint is_gram = plan.task.sum_kind == SUM_GRAM
    cdef Py_ssize_t i, j, column_count = plan.sum_columns if is_gram else plan.task.column_count
    cdef real *partial_sums
    cdef double *totals
    for i in range(plan.sum_rows):
        partial_sums = work.partial_sums + i * plan.coef_stride
        totals = chunk.sums + i * plan.sum_columns
        for j in range(i if is_gram else 0, column_count):
            partial_sums[j] = <real>add_with_error(totals + j, partial_sums[j])
    work.unflushed_row_count = 0


cdef inline void add_dense_chunks(const Plan *plan) noexcept nogil:
    add_chunk_sums(plan)
    if plan.task.sum_kind == SUM_GRAM:
        fill_lower_triangle(plan.task.sums, plan.sum_columns, False)


cdef inline void define_row_major_layout(Layout *layout) noexcept nogil:
    define_base_layout(layout)
    layout.plan = plan_row_major
    layout.copy_parameters = copy_dense_parameters
    layout.read_block = read_dense_block
    layout.matvec = dense_matvec
    layout.rmatvec = dense_rmatvec
    layout.gram = add_row_major_gram
    layout.finish_block = flush_partial_sums
    layout.add_chunks = add_dense_chunks


cdef inline void define_column_major_layout(Layout *layout) noexcept nogil:
    define_row_major_layout(layout)
    layout.plan = plan_column_major
    layout.gram = add_column_major_gram
