"""Frames, series and labels from pandas, Polars, Arrow and xarray."""

from decimal import Decimal

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold

import logit_kernels as lk

NULLABLE_DTYPES = ("Int64", "Float32", "boolean", "int8[pyarrow]", "object")


@pytest.mark.parametrize("repeat_count", [1, 400])
@pytest.mark.parametrize("other_column", [[4, 5, 6], [True, False, True]])
@pytest.mark.parametrize("column_dtype", NULLABLE_DTYPES)
def test_missing_values_in_pandas_are_nan(column_dtype, other_column, repeat_count):
    column = pd.Series([None, 1, 0], dtype=object).astype(column_dtype)
    frame = pd.DataFrame({"a": other_column, "b": column})
    frame = pd.concat([frame] * repeat_count)
    expected = lk.sigmoid([np.nan, 1, 0] * repeat_count)
    assert_array_equal(lk.score(frame, [0, 1]), expected)
    z = np.array([np.nan, 1, 0] * repeat_count, "f4" if column_dtype == "Float32" else "f8")
    assert_array_equal(lk.sigmoid(frame.b), lk.sigmoid(z))
    with pytest.raises(ValueError, match="NaN in column 'b'"):
        lk.LogisticRegression().fit(frame, [0, 1, 0] * repeat_count)


@pytest.mark.parametrize("values", [[None, True, False], [None, 1, 0], [None, 1.0, 0.0]])
@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_nulls_in_polars_and_arrow_are_nan(library, values):
    frame = library({"a": [True, False, True], "b": values})
    expected = lk.sigmoid([np.nan, 1, 0])
    assert_array_equal(lk.score(frame, [0, 1]), expected)
    assert_array_equal(lk.sigmoid(frame["b"]), expected)


@pytest.mark.parametrize(
    "frame",
    [
        *(
            pd.DataFrame({"age": [1, 2], "town": pd.Series(["1", "2"], dtype=kind)})
            for kind in (object, "string", "category")
        ),
        *(
            pl.DataFrame({"age": [1, 2], "town": pl.Series(["1", "2"], dtype=kind)})
            for kind in (pl.String, pl.Categorical)
        ),
    ],
)
def test_a_string_column_is_named(frame):
    with pytest.raises(TypeError, match=r"(strings|categories) in column 'town'. Pass lk.pack"):
        lk.score(frame, [0, 1])


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_a_prediction_names_the_column_that_is_not_finite(library):
    model = lk.LogisticRegression().fit(library({"a": [0.0, 1], "b": [1.0, 0]}), [0, 1])
    with pytest.raises(ValueError, match="infinity in column 'b'"):
        model.predict(library({"a": [0.0, 1], "b": [1.0, -np.inf]}))


@pytest.mark.parametrize("labels", [[3, 7], [False, True], ["no", "yes"], [1, 2, 3]])
@pytest.mark.parametrize(
    "container",
    [
        *(pa.array, pl.Series, lambda values: pa.chunked_array([values])),
        *(lambda values: np.array(values, object), lambda values: pd.Series(values, dtype=object)),
    ],
)
def test_labels_in_any_container(container, labels):
    X = np.repeat(np.eye(len(labels)), 3, axis=0)
    y = container(np.repeat(labels, 3).tolist())
    model = lk.LogisticRegression().fit(X, y)
    assert model.classes_.tolist() == labels
    assert model.score(X, y) == 1


@pytest.mark.parametrize("container", [list, tuple, pd.Series, pd.Categorical])
@pytest.mark.parametrize("labels", [["a", "b", np.nan], ["a", "a", np.nan], [0, 1, None]])
def test_a_missing_label_is_no_class(labels, container):
    with pytest.raises(ValueError, match=r"NaN|missing"):
        lk.LogisticRegression().fit(np.eye(3), container(labels))


def test_a_class_may_be_called_nan():
    assert lk.LogisticRegression().fit(np.eye(2), ["nan", "pa"]).classes_.tolist() == ["nan", "pa"]


@pytest.mark.parametrize("chunks", [None, 2])
def test_xarray_input_matches_numpy(chunks):
    xarray = pytest.importorskip("xarray")
    X, y = np.arange(12.0).reshape(6, 2) % 5, np.arange(6) % 2
    arrays = [xarray.DataArray(a).chunk(chunks) if chunks else xarray.DataArray(a) for a in (X, y)]
    assert lk.log_loss(*arrays, [1, -1]) == pytest.approx(lk.log_loss(X, y, [1, -1]))
    expected = lk.LogisticRegression().fit(X, y)
    assert lk.LogisticRegression().fit(*arrays).coef_ == pytest.approx(expected.coef_)


def test_softmax_with_no_parameters(backend):
    X, y = np.zeros((4, 0)), [0, 1, 2, 0]
    objective = lk.Objective(X, y, n_classes=3, l2=1, backend=backend)
    assert objective.loss([]) == pytest.approx(np.log(3))
    assert lk.log_loss(X, y, np.zeros((3, 0)), backend=backend) == pytest.approx(np.log(3))
    assert objective.gradient([]).shape == objective.hessp([], []).shape == (0,)
    assert objective.hessian([]).shape == (0, 0)


def encode_chunks(values, null_encoding="mask"):
    """Return a dictionary-typed ChunkedArray, whose two chunks have different dictionaries."""
    array = pa.array(values)
    return pa.chunked_array(
        [chunk.dictionary_encode(null_encoding) for chunk in (array[:5], array[5:])]
    )


NULLABLE_CONTAINERS = {
    "arrow": pa.array,
    "arrow dictionary": lambda values: pa.array(values).dictionary_encode(),
    "arrow dictionary chunks": encode_chunks,
    "arrow null in dictionary": lambda values: encode_chunks(values, "encode"),
    "arrow table": lambda values: pa.table({"a": encode_chunks(values)}),
    "pandas arrow dictionary": lambda values: pd.Series(
        pd.arrays.ArrowExtensionArray(encode_chunks(values))
    ),
    "pandas nullable": lambda values: pd.Series(values, dtype="Int64"),
    "pandas extension array": lambda values: pd.array(values, "Int64"),
    "pandas index": lambda values: pd.Index(values, dtype="Int64"),
    "pandas categorical": pd.Categorical,
    "pandas NA objects": lambda values: pd.Series(values, dtype="Int64").astype(object),
    "polars": pl.Series,
    "polars Int128": lambda values: pl.Series(values, dtype=pl.Int128),
    "polars frame": lambda values: pl.DataFrame({"a": values}),
    "narwhals": lambda values: nw.from_native(encode_chunks(values), series_only=True),
}
FEATURES = np.cos(np.arange(24.0) ** 2).reshape(12, 2)
LABELS = [1, 0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 1]


def fit_unpenalised(y=LABELS, **arguments):
    return lk.LogisticRegression(C=np.inf).fit(FEATURES, y, **arguments)


ROW_ARGUMENTS = {
    "y of fit": lambda column: fit_unpenalised(column).coef_,
    "y of score": lambda column: fit_unpenalised().score(FEATURES, column),
    "y of log_loss": lambda column: lk.log_loss(FEATURES, column, [1, 2]),
    "sample_weight of fit": lambda column: (
        lk.LogisticRegression().fit(FEATURES, np.arange(12) % 2, column).coef_
    ),
    "sample_weight of score": lambda column: fit_unpenalised().score(FEATURES, LABELS, column),
    "sample_weight of log_loss": lambda column: lk.log_loss(
        FEATURES, LABELS, [1, 2], sample_weight=column
    ),
    "offset of fit": lambda column: fit_unpenalised(offset=column).coef_,
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@pytest.mark.parametrize("container", NULLABLE_CONTAINERS)
@pytest.mark.parametrize("argument", ROW_ARGUMENTS)
def test_a_null_is_missing_in_every_argument(argument, container):
    call = ROW_ARGUMENTS[argument]
    make_column = NULLABLE_CONTAINERS[container]
    assert_allclose(call(make_column(LABELS)), call(np.array(LABELS)))
    with pytest.raises(ValueError, match=rf"{argument.split()[0]} .*NaN"):
        call(make_column([*LABELS[:-1], None]))


@pytest.mark.parametrize(
    "container", [name for name in NULLABLE_CONTAINERS if not name.endswith(("table", "frame"))]
)
def test_a_null_is_missing_in_groups_and_rows(container):
    make_column = NULLABLE_CONTAINERS[container]
    indices = [0, 1, 2, 3] * 3
    model = fit_unpenalised()
    objective = lk.Objective(FEATURES, LABELS)
    for name, call in {
        "groups": lambda groups: model.summary(FEATURES, LABELS, groups=groups).std_error,
        "rows": lambda rows: objective.loss([1, 2], rows=rows),
    }.items():
        assert_allclose(call(make_column(indices)), call(indices))
        with pytest.raises(ValueError, match=f"{name} has missing values"):
            call(make_column([*indices[:-1], None]))


@pytest.mark.parametrize(
    "container",
    [
        encode_chunks,
        lambda values: pa.array(values, pa.string_view()).dictionary_encode(),
        lambda values: pl.Series(values, dtype=pl.Categorical),
        lambda values: pd.Series(values, dtype="string"),
        lambda values: pd.Series(values, dtype="string").to_numpy(),
        lambda values: np.array(values, np.dtypes.StringDType(na_object=None)),
    ],
)
def test_a_null_among_string_labels_is_missing(container):
    labels = ["ab"[label] for label in LABELS]
    with pytest.raises(ValueError, match="y has missing values"):
        fit_unpenalised(container([*labels[:-1], None]))
    with pytest.raises(ValueError, match="y has missing values"):
        fit_unpenalised(labels).score(FEATURES, container([*labels[:-1], None]))


def test_a_missing_dask_label_is_not_scored():
    array = pytest.importorskip("dask.array")
    with pytest.raises(ValueError, match="y has missing values"):
        fit_unpenalised().score(array.from_array(FEATURES), np.array([*LABELS[:-1], np.nan]))


@pytest.mark.parametrize(
    "column",
    [
        *(pl.Series([None, 2, 0], dtype=dtype) for dtype in (pl.Int128, pl.UInt128, pl.UInt64)),
        pl.Series([None, 2, 0], dtype=pl.Float16),
        pl.Series([None, Decimal(2), Decimal(0)]),
    ],
    ids=lambda column: str(column.dtype),
)
def test_polars_numbers_of_any_dtype(column):
    frame = pl.DataFrame({"a": [0, -100_001, 100_001], "b": column})
    expected = lk.sigmoid([np.nan, 2 - 1.00001, 1.00001])
    for X in (frame, lk.pack(frame)):
        assert_allclose(lk.score(X, [1e-5, 1]), expected, rtol=1e-14)
    expected = lk.LogisticRegression().fit([[2], [0]], [0, 1]).coef_
    assert_allclose(lk.LogisticRegression().fit(frame[1:, 1:], [0, 1]).coef_, expected)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pl.Series([{"b": 1}] * 12), "nested values in column 'a'"),
        (pl.Series([b"1"] * 12), "strings in column 'a'. Encode them as numbers"),
    ],
)
def test_a_column_that_has_neither_numbers_nor_levels_is_named(column, message):
    with pytest.raises(TypeError, match=message):
        lk.LogisticRegression().fit(pl.DataFrame({"a": column}), LABELS)


def test_groups_may_be_a_multi_index():
    model = fit_unpenalised()
    pairs = pd.MultiIndex.from_arrays([[0, 1] * 6, [0, 0, 1, 1] * 3])
    expected = model.summary(FEATURES, LABELS, groups=[0, 1, 2, 3] * 3).std_error
    assert_allclose(model.summary(FEATURES, LABELS, groups=pairs).std_error, expected)


MIXED_COLUMNS = {"x": FEATURES[:, 0], "town": list("abc") * 4}


@pytest.mark.parametrize("columns", [["x"], ["x", "town"]], ids=len)
@pytest.mark.parametrize(
    "make_frame",
    [
        *(
            lambda data, library=library: nw.from_native(library(data))
            for library in (pd.DataFrame, pl.DataFrame, pa.table)
        ),
        pa.record_batch,
        lambda data: pl.DataFrame(data).with_columns(
            pl.col(pl.String).cast(pl.Categorical(pl.Categories("n")))
        ),
    ],
)
def test_other_frames_fit_as_pandas_does(make_frame, columns):
    data = {name: MIXED_COLUMNS[name] for name in columns}
    frame, reference = make_frame(data), pd.DataFrame(data)
    model, expected = (lk.LogisticRegression().fit(X, LABELS) for X in (frame, reference))
    assert model.feature_names_in_.tolist() == columns
    assert model.coef_names_.tolist() == lk.pack(frame).column_names == list(expected.coef_names_)
    assert_allclose(model.predict_proba(frame), expected.predict_proba(reference))


@pytest.mark.parametrize("wrap", [lambda frame: frame, nw.from_native])
def test_a_lazy_frame_must_be_collected(wrap):
    frame = pl.DataFrame(FEATURES)
    model = lk.LogisticRegression().fit(frame, LABELS)
    for call in (
        lk.pack,
        model.predict,
        lambda X: model.fit(X, LABELS),
        lambda X: lk.score(X, [1, 2]),
        lambda X: lk.Objective(X, LABELS),
        lambda y: model.fit(frame, y),
    ):
        with pytest.raises(TypeError, match=r"LazyFrame .* Call \.collect\(\)"):
            call(wrap(frame.lazy()))


@pytest.mark.parametrize("repeat_count", [1, 2000])
@pytest.mark.parametrize("name", ["_encoding", "_meta", "sparse", "chunks", "collect", "to_native"])
def test_a_pandas_column_may_have_any_name(name, repeat_count):
    X, y = np.tile(FEATURES, (repeat_count, 1)), LABELS * repeat_count
    frame = pd.DataFrame(X, columns=["a", name])
    model = lk.LogisticRegression().fit(frame, y)
    assert model.feature_names_in_.tolist() == ["a", name]
    expected = lk.LogisticRegression().fit(X, y).predict_proba(X)
    assert_allclose(model.predict_proba(frame), expected, rtol=1e-3)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[[name, "a"]])


def test_a_null_is_missing_in_cross_validation():
    search = lk.LogisticRegressionCV(Cs=1, cv=GroupKFold(2))
    column = [1, 2, 3] * 4
    search.fit(FEATURES, LABELS, groups=encode_chunks(column))
    with pytest.raises(ValueError, match="NaN"):
        search.score(FEATURES, LABELS, encode_chunks([*column[:-1], None]))
    with pytest.raises(ValueError, match="groups has missing values"):
        search.fit(FEATURES, LABELS, groups=encode_chunks([*column[:-1], None]))
