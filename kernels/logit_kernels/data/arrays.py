"""Conversion of a user's numbers or labels, in any container, to a NumPy array.

`columns` is imported inside functions, because it imports narwhals, which is slow to load.
"""

import sys
from collections.abc import Hashable
from numbers import Real
from typing import Any, Protocol

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from .._types import DaskCollection
from ..backends.contract import Array
from . import frames

FLOAT64 = np.dtype(np.float64)


class Shaped(Protocol):
    """A frame, a sparse matrix or a Packed."""

    @property
    def shape(self) -> tuple[int, ...]: ...


type MatrixLike = ArrayLike | Shaped | DaskCollection


def is_lazy(value: object) -> bool:
    """Return whether `value` is a Dask collection, without importing Dask."""
    if type(value) is ndarray or not hasattr(type(value), "__dask_graph__"):
        return False
    # An xarray in memory also has Dask's methods, but its `chunks` is None.
    return getattr(value, "chunks", ()) is not None


def is_sparse(value: object) -> bool:
    """Return whether `value` is a SciPy sparse matrix or array, without importing SciPy."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def is_tensor(value: object) -> bool:
    """Return whether `value` is a PyTorch tensor, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _view_tensor(tensor: Any) -> Array:
    """Return an array on the memory of a PyTorch tensor. NumPy has no bfloat16 of its own."""
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.dtype is not torch.bfloat16:
        return np.asarray(tensor)
    from ml_dtypes import bfloat16

    return np.asarray(tensor.view(torch.int16)).view(bfloat16)


def as_real_array(value: object, name: str) -> Array:
    """Return `value` as an array of booleans, integers or floats, without a copy if possible.

    `name` is the parameter to name in errors.
    """
    if type(value) is not ndarray:
        value = _to_array(value, name)
    if value.dtype is FLOAT64 or value.dtype.kind in "fiub":
        return value
    if value.dtype.name == "bfloat16":
        # The passes widen X and z as they read them. NumPy's functions need a type of its own.
        return value if name in ("X", "z") else value.astype(FLOAT64)
    if value.dtype.kind == "O":
        return _convert_objects(value, name)
    if value.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must be real. Pass {name}.real.")
    description = "strings" if value.dtype.kind in "UST" else f"values of type {value.dtype}"
    raise TypeError(f"{name} holds {description}. Encode them as numbers first.")


def _to_array(value: object, name: str) -> Array:
    if type(value) is not list:
        if frames.is_frame(value):
            values = frames.convert_primitive_frame(value)
            return _convert_frame(value, name) if values is None else values
        if frames.is_column(value):
            return _read_column(frames.unwrap_narwhals(value), name)
        if is_sparse(value):
            raise TypeError(f"{name} must be dense. Pass {name}.toarray().")
        if is_tensor(value):
            return _view_tensor(value)
        if isinstance(value, ndarray) and np.ma.is_masked(value):
            raise ValueError(f"{name} has masked values. Fill them, or drop their rows.")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def _read_column(column: Any, name: str) -> Array:
    values = frames.convert_primitive_column(column)
    if values is not None:
        return values
    from . import columns

    return columns.read_values(column, name)


def convert_column(column: Any, name: str, label: Hashable) -> Array:
    """Return `as_real_array(column, name)`, and add the column's `label` to any error."""
    try:
        values = as_real_array(column, name)
    except (TypeError, ValueError) as error:
        from . import columns

        cause, _, advice = str(error).partition(". ")
        if "strings" in cause and name == "X" and columns.can_have_levels(column):
            advice = "Pass lk.pack(X) for a column for each level."
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"{cause} in column {label!r}. {advice}".rstrip()) from None
    if values.ndim != 1:
        raise TypeError(f"{name} holds nested values in column {label!r}. Unnest that column.")
    return values


def _reject_categories(column: Any, label: Hashable) -> None:
    from . import columns

    if columns.is_categorical(column):
        raise TypeError(
            f"X holds categories in column {label!r}. Pass lk.pack(X) for a column for each level, "
            "or convert it to numbers."
        )


def _convert_frame(frame: Any, name: str) -> Array:
    """Convert `frame` to a column-major float64 array, one column at a time."""
    labels = frames.get_column_names(frame)
    values = np.empty(frame.shape, order="F")
    for index, column in enumerate(frames.get_columns(frame)):
        column_values = frames.convert_primitive_column(column)
        if column_values is None:
            if name == "X":
                _reject_categories(column, labels[index])
            column_values = convert_column(column, name, labels[index])
        values[:, index] = column_values
    return values


def _convert_objects(values: Array, name: str) -> Array:
    """Convert an object array to float64. Reject strings and None, which NumPy would convert."""
    for value_type in set(map(type, values.flat)):
        if issubclass(value_type, (str, bytes)):
            raise TypeError(f"{name} holds strings. Encode them as numbers first.")
        if issubclass(value_type, (complex, np.complexfloating)):
            raise ValueError(f"Complex data not supported: {name} must be real.")
        if value_type is type(None):
            raise TypeError(f"{name} must hold numbers, not None. Fill or drop missing values.")
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must hold only numbers: {error}") from None


def _read_label_column(column: Any) -> Array | None:
    values = frames.convert_primitive_column(column)
    if values is not None:
        return values
    from . import columns

    return columns.read_labels(column)


def _read_labels(labels: Any) -> Array | None:
    """Return the labels as an array, or None if any label is null."""
    if frames.is_frame(labels):
        label_columns = list(map(_read_label_column, frames.get_columns(labels)))
        complete_columns = [column for column in label_columns if column is not None]
        if len(complete_columns) < len(label_columns):
            return None
        return np.column_stack(complete_columns) if label_columns else np.empty(labels.shape)
    if frames.is_column(labels):
        return _read_label_column(frames.unwrap_narwhals(labels))
    if isinstance(labels, ndarray) and type(labels) is not ndarray and np.ma.is_masked(labels):
        return None
    values = _view_tensor(labels) if is_tensor(labels) else np.asarray(labels)
    if values.dtype.kind == "V" and values.dtype.name == "bfloat16":
        return values.astype(np.float32)
    # NumPy converts NaN among strings to the text "nan".
    is_text_list = values.dtype.kind in "US" and isinstance(labels, (list, tuple))
    if is_text_list and (values == values.dtype.type("nan")).any():
        return None if _has_null(np.array(labels, object)) else values
    return None if _has_null(values) else values


def _has_null(values: Array) -> bool:
    if hasattr(values.dtype, "na_object"):  # This is NumPy's StringDType with a missing value.
        values = values.astype(object)
    if values.dtype.kind != "O":
        return False
    types = set(map(type, values.flat))
    if types <= {str}:
        return False
    if any(value_type.__name__ in ("NoneType", "NAType") for value_type in types):
        return True
    return bool((values != values).any())


def as_label_array(labels: Any, name: str = "y or groups") -> Array:
    """Return labels of any kind as an array, with numbers as numbers. Raise if any is null.

    A float array may still hold NaN, which the caller finds as it does in any NumPy array.
    """
    values = _read_labels(labels)
    if values is None:
        raise ValueError(f"{name} has missing values (NaN, null or masked). Drop those rows.")
    if values.dtype.kind == "O" and values.size and isinstance(values.flat[0], (Real, np.bool_)):
        numbers = np.array(values.tolist())
        return numbers if numbers.dtype.kind in "biuf" else values
    return values
