# cython: boundscheck=False, wraparound=False, cdivision=True
"""The certificate's loops over parameters and rows. See certificate.py for the notation."""

cimport numpy as cnp
from libc.math cimport INFINITY, fabs, log

from logit_kernels.solvers.arrays cimport get_values, select_index

cnp.import_array()

cdef double SMALLEST_PROBABILITY = 1e-300  # The kernels flush smaller ones to zero.


cdef inline double clip_value(double x, double lower, double upper) noexcept nogil:
    return lower if x < lower else upper if x > upper else x


cdef inline double remove_rounding(
    double slope, double error, double x, double l1, double l2, double lower, double upper
) noexcept nogil:
    """Move `slope` by at most `error` towards the interval in which `x` would be optimal."""
    cdef double lowest = -l2 * x - (l1 if x >= 0 else -l1) if x < upper else -INFINITY
    cdef double highest = -l2 * x + (l1 if x <= 0 else -l1) if x > lower else INFINITY
    return clip_value(clip_value(slope, lowest, highest), slope - error, slope + error)


def compute_penalty_gap(
    cnp.ndarray point not None, cnp.ndarray slopes not None, cnp.ndarray norms not None,
    double rounding, penalty,
):
    """Return the factor on `slopes` that makes them feasible under L1, and the penalty gap there.

    The rounding error of each slope is `rounding` times its entry of `norms`.
    """
    cdef Py_ssize_t j, size = cnp.PyArray_SIZE(point), output_size = size
    cdef const double *x = get_values(point, size)
    cdef const double *u = get_values(slopes, size)
    cdef const double *norm = get_values(norms, size)
    cdef const double *factors = get_values(penalty.factors, size)
    cdef const double *lower_bounds = NULL
    cdef const double *upper_bounds = NULL
    cdef const double *bounds
    cdef double l1 = penalty.l1, l2 = penalty.l2, lower = -INFINITY, upper = INFINITY
    cdef double slope, threshold, curvature, best, scale = 1, gap = 0
    cdef double l1_value = 0, distance = INFINITY
    if penalty.is_bounded:
        output_size = len(penalty.column_bounds[0])
        lower_bounds = get_values(penalty.column_bounds[0], output_size)
        upper_bounds = get_values(penalty.column_bounds[1], output_size)
        for j in range(size):
            l1_value += l1 * factors[j] * fabs(x[j])

    if l2 == 0 and l1 > 0:
        for j in range(size):
            threshold = l1 * factors[j]
            slope = fabs(u[j]) - rounding * norm[j]
            if scale * slope > threshold > 0:
                # An excess slope costs its product with the distance to the bound that it points
                # at. Scaling it away costs a fraction of the L1 term.
                if lower_bounds != NULL:
                    bounds = lower_bounds if u[j] > 0 else upper_bounds
                    distance = fabs(x[j] - bounds[j % output_size])
                if not slope * distance <= l1_value:
                    scale = threshold / slope

    for j in range(size):
        if lower_bounds != NULL:
            lower = lower_bounds[j % output_size]
            upper = upper_bounds[j % output_size]
        threshold = l1 * factors[j]
        if x[j] == 0 and scale * fabs(u[j]) <= threshold:
            continue
        curvature = l2 * factors[j]
        slope = remove_rounding(
            scale * u[j], scale * rounding * norm[j], x[j], threshold, curvature, lower, upper
        )
        # `best` minimises slope * t + R(t). The factor allows for the rounding of `scale`.
        if curvature > 0:
            best = (clip_value(slope, -threshold, threshold) - slope) / curvature
        elif fabs(slope) <= threshold * (1 + 1e-15):
            best = 0
        else:
            best = -slope * INFINITY
        best = clip_value(best, lower, upper)
        if not fabs(best) < INFINITY:
            return scale, INFINITY
        gap += fabs(
            (x[j] - best) * (slope + curvature * (x[j] + best) / 2)
            + threshold * (fabs(x[j]) - fabs(best))
        )
    return scale, gap


cdef inline double compute_log_ratio_bound(
    const double *scores, Py_ssize_t count
) noexcept nogil:
    """Bound minus the logarithm of a row's smallest probability, from its scores."""
    cdef Py_ssize_t k
    cdef double lowest = 0, highest = 0
    for k in range(count):
        lowest = min(lowest, scores[k])
        highest = max(highest, scores[k])
    return highest - lowest + log(count + 1.0)


cdef inline double compute_divergence_bound(
    double p, double difference, const double *scores, Py_ssize_t score_count
) noexcept nogil:
    """Bound q log(q / p) − q + p for q = p + difference, without cancellation."""
    cdef double q = p + difference
    if difference == 0:
        return 0
    if difference <= p:
        return difference * (difference / (2 * p + (difference - fabs(difference)) / 2))
    if p < SMALLEST_PROBABILITY:
        return q * compute_log_ratio_bound(scores, score_count)
    return q * log(q / p) - difference


def sum_divergences(
    cnp.ndarray probabilities not None, cnp.ndarray changes not None,
    cnp.ndarray end_probabilities not None, cnp.ndarray end_scores not None,
    const Py_ssize_t[::1] labels, const double[::1] weights, double scale,
    double min_fraction,
):
    """Sum KL(q ‖ end_probabilities) over the rows, for q = y + scale (probabilities + changes − y).

    `changes` has a column for each score, so for two classes it is that of class 1. Before the
    scaling, an entry is clipped at `min_fraction` of its probability, at the expense of the
    likeliest class. `changes` is overwritten with the weighted effect of that.
    `labels` is read only if `scale` is below 1.

    Returns the sum, the largest |change / probability|, and whether any entry was clipped.
    """
    cdef Py_ssize_t i, k, other, other_count, likeliest
    cdef Py_ssize_t row_count = cnp.PyArray_DIM(probabilities, 0)
    cdef Py_ssize_t class_count = cnp.PyArray_DIM(probabilities, 1)
    cdef Py_ssize_t score_count = 1 if class_count == 2 else class_count
    cdef const double *p = get_values(probabilities, row_count * class_count)
    cdef const double *p_end = get_values(end_probabilities, row_count * class_count)
    cdef const double *scores = get_values(end_scores, row_count * score_count)
    cdef double *change = get_values(changes, row_count * score_count)
    cdef double weight, class_change, difference, deficit
    cdef double difference_sum, deficit_sum, divergence
    cdef double total = 0, largest_change = 0
    cdef int is_label
    cdef bint is_clipped = False
    for i in range(row_count):
        weight = 1 if weights is None else weights[i]
        likeliest = 0
        for k in range(1, class_count):
            likeliest = select_index(p[k] > p[likeliest], k, likeliest)
        divergence = difference_sum = deficit_sum = 0
        other_count = class_count - 1 if weight > 0 else 0  # A row without weight adds nothing.
        for other in range(other_count):
            # The likeliest class follows from the others, whose probabilities have more digits.
            k = select_index(other >= likeliest, other + 1, other)
            class_change = change[k] if score_count > 1 else change[0] * (2 * k - 1)
            if fabs(class_change) > largest_change * p[k]:
                largest_change = fabs(class_change) / p[k]
            difference = (p[k] - p_end[k]) + class_change
            deficit = max(0.0, (min_fraction - 1) * p[k] - class_change)
            difference += deficit
            if scale < 1:
                is_label = labels[i] == k
                difference += (1 - scale) * (is_label - p_end[k] - difference)
            difference = max(difference, -p_end[k])
            divergence += compute_divergence_bound(p_end[k], difference, scores, score_count)
            difference_sum += difference
            deficit_sum += deficit
            if score_count > 1:
                change[k] = weight * deficit
        if not difference_sum <= p_end[likeliest]:
            return INFINITY, INFINITY, False
        divergence += compute_divergence_bound(
            p_end[likeliest], -difference_sum, scores, score_count
        )
        total += weight * divergence
        is_clipped |= deficit_sum > 0
        if score_count == 1:
            change[0] = weight * deficit_sum * (1 - 2 * likeliest)
        else:
            if weight == 0:
                for k in range(class_count):
                    change[k] = 0
            change[likeliest] = -weight * deficit_sum
        p += class_count
        p_end += class_count
        scores += score_count
        change += score_count
    return total, largest_change, is_clipped
