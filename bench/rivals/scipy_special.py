"""The formulas with SciPy's special functions."""

from functools import partial

import numpy as np

from ..cases import Case
from ..data import Inputs
from ..operations import Call
from .common import prepare_numpy_call


def prepare_kernel(case: Case, inputs: Inputs, threads: int) -> Call:
    from scipy import special

    if case.classes > 2 and case.operation != "sigmoid":
        return prepare_numpy_call(
            case,
            inputs,
            partial(special.softmax, axis=-1),
            lambda z, y: -np.einsum("ik,ik->i", special.log_softmax(z, axis=1), y),
        )
    return prepare_numpy_call(
        case, inputs, special.expit, lambda z, y: (1 - y) * z - special.log_expit(z)
    )
