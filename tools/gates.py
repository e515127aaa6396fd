"""The speed gates behind `make baseline`, `make check-speed` and `make continuous`.

The exit status is 1 if a case is slower or fails, and 2 for a request that cannot be met.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from logit_bench.builds import storage
from logit_bench.builds.cases import GATE_CASES, BuildCase, get_suite_cases
from logit_bench.builds.comparison import Comparison, compare_builds, start_workers
from logit_bench.cases import SUITES
from logit_bench.data import BenchError
from logit_bench.ratios import CONFIDENCE_LEVEL

BUILD_CACHE = Path(".benchmarks/builds")
BASELINE_BUILD = BUILD_CACHE / "baseline"
BUILD_SOURCES = ("kernels", "setup.py", "pyproject.toml")
PYTEST = (sys.executable, "-m", "pytest", "tests/speed", "-q", "-m", "gated")


def select_cases(options: argparse.Namespace) -> list[BuildCase]:
    build_cases = get_suite_cases(options.suite) if options.suite else GATE_CASES
    try:
        selected = [
            build_case for build_case in build_cases if re.search(options.cases, build_case.id)
        ]
    except re.error as error:
        raise BenchError(f"{options.cases!r} is not a regular expression: {error}.") from None
    if not selected:
        names = "\n".join(build_case.id for build_case in build_cases)
        raise BenchError(f"no case matches {options.cases!r}. The cases are:\n{names}")
    return selected


def format_comparison(comparison: Comparison, id_width: int) -> str:
    case_id = comparison.build_case.id.ljust(id_width)
    if not comparison.is_timed:
        return f"{case_id}  {comparison.verdict}: {comparison.describe_problems()}"
    ratio = comparison.ratio
    interval = f"{ratio.lower_bound:.3f} to {ratio.upper_bound:.3f}"
    limit = 1 + comparison.build_case.tolerance
    return f"{case_id}  {ratio.value:.3f}  {interval}  {limit:.3f}  {comparison.verdict}"


def run_gate(baseline: Path, candidate: Path, build_cases: list[BuildCase]) -> int:
    """Print each case's ratio, and return the exit status."""
    comparisons = compare_builds(
        baseline,
        candidate,
        build_cases,
        report_progress=lambda message: print(message, file=sys.stderr, flush=True),
    )
    id_width = max(len(build_case.id) for build_case in build_cases)
    print(f"\n{'case':{id_width}}  ratio  {f'{CONFIDENCE_LEVEL:.0%} interval':14}  limit")
    for comparison in comparisons:
        print(format_comparison(comparison, id_width))
    counts = Counter(comparison.verdict for comparison in comparisons)
    print("\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()) + ".")
    if counts["inconclusive"]:
        print("To give inconclusive cases more time, select only those with CASES=PATTERN.")
    failures = [comparison for comparison in comparisons if comparison.is_failure]
    for comparison in failures:
        print(f"FAILED {format_comparison(comparison, 0)}")
    if counts["skipped"] == len(comparisons):
        raise BenchError("neither build can run any of the selected cases.")
    return 1 if failures else 0


def save_baseline(options: argparse.Namespace) -> int:
    """Keep the working tree's build and its pytest-benchmark timings."""
    if status := subprocess.call([*PYTEST, "--benchmark-save=baseline"]):
        return status
    # Numba compiles now, so that the copy has the cache and the first check need not wait for it.
    with start_workers([storage.get_installed_build()]) as (worker,):
        for build_case in GATE_CASES:
            if build_case.backend == "numba":
                worker.call("load_case", build_case, 0)
    storage.copy_installed_build(BASELINE_BUILD)
    print(f"Saved the build in {BASELINE_BUILD}.")
    return 0


def check_working_tree(options: argparse.Namespace) -> int:
    """Compare the working tree's build with the baseline's."""
    build_cases = select_cases(options)
    if not BASELINE_BUILD.exists():
        raise BenchError("there is no baseline build. Run `make baseline` before your change.")
    return run_gate(BASELINE_BUILD, storage.get_installed_build(), build_cases)


def compare_commits(options: argparse.Namespace) -> int:
    """Compare HEAD with an earlier commit."""
    build_cases = select_cases(options)
    commits = [storage.resolve_commit(Path(), revision) for revision in (options.base, "HEAD")]
    if commits[0] == commits[1]:
        raise BenchError(
            f"{options.base} and HEAD are the same commit. "
            "Name an earlier one: make continuous BASE=HEAD~1"
        )
    if storage.run_command("git", "status", "--porcelain", "--", *BUILD_SOURCES):
        raise BenchError("this gate times commits, and would miss your uncommitted changes.")
    baseline, candidate = (storage.build_commit(Path(), commit, BUILD_CACHE) for commit in commits)
    return run_gate(baseline, candidate, build_cases)


def create_parser() -> argparse.ArgumentParser:
    selection = argparse.ArgumentParser(add_help=False)
    selection.add_argument("--cases", default="", help="a regular expression for the cases' ids")
    selection.add_argument("--suite", choices=SUITES, help="use the cases of a logit-bench suite")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    baseline = commands.add_parser("baseline", help=save_baseline.__doc__)
    baseline.set_defaults(command=save_baseline)
    check = commands.add_parser("check", parents=[selection], help=check_working_tree.__doc__)
    check.set_defaults(command=check_working_tree)
    continuous = commands.add_parser(
        "continuous", parents=[selection], help=compare_commits.__doc__
    )
    continuous.add_argument("base", help="the earlier commit")
    continuous.set_defaults(command=compare_commits)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = create_parser().parse_args(arguments)
    try:
        return options.command(options)
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
