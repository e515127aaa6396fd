"""The solver's loop, line search, refresh policy, null space and linear algebra, each by itself."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

import logit_kernels as lk
from logit_kernels.estimators.fit_inputs import FitInputs
from logit_kernels.solvers import blocks
from logit_kernels.solvers.certificate import Certificate
from logit_kernels.solvers.cholesky_step import CholeskyStep
from logit_kernels.solvers.conjugate_gradient_step import ConjugateGradientStep
from logit_kernels.solvers.hessian_operator import HessianOperator, solve_conjugate_gradients
from logit_kernels.solvers.interior_point_step import InteriorPointStep
from logit_kernels.solvers.l1.proximal_step import ProximalStep
from logit_kernels.solvers.lbfgs import LbfgsHistory
from logit_kernels.solvers.line_search import CURVATURE_CONDITION, Line, search_line
from logit_kernels.solvers.minimize import minimize
from logit_kernels.solvers.preconditioner import Preconditioner
from logit_kernels.solvers.refresh import should_refresh_hessian
from logit_kernels.solvers.solver import solve
from logit_kernels.solvers.state import Outcome, SolverOptions, SolverState
from logit_kernels.solvers.step_solver import MAX_FAILED_CERTIFICATES, Step, StepSolver


def create_problem(class_count=2, C=1.0, l1_ratio=0.0, X=None):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 6)) + 1 if X is None else X
    y = rng.integers(class_count, size=len(X))
    return FitInputs(lk.LogisticRegression(), X, y, None, None).create_problem(C, l1_ratio)


def create_state(problem, point=None, **options):
    if point is None:
        point = problem.null_space.to_canonical_point(np.linspace(0.1, 0.2, problem.size))
    return SolverState(
        problem, point, SolverOptions(1e-8, 200, refines_beyond_tol=False, **options)
    )


def create_preconditioner(state):
    return Preconditioner(HessianOperator(state.problem, state.point))


def create_proximal_step(state):
    step_solver = ProximalStep(state.problem)
    step_solver.start_fit()
    return step_solver


def create_town_frame():
    rng = np.random.default_rng(1)
    return pd.DataFrame({"age": rng.normal(size=300), "town": rng.choice(list("abcde"), 300)})


class ScriptedStep(StepSolver):
    """Gradient descent that always claims to be at the optimum, and offers a fixed gap."""

    def __init__(self, gap):
        self.gap = gap
        self.calls = []

    def compute_step(self, state):
        self.calls.append("step")
        return Step(-1e-3 * state.gradient, 0.0, is_exact=True, is_near_optimum=True)

    def compute_certificates(self, state, step):
        self.calls.append("certificate")
        return [Certificate(state.point, self.gap, state.value)]

    def create_line(self, state, step):
        self.calls.append("line")
        return Line(step.direction, -float(state.gradient @ step.direction))

    def update_model(self, state, step):
        self.calls.append("update")


def test_only_a_passing_certificate_ends_the_loop():
    state, step_solver = create_state(create_problem()), ScriptedStep(gap=1.0)
    minimize(state, step_solver)
    assert step_solver.calls == ["step", "certificate", "line", "update"] * MAX_FAILED_CERTIFICATES
    assert state.outcome is Outcome.UNFINISHED

    state, step_solver = create_state(create_problem()), ScriptedStep(gap=1e-9)
    minimize(state, step_solver)
    assert step_solver.calls == ["step", "certificate"]
    assert (state.outcome, state.gap) == (Outcome.CONVERGED, 1e-9)


def test_a_callback_stops_the_loop_before_an_iteration():
    state = create_state(create_problem(), should_stop=lambda state: state.iteration_count == 2)
    minimize(state, ScriptedStep(gap=1.0))
    assert (state.outcome, state.iteration_count) == (Outcome.STOPPED, 2)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("create_step_solver", "l1_ratio"),
    [
        (lambda state: CholeskyStep(state.problem), 0),
        (lambda state: ConjugateGradientStep(state), 0),
        (create_proximal_step, 0.7),
        (InteriorPointStep, 0),
        (InteriorPointStep, 0.7),
    ],
)
def test_each_step_solver_converges_alone(create_step_solver, l1_ratio, class_count):
    problem = create_problem(class_count, 0.3, l1_ratio)
    state = create_state(problem)
    minimize(state, create_step_solver(state))
    optimum = solve(problem, None, SolverOptions(1e-12, 200))
    assert state.outcome is Outcome.CONVERGED
    excess = problem.evaluate_objective(state.point)[0] - optimum.value
    assert excess <= state.gap + 1e-12 * optimum.value
    assert state.gap <= 1e-8 * state.value


def test_lbfgs_satisfies_the_secant_equation():
    rng = np.random.default_rng(0)
    history, curvatures = LbfgsHistory(), np.arange(1.0, 6)
    for step in rng.normal(size=(3, 5)):
        history.add_curvature_pair(step, curvatures * step)
    history.add_curvature_pair(step, -step)  # Its curvature is negative, so it is ignored.
    assert_allclose(history.compute_direction(-curvatures * step, np.copy), step)


@pytest.mark.parametrize("scale", [1, 30, 1e6])
def test_the_line_search_meets_wolfes_conditions(scale):
    state = create_state(create_problem())
    direction = -scale * np.linalg.solve(state.problem.compute_hessian(state.point), state.gradient)
    start_value, descent = state.value, -float(state.gradient @ direction)
    search_line(state, Line(direction, descent))
    assert state.value < start_value
    assert state.gradient @ direction > -CURVATURE_CONDITION * descent
    assert state.has_overshot == (scale > 1)


def test_the_line_search_extends_a_short_step_up_to_its_limit():
    for max_length, expected_length in ((0.5, 0.5), (3, 2), (math.inf, 4)):
        state = create_state(create_problem())
        start, direction = state.point, -1e-6 * state.gradient
        search_line(state, Line(direction, -float(state.gradient @ direction), max_length))
        assert_allclose(state.point - start, expected_length * direction)


def test_a_failed_line_search_leaves_the_point():
    state = create_state(create_problem())
    start = state.point
    search_line(state, Line(-state.gradient, 1.0, evaluate=lambda _: (math.nan, state.gradient)))
    assert state.point is start
    assert not state.has_moved


@pytest.mark.parametrize(
    ("step_count", "relative_cost", "is_far", "rate", "expected"),
    [
        (1, 1, True, 0.001, True),  # The Hessian is cheap and the point is far.
        (1, 20, True, 0.001, False),
        (9, 1, False, 0.001, False),  # Convergence is fast.
        (2, 20, False, 0.2, False),  # Slow steps have not yet cost half a Hessian.
        (10, 20, False, 0.2, True),
        (4, 1000, False, 0.9, True),  # Convergence has stagnated.
    ],
)
def test_the_refresh_policy(step_count, relative_cost, is_far, rate, expected):
    state = create_state(create_problem())
    arguments = step_count, relative_cost, is_far, rate
    assert should_refresh_hessian(state, *arguments) == expected
    state.step_length = 0.01
    assert should_refresh_hessian(state, *arguments)


@pytest.mark.parametrize("class_count", [2, 3])
def test_conjugate_gradients_give_the_newton_step(class_count):
    problem = create_problem(class_count)
    point = problem.null_space.to_canonical_point(np.linspace(-0.2, 0.2, problem.size))
    state = create_state(problem, point)
    preconditioner = create_preconditioner(state)
    operator = preconditioner.operator
    residual = operator.to_centred_gradient(-state.gradient)
    step, is_solved = solve_conjugate_gradients(
        operator, residual, preconditioner.solve, lambda fraction, _: fraction < 1e-24, 200
    )
    expected = np.linalg.solve(problem.compute_hessian(point), -state.gradient)
    assert is_solved
    step = problem.null_space.to_canonical_point(operator.from_centred_step(step))
    assert_allclose(step, expected, atol=1e-9)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("class_count", [2, 3, 4])
def test_moves_in_the_null_space_keep_the_loss_and_minimize_the_penalty(class_count, l1_ratio):
    problem = create_problem(class_count, 1, l1_ratio, create_town_frame())
    layout, penalty = problem.layout, problem.penalty

    def compute_penalty(point):
        return penalty.add_l2_term(point, None) + penalty.compute_l1_value(point)

    start = np.random.default_rng(0).normal(size=problem.size) + 2
    end = start.copy()
    problem.null_space.minimize_penalty_along(end, problem.data.column_groups)
    end_penalty = compute_penalty(end)
    start_loss = problem.evaluate_objective(start)[0] - compute_penalty(start)
    assert problem.evaluate_objective(end)[0] - end_penalty == pytest.approx(start_loss)
    group_shift = np.zeros(problem.size)
    layout.get_coef(group_shift)[0, 1:] = 1
    best = minimize_scalar(lambda length: compute_penalty(end + length * group_shift))
    assert end_penalty <= best.fun + 1e-9
    assert end_penalty < compute_penalty(start)


def test_softmax_excludes_one_class_of_each_undetermined_column():
    problem = create_problem(3)
    is_variable, diagonal = np.ones(problem.size, bool), np.arange(float(problem.size))
    exclude = problem.null_space.exclude_reference_classes
    # The L2 penalty determines the shift of every column but the intercept.
    assert np.flatnonzero(~exclude(is_variable, diagonal, True)).tolist() == [problem.size - 1]
    assert np.flatnonzero(~exclude(is_variable, diagonal, False)).tolist() == list(range(14, 21))


def test_a_frames_column_groups_are_not_rediscovered(monkeypatch):
    frame = create_town_frame()
    indicators = pd.get_dummies(frame, dtype=float).to_numpy()
    assert create_problem(X=indicators).data.column_groups == [slice(1, 6)]
    monkeypatch.delattr(blocks, "sum_with_random_weights")
    for X in (frame, lk.pack(frame)):
        data = create_problem(X=X).data
        assert data.column_groups == [slice(1, 6)]
        assert data.select_columns(np.arange(1, 6)).column_groups == [slice(0, 5)]
        assert data.select_columns(np.arange(5)).column_groups == []
