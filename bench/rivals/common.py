"""Input conversion and formulas that several rivals share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..cases import Case
from ..data import Inputs
from ..operations import Call

# A Fitter takes a tolerance, and returns an object with `coef_` and `intercept_`.
Fitter = Callable[[float], Any]


class FittedModel(NamedTuple):
    coef_: Any
    intercept_: Any


def convert_inputs(inputs: Inputs) -> tuple[Any, Any, Any, Any]:
    """Return X, y, w and the row weights in the precision of `inputs.w`.

    The weights sum to 1, or are None if the case has none.
    """
    dtype = inputs.w.dtype
    weights = inputs.weights
    row_weights = None if weights is None else weights / weights.sum()
    return inputs.X.astype(dtype, copy=False), inputs.y.astype(dtype), inputs.w, row_weights


def encode_one_hot(y: np.ndarray, w: np.ndarray) -> np.ndarray:
    return y if w.ndim == 1 else (y[:, None] == np.arange(len(w))).astype(w.dtype)


def create_evaluator(
    operation: str,
    link: Callable[[Any], Any],
    compute_losses: Callable[[Any, Any], Any],
    row_count: int,
) -> Callable[..., Any]:
    """Return a function that evaluates `operation` from the scores, in any array library.

    Its argument `rmatvec` maps residuals r to rᵀX.
    """

    def compute_mean_loss(z: np.ndarray, y: np.ndarray, row_weights: np.ndarray | None) -> float:
        return (
            compute_losses(z, y).sum() / row_count
            if row_weights is None
            else compute_losses(z, y) @ row_weights
        )

    def evaluate_operation(
        z: np.ndarray, y: np.ndarray, row_weights: np.ndarray | None, rmatvec: Callable[[Any], Any]
    ) -> Any:
        if operation == "log_loss":
            return compute_mean_loss(z, y, row_weights)
        residuals = link(z) - y
        gradient = (
            rmatvec(residuals) / row_count
            if row_weights is None
            else rmatvec(residuals * row_weights)
        )
        return (
            gradient
            if operation == "gradient"
            else (compute_mean_loss(z, y, row_weights), gradient)
        )

    return evaluate_operation


def prepare_stack(case: Case, inputs: Inputs, convert: Any, link: Any, compute_losses: Any) -> Call:
    """Return a call that evaluates a stack by two matrix products, in any array library."""
    X, y, thetas = map(
        convert, (*convert_inputs(inputs)[:2], inputs.create_model_stack(case.batch_size))
    )

    def evaluate_stack() -> Any:
        z = thetas @ X.T
        return compute_losses(z, y).mean(1), (link(z) - y) @ X / case.rows

    return evaluate_stack


def prepare_numpy_call(case: Case, inputs: Inputs, link: Any, compute_losses: Any) -> Call:
    X, y, w, row_weights = convert_inputs(inputs)
    w_transposed = w.T
    targets = encode_one_hot(y, w)
    if case.operation == "sigmoid":
        return partial(link, *inputs.get_arguments("sigmoid"))
    if case.operation == "score":
        X = X[0] if inputs.get_arguments("score")[0].ndim == 1 else X
        return lambda: link(X @ w_transposed)
    if case.operation == "minibatch":
        rows = inputs.draw_row_indices(case.batch_size)
        evaluate_operation = create_evaluator(
            "loss_and_gradient", link, compute_losses, case.batch_size
        )

        def evaluate_minibatch() -> Any:
            batch = X.take(rows, axis=0)
            return evaluate_operation(batch @ w, y.take(rows), None, lambda r: r @ batch)

        return evaluate_minibatch
    evaluate_operation = create_evaluator(case.operation, link, compute_losses, case.rows)
    X_transposed = X.T
    rmatvec = (lambda r: (X_transposed @ r).T) if case.is_sparse else (lambda r: r.T @ X)
    return lambda: evaluate_operation(X @ w_transposed, targets, row_weights, rmatvec)
