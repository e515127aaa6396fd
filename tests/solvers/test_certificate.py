"""`dual_gap_` bounds the true gap, and fits that are hard to certify reach their optimum."""

import pickle
import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse, special
from sklearn.exceptions import ConvergenceWarning
from support.helpers import LAYOUTS
from support.solver_problems import generate_many_large_columns
from support.solver_reference import FitProblem, compute_objective, compute_optimum

import logit_kernels as lk
from logit_kernels.estimators.fit_inputs import FitInputs
from logit_kernels.solvers import certificate, solver
from logit_kernels.solvers.loss_hessian import LossHessian
from logit_kernels.solvers.step_limit import MAX_MARGIN_CHANGE, limit_step_length

ROUNDING = 1e-12
PENALTIES = {
    "l2": {},
    "none": {"C": np.inf},
    "l1": {"l1_ratio": 1, "C": 0.2},
    "elastic_net": {"l1_ratio": 0.5, "C": 0.2},
    "factors": {"l1_ratio": 1, "C": 0.2, "penalty_factor": np.arange(6.0) % 3},
    "box": {"bounds": (-0.1, 0.3)},
    "nonnegative": {"C": np.inf, "bounds": (0, None)},
    "no_intercept": {"l1_ratio": 1, "fit_intercept": False},
}


def generate_problem(class_count, penalty="l2", row_count=300):
    rng = np.random.default_rng(class_count)
    X = rng.normal(size=(row_count, 6))
    scores = 0.5 * X @ rng.normal(size=(6, class_count))
    y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    offset = rng.normal(size=row_count if class_count == 2 else scores.shape)
    return FitProblem(X, y, rng.uniform(0, 2, row_count), offset, **PENALTIES[penalty])


def create_model(problem, **options):
    return lk.LogisticRegression(**problem.estimator_options, **options)


def fit_model(problem, convert=lambda X: X, model=None, **options):
    model = create_model(problem, **options) if model is None else model
    return model.fit(convert(problem.X), problem.y, problem.sample_weight, problem.offset)


def measure_gap(problem, coef, intercept):
    objective = compute_objective(problem, coef, intercept)
    return 1 - compute_optimum(problem, (coef, intercept)) / objective


def assert_certified(problem, model, tol=1e-6):
    assert measure_gap(problem, model.coef_, model.intercept_) <= model.dual_gap_ + ROUNDING
    assert model.dual_gap_ <= tol


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("max_iter", [0, 1, 2, 3])
def test_an_unfinished_fit_reports_a_valid_gap(max_iter, class_count, penalty):
    problem = generate_problem(class_count, penalty)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = fit_model(problem, max_iter=max_iter)
    assert_certified(problem, model, tol=1 if caught else 1e-6)
    for warning in caught:
        assert f"max_iter={max_iter} " in str(warning.message)
        assert f"{model.dual_gap_:.1e}" in str(warning.message)


@pytest.mark.parametrize("class_count", [2, 3])
def test_the_gap_is_tight_near_the_optimum(class_count):
    problem = generate_problem(class_count)
    with pytest.warns(ConvergenceWarning):
        model = fit_model(problem, max_iter=2, tol=1e-12)
    assert model.dual_gap_ <= 1.1 * measure_gap(problem, model.coef_, model.intercept_)


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("tol", [1e-2, 1e-6, 1e-11])
def test_tol_bounds_the_gap(tol, penalty):
    problem = generate_problem(3, penalty, row_count=25_000)
    assert_certified(problem, fit_model(problem, tol=tol), tol)


@pytest.mark.parametrize("penalty", ["l2", "none", "factors"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "dask"])
def test_every_layout_is_certified(layout, penalty):
    def split_into_blocks(X):
        return pytest.importorskip("dask.array").from_array(X, (110, -1))

    problem = generate_problem(3, penalty)
    assert_certified(problem, fit_model(problem, LAYOUTS.get(layout, split_into_blocks)))


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("class_count", [2, 4])
def test_the_interior_point_method_converges_alone(class_count, penalty, monkeypatch):
    problem = generate_problem(class_count, penalty)
    expected = fit_model(problem)
    monkeypatch.setattr(solver.CholeskyStep, "can_continue", lambda *_: False)
    monkeypatch.setattr(solver.ProximalStep, "can_continue", lambda *_: False)
    model = fit_model(problem)
    assert_certified(problem, model)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    if class_count == 2:
        np.testing.assert_array_equal(model.coef_ == 0, expected.coef_ == 0)


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("distance", [1e-1, 1e-3])
def test_any_direction_anchor_and_end_give_a_valid_bound(distance, class_count, penalty):
    reference = generate_problem(class_count, penalty)
    model = fit_model(reference)
    rng = np.random.default_rng(0)
    inputs = FitInputs(model, reference.X, reference.y, reference.sample_weight, reference.offset)
    problem = inputs.create_problem(reference.C, reference.l1_ratio)
    optimum = inputs.to_point(problem, model.coef_, model.intercept_)
    finite_count = 0
    for trial in range(10):
        if trial == 5:  # With the columns' largest values, the rows need not be read.
            problem.data.measure_column_max_abs(None)
        point, anchor, end = (
            problem.penalty.clip_to_bounds(optimum + distance * rng.normal(size=problem.size))
            for _ in range(3)
        )
        hessian = LossHessian(problem, anchor)
        dual = certificate.DualPoint(
            problem, hessian, point, *problem.evaluate_objective(point), end
        )
        dual.add_correction(optimum - end)
        result = dual.compute_certificate(1e3)
        end_value = problem.evaluate_objective(end)[0]
        assert result.gap >= end_value - problem.evaluate_objective(optimum)[0]
        assert result.value <= end_value
        finite_count += np.isfinite(result.gap)
    assert finite_count


@pytest.mark.parametrize("method", ["fit", "path", "cross_validation"])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_nothing_converges_without_the_certificate(l1_ratio, method, monkeypatch):
    def create_failed_certificate(dual, *_, **__):
        return certificate.Certificate(dual.end, np.inf, dual.value)

    monkeypatch.setattr(certificate.DualPoint, "compute_certificate", create_failed_certificate)
    problem = generate_problem(2)
    Cs = np.geomspace(0.1, 0.2, 14)
    search = lk.LogisticRegressionCV(Cs=Cs[:2], l1_ratios=[l1_ratio], cv=2)
    fit = {
        "fit": lambda X, y: lk.LogisticRegression(l1_ratio=l1_ratio).fit(X, y).dual_gap_,
        "path": lambda X, y: lk.logistic_path(X, y, Cs, l1_ratio).dual_gap_,
        "cross_validation": lambda X, y: search.fit(X, y).dual_gaps_,
    }[method]
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert np.all(fit(problem.X, problem.y) == 1)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("shape", [(3000, 20), (100, 600)])
def test_every_point_of_a_path_is_certified(shape, l1_ratio):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    y = (X[:, :5].sum(axis=1) + rng.logistic(size=len(X)) > 0).astype(int)
    path = lk.logistic_path(X, y, np.geomspace(0.02, 1, 40), l1_ratio, tol=1e-4)
    assert path.dual_gap_.max() <= 1e-4
    for index in range(0, 40, 3):
        problem = FitProblem(X, y, C=path.Cs[index], l1_ratio=l1_ratio)
        gap = measure_gap(problem, path.coef[index], path.intercept[index])
        assert gap <= path.dual_gap_[index] + ROUNDING


@pytest.mark.parametrize("refit", [True, False])
def test_every_fold_is_certified(refit):
    problem = replace(generate_problem(2), sample_weight=None, offset=None)
    folds = [(np.arange(200), np.arange(200, 300)), (np.arange(100, 300), np.arange(100))]
    search = lk.LogisticRegressionCV(Cs=3, l1_ratios=[0, 1], cv=folds, refit=refit)
    search.fit(problem.X, problem.y)
    assert search.dual_gaps_.shape == search.scores_.shape
    assert max(search.dual_gap_, search.dual_gaps_.max()) <= 1e-6
    for (fold, l1_ratio, index), gap in np.ndenumerate(search.dual_gaps_):
        fold_problem = replace(problem, C=search.Cs_[index], l1_ratio=l1_ratio).select_rows(
            folds[fold][0]
        )
        parameters = search.coefs_paths_[fold, l1_ratio, index]
        assert measure_gap(fold_problem, parameters[:, :-1], parameters[:, -1]) <= gap + ROUNDING


def test_a_path_pickled_without_gaps_loads():
    problem = generate_problem(2)
    path = lk.logistic_path(problem.X, problem.y, 3)
    del path.__dict__["dual_gap_"]
    assert np.isnan(pickle.loads(pickle.dumps(path)).dual_gap_).tolist() == [True] * 3


def test_firth_has_no_certificate():
    problem = generate_problem(2)
    assert np.isnan(lk.LogisticRegression("firth").fit(problem.X, problem.y).dual_gap_)


def test_too_many_unpenalised_parameters_have_no_certificate():
    levels = np.arange(6500).repeat(4)
    X = sparse.csr_array((np.ones(len(levels)), (np.arange(len(levels)), levels)))
    y = np.arange(len(levels)) % 4 <= levels % 3
    model = lk.LogisticRegression(C=np.inf).fit(X, y)
    assert np.isnan(model.dual_gap_)
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], (levels % 3 + 1) / 4, atol=1e-6)


@pytest.mark.parametrize(
    ("scale", "options", "convert", "expected"),
    [
        (1e7, {"l1_ratio": 1}, np.asarray, 1104.795),
        (1e6, {"bounds": (-100, 100)}, np.asarray, 1106.453),
        (1e9, {}, sparse.csr_array, 1106.453),
    ],
    ids=["l1", "bounds", "csr"],
)
def test_a_hidden_difference_among_many_large_columns(scale, options, convert, expected):
    problem = FitProblem(*generate_many_large_columns(np.random.default_rng(0), scale), **options)
    model = fit_model(problem, convert)
    objective = compute_objective(problem, model.coef_, model.intercept_)
    assert objective == pytest.approx(expected, abs=2e-3)
    assert model.dual_gap_ <= 1e-6


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_hidden_difference_among_more_large_columns_than_one_factor_holds(l1_ratio, monkeypatch):
    """The pair has the smallest variance, so only the residual can point to it."""
    for name, value in {
        "MAX_MATRIX_SIZE": 80,
        "MAX_RETAINED_MATRIX_SIZE": 40,
        "INITIAL_BLOCK_SIZE": 20,
    }.items():
        monkeypatch.setattr(solver.tuning, name, value)
    X, y = generate_many_large_columns(np.random.default_rng(0), 1e9, 1500, 150)
    problem = FitProblem(X, y, l1_ratio=l1_ratio)
    model = fit_model(problem, sparse.csr_array)
    assert measure_gap(problem, model.coef_, model.intercept_) <= 1e-6


def generate_rare_events(seed, offset_deviation):
    rng = np.random.default_rng(seed)
    entries = np.arange(1000).repeat(8), rng.integers(3000, size=8000)
    X = sparse.csr_array((np.ones(8000), entries), (1000, 3000))
    y = (rng.permutation(1000) < 6).astype(int)
    return FitProblem(X, y, offset=offset_deviation * rng.normal(size=1000), C=1e-3)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("offset_deviation", "is_warm"), [(14, True), (3, False), (7, False)])
def test_rare_events_with_an_offset(offset_deviation, is_warm, seed):
    problem = generate_rare_events(seed, offset_deviation)
    model = lk.LogisticRegression(warm_start=True)
    if is_warm:
        model.fit(problem.X, np.random.default_rng(seed).integers(2, size=1000))
    assert_certified(problem, fit_model(problem, model=model.set_params(C=problem.C)))


def generate_rare_dummies(seed):
    """Return a problem with four dummies, each on six rows that include both classes."""
    rng = np.random.default_rng(seed)
    X = np.zeros((3000, 5))
    offset = 7 * rng.normal(size=3000)
    X[:, 0] = rng.normal(size=3000)
    y = (X[:, 0] + offset + rng.logistic(size=3000) > 0).astype(int)
    for column in range(1, 5):
        X[6 * column : 6 * column + 6, column] = 1
        y[6 * column : 6 * column + 2] = 0, 1
    return FitProblem(X, y, offset=offset, C=np.inf)


@pytest.mark.parametrize("seed", range(60))
def test_rare_dummies_with_an_offset(seed):
    problem = generate_rare_dummies(seed)
    assert_certified(problem, fit_model(problem))


def test_a_step_stops_where_its_rows_keep_some_curvature():
    X, y = np.array([[1.0], [1], [0], [0]]), np.array([0, 1, 0, 1])
    problem = FitInputs(lk.LogisticRegression(), X, y, None, None).create_problem(np.inf, 0)
    point = np.zeros(2)
    hessian = LossHessian(problem, point)
    assert limit_step_length(hessian, point, np.array([170.0, 0])) == MAX_MARGIN_CHANGE / 170
    assert limit_step_length(hessian, point, np.array([3.0, 0])) > 1


def test_the_divergence_of_two_classes_matches_its_definition():
    reference = generate_problem(2)
    data = reference.X, reference.y, reference.sample_weight, reference.offset
    problem = FitInputs(lk.LogisticRegression(), *data).create_problem(1, 0)
    point, anchor, direction, step = 0.02 * np.random.default_rng(0).normal(size=(4, 7))
    divergence = LossHessian(problem, anchor).measure_divergence(point, direction, step, 0.99)[0]

    def predict(parameters):
        return special.expit(reference.design @ parameters + reference.offset)

    q = predict(point) + predict(anchor) * (1 - predict(anchor)) * (reference.design @ direction)
    q = reference.y + 0.99 * (q - reference.y)
    p = predict(point + step)
    expected = reference.sample_weight @ (special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p))
    assert expected <= divergence <= 1.05 * expected


@pytest.mark.parametrize("options", [{"l1_ratio": 1}, {"bounds": (-9, 9)}, {}], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_a_difference_in_the_thirteenth_digit_is_resolved(seed, options):
    rng = np.random.default_rng(seed)
    difference = np.round(8 * rng.normal(size=500)) / 8
    y = (difference + rng.logistic(size=500) > 0).astype(int)
    start = np.round(1e13 * rng.normal(size=500))
    problem = FitProblem(np.column_stack([start, start + difference]), y, **options)
    model = fit_model(problem)
    assert measure_gap(problem, model.coef_, model.intercept_) <= 1e-6
