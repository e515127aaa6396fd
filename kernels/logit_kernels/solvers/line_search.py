"""The line search of every method: Armijo backtracking, then Wolfe's curvature condition."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..backends.contract import Array
from .loops import dot
from .state import SolverState

SUFFICIENT_DECREASE = 1e-4  # This is Armijo's constant.
CURVATURE_CONDITION = 0.9  # This is Wolfe's constant.
# After so many halvings, a step length has about exhausted float64's precision.
MAX_BACKTRACKS = 60
MAX_BISECTIONS = 50
# A backtracking step multiplies the length by a factor between these two.
MIN_BACKTRACKING_FACTOR = 0.1
MAX_BACKTRACKING_FACTOR = 0.5
# This is the objective's relative rounding error where the terms of the scores do not cancel.
OBJECTIVE_ROUNDING = 1e-14
# Where they do cancel, a change below this fraction of the objective may be rounding error too.
UNRESOLVED_CHANGE = 1e-7
# Such a step is judged by the slope at its end, which may be up to this fraction of `descent`.
MAX_END_SLOPE = 0.3
# In a tail the loss falls like exp(−z), and Newton's step moves z by only 1. A step is doubled, up
# to the first multiple, while the slope at its end keeps the second fraction of `descent`.
MAX_EXTENSION = 4.0
EXTENSION_SLOPE = 0.25


class Line(NamedTuple):
    """The points `state.point + length * direction`, for a length of at most `max_length`."""

    direction: Array
    descent: float  # This is minus the objective's slope along `direction`.
    max_length: float = math.inf
    end: Array | None = (
        None  # It replaces the point at length 1, to lie exactly on kinks and bounds.
    )
    evaluate: Callable[[Array], tuple[float, Array]] | None = None  # It replaces the objective.


class Trial(NamedTuple):
    point: Array
    value: float
    gradient: Array


def search_line(state: SolverState, line: Line) -> None:
    """Move `state` along `line`, and set its `step_length`, which is 0 after a failure."""
    length = min(1.0, line.max_length)
    rejected_length = None
    state.previous_point = state.point
    state.previous_gradient = state.gradient
    state.step_length = 0.0
    for _ in range(MAX_BACKTRACKS):
        trial = _evaluate_trial(state, line, length)
        predicted_decrease = length * line.descent
        decrease = state.value - trial.value
        noise = OBJECTIVE_ROUNDING * state.value
        if decrease >= SUFFICIENT_DECREASE * predicted_decrease - noise:
            break
        # Armijo's condition fails, but rounding error may be the cause.
        change = math.inf if math.isnan(decrease) else max(predicted_decrease, -decrease)
        if change <= noise + 4 * state.rounding_error:
            break
        if change < max(UNRESOLVED_CHANGE * state.value, 10 * state.rounding_error):
            if _has_slope_flattened(state, line, trial):
                break
            if predicted_decrease < noise:
                return
        # The next length is the minimum of the parabola that interpolates the two values.
        factor = predicted_decrease / (2 * (predicted_decrease - decrease))
        rejected_length = length
        if factor > MIN_BACKTRACKING_FACTOR:
            length *= min(factor, MAX_BACKTRACKING_FACTOR)
        else:  # The factor is NaN if the trial's value is.
            length *= MIN_BACKTRACKING_FACTOR
    else:
        return

    state.step_length = length
    if state.has_overshot:
        state.overshoot_count += 1
    if rejected_length is not None and line.descent > state.negligible_decrease:
        trial = _find_wolfe_point(state, line, length, rejected_length, trial)
    elif length == 1 and state.problem.penalty.is_smooth:
        trial = _extend_step(state, line, trial)
    state.point, state.value, state.gradient = trial


def _evaluate_trial(state: SolverState, line: Line, length: float) -> Trial:
    problem = state.problem
    if length == 1 and line.end is not None:
        point = line.end
    else:
        step = line.direction if length == 1 else length * line.direction
        point = problem.penalty.clip_to_bounds(state.point + step)
    value, gradient = (line.evaluate or problem.evaluate_objective)(point)
    return Trial(point, value, gradient)


def _compute_slope(state: SolverState, line: Line, point: Array, gradient: Array) -> float:
    l1_slope = state.problem.penalty.compute_l1_slope(point, line.direction)
    return dot(gradient, line.direction) + l1_slope


def _has_slope_flattened(state: SolverState, line: Line, trial: Trial) -> bool:
    """Return whether the slopes show a decrease, which they can only if no kink was crossed."""
    if not state.problem.penalty.is_smooth and (np.sign(trial.point) != np.sign(state.point)).any():
        return False
    start_slope = _compute_slope(state, line, state.point, state.gradient)
    end_slope = _compute_slope(state, line, trial.point, trial.gradient)
    return start_slope < end_slope < -MAX_END_SLOPE * start_slope


def _extend_step(state: SolverState, line: Line, best: Trial) -> Trial:
    """Double the full step `best` while the slope at its end is still steep."""
    length = 1.0
    while (
        2 * length <= min(line.max_length, MAX_EXTENSION)
        and dot(best.gradient, line.direction) < -EXTENSION_SLOPE / length * line.descent
        and line.descent > 100 * state.negligible_decrease
    ):
        length *= 2
        trial = _evaluate_trial(state, line, length)
        if not trial.value < best.value:
            break
        best = trial
    return best


def _find_wolfe_point(
    state: SolverState, line: Line, low_length: float, high_length: float, best: Trial
) -> Trial:
    """Bisect from `best`, at `low_length`, until Wolfe's curvature condition holds.

    An outlier's curvature is near zero until its margin nears 0. After a step that stopped short of
    there, the next one would overshoot again.
    """
    max_slope = CURVATURE_CONDITION * line.descent
    if _compute_slope(state, line, best.point, best.gradient) > -max_slope:
        return best
    for _ in range(MAX_BISECTIONS):
        length = (low_length + high_length) / 2
        trial = _evaluate_trial(state, line, length)
        slope = _compute_slope(state, line, trial.point, trial.gradient)
        if abs(slope) < max_slope and trial.value < best.value + state.rounding_error:
            return trial
        if trial.value < best.value:
            best = trial
        if slope < 0:
            low_length = length
        else:
            high_length = length
    return best
