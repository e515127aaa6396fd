"""Stacks of models, many classes, minibatches, and the functions' `offset` argument."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.double_double import as_double_double
from support.helpers import (
    LAYOUTS,
    SUM_TOLERANCE,
    assert_matches_reference,
    assert_within,
    compute_reference,
    generate_arrays,
)

import logit_kernels as lk


def create_objective(X, y, weights, classes, offset, **options):
    arguments = {"sample_weight": weights, "n_classes": classes, "offset": offset}
    return lk.Objective(X, y, fit_intercept=True, l2=0.3, **arguments, **options)


def generate_data(row_count, column_count, classes, dtype="float64", density=0.3):
    X, y, w, _, weights = generate_arrays(row_count, column_count, classes, dtype, density)
    return X, y, weights, np.random.default_rng(0).normal(size=(row_count, *w.shape[:-1]))


def generate_stack(objective, model_count, dtype="float64"):
    return (np.random.default_rng(1).normal(size=(model_count, objective.n_parameters)) / 4).astype(
        dtype
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("classes", "model_count"), [(None, 1), (None, 3), (None, 29), (3, 1), (3, 7)]
)
def test_a_stack_equals_its_models(backend, dtype, layout, classes, model_count):
    X, y, weights, offset = generate_data(21 if backend == "python" else 531, 19, classes, dtype)
    objective = create_objective(LAYOUTS[layout](X), y, weights, classes, offset, backend=backend)
    stack = generate_stack(objective, model_count, dtype)
    tolerance = 10 * SUM_TOLERANCE[dtype]
    losses, gradients = map(np.array, zip(*map(objective.loss_and_gradient, stack), strict=True))
    actual = (
        *objective.loss_and_gradient(stack),
        objective.loss(stack),
        objective.gradient(np.asfortranarray(stack)),
    )
    for result, expected in zip(actual, [losses, gradients] * 2, strict=True):
        assert_allclose(result, expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("layout", ["C", "F", "packed"])
@pytest.mark.parametrize(
    ("shape", "classes"), [((9, 1), 12), ((300, 131), 13), ((70, 300), 100), ((1500, 37), 16)]
)
def test_many_classes(compiled, dtype, layout, shape, classes):
    X, y, w, b, weights = generate_arrays(*shape, classes, dtype)
    assert_matches_reference(compiled, X, y, w, b, weights, (LAYOUTS[layout](X), y, w, weights))


@pytest.mark.parametrize("row_count", [128, 1000, 300_000])
@pytest.mark.parametrize("eps_multiple", [0.49, 0.52 / 16, 1 / 3, None])
def test_a_stack_keeps_the_accuracy_of_sums_in_cython(dtype, row_count, eps_multiple):
    """After a first term of 1, the terms are all 0.1, or all small enough to be rounded away."""
    X = np.full(
        (row_count, 3), 0.1 if eps_multiple is None else eps_multiple * np.finfo(dtype).eps, dtype
    )
    X[0] = 1
    actual = lk.Objective(X, np.zeros(row_count), reduction="sum").gradient(
        np.zeros((14, 3), dtype)
    )
    exact = np.tile(as_double_double(X).sum(axis=0).high / 2, (14, 1))
    assert_within(actual, exact, SUM_TOLERANCE[dtype] * exact)


def test_a_nan_affects_only_its_own_model(backend):
    X, y, *_ = generate_arrays(20, 3)
    stack = np.zeros((13, 3))
    stack[4, 1] = np.nan
    losses, gradients = lk.Objective(X, y, backend=backend).loss_and_gradient(stack)
    assert np.isnan(losses).nonzero()[0].tolist() == [4]
    assert np.isnan(gradients).any(axis=1).nonzero()[0].tolist() == [4]


def test_an_empty_stack():
    losses, gradients = lk.Objective(*generate_arrays(5, 3)[:2]).loss_and_gradient(np.zeros((0, 3)))
    assert (losses.shape, gradients.shape) == ((0,), (0, 3))


BATCHES = [
    np.array([5, 5, 0, 89, 5]),
    [-1, 3],
    np.arange(90, dtype="u1")[::-3],
    slice(10, 50),
    np.arange(90) % 3 == 0,
    np.arange(3000) % 7,
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("classes", [None, 3])
def test_a_minibatch_equals_an_objective_on_its_rows(backend, dtype, layout, classes):
    X, y, weights, offset = generate_data(90, 11, classes, dtype)
    objective = create_objective(
        LAYOUTS[layout](X), y.astype("i2"), weights, classes, offset, backend=backend
    )
    stack = generate_stack(objective, 13, dtype)
    tolerance = 10 * SUM_TOLERANCE[dtype]
    batches = BATCHES[:1] if backend == "python" else BATCHES
    for rows in batches:
        batch_objective = create_objective(X[rows], y[rows], weights[rows], classes, offset[rows])
        for theta in (stack[0], stack):
            actual = objective.loss_and_gradient(theta, rows=rows)
            actual += objective.loss(theta, rows=rows), objective.gradient(theta, rows=rows)
            for result, expected in zip(
                actual, batch_objective.loss_and_gradient(theta) * 2, strict=True
            ):
                assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("layout", ["C", "csr"])
def test_a_batch_that_threads_share_in_cython(layout):
    X, y, w, *_ = generate_arrays(500, 40, density=0.5)
    rows = np.random.default_rng(0).integers(500, size=100_000)
    exact = compute_reference(X, y, w, sample_weight=np.bincount(rows))
    actual = lk.Objective(LAYOUTS[layout](X), y, reduction="sum").gradient(w, rows=rows)
    assert_within(actual, exact.gradient, 1e-13 * exact.gradient_size)


def test_stacks_minibatches_and_offsets_on_dask():
    X, y, weights, offset = generate_data(90, 4, 3)
    lazy_matrix = pytest.importorskip("dask.array").from_array(X, (25, 4))
    objective = create_objective(lazy_matrix, y, weights, 3, offset)
    reference = create_objective(X, y, weights, 3, offset)
    for rows in (None, [80, 30, 80]):
        assert_allclose(
            objective.gradient(generate_stack(objective, 2), rows=rows),
            reference.gradient(generate_stack(objective, 2), rows=rows),
        )
    assert_allclose(lk.score(lazy_matrix, X[:3], offset=offset), lk.score(X, X[:3], offset=offset))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.array([0, 10]), "X has 10 rows"),
        ([-11], "X has 10 rows"),
        (np.array([2**64 - 1], "u8"), "X has 10 rows"),
        ([0.5], "integers or booleans"),
        ([[0]], "flat"),
        (3, "flat"),
        ([True], "mask"),
        ([], "empty"),
        ([0], "all zero"),
    ],
)
def test_invalid_rows_raise(rows, message):
    objective = lk.Objective(*generate_arrays(10, 2)[:2], sample_weight=np.arange(10))
    with pytest.raises((TypeError, ValueError), match=message):
        objective.loss([0, 0], rows=rows)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("classes", [None, 3])
def test_the_functions_take_an_offset(backend, layout, classes):
    X, y, w, *_ = generate_arrays(37, 5, classes)
    offset = generate_data(37, 5, classes)[3]
    exact = compute_reference(X, y, w, offset=offset)
    matrix = LAYOUTS[layout](X)
    options = {"offset": offset, "backend": backend}
    assert_within(lk.score(matrix, w, **options), exact.p, 1e-14)
    assert_within(lk.score(X[4], w, offset=offset[4], backend=backend), exact.p[4], 1e-14)
    assert_within(lk.log_loss(matrix, y, w, reduction="none", **options), exact.losses, 1e-13)
    assert_within(lk.gradient(matrix, y, w, **options) * 37, exact.gradient, 1e-13)
    assert_within(lk.loss_and_gradient(matrix, y, w, **options)[0] * 37, exact.loss, 1e-12)
    with pytest.raises(ValueError, match="offset must have"):
        lk.score(matrix, w, offset=offset[1:])
