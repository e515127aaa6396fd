"""logistic_path, and L1 fits on the kinds of data that are hard for coordinate descent."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import load_breast_cancer
from support.basis_changes import compute_model_objective, measure_path_gap
from support.helpers import LAYOUTS, generate_arrays
from support.unscaled_data import to_dask_array
from threadpoolctl import threadpool_limits

import logit_kernels as lk
from logit_bench import cases, data
from logit_kernels.solvers import interior_point_step, screening
from logit_kernels.solvers import path as path_module
from logit_kernels.solvers.l1 import descent


def generate_data(row_count, column_count, **traits):
    inputs = data.generate_inputs(cases.Case("fit", row_count, column_count, **traits))
    return inputs.X, inputs.y


def generate_text_data(row_count, column_count, entries_per_row, class_count=2):
    traits = {"layout": "csr", "source": "text", "entries": entries_per_row, "classes": class_count}
    return generate_data(row_count, column_count, **traits)


def compute_gap_bound(model, X, y):
    """Bound the relative gap of `model` by weak duality.

    The dual point comes from the residuals of a refit with tol=0, which overwrites `model`.
    """
    objective = compute_model_objective(model, X, y)
    l1_ratio = model.l1_ratio
    model.set_params(tol=0, warm_start=True).fit(X, y).fit(X, y)
    is_label = y[:, None] == model.classes_
    residuals = model.predict_proba(X) - is_label
    scaled_slopes = abs(X.T @ residuals)[:, -len(model.coef_) :] * model.C
    assert abs(residuals.sum(axis=0)).max() < 1e-6
    if l1_ratio == 1:
        residuals = residuals / max(1, scaled_slopes.max())
        conjugate = 0
    else:
        excess = np.maximum(scaled_slopes - l1_ratio, 0)
        conjugate = np.square(excess).sum() / (2 * model.C * (1 - l1_ratio))
    probabilities = np.maximum(is_label + residuals, 1e-300)
    dual_objective = -(probabilities * np.log(probabilities)).sum() - conjugate
    return objective / dual_objective - 1


def assert_optimal(path, X, y, l1_ratio, indices):
    for index in indices:
        model = lk.LogisticRegression(C=path.Cs[index], l1_ratio=l1_ratio)
        model.coef_ = path.coef[index]
        model.intercept_ = path.intercept[index]
        assert compute_gap_bound(model, X, y) <= 1e-6


def record_results(monkeypatch, owner, name):
    """Wrap the callable `owner.name`, and return the list to which it appends each result."""
    results = []
    function = getattr(owner, name)

    def call_and_record(*arguments):
        results.append(function(*arguments))
        return results[-1]

    monkeypatch.setattr(owner, name, call_and_record)
    return results


@pytest.mark.parametrize("l1_ratio", [1, 0.5])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("layout", [*LAYOUTS, "dask"])
def test_an_integer_Cs_starts_where_the_first_coefficient_leaves_zero(
    layout, class_count, l1_ratio
):
    X, y = generate_data(300, 12, classes=class_count)
    path = lk.logistic_path((LAYOUTS | {"dask": to_dask_array})[layout](X), y, 4, l1_ratio)
    assert path.coef.shape == (4, 1 if class_count == 2 else 3, 12)
    assert path.intercept.shape == path.coef.shape[:2]
    assert not path.coef[0].any()
    assert lk.LogisticRegression(C=1.001 * path.Cs[0], l1_ratio=l1_ratio).fit(X, y).coef_.any()
    assert_optimal(path, X, y, l1_ratio, range(4))


@pytest.mark.parametrize(
    "generate_problem",
    [
        lambda: generate_data(150, 8000),
        lambda: generate_data(200, 3000, classes=3),
        lambda: generate_data(12_000, 90, source="correlated"),
        lambda: generate_text_data(5000, 9000, 25),
    ],
)
def test_long_paths_are_screened_and_optimal(generate_problem, monkeypatch):
    X, y = generate_problem()
    extended_segments = record_results(monkeypatch, screening.Screen, "extend_fits")
    assert_optimal(lk.logistic_path(X, y), X, y, 1, [1, 11, 23, 50, 83, 99])
    assert extended_segments


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"l1_ratio": 1},
        {"l1_ratio": 0},
        {"l1_ratio": 0.5, "fit_intercept": False},
        {"l1_ratio": 1, "bounds": (-0.1, 0.3), "penalty_factor": np.arange(8) % 3},
    ],
    ids=["l1", "l2", "elastic", "bounded"],
)
def test_batched_fits_equal_single_fits(options, class_count, convert, monkeypatch):
    X, y = generate_data(400, 8, classes=class_count)
    batches = record_results(monkeypatch, path_module, "solve_batch")
    shifts = np.zeros(8)
    if options.get("fit_intercept", True):
        shifts[1] = 1e4
    X = convert(X + shifts)
    offset = np.sin(np.arange(400 * class_count)).reshape(400, -1)
    row_data = {
        "sample_weight": np.arange(400) % 3,
        "offset": offset[:, 0] if class_count == 2 else offset,
    }
    path = lk.logistic_path(X, y, np.geomspace(0.02, 0.2, 60), **row_data, **options)
    assert sum(map(len, batches)) > 40
    for index in range(0, 60, 7):
        model = lk.LogisticRegression(C=path.Cs[index], **options).fit(X, y, **row_data)
        error = X @ (path.coef[index] - model.coef_).T + (path.intercept[index] - model.intercept_)
        if class_count > 2:
            error = error - error[:, :1]  # A common shift of the scores changes no probability.
        assert_allclose(error, 0, atol=1e-6)


@pytest.mark.parametrize("class_count", [4, 6])
def test_an_even_class_count_has_a_unique_sparse_solution(class_count):
    X, y = generate_data(1000, 10, classes=class_count)
    path = lk.logistic_path(X, y)
    model = lk.LogisticRegression(C=path.Cs[-1], l1_ratio=1).fit(X, y)
    assert_allclose(model.coef_, path.coef[-1], atol=1e-6)
    assert (path.coef == 0).any(axis=1).all()
    assert compute_gap_bound(model, X, y) <= 1e-6


@pytest.mark.parametrize("seed", range(12))
def test_a_path_does_not_depend_on_the_basis(seed):
    assert abs(measure_path_gap(seed)) <= 1e-6


@pytest.mark.parametrize("class_count", [2, 4])
def test_dummies_that_are_all_kept_need_no_interior_point_step(class_count, monkeypatch):
    X, y = generate_data(3000, 20, classes=class_count)
    interior_point_solvers = record_results(monkeypatch, interior_point_step, "InteriorPointSolver")
    X = np.column_stack([X[:, 5:], X[:, :5] > 0, X[:, :5] <= 0])
    path = lk.logistic_path(X, y)
    assert not interior_point_solvers
    assert_optimal(path, X, y, 1, [20, 60, 99])


def test_a_long_list_of_infinite_Cs_gives_the_unpenalised_fit():
    X, y = generate_data(300, 5)
    coef = lk.LogisticRegression(C=np.inf).fit(X, y).coef_
    assert_allclose(lk.logistic_path(X, y, [np.inf] * 20).coef[-1], coef, atol=1e-9)


def test_a_list_of_Cs_keeps_its_order_and_the_estimator_options(capsys):
    X, y = load_breast_cancer(return_X_y=True)
    row_data = {"sample_weight": np.arange(569) % 3, "offset": np.sin(np.arange(569))}
    options = {"class_weight": "balanced", "penalty_factor": np.arange(30) % 4, "bounds": (-9, 2)}
    path = lk.logistic_path(X, y, [1, 0.01, 10], 0.7, verbose=1, **row_data, **options)
    assert len(capsys.readouterr().out.splitlines()) == 3
    for C, coef in zip([1, 0.01, 10], path.coef, strict=True):
        model = lk.LogisticRegression(C=C, l1_ratio=0.7, **options).fit(X, y, **row_data)
        assert_allclose(coef, model.coef_, atol=1e-5)


def test_an_integer_Cs_accounts_for_unpenalised_columns_and_an_offset():
    X, y, *_ = generate_arrays(200, 5)
    offset = X[:, 1] ** 2
    factors = [0, 1, 2, 1, 1]
    path = lk.logistic_path(X, y, 3, offset=offset, penalty_factor=factors)
    assert np.flatnonzero(path.coef[0]).tolist() == [0]
    model = lk.LogisticRegression("l1", C=1.001 * path.Cs[0], penalty_factor=factors)
    assert np.count_nonzero(model.fit(X, y, offset=offset).coef_) == 2


@pytest.mark.parametrize(
    "invalid_option", [{"Cs": 0}, {"Cs": [1, -1]}, {"l1_ratio": 2}, {"tol": -1}]
)
def test_the_error_names_an_invalid_option(invalid_option):
    with pytest.raises(
        ValueError, match=f"'{next(iter(invalid_option))}' parameter of logistic_path"
    ):
        lk.logistic_path(np.eye(2), [0, 1], **invalid_option)


@pytest.mark.parametrize("C", [1, 10, 100])
@pytest.mark.parametrize(
    "generate_problem",
    [
        lambda: generate_text_data(1200, 4000, 8),
        lambda: generate_text_data(600, 2000, 20, class_count=5),
        lambda: (
            generate_text_data(500, 2500, 6)[0].toarray(),
            generate_text_data(500, 2500, 6)[1],
        ),
        lambda: generate_data(20_000, 400, layout="csr", source="one_hot", entries=6),
    ],
    ids=["rare words", "topics", "in an array", "one-hot"],
)
def test_an_l1_fit_on_sparse_data_is_optimal(generate_problem, C):
    X, y = generate_problem()
    assert compute_gap_bound(lk.LogisticRegression(C=C, l1_ratio=1).fit(X, y), X, y) <= 1e-6


def split_entries(X):
    """Return `X` with each entry stored as two halves, in random order within its row."""
    rows = X.tocoo().row.repeat(2)
    order = np.lexsort([np.random.default_rng(0).random(len(rows)), rows])
    parts = (X.data / 2).repeat(2)[order], X.indices.repeat(2)[order].astype(np.int64)
    return sparse.csr_array((*parts, 2 * X.indptr.astype(np.int64)), X.shape)


@pytest.mark.parametrize("class_count", [2, 3])
def test_descent_sums_repeated_entries(class_count):
    X, y = generate_text_data(600, 2000, 10, class_count)
    model = lk.LogisticRegression(C=10, l1_ratio=1).fit(split_entries(X), y)
    assert compute_gap_bound(model, X, y) <= 1e-6


@pytest.mark.parametrize(("column_scale", "weight"), [(1e-40, 1), (1e40, 1), (1, 1e-80), (1, 1e80)])
def test_descent_is_not_limited_to_the_range_of_float32(column_scale, weight):
    X, y = generate_text_data(1200, 4000, 8)
    model = lk.LogisticRegression(C=3 / column_scale / weight, l1_ratio=1)
    model.fit(X * column_scale, y, np.full(1200, weight))
    model.set_params(C=3)
    model.coef_ *= column_scale
    assert compute_gap_bound(model, X, y) <= 1e-6


def test_descent_on_a_mostly_empty_array_with_a_nearly_constant_column():
    X, y = generate_text_data(600, 2500, 6)
    X = np.column_stack([X.toarray(), np.where((np.arange(600) % 18 == 5) & (y > 0), 0, 3)])
    model = lk.LogisticRegression(C=10, l1_ratio=1).fit(X, y)
    assert model.n_iter_[0] < 20
    assert compute_gap_bound(model, X, y) <= 1e-6


def test_levels_are_swept_together_on_any_number_of_threads(monkeypatch):
    X, y = generate_data(20_000, 1200, layout="csr", source="one_hot", entries=4)
    X = sparse.hstack([X, generate_text_data(20_000, 300, 2)[0]], "csr")
    grouped_models = record_results(monkeypatch, descent, "GroupedColumns")
    model = lk.LogisticRegression(C=10, l1_ratio=1)
    with threadpool_limits(1):
        serial_coef = model.fit(X, y).coef_
    assert_allclose(X @ model.fit(X, y).coef_.T, X @ serial_coef.T, atol=1e-3)
    assert grouped_models
    assert compute_gap_bound(model, X, y) <= 1e-6


def test_unpenalised_levels_do_not_drift(monkeypatch):
    X, y = generate_data(60_000, 1000, layout="csr", source="one_hot", entries=3)
    y = np.random.default_rng(0).random(len(y)) < 0.5
    grouped_models = record_results(monkeypatch, descent, "GroupedColumns")
    model = lk.LogisticRegression(C=np.inf, bounds=(None, np.r_[1e-3, [np.inf] * 999])).fit(X, y)
    unbounded = lk.LogisticRegression(C=np.inf).fit(X, y)
    assert grouped_models
    assert abs(model.coef_).max() < 10
    assert compute_model_objective(model, X, y) == pytest.approx(
        compute_model_objective(unbounded, X, y), rel=1e-6
    )


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_empty_columns_change_nothing(l1_ratio):
    X, y = generate_text_data(500, 700, 10, class_count=3)
    column_indices = np.arange(700) * 1000
    hashed = sparse.csr_array((X.data, column_indices[X.indices], X.indptr), (500, 2**20))
    wide, narrow = (
        lk.LogisticRegression(l1_ratio=l1_ratio).fit(matrix, y) for matrix in (hashed, X)
    )
    assert compute_model_objective(wide, hashed, y) == pytest.approx(
        compute_model_objective(narrow, X, y), rel=1e-6
    )
    assert np.count_nonzero(wide.coef_) == np.count_nonzero(wide.coef_[:, column_indices])
