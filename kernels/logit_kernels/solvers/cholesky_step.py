"""Newton's method on a factorised Hessian, which may be from an earlier point or from a sample.

L-BFGS corrects such a Hessian from the exact gradients. The same factor supplies the certificate's
dual point.
"""

import math
from collections.abc import Iterator

from ..backends.contract import Array
from ..tuning import FAR_GAP, FAST_RATE, MAX_SLOW_SAMPLED_STEPS
from .certificate import Certificate
from .factor import factorise_hessian
from .lbfgs import LbfgsHistory
from .line_search import Line
from .loops import dot
from .loss_hessian import HessianBlock, LossHessian
from .problem import Problem
from .refresh import should_refresh_hessian
from .state import SolverState
from .step_limit import limit_step_length
from .step_solver import Step, StepSolver, is_near_optimum

# A sample's certificate gives about half the decrement times the sample's largest weight. This
# factor is a little above a half, because the Hessian is from an earlier point.
SAMPLED_GAP_FACTOR = 0.65


class FactorisedHessian:
    """The Hessian of `source` at `point`, with the L-BFGS pairs of the steps taken since.

    If `source` is a sample, each of its rows stands for at most `max_row_weight` rows.
    """

    def __init__(self, source: Problem, point: Array, max_row_weight: float = 1.0) -> None:
        matrix = source.compute_loss_hessian(point)
        self.hessian = LossHessian(source, point, matrix, max_row_weight=max_row_weight)
        self.factor = factorise_hessian(source, point, source.add_penalty_curvature(matrix))
        self.hessian.factored_block = HessianBlock(self.factor, None, self.hessian.column_norms)
        self.history = LbfgsHistory()
        self.step_count = 0

    def solve_model(self, gradient: Array) -> tuple[Array, float]:
        """Return the Newton step for `gradient`, and the gap that its certificate should give."""
        direction = self.factor.solve(-gradient)
        inflation = max(1.0, SAMPLED_GAP_FACTOR * self.hessian.max_row_weight)
        return direction, -inflation * dot(gradient, direction)


class CholeskyStep(StepSolver):
    """Newton steps for a smooth penalty, from a Cholesky factor.

    If `sample` is given, its rows supply the Hessian until they prove too poor an approximation.
    """

    def __init__(self, problem: Problem, sample: Problem | None = None) -> None:
        self.problem = problem
        self.sample = sample
        self.model: FactorisedHessian | None = None
        self.slow_step_count = 0
        self.previous_exact_estimate = math.inf

    def compute_step(self, state: SolverState) -> Step:
        if self.model is not None:
            direction, estimated_gap = self.model.solve_model(state.gradient)
            is_near = estimated_gap <= state.target_gap
            if is_near or not self._should_replace_model(state, self.model, estimated_gap):
                state.rounding_error = self.model.factor.estimate_rounding_error(state.point)
                return Step(direction, estimated_gap, is_exact=False, is_near_optimum=is_near)

        self.model = None  # This frees its memory before the next model takes as much.
        self.model = self._create_model(state.point)
        state.rounding_error = self.model.factor.estimate_rounding_error(state.point)
        direction, estimated_gap = self.model.solve_model(state.gradient)
        if self.sample is not None:
            return Step(direction, estimated_gap, False, estimated_gap <= state.target_gap)
        is_near = is_near_optimum(state, estimated_gap, self.previous_exact_estimate)
        self.previous_exact_estimate = estimated_gap
        return Step(direction, estimated_gap, is_exact=True, is_near_optimum=is_near)

    def _create_model(self, point: Array) -> FactorisedHessian:
        if self.sample is not None:
            model = FactorisedHessian(self.sample, point, self.problem.data.sample.max_row_weight)
            if model.factor.has_full_rank:
                return model
            self.sample = None  # It may lack the few rows in which some column is nonzero.
        return FactorisedHessian(self.problem, point)

    def _should_replace_model(
        self, state: SolverState, model: FactorisedHessian, estimated_gap: float
    ) -> bool:
        """Apply the refresh policy, and drop the sample once its slow steps have cost a Hessian."""
        costs = self.problem.data.costs
        rate = estimated_gap / (state.previous_gap_estimate + 1e-300)
        fast_rate = FAST_RATE
        if self.sample is not None:
            # The sampling error limits the rate, however recent the sample's Hessian is.
            fast_rate = max(FAST_RATE, 2 * self.problem.size / self.sample.data.row_count)
            if rate > fast_rate:
                self.slow_step_count += 1
            if self.slow_step_count > MAX_SLOW_SAMPLED_STEPS + costs.hessian_ns / costs.pass_ns:
                self.sample = None
                return True
        relative_cost = model.hessian.source.data.costs.hessian_ns / costs.pass_ns
        # A new sampled Hessian would discard the L-BFGS pairs, which correct its sampling error.
        is_far = self.sample is None and state.previous_gap_estimate > FAR_GAP * state.value
        return should_refresh_hessian(
            state, model.step_count, relative_cost, is_far, rate, fast_rate
        )

    def compute_certificates(self, state: SolverState, step: Step) -> Iterator[Certificate]:
        assert self.model is not None
        if self.sample is None:
            dual = state.create_dual_point(self.model.hessian, state.point + step.direction)
        else:
            # The step may raise the loss of a row outside the sample, so its start is certified.
            dual = state.create_dual_point(self.model.hessian, state.point)
            dual.add_correction(step.direction)
        yield dual.compute_certificate(state.max_gap)

    def create_line(self, state: SolverState, step: Step) -> Line:
        model, direction = self.model, step.direction
        assert model is not None
        if model.history.pairs:
            direction = model.history.compute_direction(state.gradient, model.factor.solve)
        max_length = limit_step_length(model.hessian, state.point, direction)
        return Line(direction, -dot(state.gradient, direction), max_length)

    def update_model(self, state: SolverState, step: Step) -> None:
        model = self.model
        assert model is not None
        if not state.has_moved:
            self.is_exhausted = step.is_exact
            self.sample = self.model = None
        elif step.is_near_optimum:  # Its certificate has failed, so a better Hessian is needed.
            if model.step_count == 0:
                self.sample = None
            self.model = None
        else:
            model.step_count += 1
            model.history.add_curvature_pair(
                state.point - state.previous_point, state.gradient - state.previous_gradient
            )
