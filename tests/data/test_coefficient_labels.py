"""The labels of coefficients are checked against the column names of X."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import logit_kernels as lk

FRAME = pd.DataFrame(np.cos(np.arange(18.0) ** 2).reshape(6, 3), columns=["a", "b", "c"])
Y = np.arange(6) % 2
W = pd.Series([1.0, -2, 3], FRAME.columns)
FUNCTIONS = {
    "score": lk.score,
    "log_loss": lambda X, w: lk.log_loss(X, Y, w),
    "row losses": lambda X, w: lk.log_loss(X, Y, w, reduction="none"),
    "gradient": lambda X, w: lk.gradient(X, Y, w),
    "loss_and_gradient": lambda X, w: lk.loss_and_gradient(X, Y, w)[1],
}
CONTAINERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "xarray": lambda frame: pytest.importorskip("xarray").DataArray(frame),
    "packed": lk.pack,
    "dask": lambda frame: pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=2),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_reordered_labels_raise(function, container):
    call = FUNCTIONS[function]
    X = CONTAINERS[container](FRAME)
    assert_allclose(call(X, W), call(FRAME.to_numpy(), W.to_numpy()))
    with pytest.raises(ValueError, match="at index 1, w has 'c' and X has 'b'"):
        call(X, W[["a", "c", "b"]])


@pytest.mark.parametrize("container", ["pandas", "polars", "arrow", "xarray"])
def test_a_frame_of_coefficients_is_checked(container):
    w = pd.DataFrame([W, -W, 2 * W])
    convert = CONTAINERS[container]
    assert_allclose(lk.score(FRAME, convert(w)), lk.score(FRAME, w.to_numpy()))
    with pytest.raises(ValueError, match="contradict"):
        lk.score(FRAME, convert(w[["c", "b", "a"]]))


def test_one_row_and_packed_levels_are_checked():
    with pytest.raises(ValueError, match="contradict"):
        lk.score(FRAME.iloc[0], W[::-1])
    with pytest.raises(ValueError, match="w has 'x_b' and X has 'x_a'"):
        lk.score(lk.pack(pd.DataFrame({"x": ["a", "b"]})), pd.Series({"x_b": 1, "x_a": 2}))


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("abc", "abz"),
        ("abc", "xyz"),
        ([0, 1, 2], [2, 0, 1]),
        (["x1", "x0", "x2"], ["x0", "x1", "x2"]),
    ],
)
def test_other_contradictions_raise(names, labels):
    with pytest.raises(ValueError, match="contradict"):
        lk.score(FRAME.set_axis(list(names), axis=1), W.set_axis(list(labels)))


@pytest.mark.parametrize(
    ("names", "labels"),
    [("abc", range(3)), (range(3), "abc"), (range(3), range(1, 4)), ("abc", ["x0", "x1", "x2"])],
)
def test_generated_labels_contradict_nothing(names, labels):
    scores = lk.score(FRAME.set_axis(list(names), axis=1), W.set_axis(list(labels)))
    assert_allclose(scores, lk.sigmoid(FRAME.to_numpy() @ W.to_numpy()))


def test_rows_are_paired_by_position():
    y = pd.Series(Y, FRAME.index[::-1])
    assert lk.log_loss(FRAME, y, W) == lk.log_loss(FRAME, Y, W)


def test_penalty_factors_with_reordered_integer_labels_raise():
    model = lk.LogisticRegression(penalty_factor=pd.Series([1, 2, 3], [2, 1, 0]))
    with pytest.raises(ValueError, match="labels of penalty_factor contradict"):
        model.fit(pd.DataFrame(FRAME.to_numpy()), Y)


@pytest.mark.parametrize("n_classes", [None, 3])
def test_an_objective_checks_theta(n_classes):
    objective = lk.Objective(FRAME, Y, fit_intercept=True, n_classes=n_classes)
    theta = pd.concat([W, pd.Series({"intercept": 0.5})] * (n_classes or 1))
    assert objective.loss(theta) == objective.loss(theta.to_numpy())
    intercept_first = theta.iloc[np.roll(np.arange(len(theta)), 1)]
    for labelled in (intercept_first, intercept_first.to_frame().T):
        with pytest.raises(ValueError, match="theta has 'intercept' and X has 'a'"):
            objective.loss(labelled)


@pytest.mark.parametrize("container", ["pandas", "polars", "packed", "dask"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_copied_objective_keeps_its_labels(duplicate, container):
    original = lk.Objective(CONTAINERS[container](FRAME), Y)
    objective = duplicate(duplicate(original))
    assert_allclose(objective.loss(W), original.loss(W))
    with pytest.raises(ValueError, match="theta has 'c' and X has 'a'"):
        objective.loss(W[::-1])


@pytest.mark.parametrize("container", ["pandas", "xarray", "packed", "dask"])
@pytest.mark.parametrize("labels", [[10, 20, 30], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("model", [lk.LogisticRegression(), lk.LogisticRegressionCV(Cs=2, cv=2)])
def test_an_estimator_rejects_reordered_integer_labels(model, labels, container):
    frame = FRAME.set_axis(labels, axis=1)
    convert = CONTAINERS[container]
    model = pickle.loads(pickle.dumps(model.fit(frame, Y)))
    assert_allclose(model.predict_proba(convert(frame)), model.predict_proba(frame.to_numpy()))
    reordered = convert(frame[labels[::-1]])
    message = f"at index 0, X has {labels[2]} and the fit had {labels[0]}"
    with pytest.raises(ValueError, match=message):
        model.predict(reordered)
    with pytest.raises(ValueError, match=message):
        model.score(reordered, Y)
    model.fit(frame.to_numpy(), Y).predict(reordered)  # A fit to an array clears the labels.


def test_reordered_integer_labels_of_packed_categories_raise():
    frame = pd.DataFrame({10: list("aabbab"), 20: list("abbbaa")})
    model = lk.LogisticRegression().fit(lk.pack(frame), Y)
    with pytest.raises(ValueError, match="another order"):
        model.predict(lk.pack(frame[[20, 10]]))
