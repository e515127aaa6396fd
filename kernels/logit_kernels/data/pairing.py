"""Pairing the rows of per-row arguments, of which at least one is a Dask collection.

Dask optimises `frame[columns]` and `frame.y` separately, and two computations of one frame can
order its rows differently. Arguments are therefore accepted only if their pairing can be proved:
either they take their order from the same steps, which then run once for all of them, or each has
an order that is the same in every computation.
"""

from typing import Any

import numpy as np

from .arrays import is_lazy
from .dask_order import find_order_sources
from .dask_sharing import share_graph
from .frames import is_dask_frame, is_pandas

UNPAIRED_MESSAGE = (
    "The rows of X cannot be paired with those of y, sample_weight, offset or groups: they were "
    "computed, persisted, reordered or converted to arrays separately, so they may be in different "
    "orders. Pass them all as columns of one Dask data frame, such as frame[columns] and "
    "frame['label']. To persist, call frame = frame.persist() before selecting the columns."
)
REORDERED_MESSAGE = (
    "The rows of X cannot be paired with those of y, sample_weight, offset or groups: a "
    "map_partitions function reordered the rows of only some of them. Apply it to the whole frame, "
    "as in frame = frame.map_partitions(function), before selecting the columns."
)
# A one-to-one mapping of at most this many values is a recoding, even in a small partition.
MAX_RECODED_VALUES = 10


def _is_index_reordered(before: Any, after: Any) -> bool:
    """Return whether the labels that two pandas indexes share are in different orders."""
    if before.equals(after) or before.nlevels != after.nlevels:
        return False
    if before.is_unique:
        indices = before.get_indexer(after)
        return bool((np.diff(indices[indices >= 0]) < 0).any())
    codes, _ = before.append(after).factorize()
    return np.array_equal(np.sort(codes[: len(before)]), np.sort(codes[len(before) :]))


def _is_column_permuted(before: Any, after: Any) -> bool:
    """Return whether two numeric series hold the same values in different orders."""
    if not len(before) or any(column.dtype.kind not in "fiub" for column in (before, after)):
        return False
    old, new = (column.to_numpy(float, na_value=np.nan) for column in (before, after))
    if np.array_equal(old, new, equal_nan=True) or np.fmax.reduce(old) != np.fmax.reduce(new):
        return False
    if not np.array_equal(np.sort(old), np.sort(new), equal_nan=True):
        return False
    # A recoding such as `1 - y` also preserves the values, if they have equal counts.
    value_count = len(np.unique(old))
    is_mapping = len(np.unique(old + 1j * new)) == value_count
    return not (is_mapping and value_count <= max(MAX_RECODED_VALUES, len(old) // 2))


def _get_columns_by_name(partition: Any) -> dict[Any, Any]:
    return dict(partition.items()) if partition.ndim == 2 else {partition.name: partition}


def _is_reordered(before: Any, after: Any) -> bool:
    """Return whether a function's input and result show that it changed the order of rows."""
    if not (is_pandas(before) and is_pandas(after)):
        return False
    is_renumbered = after.index.dtype.kind == "i" and np.array_equal(
        after.index, np.arange(len(after))
    )
    if not is_renumbered:
        if _is_index_reordered(before.index, after.index):
            return True
        if before.index.is_unique and before.index.equals(after.index):
            return False
    # The index does not identify the rows, so the evidence is in the columns.
    old_columns = _get_columns_by_name(before)
    return len(before) == len(after) and any(
        name in old_columns and _is_column_permuted(old_columns[name], column)
        for name, column in _get_columns_by_name(after).items()
    )


def _require_same_order(result: Any, partition: Any) -> Any:
    """Return `result`, or raise ValueError if it has the rows of `partition` in another order."""
    if _is_reordered(partition, result):
        raise ValueError(REORDERED_MESSAGE)
    return result


def _require_pairing(arguments: list[Any], share_one_graph: bool) -> None:
    """Raise ValueError unless the arguments' rows are known to be in the same order.

    A sorted, unique index is no proof, because it may have been assigned after a reordering.
    """
    sources = {
        find_order_sources(argument, share_one_graph) if is_lazy(argument) else frozenset()
        for argument in arguments
    }
    if len(sources) > 1:
        raise ValueError(UNPAIRED_MESSAGE)


def _unwrap_dask_frame(value: Any) -> Any:
    """Return the Dask frame inside a narwhals wrapper, and any other value as it is."""
    native = value.to_native() if hasattr(type(value), "to_native") else None
    return native if is_dask_frame(native) else value


def _has_rows(value: object) -> bool:
    return value is not None and not np.isscalar(value) and getattr(value, "ndim", 1) > 0


def pair_rows(*values: Any) -> list[Any]:
    """Return equivalent arguments whose rows have the same order when computed together."""
    values = tuple(map(_unwrap_dask_frame, values))
    arguments = list(filter(_has_rows, values))
    if len(arguments) < 2:
        return list(values)
    are_all_frames = all(map(is_dask_frame, arguments))
    _require_pairing(arguments, share_one_graph=are_all_frames)
    if not are_all_frames:
        return list(values)
    shared_frames = iter(share_graph(arguments, _require_same_order))
    return [next(shared_frames) if _has_rows(value) else value for value in values]
