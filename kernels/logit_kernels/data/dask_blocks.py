"""Running a function on each block of rows of Dask arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np

from ..backends.contract import Array
from ..backends.threads import get_thread_count, limit_this_thread
from ..tuning import MERGED_BLOCKS
from .arrays import as_label_array, as_real_array
from .dask_internals import get_meta
from .frames import is_dask_frame

# These values of Dask's `scheduler` setting run the tasks in the calling process.
LOCAL_SCHEDULERS = (None, "threads", "threading", "sync", "synchronous")
# These are the `blockwise` indices of the column axes of a function's arrays. Each array has its
# own, which the result lacks, so Dask passes all of that array's columns to one task.
COLUMN_INDICES = "abcde"


def as_lazy_array(value: Any, name: str | None) -> da.Array:
    """Return a Dask collection as a Dask array whose column count is known.

    `name` is the parameter to name in errors, and the values must be real numbers. If `name` is
    None, the values are labels, which may have any type.
    """
    if hasattr(type(value), "dims"):
        value = value.data  # Unwrap an xarray.
    if isinstance(value, da.Array):
        if name is not None and value.dtype != object:
            as_real_array(np.empty(0, value.dtype), name)  # This raises unless the dtype is real.
    elif not is_dask_frame(value):
        raise TypeError(
            f"{name or 'y'} must be a Dask array or data frame, not a {type(value).__name__}."
        )
    elif name is None:
        # to_dask_array would turn categories and nullable numbers into objects.
        value = value.map_partitions(as_label_array, meta=as_label_array(get_meta(value)))
    else:
        meta = as_real_array(get_meta(value), name)
        value = value.map_partitions(as_real_array, name, meta=meta)
    if value.ndim == 2 and np.isnan(value.shape[1]):
        value = value.copy().compute_chunk_sizes()
    return value


def _call_with_thread_limit(
    function: Callable[..., Any], thread_limit: int, arguments: tuple[Any, ...], *blocks: Any
) -> object:
    """Return `function(*blocks, *arguments)`, computed on at most `thread_limit` threads."""
    # `blockwise` passes a 2-D array's block as a list of its column chunks, and there is only one.
    blocks = tuple(block[0] if isinstance(block, list) else block for block in blocks)
    previous_limit = limit_this_thread(thread_limit)
    try:
        return function(*blocks, *arguments)
    finally:
        limit_this_thread(previous_limit)


def map_blocks(
    function: Callable[..., Any],
    arrays: Sequence[da.Array],
    *arguments: object,
    meta: Array | None = None,
) -> da.Array:
    """Return the lazy concatenation of `function(*blocks, *arguments)` over the blocks of rows.

    An entry of `arrays` may be None, which `function` then receives. `meta` has the dtype, the rank
    and the column count of the results, which are 1-D float64 by default.
    """
    if meta is None:
        meta = np.empty(0)
    # Dask's own threads fill the cores, unless there are fewer blocks than local cores.
    is_local = dask.config.get("scheduler", None) in LOCAL_SCHEDULERS
    thread_limit = max(1, get_thread_count() // arrays[0].numblocks[0]) if is_local else 1
    arrays_and_indices: list[Any] = []
    for array, column_index in zip(arrays, COLUMN_INDICES, strict=False):
        indices = None if array is None else ("i" + column_index)[: array.ndim]
        arrays_and_indices += [array, indices]
    return da.blockwise(
        partial(_call_with_thread_limit, function, thread_limit, arguments),
        "ik"[: meta.ndim],
        *arrays_and_indices,
        new_axes={"k": meta.shape[-1]} if meta.ndim == 2 else None,
        align_arrays=False,
        meta=meta[:0],
        name=f"logit-{uuid4().hex}",
    )


def _wrap_result(function: Callable[..., Any], *arguments: object) -> Array:
    """Return `function(*arguments)` as the only element of an object array."""
    wrapper = np.empty(1, object)
    wrapper[0] = function(*arguments)
    return wrapper


def _map_to_objects(
    function: Callable[..., Any], arrays: Sequence[Any], *arguments: object
) -> da.Array:
    """Return a lazy object array, whose elements are `function(*blocks, *arguments)`."""
    meta = np.empty(0, object)
    results = map_blocks(partial(_wrap_result, function), arrays, *arguments, meta=meta)
    return with_block_lengths(results, (1,) * results.numblocks[0])


def compute_blocks(
    function: Callable[..., Any], arrays: Sequence[da.Array], *arguments: Any
) -> list[Any]:
    """Compute `function(*blocks, *arguments)` for each block of rows, and return the results."""
    return list(_map_to_objects(function, arrays, *arguments).compute())


def _count_rows(block: Any) -> int:
    return block.shape[0]


def measure_block_lengths(arrays: Sequence[da.Array]) -> list[tuple[int, ...]]:
    """Return the row count of each block of each array, all from one computation."""
    lazy_lengths = [_map_to_objects(_count_rows, [array]) for array in arrays]
    return [tuple(lengths) for lengths in dask.compute(*lazy_lengths)]


def with_block_lengths(array: da.Array, lengths: tuple[int, ...]) -> da.Array:
    """Return the same array with `lengths` as the declared row counts of its blocks."""
    return da.Array(array.dask, array.name, (lengths, *array.chunks[1:]), meta=get_meta(array))


def _sum_results(results: Sequence[Any]) -> Any:
    with np.errstate(invalid="ignore", over="ignore"):
        return sum(results[1:], results[0])


def sum_blocks(function: Callable[..., Any], arrays: Sequence[da.Array], *arguments: Any) -> Any:
    """Compute the sum of `function(*blocks, *arguments)` over the blocks of rows.

    The sum is a tree of fixed shape, so its rounding does not depend on the order of completion.
    """
    results = _map_to_objects(function, arrays, *arguments)
    while results.numblocks[0] > MERGED_BLOCKS:
        results = _map_to_objects(_sum_results, [results.rechunk(MERGED_BLOCKS)])
    return _sum_results(results.compute())


def map_sigmoid(sigmoid: Callable[..., Any], z: Any) -> da.Array:
    """Return the lazy result of `sigmoid` on each block of `z`, with one thread for each block."""
    z = as_lazy_array(z, "z")
    meta = np.empty((0,) * z.ndim, np.float32 if z.dtype.char == "f" else np.float64)
    block_function = partial(_call_with_thread_limit, sigmoid, 1, ())
    return z.map_blocks(block_function, meta=meta)
