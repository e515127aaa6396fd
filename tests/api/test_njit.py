"""The five functions inside a user's @njit. Each new signature takes seconds to compile."""

import pickle

import numpy as np
import pytest
from numba import njit
from numba.core.errors import TypingError
from numpy.testing import assert_allclose
from support.helpers import SUM_TOLERANCE, generate_arrays, run_code

import logit_kernels as lk


def call_with_all_options(X, y, w, b, weights):
    loss, gradient = lk.loss_and_gradient(X, y, w, intercept=b, sample_weight=weights)
    return (
        loss,
        gradient,
        lk.score(X, w, intercept=b),
        lk.log_loss(X, y, w, intercept=b, sample_weight=weights, reduction="none"),
    )


def call_with_defaults(X, y, w):
    z = X[:, 0] * 30
    out = lk.sigmoid(z, out=np.empty(len(z)))
    summed = lk.gradient(X, y, w, reduction="sum")
    return lk.log_loss(X, y, w), summed, lk.score(X[0], w), lk.sigmoid(X), lk.sigmoid(z[0]), out


def call_loss_and_gradient(X, y, w, b, weights):
    return lk.loss_and_gradient(X, y, w, intercept=b, sample_weight=weights)


def call_with_offset(X, y, w, offset):
    loss, gradient = lk.loss_and_gradient(X, y, w, offset=offset)
    return loss, gradient, lk.score(X, w, offset=offset), lk.score(X[1], w, offset=offset[1])


JITTED = {
    function: njit(function)
    for function in (
        call_with_all_options,
        call_with_defaults,
        call_loss_and_gradient,
        call_with_offset,
    )
}


def assert_jitted_matches_python(function, *arguments, dtype="float64"):
    for actual, expected in zip(JITTED[function](*arguments), function(*arguments), strict=True):
        tolerance = 10 * SUM_TOLERANCE[dtype]
        assert np.shape(actual) == np.shape(expected)
        assert np.ndim(actual) == 0 or actual.dtype == expected.dtype
        assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("shape", [(2, 2), (33, 3), (300, 21), (70_001, 5), (17, 3000)])
def test_results_match_python(shape):
    X, y, w, b, weights = generate_arrays(*shape)
    assert_jitted_matches_python(call_with_all_options, X, y, w, float(b), weights)
    assert_jitted_matches_python(call_with_defaults, X, y, w)


@pytest.mark.parametrize("shape", [(37, 9), (70_001, 5)])
def test_softmax_on_strided_integers(shape):
    X, y, w, b, weights = generate_arrays(*shape, class_count=3)
    X = (3 * X).astype("int8")[::-1]
    assert_jitted_matches_python(call_with_all_options, X, y.astype(int)[:, None], w, b, weights)
    assert_jitted_matches_python(
        call_loss_and_gradient, X, (y > 0).astype(int)[:, None], w[:1], b[:1], weights
    )
    with pytest.raises(ValueError, match=r"w\[0\]"):
        JITTED[call_with_all_options](X, (y > 0).astype(int)[:, None], w[:1], b[:1], weights)


@pytest.mark.parametrize("scale", [1, 1e-300, 1e300])
def test_float32_in_fortran_order_with_weights_of_any_scale(scale):
    X, y, w, _, weights = generate_arrays(1000, 7, dtype="float32")
    X = np.asfortranarray(X)
    y = y.astype(float)
    weights = scale * weights.astype(float)
    assert_jitted_matches_python(call_loss_and_gradient, X, y, w, None, weights, dtype="float32")
    with pytest.raises(ValueError, match="y must lie in"):
        JITTED[call_loss_and_gradient](X, y + 1e-12, w, None, weights)


def test_an_offset():
    X, y, w, _, offset = generate_arrays(40_000, 3)
    assert_jitted_matches_python(call_with_offset, X, y, w, offset)
    with pytest.raises(ValueError, match="offset must have one value for each"):
        JITTED[call_with_offset](X, y, w, offset[1:])


X, Y, W, _, WEIGHTS = generate_arrays(40, 3)


@pytest.mark.parametrize(
    "overrides",
    [
        *({"y": y} for y in (Y[1:], 2 * Y - 1, np.where(Y, np.nan, 0))),
        *({"w": np.ones(size)} for size in (0, 2, 4)),
        *({"weights": v} for v in (WEIGHTS[1:], -WEIGHTS, 0 * WEIGHTS, np.full(40, 1e308))),
        {"X": X[:0], "y": Y[:0], "weights": WEIGHTS[:0]},
    ],
)
def test_errors_match_python(overrides):
    arguments = {"X": X, "y": Y, "w": W, "b": 0.5, "weights": WEIGHTS} | overrides
    with pytest.raises(ValueError) as python_error:
        call_with_all_options(**arguments)
    with pytest.raises(ValueError) as jitted_error:
        JITTED[call_with_all_options](**arguments)
    assert str(pickle.loads(pickle.dumps(jitted_error.value))) == str(python_error.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda X, y, w: lk.score(X + 1j, w), "X must be a NumPy array of real numbers"),
        (lambda X, y, w: lk.log_loss(w, y, w), "X must be 2-D"),
        (lambda X, y, w: lk.score(X, w, backend="numpy"), "backend must be"),
    ],
)
def test_wrong_types_are_rejected_at_compilation(function, message):
    with pytest.raises(TypingError, match=message):
        njit(function)(X, Y, W)


def test_prange_with_valid_and_invalid_input():
    """This runs in a subprocess, because Numba's threads do not survive the other tests' forks."""
    code = """
        import numpy as np
        from numba import njit, prange
        from support.helpers import lk, generate_arrays

        @njit(parallel=True)
        def compute_losses(X, y, coefs):
            out = np.full(len(coefs), np.nan)
            for i in prange(len(coefs)):
                out[i] = lk.loss_and_gradient(X, y, coefs[i])[0]
            return out

        X, y, coefs, *_ = generate_arrays(500, 4, class_count=8)
        y = y % 2
        expected = [lk.log_loss(X, y, w) for w in coefs]
        print(np.allclose(compute_losses(X, y, coefs), expected, rtol=1e-13))
        for invalid_X in (np.ones((10**6, 4)), np.ones((500, 10**4))):
            try:
                print(np.isnan(compute_losses(invalid_X, y, coefs)).all())
            except (ValueError, SystemError):  # Numba propagates it from only some threads.
                print(True)
    """
    assert run_code(code).split() == ["True"] * 3


def test_with_the_jit_disabled_njit_functions_run_and_the_backend_raises():
    code = """
        import numba, logit_kernels as lk
        print(numba.njit(lambda z: lk.sigmoid(z))(0.0))
        try:
            lk.sigmoid(0.0, backend="numba")
        except RuntimeError as error:
            print(error)
    """
    assert run_code(code, NUMBA_DISABLE_JIT=1).startswith("0.5\nThe Numba backend")
