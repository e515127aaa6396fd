"""Thread limits, deadlines, and measurements of idle-start time, memory and read bandwidth."""

import contextlib
import ctypes
import signal
import statistics
import sys
import threading
import time
import timeit
import tracemalloc
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from ..data import get_arrays
from ..operations import Call, Skipped
from ..rivals.isolated import read_clock
from . import contention
from .sampling import CallSampler, sample_alternately

THREAD_CHOICE_ROUNDS = 5
THREAD_CHOICE_SECONDS = 0.25  # After this time, no further round starts.
IDLE_SECONDS = 0.2  # Every thread pool is asleep after this time.
IDLE_BUDGET_SECONDS = 1.0  # No further idle sample starts once the calls have taken this long.


@cache
def _get_controller(module_count: int) -> ThreadpoolController:
    """Return a controller. `module_count` is the cache key, since an import can load a library."""
    return ThreadpoolController()


@contextlib.contextmanager
def limit_threads(threads: int | None) -> Iterator[None]:
    """Limit BLAS, OpenMP, our pool and PyTorch to `threads`. None changes nothing."""
    if threads is None:
        yield
        return
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        stack.enter_context(_get_controller(len(sys.modules)).limit(limits=threads))
        yield


def choose_thread_count(calls: dict[int, Call], may_compile: bool) -> int:
    """Return the key of the fastest of `calls`, which are keyed by their thread count."""
    if len(calls) == 1:
        return next(iter(calls))
    samplers = {count: CallSampler(call) for count, call in calls.items()}

    def take_sample(thread_count: int) -> float:
        with limit_threads(thread_count):
            return samplers[thread_count]()

    if may_compile:
        for thread_count, call in calls.items():
            with limit_threads(thread_count):
                call()
    # Without the guard, a brief load would leave a rival on one thread for the whole case.
    guard = contention.ContentionGuard(max(calls), contention.MAX_WAIT_SECONDS)
    samples = sample_alternately(
        [partial(guard.take_sample, partial(take_sample, count)) for count in calls],
        min_rounds=1,
        max_rounds=THREAD_CHOICE_ROUNDS,
        budget_seconds=THREAD_CHOICE_SECONDS,
    )
    return min(zip(map(statistics.median, samples), calls, strict=True))[1]


@contextlib.contextmanager
def set_deadline(seconds: float) -> Iterator[None]:
    """Raise Skipped in Python code after `seconds`. Only the main thread can be interrupted."""
    timeout_error = Skipped(f"did not finish a fit in {seconds:.2g} s")
    has_expired = False

    def raise_timeout(*_: object) -> None:
        nonlocal has_expired
        has_expired = True
        raise timeout_error

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
            stack.callback(signal.signal, signal.SIGALRM, previous_handler)
            stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, seconds, 1)
        try:
            yield
        except SystemError as error:  # Numba converts the handler's exception to SystemError.
            raise timeout_error if has_expired else error from None


def sample_from_idle(call: Call, count: int) -> list[float]:
    """Return the seconds of up to `count` single calls, each started with the threads asleep."""
    samples: list[float] = []
    while len(samples) < count and sum(samples) < IDLE_BUDGET_SECONDS:
        time.sleep(IDLE_SECONDS)
        samples.append(timeit.timeit(call, timer=read_clock, number=1))
    return samples


def run_control_workload(values: np.ndarray = np.linspace(-1, 1, 1000)) -> float:  # noqa: B008
    """Run a fixed workload, whose time measures the machine's current speed."""
    return sum(np.exp(values)[:100].tolist())


def _read_peak_resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def measure_extra_memory(call: Call) -> int:
    """Return the peak bytes that `call` allocates: the larger of tracemalloc's and Linux's."""
    initial_bytes = None
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak resident size.
        initial_bytes = _read_peak_resident_bytes()
    tracemalloc.start()
    try:
        call()
        traced_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return (
        traced_bytes
        if initial_bytes is None
        else max(traced_bytes, _read_peak_resident_bytes() - initial_bytes)
    )


def create_read_calls(arguments: tuple[Any, ...]) -> tuple[int, list[Call]]:
    """Return the size of `arguments` in bytes, and two BLAS calls that each read them once."""
    arrays = []
    for value in arguments:
        for part in map(np.asarray, get_arrays(value)):
            is_float = part.dtype in (np.float32, np.float64)
            flat = part.ravel("K") if is_float else np.ones(part.nbytes // 8)
            whole_word_length = flat.nbytes // 8 * 8 // flat.itemsize
            arrays.append(flat[:whole_word_length].view(np.float64))
    ones = np.ones(1024)
    blocks = [flat[: len(flat) // 1024 * 1024].reshape(-1, 1024) for flat in arrays]
    calls: list[Call] = [
        lambda: [flat @ flat for flat in arrays],
        lambda: [block @ ones for block in blocks],
    ]
    return sum(flat.nbytes for flat in arrays), calls
