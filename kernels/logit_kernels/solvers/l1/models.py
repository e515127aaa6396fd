"""The objective's quadratic model on a working set, with its Hessian as a matrix or as columns.

Both work on centred columns, which decouples the intercept from the coefficients.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf

from ... import tuning
from ...backends.contract import Array
from ..factor import call_lapack
from ..loops import centre_matrix
from ..loss_hessian import LossHessian
from ..problem import Problem
from ..state import SolverState
from ..step_limit import limit_step_length
from . import descent
from .ordering import create_sweep_order
from .store import ColumnStore

# This fraction of the diagonal is added to it, and exceeds a Hessian's rounding error.
RIDGE = 1e-13
# One step changes the intercept by at most this much, so that the rows keep some curvature.
MAX_INTERCEPT_CHANGE = 5.0


class WorkingSetMinimum(NamedTuple):
    end: Array
    predicted_decrease: float
    is_solved: bool


def _try_cholesky(matrix: Array) -> Array | None:
    factor, status = call_lapack(len(matrix), dpotrf, matrix.T, lower=0, clean=0, overwrite_a=1)
    return None if status else factor.T


class QuadraticModel(ABC):
    """A model in the parameters `indices`. Its Hessian may serve later points and penalties."""

    hessian: LossHessian
    creation_ns: float
    solve_ns = 0.0  # This and the next describe the last call of `minimize`.
    has_reached_sweep_limit = False

    def __init__(self, state: SolverState, indices: Array) -> None:
        self.indices = indices
        self.l2 = state.problem.penalty.l2
        self.step_count = 0

    @abstractmethod
    def minimize(
        self, state: SolverState, relative_tolerance: float, absolute_tolerance: float
    ) -> WorkingSetMinimum:
        """Minimize the model plus the penalty from `state.point`.

        A decrease above `absolute_tolerance` may fall short by the fraction `relative_tolerance`.
        A smaller one is solved until its step can serve as a dual point.
        """

    @abstractmethod
    def limit_step_length(self, point: Array, step: Array) -> float:
        """Return the longest multiple of `step` for which the model is meaningful."""


class MatrixModel(QuadraticModel):
    """The Hessian of all the outputs of some `columns`, as a float64 matrix."""

    def __init__(self, state: SolverState, columns: Array, has_exact_solves: bool = True) -> None:
        problem = state.problem
        super().__init__(state, problem.layout.get_indices(columns))
        self.has_exact_solves = has_exact_solves
        has_all_columns = len(columns) == problem.layout.column_count
        source = problem if has_all_columns else problem.select_columns(columns)
        layout = source.layout
        self.creation_ns = source.data.costs.hessian_ns + tuning.MATRIX_NS
        matrix = source.compute_loss_hessian(state.point[self.indices])
        self.hessian = LossHessian(
            source, state.point, matrix, None if has_all_columns else self.indices
        )
        source.add_penalty_curvature(matrix)
        ridge = RIDGE * (1 + len(matrix) / 100) * matrix.diagonal() + 1e-290
        means = np.zeros(layout.size)
        if layout.fit_intercept:
            # An output's entries against its own intercept are its curvature-weighted column sums.
            blocks = matrix.reshape(
                layout.output_count, layout.output_size, layout.output_count, -1
            )
            sums = np.einsum("aja->aj", blocks[..., -1])
            layout.get_coef(means)[:] = sums[:, :-1] / np.maximum(sums[:, -1:], 1e-300)
            centre_matrix(matrix, layout.as_table(means))
        gradient = state.gradient[self.indices]
        order = create_sweep_order(len(matrix))
        self.quadratic = descent.Gram(matrix, ridge, gradient, state.value, order, _try_cholesky)
        self.quadratic.set_parameters(self.indices, problem.penalty, means)

    def minimize(
        self, state: SolverState, relative_tolerance: float, absolute_tolerance: float
    ) -> WorkingSetMinimum:
        end, penalty = state.point.copy(), state.problem.penalty
        is_exact = self.has_exact_solves or state.failed_certificate_count > 0
        is_solved = self.quadratic.minimize(
            end,
            state.gradient,
            penalty.l1,
            penalty.l2,
            relative_tolerance,
            absolute_tolerance,
            is_exact,
        )
        # A negative decrease is rounding error.
        return WorkingSetMinimum(end, abs(self.quadratic.predicted_decrease), is_solved)

    def limit_step_length(self, point: Array, step: Array) -> float:
        return limit_step_length(self.hessian, point, step)


class ColumnModel(QuadraticModel):
    """The Hessian of the parameters in the mask `is_working`, as XᵀDX that is never formed."""

    def __init__(
        self,
        state: SolverState,
        store: ColumnStore,
        is_working: Array,
        sweep_ns: float,
        max_sweeps: int,
    ) -> None:
        problem = state.problem
        self.quadratic, indices, self.intercept_curvature = store.create_quadratic(
            problem, state.point, is_working
        )
        super().__init__(state, indices)
        if not self.quadratic.is_finite:
            problem.data.raise_non_finite()
        self.sweep_ns = sweep_ns
        self.max_sweeps = max_sweeps
        self.creation_ns = problem.data.costs.pass_ns + 3 * sweep_ns + tuning.STEP_NS
        self.hessian = LossHessian(problem, state.point)
        if self.intercept_curvature is not None:
            # The intercept is solved for in float64, so its slope is 0 within this norm's rounding.
            self.hessian.column_norms[-1] = math.sqrt(self.intercept_curvature)

    def minimize(
        self, state: SolverState, relative_tolerance: float, absolute_tolerance: float
    ) -> WorkingSetMinimum:
        end, penalty, quadratic = state.point.copy(), state.problem.penalty, self.quadratic
        tolerances = relative_tolerance, absolute_tolerance
        is_solved = quadratic.minimize(
            end, state.gradient, penalty.l1, penalty.l2, *tolerances, state.value, self.max_sweeps
        )
        self.has_reached_sweep_limit = not is_solved
        self.solve_ns = quadratic.sweep_count * self.sweep_ns
        decrease = quadratic.predicted_decrease
        if self.intercept_curvature is not None:
            slope = state.gradient[-1]
            curvature = max(self.intercept_curvature, abs(slope) / MAX_INTERCEPT_CHANGE, 1e-290)
            end[-1] -= slope / curvature
            decrease += slope * slope / curvature / 2
        return WorkingSetMinimum(end, abs(decrease), is_solved)

    def limit_step_length(self, point: Array, step: Array) -> float:
        return math.inf  # Descent has damped each column by how far it moves its rows' scores.


def estimate_matrix_ns(problem: Problem, store: ColumnStore, is_used: Array) -> float:
    """Return the cost of a MatrixModel on the columns in `is_used`, which may be infinite."""
    data = problem.data
    width = int(np.count_nonzero(is_used)) + 1
    size = width * problem.layout.output_count
    if size > tuning.MAX_MATRIX_SIZE:
        return math.inf
    if data.local_design.is_dense:
        value_ns, pair_ns = tuning.DENSE_SANDWICH_NS
        values_per_row = float(width)
    else:
        value_ns, pair_ns = tuning.SPARSE_SANDWICH_NS
        values_per_row = store.estimate_entry_count(is_used) / data.row_count + 4
    sandwich_ns = tuning.CALL_NS + data.row_count * values_per_row * (
        value_ns + values_per_row * pair_ns
    )
    factor_ns = size**2 * (2 * tuning.FACTOR_NS[0] + size * tuning.FACTOR_NS[1])
    return problem.family.sandwich_count * sandwich_ns + factor_ns
