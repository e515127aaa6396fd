"""Packing a matrix into the format of backends/packing.pxd, in three steps.

1. `scan_columns` finds the types that hold each column exactly.
2. `plan_storage` assigns each column to the panels or the slices, and gives it a slot and a type.
3. `write_packed_rows` writes the arrays.

The first and the last read X one slab at a time, on several threads.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .. import tuning
from ..backends import INSTRUCTION_SET
from ..backends.contract import Array, Matrix, SparseRows
from ..backends.packed import (
    MAX_ROWS_PER_WINDOW,
    ROWS_PER_PANEL,
    ROWS_PER_SLICE,
    STORED_DTYPES,
    PackedRows,
    SliceArrays,
)
from ..backends.threads import pool
from . import packing_loops as loops

FLOAT64 = np.dtype(np.float64)
CACHE_LINE_BYTES = 64

# A stored type is an index into STORED_DTYPES, and into these arrays.
TYPE_SIZES = np.array([dtype.itemsize for dtype in STORED_DTYPES])
IS_TINY_TYPE = np.arange(len(STORED_DTYPES)) == 0
IS_INTEGER_TYPE = np.array([dtype.kind != "f" for dtype in STORED_DTYPES])
TINY_BIT = 1  # This excludes the type `tiny`, which only float64 panels support.

DIVISORS = (10, 100, 255, 1000, 10_000)  # These suit decimals, and pixels scaled to [0, 1].
MAX_DIVISOR_SAMPLE_ROWS = 256
MIN_DIVISOR_SAMPLE_VALUES = 4  # Fewer values can fit a wrong divisor by chance.
MIN_SCALED_COLUMN_ENTRIES = 64  # With fewer on average, the sample has too few for most columns.
MIN_THREAD_COLUMN_ENTRIES = 8  # Each scanning thread has arrays over all columns, to be merged.

# Slices must save these fractions of the panels' time. They make a float32 pass run in float64.
MIN_SLICE_SAVING_FLOAT64 = 1 / 8
MIN_SLICE_SAVING_FLOAT32 = 1 / 2
TINY_WIDENING_SPEEDUP = 13 / 8  # A `tiny` is widened this much faster than the other types.
MAX_UNCOMPENSATED_ENTRIES = 512  # A sum of so many terms is accurate without compensation.

# Threads take whole windows, so a matrix with this many entries needs several of them.
MIN_THREADED_ENTRIES = 2**16
MIN_WINDOW_COUNT = 8


def _find_narrowest_type(excluded_types: int) -> int:
    """Return the first type whose bit is clear, or else float64, which holds any value."""
    candidates = range(len(STORED_DTYPES) - 1)
    return next((i for i in candidates if not excluded_types & (1 << i)), len(STORED_DTYPES) - 1)


NARROWEST_TYPE = np.array([_find_narrowest_type(mask) for mask in range(256)])


class ColumnScan(NamedTuple):
    """The properties of each column that has a non-zero value."""

    columns: Array
    nonzero_counts: Array
    excluded_types: Array  # packing_loops.pyx defines this bit mask.
    divisors: Array  # The integer types would store a column's values times its divisor.


class StoragePlan(NamedTuple):
    """How a matrix will be stored. Its arrays are indexed by slot."""

    columns: Array
    nonzero_counts: Array
    divisors: Array
    panel_types: Array  # This has the stored type of each dense slot.
    slice_dtype: np.dtype
    compensated_slot_count: int
    row_bytes: float  # This estimates the mean size of a packed row, without padding.


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _get_slab_starts(X: Matrix) -> range:
    """Return each slab's first row. A slab has whole windows, and about SLAB_VALUES entries."""
    row_count = X.shape[0]
    slab_rows = tuning.SLAB_VALUES * row_count // (X.entry_count + row_count + 1)
    if X.entry_count > tuning.SLAB_VALUES // 8:  # This much work is worth a second thread.
        slab_rows = min(slab_rows, row_count // 2)
    window_count = _divide_rounding_up(max(1, slab_rows), MAX_ROWS_PER_WINDOW)
    return range(0, row_count, window_count * MAX_ROWS_PER_WINDOW)


def _map_chunks[Result](
    X: Matrix, process_chunk: Callable[[list[int]], Result], max_chunk_count: int
) -> list[Result]:
    """Give each thread a chunk of consecutive slabs, and return the results in row order.

    `process_chunk` receives the first row of each of its slabs, followed by the end of the last.
    """
    starts = _get_slab_starts(X)
    row_bounds = [*starts, X.shape[0]]
    chunk_count = max(1, min(len(starts), pool.get_thread_count(), max_chunk_count))
    first_slabs = [len(starts) * chunk // chunk_count for chunk in range(chunk_count + 1)]
    return pool.run_chunks(
        lambda chunk: process_chunk(row_bounds[first_slabs[chunk] : first_slabs[chunk + 1] + 1]),
        chunk_count,
    )


def _scan_slabs(
    column_count: int, slabs: Iterable[Array | SparseRows], divisors: Array | None
) -> tuple[Array, Array]:
    """Return each column's non-zero count and excluded types. `divisors` is None if all are 1."""
    nonzero_counts = np.zeros(column_count, np.int64)
    excluded_types = np.zeros(column_count, np.uint8)
    for slab in slabs:
        if isinstance(slab, SparseRows):
            loops.scan_sparse_slab(
                slab.values, slab.columns, divisors, nonzero_counts, excluded_types
            )
        else:
            dense_divisors = np.ones(column_count) if divisors is None else divisors
            loops.scan_dense_slab(slab, dense_divisors, nonzero_counts, excluded_types)
    return nonzero_counts, excluded_types


def _estimate_divisors(X: Matrix) -> Array | None:
    """Return the divisor that makes each column integral in a sample of rows, or None if all are 1.

    A wrong estimate loses no value, since `scan_columns` checks it on all the rows.
    """
    row_count, column_count = X.shape
    if X.entry_count < max(tuning.SCALED_VALUES, MIN_SCALED_COLUMN_ENTRIES * column_count):
        return None
    start = row_count // 2
    stop = start + min(MAX_DIVISOR_SAMPLE_ROWS, row_count // 16 + 1)
    sample = [X.read_block(start, stop, FLOAT64)]
    nonzero_counts, excluded_types = _scan_slabs(column_count, sample, None)
    divisors = np.ones(column_count)
    needs_divisor = ~IS_INTEGER_TYPE[NARROWEST_TYPE[excluded_types]]
    for divisor in DIVISORS:
        if not needs_divisor.any():
            break
        _, excluded_types = _scan_slabs(column_count, sample, np.full(column_count, float(divisor)))
        is_integral = IS_INTEGER_TYPE[NARROWEST_TYPE[excluded_types]]
        divisors[needs_divisor & is_integral] = divisor
        needs_divisor &= ~is_integral
    distinct_divisors, frequencies = np.unique(divisors[nonzero_counts > 0], return_counts=True)
    if not len(distinct_divisors) or distinct_divisors[-1] == 1:
        return None
    divisors[nonzero_counts < MIN_DIVISOR_SAMPLE_VALUES] = distinct_divisors[frequencies.argmax()]
    return divisors


def scan_columns(X: Matrix, dtype: np.dtype) -> ColumnScan:
    """Read all of X, whose precision is `dtype`, to find how its columns can be stored."""
    column_count = X.shape[1]
    # A float32 decimal differs from the float64 quotient that unpacking would compute.
    divisors = _estimate_divisors(X) if dtype == FLOAT64 else None

    def scan_chunk(row_bounds: list[int]) -> tuple[Array, Array]:
        slabs = (X.read_block(start, stop, FLOAT64) for start, stop in pairwise(row_bounds))
        return _scan_slabs(column_count, slabs, divisors)

    max_chunk_count = X.entry_count // (MIN_THREAD_COLUMN_ENTRIES * column_count + 1)
    (nonzero_counts, excluded_types), *other_chunks = _map_chunks(X, scan_chunk, max_chunk_count)
    for chunk_nonzero_counts, chunk_excluded_types in other_chunks:
        nonzero_counts += chunk_nonzero_counts
        excluded_types |= chunk_excluded_types
    columns = nonzero_counts.nonzero()[0]
    return ColumnScan(
        columns,
        nonzero_counts[columns],
        excluded_types[columns],
        np.ones(len(columns)) if divisors is None else divisors[columns],
    )


def _choose_sparse_columns(
    scan: ColumnScan, panel_types: Array, row_count: int, dtype: np.dtype
) -> Array:
    """Return a mask of the scanned columns that a pass would read faster in slices than panels."""
    widening_ns = tuning.WIDENING_NS[INSTRUCTION_SET] * dtype.itemsize
    type_widening_ns = widening_ns / (8 * np.where(IS_TINY_TYPE, TINY_WIDENING_SPEEDUP, 1))
    panel_ns = row_count * np.maximum(type_widening_ns, TYPE_SIZES * tuning.BYTE_NS)[panel_types]
    binary_entry_ns, other_entry_ns = tuning.SLICE_NS
    entry_ns = np.where(scan.excluded_types & loops.NOT_BINARY_BIT, other_entry_ns, binary_entry_ns)
    saved_ns = np.maximum(panel_ns - scan.nonzero_counts * entry_ns, 0)
    is_faster = saved_ns > 0
    overhead_ns = min(row_count, scan.nonzero_counts[is_faster].sum()) * tuning.SEGMENT_NS
    min_saving = MIN_SLICE_SAVING_FLOAT64 if dtype == FLOAT64 else MIN_SLICE_SAVING_FLOAT32
    if saved_ns.sum() > overhead_ns + min_saving * panel_ns.sum():
        return is_faster
    return np.zeros_like(is_faster)


def plan_storage(scan: ColumnScan, row_count: int, dtype: np.dtype) -> StoragePlan:
    """Assign each scanned column a slot and a stored type, for passes in the precision `dtype`."""
    excluded_types = scan.excluded_types if dtype == FLOAT64 else scan.excluded_types | TINY_BIT
    types = NARROWEST_TYPE[excluded_types]
    is_sparse = _choose_sparse_columns(scan, types, row_count, dtype)

    dense = (~is_sparse).nonzero()[0]
    dense = dense[types[dense].argsort(kind="stable")]
    # Sorting by frequency makes the most used slots share cache lines. NumPy radix-sorts int16.
    sparse = is_sparse.nonzero()[0]
    sort_keys = (-np.minimum(scan.nonzero_counts[sparse], 2**15)).astype(np.int16)
    sparse = sparse[sort_keys.argsort(kind="stable")]
    slot_order = np.concatenate([dense, sparse])

    slice_type = NARROWEST_TYPE[np.bitwise_or.reduce(scan.excluded_types[sparse]) | TINY_BIT]
    types[sparse] = slice_type
    sparse_counts = scan.nonzero_counts[sparse]
    slice_bytes = sparse_counts.sum() * (np.dtype(np.uint16).itemsize + TYPE_SIZES[slice_type])
    return StoragePlan(
        columns=scan.columns[slot_order],
        nonzero_counts=scan.nonzero_counts[slot_order],
        divisors=np.where(IS_INTEGER_TYPE[types], scan.divisors, 1)[slot_order],
        panel_types=types[dense],
        slice_dtype=STORED_DTYPES[slice_type],
        compensated_slot_count=int(np.count_nonzero(sparse_counts > MAX_UNCOMPENSATED_ENTRIES)),
        row_bytes=TYPE_SIZES[types[dense]].sum() + slice_bytes / max(row_count, 1),
    )


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Return an uninitialised array that starts on a cache line."""
    byte_count = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -memory.__array_interface__["data"][0] % CACHE_LINE_BYTES
    return memory[start : start + byte_count].view(dtype).reshape(shape)


def _choose_window_rows(X: Matrix) -> int:
    window_rows = MAX_ROWS_PER_WINDOW
    if X.entry_count > MIN_THREADED_ENTRIES:
        while window_rows > ROWS_PER_PANEL and MIN_WINDOW_COUNT * window_rows > X.shape[0]:
            window_rows //= 2
    return window_rows


class _SlabWriter:
    """Writes slabs of X as `plan` specifies. Threads may write different slabs concurrently."""

    def __init__(self, X: Matrix, plan: StoragePlan) -> None:
        self.X = X
        self.plan = plan
        self.window_rows = _choose_window_rows(X)
        self.dense_slot_count = len(plan.panel_types)
        self.sparse_slot_count = len(plan.columns) - self.dense_slot_count
        padded_slot_count = self.sparse_slot_count + ROWS_PER_SLICE
        self.slot_dtype = np.uint16 if padded_slot_count <= 2**16 else np.uint32
        self.column_slots = np.zeros(X.shape[1], np.int64)
        self.column_slots[plan.columns] = np.arange(len(plan.columns))
        panel_count = _divide_rounding_up(X.shape[0], ROWS_PER_PANEL)
        self.panel_groups = [
            _allocate_aligned(
                (panel_count, column_count, ROWS_PER_PANEL), STORED_DTYPES[stored_type]
            )
            for stored_type, column_count in enumerate(np.bincount(plan.panel_types).tolist())
            if column_count
        ]

    def write_slab(self, start: int, stop: int) -> list[loops.SlabSlices]:
        """Fill the panels of the rows start:stop, and return their part of each group of slices."""
        plan = self.plan
        slab = self.X.read_block(start, stop, FLOAT64)
        groups: tuple[loops.EntryGroup, ...] = ()
        if isinstance(slab, SparseRows):
            dense = np.zeros((stop - start, self.dense_slot_count))
            groups = loops.split_entries(
                slab.values, slab.columns, slab.starts, self.column_slots, plan.divisors, dense
            )
            self._write_panels(start, dense, np.arange(self.dense_slot_count))
        else:
            if self.sparse_slot_count:
                sparse_columns = np.sort(plan.columns[self.dense_slot_count :])
                entries = loops.extract_nonzeros(slab, sparse_columns)
                no_rows = np.empty((0, self.dense_slot_count))  # No entry has a dense slot.
                groups = loops.split_entries(*entries, self.column_slots, plan.divisors, no_rows)
            self._write_panels(start, slab, plan.columns)
        return [self._build_slices(group) for group in groups]

    def _write_panels(self, start: int, rows: Array, slot_columns: Array) -> None:
        """Write rows[:, slot_columns[slot]] to each dense slot, from the row `start` of X on."""
        stop_panel = _divide_rounding_up(start + len(rows), ROWS_PER_PANEL)
        first_slot = 0
        for panels in self.panel_groups:
            slots = slice(first_slot, first_slot + panels.shape[1])
            out = panels[start // ROWS_PER_PANEL : stop_panel]
            loops.write_panels(rows, slot_columns[slots], self.plan.divisors[slots], out)
            first_slot = slots.stop

    def _build_slices(self, group: loops.EntryGroup) -> loops.SlabSlices:
        """Return the slices of `group`, with their slots and values in the stored types."""
        slices = group.build_slices(self.window_rows, self.sparse_slot_count)
        values = None if slices.values is None else slices.values.astype(self.plan.slice_dtype)
        return slices._replace(slots=slices.slots.astype(self.slot_dtype), values=values)


def _concatenate_slices(parts: tuple[loops.SlabSlices, ...]) -> SliceArrays:
    slots, values, window_slice_counts, slice_entry_counts, segment_rows = zip(*parts, strict=True)
    return SliceArrays(
        slots=np.concatenate(slots),
        values=None if values[0] is None else np.concatenate(values),
        window_starts=np.concatenate([[0], *window_slice_counts]).cumsum(),
        slice_starts=np.concatenate([[0], *slice_entry_counts]).cumsum(),
        segment_rows=np.concatenate(segment_rows),
    )


def write_packed_rows(
    X: Matrix, plan: StoragePlan, dtype: np.dtype, has_stored_zeros: bool
) -> PackedRows:
    """Return a copy of X, whose precision is `dtype`, stored as `plan` specifies."""
    writer = _SlabWriter(X, plan)

    def write_chunk(row_bounds: list[int]) -> list[list[loops.SlabSlices]]:
        return [writer.write_slab(start, stop) for start, stop in pairwise(row_bounds)]

    chunks = _map_chunks(X, write_chunk, pool.get_max_chunks())
    slabs = [slab for chunk in chunks for slab in chunk]
    slice_groups = [_concatenate_slices(parts) for parts in zip(*slabs, strict=True)]
    return PackedRows(
        shape=X.shape,
        dtype=dtype,
        panels=writer.panel_groups,
        slices=[group for group in slice_groups if len(group.slots)],
        window_rows=writer.window_rows,
        columns=plan.columns,
        nonzero_counts=plan.nonzero_counts,
        divisors=plan.divisors,
        compensated_slot_count=plan.compensated_slot_count,
        has_stored_zeros=has_stored_zeros,
    )


def copy_dense(X: Matrix, dtype: np.dtype) -> Array:
    """Return an aligned, read-only, row-major copy of a dense X."""
    copy = _allocate_aligned(X.shape, dtype)

    def copy_chunk(row_bounds: list[int]) -> None:
        for start, stop in pairwise(row_bounds):
            copy[start:stop] = X.read_block(start, stop, dtype)

    _map_chunks(X, copy_chunk, pool.get_max_chunks())
    copy.flags.writeable = False
    return copy


def has_duplicate_entries(X: Matrix) -> bool:
    """Return whether any row of a sparse X has two entries in one column."""
    last_entries = np.zeros(X.shape[1], np.int64)
    entry_offset = 0
    starts = _get_slab_starts(X)
    for start in starts:
        slab = X.read_block(start, min(X.shape[0], start + starts.step), X.values.dtype)
        assert isinstance(slab, SparseRows)
        if loops.count_duplicate_entries(slab.columns, slab.starts, last_entries, entry_offset):
            return True
        entry_offset += len(slab.columns)
    return False
