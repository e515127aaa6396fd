"""The structure of a data frame: its column names, its columns and their dtypes.

A column that NumPy can hold as it is takes a fast path here. `columns` reads all the others through
narwhals, which takes 40 ms to import and 50 µs to wrap a column. Wrapping every column makes a
one-row prediction 2 to 13 times as slow.
"""

from typing import Any

import numpy as np

from ..backends.contract import Array

# These are the lower-case names of the Polars and Arrow dtypes that NumPy also has.
PRIMITIVE_NAMES = {
    *("bool", "boolean", "halffloat", "float", "double", "float16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}


def is_frame(value: object) -> bool:
    """Return True for an eager or lazy frame. Test the type, as a column can have any name."""
    cls = type(value)
    return hasattr(cls, "columns") and (hasattr(cls, "shape") or hasattr(cls, "collect"))


def is_column(value: object) -> bool:
    """Return True for a pandas, Polars or Arrow column. Frames pass too, so test them first."""
    return hasattr(type(value), "isna") or hasattr(type(value), "null_count")


def is_pandas(value: object) -> bool:
    return hasattr(type(value), "iloc")


def is_dask_frame(value: object) -> bool:
    """Return whether `value` is a Dask data frame, series or index, without importing Dask."""
    return hasattr(type(value), "to_dask_array")


def unwrap_narwhals(value: Any) -> Any:
    """Return the native object inside an eager narwhals object, and any other value as it is."""
    is_wrapper = hasattr(type(value), "to_native") and not hasattr(type(value), "collect")
    return value.to_native() if is_wrapper else value


def _require_eager(frame: object) -> None:
    cls = type(frame)
    if not (hasattr(cls, "iloc") or hasattr(cls, "get_column") or hasattr(cls, "column_names")):
        advice = "Call .collect() on it." if hasattr(cls, "collect") else "Convert it to one."
        raise TypeError(
            f"A {cls.__name__} is not a pandas, Polars or Arrow frame in memory. {advice}"
        )


def get_column_names(frame: Any) -> list[Any]:
    _require_eager(frame)
    names = frame.column_names if hasattr(type(frame), "column_names") else frame.columns
    return names.tolist() if hasattr(names, "tolist") else list(names)


def get_columns(frame: Any) -> list[Any]:
    """Return the native columns, in order."""
    frame = unwrap_narwhals(frame)
    if is_pandas(frame):
        return [column for _, column in frame.items()]
    _require_eager(frame)
    return frame.get_columns() if hasattr(frame, "get_columns") else frame.columns


def get_schema_frame(frame: Any) -> Any:
    """Return a Dask frame's empty pandas frame, and any other frame as it is."""
    if not hasattr(type(frame), "__dask_graph__"):
        return frame
    from .dask_internals import get_meta

    return get_meta(frame)


def _get_distinct_dtypes(frame: Any) -> set[Any]:
    if is_pandas(frame):
        return set(frame.dtypes.tolist())
    _require_eager(frame)
    return set(frame.dtypes if hasattr(frame, "dtypes") else frame.schema.types)


def _is_numpy_number(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub"


def _is_primitive(dtype: object) -> bool:
    return str(dtype).lower() in PRIMITIVE_NAMES


def convert_primitive_column(column: Any) -> Array | None:
    """Return the column as an array if NumPy has its dtype and it has no nulls, else None."""
    if hasattr(type(column), "isna"):
        return column.to_numpy() if _is_numpy_number(column.dtype) else None
    if hasattr(column, "type"):
        return np.asarray(column) if _is_primitive(column.type) and not column.null_count else None
    return column.to_numpy() if _is_primitive(column.dtype) and not column.null_count() else None


def convert_primitive_frame(frame: Any) -> Array | None:
    """Convert all columns in one call, or return None if that could corrupt a value or a null."""
    frame = unwrap_narwhals(frame)
    if not hasattr(type(frame), "to_numpy"):
        return None
    dtypes = _get_distinct_dtypes(frame)
    if is_pandas(frame):
        is_numeric = all(map(_is_numpy_number, dtypes))
        return frame.to_numpy(None if len(dtypes) == 1 else np.float64) if is_numeric else None
    # Polars converts booleans with nulls to objects, and promotes UInt64 with Int64 to Int128.
    names = {str(dtype).lower() for dtype in dtypes}
    return frame.to_numpy() if names <= PRIMITIVE_NAMES - {"boolean", "uint64"} else None


def is_sparse_frame(frame: Any) -> bool:
    """Return True for a pandas frame whose columns are all sparse."""
    if not (is_pandas(frame) and is_frame(frame)):
        return False
    dtypes = frame.dtypes.tolist()
    return bool(dtypes) and all(hasattr(dtype, "fill_value") for dtype in dtypes)


def is_one_matrix(frame: Any) -> bool:
    """Return True if pandas holds the frame as one numeric array, or as sparse columns."""
    dtypes = set(frame.dtypes.tolist()) if is_pandas(frame) else set()
    return (len(dtypes) == 1 and _is_numpy_number(*dtypes)) or is_sparse_frame(frame)


def can_have_levels(frame: Any) -> bool:
    """Return False if every column has a numeric or boolean dtype."""
    frame = unwrap_narwhals(frame)
    dtypes = _get_distinct_dtypes(frame)
    if is_pandas(frame):
        return any(dtype.kind not in "fiub" for dtype in dtypes)
    return not all(map(_is_primitive, dtypes))


def find_non_numeric_columns(frame: Any) -> list[bool]:
    """Return for each column whether its dtype is other than a plain number or boolean."""
    if is_pandas(frame):
        return [dtype.kind not in "fiub" for dtype in frame.dtypes.tolist()]
    dtypes = frame.dtypes if hasattr(frame, "dtypes") else frame.schema.types
    return [not _is_primitive(dtype) for dtype in dtypes]


def try_read_rows(frame: Any, max_row_count: int) -> list[Any] | None:
    """Return each row of an eager frame as a sequence of values, or None if it has too many."""
    cls = type(frame)
    if hasattr(cls, "__dask_graph__") or hasattr(cls, "collect") or hasattr(cls, "to_native"):
        return None
    _require_eager(frame)
    if len(frame) > max_row_count:
        return None
    if is_pandas(frame):
        return [frame.iloc[index].tolist() for index in range(len(frame))]
    if hasattr(cls, "rows"):
        return frame.rows()
    return list(zip(*(column.to_pylist() for column in frame.columns), strict=True))
