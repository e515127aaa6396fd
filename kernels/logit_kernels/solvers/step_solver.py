"""The interface between the solver's one loop and the methods that compute its steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from ..backends.contract import Array
from ..tuning import MAX_RETAINED_MATRIX_SIZE
from .certificate import Certificate
from .line_search import Line
from .state import SolverState

# After this many failed certificates, a fast method leaves the fit to the interior-point method.
MAX_FAILED_CERTIFICATES = 3
# It does the same after this many steps that the line search had to shorten severely.
MAX_OVERSHOOTS = 35
# With many parameters the interior-point method is far slower, so this higher limit applies.
MAX_LARGE_PROBLEM_OVERSHOOTS = 90
# An estimated gap that keeps this fraction of its last value has reached its rounding error.
STALLED_RATE = 0.8


class Step(NamedTuple):
    """The minimum of a quadratic model of the objective, at `state.point + direction`."""

    direction: Array
    # This is the squared Newton decrement gᵀH⁻¹g, twice the decrease that the model predicts.
    estimated_gap: float
    # An exact step solves a model whose Hessian is that of all the rows at the current point.
    is_exact: bool
    # If this is true, the loop computes the step's certificates.
    is_near_optimum: bool


class StepSolver(ABC):
    """One method. `minimize.minimize` calls the four abstract methods in this order."""

    is_exhausted = False  # A step solver sets this when another should continue the fit.

    def can_continue(self, state: SolverState) -> bool:
        is_large = state.problem.size > MAX_RETAINED_MATRIX_SIZE
        return (
            not self.is_exhausted
            and state.failed_certificate_count < MAX_FAILED_CERTIFICATES
            and state.overshoot_count
            < (MAX_LARGE_PROBLEM_OVERSHOOTS if is_large else MAX_OVERSHOOTS)
        )

    @abstractmethod
    def compute_step(self, state: SolverState) -> Step:
        """Minimize the model at `state.point`."""

    @abstractmethod
    def compute_certificates(self, state: SolverState, step: Step) -> Iterable[Certificate]:
        """Yield bounds on the gap, for a step that `is_near_optimum`. One that passes suffices."""

    @abstractmethod
    def create_line(self, state: SolverState, step: Step) -> Line:
        """Return the line to search, since the fit has not ended."""

    @abstractmethod
    def update_model(self, state: SolverState, step: Step) -> None:
        """Prepare the next iteration. `state` has the line search's result."""

    def try_finish_by_estimate(self, state: SolverState, step: Step) -> bool:
        """End a fit that can have no certificate, and return whether it has ended."""
        return False


def is_near_optimum(state: SolverState, estimated_gap: float, previous_estimate: float) -> bool:
    """Return whether `estimated_gap` has reached the target, or has stalled where it would pass."""
    if estimated_gap <= state.target_gap:
        return True
    return STALLED_RATE * previous_estimate <= estimated_gap <= state.max_gap
