"""The binary and softmax links on one block. backends/python.py defines what they compute.

Each per-row array is padded to whole vectors. Both links return the summed loss if `quantity` has
one. They read `labels` only for losses and residuals, and `change` only for CURVATURE.
"""

from ..contract import CURVATURE, LOSS, LOSS_AND_RESIDUAL, PROBABILITY, RESIDUAL, ROW_LOSS
from .internals import subroutine
from .maths import exp_nonpositive, log1p_nonnegative
from .sums import get_max_sum_depth
from .vectors import (
    Pointer,
    absolute,
    get_lane_count,
    is_equal,
    load,
    minimum,
    splat,
    store,
    sum_lanes,
    where,
)

# Softmax scales its terms, because ones that would be subnormal can add up to a normal number.
TERM_SCALE_EXPONENT = 24.0
TERM_SCALE = 2.0**TERM_SCALE_EXPONENT


@subroutine
def apply_binary_link(
    quantity: int,
    row_count: int,
    scores: Pointer,
    labels: Pointer,
    weights: Pointer,
    is_weighted: bool,
    change: Pointer,
    out: Pointer,
) -> float:
    """Write each row's `quantity` to `out`, which may be `scores`."""
    lane_count = get_lane_count(scores)
    run_rows = get_max_sum_depth(scores) * lane_count
    is_summed = (quantity == LOSS) | (quantity == LOSS_AND_RESIDUAL)
    needs_row_losses = (quantity == ROW_LOSS) | (is_summed & is_weighted)
    loss = 0.0
    for start in range(0, row_count, run_rows):
        run_loss = product_minus_one = splat(scores, 0.0)
        for i in range(start, minimum(row_count, start + run_rows), lane_count):
            z = load(scores + i)
            odds = exp_nonpositive(absolute(z) * -1.0, 0.0)  # These are the less likely class's.
            if quantity == PROBABILITY:
                result = where(z < 0.0, odds, 1.0) / (odds + 1.0)
            elif quantity == CURVATURE:
                result = odds / ((odds + 1.0) * (odds + 1.0)) * load(change + i)
            else:
                # The loss is unlikely_label |z| + log(1 + odds), in which nothing cancels.
                y = load(labels + i)
                unlikely_label = where(z < 0.0, y, 1.0 - y)
                result = where(is_equal(unlikely_label, 0.0), 0.0, unlikely_label * absolute(z))
                if needs_row_losses:
                    result = result + log1p_nonnegative(odds)
                    run_loss = run_loss + (result * load(weights + i) if is_weighted else result)
                else:
                    # The run's logarithms are summed as one logarithm of the product of 1 + odds.
                    run_loss = run_loss + result
                    product_minus_one = product_minus_one * odds + (product_minus_one + odds)
                if quantity >= RESIDUAL:
                    result = unlikely_label - odds / (odds + 1.0)
                    result = where(z < 0.0, result * -1.0, result)
            store(out + i, result * load(weights + i) if is_weighted else result)
        if is_summed:
            loss += sum_lanes(run_loss + log1p_nonnegative(product_minus_one))
    return loss


@subroutine
def apply_softmax_link(
    quantity: int,
    row_count: int,
    scores: Pointer,
    labels: Pointer,
    weights: Pointer,
    is_weighted: bool,
    change: Pointer,
    class_count: int,
    stride: int,
) -> float:
    """Replace `scores` by the results. Class c of row i is at index `c * stride + i`."""
    loss = 0.0
    zero = splat(scores, 0.0)
    for i in range(0, row_count, get_lane_count(scores)):
        rows = scores + i
        y = load(labels + i)
        weight = load(weights + i) if is_weighted else zero + 1.0
        max_score = load(rows)
        for c in range(1, class_count):
            z = load(rows + c * stride)
            max_score = where(max_score < z, z, max_score)

        # The largest terms and the others are summed apart, so that the others are not rounded off.
        max_terms = other_terms = rounding_error = zero
        label_term = label_gap = class_index = zero
        for c in range(class_count):
            z = load(rows + c * stride)
            is_max = is_equal(z, max_score)
            is_label = is_equal(y, class_index)
            class_index = class_index + 1.0
            gap = where(is_max, 0.0, z - max_score)
            term = exp_nonpositive(gap, TERM_SCALE_EXPONENT)
            store(rows + c * stride, term)
            max_terms = where(is_max, max_terms + TERM_SCALE, max_terms)
            addend = where(is_max, rounding_error, rounding_error + term)  # This is Kahan's sum.
            new_sum = other_terms + addend
            rounding_error = addend - (new_sum - other_terms)
            other_terms = new_sum
            label_term = where(is_label, term, label_term)
            label_gap = where(is_label, gap, label_gap)
        normalizer = 1.0 / (max_terms + other_terms)
        non_label_terms = (max_terms - label_term) + other_terms

        if (quantity == ROW_LOSS) | (quantity == LOSS) | (quantity == LOSS_AND_RESIDUAL):
            sum_minus_one = (other_terms + (max_terms - TERM_SCALE)) * (1 / TERM_SCALE)
            row_losses = weight * (log1p_nonnegative(sum_minus_one) - label_gap)
            loss += sum_lanes(row_losses)
            if quantity == ROW_LOSS:
                store(rows, row_losses)
        if quantity == PROBABILITY:
            for c in range(class_count):
                store(rows + c * stride, load(rows + c * stride) * normalizer)
        elif quantity >= RESIDUAL:
            class_index = zero
            for c in range(class_count):
                is_label = is_equal(y, class_index)
                term = where(is_label, non_label_terms * -1.0, load(rows + c * stride))
                store(rows + c * stride, term * normalizer * weight)
                class_index = class_index + 1.0
        elif quantity == CURVATURE:
            # This is p (u - p·u), with u measured from the likeliest class's so that none cancels.
            u = change + i
            origin = mean = zero
            for c in range(class_count):
                is_max = is_equal(load(rows + c * stride), TERM_SCALE)
                origin = where(is_max, load(u + c * stride), origin)
            for c in range(class_count):
                mean = mean + load(rows + c * stride) * normalizer * (load(u + c * stride) - origin)
            for c in range(class_count):
                deviation = load(u + c * stride) - origin - mean
                store(rows + c * stride, load(rows + c * stride) * normalizer * deviation * weight)
    return loss
