"""Removing terms from the loss, by an offset that sets their probability to 0.

A *pair* is a row with a class other than its label, and its *margin* is the label's score less that
class's. Removing a pair can only lower the objective.
"""

from typing import Any

import numpy as np

from ..backends.contract import Array
from ..backends.routes import get_backend
from ..data.dataset import Dataset
from ..model.linear import LinearModel, map_rows
from .problem import Problem

# No finite score can make up for an offset of this size.
REMOVAL_OFFSET = 1e30


def find_pairs(data: Dataset, class_count: int) -> Array:
    """Return a mask of shape (rows, classes). Rows without weight have no pairs."""
    is_pair = np.asarray(data.y)[:, None] != np.arange(class_count)
    return is_pair if data.weights is None else is_pair & (data.weights > 0)[:, None]


def remove_pairs(data: Dataset, model: LinearModel, is_removed: Array) -> Array:
    """Return the offset that also removes the pairs in a mask of shape (rows, classes)."""
    shifts = model.family.from_class_scores(np.where(is_removed, -REMOVAL_OFFSET, 0))
    return np.where(shifts != 0, shifts, 0 if data.offset is None else data.offset)


def compute_probabilities(data: Dataset, model: LinearModel) -> Array:
    scores = map_rows(data, model, "compute_linear_predictor", "auto")
    return model.family.compute_probabilities(get_backend("auto"), scores)


def remove_shrinking_pairs(
    problem: Problem, point: Array, steps: list[Array], fraction: float, can_restore: bool = False
) -> Problem | None:
    """Remove the pairs that lose over `fraction` of their probability in a linearised step.

    Each of `steps` is that of the problem without the pairs that the earlier ones removed. With
    `can_restore`, a removed pair returns for good if a later step makes its margin negative, as
    in an active-set method. Return None if the last step changes no pair.
    """
    layout = problem.layout
    step_models = [layout.to_model(step) for step in steps]
    arguments = layout.to_model(point), step_models, fraction, can_restore
    if not problem.data.sum_blocks(_count_changed_pairs, *arguments):
        return None
    return problem.with_offset(
        problem.data.dataset.concatenate_blocks(_compute_removal_offset, *arguments)
    )


def _find_removed_pairs(
    data: Dataset, model: LinearModel, steps: list[LinearModel], fraction: float, can_restore: bool
) -> tuple[Array, Array]:
    """Return the masks of the removed pairs before and after the last of `steps`."""
    family = model.family
    is_removable = find_pairs(data, family.n_classes)
    is_removed = was_removed = np.zeros_like(is_removable)
    for step in steps:
        was_removed = is_removed
        reduced = data.replace(offset=remove_pairs(data, model, was_removed))
        probabilities = compute_probabilities(reduced, model)
        moves = map_rows(Dataset(data.X), step, "compute_linear_predictor", "auto")
        if can_restore and was_removed.any():
            end_scores = map_rows(data, model, "compute_linear_predictor", "auto") + moves
            is_removable &= ~(was_removed & (family.compute_label_margins(end_scores, data.y) < 0))
        moves = family.to_class_scores(moves)
        changes = moves - (probabilities * moves).sum(axis=1, keepdims=True)
        is_shrinking = (probabilities > 0) & ~(changes >= -fraction)
        is_removed = is_removable & (was_removed | is_shrinking)
    return was_removed, is_removed


def _count_changed_pairs(data: Dataset, *arguments: Any) -> int:
    was_removed, is_removed = _find_removed_pairs(data, *arguments)
    return int(np.count_nonzero(was_removed != is_removed))


def _compute_removal_offset(data: Dataset, model: LinearModel, *arguments: Any) -> Array:
    return remove_pairs(data, model, _find_removed_pairs(data, model, *arguments)[1])
