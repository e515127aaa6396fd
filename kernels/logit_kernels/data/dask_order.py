"""Finding the steps that determine the row order of a Dask collection.

An *order source* is a step whose row order is not known to be the same in every computation. Two
collections whose nearest order sources are the same can be paired by position. `dask_internals`
classifies single expressions and tasks, and this module traverses them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from . import dask_internals as internals
from .dask_internals import Expression
from .frames import is_dask_frame

# These prefixes name the frames that `dask_sharing.share_graph` returns, with and without an order
# source.
SHARED_PREFIX = "logit_shared"
REPEATABLE_PREFIX = "logit_repeatable"


def is_shared_name(name: str) -> bool:
    """Return whether `name` is that of a frame that `share_graph` returned."""
    return name.startswith((SHARED_PREFIX, REPEATABLE_PREFIX))


def _get_shared_sources(name: str) -> set[str]:
    """Return the order sources of a frame that `share_graph` returned, from its name."""
    return set() if name.startswith(REPEATABLE_PREFIX) else {name.partition("-")[0]}


def iterate_row_steps(root: Expression, trust_functions: bool) -> Iterator[tuple[Expression, bool]]:
    """Yield each expression that `root` takes its rows from, and whether it is an order source.

    The traversal stops at the nearest order sources.
    """
    visited_names = set()
    pending = [root]
    while pending:
        expression = pending.pop()
        name = internals.get_name(expression)
        if name in visited_names:
            continue
        visited_names.add(name)
        if is_shared_name(name):
            inputs = None
        else:
            inputs = internals.get_row_inputs(expression, trust_functions)
        yield expression, inputs is None
        pending.extend(inputs or ())


def iterate_source_expressions(root: Expression, trust_functions: bool) -> Iterator[Expression]:
    """Yield the nearest order sources among the expressions that `root` takes its rows from."""
    return (step for step, is_source in iterate_row_steps(root, trust_functions) if is_source)


def find_expression_sources(root: Expression, trust_functions: bool) -> frozenset[str]:
    """Return the names of the nearest order sources of a frame's expression."""
    sources: set[str] = set()
    for expression in iterate_source_expressions(root, trust_functions):
        name = internals.get_name(expression)
        if is_shared_name(name):
            sources |= _get_shared_sources(name)
        elif internals.is_opaque(expression):
            # The keys' name also identifies this source in the graph of an array.
            sources |= internals.get_output_key_names(expression)
        else:
            # The prefix prevents a match with an array, which would run its own copy of the step.
            sources.add(f"expression:{name}")
    return frozenset(sources)


def _find_layer_sources(layer: Mapping[Any, Any]) -> set[str]:
    """Return the order sources among the tasks of a frame that was converted to an array."""
    if shared_names := set(filter(is_shared_name, map(internals.get_key_name, layer))):
        return set().union(*map(_get_shared_sources, shared_names))
    persisted_names = set()
    unrepeatable_names = set()
    seeded_names = set()
    are_all_seeded = True
    for key, value in layer.items():
        if internals.is_persisted_value(value):
            persisted_names.add(internals.get_key_name(key))
            continue
        for task in internals.iterate_unrepeatable_tasks(key, value, layer):
            unrepeatable_names.add(internals.get_key_name(key))
            if internals.is_seeded_task(task):
                seeded_names.add(internals.get_task_name(task))
            else:
                are_all_seeded = False
    # Copies of one seeded task select the same rows, provided that their input is repeatable.
    return persisted_names | (seeded_names if are_all_seeded else unrepeatable_names)


def _find_array_sources(array: Any) -> frozenset[str]:
    """Return the order sources of the frames behind an array. Array operations add none."""
    sources: set[str] = set()
    for name, layer in internals.get_materialized_layers(array).items():
        if internals.is_frame_layer(layer):
            sources |= _find_layer_sources(layer)
        elif internals.is_converted_array_name(str(name)):
            sources.add(name)
    return frozenset(sources)


def find_order_sources(collection: Any, trust_functions: bool) -> frozenset[str]:
    """Return the names of the steps that determine the row order of a Dask collection.

    The set is empty if the order is the same in every computation. With `trust_functions`, a
    frame's `map_partitions` is not a source, which is valid if each function runs only once.
    """
    if is_dask_frame(collection):
        return find_expression_sources(internals.get_expression(collection), trust_functions)
    return _find_array_sources(collection)
