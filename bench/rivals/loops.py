"""Straightforward scalar loops. They run as Python, or under Numba's @njit."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable


def sigmoid(z: np.ndarray) -> np.ndarray:
    p = np.empty_like(z)
    for i in range(len(z)):
        p[i] = 1 / (1 + np.exp(-z[i]))
    return p


def score(X: np.ndarray, w: np.ndarray) -> np.ndarray:
    p = np.empty(len(X), w.dtype)
    for i in range(len(X)):
        z = w.dtype.type(0)
        for j in range(len(w)):
            z += X[i, j] * w[j]
        p[i] = 1 / (1 + np.exp(-z))
    return p


def log_loss(X: np.ndarray, y: np.ndarray, w: np.ndarray) -> float:
    loss = 0.0
    for i in range(len(X)):
        z = w.dtype.type(0)
        for j in range(len(w)):
            z += X[i, j] * w[j]
        loss += max(z, 0) - y[i] * z + math.log1p(math.exp(-abs(z)))
    return loss / len(X)


def gradient(X: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    g = np.zeros_like(w)
    for i in range(len(X)):
        z = w.dtype.type(0)
        for j in range(len(w)):
            z += X[i, j] * w[j]
        residual = w.dtype.type(1 / (1 + np.exp(-z)) - y[i])
        for j in range(len(w)):
            g[j] += residual * X[i, j]
    g /= len(X)
    return g


def loss_and_gradient(
    X: np.ndarray, y: np.ndarray, w: np.ndarray, row_weights: np.ndarray | None = None
) -> tuple[float, Any]:
    """Return the mean loss and its gradient. `row_weights` must have a mean of 1."""
    loss = 0.0
    g = np.zeros_like(w)
    for i in range(len(X)):
        z = w.dtype.type(0)
        for j in range(len(w)):
            z += X[i, j] * w[j]
        exponential = math.exp(-abs(z))
        weight = 1.0 if row_weights is None else row_weights[i]
        loss += weight * (max(z, 0) - y[i] * z + math.log1p(exponential))
        residual = w.dtype.type(weight * ((exponential if z < 0 else 1) / (1 + exponential) - y[i]))
        for j in range(len(w)):
            g[j] += residual * X[i, j]
    g /= len(X)
    return loss / len(X), g


# Each function below serves every operation. It writes the probabilities to `p` and adds the
# gradient to `g`, unless that array is empty, and returns the summed loss if `with_loss`.


def evaluate_csr(
    values: np.ndarray,
    columns: np.ndarray,
    row_starts: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    p: np.ndarray,
    g: np.ndarray,
    with_loss: bool,
) -> float:
    loss = 0.0
    for i in range(len(row_starts) - 1):
        z = 0.0
        for entry in range(row_starts[i], row_starts[i + 1]):
            z += values[entry] * w[columns[entry]]
        exponential = math.exp(-abs(z))
        probability = (exponential if z < 0 else 1) / (1 + exponential)
        if len(p):
            p[i] = probability
        if with_loss:
            loss += max(z, 0) - y[i] * z + math.log1p(exponential)
        if len(g):
            for entry in range(row_starts[i], row_starts[i + 1]):
                g[columns[entry]] += (probability - y[i]) * values[entry]
    return loss


def evaluate_csc(
    values: np.ndarray,
    rows: np.ndarray,
    column_starts: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    p: np.ndarray,
    g: np.ndarray,
    with_loss: bool,
) -> float:
    z = np.zeros(len(y))
    for j in range(len(w)):
        for entry in range(column_starts[j], column_starts[j + 1]):
            z[rows[entry]] += values[entry] * w[j]
    loss = 0.0
    for i in range(len(y)):
        exponential = math.exp(-abs(z[i]))
        probability = (exponential if z[i] < 0 else 1) / (1 + exponential)
        if len(p):
            p[i] = probability
        if with_loss:
            loss += max(z[i], 0) - y[i] * z[i] + math.log1p(exponential)
        z[i] = probability - y[i]
    for j in range(len(g)):
        total = 0.0
        for entry in range(column_starts[j], column_starts[j + 1]):
            total += values[entry] * z[rows[entry]]
        g[j] += total
    return loss


def evaluate_softmax(
    X: np.ndarray, y: np.ndarray, w: np.ndarray, p: np.ndarray, g: np.ndarray, with_loss: bool
) -> float:
    loss = 0.0
    z = np.empty(len(w), w.dtype)
    for i in range(len(X)):
        for c in range(len(w)):
            total = w.dtype.type(0)
            for j in range(w.shape[1]):
                total += X[i, j] * w[c, j]
            z[c] = total
        loss += evaluate_softmax_row(z, int(y[i]), p, i, with_loss)
        for c in range(len(g)):
            residual = z[c]
            for j in range(w.shape[1]):
                g[c, j] += residual * X[i, j]
    return loss


def evaluate_csr_softmax(
    values: np.ndarray,
    columns: np.ndarray,
    row_starts: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    p: np.ndarray,
    g: np.ndarray,
    with_loss: bool,
) -> float:
    """Evaluate softmax on CSR rows. `w` and `g` have the shape (columns, classes)."""
    loss = 0.0
    z = np.empty(w.shape[1], w.dtype)
    for i in range(len(row_starts) - 1):
        z[:] = 0
        for entry in range(row_starts[i], row_starts[i + 1]):
            value, column = values[entry], columns[entry]
            for c in range(len(z)):
                z[c] += value * w[column, c]
        loss += evaluate_softmax_row(z, int(y[i]), p, i, with_loss)
        if len(g):
            for entry in range(row_starts[i], row_starts[i + 1]):
                value, column = values[entry], columns[entry]
                for c in range(len(z)):
                    g[column, c] += value * z[c]
    return loss


@register_jitable(fastmath=True, error_model="numpy", forceinline=True)
def evaluate_softmax_row(
    z: np.ndarray, label: int, p: np.ndarray, i: int, with_loss: bool
) -> float:
    """Overwrite the scores `z` of row `i` with its residuals, and return its loss."""
    max_score = z.max()
    total = 0.0
    gap = max_score - z[label]
    for c in range(len(z)):
        z[c] = math.exp(z[c] - max_score)
        total += z[c]
    for c in range(len(z)):
        z[c] /= total
        if len(p):
            p[i, c] = z[c]
    z[label] -= 1
    return math.log(total) + gap if with_loss else 0.0
