"""Several nearby penalties fitted together, where a step costs mostly Python or one read of X.

The fits take chord steps with one Hessian, from the middle penalty, and share stacked passes. That
is speculative: there is no line search, and only the fits that pass the certificate are kept. The
caller gives all others to the solver's loop.
"""

import math

import numpy as np

from .. import tuning
from ..backends.contract import Array
from . import blocks
from .certificate import Certificate, DualPoint
from .l1.models import MatrixModel
from .l1.proximal_step import MIN_FORCING_TERM
from .problem import Problem
from .separation import find_separation
from .state import MIN_TOL, FitResult, Outcome, SolverOptions, SolverState

# Above this bound on the scores' drift from the Hessian's point, one stacked pass measures it.
MAX_UNMEASURED_DRIFT = 0.7


def can_batch(problem: Problem) -> bool:
    """Return whether the fits surely have optima, and whether sharing a Hessian is cheaper."""
    data = problem.data
    if problem.penalty.is_zero or not (data.has_column_access and data.class_weights.all()):
        return False
    step_ns = data.costs.pass_ns + tuning.STEP_NS
    return (
        tuning.BATCH_SOLVE_NS * problem.size**2 <= step_ns
        and data.costs.hessian_ns <= tuning.MAX_BATCH_HESSIAN_STEPS * step_ns
    )


class Batch:
    """The fits of `unit_problem` with its penalty times each of `strengths`.

    `state` is near the optimum of the middle one, and supplies the Hessian.
    """

    def __init__(self, unit_problem: Problem, strengths: Array, state: SolverState) -> None:
        self.unit_problem = unit_problem
        self.strengths = strengths
        self.tol = state.tol
        self.max_relative_gap = max(state.options.tol, MIN_TOL)
        self.model = MatrixModel(state, np.arange(unit_problem.layout.column_count))
        self.points = np.tile(state.point, (len(strengths), 1))
        self.predicted_decreases = [math.inf] * len(strengths)
        # At `measured_points`, no score is further than `drift` from that at the Hessian's point.
        self.measured_points = self.points.copy()
        self.drift = 0.0
        self.is_separated: dict[bytes, bool] = {}  # Its keys are masks of unpenalised parameters.

    def try_step(self, index: int, value: float, gradient: Array) -> bool:
        """Move `points[index]` by a chord step, and return whether it still converges fast."""
        penalty, quadratic = self.unit_problem.penalty, self.model.quadratic
        strength = self.strengths.item(index)
        target_gap = self.tol * value
        l1, l2 = penalty.l1 * strength, penalty.l2 * strength
        is_solved = quadratic.minimize(
            self.points[index], gradient, l1, l2, MIN_FORCING_TERM, target_gap / 2, True
        )
        decrease = abs(quadratic.predicted_decrease)
        max_decrease = max(
            target_gap / 100, tuning.MAX_BATCH_RATE * self.predicted_decreases[index]
        )
        self.predicted_decreases[index] = decrease
        return is_solved and decrease <= max_decrease

    def try_certify(
        self, index: int, starts: Array, value: float, gradient: Array
    ) -> Certificate | None:
        """Return the certificate of the step from `starts[index]`, or None if it does not pass."""
        if 2 * self.predicted_decreases[index] > self.tol * value:
            return None
        start = starts[index]
        problem = self.unit_problem.scale_penalty(self.strengths.item(index))
        dual = DualPoint(problem, self.model.hessian, start, value, gradient, self.points[index])
        drift = self._compute_drift_bound(index, starts)
        certificate = dual.compute_certificate(self.max_relative_gap * value, drift)
        if not certificate.is_within(self.max_relative_gap):
            return None
        if problem.has_unpenalised_columns and not certificate.proves_overlap:
            key = problem.is_unpenalised.tobytes()
            if key not in self.is_separated:
                self.is_separated[key] = find_separation(problem, start) is not None
            if self.is_separated[key]:
                return None
        return certificate

    def _compute_drift_bound(self, index: int, starts: Array) -> float:
        problem = self.unit_problem
        bound = self.drift + problem.compute_move_bound(starts[index] - self.measured_points[index])
        if self.drift or problem.family.curvature_decay * bound <= MAX_UNMEASURED_DRIFT:
            return bound
        changes = problem.layout.to_stacked_model(starts - self.model.hessian.anchor)
        self.measured_points = starts
        self.drift = problem.data.sum_blocks(blocks.compute_max_score, changes)
        return self.drift


def solve_batch(
    unit_problem: Problem, strengths: Array, start: Array | None, options: SolverOptions
) -> list[FitResult]:
    """Return the fits up to the first that fails. `start` is for the middle of `strengths`."""
    fit_count = len(strengths)
    middle_strength = strengths.item(fit_count // 2)
    start = unit_problem.get_null_point() if start is None else start
    state = SolverState(unit_problem.scale_penalty(middle_strength), start, options)
    batch = Batch(unit_problem, strengths, state)
    # All fits begin at one point, so their gradients differ only in the L2 term.
    values = np.full(fit_count, state.value)
    l2_gradient = unit_problem.penalty.curvatures * state.point
    gradients = state.gradient + (strengths - middle_strength)[:, None] * l2_gradient
    fits: dict[int, FitResult] = {}
    pending = list(range(fit_count))
    for iteration in range(1, min(options.max_iter, tuning.MAX_BATCH_ITERATIONS) + 1):
        if iteration > 1:
            values, gradients = unit_problem.evaluate_stack(
                batch.points[pending], strengths[pending]
            )
        starts = batch.points.copy()
        for index, value, gradient in zip(pending, values.tolist(), gradients, strict=True):
            if not batch.try_step(index, value, gradient):
                fit_count = index
                break
            # The first iteration has the middle penalty's value, so it can certify nothing.
            if iteration > 1 and (certificate := batch.try_certify(index, starts, value, gradient)):
                point = unit_problem.null_space.to_canonical_point(certificate.point)
                fits[index] = FitResult(
                    point, Outcome.CONVERGED, iteration, certificate.value, certificate.gap
                )
        pending = [index for index in range(fit_count) if index not in fits]
        if not pending:
            break
    return [fits[index] for index in range(min([fit_count, *pending]))]
