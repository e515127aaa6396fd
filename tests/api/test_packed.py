"""`lk.pack` stores a matrix in fewer bytes, and gives the same results as the original."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import cross_val_score
from support.helpers import assert_matches_reference, generate_arrays

import logit_kernels as lk

# Each kind of column has the bytes that a packed value may take, and a generator of n values.
COLUMN_KINDS = {
    "genotypes": (1, lambda rng, n: rng.integers(0, 3, n)),
    "tiny": (1, lambda rng, n: rng.integers(0, 32, n)),
    "uint8": (1, lambda rng, n: rng.integers(0, 256, n)),
    "int8": (1, lambda rng, n: rng.integers(-128, 128, n)),
    "uint16": (2, lambda rng, n: rng.integers(0, 2**16, n)),
    "int16": (2, lambda rng, n: rng.integers(-(2**15), 2**15, n)),
    "int32": (4, lambda rng, n: rng.integers(-(2**31), 2**31, n)),
    "float32": (4, lambda rng, n: rng.normal(size=n).astype("f4")),
    "float64": (8, lambda rng, n: rng.normal(size=n)),
    "pixels": (1, lambda rng, n: rng.integers(0, 256, n) / 255),
    "prices": (2, lambda rng, n: rng.integers(0, 10_000, n) / 100),
    "dummies": (0.5, lambda rng, n: rng.random(n) < 0.02),
    "counts": (0.5, lambda rng, n: rng.poisson(2, n) * (rng.random(n) < 0.02)),
    "rare": (0.5, lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.02) + 0.0),
    "empty": (0, lambda rng, n: np.zeros(n)),
}
MIXED_KINDS = [*COLUMN_KINDS, *["uint8", "dummies", "counts"] * 9]


def generate_matrix(row_count, kinds=MIXED_KINDS, seed=0):
    rng = np.random.default_rng(seed)
    return np.column_stack([COLUMN_KINDS[kind][1](rng, row_count) for kind in kinds]).astype(float)


def generate_arguments(X, classes=None):
    """Return labels, coefficients scaled to the columns of X, intercepts and weights."""
    _, y, w, b, weights = generate_arrays(*X.shape, classes, X.dtype.name)
    return y, w / np.maximum(1, abs(X).max(axis=0, initial=0)), b, weights


def unpack_matrix(packed):
    values = packed._design.take_rows(slice(None)).values
    if sparse.issparse(values):  # toarray would turn -0.0 into 0.0.
        entries = values.tocoo()
        values = np.zeros(packed.shape, values.dtype)
        values[entries.coords] = entries.data
    return values


@pytest.mark.parametrize("classes", [None, 2, 5, 13])
@pytest.mark.parametrize("row_count", [1, 33, 300, 2500])
def test_every_type_matches_the_reference(backend, row_count, classes):
    X = generate_matrix(min(row_count, 70) if backend == "python" else row_count)
    y, w, b, weights = generate_arguments(X, classes)
    for source in (X, sparse.csr_array(X)):
        assert_matches_reference(backend, X, y, w, b, weights, (lk.pack(source), y, w, weights))


@pytest.mark.parametrize("classes", [None, 3, 20])
@pytest.mark.parametrize(
    "kinds", [["uint8", "int8", "uint16", "int16", "float32"] * 15, MIXED_KINDS]
)
def test_float32_stays_float32(compiled, kinds, classes):
    X = generate_matrix(1500, kinds).astype("f4")
    y, w, b, weights = generate_arguments(X, classes)
    assert_matches_reference(compiled, X, y, w, b, weights, (lk.pack(X), y, w, weights))


@given(
    row_count=st.integers(1, 700),
    kinds=st.lists(st.sampled_from(MIXED_KINDS), min_size=1, max_size=80),
    classes=st.sampled_from([None, None, 3, 12]),
)
def test_any_mixture_of_column_kinds_in_cython(row_count, kinds, classes):
    X = generate_matrix(row_count, kinds)
    y, w, *_ = generate_arguments(X, classes)
    packed = lk.pack(np.asfortranarray(X))
    assert unpack_matrix(packed).tobytes() == X.tobytes()
    assert_matches_reference("cython", X, y, w, converted=(packed, y, w, None))


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize("column_count", [3000, 400_000])
def test_text_with_long_and_empty_rows(compiled, column_count, classes):
    rng = np.random.default_rng(0)
    lengths = np.r_[0, 2500, 0, rng.poisson(30, 5000)]
    # A row's columns are unsorted, and may have duplicates.
    columns = (column_count * rng.random(lengths.sum()) ** 2).astype(int)
    X = sparse.csr_array((np.ones(len(columns)), columns, np.r_[0, lengths.cumsum()]))
    _, y, *_ = generate_arrays(len(lengths), 1, classes)
    w = rng.normal(size=(classes, X.shape[1]) if classes else X.shape[1]) / 9
    packed = lk.pack(X)
    assert_array_equal(X.indices, columns)
    actual, expected = (
        lk.loss_and_gradient(matrix, y, w, backend=compiled) for matrix in (packed, X)
    )
    assert_allclose(np.append(*actual), np.append(*expected), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("classes", [None, 3])
def test_hessians(backend, classes):
    X = generate_matrix(40 if backend == "python" else 900)
    y, w, b, weights = generate_arguments(X, classes)
    theta = np.append(w, b[..., None], axis=-1).ravel()
    options = {"fit_intercept": True, "sample_weight": weights, "n_classes": classes}
    objective = lk.Objective(lk.pack(X), y, backend=backend, **options)
    reference = lk.Objective(X, y, **options)
    expected = reference.hessian(theta)
    diagonal = expected.diagonal() + 1e-100
    scales = np.sqrt(np.outer(diagonal, diagonal))
    assert_allclose(objective.hessian(theta) / scales, expected / scales, atol=1e-12)
    assert_allclose(
        objective.hessp(theta, theta), reference.hessp(theta, theta), rtol=1e-9, atol=1e-14
    )


@pytest.mark.parametrize("kind", COLUMN_KINDS)
def test_each_column_takes_its_narrowest_type(kind):
    X = generate_matrix(8000, [kind] * 20)
    packed = lk.pack(X)
    assert packed.shape == X.shape
    assert packed.nbytes <= X.size * COLUMN_KINDS[kind][0] + 600
    assert unpack_matrix(packed).tobytes() == X.tobytes()


@pytest.mark.parametrize("kind", ["tiny", "uint8", "int16", "pixels", "prices", "dummies", "empty"])
@pytest.mark.parametrize(
    "value", [-0.0, np.nan, -np.inf, 32, 256, -129, 2**16, 2**31, 2**53, 0.1, 1 / 3, 5e-324, 1e300]
)
def test_one_exceptional_value_is_stored_exactly(kind, value):
    X = generate_matrix(4000, [kind] * 10)
    X[-1, 3] = value
    packed = lk.pack(X)
    assert (
        unpack_matrix(packed).tobytes()
        == unpack_matrix(pickle.loads(pickle.dumps(packed))).tobytes()
        == X.tobytes()
    )


@pytest.mark.parametrize("magnitude", [1e-300, 1e-9, 1.99, 2, 3.99, 4, 1e9, 1e290])
def test_tiny_values_with_factors_of_any_magnitude_in_cython(magnitude):
    X = generate_matrix(100, ["tiny"] * 300)
    y, w, *_ = generate_arguments(X)
    packed = lk.pack(X)
    w[7] = magnitude
    options = {"sample_weight": np.full(100, magnitude), "reduction": "sum"}
    assert_allclose(lk.log_loss(packed, y, w), lk.log_loss(X, y, w), rtol=1e-13)
    assert_allclose(
        lk.gradient(packed, y, w, **options), lk.gradient(X, y, w, **options), rtol=1e-10
    )


def test_nan_in_w_reaches_rows_whose_zero_is_not_stored(backend):
    X = generate_matrix(50)
    for column in (MIXED_KINDS.index("empty"), MIXED_KINDS.index("dummies")):
        w = np.where(np.arange(len(MIXED_KINDS)) == column, np.nan, 0)
        assert np.isnan(lk.score(lk.pack(X), w, backend=backend)).all()


def test_a_frequent_sparse_column_is_summed_accurately_in_cython():
    row_count = 4_000_000
    entry_count = row_count // 20
    coordinates = np.arange(entry_count), [0] * entry_count  # They are adjacent, as in sorted data.
    X = sparse.csr_array((np.ones(entry_count), coordinates), (row_count, 2))
    actual = lk.gradient(lk.pack(X), np.zeros(row_count), [0.3, 0], reduction="sum")[0]
    assert actual == pytest.approx(entry_count * lk.sigmoid(0.3), rel=1e-13)


@pytest.mark.parametrize("shape", [(0, 3), (5, 0), (0, 0)])
@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_empty_matrices(shape, to_matrix):
    packed = pickle.loads(pickle.dumps(lk.pack(to_matrix(np.zeros(shape)))))
    assert_array_equal(lk.score(packed, np.ones(shape[1])), np.full(shape[0], 0.5))


@pytest.mark.parametrize("kinds", [MIXED_KINDS, ["float64"] * 3])
def test_pack_copies_the_matrix(kinds):
    X = generate_matrix(100, kinds)
    packed = lk.pack(X)
    original = X.copy()
    X[:] = 7
    assert_array_equal(unpack_matrix(packed), original)
    assert lk.pack(packed) is packed


def test_a_memory_map_is_read_a_slab_at_a_time(tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", "i2", (400_000, 50))
    X[:] = np.arange(50)
    tracemalloc.start()
    packed = lk.pack(X)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < packed.nbytes + 3e6 * lk.get_config()["threads"]


@pytest.mark.parametrize("kinds", [["uint8", "dummies", "prices"] * 5, ["dummies"] * 300])
@pytest.mark.parametrize("options", [{}, {"l1_ratio": 1}])
@pytest.mark.parametrize("classes", [None, 3])
def test_estimators(kinds, options, classes):
    X = generate_matrix(3000, kinds)
    X[:, 0] += 1e6
    y = generate_arguments(X, classes)[0]
    packed = lk.pack(X)
    actual, expected = (
        lk.LogisticRegression(tol=1e-11, **options).fit(matrix, y) for matrix in (packed, X)
    )
    assert_allclose(actual.predict_proba(packed), expected.predict_proba(X), atol=1e-4)


def test_cross_validation():
    X = generate_matrix(300, ["uint8", "dummies"] * 4)
    y = generate_arguments(X)[0]
    packed = lk.pack(X)
    model = lk.LogisticRegression()
    assert_array_equal(cross_val_score(model, packed, y), cross_val_score(model, X, y))
    searches = [lk.LogisticRegressionCV(Cs=3).fit(matrix, y) for matrix in (packed, X)]
    assert_allclose(searches[0].scores_, searches[1].scores_, rtol=1e-4)


def test_an_objective_pickles_with_public_names_alone():
    X = generate_matrix(200)
    y, w, *_ = generate_arguments(X)
    objective = lk.Objective(lk.pack(X), y)
    pickled = pickle.dumps(objective)
    assert b"logit_kernels." not in pickled
    assert pickle.loads(pickled).loss(w) == objective.loss(w)


@pytest.mark.parametrize(
    ("X", "like", "message"),
    [
        (np.ones(3), None, "must be 2-D"),
        ([["a"]], None, "holds strings"),
        (np.ones((2, 2), complex), None, "Complex"),
        (np.ones((2, 2)), np.ones((2, 2)), "like must be"),
        (np.ones((2, 2)), lk.pack(np.ones((2, 3))), "like has 3"),
        (sparse.csr_array(([1.0], [5], [0, 1]), (1, 2)), None, "sparse indices"),
    ],
)
def test_invalid_input_raises(X, like, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lk.pack(X, like)
