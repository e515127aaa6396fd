"""The policy that decides when a Hessian from an earlier point is computed again."""

from ..tuning import CHEAP_HESSIAN_STEPS, FAST_RATE, STAGNANT_RATE, STAGNANT_STEPS
from .state import SolverState


def should_refresh_hessian(
    state: SolverState,
    step_count: int,
    relative_cost: float,
    is_far: bool,
    rate: float,
    fast_rate: float = FAST_RATE,
) -> bool:
    """Return whether a new Hessian is likely to save more than it costs.

    The Hessian has served `step_count` steps, and a new one costs as much as `relative_cost` steps.
    `is_far` says that the last step changed the curvature by more than the method's other errors.
    `rate` is the latest ratio of two successive estimated gaps. Up to `fast_rate`, a new Hessian
    would not converge any faster.
    """
    if state.has_overshot or (is_far and relative_cost < CHEAP_HESSIAN_STEPS):
        return True
    # Slow steps are tolerated until they have cost half as much as a Hessian.
    is_slow = rate > fast_rate and step_count >= relative_cost / 2
    return is_slow or (rate > STAGNANT_RATE and step_count >= STAGNANT_STEPS)
