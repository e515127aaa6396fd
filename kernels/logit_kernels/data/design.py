"""The design matrix: the interface that hides how X is stored, and its dense implementation."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from .. import tuning
from ..backends.contract import Array, Matrix


class Design(Matrix):
    """An immutable view of the caller's own memory. Each kind of storage is a subclass.

    `column_groups` has the columns of each category of the frame that the design was converted
    from. It is None for a plain matrix, and subsets of the rows or the columns inherit it.
    """

    column_groups: list[slice] | None = None

    @property
    def has_row_access(self) -> bool:
        """Whether a backend can read an arbitrary row without unpacking or copying it."""
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.values, self.centre)

    def with_centre(self, centre: Array | None) -> Self:
        """Return a design that subtracts `centre` from its stored entries as they are read."""
        if centre is None:
            return self
        return type(self)(self.values, centre)  # type: ignore[call-arg,arg-type]

    def to_row_major(self) -> Self:
        return self

    def check_structure(self) -> None:
        """Raise ValueError if the stored indices would make a read go out of bounds."""

    def take_rows(self, index: slice | Array) -> Design:
        """Return the rows at `index`, without any centre."""
        subset = self._take_rows(index)
        subset.column_groups = self.column_groups
        return subset

    def _take_rows(self, index: slice | Array) -> Design:
        raise NotImplementedError

    def get_slab_size(self, max_row_count: int) -> int:
        """Return the number of rows to take at a time, which is at most `max_row_count`."""
        return max_row_count

    def take_columns(self, columns: Array) -> Design:
        """Return a copy of `columns`, which must be indices in ascending order."""
        subset = self._take_columns(columns)
        if self.column_groups is not None:
            subset.column_groups = [
                slice(*columns.searchsorted((group.start, group.stop)).tolist())
                for group in self.column_groups
            ]
        return subset

    def _take_columns(self, columns: Array) -> Design:
        raise NotImplementedError

    def concatenate_rows(self, others: Sequence[Design]) -> Design:
        """Return these rows followed by those of `others`, as CSR if any design is sparse."""
        from scipy import sparse

        designs = [self, *others]
        values = [design.values for design in designs]
        if all(design.is_dense for design in designs):
            return Dense(np.concatenate(values))
        # `Sparse` cannot be imported here, because its module imports this one.
        sparse_type = next(type(design) for design in designs if not design.is_dense)
        return sparse_type(sparse.vstack(values, "csr"))  # type: ignore[call-arg]

    def iterate_nonzeros(self) -> Iterator[tuple[Array, Array]]:
        """Yield `(column_indices, centred_values)` for the entries of each slab of rows.

        Every non-zero entry is included, and zeros may be.
        """
        raise NotImplementedError

    def sample_full_columns(self, step: int) -> tuple[Array, Array]:
        """Return the columns that every row may store, and their values in every `step`th row."""
        raise NotImplementedError

    def count_storing_rows(self) -> Array:
        """Return for each column the number of rows that store exactly one entry in it.

        The counts are all 0 if a sparse matrix may have duplicate entries.
        """
        raise NotImplementedError

    def compute_column_max_abs(self) -> Array:
        """Return the largest absolute value in each column, after centring."""
        max_abs = np.zeros(self.shape[1])
        for columns, values in self.iterate_nonzeros():
            np.maximum.at(max_abs, columns, np.abs(values))
        return max_abs

    def count_column_entries(self) -> Array:
        """Return the number of entries that each column stores. Only a count of 0 must be exact."""
        return self.count_storing_rows()

    def estimate_row_costs(self) -> tuple[float, float]:
        """Return the nanoseconds that one row costs in a pass, and in the product Xᵀ diag(h) X."""
        raise NotImplementedError


class DesignWrapper:
    """The base of public objects, such as `Packed`, that hold a design and are accepted as X."""

    _design: Design


class Dense(Design):
    """A NumPy array of any real type, order and stride."""

    def __init__(self, values: Array, centre: Array | None = None) -> None:
        # Every call creates a design, so this avoids the cost of calling `Matrix.__init__`.
        self.values = values
        self.shape = values.shape
        self.is_dense = True
        self.centre = centre

    @property
    def entry_count(self) -> int:
        return self.values.size

    @property
    def is_column_major(self) -> bool:
        return self.values.flags.f_contiguous

    def to_transposed(self) -> Dense:
        return Dense(self.values.T)

    def can_read_without_copy(self, dtype: np.dtype) -> bool:
        values = self.values
        needs_no_conversion = values.dtype is dtype and values.flags.aligned and self.centre is None
        return needs_no_conversion and dtype.itemsize in values.strides

    def read_block(self, start: int, stop: int, dtype: np.dtype) -> Array:
        values = self.values if stop - start == self.shape[0] else self.values[start:stop]
        if self.can_read_without_copy(dtype):
            return values
        # A broadcast array has a stride of 0, and so no memory order to keep.
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN would warn.
            values = values.astype(dtype, order="K" if all(values.strides) else "C")
        return values if self.centre is None else np.subtract(values, self.centre, out=values)

    def _take_rows(self, index: slice | Array) -> Dense:
        return Dense(take_array_rows(self.values, index))

    def _take_columns(self, columns: Array) -> Dense:
        X = self.values
        return Dense(X.take(columns, axis=1) if X.flags.c_contiguous else X[:, columns])

    def iterate_nonzeros(self) -> Iterator[tuple[Array, Array]]:
        row_count, column_count = self.shape
        step = tuning.SLAB_VALUES // max(column_count, 1) + 1
        for start in range(0, row_count, step):
            slab = self.read_block(start, min(row_count, start + step), np.dtype(np.float64))
            yield np.tile(np.arange(column_count), len(slab)), slab.reshape(-1)

    def sample_full_columns(self, step: int) -> tuple[Array, Array]:
        return np.arange(self.shape[1]), np.asarray(self.values[::step], np.float64)

    def count_storing_rows(self) -> Array:
        return np.full(self.shape[1], self.shape[0])

    def compute_column_max_abs(self) -> Array:
        extremes = np.array([self.values.min(axis=0), self.values.max(axis=0)], float)
        return np.abs(extremes if self.centre is None else extremes - self.centre).max(axis=0)

    def estimate_row_costs(self) -> tuple[float, float]:
        entry_count = self.shape[1] + 1  # The intercept counts as one entry.
        entry_ns, pair_ns = tuning.DENSE_SANDWICH_NS
        return entry_count * tuning.DENSE_READ_NS, entry_count * (entry_ns + entry_count * pair_ns)


def take_array_rows(array: Array, index: slice | Array) -> Array:
    """Return `array[index]`, through `take` where that is several times as fast."""
    if isinstance(index, slice) or not array.flags.c_contiguous:
        return array[index]
    return array.take(index, axis=0)
