"""The speed gates. Workers run real copies of the build, but no test depends on a real timing."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from support.helpers import (
    PROJECT_DIRECTORY,
    create_repository,
    import_tool,
    run_git,
)

from logit_bench import cases
from logit_bench.builds import comparison, host, storage
from logit_bench.builds.cases import CORE_CASES, GATE_CASES, BuildCase, get_suite_cases
from logit_bench.builds.comparison import Comparison, SamplingPlan, compare_builds
from logit_bench.data import BenchError

gates = import_tool("gates")
gate_experiment = import_tool("gate_experiment")
CYTHON_CASES = {
    build_case.case.operation: build_case
    for build_case in CORE_CASES
    if build_case.backend == "cython"
}
IN_CACHE_CASE = CYTHON_CASES["score"]
LARGE_CASE = BuildCase(cases.TALL, "cython")
# Appended to a build, this makes its worker's clock advance by `seconds` in each call of score.
SIMULATED_SCORE = """
import time
_score, _now = score, [0.0]
time.perf_counter = time.thread_time = lambda: _now[0]
def score(*arguments, **options):
    _now[0] += {seconds}
    return _score(*arguments, **options)
"""
REMOVE_GRADIENT = "del gradient; __all__.remove('gradient')\n"


@pytest.fixture(autouse=True)
def shorten_sampling(monkeypatch):
    monkeypatch.setattr(comparison, "IN_CACHE_PLAN", SamplingPlan(2, 0))
    monkeypatch.setattr(comparison, "LARGE_PLAN", SamplingPlan(2, 0))
    monkeypatch.setattr(comparison, "MAX_PROCESS_PAIRS", 2)


def create_build(directory, appended_source=""):
    storage.copy_installed_build(directory)
    with (directory / "logit_kernels/__init__.py").open("a") as module_file:
        module_file.write(appended_source)
    return directory


def test_the_gate_covers_every_backend_and_layout():
    assert len({build_case.id for build_case in GATE_CASES}) == len(GATE_CASES)
    assert {build_case.backend for build_case in CORE_CASES} == set(cases.BACKENDS)
    for backend in ("numba", "cython"):
        table = [build_case.case for build_case in GATE_CASES if build_case.backend == backend]
        assert {case.layout for case in table} == {"C", "F", "csr", "csc"}
        assert any(case.operation == "packed" for case in table)
        assert any(case.value_count > 10**7 for case in table)
    assert {build_case.case.operation for build_case in GATE_CASES if build_case.is_fit} == {
        "fit",
        "fit_l1",
    }
    assert {build_case.backend for build_case in get_suite_cases("standard")} == {"cython", "auto"}


@pytest.mark.parametrize(
    ("build_case", "ratio", "noise", "verdict", "is_precise"),
    [
        (IN_CACHE_CASE, 1.0, 0.005, "unchanged", True),
        (IN_CACHE_CASE, 1.024, 0.005, "unchanged", False),
        (IN_CACHE_CASE, 1.05, 0.005, "slower", True),
        (IN_CACHE_CASE, 0.95, 0.005, "faster", True),
        (IN_CACHE_CASE, 1.05, 0.1, "inconclusive", False),
        (IN_CACHE_CASE, 2.0, 0.1, "slower", False),
        (LARGE_CASE, 1.05, 0.005, "unchanged", True),
        (LARGE_CASE, 1.15, 0.02, "slower", True),
    ],
)
def test_the_verdict_follows_from_the_interval(build_case, ratio, noise, verdict, is_precise):
    result = Comparison(build_case, list(ratio * np.exp(noise * np.linspace(-2, 2, 10))))
    assert (result.verdict, result.is_precise) == (verdict, is_precise)
    assert result.is_failure == (verdict == "slower")


@pytest.mark.parametrize(("budget_seconds", "noisy_pair_count"), [(0, 2), (math.inf, 6)])
def test_only_imprecise_cases_get_more_process_pairs(monkeypatch, budget_seconds, noisy_pair_count):
    def append_ratios(pending, builds):
        for result in pending:
            result.ratios.append(
                1.0 if result.build_case == LARGE_CASE else 2.0 ** len(result.ratios)
            )

    monkeypatch.setattr(comparison, "MAX_PROCESS_PAIRS", 6)
    monkeypatch.setattr(comparison, "_sample_cases", append_ratios)
    results = compare_builds(Path(), Path(), [LARGE_CASE, IN_CACHE_CASE], budget_seconds)
    assert [len(result.ratios) for result in results] == [2, noisy_pair_count]


@pytest.mark.parametrize(
    ("factor", "status", "row"),
    [
        (1.0, 0, "1.000  1.000 to 1.000  1.025  unchanged"),
        (1.05, 1, "1.050  1.050 to 1.050  1.025  slower"),
        (0.8, 0, "0.800  0.800 to 0.800  1.025  faster"),
    ],
)
def test_the_gate_prints_the_ratio_of_two_builds(
    tmp_path, capsys, monkeypatch, factor, status, row
):
    # Four pairs include both orders of sampling.
    monkeypatch.setattr(comparison, "IN_CACHE_PLAN", SamplingPlan(4, 0))
    monkeypatch.setattr(comparison, "MAX_PROCESS_PAIRS", 4)
    baseline = create_build(tmp_path / "a", SIMULATED_SCORE.format(seconds=1e-4))
    candidate = create_build(tmp_path / "b", SIMULATED_SCORE.format(seconds=factor * 1e-4))
    assert gates.run_gate(baseline, candidate, [IN_CACHE_CASE]) == status
    assert f"score-1000x5-cython  {row}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("baseline_source", "candidate_source", "verdict", "problem"),
    [
        ("", "def gradient(*a, **k): 1 / 0", "failed", "^the candidate raised ZeroDivisionError"),
        ("def gradient(*a, **k): 1 / 0", "", "failed", "^the baseline raised ZeroDivisionError"),
        ("", "import os\ndef gradient(*a, **k): os.abort()", "failed", "candidate died of SIGABRT"),
        ("", "def gradient(X, y, w, **k): return w", "failed", "candidate .* relative error"),
        ("", "del gradient", "failed", "^the candidate raised AttributeError"),
        ("", REMOVE_GRADIENT, "failed", "^the candidate .* has no gradient$"),
        (REMOVE_GRADIENT, "", "failed", "^the baseline .* has no gradient$"),
        (REMOVE_GRADIENT, REMOVE_GRADIENT, "skipped", "has no gradient"),
    ],
)
def test_a_case_that_does_not_run_is_reported_and_the_next_is_timed(
    tmp_path, baseline_source, candidate_source, verdict, problem
):
    baseline = create_build(tmp_path / "a", baseline_source)
    candidate = create_build(tmp_path / "b", candidate_source)
    broken, working = compare_builds(baseline, candidate, [CYTHON_CASES["gradient"], IN_CACHE_CASE])
    assert (broken.verdict, broken.is_failure) == (verdict, verdict == "failed")
    assert re.search(problem, broken.describe_problems())
    assert len(working.ratios) == 2


def test_the_gate_does_not_pass_without_timing_anything(tmp_path):
    build = create_build(tmp_path / "a", REMOVE_GRADIENT)
    with pytest.raises(BenchError, match="neither build"):
        gates.run_gate(build, build, [CYTHON_CASES["gradient"]])


def test_a_missing_or_broken_build_is_an_error(tmp_path):
    installed = storage.get_installed_build()
    with pytest.raises(BenchError, match="does not contain a build"):
        compare_builds(tmp_path, installed, [IN_CACHE_CASE])
    with pytest.raises(BenchError, match="raised ImportError: broken"):
        compare_builds(
            create_build(tmp_path / "a", "raise ImportError('broken')"), installed, [IN_CACHE_CASE]
        )


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, scipy.sparse.csc_array])
def test_aligned_inputs_keep_their_values_and_layout(convert):
    original = convert(np.arange(12.0).reshape(3, 4))
    aligned = host._copy_to_page_offset(original, 48)
    assert type(aligned) is type(original)
    assert abs(aligned - original).sum() == 0
    if isinstance(aligned, np.ndarray):
        assert aligned.strides == original.strides
    assert all(array.ctypes.data % 4096 == 48 for array in host.data.get_arrays(aligned))


def test_the_experiment_slows_down_the_cases_that_it_names(tmp_path):
    """On a clock that ticks at each reading, a call with the factor 10 takes 10 ticks."""
    fit_case = next(build_case for build_case in GATE_CASES if build_case.case.source == "wine")
    build = gate_experiment.create_slow_build(tmp_path / "a", {IN_CACHE_CASE: 10, fit_case: 1000})
    script = f"""
import itertools, time
ticks = itertools.count()
time.perf_counter = ticks.__next__
from logit_bench import data, operations
from logit_bench.builds.cases import GATE_CASES
for build_case in GATE_CASES:
    if build_case.id in {(IN_CACHE_CASE.id, "score-1000x5-numpy", fit_case.id)}:
        inputs = data.generate_inputs(build_case.case)
        call = operations.prepare_call(build_case.case, inputs, build_case.backend)
        start = next(ticks)
        call()
        print(next(ticks) - start)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=build, text=True)
    other_ticks, kernel_ticks, fit_ticks = map(int, output.split())
    # The wrapper reads the clock in every call, which adds one tick to the unselected case.
    assert (other_ticks, kernel_ticks) == (2, 12)
    assert fit_ticks > 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check"], "no baseline build"),
        (["check", "--cases", "nothing"], "no case matches 'nothing'. The cases are:\nscore-"),
        (["check", "--cases", "("], "not a regular expression"),
        (["continuous", "HEAD"], "same commit"),
        (["continuous", "missing"], "missing"),
        (["continuous", "HEAD~1"], "uncommitted"),
    ],
)
def test_a_bad_request_names_its_cause(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(create_repository(tmp_path))
    (tmp_path / "setup.py").touch()
    assert gates.main(arguments) == 2
    assert message in capsys.readouterr().err


def test_check_compares_the_selected_cases_with_the_baseline(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    create_build(gates.BASELINE_BUILD, "def gradient(*a, **k): 1 / 0")
    assert gates.main(["check", "--cases", "^(score|gradient)-1000x5-cython"]) == 1
    output = capsys.readouterr().out
    assert re.findall(r"^(\S+)-1000x5-cython", output, re.MULTILINE) == ["score", "gradient"]
    assert "FAILED gradient-1000x5-cython  failed: the baseline raised" in output


def test_a_commit_is_built_once_and_without_its_benchmark(tmp_path):
    repository = create_repository(tmp_path / "repository")
    for package in ("logit_kernels", "logit_bench"):
        (repository / package).mkdir()
        (repository / package / "__init__.py").write_text("committed = True\n")
    (repository / "setup.py").write_text(
        "import setuptools\nsetuptools.setup(name='a', packages=['logit_kernels', 'logit_bench'])"
    )
    run_git(repository, "add", ".")
    run_git(repository, "commit", "-m", "Add the packages")
    (repository / "logit_kernels/__init__.py").write_text("committed = False\n")
    build = storage.build_commit(repository, "HEAD", tmp_path / "cache")
    assert [path.name for path in build.iterdir()] == ["logit_kernels"]
    assert (build / "logit_kernels/__init__.py").read_text() == "committed = True\n"
    (build / "marker").touch()
    assert (storage.build_commit(repository, "HEAD", tmp_path / "cache") / "marker").exists()
    with pytest.raises(BenchError, match="pip wheel"):
        storage.build_commit(repository, "HEAD~1", tmp_path / "cache")
    assert list((tmp_path / "cache").iterdir()) == [build]


def test_pytest_benchmark_warns_only_about_a_different_machine(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It would disable the benchmarks.

    def run_benchmark(option):
        command = [sys.executable, "-m", "pytest", PROJECT_DIRECTORY / "tests/speed", option]
        command += ["-k", "sigmoid-1000x1-cython", "-p", "no:cacheprovider"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        return process.stdout + process.stderr

    run_benchmark("--benchmark-save=first")
    (path,) = tmp_path.glob(".benchmarks/*/0001_first.json")
    saved = json.loads(path.read_text())
    description = saved["machine_info"]["logit_kernels"]
    # Earlier releases saved these fields.
    description.update(date="2027-01-01", load=9.0)
    description["versions"]["logit-kernels"] = "0.2.0"
    saved["machine_info"]["cpu"]["hz_actual"] = [1, 0]
    path.write_text(json.dumps(saved))
    description["instruction_set"] = "other"
    path.with_name("0002_other.json").write_text(json.dumps(saved))
    output = run_benchmark("--benchmark-compare=000*")
    assert "(0001_first)" in output
    assert output.count("machine_info is different") == 1
    assert '"instruction_set": "other"' in " ".join(output.split())
