# cython: boundscheck=False, wraparound=False, cdivision=True
"""The solver's small loops, mostly over parameters.

They avoid NumPy's overhead for each call, and BLAS, whose idle threads would spin and compete with
the backend's. Arrays are C-contiguous float64 unless a function says otherwise.

A point, step or gradient has `output_size` entries for each of `output_count` outputs: the
coefficients, and then any intercept. A table of `means` has that shape, with 0 for each intercept.
Subtracting the means from the columns is a change of variables, to *centred* parameters.
"""

import numpy as np
cimport numpy as cnp
from libc.math cimport INFINITY, fabs, sqrt

from logit_kernels.solvers.arrays cimport get_values

cnp.import_array()

cdef enum:
    # A dot product keeps this many independent sums, so that the compiler can vectorise it.
    LANE_COUNT = 8
    # An inner loop needs about this many iterations to gain from vectorisation.
    MIN_VECTOR_LOOP_LENGTH = 64

# This exceeds the rounding error of a sum of fractions that should be 1.
cdef double UNIT_SUM_TOLERANCE = 1e-9


# Vectors and matrices


cdef inline double sum_products(const double *a, const double *b, Py_ssize_t size) noexcept nogil:
    cdef double sums[LANE_COUNT]
    cdef Py_ssize_t i, lane
    for lane in range(LANE_COUNT):
        sums[lane] = 0
    for i in range(size // LANE_COUNT):
        for lane in range(LANE_COUNT):
            sums[lane] += a[LANE_COUNT * i + lane] * b[LANE_COUNT * i + lane]
    for i in range(size // LANE_COUNT * LANE_COUNT, size):
        sums[0] += a[i] * b[i]
    for lane in range(1, LANE_COUNT):
        sums[0] += sums[lane]
    return sums[0]


cdef inline void add_multiple(
    double *target, double scale, const double *source, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        target[i] += scale * source[i]


def dot(cnp.ndarray a not None, cnp.ndarray b not None):
    cdef Py_ssize_t size = cnp.PyArray_SIZE(a)
    return sum_products(get_values(a, size), get_values(b, size), size)


def add_scaled(cnp.ndarray target not None, double scale, cnp.ndarray source not None):
    """Add `scale * source` to `target` in place."""
    cdef Py_ssize_t size = cnp.PyArray_SIZE(target)
    add_multiple(get_values(target, size), scale, get_values(source, size), size)


def multiply_matrix(cnp.ndarray matrix not None, cnp.ndarray vector not None):
    """Return `matrix @ vector` for a square `matrix`."""
    cdef cnp.npy_intp i, size = cnp.PyArray_SIZE(vector)
    cdef cnp.ndarray product = cnp.PyArray_EMPTY(1, &size, cnp.NPY_FLOAT64, 0)
    cdef const double *rows = get_values(matrix, size * size)
    cdef const double *entries = get_values(vector, size)
    cdef double *out = get_values(product, size)
    for i in range(size):
        out[i] = sum_products(rows + i * size, entries, size)
    return product


def find_smallest_pivot(cnp.ndarray factor not None, cnp.ndarray matrix not None):
    """Return the smallest pivot of a Cholesky `factor`, as if `matrix` had a unit diagonal."""
    cdef Py_ssize_t i, size = cnp.PyArray_DIM(matrix, 0)
    cdef const double *pivots = get_values(factor, size * size)
    cdef const double *entries = get_values(matrix, size * size)
    cdef double smallest = 1
    for i in range(size):
        smallest = min(smallest, pivots[i * (size + 1)] / sqrt(entries[i * (size + 1)]))
    return smallest


def compute_trace(cnp.ndarray matrix not None):
    cdef Py_ssize_t i, size = cnp.PyArray_DIM(matrix, 0)
    cdef const double *entries = get_values(matrix, size * size)
    cdef double total = 0
    for i in range(size):
        total += entries[i * (size + 1)]
    return total


# Centred parameters


def centre_gradients(cnp.ndarray gradients not None, const double[:, ::1] means):
    """Convert one gradient, or a stack of them, to centred parameters in place.

    Each coefficient's slope loses its column's mean times the slope of its output's intercept.
    """
    cdef Py_ssize_t row, j, output_size = means.shape[1], size = cnp.PyArray_SIZE(gradients)
    cdef double *slopes = get_values(gradients, size)
    cdef const double *output_means
    cdef double intercept_slope
    for row in range(size // output_size):
        output_means = &means[row % means.shape[0], 0]
        intercept_slope = slopes[output_size - 1]
        for j in range(output_size - 1):
            slopes[j] -= output_means[j] * intercept_slope
        slopes += output_size


def from_centred_step(cnp.ndarray step not None, cnp.ndarray means not None):
    """Convert `step` from centred parameters in place. This transposes `centre_gradients`."""
    cdef Py_ssize_t size = cnp.PyArray_SIZE(step), output_size = cnp.PyArray_DIM(means, 1)
    cdef double *entries = get_values(step, size)
    cdef const double *all_means = get_values(means, size)
    cdef Py_ssize_t output, start
    for output in range(size // output_size):
        start = output * output_size
        entries[start + output_size - 1] -= sum_products(
            entries + start, all_means + start, output_size
        )


def centre_matrix(cnp.ndarray matrix not None, const double[:, ::1] means):
    """Convert a Hessian to centred parameters in place, as `centre_gradients` on both axes."""
    cdef Py_ssize_t output, column, j
    cdef Py_ssize_t output_size = means.shape[1], size = means.shape[0] * output_size
    cdef double *entries = get_values(matrix, size * size)
    cdef double *output_rows
    cdef const double *intercept_row
    cdef double mean
    centre_gradients(matrix, means)
    for output in range(means.shape[0]):
        output_rows = entries + output * output_size * size
        intercept_row = output_rows + (output_size - 1) * size
        for column in range(output_size - 1):
            mean = means[output, column]
            for j in range(size):
                output_rows[column * size + j] -= mean * intercept_row[j]


# The common shift of all classes, which changes no softmax probability


cdef cnp.ndarray compute_class_mean(
    const double *entries, Py_ssize_t output_count, cnp.npy_intp output_size
):
    cdef cnp.ndarray mean = cnp.PyArray_ZEROS(1, &output_size, cnp.NPY_FLOAT64, 0)
    cdef double *total = get_values(mean, output_size)
    cdef Py_ssize_t output, j
    for output in range(output_count):
        add_multiple(total, 1, entries + output * output_size, output_size)
    for j in range(output_size):
        total[j] /= output_count
    return mean


def remove_class_shift(cnp.ndarray step not None, cnp.ndarray means, Py_ssize_t output_count):
    """Remove the common shift from `step` in place. `step` is centred unless `means` is None."""
    cdef Py_ssize_t size = cnp.PyArray_SIZE(step), output_size = size // output_count
    cdef double *entries = get_values(step, size)
    cdef cnp.ndarray class_mean = compute_class_mean(entries, output_count, output_size)
    cdef const double *shift = get_values(class_mean, output_size)
    cdef double intercept_change, total_change = 0
    cdef Py_ssize_t output, start
    for output in range(output_count):
        start = output * output_size
        add_multiple(entries + start, -1, shift, output_size)
        if means is not None:
            # Each class has its own means, so the shift changes each centred intercept differently.
            intercept_change = sum_products(get_values(means, size) + start, shift, output_size)
            entries[start + output_size - 1] -= intercept_change
            total_change += intercept_change
    for output in range(output_count):
        entries[(output + 1) * output_size - 1] += total_change / output_count


def remove_class_shift_slope(
    cnp.ndarray gradient not None, cnp.ndarray means, Py_ssize_t output_count
):
    """Return the transpose of `remove_class_shift` applied to a copy of `gradient`."""
    cdef Py_ssize_t size = cnp.PyArray_SIZE(gradient), output_size = size // output_count
    cdef cnp.ndarray result = gradient.copy()
    cdef double *slopes = get_values(result, size)
    cdef cnp.ndarray class_mean = compute_class_mean(slopes, output_count, output_size)
    cdef double *shift_slopes = get_values(class_mean, output_size)
    cdef double scale, mean_intercept_slope = shift_slopes[output_size - 1]
    cdef Py_ssize_t output, start
    if means is not None:
        for output in range(output_count):
            start = output * output_size
            scale = (slopes[start + output_size - 1] - mean_intercept_slope) / output_count
            add_multiple(shift_slopes, scale, get_values(means, size) + start, output_size)
    for output in range(output_count):
        add_multiple(slopes + output * output_size, -1, shift_slopes, output_size)
    return result


# How far a step changes the scores


def compute_max_weighted_sum(
    cnp.ndarray step not None, cnp.ndarray column_scales not None, Py_ssize_t output_count
):
    """Return the largest Σⱼ column_scales[j] |step[j]| of any output.

    An entry beyond `column_scales`, which is an intercept, has a scale of 1.
    """
    cdef Py_ssize_t output, j, column_count = cnp.PyArray_SIZE(column_scales)
    cdef Py_ssize_t output_size = cnp.PyArray_SIZE(step) // output_count
    cdef const double *entries = get_values(step, output_count * output_size)
    cdef const double *scales = get_values(column_scales, column_count)
    cdef double total, largest = 0
    for output in range(output_count):
        total = 0
        for j in range(output_size):
            total += fabs(entries[output * output_size + j]) * (
                scales[j] if j < column_count else 1
            )
        largest = max(total, largest) if total == total else total  # This propagates a NaN.
    return largest


def find_largest_term_norm(
    cnp.ndarray step not None, cnp.ndarray column_scales not None, Py_ssize_t output_count
):
    """Return `compute_max_weighted_sum` with the terms' Euclidean norm in place of their sum."""
    cdef Py_ssize_t output, j, column_count = cnp.PyArray_SIZE(column_scales)
    cdef Py_ssize_t output_size = cnp.PyArray_SIZE(step) // output_count
    cdef const double *entries = get_values(step, output_count * output_size)
    cdef const double *scales = get_values(column_scales, column_count)
    cdef double term, total, largest = 0
    for output in range(output_count):
        total = 0
        for j in range(output_size):
            term = entries[output * output_size + j] * (scales[j] if j < column_count else 1)
            total += term * term
        largest = max(total, largest)
    return sqrt(largest)


def find_range(array):
    """Return the largest entry less the smallest, with 0 counted among them."""
    cdef cnp.ndarray contiguous = cnp.PyArray_GETCONTIGUOUS(array)
    cdef Py_ssize_t i, size = cnp.PyArray_SIZE(contiguous)
    cdef const double *entries = get_values(contiguous, size)
    cdef double smallest = 0, largest = 0
    for i in range(size):
        smallest = min(smallest, entries[i])
        largest = max(largest, entries[i])
    return largest - smallest


def limit_margin_changes(scores, moves, cnp.ndarray labels not None, weights, double max_change):
    """Return the largest multiple of `moves` that keeps the margin of every row within limits.

    A margin may fall to twice its negative part, less `max_change`. One below −1 may rise to
    `max_change`. Others may rise freely, as an outlier's must. `labels` is contiguous np.intp.
    """
    scores = cnp.PyArray_GETCONTIGUOUS(scores)
    moves = cnp.PyArray_GETCONTIGUOUS(moves)
    cdef Py_ssize_t i, k, label_index, row_count = cnp.PyArray_SIZE(labels)
    cdef Py_ssize_t score_count = cnp.PyArray_SIZE(scores) // row_count
    cdef const Py_ssize_t *y = <const Py_ssize_t *>cnp.PyArray_DATA(labels)
    cdef const double *z = get_values(scores, row_count * score_count)
    cdef const double *move = get_values(moves, row_count * score_count)
    cdef const double *weight = NULL if weights is None else get_values(weights, row_count)
    cdef double margin, change, length = INFINITY
    for i in range(row_count):
        label_index = i * score_count + y[i]
        for k in range(i * score_count, (i + 1) * score_count):
            change = move[label_index] - move[k] if score_count > 1 else move[k] * (2 * y[i] - 1)
            if fabs(change) <= max_change or (weight != NULL and weight[i] == 0):
                continue
            margin = z[label_index] - z[k] if score_count > 1 else z[k] * (2 * y[i] - 1)
            if change < 0:
                length = min(length, (2 * min(margin, 0.0) - max_change - margin) / change)
            elif margin < -1:
                length = min(length, (max_change - margin) / change)
    return length


# Statistics of the columns


def find_max_abs(cnp.ndarray matrix not None):
    """Return each column's largest absolute value, in one read of the matrix."""
    cdef cnp.npy_intp row_count = cnp.PyArray_DIM(matrix, 0)
    cdef cnp.npy_intp column_count = cnp.PyArray_DIM(matrix, 1)
    # Several narrow rows are read as one, so that the inner loop is long enough to vectorise.
    cdef cnp.npy_intp group_rows = MIN_VECTOR_LOOP_LENGTH // max(column_count, 1) + 1
    cdef cnp.npy_intp group_size = group_rows * column_count
    cdef cnp.ndarray maxima = cnp.PyArray_ZEROS(1, &group_size, cnp.NPY_FLOAT64, 0)
    cdef const double *entries = get_values(matrix, row_count * column_count)
    cdef double *out = get_values(maxima, group_size)
    cdef cnp.npy_intp group, j, entry_count
    cdef double magnitude
    with nogil:
        for group in range((row_count + group_rows - 1) // group_rows):
            entry_count = min(group_rows, row_count - group * group_rows) * column_count
            for j in range(entry_count):
                magnitude = fabs(entries[j])
                out[j] = magnitude if magnitude > out[j] else out[j]
            entries += entry_count
        for j in range(column_count, group_size):
            out[j % column_count] = max(out[j % column_count], out[j])
    return maxima[:column_count]


cdef enum:  # These index the rows of the table of extremes in `find_far_values`.
    SMALLEST, SECOND_SMALLEST, SECOND_LARGEST, LARGEST


def find_far_values(const double[:, ::1] rows, double min_ratio):
    """Return a value of each column whose distance from 0 exceeds `min_ratio` times its range.

    The other columns get 0, and the result is None if all do. The range excludes the smallest and
    the largest value, which may be outliers, unless it would then be empty.
    """
    cdef Py_ssize_t i, j, column_count = rows.shape[1]
    cdef double x, low, high
    cdef bint has_far_column = False
    table = np.empty((4, column_count))
    cdef double[:, ::1] extremes = table
    extremes[:SECOND_LARGEST, :] = INFINITY
    extremes[SECOND_LARGEST:, :] = -INFINITY
    for i in range(rows.shape[0]):
        for j in range(column_count):
            x = rows[i, j]
            low = extremes[SMALLEST, j]
            high = extremes[LARGEST, j]
            extremes[SMALLEST, j] = min(low, x)
            extremes[SECOND_SMALLEST, j] = min(extremes[SECOND_SMALLEST, j], max(low, x))
            extremes[LARGEST, j] = max(high, x)
            extremes[SECOND_LARGEST, j] = max(extremes[SECOND_LARGEST, j], min(high, x))
    for j in range(column_count):
        low = extremes[SECOND_SMALLEST, j]
        high = extremes[SECOND_LARGEST, j]
        if not low < high:
            low = extremes[SMALLEST, j]
            high = extremes[LARGEST, j]
        # The result overwrites the table's first row, which saves an allocation.
        extremes[0, j] = low if fabs(low) > min_ratio * (high - low) >= 0 else 0
        has_far_column |= extremes[0, j] != 0
    return table[0] if has_far_column else None


def find_unit_sum_ranges(const double[::1] fractions):
    """Return the slices of `fractions` that sum to 1 and have every entry in [0, 1)."""
    cdef Py_ssize_t start, stop = 0, count = fractions.shape[0]
    cdef double total = 0  # This is the sum of the sliding window `fractions[start:stop]`.
    ranges = []
    for start in range(count):
        if stop <= start:
            stop = start
            total = 0
        while stop < count and total < 1 - UNIT_SUM_TOLERANCE and 0 <= fractions[stop] < 1:
            total += fractions[stop]
            stop += 1
        if fabs(total - 1) < UNIT_SUM_TOLERANCE:
            ranges.append(slice(start, stop))
        total -= fractions[start]
    return ranges


# The KKT conditions


cdef inline double compute_slack(
    double x, double slope, double threshold, double norm, bint can_fall, bint can_rise
) noexcept nogil:
    cdef double distance = threshold + min(
        slope if can_rise else INFINITY, -slope if can_fall else INFINITY
    )
    cdef double slack = distance / norm if norm > 0 else INFINITY
    # Bitwise operators avoid branches, which would prevent vectorisation.
    cdef bint is_active = (x != 0) | ((threshold == 0) & can_fall & can_rise & (norm > 0))
    return -INFINITY if is_active else slack


def compute_kkt_slacks(cnp.ndarray points not None, gradients, l1_strengths, penalty, statistics):
    """Return how far each centred slope may change before its parameter leaves 0.

    Each slack is divided by its column's norm. It is negative where the KKT conditions fail, and
    −inf for a parameter that is nonzero, or has no kink or bound at 0. The result has a row for
    each output of each point, and each point has its own entry of `l1_strengths`.
    """
    cdef Py_ssize_t size = cnp.PyArray_SIZE(points), point_count = len(l1_strengths)
    cdef Py_ssize_t column_count = len(statistics.mean)
    cdef const double[:] lower = penalty.column_bounds[0], upper = penalty.column_bounds[1]
    cdef Py_ssize_t output_size = lower.shape[0], row_count = size // output_size
    cdef cnp.npy_intp[2] shape = [row_count, output_size]
    slacks = cnp.PyArray_EMPTY(2, shape, cnp.NPY_FLOAT64, 0)
    cdef const double *x = get_values(points, size)
    cdef const double *slopes = get_values(gradients, size)
    cdef const double *factors = get_values(penalty.factors, size // point_count)
    cdef const double *means = get_values(statistics.mean, column_count)
    cdef const double *norms = get_values(statistics.norm, column_count)
    cdef double *out = get_values(slacks, size)
    cdef double intercept_slope, slope, l1
    cdef Py_ssize_t row, j
    for row in range(row_count):
        l1 = l1_strengths[row * point_count // row_count]
        intercept_slope = 0
        if output_size > column_count:
            intercept_slope = slopes[column_count]
            out[column_count] = -INFINITY
        if penalty.is_bounded:
            for j in range(column_count):
                slope = slopes[j] - means[j] * intercept_slope
                out[j] = compute_slack(
                    x[j], slope, l1 * factors[j], norms[j], lower[j] < 0, upper[j] > 0
                )
        else:
            # The compiler vectorises this copy of the loop.
            for j in range(column_count):
                slope = slopes[j] - means[j] * intercept_slope
                out[j] = compute_slack(x[j], slope, l1 * factors[j], norms[j], True, True)
        x += output_size
        slopes += output_size
        out += output_size
    return slacks
