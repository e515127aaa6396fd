"""Firth's method: the loss less ½ log det H, whose minimum is finite even on separated data.

Its gradient adds Σ hᵢ (pᵢ − ½) xᵢ to the loss's, where hᵢ is a row's leverage. That stays accurate
on nearly dependent columns, where the determinant does not. The line search therefore integrates
the objective's change from the gradients, and the determinant is never computed.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ..backends.contract import PROBABILITY, Array, Model, Rows
from ..backends.routes import get_backend
from ..data.dataset import Dataset
from ..model.linear import LinearModel, map_rows
from ..tuning import SLAB_VALUES
from .certificate import Certificate
from .factor import Factor, factorise_hessian
from .lbfgs import LbfgsHistory
from .line_search import Line
from .loops import dot
from .minimize import minimize
from .problem import Problem
from .solver import solve
from .state import NEGLIGIBLE_DECREASE, Outcome, SolverOptions, SolverState
from .step_solver import Step, StepSolver

# One step changes a score by at most this much, so that the row keeps some curvature.
MAX_SCORE_CHANGE = 4.0
# A row's score can change by much only if its leverage is large, and then so is the decrement.
MIN_LIMITED_DECREMENT = 1e-3
# A step that has to be shortened to this fraction has not helped.
MIN_STEP_FRACTION = 1e-6
# At this decrement the point is 1e-5 standard errors from the optimum, before its last step.
FINAL_DECREMENT = 1e-10
# With more rows for each parameter the data is seldom separated, so the likelihood has a maximum.
MIN_START_ROWS_PER_PARAMETER = 50
# That maximum is a start if it takes at most this many iterations.
MAX_START_ITERATIONS = 12


def _sum_adjustments(data: Dataset, model: LinearModel, inverse_root: LinearModel) -> Array:
    """Return Σ hᵢ (pᵢ − ½) xᵢ. The rows of `inverse_root` are the columns of a root of H⁻¹."""
    backend = get_backend("auto")
    has_intercept = model.intercept is not None
    whitening = Model(inverse_root.coef, inverse_root.intercept, False)
    total = np.zeros(data.X.shape[1] + has_intercept)
    for slab in data.iterate_slabs(max(256, SLAB_VALUES // len(inverse_root.coef))):
        scores = map_rows(slab, model, "compute_linear_predictor", "auto")
        whitened_rows = backend.compute_linear_predictor(Rows(slab.X), whitening)
        factors = np.einsum("ij,ij->i", whitened_rows, whitened_rows)
        factors *= model.family.compute_curvatures(backend, scores, slab.weights)
        factors *= backend.apply_link(PROBABILITY, False, scores).values - 0.5
        total += backend.rmatvec(slab.X, factors, has_intercept)
    return total


def compute_adjusted_gradient(
    problem: Problem, point: Array, gradient: Array, factor: Factor
) -> Array:
    """Return Firth's gradient at `point`, from the loss's `gradient` and its Hessian's `factor`."""
    layout = problem.layout
    inverse_root = factor.compute_inverse_root()
    if not inverse_root.size:
        return gradient
    stack = layout.to_stacked_model(np.ascontiguousarray(inverse_root.T))
    adjustment = problem.data.sum_blocks(_sum_adjustments, layout.to_model(point), stack)
    return gradient + layout.flatten_gradient(adjustment)


class FirthStep(StepSolver):
    """Fisher scoring with L-BFGS corrections.

    It makes `state.gradient` the adjusted gradient. `state.value` remains the loss alone.
    """

    def __init__(self, state: SolverState) -> None:
        self.history = LbfgsHistory()
        self.evaluated_point = state.point  # `loss` and `factor` belong to this point.
        self.loss = state.value
        self.factor = factorise_hessian(state.problem, state.point)
        state.gradient = compute_adjusted_gradient(
            state.problem, state.point, state.gradient, self.factor
        )

    def can_continue(self, state: SolverState) -> bool:
        return True

    @staticmethod
    def _is_negligible(state: SolverState, decrement: float) -> bool:
        negligible_loss = NEGLIGIBLE_DECREASE * state.problem.null_loss
        return decrement <= max(state.negligible_decrease, negligible_loss)

    def compute_step(self, state: SolverState) -> Step:
        decrement = dot(state.gradient, self.factor.solve(state.gradient))
        has_stalled = decrement >= state.previous_gap_estimate and self._is_negligible(
            state, decrement
        )
        is_near = has_stalled or decrement <= max(FINAL_DECREMENT, state.target_gap / 10)
        direction = self.history.compute_direction(state.gradient, self.factor.solve)
        return Step(direction, decrement, is_exact=False, is_near_optimum=is_near)

    def compute_certificates(self, state: SolverState, step: Step) -> Iterable[Certificate]:
        return ()  # The objective is not convex, so it has no duality gap.

    def try_finish_by_estimate(self, state: SolverState, step: Step) -> bool:
        state.point = state.point + step.direction
        state.outcome = Outcome.CONVERGED
        return True

    def create_line(self, state: SolverState, step: Step) -> Line:
        self.max_length = 1.0
        if step.estimated_gap > MIN_LIMITED_DECREMENT:
            move = state.problem.measure_largest_move(
                state.point, step.direction, MAX_SCORE_CHANGE, 1e-9 * step.estimated_gap
            )
            self.max_length = MAX_SCORE_CHANGE / max(move, MAX_SCORE_CHANGE)
        descent = -dot(state.gradient, step.direction)
        return Line(
            step.direction, descent, self.max_length, evaluate=partial(self._evaluate_trial, state)
        )

    def _evaluate_trial(self, state: SolverState, point: Array) -> tuple[float, Array]:
        """Return `state.value` plus the trapezoid rule's change, and the gradient."""
        problem = state.problem
        self.evaluated_point = point
        self.loss, gradient = problem.evaluate_objective(point)
        self.factor = factorise_hessian(problem, point)
        gradient = compute_adjusted_gradient(problem, point, gradient, self.factor)
        return state.value + dot(state.gradient + gradient, point - state.point) / 2, gradient

    def update_model(self, state: SolverState, step: Step) -> None:
        has_moved = state.step_length > MIN_STEP_FRACTION * self.max_length
        if not (has_moved or self._is_negligible(state, step.estimated_gap)):
            state.outcome = Outcome.STALLED
        if state.point is not self.evaluated_point:
            self._evaluate_trial(state, state.point)
        state.value = self.loss
        state.rounding_error = self.factor.estimate_rounding_error(state.point)
        self.history.add_curvature_pair(
            state.point - state.previous_point, state.gradient - state.previous_gradient
        )


def _choose_start(problem: Problem) -> Array:
    """On large data, the maximum of the likelihood is close to the optimum, and far cheaper."""
    if problem.data.row_count > MIN_START_ROWS_PER_PARAMETER * problem.size:
        tol = 1e-2 / problem.total_weight  # This is about a tenth of a standard error.
        options = SolverOptions(
            tol, MAX_START_ITERATIONS, refines_beyond_tol=False, is_initial_fit=True
        )
        state = solve(problem, None, options)
        if state.outcome is Outcome.CONVERGED:
            return state.point
    return problem.get_null_point()


def solve_firth(problem: Problem, options: SolverOptions) -> SolverState:
    """Fit the unpenalised binary `problem` by Firth's method. The result's value is the loss."""
    state = SolverState(problem, _choose_start(problem), replace(options, detects_separation=False))
    state.gap = math.nan
    minimize(state, FirthStep(state))
    return state
