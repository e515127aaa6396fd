from typing import NamedTuple

import numpy as np

from .contract import Array, SparseRows

STORED_DTYPES: tuple[np.dtype, ...]
ROWS_PER_PANEL: int
ROWS_PER_SLICE: int
MAX_ROWS_PER_WINDOW: int

class SliceArrays(NamedTuple):
    slots: Array
    values: Array | None
    window_starts: Array
    slice_starts: Array
    segment_rows: Array

class PackedRows:
    dtype: np.dtype
    shape: tuple[int, int]
    columns: Array
    nonzero_counts: Array
    nbytes: int
    dense_slot_count: int
    sparse_entry_count: int
    has_stored_zeros: bool
    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        panels: list[Array],
        slices: list[SliceArrays],
        window_rows: int,
        columns: Array,
        nonzero_counts: Array,
        divisors: Array,
        compensated_slot_count: int,
        has_stored_zeros: bool,
    ) -> None: ...
    def unpack_dense_rows(self, index: Array) -> Array: ...
    def unpack_sparse_rows(self, index: Array) -> SparseRows: ...
