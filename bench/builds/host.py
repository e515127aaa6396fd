"""The host that runs one build's cases in a worker process."""

import copy
import os
import random
import timeit
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import data, operations, reference
from ..measure import sampling, timing
from .cases import BuildCase
from .storage import get_installed_build

PAGE_BYTES = 4096
MALLOC_ALIGNMENT = 16
# Callgrind resets its count on entering the first of these C functions, and saves it at the second.
COUNT_START_FUNCTION = "getpgid"
COUNT_END_FUNCTION = "getsid"


def _copy_to_page_offset(values: Any, page_offset: int) -> Any:
    """Return a copy of an array or a sparse matrix whose buffers start at `page_offset`."""
    if not isinstance(values, np.ndarray):
        matrix = copy.copy(values)
        buffers = (_copy_to_page_offset(array, page_offset) for array in data.get_arrays(values))
        matrix.data, matrix.indices, matrix.indptr = buffers
        return matrix
    buffer = np.empty(values.nbytes + PAGE_BYTES, np.uint8)
    start = (page_offset - buffer.ctypes.data) % PAGE_BYTES
    order: Any = "F" if values.flags.fnc else "C"
    result = np.ndarray(values.shape, values.dtype, buffer, start, order=order)
    result[...] = values
    return result


class BuildHost:
    """Prepares, checks and times one case at a time with the build that this process imports."""

    def __init__(self) -> None:
        # A build allocates in the same order in every process, so its temporaries would always have
        # the same alignment. Random padding turns that bias into variance between processes, which
        # the confidence interval includes.
        self.heap_padding = [bytearray(random.randrange(4 * PAGE_BYTES)) for _ in range(64)]
        self.limits = ExitStack()

    def get_build(self) -> Path:
        return get_installed_build()

    def load_case(self, build_case: BuildCase, seed: int) -> None:
        """Prepare the call and run it once. Workers with the same `seed` align their data alike."""
        self.limits.close()
        self.build_case = build_case
        try:
            self.inputs = data.generate_inputs(build_case.case)
        except ModuleNotFoundError as error:
            raise operations.UnsupportedCase(f"its data needs {error.name}") from None
        if build_case.is_in_cache:
            page_offset = random.Random(seed).randrange(0, PAGE_BYTES, MALLOC_ALIGNMENT)
            arrays = {
                name: _copy_to_page_offset(getattr(self.inputs, name), page_offset)
                for name in ("X", "y", "w")
            }
            self.inputs = replace(self.inputs, **arrays)
        self.call = operations.prepare_call(build_case.case, self.inputs, build_case.backend)
        mode = sampling.THREADED if build_case.is_threaded else sampling.SERIAL
        self.sampler = sampling.CallSampler(self.call, mode)
        self.limits.enter_context(timing.limit_threads(None if build_case.is_threaded else 1))

    def check_answer(self) -> None:
        case = self.build_case.case
        error = operations.compute_error(case, self.inputs, self.call())
        if not error <= reference.TOLERANCE[case.precision]:
            raise ArithmeticError(f"the result has a relative error of {error:.0e}")

    def calibrate_sample_size(self) -> float:
        return self.sampler.calibrate_sample_size()

    def start_sampling(self, call_seconds: float, cpus: list[int]) -> None:
        """Size the samples, and stay pinned to `cpus`, if there are any, until the next case."""
        self.sampler.set_duration(call_seconds)
        self.limits.enter_context(sampling.set_affinity(cpus))

    def take_sample(self) -> float:
        seconds = self.sampler()
        if self.build_case.is_threaded:
            sampling.wait_until_threads_sleep()
        return seconds

    def count_instructions(self, call_count: int) -> None:
        """Make `call_count` calls between Callgrind's two marker functions."""
        timer = timeit.Timer(self.call)
        timer.timeit(call_count)  # The interpreter specialises its bytecode in the first calls.
        getattr(os, COUNT_START_FUNCTION)(0)
        timer.timeit(call_count)
        getattr(os, COUNT_END_FUNCTION)(0)
