"""Estimators and an Objective that release 0.2.0 pickled."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from support.helpers import TESTS_DIRECTORY

import logit_kernels as lk

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture
def stored():
    return pickle.loads((TESTS_DIRECTORY / "stored/release-0.2.0.pickle").read_bytes())


@pytest.mark.parametrize(
    ("name", "expected", "options"),
    [
        ("unfitted", lk.LogisticRegression(), {"alpha": 5}),
        ("default", lk.LogisticRegression(), {"alpha": 5}),
        ("alpha", lk.LogisticRegression(alpha=5), {"alpha": 2}),
        ("C", lk.LogisticRegression(C=2), {}),
        ("unfitted_cv", lk.LogisticRegressionCV(), {"alphas": [1, 3]}),
        ("default_cv", lk.LogisticRegressionCV(cv=2), {"alphas": [1, 3]}),
        ("alphas_cv", lk.LogisticRegressionCV(cv=2, alphas=[1, 3]), {}),
    ],
)
def test_stored_defaults_become_the_present_defaults(stored, name, expected, options):
    model = stored["models"][name]
    assert model.get_params() == expected.get_params()
    expected = clone(expected).set_params(**options).fit(stored["X"], stored["y"])
    for estimator in (clone(model), model):
        estimator.set_params(**options).fit(stored["X"], stored["y"])
        assert_allclose(estimator.coef_, expected.coef_)


@pytest.mark.parametrize("name", ["default", "alpha", "C", "lasso", "default_cv", "alphas_cv"])
def test_a_fitted_model_has_every_present_attribute(stored, name):
    model = stored["models"][name]
    assert_allclose(model.predict_proba(stored["X"]), stored["probabilities"][name], rtol=1e-12)
    refitted = clone(model).fit(stored["X"], stored["y"])
    assert [key for key in vars(refitted) if not hasattr(model, key)] == []
    assert model.solver_ == refitted.solver_
    assert np.isnan(model.dual_gap_)
    if name.endswith("_cv"):
        assert model.dual_gaps_.shape == model.scores_.shape
        assert np.isnan(model.dual_gaps_).all()


@pytest.mark.parametrize("name", ["unfitted", "unfitted_cv"])
def test_an_unfitted_model_has_no_fitted_attribute(stored, name):
    assert [key for key in vars(stored["models"][name]) if key.endswith("_")] == []


def test_an_objective_without_stored_labels_opens(stored):
    theta = pd.Series({"a": 1.0, "b": 2.0})
    assert_allclose(stored["objective"].loss(theta), stored["loss"], rtol=1e-12)
