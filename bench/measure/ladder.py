"""The ladder: one operation from Python loops to our kernels, changing one thing at a time."""

import warnings
from functools import partial
from importlib import import_module

import numpy as np

import logit_kernels as lk

from ..cases import Case
from ..data import Inputs
from ..operations import Call, Skipped, create_call
from ..results import Entry, Result
from .runner import Implementation, Settings, run_implementations

OPERATIONS = ("score", "log_loss", "gradient")
MAX_PYTHON_LOOP_VALUES = 5_000_000  # At this size, one call of the Python loops takes seconds.

# Each rung's name maps to its backend or rival module, and its change from the previous rung.
RUNGS = {
    "Python loops": ("loops", "The interpreter does each multiplication as a step of its own."),
    "NumPy": (
        "arrays",
        "Whole arrays go to BLAS and vector maths, with a temporary for each step.",
    ),
    "Numba loop": (
        "numba_loop",
        "The same loops, compiled: no temporaries, but one exp at a time.",
    ),
    "Cython loop": ("cython_loop", "The same loops through a C compiler, with types written in."),
    "lk numba, 1 thread": (
        "numba",
        "Blocks of rows stay in cache, and exp and log work on vectors.",
    ),
    "lk cython, 1 thread": (
        "cython",
        "The same design compiled ahead, with less Python around it.",
    ),
    "lk numba, all threads": (
        "numba",
        "Chunks of rows go to a pool of threads, if there is enough work.",
    ),
    "lk cython, all threads": (
        "cython",
        "The pool starts chunks without Python, so smaller chunks are efficient.",
    ),
    "lk packed, all threads": (
        "packed",
        "lk.pack has stored each column in as few bytes as its values need.",
    ),
}


def _prepare_rung(source: str, case: Case, inputs: Inputs) -> Call:
    if source in ("numba", "cython"):
        return create_call(case, inputs, source)
    if source == "packed":
        X, *other_arguments = inputs.get_arguments(case.operation)
        return partial(
            getattr(lk, case.operation), lk.pack(X) if X.ndim == 2 else X, *other_arguments
        )
    module = import_module(f"..rivals.{source}", __package__)
    if hasattr(module, "prepare_kernel"):
        return module.prepare_kernel(case, inputs, 1)
    if source == "loops" and case.value_count > MAX_PYTHON_LOOP_VALUES:
        raise Skipped("too large for pure Python")
    arguments = (
        (inputs.X, inputs.w) if case.operation == "score" else (inputs.X, inputs.y, inputs.w)
    )
    call = partial(getattr(module, case.operation), *arguments)
    return (lambda: call()[0]) if inputs.get_arguments(case.operation)[0].ndim == 1 else call


@np.errstate(all="ignore")
def run_ladder(case: Case, inputs: Inputs, settings: Settings) -> Result:
    implementations = []
    for name, (source, change) in RUNGS.items():
        threads = settings.max_threads if name.endswith("all threads") else 1
        entry = Entry(
            name, "ours" if name.startswith("lk") else "rival", note=change, threads=threads
        )
        needs_compilation = source in ("numba", "numba_loop", "cython_loop")
        implementations.append(
            Implementation(entry, partial(_prepare_rung, source, case, inputs), needs_compilation)
        )
    with warnings.catch_warnings(action="ignore"):
        return run_implementations(case, inputs, implementations, settings)
