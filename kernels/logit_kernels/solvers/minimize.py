"""The solver's one loop."""

import math

from .convergence import check_convergence
from .line_search import search_line
from .state import Outcome, SolverState
from .step_solver import Step, StepSolver


def minimize(state: SolverState, step_solver: StepSolver) -> None:
    """Iterate until the fit ends, reaches `max_iter`, or needs another step solver.

    `state.outcome` is still UNFINISHED in the last two cases.
    """
    should_stop = state.options.should_stop
    state.previous_gap_estimate = math.inf
    while state.is_running and step_solver.can_continue(state):
        if should_stop is not None and should_stop(state):
            state.outcome = Outcome.STOPPED
            return
        state.iteration_count += 1
        step = step_solver.compute_step(state)
        if state.options.verbose:
            _print_progress(state, step)
        if check_convergence(state, step_solver, step):
            return
        search_line(state, step_solver.create_line(state, step))
        step_solver.update_model(state, step)
        state.previous_gap_estimate = step.estimated_gap


def _print_progress(state: SolverState, step: Step) -> None:
    print(
        f"iteration {state.iteration_count:3}  objective {state.value:<18.12g}"
        f"estimated gap {step.estimated_gap / max(state.value, 1e-300):.1e}  "
        f"passes {state.problem.data.passes.count}",
        flush=True,
    )
