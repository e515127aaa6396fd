"""Predictions for records, which map column names to values, and for frames of a few rows.

Converting a frame to a design costs hundreds of microseconds for each category. Here each value
instead selects its coefficient through a dict that is built once for a fitted model.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from ..backends.contract import Array
from ..data import arrays, categories, checks, frames, level_matching
from ..data.categories import Encoding
from . import features
from .record_loops import compute_record_scores

type Records = Mapping[Any, Any] | Sequence[Mapping[Any, Any]]

# A frame with more rows is faster to convert column by column.
MAX_FRAME_ROWS = 16
# pandas may convert a row's integers to float64, which rounds those from this magnitude on.
FLOAT64_INTEGER_LIMIT = 2**53


def as_record_list(X: Any) -> Sequence[Mapping[Any, Any]] | None:
    """Return X as a sequence of records, or None if it is neither one record nor several."""
    if type(X) is dict:
        return (X,)
    if isinstance(X, (list, tuple)):
        return X if X and isinstance(X[0], (dict, Mapping)) else None
    # SciPy's DOK matrix is a subclass of dict.
    return (X,) if isinstance(X, Mapping) and not arrays.is_sparse(X) else None


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


class RecordScorer:
    """Scores rows for a model with this `encoding`.

    `unknown_levels` has the levels that raise, as `features.align_coefficients` takes them.
    """

    def __init__(self, encoding: Encoding, unknown_levels: tuple[int, ...]) -> None:
        self.encoding = encoding
        self.unknown_levels = frozenset(unknown_levels)
        self.names = tuple(name for name, _ in encoding)
        self.spans = list(categories.iterate_spans(encoding))
        self.is_category = [levels is not None for _, levels in encoding]
        self.targets = tuple(map(self._create_target, range(len(encoding))))
        self.has_large_levels = any(
            isinstance(level, Real) and abs(float(level)) >= FLOAT64_INTEGER_LIMIT
            for _, levels in encoding
            for level in levels or ()
        )
        self.has_repeated_names = len(set(self.names)) < len(self.names)
        # A category gets its entry when a value first fails to equal one of its levels.
        self.level_indexes: dict[int, level_matching.LevelIndex] = {}

    def _create_target(self, index: int) -> int | dict[Hashable, int]:
        """Return the column of coef_ for a numeric input, or that of each level of a category."""
        levels = self.encoding[index][1]
        if levels is None:
            return self.spans[index].start
        pairs = enumerate(levels, self.spans[index].start)
        return {level: column for column, level in pairs if column not in self.unknown_levels}

    def score_records(self, records: Sequence[Any], coef: Array, intercept: object) -> Array:
        """Return the linear scores. Keys that are not among the model's columns are ignored."""
        if self.has_repeated_names:
            raise ValueError("The fit's columns repeat a name, so X must be a frame, not records.")
        try:
            return compute_record_scores(
                records, self.names, self.targets, coef, intercept, self._read_value
            )
        except KeyError, TypeError, IndexError:
            self._check_structure(records)
            raise
        except OverflowError:
            raise ValueError("X has an integer that is too large for float64.") from None

    def _check_structure(self, records: Sequence[Any]) -> None:
        for index, record in enumerate(records):
            if not isinstance(record, Mapping):
                raise TypeError(
                    f"X[{index}] is a {type(record).__name__}, but X[0] is a dict. Pass only dicts."
                ) from None
            if missing := [name for name in self.names if name not in record]:
                raise ValueError(
                    f"Record {index} of X lacks the keys {missing}. Give a missing level as None."
                ) from None

    def _read_value(self, index: int, value: Any) -> tuple[int, float]:
        """Return the column of coef_ for a value of input `index`, and its multiplier."""
        name, levels = self.encoding[index]
        if isinstance(value, (list, set, dict, np.ndarray)) or frames.is_column(value):
            raise TypeError(
                f"X holds a {type(value).__name__} under the key {name!r}, but a record has one "
                "value for each key. Pass a list of records, or a frame."
            )
        if levels is not None:
            return self._read_level(index, None if _is_missing(value) else value)
        if _is_missing(value):
            raise checks.NonFiniteError("NaN", name)
        if not isinstance(value, (Real, Decimal, np.bool_)):
            raise level_matching.make_kind_error(name, f"the value {value!r}", None)
        if math.isinf(value):
            raise checks.NonFiniteError("infinity", name)
        return self.spans[index].start, float(value)

    def _read_level(self, index: int, level: Hashable) -> tuple[int, float]:
        name, levels = self.encoding[index]
        assert levels is not None
        if index not in self.level_indexes:
            self.level_indexes[index] = level_matching.LevelIndex(name, levels)
        (level_index,) = self.level_indexes[index].match_levels([level])
        column = self.spans[index].start + level_index
        key = column if level_index >= 0 else features.encode_new_level(index)
        if key in self.unknown_levels:
            raise features.make_unseen_level_error(name, level)
        return (column, 1.0) if level_index >= 0 else (0, 0.0)

    def try_score_frame(self, frame: Any, coef: Array, intercept: object) -> Array | None:
        """Return the scores of a short frame with the fit's columns and levels, or else None."""
        rows = None if self.has_large_levels else frames.try_read_rows(frame, MAX_FRAME_ROWS)
        if not rows or tuple(frames.get_column_names(frame)) != self.names:
            return None
        if frames.find_non_numeric_columns(frame) != self.is_category:
            return None
        keys = tuple(range(len(self.names)))
        try:
            return compute_record_scores(
                rows, keys, self.targets, coef, intercept, self._read_value
            )
        except TypeError, ValueError:
            return None  # The general conversion has the error messages for a frame.
