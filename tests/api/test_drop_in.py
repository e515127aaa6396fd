"""`sigmoid` as a replacement for `expit`, `out=`, scalar offsets and half-precision data."""

import pickle
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numba
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit

import logit_kernels as lk

BACKENDS = lk.available_backends()
RNG = np.random.default_rng(0)
X = RNG.normal(size=(37, 5))
Y = (RNG.random(37) < 0.5).astype(float)
W = RNG.normal(size=5)
SOFTMAX_W = RNG.normal(size=(3, 5))
FRAME = pd.DataFrame(X, index=np.arange(37) * 2, columns=list("abcde"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_sigmoid_keeps_labels(backend):
    mixed = FRAME.assign(a=np.arange(37))
    for frame in (FRAME, FRAME.astype("f4"), mixed, FRAME.iloc[::2, ::2]):
        pd.testing.assert_frame_equal(lk.sigmoid(frame, backend=backend), expit(frame))
    nullable = pd.Series([0.0, None], dtype="Float64", name="z")
    for series in (FRAME.b, nullable):
        pd.testing.assert_series_equal(lk.sigmoid(series, backend=backend), expit(series))
    array = xr.DataArray(FRAME)
    for labelled in (array, xr.Dataset({"z": array})):
        xr.testing.assert_allclose(lk.sigmoid(labelled, backend=backend), expit(labelled))
    result = lk.sigmoid(pl.Series("z", [0.0, None]), backend=backend)
    assert (result.name, result.to_list()) == ("z", [0.5, None])


@pytest.mark.parametrize("dtype", [pl.Boolean, pl.Int8, pl.Decimal(3, 1), pl.Float32])
def test_a_polars_result_is_float32_only_if_its_input_is(dtype):
    result = lk.sigmoid(pl.Series([0]).cast(dtype))
    assert result.to_list() == [0.5]
    assert result.dtype == (pl.Float32 if dtype == pl.Float32 else pl.Float64)


def test_sigmoid_takes_a_polars_expression():
    frame = pl.DataFrame({"z": [0.0]})
    assert frame.select(lk.sigmoid(pl.col("z"))).item() == 0.5


def test_sigmoid_keeps_a_mask():
    result = lk.sigmoid(np.ma.array([0.0, 1.0], mask=[False, True]))
    assert result.tolist() == [0.5, None]


def test_sigmoid_keeps_lazy_labels():
    lazy = lk.sigmoid(dd.from_pandas(FRAME, npartitions=2))
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(lazy)).compute(), expit(FRAME))
    chunked = lk.sigmoid(xr.DataArray(FRAME).chunk(10))
    assert chunked.chunks is not None
    xr.testing.assert_allclose(chunked.compute(), expit(xr.DataArray(FRAME)))


def test_a_labelled_sigmoid_does_not_warn_about_extreme_values():
    with np.errstate(all="raise"):
        result = lk.sigmoid(pd.Series([-np.inf, -1e300, np.nan, 1e300, np.inf]))
    assert_array_equal(result, [0, 0, np.nan, 1, 1])


def test_a_labelled_sigmoid_converts_objects_and_rejects_text():
    assert lk.sigmoid(pd.Series([0, 0.0], dtype=object, index=[3, 4])).to_dict() == {3: 0.5, 4: 0.5}
    with pytest.raises(TypeError, match="strings in column 'b'"):
        lk.sigmoid(pd.DataFrame({"a": [0.0], "b": ["1"]}))


@pytest.mark.parametrize("backend", BACKENDS)
def test_sigmoid_computes_only_where_the_mask_is_true(backend):
    mask = np.array([True, False, True, True, False])
    out = np.full(X.shape, 7.0)
    assert lk.sigmoid(X, out, where=mask, backend=backend) is out
    assert_allclose(out, np.where(mask, expit(X), 7))
    expected = np.where(mask, expit(X), np.nan)
    assert_allclose(lk.sigmoid(X, where=mask, backend=backend), expected)
    labelled = lk.sigmoid(FRAME, where=mask, backend=backend)
    pd.testing.assert_frame_equal(labelled, pd.DataFrame(expected, FRAME.index, FRAME.columns))


def test_sigmoid_rejects_an_invalid_mask():
    with pytest.raises(TypeError, match="where must hold booleans"):
        lk.sigmoid(W, where=[0, 1, 2, 3, 4])
    with pytest.raises(ValueError, match=r"where must broadcast to z's shape \(5,\)"):
        lk.sigmoid(W, where=[True, False])


@pytest.mark.parametrize("z", [3, -2.5, np.float32(0.3), np.int8(4), True, 10**30])
def test_sigmoid_of_a_scalar_equals_that_of_an_array(z):
    expected = lk.sigmoid(np.array([z]))[0]
    result = lk.sigmoid(z)
    assert (result, type(result)) == (expected, type(expected))


def test_sigmoid_takes_out_as_a_tuple_and_with_any_overlap():
    z = np.linspace(-3, 3, 101)
    expected = lk.sigmoid(z[:-1])
    out = z[1:]
    assert lk.sigmoid(z[:-1], out=(out,)) is out
    assert_array_equal(out, expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("w", [W, SOFTMAX_W], ids=["binary", "softmax"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, lk.pack, lambda X: X[0]])
def test_score_writes_to_out(backend, w, convert):
    expected = lk.score(convert(X), w, backend=backend)
    strided = np.zeros((*expected.shape, 2))[..., 0]
    for out in (np.zeros(expected.shape), strided, np.zeros(expected.shape, "f4")):
        assert lk.score(convert(X), w, out=out, backend=backend) is out
        assert_array_equal(out, expected.astype(out.dtype))


def test_score_allocates_no_result_beside_out():
    tall = np.zeros((100_000, 2))
    out = np.empty(len(tall))
    tracemalloc.start()
    lk.score(tall, W[:2], out=out, offset=0.5)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < out.nbytes / 10


def test_score_may_overwrite_its_own_input():
    values = np.asfortranarray(RNG.normal(size=(20_000, 3)))
    offset = RNG.normal(size=20_001)
    expected = lk.score(values, W[:3], offset=offset[:-1])
    assert_array_equal(lk.score(values, W[:3], offset=offset[:-1], out=offset[1:]), expected)
    expected = lk.score(values[::-1], W[:3])
    assert_array_equal(lk.score(values[::-1], W[:3], out=values[:, 1]), expected)


def test_score_rejects_an_invalid_out():
    with pytest.raises(ValueError, match=r"the result's shape \(37,\); its shape is \(36,\)"):
        lk.score(X, W, out=np.empty(36))
    with pytest.raises(TypeError, match="out must be a NumPy array of floats"):
        lk.score(X, W, out=np.empty(37, int))
    with pytest.raises(TypeError, match="Dask"):
        lk.score(da.from_array(X), W, out=np.empty(37))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("offset", [0.75, 2, np.float32(0.5)])
@pytest.mark.parametrize("w", [W, SOFTMAX_W], ids=["binary", "softmax"])
def test_a_scalar_offset_is_added_to_every_score(backend, offset, w):
    full = np.full((37, *w.shape[:-1]), offset, float)
    expected = lk.score(X, w, offset=full, backend=backend)
    for matrix in (X, sparse.csc_array(X), da.from_array(X, chunks=(10, 5))):
        assert_allclose(lk.score(matrix, w, offset=offset, backend=backend), expected)
    assert_allclose(lk.score(X[0], w, offset=offset, backend=backend), expected[0])
    assert_allclose(
        lk.gradient(X, Y, w, offset=offset, backend=backend),
        lk.gradient(X, Y, w, offset=full, backend=backend),
    )


def test_a_fit_takes_a_scalar_offset():
    plain = lk.LogisticRegression().fit(X, Y)
    shifted = lk.LogisticRegression().fit(X, Y, offset=2.0)
    assert_allclose(shifted.intercept_, plain.intercept_ - 2)
    assert_allclose(shifted.predict_proba(X, offset=2.0), plain.predict_proba(X))


def test_compiled_code_takes_out_and_a_scalar_offset():
    @numba.njit
    def score_into(X, w, out):
        return lk.score(X, w, offset=0.5, out=out)

    out = np.empty(37)
    score_into(X, W, out)
    assert_allclose(out, expit(X @ W + 0.5))
    with pytest.raises(ValueError, match="the result's shape"):
        score_into(X, W, out[1:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_half_precision_value_is_read_exactly(backend, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        widened = values.astype(float)
    # A label of 0 and a large score make each row's loss that score, without rounding.
    for index in (slice(None), slice(None, None, 3)):
        arguments = np.zeros(len(values[index])), [2.0**200]
        with np.errstate(invalid="ignore"):
            losses, expected = (
                lk.log_loss(column[index, None], *arguments, reduction="none", backend=backend)
                for column in (values, widened)
            )
        assert_array_equal(losses, expected)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("order", "CF")
def test_half_precision_data_gives_the_results_of_its_float64_copy(dtype, order):
    half = X.astype(dtype, order=order)
    widened = half.astype(float)
    assert_array_equal(lk.sigmoid(half), lk.sigmoid(widened))
    for matrix in (half, lk.pack(half), da.from_array(half, chunks=(10, 5))):
        assert_allclose(lk.gradient(matrix, Y.astype(dtype), W), lk.gradient(widened, Y, W))
    objective = pickle.loads(pickle.dumps(lk.Objective(half, Y)))
    assert_allclose(objective.hessian(W), lk.Objective(widened, Y).hessian(W))
    for options in ({}, {"l1_ratio": 1}, {"C": np.inf}, {"penalty": "firth"}):
        model = lk.LogisticRegression(**options).fit(half, Y.astype(dtype))
        expected = lk.LogisticRegression(**options).fit(widened, Y)
        assert_allclose(model.predict_proba(half), expected.predict_proba(widened), rtol=1e-6)
    assert_allclose(model.summary(half, Y).std_error, expected.summary(widened, Y).std_error)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_half_precision_data_is_not_copied(dtype, library):
    values = RNG.integers(-4, 4, size=(20_000, 100)) / 4
    w = RNG.normal(size=100)
    half = values.astype(dtype)
    if library == "torch":
        torch = pytest.importorskip("torch")
        half = torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True)
    tracemalloc.start()
    result = lk.score(half, w)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < values.size / 4
    assert_allclose(result, lk.score(values, w), rtol=1e-13)
