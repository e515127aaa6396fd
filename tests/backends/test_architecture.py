"""The routes of a pass, the backend contract, and the types that hold the data."""

import json
import pickle
import pickletools
import tomllib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.helpers import LAYOUTS, PROJECT_DIRECTORY, generate_arrays, run_code

import logit_kernels as lk
from logit_kernels.backends import routes
from logit_kernels.backends.contract import CURVATURE
from logit_kernels.data.conversion import as_dataset, as_design
from logit_kernels.model.linear import as_model


@pytest.mark.parametrize(
    ("shape", "layout", "class_count", "route"),
    [
        ((50, 2000), "C", None, routes.FUSED),
        ((1100, 1100), "F", None, routes.FUSED),
        ((50, 2000), "F", None, routes.TRANSPOSED),
        ((5, 40_000), "C", None, routes.TRANSPOSED),
        ((50, 20), "csc", None, routes.TRANSPOSED),
        ((20, 2000), "csr", None, routes.FUSED),
        ((20, 2000), "csr", 3, routes.EACH_CLASS),
    ],
)
def test_the_shape_chooses_the_route(shape, layout, class_count, route):
    X, _, w, *_ = generate_arrays(*shape, class_count, density=0.02)
    design = as_design(LAYOUTS[layout](X))
    assert routes.plan_pass(design, as_model(w, None, design)) == route


@pytest.mark.parametrize(
    ("layout", "route"),
    [(name, routes.TRANSPOSED) for name in ("C", "F", "csc")] + [("csr", routes.EACH_CLASS)],
)
def test_a_forced_route_gives_the_fused_results(compiled, layout, route):
    X, y, w, b, weights = generate_arrays(70, 9, 3)
    data = as_dataset(LAYOUTS[layout](X), y, weights, X[:, :3], (3,))
    model = as_model(w, b, data.X)
    staged = routes.StagedPasses(routes.get_backend(compiled), route)

    def compute_results(passes):
        sums = passes.loss_and_gradient(data, model)
        row_results = passes.score(data, model).ravel(), passes.compute_row_losses(data, model)
        product = passes.hessp(data, model, model).gradient
        return np.r_[sums.loss, sums.weight, sums.gradient.ravel(), product.ravel(), *row_results]

    expected = compute_results(routes.get_backend("numpy"))
    assert_allclose(compute_results(staged), expected, atol=1e-12)


@pytest.mark.parametrize("layout", ["C", "F", "csr"])
def test_every_backend_has_the_hessians_products(backend, layout):
    X, _, _, _, factors = generate_arrays(70, 9)
    centre = np.arange(9.0)
    kernels = routes.get_backend(backend)
    design = as_design(LAYOUTS[layout](X)).with_centre(centre)
    Z = np.c_[X - centre, np.ones(70)]
    assert_allclose(kernels.rmatvec(design, factors, True), factors @ Z)
    assert_allclose(kernels.sandwich(design, factors, True), Z.T * factors @ Z)
    assert_allclose(kernels.compute_sandwich_diagonal(design, factors, True), factors @ Z**2)
    curvatures = kernels.apply_link(CURVATURE, False, X[:, 0], weights=factors).values
    assert_allclose(curvatures, factors * lk.sigmoid(X[:, 0]) * lk.sigmoid(-X[:, 0]))


@pytest.mark.parametrize("name", ["python", "numpy", "numba"])
def test_no_other_backend_calls_cython(name):
    code = f"""
        from support.helpers import LAYOUTS, lk, generate_arrays
        from logit_kernels.backends import BACKENDS

        BACKENDS["auto"] = BACKENDS["cython"] = None
        X, y, w, *_ = generate_arrays(30, 4)
        for convert in LAYOUTS.values():
            objective = lk.Objective(convert(X), y, backend={name!r})
            print(abs(objective.hessian(w) @ w - objective.hessp(w, w)).max() < 1e-14, end="")
    """
    assert run_code(code) == "True" * len(LAYOUTS)


def test_a_dataset_is_frozen_and_keeps_every_field():
    X, y, _, _, weights = generate_arrays(10, 2)
    data = as_dataset(X, y, weights, X[:, 0], ())
    with pytest.raises(AttributeError):
        data.offset = None
    assert data.replace(y=None).offset is data.offset
    for derived in (
        data.take_rows(slice(5)).concatenate_rows([data.take_rows(np.arange(5, 10))]),
        *data.iterate_slabs(10),
    ):
        for name in ("y", "weights", "offset"):
            assert_array_equal(getattr(derived, name), getattr(data, name))


@pytest.mark.parametrize("name", ["LogisticRegression", "LogisticRegressionCV", "Objective"])
def test_pickles_name_only_public_paths(name):
    X, y, *_ = generate_arrays(30, 2)
    stored = lk.Objective(X, y) if name == "Objective" else getattr(lk, name)().fit(X, y)
    strings = {
        value for _, value, _ in pickletools.genops(pickle.dumps(stored)) if type(value) is str
    }
    assert {value for value in strings if "logit" in value} == {"logit_kernels"}


def test_asv_pins_each_build_requirement_under_the_key_that_it_looks_for():
    root = PROJECT_DIRECTORY
    required = tomllib.loads((root / "pyproject.toml").read_text())["build-system"]["requires"]
    pins = json.loads((root / "asv.conf.json").read_text())["matrix"]["req"]
    assert {f"pip+{name}" for name in required} <= pins.keys()
    assert all(name.isidentifier() for name in required)
