"""Parameters and attributes that follow scikit-learn 1.10."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context
from sklearn.linear_model import LogisticRegression

import logit_kernels as lk

X = np.cos(np.arange(60.0) ** 2).reshape(20, 3)
Y = np.arange(20) % 2


@pytest.mark.parametrize(
    ("interface", "expected_type"), [("sparray", sparse.csr_array), ("spmatrix", sparse.csr_matrix)]
)
def test_sparsify_follows_the_sparse_interface(interface, expected_type):
    model = lk.LogisticRegression().fit(X, Y)
    expected = model.predict_proba(X)
    with config_context(sparse_interface=interface):
        assert type(model.sparsify().coef_) is expected_type
    assert_allclose(model.predict_proba(X), expected)


BOTH_STRENGTHS = [
    (lk.LogisticRegression, {"C": 1.0}, {"alpha": 50}),
    (lk.LogisticRegressionCV, {"Cs": 10}, {"alphas": [1, 50]}),
]


@pytest.mark.parametrize(("estimator", "inverse", "strength"), BOTH_STRENGTHS)
def test_setting_both_strengths_raises(estimator, inverse, strength):
    model = pickle.loads(pickle.dumps(estimator(**inverse, **strength)))
    with pytest.raises(ValueError, match="not both"):
        model.fit(X, Y)


@pytest.mark.parametrize(("estimator", "inverse", "strength"), BOTH_STRENGTHS)
def test_a_stored_default_of_an_earlier_release_is_unset(estimator, inverse, strength):
    stored = estimator()
    stored.__setstate__(vars(estimator(**inverse, **strength)))
    assert_allclose(stored.fit(X, Y).coef_, estimator(**strength).fit(X, Y).coef_)


@pytest.mark.parametrize("row_count", [2, 20])
@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0.5}, {"solver": "newton-cg"}], ids=str)
def test_solver_attribute(options, row_count):
    model, expected = (
        estimator(**options).fit(X[:row_count], Y[:row_count])
        for estimator in (lk.LogisticRegression, LogisticRegression)
    )
    assert model.solver_ == expected.solver_


def test_solver_attribute_of_cross_validation():
    assert lk.LogisticRegressionCV(Cs=2, l1_ratios=[0, 1]).fit(X, Y).solver_ == "newton-cd-gram"


def test_the_default_of_C_is_a_number():
    assert 1 / lk.LogisticRegression().fit(X, Y).C == 1


@pytest.mark.parametrize("grid", [{}, {"alphas": 10}, {"Cs": 10}], ids=str)
def test_without_a_refit_the_given_kind_of_strength_is_averaged(grid):
    labels = X[:, 0] + X[:, 1] ** 2 > 0.5
    search = lk.LogisticRegressionCV(cv=3, refit=False, **grid).fit(X, labels)
    best = search.scores_[:, 0].argmax(axis=1)
    assert len(set(best)) > 1
    if "Cs" in grid:
        assert pytest.approx(search.Cs_[best].mean()) == search.C_
    else:
        assert search.alpha_ == pytest.approx(search.alphas_[best].mean())
