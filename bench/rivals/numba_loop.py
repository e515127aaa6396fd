"""The loops of loops.py under @njit with fastmath: serial, or with prange over chunks of rows."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numba import prange

from ..cases import Case
from ..data import Inputs
from ..operations import Call, Skipped
from . import loops
from .common import convert_inputs

OPTIONS = {"fastmath": True, "error_model": "numpy", "cache": True}
MIN_THREADED_VALUES = 10_000  # On fewer values, starting the threads costs more than they save.


@cache
def compile_loop(name: str) -> Any:
    return numba.njit(**OPTIONS)(getattr(loops, name))


_sigmoid = compile_loop("sigmoid")
_score = compile_loop("score")
_log_loss = compile_loop("log_loss")
_gradient = compile_loop("gradient")
_fused = compile_loop("loss_and_gradient")
_csr = compile_loop("evaluate_csr")
_softmax = compile_loop("evaluate_softmax")
_csr_softmax = compile_loop("evaluate_csr_softmax")
parallel = numba.njit(parallel=True, **OPTIONS)


@parallel
def sigmoid(z: np.ndarray) -> np.ndarray:
    p = np.empty_like(z)
    for i in prange(len(z)):
        p[i] = 1 / (1 + np.exp(-z[i]))
    return p


@parallel
def score(X: np.ndarray, w: np.ndarray) -> np.ndarray:
    p = np.empty(len(X), w.dtype)
    for i in prange(len(X)):
        z = w.dtype.type(0)
        for j in range(len(w)):
            z += X[i, j] * w[j]
        p[i] = 1 / (1 + np.exp(-z))
    return p


@parallel
def evaluate_binary(
    X: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    row_weights: np.ndarray,
    chunk_bounds: np.ndarray,
    with_loss: bool,
    g: np.ndarray,
) -> float:
    """Return the mean loss.

    Unless `g` has no columns, write each chunk's term of the gradient to its row of `g`.
    """
    loss = 0.0
    for chunk in prange(len(chunk_bounds) - 1):
        start, stop = chunk_bounds[chunk], chunk_bounds[chunk + 1]
        if with_loss and g.shape[1]:
            chunk_loss, chunk_gradient = (
                _fused(X[start:stop], y[start:stop], w)
                if row_weights is None
                else _fused(X[start:stop], y[start:stop], w, row_weights[start:stop])
            )
        else:
            chunk_loss = _log_loss(X[start:stop], y[start:stop], w) if with_loss else 0.0
            chunk_gradient = w if with_loss else _gradient(X[start:stop], y[start:stop], w)
        loss += chunk_loss * (stop - start) / len(X)
        for j in range(g.shape[1]):
            g[chunk, j] = chunk_gradient[j] * ((stop - start) / len(X))
    return loss


@parallel
def evaluate_csr(
    values: np.ndarray,
    columns: np.ndarray,
    row_starts: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    p: np.ndarray,
    g: np.ndarray,
    with_loss: bool,
    chunk_bounds: np.ndarray,
) -> float:
    loss = 0.0
    for chunk in prange(len(chunk_bounds) - 1):
        start, stop = chunk_bounds[chunk], chunk_bounds[chunk + 1]
        arguments = (
            values,
            columns,
            row_starts[start : stop + 1],
            y[start:stop],
            w,
            p[start:stop],
            g[chunk],
            with_loss,
        )
        loss += _csr(*arguments) if w.ndim == 1 else _csr_softmax(*arguments)
    return loss


@parallel
def evaluate_softmax(
    X: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    p: np.ndarray,
    g: np.ndarray,
    with_loss: bool,
    chunk_bounds: np.ndarray,
) -> float:
    loss = 0.0
    for chunk in prange(len(chunk_bounds) - 1):
        start, stop = chunk_bounds[chunk], chunk_bounds[chunk + 1]
        loss += _softmax(X[start:stop], y[start:stop], w, p[start:stop], g[chunk], with_loss)
    return loss


@parallel
def evaluate_csc(
    values: np.ndarray,
    rows: np.ndarray,
    column_starts: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    p: np.ndarray,
    g: np.ndarray,
    with_loss: bool,
    chunk_bounds: np.ndarray,
) -> float:
    """Evaluate a CSC matrix by chunks of columns, each of which has its own partial scores."""
    chunk_count = len(chunk_bounds) - 1
    partial_scores = np.zeros((chunk_count, len(y)))
    for chunk in prange(chunk_count):
        scores = partial_scores[chunk]
        for j in range(chunk_bounds[chunk], chunk_bounds[chunk + 1]):
            for entry in range(column_starts[j], column_starts[j + 1]):
                scores[rows[entry]] += values[entry] * w[j]
    loss = 0.0
    residuals = np.empty(len(y))
    for i in prange(len(y)):
        z = 0.0
        for chunk in range(chunk_count):
            z += partial_scores[chunk, i]
        exponential = np.exp(-abs(z))
        probability = (exponential if z < 0 else 1) / (1 + exponential)
        if len(p):
            p[i] = probability
        if with_loss:
            loss += max(z, 0) - y[i] * z + np.log1p(exponential)
        residuals[i] = probability - y[i]
    if g.shape[1]:
        for chunk in prange(chunk_count):
            for j in range(chunk_bounds[chunk], chunk_bounds[chunk + 1]):
                total = 0.0
                for entry in range(column_starts[j], column_starts[j + 1]):
                    total += values[entry] * residuals[rows[entry]]
                g[0, j] = total
    return loss


def _prepare_dense_binary(
    operation: str,
    X: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    row_weights: np.ndarray | None,
    chunk_bounds: np.ndarray,
) -> Call:
    if len(chunk_bounds) == 2:
        arguments: tuple[np.ndarray, ...] = (X, w) if operation == "score" else (X, y, w)
        if operation != "score" and row_weights is not None:
            arguments += (row_weights,)
        return partial(compile_loop(operation), *arguments)
    if operation == "score":
        return partial(score, X, w)

    def evaluate_kernel() -> Any:
        g = np.empty((len(chunk_bounds) - 1, 0 if operation == "log_loss" else len(w)), w.dtype)
        loss = evaluate_binary(X, y, w, row_weights, chunk_bounds, operation != "gradient", g)
        if operation == "log_loss":
            return loss
        return g.sum(0) if operation == "gradient" else (loss, g.sum(0))

    return evaluate_kernel


def prepare_converted_kernel(case: Case, inputs: Inputs, threads: int) -> Call:
    if case.is_sparse:  # The probes of the tails are dense.
        inputs = replace(inputs, X=inputs.X.tocsr())
    return prepare_kernel(case, inputs, threads)


def prepare_kernel(case: Case, inputs: Inputs, threads: int) -> Call:
    operation = case.operation
    if threads > 1 and case.value_count < MIN_THREADED_VALUES:
        raise Skipped("too small for threads")
    if operation == "sigmoid":
        (z,) = inputs.get_arguments(operation)
        if np.ndim(z) != 1:
            raise Skipped("takes a flat array")
        return partial(sigmoid if threads > 1 else _sigmoid, z)
    X, y, w, row_weights = convert_inputs(inputs)
    chunk_bounds = np.linspace(0, len(y), min(threads, len(y)) + 1).astype(int)
    if case.classes == 2 and not case.is_sparse:
        call = _prepare_dense_binary(
            operation, X, y, w, None if row_weights is None else row_weights * len(y), chunk_bounds
        )
        return (lambda: call()[0]) if inputs.get_arguments(operation)[0].ndim == 1 else call

    output_shape = w.shape[:-1]
    matrix_arrays: tuple[np.ndarray, ...] = (X,)
    loop_name = "evaluate_softmax"
    parallel_loop = evaluate_softmax
    if case.is_sparse:
        w = np.ascontiguousarray(w.T)
        # With unsigned indices, Numba omits its check for negative ones.
        matrix_arrays = (
            X.data,
            X.indices.view(f"u{X.indices.itemsize}"),
            X.indptr.view(f"u{X.indptr.itemsize}"),
        )
        loop_name = "evaluate_csr" if case.classes == 2 else "evaluate_csr_softmax"
        parallel_loop = evaluate_csr
        if X.format == "csc":
            if case.classes > 2:
                raise Skipped("reads CSC only for two classes")
            loop_name = "evaluate_csc"
            parallel_loop = evaluate_csc
            # The chunks are of columns, with equal numbers of entries.
            chunk_bounds = X.indptr.searchsorted(np.linspace(0, X.nnz, len(chunk_bounds)))
            chunk_bounds[-1] = len(w)
    with_loss = "loss" in operation
    with_gradient = "gradient" in operation
    loop = compile_loop(loop_name) if len(chunk_bounds) == 2 else parallel_loop

    def evaluate_kernel() -> Any:
        p = np.empty((len(y) if operation == "score" else 0, *output_shape), w.dtype)
        g = np.zeros((len(chunk_bounds) - 1, len(w) if with_gradient else 0, *w.shape[1:]), w.dtype)
        other_arguments = (
            (g, with_loss, chunk_bounds) if len(chunk_bounds) > 2 else (g[0], with_loss)
        )
        loss = loop(*matrix_arrays, y, w, p, *other_arguments) / len(y)
        if not with_gradient:
            return loss if with_loss else p
        mean_gradient = (g.sum(0) if len(g) > 1 else g[0]) / len(y)
        mean_gradient = mean_gradient.T if case.is_sparse else mean_gradient
        return (loss, mean_gradient) if with_loss else mean_gradient

    return evaluate_kernel
