"""Errors, the shapes and types of results, and the safety of the caller's memory."""

import copy
import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support.helpers import BACKENDS, LAYOUTS, generate_arrays, run_code

import logit_kernels as lk

X = np.arange(6.0).reshape(3, 2)
Y = np.array([0, 1, 1])
W = np.ones(2)
SOFTMAX_W = np.ones((3, 2))
DATES = [datetime.date(2020, 1, day) for day in (1, 2, 3)]

INVALID_ARGUMENTS = [
    ({"X": np.ones(3)}, r"X must be 2-D.*X.reshape\(-1, 1\)"),
    ({"X": np.ones((3, 2, 1))}, "X must be 2-D"),
    ({"X": 1.0}, "X must be 2-D"),
    ({"X": None}, "X must hold numbers"),
    ({"X": [[1, 2], [3], [4, 5]]}, "X must be a rectangular"),
    ({"X": X + 1j}, r"X\.real"),
    ({"X": sparse.csr_array(X + 1j)}, r"X\.real"),
    ({"X": X.astype(str)}, "X holds strings"),
    ({"X": X.astype(str).astype(object)}, "X holds strings"),
    ({"X": X.astype("datetime64[s]")}, "X holds values of type datetime"),
    ({"X": np.ma.masked_equal(X, 3)}, "X has masked values"),
    ({"X": pd.DataFrame({"a": Y, "b": ["1", "2", "3"]})}, "X holds strings"),
    ({"X": pl.DataFrame({"a": Y, "b": ["1", "2", "3"]})}, "X holds strings"),
    ({"X": pd.DataFrame({"a": Y, "b": pd.to_datetime(DATES)})}, "datetime64.* in column 'b'"),
    ({"X": pl.DataFrame({"a": Y, "b": DATES})}, "X holds .*datetime64.* in column 'b'"),
    ({"X": X[:0], "y": []}, "X has no rows.*reduction='sum'"),
    ({"y": None}, "y is None"),
    ({"y": 1}, "y must have one value for each"),
    ({"y": [0, 1]}, "y must have one value for each"),
    ({"y": np.eye(3), "w": SOFTMAX_W}, "y must have one value for each"),
    ({"y": [-1, 1, 1]}, r"y must lie in \[0, 1\].*\(y \+ 1\) / 2"),
    ({"y": [0, 1, 2]}, r"y must lie in \[0, 1\].*positive_label"),
    ({"y": [0, 1, inf]}, "y must lie in"),
    ({"y": [0, 1, 1 + 1e-12]}, "y must lie in"),
    ({"y": [0, 1, -1e-60]}, "y must lie in"),
    ({"y": [0, 1, 2**32]}, "y must lie in"),
    ({"y": [0, nan, 1]}, "y holds NaN"),
    ({"y": pd.Series([0, None, 1], dtype="Int64")}, "y holds NaN"),
    ({"y": pl.Series([0, None, 1])}, "y holds NaN"),
    ({"y": ["no", "yes", "yes"]}, "y holds strings"),
    ({"y": np.ma.masked_equal(Y, 0)}, "y has masked values"),
    ({"y": sparse.csr_array(Y[:, None])}, r"y\.toarray"),
    ({"y": [0, 1, 3], "w": SOFTMAX_W}, "y must hold whole numbers from 0 to 2"),
    ({"y": [0, -1, 2], "w": SOFTMAX_W}, "y must hold whole numbers"),
    ({"y": [0, 1, 2**32], "w": SOFTMAX_W}, "y must hold whole numbers"),
    ({"y": [0, 0.5, 2], "w": SOFTMAX_W}, "y must hold whole numbers.*fractions"),
    ({"y": [0, 1 + 1e-12, 2], "w": SOFTMAX_W}, "y must hold whole numbers.*fractions"),
    ({"y": [0, nan, 2], "w": SOFTMAX_W}, "y holds NaN"),
    ({"w": np.ones((2, 1))}, r"w\.reshape\(-1\)"),
    ({"w": SOFTMAX_W.T}, r"w\.T"),
    ({"w": np.ones(3)}, r"intercept=w\[-1\]"),
    ({"w": np.ones((0, 2))}, "w must have shape"),
    ({"w": 1.0}, "w must have shape"),
    ({"w": W + 1j}, r"w\.real"),
    ({"intercept": [1, 2]}, "intercept must be a scalar"),
    ({"intercept": "1"}, "intercept holds strings"),
    ({"intercept": 1.0, "w": SOFTMAX_W}, r"intercept must be of shape \(3,\)"),
    ({"sample_weight": [1, 1]}, "sample_weight must have one value for each"),
    ({"sample_weight": [1, -1, 1]}, "sample_weight must be finite and not negative"),
    ({"sample_weight": [1, -1e-60, 1]}, "sample_weight must be finite and not negative"),
    ({"sample_weight": [1, nan, 1]}, "sample_weight must be finite"),
    ({"sample_weight": [1, inf, 1], "w": SOFTMAX_W}, "sample_weight must be finite"),
    ({"sample_weight": [0, 0, 0]}, "sample_weight is all zero"),
    ({"sample_weight": [1e308] * 3}, "sample_weight adds up to infinity"),
    ({"reduction": "average"}, "reduction must be 'mean'"),
    ({"reduction": None}, "reduction must be 'mean'"),
]


@pytest.mark.parametrize(
    ("overrides", "message"), INVALID_ARGUMENTS, ids=[m for _, m in INVALID_ARGUMENTS]
)
def test_every_backend_gives_the_same_error(dtype, overrides, message):
    arguments = {"X": X, "y": Y, "w": W} | overrides
    for name in ("X", "w"):
        if type(arguments[name]) is np.ndarray and arguments[name].dtype == float:
            arguments[name] = arguments[name].astype(dtype)
    for function in (lk.log_loss, lk.gradient, lk.loss_and_gradient):
        errors = set()
        for backend in BACKENDS:
            with pytest.raises((ValueError, TypeError), match=message) as caught:
                function(**arguments, backend=backend)
            errors.add(repr(caught.value))
        assert len(errors) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("class_count", [None, 3])
def test_one_invalid_value_is_detected_at_any_index(backend, dtype, layout, class_count):
    X, y, w, _, weights = generate_arrays(40_003, 2, class_count, dtype)
    X = LAYOUTS[layout](X)
    for value_index in (0, 15, 1024, 20_001, 40_002):
        for name, values in (("y", y), ("sample_weight", weights)):
            original = values[value_index]
            values[value_index] = -1
            for reduction in ("mean", "none"):
                with pytest.raises(ValueError, match=f"^{name} must"):
                    lk.log_loss(
                        X, y, w, sample_weight=weights, reduction=reduction, backend=backend
                    )
            values[value_index] = original


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": [-1, 1, 1]}, r"\(y \+ 1\) / 2"),
        ({"y": [0, 1, 2], "n_classes": 2}, "y must hold whole numbers"),
        ({"X": X[:0], "y": []}, "X has no rows"),
        ({"sample_weight": [0, 0, 0]}, "sample_weight is all zero"),
        ({"offset": [1, 2]}, "offset must have one value"),
        ({"offset": [1, 2, 3], "n_classes": 3}, r"offset must have shape \(3, 3\)"),
        ({"reduction": "none"}, "reduction must be 'mean' or 'sum'"),
        *(({"l2": l2}, "l2 must be") for l2 in (-1, nan, inf, "1", None)),
        *(({"n_classes": count}, "n_classes must be") for count in (1, 2.5, True)),
    ],
)
def test_objective_rejects_invalid_data_on_construction(backend, overrides, message):
    with pytest.raises(ValueError, match=message):
        lk.Objective(**{"X": X, "y": Y} | overrides, backend=backend)


def test_invalid_theta_v_row_and_z_raise(backend):
    objective = lk.Objective(X, Y, fit_intercept=True, backend=backend)
    for method in (
        objective.loss,
        objective.gradient,
        objective.loss_and_gradient,
        objective.hessian,
    ):
        with pytest.raises(ValueError, match="theta must be flat, with n_parameters = 3"):
            method(W)
    with pytest.raises(ValueError, match="v must be flat"):
        objective.hessp(np.ones(3), W)
    with pytest.raises(ValueError, match=r"X.reshape\(-1, 1\)"):
        lk.score(np.ones(3), W, backend=backend)
    for z in (1j, "1", None):
        with pytest.raises((ValueError, TypeError), match=r"\bz\b"):
            lk.sigmoid(z, backend=backend)


@pytest.mark.parametrize("name", ["fortran", "", None, ["numpy"]])
def test_an_unknown_backend_raises(name):
    calls = [(lk.sigmoid, 0.0), (lk.score, X, W), (lk.gradient, X, Y, W), (lk.Objective, X, Y)]
    for function, *arguments in calls:
        with pytest.raises(ValueError, match="backend must be 'auto' or one of"):
            function(*arguments, backend=name)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("class_count", [None, 3])
def test_inputs_are_unchanged_and_outputs_are_new_arrays(backend, dtype, layout, class_count):
    X, y, w, b, weights = generate_arrays(20, 1, class_count, dtype)
    offset = X @ w.T
    X = LAYOUTS[layout](X)
    theta = w.ravel()
    X_arrays = [X.data, X.indices, X.indptr] if sparse.issparse(X) else [X]
    X_arrays = [] if layout == "packed" else X_arrays
    inputs = [*X_arrays, y, w, b, weights, offset, theta]
    originals = copy.deepcopy(inputs)

    def compute_results():
        options = {"sample_weight": weights, "backend": backend}
        objective = lk.Objective(X, y, l2=1, offset=offset, n_classes=class_count, **options)
        return [
            lk.sigmoid(offset, backend=backend),
            lk.score(X, w, intercept=b, backend=backend),
            lk.log_loss(X, y, w, intercept=b, reduction="none", **options),
            lk.gradient(X, y, w, intercept=b, **options),
            *(
                method(theta)
                for method in (
                    objective.gradient,
                    objective.gradient,
                    objective.hessian,
                    objective.hessian,
                )
            ),
            objective.hessp(theta, theta),
        ]

    first = compute_results()
    for values, original in zip(inputs, originals, strict=True):
        assert_array_equal(values, original)
        values.flags.writeable = False
    second = compute_results()
    for a, b in zip(first, second, strict=True):
        assert_array_equal(a, b)
    for i, result in enumerate(first):
        assert type(result) is np.ndarray and result.flags.writeable
        assert not any(np.shares_memory(result, a) for a in inputs + second + first[:i])


@pytest.mark.parametrize("kind", [bool, float])
@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.csc_array])
def test_sparse_input_is_not_canonicalised_in_place(backend, sparse_type, kind):
    X = sparse_type((np.array([1, 1, 1, 0], kind), [1, 0, 1, 0], [0, 3, 4]), shape=(2, 2))
    objective = lk.Objective(X, [0, 1], backend=backend)
    dense = lk.Objective(X.toarray(), [0, 1], backend=backend)
    assert_allclose(objective.gradient(W), dense.gradient(W))
    assert_allclose(objective.hessian(W), dense.hessian(W))
    assert (X.data.tolist(), X.indices.tolist()) == ([1, 1, 1, 0], [1, 0, 1, 0])


@pytest.mark.parametrize(
    "z",
    [np.arange(-10, 11), np.array(2), np.empty(0), np.empty((2, 0)), [[True]], SOFTMAX_W.T[None]],
)
def test_sigmoid_keeps_the_shape(backend, z):
    p = lk.sigmoid(z, backend=backend)
    assert type(p) is np.ndarray
    assert_allclose(p, 1 / (1 + np.exp(-np.array(z, float))), rtol=1e-15, strict=True)


def test_scalars_give_scalars(backend):
    for z, kind in [(0, np.float64), (0.0, np.float64), (np.float32(0), np.float32)]:
        p = lk.sigmoid(z, backend=backend)
        assert type(p) is kind and p == 0.5
    for row in ([1, -1], sparse.coo_array(np.array([1.0, -1])), pd.Series([1, -1])):
        p = lk.score(row, W, backend=backend)
        assert type(p) is np.float64 and p == 0.5
        assert_allclose(lk.score(row, SOFTMAX_W, backend=backend), np.full(3, 1 / 3), strict=True)


@pytest.mark.parametrize("shape", [(2,), (1, 2), (3, 2)])
@pytest.mark.parametrize("kinds", ["ff", "fd", "df", "ef", "bf", "ll"])
def test_shapes_and_types_of_results(backend, shape, kinds):
    data = X.astype(kinds[0])
    w = np.ones(shape, kinds[1])
    is_softmax = shape[:-1] == (3,)
    p = lk.score(data, w, intercept=np.zeros(shape[:-1]), backend=backend)
    assert (p.shape, p.dtype) == ((3, 3) if is_softmax else (3,), "f" if kinds == "ff" else "d")
    for intercept in (None, np.zeros(3) if is_softmax else 0):
        options = {"intercept": intercept, "backend": backend}
        loss, gradient = lk.loss_and_gradient(data, Y, w, **options)
        assert type(loss) is type(lk.log_loss(data, Y, w, **options)) is float
        assert gradient.shape == (*shape[:-1], 2 if intercept is None else 3)
        assert gradient.dtype == np.float64
        assert lk.log_loss(data, Y[:, None], w, reduction="none", **options).shape == (3,)
        column = lk.loss_and_gradient(data, Y[:, None], w, **options)
        assert column[0] == loss
        assert_array_equal(column[1], gradient, strict=True)


@pytest.mark.parametrize(
    "make_arguments",
    [
        lambda a: (a, np.empty_like(a)),
        lambda a: (a, a),
        lambda a: (a.T,) * 2,
        lambda a: (a[::2, ::3],) * 2,
        lambda a: (a[:, 0],) * 2,
        lambda a: (a, a.T),
        lambda a: (a, a[::-1]),
        lambda a: (a.ravel()[:-1], a.ravel()[1:]),
        lambda a: (a.ravel()[1:], a.ravel()[:-1]),
        lambda a: (a, np.empty(a.shape, a.dtype, "F")),
        lambda a: (a, np.empty(a.shape, "f" if a.dtype == "d" else "d")),
        lambda a: (a, np.empty(a.shape, a.dtype.newbyteorder())),
        lambda a: (a.astype(int), np.empty(a.shape)),
        lambda a: (0.5, np.empty(())),
    ],
)
def test_sigmoid_fills_out(backend, dtype, make_arguments):
    z, out = make_arguments(generate_arrays(50, 50, dtype=dtype)[0])
    expected = lk.sigmoid(z, backend=backend).astype(out.dtype)
    assert lk.sigmoid(z, out=out, backend=backend) is out
    assert_array_equal(out, expected)


@pytest.mark.parametrize("out", [[0.0] * 2, np.zeros(2, int), SOFTMAX_W, np.broadcast_to(W, 2)])
def test_sigmoid_rejects_an_invalid_out(backend, out):
    with pytest.raises((ValueError, TypeError), match="out must be"):
        lk.sigmoid(W, out=out, backend=backend)


def test_corrupt_sparse_matrices_raise(backend):
    code = f"""
        import itertools, re
        import numpy as np
        from scipy import sparse
        import logit_kernels as lk

        X = np.ones((40, 6))
        y = np.zeros(40)
        options = dict(backend={backend!r})
        calls = [
            lambda A: lk.score(A, np.ones(6), **options),
            lambda A: lk.gradient(A, y, np.ones(6, "f"), **options),
            lambda A: lk.log_loss(A, y, np.ones((3, 6)), **options),
            lambda A: lk.Objective(A, y, **options).hessian(np.ones(6)),
        ]
        # A fault is an array's name, an index in it and a value. An index of None truncates it.
        faults = list(itertools.product(["indices"], (0, 100, -1), (-1, 40, 2**31 - 1, 2**32)))
        faults += itertools.product(["indptr"], (0, 3, -1), (-1, 241, 2**31 - 1))
        faults += [("indptr", 3, 1), *((name, None, 0) for name in ("data", "indices", "indptr"))]
        cases = itertools.product(["csr", "csc", "coo", "bsr"], "df?", "iq", faults, calls)
        for case in cases:
            layout, dtype, index_dtype, (array_name, index, value), call = case
            if value > np.iinfo(index_dtype).max or (layout == "coo" and array_name == "indptr"):
                continue
            A = sparse.bsr_array(X.astype(dtype), blocksize=(1, 1)).asformat(layout)
            if (layout, array_name) == ("coo", "indices"):
                array_name = "col"
            if array_name == "col" and value == 2**32:  # SciPy's setter would wrap it into range.
                continue
            array = getattr(A, array_name).astype(dtype if array_name == "data" else index_dtype)
            if index is not None:
                array[index] = value
            setattr(A, array_name, array[:-1] if index is None else array)
            try:
                call(A)
            except ValueError as error:
                if layout in ("csr", "csc") and not re.match("X has", str(error)):
                    print("unclear:", case, error)
            else:
                print("accepted:", case)
        print("done")
    """
    assert run_code(code) == "done"


def test_data_changed_after_checking_cannot_crash(backend):
    code = f"""
        import numpy as np
        from scipy import sparse
        import logit_kernels as lk

        for sparse_type in (sparse.csr_array, sparse.csc_array):
            for method in ("gradient", "hessian"):
                X = sparse_type(np.ones((40, 6)))
                objective = lk.Objective(X, np.zeros(40), backend={backend!r})
                X.indices[100] = 2**31 - 1
                try:
                    getattr(objective, method)(np.ones(6))
                except (ValueError, IndexError):
                    print("rejected")
    """
    assert run_code(code).split() == ["rejected"] * 4


@pytest.mark.parametrize(
    ("name", "instruction_set"),
    [("numba", None), *(("cython", name) for name in lk.get_config()["instruction_sets"])],
)
def test_nothing_is_read_beyond_the_data(name, instruction_set):
    code = f"""
        import ctypes, itertools, mmap
        import numpy as np
        from scipy import sparse
        import logit_kernels as lk

        PAGE_SIZE = mmap.PAGESIZE
        REGION_SIZE = 2**19
        libc = ctypes.CDLL(None)

        def allocate_guarded_memory():
            memory = np.frombuffer(mmap.mmap(-1, REGION_SIZE + 2 * PAGE_SIZE), np.uint8)
            for guard in (memory[:PAGE_SIZE], memory[-PAGE_SIZE:]):
                address = ctypes.c_void_p(guard.ctypes.data)
                assert libc.mprotect(address, ctypes.c_size_t(PAGE_SIZE), 0) == 0
            return memory[PAGE_SIZE:-PAGE_SIZE]

        def copy_next_to_guard_page(values, memory, at_end):
            start = REGION_SIZE - values.nbytes if at_end else 0
            order = "F" if values.flags.fnc else "C"
            array = np.ndarray(values.shape, values.dtype, memory, start, order=order)
            array[...] = values
            return array

        def compute_results(X, y, w, weights, offset):
            options = dict(sample_weight=weights, backend={name!r})
            class_count = 3 if w.ndim == 2 else None
            objective = lk.Objective(X, y, offset=offset, n_classes=class_count, **options)
            theta = w.ravel()
            return np.concatenate([
                lk.score(X, w, backend={name!r}).ravel(),
                lk.log_loss(X, y, w, reduction="none", **options),
                objective.loss_and_gradient(theta)[1],
                objective.hessp(theta, theta),
                objective.hessian(theta).ravel(),
                lk.sigmoid(offset, out=offset, backend={name!r}).ravel(),
            ])

        memory_regions = [allocate_guarded_memory() for _ in range(7)]
        rng = np.random.default_rng(0)
        shapes = itertools.product([1, 7, 16, 17, 64, 259], [1, 2, 3, 5, 7, 9, 15, 17, 33, 67])
        cases = itertools.product(shapes, "df", ["C", "F", "csr", "int8"], [(), (3,)])
        for (n, d), kind, layout, k in cases:
            X, w, weights, offset = (rng.random(s, kind) for s in [(n, d), (*k, d), n, (n, *k)])
            X = (3 * X).astype("int8" if layout == "int8" else kind, "F" if layout == "F" else "C")
            A = sparse.csr_array(X) if layout == "csr" else None
            arrays = [np.ones(n, kind), w, weights, offset]
            expected = compute_results(X if A is None else A, *(a.copy() for a in arrays))
            arrays += [X] if A is None else [A.data, A.indices, A.indptr]
            for at_end in (False, True):
                copies = [
                    copy_next_to_guard_page(array, memory, at_end)
                    for array, memory in zip(arrays, memory_regions)
                ]
                if A is not None:
                    A.data, A.indices, A.indptr = copies[4:]
                actual = compute_results(copies[4] if A is None else A, *copies[:4])
                assert np.allclose(actual, expected, atol=1e-5), (n, d, kind, layout, k)
        print("done")
    """
    assert run_code(code, LOGIT_KERNELS_ISA=instruction_set) == "done"
