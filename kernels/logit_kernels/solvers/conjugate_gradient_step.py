"""The step solver that forms no Hessian, for a smooth penalty on many parameters."""

import math
from collections.abc import Iterator

import numpy as np

from ..backends.contract import Array
from ..tuning import (
    CG_PASSES,
    MAX_SOLVE_PRODUCTS,
    MAX_STALE_DIAGONAL_PRODUCTS,
)
from .certificate import Certificate
from .hessian_operator import HessianOperator, solve_conjugate_gradients
from .line_search import Line
from .loops import dot
from .loss_hessian import LossHessian
from .preconditioner import Preconditioner
from .state import SolverState
from .step_limit import limit_step_length
from .step_solver import Step, StepSolver

# Conjugate gradients approach the Newton decrement from below, so the decrement must be this
# fraction of the target gap before a step counts as the last.
FINAL_DECREMENT = 0.01
# The last solve reduces the squared residual by this factor, unless the penalty bounds the gap.
FINAL_RESIDUAL = 1e-8
# Earlier solves are inexact. Their factor is the root of the relative decrement, in this range.
MIN_FORCING_TERM = 1e-3
MAX_FORCING_TERM = 0.1


class ConjugateGradientStep(StepSolver):
    """Truncated Newton. It is exhausted after `max_products` Hessian-vector products."""

    def __init__(self, state: SolverState, max_products: float = math.inf) -> None:
        self.operator = HessianOperator(state.problem, state.point)
        self.preconditioner = Preconditioner(self.operator)
        self.max_products = max_products
        self.product_count = 0
        self.can_certify_by_gradient = True
        self.hessian: LossHessian | None = None  # It is None if the last step needed no solve.

    def _is_gradient_small(self, state: SolverState) -> bool:
        """Return whether the L2 penalty should prove the point optimal from its gradient."""
        gradient = self.operator.to_centred_gradient(state.gradient.copy())
        return self.operator.estimate_duality_gap(gradient) <= state.target_gap

    def compute_step(self, state: SolverState) -> Step:
        if self.can_certify_by_gradient and self._is_gradient_small(state):
            self.hessian = None
            return Step(np.zeros(state.problem.size), state.target_gap, False, True)

        state.problem.data.pack_for_passes(min(self.max_products, CG_PASSES))
        operator = self.operator
        is_diagonal_good = 0 < operator.product_count <= MAX_STALE_DIAGONAL_PRODUCTS
        operator.move_to(state.point, keeps_diagonal=is_diagonal_good)
        self.preconditioner.update_diagonal()
        state.rounding_error = 0.0  # Only a factor can show that the scores' terms cancel.
        final_decrement = max(FINAL_DECREMENT * state.target_gap, state.negligible_decrease)
        direction, is_solved = self._solve_newton_system(state, final_decrement)
        self.product_count += operator.product_count
        self.hessian = LossHessian(state.problem, state.point)
        self.hessian.scores = operator.scores
        decrement = -dot(state.gradient, direction)
        return Step(direction, decrement, is_solved, is_solved and decrement <= final_decrement)

    def _solve_newton_system(
        self, state: SolverState, final_decrement: float
    ) -> tuple[Array, bool]:
        """Return the step, and whether conjugate gradients reached their tolerance."""
        operator = self.operator
        residual = operator.to_centred_gradient(-state.gradient)

        def is_accurate(residual_fraction: float, decrement: float) -> bool:
            if operator.estimate_duality_gap(residual) <= state.target_gap / 2:
                return True
            if decrement <= final_decrement:
                return residual_fraction <= FINAL_RESIDUAL
            forcing_term = math.sqrt(decrement / state.value)
            return residual_fraction <= min(MAX_FORCING_TERM, max(MIN_FORCING_TERM, forcing_term))

        max_products = int(min(MAX_SOLVE_PRODUCTS, self.max_products - self.product_count + 1))
        step, is_solved = solve_conjugate_gradients(
            operator, residual, self.preconditioner.solve, is_accurate, max_products
        )
        return operator.from_centred_step(step), is_solved

    def compute_certificates(self, state: SolverState, step: Step) -> Iterator[Certificate]:
        if self.hessian is None:
            dual = state.create_dual_point(LossHessian(state.problem, state.point), state.point)
        else:
            dual = state.create_dual_point(self.hessian, state.point + step.direction)
        yield dual.compute_certificate(state.max_gap)

    def create_line(self, state: SolverState, step: Step) -> Line:
        max_length = math.inf
        if self.hessian is not None and state.problem.has_unpenalised_columns:
            max_length = limit_step_length(self.hessian, state.point, step.direction)
        return Line(step.direction, -dot(state.gradient, step.direction), max_length)

    def update_model(self, state: SolverState, step: Step) -> None:
        if self.hessian is None:
            self.can_certify_by_gradient = False
            return
        has_failed = step.is_near_optimum and state.separation is None
        # Without a penalty, each further certificate costs a Hessian, as a Cholesky step does.
        prefers_factor = (
            has_failed and state.problem.penalty.is_zero and self.max_products < math.inf
        )
        is_over_budget = self.product_count > self.max_products
        self.is_exhausted = prefers_factor or is_over_budget or not state.has_moved
