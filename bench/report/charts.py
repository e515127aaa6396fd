"""A run's charts, as SVG.

Each public `draw_` function draws on `axes` and returns a caption, or returns None if the run has
no data for it.
"""

import io
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..cases import SINGLE_FITS
from ..data import BenchError
from ..results import Entry, Measurements, Result
from ..rivals import FITS, KERNELS
from .table import format_duration, format_ratio, format_title

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BACKEND_COLORS = {
    "cython": "#0b5cad",
    "auto": "#0b5cad",
    "numba": "#3fa0d9",
    "numpy": "#7cc4b8",
    "python": "#b5cfe3",
    "packed": "#062f5a",
}
RIVAL_COLORS = [
    *("#5b8c3a", "#a8b545", "#d1495b", "#7d5ba6", "#e39b2d", "#d17fb0", "#8c6d56", "#f0c05a"),
    *("#b5651d", "#3d3d3d", "#ee7f4b", "#9c2f2f", "#6f7f8f", "#2f6b4f", "#b39ddb", "#a23b72"),
    *("#c9a88a", "#8f8f5a", "#5c4a72", "#e8a0a0", "#4f4f2f", "#c2185b"),
    *("#7a9e7e", "#d4a017", "#6d2e46", "#a0522d", "#556b2f", "#874f3f", "#4b6b58"),
]
# Each implementation has the same colour in every chart. Our backends are blue.
COLORS = dict(zip((rival.name for rival in (*KERNELS, *FITS)), RIVAL_COLORS, strict=True))
COLORS |= BACKEND_COLORS | {
    "Python loops": "#9aa3ad",
    "NumPy": COLORS["NumPy by hand"],
    "best rival": "#555555",
}
USER_COLORS = ("#111111", "#ff2d95", "#00a878", "#ff6f00")
MAX_SPEEDUP_BARS = 24  # More bars would be unreadable.
ERROR_BAR_CAPTION = "Error bars run from the first to the third quartile."
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "logit-kernels",
    "text.parse_math": False,  # A user's name must not be parsed as mathtext.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#889099",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
Chart = Callable[[Any, Measurements], str | None]


def require_matplotlib() -> Any:
    try:
        import matplotlib
    except ImportError:
        raise BenchError('charts need matplotlib: install the "plot" extra.') from None
    return matplotlib


def _set_log_axis(axis: Any, format_tick: Callable[[float], str]) -> None:
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")
    axis.set_major_formatter(lambda value, _: format_tick(value))

    def format_minor_tick(value: float, _: object) -> str:
        low, high = axis.get_view_interval()
        return format_tick(value) if high / low < 60 and f"{value:.0e}"[0] in "25" else ""

    axis.set_minor_formatter(format_minor_tick)


def _format_tick_duration(seconds: float) -> str:
    number, unit = format_duration(seconds * 1.0001).split()
    return f"{float(number.replace(',', '')):g} {unit}"


def get_color(name: str) -> str:
    name = name.removeprefix("lk ").split(",")[0] if name.startswith("lk ") else name
    return COLORS.get(name) or USER_COLORS[zlib.crc32(name.encode()) % len(USER_COLORS)]


def _compute_quartiles(samples: list[float]) -> tuple[float, float, float]:
    """Return the median, and its distances to the first and third quartiles."""
    low, median, high = np.percentile(samples, [25, 50, 75])
    return median, median - low, high - median


def _draw_lines(axes: Any, series: dict[str, list[tuple[float, ...]]], **style: Any) -> None:
    """Draw one line for each of `series`. A point is (x, y) or (x, y, lower_error, upper_error)."""
    style = {"marker": "o", "markersize": 3.5} | style
    handles = []
    for name, points in series.items():
        x, y, *errors = zip(*points, strict=True)
        width = 2.2 if name in BACKEND_COLORS else 1.2
        handles.append(
            axes.errorbar(
                x, y, errors or None, color=get_color(name), lw=width, elinewidth=1, **style
            )
        )
    labels = [Entry(name, "ours" if name in BACKEND_COLORS else "rival").label for name in series]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1))
    axes.grid(color="#e6e9ed", lw=0.7)


def _draw_bars(
    axes: Any,
    labels: list[str],
    values: Sequence[tuple[float, ...]],
    names: list[str],
    texts: list[str],
) -> None:
    """Draw one bar for each (length, lower_error, upper_error) of `values`.

    `names` are the implementations, which determine the colours.
    """
    lengths, *errors = zip(*values, strict=True)
    style = {"height": 0.7, "error_kw": {"lw": 0.9, "capsize": 2, "ecolor": "#222"}}
    bars = axes.barh(
        range(len(labels)), lengths, xerr=errors, color=list(map(get_color, names)), **style
    )
    axes.bar_label(bars, texts, padding=4, fontsize=8.5)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)


def _draw_legend(figure: Any, labels: dict[str, str]) -> None:
    from matplotlib.patches import Patch

    handles = [Patch(color=get_color(name)) for name in labels]
    figure.legend(handles, labels.values(), loc="outside lower center", ncols=min(6, len(labels)))


def _draw_time_bars(axes: Any, entries: list[Entry], labels: list[str]) -> None:
    values = [_compute_quartiles(entry.samples) for entry in entries]
    names = [entry.name for entry in entries]
    _draw_bars(axes, labels, values, names, [format_duration(entry.seconds) for entry in entries])
    _set_log_axis(axes.xaxis, _format_tick_duration)
    axes.set_xlim(min(values)[0] / 2, max(values)[0] * 8)


def _group_by_implementation(
    table: dict[str, dict[str, Any]],
) -> dict[str, list[tuple[float, ...]]]:
    """Return a sweep's points for each implementation.

    Format 1 has a single time in place of the samples.
    """
    series: dict[str, list[tuple[float, ...]]] = {}
    for position, seconds in table.items():
        for implementation, samples in seconds.items():
            series.setdefault(implementation, []).append(
                (float(position), *_compute_quartiles(samples))
            )
    return series


def draw_ladder(axes: Any, run: Measurements) -> str | None:
    if not run.ladder:
        return None
    figure = axes.figure
    shapes = list(dict.fromkeys(result.case.label for result in run.ladder))
    operations = list(dict.fromkeys(result.case.operation for result in run.ladder))
    figure.clear()
    figure.set_figheight(0.5 + 2.3 * len(shapes))
    grid = figure.subplots(len(shapes), len(operations), squeeze=False)
    for result in run.ladder:
        row = shapes.index(result.case.label)
        column = operations.index(result.case.operation)
        panel = grid[row, column]
        entries = [entry for entry in result.entries if entry.samples]
        _draw_time_bars(panel, entries, [entry.label if column == 0 else "" for entry in entries])
        panel.set_title(format_title(result), fontsize=9.5, loc="left")
        panel.tick_params(axis="x", which="both", bottom=False, labelbottom=False)
        panel.tick_params(axis="y", length=0, labelsize=9)
        panel.spines.bottom.set_visible(False)
    names = [
        entry.name.split(",")[0]
        for result in run.ladder
        for entry in result.get_timed_entries()[::-1]
    ]
    _draw_legend(figure, {name: name for name in names})
    return (
        "One call, from Python loops to our kernels. Shorter is faster, on a log scale. "
        f"{ERROR_BAR_CAPTION}"
    )


def draw_implementations(axes: Any, run: Measurements) -> str | None:
    def compute_priority(result: Result) -> tuple[int, ...]:
        return (
            len(result.get_timed_entries("user")),
            not result.is_unstable,
            len(result.get_timed_entries()),
            result.case.value_count,
        )

    result = max(run.results, key=compute_priority, default=None)
    if result is None or not result.get_timed_entries():
        return None
    entries = result.get_timed_entries()[::-1]
    axes.figure.set_figheight(0.9 + 0.27 * len(entries))
    _draw_time_bars(axes, entries, [entry.label for entry in entries])
    return (
        f"One call of {format_title(result)}. Shorter is faster, on a log scale. "
        f"{ERROR_BAR_CAPTION}"
    )


def draw_speedups(axes: Any, run: Measurements) -> str | None:
    rows = [
        (result.estimate_speedup(ours, rival), format_title(result), rival.name)
        for result in run.results
        if (ours := result.ours) and (rival := result.best_rival) and not result.is_unstable
    ]
    rows.sort(key=lambda row: row[0].value, reverse=True)
    if len(rows) > MAX_SPEEDUP_BARS:  # Keep evenly spaced cases, from the best to the worst.
        last_index = len(rows) - 1
        rows = [
            rows[round(i * last_index / (MAX_SPEEDUP_BARS - 1))] for i in range(MAX_SPEEDUP_BARS)
        ]
    if len(rows) < 2:
        return None
    speedups, labels, names = map(list, zip(*rows, strict=True))
    ratios = [speedup.value for speedup in speedups]
    axes.figure.set_figheight(1.4 + 0.27 * len(rows))
    values = [
        (speedup.value, speedup.value - speedup.lower_bound, speedup.upper_bound - speedup.value)
        for speedup in speedups
    ]
    _draw_bars(axes, labels, values, names, list(map(format_ratio, ratios)))
    _set_log_axis(axes.xaxis, lambda value: f"{value:g}×")
    axes.set_xlim(min(0.8, min(ratios) / 1.3), max(ratios) * 1.8)
    axes.axvline(1, color="#333", lw=0.8)
    _draw_legend(axes.figure, {name: name for name in names})
    return (
        "The speed of logit-kernels against each stable case's fastest rival, whose colour the bar "
        "has. Error bars show the uncertainty of the ratio."
    )


def draw_sizes(axes: Any, run: Measurements) -> str | None:
    if "sizes" not in run.studies:
        return None
    _draw_lines(axes, _group_by_implementation(run.studies["sizes"]))
    _set_log_axis(axes.xaxis, lambda value: f"{value:,.0f}")
    _set_log_axis(axes.yaxis, _format_tick_duration)
    axes.set_xlabel("rows")
    return "loss_and_gradient on 20 float64 columns. Lower is faster. " + ERROR_BAR_CAPTION


def draw_read_limit(axes: Any, run: Measurements) -> str | None:
    series: dict[str, list[tuple[float, ...]]] = {}
    for result in run.results:
        if result.case.classes == 2 and result.case.operation not in ("hessian", "sigmoid"):
            for label, entry in (("cython", result.ours), ("best rival", result.best_rival)):
                if entry and result.read_seconds and not result.is_unstable:
                    reads = np.divide(_compute_quartiles(entry.samples), result.read_seconds)
                    series.setdefault(label, []).append((result.input_bytes / 1e6, *reads))
    if not series:
        return None
    _draw_lines(axes, series, linestyle="none", markersize=5, alpha=0.8)
    axes.axhline(1, color="#333", lw=0.8)
    axes.set_xlabel("input")
    _set_log_axis(axes.xaxis, lambda value: f"{value:,g} MB")
    _set_log_axis(axes.yaxis, lambda value: f"{value:g}×")
    return (
        "Each binary case's time in reads of its input. The line is one read by BLAS on all cores."
    )


def draw_thread_scaling(axes: Axes, run: Measurements) -> str | None:
    if "threads" not in run.studies:
        return None
    series = _group_by_implementation(run.studies["threads"])
    for points in series.values():
        serial_seconds = points[0][1]
        for index, (thread_count, seconds, lower_error, upper_error) in enumerate(points):
            speedup = serial_seconds / seconds
            min_speedup = serial_seconds / (seconds + upper_error)
            max_speedup = serial_seconds / (seconds - lower_error)
            points[index] = (thread_count, speedup, speedup - min_speedup, max_speedup - speedup)
    _draw_lines(axes, series)
    counts = list(map(int, run.studies["threads"]))
    axes.plot(counts, counts, color="#333", lw=0.8, ls="--")
    axes.set(xticks=counts, xlabel="threads", ylabel="speed against one thread")
    return f"loss_and_gradient, {run.studies['threads_case']}. The dashed line is perfect scaling."


def draw_tail_errors(axes: Any, run: Measurements) -> str | None:
    if "tails" not in run.studies:
        return None
    tails = run.studies["tails"]
    series: dict[str, list[tuple[float, ...]]] = {
        name: [(z, max(error, 1e-17)) for z, error in zip(tails["z"], errors, strict=True)]
        for name, errors in tails["errors"].items()
    }
    _draw_lines(axes, series, marker="")
    axes.set_xscale("symlog")
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
    _set_log_axis(axes.yaxis, lambda value: f"{value:.0e}")
    axes.set(xlabel="linear score z", ylabel="relative error")
    return "The loss of a row with y = 1. An error of 1 means that no digit is right."


def draw_fit_traces(axes: Any, run: Measurements) -> str | None:
    traced_results = [
        result
        for result in run.results
        if result.case.operation in SINGLE_FITS and any(entry.trace for entry in result.entries)
    ]
    if not traced_results:
        return None
    result = max(
        traced_results,
        key=lambda result: (
            result.case.operation == "fit",
            sum(len(entry.trace) for entry in result.entries),
        ),
    )
    _draw_lines(
        axes,
        {
            entry.name: [(seconds, max(gap, 1e-12)) for seconds, gap in entry.trace]
            for entry in result.entries
            if entry.trace
        },
    )
    axes.axhline(1e-6, color="#333", lw=0.8)
    _set_log_axis(axes.xaxis, _format_tick_duration)
    _set_log_axis(axes.yaxis, lambda value: f"{value:.0e}")
    axes.set_ylabel("above the optimum, relative")
    return (
        f"{format_title(result)}. Each point is a fit, stopped early or late. The line is the goal."
    )


def render_chart(chart: Chart, run: Measurements) -> tuple[str, str] | None:
    """Return the SVG element and the caption of `chart`, or None if `run` has no data for it."""
    matplotlib = require_matplotlib()
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8.6, 3.6), layout="constrained")
        caption = chart(figure.subplots(), run)
        if caption is None:
            return None
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = text.getvalue()
    return svg[svg.index("<svg") :], caption
