"""Paired timing of two builds: a ratio with a confidence interval for each case.

A process keeps a bias of a few percent from its memory layout, however long it is sampled. So
each pair of new processes contributes one ratio, and the interval comes from those.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import logit_kernels as lk

from ..data import BenchError
from ..measure.contention import ContentionGuard
from ..measure.sampling import get_cpus, sample_alternately, set_affinity
from ..ratios import Ratio, estimate_ratio
from ..workers.client import Worker, WorkerError, get_search_path
from .cases import BuildCase

SIDES = ("baseline", "candidate")
TIMEOUT = 300.0  # The first call of a case may include Numba's compilation.
MAX_PROCESS_PAIRS = 25
# A process pair samples a case for its plan's `seconds_per_pair`, within these round counts.
MIN_ROUNDS = 3
MAX_ROUNDS = 100
# Few cases need more than `min_process_pairs`, so each further pair samples this much longer.
EXTRA_SAMPLING_FACTOR = 3
PRECISION = 0.8  # A case is sampled until its uncertainty is below this fraction of its tolerance.
CONTENTION_SECONDS = 2.0  # In each pair, a threaded case waits at most this long for free CPUs.
BUDGET_SECONDS = 80.0  # No optional pair starts if it is expected to end later than this.
# The budget counts at most this much of the first pair, since the rest is Numba's compilation.
FIRST_PAIR_SECONDS = 20.0


@dataclass(frozen=True)
class SamplingPlan:
    min_process_pairs: int
    seconds_per_pair: float


IN_CACHE_PLAN = SamplingPlan(8, 0.05)
LARGE_PLAN = SamplingPlan(4, 0.12)


@dataclass
class Comparison:
    """One case. Each of `ratios` is the candidate's time over the baseline's in a process pair."""

    build_case: BuildCase
    ratios: list[float] = field(default_factory=list)
    call_seconds: float = math.nan  # The time of a call on the faster side, which sizes samples.
    # `skip_reasons` and `errors` are keyed by side.
    skip_reasons: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def ratio(self) -> Ratio:
        return estimate_ratio(self.ratios)

    @property
    def plan(self) -> SamplingPlan:
        return IN_CACHE_PLAN if self.build_case.is_in_cache else LARGE_PLAN

    @property
    def has_min_process_pairs(self) -> bool:
        return len(self.ratios) >= self.plan.min_process_pairs

    @property
    def is_timed(self) -> bool:
        return not (self.errors or self.skip_reasons)

    @property
    def is_precise(self) -> bool:
        """Whether the interval is narrow, and excludes the limits of "slower" and "faster"."""
        ratio = self.ratio
        tolerance = self.build_case.tolerance
        contains_limit = 1 + tolerance in ratio or 1 / (1 + tolerance) in ratio
        return ratio.uncertainty <= PRECISION * tolerance and not contains_limit

    @property
    def verdict(self) -> str:
        """One of "slower", "faster", "unchanged", "inconclusive", "skipped" and "failed"."""
        if not self.is_timed:
            return "skipped" if len(self.skip_reasons) == len(SIDES) else "failed"
        ratio = self.ratio
        limit = 1 + self.build_case.tolerance
        if ratio.value > limit and ratio.lower_bound > 1:
            return "slower"
        if ratio.value < 1 / limit and ratio.upper_bound < 1:
            return "faster"
        # The interval must exclude the slowdown that has to be detected, twice the tolerance.
        is_conclusive = ratio.upper_bound < 1 + 2 * self.build_case.tolerance
        return "unchanged" if is_conclusive else "inconclusive"

    @property
    def is_failure(self) -> bool:
        return self.verdict in ("slower", "failed")

    def describe_problems(self) -> str:
        problems = [f"the {side} {error}" for side, error in self.errors.items()]
        problems += [f"the {side} {reason}" for side, reason in self.skip_reasons.items()]
        return "; ".join(problems)


@contextmanager
def start_workers(builds: Sequence[Path], **options: Any) -> Iterator[list[Worker]]:
    """Yield a worker with a BuildHost for each build. `options` go to Worker."""
    with ExitStack() as stack:
        workers = []
        for build in builds:
            search_path = [str(build.resolve()), *get_search_path()]
            worker = Worker(f"{__package__}.host:BuildHost", search_path, TIMEOUT, **options)
            workers.append(stack.enter_context(worker))
        for build, worker in zip(builds, workers, strict=True):
            try:
                imported_build = worker.call("get_build")
            except WorkerError as error:
                raise BenchError(f"importing the build in {build} {error.describe()}") from None
            # Python would silently import the installed package in place of a missing one.
            if imported_build != build.resolve():
                raise BenchError(f"{build} does not contain a build of logit_kernels.")
        yield workers


def _call_worker(
    comparison: Comparison, side: str, worker: Worker, method_name: str, *arguments: object
) -> Any:
    """Return the result, or None after recording in `comparison` why the side has none."""
    try:
        return worker.call(method_name, *arguments)
    except WorkerError as error:
        if "UnsupportedCase" in error.exception_types:
            comparison.skip_reasons[side] = str(error)
        else:
            comparison.errors.setdefault(side, error.describe())
        return None


def _sample_case(comparison: Comparison, workers: Sequence[Worker]) -> None:
    """Append the ratio from one process pair to `comparison`, or else record why there is none."""
    build_case = comparison.build_case
    pair_index = len(comparison.ratios)
    calls = [partial(_call_worker, comparison, *pair) for pair in zip(SIDES, workers, strict=True)]
    executor = ThreadPoolExecutor(len(calls))
    try:
        list(executor.map(lambda call: call("load_case", build_case, pair_index), calls))
    finally:
        executor.shutdown(wait=False)  # After Ctrl-C, closing the workers ends these threads.
    if pair_index == 0 and comparison.is_timed:
        if build_case.is_in_cache:
            calls[-1]("check_answer")
        comparison.call_seconds = min(call("calibrate_sample_size") or math.inf for call in calls)
    if not comparison.is_timed:
        return
    # The other CPUs' speeds vary independently, so both sides of a serial case share one.
    cpus = get_cpus()
    cpus = [cpus[pair_index % len(cpus)]] if cpus and not build_case.is_threaded else []
    for call in calls:
        call("start_sampling", comparison.call_seconds, cpus)

    budget_seconds = comparison.plan.seconds_per_pair
    if comparison.has_min_process_pairs:
        budget_seconds *= EXTRA_SAMPLING_FACTOR
    # The order of the sides alternates, which cancels any advantage of being sampled first.
    order = slice(None, None, -1 if pair_index // 2 % 2 else 1)
    samplers = [partial(call, "take_sample") for call in calls[order]]
    if build_case.is_threaded:
        guard = ContentionGuard(lk.get_config()["threads"], CONTENTION_SECONDS)
        guard.wait_for_cpus()  # This first wait is outside the sampling budget.
        samplers = [partial(guard.take_sample, sampler) for sampler in samplers]
    with set_affinity(cpus):  # Otherwise that CPU would idle, and lose its caches, between samples.
        samples = sample_alternately(samplers, MIN_ROUNDS, MAX_ROUNDS, budget_seconds)
    if comparison.is_timed:
        baseline_samples, candidate_samples = samples[order]
        logarithms = np.log(np.divide(candidate_samples, baseline_samples))
        comparison.ratios.append(math.exp(statistics.median(logarithms)))


def _sample_cases(comparisons: Sequence[Comparison], builds: Sequence[Path]) -> None:
    """Sample each case in one new process pair. After a crash, another pair takes the rest."""
    remaining = list(comparisons)
    while remaining:
        with start_workers(builds) as workers:
            while remaining and all(worker.is_running for worker in workers):
                _sample_case(remaining.pop(0), workers)


def compare_builds(
    baseline: Path,
    candidate: Path,
    build_cases: Sequence[BuildCase],
    budget_seconds: float = BUDGET_SECONDS,
    report_progress: Callable[[str], None] = lambda message: None,
) -> list[Comparison]:
    """Time each case in new process pairs until its ratio is precise or the budget is spent."""
    comparisons = [Comparison(build_case) for build_case in build_cases]
    elapsed_seconds = 0.0
    pair_seconds = 0.0
    for pair_index in range(MAX_PROCESS_PAIRS):
        has_time = elapsed_seconds + pair_seconds < budget_seconds
        pending = [
            comparison
            for comparison in comparisons
            if comparison.is_timed
            and (not comparison.has_min_process_pairs or (has_time and not comparison.is_precise))
        ]
        if not pending:
            break
        report_progress(
            f"Process pair {pair_index + 1}: {len(pending)} of {len(comparisons)} cases"
        )
        start_time = time.perf_counter()
        _sample_cases(pending, (baseline, candidate))
        pair_seconds = time.perf_counter() - start_time
        elapsed_seconds += pair_seconds if pair_index else min(pair_seconds, FIRST_PAIR_SECONDS)
    return comparisons
