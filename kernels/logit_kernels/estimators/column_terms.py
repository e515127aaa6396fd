"""Conversion of `penalty_factor` and `bounds` to one value for each column of the design.

Throughout, `argument` is what the user passed, and `parameter` is its name in error messages.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ..backends.contract import Array
from ..data import arrays, categories, coefficient_labels, frames
from ..data.categories import Encoding
from ..model.penalty import ColumnTerms

# An error message lists at most this many of X's columns or levels.
MAX_LISTED_COLUMNS = 20


def resolve_column_terms(
    factors: Any, bounds: Any, column_count: int, encoding: Encoding | None
) -> tuple[ColumnTerms, Array]:
    """Return the terms, and a mask of the columns that an infinite factor excludes from the fit.

    An excluded column's factor is returned as 1, so that all the factors are finite.
    """
    if bounds is not None and not (isinstance(bounds, (tuple, list)) and len(bounds) == 2):
        raise ValueError(f"bounds must be a pair (lower, upper), not {bounds!r}.")
    factors = _expand_to_columns(factors, "penalty_factor", 1.0, column_count, encoding)
    is_excluded = np.zeros(column_count, bool)
    if factors is not None:
        if factors.min() < 0:
            raise ValueError(
                f"penalty_factor must be 0 or more, not negative: it has {factors.min()}."
            )
        is_excluded = np.isinf(factors)
        factors[is_excluded] = 1
        if (factors == 1).all():
            factors = None
    lower, upper = bounds or (None, None)
    lower = _expand_to_columns(lower, "bounds", -np.inf, column_count, encoding)
    upper = _expand_to_columns(upper, "bounds", np.inf, column_count, encoding)
    _check_bounds(
        -np.inf if lower is None else lower,
        np.inf if upper is None else upper,
        is_excluded,
        encoding,
    )
    return ColumnTerms(factors, lower, upper), is_excluded


def _check_bounds(
    lower: Array | float, upper: Array | float, is_excluded: Array, encoding: Encoding | None
) -> None:
    """Raise if a column's bounds admit no finite value, or an excluded column's do not admit 0."""
    infeasible = np.flatnonzero((lower > upper) | (lower == np.inf) | (upper == -np.inf))
    if len(infeasible):
        name = _get_column_name(infeasible[0], encoding)
        raise ValueError(f"bounds leave no value for column {name!r}: they are (lower, upper).")
    conflicting = np.flatnonzero(is_excluded & ((lower > 0) | (upper < 0)))
    if len(conflicting):
        name = _get_column_name(conflicting[0], encoding)
        raise ValueError(
            f"An infinite penalty_factor fixes column {name!r} at 0, which is outside its bounds. "
            "Change one of the two."
        )


def _get_column_name(index: int, encoding: Encoding | None) -> str | int:
    return categories.expand_names(encoding)[index] if encoding else int(index)


def _expand_to_columns(
    argument: Any, parameter: str, default: float, column_count: int, encoding: Encoding | None
) -> Array | None:
    """Return one value for each column of the design, or None if all of them equal `default`."""
    if argument is None:
        return None
    values = np.full(column_count, default)
    argument = frames.unwrap_narwhals(argument)
    if isinstance(argument, Mapping):
        encoding = encoding or [(f"x{index}", None) for index in range(column_count)]
        _fill_by_name(values, argument, parameter, encoding)
    elif encoding is not None and _is_labelled_series(argument):
        if argument.index.has_duplicates:
            raise ValueError(f"{parameter} has duplicate labels. Give each column one value.")
        numbers = arrays.as_real_array(argument, parameter)
        _fill_by_name(values, dict(zip(argument.index, numbers, strict=True)), parameter, encoding)
    else:
        _fill_by_position(values, argument, parameter, default, encoding)
    if np.isnan(values).any():
        raise ValueError(f"{parameter} holds NaN or a missing value. Give each column a number.")
    return None if (values == default).all() else values


def _is_labelled_series(argument: Any) -> bool:
    """Return True for a pandas object whose index is not of integers."""
    return hasattr(argument, "iloc") and argument.index.dtype.kind not in "iu"


def _fill_by_name(
    values: Array, argument: Mapping[Hashable, Any], parameter: str, encoding: Encoding
) -> None:
    """Fill `values` from a dict. A category's entry applies to its levels that have no entry."""
    indices = {name: index for index, name in enumerate(categories.expand_names(encoding))}
    column_names = [name for name, _ in encoding]
    known_keys = indices.keys() | column_names
    if unknown_keys := [key for key in argument if key not in known_keys]:
        message = (
            f"{parameter} names {unknown_keys}, but X's columns are "
            f"{column_names[:MAX_LISTED_COLUMNS]}."
        )
        column_labels = set(map(str, column_names))
        if level_names := [name for name in indices if name not in column_labels]:
            message += f" Its levels are named {level_names[:MAX_LISTED_COLUMNS]}."
        raise ValueError(message)
    for name, span in zip(column_names, categories.iterate_spans(encoding), strict=True):
        if argument.get(name) is not None:
            values[span] = arrays.as_real_array(argument[name], parameter)
    for name in argument.keys() - column_names:
        if argument[name] is not None:
            values[indices[str(name)]] = arrays.as_real_array(argument[name], parameter)


def _fill_by_position(
    values: Array, argument: Any, parameter: str, default: float, encoding: Encoding | None
) -> None:
    """Fill `values` from a scalar, or from one entry for each column of X or of the design."""
    labels = coefficient_labels.get_column_labels(argument)
    if labels is not None and encoding is not None:
        for names in ([str(name) for name, _ in encoding], categories.expand_names(encoding)):
            coefficient_labels.check_labels(labels, names, parameter)
    if isinstance(argument, (list, tuple)):
        argument = [default if value is None else value for value in argument]
    numbers = arrays.as_real_array(argument, parameter)
    if encoding is not None and numbers.shape == (len(encoding),):
        span_widths = [span.stop - span.start for span in categories.iterate_spans(encoding)]
        numbers = numbers.repeat(span_widths)
    if numbers.shape not in ((), values.shape):
        raise ValueError(
            f"{parameter} must be a number, a dict by column name, or one value for each of X's "
            f"{len(encoding or values)} columns, not of shape {numbers.shape}."
        )
    values[:] = numbers
