"""The private scikit-learn APIs that `estimators/sklearn_internals.py` relies on.

Each test is named after one API. If it fails with a new scikit-learn, adapt that module.
"""

import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.callback import CallbackContext, FitCallback
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer

import logit_kernels as lk

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([[-2.0, 1], [-1, 0], [1, 1], [2, 0]])
Y = np.array([0, 0, 1, 1])
PACKAGE_DIRECTORY = Path(lk.__file__).parent
PRIVATE_ATTRIBUTES = {
    "_skl_callbacks",
    "_init_callback_context",
    "_get_manual_callback_params",
    "_score_func",
    "_kwargs",
}


@pytest.fixture
def internals():
    """Import the module late, so that a removed name fails a test and not the collection."""
    from logit_kernels.estimators import sklearn_internals

    return sklearn_internals


def describe_change(api):
    return f"scikit-learn {sklearn.__version__} changed {api}. Update sklearn_internals.py."


class WeightCallback(FitCallback):
    def setup(self, estimator, context): ...
    def teardown(self, estimator, context): ...
    def on_fit_task_begin(self, estimator, context): ...
    def on_fit_task_end(self, estimator, context, *, sample_weight=None): ...

    def _accept_sample_weight(self, hook_name):
        return hook_name == "on_fit_task_end"


@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_safe_indexing(internals, container):
    rows = internals.take_rows(container([5, 6, 7]), np.array([2, 0]))
    assert list(rows) == [7, 5], describe_change("sklearn.utils._safe_indexing")


def test_skl_callbacks(internals):
    model = lk.LogisticRegression()
    message = describe_change("CallbackSupportMixin._skl_callbacks")
    assert not internals.has_callbacks(model), message
    assert internals.has_callbacks(model.set_callbacks(WeightCallback())), message
    assert not internals.has_callbacks(model.set_callbacks()), message


def test_init_callback_context(internals):
    message = describe_change("CallbackSupportMixin._init_callback_context")
    assert hasattr(lk.LogisticRegression, "_init_callback_context"), message
    context = internals.create_callback_context(lk.LogisticRegression(), 7)
    assert isinstance(context, CallbackContext), message
    assert (context.task_name, context.max_subtasks) == ("fit", 7), message


def test_get_manual_callback_params(internals):
    model = lk.LogisticRegression()
    message = describe_change("CallbackSupportMixin._get_manual_callback_params")
    is_supported = not sklearn.__version__.startswith("1.9.")
    assert internals.supports_callback_routing(model) == is_supported, message
    if is_supported:
        metadata = internals.get_unrouted_callback_metadata(
            model.set_callbacks(WeightCallback()), 3
        )
        assert metadata.keys() == {"on_fit_task_begin", "on_fit_task_end"}, message
        assert metadata["on_fit_task_end"] == {"sample_weight": 3}, message


def test_scorer_score_func_and_kwargs(internals):
    def compute_metric(y_true, y_pred, tens=0, units=0):
        return 10 * tens + units

    scorer = make_scorer(compute_metric, units=1)
    for name in ("_score_func", "_kwargs"):
        assert hasattr(scorer, name), describe_change(f"_Scorer.{name}")
    bound = internals.bind_scorer_defaults(scorer, {"tens": 2, "units": 5, "unused": 0})
    model = lk.LogisticRegression().fit(X, Y)
    assert (bound(model, X, Y), scorer(model, X, Y)) == (21, 1), describe_change("_Scorer._kwargs")


def test_metadata_request_class_attribute():
    """This one name must be in the class body of LogisticRegressionCV, where it is mangled."""
    with sklearn.config_context(enable_metadata_routing=True):
        try:
            lk.LogisticRegressionCV().set_score_request(sample_weight=True)
        except TypeError:
            return
    pytest.fail(describe_change("__metadata_request__score"))


@pytest.mark.parametrize("selector_class", [SelectFromModel, RFE])
def test_feature_selectors_read_coef_from_their_own_package(internals, selector_class):
    results = []

    class RecordingModel(LogisticRegression):
        @property
        def coef_(self):
            results.append(internals.is_read_by_feature_selector())
            return np.array([[1.0, 2.0]])

        def fit(self, X, y):
            return self

    assert RecordingModel().coef_.size == 2
    assert results.pop() is False
    selector_class(RecordingModel()).fit(X, Y).get_support()
    assert results and all(results), describe_change("the module of _get_feature_importances")


def iterate_private_uses(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                name = prefix + alias.name
                if name.startswith("sklearn.") and "._" in name:
                    yield name
        elif isinstance(node, ast.Attribute) and node.attr in PRIVATE_ATTRIBUTES:
            yield node.attr
        elif isinstance(node, ast.Constant) and node.value in PRIVATE_ATTRIBUTES:
            yield node.value


def test_only_one_module_uses_private_apis():
    paths = [
        path.relative_to(PACKAGE_DIRECTORY).as_posix()
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if any(iterate_private_uses(ast.parse(path.read_text("utf-8"))))
    ]
    assert paths == ["estimators/sklearn_internals.py"]
