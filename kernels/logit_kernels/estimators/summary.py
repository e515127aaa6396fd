"""Computation of a fitted model's Summary from the data of its fit."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from .. import tuning
from ..backends.contract import Array
from ..data import arrays, conversion
from ..data.arrays import MatrixLike
from ..data.dataset import Dataset
from ..inference import covariance
from ..inference.covariance import Clusters
from ..inference.identification import Identification, identify_parameters, to_reported_parameters
from ..inference.table import Summary, format_names
from ..solvers.certificate import INTERIOR_CHANGE
from ..solvers.factor import factorise_hessian
from ..solvers.firth import compute_adjusted_gradient
from ..solvers.problem import Problem
from ..solvers.separation import find_separation
from . import features
from .fit_inputs import FitInputs
from .parameters import resolve_C

# The coefficients must be within this many standard errors of the optimum. A fit ends within 0.01.
MAX_OPTIMUM_DISTANCE = 0.03
# With very large weights, that distance is below the precision of a fit. A Newton decrement under
# this fraction of the null model's loss therefore also passes.
MAX_RELATIVE_DECREMENT = 1e-9
# Each class's total weight must match the fit's to this relative tolerance, which allows float32.
CLASS_WEIGHT_TOLERANCE = 1e-6
# A step whose bound on the change of any score is below this needs no pass to measure it.
SAFE_SCORE_CHANGE = 0.25
WEIGHT_TYPES = ("frequency", "sampling")


def raise_no_standard_errors(fit_kind: str, remedy: str) -> NoReturn:
    raise ValueError(f"A {fit_kind} fit has no standard errors with their usual meaning. {remedy}")


def _raise_data_mismatch(reason: str) -> NoReturn:
    raise ValueError(
        f"This model was not fitted to these data, or did not converge on them: {reason}. Pass the "
        "X, y, sample_weight and offset of fit. If you did, fit again with the default tol and "
        "max_iter."
    )


def compute_summary(
    model: Any,
    X: MatrixLike,
    y: ArrayLike,
    weights: Any,
    offset: Any,
    robust: bool,
    groups: Any,
    confidence: float,
    weight_type: str | None,
) -> Summary:
    """Implement `LogisticRegression.summary`, which documents the parameters."""
    is_sandwich = robust or groups is not None
    is_firth = model.penalty == "firth"
    _check_options(model, is_sandwich, confidence)
    _check_weight_type(weight_type, is_sandwich)
    X, y, weights, offset, groups = conversion.pair_rows(X, y, weights, offset, groups)
    if not model._reads_levels:
        X = features.with_categories_as_numbers(X)
    inputs = FitInputs(model, X, y, weights, offset, is_penalised=False)
    dataset = inputs.data.dataset
    with inputs.handle_solver_errors():
        problem = inputs.create_problem(resolve_C(model.penalty, model.C, model.alpha), 0)
        _check_problem(problem)
        if robust and weight_type is None:
            _require_unit_weights(dataset)
        point = _get_fitted_point(model, inputs, problem)
        loss, identification = _evaluate_optimum(problem, point, is_firth)
        clusters = None if groups is None else _read_clusters(inputs, groups)
        sample = covariance.describe_sample(dataset) if weight_type == "sampling" else None
        variances = covariance.compute_variances(identification, point, robust, clusters, sample)
        std_errors = np.sqrt(variances)
    title = _format_title(inputs.classes.tolist(), is_firth, robust, clusters)
    summary = _build_summary(inputs, point, loss, identification, std_errors, title, confidence)
    if sample is None:
        return summary
    # A likelihood with sampling weights is not that of the data, so it gives no AIC.
    return replace(
        summary, title=f"{title} for sampling weights", n_rows=sample.row_count, aic=math.nan
    )


def _check_options(model: Any, is_sandwich: bool, confidence: object) -> None:
    if not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
        raise ValueError(f"confidence must lie between 0 and 1, as 0.95 does, not {confidence!r}.")
    if model.class_weight is not None:
        raise_no_standard_errors("class-weighted", "Fit again with class_weight=None.")
    if is_sandwich and model.penalty == "firth":
        raise ValueError("A Firth fit has only classical errors. For others, fit with C=np.inf.")


def _check_weight_type(weight_type: object, is_sandwich: bool) -> None:
    if not (weight_type is None or (isinstance(weight_type, str) and weight_type in WEIGHT_TYPES)):
        raise ValueError(
            f"weight_type must be 'frequency', 'sampling' or None, not {weight_type!r}."
        )
    if weight_type == "sampling" and not is_sandwich:
        raise ValueError(
            "Classical errors are not valid with weight_type='sampling'. "
            "Pass robust=True, or groups."
        )


def _check_problem(problem: Problem) -> None:
    if not problem.penalty.is_zero:
        raise_no_standard_errors("penalised", "Fit again with C=np.inf, or with penalty='firth'.")
    if problem.penalty.is_bounded:
        raise_no_standard_errors(
            "bounded", "Drop the columns that rest on a bound, and fit again without bounds."
        )
    if problem.size > tuning.MAX_MATRIX_SIZE:
        raise ValueError(
            f"A summary takes up to {tuning.MAX_MATRIX_SIZE:,} coefficients, not {problem.size:,}."
        )


def _count_non_unit_weights(data: Dataset) -> int:
    weights = data.weights
    return 0 if weights is None else int(np.count_nonzero((weights != 0) & (weights != 1)))


def _require_unit_weights(data: Dataset) -> None:
    if data.weights is not None and data.sum_blocks(_count_non_unit_weights):
        raise ValueError(
            "robust=True with weights other than 0 and 1 needs a weight_type. Pass "
            "weight_type='frequency' if each weight counts repeated rows, or "
            "weight_type='sampling' for survey, propensity or other inverse-probability weights."
        )


def _format_counts(counts: Any) -> str:
    return ", ".join(f"{count:,.12g}" for count in counts)


def _get_fitted_point(model: Any, inputs: FitInputs, problem: Problem) -> Array:
    """Return the model's coefficients as a point of `problem`, or raise if the data differs."""
    dataset = inputs.full_data.dataset
    class_weights = inputs.full_data.class_weights
    if not np.array_equal(inputs.classes, model.classes_):
        _raise_data_mismatch("y has other classes")
    if model._class_weights is not None:
        differences = np.abs(class_weights - model._class_weights)
        if (differences > CLASS_WEIGHT_TOLERANCE * class_weights).any():
            _raise_data_mismatch(
                f"the classes have {_format_counts(class_weights)} rows, "
                f"not {_format_counts(model._class_weights)}"
            )
    if model._has_offset and dataset.offset is None:
        _raise_data_mismatch("it had an offset")
    model._match_names(inputs.X, reset=False)
    coef = model._align_coef(dataset.X, inputs.encoding, ())
    if coef.shape[1] != inputs.column_count:
        _raise_data_mismatch(f"X has {inputs.column_count} columns, not {coef.shape[1]}")
    return inputs.to_point(problem, *_shift_to_reference_levels(inputs, coef, model.intercept_))


def _shift_to_reference_levels(
    inputs: FitInputs, coef: Array, intercept: Array
) -> tuple[Array, Array]:
    """Return an equivalent model that is 0 at the reference levels of `inputs`. It modifies `coef`.

    Those levels differ from the fit's if X lists a category's levels in another order.
    """
    for reference, span in inputs.reference_levels.items():
        shift = coef[:, reference].copy()
        coef[:, span] -= shift[:, None]
        if inputs.intercept_category is not None:
            coef[:, inputs.intercept_category] += shift[:, None]
        else:
            intercept = intercept + shift
    return coef, intercept


def _evaluate_optimum(
    problem: Problem, point: Array, is_firth: bool
) -> tuple[float, Identification]:
    """Return the loss and the identification at `point`, or raise if it is not the optimum."""
    loss, gradient = problem.evaluate_start(point)
    factor = factorise_hessian(problem, point)
    if is_firth:
        gradient = compute_adjusted_gradient(problem, point, gradient, factor)
    step = factor.solve(-gradient)
    # The Newton decrement is the squared distance from the optimum, in standard errors.
    decrement = -float(gradient @ step)
    max_decrement = max(MAX_OPTIMUM_DISTANCE**2, MAX_RELATIVE_DECREMENT * problem.null_loss)
    if not decrement <= max_decrement:  # The negation also rejects NaN.
        _raise_data_mismatch("its coefficients are not their optimum")
    # If the Newton step barely changes any row's curvature, the data is not separated.
    has_finite_optimum = is_firth
    if not is_firth and factor.is_well_conditioned:
        score_change = problem.measure_largest_move(point, step, SAFE_SCORE_CHANGE, 0)
        has_finite_optimum = problem.family.curvature_decay * score_change <= INTERIOR_CHANGE
    separation = None if has_finite_optimum else find_separation(problem, point)
    return loss, identify_parameters(problem, point, separation, factor)


def _read_clusters(inputs: FitInputs, groups: Any) -> Clusters:
    """Validate `groups`, and split it into the blocks of the data."""
    dataset = inputs.data.dataset
    row_count = inputs.data.row_count
    if arrays.is_lazy(groups) and not inputs.data.has_column_access:
        from ..data.dask_blocks import as_lazy_array

        groups = as_lazy_array(groups, None)
    else:
        groups = arrays.as_label_array(groups.compute() if arrays.is_lazy(groups) else groups)
    if groups.ndim != 1 or not (np.isnan(groups.shape[0]) or groups.shape[0] == row_count):
        raise ValueError(
            f"groups must have one label for each of the {row_count} rows, not the shape "
            f"{groups.shape}."
        )
    groups = conversion.as_labelled_dataset(dataset.X, groups, None).y
    return Clusters(groups, covariance.find_cluster_labels(dataset, groups))


def _format_title(
    classes: list[Any], is_firth: bool, robust: bool, clusters: Clusters | None
) -> str:
    if clusters is not None:
        error_kind = f"clustered ({len(clusters.distinct_labels):,} groups)"
    else:
        error_kind = "robust" if robust else "classical"
    outcome = repr(classes[1]) if len(classes) == 2 else "Each class"
    method = "Firth's method" if is_firth else "maximum likelihood"
    return f"{outcome} against {classes[0]!r}, by {method}, with {error_kind} errors"


def _format_notes(aliased: list[str], separating: list[str], unestimated: list[str]) -> list[str]:
    notes = []
    if aliased:
        notes.append(
            f"Aliased: {format_names(aliased)}. Some combination of them changes no score. "
            "Drop one of the columns."
        )
    if separating:
        notes.append(
            f"Separating: {format_names(separating)}. They have no finite estimate, and the "
            "others' come from the rows that are left. For two classes, penalty='firth' gives "
            "finite ones."
        )
    if unestimated:
        notes.append(
            f"No error estimate for {format_names(unestimated)}: too few clusters or rows "
            "determine them."
        )
    return notes


def _build_summary(
    inputs: FitInputs,
    point: Array,
    loss: float,
    identification: Identification,
    std_errors: Array,
    title: str,
    confidence: float,
) -> Summary:
    layout = identification.problem.layout
    is_aliased = identification.is_aliased
    is_separating = identification.is_separating
    is_undetermined = is_aliased | is_separating
    has_no_error_estimate = np.isnan(std_errors) & ~is_undetermined
    std_errors = np.where(is_undetermined, np.nan, std_errors)
    coef = to_reported_parameters(layout, point)[:, 0]
    coef[is_separating] = math.inf * identification.signs[is_separating]
    coef[is_aliased] = math.nan

    names = inputs.get_kept_names()
    order = np.arange(len(coef))
    if layout.fit_intercept:
        # The solver stores each class's intercept last, and the table shows it first.
        names.append("intercept")
        order = np.roll(order.reshape(-1, len(names)), 1, axis=1).ravel()
    if len(inputs.classes) > 2:
        names = [f"{label}: {name}" for label in inputs.classes.tolist()[1:] for name in names]
    row_names = np.array(names, object)[order]
    aliased = row_names[is_aliased[order]].tolist()
    separating = row_names[is_separating[order]].tolist()
    unestimated = row_names[has_no_error_estimate[order]].tolist()
    return Summary(
        names=row_names,
        coef=coef[order],
        std_error=std_errors[order],
        confidence=float(confidence),
        log_likelihood=-loss,
        aic=2 * (loss + len(coef) - identification.aliased_rank),
        n_rows=identification.problem.total_weight,
        aliased=aliased,
        separating=separating,
        title=title,
        notes=_format_notes(aliased, separating, unestimated),
    )
