"""Giving several Dask frames one task graph, so that each of their common steps runs once.

`dask_order` defines the term *order source*.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

import dask

from . import dask_internals as internals
from . import dask_order
from .dask_internals import Expression, OrderCheck


def _prune_columns(expressions: list[Expression]) -> list[Expression]:
    """Push column selections and filters towards the readers, if that duplicates no source.

    Simplifying the expressions together selects the union of their columns. The optimiser's
    later stages are left out, because they fuse each expression's partitions and tasks apart.
    """
    function_count = internals.count_partition_functions(expressions)
    for simplify in (internals.simplify_together, internals.simplify_separately):
        # Some of Dask's rewrite rules fail on an expression that has several dependents, as that
        # of `categorize` does. Pruning is optional, and an invalid expression raises when lowered.
        with suppress(Exception):
            simplified = simplify(expressions)
            sources = {
                dask_order.find_expression_sources(root, trust_functions=True)
                for root in simplified
            }
            has_new_functions = internals.count_partition_functions(simplified) > function_count
            if len(sources) == 1 and not has_new_functions:
                return simplified
    return expressions


def _find_user_functions(root: Expression) -> dict[str, Expression]:
    """Return by name the `map_partitions` steps that may have reordered the rows of `root`."""
    return {
        internals.get_name(step): step
        for step, _ in dask_order.iterate_row_steps(root, trust_functions=True)
        if internals.is_user_function(step)
    }


def _check_unshared_functions(
    expressions: list[Expression], check_order: OrderCheck
) -> list[Expression]:
    """Add `check_order` after each `map_partitions` that only some expressions go through."""
    functions = [_find_user_functions(expression) for expression in expressions]
    unshared_steps = {
        name: step
        for steps in functions
        for name, step in steps.items()
        if not all(name in other_steps for other_steps in functions)
    }
    # A substitution renames the step's dependents, so those must be substituted first.
    for step in sorted(unshared_steps.values(), key=internals.count_steps, reverse=True):
        expressions = internals.insert_order_check(expressions, step, check_order)
    return expressions


def _has_unrepeatable_values(expressions: Sequence[Expression]) -> bool:
    """Return whether a step such as `random_split` reads rows whose order is not repeatable."""
    for step_input in internals.iterate_positional_inputs(expressions):
        for source in dask_order.iterate_source_expressions(step_input, trust_functions=True):
            # A source that is itself positional has its own iteration of the outer loop.
            if not (internals.is_opaque(source) or internals.is_positional(source)):
                return True
    return False


def share_graph(frames: Sequence[Any], check_order: OrderCheck) -> list[Any]:
    """Return equivalent frames whose common steps run once whenever they are computed together.

    `check_order(result, partition)` runs on the result and the input of each `map_partitions`
    function that is not common to all the frames. It must return `result` or raise.
    """
    expressions = list(map(internals.get_expression, frames))
    if all(dask_order.is_shared_name(internals.get_name(root)) for root in expressions):
        return list(frames)
    if any(dask_order.find_order_sources(frame, trust_functions=False) for frame in frames):
        prefix = f"{dask_order.SHARED_PREFIX}_{uuid4().hex}"
    else:
        prefix = dask_order.REPEATABLE_PREFIX
    checked_expressions = _check_unshared_functions(_prune_columns(expressions), check_order)
    shared_frames = internals.wrap_in_one_graph(frames, checked_expressions, prefix)
    if not _has_unrepeatable_values(expressions):
        return shared_frames
    # Each pass would otherwise see different data, so the objective would have no fixed optimum.
    persisted_expressions = list(map(internals.get_expression, dask.persist(*shared_frames)))
    return internals.wrap_in_one_graph(frames, persisted_expressions, prefix)
