"""Rewrite the measured figures in the README and docs from saved runs.

Usage: update_figures.py RUN.json ... [--root DIRECTORY]

A run of `logit-bench --full --json` fills the tables and the chart, and a run of only the kernels,
the estimators or the ladder fills only theirs. A report of
`python -m logit_bench.out_of_core --json` fills the Dask page. Each replaces the text between a
`<!-- figures: NAME -->` line and the next `<!-- end -->`.
"""

import argparse
import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from logit_bench import Run, cases
from logit_bench.report import charts, table
from logit_bench.report.export import format_markdown_rows
from logit_bench.report.table import (
    format_bytes,
    format_duration,
    format_machine,
    format_ratio,
    format_versions,
)
from logit_bench.results import Result

HEADLINE_CASES = [cases.TINY, cases.CANCER, cases.MEDIUM, cases.TALL, cases.WIDE, cases.DOCUMENTS]
HEADLINE_KERNELS = ["loss_and_gradient", "packed", "stack", "score", "gradient"]
HEADLINE_ESTIMATORS = ["fit", "fit_l1", "path", "fit_summary"]
PLAIN_RIVALS = {"numpy": "SciPy", "numba": "Numba loop"}
SMALL_VALUES = 10_000  # Below this size, the overhead of a call is much of its time.
CHART_PATH = "docs/ladder.svg"


def format_table(headings: list[str], rows: Iterable[list[str]]) -> str:
    return format_markdown_rows([headings, *rows])


def format_seconds(result: Result, *names: str) -> str:
    entry = result.find_entry(*names)
    return format_duration(entry.seconds) if entry else "–"


def format_rival_cells(result: Result) -> list[str]:
    rival = result.best_rival
    ours = result.ours
    if rival is None or ours is None:
        return ["none", "–"]
    return [f"{format_duration(rival.seconds)} {rival.name}", table.format_verdict(result, ours)]


def format_conversions(result: Result) -> str:
    """Return the time to pack, and that of the best rival's own copy if it reads one."""
    rival = result.best_rival
    text = format_duration(result.pack_seconds) if result.pack_seconds else ""
    if rival and rival.conversion_seconds:
        text += f"; the rival's {format_duration(rival.conversion_seconds)}"
    return text


def format_overview(run: Run, operations: Iterable[str]) -> str:
    """Return a row for each operation. Only fits have the column "From idle"."""
    rows = []
    for operation in operations:
        if speedups := table.collect_speedups(run, operation):
            idle_speedups = table.collect_speedups(run, operation, from_idle=True)
            figures = statistics.geometric_mean(speedups), min(speedups), max(speedups)
            rows.append(
                [
                    f"`{operation}`",
                    str(len(speedups)),
                    *map(format_ratio, figures),
                    format_ratio(statistics.geometric_mean(idle_speedups)) if idle_speedups else "",
                ]
            )
    headings = ["Operation", "Stable cases", "Lead over the best rival", "Worst", "Best"]
    if any(row[-1] for row in rows):
        headings.append("From idle")
    return format_table(headings, (row[: len(headings)] for row in rows))


def format_backends(run: Run) -> str:
    """Return each backend's time over that of plain code of its kind, for binary models."""
    rows = []
    for backend, rival_name in PLAIN_RIVALS.items():
        ratios_by_input: dict[str, list[float]] = {"Dense, small": [], "Dense": [], "CSR": []}
        for result in run.results:
            case = result.case
            entry = result.find_entry(backend)
            plain = result.find_entry(rival_name)
            is_binary_function = case.operation in cases.FUNCTIONS[1:] and case.classes == 2
            if entry and plain and is_binary_function and case.rows > 1 and case.layout != "csc":
                dense_input = "Dense, small" if case.value_count < SMALL_VALUES else "Dense"
                ratio = result.estimate_speedup(plain, entry).value
                ratios_by_input["CSR" if case.is_sparse else dense_input].append(ratio)
        for input_name, ratios in ratios_by_input.items():
            if ratios:
                figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
                cells = [f"`{backend}`", rival_name, input_name, str(len(ratios))]
                rows.append([*cells, *(f"{figure:.2f}" for figure in figures)])
    headings = ["Backend", "Plain code", "Input", "Cases", "Time over plain code's", "Best"]
    return format_table([*headings, "Worst"], rows)


def format_ladder(run: Run) -> str:
    headings = [f"`{result.case.operation}`, {result.case.label}" for result in run.ladder]
    rungs = run.ladder[0].entries if run.ladder else []
    rows = (
        [rung.name, *(format_seconds(result, rung.name) for result in run.ladder), rung.note]
        for rung in rungs
    )
    return format_table(["Rung", *headings, "What changed"], rows)


def format_environment(run: Run) -> str:
    absent = f"Absent rivals: {', '.join(run.absent) or 'none'}."
    return " ".join(
        [f"{format_versions(run.machine)}.", *table.format_conditions(run.machine), absent]
    )


def format_run_figures(run: Run) -> dict[str, str]:
    kernel_rows = []
    packed_rows = []
    estimator_rows = []
    ordered = sorted(run.results, key=lambda result: cases.OPERATIONS.index(result.case.operation))
    for result in ordered:
        name_cells = [f"`{result.case.operation}`", result.case.label]
        ours = result.ours
        if result.case.operation == "packed":
            cost = f"{result.packing_cost_in_calls:.1f}" if result.packing_cost_in_calls else ""
            packed_rows.append(
                [
                    result.case.label,
                    format_seconds(result, "cython"),
                    *format_rival_cells(result),
                    cost,
                    format_conversions(result),
                ]
            )
        elif result.case.operation in cases.KERNELS:
            read_multiple = result.compute_read_multiple(ours)
            seconds = [format_seconds(result, "numba"), format_seconds(result, "cython")]
            kernel_rows.append(
                [
                    *name_cells,
                    *seconds,
                    *format_rival_cells(result),
                    f"{read_multiple:.2f}" if read_multiple else "",
                ]
            )
        elif ours:
            estimator_rows.append(
                [
                    *name_cells,
                    format_duration(ours.seconds),
                    *format_rival_cells(result),
                    format_ratio(result.idle_speedup),
                    format_bytes(ours.memory or 0),
                ]
            )
    headline_rows = [
        [
            result.case.label,
            *(format_seconds(result, name) for name in cases.BACKENDS),
            *format_rival_cells(result),
        ]
        for result in run.results
        if result.case in HEADLINE_CASES
    ]
    rival_headings = ["Best rival", "Lead"]
    figures = {}
    if run.ladder:
        figures["ladder"] = format_ladder(run)
    if kernel_rows:
        backend_headings = ["`loss_and_gradient`", "Python", "NumPy", "Numba", "Cython"]
        packing_headings = ["Packing, in the rival's calls", "Conversion"]
        figures |= {
            "machine": f"Measured on {format_machine(run.machine)}.",
            "versions": format_environment(run),
            "headline": format_table([*backend_headings, *rival_headings], headline_rows),
            "headline-kernels": format_overview(run, HEADLINE_KERNELS),
            "kernel-overview": format_overview(run, cases.KERNELS),
            "kernels": format_table(
                ["Operation", "Data", "Numba", "Cython", *rival_headings, "Reads"], kernel_rows
            ),
            "backends": format_backends(run),
            "packed": format_table(
                ["Data", "Packed", *rival_headings, *packing_headings], packed_rows
            ),
            "startup": format_table(
                ["New process", "Time"],
                ([name, format_duration(seconds)] for name, seconds in run.startup.items()),
            ),
        }
    if estimator_rows:
        figures |= {
            "headline-estimators": format_overview(run, HEADLINE_ESTIMATORS),
            "estimator-overview": format_overview(run, cases.ESTIMATORS),
            "estimators": format_table(
                ["Operation", "Data", "Time", *rival_headings, "From idle", "Memory"],
                estimator_rows,
            ),
        }
    return figures


def format_dask_figures(report: dict[str, Any]) -> dict[str, str]:
    speed = report["speed"]
    streaming = report["streaming"]
    persisted_seconds = speed["dask_seconds"]
    fits = {"logit-kernels, in memory": speed["in_memory_seconds"]}
    fits[f"logit-kernels, persisted blocks ({speed['passes']} passes)"] = persisted_seconds
    fits |= {f"dask-ml, {solver}": seconds for solver, seconds in speed["dask_ml_seconds"].items()}
    rows = (
        [name, format_duration(seconds), format_ratio(seconds / persisted_seconds)]
        for name, seconds in fits.items()
    )
    row_count = speed["rows"]
    rows_per_machine = 1e9 / 100  # The estimate is for a billion rows on 100 machines.
    pass_seconds = speed["pass_seconds"] * rows_per_machine / row_count
    parquet_seconds = (
        streaming["seconds"] * streaming["workers"] * rows_per_machine / streaming["rows"]
    )
    return {
        "dask-speed": f"Measured on {format_machine(report['machine'])}.\n\n"
        + format_table(
            [f"Unpenalised fit, {speed['rows']:,} × 20", "Time", "Against persisted"], rows
        ),
        "dask-streaming": (
            f"{streaming['workers']} workers, each limited to "
            f"{format_bytes(streaming['worker_limit_bytes'])}, "
            f"fitted {format_bytes(streaming['data_bytes'])} of Parquet "
            f"({streaming['rows']:,} rows) in "
            f"{format_duration(streaming['seconds'])} and {streaming['passes']} passes. "
            "The larger worker's peak memory in each quarter of the fit: "
            f"{', '.join(map(format_bytes, streaming['peak_bytes_by_quarter']))}."
        ),
        "dask-estimate": (
            f"One pass over {speed['rows']:,} rows took {format_duration(speed['pass_seconds'])}. "
            f"A billion rows give each of 100 such machines {rows_per_machine:,.0f}, so a pass is "
            f"{format_duration(pass_seconds)} of work, and {speed['passes']} passes are "
            f"{format_duration(pass_seconds * speed['passes'])}. "
            "In blocks of a million rows, a pass is also "
            "1,000 tasks. If the scheduler spends 1 ms on each, it is the bottleneck: about "
            f"{speed['passes']} s for the fit. From Parquet, at the streaming rate above, 100 "
            f"one-thread workers would need {format_duration(parquet_seconds)} more."
        ),
    }


def update_page(page: Path, figures: dict[str, str]) -> None:
    def replace_block(match: re.Match[str]) -> str:
        name = match[1]
        return (
            f"<!-- figures: {name} -->\n{figures[name]}\n<!-- end -->"
            if name in figures
            else match[0]
        )

    text = page.read_text(encoding="utf-8")
    pattern = re.compile(r"<!-- figures: ([\w-]+) -->.*?<!-- end -->", re.DOTALL)
    page.write_text(pattern.sub(replace_block, text), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1])
    options = parser.parse_args()
    figures: dict[str, str] = {}
    for path in options.runs:
        report = json.loads(path.read_bytes())
        if "speed" in report:
            figures |= format_dask_figures(report)
            continue
        run = Run.load(path)
        figures |= format_run_figures(run)
        if rendered := charts.render_chart(charts.draw_ladder, run):
            svg, caption = rendered
            (options.root / CHART_PATH).write_text(svg, encoding="utf-8")
            figures["chart"] = f"![{caption}]({CHART_PATH})\n\n{caption}"
    for page in (options.root / "README.md", *sorted(options.root.glob("docs/*.md"))):
        update_page(page, figures)


if __name__ == "__main__":
    main()
