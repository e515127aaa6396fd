"""The objective that the solver sees: the summed loss plus a penalty, at a flat point."""

import math
from functools import cached_property

import numpy as np

from .. import tuning
from ..backends.contract import Array
from ..model import hessian
from ..model.layout import ParameterLayout
from ..model.linear import sum_rows
from ..model.penalty import UNIFORM, ColumnTerms, Penalty
from . import blocks
from .loops import compute_max_weighted_sum, compute_trace, dot
from .null_space import NullSpace, create_null_space
from .training_set import TrainingSet

# This is the error of a centred slope, relative to the centre times the sum of the residuals.
CENTRING_ERROR = 2e-15
# A penalty of at most this strength for each unit of row weight is too weak to matter: it lets a
# separated row's probability fall to about this value.
NEGLIGIBLE_STRENGTH = 1e-12
# A class without rows gets this fraction of the weight, so that the null model is finite.
MIN_CLASS_FRACTION = 1e-16


def _zero_centring_errors(slopes: Array, centre: Array, residual_sum: float | Array) -> None:
    """Set to 0 the slopes that are only centring errors, as a constant column's is."""
    slopes[np.abs(slopes) < np.abs(centre) * (CENTRING_ERROR * residual_sum)] = 0


# This is a score's rounding error, relative to the sum of the magnitudes of its terms.
SCORE_ROUNDING = 4e-16


class Problem:
    """The loss on `data` plus `penalty`. A *point* is a flat vector in the penalty's layout."""

    def __init__(self, data: TrainingSet, penalty: Penalty) -> None:
        self.data = data
        self.penalty = penalty
        self.family = data.family
        self.layout = penalty.layout
        self.size = penalty.layout.size
        self.total_weight = data.total_weight
        self.null_loss = data.null_loss

    def scale_penalty(self, strength: float) -> Problem:
        return Problem(self.data, self.penalty.scale_strengths(strength))

    def with_offset(self, offset: Array | None) -> Problem:
        dataset = self.data.dataset.replace(offset=offset)
        return Problem(self.data.with_dataset(dataset), self.penalty)

    def select_columns(self, columns: Array) -> Problem:
        return Problem(self.data.select_columns(columns), self.penalty.select_columns(columns))

    @cached_property
    def null_space(self) -> NullSpace:
        return create_null_space(self.penalty)

    @property
    def is_small(self) -> bool:
        """Whether a fit to full precision takes less than about a millisecond."""
        return self.data.row_count * self.size**2 <= tuning.SMALL_PROBLEM_FLOPS

    @property
    def is_reproducible(self) -> bool:
        """Whether the passes give the same bits at any thread count."""
        return self.data.local_design.is_dense and self.layout.output_count == 1

    @property
    def negligible_strength(self) -> float:
        return NEGLIGIBLE_STRENGTH * self.total_weight / self.data.row_count

    @property
    def has_unpenalised_columns(self) -> bool:
        """Whether any column's penalty is absent, or too weak to matter."""
        penalty = self.penalty
        if penalty.is_zero:
            return self.layout.column_count > 0
        if max(penalty.l1, penalty.l2) * penalty.min_factor > self.negligible_strength:
            return False
        return bool(self.layout.get_coef(self.is_unpenalised).any())

    @cached_property
    def is_unpenalised(self) -> Array:
        """A mask of the intercepts, and of the coefficients whose penalty is absent or negligible.

        A negligible penalty must stay so when a small column is scaled to unit variance.
        """
        penalty, get_coef = self.penalty, self.layout.get_coef
        negligible = self.negligible_strength
        strengths = max(penalty.l1, penalty.l2) * penalty.factors
        mask = strengths <= negligible
        if strengths[mask].any():
            deviations = 2 * self.data.statistics.norm / math.sqrt(self.total_weight)
            scales = np.minimum(deviations, 1)
            has_no_l1 = get_coef(penalty.thresholds) <= negligible * scales
            has_no_l2 = get_coef(penalty.curvatures) <= negligible * scales**2
            get_coef(mask)[:] = has_no_l1 & has_no_l2
        return mask

    @property
    def is_certifiable(self) -> bool:
        """Whether the Hessian of the unpenalised parameters is small enough to factorise."""
        if self.size <= tuning.MAX_MATRIX_SIZE or not self.has_unpenalised_columns:
            return True
        return int(self.is_unpenalised.sum()) <= tuning.MAX_MATRIX_SIZE

    def get_null_point(self) -> Array:
        """Return the null model: coefficients as near 0 as the bounds allow, and an intercept."""
        min_weight = MIN_CLASS_FRACTION * self.total_weight
        class_weights = [max(weight, min_weight) for weight in self.data.class_weights.tolist()]
        intercept = np.subtract(
            self.family.compute_null_intercept(class_weights), self.data.mean_offset
        )
        coef: Array | float = 0.0
        if self.penalty.is_bounded:
            coef = self.layout.get_coef(self.penalty.clip_to_bounds(np.zeros(self.size)))
        return self.layout.from_coefficients(coef, intercept)

    def get_null_value(self) -> float:
        """Return the objective at the null point, or infinity if that would take a pass."""
        if self.penalty.is_bounded or self.data.dataset.offset is not None:
            return math.inf
        if self.layout.fit_intercept:
            return self.null_loss
        return self.total_weight * math.log(self.family.n_classes)

    def evaluate_objective(self, point: Array) -> tuple[float, Array]:
        """Return the objective, and the gradient of all its terms but the L1 term."""
        layout = self.layout
        loss, gradient = self.data.compute_loss_and_gradient(layout, point)
        value = loss + self.penalty.add_l2_term(point, gradient)
        if layout.centre is not None:
            residual_sum = self.compute_residual_bound(value) ** 2
            _zero_centring_errors(layout.get_coef(gradient), layout.centre, residual_sum)
        return value + self.penalty.compute_l1_value(point), gradient

    def evaluate_start(self, point: Array) -> tuple[float, Array]:
        """Return `evaluate_objective(point)`, and raise if it shows NaN or infinity in the data."""
        value, gradient = self.evaluate_objective(point)
        if not math.isfinite(value + dot(gradient, gradient)):
            self.data.raise_non_finite()
        return value, gradient

    def evaluate_stack(self, points: Array, strengths: Array) -> tuple[Array, Array]:
        """Evaluate all `points` in one pass, each with the penalty times one of `strengths`."""
        layout, penalty = self.layout, self.penalty
        stack = layout.to_stacked_model(points)
        sums = self.data.sum_blocks(sum_rows, stack, "loss_and_gradient", "auto")
        gradients = layout.flatten_gradient(sums.gradient).reshape(points.shape)
        if penalty.l2:
            gradients += strengths[:, None] * penalty.curvatures * points
        magnitudes = np.abs(points)
        unit_costs = penalty.l1 + penalty.l2 / 2 * magnitudes
        values = sums.loss + strengths * np.einsum(
            "ij,ij,j->i", magnitudes, unit_costs, penalty.factors
        )
        if layout.centre is not None:
            slopes = gradients.reshape(len(points), layout.output_count, -1)[..., :-1]
            residual_sums = np.minimum(self.total_weight, 2 * values)[:, None, None]
            _zero_centring_errors(slopes, layout.centre, residual_sums)
        return values, gradients

    def compute_residual_bound(self, value: float) -> float:
        """Bound sqrt(Σ s |p − y|) where the objective is `value`. A residual is below its loss."""
        return math.sqrt(max(0.0, min(self.total_weight, 2 * value)))

    def compute_loss_hessian(self, point: Array) -> Array:
        matrix = self.data.compute_hessian(self.layout, point)
        if not math.isfinite(compute_trace(matrix)):
            self.data.raise_non_finite()
        return matrix

    def add_penalty_curvature(self, matrix: Array) -> Array:
        """Convert the loss's Hessian in place to the objective's, regular along class shifts."""
        self.null_space.add_curvature(matrix)
        matrix.reshape(-1)[:: self.size + 1] += self.penalty.curvatures
        return matrix

    def compute_hessian(self, point: Array) -> Array:
        return self.add_penalty_curvature(self.compute_loss_hessian(point))

    def multiply_loss_hessian(self, point: Array, directions: Array) -> Array:
        """Return the loss's Hessian times each column of `directions`, without forming it."""
        layout = self.layout
        steps = [layout.to_model(np.ascontiguousarray(direction)) for direction in directions.T]
        products = self.data.sum_blocks(hessian.multiply_hessian, layout.to_model(point), steps)
        return layout.flatten_gradient(products).T

    def compute_move_bound(self, step: Array) -> float:
        """Bound the largest change of a score along `step`, without a pass."""
        column_max_abs = self.data.column_max_abs
        if column_max_abs is not None:
            return compute_max_weighted_sum(step, column_max_abs, self.layout.output_count)
        return math.inf if self.layout.get_coef(step).any() else float(np.abs(step).max())

    def estimate_score_error(self, point: Array) -> float:
        """Estimate the largest rounding error of a score at `point`.

        A column's largest value is at most its mean plus its norm about that mean.
        """
        statistics = self.data.statistics
        mean_weight = self.total_weight / self.data.row_count
        magnitudes = np.abs(statistics.mean) + statistics.norm * (2 / math.sqrt(mean_weight))
        output_count = self.layout.output_count
        return SCORE_ROUNDING * compute_max_weighted_sum(point, magnitudes, output_count)

    def measure_largest_move(
        self, point: Array, step: Array, safe_move: float, negligible_change: float
    ) -> float:
        """Return `blocks.find_largest_move`, or a bound on it if that is at most `safe_move`."""
        bound = self.compute_move_bound(step)
        if bound <= safe_move:
            return bound
        models = self.layout.to_model(step), self.layout.to_model(point)
        return max(
            self.data.map_blocks(blocks.find_largest_move, *models, safe_move, negligible_change)
        )


def create_problem(
    data: TrainingSet,
    fit_intercept: bool,
    C: float,
    l1_ratio: float,
    column_terms: ColumnTerms = UNIFORM,
) -> Problem:
    """Return the problem of an estimator with these parameters, and set `data.has_intercept`."""
    data.has_intercept = bool(fit_intercept)
    centre = data.centre if fit_intercept else None
    layout = ParameterLayout(data.family, data.column_count, bool(fit_intercept), centre)
    return Problem(data, Penalty(layout, (1 - l1_ratio) / C, l1_ratio / C, column_terms))
