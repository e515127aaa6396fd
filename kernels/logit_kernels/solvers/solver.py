"""A whole fit: choosing a start and a sequence of step solvers, and bounding the final gap."""

import math
from collections.abc import Iterator
from enum import Enum

from .. import tuning
from ..backends.contract import Array
from .cholesky_step import CholeskyStep, FactorisedHessian
from .conjugate_gradient_step import ConjugateGradientStep
from .convergence import try_accept_certificate
from .interior_point_step import InteriorPointStep
from .l1.proximal_step import ProximalStep
from .loss_hessian import LossHessian
from .minimize import minimize
from .problem import Problem
from .row_space import RowSpace
from .separation import Separation
from .state import Outcome, SolverOptions, SolverState
from .step_solver import StepSolver

# A start with this multiple of the null model's loss is worth a pass to compare it with that model.
MAX_START_LOSS_FACTOR = 10
# A sample whose fit takes more iterations is nearly separated, and would be a poor start.
MAX_SAMPLE_ITERATIONS = 20
# The row space is solved to this fraction of `tol`, since mapping its solution back loses digits.
ROW_SPACE_ACCURACY = 1e-4


class Method(Enum):
    NEWTON = "Newton, with L-BFGS corrections between Hessians"
    CG = "truncated Newton, by conjugate gradients"
    CG_THEN_NEWTON = "CG, and Newton once that has cost as much as two Hessians"
    ROW_SPACE = "CG_THEN_NEWTON, from the solution of a problem with a column for each row"
    CG_THEN_ROW_SPACE = "CG, restarted from that solution once it has cost as much"
    PROXIMAL = "proximal Newton on a working set"


def solve(
    problem: Problem,
    start: Array | None,
    options: SolverOptions,
    proximal_step: ProximalStep | None = None,
) -> SolverState:
    """Minimize `problem` from `start`, or from a start of the solver's choice if that is None.

    A path passes the same `proximal_step` for each penalty, so that its caches are reused.
    """
    if problem.layout.fit_intercept and not problem.null_loss:
        # There is only one class, as in some folds, so the intercept alone separates the rows.
        state = SolverState(problem, problem.get_null_point(), options)
        state.outcome = Outcome.SEPARATED
        return state

    sample = None
    if (start is None or problem.penalty.is_smooth) and should_sample(problem):
        sample = Problem(problem.data.sample.data, problem.penalty)
    is_cold = start is None and options.max_iter > 0
    hessian_ns = (sample or problem).data.costs.hessian_ns
    method = choose_method(problem, hessian_ns, is_cold)
    if is_cold and sample is not None:
        start = _solve_sample(sample, problem.data.sample_size)
    elif method is Method.ROW_SPACE:
        start = _solve_row_space(problem, options)
    state = _create_state(problem, start, options)

    for step_solver in _iterate_step_solvers(state, method, sample, proximal_step):
        minimize(state, step_solver)
        if not state.is_running:
            break
    if state.outcome is not Outcome.CONVERGED and not options.is_initial_fit:
        _bound_final_gap(state)
    if not problem.penalty.is_smooth:
        # A large column's rounding error can mask this decrease during the iterations.
        problem.null_space.minimize_penalty_along(state.point)
    problem.null_space.to_canonical_point(state.point)
    return state


def should_sample(problem: Problem) -> bool:
    """Return whether a sample of the rows gives a good Hessian for much less than all of them."""
    data = problem.data
    # Where one class has nearly all rows, a few of them hold the curvature, and a sample has less.
    minority_count = data.row_count - max(data.class_counts.tolist())
    informative_count = max(min(data.row_count, 4 * minority_count), data.row_count // 6)
    return (
        informative_count >= tuning.MIN_ROWS_PER_SAMPLED_ROW * data.sample_size
        and data.sample_size >= tuning.MIN_SAMPLED_ROWS_PER_PARAMETER * problem.size
        and data.costs.hessian_ns > tuning.MIN_SAMPLED_HESSIAN_NS
    )


def choose_method(problem: Problem, hessian_ns: float, is_cold: bool) -> Method:
    """Choose from the shape and the cost of a Hessian. `is_cold` says that there is no start."""
    data, penalty = problem.data, problem.penalty
    if not penalty.is_smooth:
        return Method.PROXIMAL
    if problem.is_small:
        return Method.NEWTON
    has_row_space = (
        data.row_count
        < min(tuning.MAX_ROW_SPACE_FRACTION * data.column_count, tuning.MAX_MATRIX_SIZE)
        and data.dense_values is not None
        and not penalty.is_zero
        and penalty.column_terms.factors is None
    )
    if has_row_space and is_cold and data.row_count <= tuning.MAX_ROW_SPACE_ROWS:
        return Method.ROW_SPACE
    has_matrix = problem.size <= tuning.MAX_MATRIX_SIZE
    if has_matrix and hessian_ns <= tuning.MAX_FACTOR_PASSES * data.costs.pass_ns:
        return Method.NEWTON
    if has_row_space:
        return Method.CG_THEN_ROW_SPACE
    return Method.CG_THEN_NEWTON if has_matrix else Method.CG


def _create_state(problem: Problem, start: Array | None, options: SolverOptions) -> SolverState:
    """Return the state at `start`, or at the null model if that is much better."""
    if start is None:
        return SolverState(problem, problem.get_null_point(), options)
    state = SolverState(problem, problem.penalty.clip_to_bounds(start), options)
    if state.value > min(problem.get_null_value(), MAX_START_LOSS_FACTOR * problem.null_loss):
        state.move_if_better(problem.get_null_point())
    return state


def _iterate_step_solvers(
    state: SolverState, method: Method, sample: Problem | None, proximal_step: ProximalStep | None
) -> Iterator[StepSolver]:
    """Yield the step solvers of `method`. Each continues from where the one before it stopped."""
    problem, data = state.problem, state.problem.data
    if method is Method.PROXIMAL:
        proximal_step = proximal_step or ProximalStep(problem)
        proximal_step.start_fit()
        yield proximal_step
    elif method is Method.NEWTON:
        yield CholeskyStep(problem, sample)
    elif method is Method.CG_THEN_ROW_SPACE:
        # The Gram matrix of the rows costs about a third as many products as there are rows.
        yield ConjugateGradientStep(state, data.row_count / 3)
        state.move_if_better(_solve_row_space(problem, state.options))
        yield ConjugateGradientStep(state)
    elif method is Method.CG or problem.size > tuning.MAX_MATRIX_SIZE:
        yield ConjugateGradientStep(state)
    else:
        hessian_passes = (sample or problem).data.costs.hessian_ns / data.costs.pass_ns
        yield ConjugateGradientStep(state, 2 * hessian_passes)
        yield CholeskyStep(problem, sample)
    if not state.options.is_initial_fit:
        yield InteriorPointStep(state)


def _solve_sample(sample: Problem, row_count: int) -> Array | None:
    """Return the optimum of `sample`, which has about `row_count` rows, or None on failure."""
    # Sampling error alone gives a relative gap of about size / row_count on all the rows.
    tol = sample.size / row_count / 4
    options = SolverOptions(
        tol, MAX_SAMPLE_ITERATIONS, refines_beyond_tol=False, is_initial_fit=True
    )
    state = solve(sample, None, options)
    return state.point if state.outcome is Outcome.CONVERGED else None


def _solve_row_space(problem: Problem, options: SolverOptions) -> Array | None:
    row_space = RowSpace(problem)
    if row_space.has_failed:
        return None
    tol = ROW_SPACE_ACCURACY * options.tol
    options = SolverOptions(
        tol, options.max_iter, refines_beyond_tol=False, detects_separation=False
    )
    return row_space.expand_point(solve(row_space.problem, None, options).point)


def _bound_final_gap(state: SolverState) -> None:
    """Set the gap and the outcome of a fit that has ended without a certificate."""
    if not state.problem.is_certifiable:
        state.gap = math.nan
    elif state.separation is not None:
        _bound_separated_gap(state, state.separation)
    elif state.outcome is not Outcome.SEPARATED:
        _bound_unfinished_gap(state)
    if state.separation is not None and state.outcome is not Outcome.STOPPED:
        state.outcome = Outcome.SEPARATED


def _bound_separated_gap(state: SolverState, separation: Separation) -> None:
    """Removing rows lowers the objective, so the remainder's certificate bounds the infimum."""
    if separation.is_complete and state.problem.penalty.is_zero:
        state.gap = state.value
        return
    tol = state.options.tol / 2
    options = SolverOptions(
        tol, state.options.max_iter, refines_beyond_tol=False, detects_separation=False
    )
    remainder = solve(separation.remainder, state.point, options)
    lower_bound = max(remainder.value - remainder.gap, 0)
    exceeds_max_gap = lower_bound > 0 and state.value - lower_bound > state.max_gap
    if exceeds_max_gap and state.outcome is Outcome.SEPARATED:
        # A fast method has missed a direction in which the remaining rows' loss still falls.
        state.outcome = Outcome.UNFINISHED
        minimize(state, InteriorPointStep(state))
    state.gap = max(state.value - lower_bound, 0)


def _bound_unfinished_gap(state: SolverState) -> None:
    """Certify the current point with whichever dual point is cheap. Its gap may exceed `tol`."""
    problem, point = state.problem, state.point
    if problem.penalty.is_smooth and problem.size <= tuning.MAX_RETAINED_MATRIX_SIZE:
        model = FactorisedHessian(problem, point)
        dual = state.create_dual_point(model.hessian, point)
        dual.add_correction(model.factor.solve(-state.gradient))
    else:
        dual = state.create_dual_point(LossHessian(problem, point), point)
    certificate = dual.compute_certificate(min(state.gap, state.value), is_precise=True)
    state.gap = min(state.gap, certificate.gap)
    if state.outcome is not Outcome.STOPPED:
        try_accept_certificate(state, certificate)
