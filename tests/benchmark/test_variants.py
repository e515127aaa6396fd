"""`logit-bench --strategies`, and the rivals that read a converted copy of a sparse matrix."""

from dataclasses import replace

import pytest

import logit_kernels as lk
from logit_bench import Run, cases, data, rivals
from logit_bench.cli import main
from logit_bench.measure.runner import Settings, run_case
from logit_bench.measure.strategies import summarise_race
from logit_bench.results import Entry, Result

CSC_CASE = cases.Case("gradient", 600, 300, layout="csc", source="text", entries=20)


def test_the_race_times_every_variant_and_marks_the_default(tmp_path, capsys):
    path = tmp_path / "race.json"
    options = ["--shape", "300x7", "--operation", "score", "--quick", "--json", str(path)]
    assert main(["--strategies", *options]) == 0
    (result,) = Run.load(path).results
    config = lk.get_config()
    assert len(result.get_timed_entries("ours")) == 3 * len(config["instruction_sets"])
    defaults = [entry.name for entry in result.entries if entry.note == "the default"]
    assert defaults == [f"lk {config['instruction_set']}, {config['strategy']}"]
    assert "default (" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("options", [["--operation", "fit"], ["--rival", "SciPy"], ["--ladder"]])
def test_the_race_rejects_what_it_cannot_time(options, capsys):
    assert main(["--strategies", *options]) == 2
    assert "--strategies" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.99, "No variant beats"), (0.8, "ISA=avx2 LOGIT_KERNELS_STRATEGY=software runs at 1.25×")],
)
def test_the_summary_names_the_settings_of_a_faster_variant(seconds, expected):
    entries = [
        Entry("lk avx512, hardware", "ours", note="the default", samples=[1.0] * 3),
        Entry("lk avx2, software", "ours", samples=[seconds] * 3),
    ]
    assert expected in summarise_race([Result(CSC_CASE, entries, is_paired=True)])


def test_a_converted_copy_competes_only_with_pack():
    converting = [rival for rival in rivals.KERNELS if rival.convert is not None]
    assert converting
    for case in cases.get_suite("full"):
        assert case.operation == "packed" or not any(rival.supports(case) for rival in converting)


@pytest.mark.parametrize("operation", ["gradient", "packed"])
def test_the_numba_loop_reads_csc_as_it_is_and_reports_the_time_of_a_copy(operation):
    case = replace(CSC_CASE, operation=operation)
    settings = Settings(["cython"], rounds=1, rival_names=["Numba loop", "Numba loop, CSR copy"])
    result = run_case(case, data.generate_inputs(case), settings)
    costs = {entry.name: entry.conversion_seconds for entry in result.get_timed_entries("rival")}
    assert costs.pop("Numba loop") is None
    assert all(costs.values())
    assert len(costs) == (operation == "packed")
