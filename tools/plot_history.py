"""Draw the README's picture from asv's saved results, with each commit's subject beside it.

Usage: plot_history.py [OUTPUT]
"""

import itertools
import json
import math
import sys
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from logit_bench.builds.storage import run_command
from logit_bench.cases import BACKENDS
from logit_bench.history import REFERENCE_COMMIT

RESULTS_DIRECTORY = Path(".asv/results")
SUBJECT_WIDTH = 46
NARROW_TICKS = (0.6, 0.7, 0.8, 1, 1.2, 1.4, 1.7)
WIDE_TICKS = (0.25, 0.5, 1, 2, 5, 10, 20, 50)

# One commit's values, by the benchmark's name and its parameters.
type CommitResults = dict[tuple[str, ...], float]


@dataclass(frozen=True)
class Panel:
    title: str
    benchmark: str
    parameters: Mapping[str, tuple[str, ...]]  # The key is the line's label.


KERNEL_PARAMETERS = {backend: ("loss_and_gradient", backend) for backend in BACKENDS}
LARGE_PARAMETERS = {
    backend: (f"loss_and_gradient-1000000x20-{backend}",) for backend in BACKENDS[1:]
}
FIT_PARAMETERS = {
    "L2, 1,000,000 × 20": ("fit-1000000x20",),
    "L2, breast cancer": ("fit-569x30-breast-cancer",),
    "L1, 6,000 × 85": ("fit_l1-6000x85-correlated",),
    "L1, sparse text": ("fit_l1-5000x9000-text-csr",),
}
PANELS = [
    Panel("Fused kernel, 1,000 × 5: time", "RelativeKernels.track_ratio", KERNEL_PARAMETERS),
    Panel("The same: instructions", "Instructions.track_count", KERNEL_PARAMETERS),
    Panel("1,000,000 × 20: time", "RelativeInputs.track_ratio", LARGE_PARAMETERS),
    Panel("Fits: time", "RelativeFits.track_ratio", FIT_PARAMETERS),
]


def read_results(directory: Path) -> dict[str, CommitResults]:
    """Return the results by commit. asv stores each parameter as its `repr`."""
    results: dict[str, CommitResults] = {}
    for path in directory.glob("*/*-*.json"):
        saved = json.loads(path.read_text())
        commit_results = results.setdefault(saved["commit_hash"], {})
        for name, row in saved["results"].items():
            columns = dict(zip(saved["result_columns"], row, strict=False))
            combinations = itertools.product(*columns["params"])
            for parameters, value in zip(combinations, columns["result"] or (), strict=False):
                key = name.removeprefix("history."), *(text.strip("'") for text in parameters)
                commit_results[key] = math.nan if value is None else value
    return results


def draw_panel(
    axes: Any, panel: Panel, rows: list[CommitResults], reference: CommitResults
) -> None:
    for label, parameters in panel.parameters.items():
        key = panel.benchmark, *parameters
        # A time is already a ratio. The reference's own shows the noise, so it is not normalised.
        unit = 1.0 if panel.benchmark.endswith("ratio") else reference.get(key, math.nan)
        values = [row.get(key, math.nan) / unit for row in rows]
        color = f"C{BACKENDS.index(label)}" if label in BACKENDS else None
        axes.plot(values, range(len(rows)), marker="o", markersize=4, label=label, color=color)
    axes.set_title(panel.title, fontsize=10, loc="left")
    axes.set_xscale("log")
    lower_limit, upper_limit = axes.get_xlim()
    ticks = NARROW_TICKS if upper_limit / lower_limit < 3 else WIDE_TICKS
    axes.xaxis.set_major_locator(FixedLocator(ticks))
    axes.tick_params(axis="x", labelsize=8)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.grid(color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.05), ncols=2, fontsize=8, frameon=False)


def main(output_path: str = "docs/history.png") -> None:
    results = read_results(RESULTS_DIRECTORY)
    log = run_command("git", "log", "--reverse", "--format=%H %s").splitlines()
    subjects = {line[:40]: line[41:] for line in log if line[:40] in results}
    if REFERENCE_COMMIT not in subjects:
        sys.exit(f"Run `make history RANGE={REFERENCE_COMMIT[:7]}^!` first.")
    figure = Figure(figsize=(14, 1.3 + 0.42 * len(subjects)), layout="constrained")
    all_axes = figure.subplots(1, len(PANELS), sharey=True)
    rows = [results[commit] for commit in subjects]
    for axes, panel in zip(all_axes, PANELS, strict=True):
        draw_panel(axes, panel, rows, results[REFERENCE_COMMIT])
    labels = [
        textwrap.fill(f"{commit[:7]} {subject}", SUBJECT_WIDTH, max_lines=2, placeholder="…")
        for commit, subject in subjects.items()
    ]
    all_axes[0].set_yticks(range(len(labels)), labels, fontsize=8, parse_math=False)
    all_axes[0].invert_yaxis()
    figure.supxlabel(f"Relative to {REFERENCE_COMMIT[:7]}. Left is faster.", fontsize=9)
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
