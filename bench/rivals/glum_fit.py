"""glum's iteratively reweighted least squares."""

from ..cases import L1_RATIOS, Case
from ..data import Inputs
from .common import Fitter


def create_fitter(case: Case, inputs: Inputs, threads: int) -> Fitter:
    from glum import GeneralizedLinearRegressor as Model

    settings = {"family": "binomial", "l1_ratio": L1_RATIOS[case.operation]}
    settings |= {"alpha": 1 / (case.C * case.rows), "max_iter": 200}
    return lambda tol: Model(gradient_tol=tol, **settings).fit(inputs.table, inputs.y)
