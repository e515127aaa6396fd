"""The test for separation along unpenalised directions, which leaves a fit without an optimum.

The data is separated if some direction in the unpenalised parameters, within the bounds, lowers no
margin and raises one. That does not depend on the offset or on the point. See pairs.py for terms.

By Stiemke's lemma, such a direction cannot move any pair of a set that has a dual point with u = 0
and positive probabilities. So pairs are removed until a Newton step gives the rest such a point.
Only the null space of the remaining Hessian can separate, and a linear program on the removed pairs
decides whether it does. Near the end of a fit few pairs are removed, and the program is small.
"""

from typing import NamedTuple

import numpy as np

from .. import tuning
from ..backends.contract import Array
from ..data.dataset import Dataset
from ..model.linear import LinearModel, map_rows
from . import blocks
from .certificate import INTERIOR_CHANGE
from .loss_hessian import HessianBlock, LossHessian, iterate_slabs
from .margin_program import POSITIVE_MARGIN, find_separating_combination
from .pairs import (
    REMOVAL_OFFSET,
    compute_probabilities,
    find_pairs,
    remove_pairs,
    remove_shrinking_pairs,
)
from .problem import Problem

# A pair has vanished if its probability is below VANISHED_PROBABILITY, and its weighted probability
# is below VANISHED_LOSS times the null model's loss. The solver takes separated pairs lower.
VANISHED_PROBABILITY = 1e-3
VANISHED_LOSS = 1e-9
# Every round removes some pairs. After this many, the linear program gets them all.
MAX_ROUNDS = 8
# With more null directions, checking a sample's on all rows costs about as much as a Hessian.
MAX_SAMPLE_DIRECTIONS = 8
# The error of a null direction's components, relative to its norm on standardised columns.
DIRECTION_ERROR = 1e-12
# A bound holds a parameter in place if its slope is at least this fraction of the largest possible.
BLOCKING_SLOPE = 1e-4
# A column with a smaller norm has no curvature: this is the root of `factor.MIN_DIAGONAL`.
MIN_COLUMN_NORM = 1e-145
# Slabs get this many extra rows, so that very wide data is not read one row at a time.
EXTRA_SLAB_ROWS = 1024
EXTRA_MARGIN_SLAB_ROWS = 64


class Separation(NamedTuple):
    """`remainder` is the problem without the separated pairs. Its optimum is the infimum.

    `witness` is a direction that raises the margins of those pairs, and changes no other.
    """

    remainder: Problem
    witness: Array
    is_complete: bool


def find_separation(problem: Problem, point: Array) -> Separation | None:
    """Return the separation, or None if there is none. `point` only makes the search faster."""
    is_free = _find_unbounded_parameters(problem)
    if not problem.layout.get_coef(is_free).any():
        return None
    can_sample = problem.data.has_sample and problem.is_certifiable
    if can_sample and _is_sample_overlapping(problem, point, is_free):
        return None
    witness = np.where(is_free, _clip_to_recession_cone(problem, point), 0)
    dataset = problem.data.dataset
    model = problem.layout.to_model(point)
    if all(problem.data.map_blocks(_is_completely_separated, problem.layout.to_model(witness))):
        return Separation(
            problem.with_offset(dataset.concatenate_blocks(_remove_all_pairs, model)), witness, True
        )
    if not problem.is_certifiable:
        return _find_separating_columns(problem, is_free)

    remainder, block, is_movable = _remove_unproved_pairs(problem, point, is_free)
    return _search_null_space(problem, remainder, block, is_movable, witness)


def _remove_unproved_pairs(
    problem: Problem, point: Array, is_free: Array
) -> tuple[Problem, HessianBlock, Array]:
    """Return the problem on the pairs that provably overlap, with its factor and movable mask."""
    dataset = problem.data.dataset
    model = problem.layout.to_model(point)
    offset = dataset.concatenate_blocks(
        _remove_vanished_pairs, model, VANISHED_LOSS * problem.null_loss
    )
    remainder = problem.with_offset(offset)
    for round_index in range(MAX_ROUNDS + 1):
        if round_index == MAX_ROUNDS:
            remainder = problem.with_offset(dataset.concatenate_blocks(_remove_all_pairs, model))
        block, step, is_movable = _solve_unpenalised_block(remainder, point, is_free)
        reduced = remove_shrinking_pairs(remainder, point, [step], INTERIOR_CHANGE)
        if reduced is None:
            break
        remainder = reduced
    return remainder, block, is_movable


def _is_sample_overlapping(problem: Problem, point: Array, is_free: Array) -> bool:
    """Return whether the sample's overlapping pairs leave no direction that moves any row."""
    sample = Problem(problem.data.sample.data, problem.penalty)
    block = _remove_unproved_pairs(sample, point, is_free)[1]
    directions = _expand_null_space(problem, block)
    if not len(directions):
        return True
    if len(directions) > MAX_SAMPLE_DIRECTIONS:
        return False
    offset = problem.data.dataset.concatenate_blocks(
        _remove_all_pairs, problem.layout.to_model(point)
    )
    margins = compute_removed_margins(problem.with_offset(offset), directions, block.column_norms)
    return not len(margins[0])


def _expand_null_space(problem: Problem, block: HessianBlock) -> Array:
    """Return the block's directions without curvature, one a row, in all the parameters."""
    null_space = block.factor.get_null_directions()
    directions = np.zeros((null_space.shape[1], problem.size))
    directions[:, block.indices] = null_space.T
    return directions


def _find_unbounded_parameters(problem: Problem) -> Array:
    """Return a mask of the unpenalised parameters that can grow in at least one direction."""
    lower, upper = problem.penalty.column_bounds
    is_free = problem.layout.as_table(problem.is_unpenalised) & (np.isinf(lower) | np.isinf(upper))
    return is_free.ravel()


def _clip_to_recession_cone(problem: Problem, direction: Array) -> Array:
    lower, upper = (np.where(np.isinf(b), b, 0) for b in problem.penalty.column_bounds)
    return np.clip(problem.layout.as_table(direction), lower, upper).ravel()


def _solve_unpenalised_block(
    problem: Problem, point: Array, is_free: Array
) -> tuple[HessianBlock, Array, Array]:
    """Return the factor, Newton step and mask of the parameters that can separate."""
    hessian = LossHessian(problem, point)
    penalty = problem.penalty
    value, gradient = problem.evaluate_objective(point)
    slopes = gradient - penalty.curvatures * point
    if penalty.is_bounded:
        hessian.measure_column_norms()
        min_slopes = BLOCKING_SLOPE * problem.compute_residual_bound(value) * hessian.column_norms
        is_free = is_free & ~(penalty.is_blocked(point, slopes) & (np.abs(slopes) > min_slopes))
    block = hessian.factorise_block(is_free)
    step = np.zeros(problem.size)
    if block.indices is not None and len(block.indices):
        step[block.indices] = block.factor.solve_resolved(-slopes[block.indices])
    return block, step, is_free


def _remove_all_pairs(data: Dataset, model: LinearModel) -> Array:
    return remove_pairs(data, model, find_pairs(data, model.family.n_classes))


def _remove_vanished_pairs(data: Dataset, model: LinearModel, min_loss: float) -> Array:
    probabilities = compute_probabilities(data, model)
    losses = probabilities if data.weights is None else probabilities * data.weights[:, None]
    is_vanished = (probabilities < VANISHED_PROBABILITY) & (losses < min_loss)
    return remove_pairs(data, model, is_vanished & find_pairs(data, model.family.n_classes))


def _is_completely_separated(data: Dataset, direction: LinearModel) -> bool:
    family = direction.family
    for slab in iterate_slabs(data, family.n_classes):
        moves = map_rows(Dataset(slab.X), direction, "compute_linear_predictor", "auto")
        margins = family.compute_label_margins(moves, slab.y)
        if not (margins[find_pairs(slab, family.n_classes)] > 0).all():
            return False
    return True


def _find_removed_pairs(data: Dataset, model: LinearModel, is_counted: Array) -> Array:
    offset = model.family.to_class_scores(np.asarray(data.offset))
    offset = offset - offset.max(axis=1, keepdims=True)
    is_pair = find_pairs(data, model.family.n_classes) & is_counted
    return is_pair & (offset <= -REMOVAL_OFFSET)


def _compute_block_margins(
    data: Dataset,
    directions: LinearModel,
    is_counted: Array,
    inverse_norms: Array,
    errors: Array,
) -> Array:
    """Return each removed pair's margin along each direction, with rounding error set to 0.

    A row's error is `errors` times the sum of its absolute values times `inverse_norms`.
    """
    family = directions.family
    direction_count = directions.stack_size
    is_removed = _find_removed_pairs(data, directions, is_counted)
    rows = np.flatnonzero(is_removed.any(axis=1))
    parts = [np.empty((0, direction_count))]
    slab_size = (
        tuning.SLAB_VALUES // (len(directions.coef) + data.X.shape[1]) + EXTRA_MARGIN_SLAB_ROWS
    )
    for start in range(0, len(rows), slab_size):
        slab_rows = rows[start : start + slab_size]
        slab = data.take_rows(slab_rows)
        moves = blocks.compute_stacked_scores(slab, directions).reshape(-1, *family.shape)
        margins = family.compute_label_margins(moves, np.repeat(slab.y, direction_count))
        margins = margins.reshape(len(slab_rows), direction_count, -1)
        row_magnitudes = abs(slab.X.values) @ inverse_norms[:-1] + inverse_norms[-1]
        margins[np.abs(margins) <= (row_magnitudes[:, None] * errors)[..., None]] = 0
        if margins.any():
            parts.append(margins.transpose(0, 2, 1)[is_removed[slab_rows]])
    return np.concatenate(parts)


def _remove_separated_pairs(data: Dataset, witness: LinearModel, errors: Array) -> Array:
    """Remove the pairs whose margin along `witness` exceeds |x| times `errors`."""
    family = witness.family
    parts = []
    slab_size = tuning.SLAB_VALUES // (family.n_classes + data.X.shape[1]) + EXTRA_SLAB_ROWS
    for slab in data.iterate_slabs(slab_size):
        moves = map_rows(Dataset(slab.X), witness, "compute_linear_predictor", "auto")
        margins = family.compute_label_margins(moves, slab.y)
        row_errors = abs(slab.X.values) @ errors[:-1] + errors[-1]
        parts.append(remove_pairs(slab, witness, margins > row_errors[:, None]))
    return np.concatenate(parts)


def _create_separation(problem: Problem, witness: Array, errors: Array | float) -> Separation:
    """Remove the pairs that `witness` separates.

    `errors` bounds the error of its entries for each column, and then for the intercept.
    """
    layout = problem.layout
    magnitudes = np.abs(layout.as_table(witness)).max(axis=0)
    errors = errors + 10 * DIRECTION_ERROR * np.pad(
        magnitudes, (0, layout.column_count + 1 - len(magnitudes))
    )
    offset = problem.data.dataset.concatenate_blocks(
        _remove_separated_pairs, layout.to_model(witness), errors
    )
    return Separation(problem.with_offset(offset), witness, False)


def compute_removed_margins(
    remainder: Problem, directions: Array, column_norms: Array
) -> tuple[Array, Array, Array]:
    """Return a row for each pair that `remainder` lacks: its margins along the null `directions`.

    The other two results are for each column and each direction. Their outer product bounds the
    error of the directions' components.
    """
    layout = remainder.layout
    norms = layout.as_table(column_norms)
    inverse_norms = np.divide(
        1, norms, out=np.zeros_like(norms), where=norms > MIN_COLUMN_NORM
    ).max(axis=0)
    inverse_norms = np.pad(inverse_norms, (0, layout.column_count + 1 - len(inverse_norms)))
    errors = DIRECTION_ERROR * np.linalg.norm(directions * column_norms, axis=1)
    # An intercept removes a class that no row has, which says nothing about the columns.
    is_counted = (remainder.data.class_weights > 0) | (not layout.fit_intercept)
    arguments = layout.to_stacked_model(directions), is_counted, inverse_norms, errors
    margins = np.concatenate(remainder.data.map_blocks(_compute_block_margins, *arguments))
    return margins[margins.any(axis=1)], inverse_norms, errors


def _search_null_space(
    problem: Problem,
    remainder: Problem,
    block: HessianBlock,
    is_free: Array,
    fitted_direction: Array,
) -> Separation | None:
    """Decide whether a null direction of `block` separates any pair that `remainder` lacks."""
    layout = problem.layout
    directions = _expand_null_space(problem, block)
    if not len(directions):
        return None
    margins, inverse_norms, errors = compute_removed_margins(
        remainder, directions, block.column_norms
    )
    if not len(margins):
        return None

    lower, upper = problem.penalty.column_bounds
    # The sign is 1 if a parameter may only rise, −1 if it may only fall, and otherwise 0.
    column_signs = np.isfinite(lower).astype(float) - np.isfinite(upper)
    signs = np.where(layout.as_table(is_free), column_signs, 0)
    if layout.output_count > 1:
        # A shift of all classes brings any direction within a one-sided bound.
        signs[:, layout.as_table(is_free).all(axis=0)] = 0
    bounded = np.flatnonzero(signs)
    sign_rows = directions[:, bounded].T * signs.ravel()[bounded, None]
    component_errors = np.outer(inverse_norms[bounded % len(lower)], errors)
    sign_rows[np.abs(sign_rows) <= component_errors] = 0

    # The fit has usually moved along a separating direction already.
    fitted_combination = np.linalg.lstsq(directions.T, fitted_direction)[0]
    min_margins = np.abs(margins) @ np.abs(fitted_combination) * POSITIVE_MARGIN
    is_witness = (margins @ fitted_combination > min_margins).all() and (
        sign_rows @ fitted_combination >= 0
    ).all()
    combination = (
        fitted_combination if is_witness else find_separating_combination(margins, sign_rows)
    )
    if combination is None:
        return None
    witness_errors = inverse_norms * (errors @ np.abs(combination))
    return _create_separation(problem, combination @ directions, witness_errors)


def _count_signs(data: Dataset, class_count: int) -> Array:
    """Count the rows with x > 0, and those with x < 0, for each class and column."""
    counts = np.zeros((2, class_count, data.X.shape[1]))
    slab_size = tuning.SPARSE_SLAB_VALUES // (class_count + data.X.shape[1]) + EXTRA_SLAB_ROWS
    for slab in data.iterate_slabs(slab_size):
        is_label = np.asarray(slab.y)[:, None] == np.arange(class_count)
        if slab.weights is not None:
            is_label &= (slab.weights > 0)[:, None]
        labels = is_label.astype(float)
        counts[0] += ((slab.X.values > 0).T @ labels).T
        counts[1] += ((slab.X.values < 0).T @ labels).T
    return counts


def _find_separating_columns(problem: Problem, is_free: Array) -> Separation | None:
    """Test each column alone. That needs no factor, but misses combinations of columns."""
    layout = problem.layout
    positive, negative = problem.data.sum_blocks(_count_signs, problem.family.n_classes)
    can_rise = (positive == positive.sum(axis=0)) & (negative == 0)
    can_fall = (negative == negative.sum(axis=0)) & (positive == 0)
    witness = np.zeros(problem.size)
    has_weight = (problem.data.class_weights > 0)[:, None]
    directions = np.where(has_weight, can_rise.astype(float) - can_fall, 0)
    layout.get_coef(witness)[:] = directions[-layout.output_count :]
    witness = np.where(is_free, _clip_to_recession_cone(problem, witness), 0)
    if not witness.any():
        return None
    return _create_separation(problem, layout.from_coefficients(layout.get_coef(witness), 0), 0.0)
