"""Matching a column's levels to those of an earlier frame, by value.

Each level has a kind and a key. Levels of one kind match if their keys are equal. Levels of
different kinds can never be equal, so they raise instead of counting as unseen.
"""

from collections.abc import Hashable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from numbers import Real
from types import NoneType
from typing import Any

import numpy as np

TEXT = "text"
NUMERIC = "numeric categories"
# A level of one of these types is its own key.
KINDS = {str: TEXT, int: NUMERIC, float: NUMERIC, bool: NUMERIC}
# From this magnitude on, float32 holds only integers.
FLOAT32_INTEGER_THRESHOLD = 2**24


def _classify_level(level: Any) -> tuple[str, Any]:
    """Return the level's kind and key."""
    if isinstance(level, (np.datetime64, np.timedelta64)):
        level = level.astype(f"{level.dtype.kind}8[us]").item()
    if isinstance(level, str):
        return TEXT, level
    if isinstance(level, Decimal):
        return NUMERIC, int(level) if level == level.to_integral_value() else float(level)
    if isinstance(level, np.floating):
        return NUMERIC, float(level)
    if isinstance(level, (Real, np.bool_)):
        return NUMERIC, level
    if isinstance(level, date):
        if not isinstance(level, datetime):
            level = datetime.combine(level, time())
        if level.tzinfo is None:
            return "dates without a time zone", level
        return "dates with a time zone", level.astimezone(UTC)
    if isinstance(level, timedelta):
        return "durations", level
    # Periods of different frequencies, and intervals closed on different sides, never match.
    variant = getattr(level, "freqstr", None) or getattr(level, "closed", None)
    return f"{type(level).__name__} values" + (f" ({variant})" if variant else ""), level


def _classify_levels(levels: list[Hashable]) -> tuple[set[str], list[Hashable]]:
    """Return the kinds that occur, and each level's key. The missing level's key is None."""
    types = set(map(type, levels)) - {NoneType}
    if types <= KINDS.keys():
        return {KINDS[level_type] for level_type in types}, levels
    pairs = [(None, None) if level is None else _classify_level(level) for level in levels]
    return {kind for kind, _ in pairs if kind is not None}, [key for _, key in pairs]


def get_kinds(levels: list[Hashable]) -> set[str]:
    """Return the kinds that occur among `levels`, such as TEXT and NUMERIC."""
    return _classify_levels(levels)[0]


def _describe_levels(levels: list[Hashable] | None) -> str:
    if levels is None:
        return "numbers"
    return " and ".join(sorted(get_kinds(levels))) or "only missing values"


def make_kind_error(
    name: Hashable, description: str, known_levels: list[Hashable] | None
) -> ValueError:
    """Return the error for a column that now holds `description`, and had `known_levels`."""
    advice = "Convert it to numbers."
    if known_levels is not None:
        example = "".join(f" such as {level!r}" for level in known_levels[:1])
        advice = f"Convert it to a categorical column of values{example}."
    known_description = _describe_levels(known_levels)
    return ValueError(
        f"X holds {description} in column {name!r}, which held {known_description}. {advice}"
    )


def _is_fraction(key: Hashable) -> bool:
    return isinstance(key, float) and not key.is_integer() and abs(key) < FLOAT32_INTEGER_THRESHOLD


def _round_to_shortest_decimal(key: float) -> float:
    """Return the float64 of a float32 value's shortest decimal, and any other value as it is."""
    return float(str(np.float32(key))) if float(np.float32(key)) == key else key


class LevelIndex:
    """A lookup table of the `known_levels` of the column `name`."""

    def __init__(self, name: Hashable, known_levels: list[Hashable]) -> None:
        self.name = name
        self.known_levels = known_levels
        self.kinds, keys = _classify_levels(known_levels)
        self.index_by_key: dict[Any, int] = {key: index for index, key in enumerate(keys)}

    @cached_property
    def index_by_decimal(self) -> dict[float, int]:
        """The fractions by their shortest decimals, which match float32's 0.1 to float64's."""
        pairs = self.index_by_key.items()
        return {_round_to_shortest_decimal(key): index for key, index in pairs if _is_fraction(key)}

    def match_levels(self, levels: list[Hashable]) -> list[int]:
        """Return the index of each of `levels`, or -1. Raise if their kind is not a known one."""
        kinds, keys = _classify_levels(levels)
        if self.kinds and not kinds <= self.kinds:
            raise make_kind_error(self.name, _describe_levels(levels), self.known_levels)
        indices = [self.index_by_key.get(key, -1) for key in keys]
        if NUMERIC in kinds and -1 in indices:
            return list(map(self._match_across_precisions, keys, indices, strict=True))
        return indices

    def _match_across_precisions(self, key: Any, index: int) -> int:
        if index >= 0 or not _is_fraction(key):
            return index
        return self.index_by_decimal.get(_round_to_shortest_decimal(key), -1)


def match_levels(
    name: Hashable, levels: list[Hashable] | None, known_levels: list[Hashable] | None
) -> list[int]:
    """Return the index in `known_levels` of each of the `levels` of column `name`, or -1.

    Raise if either list is None, which stands for a numeric column, or if their kinds differ.
    """
    if levels is None or known_levels is None:
        raise make_kind_error(name, _describe_levels(levels), known_levels)
    return LevelIndex(name, known_levels).match_levels(levels)


def find_aliases(known_levels: list[Hashable]) -> dict[Hashable, Hashable]:
    """Map the float32, float64 and Decimal values that match a level without equalling it."""
    candidates: list[Hashable] = []
    keys: list[Any] = _classify_levels(known_levels)[1]
    for key in filter(_is_fraction, keys):
        for value in (float(key), float(np.float32(key)), float(str(np.float32(key)))):
            candidates += [value, Decimal(repr(value))]
    indices = match_levels(None, candidates, known_levels)
    return {
        candidate: known_levels[index]
        for candidate, index in zip(candidates, indices, strict=True)
        if index >= 0 and candidate != known_levels[index]
    }
