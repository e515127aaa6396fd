"""Nearly dependent columns: the fit reaches the optimum wherever float64 data determines it."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.metrics import roc_auc_score
from support.basis_changes import (
    compute_model_objective,
    compute_reference_optimum,
    measure_l1_gap,
    measure_l2_gap,
)
from support.helpers import LAYOUTS
from support.unscaled_data import (
    generate_amounts,
    generate_serial_numbers,
    generate_timestamps,
    generate_years,
    to_dask_array,
)

import logit_kernels as lk


@pytest.mark.parametrize("convert", [*LAYOUTS.values(), to_dask_array], ids=[*LAYOUTS, "dask"])
@pytest.mark.parametrize(
    ("generate_data", "options"),
    [
        (generate_timestamps, {}),
        (generate_amounts, {}),
        (generate_years, {"C": np.inf}),
        (generate_serial_numbers, {"C": np.inf, "fit_intercept": False}),
    ],
)
def test_unscaled_columns_reach_the_optimum(generate_data, options, convert):
    X, y = generate_data()
    model = lk.LogisticRegression(**options).fit(convert(X), y)
    assert compute_model_objective(model, X, y) == pytest.approx(
        compute_reference_optimum(X, y, **options), rel=1e-9
    )


def test_timestamps_have_the_known_optimum():
    X, y = generate_timestamps()
    model = lk.LogisticRegression().fit(X, y)
    assert compute_model_objective(model, X, y) == pytest.approx(2789, abs=1)
    assert roc_auc_score(y, model.decision_function(X)) == pytest.approx(0.77, abs=0.01)
    search = lk.LogisticRegressionCV(Cs=3).fit(X, y)
    assert roc_auc_score(y, search.decision_function(X)) == pytest.approx(0.77, abs=0.01)


@pytest.mark.parametrize("seed", [*range(40), 308, 1067])
def test_l2_fit_is_optimal_after_a_change_of_basis(seed):
    assert abs(measure_l2_gap(seed)) <= 1e-6


@pytest.mark.parametrize("seed", [*range(30), 155, 225, 280, 511, 550, 858, 943, 1345, 1369])
def test_l1_fit_is_optimal_after_a_change_of_basis(seed):
    assert abs(measure_l1_gap(seed)) <= 1e-6


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("mean_duration", [50, 600])
def test_l1_on_timestamps_beside_many_levels(mean_duration, class_count):
    """The reference is a fit in the basis (start, duration), where duration costs twice."""
    X, y = generate_timestamps(mean_duration)
    rng = np.random.default_rng(1)
    y = np.where(rng.random(5000) < 0.8, y, rng.integers(class_count, size=5000))
    other_columns = sparse.csr_array(
        (np.ones(5000), (np.arange(5000), rng.integers(7000, size=5000)))
    )
    original_X, decorrelated_X = (
        sparse.hstack([columns, other_columns], "csr") for columns in (X, X @ [[1, -1], [0, 1]])
    )
    factors = np.r_[1, 2, np.ones(other_columns.shape[1])]
    expected = lk.LogisticRegression(l1_ratio=1, tol=1e-10, penalty_factor=factors).fit(
        decorrelated_X, y
    )
    expected.coef_[:, 0] -= expected.coef_[:, 1]
    model = lk.LogisticRegression(l1_ratio=1).fit(original_X, y)
    assert compute_model_objective(model, original_X, y) <= compute_model_objective(
        expected, original_X, y
    ) * (1 + 1e-6)


@pytest.mark.parametrize("duration_scale", [1, 1e-4])
@pytest.mark.parametrize(
    ("column_kind", "class_count", "C"),
    [
        *(("one-hot", class_count, 1) for class_count in (2, 3)),
        *(("dense", class_count, C) for class_count, C in [(2, 1), (2, np.inf), (4, np.inf)]),
        ("wide", 2, 1),
    ],
)
def test_timestamps_among_too_many_columns_for_a_full_hessian(
    column_kind, class_count, C, duration_scale
):
    """The reference is a fit in the basis (start, duration), which changes the penalty little."""
    row_count = 300 if column_kind == "wide" else 5000
    X, y = generate_timestamps(2e5, row_count)
    rng = np.random.default_rng(1)
    X[:, 1] = X[:, 0] + (X[:, 1] - X[:, 0]) * duration_scale
    y = np.where(rng.random(row_count) < 0.5, y, rng.integers(class_count, size=row_count))
    if column_kind == "one-hot":
        levels = rng.integers(7000, size=row_count)
        other_columns = sparse.csr_array(
            (np.ones(row_count), (np.arange(row_count), levels)), (row_count, 7000)
        )
    else:
        other_columns = rng.normal(size=(row_count, 250 if column_kind == "dense" else 900))
    stack_columns = (
        (lambda parts: sparse.hstack(parts, "csr")) if column_kind == "one-hot" else np.hstack
    )
    original_X, decorrelated_X = (
        stack_columns([X, other_columns]),
        stack_columns([X @ [[1, -1], [0, 1]], other_columns]),
    )
    expected = lk.LogisticRegression(C=C, tol=1e-10).fit(decorrelated_X, y)
    expected.coef_[:, 0] -= expected.coef_[:, 1]
    model = lk.LogisticRegression(C=C).fit(original_X, y)
    assert compute_model_objective(model, original_X, y) <= compute_model_objective(
        expected, original_X, y
    ) * (1 + 1e-6)


@pytest.mark.parametrize("layout", ["C", "csr"])
@pytest.mark.parametrize("C", [1, np.inf])
def test_duplicate_columns_get_equal_coefficients(C, layout):
    X, y = generate_timestamps()
    large_column = 1e9 * np.random.default_rng(1).normal(size=(len(y), 1))
    X = np.hstack([X, large_column, X, large_column])
    model = lk.LogisticRegression(C=C).fit(LAYOUTS[layout](X), y)
    assert compute_model_objective(model, X, y) == pytest.approx(
        compute_reference_optimum(X, y, C), rel=1e-9
    )
    assert_allclose(model.coef_[0, :3], model.coef_[0, 3:], rtol=1e-6)


def test_a_start_without_curvature_still_reaches_the_optimum():
    """At this start, the first column's rows are so misclassified that their curvature is 0."""
    X = np.zeros((20_000, 2))
    y = np.arange(20_000) % 2
    X[:4, 0] = 1
    X[:, 1] = np.sin(np.arange(20_000)) + y
    model = lk.LogisticRegression(C=np.inf, warm_start=True).fit(X, y)
    model.coef_[0, 0] = 800
    assert compute_model_objective(model.fit(X, y), X, y) == pytest.approx(
        compute_reference_optimum(X, y, np.inf), rel=1e-9
    )


@pytest.mark.parametrize("magnitude", [1e9, -1e9, 1e13])
@pytest.mark.parametrize("seed", range(12))
def test_an_outlier_is_not_separation(seed, magnitude):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(1000, 3))
    y = X[:, 1] + 0.3 * X[:, 0] * (seed % 2) + rng.logistic(size=1000) > 0
    X[0, 0] = magnitude
    model = lk.LogisticRegression(C=np.inf).fit(X, y)
    # An outlier that agrees with the other rows has no loss. Otherwise it forces a 0 coefficient.
    without_outlier = lk.LogisticRegression(C=np.inf).fit(X[1:], y[1:])
    is_consistent = without_outlier.predict(X[:1]) == y[0]
    expected = compute_reference_optimum(X[1:] if is_consistent else X[1:, 1:], y[1:], np.inf)
    assert compute_model_objective(model, X, y) == pytest.approx(expected, rel=1e-7)


def test_an_ill_conditioned_fit_does_not_copy_X():
    X, y = generate_timestamps(row_count=400_000)
    X = np.hstack([X, np.random.default_rng(1).random((len(y), 18))])
    tracemalloc.start()
    try:
        model = lk.LogisticRegression().fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 4
    assert model.coef_[0, 1] == pytest.approx(1.5 / 200, rel=0.02)


@pytest.mark.parametrize("weight_scale", [1e-12, 1e12])
def test_l1_does_not_depend_on_the_unit_of_the_weights(weight_scale):
    assert abs(measure_l1_gap(280, weight_scale)) <= 1e-6
