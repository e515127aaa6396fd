"""A frame as a matrix, with one column for each level, that reads its columns without a copy."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from .. import tuning
from ..backends.contract import Array, Matrix, SparseRows
from . import categories, frames, level_matching
from .arrays import convert_column
from .categories import CodedColumn, Encoding
from .design import Dense, Design
from .sparse import from_rows

# `to_design` returns a dense design if at least one in this many values is stored.
MAX_DENSE_EXPANSION = 4
# `to_design` fills a slab one column at a time, so the slab must stay in cache. It has this
# fraction of the usual size, plus enough rows to amortise the Python calls for each column.
FILL_SLAB_DIVISOR = 8
MIN_FILL_ROW_COUNT = 256


class Table(Matrix):
    """A source of slabs for packing, or of a dense or sparse design.

    It is dense if the frame has only numeric columns. Otherwise it is sparse, and each row has one
    entry for each column of the frame.
    """

    def __init__(
        self, frame: Any, known_encoding: Encoding | None = None, use_known_levels: bool = False
    ) -> None:
        """Read the columns of `frame`.

        `known_encoding` is the encoding of an earlier frame with the same column names. With
        `use_known_levels`, the table has the levels of `known_encoding` instead of its own.
        """
        names = frames.get_column_names(frame)
        columns = frames.get_columns(frame)
        known_levels: list[list[Hashable] | None] = [None] * len(names)
        if known_encoding is not None:
            known_names = [name for name, _ in known_encoding]
            if names != known_names:
                raise ValueError(f"X must have the columns {known_names}, not {names}.")
            known_levels = [levels for _, levels in known_encoding]
        self._columns = list(map(_read_column, names, columns, known_levels, strict=True))

        frame_encoding: Encoding = [
            (name, column.levels if isinstance(column, CodedColumn) else None)
            for name, column in zip(names, self._columns, strict=True)
        ]
        self.encoding = (
            known_encoding if use_known_levels and known_encoding is not None else frame_encoding
        )
        spans = categories.iterate_spans(self.encoding)
        column_count = max((span.stop for span in spans), default=0)
        if use_known_levels:
            targets = categories.match_columns(frame_encoding, self.encoding)
        else:
            targets = np.arange(column_count)
        # For each column of the frame, this has the design column of each level, or -1 for none.
        self._targets = [targets[span] for span in categories.iterate_spans(frame_encoding)]

        dtypes = [column.dtype for column in self._columns if not isinstance(column, CodedColumn)]
        is_dense = len(dtypes) == len(names)
        is_float32 = is_dense and set(dtypes) == {np.dtype(np.float32)}
        self.dtype = np.dtype(np.float32 if is_float32 else np.float64)
        super().__init__(None, (frame.shape[0], column_count), is_dense, None)

    def to_design(self) -> Design:
        """Return all the rows as a design, which is sparse if most of its values are zero."""
        row_count, column_count = self.shape
        if self.is_dense:
            return Dense(np.asarray(self.read_block(0, row_count, self.dtype)))
        row_length = len(self._columns)
        index_type = np.int32 if max(self.entry_count, column_count) < 2**31 else np.int64
        values = np.ones((row_count, row_length))
        indices = np.empty((row_count, row_length), index_type)
        step = tuning.SLAB_VALUES // (FILL_SLAB_DIVISOR * row_length + 1) + MIN_FILL_ROW_COUNT
        for start in range(0, row_count, step):
            self._fill_rows(start, values[start : start + step], indices[start : start + step])
        X: Design = from_rows(self._as_sparse_rows(values, indices, index_type))
        if MAX_DENSE_EXPANSION * row_length >= column_count:
            X = Dense(X.values.toarray())
        X.column_groups = categories.get_category_spans(self.encoding)
        return X

    @property
    def entry_count(self) -> int:
        return self.shape[0] * len(self._columns)

    def _fill_rows(self, start: int, values: Array, indices: Array) -> None:
        """Write the entries of the rows from `start` to `values`, and their columns to `indices`.

        `values` must hold ones, which are the entries of the categorical columns. For a dense
        table, `indices` may have the shape (0, 0).
        """
        rows = slice(start, start + len(values))
        for j, (column, targets) in enumerate(zip(self._columns, self._targets, strict=True)):
            if isinstance(column, CodedColumn):
                indices[:, j] = targets.take(column.codes[rows])
            else:
                values[:, j] = column[rows]
                indices[:, j : j + 1] = targets[0]  # A slice is valid even if `indices` is empty.
        if indices.min(initial=0) < 0:
            # A level that the encoding lacks becomes an explicit zero in column 0.
            is_unknown = indices < 0
            values[is_unknown] = 0
            indices[is_unknown] = 0

    def _as_sparse_rows(
        self, values: Array, indices: Array, index_type: type[np.integer]
    ) -> SparseRows:
        starts: Array = np.arange(0, values.size + 1, len(self._columns), dtype=index_type)
        return SparseRows(values.ravel(), indices.ravel(), starts, (len(values), self.shape[1]))

    def read_block(self, start: int, stop: int, dtype: np.dtype) -> Array | SparseRows:
        shape = stop - start, len(self._columns)
        values = np.ones(shape, dtype, "F" if self.is_dense else "C")
        indices = np.empty((0, 0) if self.is_dense else shape, np.int64)
        self._fill_rows(start, values, indices)
        return values if self.is_dense else self._as_sparse_rows(values, indices, np.int64)


def _read_column(
    name: Hashable, column: Any, known_levels: list[Hashable] | None
) -> Array | CodedColumn:
    """Return a column as numbers or as codes. If it has `known_levels`, it must be categorical."""
    if known_levels is None and (values := frames.convert_primitive_column(column)) is not None:
        return values
    from . import columns

    coded_column = columns.read_levels(column, name)
    if coded_column is not None:
        return coded_column
    if known_levels is None:
        return convert_column(column, "X", name)
    if columns.is_all_missing(column):  # Its library had no value to infer a dtype from.
        return CodedColumn([None], np.full(len(column), -1))
    raise level_matching.make_kind_error(name, columns.describe_dtype(column), known_levels)
