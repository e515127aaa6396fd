from typing import NamedTuple

from ..backends.contract import Array

NOT_BINARY_BIT: int

class SlabSlices(NamedTuple):
    slots: Array
    values: Array | None
    window_slice_counts: Array
    slice_entry_counts: Array
    segment_rows: Array

class EntryGroup:
    def build_slices(self, window_rows: int, first_padding_slot: int) -> SlabSlices: ...

def scan_dense_slab(
    slab: Array, divisors: Array, nonzero_counts: Array, excluded_types: Array
) -> None: ...
def scan_sparse_slab(
    values: Array,
    columns: Array,
    divisors: Array | None,
    nonzero_counts: Array,
    excluded_types: Array,
) -> None: ...
def count_duplicate_entries(
    columns: Array, starts: Array, last_entries: Array, entry_offset: int
) -> int: ...
def write_panels(slab: Array, columns: Array, divisors: Array, out: Array) -> None: ...
def extract_nonzeros(slab: Array, columns: Array) -> tuple[Array, Array, Array]: ...
def split_entries(
    values: Array, columns: Array, starts: Array, column_slots: Array, divisors: Array, dense: Array
) -> tuple[EntryGroup, ...]: ...
