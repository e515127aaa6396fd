"""PyTorch, on the arrays of a sparse matrix as they are, or on both its CSR and its CSC form."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from ..cases import Case
from ..data import Inputs
from ..operations import Call
from .common import convert_inputs, create_evaluator, encode_one_hot, prepare_stack


def prepare_kernel(
    case: Case, inputs: Inputs, threads: int, has_both_formats: bool = False
) -> Call:
    import torch

    def to_tensor(array: Any) -> Any:
        # PyTorch warns about read-only arrays, and that its CSR support is in beta.
        with warnings.catch_warnings(action="ignore"):
            if not hasattr(array, "tocsr"):
                return None if array is None else torch.from_numpy(np.asarray(array))
            if has_both_formats:
                array = array.tocsr()
            create = torch.sparse_csr_tensor if array.format == "csr" else torch.sparse_csc_tensor
            return create(array.indptr, array.indices, array.data, array.shape)

    def compute_losses(z: np.ndarray, y: np.ndarray) -> np.ndarray:
        if z.ndim == 1:
            return torch.nn.functional.binary_cross_entropy_with_logits(z, y, reduction="none")
        return torch.nn.functional.cross_entropy(z, y, reduction="none")

    if case.operation == "sigmoid":
        return partial(torch.sigmoid, to_tensor(*inputs.get_arguments("sigmoid")))
    if case.operation == "stack":
        cross_entropy = partial(
            torch.nn.functional.binary_cross_entropy_with_logits, reduction="none"
        )
        return prepare_stack(
            case, inputs, to_tensor, torch.sigmoid, lambda z, y: cross_entropy(z, y.expand_as(z))
        )
    matrix, y, w, row_weights = convert_inputs(inputs)
    link = torch.sigmoid if case.classes == 2 else partial(torch.softmax, dim=-1)
    X, w_transposed, targets, row_weights = map(
        to_tensor, (matrix, w.T, encode_one_hot(y, w), row_weights)
    )
    if case.operation == "score":
        X = X[0] if inputs.get_arguments("score")[0].ndim == 1 else X
        return lambda: link(X @ w_transposed)
    evaluate = create_evaluator(case.operation, link, compute_losses, case.rows)
    X_transposed = to_tensor(matrix.T)
    rmatvec = (
        X_transposed.mv
        if case.classes == 2
        else (lambda r: (X_transposed @ r).T if case.is_sparse else r.T @ X)
    )
    return lambda: evaluate(X @ w_transposed, targets, row_weights, rmatvec)
