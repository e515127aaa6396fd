"""Each frame library's own factorization of a column into distinct values and integer codes.

narwhals has no such operation. Its nearest, `unique` and `replace_strict`, takes 10 times as long
on pandas strings, and 40 to 200 times as long on categorical columns, which already store codes.
"""

import sys
from typing import Any

import numpy as np

from ..backends.contract import Array
from .frames import is_pandas


def get_arrow_column(column: Any) -> Any:
    """Return the ChunkedArray of an Arrow column or of a pandas ArrowDtype column, else None."""
    if hasattr(type(column), "chunks"):
        return column
    return column.array.__arrow_array__() if hasattr(column.dtype, "pyarrow_dtype") else None


def factorize(column: Any) -> tuple[list[Any], Array]:
    """Return the distinct non-missing values, and each row's index among them: -1 if missing."""
    arrow_column = get_arrow_column(column)
    if arrow_column is not None:
        return _factorize_arrow(arrow_column)
    if not is_pandas(column):
        return _factorize_polars(column)
    if column.dtype.name == "category":
        return column.dtype.categories.tolist(), column.array.codes
    codes, values = column.factorize()
    return values.tolist(), codes


def _factorize_polars(column: Any) -> tuple[list[Any], Array]:
    polars = sys.modules["polars"]
    if column.dtype != polars.Enum:  # The order of a Categorical's codes depends on other columns.
        values = column.unique().drop_nulls().cast(polars.String).sort()
        column = column.cast(polars.Enum(values))
    codes = column.to_physical()
    if codes.null_count():
        codes = codes.cast(polars.Int32).fill_null(-1)
    return column.dtype.categories.to_list(), codes.to_numpy()


def _get_arrow_codes(array: Any) -> Array:
    indices = array.indices
    return np.asarray(indices.cast("int32").fill_null(-1) if indices.null_count else indices)


def _factorize_arrow(column: Any) -> tuple[list[Any], Array]:
    if not hasattr(column.type, "index_type"):
        encoded = column.dictionary_encode().combine_chunks()
        return encoded.dictionary.to_pylist(), _get_arrow_codes(encoded)
    # Each chunk has its own dictionary, which may repeat a value or hold null or NaN. Factorize the
    # concatenated dictionaries, and map each chunk's indices through the result.
    arrow = sys.modules["pyarrow"]
    chunks = column.chunks or [column.combine_chunks()]
    entries = arrow.concat_arrays([chunk.dictionary for chunk in chunks])
    if arrow.types.is_floating(entries.type):
        entries = arrow.array(entries.to_numpy(zero_copy_only=False), from_pandas=True)
    merged = entries.dictionary_encode()
    entry_codes = _get_arrow_codes(merged)
    if len(chunks) == 1 and len(merged.dictionary) == len(entries):
        return merged.dictionary.to_pylist(), _get_arrow_codes(chunks[0])
    stops = np.cumsum([len(chunk.dictionary) for chunk in chunks])
    codes = [
        np.append(chunk_codes, np.int32(-1)).take(_get_arrow_codes(chunk))
        for chunk, chunk_codes in zip(chunks, np.split(entry_codes, stops[:-1]), strict=True)
    ]
    return merged.dictionary.to_pylist(), np.concatenate(codes)
