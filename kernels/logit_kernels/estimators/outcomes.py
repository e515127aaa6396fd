"""The ConvergenceWarning for each outcome of a fit that did not converge."""

import math
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..inference.identification import find_separating_columns
from ..inference.table import format_names
from ..solvers.problem import Problem
from ..solvers.state import FitResult, Outcome
from .fit_inputs import FitInputs


def _format_separating_columns(inputs: FitInputs, problem: Problem, fit: FitResult) -> str:
    """Return a clause such as "column 'age' separates"."""
    with inputs.handle_solver_errors():
        indices = find_separating_columns(problem, fit.point, fit.separation)
    columns = (indices if inputs.kept_columns is None else inputs.kept_columns[indices]).tolist()
    fixed_columns = set(inputs.fixed_columns)
    separating_columns = set(columns)
    for reference, span in inputs.reference_levels.items():
        # A reference level is fixed at 0. If it separates, all the other levels diverge together.
        other_levels = set(range(span.start, span.stop)) - fixed_columns
        if len(other_levels) > 1 and other_levels <= separating_columns:
            coef, _ = inputs.to_coefficients(problem, fit.point)
            signs = np.sign(coef[:, list(other_levels)])
            if (signs == signs[:, :1]).all():
                columns = [reference] + [column for column in columns if column not in other_levels]
    if not columns:
        return "the offset or the intercept separates"
    coef_names = inputs.get_coef_names()
    names = format_names([coef_names[column] for column in columns])
    return f"column {names} separates" if len(columns) == 1 else f"columns {names} separate"


def warn_unless_converged(
    inputs: FitInputs, problem: Problem, fit: FitResult, max_iter: int
) -> None:
    """Warn with the cause and the remedy. The stack level is for a call from a public function."""
    if fit.outcome in (Outcome.CONVERGED, Outcome.STOPPED):
        return
    gap = fit.relative_gap
    bound = (
        "This kind of fit has no bound on its distance from the optimum."
        if math.isnan(gap)
        else f"The objective exceeds its lowest value by at most {gap:.1e} of itself (dual_gap_)."
    )
    if fit.outcome is Outcome.SEPARATED:
        cause = _format_separating_columns(inputs, problem, fit)
        message = (
            f"Perfect separation: {cause} all or some of the rows by class, and the penalty is "
            "absent or too weak to matter. The size of the coefficients is arbitrary. "
            f"{bound} Use a smaller C, or for two classes, penalty='firth'."
        )
    elif fit.outcome is Outcome.UNFINISHED:
        message = (
            f"The fit did not converge within max_iter={max_iter} iterations. {bound} "
            "Raise max_iter."
        )
    else:
        message = (
            f"The fit did not converge: rounding errors stopped its progress. {bound} "
            "The terms of the scores cancel in nearly all of float64's digits. Replace nearly "
            "dependent columns by their differences, or use a smaller C."
        )
    warnings.warn(message, ConvergenceWarning, stacklevel=3)
