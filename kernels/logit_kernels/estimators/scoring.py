"""Scoring of held-out folds, and the choice of a penalty from their scores."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import get_scorer

from .._functions import log_loss
from ..backends.contract import Array
from ..data.dataset import Dataset
from . import sklearn_internals
from .classifier import LinearClassifier

# The values of `scoring` that mean accuracy. scikit-learn's own default is "warn".
ACCURACY_NAMES = (None, "accuracy", "warn")


def resolve_scorer(scoring: Any) -> Any:
    """Return the scikit-learn scorer for the `scoring` parameter, or raise if there is none."""
    return get_scorer("accuracy" if scoring in ACCURACY_NAMES else scoring)


def create_scorer(scoring: Any, classes: Array) -> Callable[..., float]:
    """Return a scorer whose `labels` default to `classes`, and its `pos_label` to the last."""
    defaults: dict[str, Any] = {"labels": classes}
    if len(classes) == 2:
        defaults["pos_label"] = classes[1]
    return sklearn_internals.bind_scorer_defaults(resolve_scorer(scoring), defaults)


def create_fold_scorer(
    scoring: Any, dataset: Dataset, classes: Array, params: dict[str, Any], test_rows: Array
) -> Callable[[LinearClassifier], float]:
    """Return a function that scores a model on `test_rows`, with the scorer's metadata `params`."""
    fold = dataset.take_rows(test_rows)
    X = fold.X.values
    labels = classes[fold.y.astype(int)]
    params = dict(params)
    for name, value in params.items():
        if np.shape(value)[:1] == dataset.X.shape[:1]:
            params[name] = sklearn_internals.take_rows(value, test_rows)
    weights = params.get("sample_weight")
    if weights is not None and not np.any(weights):
        return lambda model: np.nan

    def compute_negative_log_loss(model: LinearClassifier) -> float:
        return -log_loss(
            X,
            fold.y,
            model.coef_,
            intercept=model.intercept_,
            sample_weight=weights,
            offset=fold.offset,
        )

    def compute_accuracy(model: LinearClassifier) -> float:
        return float(np.average(model.predict(X, fold.offset) == labels, weights=weights))

    # The two common metrics bypass scikit-learn, whose validation takes longer than a small fit.
    if scoring == "neg_log_loss":
        return compute_negative_log_loss
    if scoring in ACCURACY_NAMES:
        return compute_accuracy
    scorer = create_scorer(scoring, classes)

    def call_scorer(model: LinearClassifier) -> float:
        model._default_offset = fold.offset
        return scorer(model, X, labels, **params)

    return call_scorer


def select_best_penalties(scores: Array, refit: bool) -> tuple[Array, Array, Array]:
    """Return the indices of the folds that have a score, of the best l1_ratio and of the best C.

    `scores` has the shape (folds, l1_ratios, Cs). With `refit`, one penalty has the best total.
    Otherwise each fold has its own. A tie goes to the first C, and then to the first l1_ratio.
    """
    fold_count, ratio_count, _ = scores.shape
    flat_scores = scores.transpose(0, 2, 1).reshape(fold_count, -1)
    fold_indices = _find_scored_folds(flat_scores)
    flat_scores = np.where(np.isnan(flat_scores), -np.inf, flat_scores)[fold_indices]
    best = flat_scores.sum(axis=0).argmax(keepdims=True) if refit else flat_scores.argmax(axis=1)
    C_indices, ratio_indices = np.divmod(best, ratio_count)
    return fold_indices, ratio_indices, C_indices


def _find_scored_folds(scores: Array) -> Array:
    """Return the indices of the rows of `scores` that are not all NaN, and warn of the others."""
    is_unscored = np.isnan(scores).all(axis=1)
    if is_unscored.all():
        raise ValueError(
            "The score is undefined in every fold, as roc_auc is where a fold has one class. "
            "Use fewer folds, or another scoring."
        )
    if is_unscored.any():
        warnings.warn(
            f"The score is undefined in fold {', '.join(map(str, np.flatnonzero(is_unscored)))} "
            f"(counting from 0) of {len(scores)}, as roc_auc is where a fold has one class. "
            "The other folds choose the penalty.",
            UndefinedMetricWarning,
            stacklevel=4,
        )
    return np.flatnonzero(~is_unscored)
