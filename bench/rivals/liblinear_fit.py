"""Multi-core LIBLINEAR, which unlike scikit-learn's copy can leave the intercept unpenalised."""

import ctypes
from collections.abc import Callable

import numpy as np

from ..cases import L1_RATIOS, Case
from ..data import Inputs
from .common import FittedModel, Fitter

# These are values of LIBLINEAR's -s option, for logistic regression.
L2_PRIMAL_SOLVER = 0
L1_SOLVER = 6
L2_DUAL_SOLVER = 7


def _create_trainer(case: Case, inputs: Inputs) -> Callable[[str], FittedModel]:
    from liblinear import liblinearutil as liblinear
    from scipy.sparse import csr_matrix

    problem = liblinear.problem(inputs.y.astype(float), csr_matrix(inputs.X, dtype=float), bias=1)
    # The -q option alone still calls back into Python for each line, so a C function replaces it.
    discard_output = ctypes.cast(ctypes.CDLL(None).strlen, ctypes.CFUNCTYPE(None, ctypes.c_char_p))

    def train_model(flags: str) -> FittedModel:
        options = liblinear.parameter(f"{flags} -c {case.C} -B 1 -q")
        options.print_func = discard_output
        model = liblinear.train(problem, options)
        sign = 1 if model.get_labels()[0] == 1 else -1
        w = sign * np.ctypeslib.as_array(model.w, (case.columns + 1,))
        return FittedModel(w[:-1], w[-1])

    return train_model


def create_fitter(case: Case, inputs: Inputs, threads: int) -> Fitter:
    train_model = _create_trainer(case, inputs)
    solver = L1_SOLVER if L1_RATIOS[case.operation] else L2_PRIMAL_SOLVER
    return lambda tol: train_model(f"-s {solver} -R -e {tol} -m {threads}")


def create_dual_fitter(case: Case, inputs: Inputs, threads: int) -> Fitter:
    """Return a Fitter for the dual solver, which always penalises the intercept."""
    train_model = _create_trainer(case, inputs)
    flags = f"-s {L2_DUAL_SOLVER}"
    return lambda _: train_model(flags)
