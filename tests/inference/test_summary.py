"""The table of coefficients, against statsmodels and closed forms; separation; Firth's method."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special
from sklearn.exceptions import ConvergenceWarning
from support.helpers import LAYOUTS
from support.unscaled_data import (
    generate_amounts,
    generate_timestamps,
    generate_years,
    to_dask_array,
)

import logit_kernels as lk
from logit_kernels.solvers import firth

CONVERTERS = LAYOUTS | {"dask": to_dask_array, "frame": pd.DataFrame}
ERROR_KINDS = ("classical", "robust", "clustered")


def generate_data(row_count=2000, class_count=2, column_count=3, seed=0):
    """Return badly scaled columns, labels with a random effect for each group, and the groups."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    groups = rng.integers(30, size=row_count)
    scores = X @ rng.normal(size=(column_count, class_count)) / column_count
    scores += rng.normal(size=(30, class_count))[groups]
    X[:, :3] = X[:, :3] * [1, 100, 0.01] + [0, 1e5, 0]
    return X, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1), groups


def get_error_options(kind, groups):
    return {"classical": {}, "robust": {"robust": True}, "clustered": {"groups": groups}}[kind]


def fit_statsmodels(model, kind, groups):
    settings = {
        "classical": {},
        "robust": {"cov_type": "HC0"},
        "clustered": {"cov_type": "cluster", "cov_kwds": {"groups": groups}},
    }
    return model.fit(disp=False, tol=1e-10, **settings[kind])


def fit_summary(X, y, weights=None, offset=None, penalty=None, **summary_options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Perfect separation")
        model = lk.LogisticRegression(penalty).fit(X, y, weights, offset)
    return model.summary(X, y, weights, offset, **summary_options)


@pytest.mark.parametrize("kind", ERROR_KINDS)
@pytest.mark.parametrize("layout", CONVERTERS)
def test_summary_agrees_with_statsmodels(layout, kind):
    X, y, groups = generate_data()
    offset = np.sin(np.arange(len(y)))
    expected = fit_statsmodels(sm.Logit(y, sm.add_constant(X), offset=offset), kind, groups)
    table = fit_summary(
        CONVERTERS[layout](X), y, None, offset, confidence=0.9, **get_error_options(kind, groups)
    )
    actual = table.coef, table.std_error, table.z, table.p_value, table.ci_low, table.ci_high
    expected_columns = expected.params, expected.bse, expected.tvalues, expected.pvalues
    assert_allclose(actual, [*expected_columns, *expected.conf_int(0.1).T], rtol=1e-5)
    assert_allclose([table.log_likelihood, table.aic], [expected.llf, expected.aic])
    assert (table.n_rows, table.names[0]) == (2000, "intercept")


@pytest.mark.parametrize("kind", ERROR_KINDS)
@pytest.mark.parametrize("layout", ["C", "csr", "dask"])
def test_softmax_is_against_its_first_class(layout, kind):
    X, y, groups = generate_data(class_count=3)
    expected = fit_statsmodels(sm.MNLogit(y, sm.add_constant(X)), kind, groups)
    table = fit_summary(
        CONVERTERS[layout](X), np.array(list("abc"))[y], **get_error_options(kind, groups)
    )
    assert_allclose(table.coef, expected.params.T.ravel(), rtol=1e-5)
    assert_allclose(table.std_error, expected.bse.T.ravel(), rtol=1e-5)
    assert table.aic == pytest.approx(expected.aic)
    assert table.names[[0, 5]].tolist() == ["b: intercept", "c: x0"]


@pytest.mark.parametrize(
    ("kind", "penalty"), [*((k, None) for k in ERROR_KINDS), ("classical", "firth")]
)
def test_weights_are_repeated_rows(kind, penalty):
    X, y, groups = generate_data(300)
    weights = np.where(groups == 3, 0, np.arange(300) % 4)
    labels = pd.Series(groups).map("g{}".format)
    weighted = fit_summary(
        X, y, weights, None, penalty, weight_type="frequency", **get_error_options(kind, labels)
    )
    X, y, groups = (np.repeat(values, weights, axis=0) for values in (X, y, groups))
    repeated = fit_summary(X, y, None, None, penalty, **get_error_options(kind, groups))
    assert_allclose(weighted.to_pandas(), repeated.to_pandas(), rtol=1e-4)
    assert weighted.n_rows == repeated.n_rows


@pytest.mark.parametrize(
    ("kind", "penalty"), [*((k, None) for k in ERROR_KINDS), ("classical", "firth")]
)
@pytest.mark.parametrize("generate", [generate_timestamps, generate_amounts, generate_years])
def test_nearly_dependent_columns(generate, kind, penalty):
    """The last coefficient is the same in a basis where the columns are far from dependent."""
    X, y = generate()
    well_conditioned = (
        (X[:, :1] - 2006) ** [1, 2, 3] if generate is generate_years else X @ [[1, -1], [0, 1]]
    )
    summary_options = get_error_options(kind, np.arange(len(y)) % 50)
    actual, expected = (
        fit_summary(matrix, y, penalty=penalty, **summary_options)
        for matrix in (X, well_conditioned)
    )
    assert_allclose(actual.to_pandas().iloc[-1, :3], expected.to_pandas().iloc[-1, :3], rtol=1e-4)
    assert not actual.notes


@pytest.mark.parametrize("penalty", [None, "firth"])
@pytest.mark.parametrize(("row_count", "weight"), [(400_000, 1), (50_000, 1000)])
def test_large_fits_end_within_a_hundredth_of_an_error(row_count, weight, penalty):
    X, y, _ = generate_data(row_count, column_count=12)
    weights = np.full(row_count, weight)
    table = fit_summary(X, y, weights, penalty=penalty)
    best = lk.LogisticRegression(penalty, tol=1e-13).fit(X, y, weights)
    assert abs((table.coef - np.r_[best.intercept_, best.coef_[0]]) / table.std_error).max() < 0.01


@pytest.mark.parametrize("kind", ERROR_KINDS)
def test_memory_does_not_grow_with_the_rows(kind):
    X, y, groups = generate_data(1_000_000, column_count=10)
    model = lk.LogisticRegression(None).fit(X, y)
    tracemalloc.start()
    try:
        model.summary(X, y, **get_error_options(kind, groups))
        assert tracemalloc.get_traced_memory()[1] < X.nbytes / 6
    finally:
        tracemalloc.stop()


def generate_towns():
    X, y, groups = generate_data(600)
    return pd.DataFrame({"age": X[:, 0], "town": np.array(list("abcd"))[groups % 4]}), y


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_reference_levels_are_left_out(fit_intercept):
    frame, y = generate_towns()
    frame["side"] = np.where(np.arange(len(y)) % 3, "l", "r")
    references = ["side_l", "town_a"] if fit_intercept else ["side_l"]
    dummies = pd.get_dummies(frame, dtype=float).drop(columns=references)
    expected = sm.Logit(y, sm.add_constant(dummies) if fit_intercept else dummies).fit(disp=False)
    model = lk.LogisticRegression(None, fit_intercept=fit_intercept).fit(frame, y)
    for X in (frame, lk.pack(frame)):
        table = model.summary(X, y)
        assert table.names[fit_intercept:].tolist() == dummies.columns.tolist()
        assert_allclose([table.coef, table.std_error], [expected.params, expected.bse], rtol=1e-6)
    reordered = frame.astype({"side": pd.CategoricalDtype(["r", "l"])})
    assert model.summary(reordered, y).coef[-1] == pytest.approx(-table.coef[-1])


@pytest.mark.parametrize("kind", ERROR_KINDS)
@pytest.mark.parametrize("class_count", [2, 3])
def test_aliased_columns_are_named(class_count, kind):
    X, y, groups = generate_data(class_count=class_count)
    wide = np.column_stack([X, 2 * X[:, 0], np.zeros(len(y))])
    table, expected = (
        fit_summary(matrix, y, **get_error_options(kind, groups)) for matrix in (wide, X)
    )
    assert {name[-2:] for name in table.aliased} == {"x0", "x3", "x4"}
    determined = table.to_pandas().dropna(how="all")
    kept = expected.to_pandas()
    assert_allclose(determined, kept[~kept.index.str.endswith("x0")], rtol=1e-5)
    assert table.aic == pytest.approx(expected.aic)
    assert "Aliased" in str(table)


def test_a_constant_column_is_aliased_with_the_intercept():
    X, y, _ = generate_data()
    assert fit_summary(np.column_stack([X, X[:, 0] * 0 + 7]), y).aliased == ["intercept", "x3"]


@pytest.mark.parametrize("kind", ERROR_KINDS)
@pytest.mark.parametrize("layout", ["C", "csr", "packed", "dask"])
def test_a_separating_column_is_named(layout, kind):
    X, y, groups = generate_data()
    flag = (y == 1) & (np.arange(len(y)) % 50 == 0)
    wide = CONVERTERS[layout](np.column_stack([X, flag]))
    with pytest.warns(ConvergenceWarning, match="column 'x3' separates"):
        model = lk.LogisticRegression(C=np.inf).fit(wide, y)
    table = model.summary(wide, y, **get_error_options(kind, groups))
    remainder = fit_summary(X[~flag], y[~flag], **get_error_options(kind, groups[~flag]))
    assert (table.separating, table.coef[-1]) == (["x3"], np.inf)
    assert np.isnan([table.std_error[-1], table.p_value[-1], table.ci_low[-1]]).all()
    assert_allclose(table.std_error[:-1], remainder.std_error, rtol=1e-4)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("level", ["a", "c"])
def test_a_separating_level_is_named(level, class_count):
    frame, y = generate_towns()
    y = np.where(np.arange(len(y)) % 3 == 0, class_count - 1, y)
    y = np.where((frame.town == level) & (y == 1), 0, y)
    with pytest.warns(ConvergenceWarning, match=f"column 'town_{level}' separates"):
        model = lk.LogisticRegression(None).fit(frame, y)
    table = model.summary(frame, y).to_pandas().dropna()
    assert len(table) == 5 * (class_count - 1) - (4 if level == "a" else 1)


def test_complete_separation_names_the_column_that_does_it():
    X, *_ = generate_data(200, column_count=8)
    with pytest.warns(ConvergenceWarning, match="column 'x5' separates"):
        model = lk.LogisticRegression(None).fit(X, X[:, 5] > 0.3)
    assert np.isnan(model.summary(X, X[:, 5] > 0.3).std_error).all()


def test_an_outlier_does_not_separate():
    X, y, _ = generate_data()
    expected = fit_summary(X[1:], y[1:])
    X[0, 0] = 1e9 * np.sign(expected.coef[1]) * (2 * y[0] - 1)
    assert_allclose(fit_summary(X, y).std_error, expected.std_error, rtol=1e-4)


def test_a_dummy_for_each_cluster_gets_no_error():
    frame, y = generate_towns()
    table = fit_summary(frame[["town"]], y, groups=frame.town)
    assert np.isnan(table.std_error).all()
    assert "too few clusters" in table.notes[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "penalised.*C=np.inf"),
        ({"C": 1e10}, "penalised"),
        ({"l1_ratio": 1}, "penalised"),
        ({"C": np.inf, "bounds": (0, None)}, "bounded"),
        ({"C": np.inf, "class_weight": "balanced"}, "class-weighted"),
        ({"C": np.inf, "tol": 1e-6, "max_iter": 1}, "did not converge"),
    ],
)
def test_fits_without_standard_errors(settings, message):
    X, y, _ = generate_data()
    with warnings.catch_warnings(action="ignore"):
        model = lk.LogisticRegression(**settings).fit(X, y)
    with pytest.raises(ValueError, match=message):
        model.summary(X, y)


def test_other_data_raises():
    X, y, groups = generate_data()
    model = lk.LogisticRegression(penalty_factor=0).fit(X, y)
    duplicated = np.vstack([X, X]), np.tile(y, 2)
    for arguments in [
        (X[::-1], y),
        (X[1:], y[1:]),
        duplicated,
        (X, y, 2),
        (X, y + 1),
        (X[:, :2], y),
        (X, y, None, y * 1.0),
    ]:
        with pytest.raises(ValueError, match="not fitted to these data"):
            model.summary(*arguments)
    for invalid_groups in (
        groups[1:],
        groups * 0,
        np.where(groups, groups, np.nan),
        [None, "a"] * 1000,
    ):
        with pytest.raises(ValueError, match="groups"):
            model.summary(X, y, groups=invalid_groups)
    with pytest.raises(ValueError, match="confidence"):
        model.summary(X, y, confidence=95)
    with pytest.raises(ValueError, match="penalised"):
        lk.LogisticRegressionCV(Cs=2).fit(X, y).summary(X, y)


def test_summary_pickles_and_escapes_names_in_html():
    frame, y = generate_towns()
    frame = frame.assign(**{"<b>&": 0.0})
    table = pickle.loads(pickle.dumps(fit_summary(frame, np.where(y, "<i>", "&"))))
    page = table._repr_html_()
    assert page.count("&lt;b&gt;&amp;") == 2
    assert "<b>" not in page and "<i>" not in page
    assert "town_b" in str(table)


def test_firth_warns_if_no_step_decreases_the_objective(monkeypatch):
    calls = []
    compute_gradient = firth.compute_adjusted_gradient

    def negate_later_gradients(*arguments):
        calls.append(-calls[0] if calls else compute_gradient(*arguments))
        return calls[-1]

    monkeypatch.setattr(firth, "compute_adjusted_gradient", negate_later_gradients)
    with pytest.warns(ConvergenceWarning, match="stopped its progress"):
        lk.LogisticRegression("firth").fit([[0], [1], [2], [3]], [0, 0, 1, 1])


def test_firth_adds_a_half_to_each_cell_of_a_table():
    X = np.repeat([[0.0], [0], [1]], [7, 3, 5], axis=0)
    y = np.repeat([0, 1, 1], [7, 3, 5])
    table = fit_summary(X, y, penalty="firth")
    assert_allclose(table.coef, np.log([3.5 / 7.5, 5.5 / 0.5 * 7.5 / 3.5]), rtol=1e-6)


@pytest.mark.parametrize("layout", CONVERTERS)
@pytest.mark.parametrize("seed", range(3))
def test_firth_minimises_its_objective_on_separated_data(layout, seed):
    X = np.random.default_rng(seed).normal(size=(25, 3))
    y = X[:, 0] + X[:, 1] > 0
    design = sm.add_constant(X)
    offset = np.cos(np.arange(25))

    def compute_information(theta):
        return design.T / (2 + 2 * np.cosh(design @ theta + offset)) @ design

    def compute_objective(theta):
        loss = -special.log_expit((2 * y - 1) * (design @ theta + offset)).sum()
        return loss - np.linalg.slogdet(compute_information(theta))[1] / 2

    best = optimize.minimize(compute_objective, np.zeros(4), jac="3-point", tol=1e-9).x
    table = fit_summary(CONVERTERS[layout](X), y, None, offset, "firth")
    assert_allclose(table.coef, best, atol=1e-4)
    assert_allclose(
        table.std_error**2, np.linalg.inv(compute_information(best)).diagonal(), rtol=1e-4
    )


def test_firth_rejects_unsupported_options():
    X, y, _ = generate_data(100, 3)
    for settings, labels in [({}, y), ({"bounds": (0, 1)}, y > 0), ({"penalty_factor": 2}, y > 0)]:
        with pytest.raises(ValueError, match="firth"):
            lk.LogisticRegression("firth", **settings).fit(X, labels)
    with pytest.raises(ValueError, match="only classical"):
        fit_summary(X, y > 0, penalty="firth", robust=True)


def generate_survey():
    """Return X, random labels, sampling weights of 0 or from 50 to 500, and groups."""
    rng = np.random.default_rng(0)
    weights = np.where(np.arange(1000) % 10 > 0, rng.uniform(50, 500, 1000), 0)
    return rng.normal(size=(1000, 3)), rng.integers(2, size=1000), weights, np.arange(1000) % 37


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.SpecificationWarning")
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize("kind", ["robust", "clustered"])
@pytest.mark.parametrize("layout", ["C", "csr", "dask"])
def test_sampling_weights_agree_with_statsmodels_at_any_scale(layout, kind, scale):
    X, y, weights, groups = generate_survey()
    rows = weights > 0
    model = sm.GLM(
        y[rows], sm.add_constant(X[rows]), sm.families.Binomial(), var_weights=weights[rows]
    )
    expected = fit_statsmodels(model, kind, groups[rows])
    table = fit_summary(
        CONVERTERS[layout](X),
        y,
        scale * weights,
        weight_type="sampling",
        **get_error_options(kind, groups),
    )
    assert_allclose([table.coef, table.std_error], [expected.params, expected.bse], rtol=1e-6)
    assert table.n_rows == 900
    assert "sampling weights" in str(table)
    assert "AIC" not in str(table)


def test_robust_errors_need_the_type_of_the_weights():
    X, y, weights, _ = generate_survey()
    with pytest.raises(ValueError, match="needs a weight_type"):
        fit_summary(X, y, weights, robust=True)
    with pytest.raises(ValueError, match="Classical errors are not valid"):
        fit_summary(X, y, weights, weight_type="sampling")
    with pytest.raises(ValueError, match="weight_type must be"):
        fit_summary(X, y, weights, weight_type="survey")
    rows = weights > 0
    expected = fit_summary(X[rows], y[rows], robust=True)
    assert_allclose(fit_summary(X, y, rows * 1.0, robust=True).std_error, expected.std_error)


@pytest.mark.parametrize("direction", [1, -1])
def test_a_column_that_separates_completely_has_a_signed_infinite_coefficient(direction):
    x = np.arange(1.0, 21)
    table = fit_summary(direction * x[:, None], x > 8)
    assert table.coef.tolist() == [-np.inf, direction * np.inf]


def test_a_sign_is_reported_only_if_every_separating_direction_has_it():
    X = np.random.default_rng(0).normal(size=(200, 3))
    assert_allclose(fit_summary(X, X[:, 1] > 0.5).coef, [-np.inf, np.nan, np.inf, np.nan])
    y = np.arange(200) % 2
    X[:, 1], X[:, 2] = np.isin(np.arange(200), [1, 3]), np.isin(np.arange(200), [0, 2])
    assert fit_summary(X, y).coef[2:].tolist() == [np.inf, -np.inf]
