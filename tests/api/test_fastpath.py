"""The fast path gives the same bits and the same errors as the general path."""

import inspect
import pickle
import pydoc
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from support.helpers import LAYOUTS, generate_arrays

import logit_kernels as lk

ARRANGEMENTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "reversed rows": lambda X: X[::-1],
    "column slice": lambda X: np.hstack([X, X])[:, : X.shape[1]],
    "broadcast rows": lambda X: np.broadcast_to(X[0], X.shape),
}
MATRIX_TYPES = {"dense": np.asarray, "csr": sparse.csr_array, "packed": lk.pack}
REDUCTIONS = (lk.log_loss, lk.gradient, lk.loss_and_gradient)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple):
        for parts in zip(actual, expected, strict=True):
            assert_identical(*parts)
    else:
        assert_array_equal(actual, expected, strict=True)


def compare_paths(function, *arguments, **options):
    """Assert that both paths agree, and return whether `function` took the fast one."""
    expected = function.__wrapped__(*arguments, **options)
    called_code = []
    sys.setprofile(lambda frame, event, _: called_code.append(frame.f_code))
    try:
        actual = function(*arguments, **options)
    finally:
        sys.setprofile(None)
    assert_identical(actual, expected)
    return function.__wrapped__.__code__ not in called_code


def compare_functions(X, y, w, sample_weight=None, **options):
    """Return the set of `compare_paths` results for the scorer and the three reductions."""
    return {compare_paths(lk.score, X, w, **options)} | {
        compare_paths(
            function, X, y, w, sample_weight=sample_weight, reduction=reduction, **options
        )
        for function in REDUCTIONS
        for reduction in ("mean", "sum")
    }


def copy_unaligned(values):
    result = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), 1)
    result[...] = values
    return result


@pytest.mark.parametrize("intercept", [None, 0.3])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (9, 1), (103, 3), (70, 41)])
def test_every_backend_has_a_fast_path(shape, arrangement, intercept, dtype, backend):
    X, y, w, *_ = generate_arrays(*shape, dtype=dtype)
    X = ARRANGEMENTS[arrangement](X)
    w.flags.writeable = False
    is_fast = backend == "cython" or X.itemsize in X.strides
    assert compare_functions(X, y, w, intercept=intercept, backend=backend) == {is_fast}


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("class_count", [None, 3])
@pytest.mark.parametrize("matrix_type", MATRIX_TYPES)
def test_cython_has_a_fast_path_for_other_matrices_and_models(
    matrix_type, class_count, is_weighted
):
    X, y, w, intercept, weights = generate_arrays(150, 7, class_count)
    X = MATRIX_TYPES[matrix_type](np.round(5 * X))
    offset = np.linspace(-1, 1, 150) if is_weighted and class_count is None else None
    weights = weights if is_weighted else None
    assert compare_functions(X, y, w, weights, intercept=intercept, offset=offset) == {True}


@pytest.mark.parametrize(
    ("row_count", "order", "is_fast"), [(20, "C", True), (20, "F", True), (3, "C", False)]
)
def test_wide_data_takes_the_fast_path_unless_it_has_few_rows(row_count, order, is_fast):
    X, y, w, *_ = generate_arrays(row_count, 1500)
    assert compare_functions(np.asarray(X, order=order), y, w) == {is_fast}


@pytest.mark.parametrize("convert", [np.asfortranarray, sparse.csc_array])
def test_the_transposed_route_has_a_fast_path(convert):
    X, y, w, intercept, weights = generate_arrays(40, 1100)
    offset = np.linspace(-1, 1, 40)
    intercept = float(intercept)
    assert compare_functions(convert(X), y, w, weights, intercept=intercept, offset=offset) == {
        True
    }


@pytest.mark.parametrize("label_dtype", [float, int, bool])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_every_backend_has_a_fast_path_with_weights_and_an_offset(convert, label_dtype, backend):
    X, y, w, intercept, weights = generate_arrays(1700, 4)
    options = {
        "intercept": float(intercept),
        "offset": np.linspace(-1, 1, 1700),
        "backend": backend,
    }
    assert compare_functions(convert(X), y.astype(label_dtype), w, weights, **options) == {True}


def test_every_backend_has_a_fast_path_for_one_row(dtype, backend):
    X, _, w, *_ = generate_arrays(1, 7, dtype=dtype)
    is_fast = compare_paths(lk.score, X[0], w, intercept=0.3, backend=backend)
    assert is_fast or (backend == "cython" and X.itemsize == 4)


def test_numbas_fast_path_takes_the_general_paths_sparse_chunks():
    X, y, w, *_ = generate_arrays(5000, 150)
    X = sparse.csr_array(np.maximum(X, 0))
    assert compare_functions(X, y, w, intercept=0.3, backend="numba") == {True}
    X.indptr[2400:2600] = -1
    with pytest.raises(ValueError, match="indptr"):
        lk.score(X, w, backend="numba")


@pytest.mark.parametrize("shape", [(70_001, 9), (150, 4000)])
def test_numbas_fast_path_takes_the_general_paths_chunks(shape, dtype):
    X, y, w, *_ = generate_arrays(*shape, dtype=dtype)
    assert compare_functions(X, y, w, intercept=0.3, backend="numba") == {True}
    y[-1] = 2
    with pytest.raises(ValueError, match="y must lie"):
        lk.gradient(X, y, w, backend="numba")


def test_scikit_learns_binary_shapes_take_the_fast_path():
    X, y, w, *_ = generate_arrays(20, 3)
    assert compare_functions(X, y, w[None], intercept=np.array([0.3])) == {True}
    assert compare_paths(lk.score, X[0], w, intercept=0.3)


@pytest.mark.parametrize("argument_index", range(3))
@pytest.mark.parametrize(
    "convert",
    [
        copy_unaligned,
        np.ndarray.tolist,
        np.ma.masked_array,
        lambda values: values.astype(">f8"),
        lambda values: values.astype(np.float32),
        lambda values: values.repeat(2, axis=-1)[..., ::2],
    ],
)
def test_unusual_arrays_give_the_general_paths_result(argument_index, convert, backend):
    arguments = list(generate_arrays(20, 3)[:3])
    arguments[argument_index] = convert(arguments[argument_index])
    is_fast = compare_paths(lk.loss_and_gradient, *arguments, backend=backend)
    assert backend == "cython" or not is_fast


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": np.full(20, -1.0)}, r"y must lie in \[0, 1\]"),
        ({"y": np.full(20, np.nan)}, "y holds NaN"),
        ({"y": np.zeros(19)}, "y must have one value"),
        ({"w": np.zeros(4)}, "w must have shape"),
        ({"intercept": np.zeros(2)}, "intercept must be"),
        ({"sample_weight": np.zeros(20)}, "sample_weight is all zero"),
        ({"offset": np.zeros(21)}, "offset must have"),
    ],
)
def test_invalid_arguments_get_the_general_paths_error(changes, message, backend):
    arguments = dict(zip("Xyw", generate_arrays(20, 3), strict=False))
    lk.loss_and_gradient(**arguments, backend=backend)
    with pytest.raises(ValueError, match=message):
        lk.loss_and_gradient(**arguments | changes, backend=backend)


@pytest.mark.parametrize("count", [0, 1, 17, 1000])
def test_a_short_sigmoid_takes_the_fast_path(count, dtype, compiled):
    z = np.linspace(-50, 50, count, dtype=dtype)
    assert compare_paths(lk.sigmoid, z, backend=compiled)
    compare_paths(lk.sigmoid, z.repeat(2)[::2], backend=compiled)


@pytest.mark.parametrize("options", [{}, {"fit_intercept": True, "l2": 0.3, "reduction": "sum"}])
@pytest.mark.parametrize("class_count", [None, 3])
@pytest.mark.parametrize(
    ("matrix_type", "dtype"), [(name, "float64") for name in MATRIX_TYPES] + [("dense", "float32")]
)
def test_an_objective_takes_the_fast_path(matrix_type, dtype, class_count, options):
    X, y, *_ = generate_arrays(150, 7, class_count, dtype)
    objective = lk.Objective(
        MATRIX_TYPES[matrix_type](np.round(5 * X)), y, n_classes=class_count, **options
    )
    theta, v = np.random.default_rng(0).normal(0, 0.1, (2, objective.n_parameters)).astype(dtype)
    for method in (lk.Objective.loss, lk.Objective.gradient, lk.Objective.loss_and_gradient):
        assert compare_paths(method, objective, theta)
        is_fast = compare_paths(method, objective, theta, rows=np.array([5, 3, 5]))
        assert is_fast == (matrix_type != "packed")
    assert compare_paths(lk.Objective.hessp, objective, theta, v)
    # A strided theta takes the general path.
    assert_identical(objective.hessian(theta), objective.hessian(theta.repeat(2)[::2]))


def test_binary_predictions_equal_the_general_paths():
    X, y, *_ = generate_arrays(50, 4)
    model = lk.LogisticRegression().fit(X, y > 0.5)
    assert model._try_binary_scores(X, None) is not None
    assert_identical(model.decision_function(X), model.decision_function(X.tolist()))
    assert_identical(model.predict(X), model.predict(X.tolist()))
    assert_identical(model.predict_proba(X), model.predict_proba(X.tolist()))


@pytest.mark.parametrize("function", [lk.sigmoid, lk.score, *REDUCTIONS])
def test_a_wrapped_function_has_its_signature_docstring_and_pickle(function):
    assert inspect.signature(function) == inspect.signature(function.__wrapped__)
    assert function.__wrapped__.__doc__.splitlines()[0] in pydoc.plain(pydoc.render_doc(function))
    assert pickle.loads(pickle.dumps(function)) is function


def test_no_python_module_is_shadowed_by_a_compiled_one():
    package_directory = Path(lk.__file__).parent
    for library in package_directory.rglob("*.so"):
        assert not library.with_name(library.name.partition(".")[0] + ".py").exists()


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_sparse_indices_of_either_type_are_read(index_type, backend):
    X, y, w, *_ = generate_arrays(600, 5, density=0.9)
    matrix = LAYOUTS["csr"](X)
    matrix.indices = matrix.indices.astype(index_type)
    matrix.indptr = matrix.indptr.astype(index_type)
    expected = lk.gradient(X, y, w, backend="python")
    assert lk.gradient(matrix, y, w, backend=backend) == pytest.approx(expected, rel=1e-12)
