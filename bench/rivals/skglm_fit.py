"""skglm's proximal Newton on working sets."""

import numpy as np

from ..cases import L1_RATIOS, Case
from ..data import Inputs, Matrix
from .common import Fitter


def create_fitter(case: Case, inputs: Inputs, threads: int) -> Fitter:
    from skglm import GeneralizedLinearEstimator, datafits, penalties, solvers

    penalty = penalties.L1_plus_L2(1 / (case.C * case.rows), L1_RATIOS[case.operation])
    X = inputs.X.tocsc() if case.is_sparse else np.asfortranarray(inputs.X)

    def fit(tol: float, X: Matrix = X, y: np.ndarray = inputs.y) -> object:
        solver = solvers.ProxNewton(tol=tol, max_iter=100)
        return GeneralizedLinearEstimator(datafits.Logistic(), penalty, solver).fit(X, y)

    # A small fit compiles every function before any timing.
    warm_up_matrix = np.asfortranarray(np.eye(4), X.dtype)
    fit(1e-9, type(X)(warm_up_matrix) if case.is_sparse else warm_up_matrix, np.arange(4) % 2)
    return fit
