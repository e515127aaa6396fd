"""tabmat's two products on a frame's own columns, with NumPy between them."""

import numpy as np

from ..cases import Case
from ..data import Inputs
from ..operations import Call, Skipped
from .common import create_evaluator
from .numpy_by_hand import compute_losses, sigmoid


def prepare_kernel(case: Case, inputs: Inputs, threads: int) -> Call:
    import pandas as pd
    import tabmat

    if case.classes > 2:
        raise Skipped("multiplies a category by one vector at a time")
    # The tail check passes an array in place of a frame.
    X = tabmat.from_df(pd.DataFrame(inputs.table))
    evaluate = create_evaluator(case.operation, sigmoid, compute_losses, case.rows)
    y = inputs.y.astype(np.float64)
    return lambda: evaluate(X.matvec(inputs.w), y, None, X.transpose_matvec)
