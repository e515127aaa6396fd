"""The formulas in NumPy."""

import numpy as np

from ..cases import Case
from ..data import Inputs
from ..operations import Call
from .common import prepare_numpy_call, prepare_stack


def sigmoid(z: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-z))


def compute_losses(z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each row's loss. This is faster than np.logaddexp, which is not vectorised."""
    return np.maximum(z, 0) - y * z + np.log1p(np.exp(-np.abs(z)))


def softmax(z: np.ndarray) -> np.ndarray:
    terms = np.exp(z - z.max(axis=-1, keepdims=True))
    return terms / terms.sum(axis=-1, keepdims=True)


def compute_softmax_losses(z: np.ndarray, y: np.ndarray) -> np.ndarray:
    shifted_scores = z - z.max(axis=1, keepdims=True)
    return np.log(np.exp(shifted_scores).sum(axis=1)) - np.einsum("ik,ik->i", shifted_scores, y)


def prepare_kernel(case: Case, inputs: Inputs, threads: int) -> Call:
    if case.operation == "stack":
        return prepare_stack(case, inputs, np.asarray, sigmoid, compute_losses)
    if case.classes > 2 and case.operation != "sigmoid":
        return prepare_numpy_call(case, inputs, softmax, compute_softmax_losses)
    return prepare_numpy_call(case, inputs, sigmoid, compute_losses)
