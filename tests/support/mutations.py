"""Checks that mutate arrays after `Objective` or `pack` has received them.

test_objective.py runs the checks in a subprocess, because a failure can be a segmentation fault.
"""

import mmap
import pickle
import tempfile
import warnings
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse

import logit_kernels as lk
from support.helpers import BACKENDS, LAYOUTS, generate_arrays

ROW_COUNT = 24
COLUMN_COUNT = 4
ROWS = np.array([0, 5, 5, ROW_COUNT - 1])
SPARSE_ARRAYS = ("data", "indices", "indptr")


def set_shape(array):
    array.shape = (1, *array.shape[::-1]) if array.flags.c_contiguous else (1, *array.shape)


def set_dtype(array):
    array.dtype = np.int8 if array.flags.c_contiguous else np.int64


def set_strides(array):
    array.strides = (0,) * array.ndim


def resize_array(array):
    with suppress(ValueError):
        array.resize(1, refcheck=False)


def resize_base(array):
    resize_array(array if array.base is None else array.base)


MUTATIONS = (set_shape, set_dtype, set_strides, resize_array, resize_base)


def create_arguments(layout, class_count=None):
    X, y, w, b, weights = generate_arrays(ROW_COUNT, COLUMN_COUNT, class_count, density=0.7)
    offset = np.random.default_rng(0).normal(size=(ROW_COUNT, *b.shape))
    arguments = {"X": LAYOUTS[layout](X), "y": y, "sample_weight": weights, "offset": offset}
    return arguments, w.ravel()


def list_calls(objective, theta):
    return [
        lambda: objective.loss_and_gradient(theta),
        lambda: objective.loss_and_gradient(theta, rows=ROWS),
        lambda: objective.gradient([theta, -theta]),
        lambda: objective.hessp(theta, theta),
        lambda: objective.hessian(theta),
        lambda: pickle.loads(pickle.dumps(objective)).gradient(theta),
    ]


def evaluate_methods(objective, theta):
    return [call() for call in list_calls(objective, theta)]


def list_arrays(*values):
    arrays = []
    for value in values:
        if sparse.issparse(value):
            arrays += [getattr(value, name) for name in SPARSE_ARRAYS]
        elif isinstance(value, np.ndarray):
            arrays.append(value)
    return arrays


def check_transposed_shape(backend):
    X, y, w, _, _ = generate_arrays(5000, 8)
    objective = lk.Objective(X, y, backend=backend)
    expected = objective.loss_and_gradient(w)
    X.shape = (8, 5000)
    assert_equal(objective.loss_and_gradient(w), expected)


def check_array_metadata(backend):
    for layout, class_count in product(LAYOUTS, (None, 3)):
        options = {"n_classes": class_count, "backend": backend}
        arguments, theta = create_arguments(layout, class_count)
        expected = evaluate_methods(lk.Objective(**arguments, **options), theta)
        for mutate in MUTATIONS:
            arguments, _ = create_arguments(layout, class_count)
            objective = lk.Objective(**arguments, **options)
            for array in list_arrays(*arguments.values()):
                mutate(array)
            assert_equal(
                evaluate_methods(objective, theta), expected, f"{layout}, {mutate.__name__}"
            )


def check_packed_source(backend):
    for layout, dtype in product(("C", "F", "csr", "csc"), ("float64", "int8")):
        X, y, w, _, _ = generate_arrays(64, COLUMN_COUNT)
        for mutate in MUTATIONS:
            source = LAYOUTS[layout]((3 * X).astype(dtype))
            packed = lk.pack(source)
            expected = lk.gradient(packed, y, w, backend=backend)
            for array in list_arrays(source):
                array.fill(99)
                with suppress(ValueError):  # NumPy refuses some dtypes for Fortran order.
                    mutate(array)
            assert_equal(lk.gradient(packed, y, w, backend=backend), expected)


def check_invalid_sparse_structure(backend):
    for layout, name in product(("csr", "csc"), SPARSE_ARRAYS):
        arguments, theta = create_arguments(layout)
        X = arguments["X"]
        original = getattr(X, name)
        invalid_arrays = [original[:2], original[None]]
        if name != "data":
            invalid_arrays += [original + 2**30, original - 2**30, original.astype(float) + 2**40]
        for invalid in invalid_arrays:
            setattr(X, name, original.copy())
            objective = lk.Objective(**arguments, backend=backend)
            if (invalid.shape, invalid.dtype) == (original.shape, original.dtype):
                getattr(X, name)[:] = invalid
            else:
                setattr(X, name, invalid)
            for call in list_calls(objective, theta):
                with pytest.raises(ValueError, match=r"index|indices|indptr"):
                    call()


def check_sparse_methods(backend):
    def insert_entries(X):
        X[:, 0] = np.ones(ROW_COUNT)

    def remove_entries(X):
        X.data[::3] = 0
        X.eliminate_zeros()

    def replace_arrays(X):
        X.data = np.repeat(X.data.astype(np.float32), 2)[::2]
        X.indices = X.indices.astype(np.int16)

    for layout, mutate in product(("csr", "csc"), (insert_entries, remove_entries, replace_arrays)):
        arguments, theta = create_arguments(layout)
        objective = lk.Objective(**arguments, backend=backend)
        evaluate_methods(objective, theta)
        mutate(arguments["X"])
        expected = evaluate_methods(lk.Objective(**arguments, backend=backend), theta)
        assert_equal(evaluate_methods(objective, theta), expected)

    for layout, shape in product(("csr", "csc"), [(ROW_COUNT, 2), (2, COLUMN_COUNT)]):
        arguments, theta = create_arguments(layout)
        objective = lk.Objective(**arguments, backend=backend)
        arguments["X"].resize(shape)
        for call in list_calls(objective, theta):
            with pytest.raises(ValueError, match=r"X was resized from \(24, 4\)"):
                call()

    X = sparse.csr_array(([1.0, 2.0], [1, 0], [0, 2]))
    X.indices = np.repeat(X.indices, 2)[::2]
    objective = lk.Objective(X, [0], backend=backend)
    X.sort_indices()
    assert_allclose(objective.gradient([0, 0]), [1, 0.5])


def check_invalid_labels(backend):
    # The compiled backends validate each label that they read. The others index with it.
    errors = ValueError if backend in ("numba", "cython") else (ValueError, IndexError)
    for layout, label in product(LAYOUTS, (2.0**40, -(2.0**40), np.nan)):
        arguments, theta = create_arguments(layout, 3)
        objective = lk.Objective(**arguments, n_classes=3, backend=backend)
        arguments["y"][5] = label
        for call in list_calls(objective, theta)[:3]:
            with pytest.raises(errors):
                call()


def check_buffer_release(backend):
    X, y, w, _, _ = generate_arrays(ROW_COUNT, COLUMN_COUNT)
    with tempfile.TemporaryFile() as file:
        X.tofile(file)
        mapped = np.memmap(file, X.dtype, "r", shape=X.shape)
    anonymous = mmap.mmap(-1, X.nbytes)
    buffer = bytearray(X.tobytes())
    anonymous.write(X.tobytes())
    for array, release in [
        (mapped, mapped.base.close),
        (np.ndarray(X.shape, buffer=anonymous), anonymous.close),
        (np.ndarray(X.shape, buffer=buffer), buffer.clear),
    ]:
        objective = lk.Objective(array, y, backend=backend)
        expected = objective.loss(w)
        with pytest.raises(BufferError):
            release()
        assert objective.loss(w) == expected
        del objective
        release()


CHECKS = (
    check_transposed_shape,
    check_array_metadata,
    check_packed_source,
    check_invalid_sparse_structure,
    check_sparse_methods,
    check_invalid_labels,
    check_buffer_release,
)


def run_checks():
    warnings.simplefilter("ignore", DeprecationWarning)  # NumPy deprecates the three assignments.
    warnings.simplefilter("ignore", sparse.SparseEfficiencyWarning)
    for check, backend in product(CHECKS, BACKENDS):
        check(backend)
        print(check.__name__, backend, flush=True)
