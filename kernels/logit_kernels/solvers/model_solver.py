"""The exact minimum of a quadratic model plus the penalty, by Mehrotra's interior-point method.

Without L1 terms and bounds, that is a linear solve with iterative refinement. The step is kept
apart from the point, and the model's gradient is summed from measured products, so both keep their
digits on nearly dependent columns. The multipliers stay strictly feasible, so the result is a dual
point even where the active set is degenerate.
"""

import math
from typing import NamedTuple

import numpy as np

from .. import tuning
from ..backends.contract import Array
from ..data.dataset import Dataset
from ..model.linear import LinearModel, map_rows
from .barrier import Barrier
from .block_cg import BlockSystem
from .certificate import (
    GRADIENT_ROUNDING,
    DualPoint,
    compute_slacks,
    compute_slope_radius,
)
from .certificate_loops import compute_penalty_gap
from .factor import RESOLUTION
from .loops import dot
from .loss_hessian import LossHessian
from .problem import Problem
from .state import SolverState

MAX_BARRIER_ITERATIONS = 60
# Each iteration aims at most at this fraction of the complementarity, even after a short predictor.
MAX_CENTRING = 0.3
# So many iterations may follow once the barrier is within `tol`. Each gains about two digits.
MAX_REFINEMENTS = 8
# A model is solved to this fraction of its predicted decrease, or of the largest gap that passes.
MODEL_ACCURACY = 1e-3
# Where every row of a column is misclassified with certainty, its slope has no curvature to balance
# its rounding error. It gets at least this fraction of the curvature that those rows could have.
MIN_CURVATURE_FRACTION = 1e-12
# A column joins the working set if its slope is above this fraction of its L1 threshold.
NEAR_THRESHOLD = 0.9
# After a step that overshot, every class of every row gets at least the probability `damping`, over
# its squared distance from the likeliest class. Below MIN_DAMPING, the damping is switched off.
INITIAL_DAMPING = 1e-2
DAMPING_FACTOR = 10.0
MIN_DAMPING = 1e-8
MAX_DAMPING = 1.0


class ModelMinimum(NamedTuple):
    """`end` is `point + direction` moved onto nearby kinks and bounds. `product` is H direction."""

    end: Array
    direction: Array
    product: Array
    predicted_decrease: float
    energy: float  # The model's slope along `direction` is at least this curvature in magnitude.


def _compute_damped_scores(data: Dataset, model: LinearModel, damping: float) -> Array:
    """Return scores whose curvature holds each saturated row within about its distance from 0.

    The true curvature vanishes exponentially, so it lets a step move such a row far past 0.
    """
    scores = map_rows(data, model, "compute_linear_predictor", "auto")
    scores = model.family.to_class_scores(scores)
    distances = scores.max(axis=1, keepdims=True) - scores
    damped = np.logaddexp(-distances, math.log(damping) - 2 * np.log1p(distances))
    return model.family.from_class_scores(damped)


class InteriorPointSolver:
    """Minimises one fit's quadratic models. Its working set and its factored block only grow."""

    def __init__(self, state: SolverState) -> None:
        self.state = state
        self.problem = state.problem
        self.is_working = np.full(self.problem.size, self.problem.penalty.is_smooth)
        self.is_prioritised = self.problem.is_unpenalised.copy()
        self.max_block_size = tuning.INITIAL_BLOCK_SIZE
        self.growth_count = 0
        self.damping = INITIAL_DAMPING if state.has_overshot else 0.0

    def update_damping(self, is_near_optimum: bool) -> None:
        """Follow Levenberg and Marquardt's rule. A certificate needs an undamped model."""
        if is_near_optimum:
            self.damping = 0.0
        elif self.state.has_overshot or not self.state.has_moved:
            self.damping = min(max(DAMPING_FACTOR * self.damping, INITIAL_DAMPING), MAX_DAMPING)
        elif self.damping < MIN_DAMPING:
            self.damping = 0.0
        else:
            self.damping /= DAMPING_FACTOR

    def minimize_model(self, reduced: Problem | None = None) -> ModelMinimum:
        """Minimise the model at the state's point, and keep its Hessian in `hessian`.

        If `reduced` is given, the model is that of this problem with fewer pairs.
        """
        state = self.state
        problem = self.problem
        self.value = state.value
        self.gradient = state.gradient
        if reduced is not None:
            self.value, self.gradient = reduced.evaluate_objective(state.point)
        self.hessian = LossHessian(reduced or problem, state.point)
        if self.damping:
            model = problem.layout.to_model(state.point)
            scores = problem.data.dataset.concatenate_blocks(
                _compute_damped_scores, model, self.damping
            )
            self.hessian = LossHessian(problem.with_offset(scores), np.zeros(problem.size))
        self.diagonal, residual_squares = self.hessian.measure_column_norms()
        min_curvatures = MIN_CURVATURE_FRACTION * residual_squares
        self.ridge = np.where(self.diagonal < min_curvatures, min_curvatures, 0)
        self.residual_norm = problem.compute_residual_bound(state.value)
        self.column_norms = self.hessian.column_norms
        loss_gradient = self.gradient - problem.penalty.curvatures * state.point
        self.loss_gradient = problem.null_space.remove_slope_error(loss_gradient, self.column_norms)
        self.gradient = self.gradient + (self.loss_gradient - loss_gradient)
        self.hessian.cache_scores()
        self._add_likely_parameters()
        if problem.size <= min(tuning.MAX_RETAINED_MATRIX_SIZE, 2 * int(self.is_working.sum())):
            self.hessian.cache_matrix()
        while True:
            self.is_variable = self._choose_variables()
            minimum = self._run_barrier_method(self._choose_block())
            if minimum is not None:
                self._add_violators(minimum)
                return minimum

    def create_dual_point(self, minimum: ModelMinimum) -> DualPoint:
        hessian = self.hessian
        point = self.state.point
        dual = DualPoint(hessian.source, hessian, point, self.value, self.gradient, minimum.end)
        dual.replace_direction(minimum.direction, minimum.product)
        dual.column_norms = self.column_norms
        return dual

    def _add_likely_parameters(self) -> None:
        state = self.state
        if not self.is_working.all():
            slacks = compute_slacks(self.problem, state.point, self.gradient, NEAR_THRESHOLD)
            slacks = slacks.reshape(-1)
            is_likely = slacks <= compute_slope_radius(state.max_gap)
            # The worst violators come first, so that the set at most doubles.
            max_count = 2 * int(np.count_nonzero(slacks == -np.inf)) + tuning.MIN_WORKING_SET
            if is_likely.sum() > max(max_count, tuning.MAX_RETAINED_MATRIX_SIZE):
                is_likely &= slacks <= np.partition(slacks, max_count)[max_count]
            self.is_working |= is_likely

    def _add_violators(self, minimum: ModelMinimum) -> None:
        penalty = self.problem.penalty
        slopes = self.loss_gradient + minimum.product
        rounding = GRADIENT_ROUNDING * self.residual_norm * self.column_norms
        is_violator = (np.abs(slopes) - rounding > penalty.thresholds) & ~self.is_working
        is_violator &= ~penalty.is_blocked(minimum.end, slopes)
        if is_violator.any():
            # The steepest come first, so that the set at most doubles.
            relative_slopes = np.where(
                is_violator, np.abs(slopes) / (self.column_norms + 1e-300), -1
            )
            max_count = self.is_working.sum() + tuning.MIN_WORKING_SET
            is_violator[np.argsort(-relative_slopes)[max_count:]] = False
            self.is_working |= is_violator
            self.growth_count += 1

    def _choose_variables(self) -> Array:
        problem = self.problem
        lower, upper = problem.penalty.column_bounds
        is_variable = problem.layout.as_table(self.is_working) & (lower < upper)
        return problem.null_space.exclude_reference_classes(
            is_variable.ravel(), self.diagonal, is_penalised=True
        )

    def _choose_block(self) -> Array:
        """Return the indices of the variables to factorise: whole columns, the largest first."""
        if np.count_nonzero(self.is_variable) <= tuning.MAX_RETAINED_MATRIX_SIZE:
            return np.flatnonzero(self.is_variable)
        as_table = self.problem.layout.as_table
        column_sizes = as_table(self.is_variable).sum(axis=0)
        is_prioritised = as_table(self.is_prioritised).any(axis=0)
        order = np.lexsort((-as_table(self.diagonal).max(axis=0), ~is_prioritised))
        is_chosen = np.zeros(len(order), bool)
        is_chosen[order] = column_sizes[order].cumsum() <= self.max_block_size
        return np.flatnonzero(as_table(self.is_variable) & is_chosen)

    def _try_grow_block(self, system: BlockSystem, residual: Array) -> bool:
        """Grow the block by the columns whose `residual` conjugate gradients cannot remove.

        Return False if the block is as large as it can be.
        """
        if system.is_complete or self.max_block_size >= tuning.MAX_MATRIX_SIZE:
            return False
        if not self.problem.is_certifiable and self.max_block_size == tuning.INITIAL_BLOCK_SIZE:
            self.is_prioritised[:] = False
        errors = residual**2 * system.inverse_diagonal
        count = min(len(errors), self.max_block_size // (4 * self.problem.layout.output_count) + 1)
        self.is_prioritised[np.argsort(-errors)[:count]] = True
        self.max_block_size = min(2 * self.max_block_size, tuning.MAX_MATRIX_SIZE)
        self.growth_count += 1
        return True

    def _run_barrier_method(self, block_indices: Array) -> ModelMinimum | None:
        """Return the model's minimum, or None if the block has grown and the run must restart."""
        state = self.state
        penalty = self.problem.penalty
        hessian = self.hessian
        curvatures = penalty.curvatures + self.ridge
        barrier = Barrier(
            penalty, state.point, self.is_variable, self.diagonal + curvatures, state.value + 1e-290
        )
        submatrix = hessian.compute_submatrix(block_indices)
        rounding = GRADIENT_ROUNDING / 2 * self.residual_norm * hessian.column_norms
        direction, product = np.zeros((2, self.problem.size))
        system = None
        refinement_count = 0
        infeasibility = 1.0  # This fraction of the initial constraint residual remains.
        best = self._create_minimum(direction, product)
        best_gap = math.inf
        for _ in range(MAX_BARRIER_ITERATIONS):
            if system is None or barrier.count:
                diagonal = curvatures + barrier.compute_curvatures()
                system = BlockSystem(
                    hessian, self.diagonal, diagonal, self.is_variable, block_indices, submatrix
                )
            point = state.point + direction
            gradient = self.gradient + product + penalty.curvatures * direction
            tolerance = MODEL_ACCURACY * max(best.predicted_decrease, state.model_tolerance)
            targets = self._choose_targets(barrier, system, point, gradient, tolerance, rounding)
            vector = self._compute_right_side(barrier, point, gradient, targets)
            penalty_part = vector + (self.loss_gradient + product)
            is_final = refinement_count > 0 and system.is_complete
            solution = system.solve(vector, self.residual_norm, rounding, penalty_part, is_final)
            if not solution.is_solved and self._try_grow_block(system, solution.residual):
                return None
            slack_changes, multiplier_changes = barrier.compute_changes(
                point, solution.step, targets
            )
            length = barrier.find_step_length(slack_changes, multiplier_changes)
            barrier.slacks += length * slack_changes
            barrier.multipliers += length * multiplier_changes
            direction = direction + length * solution.step
            product = product + length * solution.product
            infeasibility *= 1 - length

            minimum = self._create_minimum(direction, product)
            if not math.isfinite(minimum.predicted_decrease):
                break
            is_feasible = infeasibility <= MODEL_ACCURACY
            if is_feasible and not system.block.factor.has_full_rank:
                # What is left lies along directions that change no score beyond its rounding error.
                self.column_norms = hessian.column_norms.copy()
                self.column_norms[block_indices] *= RESOLUTION / GRADIENT_ROUNDING
            gap = self._compute_model_gap(minimum)
            if gap <= 2 * best_gap:
                best = minimum
                best_gap = min(gap, best_gap)
            if gap <= MODEL_ACCURACY * max(minimum.predicted_decrease, state.model_tolerance):
                return minimum
            tolerance = MODEL_ACCURACY * max(minimum.predicted_decrease, 10 * state.max_gap)
            if is_feasible and barrier.complementarity <= tolerance:
                # Far from the optimum, the step need not be a dual point.
                if minimum.predicted_decrease > tuning.FINAL_STEP_FACTOR * state.max_gap:
                    return minimum
                refinement_count += 1
                if refinement_count > MAX_REFINEMENTS:
                    break
        return best

    @staticmethod
    def _compute_right_side(
        barrier: Barrier, point: Array, gradient: Array, targets: Array
    ) -> Array:
        changes = barrier.compute_changes(point, np.zeros(len(point)), targets)[1]
        return -gradient - barrier.compute_slopes(barrier.multipliers + changes)

    def _choose_targets(
        self,
        barrier: Barrier,
        system: BlockSystem,
        point: Array,
        gradient: Array,
        tolerance: float,
        rounding: Array,
    ) -> Array:
        """Return the intended change of each slack times its multiplier, by Mehrotra's rule."""
        products = barrier.slacks * barrier.multipliers
        if not barrier.count:
            return products
        vector = self._compute_right_side(barrier, point, gradient, -products)
        if system.is_complete:
            step = system.apply_preconditioner(vector)
        else:
            step = system.solve(vector, self.residual_norm, rounding).step
        slack_changes, multiplier_changes = barrier.compute_changes(point, step, -products)
        length = barrier.find_step_length(slack_changes, multiplier_changes)
        slacks = barrier.slacks + length * slack_changes
        predicted = dot(slacks, barrier.multipliers + length * multiplier_changes)
        total = barrier.complementarity
        target = max(
            min((predicted / total) ** 3, MAX_CENTRING) * total, MODEL_ACCURACY * tolerance
        )
        return target / barrier.count - products - length**2 * slack_changes * multiplier_changes

    def _create_minimum(self, direction: Array, product: Array) -> ModelMinimum:
        """Move each parameter that one proximal step would put on a kink or a bound onto it."""
        state = self.state
        penalty = self.problem.penalty
        end = state.point + direction
        energy = dot(direction, product + penalty.curvatures * direction)
        decrease = -dot(direction, self.gradient) - energy / 2
        if not penalty.is_smooth:
            decrease -= penalty.compute_l1_change(state.point, end)
            slopes = self.gradient + product + penalty.curvatures * direction
            curvatures = self.diagonal + penalty.curvatures + 1e-290
            scaled_targets = curvatures * end - slopes
            scaled_targets -= np.clip(scaled_targets, -penalty.thresholds, penalty.thresholds)
            proximal = scaled_targets / curvatures
            clipped = penalty.clip_to_bounds(proximal)
            is_inactive = (clipped != proximal) | ((scaled_targets == 0) & (penalty.thresholds > 0))
            end = np.where(is_inactive & self.is_variable, clipped, penalty.clip_to_bounds(end))
        return ModelMinimum(end, direction, product, max(decrease, 0), max(energy, 0))

    def _compute_model_gap(self, minimum: ModelMinimum) -> float:
        """Estimate the gap that the certificate would have if the model were the objective."""
        slopes = np.where(self.is_variable, self.loss_gradient + minimum.product, 0)
        rounding = GRADIENT_ROUNDING * self.residual_norm
        scale, gap = compute_penalty_gap(
            minimum.end, slopes, self.column_norms, rounding, self.problem.penalty
        )
        moves = minimum.end - (self.state.point + minimum.direction)
        return gap + (1 - scale) ** 2 * self.state.value + dot(self.diagonal * moves, moves)
