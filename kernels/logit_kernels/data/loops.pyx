# cython: boundscheck=False, wraparound=False
"""Loops over index arrays for which NumPy and SciPy are too slow."""

cimport numpy as cnp
from libc.stdint cimport uint32_t, uint64_t

from logit_kernels.backends.threads.pool cimport count_threads, run_parallel

import numpy as np

cnp.import_array()

ctypedef fused index_t:
    cnp.int32_t
    cnp.int64_t


def select_entries(
    const index_t[::1] indices, const index_t[::1] indptr, const index_t[::1] new_column_indices
):
    """Select the CSR entries whose column is not negative in `new_column_indices`.

    Return `(entries, new_indices, new_indptr)`, where `entries` indexes the original `data`.
    """
    # The loop writes each entry before it tests it, which needs one spare element.
    cdef cnp.npy_intp capacity = indices.shape[0] + 1
    cdef cnp.npy_intp indptr_length = indptr.shape[0]
    cdef cnp.npy_intp selected_count = 0
    cdef cnp.npy_intp row, entry
    cdef int typenum = cnp.NPY_INT32 if index_t is cnp.int32_t else cnp.NPY_INT64
    entries_array = cnp.PyArray_EMPTY(1, &capacity, typenum, 0)
    indices_array = cnp.PyArray_EMPTY(1, &capacity, typenum, 0)
    indptr_array = cnp.PyArray_ZEROS(1, &indptr_length, typenum, 0)
    cdef index_t[::1] entries = entries_array
    cdef index_t[::1] new_indices = indices_array
    cdef index_t[::1] new_indptr = indptr_array
    cdef index_t new_column
    with nogil:
        for row in range(1, indptr_length):
            for entry in range(indptr[row - 1], indptr[row]):
                new_column = new_column_indices[indices[entry]]
                entries[selected_count] = entry
                new_indices[selected_count] = new_column
                # Adding the comparison avoids a branch that the CPU would often mispredict.
                selected_count += new_column >= 0
            new_indptr[row] = selected_count
    return entries_array[:selected_count], indices_array[:selected_count], indptr_array


def is_valid_row_index(cnp.ndarray rows not None, cnp.uint64_t row_count):
    """Return whether `rows` is a contiguous 1-D int64 array of values from 0 to row_count - 1."""
    if rows.ndim != 1 or cnp.PyArray_TYPE(rows) != cnp.NPY_INT64:
        return False
    if not cnp.PyArray_ISCARRAY_RO(rows):
        return False
    # A negative index is a huge unsigned one, so one comparison tests both bounds.
    cdef const cnp.uint64_t *indices = <const cnp.uint64_t *>cnp.PyArray_DATA(rows)
    cdef bint is_out_of_range = False
    for i in range(cnp.PyArray_SIZE(rows)):
        is_out_of_range |= indices[i] >= row_count
    return not is_out_of_range


def count_columns(const index_t[::1] indices, cnp.npy_intp column_count):
    """Return `np.bincount(indices, minlength=column_count)`, without its copy of `indices`.

    The caller must have checked that `indices` are from 0 to column_count - 1.
    """
    counts_array = cnp.PyArray_ZEROS(1, &column_count, cnp.NPY_INT64, 0)
    cdef cnp.int64_t[::1] counts = counts_array
    cdef Py_ssize_t entry
    with nogil:
        for entry in range(indices.shape[0]):
            counts[indices[entry]] += 1
    return counts_array


cdef struct Transposition:
    # These describe the CSR input.
    const cnp.int64_t *indptr
    const void *columns
    bint has_int32_columns
    const double *values
    # Half h has the rows from row_bounds[h] to row_bounds[h + 1], and writes its next entry of
    # column j at the output index cursors[h][j].
    Py_ssize_t row_bounds[3]
    cnp.int64_t *cursors[2]
    # These are the CSC output.
    cnp.int32_t *output_rows
    double *output_values


cdef inline void scatter_rows(Transposition *job, const index_t *columns, int half) noexcept nogil:
    """Copy the entries of one half of the rows to their columns in the output.

    Half 0 fills each column forwards from its start, and half 1 backwards from its end, so neither
    needs the other's entry counts.
    """
    cdef cnp.int64_t *cursors = job.cursors[half]
    cdef Py_ssize_t step = 1 if half == 0 else -1
    cdef Py_ssize_t i, row, entry, column, output_index
    for i in range(job.row_bounds[half + 1] - job.row_bounds[half]):
        row = i if half == 0 else job.row_bounds[2] - 1 - i
        for entry in range(job.indptr[row], job.indptr[row + 1]):
            column = columns[entry]
            output_index = cursors[column]
            job.output_rows[output_index] = row
            job.output_values[output_index] = job.values[entry]
            cursors[column] = output_index + step


cdef void scatter_half(void *context, int half, int worker) noexcept nogil:
    cdef Transposition *job = <Transposition *>context
    if job.has_int32_columns:
        scatter_rows(job, <const cnp.int32_t *>job.columns, half)
    else:
        scatter_rows(job, <const cnp.int64_t *>job.columns, half)


def transpose_csr(X, first_indices, last_indices, cnp.int32_t[::1] rows, double[::1] values):
    """Write the columns of X, a validated float64 CSR matrix, to `rows` and `values`.

    Column j goes to the indices from `first_indices[j]` to `last_indices[j]`, inclusive. Both of
    those arrays are overwritten.
    """
    cdef const cnp.int64_t[::1] indptr = X.indptr.astype(np.int64)
    cdef const double[::1] input_values = np.require(X.data, requirements="CA")
    columns = np.require(X.indices, requirements="CA")
    cdef cnp.int64_t[::1] forward_cursors = first_indices
    cdef cnp.int64_t[::1] backward_cursors = last_indices
    row_count = X.shape[0]
    middle_row = X.indptr.searchsorted(X.indptr[row_count] // 2)
    cdef Transposition job = Transposition(
        indptr=&indptr[0],
        columns=cnp.PyArray_DATA(columns),
        has_int32_columns=columns.itemsize == 4,
        values=&input_values[0],
        row_bounds=[0, middle_row, row_count],
        cursors=[&forward_cursors[0], &backward_cursors[0]],
        output_rows=&rows[0],
        output_values=&values[0],
    )
    with nogil:
        run_parallel(scatter_half, &job, 2, min(2, count_threads()))


cdef enum:
    MIN_NUMPY_INDICES = 20000  # For so many, NumPy's wider vectors repay its overhead.

ctypedef fused unsigned_index:
    uint32_t
    uint64_t


cdef bint are_below(const unsigned_index *values, Py_ssize_t count, unsigned_index limit) noexcept nogil:
    """Return whether signed `values` lie in [0, limit). Otherwise some term has its sign bit set."""
    cdef unsigned_index terms = 0, last = limit - 1
    cdef Py_ssize_t i
    for i in range(count):
        terms |= values[i] | (last - values[i])
    return terms >> (8 * sizeof(unsigned_index) - 1) == 0


cdef bint is_ascending(const unsigned_index *values, Py_ssize_t count) noexcept nogil:
    """Return whether signed `values` start at 0 or above, and never decrease."""
    cdef unsigned_index terms = values[0]
    cdef Py_ssize_t i
    for i in range(1, count):
        terms |= values[i] | (values[i] - values[i - 1])
    return terms >> (8 * sizeof(unsigned_index) - 1) == 0


def has_valid_structure(cnp.ndarray indices not None, cnp.ndarray indptr not None, Py_ssize_t limit):
    """Return whether `indptr` ascends within `indices`, and the indices that it covers are in [0, limit).

    Both arrays must be contiguous int32 or int64, and `indptr` must not be empty.
    """
    cdef Py_ssize_t count = cnp.PyArray_SIZE(indptr), start, stop
    cdef const uint32_t *narrow = <const uint32_t *>cnp.PyArray_DATA(indptr)
    cdef const uint64_t *wide = <const uint64_t *>cnp.PyArray_DATA(indptr)
    cdef bint is_narrow = cnp.PyArray_ITEMSIZE(indptr) == 4
    if not (is_ascending(narrow, count) if is_narrow else is_ascending(wide, count)):
        return False
    start = narrow[0] if is_narrow else wide[0]
    stop = narrow[count - 1] if is_narrow else wide[count - 1]
    if stop > cnp.PyArray_SIZE(indices):
        return False
    if stop - start >= MIN_NUMPY_INDICES:  # A negative index is a large unsigned one.
        unsigned = indices[start:stop].view(np.uint32 if cnp.PyArray_ITEMSIZE(indices) == 4 else np.uint64)
        return int(np.maximum.reduce(unsigned)) < min(limit, 2**31 if unsigned.itemsize == 4 else limit)
    narrow = <const uint32_t *>cnp.PyArray_DATA(indices)
    wide = <const uint64_t *>cnp.PyArray_DATA(indices)
    if cnp.PyArray_ITEMSIZE(indices) == 4:
        return are_below(narrow + start, stop - start, <uint32_t>min(limit, 2**31))
    return are_below(wide + start, stop - start, <uint64_t>limit)
