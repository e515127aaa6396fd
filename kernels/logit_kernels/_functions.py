"""The five public functions: sigmoid, score, log_loss, gradient and loss_and_gradient.

The `_fastpath` decorators handle arguments that need no conversion. They call these definitions for
all other arguments, including invalid ones.
"""

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike, NDArray

from ._fastpath import wrap_reduction, wrap_score, wrap_sigmoid
from ._sigmoid import apply_sigmoid
from ._types import (
    BackendName,
    DaskCollection,
    Float64Array,
    FloatArray,
    SumReduction,
    UfuncContainer,
)
from .backends.contract import Array
from .data import arrays, checks, conversion
from .data.arrays import MatrixLike
from .data.coefficient_labels import check_coefficient_labels
from .data.dataset import Dataset
from .model import linear
from .model.loops import scale_in_place


def _read_coefficients(w: ArrayLike, X: object) -> Array:
    """Return `w` as an array, after checking any labels against the column names of `X`."""
    if type(w) is not ndarray and type(w) is not list and type(X) is not ndarray:
        check_coefficient_labels(w, X)
    return arrays.as_real_array(w, "w")


@overload
def sigmoid[Out: FloatArray](
    z: ArrayLike, out: Out, *, where: ArrayLike = True, backend: BackendName = "auto"
) -> Out: ...
@overload
def sigmoid(  # type: ignore[overload-overlap]
    z: np.float32, out: None = None, *, where: ArrayLike = True, backend: BackendName = "auto"
) -> np.float32: ...
@overload
def sigmoid(  # type: ignore[overload-overlap]
    z: float | np.number,
    out: None = None,
    *,
    where: ArrayLike = True,
    backend: BackendName = "auto",
) -> np.float64: ...
@overload
def sigmoid(  # type: ignore[overload-overlap]
    z: NDArray[np.float32],
    out: None = None,
    *,
    where: ArrayLike = True,
    backend: BackendName = "auto",
) -> NDArray[np.float32]: ...
@overload
def sigmoid(
    z: NDArray[Any] | Sequence[Any],
    out: None = None,
    *,
    where: ArrayLike = True,
    backend: BackendName = "auto",
) -> Float64Array: ...
@overload
def sigmoid[Container: UfuncContainer](
    z: Container, out: None = None, *, where: ArrayLike = True, backend: BackendName = "auto"
) -> Container: ...
@overload
def sigmoid(
    z: ArrayLike, out: None = None, *, where: ArrayLike = True, backend: BackendName = "auto"
) -> FloatArray: ...
@wrap_sigmoid
def sigmoid(z: Any, out: Any = None, *, where: Any = True, backend: BackendName = "auto") -> Any:
    """Compute the logistic function ``1 / (1 + exp(-z))`` of each element.

    The error is at most 4 ULP, except that a result below the smallest normal number may be 0.
    Infinite values give 0 or 1, and NaN gives NaN. It replaces ``scipy.special.expit``: a Series,
    a data frame, an xarray or a masked array applies it as a ufunc, and keeps its labels or mask.

    Parameters
    ----------
    z : float, array-like or Dask collection
        Real values, of any shape.
    out : ndarray of floats, default=None
        A writable array of the shape of `z`, which receives the result. It may be `z` itself.
        None allocates a new array.
    where : array-like of bool, default=True
        The elements to compute, in a shape that broadcasts to that of `z`. The others keep their
        values in `out`, and are NaN in a new array.
    backend : {"auto", "python", "numpy", "numba", "cython"}, default="auto"
        The implementation to run. "auto" selects "cython".

    Returns
    -------
    ndarray, NumPy scalar, or the type of `z`
        The result in the shape of `z`, or `out` if that is given. A new result is float32 if `z`
        is, and float64 otherwise. A scalar `z` gives a scalar, and a Dask `z` a lazy result.

    Raises
    ------
    ValueError
        If `z` is complex, `out` is read-only or has another shape than `z`, `where` does not
        broadcast to that shape, or `backend` is unknown.
    TypeError
        If `z` is sparse or does not hold numbers, `out` is not a NumPy array of floats, `where`
        does not hold booleans, or either is given with a Dask `z`.

    Examples
    --------
    >>> import logit_kernels as lk
    >>> lk.sigmoid([-2.0, 0.0, 2.0]).round(4)
    array([0.1192, 0.5   , 0.8808])
    """
    return apply_sigmoid(z, out, where, backend)


@overload
def score[Out: FloatArray](
    X: MatrixLike,
    w: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    out: Out,
    backend: BackendName = "auto",
) -> Out: ...
@overload
def score(
    X: DaskCollection,
    w: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    out: None = None,
    backend: BackendName = "auto",
) -> Any: ...
@overload
def score(  # type: ignore[overload-overlap]
    X: MatrixLike,
    w: NDArray[np.float32],
    *,
    intercept: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    out: None = None,
    backend: BackendName = "auto",
) -> FloatArray: ...
@overload
def score(
    X: MatrixLike,
    w: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    out: None = None,
    backend: BackendName = "auto",
) -> Float64Array: ...
@wrap_score
def score(
    X: Any,
    w: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    out: Array | None = None,
    backend: BackendName = "auto",
) -> Any:
    """Compute the predicted probabilities of a binary or softmax model.

    The linear scores are ``X @ w.T + intercept + offset``. A binary model applies the sigmoid to
    them, and a softmax model applies the softmax to each row.

    Parameters
    ----------
    X : {array-like, sparse matrix, data frame, Packed, Dask collection} of shape (n, d)
        The design matrix, of any real dtype and memory order. Pass a frame that has categorical
        or string columns through `pack` first. One row of shape (d,) is also accepted.
    w : array-like of shape (d,), (1, d) or (k, d)
        The coefficients. The shapes (d,) and (1, d) select a binary model, and (k, d) with
        k >= 2 selects softmax. They are paired with the columns of `X` by position.
    intercept : float or array-like of shape (1,) or (k,), default=None
        A scalar or shape (1,) for a binary model, and shape (k,) for softmax. None means that
        the model has no intercept.
    offset : float or array-like of shape (n,) or (n, k), default=None
        Values that are added to the linear scores: shape (n,) for a binary model, and (n, k)
        for softmax. If `X` is one row, the first axis is omitted.
    out : ndarray of floats, default=None
        A writable array of the result's shape, which receives the result and is returned. None
        allocates a new array.
    backend : {"auto", "python", "numpy", "numba", "cython"}, default="auto"
        The implementation to run. "auto" selects "cython".

    Returns
    -------
    ndarray of shape (n,) or (n, k)
        The probability of class 1 for a binary model, and of each class for softmax. It is
        float32 if both `X` and `w` are, and float64 otherwise. One row gives a scalar or shape
        (k,), and a Dask `X` gives a lazy Dask array. NaN in `X` or `w` gives NaN.

    Raises
    ------
    ValueError
        If the shapes do not match, an argument is complex or has masked values, a sparse `X` has
        invalid indices, the labels of `w` contradict the column names of `X`, `out` is read-only,
        or `backend` is unknown.
    TypeError
        If `X` has categorical columns, an argument holds strings, dates or other values that are
        not numbers, or `out` is not a NumPy array of floats or is given with Dask input.

    Examples
    --------
    >>> import logit_kernels as lk
    >>> X = [[1.0, 2.0], [3.0, -2.0]]
    >>> lk.score(X, [0.5, -0.5], intercept=1.0).round(4)
    array([0.6225, 0.9707])

    Each row of a 2-D `w` is one class of a softmax model.

    >>> lk.score(X[0], [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]]).round(4)
    array([0.09  , 0.2447, 0.6652])
    """
    w = _read_coefficients(w, X)
    if type(X) is not ndarray and not hasattr(X, "shape") and not arrays.is_lazy(X):
        X = arrays.as_real_array(X, "X")
    is_one_row = len(getattr(X, "shape", ())) == 1
    if is_one_row and conversion.as_design(X).shape == w.shape[-1:]:
        X = conversion.as_design(X).values.reshape((1, -1))
        if offset is not None and np.ndim(offset):
            offset = arrays.as_real_array(offset, "offset").reshape(1, -1)
    score_shape = () if offset is None else _get_score_shape(w)
    data = conversion.as_dataset(X, None, None, offset, score_shape)
    model = linear.as_model(w, intercept, data.X)
    if out is not None:
        if type(data) is not Dataset:
            raise TypeError("out cannot be used with Dask input, whose result is lazy.")
        row_shape = () if is_one_row else data.X.shape[:1]
        checks.check_output(out, (*row_shape, *model.family.shape))
    result = linear.map_rows(data, model, "score", backend)
    if is_one_row:
        result = result[0]
    if out is None:
        return result
    out[...] = result
    return out


def _get_score_shape(w: Array) -> tuple[int, ...]:
    """Return the shape of one row's scores: () if `w` is binary, and (k,) if it is softmax."""
    return w.shape[:1] if w.ndim == 2 and len(w) > 1 else ()


def _as_labelled_dataset(
    X: MatrixLike, y: ArrayLike, w: Array, weights: ArrayLike | None, offset: ArrayLike | None
) -> Dataset:
    checks.require_labels(y)
    score_shape = () if offset is None else _get_score_shape(w)
    return conversion.as_dataset(X, y, weights, offset, score_shape)


def _compute_row_losses(
    X: MatrixLike,
    y: ArrayLike,
    w: ArrayLike,
    intercept: ArrayLike | None,
    weights: ArrayLike | None,
    offset: ArrayLike | None,
    backend: str,
) -> Array:
    w = _read_coefficients(w, X)
    data = _as_labelled_dataset(X, y, w, weights, offset)
    model = linear.as_model(w, intercept, data.X)
    losses = linear.map_rows(data, model, "compute_row_losses", backend)
    if weights is not None and type(losses) is ndarray and len(losses):
        # No sum is taken, so only weights that are all zero are invalid.
        checks.check_total_weight(float(np.any(data.weights)), weighted=True, mean=False)
    return losses


def _compute_reduction(
    operation: linear.SumOperation,
    X: MatrixLike,
    y: ArrayLike,
    w: ArrayLike,
    intercept: ArrayLike | None,
    weights: ArrayLike | None,
    offset: ArrayLike | None,
    is_mean: bool,
    backend: str,
) -> tuple[float, Array]:
    """Return `(loss, gradient)`, of which only those that `operation` computes are valid."""
    w = _read_coefficients(w, X)
    data = _as_labelled_dataset(X, y, w, weights, offset)
    model = linear.as_model(w, intercept, data.X)
    sums = linear.sum_rows(data, model, operation, backend)
    is_weighted = weights is not None and data.X.shape[0] != 0
    checks.check_total_weight(sums.weight, is_weighted, is_mean)
    loss = sums.loss
    gradient = sums.gradient
    if is_mean:
        loss /= sums.weight
        if gradient is not None:
            scale_in_place(gradient, 1 / sums.weight)
    if gradient is not None and not model.is_softmax and w.ndim == 2:
        gradient = gradient[None]  # A binary w of shape (1, d) gets a gradient with one row.
    return loss, gradient


@overload
def log_loss(
    X: MatrixLike,
    y: ArrayLike,
    w: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    reduction: SumReduction = "mean",
    backend: BackendName = "auto",
) -> float: ...
@overload
def log_loss(
    X: DaskCollection,
    y: ArrayLike,
    w: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    reduction: Literal["none"],
    backend: BackendName = "auto",
) -> Any: ...
@overload
def log_loss(  # type: ignore[overload-overlap]
    X: MatrixLike,
    y: ArrayLike,
    w: NDArray[np.float32],
    *,
    intercept: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    reduction: Literal["none"],
    backend: BackendName = "auto",
) -> FloatArray: ...
@overload
def log_loss(
    X: MatrixLike,
    y: ArrayLike,
    w: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    reduction: Literal["none"],
    backend: BackendName = "auto",
) -> Float64Array: ...
@wrap_reduction
def log_loss(
    X: MatrixLike,
    y: ArrayLike,
    w: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    reduction: SumReduction | Literal["none"] = "mean",
    backend: BackendName = "auto",
) -> Any:
    """Compute the log-loss, or negative log-likelihood, of a binary or softmax model.

    With the linear scores ``z = X @ w.T + intercept + offset``, a row's loss is
    ``log(1 + exp(z)) - y * z`` for a binary model, and ``logsumexp(z) - z[y]`` for softmax. No
    probability is clipped, and NaN in `X` or `w` gives NaN.

    Parameters
    ----------
    X : {array-like, sparse matrix, data frame, Packed, Dask collection} of shape (n, d)
        The design matrix, of any real dtype and memory order. Pass a frame that has categorical
        or string columns through `pack` first.
    y : array-like of shape (n,) or (n, 1)
        The labels. A binary model takes booleans or values in [0, 1], including fractions. A
        softmax model takes whole numbers from 0 to k - 1.
    w : array-like of shape (d,), (1, d) or (k, d)
        The coefficients. The shapes (d,) and (1, d) select a binary model, and (k, d) with
        k >= 2 selects softmax. They are paired with the columns of `X` by position.
    intercept : float or array-like of shape (1,) or (k,), default=None
        A scalar or shape (1,) for a binary model, and shape (k,) for softmax. None means that
        the model has no intercept.
    sample_weight : array-like of shape (n,), default=None
        The finite, non-negative weight of each row. None gives every row a weight of 1.
    offset : float or array-like of shape (n,) or (n, k), default=None
        Values that are added to the linear scores: shape (n,) for a binary model, and (n, k)
        for softmax.
    reduction : {"mean", "sum", "none"}, default="mean"
        "sum" adds the rows' weighted losses, and "mean" divides that sum by the total weight.
        "none" returns each row's loss times its weight.
    backend : {"auto", "python", "numpy", "numba", "cython"}, default="auto"
        The implementation to run. "auto" selects "cython".

    Returns
    -------
    float or ndarray of shape (n,)
        A float for "mean" and "sum". For "none" it is an array, which is float32 if both `X` and
        `w` are and float64 otherwise, and which is a lazy Dask array for Dask input.

    Raises
    ------
    ValueError
        If the shapes do not match, a label is NaN or out of range, a weight is negative or not
        finite, all weights are zero, or "mean" is requested for no rows. Also if an argument is
        complex or has masked values, a sparse `X` has invalid indices, the labels of `w`
        contradict the column names of `X`, or `reduction` or `backend` is unknown.
    TypeError
        If `X` has categorical columns, or an argument holds strings, dates or other values that
        are not numbers.

    Examples
    --------
    >>> import logit_kernels as lk
    >>> X = [[1.0, 2.0], [3.0, -2.0]]
    >>> y = [0, 1]
    >>> round(lk.log_loss(X, y, [0.5, -0.5]), 4)
    0.2765
    >>> lk.log_loss(X, y, [0.5, -0.5], sample_weight=[2, 1], reduction="none").round(4)
    array([0.9482, 0.0789])
    """
    if isinstance(reduction, str) and reduction == "none":
        return _compute_row_losses(X, y, w, intercept, sample_weight, offset, backend)
    is_mean = checks.parse_is_mean(reduction, "'mean', 'sum' or 'none'")
    loss, _ = _compute_reduction(
        "log_loss", X, y, w, intercept, sample_weight, offset, is_mean, backend
    )
    return loss


@wrap_reduction
def gradient(
    X: MatrixLike,
    y: ArrayLike,
    w: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    reduction: SumReduction = "mean",
    backend: BackendName = "auto",
) -> Float64Array:
    """Compute the gradient of `log_loss` with respect to `w` and `intercept`.

    For a binary model with probabilities p, the gradient of the summed loss with respect to `w` is
    ``X.T @ (sample_weight * (p - y))``. NaN in `X` or `w` gives NaN.

    Parameters
    ----------
    X : {array-like, sparse matrix, data frame, Packed, Dask collection} of shape (n, d)
        The design matrix, of any real dtype and memory order. Pass a frame that has categorical
        or string columns through `pack` first.
    y : array-like of shape (n,) or (n, 1)
        The labels. A binary model takes booleans or values in [0, 1], including fractions. A
        softmax model takes whole numbers from 0 to k - 1.
    w : array-like of shape (d,), (1, d) or (k, d)
        The coefficients. The shapes (d,) and (1, d) select a binary model, and (k, d) with
        k >= 2 selects softmax. They are paired with the columns of `X` by position.
    intercept : float or array-like of shape (1,) or (k,), default=None
        A scalar or shape (1,) for a binary model, and shape (k,) for softmax. None means that
        the model has no intercept.
    sample_weight : array-like of shape (n,), default=None
        The finite, non-negative weight of each row. None gives every row a weight of 1.
    offset : float or array-like of shape (n,) or (n, k), default=None
        Values that are added to the linear scores: shape (n,) for a binary model, and (n, k)
        for softmax.
    reduction : {"mean", "sum"}, default="mean"
        "sum" adds the rows' weighted losses, and "mean" divides that sum by the total weight.
    backend : {"auto", "python", "numpy", "numba", "cython"}, default="auto"
        The implementation to run. "auto" selects "cython".

    Returns
    -------
    ndarray
        The float64 gradient, in the shape of `w`. If `intercept` is not None, even if it is 0,
        each row has one more entry at its end, which is the derivative for the intercept.

    Raises
    ------
    ValueError
        If the shapes do not match, a label is NaN or out of range, a weight is negative or not
        finite, all weights are zero, or "mean" is requested for no rows. Also if an argument is
        complex or has masked values, a sparse `X` has invalid indices, the labels of `w`
        contradict the column names of `X`, or `reduction` or `backend` is unknown.
    TypeError
        If `X` has categorical columns, or an argument holds strings, dates or other values that
        are not numbers.

    Examples
    --------
    >>> import logit_kernels as lk
    >>> X = [[1.0, 2.0], [3.0, -2.0]]
    >>> y = [0, 1]
    >>> lk.gradient(X, y, [0.0, 0.0]).round(4)
    array([-0.5,  1. ])

    An intercept adds a last entry.

    >>> lk.gradient(X, y, [0.0, 0.0], intercept=1.0).round(4)
    array([-0.0379,  1.    ,  0.2311])
    """
    is_mean = checks.parse_is_mean(reduction)
    _, result = _compute_reduction(
        "gradient", X, y, w, intercept, sample_weight, offset, is_mean, backend
    )
    return result


@wrap_reduction
def loss_and_gradient(
    X: MatrixLike,
    y: ArrayLike,
    w: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    reduction: SumReduction = "mean",
    backend: BackendName = "auto",
) -> tuple[float, Float64Array]:
    """Compute `log_loss` and `gradient` together, from one read of `X`.

    This is faster than two separate calls. The result has the form that
    ``scipy.optimize.minimize`` expects with ``jac=True``.

    Parameters
    ----------
    X : {array-like, sparse matrix, data frame, Packed, Dask collection} of shape (n, d)
        The design matrix, of any real dtype and memory order. Pass a frame that has categorical
        or string columns through `pack` first.
    y : array-like of shape (n,) or (n, 1)
        The labels. A binary model takes booleans or values in [0, 1], including fractions. A
        softmax model takes whole numbers from 0 to k - 1.
    w : array-like of shape (d,), (1, d) or (k, d)
        The coefficients. The shapes (d,) and (1, d) select a binary model, and (k, d) with
        k >= 2 selects softmax. They are paired with the columns of `X` by position.
    intercept : float or array-like of shape (1,) or (k,), default=None
        A scalar or shape (1,) for a binary model, and shape (k,) for softmax. None means that
        the model has no intercept.
    sample_weight : array-like of shape (n,), default=None
        The finite, non-negative weight of each row. None gives every row a weight of 1.
    offset : float or array-like of shape (n,) or (n, k), default=None
        Values that are added to the linear scores: shape (n,) for a binary model, and (n, k)
        for softmax.
    reduction : {"mean", "sum"}, default="mean"
        "sum" adds the rows' weighted losses, and "mean" divides that sum by the total weight.
    backend : {"auto", "python", "numpy", "numba", "cython"}, default="auto"
        The implementation to run. "auto" selects "cython".

    Returns
    -------
    loss : float
        The weighted mean or sum of the rows' losses.
    gradient : ndarray
        The float64 gradient, in the shape of `w`. If `intercept` is not None, even if it is 0,
        each row has one more entry at its end, which is the derivative for the intercept.

    Raises
    ------
    ValueError
        If the shapes do not match, a label is NaN or out of range, a weight is negative or not
        finite, all weights are zero, or "mean" is requested for no rows. Also if an argument is
        complex or has masked values, a sparse `X` has invalid indices, the labels of `w`
        contradict the column names of `X`, or `reduction` or `backend` is unknown.
    TypeError
        If `X` has categorical columns, or an argument holds strings, dates or other values that
        are not numbers.

    Examples
    --------
    >>> import logit_kernels as lk
    >>> X = [[1.0, 2.0], [3.0, -2.0]]
    >>> y = [0, 1]
    >>> loss, gradient = lk.loss_and_gradient(X, y, [0.0, 0.0])
    >>> round(loss, 4)
    0.6931
    >>> gradient.round(4)
    array([-0.5,  1. ])
    """
    is_mean = checks.parse_is_mean(reduction)
    return _compute_reduction(
        "loss_and_gradient", X, y, w, intercept, sample_weight, offset, is_mean, backend
    )
