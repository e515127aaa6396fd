"""Paired timing: short samples of several calls in alternation.

A shared machine's speed changes within a second. Two samples that are a millisecond apart see
nearly the same speed, so their ratio is steady where the times themselves are not.
"""

import contextlib
import math
import os
import resource
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import get_native_id

from ..operations import Call
from ..rivals import isolated

CALIBRATION_SECONDS = 0.003
LONG_CALL_SECONDS = 0.3  # Cold caches and sleeping threads add little to a longer call.
IDLE_TIMEOUT = 0.4  # A thread that is still running after this time is not an idle pool's.

# A sampler returns the seconds of one call, or None once it has stopped sampling.
type Sampler = Callable[[], float | None]


@dataclass(frozen=True)
class SamplingMode:
    sample_seconds: float  # A shorter call is repeated until a sample takes about this long.
    warm_up_seconds: float  # The untimed calls before each sample take about this long.
    warm_up_limit: float  # A call that takes longer gets no warm-up.
    excludes_preemption: bool  # If so, the time for which other programs had the CPU is left out.


# A call that may use threads needs a warm-up that is long enough to wake them.
THREADED = SamplingMode(0.001, 0.001, LONG_CALL_SECONDS, excludes_preemption=False)
# A serial call needs only its caches filled. Its shorter samples halve the noise of a ratio.
SERIAL = SamplingMode(0.0005, 0.00015, 0.001, excludes_preemption=True)


def _read_status_fields(path: Path) -> list[bytes]:
    """Return the fields of a thread's `stat` file that follow its name. The first is its state."""
    return path.read_bytes().rpartition(b")")[2].split()


def _has_running_thread(process_id: int) -> bool:
    """Return whether any thread of the process but the caller is running or waiting for a CPU."""
    for directory in Path(f"/proc/{process_id}/task").iterdir():
        with contextlib.suppress(OSError):  # The thread may have exited.
            is_caller = int(directory.name) == get_native_id()
            if not is_caller and _read_status_fields(directory / "stat")[0] == b"R":
                return True
    return False


def _are_threads_running() -> bool:
    if Path("/proc/self/task").exists():
        return any(map(_has_running_thread, [os.getpid(), *isolated.get_process_ids()]))
    # Other systems report only CPU time, which can lag by a scheduler tick.
    cpu_seconds = time.process_time()
    time.sleep(0.01)
    return time.process_time() - cpu_seconds > 0.002


def wait_until_threads_sleep() -> None:
    """Thread pools spin after a call, and would take CPU time from the next sample."""
    deadline = time.perf_counter() + IDLE_TIMEOUT
    while _are_threads_running() and time.perf_counter() < deadline:
        time.sleep(0.0002)


def _count_waits() -> int:
    """Return how often this process has given up its CPU voluntarily."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


class CallSampler:
    """A Sampler of a call in this process."""

    def __init__(self, call: Call, mode: SamplingMode = THREADED) -> None:
        self.timer = timeit.Timer(call, timer=isolated.read_clock)
        self.mode = mode
        self.call_count = 0
        self.warm_up_count = 0

    def _time_calls(self, call_count: int) -> float:
        """Return the mean seconds of `call_count` calls."""
        wait_count = _count_waits()
        start_cpu_seconds = time.thread_time()
        seconds = self.timer.timeit(call_count)
        cpu_seconds = time.thread_time() - start_cpu_seconds
        # CPU time would also leave out a sleep or a wait for a lock, which is the call's own cost.
        if self.mode.excludes_preemption and _count_waits() == wait_count:
            seconds = min(seconds, cpu_seconds)
        return seconds / call_count

    def calibrate_sample_size(self) -> float:
        """Choose the number of calls in a sample, and return the shortest call's seconds."""
        end_time = time.perf_counter() + CALIBRATION_SECONDS
        seconds = self._time_calls(1)
        # The first call may have been cold or interrupted, so all but a long one are repeated.
        while seconds <= LONG_CALL_SECONDS:
            seconds = min(seconds, self._time_calls(1))
            if time.perf_counter() > end_time:
                break
        self.set_duration(seconds)
        return seconds

    def set_duration(self, seconds: float) -> None:
        """Size the samples for a call that takes `seconds`."""
        self.call_count = max(1, round(self.mode.sample_seconds / seconds))
        needs_warm_up = seconds <= self.mode.warm_up_limit
        self.warm_up_count = math.ceil(self.mode.warm_up_seconds / seconds) if needs_warm_up else 0

    def __call__(self) -> float:
        if self.call_count == 0 and (seconds := self.calibrate_sample_size()) > LONG_CALL_SECONDS:
            return seconds
        self.timer.timeit(self.warm_up_count)
        return self._time_calls(self.call_count)


def sample_alternately(
    samplers: Sequence[Sampler], min_rounds: int, max_rounds: int = 0, budget_seconds: float = 0.0
) -> list[list[float]]:
    """Return each sampler's seconds. Samples with the same index are from the same round.

    Rounds continue past `min_rounds`, up to `max_rounds`, until `budget_seconds` have passed.
    """
    samples: list[list[float]] = [[] for _ in samplers]
    end_time = time.perf_counter() + budget_seconds
    for round_index in range(max(min_rounds, max_rounds)):
        if round_index >= min_rounds and time.perf_counter() > end_time:
            break
        for sampler, sampler_seconds in zip(samplers, samples, strict=True):
            wait_until_threads_sleep()
            if (seconds := sampler()) is not None:
                sampler_seconds.append(seconds)
    return samples


def get_current_cpu() -> list[int]:
    """Return the CPU that this thread is on, in a list that is empty except on Linux."""
    status_path = Path("/proc/thread-self/stat")
    return [int(_read_status_fields(status_path)[36])] if status_path.exists() else []


def get_cpus() -> list[int]:
    """Return the CPUs that this thread may use, or none where the system has no affinity."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@contextlib.contextmanager
def set_affinity(cpus: Sequence[int] = ()) -> Iterator[None]:
    """Pin this thread to `cpus`, if there are any, and restore its affinity afterwards.

    A rival can leave the thread pinned to one CPU, so restoring matters without `cpus` too.
    """
    original_cpus = get_cpus()
    if cpus:
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        if original_cpus:
            os.sched_setaffinity(0, original_cpus)
