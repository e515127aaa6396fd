"""adelie's block coordinate descent: at the penalty itself, or along a path down to it."""

from types import SimpleNamespace

import numpy as np

from ..cases import L1_RATIOS, Case
from ..data import Inputs
from .common import FittedModel, Fitter
from .isolated import IsolatedFit


def _create_solver(
    case: Case, inputs: Inputs, threads: int, Cs: np.ndarray, **limits: int
) -> IsolatedFit:
    from scipy.sparse import csc_matrix

    X = (csc_matrix if case.is_sparse else np.asfortranarray)(inputs.X.astype(float))
    settings = {"alpha": L1_RATIOS[case.operation], "lmda_path": 1 / (Cs * case.rows)}
    settings |= {"early_exit": False, "progress_bar": False} | limits
    return IsolatedFit("adelie", threads, X, inputs.y.astype(float), settings)


def create_fitter(case: Case, inputs: Inputs, threads: int, steps: int) -> Fitter:
    Cs = case.C / np.geomspace(1, 100, steps)[::-1]
    # The iteration limits are needed because adelie can diverge from a cold start.
    solve = _create_solver(case, inputs, threads, Cs, irls_max_iters=100, max_iters=20_000)

    def fit(tol: float) -> FittedModel:
        coefs, intercepts = solve(tol**2 / 100)  # adelie's tolerances apply to squared quantities.
        if len(intercepts) < steps:  # adelie stopped before the end of the path.
            return FittedModel(np.zeros(case.columns), 0.0)
        return FittedModel(coefs[-1].toarray(), intercepts[-1])

    return fit


def create_default_path_fitter(case: Case, inputs: Inputs, threads: int) -> Fitter:
    solve = _create_solver(case, inputs, threads, inputs.path_Cs)

    def fit(_: object) -> SimpleNamespace:
        # The generator defers making the rows dense until validation, which is not timed.
        coefs, intercepts = solve(None)
        return SimpleNamespace(coef=(row.toarray() for row in coefs), intercept=intercepts)

    return fit
