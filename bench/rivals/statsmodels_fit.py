"""statsmodels' Logit. The timing includes the summary's statistics, but not their formatting."""

import numpy as np

from ..cases import Case
from ..data import Inputs
from .common import FittedModel, Fitter


def create_fitter(case: Case, inputs: Inputs, threads: int) -> Fitter:
    from statsmodels.discrete.discrete_model import Logit

    X = np.column_stack([inputs.X.toarray() if case.is_sparse else inputs.X, np.ones(case.rows)])

    def fit(tol: float) -> FittedModel:
        result = Logit(inputs.y, X, check_rank=False).fit(tol=tol, disp=False)
        _ = result.bse, result.pvalues, result.conf_int(), result.llf
        return FittedModel(result.params[:-1], result.params[-1])

    return fit
