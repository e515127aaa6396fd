"""Linear solves with the Hessian plus a diagonal, to the accuracy that the data allows.

Conjugate gradients measure every product from the data. The preconditioner is a whitened factor on
a block of columns, and the diagonal elsewhere. If the block holds every variable, this is iterative
refinement.
"""

from typing import NamedTuple

import numpy as np

from ..backends.contract import Array
from ..tuning import MAX_SOLVE_PRODUCTS
from .certificate import GRADIENT_ROUNDING
from .factor import RESOLUTION, compute_column_norms
from .hessian_operator import invert_diagonal
from .loops import add_scaled, dot
from .loss_hessian import LossHessian

# A solve ends when it has reduced the preconditioned squared residual by this factor.
RESIDUAL_REDUCTION = 1e-9
# A solve has stagnated if that residual has not halved in so many products, or as many as it took
# to get there.
STAGNATION_PRODUCTS = 100
# With every variable in the block, more products would only follow rounding errors.
MAX_REFINEMENT_PRODUCTS = 8


class Solution(NamedTuple):
    """`product` is the loss's Hessian times `step`, summed from the products that were measured."""

    step: Array
    product: Array
    residual: Array
    is_solved: bool


class BlockSystem:
    """H + diag(curvatures) on the mask `is_variable`, with a factor on the parameters `indices`.

    `submatrix` is H on those parameters, and `diagonal` is that of H on all.
    """

    def __init__(
        self,
        hessian: LossHessian,
        diagonal: Array,
        curvatures: Array,
        is_variable: Array,
        indices: Array,
        submatrix: Array,
    ) -> None:
        self.hessian = hessian
        self.indices = indices
        self.curvatures = curvatures
        self.is_variable = is_variable
        # The factor's resolution is relative to the curvature. Only a column whose misclassified
        # rows have almost none needs the residuals' norm to cover its gradient's rounding error.
        norms = compute_column_norms(hessian.source.layout, diagonal)
        norms = np.maximum(norms, hessian.column_norms * (GRADIENT_ROUNDING / RESOLUTION))
        self.block = hessian.factorise_submatrix(indices, submatrix, curvatures[indices], norms)
        self.inverse_diagonal = invert_diagonal(diagonal + curvatures) * is_variable
        self.inverse_diagonal[indices] = 0
        self.is_complete = len(indices) == np.count_nonzero(is_variable)

    def apply_preconditioner(self, residual: Array) -> Array:
        return self.block.solve(residual)[0] + self.inverse_diagonal * residual

    def solve(
        self,
        vector: Array,
        residual_norm: float,
        rounding: Array,
        penalty_part: Array | None = None,
        is_final: bool = False,
    ) -> Solution:
        """Solve by flexible conjugate gradients, until the residual is small or within `rounding`.

        The factor ignores slopes that are within their rounding error, so it is not quite linear.
        `penalty_part` is the term of `vector` that has no such error. It alone decides the step
        along directions that change no score. With `is_final`, a small residual is not enough.
        """
        if not self.block.factor.is_well_conditioned:
            residual_norm = 0.0  # The matrix does not hold the curvature of weak directions.
        residual = vector * self.is_variable
        step, total_product = np.zeros((2, len(vector)))
        if penalty_part is not None and not self.block.factor.has_full_rank:
            step[self.indices] = self.block.factor.solve_null(penalty_part[self.indices])
        if step.any():  # Such a direction is itself only approximate, so its product is measured.
            total_product = self.hessian.multiply(step)
            residual -= (total_product + self.curvatures * step) * self.is_variable
        direction = self.apply_preconditioner(residual)
        # These norms are squared, and in the metric of the preconditioner.
        initial_norm = squared_norm = best_norm = dot(residual, direction)
        target_norm = 0.0 if is_final else RESIDUAL_REDUCTION * initial_norm
        best = None
        best_index = 0
        max_products = MAX_REFINEMENT_PRODUCTS if self.is_complete else MAX_SOLVE_PRODUCTS
        for index in range(max_products):
            if not squared_norm > target_norm or (np.abs(residual) <= rounding).all():
                return Solution(step, total_product, residual, True)
            loss_product = self.hessian.multiply(direction, residual_norm)
            product = (loss_product + self.curvatures * direction) * self.is_variable
            curvature = dot(direction, product)
            if not curvature > 0:
                break
            length = squared_norm / curvature
            add_scaled(step, length, direction)
            add_scaled(total_product, length, loss_product)
            add_scaled(residual, -length, product)
            preconditioned = self.apply_preconditioner(residual)
            squared_norm = dot(residual, preconditioned)
            if squared_norm < best_norm / 2:
                best = Solution(step.copy(), total_product.copy(), residual.copy(), False)
                best_norm = squared_norm
                best_index = index
            elif index > best_index + max(STAGNATION_PRODUCTS, best_index):
                break
            add_scaled(preconditioned, -dot(preconditioned, product) / curvature, direction)
            direction = preconditioned
        return best or Solution(step, total_product, residual, False)
