"""Tests of the sampler, the ratio's interval and the two stages, on simulated clocks."""

import hashlib
import math
import threading
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from logit_bench import cases
from logit_bench.measure import contention, sampling, stages
from logit_bench.ratios import Ratio, estimate_ratio
from logit_bench.report import table
from logit_bench.results import Entry, Result


class SimulatedClock:
    """Replaces the wall clock, the CPU clock and the count of waits that the sampler reads."""

    def __init__(self, monkeypatch):
        self.wall_seconds = 0.0
        self.cpu_seconds = 0.0
        self.wait_count = 0
        self.call_count = 0
        monkeypatch.setattr("time.perf_counter", lambda: self.wall_seconds)
        monkeypatch.setattr("time.thread_time", lambda: self.cpu_seconds)
        monkeypatch.setattr(sampling, "_count_waits", lambda: self.wait_count)
        monkeypatch.setattr(sampling, "wait_until_threads_sleep", lambda: None)

    def simulate_call(self, cpu_seconds, preempted_seconds=0.0, sleep_seconds=0.0):
        self.call_count += 1
        self.cpu_seconds += cpu_seconds
        self.wall_seconds += cpu_seconds + preempted_seconds + sleep_seconds
        if sleep_seconds > 0:
            self.wait_count += 1
        return cpu_seconds


@pytest.fixture
def clock(monkeypatch):
    return SimulatedClock(monkeypatch)


@pytest.mark.parametrize("ratio_count", [2, 4])
def test_an_untrimmed_interval_is_students(ratio_count):
    ratios = [1.0, 1.1, 0.95, 1.3][:ratio_count]
    expected = np.exp(stats.ttest_1samp(np.log(ratios), 0).confidence_interval())
    ratio = estimate_ratio(ratios)
    assert (ratio.lower_bound, ratio.upper_bound) == pytest.approx(expected)


@pytest.mark.parametrize("ratio_count", [3, 5, 6, 10, 25])
@pytest.mark.parametrize("degrees_of_freedom", [2, 1000])
def test_the_interval_covers_the_true_ratio(ratio_count, degrees_of_freedom):
    noise = np.random.default_rng(0).standard_t(degrees_of_freedom, (2000, ratio_count))
    coverage = np.mean([1.2 in estimate_ratio(1.2 * np.exp(0.02 * row)) for row in noise])
    assert 0.93 <= coverage <= 0.98


def test_outliers_do_not_move_a_ratio():
    assert estimate_ratio([1.05] * 8 + [3, 9]).value == pytest.approx(1.05)


def test_one_ratio_has_no_interval():
    assert estimate_ratio([1.0]) == Ratio(1.0, math.inf)


@pytest.mark.parametrize(
    ("mode", "call_seconds", "expected_calls"),
    [
        (sampling.THREADED, 2**-17, 131 + 132),
        (sampling.THREADED, 0.1, 1 + 1),
        (sampling.THREADED, 1.0, 1),
        (sampling.SERIAL, 2**-17, 66 + 20),
        (sampling.SERIAL, 0.1, 1),
    ],
)
def test_a_sample_is_the_time_of_one_call_after_a_warm_up(
    clock, mode, call_seconds, expected_calls
):
    sampler = sampling.CallSampler(lambda: clock.simulate_call(call_seconds), mode)
    assert sampler() == pytest.approx(call_seconds)
    clock.call_count = 0
    assert sampler() == pytest.approx(call_seconds)
    assert clock.call_count == expected_calls


def test_a_slow_first_call_does_not_shorten_the_samples(clock):
    sampler = sampling.CallSampler(lambda: clock.simulate_call(1e-5 if clock.call_count else 0.1))
    sampler()
    assert sampler.call_count == 100


@pytest.mark.parametrize(
    ("mode", "delay", "expected_seconds"),
    [
        (sampling.SERIAL, "preempted_seconds", 1),
        (sampling.SERIAL, "sleep_seconds", 3),
        (sampling.THREADED, "preempted_seconds", 3),
    ],
)
def test_only_preemption_of_a_serial_call_is_left_out(clock, mode, delay, expected_seconds):
    assert sampling.CallSampler(lambda: clock.simulate_call(1, **{delay: 2}), mode)() == (
        expected_seconds
    )


def test_samplers_alternate_and_may_drop_out(clock):
    counter = count()
    remaining = iter([10])
    samplers = [counter.__next__, lambda: next(remaining, None), counter.__next__]
    assert sampling.sample_alternately(samplers, 3) == [[0, 2, 4], [10], [1, 3, 5]]


@pytest.mark.parametrize(("budget_seconds", "expected_rounds"), [(0, 2), (3.5, 4), (100, 6)])
def test_the_budget_limits_only_the_optional_rounds(clock, budget_seconds, expected_rounds):
    (samples,) = sampling.sample_alternately([lambda: clock.simulate_call(1)], 2, 6, budget_seconds)
    assert len(samples) == expected_rounds


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")
def test_a_running_thread_is_detected():
    has_finished = threading.Event()

    def compute_without_gil():
        while not has_finished.is_set():
            hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000)

    thread = threading.Thread(target=compute_without_gil)
    thread.start()
    try:
        assert any(sampling._are_threads_running() for _ in range(1000))
    finally:
        has_finished.set()
        thread.join()


@pytest.mark.skipif(not sampling.get_cpus(), reason="needs CPU affinity")
def test_pinning_moves_the_thread_and_is_undone():
    cpus = sampling.get_cpus()
    for cpu in cpus[:4]:
        with sampling.set_affinity([cpu]):
            assert sampling.get_cpus() == sampling.get_current_cpu() == [cpu]
    assert sampling.get_cpus() == cpus


@pytest.mark.parametrize(
    ("is_busy", "expected_times"),
    [
        (lambda now: False, [0, 1, 2, 3]),
        (lambda now: 0.5 < now < 2, [0, 2, 3, 4]),
        (lambda now: True, [2.5, 3.5, 4.5, 5.5]),  # A permanent load is waited for once.
        (lambda now: now % 3 > 0.5, [0, 3, 5, 6]),  # The budget of 3 s ends the second wait.
    ],
)
def test_a_sample_waits_for_free_cpus_within_a_budget(clock, monkeypatch, is_busy, expected_times):
    def simulate_sleep(seconds):
        clock.wall_seconds += seconds

    def take_sample():
        return clock.wall_seconds * clock.simulate_call(1)

    monkeypatch.setattr("time.sleep", simulate_sleep)
    monkeypatch.setattr(contention, "count_free_cpus", lambda: int(not is_busy(clock.wall_seconds)))
    guard = contention.ContentionGuard(1, budget_seconds=3)
    start_times = [guard.take_sample(take_sample) for _ in expected_times]
    assert start_times == pytest.approx(expected_times, abs=0.02)


def test_other_programs_threads_are_counted(tmp_path, monkeypatch):
    (tmp_path / "loadavg").write_text("0.10 0.20 0.30 4/250 1234\n")
    monkeypatch.setattr(contention, "LOAD_PATH", tmp_path / "loadavg")
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    assert contention.count_free_cpus() == 5


@dataclass
class SimulatedImplementation:
    entry: Entry
    take_sample: object


def simulate_stages(clock, monkeypatch, call_seconds, noise):
    """Return the result on a machine whose speed changes by up to 4 times between rounds."""
    rng = np.random.default_rng(0)
    slowdown = [1.0]

    def run_control():
        clock.simulate_call(0.5 * slowdown[0])

    def create_implementation(name, seconds):
        def take_sample():
            if name == "cython":
                slowdown[0] = rng.uniform(1, 4)
            return seconds * slowdown[0] * rng.lognormal(0, noise)

        kind = "ours" if name in cases.BACKENDS else "rival"
        return SimulatedImplementation(Entry(name, kind), take_sample)

    monkeypatch.setattr(stages.timing, "run_control_workload", run_control)
    monkeypatch.setattr(contention, "count_free_cpus", lambda: 1)
    monkeypatch.setattr(stages, "SECONDS_PER_ROUND", 100)
    implementations = [create_implementation(*item) for item in call_seconds.items()]
    result = Result(
        cases.SMALL, [implementation.entry for implementation in implementations], is_paired=True
    )
    stages.run_stages(result, implementations, [], 3, 1)
    return result


def test_a_change_of_the_machines_speed_does_not_make_a_case_unstable(clock, monkeypatch):
    result = simulate_stages(clock, monkeypatch, {"cython": 1, "best": 2}, noise=0.005)
    assert min(entry.spread for entry in result.entries) > 0.12
    assert len(result.ours.samples) == stages.FIRST_STAGE_ROUNDS
    assert result.compute_speedup(result.ours) == pytest.approx(2, rel=0.01)
    assert table.format_verdict(result, result.ours) == "2.0×"
    assert result.control_seconds / result.ours.seconds == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize(("noise", "is_unstable"), [(0.1, False), (1.0, True)])
def test_only_the_fastest_entries_of_a_noisy_case_get_more_rounds(
    clock, monkeypatch, noise, is_unstable
):
    call_seconds = {"cython": 1, "python": 100, "best": 2, "slow": 200}
    result = simulate_stages(clock, monkeypatch, call_seconds, noise)
    sample_counts = [len(entry.samples) for entry in result.entries]
    assert sample_counts == [stages.MAX_ROUNDS, stages.FIRST_STAGE_ROUNDS] * 2
    assert result.is_unstable == is_unstable
    assert 2 in result.estimate_speedup(result.ours, result.best_rival)


def test_a_rival_that_was_timed_once_is_compared_with_every_sample():
    ours = Entry("cython", "ours", samples=[0.99, 1.0, 1.01])
    result = Result(cases.SMALL, [ours, Entry("slow", "rival", samples=[5.0])], is_paired=True)
    assert table.format_verdict(result, ours) == "5.0×"
