"""The L-BFGS correction of an approximate inverse Hessian, from past steps and gradients."""

from collections.abc import Callable
from typing import NamedTuple

from ..backends.contract import Array
from .loops import add_scaled, dot

MIN_CURVATURE = 1e-290  # The reciprocal of a smaller value could overflow.


class CurvaturePair(NamedTuple):
    step: Array
    gradient_change: Array
    inverse_curvature: float  # This is 1 / (step · gradient_change).


class LbfgsHistory:
    def __init__(self) -> None:
        self.pairs: list[CurvaturePair] = []

    def add_curvature_pair(self, step: Array, gradient_change: Array) -> None:
        """Store the pair, unless its curvature is not positive."""
        curvature = dot(step, gradient_change)
        if curvature > MIN_CURVATURE:
            self.pairs.append(CurvaturePair(step, gradient_change, 1 / curvature))

    def compute_direction(self, gradient: Array, solve: Callable[[Array], Array]) -> Array:
        """Return the step by the two-loop recursion. `solve` applies the base inverse Hessian."""
        residual = -gradient
        coefficients = []
        for step, gradient_change, inverse_curvature in reversed(self.pairs):
            coefficients.append(inverse_curvature * dot(step, residual))
            add_scaled(residual, -coefficients[-1], gradient_change)
        direction = solve(residual)
        for step, gradient_change, inverse_curvature in self.pairs:
            correction = coefficients.pop() - inverse_curvature * dot(gradient_change, direction)
            add_scaled(direction, correction, step)
        return direction
