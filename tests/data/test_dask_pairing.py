"""Dask arguments keep each row with its label, weight and offset, or raise."""

from unittest import mock

import narwhals as nw
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import logit_kernels as lk

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

FEATURES = ["x0", "x1"]
COEFFICIENTS = np.array([3.0, -1.0])
ROW_COUNT = 1600
GROUP_COUNT = 40
UNPAIRED = r"cannot be paired.*frame = frame\.persist\(\)"


@pytest.fixture(scope="module")
def table():
    """Return a frame of 14 columns, whose partitions Dask fuses differently for X and for y."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 9))).add_prefix("x")
    return frame.assign(
        y=(frame[FEATURES] @ COEFFICIENTS + rng.logistic(size=ROW_COUNT) > 0).astype(int),
        weight=rng.random(ROW_COUNT),
        offset=rng.normal(size=ROW_COUNT),
        row_id=rng.permutation(ROW_COUNT),
        key=rng.integers(GROUP_COUNT, size=ROW_COUNT),
    )


@pytest.fixture(scope="module")
def parquet_frame(table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parquet")
    for index, rows in enumerate(np.split(np.arange(ROW_COUNT), 8)):
        table.iloc[rows].to_parquet(directory / f"{index}.parquet", index=False)
    return dd.read_parquet(directory)


def make_key_frame(partition_count):
    keys = pd.DataFrame({"key": np.random.default_rng(1).permutation(GROUP_COUNT)})
    return dd.from_pandas(keys, npartitions=partition_count)


def merge_by_hash(frame):
    return frame.merge(make_key_frame(3), on="key", broadcast=False)


def permute_randomly(frame):
    """Shuffle each partition without a seed, so that every computation gives another order."""
    return frame.map_partitions(lambda partition: partition.sample(frac=1))


def compute_gradient(frame):
    return lk.gradient(
        frame[FEATURES], frame.y, COEFFICIENTS, sample_weight=frame.weight, offset=frame.offset
    )


def fit_coefficients(X, y):
    return lk.LogisticRegression(tol=1e-10).fit(X, y).coef_


def test_a_blockwise_merge_with_parquet_fits_as_in_memory(table, parquet_frame):
    columns = [f"x{index}" for index in range(6)]
    merged = make_key_frame(1).merge(parquet_frame, on="key")
    expected = fit_coefficients(table[columns], table.y)
    assert_allclose(fit_coefficients(merged[columns], merged.y), expected, atol=1e-6)


OPERATIONS = {
    "blockwise merge": lambda frame: make_key_frame(1).merge(frame, on="key"),
    "broadcast merge": lambda frame: frame.merge(make_key_frame(2), on="key", broadcast=True),
    "hash merge": merge_by_hash,
    "shuffle": lambda frame: frame.shuffle("key"),
    "sort": lambda frame: frame.sort_values("key"),
    "set_index": lambda frame: frame.set_index("row_id").reset_index(),
    "filter": lambda frame: frame[frame.x2 > -1],
    "assign": lambda frame: frame.assign(x0=frame.x0 - frame.x1.mean() + frame.x3 / 10),
    "dropna": lambda frame: frame.dropna(),
    "repartition": lambda frame: frame.repartition(npartitions=11),
    "concat": lambda frame: dd.concat([frame, frame[frame.x4 > 1]]),
    "drop_duplicates": lambda frame: frame.drop_duplicates(),
    "permute": permute_randomly,
    "persist": lambda frame: frame.persist(),
}


@pytest.mark.parametrize("seed", range(12))
def test_a_random_chain_of_operations_matches_the_computed_frame(seed, table, parquet_frame):
    rng = np.random.default_rng(seed)
    frame = parquet_frame if seed % 2 else dd.from_pandas(table, npartitions=4)
    chain = rng.choice(list(OPERATIONS), size=rng.integers(2, 5), replace=False)
    for name in chain:
        frame = OPERATIONS[name](frame)
    expected = compute_gradient(frame.compute())
    assert_allclose(compute_gradient(frame), expected, rtol=1e-9, err_msg=str(chain))


@pytest.mark.parametrize(
    "select_rows",
    [
        lambda frame: frame.sample(frac=0.5, random_state=0),
        lambda frame: frame.random_split([0.5, 0.5], random_state=0)[0],
    ],
)
def test_rows_selected_by_position_after_a_shuffle_are_selected_once(select_rows, table):
    shuffled = permute_randomly(dd.from_pandas(table, npartitions=4)).shuffle("key")
    frame = select_rows(shuffled)
    objective = lk.Objective(frame[FEATURES], frame.y)
    assert objective.loss(COEFFICIENTS) == objective.loss(COEFFICIENTS)


def test_rows_that_move_between_partitions_stay_paired(table):
    frame = permute_randomly(dd.from_pandas(table, npartitions=2).clear_divisions())
    frame = frame.repartition(npartitions=7)
    frame = frame.map_partitions(lambda partition: partition[partition.x2 > 0])
    rows = table[table.x2 > 0]
    model = lk.LogisticRegression(tol=1e-10).fit(frame[FEATURES], frame.y, offset=frame.offset)
    expected = lk.LogisticRegression(tol=1e-10).fit(rows[FEATURES], rows.y, offset=rows.offset)
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    with pytest.raises(ValueError, match=r"row count of a Dask partition changed.*Persist"):
        lk.log_loss(frame[FEATURES], frame.y.repartition(npartitions=3), COEFFICIENTS)


def test_a_minibatch_keeps_its_labels(table):
    frame = permute_randomly(dd.from_pandas(table, npartitions=4))
    objective = lk.Objective(frame[FEATURES], frame.y)
    expected = lk.Objective(table[FEATURES], table.y).loss(COEFFICIENTS)
    assert objective.loss(COEFFICIENTS, rows=np.arange(ROW_COUNT)) == pytest.approx(expected)


def test_a_summary_keeps_its_clusters(table):
    frame = permute_randomly(dd.from_pandas(table, npartitions=2))
    model = lk.LogisticRegression(C=np.inf, tol=1e-12).fit(table[FEATURES], table.y)
    actual, expected = (
        model.summary(rows[FEATURES], rows.y, groups=rows.key).to_pandas()
        for rows in (frame, table)
    )
    pd.testing.assert_frame_equal(actual, expected)


def convert_to_array(collection):
    return collection.to_dask_array()


SEPARATIONS = {
    "persisted": lambda X, y: (X.persist(), y.persist()),
    "X persisted": lambda X, y: (X.persist(), y),
    "X persisted, y in memory": lambda X, y: (X.persist(), y.compute()),
    "y in memory": lambda X, y: (X, y.compute()),
    "arrays": lambda X, y: (convert_to_array(X), convert_to_array(y)),
    "persisted arrays": lambda X, y: (convert_to_array(X).persist(), convert_to_array(y).persist()),
}


@pytest.mark.parametrize("operation", ["blockwise merge", "hash merge", "permute"])
@pytest.mark.parametrize("separation", SEPARATIONS)
def test_separate_computations_raise_and_recommend_persist(separation, operation, parquet_frame):
    frame = OPERATIONS[operation](parquet_frame)
    X, y = SEPARATIONS[separation](frame[FEATURES], frame.y)
    with pytest.raises(ValueError, match=UNPAIRED):
        lk.LogisticRegression().fit(X, y)


def test_row_numbers_of_one_partition_do_not_prove_an_order(parquet_frame):
    frame = merge_by_hash(parquet_frame).repartition(npartitions=1).reset_index(drop=True)
    with pytest.raises(ValueError, match=UNPAIRED):
        lk.log_loss(frame[FEATURES].persist(), frame.y.persist(), COEFFICIENTS)


def add_row_numbers_by_reset_index(frame):
    return frame.repartition(npartitions=1).reset_index(drop=True).repartition(npartitions=2)


def add_row_numbers_by_cumsum(frame):
    frame = frame.assign(number=1)
    return frame.assign(number=frame.number.cumsum()).set_index("number", sorted=True)


@pytest.mark.parametrize(
    "add_row_numbers", [add_row_numbers_by_reset_index, add_row_numbers_by_cumsum]
)
def test_an_increasing_index_does_not_prove_an_order(add_row_numbers, table):
    frame = add_row_numbers(merge_by_hash(dd.from_pandas(table, npartitions=4)))
    with pytest.raises(ValueError, match=UNPAIRED):
        lk.log_loss(frame[FEATURES].persist(), frame.y.persist(), COEFFICIENTS)


def assert_loss_matches(X, y, rows):
    expected = lk.log_loss(rows[FEATURES], rows.y, COEFFICIENTS)
    assert lk.log_loss(X, y, COEFFICIENTS) == pytest.approx(expected, rel=1e-12)


SELECTIONS = {
    "slice": lambda frame: frame.loc[500:],
    "persisted slice": lambda frame: frame.persist().loc[100:1300],
    "labels": lambda frame: frame.loc[list(range(300, 900))],
    "mask": lambda frame: frame.loc[frame.x2 > 0],
    "unknown divisions": lambda frame: frame.clear_divisions().loc[500:],
    "sample": lambda frame: frame.sample(frac=0.5, random_state=0),
    "random_split": lambda frame: frame.random_split([0.5, 0.5], random_state=0)[0],
    "ffill": lambda frame: frame.ffill(),
    "explode": lambda frame: frame.explode("key"),
    "cumsum": lambda frame: frame.assign(x0=frame.x0.cumsum() / 100),
}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_selected_rows_are_paired_as_columns_and_as_arrays(selection, table):
    frame = SELECTIONS[selection](dd.from_pandas(table, npartitions=4))
    rows = frame.compute()
    assert_loss_matches(frame[FEATURES], frame.y, rows)
    assert_loss_matches(frame[FEATURES].values, frame.y.values, rows)


def test_a_slice_of_dates_or_of_a_new_index_is_paired(table, parquet_frame):
    dated = table.set_index(pd.date_range("2020", periods=ROW_COUNT))
    frame = dd.from_pandas(dated, npartitions=4).loc["2021":]
    assert_loss_matches(frame[FEATURES], frame.y, dated.loc["2021":])
    frame = parquet_frame.set_index("row_id").loc[200:1300]
    assert_loss_matches(frame[FEATURES], frame.y, table[table.row_id.between(200, 1300)])


def test_selections_from_parquet_are_paired(table, parquet_frame):
    mask = parquet_frame.x2 > 0
    X, y = parquet_frame.loc[mask, FEATURES], parquet_frame.loc[mask, "y"]
    assert_loss_matches(X, y, table[table.x2 > 0])
    X, y = parquet_frame[FEATURES].partitions[:4], parquet_frame.y.partitions[:4]
    assert_loss_matches(X, y, table[: ROW_COUNT // 2])
    sample = SELECTIONS["sample"](parquet_frame)
    assert_loss_matches(sample[FEATURES].values, sample.y.values, sample.compute())


def test_arrays_of_different_samples_raise(parquet_frame):
    first, second = (parquet_frame.sample(frac=0.5, random_state=seed) for seed in (0, 1))
    with pytest.raises(ValueError, match=UNPAIRED):
        lk.log_loss(first[FEATURES].values, second.y.values, COEFFICIENTS)


@pytest.mark.parametrize("transform", [lambda frame: frame, merge_by_hash])
def test_dummies_of_a_categorized_frame_are_paired(transform, table):
    frame = transform(dd.from_pandas(table, npartitions=4))
    frame = frame.assign(parity=frame.key % 2).categorize("parity")
    X = dd.get_dummies(frame[[*FEATURES, "parity"]], dtype=float)
    expected = lk.log_loss(table[FEATURES], table.y, COEFFICIENTS)
    assert lk.log_loss(X, frame.y, [*COEFFICIENTS, 0, 0]) == pytest.approx(expected)


def test_frames_rebuilt_from_delayed_partitions_raise(table):
    merged = merge_by_hash(dd.from_pandas(table, npartitions=4))
    X, y = (dd.from_delayed(part.to_delayed()) for part in (merged[FEATURES], merged.y))
    with pytest.raises(ValueError, match=UNPAIRED):
        lk.log_loss(X, y, COEFFICIENTS)


def test_a_custom_loader_is_paired_only_within_one_frame(table):
    def load_partition(start):
        return table[start : start + 400].sample(frac=1)

    starts = range(0, ROW_COUNT, 400)
    mapped = dd.from_map(load_partition, starts, meta=table[:0])
    delayed = dd.from_delayed(list(map(dask.delayed(load_partition), starts)), meta=table[:0])
    for frame in (mapped, delayed):
        assert_loss_matches(frame[FEATURES], frame.y, table)
        for X in (frame[FEATURES], frame[FEATURES].values):
            with pytest.raises(ValueError, match=UNPAIRED):
                lk.log_loss(X, table.y, COEFFICIENTS)
    with pytest.raises(ValueError, match=UNPAIRED):
        lk.log_loss(mapped[FEATURES].values, mapped.y.values, COEFFICIENTS)


def test_file_readers_have_a_repeatable_order(table, tmp_path):
    csv_path, json_path = tmp_path / "table.csv", tmp_path / "table.json"
    table.to_csv(csv_path, index=False)
    table.to_json(json_path, orient="records", lines=True, double_precision=15)
    for frame in (
        dd.read_csv(csv_path, blocksize=100_000),
        dd.read_json(json_path, blocksize=200_000),
        dd.from_map(pd.read_csv, [csv_path]),
    ):
        assert_loss_matches(frame[FEATURES], table.y, table)
        assert_loss_matches(frame[FEATURES].values, table.y, table)


def test_a_frame_from_an_array_has_the_order_of_that_array(table):
    array = da.from_array(table[FEATURES].to_numpy(), chunks=(400, 2))
    assert_loss_matches(dd.from_dask_array(array), table.y, table)
    merged = merge_by_hash(dd.from_pandas(table, npartitions=4))
    for array in (merged[FEATURES].values, merged[FEATURES].values.persist()):
        with pytest.raises(ValueError, match=UNPAIRED):
            lk.log_loss(dd.from_dask_array(array), table.y, COEFFICIENTS)


REORDERINGS = {
    "sort": lambda rows: rows.sort_values("x1"),
    "sort and renumber": lambda rows: rows.sort_values("x1", ignore_index=True),
    "sort and rename": lambda rows: rows.sort_values("x1").add_prefix("new_"),
}


@pytest.mark.parametrize("index_column", ["row_id", "key"])
@pytest.mark.parametrize("reordering", REORDERINGS)
def test_a_function_that_reorders_one_argument_raises(reordering, index_column, table):
    frame = dd.from_pandas(table.set_index(index_column), npartitions=4)
    X = frame[FEATURES].map_partitions(REORDERINGS[reordering])
    with pytest.raises(ValueError, match=r"function reordered.*Apply it to the whole frame"):
        lk.log_loss(X.map_partitions(lambda rows: rows * 1), frame.y, COEFFICIENTS)


def test_a_function_that_keeps_the_order_of_one_argument_is_accepted(table):
    frame = merge_by_hash(dd.from_pandas(table, npartitions=4))
    X = frame[FEATURES].map_partitions(lambda rows: rows.reset_index(drop=True))
    assert_loss_matches(X, frame.y, table)
    # Recoding balanced labels preserves their values, as a permutation would.
    balanced = table.assign(y=np.arange(ROW_COUNT) % 2)
    frame = dd.from_pandas(balanced, npartitions=4)
    y = frame.y.map_partitions(lambda labels: 1 - labels)
    assert_loss_matches(frame[FEATURES], y, balanced.assign(y=1 - balanced.y))


@pytest.mark.filterwarnings("ignore:Dask support is moving out of Narwhals:FutureWarning")
def test_a_narwhals_wrapper_is_paired_as_its_dask_frame(table):
    frame = merge_by_hash(dd.from_pandas(table, npartitions=4))
    model = lk.LogisticRegression(tol=1e-10).fit(nw.from_native(frame[FEATURES]), frame.y)
    assert_allclose(model.coef_, fit_coefficients(table[FEATURES], table.y), atol=1e-6)
    assert list(model.feature_names_in_) == FEATURES


def test_pairings_that_can_be_proved_are_accepted(table, parquet_frame):
    persisted = merge_by_hash(parquet_frame).persist()
    filtered = parquet_frame[parquet_frame.x2 > -100].dropna().repartition(npartitions=3)
    X = parquet_frame[FEATURES]
    rescaled = (X - X.mean()) / X.std() * X.std() + X.mean()
    pairs = {
        "persisted frame": (persisted[FEATURES], persisted.y),
        "its arrays": (convert_to_array(persisted[FEATURES]), convert_to_array(persisted.y)),
        "its array and series": (convert_to_array(persisted[FEATURES]), persisted.y),
        "function of X": (persisted[FEATURES].map_partitions(lambda rows: rows * 1), persisted.y),
        "filtered, y in memory": (filtered[FEATURES], table.y),
        "filtered arrays": (convert_to_array(filtered[FEATURES]), convert_to_array(filtered.y)),
        "rescaled, y in memory": (rescaled, table.y),
        "rescaled array": (convert_to_array(rescaled), parquet_frame.y),
    }
    expected = lk.log_loss(table[FEATURES], table.y, COEFFICIENTS)
    for name, pair in pairs.items():
        assert lk.log_loss(*pair, COEFFICIENTS) == pytest.approx(expected), name


@pytest.mark.parametrize(
    ("transform", "key_columns"),
    [
        (lambda frame: frame, []),
        (OPERATIONS["filter"], ["x2"]),
        (OPERATIONS["blockwise merge"], ["key"]),
    ],
)
def test_parquet_reads_only_the_columns_in_use(transform, key_columns, parquet_frame):
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine

    frame = transform(parquet_frame)
    read_partition = ArrowDatasetEngine.read_partition
    with mock.patch.object(ArrowDatasetEngine, "read_partition", wraps=read_partition) as reader:
        lk.log_loss(frame[FEATURES], frame.y, COEFFICIENTS)
    read_columns = {name for call in reader.call_args_list for name in call.args[2]}
    assert read_columns == {*FEATURES, "y", *key_columns}
