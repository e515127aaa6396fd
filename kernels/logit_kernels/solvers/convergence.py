"""The tests that end a fit early: a passing certificate, and separation."""

from .certificate import Certificate
from .separation import find_separation
from .state import NEGLIGIBLE_DECREASE, Outcome, SolverState
from .step_solver import Step, StepSolver

# A penalty that lets the objective fall below this fraction of the null model's loss has no effect
# that float64 probabilities could show.
VANISHED_OBJECTIVE = 1e-30
# Newton's decrement falls quadratically near an optimum, and by a factor of e where there is none.
# One that keeps this fraction of its last value therefore suggests separation.
LINEAR_RATE = 0.05


def check_convergence(state: SolverState, step_solver: StepSolver, step: Step) -> bool:
    """End the fit if `step` allows it, and return whether it has ended."""
    if step.is_exact and _try_finish_separated(state, step.estimated_gap):
        return True
    # Separated data has no optimum to certify, so its fit continues until its loss has vanished.
    if not step.is_near_optimum or state.separation is not None:
        return False
    if state.problem.is_certifiable:
        for certificate in step_solver.compute_certificates(state, step):
            if try_accept_certificate(state, certificate):
                return True
    if step.is_exact:
        # The method has no better dual point here. Either no optimum exists, or it is too weak.
        detect_separation(state)
        if state.separation is None:
            state.failed_certificate_count += 1
    return state.separation is None and step_solver.try_finish_by_estimate(state, step)


def try_accept_certificate(state: SolverState, certificate: Certificate) -> bool:
    """End the fit at the certified point, if its gap is within `max_gap` and an optimum exists."""
    if not certificate.is_within(state.max_gap / max(state.value, 1e-300)):
        return False
    if state.options.is_initial_fit:
        # A start is not worth the test for separation, so a doubtful one is rejected.
        if not (state.is_separation_known or certificate.is_interior):
            return False
    elif not certificate.proves_overlap:
        detect_separation(state)
    if state.separation is not None:
        return False
    state.point = certificate.point
    state.value = certificate.value
    state.gap = certificate.gap
    state.outcome = Outcome.CONVERGED
    return True


def detect_separation(state: SolverState) -> None:
    """Set `state.separation`. The exact test does not depend on the point, so it runs only once."""
    if not (state.is_separation_known or state.options.is_initial_fit):
        state.separation = find_separation(state.problem, state.point)
        state.is_separation_known = state.problem.is_certifiable


def _has_objective_vanished(state: SolverState) -> bool:
    """Return whether a penalty or bounds have let the objective fall as if they were absent."""
    problem = state.problem
    if problem.penalty.is_bounded and problem.has_unpenalised_columns:
        fraction = NEGLIGIBLE_DECREASE
    elif problem.penalty.is_zero:
        return False
    else:
        fraction = VANISHED_OBJECTIVE
    if not (state.options.detects_separation and state.value < fraction * problem.null_loss):
        return False
    # An offset that leaves no loss by itself is not separation.
    return state.value < fraction * problem.evaluate_objective(problem.get_null_point())[0]


def _try_finish_separated(state: SolverState, estimated_gap: float) -> bool:
    """End the fit if the data is separated and the separated rows' loss has vanished."""
    negligible_loss = NEGLIGIBLE_DECREASE * state.problem.null_loss
    if not _has_objective_vanished(state):
        if not estimated_gap <= max(state.negligible_decrease, negligible_loss):
            return False
        is_linear = estimated_gap >= LINEAR_RATE * state.previous_gap_estimate
        if is_linear or state.value <= negligible_loss:
            detect_separation(state)
        if state.separation is None:
            return False
    state.outcome = Outcome.SEPARATED
    return True
