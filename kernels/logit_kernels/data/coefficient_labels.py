"""Checking the labels of coefficients, which are read by position, against X's column names."""

import re
from typing import Any

from . import frames
from .design import DesignWrapper

# pandas, scikit-learn, statsmodels and Polars generate such names for unnamed columns.
GENERATED_NAME = r"(x|column_)?\d+"


def get_column_labels(value: Any) -> list[str] | None:
    """Return the labels of the last axis, or None if it has none."""
    if isinstance(value, DesignWrapper):
        return value.column_names  # type: ignore[attr-defined]
    value = frames.unwrap_narwhals(value)
    if frames.is_frame(value):
        labels = frames.get_column_names(value)
    elif frames.is_pandas(value):
        labels = value.index.tolist()
    elif hasattr(type(value), "indexes") and value.ndim and value.dims[-1] in value.indexes:
        labels = value.indexes[value.dims[-1]].tolist()  # This is an xarray.
    else:
        return None
    return list(map(str, labels))


def _is_range(labels: list[str]) -> bool:
    """Return whether the labels are consecutive integers, as those of a default index are."""
    if not labels[0].isdecimal():
        return False
    return labels == [str(int(labels[0]) + index) for index in range(len(labels))]


def _are_generated(labels: list[str]) -> bool:
    return all(re.fullmatch(GENERATED_NAME, label) for label in labels)


def _is_contradiction(labels: list[str], names: list[str]) -> bool:
    """Return whether pairing by `labels` and pairing by position could give different results."""
    if labels == names or len(labels) != len(names):  # The shape check reports a wrong length.
        return False
    if set(labels) == set(names):
        return True
    if _is_range(labels) or _is_range(names):
        return False
    if set(labels).isdisjoint(names):
        return not (_are_generated(labels) or _are_generated(names))
    return True


def check_labels(labels: list[str] | None, names: list[str] | None, parameter: str) -> None:
    """Raise if `labels` assign the values of `parameter` to other columns than X's `names`."""
    if labels is None or names is None or not _is_contradiction(labels, names):
        return
    index = next(index for index, label in enumerate(labels) if label != names[index])
    raise ValueError(
        f"The labels of {parameter} contradict X's column names: at index {index}, {parameter} has "
        f"{labels[index]!r} and X has {names[index]!r}. Put {parameter} in the order of X's "
        f"columns, or pass np.asarray({parameter}) to pair them by position."
    )


def check_column_order(labels: list[str] | None, fitted_labels: list[str]) -> None:
    """Raise if X's column `labels` are a permutation of those that an estimator was fitted to."""
    if labels is None or labels == fitted_labels or sorted(labels) != sorted(fitted_labels):
        return
    index = next(index for index, label in enumerate(labels) if label != fitted_labels[index])
    raise ValueError(
        f"X has the columns of the fit in another order: at index {index}, X has {labels[index]} "
        f"and the fit had {fitted_labels[index]}. Put X's columns in the order of the fit."
    )


def check_coefficient_labels(w: object, X: object) -> None:
    """Raise if `w` has labels that contradict the column names of `X`."""
    labels = get_column_labels(w)
    if labels is not None:
        check_labels(labels, get_column_labels(X), "w")


def check_parameter_labels(
    theta: object, names: list[str] | None, output_count: int, parameter: str
) -> None:
    """Check a flat parameter vector: each output's coefficients, followed by any intercept."""
    labels = get_column_labels(theta)
    if not labels or not names:
        return
    # Labels that name both the class and the column cannot be compared with the column names.
    if output_count > 1 and set(labels).isdisjoint(names):
        return
    stride = len(labels) // output_count
    for output in range(output_count):
        check_labels(labels[output * stride : output * stride + len(names)], names, parameter)
