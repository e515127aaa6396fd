"""The private Dask APIs that `data/dask_internals.py` uses are unchanged, and only it uses them.

A failure here after an upgrade of Dask names the API to adapt to. This file reads that module's
imports from its source, so that the tests are still collected when one of those imports has broken.
"""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import logit_kernels as lk

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

PACKAGE_DIRECTORY = Path(lk.__file__).parent
ADAPTER_PATH = PACKAGE_DIRECTORY / "data" / "dask_internals.py"
EXPRESSIONS = "dask.dataframe.dask_expr"
PUBLIC_IMPORTS = {"dask", "dask.array", "dask.compute", "dask.delayed"}
PRIVATE_ATTRIBUTES = {
    *("_meta", "_name", "expr", "operand", "operands", "find_operations", "lower_completely"),
    *("is_materialized", "delayed_container"),
}
TOKEN = "[0-9a-f]{32}"
TABLE = pd.DataFrame({"a": np.arange(8.0), "b": np.arange(8.0) % 3})


@pytest.fixture(autouse=True)
def disable_string_conversion():
    """Keep Dask from appending a conversion step to the expressions that the tests inspect."""
    with dask.config.set({"dataframe.convert-string": False}):
        yield


def parse_source(path):
    return ast.parse(path.read_text("utf-8"))


def list_dask_imports(tree):
    """Return the dotted name of everything that a syntax tree imports from Dask."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return sorted(name for name in names if name.partition(".")[0] in ("dask", "distributed"))


def format_failure(api):
    return f"Dask {dask.__version__} changed the private API `{api}`. Update {ADAPTER_PATH.name}."


def import_api(dotted_name):
    module_name, _, name = dotted_name.rpartition(".")
    try:
        return getattr(import_module(module_name), name)
    except ImportError, AttributeError:
        pytest.fail(format_failure(dotted_name))


def assert_unchanged(api, predicate):
    """Fail with a message that names `api` if `predicate()` is false or raises."""
    try:
        is_unchanged = predicate()
    except Exception as error:
        raise AssertionError(format_failure(api)) from error
    assert is_unchanged, format_failure(api)


def make_frame():
    return dd.from_pandas(TABLE, npartitions=2)


def copy_partition(partition):
    return partition.copy()


def map_frame():
    return make_frame().map_partitions(copy_partition)


def combine_expressions(*frames):
    return import_api("dask._expr._ExprSequence")(*(frame.expr for frame in frames))


def list_tasks(collection):
    """Return the tasks of a collection's graph, and those that were fused into them."""
    task_type = import_api("dask._task_spec.Task")
    execute_subgraph = import_api("dask._task_spec._execute_subgraph")
    tasks = []
    pending = list(collection.__dask_graph__().values())
    while pending:
        node = pending.pop()
        if isinstance(node, task_type):
            tasks.append(node)
            if node.func is execute_subgraph:
                pending.extend(node.args[0].values())
    return tasks


def test_no_other_module_uses_a_private_api():
    violations = []
    for path in sorted(set(PACKAGE_DIRECTORY.rglob("*.py")) - {ADAPTER_PATH}):
        tree = parse_source(path)
        names = set(list_dask_imports(tree)) - PUBLIC_IMPORTS
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        # Outside the data layer, other libraries' objects have attributes such as `operands`.
        names |= attributes & (PRIVATE_ATTRIBUTES if path.parent.name == "data" else {"_meta"})
        violations += [f"{path.relative_to(PACKAGE_DIRECTORY)}: {name}" for name in sorted(names)]
    assert not violations, f"Move these into {ADAPTER_PATH.name}: {violations}"


@pytest.mark.parametrize("dotted_name", list_dask_imports(parse_source(ADAPTER_PATH)))
def test_an_imported_name_exists(dotted_name):
    import_api(dotted_name)


@pytest.mark.parametrize(
    ("dotted_name", "parameter_names"),
    [
        ("dask._task_spec.Alias", ["key", "target"]),
        ("dask._task_spec.convert_legacy_task", ["key", "task", "all_keys"]),
        ("dask._task_spec._execute_subgraph", ["inner_dsk"]),
        (f"{EXPRESSIONS}._collection.new_collection", ["expr"]),
    ],
)
def test_a_function_keeps_its_leading_parameters(dotted_name, parameter_names):
    parameters = list(inspect.signature(import_api(dotted_name)).parameters)
    assert parameters[: len(parameter_names)] == parameter_names, format_failure(dotted_name)


def test_from_graph_keeps_its_operands_and_its_token():
    from_graph = import_api(f"{EXPRESSIONS}.io.FromGraph")
    expected = ["layer", "_meta", "divisions", "keys", "name_prefix"]
    assert_unchanged("FromGraph._parameters", lambda: from_graph._parameters == expected)
    operands = {("key", 0): TABLE}, TABLE[:0], (None, None), [("key", 0)], "prefix"
    assert_unchanged(
        "FromGraph(_determ_token=...)._name",
        lambda: from_graph(*operands, _determ_token="token")._name == "prefix-token",
    )


# Each entry is a function that builds a frame, and the class of that frame's last expression.
EXPRESSION_TYPES = {
    "from_pandas": (make_frame, "io.BlockwiseIO"),
    "persist": (lambda: make_frame().persist(), "io.FromGraph"),
    "from_dask_array": (lambda: dd.from_dask_array(da.ones((4, 2))), "io.FromGraph"),
    "from_map": (lambda: dd.from_map(copy_partition, [TABLE]), "io.FromMap"),
    "from_delayed": (lambda: dd.from_delayed([dask.delayed(TABLE)]), "io._delayed.FromDelayed"),
    "map_partitions": (map_frame, "_expr.MapPartitions"),
    "partitions": (lambda: make_frame().partitions[:1], "_expr.Partitions"),
    "sample": (lambda: make_frame().sample(frac=0.5), "_expr.Sample"),
    "concat": (lambda: dd.concat([make_frame(), map_frame()]), "_concat.Concat"),
    "drop_duplicates": (lambda: make_frame().drop_duplicates(), "_reductions.DropDuplicates"),
    "add": (
        lambda: make_frame().a + dd.from_pandas(TABLE, npartitions=3).b,
        "_expr.MaybeAlignPartitions",
    ),
}


@pytest.mark.parametrize("operation", EXPRESSION_TYPES)
def test_an_operation_keeps_its_expression_type(operation):
    build_frame, type_name = EXPRESSION_TYPES[operation]
    expression_type = import_api(f"{EXPRESSIONS}.{type_name}")
    assert_unchanged(
        f"{type_name}, as the type of {operation}",
        lambda: isinstance(build_frame().expr, expression_type),
    )


def build_expression(operation):
    build_frame, _ = EXPRESSION_TYPES[operation]
    return build_frame().expr


BEHAVIOURS = {
    "Array._meta": lambda: da.ones((4, 2), dtype="int8")._meta.dtype == np.int8,
    "DataFrame._meta": lambda: make_frame()._meta.equals(TABLE[:0]),
    "Expr._meta": lambda: make_frame().expr._meta.equals(TABLE[:0]),
    "Expr._name": lambda: map_frame().expr._name != make_frame().expr._name,
    "Expr.ndim": lambda: (make_frame().expr.ndim, make_frame().a.expr.ndim) == (2, 1),
    "Expr.npartitions": lambda: make_frame().expr.npartitions == 2,
    "Expr.known_divisions": lambda: make_frame().expr.known_divisions is True,
    "Expr.dependencies": lambda: len(map_frame().expr.dependencies()) == 1,
    "Expr.walk": lambda: len(list(map_frame().expr.walk())) == 2,
    "Expr.simplify": lambda: make_frame().a.expr.simplify().ndim == 1,
    "Expr.substitute": lambda: (
        make_frame().a.expr.substitute(make_frame().expr, map_frame().expr)._name
        == map_frame().a.expr._name
    ),
    "_ExprSequence.simplify": lambda: (
        len(combine_expressions(make_frame().a, make_frame().b).simplify().operands) == 2
    ),
    "_ExprSequence.lower_completely": lambda: (
        len(combine_expressions(make_frame()).lower_completely().__dask_graph__()) == 2
    ),
    "_ExprSequence.find_operations": lambda: (
        len(list(combine_expressions(map_frame()).find_operations(type(map_frame().expr)))) == 1
    ),
    "MapPartitions.func": lambda: map_frame().expr.func is copy_partition,
    "FromMap.func": lambda: build_expression("from_map").func is copy_partition,
    "FromDelayed.delayed_container": lambda: (
        build_expression("from_delayed").delayed_container.operands[0].key
    ),
    "FusedIO._parameters": lambda: "_expr" in import_api(f"{EXPRESSIONS}.io.FusedIO")._parameters,
    "Concat.axis": lambda: build_expression("concat").axis == 0,
    "DropDuplicates.subset": lambda: build_expression("drop_duplicates").subset is None,
    "MaybeAlignPartitions.args": lambda: len(build_expression("add").args) == 2,
    "are_co_aligned": lambda: import_api(f"{EXPRESSIONS}._expr.are_co_aligned")(
        make_frame().a.expr, make_frame().b.expr
    ),
    "Sample.operation": lambda: (
        import_api(f"{EXPRESSIONS}._expr.Sample").operation
        in [task.func for task in list_tasks(make_frame().sample(frac=0.5).values)]
    ),
    "Split.operation": lambda: (
        import_api(f"{EXPRESSIONS}._expr.Split").operation
        in [task.func for task in list_tasks(make_frame().random_split([0.5, 0.5])[0].values)]
    ),
    "Task.kwargs['_func']": lambda: any(
        task.kwargs.get("_func") is copy_partition and task.dependencies
        for task in list_tasks(map_frame().values)
    ),
    "_partition_from_array": lambda: any(
        getattr(task.func, "__name__", None) == "_partition_from_array"
        for task in list_tasks(dd.from_dask_array(da.ones((4, 2))))
    ),
    "Layer.is_materialized": lambda: all(
        layer.is_materialized() for layer in map_frame().values.__dask_graph__().layers.values()
    ),
    "the array name values-<token>": lambda: re.fullmatch(
        f"(.*-)?values-{TOKEN}", map_frame().values.persist().name
    ),
}


@pytest.mark.parametrize("api", BEHAVIOURS)
def test_an_api_keeps_its_behaviour(api):
    assert_unchanged(api, BEHAVIOURS[api])


def test_read_json_keeps_its_task_names(tmp_path):
    path = tmp_path / "table.json"
    TABLE.to_json(path, orient="records", lines=True)
    assert_unchanged(
        "the task names read_json_*",
        lambda: dd.read_json(path).expr.delayed_container.operands[0].key.startswith("read_json_"),
    )


# The adapter recognises the tasks of these operations by their names alone.
REPEATABLE_OPERATIONS = {
    "filter": lambda frame: frame[frame.b > 0],
    "dropna": lambda frame: frame.dropna(),
    "repartition to more": lambda frame: frame.clear_divisions().repartition(npartitions=4),
    "repartition to fewer": lambda frame: frame.repartition(npartitions=1),
    "concat": lambda frame: dd.concat([frame, frame + 1]),
    "mean": lambda frame: frame - frame.mean(),
    "cumsum": lambda frame: frame.cumsum(),
    "ffill": lambda frame: frame.ffill(),
}


@pytest.mark.parametrize("operation", REPEATABLE_OPERATIONS)
def test_a_repeatable_operation_keeps_its_task_names(operation):
    from logit_kernels.data.dask_order import find_order_sources

    array = REPEATABLE_OPERATIONS[operation](make_frame()).values
    sources = find_order_sources(array, trust_functions=False)
    assert not sources, format_failure(f"the task names of {operation}: {sorted(sources)}")
