"""The penalty Σⱼ factorⱼ (l2 wⱼ² / 2 + l1 |wⱼ|), with bounds. Intercepts are not penalised."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..backends.contract import Array
from .layout import ParameterLayout
from .loops import add_ridge, sum_absolute_changes


class ColumnTerms(NamedTuple):
    """Each column's penalty factor and bounds, which apply to all outputs.

    A field that is None stands for factors of 1, or for infinite bounds.
    """

    factors: Array | None = None
    lower: Array | None = None
    upper: Array | None = None

    def select_columns(self, columns: Array) -> ColumnTerms:
        return ColumnTerms(*(None if values is None else values[columns] for values in self))


UNIFORM = ColumnTerms()
INFINITE_BOUNDS = np.array([-np.inf, np.inf]).tobytes()


def _create_infinite_bounds(count: int) -> tuple[Array, Array]:
    """Return two arrays with a stride of 0. `np.broadcast_to` would take ten times as long."""
    lower = np.ndarray(count, float, INFINITE_BOUNDS, offset=0, strides=(0,))
    upper = np.ndarray(count, float, INFINITE_BOUNDS, offset=8, strides=(0,))
    return lower, upper


class Penalty:
    """A penalty on the parameters of `layout`. Every `theta` is a flat vector in that layout."""

    def __init__(
        self,
        layout: ParameterLayout,
        l2: float,
        l1: float = 0.0,
        column_terms: ColumnTerms = UNIFORM,
    ) -> None:
        factors = column_terms.factors
        if factors is not None and not factors.any():
            l2 = l1 = 0.0
        self.layout = layout
        self.l2 = l2
        self.l1 = l1
        self.column_terms = column_terms
        self.is_bounded = column_terms.lower is not None or column_terms.upper is not None
        self.is_smooth = not (l1 or self.is_bounded)
        self.is_zero = not (l1 or l2)
        self.min_factor = 1.0 if factors is None else float(factors.min(initial=1))
        self.min_l2 = l2 * self.min_factor

    def with_layout(self, layout: ParameterLayout, scale: float = 1.0) -> Penalty:
        return Penalty(layout, scale * self.l2, scale * self.l1, self.column_terms)

    def scale_strengths(self, scale: float) -> Penalty:
        """Return the penalty times `scale`. It shares the arrays that do not depend on that."""
        penalty = self.with_layout(self.layout, scale)
        penalty.factors = self.factors
        penalty.column_bounds = self.column_bounds
        return penalty

    def select_columns(self, columns: Array) -> Penalty:
        column_terms = self.column_terms.select_columns(columns)
        return Penalty(self.layout.select_columns(columns), self.l2, self.l1, column_terms)

    @cached_property
    def factors(self) -> Array:
        """Each parameter's factor, which is 0 for an intercept."""
        factors = np.zeros(self.layout.size)
        column_factors = self.column_terms.factors
        self.layout.get_coef(factors)[:] = 1 if column_factors is None else column_factors
        return factors

    @cached_property
    def curvatures(self) -> Array:
        """The diagonal of the L2 term's Hessian."""
        return self.l2 * self.factors

    @cached_property
    def thresholds(self) -> Array:
        """Each parameter's L1 strength."""
        return self.l1 * self.factors

    @cached_property
    def column_bounds(self) -> tuple[Array, Array]:
        """The lower and the upper bounds of one output's parameters."""
        size = self.layout.output_size
        if not self.is_bounded:
            return _create_infinite_bounds(size)
        lower = np.full(size, -np.inf)
        upper = np.full(size, np.inf)
        if self.column_terms.lower is not None:
            lower[: self.layout.column_count] = self.column_terms.lower
        if self.column_terms.upper is not None:
            upper[: self.layout.column_count] = self.column_terms.upper
        return lower, upper

    def add_l2_term(self, theta: Array, gradient: Array | None) -> float:
        """Return the L2 term's value, and add its gradient to `gradient` unless that is None."""
        if not self.l2:
            return 0.0
        layout = self.layout
        factors = self.column_terms.factors
        return add_ridge(
            self.l2, factors, theta, gradient, layout.column_count, layout.output_count
        )

    def add_l2_terms(self, thetas: Array, gradients: Array | None) -> Array | float:
        """Apply `add_l2_term` to each row of a stack."""
        if not self.l2:
            return 0.0
        # An intercept may be infinite, and 0 times that is NaN.
        coefs = np.where(self.curvatures > 0, thetas, np.float64(0))
        if gradients is not None:
            gradients += self.curvatures * coefs
        return np.einsum("ij,ij,j->i", coefs, coefs, self.curvatures) / 2

    def compute_l1_value(self, theta: Array) -> float:
        return sum_absolute_changes(self.thresholds, None, theta) if self.l1 else 0.0

    def compute_l1_change(self, before: Array, after: Array) -> float:
        return sum_absolute_changes(self.thresholds, before, after) if self.l1 else 0.0

    def compute_l1_slope(self, theta: Array, step: Array) -> float:
        """Return the L1 term's derivative along `step`, where a kink counts as flat."""
        return float((self.thresholds * np.sign(theta) * step).sum()) if self.l1 else 0.0

    def clip_to_bounds(self, theta: Array) -> Array:
        if not self.is_bounded:
            return theta
        return np.clip(self.layout.as_table(theta), *self.column_bounds).reshape(-1)

    def is_blocked(self, theta: Array, slopes: Array) -> Array:
        """Return a mask of the parameters that lie on a bound which descent would cross."""
        lower, upper = self.column_bounds
        table = self.layout.as_table(theta)
        slopes = self.layout.as_table(slopes)
        return (((table <= lower) & (slopes > 0)) | ((table >= upper) & (slopes < 0))).ravel()

    def truncate_at_kinks(self, start: Array, end: Array) -> Array:
        """Return `end`, with each parameter stopped at the first kink or bound from `start` on."""
        if self.l1:
            end = np.where((start * end <= 0) & (self.thresholds > 0), 0, end)
        return self.clip_to_bounds(end)

    def compute_max_l1(self, gradient: Array) -> float:
        """Return the L1 strength below which a penalised coefficient leaves 0.

        `gradient` is the loss's, at the optimum that has all those coefficients at 0.
        """
        lower, upper = self.column_bounds
        slopes = self.layout.as_table(gradient)
        feasible_slopes = np.maximum(
            np.where(lower < 0, slopes, 0), np.where(upper > 0, -slopes, 0)
        )
        is_penalised = self.factors > 0
        strengths = feasible_slopes.ravel()[is_penalised] / self.factors[is_penalised]
        return float(strengths.max(initial=0))
