"""The design columns that a frame's columns expand to: their spans, names and correspondence."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..backends.contract import Array
from . import level_matching

# An encoding lists the name and the levels of each column of a frame. The levels are None for a
# numeric column, and a last level of None stands for missing values. Pickles store encodings, so
# they contain only Python's own types.
type Encoding = list[tuple[Hashable, list[Hashable] | None]]


class CodedColumn(NamedTuple):
    """A categorical column, as its levels and each row's index among them: -1 if it is missing."""

    levels: list[Hashable]
    codes: Array


def iterate_spans(encoding: Encoding) -> Iterator[slice]:
    """Yield the slice of design columns that each column of the frame expands to."""
    start = 0
    for _, levels in encoding:
        stop = start + (1 if levels is None else len(levels))
        yield slice(start, stop)
        start = stop


def get_category_spans(encoding: Encoding) -> list[slice]:
    """Return the design columns of each categorical column of the frame."""
    pairs = zip(encoding, iterate_spans(encoding), strict=True)
    return [span for (_, levels), span in pairs if levels is not None]


def make_unique(names: list[str]) -> list[str]:
    """Append its index, as in "age[3]", to each name that occurs more than once."""
    while len(counts := Counter(names)) < len(names):
        names = [f"{name}[{j}]" if counts[name] > 1 else name for j, name in enumerate(names)]
    return names


def expand_names(encoding: Encoding) -> list[str]:
    """Return a unique name for each design column.

    A level is named "column_level", as by OneHotEncoder. If another level or a column has that name
    too, the level is named "column='level'", so that the ambiguous name selects no level.
    """
    names: list[str] = []
    for name, levels in encoding:
        if levels is None:
            names.append(str(name))
        else:
            names += [f"{name}_{'nan' if level is None else level}" for level in levels]
    counts = Counter(names)
    counts.update(str(name) for name, levels in encoding if levels is not None)
    if counts.total() == len(counts):
        return names
    for (name, levels), span in zip(encoding, iterate_spans(encoding), strict=True):
        for index, level in enumerate(levels or (), span.start):
            if counts[names[index]] > 1:
                names[index] = f"{name}={level!r}"
    return make_unique(names)


def match_columns(source: Encoding, target: Encoding) -> Array:
    """Return the design column of `target` that matches each design column of `source`.

    Levels match by value. The result is -1 for a level that `target` lacks.
    """
    if len(source) != len(target):
        raise ValueError(f"X has {len(source)} columns, but {len(target)} are expected.")
    columns: list[int] = []
    target_spans = iterate_spans(target)
    for (name, levels), (_, target_levels), span in zip(source, target, target_spans, strict=True):
        if levels == target_levels:
            columns += range(span.start, span.stop)
        else:
            indices = level_matching.match_levels(name, levels, target_levels)
            columns += [index if index < 0 else span.start + index for index in indices]
    return np.array(columns, np.int64)
