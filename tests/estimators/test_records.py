"""Predictions for records and short frames, and `handle_unknown`."""

import pickle
from datetime import date
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

import logit_kernels as lk
from logit_kernels.estimators import records

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": RNG.normal(40, 10, 300),
        "town": RNG.choice(np.array(["Bern", "Oslo", None]), 300),
        "zip": pd.Categorical(RNG.choice([1010, 2020, 3030], 300), [1010, 2020, 3030, 4040]),
        "visits": RNG.integers(0, 5, 300),
        "member": RNG.random(300) < 0.5,
    }
)
RECORD = {"age": 30.0, "town": "Oslo", "zip": 2020, "visits": 2, "member": True}
METHODS = ["decision_function", "predict_proba", "predict_log_proba", "predict"]


def fit_model(class_count=2, frame=FRAME, **options):
    return lk.LogisticRegression(**options).fit(frame, np.arange(len(frame)) % class_count)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("columns", [list(FRAME), ["age", "visits"]], ids=["levels", "numbers"])
@pytest.mark.parametrize("method", METHODS)
def test_records_and_short_frames_get_the_predictions_of_a_long_frame(class_count, columns, method):
    frame = FRAME[columns]
    predict = getattr(fit_model(class_count, frame), method)
    expected = predict(frame)
    rows = frame.to_dict("records")
    assert_allclose(predict(rows), expected, atol=1e-14)
    assert_allclose(predict(rows[0]), expected[:1], atol=1e-14)
    for short in (frame[:9], pa.table(frame[:9]), pl.DataFrame(pa.table(frame[:9]))):
        if "zip" in columns and isinstance(short, pl.DataFrame):
            continue  # Polars has no categories of integers.
        assert_allclose(predict(short), expected[:9], atol=1e-14)


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.table, pl.from_pandas])
def test_a_short_frame_needs_no_design(convert, monkeypatch):
    frame = convert(FRAME.drop(columns="zip"))
    model = fit_model(frame=frame)
    expected = model.predict_proba(frame)
    monkeypatch.delattr(records.features, "read_design")
    assert_allclose(model.predict_proba(frame[:16]), expected[:16])


@pytest.mark.parametrize(
    "change",
    [
        {"zip": 2020.0},
        {"zip": np.int16(2020)},
        {"zip": Decimal(2020)},
        {"town": np.str_("Oslo")},
        {"age": np.float32(30), "visits": Decimal(2), "member": np.True_},
        {"comment": "An extra key is ignored."},
    ],
)
def test_values_match_whatever_their_type_and_order(change):
    model = fit_model()
    record = MappingProxyType(dict(reversed((RECORD | change).items())))
    assert_array_equal(model.decision_function(record), model.decision_function(RECORD))


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, pd.NaT])
def test_every_missing_value_selects_the_missing_level(missing):
    model = fit_model(handle_unknown="error")
    coef = dict(zip(model.coef_names_, model.coef_[0], strict=True))
    scores = model.decision_function([RECORD | {"town": missing}, RECORD])
    assert scores[0] - scores[1] == pytest.approx(coef["town_nan"] - coef["town_Oslo"])


def test_dates_and_fractions_match_by_value():
    days = pd.Categorical(pd.to_datetime(["2024-01-01", "2024-01-02"] * 5))
    frame = pd.DataFrame({"day": days, "dose": pd.Categorical([0.1, 0.2] * 5)})
    model = fit_model(frame=frame, handle_unknown="error")
    record = {"day": date(2024, 1, 2), "dose": np.float32(0.2)}
    assert_allclose(model.predict_proba(record), model.predict_proba(frame[1:2]))


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        ([RECORD, {"age": 1.0}], ValueError, r"Record 1 of X lacks the keys \['town', 'zip'"),
        ([RECORD, [1, 2]], TypeError, r"X\[1\] is a list"),
        (RECORD | {"age": None}, ValueError, "NaN in column 'age'"),
        (RECORD | {"age": np.inf}, ValueError, "infinity in column 'age'"),
        (RECORD | {"age": 10**400}, ValueError, "too large"),
        (RECORD | {"age": "30"}, ValueError, "'30' in column 'age', which held numbers"),
        (RECORD | {"zip": "2020"}, ValueError, "text in column 'zip', which held numeric"),
        (RECORD | {"town": 1}, ValueError, "in column 'town', which held text"),
        (FRAME[:2].to_dict("list"), TypeError, "list under the key 'age'"),
    ],
)
def test_an_invalid_record_names_its_fault(X, error, message):
    with pytest.raises(error, match=message):
        fit_model().predict(X)


def test_records_need_a_fit_with_names():
    with pytest.raises(NotFittedError):
        lk.LogisticRegression().predict(RECORD)
    with pytest.raises(ValueError, match="had no names"):
        fit_model(frame=np.eye(4)).predict({"x0": 1.0})


def test_records_take_an_offset():
    offset = RNG.normal(size=300)
    model = lk.LogisticRegression().fit(FRAME, np.arange(300) % 2, offset=offset)
    expected = model.predict_proba(FRAME, offset)
    assert_allclose(model.predict_proba(FRAME.to_dict("records"), offset), expected)
    assert_allclose(model.predict_proba(FRAME[:2], offset[:2]), expected[:2])
    with pytest.raises(ValueError, match="needs one"):
        model.predict(RECORD)


def test_records_follow_a_refit_and_assigned_coefficients():
    model = fit_model()
    state = pickle.dumps(model)
    model.predict(RECORD)
    assert pickle.dumps(model) == state
    model.fit(FRAME[["town", "age"]], np.arange(300) % 2)
    model.coef_ = np.array([[1.0, 2, 3, 4]])
    model.intercept_ = np.zeros(1)
    assert model.decision_function(RECORD) == 2 + 4 * 30


def create_inputs(change):
    frame = pd.DataFrame([RECORD | change] * 20).astype({"zip": "category"})
    return RECORD | change, frame[:1], frame, lk.pack(frame)


@pytest.mark.parametrize("change", [{"town": "Rome"}, {"zip": 5050}, {"zip": 4040}])
def test_handle_unknown_decides_about_a_level_that_no_row_had(change):
    model = fit_model()
    ((name, level),) = change.items()
    coef = dict(zip(model.coef_names_, model.coef_[0], strict=True))
    expected = model.decision_function(RECORD)[0] - coef[f"{name}_{RECORD[name]}"]
    for X in create_inputs(change):
        assert_allclose(model.decision_function(X), expected)
    for strict in (model.set_params(handle_unknown="error"), fit_model(C=np.inf)):
        for X in create_inputs(change):
            with pytest.raises(ValueError, match=f"level {level!r} in column '{name}'"):
                strict.predict(X)
        with pytest.raises(ValueError, match="unknown categories"):
            strict.to_sklearn().predict(create_inputs(change)[2])


def test_cross_validation_takes_records_and_handle_unknown():
    model = lk.LogisticRegressionCV(Cs=2, cv=2, handle_unknown="error")
    model.fit(FRAME, np.arange(300) % 2)
    assert_allclose(model.predict_proba(FRAME.to_dict("records")), model.predict_proba(FRAME))
    with pytest.raises(ValueError, match="'Rome'"):
        model.predict(RECORD | {"town": "Rome"})
    with pytest.raises(ValueError, match="'ignore' or 'error'"):
        fit_model(handle_unknown="raise")
