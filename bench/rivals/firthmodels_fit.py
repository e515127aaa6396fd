"""firthmodels' Newton method, on its Numba backend."""

from ..cases import Case
from ..data import Inputs
from .common import Fitter


def create_fitter(case: Case, inputs: Inputs, threads: int) -> Fitter:
    from firthmodels import FirthLogisticRegression as Model

    X = inputs.X.toarray() if case.is_sparse else inputs.X
    Model().fit(X[:100, :2], inputs.y[:100])  # This compiles it before any timing.
    return lambda tol: Model(gtol=tol, xtol=tol, max_iter=200).fit(X, inputs.y)
