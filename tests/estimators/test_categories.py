"""Frames with categorical and string columns, in pack and in the estimators."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import RFE, RFECV, SelectFromModel
from sklearn.model_selection import cross_val_score

import logit_kernels as lk

RNG = np.random.default_rng(0)
TOWN = RNG.choice(np.array(["b", "a", "c", None]), 400)
SIZE = RNG.choice(["S", "M", "L"], 400)
AGE = RNG.integers(18, 90, 400)
SIZES = ["S", "M", "L", "XL"]
Y = AGE / 30 - 2 + (TOWN == "a") - (SIZE == "L") + RNG.logistic(size=400) > 0
NAMES = ["town_a", "town_b", "town_c", "town_nan", "age", *(f"size_{size}" for size in SIZES)]
ENCODED = np.column_stack([*(t == TOWN for t in [*"abc", None]), AGE, *(s == SIZE for s in SIZES)])
PANDAS_FRAME = pd.DataFrame({"town": TOWN, "age": AGE, "size": pd.Categorical(SIZE, SIZES)})
FRAMES = {
    "pandas": PANDAS_FRAME,
    "objects": PANDAS_FRAME.astype({"town": object}),
    "nullable": PANDAS_FRAME.astype({"town": "string", "age": "Int64"}),
    "polars": pl.DataFrame(
        {"town": TOWN.tolist(), "age": AGE, "size": pl.Series(SIZE, dtype=pl.Enum(SIZES))}
    ),
    "arrow": pa.Table.from_pandas(PANDAS_FRAME),
}


def recover_matrix(packed):
    """Return the dense values of `packed`. At w = 0 and y = 1, a row's gradient is -row / 2."""
    y = np.ones(len(packed))
    w = np.zeros(packed.shape[1])
    row_selectors = np.eye(len(packed))
    return np.array([-2 * lk.gradient(packed, y, w, sample_weight=row) for row in row_selectors])


@pytest.mark.parametrize("kind", FRAMES)
def test_pack_expands_categories_in_column_order(kind, backend):
    packed = lk.pack(FRAMES[kind])
    w = np.cos(np.arange(9)) / 20
    for candidate in (packed, pickle.loads(pickle.dumps(packed))):
        assert (candidate.column_names, candidate.shape) == (NAMES, (400, 9))
        actual, expected = (lk.gradient(X, Y, w, backend=backend) for X in (candidate, ENCODED))
        assert_allclose(actual, expected, rtol=1e-12)


def test_like_gives_new_rows_the_old_levels():
    new = pd.DataFrame({"town": ["c", "z"], "age": [1, 2], "size": ["XL", "S"]})
    expected = [[0, 0, 1, 0, 1, 0, 0, 0, 1], [0, 0, 0, 0, 2, 1, 0, 0, 0]]
    assert_array_equal(recover_matrix(lk.pack(new, like=lk.pack(PANDAS_FRAME))), expected)


@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0.5}, {"fit_intercept": False}], ids=str)
@pytest.mark.parametrize("kind", FRAMES)
def test_a_fit_equals_that_of_the_one_hot_columns(kind, options):
    frame = FRAMES[kind]
    expected = lk.LogisticRegression(**options).fit(ENCODED, Y)
    for X in (frame, lk.pack(frame)):
        model = pickle.loads(pickle.dumps(lk.LogisticRegression(**options).fit(X, Y)))
        assert (model.coef_names_.tolist(), model.n_features_in_) == (NAMES, 3)
        assert_allclose(model.coef_, expected.coef_, atol=1e-7)
        for new_X in (PANDAS_FRAME, lk.pack(frame)):
            assert_allclose(model.predict_proba(new_X), expected.predict_proba(ENCODED), rtol=1e-6)


def test_levels_are_matched_by_value():
    model = lk.LogisticRegression().fit(PANDAS_FRAME, Y)
    rows = np.flatnonzero(TOWN == "c")[:2]
    new = PANDAS_FRAME.iloc[rows].astype({"size": pd.CategoricalDtype(["L", "new", "M", "S"])})
    expected = ENCODED[rows] @ model.coef_[0] + model.intercept_
    for convert in (lambda frame: frame, lk.pack):
        assert_allclose(model.decision_function(convert(new)), expected)
        unseen = model.decision_function(convert(new.assign(town="z")))
        assert_allclose(unseen, expected - model.coef_[0, 2])


@pytest.mark.parametrize(
    "options", [{"C": np.inf}, {"penalty": "firth"}, {"penalty_factor": {"size": 0}}], ids=str
)
def test_without_a_penalty_the_first_level_is_the_reference(options):
    model = lk.LogisticRegression(**options).fit(PANDAS_FRAME, Y)
    assert (model.coef_[0, 5:] != 0).tolist() == [False, True, True, False]
    for level in ("XL", "new"):
        with pytest.raises(ValueError, match=f"level '{level}' in column 'size'"):
            model.predict(PANDAS_FRAME.assign(size=level))


@pytest.mark.parametrize(
    "change", [{"town": 1.0}, {"age": "old"}, {"size": pd.Categorical([1] * 400)}]
)
def test_a_column_that_changed_its_kind_is_named(change):
    with pytest.raises(ValueError, match=f"in column '{next(iter(change))}', which held"):
        lk.LogisticRegression().fit(PANDAS_FRAME, Y).predict(PANDAS_FRAME.assign(**change))


def test_cross_validation_and_paths_equal_those_of_the_one_hot_columns():
    actual, expected = (
        lk.LogisticRegressionCV(Cs=3, scoring="roc_auc").fit(X, Y) for X in (PANDAS_FRAME, ENCODED)
    )
    assert_allclose(actual.scores_, expected.scores_, atol=1e-3)
    actual, expected = (lk.logistic_path(X, Y, 5, 0.5) for X in (PANDAS_FRAME, ENCODED))
    assert actual.coef_names.tolist() == NAMES
    assert_allclose(actual.coef, expected.coef, atol=1e-6)
    scores = [
        cross_val_score(lk.LogisticRegression(), X, Y) for X in (lk.pack(PANDAS_FRAME), ENCODED)
    ]
    assert_allclose(*scores)


def test_a_model_stored_before_levels_reads_integer_categories_as_numbers():
    frame = pd.DataFrame({"age": AGE, "grade": AGE % 4})
    model = lk.LogisticRegression().fit(frame, Y)
    with pytest.raises(ValueError, match="column 'grade', which held numbers"):
        model.predict(frame.astype({"grade": "category"}))
    old = lk.LogisticRegression()
    old.__setstate__({k: v for k, v in vars(model).items() if not k.startswith("_")})
    assert_allclose(
        old.predict_proba(frame.astype({"grade": "category"})), model.predict_proba(frame)
    )


def test_levels_whose_names_collide_get_distinct_names():
    frame = pd.DataFrame(
        {"plan": np.where(Y, "type_a", "b"), "plan_type": np.where(AGE > 50, "a", "b")}
    )
    expected = ["plan_b", "plan='type_a'", "plan_type='a'", "plan_type_b"]
    assert lk.pack(frame).column_names == expected
    model = lk.LogisticRegression(bounds=(None, {"plan='type_a'": -1})).fit(frame, Y)
    assert model.coef_names_.tolist() == expected
    assert model.coef_[0, 1] == -1
    with pytest.raises(ValueError, match=r"names \['plan_type_a'\].*plan='type_a'"):
        lk.LogisticRegression(bounds=(None, {"plan_type_a": -1})).fit(frame, Y)


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (pd.DataFrame({"a": ["nan", None]}), ["a='nan'", "a=None"]),
        (pd.DataFrame({"a": pd.Categorical([1, "1"], [1, "1"])}), ["a=1", "a='1'"]),
        (pd.DataFrame({"a": ["b"], "a_b": [1.0]}), ["a='b'", "a_b"]),
        (pd.DataFrame({"a": ["b"], "a_b": ["c"]}), ["a='b'", "a_b_c"]),
        (pd.DataFrame([[1, 2, 3]], columns=["a", "b", "a"]), ["a[0]", "b", "a[2]"]),
    ],
)
def test_column_names_are_unique(frame, expected):
    assert lk.pack(frame).column_names == expected


def test_a_column_named_intercept_is_distinct_in_a_summary():
    frame = pd.DataFrame({"intercept": AGE})
    summary = lk.LogisticRegression(C=np.inf).fit(frame, Y).summary(frame, Y)
    assert summary.names.tolist() == ["intercept", "intercept[0]"]


DAYS = pd.Series(pd.Timestamp("2024-03-01") + pd.to_timedelta(AGE % 3, unit="D"))
ZONED_DAYS = DAYS.dt.tz_localize("UTC")
TENTHS = pd.Series(AGE % 3 / 10 + 0.1).round(1)


def make_category_frame(column):
    return pd.DataFrame({"level": column.astype("category")})


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (DAYS, DAYS.dt.date),
        (DAYS.dt.date, DAYS),
        (DAYS, DAYS.astype("datetime64[s]")),
        (ZONED_DAYS, ZONED_DAYS.dt.tz_convert("Asia/Tokyo")),
        (TENTHS, TENTHS.astype("float32")),
        (TENTHS.astype("float32"), TENTHS),
        (TENTHS, TENTHS.astype(str).map(Decimal)),
        (pd.Series(AGE % 3), pd.Series(AGE % 3.0)),
    ],
)
def test_equal_levels_of_another_dtype_match(fitted, new):
    fitted, new = make_category_frame(fitted), make_category_frame(new)
    model = lk.LogisticRegression().fit(fitted, Y)
    expected = model.decision_function(fitted)
    assert len(np.unique(expected)) == 3
    for X in (new, pa.Table.from_pandas(new), lk.pack(new, like=lk.pack(fitted))):
        assert_allclose(model.decision_function(X), expected)


@pytest.mark.parametrize(
    "new",
    [
        make_category_frame(ZONED_DAYS),
        make_category_frame(DAYS.dt.to_period("D")),
        make_category_frame(DAYS - DAYS[0]),
        make_category_frame(DAYS.astype("int64")),
        pd.DataFrame({"level": DAYS}),
        pd.DataFrame({"level": DAYS.dt.date}),
        pl.DataFrame({"level": DAYS.to_numpy()}),
    ],
)
def test_levels_that_cannot_be_equal_raise(new):
    model = lk.LogisticRegression().fit(make_category_frame(DAYS), Y)
    with pytest.raises(ValueError, match="'level', which held dates without a time zone"):
        model.predict(new)


@pytest.mark.parametrize("chunk_count", [1, 2])
@pytest.mark.parametrize(
    ("dictionary", "levels"),
    [(["b", "a", "b", None], ["b", "a"]), ([2.0, 1.0, 2.0, np.nan], [2.0, 1.0])],
)
def test_an_arrow_dictionary_may_repeat_a_value_or_hold_a_null(dictionary, levels, chunk_count):
    chunk = pa.DictionaryArray.from_arrays(pa.array([0, 1, 2, 3, None], pa.uint8()), dictionary)
    table = pa.table({"x": pa.chunked_array([chunk] * chunk_count)})
    for frame in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        packed = lk.pack(frame)
        assert packed.column_names == [f"x_{level}" for level in [*levels, "nan"]]
        assert_array_equal(recover_matrix(packed), np.eye(3)[[0, 1, 0, 2, 2] * chunk_count])


@pytest.mark.parametrize(
    "frame",
    [
        *(pd.DataFrame({"town": [null]}) for null in (None, np.nan, pd.NA, pd.NaT)),
        pl.DataFrame({"town": [None]}),
        pl.DataFrame({"town": [np.nan]}),
        pl.DataFrame({"town": pl.Series([None], dtype=pl.Categorical)}),
        pa.table({"town": [None]}),
        pa.table({"town": pa.array([None], pa.string())}),
        pa.table({"town": pa.array([None], pa.string()).dictionary_encode()}),
    ],
)
def test_a_column_of_nulls_of_any_dtype_is_the_missing_level(frame):
    model = lk.LogisticRegression().fit(PANDAS_FRAME[["town"]], Y)
    assert_allclose(model.decision_function(frame), model.coef_[0, 3] + model.intercept_)


@pytest.mark.parametrize(
    "selector",
    [
        SelectFromModel(lk.LogisticRegression(), threshold=1),
        SelectFromModel(lk.LogisticRegressionCV(Cs=[1], cv=2), threshold=1),
        RFE(lk.LogisticRegression(), n_features_to_select=2),
        RFECV(lk.LogisticRegression(), min_features_to_select=2, cv=2),
    ],
    ids=["SelectFromModel", "SelectFromModel of CV", "RFE", "RFECV"],
)
def test_feature_selectors_flag_each_input_column(selector):
    frame = pd.DataFrame({"noise": np.array(list("uvwx"))[AGE % 4], "size": SIZE, "x": AGE / 30})
    y = 3 * (frame.x - 2) + 3 * (SIZE == "L") > np.random.default_rng(1).logistic(size=400)
    assert selector.fit(frame, y).get_support().tolist() == [False, True, True]
    selected = frame[["size", "x"]]
    expected = lk.LogisticRegression().fit(selected, y)
    if isinstance(selector, RFE):
        assert_allclose(selector.predict_proba(frame), expected.predict_proba(selected))
    else:
        assert selector.estimator_.coef_.shape == (1, 8)
        with pytest.raises(ValueError, match="set_output"):
            expected.predict(selector.transform(frame))
