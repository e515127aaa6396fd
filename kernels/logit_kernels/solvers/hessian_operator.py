"""The objective's Hessian as a linear operator, and conjugate gradients on it.

The operator works in *centred* coordinates, in which each column is centred on its
curvature-weighted mean. That decouples the intercept from the coefficients, without which a
diagonal preconditioner would be poor.
"""

import math
from collections.abc import Callable

import numpy as np

from ..backends.contract import Array
from ..model import hessian
from ..model.linear import sum_rows
from .loops import add_scaled, centre_gradients, dot, from_centred_step
from .problem import Problem

# Centring subtracts two sums, so a smaller fraction of a column's squares is rounding error.
MIN_CENTRED_FRACTION = 1e-14
# A smaller fraction of the squared residual is rounding error.
MIN_RESIDUAL_FRACTION = 1e-28


class HessianOperator:
    """The Hessian at `point`. Each product is one pass over the rows."""

    diagonal: Array
    means: Array | None = None  # It has a row for each output, with 0 for the intercept.

    def __init__(self, problem: Problem, point: Array) -> None:
        self.problem = problem
        self.point: Array | None = None
        self.move_to(point, keeps_diagonal=False)

    def move_to(self, point: Array, keeps_diagonal: bool) -> None:
        """Become the Hessian at `point`. With `keeps_diagonal`, `diagonal` and `means` stay."""
        problem = self.problem
        self.product_count = 0
        if point is self.point:
            return
        self.point = point
        self.model = problem.layout.to_model(point)
        self.scores = hessian.compute_reusable_scores(problem.data.dataset, self.model)
        if not keeps_diagonal:
            self._measure_diagonal()

    def _measure_diagonal(self) -> None:
        problem = self.problem
        sums, squares = problem.data.sum_blocks(
            hessian.compute_column_moments, self.model, problem.layout.centre, self.scores
        )
        if not np.isfinite(squares.max()):
            problem.data.raise_non_finite()
        if problem.layout.fit_intercept:
            self.means = np.divide(sums, np.maximum(sums[:, -1:], 1e-300), order="C")
            self.means[:, -1] = 0
            squares = np.maximum(squares - sums * self.means, MIN_CENTRED_FRACTION * squares)
        else:
            squares = squares[:, :-1]
        self.diagonal = squares.reshape(-1) + problem.penalty.curvatures

    def matvec(self, centred_step: Array) -> Array:
        problem = self.problem
        step = self.from_centred_step(centred_step)
        self.product_count += 1
        arguments = problem.layout.to_model(step), self.scores
        sums = problem.data.sum_blocks(sum_rows, self.model, "hessp", "auto", arguments)
        product = problem.layout.flatten_gradient(sums.gradient)
        problem.penalty.add_l2_term(step, product)
        return self.to_centred_gradient(product)

    def to_centred_gradient(self, gradient: Array) -> Array:
        """Convert `gradient` to the centred coordinates in place, and return it."""
        if self.means is not None:
            centre_gradients(gradient, self.means)
        return gradient

    def from_centred_step(self, step: Array) -> Array:
        """Return `step` in the problem's coordinates."""
        if self.means is not None:
            step = step.copy()
            from_centred_step(step, self.means)
        return step

    def estimate_duality_gap(self, centred_gradient: Array) -> float:
        """Predict the certificate's gap at a point with this gradient, for a dual point q near p.

        That is |g|² / 2λ for the coefficients, and a Newton decrement for each intercept.
        """
        layout, l2 = self.problem.layout, self.problem.penalty.min_l2
        if not l2:
            return math.inf
        gap = dot(centred_gradient, centred_gradient) / (2 * l2)
        if layout.fit_intercept:
            intercepts = slice(layout.column_count, None, layout.output_size)
            slopes = centred_gradient[intercepts].tolist()
            for slope, curvature in zip(slopes, self.diagonal[intercepts].tolist(), strict=True):
                gap += slope * slope * (1 / max(curvature, 1e-290) - 1 / (2 * l2))
        return gap


def invert_diagonal(diagonal: Array) -> Array:
    """Return 1 / diagonal, with 0 for a coordinate that has no curvature."""
    return np.divide(1, diagonal, out=np.zeros(len(diagonal)), where=diagonal > 1e-290)


def solve_conjugate_gradients(
    operator: HessianOperator,
    residual: Array,
    precondition: Callable[[Array], Array],
    is_accurate: Callable[[float, float], bool],
    max_products: int,
) -> tuple[Array, bool]:
    """Solve H step = `residual`, and return the step and whether it is accurate.

    `residual` is updated in place. `is_accurate` receives the remaining fraction of its squared
    preconditioned norm, and the Newton decrement so far.
    """
    step = np.zeros(len(residual))
    direction = precondition(residual)
    initial_norm = squared_norm = dot(residual, direction)
    decrement = 0.0
    for _ in range(max_products):
        if not squared_norm > MIN_RESIDUAL_FRACTION * initial_norm:
            return step, True
        product = operator.matvec(direction)
        curvature = dot(direction, product)
        if not curvature > 0:
            return step, True
        length = squared_norm / curvature
        add_scaled(step, length, direction)
        add_scaled(residual, -length, product)
        decrement += length * squared_norm
        preconditioned = precondition(residual)
        previous_norm = squared_norm
        squared_norm = dot(residual, preconditioned)
        if is_accurate(squared_norm / initial_norm, decrement):
            return step, True
        add_scaled(preconditioned, squared_norm / previous_norm, direction)
        direction = preconditioned
    return step, False
