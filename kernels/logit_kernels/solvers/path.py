"""Fits along a sequence of penalties, each started by extrapolation from those before it.

The path is fitted in *segments* of consecutive penalties. Under L1, a segment may use only the
columns that are likely to be nonzero (screening.py). If the penalties are finely spaced, a
segment's fits may be computed together (batched_path.py).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .. import tuning
from ..backends.contract import Array
from .batched_path import can_batch, solve_batch
from .l1.proximal_step import ProximalStep
from .problem import Problem
from .screening import Screen, should_screen
from .solver import solve
from .state import FitResult, Outcome, SolverOptions

# Over a longer step in log C, the path is far from linear.
MAX_LINEAR_STEP = math.log(1.6)
# So many fits determine a linear extrapolation.
TREND_FIT_COUNT = 2


def extrapolate_start(
    problem: Problem, fits: Sequence[FitResult], Cs: Sequence[float], C: float, step_count: int
) -> Array | None:
    """Return a start for `C`, which is `step_count` steps after the `fits` at the last of `Cs`."""
    if len(fits) < TREND_FIT_COUNT or not math.isfinite(C):
        return fits[-1].point if fits else None
    last_point = fits[-1].point
    last_step = math.log(Cs[-1] / Cs[-2])
    distance = math.log(C / Cs[-1])
    is_near = 0 < distance <= step_count * min(MAX_LINEAR_STEP, 2 * last_step)
    if not is_near or fits[-1].outcome is not Outcome.CONVERGED:
        return last_point
    end = last_point + (last_point - fits[-2].point) * (distance / last_step)
    return problem.penalty.truncate_at_kinks(last_point, end)


class PathSolver:
    """Fits segments on one training set. `unit_problem` is its problem at C = 1."""

    def __init__(self, unit_problem: Problem, is_finely_spaced: bool) -> None:
        self.unit_problem = unit_problem
        self.proximal_step = ProximalStep(unit_problem)
        is_batched = is_finely_spaced and can_batch(unit_problem)
        self.max_batch_size = 2 * tuning.SEGMENT_LENGTH if is_batched else 1

    def solve_segment(
        self, recent_fits: list[FitResult], Cs: Sequence[float], index: int, options: SolverOptions
    ) -> list[FitResult]:
        """Return the fits at `Cs[index:]`. `recent_fits` are those just before `index`."""
        problem, fits = self.unit_problem, list(recent_fits)
        has_tried_batch = False
        while index < len(Cs):
            count = min(len(Cs) - index, self.max_batch_size)
            # If a batch from the null model has failed, single fits first establish the trend.
            needs_trend = has_tried_batch and len(fits) < TREND_FIT_COUNT
            if count >= tuning.MIN_BATCH_SIZE and not needs_trend:
                start = extrapolate_start(problem, fits, Cs[:index], Cs[index + count // 2], count)
                new_fits = solve_batch(
                    problem, 1 / np.array(Cs[index : index + count]), start, options
                )
                if fits and 2 * len(new_fits) < count:
                    self.max_batch_size = 2 ** int(math.log2(count - 1))
                has_tried_batch = True
            else:
                start = extrapolate_start(problem, fits, Cs[:index], Cs[index], 1)
                state = solve(
                    problem.scale_penalty(1 / Cs[index]), start, options, self.proximal_step
                )
                new_fits = [state.to_result()]
            fits += new_fits
            index += len(new_fits)
        return fits[len(recent_fits) :]

    def choose_segment_length(self, recent_fits: list[FitResult], is_screened: bool) -> int:
        if is_screened and not self.unit_problem.data.local_design.is_dense:
            return tuning.SPARSE_SEGMENT_LENGTH
        length = tuning.SEGMENT_LENGTH
        if recent_fits and recent_fits[-1].iteration_count <= tuning.LINEAR_PATH_ITERATIONS:
            length *= 2
        length = min(length, self.max_batch_size)
        return max(length, tuning.SEGMENT_LENGTH) if is_screened else length


def _is_finely_spaced(Cs: Sequence[float]) -> bool:
    """Return whether there are many `Cs`, whose mean step is at most half of MAX_LINEAR_STEP."""
    max_ratio = math.exp(min(100, MAX_LINEAR_STEP * len(Cs) / 2))
    return len(Cs) > tuning.SHORT_PATH_LENGTH and Cs[-1] <= Cs[0] * max_ratio < math.inf


def solve_path(
    unit_problem: Problem, Cs: Sequence[float], options: SolverOptions
) -> Iterator[list[FitResult]]:
    """Yield the fits a segment at a time. `unit_problem` has C = 1, and `Cs` must not decrease."""
    data = unit_problem.data
    is_finely_spaced = _is_finely_spaced(Cs)
    path_solver = PathSolver(unit_problem, is_finely_spaced)
    screen = None
    if is_finely_spaced and data.has_column_access:
        data.measure_column_max_abs(unit_problem.layout.centre)  # It saves each certificate a pass.
        if should_screen(unit_problem):
            screen = Screen(unit_problem)
    recent_fits: list[FitResult] = []
    index = 0
    while index < len(Cs):
        stop = index + path_solver.choose_segment_length(recent_fits, screen is not None)
        strengths = 1 / np.array(Cs[index:stop])
        problem = (
            unit_problem if screen is None else screen.choose_problem(strengths[0], strengths[-1])
        )
        if problem is not path_solver.unit_problem:
            path_solver = PathSolver(problem, is_finely_spaced)
        if screen is None or problem is unit_problem:
            data.pack_for_passes(tuning.PASSES_PER_PATH_FIT * (len(Cs) - index))
            fits = path_solver.solve_segment(recent_fits, Cs[:stop], index, options)
            if index >= len(Cs) // 3:
                screen = None  # The set of likely columns only grows from here.
        else:
            starts = [fit._replace(point=fit.point[screen.indices]) for fit in recent_fits]
            fits = path_solver.solve_segment(
                starts, Cs[:stop], index, replace(options, refines_beyond_tol=False)
            )
        if screen is not None:
            fits = screen.extend_fits(strengths, fits)
        recent_fits = [*recent_fits, *fits][-TREND_FIT_COUNT:]
        index += len(fits)
        if fits:
            yield fits
