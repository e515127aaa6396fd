"""Separation is reported exactly when a linear program finds it."""

import warnings

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from support.solver_reference import FitProblem, compute_objective, compute_optimum, is_separated

import logit_kernels as lk
from logit_kernels.solvers import margin_program
from logit_kernels.solvers.margin_program import find_separating_combination


def fit_and_check_warning(problem):
    """Return the model and whether it warned of separation. Any other warning fails the test."""
    model = lk.LogisticRegression(**problem.estimator_options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(problem.X, problem.y, problem.sample_weight, problem.offset)
    assert all(str(warning.message).startswith("Perfect separation") for warning in caught)
    return model, bool(caught)


def generate_borderline_problem(seed):
    """Return a problem with so few rows that it is separated for about half of the seeds."""
    rng = np.random.default_rng(seed)
    class_count = rng.choice([2, 2, 3])
    row_count = int(rng.integers(4, 16) * class_count)
    X = np.column_stack([rng.normal(size=(row_count, 2)), rng.random((row_count, 3)) < 0.25])
    scores = X @ rng.normal(size=(5, class_count))
    y = (scores + 2 * rng.gumbel(size=scores.shape)).argmax(axis=1)
    y[:class_count] = np.arange(class_count)
    offset = rng.choice([0, 3, 14]) * rng.normal(size=len(y) if class_count == 2 else scores.shape)
    options = [
        {"C": np.inf},
        {"C": np.inf, "fit_intercept": False},
        {"C": np.inf, "bounds": (np.array([0, -np.inf, 0, -np.inf, 0]), None)},
        {"penalty_factor": np.array([1.0, 0, 0, 1, 0])},
        {"penalty_factor": np.array([0, 1.0, 0, 0, 1]), "l1_ratio": 1},
    ][seed % 5]
    return FitProblem(X, y, offset=offset, **options)


def test_the_warning_agrees_with_a_linear_program():
    warning_flags = []
    for seed in range(200):
        problem = generate_borderline_problem(seed)
        warning_flags.append(fit_and_check_warning(problem)[1])
        assert warning_flags[-1] == is_separated(problem), f"seed {seed}"
    assert 0.25 < np.mean(warning_flags) < 0.75


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("offset_deviation", [3, 7])
def test_a_dummy_of_one_row_separates_despite_an_offset(offset_deviation, seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=200), np.arange(200) == 0])
    offset = offset_deviation * rng.normal(size=200)
    y = (X[:, 0] + offset + rng.logistic(size=200) > 0).astype(int)
    with pytest.warns(ConvergenceWarning, match="column 'x1' separates"):
        model = lk.LogisticRegression(C=np.inf).fit(X, y, offset=offset)
    summary = model.summary(X, y, offset=offset)
    assert summary.separating == ["x1"]
    assert summary.coef[-1] == np.inf * (2 * y[0] - 1)
    assert (summary.std_error[:2] < 1).all()
    infimum = compute_optimum(FitProblem(X[1:, :1], y[1:], offset=offset[1:], C=np.inf))
    problem = FitProblem(X, y, offset=offset, C=np.inf)
    gap = 1 - infimum / compute_objective(problem, model.coef_, model.intercept_)
    assert gap - 1e-12 <= model.dual_gap_ <= 1e-6


@pytest.mark.parametrize("scale", [1, 1e3, 1e6, 1e9])
@pytest.mark.parametrize("class_count", [2, 3])
def test_a_default_fit_on_unscaled_wide_data_is_silent(class_count, scale):
    rng = np.random.default_rng(0)
    problem = FitProblem(scale * rng.lognormal(size=(40, 120)), np.arange(40) % class_count)
    model, has_warned = fit_and_check_warning(problem)
    assert not has_warned
    assert model.dual_gap_ <= 1e-6
    objective = compute_objective(problem, model.coef_, model.intercept_)
    assert objective <= compute_optimum(problem, (model.coef_, model.intercept_)) * (1 + 1e-6)


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize(("shape", "expected"), [((40, 120), True), ((400, 3), False)])
def test_a_negligible_penalty_counts_as_none(shape, expected, l1_ratio):
    X = np.random.default_rng(0).normal(size=shape)
    problem = FitProblem(X, np.arange(len(X)) % 2, C=1e16, l1_ratio=l1_ratio)
    assert fit_and_check_warning(problem)[1] == expected


def test_a_class_without_weight_does_not_separate_the_columns():
    X = np.random.default_rng(0).normal(size=(300, 3))
    y = np.arange(300) % 3
    assert not fit_and_check_warning(FitProblem(X, y, (y > 0) * 1.0, C=np.inf))[1]


def test_a_separating_column_is_found_among_too_many_for_a_factor():
    levels = np.arange(6500).repeat(2)
    X = sparse.csr_array((np.ones(len(levels)), (np.arange(len(levels)), levels)))
    y = (np.arange(len(levels)) % 2 == 0) | (levels == 77)
    with pytest.warns(ConvergenceWarning, match="column 'x77' separates"):
        lk.LogisticRegression(C=np.inf).fit(X, y)


def test_the_linear_program_separates_every_margin_that_it_can():
    margins = np.array([[1.0, 0, 0], [-1, 0, 0], [1, 1e-3, 0], [0, 1, -1], [0, 0, 1]])
    combination = find_separating_combination(margins, np.empty((0, 3)))
    assert (margins @ combination > 1e-9).tolist() == [False, False, True, True, True]
    assert find_separating_combination(margins, np.array([[0, -1.0, 0]])) is None


@pytest.mark.parametrize("C", [1, np.inf])
@pytest.mark.parametrize("size", [50, 100, 800])
def test_an_offset_that_predicts_every_label_is_not_separation(size, C):
    X = np.random.default_rng(0).normal(size=(100, 3))
    y = np.arange(100) % 2
    model, has_warned = fit_and_check_warning(FitProblem(X, y, offset=size * (2.0 * y - 1), C=C))
    assert not has_warned
    assert model.dual_gap_ <= 1e-6


@pytest.mark.parametrize("tied_count", [0, 40])
def test_the_presolve_of_a_large_program_finds_the_same_margins(tied_count, monkeypatch):
    rng = np.random.default_rng(0)
    separable = rng.normal(size=(300, 20))
    tied = rng.normal(size=(tied_count, 20))
    separable[:, 0] = abs(separable[:, 0]) + 0.01
    tied[:, :15] = 0
    margins = np.vstack([separable, tied]) @ rng.normal(size=(20, 20))
    for entry_count in (0, np.inf):
        monkeypatch.setattr(margin_program, "PRESOLVE_ENTRIES", entry_count)
        values = margins @ find_separating_combination(margins, np.empty((0, 20)))
        assert (values[:300] > 1e-7).all()
        assert (abs(values[300:]) < 1e-7).all()


@pytest.mark.parametrize("separating_count", [0, 1])
@pytest.mark.parametrize("options", [{"C": np.inf}, {"C": 1e16}], ids=str)
def test_a_row_outside_the_sample_of_tall_aliased_data_can_separate(options, separating_count):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(60_000, 8)), np.eye(3)[rng.integers(3, size=60_000)]])
    y = X[:, 0] + rng.logistic(size=60_000) > 0
    X[:separating_count, -3:] = 0
    assert fit_and_check_warning(FitProblem(X, y, **options))[1] == bool(separating_count)
