"""Tests of LogisticRegression through scikit-learn's interface."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, linear_model
from sklearn.base import clone
from sklearn.callback import FitCallback
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.helpers import LAYOUTS, TESTS_DIRECTORY, generate_arrays, run_code

import logit_kernels as lk
from logit_kernels import LogisticRegression

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OVERLAPPING = np.repeat([[0.0], [1.0]], 4, axis=0), np.array([0, 0, 0, 1, 0, 1, 1, 1])
SEPARABLE = np.array([[-1.0], [1.0]]), np.array([0, 1])
X, y, _, _, WEIGHTS = generate_arrays(120, 4, 3)


def stack_parameters(model):
    return np.column_stack([model.coef_, model.intercept_])


def test_known_optima():
    model = LogisticRegression(C=np.inf).fit(*OVERLAPPING)
    assert_allclose(stack_parameters(model), [[np.log(9), -np.log(3)]], rtol=1e-12)
    assert_allclose(
        stack_parameters(LogisticRegression().fit(*SEPARABLE)), [[0.6748316, 0]], atol=1e-7
    )


def test_a_scaled_and_shifted_column():
    shifted = 1e6 * OVERLAPPING[0] + 5e6
    model = LogisticRegression(C=np.inf).fit(shifted, OVERLAPPING[1])
    assert model.coef_.item() == pytest.approx(2.197225e-6, rel=1e-6)
    assert_allclose(model.predict_proba(shifted)[[0, -1], 1], [0.25, 0.75])


def test_a_repeated_column():
    duplicated = np.tile(OVERLAPPING[0], 2)
    model = LogisticRegression(C=np.inf).fit(duplicated, OVERLAPPING[1])
    assert_allclose(model.coef_, [[np.log(3)] * 2], rtol=1e-7)
    assert_allclose(model.predict_proba(duplicated)[[0, -1], 1], [0.25, 0.75])


def test_an_offset_moves_the_intercept():
    objective = lk.Objective(*OVERLAPPING, fit_intercept=True, offset=np.full(8, 2))
    theta = np.array([0, -2])
    for _ in range(8):
        theta = theta - np.linalg.solve(objective.hessian(theta), objective.gradient(theta))
    assert_allclose(theta, [np.log(9), -3.098612], rtol=1e-6)


@pytest.mark.parametrize("C", [np.inf, 1e16])
def test_separation_is_named(C):
    with pytest.warns(ConvergenceWarning, match="separation"):
        assert np.isfinite(stack_parameters(LogisticRegression(C=C).fit(*SEPARABLE))).all()
    with pytest.warns(ConvergenceWarning, match="separation"):
        model = LogisticRegression(C=C).fit([[0], [0], [1], [1]], [0, 1, 1, 1])
    assert_allclose(model.predict_proba([[0], [1]])[:, 1], [0.5, 1], atol=1e-6)


def test_huge_values_warn_or_raise():
    with pytest.warns(ConvergenceWarning, match="separation"):
        assert np.isfinite(
            stack_parameters(LogisticRegression().fit(SEPARABLE[0] * 1e90, SEPARABLE[1]))
        ).all()
    with pytest.raises(ValueError, match="Rescale"):
        LogisticRegression().fit(SEPARABLE[0] * 1e200, SEPARABLE[1])


def test_the_callers_weights_are_unchanged():
    weights = np.array([1.0, 2.0])
    LogisticRegression(class_weight={0: 3, 1: 5}).fit(*SEPARABLE, weights)
    assert weights.tolist() == [1, 2]


def test_probabilities_are_accurate_in_the_tails():
    model = LogisticRegression().fit(*SEPARABLE)
    model.coef_[:] = 1
    model.intercept_[:] = 0
    assert_allclose(model.predict_proba([[40]])[0, 0], 4.248354e-18, rtol=1e-6)
    assert model.predict_log_proba([[800]]).tolist() == [[-800, 0]]


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_a_warm_refit_changes_nothing(l1_ratio):
    model = LogisticRegression(warm_start=True, l1_ratio=l1_ratio).fit(X, y)
    before = stack_parameters(model)
    assert_allclose(stack_parameters(model.fit(X, y)), before, atol=1e-9)
    assert model.n_iter_[0] <= 1


def test_unscaled_breast_cancer():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    model = LogisticRegression().fit(X, y)
    loss = np.logaddexp(0, (1 - 2 * y) * model.decision_function(X)).sum()
    assert loss + (model.coef_**2).sum() / 2 == pytest.approx(53.79461123, abs=1e-8)


@pytest.mark.filterwarnings("default::UserWarning")
@parametrize_with_checks([LogisticRegression(), lk.LogisticRegressionCV(Cs=3, cv=3)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_pipeline_grid_search_and_pickle():
    def run_grid_search(model, n_jobs):
        grid = {"logisticregression__C": [0.01, 1]}
        pipeline = make_pipeline(StandardScaler(), model)
        return GridSearchCV(pipeline, grid, scoring="neg_log_loss", n_jobs=n_jobs).fit(X, y)

    model = pickle.loads(pickle.dumps(run_grid_search(LogisticRegression(), 2)))
    reference = run_grid_search(linear_model.LogisticRegression(tol=1e-10), 1)
    assert model.best_params_ == reference.best_params_
    assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Categorical])
@pytest.mark.parametrize(
    "labels", [[-1, 1], [False, True], ["no", "yes"], [2.0, 7.0], ["a", "b", "c"], [-5, 0, 10**12]]
)
def test_any_labels(labels, container):
    codes = y.astype(int) % len(labels)
    model = LogisticRegression().fit(X, container([labels[code] for code in codes]))
    assert model.classes_.tolist() == labels
    expected = LogisticRegression().fit(X, codes).predict(X)
    assert model.predict(X).tolist() == [labels[code] for code in expected]


def test_column_names():
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = LogisticRegression().fit(frame, y)
    assert model.feature_names_in_.tolist() == list("abcd")
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[list("dcba")])
    with pytest.warns(UserWarning, match="feature names"):
        model.predict(X)
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3, 1: 0.5}])
@pytest.mark.parametrize("class_count", [2, 3])
def test_matches_scikit_learn(layout, dtype, class_weight, class_count):
    values = X.astype(dtype)
    labels = y % class_count
    argument = LAYOUTS[layout](values)
    model = LogisticRegression(class_weight=class_weight).fit(argument, labels, WEIGHTS)
    reference = linear_model.LogisticRegression(class_weight=class_weight, tol=1e-10)
    reference.fit(values.astype(float), labels, WEIGHTS)
    assert_allclose(stack_parameters(model), stack_parameters(reference), atol=1e-6)
    for method in ("decision_function", "predict_proba", "predict_log_proba", "predict"):
        assert_allclose(getattr(model, method)(argument), getattr(reference, method)(X), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "equivalent"),
    [
        ({"penalty": "l1"}, {"l1_ratio": 1}),
        ({"penalty": "l2"}, {}),
        ({"penalty": None}, {"C": np.inf}),
        ({"penalty": "elasticnet", "l1_ratio": 0.3}, {"l1_ratio": 0.3}),
        ({"penalty": "l1", "l1_ratio": 0.5}, {"l1_ratio": 1}),
        ({"penalty": "l2", "l1_ratio": 0.5}, {}),
        ({"penalty": None, "l1_ratio": 0.5, "C": 3}, {"C": np.inf}),
        ({"alpha": 4, "solver": "newton-cd"}, {"C": 0.25}),
        ({"alpha": 0, "solver": "auto", "C": "deprecated", "dual": "deprecated"}, {"C": np.inf}),
        ({"solver": "liblinear", "dual": True, "intercept_scaling": 9, "random_state": 1}, {}),
    ],
)
def test_equivalent_parameters_give_the_same_fit(options, equivalent):
    actual = LogisticRegression(**options).fit(X, y)
    expected = LogisticRegression(**equivalent).fit(X, y)
    assert_array_equal(stack_parameters(actual), stack_parameters(expected))


@pytest.mark.parametrize(
    "options",
    [
        *({"C": value} for value in (0, -1, np.nan, "1")),
        *({name: -1} for name in ("l1_ratio", "tol", "max_iter", "verbose")),
        *({name: "x"} for name in ("penalty", "solver", "class_weight", "fit_intercept")),
        {"class_weight": {0: -1}},
        {"class_weight": {0: 1, "unknown": 2}},
        {"alpha": -1},
        {"alpha": 2, "C": 3},
    ],
    ids=str,
)
def test_invalid_parameters_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LogisticRegression(**options).fit(X, y)


@pytest.mark.parametrize("estimator", [LogisticRegression, lk.LogisticRegressionCV])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.where(X > 2, np.nan, X), y), "NaN"),
        ((np.where(X > 2, np.inf, X), y), "infinity"),
        ((X, y * 0), "one class"),
        ((X, y, y == 1), "one class"),
        ((X, y[1:]), "inconsistent"),
        ((X, WEIGHTS), "continuous"),
        ((X, np.where(y, y, np.nan)), "NaN"),
        ((X, y, -WEIGHTS), "negative"),
        ((X[:0], y[:0]), "0 sample"),
        ((X[:, 0], y), "reshape"),
        ((pd.DataFrame(X, columns=["p", "q", 1, 2]), y), "string names"),
    ],
)
def test_a_failed_refit_leaves_the_model_unchanged(estimator, data, message):
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"])
    model = estimator().fit(frame, y > 0)
    before = model.predict_proba(frame)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(*data)
    assert model.n_features_in_ == 2
    assert_array_equal(model.predict_proba(frame), before)


def test_invalid_predictions_raise():
    with pytest.raises(NotFittedError):
        LogisticRegression().predict(X)
    with pytest.raises(ValueError, match="NaN"):
        LogisticRegression(l1_ratio=1, C=1e-4).fit(X, y).predict(np.where(X > 2, np.nan, X))


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_reaching_max_iter_warns(l1_ratio):
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        LogisticRegression(max_iter=1, l1_ratio=l1_ratio).fit(X, y)


def test_verbose(capsys):
    LogisticRegression().fit(X, y)
    assert capsys.readouterr() == ("", "")
    model = LogisticRegression(verbose=1).fit(X, y)
    assert capsys.readouterr().out.count("objective") == model.n_iter_[0]


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_callback_sees_each_iteration_and_can_stop_the_fit(l1_ratio):
    losses = []

    class StopAfterTwo(FitCallback):
        def setup(self, estimator, context): ...
        def teardown(self, estimator, context): ...
        def on_fit_task_begin(self, estimator, context): ...
        def on_fit_task_end(self, estimator, context, *, X=None, y=None, fitted_estimator=None):
            coef, intercept = fitted_estimator.coef_, fitted_estimator.intercept_
            losses.append(lk.log_loss(X, y, coef, intercept=intercept))
            return len(losses) == 2

    model = LogisticRegression(l1_ratio=l1_ratio).set_callbacks(StopAfterTwo()).fit(X, y)
    assert model.n_iter_ == 2
    assert losses[0] > losses[1] == losses[2]


def test_keyboard_interrupt_ends_a_fit():
    code = """
        import signal, sys, threading, numpy as np, logit_kernels as lk
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rng = np.random.default_rng(0)
        X, y = rng.normal(size=(20000, 100)), rng.integers(30, size=20000)
        model = lk.LogisticRegression(tol=0, verbose=1)

        class InterruptingStream:
            def write(self, text):
                if not hasattr(self, "timer"):
                    self.timer = threading.Timer(0.01, signal.raise_signal, [signal.SIGINT])
                    self.timer.start()
            def flush(self):
                pass

        sys.stdout = InterruptingStream()
        try:
            model.fit(X, y)
        except KeyboardInterrupt:
            sys.stdout = sys.__stdout__
            print(hasattr(model, "coef_"), end=" ")
            print(model.set_params(verbose=0).fit(X[:50], y[:50] > 9).coef_.shape)
    """
    assert run_code(code) == "False (1, 100)"


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("class_count", "l1_ratio"), [(2, 0), (2, 1), (4, 0)])
def test_extra_memory_is_under_a_quarter_of_tall_data(order, dtype, class_count, l1_ratio):
    rng = np.random.default_rng(0)
    X = np.asarray(rng.random((400_000, 20), dtype), order=order)
    y = (class_count * (X[:, 0] + rng.random(len(X))) / 2).astype(int)
    tracemalloc.start()
    try:
        LogisticRegression(l1_ratio=l1_ratio).fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 4


@pytest.mark.parametrize("l1_ratio", [0, 0.5])
@pytest.mark.parametrize(
    ("shape", "layout"), [((50000, 20), "C"), ((60, 500), "F"), ((900, 500), "csr")]
)
def test_a_fit_is_bitwise_reproducible(shape, layout, l1_ratio):
    X, y, *_ = generate_arrays(*shape, density=0.2)
    fits = [LogisticRegression(l1_ratio=l1_ratio).fit(LAYOUTS[layout](X), y) for _ in range(2)]
    assert_array_equal(*map(stack_parameters, fits))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", ["binary", "cross_validated", "objective"])
def test_stored_pickles_still_open(name):
    stored, argument, expected = pickle.loads(
        (TESTS_DIRECTORY / "stored" / f"{name}.pickle").read_bytes()
    )
    method = stored.gradient if name == "objective" else stored.predict_proba
    assert_allclose(method(argument), expected, rtol=1e-12)
    if name != "objective":
        assert clone(stored).get_params()["alpha" if name == "binary" else "alphas"]
    if name == "cross_validated":
        assert_allclose([stored.alpha_ * stored.C_, *stored.alphas_ * stored.Cs_], 1)
