"""The order in which coordinate descent sweeps the columns, and a sparse matrix stored in it."""

import itertools
import math
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ...backends.contract import Array
from ...data.loops import count_columns, transpose_csr
from .descent import find_first_entries

# Multiples of this fraction, modulo 1, are as evenly spread as those of any number.
INVERSE_GOLDEN_RATIO = 0.618


def create_sweep_order(count: int) -> Array:
    """Return a permutation of `range(count)` that separates neighbouring indices.

    Neighbouring columns are often correlated, and sweeping them in order takes many times as many
    sweeps. The stride is coprime to `count`, so it visits every index.
    """
    strides = itertools.count(round(INVERSE_GOLDEN_RATIO * count))
    stride = next(stride for stride in strides if math.gcd(stride, count) == 1)
    return np.arange(count) * stride % max(count, 1)


class SparseMatrix:
    """A CSC copy of the CSR matrix `X`, with its columns in the given `order`.

    Column j has the entries `starts[j]:starts[j + 1]` of `rows` and `values`. An extra last column
    is all ones if `has_intercept_column`, and otherwise empty.
    """

    def __init__(self, X: Any, order: Array, has_intercept_column: bool) -> None:
        self.row_count, column_count = X.shape
        intercept_entry_count = self.row_count if has_intercept_column else 0
        entry_counts = count_columns(X.indices[X.indptr[0] : X.indptr[-1]], column_count)
        self.starts = np.concatenate([[0], entry_counts[order], [intercept_entry_count]]).cumsum()
        self.rows = np.empty(self.starts[-1], np.int32)
        self.values = np.empty(self.starts[-1])

        first_entries = np.empty(column_count, np.int64)
        first_entries[order] = self.starts[:-2]
        last_entries = first_entries + entry_counts - 1
        transpose_csr(X, first_entries, last_entries, self.rows, self.values)
        self.rows[self.starts[-2] :] = np.arange(intercept_entry_count)
        self.values[self.starts[-2] :] = 1
        if not X.has_canonical_format:
            self._sum_duplicates()
        # Every `BinaryColumns` model reuses this buffer, because page faults on a new one would
        # cost more than filling it.
        self.scaled_values = np.empty(len(self.rows), np.float32)

    def _sum_duplicates(self) -> None:
        # SciPy would copy `rows` to int64 if `starts` had that type.
        starts = self.starts.astype(np.int32) if self.starts[-1] < 2**31 else self.starts
        shape = self.row_count, len(starts) - 1
        merged = sparse.csc_array((self.values, self.rows, starts), shape)
        merged.sum_duplicates()
        self.starts = merged.indptr.astype(np.int64)
        self.values = merged.data
        self.rows = merged.indices.astype(np.int32, copy=False)

    @cached_property
    def second_half_starts(self) -> Array:
        """The index of each column's first entry in the second half of the rows."""
        return find_first_entries(self.starts, self.rows, self.row_count // 2)

    def find_full_columns(self) -> Array:
        """Return the indices of the columns that store every row, except the intercept's."""
        return np.flatnonzero(np.diff(self.starts[:-1]) == self.row_count)

    def subtract_origins(self, full_columns: Array, origins: Array) -> None:
        """Subtract from each of `full_columns` its entry of `origins`, in place."""
        starts = self.starts[full_columns].tolist()
        for start, origin in zip(starts, origins.tolist(), strict=True):
            self.values[start : start + self.row_count] -= origin
