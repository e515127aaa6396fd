"""The expected results, computed independently of logit_kernels.

Matrix products have about 70 bits, from float64 operations alone, so no result depends on the
platform's long double. Each row's link is then within a few float64 rounding errors.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from .cases import L1_RATIOS, Case
from .data import Inputs, Matrix

SLAB_VALUES = 2**18
TOLERANCE = {"float64": 1e-6, "float32": 1e-3}  # A result with a larger relative error is wrong.


def _split_rows(X: Matrix) -> list[slice]:
    step = max(1, SLAB_VALUES // X.shape[1]) if isinstance(X, np.ndarray) else X.shape[0]
    return [slice(start, start + step) for start in range(0, X.shape[0], step)]


def _round_to_bits(values: np.ndarray, max_abs: Any, bit_count: int) -> np.ndarray:
    """Round to multiples of 2**-bit_count times the power of two above `max_abs`."""
    shift = np.ldexp(1.5, np.frexp(max_abs)[1] + 52 - bit_count)
    return (values + shift) - shift


def _multiply_exactly(left: Any, right: np.ndarray) -> np.ndarray:
    """Return two terms whose sum is `left @ right`, stacked.

    This is Ozaki's splitting: the leading parts have so few bits that their product is exact.
    """
    bit_count = (52 - len(right).bit_length()) // 2
    left, right = left.astype(np.float64), right.astype(np.float64)
    right_leading = _round_to_bits(right, np.abs(right).max(axis=0), bit_count)
    if isinstance(left, np.ndarray):
        left_leading = _round_to_bits(left, np.abs(left).max(), bit_count)
        left -= left_leading
    else:
        left_leading = left.copy()
        left_leading.data = _round_to_bits(left.data, np.abs(left.data).max(initial=0), bit_count)
        left.data -= left_leading.data
    remainder = left_leading @ (right - right_leading) + left @ right
    return np.array([left_leading @ right_leading, remainder])


def _add_exactly(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rounded sum and its rounding error (Knuth's TwoSum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _compute_scores(X: Matrix, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `X @ w.T`, and its rounding error."""
    terms = [_multiply_exactly(X[slab], np.atleast_2d(w).T) for slab in _split_rows(X)]
    return _add_exactly(*np.concatenate(terms, axis=1))


def _multiply_transposed(X: Matrix, r: np.ndarray) -> np.ndarray:
    total = correction = np.zeros((X.shape[1], r.shape[1]))
    for slab in _split_rows(X):
        leading, remainder = _multiply_exactly(X[slab].T, r[slab])
        total, rounding_error = _add_exactly(total, leading)
        correction = correction + (rounding_error + remainder)
    return (total + correction).T


def sigmoid(z: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-np.asarray(z, np.float64)))


def _apply_link(z: np.ndarray, z_error: np.ndarray, y: np.ndarray) -> tuple[Any, Any, Any]:
    """Return probabilities, losses and residuals for scores `z + z_error`, (n, 1) or (n, k).

    The exponential magnifies the rounding error of a large score, so `z_error` is applied to first
    order.
    """
    if z.shape[1] == 1:
        sign = 1 - 2 * y.astype(z.dtype)[:, None]
        p = sigmoid(z)
        residuals = sign * sigmoid(sign * z)
        losses = np.logaddexp(0, sign * z) + residuals * z_error
        correction = p * sigmoid(-z) * z_error
        return p + correction, losses[:, 0], residuals + correction
    shifted_scores, shift_errors = _add_exactly(z, -z.max(axis=1, keepdims=True))
    terms = np.exp(shifted_scores)
    terms += terms * (shift_errors + z_error)
    p = terms / terms.sum(axis=1, keepdims=True)
    # Summing the other classes avoids cancellation where the label's probability is near 1.
    is_label = y[:, None] == np.arange(z.shape[1])
    other_probability = np.where(is_label, 0, p).sum(axis=1)
    losses = np.log(terms.sum(axis=1)) - shifted_scores[is_label]
    losses[other_probability < 0.5] = -np.log1p(-other_probability[other_probability < 0.5])
    return p, losses, np.where(is_label, -other_probability[:, None], p)


@lru_cache(maxsize=1)
def _evaluate_model(inputs: Inputs) -> tuple[Any, Any, Any, Any]:
    """Return the probabilities, mean loss, gradient and normalised row weights at `inputs.w`."""
    p, losses, residuals = _apply_link(*_compute_scores(inputs.X, inputs.w), inputs.y)
    row_weights = np.ones(len(p)) if inputs.weights is None else inputs.weights.astype(np.float64)
    row_weights /= row_weights.sum()
    gradient = _multiply_transposed(inputs.X, residuals * row_weights[:, None])
    return p, (losses * row_weights).sum(), gradient.reshape(inputs.w.shape), row_weights[:, None]


def score(inputs: Inputs) -> np.ndarray:
    p = _evaluate_model(inputs)[0]
    p = p[:, 0] if inputs.w.ndim == 1 else p
    return p[0] if inputs.get_arguments("score")[0].ndim == 1 else p


def predict_proba(inputs: Inputs) -> np.ndarray:
    p = _evaluate_model(inputs)[0]
    if inputs.w.ndim > 1:
        return p
    # In float64, 1 - p would lose the digits of a small probability of class 0.
    return np.hstack([sigmoid(-_compute_scores(inputs.X, inputs.w)[0]), p])


def log_loss(inputs: Inputs) -> Any:
    return _evaluate_model(inputs)[1]


def gradient(inputs: Inputs) -> np.ndarray:
    return _evaluate_model(inputs)[2]


def loss_and_gradient(inputs: Inputs) -> Any:
    return _evaluate_model(inputs)[1:3]


def hessp(inputs: Inputs) -> np.ndarray:
    """Return the product of the Hessian and `inputs.direction`."""
    p, _, _, row_weights = _evaluate_model(inputs)
    change = _compute_scores(inputs.X, inputs.direction.reshape(inputs.w.shape))[0]
    change = p * (change - (p * change).sum(axis=1, keepdims=True))
    return _multiply_transposed(inputs.X, change * row_weights).reshape(-1)


def compute_relative_error(
    result: object, expected: Any, is_elementwise: bool, allowance: float
) -> float:
    """Return the largest relative error of `result` in excess of the absolute `allowance`.

    It is relative to each entry of `expected` if `is_elementwise`, and otherwise to the largest. A
    result with the wrong type or shape, or that is not finite, has an infinite error.
    """
    if isinstance(expected, tuple):
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            return np.inf
        return max(
            compute_relative_error(*pair, is_elementwise, allowance)
            for pair in zip(result, expected, strict=True)
        )
    try:
        result = np.asarray(result)
        tiny = np.finfo(result.dtype if result.dtype == np.float32 else float).tiny
        result = result.astype(np.float64, casting="same_kind")
    except TypeError, ValueError:
        return np.inf
    if result.shape != np.shape(expected) or not np.isfinite(result).all():
        return np.inf
    scale = np.abs(expected) if is_elementwise else np.abs(expected).max()
    excess = np.maximum(np.abs(result - expected) - max(tiny, allowance), 0)
    with np.errstate(over="ignore"):
        return float(min(np.max(excess / np.maximum(scale, tiny)), 1e300))


def _compute_objective(
    inputs: Inputs, coef: Any, intercept: Any, C: float, l1_ratio: float
) -> float:
    w = np.atleast_2d(np.asarray(coef, float))
    z = inputs.X @ w.T + np.ravel(intercept)
    if len(w) > 1:
        label_scores = np.take_along_axis(z, inputs.y[:, None].astype(int), axis=1)
        losses = np.logaddexp.reduce(z - label_scores, axis=1)
    else:
        losses = np.logaddexp(0, (1 - 2 * inputs.y) * z[:, 0])
    penalty = (1 - l1_ratio) / 2 * np.square(w).sum() + l1_ratio * np.abs(w).sum()
    return float(losses.sum() + penalty / C)


def _compute_firth_penalty(inputs: Inputs, model: Any) -> float:
    X = inputs.X if isinstance(inputs.X, np.ndarray) else inputs.X.toarray()
    X = np.column_stack([X, np.ones(len(X))])
    z = X @ np.append(model.coef_, model.intercept_)
    return -np.linalg.slogdet(X.T / (2 + 2 * np.cosh(z)) @ X)[1] / 2


def compute_objectives(case: Case, inputs: Inputs, model: Any) -> np.ndarray:
    """Return scikit-learn's objective at a fitted model, or at each model of a path."""
    l1_ratio = L1_RATIOS[case.operation]
    C = getattr(model, "C_", case.C)
    if case.operation == "path":
        models = zip(model.coef, model.intercept, inputs.path_Cs, strict=True)
        return np.array(
            [_compute_objective(inputs, *parameters, l1_ratio) for parameters in models]
        )
    C = np.inf if case.operation in ("fit_summary", "fit_firth") else C
    value = _compute_objective(inputs, model.coef_, model.intercept_, C, l1_ratio)
    if case.operation == "fit_firth":
        value += _compute_firth_penalty(inputs, model)
    return np.array([value])
