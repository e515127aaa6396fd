"""Every use of a private scikit-learn API, and of behaviour that scikit-learn does not promise.

`tests/estimators/test_sklearn_internals.py` checks each assumption by name, and that no other
module of the library uses a private name.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from typing import Any

from sklearn.utils import _safe_indexing

from ..backends.contract import Array


def take_rows(values: Any, indices: Array) -> Any:
    """Return the rows `indices` of a list, array, sparse matrix or frame, in the same type."""
    return _safe_indexing(values, indices)


def has_callbacks(estimator: Any) -> bool:
    """Return True if `set_callbacks` has registered any callback on `estimator`."""
    return bool(estimator.__dict__.get("_skl_callbacks"))


def create_callback_context(estimator: Any, max_subtasks: int) -> Any:
    """Set up the callbacks of `estimator`, and return the root CallbackContext of its fit."""
    return estimator._init_callback_context(max_subtasks=max_subtasks)


def supports_callback_routing(estimator: Any) -> bool:
    """Return True if scikit-learn routes metadata to callbacks, as it does from version 1.10."""
    return hasattr(estimator, "_get_manual_callback_params")


def get_unrouted_callback_metadata(estimator: Any, sample_weight: Any) -> dict[str, Any]:
    """Return the metadata for each callback hook, by its name, while routing is disabled."""
    return estimator._get_manual_callback_params(sample_weight)


def bind_scorer_defaults(scorer: Any, defaults: dict[str, Any]) -> Callable[..., float]:
    """Return a copy of `scorer` that passes its metric those of `defaults` that the metric takes.

    The scorer's own keyword arguments take precedence. A plain function is returned unchanged.
    """
    if not hasattr(scorer, "_score_func"):
        return scorer
    metric_parameters = inspect.signature(scorer._score_func).parameters
    accepted = {name: value for name, value in defaults.items() if name in metric_parameters}
    scorer = copy.copy(scorer)
    scorer._kwargs = accepted | scorer._kwargs
    return scorer


def is_read_by_feature_selector() -> bool:
    """Return True if the property that calls this function is being read by a feature selector.

    SelectFromModel, RFE and RFECV take each column of `coef_` for one column of X, which is false
    for a category. They prefer `coef_` to `feature_importances_`, and no tag or method of the
    estimator overrides that, so the calling module is the only sign of such a read.
    """
    # Frame 0 is this function, frame 1 is the property, and frame 2 reads the property.
    module_name = sys._getframe(2).f_globals.get("__name__", "")
    return module_name.startswith("sklearn.feature_selection.")
