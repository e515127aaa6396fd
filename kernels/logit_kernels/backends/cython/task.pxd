# One pass over the rows, as the driver hands it to a build.
#
# For each row, a pass computes scores from X and the model, and applies a link to get the row's
# results. It then stores those results, or sums their products with the row, or both.

from libc.stdint cimport int64_t

from logit_kernels.backends.packing cimport Packing

ctypedef void (*ChunkFunction)(void *context, int chunk, int worker) noexcept nogil

cdef enum:  # These are the link's results, numbered as in contract.py.
    LINEAR_PREDICTOR, PROBABILITY, ROW_LOSS, CURVATURE, LOSS, RESIDUAL, LOSS_AND_RESIDUAL

cdef enum:  # These are the ways in which X is stored. Each has a table in layouts/.
    NO_MATRIX, ROW_MAJOR, COLUMN_MAJOR, SPARSE, PACKED, LAYOUT_COUNT

cdef enum:  # For a row x with the result r, a pass sums nothing, r x, r x², or r x xᵀ.
    SUM_NONE, SUM_VALUES, SUM_SQUARES, SUM_GRAM

cdef enum:  # These are the statuses with which a pass ends.
    SUCCESS, INVALID_VALUE, OUT_OF_MEMORY

cdef struct Array:  # This describes a NumPy array of any real type, with up to two dimensions.
    const char *data  # It is NULL if the array is absent.
    Py_ssize_t row_step, column_step  # These strides are in bytes.
    char kind  # This is NumPy's letter: b, i, u or f, or V for bfloat16.
    int itemsize
    bint is_swapped

cdef struct Strategy:  # strategies.py documents it.
    Py_ssize_t max_scored_row_bytes, max_summed_row_bytes
    bint reads_in_order, reads_quarters

cdef struct Task:  # Any Array here may be absent.
    int quantity, layout, sum_kind
    bint is_softmax
    bint with_intercept  # If so, the sums have a last column, for a feature of ones.
    Py_ssize_t row_count, column_count
    Py_ssize_t stored_count  # This is the number of entries that a sparse X stores.
    Py_ssize_t entry_count  # This estimates the sparse entries that the task reads.
    Py_ssize_t output_count  # This is the number of a row's scores, over all the models.
    Py_ssize_t model_count
    const int64_t *row_index  # It selects the task's rows from the arrays, or is NULL for all.
    const Packing *packing
    Py_ssize_t packed_width  # This counts a packed X's columns. `column_count` has only the panels'.
    Array X, indices, indptr, centre
    Array labels, weights, offset
    Array coef, intercept  # These two and the next two have a row for each output.
    Array direction, direction_intercept  # These are the vector of a Hessian-vector product.
    Array z, change  # If present, these replace the scores of the model and of the direction.
    Array factors  # If present, these replace the link's results.
    void *out  # It receives each row's results, unless it is NULL.
    double *sums  # The caller sets these and `losses` to zero.
    double *losses  # There is one for each model.
    double weight  # It receives the total weight of the rows.
    const Strategy *strategy
    int (*count_threads)() noexcept nogil
    void (*run_parallel)(ChunkFunction run, void *context, int chunk_count, int thread_count) noexcept nogil

ctypedef double (*Sigmoid)(double z) noexcept nogil
ctypedef int (*Sweep)(Task *task) noexcept nogil
