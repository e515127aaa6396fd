"""Validation of the shapes and ranges of arguments, with the error messages."""

from numbers import Real

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from ..backends.contract import Array, Intercept
from ..tuning import SLAB_ROWS
from .arrays import as_label_array, as_real_array
from .design import Design
from .loops import is_valid_row_index


def require_2d_shape(shape: tuple[int, ...]) -> None:
    """Raise unless `shape`, which is that of X, is 2-D."""
    if len(shape) == 1:
        raise ValueError(
            f"X must be 2-D, not of shape {shape}. Reshape your data with X.reshape(-1, 1) "
            "if it is one feature, or X.reshape(1, -1) if it is one row."
        )
    if len(shape) != 2:
        raise ValueError(f"X must be 2-D (rows, columns), not of shape {shape}.")


def require_labels(y: object) -> None:
    if y is None:
        raise ValueError("This requires y to be passed, but the target y is None.")


def require_no_nan_labels(y: Array) -> None:
    if y.dtype.kind == "f" and np.isnan(y).any():
        raise ValueError("y has missing values (NaN). Drop those rows.")


def as_row_values(values: ArrayLike, name: str, row_count: int) -> Array:
    """Return the argument `name`, of shape (row_count,) or (row_count, 1), as a 1-D array."""
    array = as_real_array(values, name)
    if array.ndim == 1 and len(array) == row_count:
        return array
    check_per_row_shape(array.shape, name, row_count)
    return array[:, 0]


def check_per_row_shape(shape: tuple[int, ...], name: str, row_count: int) -> None:
    if shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"{name} must have one value for each of X's {row_count} rows, not shape {shape}."
        )


def check_offset_shape(
    shape: tuple[int, ...], row_count: int, score_shape: tuple[int, ...]
) -> None:
    """Raise unless an offset of `shape` has one value for each score of each row."""
    if not score_shape:
        check_per_row_shape(shape, "offset", row_count)
    elif shape != (row_count, *score_shape):
        raise ValueError(f"offset must have shape {(row_count, *score_shape)}, not {shape}.")


def as_offsets(offset: ArrayLike, row_count: int, score_shape: tuple[int, ...]) -> Array:
    """Return `offset` as an array of shape (row_count, *score_shape). A scalar is broadcast."""
    offset = as_real_array(offset, "offset")
    if offset.ndim == 0:
        return np.broadcast_to(offset, (row_count, *score_shape))
    check_offset_shape(offset.shape, row_count, score_shape)
    return offset.reshape(row_count, *score_shape)


def as_coefficients(w: Array, column_count: int) -> Array:
    """Return `w` in the shape that a backend takes: (d,) if binary, and (k, d) if softmax."""
    if w.ndim == 1 and len(w) == column_count:
        return w
    if w.ndim == 2 and w.shape[1] == column_count and len(w) > 0:
        return w[0] if len(w) == 1 else w
    advice = ""
    if w.ndim == 2 and len(w) == column_count:
        advice = " Pass w.reshape(-1)." if w.shape[1] == 1 else " Pass w.T."
    elif w.shape == (column_count + 1,):
        advice = " If its last entry is the intercept, pass w[:-1] and intercept=w[-1]."
    raise ValueError(
        f"w must have shape ({column_count},), or (n_classes, {column_count}), to match X's "
        f"{column_count} columns, not {w.shape}.{advice}"
    )


def as_intercepts(intercept: ArrayLike | None, coef: Array) -> Intercept:
    """Return `intercept` as a float if `coef` is 1-D, and of shape (k,) if `coef` is (k, d)."""
    if intercept is None or (coef.ndim == 1 and isinstance(intercept, float)):
        return intercept
    intercept = as_real_array(intercept, "intercept")
    if coef.ndim == 1 and intercept.shape in ((), (1,)):
        return float(intercept.item())
    if coef.ndim == 2 and intercept.shape == (len(coef),):
        return intercept
    expected = "a scalar" if coef.ndim == 1 else f"of shape ({len(coef)},), one for each class"
    raise ValueError(f"intercept must be {expected}, not of shape {intercept.shape}.")


def as_flat_parameters(theta: ArrayLike, name: str, parameter_count: int, may_stack: bool) -> Array:
    """Return `theta` as an array of shape (parameter_count,).

    With `may_stack`, the shape may also be (m, parameter_count).
    """
    array = as_real_array(theta, name)
    if array.ndim == 1 and len(array) == parameter_count:
        return array
    if may_stack and array.shape[1:] == (parameter_count,):
        return array
    alternative = f", or a stack of shape (m, {parameter_count})" if may_stack else ""
    raise ValueError(
        f"{name} must be flat, with n_parameters = {parameter_count} values{alternative}, "
        f"not of shape {array.shape}."
    )


class RowError(IndexError, ValueError):
    """The argument `rows` selects a row that X does not have."""


def as_row_index(rows: ArrayLike | slice, row_count: int) -> Array:
    """Convert indices, a mask or a slice to contiguous int64 indices from 0 to row_count - 1."""
    if type(rows) is ndarray and is_valid_row_index(rows, row_count):
        return rows
    if isinstance(rows, slice):
        return np.arange(*rows.indices(row_count), dtype=np.int64)
    index = np.asarray(rows) if type(rows) in (list, ndarray) else as_label_array(rows, "rows")
    if index.dtype.kind == "b":
        if index.shape != (row_count,):
            raise RowError(f"rows as a mask must have shape ({row_count},), not {index.shape}.")
        index = np.flatnonzero(index)
    if index.ndim != 1:
        raise ValueError(f"rows must be a flat list of positions, not of shape {index.shape}.")
    if len(index) and index.dtype.kind not in "iu":
        raise TypeError(f"rows must hold integers or booleans, not {index.dtype}.")
    if len(index) and not -row_count <= int(index.min()) <= int(index.max()) < row_count:
        raise RowError(
            f"rows runs from {index.min()} to {index.max()}, but X has {row_count} rows."
        )
    # The modulus converts negative indices, which count from the end.
    return index.astype(np.int64) % max(1, row_count)


def parse_is_mean(reduction: object, allowed: str = "'mean' or 'sum'") -> bool:
    """Return True for "mean" and False for "sum". Otherwise raise an error that lists `allowed`."""
    if not isinstance(reduction, str) or reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be {allowed}, not {reduction!r}.")
    return reduction == "mean"


def as_penalty_strength(l2: object) -> float:
    if not isinstance(l2, Real) or not 0 <= float(l2) < np.inf:
        raise ValueError(f"l2 must be a finite number of at least 0, not {l2!r}.")
    return float(l2)


def check_output(out: object, shape: tuple[int, ...]) -> None:
    """Raise unless `out` is a writable float array of the result's `shape`."""
    if not isinstance(out, ndarray) or out.dtype.kind != "f":
        raise TypeError("out must be a NumPy array of floats.")
    if out.shape != shape or not out.flags.writeable:
        raise ValueError(
            f"out must be writable and of the result's shape {shape}; its shape is {out.shape}."
        )


def as_mask(where: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Return sigmoid's `where` as a boolean array of the result's `shape`."""
    mask = np.asarray(where)
    if mask.dtype.kind != "b":
        raise TypeError(f"where must hold booleans, not {mask.dtype}.")
    try:
        return np.broadcast_to(mask, shape)
    except ValueError:
        raise ValueError(f"where must broadcast to z's shape {shape}, not {mask.shape}.") from None


def check_total_weight(weight: float, weighted: bool, mean: bool) -> None:
    """Raise if the total `weight` of the rows is infinite, or is zero where that is invalid.

    `weighted` says that the user passed sample_weight, and `mean` that `weight` will be a divisor.
    """
    if weighted and weight == 0:
        raise ValueError("sample_weight is all zero. Give at least one row a positive weight.")
    if weight == 0 and mean:
        raise ValueError("X has no rows, so there is no mean. Pass data, or reduction='sum'.")
    if weight == np.inf:
        raise ValueError("sample_weight adds up to infinity. Divide it by its largest value.")


def _compute_label_range(y: Array) -> tuple[float, float]:
    """Return the smallest and largest label, or (0, 0) if y is boolean or empty, and so valid."""
    if y.dtype.kind == "b" or not len(y):
        return 0, 0
    minimum, maximum = y.min(), y.max()
    if minimum != minimum:  # Only NaN differs from itself.
        raise ValueError("y holds NaN. Drop the rows that have no label.")
    return minimum, maximum


def check_binary_labels(y: Array) -> None:
    minimum, maximum = _compute_label_range(y)
    if minimum < 0 or maximum > 1:
        advice = (
            "For class labels, pass y == positive_label; for softmax, a row of w for each class."
        )
        if minimum == -1 and maximum <= 1:
            advice = "For labels of -1 and +1, pass (y + 1) / 2 or y > 0."
        raise ValueError(f"y must lie in [0, 1], but runs from {minimum} to {maximum}. {advice}")


def check_class_indices(y: Array, class_count: int) -> None:
    minimum, maximum = _compute_label_range(y)
    slabs = (y[start : start + SLAB_ROWS] for start in range(0, len(y), SLAB_ROWS))
    has_fractions = y.dtype.kind == "f" and any((np.rint(slab) != slab).any() for slab in slabs)
    if minimum < 0 or maximum >= class_count or has_fractions:
        raise ValueError(
            f"y must hold whole numbers from 0 to {class_count - 1}, one for each class, but "
            f"has {'fractions' if has_fractions else 'values'} from {minimum} to {maximum}. "
            "Encode it with np.unique(y, return_inverse=True)."
        )


def check_weights(weights: Array) -> None:
    if not len(weights) or (weights.min() >= 0 and weights.max() < np.inf):
        return
    problem = f"runs from {weights.min()} to {weights.max()}"
    if np.isnan(weights.min()):
        problem = "has missing values (NaN or null)"
    raise ValueError(
        f"sample_weight must be finite and not negative, but {problem}. "
        "Give a row weight 0 to leave it out."
    )


def require_finite_offset(offset: Array | None) -> None:
    if offset is not None and not np.isfinite(offset).all():
        raise ValueError("offset contains NaN or infinity. Drop those rows.")


class NonFiniteError(ValueError):
    """X is not finite. `args` is "NaN" or "infinity", and the column's index or name."""

    def __str__(self) -> str:
        return "X contains {} in column {!r}. Impute those values, or drop their rows.".format(
            *self.args
        )


def require_finite(X: Design) -> None:
    """Raise if X holds NaN or infinity.

    This reads all of X, so call it only after a pass has given a non-finite result.
    """
    for columns, values in X.iterate_nonzeros():
        non_finite_indices = np.flatnonzero(~np.isfinite(values))
        if len(non_finite_indices):
            index = non_finite_indices[0]
            description = "NaN" if np.isnan(values[index]) else "infinity"
            raise NonFiniteError(description, int(columns[index]))
