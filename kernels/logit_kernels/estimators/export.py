"""Conversion of a fitted model to scikit-learn's own classes, which exporters such as ONNX need."""

from collections.abc import Callable, Hashable
from decimal import Decimal
from functools import partial
from numbers import Real
from operator import methodcaller
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_scalar

from ..backends.contract import Array
from ..data import categories, level_matching
from . import features
from .parameters import compute_reciprocal, resolve_C, resolve_l1_ratio


def _export_linear_model(model: Any, coef: Array) -> Any:
    """Return scikit-learn's LogisticRegression with `coef` and the rest of `model`'s state."""
    from sklearn.linear_model import LogisticRegression

    if hasattr(model, "C_"):
        C = model.C_
        l1_ratio = model.l1_ratio_
    else:
        C = resolve_C(model.penalty, model.C, model.alpha)
        l1_ratio = resolve_l1_ratio(model.penalty, model.l1_ratio)
    exported = LogisticRegression(l1_ratio=l1_ratio, solver="saga" if l1_ratio else "lbfgs")
    # scikit-learn 1.10 adds alpha and solver_, and deprecates C.
    if "alpha" in exported.get_params():
        exported.alpha = float(compute_reciprocal(C))
        exported.solver_ = exported.solver
    else:
        exported.C = C
    exported.set_params(fit_intercept=model.fit_intercept, class_weight=model.class_weight)
    exported.coef_ = np.array(coef, order="C")
    exported.intercept_ = model.intercept_.copy()
    exported.classes_ = model.classes_.copy()
    exported.n_features_in_ = coef.shape[1]
    exported.n_iter_ = np.array([np.max(getattr(model, "n_iter_", 0))], np.int32)
    return exported


def _export_levels(name: Hashable, columns: dict[Any, int]) -> tuple[Array, list[int]]:
    """Return a category's `categories` for OneHotEncoder, and the column of coef_ for each.

    `columns` maps each level to its column of coef_, with the key None for the missing level.
    """
    missing = [columns.pop(None)] if None in columns else []
    if columns and all(isinstance(level, Real) for level in columns):
        levels = sorted(columns)
        values = np.array(levels + [np.nan] * len(missing))
        if values[: len(levels)].tolist() != levels:  # float64 rounds integers above 2**53.
            values = np.array(levels + [np.nan] * len(missing), object)
        return values, [*map(columns.pop, levels), *missing]
    if any(hasattr(level, "total_seconds") or hasattr(level, "year") for level in columns):
        raise ValueError(
            f"scikit-learn cannot match the dates or durations in column {name!r}. Convert them "
            "to strings, and fit again."
        )
    if len(kinds := level_matching.get_kinds(list(columns))) > 1:
        raise ValueError(
            f"scikit-learn cannot encode column {name!r}, which mixes "
            f"{' and '.join(sorted(kinds))}. Convert its levels to one type, such as str, and fit "
            "again."
        )
    # OneHotEncoder distinguishes None from NaN, so the missing level is listed as both.
    values = np.empty(len(columns) + 2 * len(missing), object)
    values[:] = [*columns, *[None, np.nan] * len(missing)]
    return values, [*columns.values(), *missing * 2]


def _compose_functions(*functions: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a function that applies `functions` in order, and pickles without this library."""
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    return make_pipeline(*map(FunctionTransformer, functions)).transform


def _get_accepted_types(levels: list[Hashable]) -> tuple[type, ...]:
    """Return the types of the values that can equal one of `levels`."""
    kinds = level_matching.get_kinds(levels)
    if kinds == {level_matching.NUMERIC}:
        return Real, Decimal, np.bool_
    if kinds == {level_matching.TEXT}:
        return (str,)
    return tuple(dict.fromkeys(type(level) for level in levels if level is not None)) or (object,)


def _make_object_converter(
    name: Hashable, levels: list[Hashable], names: Array | None
) -> Callable[[Any], Any]:
    """Return a function from any one-column frame to a pandas frame of objects, with NaN for nulls.

    OneHotEncoder needs that form. It takes pd.NA for an unknown level, loses the nulls of an Arrow
    dictionary, and fails on a float column of NaN. It also takes a value of another type or
    precision than `levels` for an unknown level, so the function refuses the former and replaces
    the latter. It is composed of other libraries' callables, so that its pickle opens without this
    library.
    """
    import narwhals.stable.v2 as nw
    import pandas

    check_type = partial(
        check_scalar,
        name=f"Each value in column {name!r}, as in the fit,",
        target_type=_get_accepted_types(levels),
    )
    check_and_find_nulls = _compose_functions(
        methodcaller("map", check_type, na_action="ignore"), methodcaller("isna")
    )
    functions: list[Callable[[Any], Any]] = [
        nw.from_native,
        methodcaller("rows"),
        partial(pandas.DataFrame, columns=names, dtype=object),
        methodcaller("mask", check_and_find_nulls, np.nan),
    ]
    if aliases := level_matching.find_aliases(levels):
        is_alias = methodcaller("map", aliases.__contains__)
        functions.append(methodcaller("mask", is_alias, methodcaller("map", aliases.get)))
    return _compose_functions(*functions)


def _export_pipeline(model: Any) -> BaseEstimator:
    """Return a fitted pipeline that one-hot encodes each category before the linear model."""
    import pandas
    from sklearn.compose import ColumnTransformer
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

    encoding = model._encoding
    unknown_levels = set(model._get_unknown_levels())
    transformers = []
    example_row = {}  # The encoder is fitted to this one row, since its categories are given.
    coef_order: list[int] = []
    for index, span in enumerate(categories.iterate_spans(encoding)):
        name, levels = encoding[index]
        if levels is None:
            transformer = "passthrough"
            values = np.zeros(1)
            columns = [span.start]
        else:
            level_columns = {
                level: column
                for column, level in enumerate(levels, span.start)
                if column not in unknown_levels
            }
            values, columns = _export_levels(name, level_columns)
            rejects_new_levels = features.encode_new_level(index) in unknown_levels
            identity = FunctionTransformer(feature_names_out="one-to-one")
            one_hot = OneHotEncoder(
                categories=[values], handle_unknown="error" if rejects_new_levels else "ignore"
            )
            transformer = Pipeline([("objects", identity), ("one_hot", one_hot)])
        selector = name if hasattr(model, "feature_names_in_") else index
        transformers.append((f"column{index}", transformer, [selector]))
        example_row[name] = pandas.Series(values[:1], dtype=values.dtype)
        coef_order += columns
    encoder = ColumnTransformer(transformers, verbose_feature_names_out=False)
    encoder.fit(pandas.DataFrame(example_row))
    # skl2onnx converts a FunctionTransformer only if its func is None. The conversion changes no
    # value that an ONNX tensor can hold, so it overrides the fitted instance's transform instead.
    for index, (name, levels) in enumerate(encoding):
        fitted_step = encoder.named_transformers_[f"column{index}"]
        if isinstance(fitted_step, Pipeline):
            names = getattr(fitted_step["one_hot"], "feature_names_in_", None)
            fitted_step["objects"].transform = _make_object_converter(name, levels, names)
        else:  # A passthrough step fails on an Arrow table.
            fitted_step.transform = partial(check_array, dtype=np.float64)
    linear_model = _export_linear_model(model, model._get_dense_coef()[:, coef_order])
    return Pipeline([("encoder", encoder), ("model", linear_model)])


def needs_export_for_onnx(model: Any) -> bool:
    """Return True if skl2onnx's linear converter would give `model` wrong probabilities.

    That converter doubles a binary score for any class but scikit-learn's LogisticRegression, and
    it supports neither offsets nor categories.
    """
    return len(model.classes_) == 2 or model._has_offset or model._encoding is not None


def to_sklearn(model: Any) -> BaseEstimator:
    """Implement `LinearClassifier.to_sklearn`."""
    if model._has_offset:
        raise ValueError(
            "This model was fitted with an offset, which scikit-learn's cannot take. To export it, "
            "make the offset a column with penalty_factor 0 and bounds (1, 1), and fit again."
        )
    if model._encoding is not None:
        return _export_pipeline(model)
    exported = _export_linear_model(model, model._get_dense_coef())
    if hasattr(model, "feature_names_in_"):
        exported.feature_names_in_ = model.feature_names_in_.copy()
    return exported
