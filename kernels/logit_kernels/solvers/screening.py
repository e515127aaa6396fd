"""Fitting a segment of an L1 path on only the columns that are likely to be nonzero.

The gradient's trend along the path predicts those columns. After the segment is fitted, one pass
extends all its certificates to all the columns, as BASIL (Qian and others, 2020) does with the KKT
conditions. See `certificate.compute_slope_radius`. The first fit that fails this check is
discarded with those after it, and the columns that it missed join the next attempt.

A *strength* is 1 / C, the factor on the penalty of the problem at C = 1.
"""

import math
from typing import NamedTuple

import numpy as np

from .. import tuning
from ..backends.contract import RESIDUAL, Array
from ..backends.routes import get_backend
from . import blocks
from .certificate import compute_slacks, compute_slope_radius
from .problem import Problem
from .state import FitResult

# A column is selected if its slope may reach this fraction of its L1 threshold.
NEAR_THRESHOLD = 0.85
# A trend is extrapolated over at most this multiple of its own length in log C.
MAX_EXTRAPOLATION = 2
# Fewer fits span too short an interval for a trend, so the previous trend's start is kept.
MIN_TREND_FIT_COUNT = 4
# A selection that covers the likely columns is reused, unless it costs this many times as much.
MAX_SELECTION_COST_RATIO = 2


class TrendPoint(NamedTuple):
    """`gradient` is that of the loss, in all the parameters, at the optimum for `strength`."""

    strength: float
    gradient: Array


def should_screen(problem: Problem) -> bool:
    """Return whether screening can save time, and a segment's scores need little memory."""
    data = problem.data
    score_count = tuning.SEGMENT_LENGTH * data.row_count * problem.layout.output_count
    max_score_count = max(data.local_design.entry_count // 8, 8 * tuning.SLAB_VALUES)
    is_expensive = (
        data.column_count > 2 * tuning.MIN_WORKING_SET
        or data.costs.pass_ns > tuning.MIN_SCREENED_PASS_NS
    )
    return problem.penalty.l1 > 0 and score_count <= max_score_count and is_expensive


class Screen:
    """Selects the columns for each segment of a path. `unit_problem` has C = 1.

    `subproblem` is `unit_problem` on the columns in the mask `is_selected`, and `indices` locates
    its parameters in `unit_problem`.
    """

    def __init__(self, unit_problem: Problem) -> None:
        self.unit_problem = unit_problem
        self.layout = unit_problem.layout
        self.subproblem = unit_problem
        self.indices = np.arange(unit_problem.size)
        self.is_selected = np.zeros(self.layout.column_count, bool)
        self.is_missed = np.zeros(self.layout.column_count, bool)
        self.last_point = unit_problem.get_null_point()
        self.median_gap = 0.0
        null_gradient = unit_problem.evaluate_start(self.last_point)[1]
        self.trend_start = self.trend_end = TrendPoint(math.inf, null_gradient)

    def choose_problem(self, first_strength: float, last_strength: float) -> Problem:
        """Return the subproblem for the segment between two strengths."""
        data = self.unit_problem.data
        is_likely = self._find_likely_columns(first_strength, last_strength)
        cost_fraction = data.estimate_cost_fraction(is_likely)
        if cost_fraction > tuning.MAX_SCREENED_FRACTION:
            is_likely[:] = True
        lacks_columns = (is_likely & ~self.is_selected).any()
        max_cost_fraction = MAX_SELECTION_COST_RATIO * cost_fraction
        if lacks_columns or data.estimate_cost_fraction(self.is_selected) > max_cost_fraction:
            columns = np.flatnonzero(is_likely)
            self.is_selected = is_likely
            self.indices = self.layout.get_indices(columns)
            self.subproblem = (
                self.unit_problem if is_likely.all() else self.unit_problem.select_columns(columns)
            )
        return self.subproblem

    def _find_likely_columns(self, first_strength: float, last_strength: float) -> Array:
        """Return a mask of the columns that are near their threshold at either end of a segment."""
        first_slacks = self._compute_column_slacks(
            self.last_point, self.trend_end.gradient, NEAR_THRESHOLD * first_strength
        )
        last_slacks = self._compute_column_slacks(
            self.last_point, self._predict_gradient(last_strength), NEAR_THRESHOLD * last_strength
        )
        slacks = np.minimum(last_slacks, first_slacks)[0]
        # The smallest slack always passes, so that the subproblem has a column.
        max_slack = max(slacks.min(), compute_slope_radius(self.median_gap))
        return (slacks <= max_slack) | self.is_missed

    def _predict_gradient(self, strength: float) -> Array:
        """Extrapolate the gradient over the strength, linearly in log C."""
        start, end = self.trend_start, self.trend_end
        if not math.inf > start.strength > end.strength:
            return end.gradient
        distance = math.log(end.strength / strength) / math.log(start.strength / end.strength)
        relative_gradient = end.gradient / end.strength
        change = relative_gradient - start.gradient / start.strength
        return strength * (relative_gradient + min(distance, MAX_EXTRAPOLATION) * change)

    def _compute_column_slacks(self, points: Array, gradients: Array, *strengths: float) -> Array:
        """Return each column's smallest slack over the outputs, with a row for each point."""
        slacks = compute_slacks(self.unit_problem, points, gradients, *strengths)
        if self.layout.output_count > 1:
            slacks = slacks.reshape(len(strengths), self.layout.output_count, -1).min(axis=1)
        return slacks[:, : self.layout.column_count]

    def _compute_full_gradients(self, subproblem_points: Array) -> Array:
        """Return the loss's gradient in all the parameters at each of `subproblem_points`.

        The scores need only the selected columns, so only the second product reads all of X.
        """
        backend = get_backend("auto")
        layout = self.layout
        dataset = self.unit_problem.data.fastest_dataset
        point_count = len(subproblem_points)
        stack = self.subproblem.layout.to_stacked_model(subproblem_points)
        scores = blocks.compute_stacked_scores(self.subproblem.data.fastest_dataset, stack)
        # The link treats each combination of a row and a point as a row of its own.
        scores = scores.reshape(-1, *layout.family.shape)
        y, weights, offset = (
            None if values is None else values.repeat(point_count, axis=0)
            for values in (dataset.y, dataset.weights, dataset.offset)
        )
        if offset is not None:
            scores += offset
        layout.family.apply_link(backend, RESIDUAL, scores, y=y, weights=weights, out=scores)
        residuals = scores.reshape(len(dataset.y), -1)
        products = backend.rmatvec(dataset.X, residuals, layout.fit_intercept)
        return layout.flatten_gradient(products).reshape(point_count, -1)

    def extend_fits(self, strengths: Array, fits: list[FitResult]) -> list[FitResult]:
        """Return the subproblem's `fits` in all the parameters, before the first that fails."""
        subproblem_points = np.array([fit.point for fit in fits])
        points = np.zeros((len(fits), self.unit_problem.size))
        points[:, self.indices] = subproblem_points
        gradients = self._compute_full_gradients(subproblem_points)
        # A fit without a useful certificate is checked against the KKT conditions alone.
        gaps = [fit.gap if fit.gap < fit.value else 0 for fit in fits]
        radii = np.array([[compute_slope_radius(gap)] for gap in gaps])
        slacks = self._compute_column_slacks(points, gradients, *strengths.tolist())
        is_violated = (slacks < radii) & ~self.is_selected
        has_failed = is_violated.any(axis=1)
        valid_count = int(has_failed.argmax()) if has_failed.any() else len(fits)
        if valid_count == 0:
            # The missed columns accumulate, so that two selections cannot alternate forever.
            self.is_missed |= np.any(is_violated, axis=0)
            return []

        self.is_missed = np.any(is_violated, axis=0)
        last_index = valid_count - 1
        if valid_count >= MIN_TREND_FIT_COUNT:
            self.trend_start = TrendPoint(float(strengths[0]), gradients[0])
        self.trend_end = TrendPoint(float(strengths[last_index]), gradients[last_index])
        self.last_point = points[last_index]
        self.median_gap = sorted(gaps)[len(gaps) // 2]
        # A fit's separation is dropped, because it is in the subproblem's parameters.
        return [
            fit._replace(point=point, separation=None)
            for point, fit in zip(points[:valid_count], fits, strict=False)
        ]
