# cython: cdivision=True
# The types that the sweep shares with the layouts.
#
# A pass is cut into *chunks* of rows for the threads, and each chunk into *blocks* for the cache.
# sweep.pxd runs that loop, and calls the functions of a `Layout` for all that depends on how X is
# stored.

from libc.stdint cimport int64_t, uint32_t

from logit_kernels.backends.cython.products.block cimport Block
from logit_kernels.backends.cython.simd.convert cimport convert_values
from logit_kernels.backends.cython.simd.vectors cimport LANES, real, round_up
from logit_kernels.backends.cython.task cimport Array, Task
from logit_kernels.backends.cython.tuning cimport CACHE_LINE

cdef struct Workspace:  # This is one thread's memory, and its state within a chunk.
    real *scores  # It has one line for each output. The link replaces the scores by its results.
    real *direction_scores  # It follows `scores` in memory.
    real *labels
    real *weights
    real *scratch
    real *row_errors  # These are the rounding errors of a long sparse row, one for each output.
    double *intercept_errors
    real *partial_sums  # These are the sums since the last flush, in working precision.
    real *tile  # It holds a block that cannot be read in place.
    real *strips  # products/tiles.pxd uses these.
    int64_t *row_starts  # This has the first entry of each row of a sparse block, and then the end.
    uint32_t *tile_columns
    double *flushed_sums  # These are the totals that flushes have moved out of a sparse table.
    Py_ssize_t tile_capacity  # This is the number of entries that a sparse tile has room for.
    Py_ssize_t unflushed_row_count
    int64_t entry_position  # This is the index of the next sparse block's first entry.

cdef struct Chunk:  # These are one chunk's rows and results.
    Py_ssize_t start, stop
    double *sums
    double *slice_sums  # These are the sums of a packed X's sparse columns.
    double *losses  # Each model has a total and its rounding error.
    double weight[2]
    int status

cdef struct RowBlock:
    Py_ssize_t start, count
    const int64_t *row_index  # This is the task's.
    Block dense
    const real *values  # These are the sparse entries, from the block's first.
    const uint32_t *columns

cdef struct Plan

cdef struct Layout:
    # Set the plan's block size and memory sizes.
    void (*plan)(Plan *plan) noexcept nogil
    # Return the first row of a chunk other than the first.
    Py_ssize_t (*find_chunk_start)(const Plan *plan, int chunk) noexcept nogil
    # Copy the coefficients and the centre into `memory`, in the form that the products read.
    void (*copy_parameters)(Plan *plan, char **memory) noexcept nogil
    # Each function that returns an int returns a status.
    int (*start_chunk)(const Plan *plan, Workspace *work, Chunk *chunk) noexcept nogil
    # Make the block readable by the products. It may reduce `rows.count`.
    int (*read_block)(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil
    # Add X times the coefficients to `work.scores`, and X times the direction to its scores.
    void (*matvec)(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil
    # Add Xᵀ times the results in `work.scores` to the chunk's sums.
    void (*rmatvec)(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil
    # Read the block, and add Xᵀ diag(factors) X to the chunk's sums. It replaces the last three.
    int (*gram)(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil
    # Flush the partial sums, if they have grown long enough to lose accuracy.
    void (*finish_block)(const Plan *plan, Workspace *work, RowBlock *rows, Chunk *chunk) noexcept nogil
    # Complete the chunk's sums, and free its memory. It is called whatever the chunk's status.
    void (*finish_chunk)(const Plan *plan, Workspace *work, Chunk *chunk) noexcept nogil
    # Add the sums of all chunks into the task's, in a fixed order.
    void (*add_chunks)(const Plan *plan) noexcept nogil

cdef struct Plan:  # Its sizes count values, unless their names say bytes.
    Task *task
    const Layout *layout

    # The sweep sets these before it calls `layout.plan`.
    Py_ssize_t sum_rows, sum_columns  # These are the shape of a chunk's sums.
    Py_ssize_t coef_stride  # This is the stride of dense coefficients and of dense partial sums.
    bint is_in_place  # If so, X needs no centring, squaring or gathering. A layout may clear it.

    # `layout.plan` sets these, which start as 0.
    Py_ssize_t block_rows
    Py_ssize_t line_stride  # This is the stride of a block's per-row arrays.
    Py_ssize_t flush_rows  # The partial sums may hold this many rows.
    Py_ssize_t max_chunk_count  # It is 0 for no limit.
    double dense_value_count  # This is the number of dense values that the pass reads.
    bint is_row_major, is_prefetching
    bint is_in_order  # If so, a block's rows are first read one after another, not four at a time.
    bint is_quartered  # If so, the four rows that are read together come from a block's quarters.
    bint is_tiled  # If so, the dense products are those of products/tiles.pxd.
    bint has_slot_sums  # If so, a chunk's sums are not in column order, so none can be the task's.
    Py_ssize_t parameter_size, partial_size, tile_size, row_starts_size, slice_sums_size, flushed_size

    # The sweep sets these afterwards.
    int chunk_count, thread_count
    Py_ssize_t workspace_bytes, header_bytes, chunk_bytes
    char *workspaces
    char *chunks
    real *intercept
    real *direction_intercept

    # `layout.copy_parameters` sets these, which start as NULL.
    const real *coef
    const real *direction
    const real *slice_coef  # This and the next are for a packed X's sparse columns.
    const real *slice_direction
    real *centre


cdef inline Py_ssize_t round_to_cache_lines(Py_ssize_t count) noexcept nogil:
    return round_up(count, CACHE_LINE // sizeof(real))


cdef inline void set_block_rows(Plan *plan, Py_ssize_t row_count, Py_ssize_t row_unit) noexcept nogil:
    """Use blocks of `row_count` rows, or one block of all rows, padded to a multiple of `row_unit`."""
    plan.block_rows = min(row_count, round_up(plan.task.row_count, row_unit))
    plan.line_stride = round_to_cache_lines(plan.block_rows)
    if plan.task.output_count > 4 and plan.line_stride * sizeof(real) % 512 == 0:
        plan.line_stride += round_to_cache_lines(1)  # Otherwise a row's scores share one cache set.


cdef inline Py_ssize_t get_table_width(const Task *task) noexcept nogil:
    """Return the values for each column in a sparse *table*, which keeps a column's outputs adjacent."""
    return 1 if task.output_count == 1 else round_up(task.output_count, LANES)


cdef inline Chunk *get_chunk(const Plan *plan, int index) noexcept nogil:
    return <Chunk *>(plan.chunks + index * plan.chunk_bytes)


cdef inline void *reserve_bytes(char **memory, Py_ssize_t byte_count) noexcept nogil:
    """Return `memory[0]`, and advance it by whole cache lines."""
    cdef char *start = memory[0]
    memory[0] += round_up(byte_count, CACHE_LINE)
    return start


cdef inline real *reserve_values(char **memory, Py_ssize_t count) noexcept nogil:
    return <real *>reserve_bytes(memory, count * sizeof(real))


cdef inline real *copy_vector(const Array *vector, Py_ssize_t count, char **memory) noexcept nogil:
    """Return a copy of `vector` in working precision, or NULL if it is absent."""
    if vector.data == NULL:
        return NULL
    cdef real *copy = reserve_values(memory, count)
    convert_values(vector, vector.data, vector.row_step, count, copy)
    return copy
