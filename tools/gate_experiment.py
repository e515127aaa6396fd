"""Measure the speed gate's error rates while another program uses a core on and off.

The gate compares the working tree's build with a copy of itself, and then with a copy in which
three cases are slowed down. Successive runs choose other cases.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from logit_bench.builds import instructions, storage
from logit_bench.builds.cases import CORE_CASES, CORE_OPERATIONS, GATE_CASES, BuildCase
from logit_bench.builds.comparison import Comparison, compare_builds
from logit_bench.cases import L1_RATIOS

EXPERIMENTS = ("unchanged", "slowdown", "instructions")
_KERNEL_CASES = [
    build_case for build_case in GATE_CASES if build_case.case.operation in CORE_OPERATIONS
]
# Each kind of slowdown has its factor, and the cases that the runs choose from in turn.
SLOWDOWNS = {
    "in-cache kernel": (
        1.05,
        [build_case for build_case in _KERNEL_CASES if build_case.is_in_cache],
    ),
    "large kernel": (
        1.15,
        [build_case for build_case in _KERNEL_CASES if not build_case.is_in_cache],
    ),
    "fit": (1.15, [build_case for build_case in GATE_CASES if build_case.is_fit]),
}
# This is appended to a build's __init__.py. The baseline gets it too, with factors of 1.
SLOWDOWN_SOURCE = """
def _add_slowdown(function, is_selected, factor):
    from time import perf_counter

    def call_slowly(*arguments, **options):
        start_time = perf_counter()  # The factor applies to the wrapper's own time too.
        if not is_selected(*arguments, **options):
            return function(*arguments, **options)
        result = function(*arguments, **options)
        end_time = start_time + factor * (perf_counter() - start_time)
        while perf_counter() < end_time:
            pass
        return result

    return call_slowly
"""
KERNEL_TEMPLATE = """
{case.operation} = _add_slowdown(
    {case.operation},
    lambda X, *_, backend: backend == {backend!r} and X.shape == ({case.rows}, {case.columns}),
    {factor},
)
"""
FIT_TEMPLATE = """
from logit_kernels import LogisticRegression
LogisticRegression.fit = _add_slowdown(
    LogisticRegression.fit,
    lambda model, X, y: model.l1_ratio == {l1_ratio} and X.shape == ({case.rows}, {case.columns}),
    {factor},
)
"""


def create_slow_build(directory: Path, factors: dict[BuildCase, float]) -> Path:
    """Return a copy of the installed build in which each case takes its factor times as long."""
    source = SLOWDOWN_SOURCE
    for build_case, factor in factors.items():
        source += (FIT_TEMPLATE if build_case.is_fit else KERNEL_TEMPLATE).format(
            case=build_case.case,
            backend=build_case.backend,
            l1_ratio=L1_RATIOS.get(build_case.case.operation),
            factor=factor,
        )
    storage.copy_installed_build(directory)
    with (directory / storage.PACKAGE_NAME / "__init__.py").open("a") as module_file:
        module_file.write(source)
    return directory


def generate_load() -> None:
    """Alternate between sleeping and working on an array that is larger than the cache."""
    values = np.ones(8_000_000)
    while True:
        end_time = time.perf_counter() + random.uniform(0.1, 2)
        while time.perf_counter() < end_time:
            np.sqrt(values, out=values)
        time.sleep(random.uniform(0.1, 2))


@contextmanager
def run_background_load() -> Iterator[None]:
    process = multiprocessing.get_context("spawn").Process(target=generate_load, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def format_result(comparison: Comparison) -> str:
    if not comparison.is_timed:
        return f"{comparison.build_case.id}: {comparison.describe_problems()}"
    return f"{comparison.build_case.id} {comparison.ratio.value:.3f} {comparison.verdict}"


def measure_false_alarms(directory: Path, run_count: int) -> str:
    false_alarm_count = 0
    inconclusive_count = 0
    in_cache_ratios = []
    run_seconds = []
    for run_number in range(1, run_count + 1):
        baseline = storage.copy_installed_build(directory / "baseline")
        start_time = time.perf_counter()
        comparisons = compare_builds(baseline, storage.get_installed_build(), GATE_CASES)
        run_seconds.append(time.perf_counter() - start_time)
        false_alarm_count += any(comparison.is_failure for comparison in comparisons)
        inconclusive_count += sum(
            comparison.verdict == "inconclusive" for comparison in comparisons
        )
        in_cache_ratios += [
            comparison.ratio.value
            for comparison in comparisons
            if comparison.build_case.is_in_cache
        ]
        descriptions = [
            format_result(comparison)
            for comparison in comparisons
            if comparison.verdict != "unchanged"
        ]
        print(f"Unchanged, run {run_number}: {run_seconds[-1]:.0f} s.", *descriptions, sep="\n  ")
    return (
        f"Unchanged code: {false_alarm_count} false alarms in {run_count} runs, and "
        f"{inconclusive_count} inconclusive cases of {run_count * len(GATE_CASES)}. In-cache "
        f"ratios: {min(in_cache_ratios):.3f} to {max(in_cache_ratios):.3f}. A run took "
        f"{statistics.median(run_seconds):.0f} s (median), and at most {max(run_seconds):.0f} s."
    )


def measure_detections(directory: Path, run_count: int) -> str:
    results: dict[str, list[Comparison]] = {kind: [] for kind in SLOWDOWNS}
    shuffled = {kind: random.sample(cases, len(cases)) for kind, (_, cases) in SLOWDOWNS.items()}
    for run_index in range(run_count):
        selected_cases = {kind: cases[run_index % len(cases)] for kind, cases in shuffled.items()}
        factors = {selected_cases[kind]: factor for kind, (factor, _) in SLOWDOWNS.items()}
        baseline = create_slow_build(directory / "baseline", dict.fromkeys(factors, 1.0))
        candidate = create_slow_build(directory / "candidate", factors)
        comparisons = compare_builds(baseline, candidate, GATE_CASES)
        for kind, build_case in selected_cases.items():
            results[kind].append(comparisons[GATE_CASES.index(build_case)])
        descriptions = [format_result(kind_results[-1]) for kind_results in results.values()]
        print(f"Slowdown, run {run_index + 1}:", *descriptions, sep="\n  ")
    return "\n".join(
        f"A {SLOWDOWNS[kind][0] - 1:.0%} slowdown in one {kind}: detected in "
        f"{sum(item.verdict == 'slower' for item in comparisons)} of {run_count} runs, with a "
        f"median ratio of {statistics.median(item.ratio.value for item in comparisons):.3f}."
        for kind, comparisons in results.items()
    )


def measure_instruction_repeatability(directory: Path) -> str:
    if skip_reason := instructions.get_skip_reason():
        return skip_reason
    builds = storage.get_installed_build(), storage.copy_installed_build(directory / "baseline")
    first, second = (instructions.count_instructions(build, CORE_CASES) for build in builds)
    difference = max(abs(second[case_id] / first[case_id] - 1) for case_id in first)
    return f"Instruction counts of {len(first)} cases: two runs differ by at most {difference:.3%}."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", choices=EXPERIMENTS, help="the default is all")
    parser.add_argument("--runs", type=int, default=20, help="the gate's runs in each experiment")
    options = parser.parse_args(arguments)
    if options.runs < 1:
        parser.error(f"--runs must be at least 1, not {options.runs}")
    experiments = options.experiments or EXPERIMENTS
    summaries = []
    with tempfile.TemporaryDirectory() as temporary_directory, run_background_load():
        directory = Path(temporary_directory)
        if "unchanged" in experiments:
            summaries.append(measure_false_alarms(directory, options.runs))
        if "slowdown" in experiments:
            summaries.append(measure_detections(directory, options.runs))
        if "instructions" in experiments:
            summaries.append(measure_instruction_repeatability(directory))
    print("", *summaries, sep="\n")


if __name__ == "__main__":
    main()
