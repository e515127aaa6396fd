"""Dask input: a design and a dataset whose passes are one task for each block."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import dask.array as da
import numpy as np
from dask import compute, delayed

from ..backends.contract import Array
from . import checks
from .arrays import MatrixLike, as_real_array, is_lazy, is_sparse
from .dask_blocks import (
    as_lazy_array,
    compute_blocks,
    map_blocks,
    measure_block_lengths,
    sum_blocks,
    with_block_lengths,
)
from .dask_internals import get_meta
from .dataset import Dataset
from .design import Dense, Design
from .sparse import from_scipy

CHANGED_LENGTH_MESSAGE = (
    "The row count of a Dask partition changed between two computations, so the rows of X cannot "
    "be paired with those of y, sample_weight or offset. Persist their data frame first, and pass "
    "columns of the persisted frame."
)


def _as_block_design(block: MatrixLike) -> Design:
    return from_scipy(block) if is_sparse(block) else Dense(as_real_array(block, "X"))


def _transform_block(block: MatrixLike, transform: Callable[[Design], Design]) -> Any:
    return transform(_as_block_design(block)).values


class LazyDesign(Design):
    """A Dask array of dense or sparse blocks, whose values exist only inside a block's task."""

    def __init__(self, values: da.Array, centre: None = None) -> None:
        super().__init__(values, values.shape, False, centre)

    def _map_designs(self, transform: Callable[[Design], Design], column_count: int) -> LazyDesign:
        """Apply `transform`, whose results have `column_count` columns, lazily to each block."""
        meta = np.empty((0, column_count))
        return LazyDesign(map_blocks(_transform_block, [self.values], transform, meta=meta))

    def to_row_major(self) -> LazyDesign:
        return self._map_designs(methodcaller("to_row_major"), self.shape[1])

    def _take_columns(self, columns: Array) -> LazyDesign:
        return self._map_designs(methodcaller("take_columns", columns), len(columns))


def _call_on_block[Result](
    function: Callable[..., Result],
    column_count: int,
    X: Any,
    y: Array,
    weights: Array,
    offset: Array,
    *arguments: object,
) -> Result:
    """Check one block's shapes, and return `function(dataset, *arguments)` for that block."""
    if np.shape(X)[1:] != (column_count,):
        raise ValueError(
            f"A block of X has the shape {np.shape(X)}, but the Dask array declares {column_count} "
            "columns. Rebuild the array with the right shape."
        )
    if any(column is not None and len(column) != np.shape(X)[0] for column in (y, weights, offset)):
        raise ValueError(CHANGED_LENGTH_MESSAGE)
    return function(Dataset(_as_block_design(X), y, weights, offset), *arguments)


class LazyDataset(Dataset):
    """A dataset whose fields are Dask arrays with the same blocks of rows."""

    def _bind_blocks(
        self, function: Callable[..., Any], *extra_arrays: da.Array
    ) -> tuple[Callable[..., Any], list[da.Array]]:
        """Return `function` as a function of blocks, and the arrays that supply those blocks."""
        arrays = [self.X.values, self.y, self.weights, self.offset, *extra_arrays]
        return partial(_call_on_block, function, self.X.shape[1]), arrays

    def select_rows(self, index: Array) -> Dataset:
        """Return the rows at `index` in memory, in ascending order.

        Only the blocks that hold any of those rows are computed, together with the first block,
        which gives an empty selection its types.
        """
        block_starts = np.cumsum([0, *self.X.values.chunks[0]])
        index = np.sort(index)
        block_indices = np.split(index, index.searchsorted(block_starts[1:-1]))
        function, arrays = self._bind_blocks(Dataset.take_rows)
        # Optimising each array's graph separately would duplicate the tasks that they share.
        blocks = [
            [None] * len(block_indices)
            if array is None
            else array.to_delayed(optimize_graph=False).ravel()
            for array in arrays
        ]
        tasks = (
            delayed(function)(*block, block_index - start)
            for *block, block_index, start in zip(
                *blocks, block_indices, block_starts, strict=False
            )
            if len(block_index) > 0 or start == 0
        )
        first, *others = compute(*tasks)
        return first.concatenate_rows(others)

    def map_blocks[Result](
        self, function: Callable[..., Result], *arguments: object
    ) -> list[Result]:
        return compute_blocks(*self._bind_blocks(function), *arguments)

    def sum_blocks[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return sum_blocks(*self._bind_blocks(function), *arguments)

    def map_blocks_with[Result](self, function: Callable[..., Result], column: Any) -> list[Result]:
        return compute_blocks(*self._bind_blocks(function, column))

    def sum_blocks_with[Result](
        self, function: Callable[..., Result], column: Any, *arguments: Any
    ) -> Result:
        return sum_blocks(*self._bind_blocks(function, column), *arguments)

    def concatenate_blocks(self, function: Callable[..., Array], *arguments: Any) -> da.Array:
        X = self.X.values
        # Dask needs the dtype and the column count of the result, which a call on one row shows.
        one_row = Dense(np.zeros((1, X.shape[1]), X.dtype if X.dtype != object else float))
        meta = function(Dataset(one_row, np.zeros(1)), *arguments)
        return map_blocks(*self._bind_blocks(function), *arguments, meta=meta)


def _has_unknown_length(array: Any) -> bool:
    return is_lazy(array) and bool(np.isnan(array.shape[0]))


def _require_length(block: Any, lengths: tuple[int, ...], block_id: tuple[int, ...]) -> Any:
    if block.shape[0] != lengths[block_id[0]]:
        raise ValueError(CHANGED_LENGTH_MESSAGE)
    return block


def _resolve_lengths(X: da.Array, columns: dict[str, Any]) -> tuple[da.Array, dict[str, Any]]:
    """Return X and the per-row arguments with known block lengths, measured in one pass.

    An argument whose blocks match those of X in that pass takes X's lengths, so it is never
    rechunked, and stays paired even if rows move between partitions in a later computation.
    """
    unknown_length_columns = {
        name: column for name, column in columns.items() if _has_unknown_length(column)
    }
    if not (unknown_length_columns or _has_unknown_length(X)):
        return X, columns
    X_lengths, *column_lengths = measure_block_lengths([X, *unknown_length_columns.values()])
    if _has_unknown_length(X):
        X = with_block_lengths(X, X_lengths)
    resolved = dict(columns)
    for (name, column), lengths in zip(unknown_length_columns.items(), column_lengths, strict=True):
        if lengths == X_lengths:
            resolved[name] = with_block_lengths(column, X.chunks[0])
        else:
            column = with_block_lengths(column, lengths)
            resolved[name] = column.map_blocks(_require_length, lengths, meta=get_meta(column))
    return X, resolved


def _convert_column(value: Any, name: str, is_label: bool) -> Any:
    if is_lazy(value):
        return as_lazy_array(value, None if is_label else name)
    return value if is_label else as_real_array(value, name)


def _align_blocks(column: Any, X: da.Array) -> da.Array:
    """Return a per-row argument as a Dask array with the same blocks of rows as X."""
    if column.shape[1:] == (1,):
        column = column[:, 0]
    chunks = (X.chunks[0], *column.shape[1:])
    return column.rechunk(chunks) if is_lazy(column) else da.from_array(column, chunks, name=False)


def _broadcast_offset(block: Any, offset: float, score_shape: tuple[int, ...]) -> Array:
    return checks.as_offsets(offset, block.shape[0], score_shape)


def as_lazy_dataset(
    X: Design,
    y: Any,
    weights: Any,
    offset: Any,
    score_shape: tuple[int, ...],
    has_class_labels: bool = False,
) -> LazyDataset:
    """Return a dataset with checked shapes, in which every argument has the blocks of X.

    With `has_class_labels`, y may have any type. Otherwise it must hold real numbers.
    """
    checks.require_2d_shape(X.shape)
    values = X.values
    if not is_lazy(values):
        values = da.from_array(values, chunks=("auto", -1), name=False, asarray=False)
    if values.numblocks[1] > 1:
        values = values.rechunk({1: -1})
    is_scalar_offset = offset is not None and not is_lazy(offset) and np.ndim(offset) == 0
    arguments = {"y": y, "sample_weight": weights, "offset": None if is_scalar_offset else offset}
    columns = {
        name: _convert_column(value, name, is_label=has_class_labels and name == "y")
        for name, value in arguments.items()
        if value is not None
    }
    if columns:
        values, columns = _resolve_lengths(values, columns)
    for name, column in columns.items():
        if name == "offset":
            checks.check_offset_shape(column.shape, values.shape[0], score_shape)
        else:
            checks.check_per_row_shape(column.shape, name, values.shape[0])
    aligned = {name: _align_blocks(column, values) for name, column in columns.items()}
    if is_scalar_offset:
        meta = checks.as_offsets(offset, 0, score_shape)
        aligned["offset"] = map_blocks(_broadcast_offset, [values], offset, score_shape, meta=meta)
    return LazyDataset(
        LazyDesign(values), aligned.get("y"), aligned.get("sample_weight"), aligned.get("offset")
    )
