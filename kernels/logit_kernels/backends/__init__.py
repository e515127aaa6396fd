"""The four backends, by name. contract.py defines their operations."""

from importlib import import_module
from itertools import product
from typing import NamedTuple

from .._types import BackendName
from . import cython
from .contract import Backend

NAMES: tuple[BackendName, ...] = ("python", "numpy", "numba", "cython")
AUTO = "cython"  # It is the fastest, and needs no import or JIT compilation.
INSTRUCTION_SET = cython.INSTRUCTION_SET
LEVEL1_TABLES = [build.LEVEL1_TABLE for build in cython.BUILDS]  # The float64 table is first.

# `load_backend` adds each other backend on its first use.
BACKENDS: dict[str, Backend] = {"auto": cython.BACKEND}


def load_backend(name: str) -> Backend:
    if not isinstance(name, str) or name not in NAMES:
        raise ValueError(f"backend must be 'auto' or one of {NAMES}, not {name!r}.")
    return BACKENDS.setdefault(name, import_module(f"{__name__}.{name}").BACKEND)


class Variant(NamedTuple):
    """The Cython backend with one instruction set and one memory strategy."""

    backend_name: str
    instruction_set: str
    strategy: str
    is_default: bool


def register_variants() -> list[Variant]:
    """Make `backend=` accept every variant that this CPU can run, for a benchmark to race them."""
    variants = []
    for instruction_set, strategy in product(cython.INSTRUCTION_SETS, cython.STRATEGIES):
        name = f"cython:{instruction_set}:{strategy}"
        BACKENDS.setdefault(name, cython.create_backend(instruction_set, strategy))
        is_default = (instruction_set, strategy) == (INSTRUCTION_SET, cython.STRATEGY)
        variants.append(Variant(name, instruction_set, strategy, is_default))
    return variants


def available_backends() -> tuple[BackendName, ...]:
    """Return the names that `backend=` takes besides "auto", slowest first.

    Returns
    -------
    tuple of str
        The four backends' names. "auto" selects the last.

    Examples
    --------
    >>> import logit_kernels as lk
    >>> lk.available_backends()
    ('python', 'numpy', 'numba', 'cython')
    """
    return NAMES
