"""A pandas, Polars or Arrow column as numbers, labels or level codes, read through narwhals.

A column is missing wherever narwhals' `is_null` says so, and wherever it holds NaN.
"""

import sys
from collections.abc import Hashable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from ..backends.contract import Array
from . import factorization
from .categories import CodedColumn
from .frames import is_pandas

CATEGORICAL = (nw.Categorical, nw.Enum)
WIDE_INTEGERS = (nw.Int128, nw.UInt128)  # NumPy has no such dtype.


def _wrap_column(column: Any) -> nw.Series[Any]:
    """Return the column as a narwhals series.

    Arrow's Array and pandas' Index and extension arrays, which narwhals rejects, are converted
    first.
    """
    arrow = sys.modules.get("pyarrow")
    if arrow is not None and isinstance(column, arrow.Array):
        column = arrow.chunked_array([column])
    elif hasattr(type(column), "isna") and not is_pandas(column):
        values = column.to_flat_index() if hasattr(column, "to_flat_index") else column
        column = sys.modules["pandas"].Series(values)
    return nw.from_native(column, series_only=True)


def _wrap_values(column: Any) -> nw.Series[Any]:
    """Return the column as a narwhals series, with any Arrow dictionary decoded.

    Arrow's conversion of a dictionary to NumPy would lose its nulls.
    """
    series = _wrap_column(column)
    arrow_column = factorization.get_arrow_column(series.to_native())
    if arrow_column is None or not hasattr(arrow_column.type, "index_type"):
        return series
    arrow = sys.modules["pyarrow"]
    value_type = arrow_column.type.value_type
    if arrow.types.is_string_view(value_type):  # Arrow cannot decode a dictionary of views.
        value_type = arrow.large_string()
        arrow_column = arrow_column.cast(arrow.dictionary(arrow_column.type.index_type, value_type))
    return _wrap_column(arrow_column.cast(value_type))


def _has_object_dtype(column: Any) -> bool:
    dtype = getattr(column, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "O"


def _get_dtype(series: nw.Series[Any]) -> Any:
    """Report pandas' object dtype as Object: narwhals guesses String from the first 100 rows."""
    return nw.Object() if _has_object_dtype(series.to_native()) else series.dtype


def is_categorical(column: Any) -> bool:
    return isinstance(_get_dtype(_wrap_column(column)), CATEGORICAL)


def _is_factorizable(column: Any, dtype: object) -> bool:
    return isinstance(dtype, (*CATEGORICAL, nw.String)) or _has_object_dtype(column)


def can_have_levels(column: Any) -> bool:
    return _is_factorizable(column, _get_dtype(_wrap_column(column)))


def is_all_missing(column: Any) -> bool:
    series = _wrap_values(column)
    if _get_dtype(series).is_float():
        return bool(np.isnan(series.to_numpy()).all())
    return series.null_count() == len(series)


def describe_dtype(column: Any) -> str:
    dtype = _get_dtype(_wrap_column(column))
    return "numbers" if dtype.is_numeric() else f"values of dtype {dtype}"


def read_values(column: Any, name: str) -> Array:
    """Return the values, with NaN for each null. They may still be dates or other objects."""
    series = _wrap_values(column)
    dtype = _get_dtype(series)
    if dtype == nw.String:
        raise TypeError(f"{name} holds strings. Encode them as numbers first.")
    if isinstance(dtype, WIDE_INTEGERS) or (dtype == nw.Boolean and series.null_count()):
        series = series.cast(nw.Float64)
    values = series.to_numpy() if dtype.is_numeric() else np.asarray(series.to_native())
    if values.dtype.kind == "O":
        return np.where(series.is_null().to_numpy(), np.nan, values)
    # A nullable pandas column's result dtype must not depend on its nulls: Dask concatenates
    # partitions in the dtype of the first one.
    is_widened = hasattr(type(column), "isna") or (dtype.is_integer() and values.dtype.kind == "f")
    if is_widened and values.dtype.kind in "fiub":
        return values.astype(np.float64, copy=False)
    return values


def read_labels(column: Any) -> Array | None:
    """Return the values in their own dtype, or None if any is null. They may still hold NaN."""
    series = _wrap_values(column)
    if series.null_count():
        return None
    if isinstance(_get_dtype(series), WIDE_INTEGERS):
        return np.array(series.to_list())
    return np.asarray(series.to_native())


def read_levels(column: Any, label: Hashable) -> CodedColumn | None:
    """Return the levels and codes of a categorical or string column, and None for any other.

    A categorical dtype keeps its order, and strings are sorted. Missing values get a last level.
    """
    series = _wrap_column(column)
    dtype = _get_dtype(series)
    if not _is_factorizable(column, dtype):
        return None
    try:
        levels, codes = factorization.factorize(series.to_native())
    except (TypeError, NotImplementedError) as error:
        raise TypeError(
            f"X holds values that cannot be levels in column {label!r} ({error}). Convert them to "
            "strings or numbers."
        ) from None
    if not isinstance(dtype, CATEGORICAL):
        string_count = sum(isinstance(level, str) for level in levels)
        # An object column that holds no string, even if all its values are missing, is numeric.
        if string_count == 0 and (levels or (dtype == nw.Object and len(codes))):
            return None
        if string_count < len(levels):
            raise TypeError(
                f"X mixes strings and other values in column {label!r}. Use one or the other."
            )
        levels, codes = _sort_levels(levels, codes)
    has_missing = codes.min(initial=0) < 0
    return CodedColumn([*levels, None] if has_missing else levels, codes)


def _sort_levels(levels: list[Any], codes: Array) -> tuple[list[Any], Array]:
    """Return the string levels in sorted order, and the codes that refer to that order."""
    order = sorted(range(len(levels)), key=levels.__getitem__)
    # The extra last entry maps the missing value's code, -1, to itself.
    ranks = np.full(len(levels) + 1, -1, np.min_scalar_type(-len(levels) - 1))
    ranks[order] = np.arange(len(levels))
    return [str(levels[index]) for index in order], ranks[codes]
