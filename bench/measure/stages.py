"""Timing a case's implementations in alternation, in two stages, until the ratios are precise."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from ..operations import Call
from ..results import Entry, Result
from . import timing
from .contention import ContentionGuard
from .sampling import CallSampler, Sampler, sample_alternately

SECONDS_PER_ROUND = 1.0  # Each stage's time budget, for each round that the settings require.
# The first stage, which times every implementation, has at most this many rounds.
FIRST_STAGE_ROUNDS = 15
MAX_ROUNDS = 100
TARGET_UNCERTAINTY = 0.02
# The second stage leaves out entries that are slower than this, relative to the best of their kind.
SECOND_STAGE_FACTOR = 2.0


class TimedImplementation(Protocol):
    entry: Entry

    def take_sample(self) -> float | None: ...


def _append_samples(
    implementations: Sequence[TimedImplementation], samples: list[list[float]]
) -> None:
    for implementation, seconds in zip(implementations, samples, strict=False):
        if implementation.entry.status != "wrong":
            implementation.entry.samples += seconds


def _select_for_second_stage(
    result: Result, implementations: Sequence[TimedImplementation]
) -> list[TimedImplementation]:
    """Return the user's kernels, our default, and entries close to the fastest of their kind."""

    def is_selected(entry: Entry) -> bool:
        if not entry.samples:
            return False
        is_close = (
            entry.seconds <= SECOND_STAGE_FACTOR * result.get_timed_entries(entry.kind)[0].seconds
        )
        return is_close or entry.kind == "user" or entry is result.ours

    return [
        implementation for implementation in implementations if is_selected(implementation.entry)
    ]


def _estimate_seconds(result: Result, samples: list[float]) -> float:
    """Return the time of first-stage `samples` at the machine's speed over both stages."""
    entry = Entry("", "", samples=samples)
    reference = result.ours or entry
    return reference.seconds * result.estimate_speedup(reference, entry).value


def run_stages(
    result: Result,
    implementations: Sequence[TimedImplementation],
    read_calls: list[Call],
    min_rounds: int,
    thread_count: int,
) -> None:
    """Store the implementations' samples in their entries, and the machine's speed in `result`.

    The first stage times every implementation, and the second only those that decide the verdict.
    Each entry's samples are therefore from the first rounds, so two entries are paired by index.
    """
    budget_seconds = SECONDS_PER_ROUND * min_rounds
    guard = ContentionGuard(thread_count, 2 * budget_seconds)
    samplers: list[Sampler] = [implementation.take_sample for implementation in implementations]
    samplers += [CallSampler(call) for call in (timing.run_control_workload, *read_calls)]
    samplers = [partial(guard.take_sample, sampler) for sampler in samplers]
    samples = sample_alternately(samplers, min_rounds, FIRST_STAGE_ROUNDS, budget_seconds)
    _append_samples(implementations, samples)

    selected = _select_for_second_stage(result, implementations)
    samplers = [
        partial(guard.take_sample, implementation.take_sample) for implementation in selected
    ]
    end_time = time.perf_counter() + budget_seconds
    for round_index in range(len(samples[-1]), MAX_ROUNDS):
        has_time = time.perf_counter() < end_time
        may_exceed_budget = result.is_unstable and round_index < FIRST_STAGE_ROUNDS
        if result.uncertainty <= TARGET_UNCERTAINTY or not (has_time or may_exceed_budget):
            break
        _append_samples(selected, sample_alternately(samplers, 1))

    machine_samples = samples[len(implementations) :]
    machine_seconds = [_estimate_seconds(result, seconds) for seconds in machine_samples]
    result.control_seconds = machine_seconds[0]
    result.read_seconds = min(machine_seconds[1:], default=None)
