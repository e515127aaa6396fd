"""SciPy's sparse matrices as a design.

The user can change a matrix's index arrays, and SciPy reads them without bounds checks, so this
module validates them before it calls SciPy.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import tuning
from ..backends.contract import Array, InvalidValueError, SparseRows
from .arrays import as_real_array
from .design import Design
from .loops import count_columns, has_valid_structure, select_entries

INDEX_TYPES = (np.dtype(np.int32), np.dtype(np.int64))
INVALID_INDPTR_MESSAGE = "X has an indptr that decreases or points outside its indices. Rebuild it."
# The fixed cost of a row in a pass is about that of this many entries.
ROW_OVERHEAD_ENTRIES = 4


class Sparse(Design):
    """A CSR or CSC matrix. `is_transposed` reads the same arrays as the other format."""

    is_column_major = False  # Every pass reads it, so an attribute replaces the base's property.

    def __init__(
        self, values: Any, centre: Array | None = None, is_transposed: bool = False
    ) -> None:
        shape = values.shape[::-1] if is_transposed else values.shape
        super().__init__(values, shape, False, centre)
        self.is_transposed = is_transposed
        self.is_column_major = (values.format == "csc") != is_transposed

    @property
    def entry_count(self) -> int:
        return min(len(self.values.data), len(self.values.indices))

    def to_transposed(self) -> Sparse:
        return Sparse(self.values, is_transposed=not self.is_transposed)

    def check_structure(self) -> None:
        X = self.values
        minor_axis_length = X.shape[1] if X.format == "csr" else X.shape[0]
        if has_valid_structure(X.indices, X.indptr, minor_axis_length):
            return
        indptr = X.indptr
        if indptr[0] < 0 or indptr[-1] > len(X.indices) or (indptr[1:] < indptr[:-1]).any():
            raise ValueError(INVALID_INDPTR_MESSAGE)
        _check_indices(X.indices[indptr[0] : indptr[-1]], minor_axis_length)

    def to_row_major(self) -> Sparse:
        if not self.is_column_major:
            return self
        self.check_structure()
        return Sparse(self.values.tocsr(), self.centre)

    def split_rows(self, part_count: int) -> list[int]:
        indptr = self.values.indptr
        entry_count = self.entry_count
        row_count = self.shape[0]
        entry_bounds = (entry_count * part // part_count for part in range(1, part_count))
        # Sorting keeps the bounds in order if indptr is invalid, which the pass then detects.
        row_bounds = sorted(bisect_left(indptr, bound, 0, row_count) for bound in entry_bounds)
        return [0, *row_bounds, row_count]

    def can_read_without_copy(self, dtype: np.dtype) -> bool:
        data = self.values.data
        return (
            data.dtype is dtype
            and data.flags.c_contiguous
            and data.flags.aligned
            and self.centre is None
        )

    def read_block(self, start: int, stop: int, dtype: np.dtype) -> SparseRows:
        X = self.values
        entry_start = X.indptr[start]
        entry_stop = X.indptr[stop]
        if not 0 <= entry_start <= entry_stop <= self.entry_count:
            raise InvalidValueError
        values = X.data[entry_start:entry_stop]
        columns = X.indices[entry_start:entry_stop]
        if not self.can_read_without_copy(dtype):
            values = values.astype(dtype)
        if self.centre is not None:
            values -= self.centre[columns]
        starts = np.subtract(X.indptr[start : stop + 1], entry_start, dtype=np.int64)
        return SparseRows(values, columns, starts, (stop - start, self.shape[1]))

    def _take_rows(self, index: slice | Array) -> Sparse:
        X = self.values
        if X.format == "csr":
            # SciPy reads these rows' entries without a bounds check.
            starts = X.indptr[:-1][index]
            stops = X.indptr[1:][index]
            if np.count_nonzero((starts < 0) | (starts > stops) | (stops > self.entry_count)):
                raise ValueError(INVALID_INDPTR_MESSAGE)
        else:
            self.check_structure()
        return Sparse(X[index])

    def _take_columns(self, columns: Array) -> Sparse:
        from scipy.sparse import csr_array

        X = self.to_row_major().values
        new_column_indices = np.full(X.shape[1], -1, X.indices.dtype)
        new_column_indices[columns] = np.arange(len(columns))
        indptr = X.indptr.astype(X.indices.dtype, copy=False)
        entries, new_indices, new_indptr = select_entries(X.indices, indptr, new_column_indices)
        shape = X.shape[0], len(columns)
        return Sparse(csr_array((X.data.take(entries), new_indices, new_indptr), shape))

    def iterate_nonzeros(self) -> Iterator[tuple[Array, Array]]:
        X = self.to_row_major()
        row_count = self.shape[0]
        for start in range(0, row_count, tuning.SLAB_ROWS):
            stop = min(row_count, start + tuning.SLAB_ROWS)
            block = X.read_block(start, stop, np.dtype(np.float64))
            yield block.columns, block.values

    def sample_full_columns(self, step: int) -> tuple[Array, Array]:
        X = self.values
        common_columns = set(X.indices[X.indptr[-2] : X.indptr[-1]].tolist())
        for row in range(0, X.shape[0], step):
            if common_columns:
                row_columns = X.indices[X.indptr[row] : X.indptr[row + 1]]
                common_columns.intersection_update(row_columns.tolist())
        columns = np.array(sorted(common_columns), np.intp)
        values = X[::step][:, columns].toarray() if len(columns) else np.empty((1, 0))
        return columns, values.astype(np.float64)

    def count_storing_rows(self) -> Array:
        counts = self.count_column_entries()
        return counts if self.values.has_canonical_format else np.zeros_like(counts)

    def count_column_entries(self) -> Array:
        X = self.values
        return count_columns(X.indices[X.indptr[0] : X.indptr[-1]], X.shape[1])

    def estimate_row_costs(self) -> tuple[float, float]:
        entry_count = self.entry_count / self.shape[0] + ROW_OVERHEAD_ENTRIES
        entry_ns, pair_ns = tuning.SPARSE_SANDWICH_NS
        return entry_count * tuning.SPARSE_READ_NS, entry_count * (entry_ns + entry_count * pair_ns)


def from_rows(rows: SparseRows) -> Sparse:
    """Return a block of sparse rows as a CSR design."""
    from scipy.sparse import csr_array

    return Sparse(csr_array(rows[:3], rows.shape))


def from_scipy(X: Any) -> Sparse:
    """Return a SciPy matrix of any format as a design. The caller must check that it is 2-D."""
    if X.ndim != 2:
        return Sparse(X)
    if X.format not in ("csr", "csc"):
        # Validate the indices first, because SciPy's conversions would write out of bounds.
        for axis, indices in enumerate(getattr(X, "coords", ())):
            _check_indices(indices, X.shape[axis])
        if X.format == "bsr":
            X = X.copy()
            X.check_format()
        X = X.tocsr()
    values = as_real_array(X.data, "X")
    indices = X.indices
    indptr = X.indptr
    major_axis_length = X.shape[1] if X.format == "csc" else X.shape[0]
    if (
        indptr.shape != (major_axis_length + 1,)
        or values.ndim != 1
        or values.shape != indices.shape
    ):
        raise ValueError("X has data, indices and indptr of mismatched lengths. Rebuild it.")
    if not (_is_plain_index(indices) and _is_plain_index(indptr)) or X.data.dtype.kind == "O":
        # All three arrays are copied, because `sort_indices` on the original would permute shared
        # values without the copied indices.
        arrays = values.copy(), indices.astype(np.int64), indptr.astype(np.int64)
        X = type(X)(arrays, shape=X.shape)
    if values.dtype.kind == "b" and not getattr(X, "_has_canonical_format", False):
        Sparse(X).check_structure()
        if not X.has_canonical_format:
            # SciPy sums duplicate True entries to True, whereas a pass would sum them to 2.
            X = X.copy()
            X.sum_duplicates()
    return Sparse(X)


def _is_plain_index(indices: Array) -> bool:
    """Return whether the backends can read this index array without a conversion."""
    return indices.dtype in INDEX_TYPES and indices.flags.c_contiguous and indices.flags.aligned


def _check_indices(indices: Array, limit: int) -> None:
    if len(indices) and (indices.min() < 0 or indices.max() >= limit):
        raise ValueError(
            f"X has sparse indices from {indices.min()} to {indices.max()}, outside 0 to "
            f"{limit - 1}. Rebuild it with the right shape."
        )
