"""Every backend matches the reference, at every size boundary and for every form of input."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support.helpers import LAYOUTS, assert_matches_reference, generate_arrays

import logit_kernels as lk
from logit_kernels.tuning import CACHED_BYTES


def add_neighbours(*sizes):
    """Return each of `sizes`, with the integers just below and above it."""
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


def check_shapes(backend, dtype, layout, class_count, shapes):
    for i, (rows, columns) in enumerate(shapes):
        density = 0.7 if layout.startswith("cs") else 1
        X, y, w, b, weights = generate_arrays(rows, columns, class_count, dtype, density)
        # The shapes cycle through the four combinations of an intercept and weights.
        b = b if i % 4 < 2 else None
        weights = weights if i % 2 else None
        form = LAYOUTS[layout](X), y, w, weights
        assert_matches_reference(backend, X, y, w, b, weights, form)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("class_count", [None, 3])
def test_every_row_boundary(backend, dtype, layout, class_count):
    row_counts = add_neighbours(2, 4, 8, 16, 32, 64)
    column_counts = [3]
    if backend != "python":  # The Python backend has no blocks.
        row_counts += add_neighbours(128, 256, 512, 1024, 2048)
        column_counts = [1, 3, 18]
    shapes = [(n, d) for d in column_counts for n in row_counts]
    check_shapes(backend, dtype, layout, class_count, shapes)


@pytest.mark.parametrize("layout", ["C", "F", "csr"])
@pytest.mark.parametrize("class_count", [None, 2, 3, 5, 10, 17])
def test_every_column_boundary(backend, dtype, layout, class_count):
    shapes = [(37, d) for d in [*range(1, 22), *add_neighbours(24, 32, 48, 64, 80, 128, 256)]]
    shapes = shapes[:3] if backend == "python" else [*shapes, (530, 67), (9, 1025)]
    check_shapes(backend, dtype, layout, class_count, shapes)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_very_wide_rows(backend, dtype, layout):
    columns = [2049] if backend == "python" else [*add_neighbours(4096), 20_001]
    for class_count in (None, 3):
        check_shapes(backend, dtype, layout, class_count, [(5, d) for d in columns])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_slab_and_chunk_boundaries(backend, dtype, layout):
    if backend == "python":
        check_shapes(backend, dtype, layout, None, [(32769, 1)])
        return
    check_shapes(backend, dtype, layout, None, [(n, 2) for n in [*add_neighbours(32768), 98_305]])
    check_shapes(backend, dtype, layout, 3, [(3001, 70), (32769, 2)])


@pytest.mark.parametrize("columns", [5, 33, 100, 257, 1535])
@pytest.mark.parametrize("backend", ["numba", "cython"])
def test_data_larger_than_the_cache(backend, dtype, columns):
    rows = CACHED_BYTES // (columns * np.dtype(dtype).itemsize) + 3
    X, y, w, b, weights = generate_arrays(rows, columns, None, dtype)
    theta = np.append(w, b).astype(dtype)
    direction = np.cos(np.arange(columns + 1.0)).astype(dtype)

    def compute_results(name):
        objective = lk.Objective(X, y, sample_weight=weights, fit_intercept=True, backend=name)
        p = lk.score(X, w, intercept=b, backend=name)
        return p, *objective.loss_and_gradient(theta), objective.hessp(theta, direction)

    tolerance = 1e-13 if dtype == np.float64 else 1e-5
    for actual, expected in zip(compute_results(backend), compute_results("numpy"), strict=True):
        assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("class_count", [None, 3])
@pytest.mark.parametrize(
    "lengths",
    [
        [2047, 1, 2048, 0, 2049, 3],
        [0, 0, 4097, 0, 4096, 0],
        [1024, 1024, 1024, 1023, 2],
        [0] * 1100 + [5] + [0] * 1100,
        list(range(70)),
        [0, 0, 0],
    ],
    ids=["block", "longer", "halves", "gaps", "ramp", "empty"],
)
def test_sparse_row_lengths(backend, dtype, class_count, lengths):
    X, y, w, b, weights = generate_arrays(len(lengths), max(lengths) + 3, class_count, dtype)
    rng = np.random.default_rng(0)
    for row, length in zip(X, lengths, strict=True):
        row[rng.permutation(len(row))[length:]] = 0
    assert_matches_reference(backend, X, y, w, b, weights, (sparse.csr_array(X), y, w, weights))


def as_unaligned(values):
    memory = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    memory[...] = values
    return memory


def as_record_field(values):
    records = np.zeros(values.shape, [("flag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def as_read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def embed_in_nans(values, step, order):
    memory = np.full([abs(step) * size + 5 for size in values.shape], np.nan, values.dtype, order)
    view = memory[tuple(slice(2, 2 + abs(step) * size) for size in values.shape)]
    view = view[(slice(None, None, step),) * values.ndim]
    view[...] = values
    return view


VIEWS = {
    "window": lambda a: embed_in_nans(a, 1, "C"),
    "window-F": lambda a: embed_in_nans(a, 1, "F"),
    "strided": lambda a: embed_in_nans(a, 2, "C"),
    "strided-F": lambda a: embed_in_nans(a, 3, "F"),
    "reversed": lambda a: embed_in_nans(a, -1, "C"),
    "reversed-F": lambda a: embed_in_nans(a, -2, "F"),
    "rows-reversed": lambda a: a[::-1].copy()[::-1],
    "columns-reversed-F": lambda a: a[..., ::-1].copy("F")[..., ::-1],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": as_unaligned,
    "record": as_record_field,
    "read-only": as_read_only,
    "nothing-masked": np.ma.array,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("class_count", [None, 3])
def test_views(backend, dtype, view, class_count):
    for shape in [(19, 3)] if backend == "python" else [(1031, 3), (131, 37)]:
        X, y, w, b, weights = generate_arrays(*shape, class_count, dtype)
        form = [VIEWS[view](values) for values in (X, y, w, weights)]
        b = VIEWS[view](b) if class_count else b
        assert_matches_reference(backend, X, y, w, b, weights, form)
        assert_array_equal(lk.sigmoid(form[0], backend=backend), lk.sigmoid(X, backend=backend))


@pytest.mark.parametrize("class_count", [None, 3])
def test_broadcast_and_overlapping_views(backend, dtype, class_count):
    X, y, w, b, weights = generate_arrays(150, 5, class_count, dtype)
    windows = np.lib.stride_tricks.sliding_window_view(X.ravel()[:154], 5)
    for view in (X[:1], X[:, :1], X[0, 0], windows):
        view = np.broadcast_to(view, X.shape)
        weight = np.broadcast_to(weights[0], 150)
        assert_matches_reference(backend, view, y, w, b, weight)
    assert_matches_reference(backend, X, y, np.broadcast_to(w[..., :1], w.shape), b)


@pytest.mark.parametrize("kind", [*"?bBhHiIlLqQefdg", ">i2", ">u4", ">i8", ">f2", ">f4", ">g"])
def test_every_real_dtype(backend, dtype, kind):
    for class_count, order in ((None, "C"), (3, "F")):
        X, y, w, b, weights = generate_arrays(
            19 if backend == "python" else 531, 5, class_count, dtype
        )
        X = (3 * (abs(X) if np.dtype(kind).kind == "u" else X)).astype(kind, order)
        y = y.astype(kind)
        weights = (3 * weights).astype(kind)
        assert_matches_reference(backend, X, y, w, b, weights)
        assert_matches_reference(backend, X, y, abs(3 * w).astype(kind), b)
        z = X.astype("f" if X.dtype.char == "f" else "d")
        assert_array_equal(lk.sigmoid(X, backend=backend), lk.sigmoid(z, backend=backend))


@pytest.mark.parametrize("kind", "bBhHiIlL")
def test_extreme_integers(backend, kind):
    info = np.iinfo(kind)
    X = np.array([[info.min], [info.max], [info.max // 2 + 1]], kind)
    assert_matches_reference(backend, X, np.array([0, 1, 0]), np.array([1 / info.max]))


def test_every_float16_and_any_true_byte(backend):
    z = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):  # Some values are signalling NaNs.
        widened = z.astype(float)
    assert_array_equal(lk.sigmoid(z, backend=backend), lk.sigmoid(widened, backend=backend))
    flags = np.array([0, 1, 2, 255], np.uint8).view(bool)
    assert_matches_reference(backend, flags[:, None], flags, np.ones(1))


@pytest.mark.parametrize("order", "CF")
def test_memory_maps(backend, dtype, order, tmp_path):
    X, y, w, b, weights = generate_arrays(130, 7, dtype=dtype)
    form = []
    for i, values in enumerate((X, y, w, weights)):
        np.save(tmp_path / f"{i}.npy", values.copy(order))
        form.append(np.load(tmp_path / f"{i}.npy", mmap_mode="r"))
    assert_matches_reference(backend, X, y, w, b, weights, form)


@pytest.mark.parametrize("class_count", [None, 3])
def test_lists_and_frames(backend, class_count):
    pd, pl = map(pytest.importorskip, ("pandas", "polars"))
    X, y, w, b, weights = generate_arrays(40, 4, class_count)
    columns = {"a": X[:, 0], "b": X[:, 1] > 0, "c": np.int8(3 * X[:, 2]), "d": np.float32(X[:, 3])}
    X = np.column_stack(list(columns.values()))
    index = np.arange(40)[::-1]
    forms = [
        (X.tolist(), y.tolist(), w.tolist(), tuple(weights)),
        (X.astype(object), y.astype(object), w.astype(object), weights.astype(object)),
        (pd.DataFrame(X), pd.DataFrame(y), w, pd.Series(weights, index)),
        (pd.DataFrame(columns, index), pd.Series(y), w, pd.Series(weights)),
        (pd.DataFrame(columns).convert_dtypes(), pd.Series(y).astype("Int64"), w, weights),
        (
            pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
            pd.Series(y, dtype="category"),
            w,
            weights,
        ),
        (pd.DataFrame(X).astype(pd.SparseDtype(float, 1)), y, w, weights),
        (pl.DataFrame(X), pl.DataFrame({"y": y}), w, pl.Series(weights)),
        (pl.DataFrame(columns), pl.Series(y).cast(pl.Int8), w, weights),
    ]
    for form in forms:
        assert_matches_reference(backend, X, y, w, b, weights, form)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_float32_frames_stay_float32(backend, library):
    frame = pytest.importorskip(library).DataFrame
    X, y, w, b, _ = generate_arrays(40, 4, dtype="float32")
    assert_matches_reference(backend, X, y, w, b, None, (frame(X), y, w, None))


@pytest.mark.parametrize("name", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("kind", ["float64", "float32", "bool", "int8", "uint64", "longdouble"])
def test_sparse_formats(backend, name, kind):
    for class_count, container, dtype in ((None, "matrix", "float64"), (3, "array", "float32")):
        X, y, w, b, weights = generate_arrays(24, 6, class_count, dtype, density=0.3)
        X = abs(3 * X).astype(kind)
        form = getattr(sparse, f"{name}_{container}")(X), y, w, weights
        assert_matches_reference(backend, X, y, w, b, weights, form)


@pytest.mark.parametrize("sparse_class", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("kind", ["float64", "float32", "bool", "int8"])
def test_unsorted_and_repeated_indices(backend, sparse_class, index, kind):
    rng = np.random.default_rng(0)
    starts = np.cumsum([0, 0, 40, 3, 0, 17, 1, 0])
    indices = rng.integers(7, size=61)
    values = rng.integers(1, 4, 61).astype(kind)
    for class_count, view in ((None, as_read_only), (3, lambda a: np.repeat(a, 2)[::2])):
        X = sparse_class((values, indices, starts), shape=(7, 7))
        dense = X.toarray()
        X.data, X.indices, X.indptr = map(
            view, (values, indices.astype(index), starts.astype(index))
        )
        _, y, w, b, weights = generate_arrays(7, 7, class_count)
        assert_matches_reference(backend, dense, y, w, b, weights, (X, y, w, weights))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("class_count", [None, 3])
def test_no_columns_and_no_rows(backend, dtype, layout, class_count):
    check_shapes(backend, dtype, layout, class_count, [(n, 0) for n in (1, 17, 40, 1100)])
    for columns in (0, 4):
        X, y, w, b, _ = generate_arrays(0, columns, class_count, dtype)
        X = LAYOUTS[layout](X)
        options = {"intercept": b, "backend": backend}
        assert lk.score(X, w, **options).shape == (0, *b.shape)
        assert lk.log_loss(X, y, w, reduction="none", **options).shape == (0,)
        loss, gradient = lk.loss_and_gradient(X, y, w, reduction="sum", **options)
        assert loss == 0
        assert_array_equal(gradient, np.zeros((*b.shape, columns + 1)), strict=True)


PROBLEM_STRATEGY = st.builds(
    generate_arrays,
    row_count=st.integers(1, 70),
    column_count=st.integers(1, 40),
    class_count=st.sampled_from([None, None, 2, 5]),
    density=st.sampled_from([0.1, 1.0]),
    seed=st.integers(0, 1000),
)


@given(
    data=PROBLEM_STRATEGY, layout=st.sampled_from(list(LAYOUTS)), scale=st.sampled_from([0, 1, 30])
)
def test_random_problems_with_fractional_labels(backend, data, layout, scale):
    X, y, w, b, weights = data
    if w.ndim == 1:
        y = np.clip(weights - 0.5, 0, 1)
    w = scale * w
    assert_matches_reference(backend, X, y, w, b, weights, (LAYOUTS[layout](X), y, w, weights))


@given(data=PROBLEM_STRATEGY)
def test_integer_weights_equal_repeated_rows(backend, data):
    X, y, w, b, weights = data
    counts = np.rint(weights).astype(int)
    counts[0] = 3
    options = {"intercept": b, "backend": backend}
    weighted = lk.loss_and_gradient(X, y, w, sample_weight=counts, **options)
    repeated = lk.loss_and_gradient(X.repeat(counts, axis=0), y.repeat(counts), w, **options)
    for actual, expected in zip(weighted, repeated, strict=True):
        assert_allclose(actual, expected, rtol=1e-13, atol=1e-13)


@given(z=arrays(float, st.integers(1, 40), elements=st.floats(allow_nan=False)))
def test_symmetries(backend, z):
    p = lk.sigmoid(z, backend=backend)
    X = z[:, None]
    ones = np.ones(len(z))
    assert ((p >= 0) & (p <= 1)).all()
    assert_allclose(p + lk.sigmoid(-z, backend=backend), 1, rtol=1e-15)
    options = {"reduction": "none", "backend": backend}
    losses = lk.log_loss(X, ones, [1], **options)
    assert_allclose(lk.log_loss(-X, 1 - ones, [1], **options), losses, rtol=4e-15, atol=3e-308)
    two_classes = lk.log_loss(X, ones, [[-0.5], [0.5]], **options)
    assert_allclose(two_classes, losses, rtol=4e-15, atol=3e-308)


@pytest.mark.parametrize("class_count", [1, 3])
@pytest.mark.parametrize("form", ["few rows", "short columns", "few entries"])
def test_staged_passes_match_numpy(compiled, dtype, class_count, form):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5, 40_000) if form == "few rows" else (37, 1100)).astype(dtype)
    if form == "few entries":
        X = sparse.csr_array(X * (rng.random(X.shape) < 0.02))
    elif form == "short columns":
        X = np.asfortranarray(X)
    y = np.arange(X.shape[0]) % max(class_count, 2)
    weights = rng.random(X.shape[0])
    theta = (rng.normal(size=class_count * (X.shape[1] + 1)) / X.shape[1] ** 0.5).astype(dtype)
    options = {"fit_intercept": True, "sample_weight": weights}
    options["n_classes"] = class_count if class_count > 1 else None
    w = theta.reshape(class_count, -1)[:, :-1]

    def compute_results(backend):
        objective = lk.Objective(X, y, backend=backend, **options)
        p = lk.score(X, w, backend=backend)
        return *objective.loss_and_gradient(theta), objective.hessp(theta, theta), p

    tolerance = 1e-12 if dtype == np.float64 else 1e-5
    for actual, expected in zip(compute_results(compiled), compute_results("numpy"), strict=True):
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=tolerance * np.max(np.abs(expected)), strict=True
        )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_the_hessian_at_every_edge_of_a_tile(compiled, dtype, order, fit_intercept):
    rng = np.random.default_rng(0)
    for columns in [*range(70), *add_neighbours(96, 128)]:
        rows = (1, 17, 65, 300)[columns % 4] + columns % 3
        X = rng.normal(size=(rows, columns)).astype(dtype, order=order)
        objective = lk.Objective(
            X, np.arange(rows) % 2, fit_intercept=fit_intercept, backend=compiled
        )
        Z = np.column_stack([X, np.ones((rows, int(fit_intercept)))])
        hessian = objective.hessian(np.zeros(objective.n_parameters, dtype))
        assert_allclose(hessian, Z.T @ Z / (4 * rows), rtol=0, atol=20 * np.finfo(dtype).eps)
