"""Dask input gives the same results as data in memory, on threads and on a cluster."""

import os
import re
import signal
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support.helpers import generate_arrays, run_code

import logit_kernels as lk

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

FORMS = ("even", "differing", "empty", "unknown", "csr", "csc", "frame", "lazy X", "lazy y")


def convert_to_dask(form, X, y, weights):
    blocks = [da.from_array(a, (100, *a.shape[1:])) for a in (X, y, weights)]
    if form == "differing":
        return da.from_array(X, (110, 3)), da.from_array(y, 70), da.from_array(weights, -1)
    if form == "empty":
        block_lengths = (0, 120, 0, len(X) - 120, 0)
        return [da.from_array(a, (block_lengths, *a.shape[1:])) for a in (X, y, weights)]
    if form == "unknown":
        return [a[da.ones(len(X), dtype=bool, chunks=100)] for a in blocks]
    if form in ("csr", "csc"):
        return blocks[0].map_blocks(getattr(sparse, f"{form}_matrix")), *blocks[1:]
    if form == "frame":
        frame = pd.DataFrame(X).add_prefix("x")
        return [dd.from_pandas(a, npartitions=3) for a in (frame, pd.Series(y), pd.Series(weights))]
    return {"lazy X": (blocks[0], y, weights), "lazy y": (X, blocks[1], weights)}.get(form, blocks)


def generate_sorted_data(row_count=300, column_count=5, class_count=2):
    """Return X, y and weights, sorted by label so that some blocks hold only one class."""
    X, _, w, _, weights = generate_arrays(row_count, column_count, class_count)
    y = (X @ w.T + np.random.default_rng(0).gumbel(size=(row_count, class_count))).argmax(axis=1)
    order = np.argsort(y, kind="stable")
    return X[order], y[order], weights


def assert_same_model(actual, expected, tolerance=1e-7):
    assert_array_equal(actual.classes_, expected.classes_)
    assert_allclose(actual.coef_, expected.coef_, atol=tolerance)
    assert_allclose(actual.intercept_, expected.intercept_, atol=tolerance)


@pytest.mark.parametrize("class_count", [None, 3])
@pytest.mark.parametrize("form", FORMS)
def test_functions_and_objective(form, class_count):
    X, y, w, b, weights = generate_arrays(300, 5, class_count)
    theta = np.concatenate([w, b[..., None]], axis=-1).ravel()

    def compute_results(X, y, weights):
        options = {"intercept": b, "sample_weight": weights}
        objective = lk.Objective(
            X, y, fit_intercept=True, l2=0.1, sample_weight=weights, n_classes=class_count
        )
        return [
            lk.log_loss(X, y, w, reduction="none", **options),
            lk.score(X, w, intercept=b),
            lk.log_loss(X, y, w, **options),
            lk.gradient(X, y, w, reduction="sum", **options),
            *lk.loss_and_gradient(X, y, w, **options),
            *objective.loss_and_gradient(theta),
            objective.hessian(theta),
            objective.hessp(theta, theta[::-1]),
        ]

    actual = compute_results(*convert_to_dask(form, X, y, weights))
    assert isinstance(actual[0], da.Array)
    assert isinstance(actual[1], da.Array) == (form != "lazy y")
    for value, expected in zip(da.compute(*actual), compute_results(X, y, weights), strict=True):
        assert_allclose(value, expected, rtol=1e-11, atol=1e-14)


def test_each_backend_and_an_offset(backend):
    X, y, w, _, offset = generate_arrays(300, 5)
    blocks = convert_to_dask("differing", X, y, offset)
    actual = lk.Objective(*blocks[:2], offset=blocks[2], backend=backend).gradient(w)
    assert_allclose(actual, lk.Objective(X, y, offset=offset).gradient(w), rtol=1e-11)


def test_sigmoid(dtype):
    z = generate_arrays(30, 4, dtype=dtype)[0]
    p = lk.sigmoid(da.from_array(z, (7, 3)))
    assert isinstance(p, da.Array)
    assert p.dtype == dtype
    assert_array_equal(p.compute(), lk.sigmoid(z), strict=True)


def test_the_gradient_sums_over_many_blocks():
    X, y, w, *_ = generate_arrays(300, 5)
    assert_allclose(lk.gradient(da.from_array(X, (2, 5)), y, w), lk.gradient(X, y, w), rtol=1e-11)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("form", FORMS)
def test_fit_and_lazy_predictions(form, class_count):
    X, y, weights = generate_sorted_data(class_count=class_count)
    y = np.array(["ant", "bee", "cicada"])[y]
    blocks = convert_to_dask(form, X, y, weights)
    model = lk.LogisticRegression(class_weight="balanced").fit(*blocks)
    expected = lk.LogisticRegression(class_weight="balanced").fit(X, y, weights)
    assert_same_model(model, expected)
    assert hasattr(model, "feature_names_in_") == (form == "frame")
    assert_array_equal(np.asarray(model.predict(blocks[0])), expected.predict(X))
    for method in ("decision_function", "predict_proba", "predict_log_proba"):
        actual = getattr(model, method)(blocks[0])
        assert isinstance(actual, da.Array) == (form != "lazy y")
        assert_allclose(np.asarray(actual), getattr(expected, method)(X), atol=1e-6)
    assert model.score(*blocks) == pytest.approx(expected.score(X, y, weights))


def test_predictions_read_no_block_until_computed():
    X, y, _ = generate_sorted_data()
    reads = []
    blocks = da.from_array(X, (100, 5)).map_blocks(lambda b: reads.append(1) or b, meta=X[:0])
    p = lk.LogisticRegression().fit(X, y).predict_proba(blocks)
    assert not reads
    assert p.compute().shape == (300, 2)
    assert len(reads) == 3


@pytest.mark.parametrize("form", ["empty", "csr"])
@pytest.mark.parametrize(("column_count", "l1_ratio"), [(5, 1), (150, 0.5), (1200, 0)])
def test_l1_and_wide_fits_match_memory(form, column_count, l1_ratio):
    X, y, weights = generate_sorted_data(column_count=column_count)
    X[:, 0] += 1e4
    options = {"C": 0.05, "l1_ratio": l1_ratio, "tol": 1e-10}
    model = lk.LogisticRegression(**options).fit(*convert_to_dask(form, X, y, weights))
    expected = lk.LogisticRegression(**options).fit(X, y, weights)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-4)
    assert_array_equal(model.coef_ == 0, expected.coef_ == 0)


@pytest.mark.parametrize("kind", ["category", "string", "boolean", "Int64"])
def test_frames_with_an_emptied_partition(kind):
    X, y, _ = generate_sorted_data()
    frame = pd.DataFrame(X).add_prefix("x").assign(flag=X[:, 0] > 0, y=pd.Series(y).astype(kind))
    lazy_frame = dd.from_pandas(frame.assign(row=range(300)), npartitions=6)
    frame = frame[60:]
    lazy_frame = lazy_frame[lazy_frame.row >= 60]
    model = lk.LogisticRegression().fit(lazy_frame.drop(columns=["y", "row"]), lazy_frame.y)
    assert_same_model(model, lk.LogisticRegression().fit(frame.drop(columns="y"), frame.y))


def test_few_passes_on_tall_data():
    X, y, _ = generate_sorted_data(400_000, 20)
    model = lk.LogisticRegression(C=np.inf).fit(da.from_array(X, (50_000, 20)), y)
    assert model.n_passes_ <= 10
    assert_same_model(model, lk.LogisticRegression(C=np.inf, tol=1e-12).fit(X, y), 2e-3)


@pytest.mark.parametrize("form", ["even", "csr", "frame"])
@pytest.mark.parametrize(
    ("argument_index", "value"),
    [(0, np.nan), (0, np.inf), (1, np.nan), (1, 0.5), (2, -1), (2, np.nan)],
)
def test_a_bad_value_raises_as_in_memory(form, argument_index, value):
    data = [a.astype(float) for a in generate_sorted_data()]
    data[argument_index][250] = value
    X = pd.DataFrame(data[0]).add_prefix("x") if form == "frame" else data[0]
    with pytest.raises(ValueError) as in_memory:
        lk.LogisticRegression().fit(X, *data[1:])
    message = re.escape(str(in_memory.value).split("runs from")[0])
    with pytest.raises(ValueError, match=message):
        lk.LogisticRegression().fit(*convert_to_dask(form, *data))


def test_invalid_input_raises():
    X, y, weights = convert_to_dask("even", *generate_sorted_data())
    with pytest.raises(ValueError, match="only one class"):
        lk.LogisticRegression().fit(X, y * 0)
    with pytest.raises(ValueError, match="all zero"):
        lk.LogisticRegression().fit(X, y, weights * 0)
    with pytest.raises(ValueError, match="300"):
        lk.LogisticRegression().fit(X, y[1:])
    with pytest.raises(ValueError, match=r"-1 and \+1"):
        lk.log_loss(X, 2 * y - 1, np.ones(5))
    with pytest.raises(ValueError, match="NaN"):
        lk.LogisticRegression().fit(X, y).predict(X * np.nan).compute()
    with pytest.raises(TypeError, match="in memory"):
        lk.LogisticRegressionCV().fit(X, y)


def test_other_input_does_not_import_dask():
    code = """
        import sys, pandas as pd, logit_kernels as lk
        frame = pd.DataFrame({"age": [0, 1], "town": ["a", "b"]})
        lk.LogisticRegression().fit(frame, [0, 1]).predict(frame)
        lk.LogisticRegression().fit([[0], [1]], [0, 1]).predict([[2]])
        lk.log_loss([[0], [1]], [0, 1], [1])
        print("dask" in sys.modules)
    """
    assert run_code(code) == "False"


def test_a_cluster_matches_memory_even_if_it_loses_a_worker(monkeypatch):
    distributed = pytest.importorskip("distributed")
    from logit_kernels.solvers.training_set import TrainingSet

    X, y, weights = generate_sorted_data(class_count=3)
    expected = lk.LogisticRegression().fit(X, y, weights)
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        # A cluster leaves its thread and malloc settings in the environment.
        mock.patch.dict(os.environ),
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        blocks = client.persist([a * 1 for a in convert_to_dask("even", X, y, weights)])
        model = lk.LogisticRegression().fit(*blocks)
        assert_same_model(model, expected)
        assert_allclose(model.predict_proba(blocks[0]).compute(), expected.predict_proba(X))
        with pytest.raises(ValueError, match="X contains NaN"):
            lk.LogisticRegression().fit(blocks[0] * np.nan, y)

        sum_blocks = TrainingSet.sum_blocks
        killed_addresses = []

        def sum_blocks_after_killing_a_worker(training_set, *arguments):
            if training_set.passes.count > 4 and not killed_addresses:
                killed_addresses.append(next(iter(client.who_has(blocks[0]).values()))[0])
                nanny = next(
                    n for n in cluster.workers.values() if n.worker_address == killed_addresses[0]
                )
                os.kill(nanny.pid, signal.SIGKILL)  # This also loses the worker's blocks.
            return sum_blocks(training_set, *arguments)

        monkeypatch.setattr(TrainingSet, "sum_blocks", sum_blocks_after_killing_a_worker)
        assert_same_model(lk.LogisticRegression().fit(*blocks), expected)
        assert killed_addresses[0] not in client.nthreads()


def test_the_sample_sent_to_the_client_stays_small_for_any_row_count():
    from logit_kernels.data.conversion import as_dataset
    from logit_kernels.model.family import BINARY
    from logit_kernels.solvers.training_set import create_training_set

    data = as_dataset(da.zeros((10**9, 20), chunks=(10**7, 20)), None, None, None, ())
    class_counts = np.full(2, 10**9 // 2)
    assert (
        create_training_set(data, BINARY, class_counts, class_counts).sample_size * 20 * 8 <= 2**24
    )


REORDERINGS = {
    "merge": lambda frame: frame.drop(columns="y").merge(frame[["key", "y"]], on="key"),
    "shuffle": lambda frame: frame.shuffle("key"),
    "sort_values": lambda frame: frame.sort_values("group"),
    "set_index": lambda frame: frame.set_index("group"),
    "filtered": lambda frame: (shuffled := frame.shuffle("key"))[shuffled.x0 > -1],
}
FEATURES = ["x0", "x1"]


def make_reordered_frame(reordering):
    X, y, weights = generate_sorted_data(2000, 2)
    keys = np.random.default_rng(0).permutation(2000)
    frame = pd.DataFrame(X, columns=FEATURES).assign(y=y, w=weights, key=keys, group=keys % 9)
    return REORDERINGS[reordering](dd.from_pandas(frame, npartitions=8))


@pytest.mark.parametrize("reordering", REORDERINGS)
def test_reordered_rows_keep_their_labels(reordering):
    def compute_results(frame):
        X, y, weights = frame[FEATURES], frame.y > 0, frame.w
        w = [1.0, -1.0]
        model = lk.LogisticRegression().fit(X, y, weights)
        return [
            *lk.gradient(X, y, w, sample_weight=weights),
            float(lk.log_loss(X, y, w, reduction="none").sum()),
            lk.Objective(X, y, offset=weights).loss(w),
            *model.coef_[0],
            model.score(X, y, weights),
            search.score(X, y),
        ]

    lazy_frame = make_reordered_frame(reordering)
    frame = lazy_frame.compute()
    search = lk.LogisticRegressionCV(Cs=1).fit(frame[FEATURES], frame.y > 0)
    assert_allclose(compute_results(lazy_frame), compute_results(frame), rtol=1e-9)


@pytest.mark.parametrize("reordering", ["merge", "sort_values"])
def test_rows_that_cannot_be_paired_raise(reordering):
    frame = make_reordered_frame(reordering)
    X, y = frame[FEATURES], frame.y
    arrays = X.to_dask_array(lengths=True), y.to_dask_array(lengths=True)
    for pair in [(X, y.compute()), (X.compute(), y), arrays, (X, arrays[1])]:
        with pytest.raises(ValueError, match="cannot be paired"):
            lk.log_loss(*pair, [1, 1])
    combined = frame[[*FEATURES, "y"]].to_dask_array(lengths=True)
    expected = lk.log_loss(X, y, [1, 1])
    assert lk.log_loss(combined[:, :2], combined[:, 2], [1, 1]) == pytest.approx(expected)


def test_separately_persisted_frames_raise_whatever_their_index():
    X = dd.from_pandas(pd.DataFrame(np.eye(6)), npartitions=2)
    y = dd.from_pandas(pd.Series(np.arange(6) % 2), npartitions=2)
    with pytest.raises(ValueError, match="different orders"):
        lk.log_loss(X.persist(), y.persist(), np.zeros(6))
    with pytest.raises(ValueError, match="different orders"):
        lk.log_loss(X.persist(), y.map_partitions(lambda part: part[::-1]).persist(), np.zeros(6))


def test_categories_are_refused_by_name():
    frame = pd.DataFrame({"a": [3, 1, 4, 1, 5, 9], "b": np.arange(6.0)})
    lazy_frame = dd.from_pandas(frame, npartitions=2).astype({"a": "category"})
    with pytest.raises(TypeError, match="categories in column 'a'"):
        lk.score(lazy_frame, [1, -1])
    with pytest.raises(TypeError, match="categories or strings in column 'a'"):
        lk.LogisticRegression().fit(lazy_frame, np.arange(6) % 2)
    numbers = lazy_frame.astype({"a": int})
    assert_allclose(lk.score(numbers, [1, -1]).compute(), lk.score(frame, [1, -1]))


def test_the_speed_benchmark_reports_a_converged_fit(monkeypatch):
    from logit_bench import out_of_core

    monkeypatch.setattr(out_of_core, "_time_dask_ml", lambda *_: {})
    report = out_of_core.measure_speed(2000)
    assert abs(report["gap"]) <= 1e-6
    assert report["passes"] >= 2
    assert {"in_memory_seconds", "dask_seconds", "pass_seconds"} <= report.keys()


def test_a_block_with_another_width_than_declared_raises():
    from dask import delayed

    X = da.from_delayed(delayed(np.ones)((10, 2)), (10, 3), float)
    with pytest.raises(ValueError, match="declares 3 columns"):
        lk.log_loss(X, np.zeros(10), np.ones(3))
