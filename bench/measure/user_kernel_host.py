"""The host of a user's kernel in its worker process."""

import copy
import importlib
import zlib
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from ..data import get_arrays
from . import sampling, timing


def _get_arrays(arguments: Iterable[Any]) -> list[np.ndarray]:
    arrays = (array for argument in arguments for array in get_arrays(argument))
    return [array for array in arrays if isinstance(array, np.ndarray)]


class UserKernelHost:
    """Holds the function, and the arguments that it is being timed on."""

    def load(self, source: bytes | tuple[str, str]) -> tuple[bool, str | None]:
        """Load a pickle or a (module, name). Return whether it is callable, and its source file."""
        np.seterr(all="ignore")
        if isinstance(source, bytes):
            import cloudpickle  # asv imports every module here, in environments without it.

            self.function = cloudpickle.loads(source)
        else:
            self.function = getattr(importlib.import_module(source[0]), source[1])
        code = getattr(self.function, "__code__", None)
        return callable(self.function), getattr(code, "co_filename", None)

    def _compute_checksums(self) -> list[int]:
        return [zlib.crc32(array.ravel("K")) for array in _get_arrays(self.arguments)]

    def evaluate_kernel(self, arguments: tuple[Any, ...]) -> tuple[Any, bool]:
        """Return the function's result, and whether it left `arguments` unchanged."""
        # A pickle can keep an array read-only, and evaluate_in_place writes to it.
        is_writable = all(array.flags.writeable for array in _get_arrays(arguments))
        self.arguments = arguments if is_writable else copy.deepcopy(arguments)
        self.checksums = self._compute_checksums()
        self.call = partial(self.function, *self.arguments)
        self.sampler = sampling.CallSampler(self.call)
        result = self.call()
        # The client can unpickle plain arrays without importing the kernel's libraries.
        is_pair = isinstance(result, (tuple, list)) and len(result) == 2 and np.ndim(result[1]) > 0
        result = tuple(map(np.array, result)) if is_pair else np.array(result)
        return result, self._compute_checksums() == self.checksums

    def evaluate_in_place(self, arguments: tuple[Any, ...]) -> tuple[Any, bool]:
        """Evaluate the function after copying `arguments` into the arrays that it was timed on."""
        if self._compute_checksums() != self.checksums:
            return None, False
        new_arrays = _get_arrays(arguments)
        for array, values in zip(_get_arrays(self.arguments), new_arrays, strict=True):
            array[...] = values
        return self.evaluate_kernel(self.arguments if new_arrays else arguments)

    def take_sample(self, thread_count: int | None, cpus: list[int]) -> float:
        """Time the kernel.

        It starts on `cpus`, like the other implementations, but is not pinned.
        """
        with sampling.set_affinity(cpus):
            pass
        with sampling.set_affinity(), timing.limit_threads(thread_count):
            seconds = self.sampler()
        sampling.wait_until_threads_sleep()
        return seconds

    def measure_memory(self) -> int:
        return timing.measure_extra_memory(self.call)
