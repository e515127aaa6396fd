"""The design of packed rows. Cython's pass reads them in place, and other code unpacks slabs."""

from collections.abc import Iterator

import numpy as np

from .. import tuning
from ..backends.contract import Array, Matrix, SparseRows
from ..backends.packed import ROWS_PER_PANEL, PackedRows
from . import packing
from .design import Dense, Design
from .sparse import Sparse, from_rows

FLOAT64 = np.dtype(np.float64)
MIN_DENSE_FRACTION = 1 / 4  # A matrix that stores fewer of its values is unpacked as a sparse one.
MIN_SLAB_ROWS = 256  # Fewer rows would not repay the Python calls that unpack them.
COST_SAMPLE_ROWS = 8  # So many rows are unpacked to estimate the cost of a Hessian.
SIZE_SAMPLE_ROWS = 256  # So many rows are scanned to estimate the packed size.
# A solver packs dense data only if it shrinks to a quarter, of which a tenth is left for padding.
MAX_BENEFICIAL_SIZE_FRACTION = 0.9 / 4


class PackedDesign(Design):
    """A design on `PackedRows`. Its subsets of rows or columns are `Dense` or `Sparse`."""

    values: PackedRows

    def __init__(self, values: PackedRows, centre: Array | None = None) -> None:
        super().__init__(values, values.shape, False, centre)

    @property
    def entry_count(self) -> int:
        return self.values.dense_slot_count * self.shape[0] + self.values.sparse_entry_count

    @property
    def is_column_major(self) -> bool:
        return False

    @property
    def has_row_access(self) -> bool:
        return False

    @property
    def is_unpacked_as_dense(self) -> bool:
        return self.entry_count >= MIN_DENSE_FRACTION * self.shape[0] * self.shape[1]

    def can_read_without_copy(self, dtype: np.dtype) -> bool:
        return False

    def read_block(self, start: int, stop: int, dtype: np.dtype) -> Array | SparseRows:
        # Stored zeros must be restored, so that a NaN coefficient makes every score NaN.
        is_dense = self.is_unpacked_as_dense or self.values.has_stored_zeros
        unpacked = self._unpack_rows(np.arange(start, stop), is_dense).with_centre(self.centre)
        return unpacked.read_block(0, stop - start, dtype)

    def _unpack_rows(self, index: Array, is_dense: bool) -> Design:
        if is_dense:
            values = self.values.unpack_dense_rows(index)
            return Dense(values.astype(self.values.dtype, copy=False))
        rows = self.values.unpack_sparse_rows(index)
        return from_rows(rows._replace(values=rows.values.astype(self.values.dtype, copy=False)))

    def _take_rows(self, index: slice | Array) -> Design:
        if isinstance(index, slice):
            index = np.arange(*index.indices(self.shape[0]))
        return self._unpack_rows(index.astype(np.intp, copy=False), self.is_unpacked_as_dense)

    def get_slab_size(self, max_row_count: int) -> int:
        row_entry_count = self.entry_count // max(1, self.shape[0]) + 1
        return min(max_row_count, max(MIN_SLAB_ROWS, 4 * tuning.SLAB_VALUES // row_entry_count))

    def iterate_unpacked_slabs(self) -> Iterator[Design]:
        step = self.get_slab_size(tuning.SLAB_ROWS)
        for start in range(0, max(1, self.shape[0]), step):
            yield self.take_rows(slice(start, start + step)).with_centre(self.centre)

    def _take_columns(self, columns: Array) -> Design:
        first, *others = (slab.take_columns(columns) for slab in self.iterate_unpacked_slabs())
        return first.concatenate_rows(others)

    def iterate_nonzeros(self) -> Iterator[tuple[Array, Array]]:
        for slab in self.iterate_unpacked_slabs():
            yield from slab.iterate_nonzeros()

    def sample_full_columns(self, step: int) -> tuple[Array, Array]:
        columns = self.values.columns[: self.values.dense_slot_count]
        rows = self.take_rows(slice(None, None, step)).values[:, columns]
        return columns, np.asarray(
            rows if self.is_unpacked_as_dense else rows.toarray(), np.float64
        )

    def count_storing_rows(self) -> Array:
        counts = np.zeros(self.shape[1], int)
        for columns, values in self.iterate_nonzeros():
            counts += np.bincount(columns[values != 0], minlength=self.shape[1])
        return counts

    def count_column_entries(self) -> Array:
        counts = np.zeros(self.shape[1], int)
        counts[self.values.columns] = self.values.nonzero_counts
        return counts

    def estimate_row_costs(self) -> tuple[float, float]:
        # A pass reads packed values in half the time. A Hessian costs as much as on unpacked rows.
        sparse_ns = self.values.sparse_entry_count / self.shape[0] * tuning.SPARSE_READ_NS / 2
        read_ns = (self.values.dense_slot_count + 1) * tuning.DENSE_READ_NS / 2 + sparse_ns
        sample = self.take_rows(slice(None, None, -(-self.shape[0] // COST_SAMPLE_ROWS)))
        _, sandwich_ns = sample.estimate_row_costs()
        return read_ns, sandwich_ns


def pack_if_beneficial(X: Design) -> Design:
    """Return X packed for float64 passes, or X itself if that would not make them much faster."""
    if not X.is_dense:
        return pack_matrix(X, FLOAT64, has_stored_zeros=False) if X.has_row_access else X
    max_row_bytes = X.shape[1] * X.values.itemsize * MAX_BENEFICIAL_SIZE_FRACTION
    sample = X.take_rows(slice(None, None, X.shape[0] // SIZE_SAMPLE_ROWS + 1))
    for rows in (sample, X):  # The sample rejects most matrices without a scan of all the rows.
        plan = packing.plan_storage(packing.scan_columns(rows, FLOAT64), rows.shape[0], FLOAT64)
        if plan.row_bytes > max_row_bytes:
            return X
    return PackedDesign(packing.write_packed_rows(X, plan, FLOAT64, has_stored_zeros=False))


def pack_matrix(X: Matrix, dtype: np.dtype, has_stored_zeros: bool) -> Design:
    """Return a packed copy of X, whose precision is `dtype`, or a dense copy if that is as fast."""
    if isinstance(X, Sparse):
        X = X.to_row_major()
        X.check_structure()
        is_known_canonical = getattr(X.values, "_has_canonical_format", False)
        if not is_known_canonical and packing.has_duplicate_entries(X):
            X = Sparse(X.values.astype(np.float64))
            X.values.sum_duplicates()
    plan = packing.plan_storage(packing.scan_columns(X, dtype), X.shape[0], dtype)
    padding_rows = -X.shape[0] % ROWS_PER_PANEL
    packed_bytes = plan.row_bytes * (X.shape[0] + padding_rows)
    if X.is_dense and packed_bytes >= tuning.MAX_PACKED_FRACTION * X.entry_count * dtype.itemsize:
        return Dense(packing.copy_dense(X, dtype))
    return PackedDesign(packing.write_packed_rows(X, plan, dtype, has_stored_zeros))
