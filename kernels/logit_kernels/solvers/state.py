"""A fit's options, its state while it runs, and its result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ..backends.contract import Array
from .certificate import DualPoint
from .loss_hessian import LossHessian
from .problem import Problem
from .separation import Separation

# A small problem iterates until its estimated relative gap is this small, since that costs little.
FULL_PRECISION = 1e-15
# A smaller relative gap is within the rounding error of the certificate's own sums.
MIN_TOL = 1e-12
# Without a penalty, the gap is half the squared distance from the optimum in standard errors. It
# is held to this multiple of `tol`, which is 0.01 standard errors by default.
INFERENCE_GAP = 50
# A decrease below this fraction of the objective is too close to its rounding error to measure.
NEGLIGIBLE_DECREASE = 1e-11
# If backtracking or the step limit allows only a shorter multiple of a step, its model was far off.
OVERSHOOT_LENGTH = 0.2


class Outcome(Enum):
    UNFINISHED = "unfinished"  # In a result: `max_iter` was reached, or a start failed.
    CONVERGED = "converged"
    SEPARATED = "separated"
    STALLED = "stalled"
    STOPPED = "stopped by a callback"


@dataclass
class SolverOptions:
    tol: float
    max_iter: int
    verbose: int = 0
    refines_beyond_tol: bool = True  # If so, small and unpenalised problems iterate beyond `tol`.
    should_stop: Callable[[SolverState], bool] | None = None  # It is called before each iteration.
    # If so, the result only starts another fit, so a failure is final.
    is_initial_fit: bool = False
    # This is False if the separated rows have already been removed.
    detects_separation: bool = True


class FitResult(NamedTuple):
    """`gap` bounds `value` less the optimum. It is NaN where there can be no certificate."""

    point: Array
    outcome: Outcome
    iteration_count: int
    value: float
    gap: float
    separation: Separation | None = None

    @property
    def relative_gap(self) -> float:
        """The objective is not negative, so this is at most 1."""
        return 1.0 if self.gap > self.value else self.gap / (self.value or 1)


class SolverState:
    """Everything about a running fit that outlasts one step solver."""

    def __init__(self, problem: Problem, point: Array, options: SolverOptions) -> None:
        self.problem = problem
        self.options = options
        self.point = point
        self.value, self.gradient = problem.evaluate_start(point)
        self.outcome = Outcome.UNFINISHED
        self.gap = math.inf  # This bounds `value` less the optimum, once the fit has ended.
        self.iteration_count = 0

        refines_beyond_tol = options.refines_beyond_tol
        self.tol = max(
            0 if refines_beyond_tol and problem.is_small else options.tol, FULL_PRECISION
        )
        is_for_inference = (
            refines_beyond_tol and problem.penalty.is_zero and problem.penalty.is_smooth
        )
        self.inference_gap = INFERENCE_GAP * options.tol if is_for_inference else math.inf
        # This is the objective's rounding error, where nearly dependent columns make that large.
        self.rounding_error = 0.0

        # The line search sets these two to the point and the gradient from which it starts.
        self.previous_point = point
        self.previous_gradient = self.gradient
        self.previous_gap_estimate = math.inf
        self.step_length = 1.0  # This is the last length to meet Armijo's condition, or 0.
        self.overshoot_count = 0
        self.failed_certificate_count = 0

        self.separation: Separation | None = None
        self.is_separation_known = not (
            options.detects_separation and problem.has_unpenalised_columns
        )

    def to_result(self) -> FitResult:
        return FitResult(
            self.point, self.outcome, self.iteration_count, self.value, self.gap, self.separation
        )

    def move_if_better(self, point: Array | None) -> None:
        """Move to `point`, if it is given and has a lower objective."""
        if point is not None:
            value, gradient = self.problem.evaluate_objective(point)
            if value < self.value:
                self.point, self.value, self.gradient = point, value, gradient

    @property
    def is_running(self) -> bool:
        return self.outcome is Outcome.UNFINISHED and self.iteration_count < self.options.max_iter

    @property
    def has_moved(self) -> bool:
        return self.step_length > 0

    @property
    def has_overshot(self) -> bool:
        return 0 < self.step_length < OVERSHOOT_LENGTH

    @property
    def target_gap(self) -> float:
        """The estimated gap at which a step solver asks for the certificate."""
        return min(self.tol * self.value, max(self.inference_gap, FULL_PRECISION * self.value))

    @property
    def max_gap(self) -> float:
        """The largest certified gap that ends the fit."""
        gap = min(self.options.tol * self.value, self.inference_gap)
        return max(gap, MIN_TOL * self.value)

    @property
    def model_tolerance(self) -> float:
        """`target_gap`, raised to the smallest gap that the certificate can resolve."""
        return max(self.target_gap, MIN_TOL * self.value)

    @property
    def negligible_decrease(self) -> float:
        """A decrease too small for the line search to measure."""
        rounding_decrease = self.rounding_error**2 / self.problem.total_weight
        return max(NEGLIGIBLE_DECREASE * self.value, rounding_decrease)

    def create_dual_point(self, hessian: LossHessian, end: Array) -> DualPoint:
        """Return the dual point of the step from the current point to `end`."""
        return DualPoint(self.problem, hessian, self.point, self.value, self.gradient, end)
