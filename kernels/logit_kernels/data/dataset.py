"""X with its labels, weights and offset, in memory. `dask.LazyDataset` is the Dask subclass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..backends.contract import Array, Rows
from .design import Design, take_array_rows

PER_ROW_FIELDS = ("y", "weights", "offset")


@dataclass(frozen=True, eq=False)
class Dataset(Rows):
    """An immutable set of rows, whose fields have matching shapes.

    Derive one from another with `replace`, so that no field is dropped.
    `is_checked` says that the labels and weights are known to be in range.
    """

    X: Design
    y: Any = None  # The operation determines whether there are labels, and Dask's are lazy.
    is_checked: bool = False

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    def take_rows(self, index: slice | Array) -> Self:
        """Return a dataset of the rows at `index`, which is a slice or an array of row indices."""
        fields = {
            name: take_array_rows(array, index)
            for name in PER_ROW_FIELDS
            if (array := getattr(self, name)) is not None
        }
        return self.replace(X=self.X.take_rows(index), **fields)

    def select_rows(self, index: Array) -> Dataset:
        """Return the rows at `index`, without a copy if X allows it.

        The result may only record `index`, so it is valid only for a pass that sums over the rows.
        """
        if not self.X.has_row_access:
            return self.take_rows(index)
        return Dataset(self.X, self.y, self.weights, self.offset, index, self.is_checked)

    def concatenate_rows(self, others: list[Dataset]) -> Self:
        """Return a dataset of these rows, followed by those of `others`."""
        if not others:
            return self
        fields = {
            name: np.concatenate([getattr(dataset, name) for dataset in (self, *others)])
            for name in PER_ROW_FIELDS
            if getattr(self, name) is not None
        }
        return self.replace(X=self.X.concatenate_rows([other.X for other in others]), **fields)

    def iterate_slabs(self, max_row_count: int) -> Iterator[Self]:
        """Yield the rows in order, in dense or CSR slabs of at most `max_row_count` rows.

        A dataset with no rows yields one empty slab.
        """
        X = self.X.to_row_major()
        data = self if X is self.X else self.replace(X=X)
        row_count = X.shape[0]
        slab_size = X.get_slab_size(max_row_count)
        if row_count <= slab_size and X.has_row_access:
            yield data
            return
        X.check_structure()
        for start in range(0, max(row_count, 1), slab_size):
            yield data.take_rows(slice(start, start + slab_size))

    # The following methods apply a function of a dataset in memory to each block. This class has
    # one block, and `LazyDataset` overrides them to run one task for each Dask block.

    def map_blocks[Result](
        self, function: Callable[..., Result], *arguments: object
    ) -> list[Result]:
        """Return `function(block, *arguments)` for each block."""
        return [function(self, *arguments)]

    def sum_blocks[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        """Return the sum of `function(block, *arguments)` over the blocks."""
        return function(self, *arguments)

    def map_blocks_with[Result](self, function: Callable[..., Result], column: Any) -> list[Result]:
        """Return `function(block, column_block)` for each block.

        `column` has one value for each row, and must have the same blocks as y.
        """
        return [function(self, column)]

    def sum_blocks_with[Result](
        self, function: Callable[..., Result], column: Any, *arguments: object
    ) -> Result:
        """Return the sum of `function(block, column_block, *arguments)` over the blocks."""
        return function(self, column, *arguments)

    def concatenate_blocks(self, function: Callable[..., Array], *arguments: object) -> Array:
        """Return the per-row results of `function(block, *arguments)`, concatenated in order."""
        return function(self, *arguments)


def sum_weights(data: Dataset) -> float:
    """Return the total weight in float64, which is the row count if there are no weights."""
    with np.errstate(over="ignore"):
        return data.X.shape[0] if data.weights is None else float(data.weights.sum(dtype=float))
