# cython: cdivision=True
# The binary and softmax links, which turn a block's scores into a `quantity` of task.pxd.
#
# Each lane is one row, and `row_count` is a multiple of LANES. The formulas never subtract nearly
# equal numbers, so that a tiny loss or residual keeps its relative accuracy.
#
# Binary: let e = exp(-|z|), and let m be the label's weight on the less probable class, which is y if
# z < 0 and otherwise 1 - y. The loss is m |z| + log(1 + e), and the residual is ±(m - e / (1 + e)).
#
# Softmax: each class has the term exp(z - max z). The terms equal to 1 are summed apart from the
# smaller ones, which gives the sum without the largest term, or without the label's, accurately.

from libc.math cimport log1p

from logit_kernels.backends.cython.simd.maths cimport (
    compute_log1p, compute_log1p_below_one, compute_negative_exps,
)
from logit_kernels.backends.cython.simd.vectors cimport (
    IS_FLOAT32, LANES, MAX_SUM_DEPTH, clear_bits, get_lane, load, prevent_inlining, real,
    select_alternate_lanes, select_if_equal, select_if_less, splat, store, sum_lanes, vec,
)
from logit_kernels.backends.cython.task cimport (
    CURVATURE, LOSS, LOSS_AND_RESIDUAL, PROBABILITY, RESIDUAL, ROW_LOSS,
)

cdef enum:
    # Softmax scales its terms by 2 to this power, since subnormal terms can have a normal sum.
    SOFTMAX_SCALE_EXPONENT = 24


cdef inline double sum_lane_log1p(vec excess) noexcept nogil:
    """Return the sum of log(1 + excess) over the lanes. In float64, it takes one logarithm."""
    cdef vec even, odd
    cdef int width = LANES
    if IS_FLOAT32:  # The product of the lanes would overflow.
        return sum_lanes(compute_log1p(excess))
    while width > 1:
        even = select_alternate_lanes(excess, excess, 0)
        odd = select_alternate_lanes(excess, excess, 1)
        excess = even * odd + (even + odd)
        width //= 2
    return log1p(get_lane(excess, 0))


cdef inline double apply_binary_run(
    int quantity, Py_ssize_t start, Py_ssize_t stop, const real *scores, const real *labels,
    const real *weights, const real *direction, real *out,
) noexcept nogil:
    """Do `apply_binary_link` for the rows start:stop, which are at most MAX_SUM_DEPTH vectors."""
    cdef vec zero = splat(0), one = splat(1), sign_bit = splat(-0.0)
    cdef vec z, abs_z, e, y, mismatch, linear_loss, result, weight = one, total = zero, excess = zero
    cdef bint is_loss_summed = quantity == LOSS or quantity == LOSS_AND_RESIDUAL
    cdef Py_ssize_t i = start
    cdef real exps[64 * 8]  # This is the largest MAX_SUM_DEPTH * LANES of any build.
    compute_negative_exps(scores + start, exps, (stop - start) // LANES, LANES, 0)
    while i < stop:
        z = load(scores + i)
        abs_z = clear_bits(z, sign_bit)
        e = load(exps + i - start)
        if weights != NULL:
            weight = load(weights + i)
        if quantity == PROBABILITY:
            result = select_if_less(z, zero, e, one) / (one + e)
        elif quantity == CURVATURE:
            result = e / ((one + e) * (one + e))
            if direction != NULL:
                result = result * load(direction + i)
        else:
            y = load(labels + i)
            mismatch = select_if_less(z, zero, y, one - y)  # This is m in the formulas above.
            linear_loss = select_if_equal(mismatch, zero, zero, mismatch * abs_z)  # 0 * inf is NaN.
            if quantity == ROW_LOSS:
                result = linear_loss + compute_log1p_below_one(e)
            else:
                result = mismatch - e / (one + e)
                result = select_if_less(z, zero, -result, result)
            if is_loss_summed and weights != NULL:
                total = total + weight * (linear_loss + compute_log1p_below_one(e))
            elif is_loss_summed:
                # Σ log(1 + e) is log Π(1 + e), and `excess` is that product minus 1.
                total = total + linear_loss
                excess = excess * e + (excess + e)
        if quantity != LOSS:
            store(out + i, result * weight)
        i += LANES
    if not is_loss_summed:
        return 0
    return sum_lanes(total) + (0 if weights != NULL else sum_lane_log1p(excess))


cdef inline double apply_binary_runs(
    int quantity, Py_ssize_t row_count, const real *scores, const real *labels, const real *weights,
    const real *direction, real *out,
) noexcept nogil:
    cdef double loss = 0
    cdef Py_ssize_t start = 0, stop
    while start < row_count:
        stop = min(row_count, start + MAX_SUM_DEPTH * LANES)
        if weights == NULL:  # A constant NULL compiles the weights out of the loop.
            loss += apply_binary_run(quantity, start, stop, scores, labels, NULL, direction, out)
        else:
            loss += apply_binary_run(quantity, start, stop, scores, labels, weights, direction, out)
        start = stop
    return loss


cdef inline double apply_binary_link_body(
    int quantity, Py_ssize_t row_count, const real *scores, const real *labels, const real *weights,
    const real *direction, real *out,
) noexcept nogil:
    # Each constant gets its own copy of the loop, with the other quantities compiled out.
    if quantity == PROBABILITY:
        return apply_binary_runs(PROBABILITY, row_count, scores, NULL, NULL, NULL, out)
    if quantity == ROW_LOSS:
        return apply_binary_runs(ROW_LOSS, row_count, scores, labels, weights, NULL, out)
    if quantity == LOSS:
        return apply_binary_runs(LOSS, row_count, scores, labels, weights, NULL, out)
    if quantity == RESIDUAL:
        return apply_binary_runs(RESIDUAL, row_count, scores, labels, weights, NULL, out)
    if quantity == CURVATURE:
        return apply_binary_runs(CURVATURE, row_count, scores, NULL, weights, direction, out)
    return apply_binary_runs(LOSS_AND_RESIDUAL, row_count, scores, labels, weights, NULL, out)


cdef inline double apply_binary_link(
    int quantity, Py_ssize_t row_count, const real *scores, const real *labels, const real *weights,
    const real *direction, real *out,
) noexcept nogil:
    """Store each row's weighted `quantity` in `out`, except for LOSS. `out` may equal `scores`.

    Return the total loss for LOSS and LOSS_AND_RESIDUAL, and otherwise 0. `weights` may be NULL, and
    so may `direction`, which multiplies the curvature.
    """
    function = apply_binary_link_body
    prevent_inlining(function)
    return function(quantity, row_count, scores, labels, weights, direction, out)


cdef inline double apply_softmax_link_body(
    int quantity, Py_ssize_t row_count, Py_ssize_t class_count, Py_ssize_t stride, real *scores,
    const real *labels, const real *weights, const real *direction,
) noexcept nogil:
    cdef vec zero = splat(0), one = splat(1), weight = one, y = zero
    cdef vec z, max_score, shifted_score, label_score, e, label_term, small_term, loss, normaliser
    cdef vec max_sum, small_sum, next_sum, rounding_error, non_label_sum
    cdef vec pivot, mean, deviation
    cdef vec label_offset  # In a loop over the classes c, this is y - c.
    cdef vec max_term = splat(1 << SOFTMAX_SCALE_EXPONENT)
    cdef Py_ssize_t i = 0, c
    cdef real *line
    cdef double total = 0
    while i < row_count:
        line = scores + i
        if weights != NULL:
            weight = load(weights + i)
        if labels != NULL:
            y = load(labels + i)

        # Subtract the maximum from the scores, and replace them by their terms.
        max_score = load(line)
        for c in range(1, class_count):
            z = load(line + c * stride)
            max_score = select_if_less(max_score, z, z, max_score)
        max_sum = small_sum = rounding_error = label_term = label_score = zero
        label_offset = y
        for c in range(class_count):
            z = load(line + c * stride)
            shifted_score = select_if_equal(z, max_score, zero, z - max_score)  # inf - inf is NaN.
            store(line + c * stride, shifted_score)
            label_score = select_if_equal(label_offset, zero, shifted_score, label_score)
            label_offset = label_offset - one
        compute_negative_exps(line, line, class_count, stride, SOFTMAX_SCALE_EXPONENT)

        # Sum the maximal terms, which is exact, and the smaller ones by Knuth's two-sum.
        label_offset = y
        for c in range(class_count):
            e = load(line + c * stride)
            max_sum = max_sum + select_if_equal(e, max_term, max_term, zero)
            small_term = select_if_equal(e, max_term, zero, e)
            next_sum = small_sum + small_term
            rounding_error = rounding_error + (
                (small_sum - (next_sum - (next_sum - small_sum))) + (small_term - (next_sum - small_sum))
            )
            small_sum = next_sum
            label_term = select_if_equal(label_offset, zero, e, label_term)
            label_offset = label_offset - one
        small_sum = small_sum + rounding_error
        label_offset = y
        normaliser = one / (max_sum + small_sum)
        non_label_sum = (max_sum - label_term) + small_sum

        if quantity == ROW_LOSS or quantity == LOSS or quantity == LOSS_AND_RESIDUAL:
            loss = weight * (
                compute_log1p((small_sum + (max_sum - max_term)) * splat(1.0 / (1 << SOFTMAX_SCALE_EXPONENT)))
                - label_score
            )
            total += sum_lanes(loss)
            if quantity == ROW_LOSS:
                store(line, loss)
        if quantity == PROBABILITY:
            for c in range(class_count):
                store(line + c * stride, load(line + c * stride) * normaliser)
        elif quantity == RESIDUAL or quantity == LOSS_AND_RESIDUAL:
            for c in range(class_count):  # The label's p - 1 is minus the other classes' probability.
                e = select_if_equal(label_offset, zero, -non_label_sum, load(line + c * stride))
                label_offset = label_offset - one
                store(line + c * stride, e * normaliser * weight)
        elif quantity == CURVATURE:
            # For the direction u, the result is p (u - p·u). Subtracting the most probable class's u
            # first leaves that unchanged, and avoids cancellation.
            pivot = mean = zero
            for c in range(class_count):
                pivot = select_if_equal(
                    load(line + c * stride), max_term, load(direction + i + c * stride), pivot
                )
            for c in range(class_count):
                mean = mean + load(line + c * stride) * normaliser * (load(direction + i + c * stride) - pivot)
            for c in range(class_count):
                deviation = load(direction + i + c * stride) - pivot - mean
                store(line + c * stride, load(line + c * stride) * normaliser * deviation * weight)
        i += LANES
    return total


cdef inline double apply_softmax_link(
    int quantity, Py_ssize_t row_count, Py_ssize_t class_count, Py_ssize_t stride, real *scores,
    const real *labels, const real *weights, const real *direction,
) noexcept nogil:
    """Replace scores[c * stride + i] by the `quantity` of class c in row i. ROW_LOSS uses only c = 0.

    Return the total loss, or 0 if `quantity` includes no loss. CURVATURE requires `direction`.
    """
    function = apply_softmax_link_body
    prevent_inlining(function)
    return function(quantity, row_count, class_count, stride, scores, labels, weights, direction)
