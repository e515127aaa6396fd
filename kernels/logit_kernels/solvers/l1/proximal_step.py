"""Proximal Newton on a working set, for an L1 term or bounds.

The step that minimizes the model is also the direction of the certificate's dual point.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ... import tuning
from ...backends.contract import Array
from ..certificate import Certificate, compute_slacks, compute_slope_radius
from ..line_search import Line
from ..loops import dot
from ..problem import Problem
from ..refresh import should_refresh_hessian
from ..state import SolverState
from ..step_solver import Step, StepSolver, is_near_optimum
from .models import ColumnModel, MatrixModel, QuadraticModel, estimate_matrix_ns
from .store import ColumnStore, create_column_store

# A parameter joins the working set if its slope is above this fraction of its L1 threshold.
NEAR_THRESHOLD = 0.9
# A model's Hessian includes the L2 term. It is stale once that has changed by this factor.
MAX_L2_CHANGE = 1.5
# A model's relative accuracy is the root of the last relative decrease, within these limits.
MIN_FORCING_TERM = 1e-3
MAX_FORCING_TERM = 0.03
# Within the first relative gap of the optimum, a new model that keeps the second fraction of the
# last estimated gap has missed a direction.
NEAR_GAP = 0.02
SLOW_RATE = 0.7
# After the first number of such iterations models are solved exactly, and after the second this
# step solver is exhausted.
SLOW_ITERATIONS_BEFORE_EXACT = 3
MAX_SLOW_ITERATIONS = 8


def _select_smallest(slacks: Array, count: int) -> Array:
    """Return a mask of the `count` smallest finite entries of `slacks`, and of any that tie."""
    if count >= slacks.size:
        return slacks < np.inf
    return slacks <= min(np.partition(slacks, count - 1, axis=None)[count - 1], 1e308)


def _is_working_set_complete(state: SolverState, model: QuadraticModel, decrease: float) -> bool:
    """Return whether the other parameters stay optimal after a step with this `decrease`."""
    if len(model.indices) == state.problem.size:
        return True
    slacks = compute_slacks(state.problem, state.point, state.gradient, 1).reshape(-1)
    slacks[model.indices] = np.inf
    return slacks.min() >= compute_slope_radius(decrease)


class ProximalStep(StepSolver):
    """It serves one training set, and keeps its columns and its model from one fit to the next."""

    def __init__(self, problem: Problem) -> None:
        self.data = problem.data
        self.layout = problem.layout
        self.model: QuadraticModel | None = None
        self.is_descent_slow = False  # If so, a matrix and exact solves replace coordinate descent.

    @cached_property
    def store(self) -> ColumnStore:
        return create_column_store(self.data, self.layout)

    def start_fit(self) -> None:
        """Prepare for a new penalty. The last fit's model stays only if it was expensive."""
        self.is_exhausted = False
        self.slow_iteration_count = 0
        model = self.model
        if model is not None and model.creation_ns < 3 * model.solve_ns + self.data.costs.pass_ns:
            self.model = None

    def compute_step(self, state: SolverState) -> Step:
        if self.model is not None and not self._can_reuse_model(state, self.model):
            self.model = None  # This frees its memory before the next model takes as much.
        if self.model is None:
            self.model = self._create_model(state)
        model = self.model
        forcing_term = math.sqrt(state.previous_gap_estimate / (2 * state.value + 1e-300))
        forcing_term = min(MAX_FORCING_TERM, max(MIN_FORCING_TERM, forcing_term))
        self.minimum = minimum = model.minimize(state, forcing_term, state.model_tolerance / 2)

        estimated_gap = 2 * minimum.predicted_decrease
        is_exact = minimum.is_solved and model.step_count == 0
        is_near = (
            minimum.is_solved
            and is_near_optimum(state, estimated_gap, state.previous_gap_estimate)
            and _is_working_set_complete(state, model, minimum.predicted_decrease)
        )
        return Step(minimum.end - state.point, estimated_gap, is_exact, is_near)

    @staticmethod
    def _can_reuse_model(state: SolverState, model: QuadraticModel) -> bool:
        l2 = state.problem.penalty.l2
        has_same_l2 = model.l2 / MAX_L2_CHANGE <= l2 <= model.l2 * MAX_L2_CHANGE
        return has_same_l2 and _is_working_set_complete(state, model, state.target_gap / 4)

    def _create_model(self, state: SolverState) -> QuadraticModel:
        """Choose the working set, and the cheaper representation of its Hessian."""
        problem, data = state.problem, self.data
        if (
            data.column_count <= tuning.MIN_WORKING_SET
            and problem.size <= 4 * tuning.MIN_WORKING_SET
        ):
            return MatrixModel(state, np.arange(data.column_count))
        slacks = compute_slacks(problem, state.point, state.gradient, NEAR_THRESHOLD)
        is_working = self._choose_working_set(state, slacks)
        output_counts = is_working[:, : data.column_count].sum(axis=0, dtype=np.int32)
        matrix_ns = estimate_matrix_ns(problem, self.store, output_counts > 0)
        sweep_ns = self.store.estimate_sweep_ns(output_counts)
        is_dense = data.local_design.is_dense
        max_sweeps = tuning.DENSE_MATRIX_SWEEPS if is_dense else tuning.SPARSE_MATRIX_SWEEPS
        is_matrix_cheap = matrix_ns <= max_sweeps * sweep_ns + tuning.COLUMNS_NS
        needs_matrix = self.is_descent_slow or not data.has_column_access
        if is_matrix_cheap or (needs_matrix and matrix_ns < math.inf):
            columns = self._choose_matrix_columns(slacks, output_counts > 0)
            is_small = len(columns) * self.layout.output_count <= tuning.MAX_EXACT_SOLVE_SIZE
            return MatrixModel(state, columns, has_exact_solves=is_small or self.is_descent_slow)
        # Descent counts as slow once one solve has cost about two matrices.
        max_sweeps = int(min(tuning.MAX_SWEEPS, tuning.MIN_SWEEP_LIMIT + 2 * matrix_ns / sweep_ns))
        return ColumnModel(state, self.store, is_working, sweep_ns, max_sweeps)

    def _choose_working_set(self, state: SolverState, slacks: Array) -> Array:
        """Return a mask of the parameters that may move. It is at most twice the active set."""
        is_working = slacks <= compute_slope_radius(state.target_gap)
        max_count = 2 * int(np.count_nonzero(slacks == -np.inf)) + tuning.MIN_WORKING_SET
        if not self.data.local_design.is_dense:
            # The first sparse columns hold most of the entries, so further ones cost little.
            max_count = max(2 * max_count, self.data.row_count // tuning.ROWS_PER_WORKING_COLUMN)
        candidate_count = np.count_nonzero(is_working)
        if candidate_count == 0:
            return _select_smallest(slacks, 1)
        return is_working if candidate_count <= max_count else _select_smallest(slacks, max_count)

    def _choose_matrix_columns(self, slacks: Array, is_used: Array) -> Array:
        """Return the columns in the mask `is_used` and a few more, so that their matrix lasts."""
        column_count = self.data.column_count
        used_count = int(np.count_nonzero(is_used))
        max_count = tuning.MAX_MATRIX_SIZE // self.layout.output_count - 1
        count = min(used_count + used_count // 8 + 8, max_count)
        columns = np.flatnonzero(
            _select_smallest(slacks[:, :column_count].min(axis=0), count) | is_used
        )
        # Selecting nearly all the columns would copy X for no gain.
        return np.arange(column_count) if len(columns) > 0.9 * column_count else columns

    def compute_certificates(self, state: SolverState, step: Step) -> Iterator[Certificate]:
        assert self.model is not None
        dual = state.create_dual_point(self.model.hessian, self.minimum.end)
        yield dual.compute_certificate(state.max_gap)

    def create_line(self, state: SolverState, step: Step) -> Line:
        assert self.model is not None
        problem, end = state.problem, self.minimum.end
        # Coordinate descent is slow along the null space, so the penalty is minimized there
        # directly. With few nonzero coefficients, no group is worth the pass that finds the groups.
        has_groups = self.layout.fit_intercept and np.count_nonzero(end) > tuning.MIN_WORKING_SET
        problem.null_space.minimize_penalty_along(
            end, self.data.column_groups if has_groups else ()
        )
        direction = end - state.point
        descent = -dot(state.gradient, direction) - problem.penalty.compute_l1_change(
            state.point, end
        )
        return Line(direction, descent, self.model.limit_step_length(state.point, direction), end)

    def update_model(self, state: SolverState, step: Step) -> None:
        model = self.model
        assert model is not None
        rate = step.estimated_gap / (state.previous_gap_estimate + 1e-300)
        if model.step_count == 0:
            self._record_progress(state, model, step.estimated_gap, rate)
        if model.has_reached_sweep_limit:
            self.is_descent_slow = True
        model.step_count += 1
        step_ns = self.data.costs.pass_ns + tuning.STEP_NS + model.solve_ns
        is_far = step.estimated_gap > tuning.PROXIMAL_FAR_GAP * state.value
        if (
            step.is_near_optimum  # Its certificate has failed.
            or not (state.has_moved and self.minimum.is_solved)
            or should_refresh_hessian(
                state, model.step_count, model.creation_ns / step_ns, is_far, rate
            )
        ):
            self.model = None

    def _record_progress(
        self, state: SolverState, model: QuadraticModel, estimated_gap: float, rate: float
    ) -> None:
        """After a new model's step, escalate from descent to exact solves to another method."""
        if not state.has_moved:
            self.is_exhausted = self.is_descent_slow or isinstance(model, MatrixModel)
            self.is_descent_slow = True
        if rate > SLOW_RATE and estimated_gap < NEAR_GAP * state.value:
            self.slow_iteration_count += 1
            if self.slow_iteration_count > SLOW_ITERATIONS_BEFORE_EXACT:
                self.is_descent_slow = True
            if self.slow_iteration_count >= MAX_SLOW_ITERATIONS:
                self.is_exhausted = True
