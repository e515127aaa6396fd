"""The limit on how far one step may move the rows' scores.

A row far on the wrong side has almost no curvature, so Newton's method cannot bring it back. The
limit keeps every row where the next quadratic model still describes it.
"""

import math

import numpy as np

from ..backends.contract import Array
from ..data.dataset import Dataset
from ..model.linear import LinearModel, map_rows
from .loops import (
    find_largest_term_norm,
    find_range,
    limit_margin_changes,
)
from .loss_hessian import LossHessian, get_weights, iterate_slabs

# A row whose margin is this far on the wrong side keeps 6e-6 of its curvature, which is still
# enough for the next Newton step to bring it back.
MAX_MARGIN_CHANGE = 12.0


def limit_step_length(hessian: LossHessian, point: Array, step: Array) -> float:
    """Return the longest multiple of `step` that leaves the rows of `hessian` some curvature.

    The rows are read only if the terms of some score's change could be large.
    """
    data, layout = hessian.source.data, hessian.source.layout
    step = hessian.restrict_vector(step)
    column_max_abs = data.measure_column_max_abs(layout.centre)
    if find_largest_term_norm(step, column_max_abs, layout.output_count) <= MAX_MARGIN_CHANGE:
        return math.inf
    model = layout.to_model(hessian.restrict_vector(point))
    return min(data.map_blocks(_limit_block_step_length, model, layout.to_model(step)))


def _limit_block_step_length(data: Dataset, model: LinearModel, step: LinearModel) -> float:
    length = math.inf
    for slab in iterate_slabs(data, model.family.output_count):
        moves = map_rows(Dataset(slab.X), step, "compute_linear_predictor", "auto")
        if moves.size and find_range(moves) > MAX_MARGIN_CHANGE:
            scores = map_rows(slab, model, "compute_linear_predictor", "auto")
            labels = np.ascontiguousarray(slab.y, np.intp)
            slab_length = limit_margin_changes(
                scores, moves, labels, get_weights(slab), MAX_MARGIN_CHANGE
            )
            length = min(length, slab_length)
    return length
