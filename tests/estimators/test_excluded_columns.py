"""An infinite penalty_factor fixes a coefficient at 0."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import logit_kernels as lk

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
SCORES = X.sum(axis=1) + RNG.logistic(size=300)
Y = SCORES > 0
FRAME = pd.DataFrame({"x": X[:, 0], "size": RNG.choice(list("LMS"), 300)})


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, lk.pack])
@pytest.mark.parametrize(
    ("options", "y"),
    [
        *(({"l1_ratio": ratio}, Y) for ratio in (0, 0.5, 1)),
        ({"C": np.inf}, Y),
        ({"penalty": "firth"}, Y),
        ({"bounds": (0, 0.5)}, Y),
        ({}, np.digitize(SCORES, [-1, 1])),
    ],
)
def test_the_fit_is_that_without_the_column(options, y, convert):
    model = lk.LogisticRegression(penalty_factor=[1, np.inf, 1], **options).fit(convert(X), y)
    expected = lk.LogisticRegression(**options).fit(X[:, ::2], y)
    assert not model.coef_[:, 1].any()
    assert_allclose(model.coef_[:, ::2], expected.coef_, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"l1_ratio": 1}, {"C": np.inf}], ids=str)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_every_column_may_be_excluded(options, fit_intercept):
    model = lk.LogisticRegression(penalty_factor=np.inf, fit_intercept=fit_intercept, **options)
    assert not model.fit(X, Y).coef_.any()
    assert_allclose(model.predict_proba(X)[:, 1], Y.mean() if fit_intercept else 0.5)


def test_paths_and_cross_validation_exclude_the_column():
    factors = [2, np.inf, 1]
    path = lk.logistic_path(X, Y, 5, penalty_factor=factors)
    expected = lk.logistic_path(X[:, ::2], Y, 5, penalty_factor=[2, 1])
    assert_allclose(path.coef, np.insert(expected.coef, 1, 0, axis=2), atol=1e-6)
    search = lk.LogisticRegressionCV(Cs=3, penalty_factor=factors).fit(X, Y)
    expected = lk.LogisticRegressionCV(Cs=3, penalty_factor=[2, 1]).fit(X[:, ::2], Y)
    assert_allclose(search.scores_, expected.scores_)
    assert search.coef_[0, 1] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"C": np.inf, "penalty_factor": {"size_M": np.inf}},
        {"penalty_factor": {"x": 0, "size": 0, "size_M": np.inf}},
    ],
)
def test_an_excluded_level_is_the_reference(options):
    model = lk.LogisticRegression(**options).fit(FRAME, Y)
    expected = lk.LogisticRegression(C=np.inf).fit(FRAME, Y)
    assert_allclose(model.predict_proba(FRAME), expected.predict_proba(FRAME))
    assert model.summary(FRAME, Y).names.tolist() == ["intercept", "x", "size_L", "size_S"]


def test_an_excluded_category_accepts_unseen_levels():
    model = lk.LogisticRegression(C=np.inf, penalty_factor={"size": np.inf}).fit(FRAME, Y)
    expected = lk.LogisticRegression(C=np.inf).fit(X[:, :1], Y).predict_proba(X[:, :1])
    assert_allclose(model.predict_proba(FRAME.assign(size="XL")), expected)


def test_bounds_must_allow_zero():
    with pytest.raises(ValueError, match="column 'x' at 0, which is outside its bounds"):
        lk.LogisticRegression(penalty_factor={"x": np.inf}, bounds=(1, None)).fit(FRAME, Y)
