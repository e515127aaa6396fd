"""The adapter to Dask's private APIs: its expressions, its tasks and the names that it gives them.

No other module uses those APIs, and tests/data/test_dask_internals.py names any that changes.
`dask_order` and `dask_sharing` hold the algorithms, and treat expressions and tasks as handles.

A step is *repeatable* if its row order is the same in every computation. Only the steps that are
known to be repeatable are listed here, so that a step which Dask adds later counts as unrepeatable.

Import this module only for Dask input. It imports `dask.dataframe` inside functions, because that
needs pandas and PyArrow, which a user of Dask arrays may not have.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any
from uuid import uuid4

import numpy as np
from dask._expr import _ExprSequence
from dask._task_spec import Alias, GraphNode, Task, _execute_subgraph, convert_legacy_task
from dask.core import flatten
from dask.utils import funcname

type Expression = Any
type OrderCheck = Callable[[Any, Any], Any]

# These are the repeatable tasks whose names are not those of a class in `_get_repeatable_types`.
LOWERED_TASK_NAME = re.compile(
    r"(split-)?repartition.*|stackpartition.*|fromdelayed|from-dask-array|chunk|\w+-tree"
    r"|mean_aggregate|(overlap-\w+-)?createoverlappingpartitions|cumulativefinalize.*"
)
TOKEN_SUFFIX = re.compile(r"-[0-9a-f]{32}$")
# Dask names an array after the `values` step that converts a frame, and `persist` keeps the name.
CONVERTED_ARRAY_NAME = re.compile(r"(.*-)?values-[0-9a-f]{32}")
# These modules hold the functions that Dask's readers call. A SQL query has no defined row order.
READER_MODULE = re.compile(r"dask\.(dataframe(?!\.io\.sql)|bytes|_task_spec).*")
PANDAS_READER_NAME = re.compile(r"DataFrame|Series|read_(?!sql).*")
JSON_READER_PREFIX = "read_json_"


def get_meta(collection: Any) -> Any:
    """Return the empty array or frame that has the collection's types."""
    return collection._meta


def get_expression(frame: Any) -> Expression:
    """Return the last step of the computation that a Dask frame or series describes."""
    return frame.expr


def get_name(expression: Expression) -> str:
    """Return the name that identifies the expression's operation and all of its inputs."""
    return expression._name


@cache
def _get_repeatable_types() -> tuple[type, ...]:
    """Return the expression types whose row order depends only on that of their input.

    The order must not depend on partition boundaries either, because the optimiser fuses Parquet
    partitions according to the columns that are read.
    """
    from dask.dataframe.dask_expr._categorical import Categorize
    from dask.dataframe.dask_expr._concat import Concat
    from dask.dataframe.dask_expr._cumulative import CumulativeAggregations
    from dask.dataframe.dask_expr._dummies import GetDummies
    from dask.dataframe.dask_expr._expr import (
        DropnaFrame,
        DropnaSeries,
        Elemwise,
        ExplodeFrame,
        ExplodeSeries,
        FillnaCheck,
        Filter,
        MapOverlap,
        Query,
        SplitTake,
    )
    from dask.dataframe.dask_expr._indexing import Loc, LocBase, LocUnknown
    from dask.dataframe.dask_expr._repartition import Repartition

    return (
        Elemwise,
        Filter,
        Query,
        DropnaFrame,
        DropnaSeries,
        MapOverlap,
        SplitTake,
        FillnaCheck,
        ExplodeFrame,
        ExplodeSeries,
        Categorize,
        Concat,
        CumulativeAggregations,
        GetDummies,
        Loc,
        LocBase,
        LocUnknown,
        Repartition,
    )


@cache
def _get_positional_types() -> tuple[type, ...]:
    """Return the expression types whose values or choice of rows depend on the input's order."""
    from dask.dataframe.dask_expr._cumulative import CumulativeAggregations
    from dask.dataframe.dask_expr._expr import Head, MapOverlap, Partitions, Sample, Split, Tail
    from dask.dataframe.dask_expr._groupby import First, GroupByCumulative, GroupByShift, Last
    from dask.dataframe.dask_expr._reductions import DropDuplicates

    return (
        Sample,
        Split,
        Head,
        Tail,
        Partitions,
        MapOverlap,
        CumulativeAggregations,
        First,
        Last,
        GroupByCumulative,
        GroupByShift,
        DropDuplicates,
    )


@cache
def _get_repeatable_task_names() -> frozenset[str]:
    """Return the names that Dask gives to the tasks of the repeatable expression types."""
    names = set()
    pending_types = list(_get_repeatable_types())
    while pending_types:
        expression_type = pending_types.pop()
        pending_types.extend(expression_type.__subclasses__())
        if _is_partition_dependent(expression_type):
            continue
        names.add(expression_type.__name__.lower())
        if callable(operation := getattr(expression_type, "operation", None)):
            names.add(funcname(operation))
    return frozenset(names)


def _is_partition_dependent(expression_type: type) -> bool:
    """Return whether this is `random_split`, which Dask counts as element-wise."""
    from dask.dataframe.dask_expr._expr import Split

    return issubclass(expression_type, Split)


def _is_library_function(function: object) -> bool:
    """Return whether a function of `map_partitions` is known to keep the order of rows."""
    if isinstance(function, np.ufunc):
        return True
    return _get_module_name(function).startswith(("dask.dataframe", "logit_kernels"))


def _get_module_name(function: object) -> str:
    return str(getattr(function, "__module__", ""))


def _is_reader_function(function: object) -> bool:
    """Return whether a function that loads a partition returns its rows in their stored order."""
    while isinstance(function, partial):
        function = function.func
    module_name = _get_module_name(function)
    if module_name.partition(".")[0] == "pandas":
        return bool(PANDAS_READER_NAME.fullmatch(getattr(function, "__name__", "")))
    return bool(READER_MODULE.fullmatch(module_name))


def _is_repeatable_reader(expression: Expression) -> bool:
    """Return False for a `from_map` or `from_delayed` that runs arbitrary code."""
    from dask.dataframe.dask_expr.io import FromMap, FusedIO
    from dask.dataframe.dask_expr.io._delayed import FromDelayed

    if isinstance(expression, FusedIO):
        return _is_repeatable_reader(expression.operand("_expr"))
    if isinstance(expression, FromDelayed):
        partitions = expression.delayed_container.operands
        return all(get_key_name(part.key).startswith(JSON_READER_PREFIX) for part in partitions)
    return not isinstance(expression, FromMap) or _is_reader_function(expression.func)


def _wraps_plain_array(expression: Expression) -> bool:
    """Return whether this is `from_dask_array` of an array that has no frame in its graph."""
    if not is_opaque(expression):
        return False
    graph = expression.operand("layer")
    has_conversion = False
    for key, node in graph.items():
        if is_converted_array_name(get_key_name(key)):
            return False
        for task in _iterate_fused_tasks(node):
            function = task.func if isinstance(task, Task) else None
            if funcname(function) == "_partition_from_array":
                has_conversion = True
            elif _is_frame_function(function) or is_converted_array_name(get_task_name(task)):
                return False
    return has_conversion


def _is_frame_function(function: object) -> bool:
    return _get_module_name(function).startswith("dask.dataframe")


def is_converted_array_name(name: str) -> bool:
    """Return whether Dask gives this name to an array that was converted from a frame."""
    return CONVERTED_ARRAY_NAME.fullmatch(name) is not None


def get_key_name(key: Any) -> str:
    """Return a graph key without its block index."""
    return str(key[0] if isinstance(key, tuple) else key)


def get_task_name(task: object) -> str:
    """Return the name of a graph node's own key, or "" for a value that is no node."""
    return get_key_name(task.key) if isinstance(task, GraphNode) else ""


def get_row_inputs(expression: Expression, trust_functions: bool) -> list[Expression] | None:
    """Return the expressions that determine this one's row order, or None if it is unrepeatable.

    With `trust_functions`, any `map_partitions` counts as keeping the order of its input.
    """
    from dask.dataframe.dask_expr._concat import Concat
    from dask.dataframe.dask_expr._expr import MapPartitions, MaybeAlignPartitions, Partitions
    from dask.dataframe.dask_expr.io import BlockwiseIO

    if isinstance(expression, BlockwiseIO):
        return [] if _is_repeatable_reader(expression) else None
    if _wraps_plain_array(expression):
        return []
    inputs = expression.dependencies()
    if isinstance(expression, Concat):
        is_repeatable = expression.axis == 0 or expression.known_divisions
        return inputs if is_repeatable or _are_partitions_aligned(inputs) else None
    if isinstance(expression, MaybeAlignPartitions):
        # Dask aligns operands with a shuffle unless their divisions are known.
        is_repeatable = len(expression.args) == 1 or expression.known_divisions
        return expression.args if is_repeatable else None
    if isinstance(expression, MapPartitions):
        is_repeatable = trust_functions or _is_library_function(expression.func)
    elif isinstance(expression, Partitions):
        is_repeatable = trust_functions  # One shared graph has fixed partition boundaries.
    else:
        is_repeatable = isinstance(expression, _get_repeatable_types())
    if not is_repeatable or _is_partition_dependent(type(expression)):
        return None
    # The other operands are broadcast, or are aligned with the first one of the highest rank.
    return [max(inputs, key=lambda operand: operand.ndim)] if inputs else []


def _are_partitions_aligned(expressions: Sequence[Expression]) -> bool:
    from dask.dataframe.dask_expr._expr import are_co_aligned

    return are_co_aligned(*expressions)


def is_opaque(expression: Expression) -> bool:
    """Return whether the expression wraps a finished graph, as a persisted frame does."""
    from dask.dataframe.dask_expr.io import FromGraph

    return isinstance(expression, FromGraph)


def get_output_key_names(opaque_expression: Expression) -> set[str]:
    """Return the names of the keys that hold the partitions of an opaque expression."""
    return set(map(get_key_name, opaque_expression.operand("keys")))


def _iterate_fused_tasks(node: Any) -> Iterator[Any]:
    """Yield the tasks that were fused into `node`, or else `node` itself."""
    if isinstance(node, Task) and node.func is _execute_subgraph:
        for inner_node in node.args[0].values():
            yield from _iterate_fused_tasks(inner_node)
    else:
        yield node


def _is_reader_task(task: Any) -> bool:
    """Return whether a task and those nested in its arguments call only reader functions."""
    if not isinstance(task, Task):
        return True
    function = task.kwargs.get("_func", task.func)
    return _is_reader_function(function) and all(map(_is_reader_task, task.args))


def is_seeded_task(task: Any) -> bool:
    """Return whether this is `sample` or `random_split`, whose key identifies seed and input."""
    from dask.dataframe.dask_expr._expr import Sample, Split

    return isinstance(task, Task) and task.func in (Sample.operation, Split.operation)


def _is_repeatable_task(task: Any) -> bool:
    """Return whether a task's row order depends only on that of its input."""
    if not isinstance(task, Task):
        return True
    if not task.dependencies or get_key_name(task.key).startswith(JSON_READER_PREFIX):
        return _is_reader_task(task)
    if "_func" in task.kwargs:
        return _is_library_function(task.kwargs["_func"])
    name = TOKEN_SUFFIX.sub("", get_key_name(task.key))
    return name in _get_repeatable_task_names() or bool(LOWERED_TASK_NAME.fullmatch(name))


def iterate_unrepeatable_tasks(key: Any, node: Any, layer: Mapping[Any, Any]) -> Iterator[Any]:
    """Yield the unrepeatable tasks among those that were fused into the `node` at `key`."""
    for task in _iterate_fused_tasks(convert_legacy_task(key, node, layer)):
        if not _is_repeatable_task(task):
            yield task


def is_persisted_value(value: object) -> bool:
    """Return whether a graph's value is a computed result or a future, and not a task."""
    return not isinstance(value, (GraphNode, tuple))


def is_frame_layer(layer: Mapping[Any, Any]) -> bool:
    """Return whether an array's layer holds the tasks of a frame that was converted."""
    return any(
        _is_frame_function(getattr(task, "func", None))
        for node in layer.values()
        for task in _iterate_fused_tasks(node)
    )


def get_materialized_layers(array: Any) -> dict[str, Mapping[Any, Any]]:
    """Return by name the layers whose tasks exist already, as those of a converted frame do."""
    layers = array.__dask_graph__().layers
    return {name: layer for name, layer in layers.items() if layer.is_materialized()}


def count_partition_functions(expressions: Sequence[Expression]) -> int:
    """Return the number of distinct `map_partitions` steps that the expressions depend on."""
    from dask.dataframe.dask_expr._expr import MapPartitions

    return len(list(_ExprSequence(*expressions).find_operations(MapPartitions)))


def simplify_together(expressions: list[Expression]) -> list[Expression]:
    """Apply Dask's rewrite rules to all the expressions at once, so that they see each other."""
    return list(_ExprSequence(*expressions).simplify().operands)


def simplify_separately(expressions: list[Expression]) -> list[Expression]:
    """Apply Dask's rewrite rules to each expression alone."""
    return [expression.simplify() for expression in expressions]


def is_user_function(expression: Expression) -> bool:
    """Return whether this is a `map_partitions` whose function may reorder the rows."""
    from dask.dataframe.dask_expr._expr import MapPartitions

    return isinstance(expression, MapPartitions) and not _is_library_function(expression.func)


def count_steps(root: Expression) -> int:
    """Return the number of expressions that `root` depends on, including itself."""
    return len(list(root.walk()))


def insert_order_check(
    expressions: list[Expression], step: Expression, check_order: OrderCheck
) -> list[Expression]:
    """Return the expressions with `check_order(result, partition)` applied after `step`."""
    from dask.dataframe.dask_expr._collection import new_collection

    row_input = max(step.dependencies(), key=lambda operand: operand.ndim)
    checked = new_collection(step).map_partitions(
        check_order,
        new_collection(row_input),
        meta=step._meta,
        enforce_metadata=False,
        align_dataframes=False,
        transform_divisions=False,
    )
    return [expression.substitute(step, checked.expr) for expression in expressions]


def is_positional(expression: Expression) -> bool:
    """Return whether the expression's values or choice of rows depend on its input's order."""
    return isinstance(expression, _get_positional_types())


def iterate_positional_inputs(expressions: Sequence[Expression]) -> Iterator[Expression]:
    """Yield the input of each positional step that the expressions depend on."""
    from dask.dataframe.dask_expr._reductions import DropDuplicates

    for step in _ExprSequence(*expressions).find_operations(_get_positional_types()):
        if isinstance(step, DropDuplicates) and step.subset is None:
            continue  # Rows that are equal in every column are interchangeable.
        yield step.dependencies()[0]


def wrap_in_one_graph(
    frames: Sequence[Any], expressions: Sequence[Expression], prefix: str
) -> list[Any]:
    """Return opaque frames, which the optimiser cannot rewrite, over the expressions' tasks."""
    from dask.dataframe.dask_expr._collection import new_collection
    from dask.dataframe.dask_expr.io import FromGraph

    lowered = _ExprSequence(*expressions).lower_completely()
    # Dask's `loc` stores aliases under keys other than their own. Only task fusion, which does not
    # run here, corrects them, and the scheduler would drop them as aliases of themselves.
    graph = {
        key: Alias(key, node.target) if isinstance(node, Alias) else node
        for key, node in lowered.__dask_graph__().items()
    }
    return [
        new_collection(
            FromGraph(
                graph,
                frame._meta,
                (None,) * (expression.npartitions + 1),
                list(flatten(expression.__dask_keys__())),
                prefix,
                # An explicit token saves hashing the graph, which can hold all of the data.
                _determ_token=uuid4().hex,
            )
        )
        for frame, expression in zip(frames, lowered.operands, strict=True)
    ]
