"""Tests of offset, penalty_factor and bounds against a general-purpose optimiser."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, make_scorer
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.helpers import LAYOUTS, generate_arrays
from support.unscaled_data import to_dask_array

import logit_kernels as lk


def generate_data(row_count, column_count, class_count=None, density=1.0):
    """Return X, labels drawn from a logistic model with an offset, and that offset."""
    X, _, w, *_ = generate_arrays(row_count, column_count, class_count, density=density)
    rng = np.random.default_rng(1)
    offset = rng.normal(size=(row_count, *w.shape[:-1]))
    scores = 2 * X @ w.T + offset
    if class_count:
        y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    else:
        y = scores + rng.logistic(size=row_count) > 0
    return X, y.astype(int), offset


def compute_relative_gap(model, X, y, offset, factors, lower, upper):
    """Return the relative excess of the model's objective over that of L-BFGS-B.

    L-BFGS-B optimises the coefficients' positive and negative parts, which makes L1 smooth.
    """
    output_count = len(model.coef_)
    n_classes = output_count if output_count > 1 else None
    data_term = lk.Objective(
        X, y, fit_intercept=True, offset=offset, n_classes=n_classes, reduction="sum"
    )
    strengths = np.tile(np.append(factors, 0), output_count) / model.C
    l1 = strengths * model.l1_ratio
    l2 = strengths * (1 - model.l1_ratio)
    lower = np.tile(np.append(lower, -np.inf), output_count)
    upper = np.tile(np.append(upper, np.inf), output_count)

    def evaluate_objective(parts):
        positive, negative = np.split(parts, 2)
        theta = positive - negative
        loss, gradient = data_term.loss_and_gradient(theta)
        gradient = gradient + l2 * theta
        value = loss + l1 @ (positive + negative) + l2 @ theta**2 / 2
        return value, np.r_[l1 + gradient, l1 - gradient]

    bounds = np.maximum(0, np.c_[np.r_[lower, -upper], np.r_[upper, -lower]])
    settings = {"bounds": bounds, "options": {"ftol": 1e-15, "gtol": 1e-9}}
    optimum = optimize.minimize(evaluate_objective, bounds[:, 0], jac=True, **settings).fun
    theta = np.column_stack([model.coef_, model.intercept_]).ravel()
    assert ((lower <= theta) & (theta <= upper)).all()
    return evaluate_objective(np.maximum(0, np.r_[theta, -theta]))[0] / optimum - 1


@pytest.mark.parametrize("is_bounded", [False, True])
@pytest.mark.parametrize(("C", "l1_ratio"), [(0.1, 0), (0.1, 0.5), (0.3, 1), (np.inf, 0)])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        *(((400, 8), layout) for layout in [*LAYOUTS, "dask"]),
        ((400, 8, 3), "C"),
        ((20_000, 12), "C"),
        ((3000, 300, None, 0.05), "csr"),
        ((2500, 80, 4, 0.2), "csr"),
    ],
    ids=str,
)
def test_the_fit_reaches_the_optimum(shape, layout, C, l1_ratio, is_bounded):
    X, y, offset = generate_data(*shape)
    factors = np.resize([1, 0, 3, 0.5, 1], shape[1])
    lower = np.resize([0, -np.inf, 0.1, -0.2, -np.inf, 0.3] if is_bounded else -np.inf, shape[1])
    upper = np.resize([np.inf, 0, np.inf, 0.2, np.inf, 0.3] if is_bounded else np.inf, shape[1])
    model = lk.LogisticRegression(
        C=C, l1_ratio=l1_ratio, penalty_factor=factors, bounds=(lower, upper)
    )
    model.fit((LAYOUTS | {"dask": to_dask_array})[layout](X), y, offset=offset)
    assert abs(compute_relative_gap(model, X, y, offset, factors, lower, upper)) <= 1e-6


def test_terms_by_column_name():
    X, y, _ = generate_data(300, 2)
    frame = pd.DataFrame({"a": X[:, 0], "town": np.resize(list("xyz"), 300), "b": X[:, 1]})
    by_name = {
        "penalty_factor": {"b": 0, "town": 2},
        "bounds": ({"town": 0, "town_z": 0.5}, {"a": 0}),
    }
    by_position = {
        "penalty_factor": [1, 2, 0],
        "bounds": ([None, 0, 0, 0.5, None], [0, None, None]),
    }
    first, second = (
        lk.LogisticRegression(**terms).fit(frame, y).coef_ for terms in (by_name, by_position)
    )
    assert_allclose(first, second)
    assert first[0, 3] >= 0.5


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        ({"penalty_factor": -1}, "not negative"),
        ({"penalty_factor": [1, 2, 3]}, "each of X's 2 columns"),
        ({"penalty_factor": {"height": 0}}, "names \\['height'\\]"),
        ({"bounds": (1, 0)}, "no value for column"),
        ({"bounds": 0}, "a pair"),
        ({"bounds": (np.nan, None)}, "NaN"),
    ],
)
def test_invalid_terms_raise(invalid, message):
    with pytest.raises(ValueError, match=message):
        lk.LogisticRegression(**invalid).fit(np.eye(2), [0, 1])


@pytest.mark.parametrize("class_count", [None, 3])
@pytest.mark.parametrize("estimator", [lk.LogisticRegression(), lk.LogisticRegressionCV(Cs=2)])
def test_predictions_need_the_offset(estimator, class_count):
    X, y, offset = generate_data(200, 3, class_count)
    model = estimator.fit(X, y, offset=offset)
    scores = np.squeeze(X @ model.coef_.T + model.intercept_) + offset
    probabilities = special.softmax(scores if class_count else np.outer(scores, [0, 1]), axis=1)
    assert_allclose(model.decision_function(X, offset), scores)
    assert_allclose(model.predict_proba(X, offset), probabilities)
    assert_allclose(model.predict_log_proba(X, offset), np.log(probabilities))
    assert_allclose(model.predict(X, offset), probabilities.argmax(axis=1))
    expected = (
        -log_loss(y, probabilities)
        if hasattr(model, "C_")
        else np.mean(probabilities.argmax(axis=1) == y)
    )
    assert model.score(X, y, offset=offset) == pytest.approx(expected)
    for call in (model.predict, model.predict_proba, lambda X: model.score(X, y)):
        with pytest.raises(ValueError, match="fitted with an offset"):
            call(X)
    for invalid in (offset[1:], offset * np.nan):
        with pytest.raises(ValueError, match="offset"):
            model.fit(X, y, offset=invalid)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "scoring",
    [
        "neg_log_loss",
        make_scorer(log_loss, greater_is_better=False, response_method="predict_proba"),
    ],
)
def test_each_fold_has_its_own_offset(scoring, routing):
    X, y, offset = generate_data(200, 3)
    with config_context(enable_metadata_routing=routing):
        search = lk.LogisticRegressionCV(Cs=[1], cv=KFold(2), scoring=scoring, tol=1e-9)
        search.fit(X, y, offset=offset)
    model = lk.LogisticRegression().fit(X[100:], y[100:], offset=offset[100:])
    expected = -log_loss(y[:100], model.predict_proba(X[:100], offset[:100]))
    assert search.scores_[0, 0, 0] == pytest.approx(expected)


def test_an_offset_is_routed():
    X, y, offset = generate_data(200, 3)
    with config_context(enable_metadata_routing=True):
        model = lk.LogisticRegression().set_fit_request(offset=True).set_score_request(offset=True)
        scores = cross_val_score(model, X, y, cv=KFold(2), params={"offset": offset})
        pipeline = make_pipeline(StandardScaler(), model.set_predict_proba_request(offset=True))
        probabilities = pipeline.fit(X, y, offset=offset).predict_proba(X, offset=offset)
        search = lk.LogisticRegressionCV(Cs=[1]).set_fit_request(offset=True)
        make_pipeline(StandardScaler(), search).fit(X, y, offset=offset)
    assert_allclose(
        search.predict_proba(pipeline[0].transform(X), offset), probabilities, rtol=1e-6
    )
    model = lk.LogisticRegression().fit(X[100:], y[100:], offset=offset[100:])
    assert scores[0] == model.score(X[:100], y[:100], offset=offset[:100])


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_an_unpenalised_column_that_separates_is_named(l1_ratio):
    X, y, _ = generate_data(3000, 3)
    X[:, 1] = y * (np.arange(3000) % 25 == 0)
    with pytest.warns(ConvergenceWarning, match="column 'x1' separates"):
        lk.LogisticRegression(l1_ratio=l1_ratio, penalty_factor=[1, 0, 1]).fit(X, y)
