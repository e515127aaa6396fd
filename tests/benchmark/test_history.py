"""asv's benchmarks, and the tool behind `make history`."""

import json
import math
import shutil
import subprocess
import timeit

import pytest
from support.helpers import (
    PROJECT_DIRECTORY,
    create_repository,
    import_tool,
    run_git,
)

import logit_kernels as lk
from logit_bench import cases, data, history
from logit_bench.builds import instructions, storage
from logit_bench.builds.cases import CORE_CASES, GATE_CASES
from logit_bench.builds.comparison import Comparison

history_tool = import_tool("history")


@pytest.fixture(autouse=True)
def clear_prepared_calls():
    history._get_call.cache_clear()
    yield
    history._get_call.cache_clear()


@pytest.mark.parametrize("backend", ["python", "cython"])
def test_wall_time_is_that_of_one_call(backend, monkeypatch):
    """The clock ticks once for each call."""
    benchmark = history.Kernels()
    benchmark.setup(cases.TINY.id, backend)
    calls = []
    benchmark.call = lambda: calls.append(1)
    monkeypatch.setattr(history.time, "perf_counter", lambda: len(calls))
    assert timeit.Timer(benchmark.time_call, timer=benchmark.timer).timeit(1) == 1


def test_saved_series_keep_their_names_and_versions():
    """asv publishes a saved result only if these still match."""
    for series in (history.Gate, history.Kernels, history.Fits):
        assert (series.version, callable(series.time_call)) == ("1, per call", True)
    assert history.Memory.version == history.ColdStart.version == "1"
    assert "loss_and_gradient-200x3" in set(history.Gate.params[0]) & set(history.Kernels.params[0])


@pytest.mark.parametrize("error_type", [AttributeError, ImportError])
def test_a_kernel_that_raises_is_not_skipped(error_type, monkeypatch):
    def raise_error(*arguments, **options):
        raise error_type("broken kernel")

    monkeypatch.setattr(lk, cases.TINY.operation, raise_error)
    with pytest.raises(error_type, match="broken kernel"):
        history.Gate().setup(cases.TINY.id, "cython")


def test_a_function_that_an_old_commit_lacks_is_skipped(monkeypatch):
    name = cases.TINY.operation
    monkeypatch.delattr(lk, name)
    with pytest.raises(AttributeError, match=name):  # `__all__` still declares it.
        history.Gate().setup(cases.TINY.id, "cython")
    monkeypatch.setattr(lk, "__all__", [other for other in lk.__all__ if other != name])
    with pytest.raises(NotImplementedError, match="this commit has no loss_and_gradient"):
        history.Gate().setup(cases.TINY.id, "cython")


def test_the_relative_series_report_every_case_of_the_gate(monkeypatch, tmp_path):
    comparisons = [
        Comparison(build_case, [index + 1.0] * 2) for index, build_case in enumerate(GATE_CASES)
    ]
    monkeypatch.setenv("ASV_CONF_DIR", str(tmp_path))
    monkeypatch.setattr(storage, "build_commit", lambda *_: tmp_path)
    monkeypatch.setattr(history, "compare_builds", lambda *_: comparisons)
    kernels = history.RelativeKernels()
    results = kernels.setup_cache()
    operations, backends = kernels.params
    ratios = [
        kernels.track_ratio(results, name, backend) for name in operations for backend in backends
    ]
    for series in (history.RelativeInputs(), history.RelativeFits()):
        ratios += [series.track_ratio(results, case_id) for case_id in series.params[0]]
    assert sorted(ratios) == pytest.approx(range(1, len(GATE_CASES) + 1))

    comparisons[0].skip_reasons["candidate"] = "has no score"
    comparisons[1].errors["candidate"] = "died of SIGSEGV"
    results = kernels.setup_cache()
    assert math.isnan(kernels.track_ratio(results, "score", "python"))
    with pytest.raises(RuntimeError, match="the candidate died of SIGSEGV"):
        kernels.track_ratio(results, "score", "numpy")


def test_a_fit_tracks_its_passes():
    benchmark = history.Passes()
    case_id = "fit-569x30-breast-cancer"
    benchmark.setup(case_id)
    inputs = data.generate_inputs(history.FIT_CASES[case_id])
    assert (
        benchmark.track_count(case_id) == lk.LogisticRegression().fit(inputs.X, inputs.y).n_passes_
    )


def test_instruction_counts_are_skipped_without_valgrind(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    benchmark = history.Instructions()
    with pytest.raises(NotImplementedError, match="Valgrind is not installed"):
        benchmark.setup(benchmark.setup_cache(), "score", "cython")


@pytest.mark.skipif(bool(instructions.get_skip_reason()), reason="needs Valgrind")
def test_instruction_counts_are_repeatable_and_follow_the_work():
    (small,) = (build_case for build_case in CORE_CASES if build_case.id == "score-1000x5-cython")
    repeated = type(small)(cases.Case("score", 1000, 5, C=2), "cython")  # A kernel ignores C.
    doubled = type(small)(cases.Case("score", 2000, 5), "cython")
    counts = instructions.count_instructions(
        storage.get_installed_build(), [small, doubled, repeated]
    )
    assert counts[repeated.id] == pytest.approx(counts[small.id], rel=0.005)
    assert 1.5 < counts[doubled.id] / counts[small.id] < 2


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Return a repository that is on the branch `feature`, one commit ahead of `main`."""
    monkeypatch.chdir(create_repository(tmp_path))
    run_git(tmp_path, "switch", "-c", "feature")
    run_git(tmp_path, "commit", "--allow-empty", "-m", "third")
    shutil.copy(PROJECT_DIRECTORY / "asv.conf.json", tmp_path)
    return tmp_path


def save_results(repository, *revisions):
    directory = repository / ".asv/results/machine"
    directory.mkdir(parents=True)
    (directory / "machine.json").write_text("{}")
    for revision in revisions:
        commit = storage.resolve_commit(repository, revision)
        (directory / f"{commit[:8]}-env.json").write_text(json.dumps({"commit_hash": commit}))


@pytest.mark.parametrize(
    ("git_command", "revisions", "expected_branches"),
    [
        ("status", ["main"], ["main"]),
        ("status", ["main", "feature"], ["main", "feature"]),
        ("switch main", ["main", "feature"], ["main", "feature"]),
        ("branch -D main", ["HEAD~1"], ["feature"]),
        ("switch --detach", ["HEAD"], ["HEAD"]),
        ("status", [], ["HEAD"]),
    ],
)
def test_every_saved_commit_is_on_a_published_branch(
    repository, git_command, revisions, expected_branches
):
    run_git(repository, *git_command.split())
    save_results(repository, *revisions)
    config = json.loads(history_tool.CONFIG_PATH.read_text())
    assert history_tool.select_branches(config) == expected_branches


def test_the_site_is_published_after_a_failed_commit(repository, monkeypatch, capsys):
    asv_commands = []

    def run_mock_asv(command):
        asv_commands.append(command[3])
        return 2 if command[3] == "run" else 0

    monkeypatch.setattr(subprocess, "call", run_mock_asv)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert history_tool.main(["HEAD~1..HEAD"]) == 2
    assert asv_commands == ["machine", "run", "publish"]
    assert "Valgrind is not installed" in capsys.readouterr().out
    assert not list(repository.glob(".asv-*"))
