"""The Python backend, which defines what every backend computes: loops and `math`, in float64.

The formulas are arranged so that no term overflows or cancels, even for an infinite z.
"""

import math
import operator
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, repeat
from typing import Any

import numpy as np

from .blockwise import Block, Blockwise
from .contract import (
    CURVATURE,
    LOSS,
    LOSS_AND_RESIDUAL,
    PROBABILITY,
    RESIDUAL,
    ROW_LOSS,
    Array,
    Model,
    SparseRows,
    Sums,
)

LIST_VALUES = 4096  # About so many values of X are Python floats at a time.


class Binary:
    """The link of one row, which has the linear predictor `z` and a label `y` in [0, 1]."""

    @staticmethod
    def compute_probability(z: float) -> float:
        """Return p = 1 / (1 + exp(-z))."""
        odds = math.exp(-abs(z))  # These are the odds of the less likely class.
        return (odds if z < 0 else 1.0) / (1.0 + odds)

    @staticmethod
    def compute_loss(z: float, y: float) -> float:
        """Return -y log(p) - (1 - y) log(1 - p), as a sum of two terms that are not negative."""
        unlikely_label = y if z < 0 else 1.0 - y  # This is the label of the less likely class.
        linear_term = unlikely_label * abs(z) if unlikely_label else 0.0  # 0 × inf would be NaN.
        return linear_term + math.log1p(math.exp(-abs(z)))

    @staticmethod
    def compute_residual(z: float, y: float) -> float:
        """Return the loss's derivative, p - y, from the smaller of p and 1 - p."""
        odds = math.exp(-abs(z))
        smaller_probability = odds / (1.0 + odds)
        return smaller_probability - y if z < 0 else (1.0 - y) - smaller_probability

    @staticmethod
    def compute_curvature(z: float, change: float) -> float:
        """Return the loss's second derivative, p (1 - p), times `change`."""
        return Binary.compute_probability(z) * Binary.compute_probability(-z) * change


class Softmax:
    """The link of one row, which has a linear predictor for each class and a class index `y`."""

    @staticmethod
    def _compute_gaps(z: list[float]) -> tuple[list[float], float]:
        """Return gaps = z - max(z), and the sum of exp(gaps) without its largest term, 1."""
        max_index = z.index(max(z))
        # Testing for equality avoids inf - inf.
        gaps = [0.0 if value == z[max_index] else value - z[max_index] for value in z]
        return gaps, _sum_exactly(map(math.exp, gaps[:max_index] + gaps[max_index + 1 :]))

    @staticmethod
    def compute_probability(z: list[float]) -> list[float]:
        """Return p = exp(z) / sum(exp(z))."""
        gaps, other_terms = Softmax._compute_gaps(z)
        return [math.exp(gap) / (1.0 + other_terms) for gap in gaps]

    @staticmethod
    def compute_loss(z: list[float], y: float) -> float:
        """Return -log(p[y])."""
        gaps, other_terms = Softmax._compute_gaps(z)
        return math.log1p(other_terms) - gaps[int(y)]

    @staticmethod
    def compute_residual(z: list[float], y: float) -> list[float]:
        """Return the loss's gradient, which is p with 1 subtracted from p[y]."""
        p = Softmax.compute_probability(z)
        label = int(y)
        # This is p[y] - 1, without cancellation.
        p[label] = -_sum_exactly(p[:label] + p[label + 1 :])
        return p

    @staticmethod
    def compute_curvature(z: list[float], change: list[float]) -> list[float]:
        """Return the loss's Hessian, diag(p) - p pᵀ, times `change`."""
        p = Softmax.compute_probability(z)
        # The result ignores a common shift. This one removes the term that would cancel.
        origin = change[z.index(max(z))]
        u = [value - origin for value in change]
        mean = _sum_exactly(map(operator.mul, p, u, strict=True))
        return [p_c * (u_c - mean) for p_c, u_c in zip(p, u, strict=True)]


def compute_linear_predictor(block: Block, model: Model, out: Array) -> None:
    out[:] = _matvec(block.X, model, block.offset)


def score(block: Block, model: Model, out: Array) -> None:
    apply_link(PROBABILITY, model.is_softmax, _matvec(block.X, model, block.offset), out=out)


def compute_row_losses(block: Block, model: Model, out: Array) -> None:
    z = _matvec(block.X, model, block.offset)
    apply_link(ROW_LOSS, model.is_softmax, z, block.y, block.weights, out=out)


def log_loss(block: Block, model: Model) -> Sums:
    losses = np.empty(block.X.shape[0])
    compute_row_losses(block, model, losses)
    return Sums(_sum_exactly(losses.tolist()), _sum_weights(block.weights, len(losses)))


def gradient(block: Block, model: Model) -> Sums:
    z = _matvec(block.X, model, block.offset)
    sums = apply_link(RESIDUAL, model.is_softmax, z, block.y, block.weights, out=z)
    return Sums(0.0, sums.weight, rmatvec(block.X, z, model.intercept is not None))


def loss_and_gradient(block: Block, model: Model) -> Sums:
    z = _matvec(block.X, model, block.offset)
    sums = apply_link(LOSS_AND_RESIDUAL, model.is_softmax, z, block.y, block.weights, out=z)
    return Sums(sums.loss, sums.weight, rmatvec(block.X, z, model.intercept is not None))


def hessp(block: Block, model: Model, direction: Model) -> Sums:
    z = _matvec(block.X, model, block.offset)
    change = _matvec(block.X, direction, None)
    sums = apply_link(CURVATURE, model.is_softmax, z, weights=block.weights, change=change, out=z)
    return Sums(0.0, sums.weight, rmatvec(block.X, z, model.intercept is not None))


def apply_link(
    quantity: int,
    is_softmax: bool,
    z: Array,
    y: Array | None = None,
    weights: Array | None = None,
    change: Array | None = None,
    out: Array | None = None,
) -> Sums:
    """Write each row's `quantity` to `out`, which may be `z`. Return the loss and the weight."""
    family: Any = Softmax if is_softmax else Binary
    scores = _as_floats(z)
    labels = _as_floats(y)
    results: list[Any] = []
    losses: list[float] = []
    if quantity in (ROW_LOSS, LOSS, LOSS_AND_RESIDUAL):
        losses = _apply_weights(weights, map(family.compute_loss, scores, labels, strict=True))
    if quantity == PROBABILITY:
        results = list(map(family.compute_probability, scores))
    elif quantity == CURVATURE:
        curvatures = map(family.compute_curvature, scores, _as_floats(change, 1.0), strict=False)
        results = _apply_weights(weights, curvatures)
    elif quantity in (RESIDUAL, LOSS_AND_RESIDUAL):
        results = _apply_weights(weights, map(family.compute_residual, scores, labels, strict=True))
    if out is not None and len(out):
        out[:] = results or losses
    return Sums(_sum_exactly(losses), _sum_weights(weights, len(z)))


def _matvec(X: Array | SparseRows, model: Model, offset: Array | None) -> Array:
    """Return z[i, c] = X[i]·coef[c] + intercept[c] + offset[i, c]. A 1-D `coef` has no c."""
    is_binary = model.coef.ndim == 1
    scores_by_output = []
    for c, coef in enumerate(_as_floats(np.atleast_2d(model.coef))):
        if isinstance(X, SparseRows):
            scores = [sum(x * coef[j] for j, x in row) for row in _iterate_rows(X)]
        else:
            scores = [math.sumprod(row, coef) for row in _iterate_lists(X)]
        if model.intercept is not None:
            intercept = float(np.ravel(model.intercept)[c])
            scores = [z + intercept for z in scores]
        if offset is not None:
            offsets = _as_floats(offset if is_binary else offset[:, c])
            scores = list(map(operator.add, scores, offsets, strict=True))
        scores_by_output.append(scores)
    return np.array(scores_by_output[0] if is_binary else scores_by_output, np.float64).T


def rmatvec(X: Array | SparseRows, factors: Array, with_intercept: bool) -> Array:
    """Return sums[c, j] = Σᵢ factors[i, c] X[i, j]. The intercept's column of X is all ones."""
    sums = []
    for output_factors in _as_floats(np.atleast_2d(factors.T)):
        if isinstance(X, SparseRows):
            terms_by_column: list[list[float]] = [[] for _ in range(X.shape[1])]
            for row, factor in zip(_iterate_rows(X), output_factors, strict=True):
                for j, x in row:
                    terms_by_column[j].append(factor * x)
            output_sums = list(map(_sum_exactly, terms_by_column))
        else:
            # `sumprod` accumulates in extended precision.
            output_sums = [math.sumprod(column, output_factors) for column in _iterate_lists(X.T)]
        if with_intercept:
            output_sums.append(_sum_exactly(output_factors))
        sums.append(output_sums)
    return np.array(sums[0] if factors.ndim == 1 else sums, np.float64)


def sandwich(X: Array | SparseRows, factors: Array, with_intercept: bool) -> Array:
    """Return sums[j, k] = Σᵢ factors[i] X[i, j] X[i, k]."""
    column_count = X.shape[1]
    size = column_count + 1 if with_intercept else column_count
    sums = [[0.0] * size for _ in range(size)]
    for entries, factor in zip(_iterate_rows(X), _as_floats(factors), strict=True):
        row = list(entries)
        if with_intercept:
            row.append((column_count, 1.0))
        for j, x_j in row:
            sums_j = sums[j]
            for k, x_k in row:
                sums_j[k] += factor * (x_j * x_k)
    return np.array(sums).reshape(size, size)


def _iterate_lists(X: Array) -> Iterator[list[float]]:
    """Iterate over the rows as lists. Converting a few at a time bounds the memory."""
    step = LIST_VALUES // (X.shape[1] + 1) + 1
    return chain.from_iterable(X[start : start + step].tolist() for start in range(0, len(X), step))


def _iterate_rows(X: Array | SparseRows) -> Iterator[Iterable[tuple[int, float]]]:
    """Iterate over the rows, each of which is an iterable of (column, value) pairs."""
    if not isinstance(X, SparseRows):
        return map(enumerate, _iterate_lists(X))
    columns = X.columns.tolist()
    values = X.values.tolist()
    return (
        zip(columns[start:stop], values[start:stop], strict=True)
        for start, stop in pairwise(X.starts.tolist())
    )


def _as_floats(values: Array | None, default: float = math.nan) -> Iterable[Any]:
    """Return `values` as a list of Python floats, or repeat `default` if `values` is None."""
    return repeat(default) if values is None else np.asarray(values, np.float64).tolist()


def _apply_weights(weights: Array | None, results: Iterable[Any]) -> list[Any]:
    """Multiply each row's result, which is a float or a list of them, by its weight."""
    if weights is None:
        return list(results)
    return [
        [weight * value for value in result] if isinstance(result, list) else weight * result
        for weight, result in zip(_as_floats(weights), results, strict=True)
    ]


def _sum_weights(weights: Array | None, row_count: int) -> float:
    return row_count if weights is None else _sum_exactly(_as_floats(weights))


def _sum_exactly(terms: Iterable[float]) -> float:
    terms = list(terms)
    try:
        return math.fsum(terms)
    except OverflowError, ValueError:  # fsum raises these where a sum is inf or NaN.
        return sum(terms)


BACKEND = Blockwise(sys.modules[__name__], is_compiled=False)
