"""Postponing samples while another program uses a CPU that the benchmark needs.

Pairing cancels a change of speed, but not the loss of a core. That slows a parallel loop with a
barrier many times, and a serial one not at all.
"""

import os
import time
from pathlib import Path

from .sampling import Sampler

LOAD_PATH = Path("/proc/loadavg")
POLL_SECONDS = 0.005
MAX_WAIT_SECONDS = 2.5  # A load that lasts longer is taken to be permanent.


def count_free_cpus() -> int:
    """Return the CPUs that no other thread is using. Where that is unknown, all count as free."""
    cpu_count = os.cpu_count() or 1
    if not LOAD_PATH.exists():
        return cpu_count
    runnable_count = int(LOAD_PATH.read_text().split()[3].partition("/")[0])
    return cpu_count - (runnable_count - 1)  # The caller is one of the runnable threads.


class ContentionGuard:
    """Waits for `thread_count` free CPUs before each sample, for `budget_seconds` in total."""

    def __init__(self, thread_count: int, budget_seconds: float) -> None:
        self.thread_count = min(thread_count, os.cpu_count() or 1)
        self.remaining_seconds = budget_seconds

    def wait_for_cpus(self) -> None:
        start_time = time.perf_counter()
        deadline = start_time + min(self.remaining_seconds, MAX_WAIT_SECONDS)
        while self.remaining_seconds > 0 and count_free_cpus() < self.thread_count:
            time.sleep(POLL_SECONDS)
            if time.perf_counter() > deadline:
                self.remaining_seconds = 0
        self.remaining_seconds -= time.perf_counter() - start_time

    def take_sample(self, sampler: Sampler) -> float | None:
        self.wait_for_cpus()
        return sampler()
