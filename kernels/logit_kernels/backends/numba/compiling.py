"""Compilation of a pass for one precision and family, when it is first needed."""

import zlib
from functools import cache
from pathlib import Path

import numpy as np

from . import passes
from .internals import Function, compile_kernel
from .signatures import create_signature
from .vectors import VECTOR_BYTES


@cache
def _hash_sources() -> str:
    """Return a key for everything that a pass depends on. Numba's cache watches only passes.py."""
    directory = Path(__file__).parent
    paths = sorted(directory.glob("*.py"))
    paths += [directory.parent / "polynomials.py", directory.parents[1] / "tuning.py"]
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in paths))
    return f"{VECTOR_BYTES}_{checksum:x}"


def compile_pass(
    name: str, dtype: np.dtype, is_softmax: bool = False, index_dtype: np.dtype | None = None
) -> Function:
    """Compile the function `name` of passes.py, with one signature for every memory layout."""
    return _compile_once(name, dtype, is_softmax, index_dtype)


@cache
def _compile_once(
    name: str, dtype: np.dtype, is_softmax: bool, index_dtype: np.dtype | None
) -> Function:
    """This takes no defaults, because `cache` would tell an omitted argument from a given one."""
    function = getattr(passes, name)
    signature = create_signature(function, dtype, is_softmax, index_dtype)
    cache_name = f"{name}_{dtype}_{int(is_softmax)}_{index_dtype}_{_hash_sources()}"
    return compile_kernel(function, signature, cache_name)
