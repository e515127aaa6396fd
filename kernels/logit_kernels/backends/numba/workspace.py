"""A pass's working memory, and the steps that every pass takes on a block of rows."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..contract import LINEAR_PREDICTOR, Array
from .internals import inline_subroutine, subroutine
from .links import apply_binary_link, apply_softmax_link
from .maths import get_max_finite, get_rounding_constant
from .sums import add_compensated, sum_values
from .vectors import (
    MAX_LANES,
    STACK_VECTORS,
    Pointer,
    absolute,
    get_lane_count,
    get_pointer,
    is_equal,
    load,
    load_first,
    splat,
    sum_lanes,
    where,
)

# A pass returns this in place of the summed weight if a label, weight or index is out of range.
INVALID_WEIGHT = -1.0


class Workspace(NamedTuple):
    """The buffers of one block, padded to whole vectors.

    `scores` and `change` hold output c of row i at index `c * stride + i`.
    """

    scores: Pointer
    change: Pointer
    labels: Pointer
    weights: Pointer
    intercept_errors: Pointer  # These are the rounding errors of the intercepts' sums.
    partial_sums: Pointer  # These are the sums since the last flush, in working precision.
    stride: int
    owner: Array  # The pass must keep it alive, since it may own the buffers.


@subroutine
def fill_values(out: Pointer, count: int, value: float) -> None:
    for i in range(count):
        out[i] = value


@subroutine
def copy_values(out: Pointer, out_step: int, values: Pointer, count: int) -> None:
    for i in range(count):
        out[i * out_step] = values[i]


@inline_subroutine
def pad_to_vectors(count: int) -> int:
    return (count + (MAX_LANES - 1)) & -MAX_LANES


@partial(subroutine, inline=True, allocates=True)
def allocate_workspace(
    stack_buffer: Pointer, like: Array, output_count: int, stride: int, partial_size: int
) -> Workspace:
    """Place the buffers in `stack_buffer` if they fit, because malloc would slow a small call."""
    zeroed_size = pad_to_vectors(output_count) + partial_size
    size = (2 * output_count + 2) * stride + zeroed_size
    owner = like
    scores = stack_buffer
    if size > STACK_VECTORS * get_lane_count(like):
        owner = np.empty((1, size), like.dtype)
        scores = get_pointer(owner)
    change = scores + output_count * stride
    labels = scores + 2 * output_count * stride
    weights = labels + stride
    intercept_errors = labels + 2 * stride
    fill_values(intercept_errors, zeroed_size, 0.0)
    partial_sums = intercept_errors + pad_to_vectors(output_count)
    return Workspace(scores, change, labels, weights, intercept_errors, partial_sums, stride, owner)


@subroutine
def are_in_range(values: Pointer, count: int, max_value: float, must_be_integer: bool) -> bool:
    """Return whether all values are in [0, max_value], and integers if `must_be_integer`."""
    is_invalid = splat(values, 0.0)
    lane_count = get_lane_count(values)
    for i in range(0, count, lane_count):
        x = load(values + i) if i + lane_count <= count else load_first(values + i, count - i)
        # Only a valid value is unchanged by clipping and rounding.
        clipped = where(max_value < absolute(x), max_value, absolute(x))
        if must_be_integer:
            clipped = (clipped + get_rounding_constant(x)) - get_rounding_constant(x)
        is_invalid = where(is_equal(x, clipped), is_invalid, 1.0)
    return sum_lanes(is_invalid) == 0


@subroutine
def initialize_scores(
    out: Pointer, stride: int, first_row: int, row_count: int, intercept: Array, offset: Array
) -> None:
    """Set out[c, i] to intercept[c] + offset[first_row + i, c]. An empty `offset` is zero."""
    output_count = len(intercept)
    offset_count = row_count if len(offset) else 0
    for c in range(output_count):
        target = out + c * stride
        offsets = get_pointer(offset) + (first_row * output_count + c)
        value = intercept[c]
        for i in range(offset_count):
            target[i] = value + offsets[i * output_count]
        fill_values(target + offset_count, pad_to_vectors(row_count) - offset_count, value)


@inline_subroutine
def _pad_values(values: Pointer, count: int, buffer: Pointer) -> Pointer:
    """Return `values` if they fill whole vectors, and otherwise a zero-padded copy in `buffer`."""
    if count & (get_lane_count(values) - 1) == 0:
        return values
    copy_values(buffer, 1, values, count)
    fill_values(buffer + count, pad_to_vectors(count) - count, 0.0)
    return buffer


@inline_subroutine
def apply_link(
    quantity: int,
    class_count: int | None,
    workspace: Workspace,
    first_row: int,
    row_count: int,
    y: Array,
    weights: Array,
    out: Array,
) -> tuple[float, float]:
    """Replace `workspace.scores` by each row's `quantity`, and copy that to `out` if it has rows.

    Return the block's loss and weight.
    """
    output_count = 1 if class_count is None else class_count
    is_softmax = output_count > 1
    scores = workspace.scores
    stride = workspace.stride
    labels = row_weights = scores  # Any readable memory serves for an absent array.
    loss = 0.0
    weight = float(row_count)
    if len(y):
        max_label = output_count - 1.0 if is_softmax else 1.0
        if not are_in_range(get_pointer(y) + first_row, row_count, max_label, is_softmax):
            return 0.0, INVALID_WEIGHT
        labels = _pad_values(get_pointer(y) + first_row, row_count, workspace.labels)
    if len(weights):
        row_weights = get_pointer(weights) + first_row
        if not are_in_range(row_weights, row_count, get_max_finite(scores), False):
            return 0.0, INVALID_WEIGHT
        row_weights = _pad_values(row_weights, row_count, workspace.weights)
        weight = sum_values(row_weights, row_count)
    if quantity != LINEAR_PREDICTOR:
        # The padding becomes rows that are certain of class 0, and so have no loss or residual.
        for c in range(output_count):
            padding = scores + (c * stride + row_count)
            padding_score = 0.0 if c == 0 and is_softmax else -np.inf
            fill_values(padding, pad_to_vectors(row_count) - row_count, padding_score)
        is_weighted = len(weights) > 0
        arguments = quantity, row_count, scores, labels, row_weights, is_weighted, workspace.change
        if class_count is None:
            loss = apply_binary_link(*arguments, scores)
        else:
            loss = apply_softmax_link(*arguments, output_count, stride)
    if len(out):
        width = 1 if class_count is None else out.shape[1]
        for c in range(width):
            target = get_pointer(out) + (first_row * width + c)
            copy_values(target, width, scores + c * stride, row_count)
    return loss, weight


@inline_subroutine
def add_intercept_sums(
    workspace: Workspace, output_count: int, row_count: int, totals: Pointer, step: int
) -> None:
    """Add the sum of the block's results for output c to `totals[c * step]`."""
    errors = workspace.intercept_errors
    for c in range(output_count):
        term = sum_values(workspace.scores + c * workspace.stride, row_count) + errors[c]
        totals[c * step], errors[c] = add_compensated(totals[c * step], term)
