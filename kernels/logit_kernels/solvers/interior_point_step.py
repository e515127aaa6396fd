"""The strongest step solver, for any penalty. It continues a fit that a faster one cannot certify.

It is proximal Newton on the exact Hessian, with each model minimized by model_solver.py.
"""

import math
from collections.abc import Iterator

import numpy as np

from .. import tuning
from .certificate import Certificate
from .convergence import detect_separation
from .factor import estimate_rounding_error
from .line_search import Line
from .loops import dot
from .loss_hessian import LossHessian
from .model_solver import InteriorPointSolver
from .pairs import remove_shrinking_pairs
from .problem import Problem
from .state import NEGLIGIBLE_DECREASE, Outcome, SolverState
from .step_limit import limit_step_length
from .step_solver import Step, StepSolver, is_near_optimum

# The fit has stalled after so many iterations that lower neither the objective nor the estimate.
MAX_STALLED_ITERATIONS = 5
# A pair counts as in its tail if a step would remove this fraction of its probability.
TAIL_FRACTION = 0.999
# Removing such pairs can expose others, or let a removed one return. After so many rounds, the step
# is taken as it is.
MAX_TAIL_ROUNDS = 6
# Without a certificate, the decrement counts only if its step changes no score by more than this.
SAFE_MOVE = 0.5
# A step that moves only outliers changes the scores of typical rows by less than this.
OUTLIER_MOVE = 1e-3


class InteriorPointStep(StepSolver):
    """It takes ordinary steps, each of which may be followed by one *tail-free* step.

    An outlier in its tail has most of its column's curvature, so Newton's step moves it by only 1,
    and leaves it a negative dual probability. A tail-free step is that of `reduced_problem`, which
    lacks such pairs (see pairs.py), so that the other rows decide it.
    """

    def __init__(self, state: SolverState) -> None:
        self.model_solver = InteriorPointSolver(state)
        self.reduced_problem: Problem | None = None  # It is set for a tail-free step.
        self.is_estimate_small = False
        self.has_model_grown = False
        self.min_value = state.value
        self.min_estimate = math.inf
        self.stalled_count = 0

    def can_continue(self, state: SolverState) -> bool:
        return True  # No other method follows, so `update_model` ends a fit that has stalled.

    def compute_step(self, state: SolverState) -> Step:
        if self.reduced_problem is not None:
            return self._compute_tail_free_step(state, self.reduced_problem)
        solver = self.model_solver
        growth_count = solver.growth_count
        self.minimum = solver.minimize_model()
        self.has_model_grown = solver.growth_count > growth_count
        state.rounding_error = estimate_rounding_error(state.point, solver.hessian.column_norms)
        estimated_gap = 2 * self.minimum.predicted_decrease
        self.is_estimate_small = (
            is_near_optimum(state, estimated_gap, state.previous_gap_estimate)
            or estimated_gap <= state.model_tolerance
            or (
                self.stalled_count > 0 and estimated_gap <= tuning.FINAL_STEP_FACTOR * state.max_gap
            )
        )
        is_exact = not solver.damping
        direction = self.minimum.end - state.point
        return Step(direction, estimated_gap, is_exact, is_exact and self.is_estimate_small)

    def _compute_tail_free_step(self, state: SolverState, problem: Problem) -> Step:
        """The step keeps the last estimated gap, because that of `problem` is not the fit's."""
        is_near = False
        steps = [self.minimum.direction]
        for _ in range(MAX_TAIL_ROUNDS):
            self.minimum = self.model_solver.minimize_model(problem)
            steps.append(self.minimum.direction)
            smaller = remove_shrinking_pairs(
                state.problem, state.point, steps, TAIL_FRACTION, can_restore=True
            )
            if smaller is None:
                is_near = self.minimum.predicted_decrease <= state.max_gap
                break
            self.reduced_problem = problem = smaller
        return Step(self.minimum.end - state.point, state.previous_gap_estimate, False, is_near)

    def compute_certificates(self, state: SolverState, step: Step) -> Iterator[Certificate]:
        # Rounding the step can move an extreme outlier far. Its dual point certifies its start.
        for end in (self.minimum.end, state.point):
            dual = self.model_solver.create_dual_point(self.minimum._replace(end=end))
            certificate = dual.compute_certificate(state.max_gap)
            if self.reduced_problem is not None:
                # Removing pairs lowers the optimum, so the gap can lack only their loss.
                value = state.problem.evaluate_objective(end)[0]
                removed_loss = value - self.reduced_problem.evaluate_objective(end)[0]
                gap = certificate.gap + max(removed_loss, 0)
                certificate = Certificate(end, gap, certificate.value)
            yield certificate

    def try_finish_by_estimate(self, state: SolverState, step: Step) -> bool:
        """Use Newton's decrement if the unpenalised block is too large for a certificate.

        The decrement estimates the gap only if the step leaves the rows their curvature. If it has
        vanished and the step still moves scores, the data is taken to be separated.
        """
        problem, decrement = state.problem, step.estimated_gap
        if problem.is_certifiable or not step.is_exact or self.has_model_grown:
            return False
        if decrement > max(state.target_gap / 100, state.negligible_decrease):
            return False
        move = problem.measure_largest_move(
            state.point, step.direction, SAFE_MOVE, 1e-9 * decrement
        )
        if move <= SAFE_MOVE:
            state.point = problem.penalty.clip_to_bounds(state.point + step.direction)
            state.outcome = Outcome.CONVERGED
            state.gap = math.nan
            return True
        if decrement > NEGLIGIBLE_DECREASE * problem.null_loss:
            return False
        typical_moves = (
            np.abs(problem.layout.get_coef(step.direction)) * problem.data.typical_magnitudes
        )
        if typical_moves.sum() <= OUTLIER_MOVE:
            return False
        state.outcome = Outcome.SEPARATED
        return True

    def create_line(self, state: SolverState, step: Step) -> Line:
        problem, end = state.problem, self.minimum.end
        l1_change = problem.penalty.compute_l1_change(state.point, end)
        # Rounding error can hide the slope, but not the curvature that it must exceed.
        descent = max(-dot(state.gradient, step.direction) - l1_change, self.minimum.energy)
        max_length = limit_step_length(
            LossHessian(problem, state.point), state.point, step.direction
        )
        return Line(step.direction, descent, max_length, end)

    def update_model(self, state: SolverState, step: Step) -> None:
        self.reduced_problem = None
        if step.is_exact and state.separation is None and step.estimated_gap <= state.max_gap:
            self.reduced_problem = remove_shrinking_pairs(
                state.problem, state.previous_point, [self.minimum.direction], TAIL_FRACTION
            )
        if self.reduced_problem is None:
            self.model_solver.update_damping(self.is_estimate_small)
            self._update_stalled_count(state, step.estimated_gap)

    def _update_stalled_count(self, state: SolverState, estimated_gap: float) -> None:
        """Count the iterations since the last progress, and end the fit after too many."""
        if state.value < self.min_value - state.negligible_decrease or self.has_model_grown:
            self.min_value = state.value
            self.min_estimate = math.inf
        if estimated_gap < self.min_estimate / 2:
            self.min_estimate = estimated_gap
            self.stalled_count = 0
        else:
            self.stalled_count += 1
        if self.stalled_count >= MAX_STALLED_ITERATIONS:
            detect_separation(state)
            state.outcome = Outcome.STALLED if state.separation is None else Outcome.SEPARATED
