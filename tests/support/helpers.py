"""An extended-precision reference, generators of test data, and helpers for subprocesses."""

import hashlib
import importlib.util
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy import sparse

import logit_kernels as lk
from support.double_double import DoubleDouble, as_double_double, concatenate, exp, log1p, select

TESTS_DIRECTORY = Path(__file__).parents[1]
PROJECT_DIRECTORY = TESTS_DIRECTORY.parent
BACKENDS = ("python", "numpy", "numba", "cython")
SUM_TOLERANCE = {"float64": 1e-13, "float32": 1e-6}
LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "csr": sparse.csr_array,
    "csc": sparse.csc_array,
    "packed": lambda X: lk.pack(sparse.csr_array(X)),  # `pack` leaves dense floats unpacked.
}


def _compute_binary_link(z, y):
    is_negative = z.high < 0
    magnitude = select(is_negative, -z, z)
    odds = exp(-magnitude)
    larger = 1 / (1 + odds)
    smaller = odds * larger
    p = select(is_negative, smaller, larger)
    q = select(is_negative, larger, smaller)
    loss = select(is_negative, y, 1 - y) * magnitude + log1p(odds)
    positive_term = (1 - y) * p
    negative_term = y * q
    return p, loss, positive_term - negative_term, positive_term.high + negative_term.high


def _compute_softmax_link(z, y):
    rows = np.arange(len(z))
    label_index = rows, np.asarray(y).astype(int)
    max_index = rows, z.high.argmax(axis=1)
    gaps = z - z[max_index][:, None]
    terms = exp(gaps)
    terms[max_index] = 0
    other_terms = terms.sum(axis=1)
    terms[max_index] = 1
    p = terms * (1 / (1 + other_terms))[:, None]
    residual = DoubleDouble(p.high.copy(), p.low.copy())
    residual[label_index] = 0
    residual[label_index] = -residual.sum(axis=1)
    return p, log1p(other_terms) - gaps[label_index], residual, abs(residual.high)


@np.errstate(all="ignore")
def compute_exact_link(z, y):
    """Return each row's probability, loss and residual, and the size of the residual's terms."""
    z = as_double_double(z)
    if len(z.shape) == 1:
        return _compute_binary_link(z, as_double_double(y))
    return _compute_softmax_link(z, y)


def compute_reference(X, y, w, intercept=None, sample_weight=None, offset=None):
    """Return the kernels' expected results, with sums that are not divided by the weight.

    All are computed in double-double. All but the gradient, which tests take differences of, are
    then rounded to float64.
    """
    X = as_double_double(X).high
    w = as_double_double(w)
    if intercept is not None:
        X = np.column_stack([X, np.ones(len(X))])
        w = concatenate([w, as_double_double(intercept)[..., None]], axis=-1)
    weights = as_double_double(np.ones(len(X)) if sample_weight is None else sample_weight)
    offset = as_double_double(0 if offset is None else offset)
    p, losses, residual, residual_size = compute_exact_link(X @ w.T + offset, y)
    losses = weights * losses
    magnitudes = abs(X)
    return SimpleNamespace(
        p=p.high,
        losses=losses.high,
        loss=losses.sum().high[()],
        gradient=(weights * residual.T) @ X,
        gradient_size=(weights.high * residual_size.T) @ magnitudes,
        weight=weights.sum().high[()],
        score_size=(magnitudes @ abs(w.high.T) + abs(offset.high)).max(initial=0),
    )


_references_by_digest = {}


def _get_cached_reference(*arguments):
    """Return `compute_reference(*arguments)`, which every backend and layout shares."""
    digest = hashlib.sha256(pickle.dumps(arguments)).digest()
    if digest not in _references_by_digest:
        _references_by_digest[digest] = compute_reference(*arguments)
    return _references_by_digest[digest]


def generate_arrays(
    row_count, column_count, class_count=None, dtype="float64", density=1.0, seed=0
):
    """Return `(X, y, w, intercept, weights)`, with linear predictors of magnitude about 1."""
    rng = np.random.default_rng([seed, row_count, column_count])
    shape = row_count, column_count
    X = rng.normal(size=shape) * (rng.random(shape) < density)
    output_shape = () if class_count is None else (class_count,)
    w = rng.normal(size=(*output_shape, column_count)) / np.sqrt(max(column_count, 1))
    y = rng.integers(class_count or 2, size=row_count)
    weights = rng.uniform(0.1, 2, row_count)
    intercept = rng.normal(size=output_shape)
    return tuple(np.asarray(array, dtype) for array in (X, y, w, intercept, weights))


def assert_within(actual, exact, max_error, label=""):
    assert np.shape(actual) == np.shape(exact), label
    error = abs((as_double_double(actual) - exact).high)
    is_within = bool(np.all(error <= max_error))
    with np.errstate(all="ignore"):
        assert is_within, f"{label}: {np.nanmax(error / max_error)} times the limit"


def assert_matches_reference(backend, X, y, w, intercept=None, weights=None, converted=None):
    """Check every function. `converted`, if set, is `(X, y, w, weights)` in the form to test."""
    exact = _get_cached_reference(X, y, w, intercept, weights)
    is_float32 = X.dtype.char == w.dtype.char == "f"
    label = f"X {X.shape}, w {w.shape}, weighted {weights is not None}"
    X, y, w, weights = converted or (X, y, w, weights)
    # The rounding error of a linear predictor becomes a relative error in every result.
    dtype = "float32" if is_float32 else "float64"
    tolerance = SUM_TOLERANCE[dtype] * (1 + exact.score_size)
    options = {"intercept": intercept, "sample_weight": weights, "backend": backend}

    p = lk.score(X, w, intercept=intercept, backend=backend)
    losses = lk.log_loss(X, y, w, reduction="none", **options)
    assert p.dtype == losses.dtype == dtype
    assert_within(p, exact.p, tolerance * exact.p, f"score, {label}")
    assert_within(losses, exact.losses, tolerance * exact.losses, f"row losses, {label}")
    mean = lk.log_loss(X, y, w, **options), lk.gradient(X, y, w, **options)
    summed = lk.loss_and_gradient(X, y, w, reduction="sum", **options)
    for (loss, gradient), scale in ((mean, exact.weight), (summed, 1)):
        assert_within(loss * scale, exact.loss, tolerance * exact.loss, f"loss, {label}")
        max_error = tolerance * exact.gradient_size
        assert_within(gradient * scale, exact.gradient, max_error, f"gradient, {label}")


def run_python(*arguments, **environment):
    """Run a fresh interpreter that can import this module. A variable set to None is unset."""
    path = os.pathsep.join(filter(None, [str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.run(
        [sys.executable, *arguments],
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def run_code(code, **environment):
    """Return what `code` prints in a fresh interpreter, which must exit cleanly."""
    result = run_python("-X", "faulthandler", "-c", textwrap.dedent(code), **environment)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout.strip()


def import_tool(name):
    """Return a script of the `tools` directory as a module."""
    path = PROJECT_DIRECTORY / "tools" / f"{name}.py"
    specification = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def run_git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", "-C", directory, *identity, *arguments], check=True, capture_output=True)


def create_repository(directory):
    """Return `directory` as a repository with two empty commits on `main`."""
    directory.mkdir(exist_ok=True)
    run_git(directory, "init", "--initial-branch=main")
    for message in ("first", "second"):
        run_git(directory, "commit", "--allow-empty", "-m", message)
    return directory
