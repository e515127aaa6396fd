"""LogisticRegressionCV against scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, linear_model
from sklearn.metrics import brier_score_loss, get_scorer, log_loss, make_scorer, recall_score
from sklearn.model_selection import GroupKFold, StratifiedKFold, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from support.helpers import generate_arrays

import logit_kernels as lk
from logit_kernels.estimators import cross_validation

CS = [0.003, 0.1, 3.0]


def generate_data(class_count=2):
    X, _, w, _, weights = generate_arrays(240, 5, class_count)
    y = (X @ w.T + np.random.default_rng(0).gumbel(size=(240, class_count))).argmax(axis=1)
    return X, y + 1, weights


def score_without_weights(model, X, y, sample_weight=None):
    """Ignore `sample_weight`, in which scikit-learn 1.10 also passes the class weights."""
    return -log_loss(y, model.predict_proba(X))


def test_class_weights_do_not_weigh_the_scores():
    searches = (
        lk.LogisticRegressionCV(Cs=CS, class_weight={1: 3}, scoring=scoring).fit(
            *generate_data()[:2]
        )
        for scoring in ("neg_log_loss", score_without_weights)
    )
    assert_allclose(*(search.scores_ for search in searches))


def assert_matches_scikit_learn(data, **options):
    options = {"Cs": CS, "cv": 3, "l1_ratios": [0], "scoring": "neg_log_loss"} | options
    options |= {"tol": 1e-11, "max_iter": 10000, "use_legacy_attributes": False}
    options["solver"] = "saga" if any(options["l1_ratios"]) else "lbfgs"
    model = lk.LogisticRegressionCV(**options).fit(*data)
    reference = linear_model.LogisticRegressionCV(random_state=0, **options).fit(*data)
    for name in ("Cs_", "l1_ratios_", "scores_", "C_", "l1_ratio_", "coefs_paths_", "coef_"):
        actual, expected = getattr(model, name), getattr(reference, name)
        assert np.shape(actual) == np.shape(expected), name
        assert_allclose(actual, expected, atol=2e-5, err_msg=name)
    assert model.n_iter_.shape == reference.n_iter_.shape
    assert_allclose(model.predict_proba(data[0]), reference.predict_proba(data[0]), atol=1e-5)
    assert model.score(*data[:2]) == pytest.approx(reference.score(*data[:2]), abs=1e-5)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"Cs": 4},
        {"Cs": CS[::-1]},
        {"refit": False},
        {"fit_intercept": False},
        {"class_weight": {1: 3, 2: 0.5}, "scoring": score_without_weights},
        {"class_weight": "balanced", "scoring": score_without_weights},
        {"l1_ratios": [0.2, 0.8], "Cs": [0.1, 1]},
        {"l1_ratios": np.array([0.2, 0.8]), "Cs": [0.1, 1], "refit": False},
        *({"scoring": name} for name in ("accuracy", "balanced_accuracy", "roc_auc_ovr")),
    ],
)
def test_matches_scikit_learn(class_count, options):
    assert_matches_scikit_learn(generate_data(class_count)[:2], **options)


@pytest.mark.parametrize("scoring", ["neg_log_loss", "accuracy", get_scorer("f1_macro")])
@pytest.mark.parametrize("layout", [np.array, sparse.csr_array])
@pytest.mark.parametrize("limit", [0, cross_validation.MAX_FOLD_COPY_VALUES])
def test_weights_on_both_sides_of_the_copy_limit(scoring, layout, limit, monkeypatch):
    monkeypatch.setattr(cross_validation, "MAX_FOLD_COPY_VALUES", limit)
    X, y, weights = generate_data(3)
    assert_matches_scikit_learn((layout(X), y, weights), scoring=scoring)


def test_results_do_not_depend_on_n_jobs():
    serial, threaded = (
        lk.LogisticRegressionCV(l1_ratios=[0, 1], n_jobs=n).fit(*generate_data(3)) for n in (1, 2)
    )
    assert_array_equal(serial.scores_, threaded.scores_)
    assert_array_equal(serial.coef_, threaded.coef_)


def test_groups_and_a_plain_function_as_scorer():
    X, y, _ = generate_data()
    groups = np.arange(240) % 7

    def score_first_class(model, X, y):
        return model.predict_proba(X)[y == 1, 0].mean()

    options = {"cv": GroupKFold(3), "scoring": score_first_class}
    model = lk.LogisticRegressionCV(Cs=[1], **options).fit(X, y, groups=groups)
    expected = cross_val_score(lk.LogisticRegression(), X, y, groups=groups, **options)
    assert_allclose(model.scores_.ravel(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"Cs": 0}, {"Cs": []}, {"Cs": [1, -1]}, {"l1_ratios": [2]}, {"scoring": "x"}]
)
def test_invalid_parameters_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        lk.LogisticRegressionCV(**options).fit(*generate_data())


@pytest.mark.parametrize("names", [[1, 2], ["no", "yes"], [-1, 0]])
@pytest.mark.parametrize(
    "scoring", ["recall", "precision", "f1", "jaccard", "neg_brier_score", "average_precision"]
)
def test_the_last_class_is_the_positive_one(scoring, names):
    X, y, _ = generate_data()
    y = y - 1
    options = {"Cs": CS[1:], "scoring": scoring}
    zero_one_model = lk.LogisticRegressionCV(**options).fit(X, y)
    model = lk.LogisticRegressionCV(**options).fit(X, np.take(names, y))
    assert_array_equal(model.scores_, zero_one_model.scores_)
    assert model.score(X, np.take(names, y)) == get_scorer(scoring)(zero_one_model, X, y)


def test_a_scorer_keeps_its_own_positive_class():
    X, y, _ = generate_data()
    scorer = make_scorer(recall_score, pos_label=1)
    model = lk.LogisticRegressionCV(Cs=[1], scoring=scorer).fit(X, y)
    expected = cross_val_score(lk.LogisticRegression(), X, y, scoring=scorer)
    assert_allclose(model.scores_.ravel(), expected)


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.filterwarnings("ignore:The least populated", "ignore:Only one class")
def test_a_fold_without_a_score_is_ignored(refit):
    rng = np.random.default_rng(0)
    y = np.arange(80) < 4
    X = np.column_stack([0.01 * (rng.normal(size=80) + 4 * y), rng.normal(size=80)])
    options = {"scoring": "roc_auc", "refit": refit}
    with pytest.warns(UserWarning, match="undefined in fold 4 "):
        model = lk.LogisticRegressionCV(**options).fit(X, y)
    without_fold = lk.LogisticRegressionCV(cv=list(StratifiedKFold().split(X, y))[:4], **options)
    assert model.C_ == without_fold.fit(X, y).C_ > 1e-4
    with pytest.raises(ValueError, match="every fold"):
        lk.LogisticRegressionCV(cv=[(range(60), range(60, 80))], **options).fit(X, y)


@pytest.mark.parametrize("scoring", ["neg_log_loss", "neg_brier_score", get_scorer("neg_log_loss")])
@pytest.mark.parametrize("class_count", [2, 3])
def test_folds_and_batches_that_lack_a_class(class_count, scoring):
    X, y, _ = generate_data(class_count)
    X, y = X[np.argsort(y)], np.sort(y)
    model = lk.LogisticRegressionCV(Cs=3, cv=TimeSeriesSplit(), scoring=scoring).fit(X, y)
    assert np.isfinite(model.scores_).all()
    metric = brier_score_loss if scoring == "neg_brier_score" else log_loss
    expected = metric(y[:9] - 1, model.predict_proba(X[:9]), labels=range(class_count))
    assert model.score(X[:9], y[:9]) == pytest.approx(-expected)


@pytest.mark.parametrize("requested", [True, False])
def test_metadata_is_routed(requested):
    X, y, weights = generate_data()
    groups = np.arange(240) % 7
    with config_context(enable_metadata_routing=True):
        scorer = get_scorer("accuracy").set_score_request(sample_weight=requested)
        options = {"Cs": CS, "l1_ratios": [0], "cv": GroupKFold(3), "scoring": scorer, "tol": 1e-10}
        results = []
        for library in (lk, linear_model):
            model = library.LogisticRegressionCV(use_legacy_attributes=False, **options)
            pipeline = make_pipeline(model.set_fit_request(sample_weight=True))
            pipeline.fit(X, y, groups=groups, sample_weight=weights**4)
            metadata = {"sample_weight": weights} if requested else {}
            results.append([*model.scores_.ravel(), model.score(X, y, **metadata)])
    assert_allclose(*results)


def test_other_metadata_needs_routing():
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        lk.LogisticRegressionCV().fit(*generate_data(), cost=1)


def test_a_scorer_sees_the_paths_penalty():
    search = lk.LogisticRegressionCV(Cs=CS, l1_ratios=[0.5], cv=2)
    search.set_params(scoring=lambda model, X, y: model.C + model.l1_ratio).fit(
        *generate_data()[:2]
    )
    assert_allclose(search.scores_[0, 0], np.add(CS, 0.5))


def test_alphas_are_reciprocals_of_Cs():
    by_C = lk.LogisticRegressionCV(Cs=[0.25, 4, np.inf]).fit(*generate_data())
    by_alpha = lk.LogisticRegressionCV(alphas=[4, 0.25, 0]).fit(*generate_data())
    for name in ("C_", "Cs_", "alpha_", "alphas_", "scores_", "coef_"):
        assert_array_equal(getattr(by_C, name), getattr(by_alpha, name), name)
    assert lk.LogisticRegressionCV(alphas=3).fit(*generate_data()).alphas_.tolist() == [
        1e4,
        1,
        1e-4,
    ]
    with pytest.raises(ValueError, match="not both"):
        lk.LogisticRegressionCV(alphas=3, Cs=4).fit(*generate_data())
