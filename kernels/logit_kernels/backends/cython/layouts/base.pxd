# cython: cdivision=True
# The layout of a task without X, which only applies a link. Other layouts reuse its functions.

from libc.string cimport memset

from logit_kernels.backends.cython.plan cimport (
    Chunk, Layout, Plan, RowBlock, Workspace, get_chunk, set_block_rows,
)
from logit_kernels.backends.cython.simd.vectors cimport round_up
from logit_kernels.backends.cython.task cimport SUCCESS
from logit_kernels.backends.cython.tuning cimport BLOCK_ROWS


cdef inline void plan_without_matrix(Plan *plan) noexcept nogil:
    # With one output and no X to hold, longer blocks still fit in the L1 cache.
    set_block_rows(plan, 4 * BLOCK_ROWS if plan.task.output_count == 1 else BLOCK_ROWS, 16)


cdef inline Py_ssize_t split_rows_evenly(const Plan *plan, int chunk) noexcept nogil:
    """Return the start of `chunk`, at a multiple of 16 rows unless the chunks are short."""
    cdef Py_ssize_t row_count = plan.task.row_count
    cdef Py_ssize_t unit = 16 if row_count >= 64 * plan.chunk_count else 4
    return min(row_count, round_up(row_count * chunk // plan.chunk_count, unit))


cdef inline void skip_parameters(Plan *plan, char **memory) noexcept nogil:
    pass


cdef inline int skip_chunk_start(const Plan *plan, Workspace *work, Chunk *chunk) noexcept nogil:
    return SUCCESS


cdef inline int skip_block_read(const Plan *plan, Workspace *work, RowBlock *rows) noexcept nogil:
    return SUCCESS


cdef inline void skip_chunk_finish(const Plan *plan, Workspace *work, Chunk *chunk) noexcept nogil:
    pass


cdef inline void add_chunk_sums(const Plan *plan) noexcept nogil:
    """Add the other chunks' sums to those of the last, which are the task's."""
    cdef double *sums = plan.task.sums
    cdef const double *chunk_sums
    cdef Py_ssize_t i
    cdef int index
    for index in range(plan.chunk_count - 1):
        chunk_sums = get_chunk(plan, index).sums
        for i in range(plan.sum_rows * plan.sum_columns):
            sums[i] += chunk_sums[i]


cdef inline void fill_lower_triangle(double *matrix, Py_ssize_t size, bint is_added) noexcept nogil:
    """Copy the upper triangle of `matrix` to the lower. If `is_added`, first add the lower to it."""
    cdef Py_ssize_t band, i, j
    for band in range((size + 7) // 8):  # A band of eight rows uses whole cache lines on both sides.
        for j in range(8 * band, size):
            for i in range(8 * band, min(8 * band + 8, j + 1)):
                if is_added:
                    matrix[i * size + j] += matrix[j * size + i]
                matrix[j * size + i] = matrix[i * size + j]


cdef inline void define_base_layout(Layout *layout) noexcept nogil:
    """Fill in `layout`. The functions that only a product or a sum needs stay NULL."""
    memset(layout, 0, sizeof(Layout))
    layout.plan = plan_without_matrix
    layout.find_chunk_start = split_rows_evenly
    layout.copy_parameters = skip_parameters
    layout.start_chunk = skip_chunk_start
    layout.read_block = skip_block_read
    layout.finish_chunk = skip_chunk_finish
