"""Objective: its value, its derivatives, and its use by optimisers."""

import copy
import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from support import mutations
from support.double_double import as_double_double
from support.helpers import (
    BACKENDS,
    LAYOUTS,
    assert_within,
    compute_reference,
    generate_arrays,
    run_code,
)

import logit_kernels as lk

# A quarter of the rows are positive at x = 0, and three quarters at x = 1.
TWO_GROUP_X = np.repeat([[0.0], [1.0]], 4, axis=0)
TWO_GROUP_Y = np.array([0, 0, 0, 1, 0, 1, 1, 1])
TWO_GROUP_OPTIMUM = np.log([9, 1 / 3])


def generate_problem(row_count, column_count, class_count, has_all_terms=True, dtype="float64"):
    """Return X, y, theta and Objective's options, with or without all optional terms."""
    X, y, w, b, weights = generate_arrays(row_count, column_count, class_count, dtype, density=0.7)
    if not has_all_terms:
        return X, y, w.ravel(), {"n_classes": class_count}
    offset = np.random.default_rng(0).normal(size=(row_count, *b.shape)).astype(dtype)
    options = {"fit_intercept": True, "l2": 0.3, "sample_weight": weights, "offset": offset}
    theta = np.concatenate([w, b[..., None]], axis=-1).ravel()
    return X, y, theta, options | {"n_classes": class_count}


def compute_reference_objective(
    X, y, theta, n_classes, fit_intercept=False, l2=0, reduction="mean", **row_arguments
):
    """Return the objective's value and flat gradient in double-double precision."""
    theta = as_double_double(theta).reshape((n_classes, -1) if n_classes else -1)
    w, b = (theta[..., :-1], theta[..., -1]) if fit_intercept else (theta, None)
    sums = compute_reference(X, y, w, b, **row_arguments)
    scale = sums.weight if reduction == "mean" else 1
    gradient = sums.gradient / scale
    gradient[..., : X.shape[1]] += l2 * w
    return sums.loss / scale + l2 / 2 * (w.high**2).sum(), gradient.reshape(-1)


@cache
def compute_reference_hessp(shape, class_count, has_all_terms, dtype, seed):
    """Return a random v and the Hessian times v. All backends and layouts share the result."""
    X, y, theta, options = generate_problem(*shape, class_count, has_all_terms, dtype)
    v = np.random.default_rng(seed).normal(size=len(theta)).astype(dtype)
    forward_gradient, backward_gradient = (
        compute_reference_objective(X, y, theta + step * as_double_double(v), **options)[1]
        for step in (1e-7, -1e-7)
    )
    return v, (forward_gradient - backward_gradient).high / 2e-7


def compute_central_difference(function, theta, direction, step=1e-5):
    return (function(theta + step * direction) - function(theta - step * direction)) / (2 * step)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("class_count", [None, 2, 3])
@pytest.mark.parametrize(
    ("has_all_terms", "reduction"), [(False, "mean"), (True, "mean"), (True, "sum")]
)
def test_derivatives_match_finite_differences(
    backend, layout, class_count, has_all_terms, reduction
):
    X, y, theta, options = generate_problem(23, 3, class_count, has_all_terms)
    objective = lk.Objective(LAYOUTS[layout](X), y, reduction=reduction, backend=backend, **options)
    assert objective.n_parameters == len(theta)
    loss, gradient = compute_reference_objective(X, y, theta, reduction=reduction, **options)
    for actual in (
        (objective.loss(theta), objective.gradient(theta)),
        objective.loss_and_gradient(theta),
    ):
        assert type(actual[0]) is float
        assert_within(actual[0], loss, 1e-13 * loss)
        assert_within(actual[1], gradient, 1e-13 * abs(gradient.high).max())
    axes = np.eye(len(theta))
    hessian = objective.hessian(theta)
    assert_allclose(
        objective.gradient(theta),
        [compute_central_difference(objective.loss, theta, v) for v in axes],
        atol=1e-8,
    )
    assert_allclose(
        hessian, [compute_central_difference(objective.gradient, theta, v) for v in axes], atol=1e-8
    )
    assert_allclose(hessian, [objective.hessp(theta, v) for v in axes], atol=1e-13)
    assert_allclose(hessian, hessian.T, atol=1e-14)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("class_count", [None, 3])
def test_curvature_at_every_size(backend, dtype, layout, class_count):
    shapes = [(33, 5), (3, 1001)]
    if backend != "python":
        shapes += [(67, d) for d in (1, 2, 4, 7, 8, 15, 16, 17, 31, 33, 65, 999, 1000)]
        shapes += [(1, 3), (1025, 9)]
        # The remaining shapes have more than one slab.
        shapes.append((88_000, 1) if class_count else (2**18 + 1, 1))
        if class_count is None and layout == "C":
            shapes.append((2200, 1000))
    for i, shape in enumerate(shapes):
        has_all_terms = i % 3 != 2
        X, y, theta, options = generate_problem(*shape, class_count, has_all_terms, dtype)
        objective = lk.Objective(LAYOUTS[layout](X), y, backend=backend, **options)
        v, expected = compute_reference_hessp(shape, class_count, has_all_terms, dtype, seed=i)
        tolerance = (1e-10 if dtype == "float64" else 1e-5) * abs(expected).max()
        hessian, product = objective.hessian(theta), objective.hessp(theta, v)
        assert hessian.dtype == product.dtype == np.float64
        assert_within(product, expected, tolerance, f"hessp at {shape}")
        assert_within(hessian @ v, expected, tolerance, f"hessian at {shape}")


@pytest.mark.parametrize("input_dtype", ["bool", "int8", "float16", ">f8", "longdouble"])
@pytest.mark.parametrize("column_count", [5, 1001])
def test_converted_data_gives_the_same_derivatives(backend, input_dtype, column_count):
    X, y, theta, options = generate_problem(20, column_count, None)
    X = (3 * X).astype(input_dtype)
    offset = options.pop("offset").astype(input_dtype)
    objective = lk.Objective(X[::-1], y, offset=offset[::-1], backend=backend, **options)
    X = X[::-1].astype(float)
    offset = offset[::-1].astype(float)
    reference = lk.Objective(X, y, offset=offset, backend=backend, **options)
    assert_allclose(objective.hessian(theta), reference.hessian(theta), atol=1e-13)
    assert_allclose(objective.hessp(theta, theta), reference.hessp(theta, theta), atol=1e-13)


@pytest.mark.parametrize("z", [-700, -40, 40, 700])
def test_curvature_is_accurate_for_extreme_scores(backend, z):
    curvature = np.exp(-abs(z))
    objective = lk.Objective([[1]], [1], backend=backend)
    assert_allclose([objective.hessian([z])[0], objective.hessp([z], [1])], curvature, rtol=1e-14)
    objective = lk.Objective([[1]], [1], n_classes=2, backend=backend)
    assert_allclose(
        [objective.hessian([0, z])[0], objective.hessp([0, z], [1, 0])],
        [[curvature, -curvature]] * 2,
    )


@pytest.mark.parametrize(
    ("method", "hessian_argument"),
    [
        ("L-BFGS-B", ""),
        ("trust-exact", "hess"),
        ("Newton-CG", "hessp"),
        ("trust-ncg", "hessp"),
    ],
)
@pytest.mark.parametrize("offset", [0, 2])
def test_minimize_reaches_the_known_optimum(backend, method, hessian_argument, offset):
    objective = lk.Objective(
        TWO_GROUP_X, TWO_GROUP_Y, fit_intercept=True, offset=np.full(8, offset), backend=backend
    )
    hessian_methods = {"hess": objective.hessian, "hessp": objective.hessp}
    hessian_options = (
        {hessian_argument: hessian_methods[hessian_argument]} if hessian_argument else {}
    )
    result = minimize(
        objective.loss_and_gradient, [0, 0], jac=True, method=method, tol=1e-12, **hessian_options
    )
    assert_allclose(result.x, TWO_GROUP_OPTIMUM - [0, offset], rtol=1e-5)


def test_the_intercept_is_not_penalised(backend):
    objective = lk.Objective(
        [[-1], [1]], [0, 1], fit_intercept=True, l2=1, reduction="sum", backend=backend
    )
    assert_allclose(
        minimize(objective.loss, [1, 1], jac=objective.gradient, tol=1e-9).x,
        [0.6748316, 0],
        atol=1e-7,
    )


def test_finite_differences_converge_on_float32_data(backend):
    objective = lk.Objective(
        np.float32(TWO_GROUP_X), TWO_GROUP_Y, fit_intercept=True, backend=backend
    )
    assert_allclose(minimize(objective.loss, np.ones(2)).x, TWO_GROUP_OPTIMUM, atol=1e-3)


def test_the_hessian_gives_the_known_standard_errors(backend):
    objective = lk.Objective(
        TWO_GROUP_X, TWO_GROUP_Y, fit_intercept=True, reduction="sum", backend=backend
    )
    errors = np.sqrt(np.diag(np.linalg.inv(objective.hessian(TWO_GROUP_OPTIMUM))))
    assert_allclose(errors, [1.632993, 1.154701], atol=5e-7)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("class_count", "reduction"), [(None, "sum"), (3, "mean")])
def test_copies_give_the_same_bits(backend, layout, class_count, reduction):
    X, y, theta, options = generate_problem(30, 4, class_count)
    objective = lk.Objective(LAYOUTS[layout](X), y, reduction=reduction, backend=backend, **options)
    for duplicate in (
        pickle.loads(pickle.dumps(objective)),
        copy.deepcopy(objective),
        copy.copy(objective),
    ):
        assert duplicate.loss(theta) == objective.loss(theta)
        assert_array_equal(duplicate.hessian(theta), objective.hessian(theta))
    assert_array_equal(
        pickle.loads(pickle.dumps(objective.gradient))(theta), objective.gradient(theta)
    )


def test_an_objective_does_not_copy_its_data(backend):
    X, y, w, _, _ = generate_arrays(30, 4)
    objective = lk.Objective(X, y, backend=backend)
    original_loss = objective.loss(w)
    X *= 2
    assert objective.loss(w) != original_loss
    assert_allclose(objective.loss(w / 2), original_loss, rtol=1e-14)


@pytest.mark.parametrize("class_count", [None, 3])
def test_an_objective_with_no_rows_equals_the_penalty(backend, class_count):
    X, y, theta, options = generate_problem(0, 2, class_count)
    objective = lk.Objective(X, y, reduction="sum", backend=backend, **options)
    diagonal = np.tile([0.3, 0.3, 0], class_count or 1)
    assert_allclose(objective.loss(theta), diagonal @ theta**2 / 2)
    assert_allclose(
        [objective.gradient(theta), objective.hessp(theta, theta)], [diagonal * theta] * 2
    )
    assert_allclose(objective.hessian(theta), np.diag(diagonal))


@pytest.mark.parametrize("class_count", [None, 3])
def test_an_objective_with_no_columns_depends_on_the_intercept(backend, class_count):
    X, y, theta, options = generate_problem(20, 0, class_count)
    objective = lk.Objective(X, y, backend=backend, **options)
    assert_within(
        objective.gradient(theta), compute_reference_objective(X, y, theta, **options)[1], 1e-14
    )
    assert_allclose(
        objective.hessian(theta) @ theta,
        compute_central_difference(objective.gradient, theta, theta),
        atol=1e-9,
    )


def test_mutating_the_callers_arrays_gives_a_valid_result_or_an_error():
    completed_checks = run_code(
        "from support import mutations; mutations.run_checks()"
    ).splitlines()
    assert len(completed_checks) == len(mutations.CHECKS) * len(BACKENDS)
