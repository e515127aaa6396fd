"""The tables and summary sentences of a run, independent of the output format."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..cases import ESTIMATORS, OPERATIONS
from ..results import MAX_UNCERTAINTY, Entry, Measurements, Result

LEGEND = (
    "time: the median call. spread: half the interquartile range. vs rival: above 1× is faster "
    "than the best rival, from samples that alternate with its own; a tie is inside the noise. "
    "error: relative, against extended "
    "precision; for a fit, above the optimum. memory: beyond the input. reads: the time in "
    "measured reads of the input, so about 1 is the limit (given above 1 MB). idle: a fit's time "
    "when it starts with the threads asleep."
)
LADDER_LEGEND = "gain: over the rung before. error: relative, against extended precision."


@dataclass
class Table:
    """A table of text. Each row's first cell is its name, and its last cell is a note."""

    title: str
    headings: list[str]
    rows: list[list[str]] = field(default_factory=list)
    styles: list[str] = field(default_factory=list)  # Each row has a CSS class for the HTML page.

    def add_row(self, cells: list[str], note: str, style: str = "") -> None:
        self.rows.append([*cells, *[""] * (len(self.headings) - len(cells) - 1), note])
        self.styles.append(style)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def format_duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{format_number(seconds / size)} {unit}"
    return f"{format_number(seconds * 1e9)} ns"


def format_ratio(ratio: float | None) -> str:
    if ratio is None:
        return ""
    if ratio >= 10:
        return f"{ratio:,.0f}×"
    return f"{ratio:.1f}×" if ratio >= 1 else f"{ratio:.2g}×"


def format_bytes(byte_count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            decimals = 1 if byte_count < 10 * scale else 0
            return f"{byte_count / scale:.{decimals}f} {unit}"
    return f"{byte_count:.0f} B"


def format_verdict(result: Result, entry: Entry) -> str:
    rival = result.best_rival
    if rival is None:
        return ""
    if entry is rival:
        return "best"
    if result.is_unstable:
        return format_ratio(result.compute_speedup(entry)) + "?"
    return "tie" if result.is_tie(entry, rival) else format_ratio(result.compute_speedup(entry))


def format_title(result: Result) -> str:
    return f"{result.case.operation}, {result.case.label}"


def format_machine(machine: dict[str, Any]) -> str:
    threads = f"{machine['threads']} {'threads' if machine['threads'] > 1 else 'thread'}"
    return f"{machine['cpu']}, {machine['system']}, {machine['instruction_set']}, {threads}"


def format_versions(machine: dict[str, Any]) -> str:
    return ", ".join(f"{package} {version}" for package, version in machine["versions"].items())


def format_conditions(machine: dict[str, Any]) -> list[str]:
    """Return lines on the BLAS, the settings and the load, which a run of format 1 lacks."""
    if "blas" not in machine:
        return []
    settings = ", ".join(f"{name}={value}" for name, value in machine["settings"].items())
    return [
        f"BLAS: {'; '.join(machine['blas']) or 'unknown'}.",
        f"Settings: {settings or 'none'}. Load at the start: {machine['load']}.",
    ]


def _format_timing(entry: Entry) -> list[str]:
    return [entry.label, format_duration(entry.seconds), f"±{entry.spread:.0%}"]


def _format_error(entry: Entry) -> str:
    return f"{entry.error:.0e}" if entry.error else "0"


def _add_unranked(table: Table, entry: Entry) -> None:
    if entry.status == "wrong":
        reason = "see below" if entry.kind == "user" else entry.note
        table.add_row([entry.label], f"wrong, not ranked: {reason}", "wrong")
    else:
        table.add_row([entry.label], f"skipped: {entry.note}", "skipped")


def _format_heading(result: Result) -> str:
    title = format_title(result)
    return f"{title} (unstable)" if result.is_unstable else title


def create_result_table(result: Result) -> Table:
    timed = result.get_timed_entries()
    is_fit = any(entry.idle_samples for entry in result.entries)
    headings = [
        "",
        "time",
        "spread",
        "vs rival",
        "error",
        "memory",
        "idle" if is_fit else "reads",
        "",
    ]
    table = Table(_format_heading(result), headings)
    for entry in timed:
        notes = ["wrong in the tails" if entry.status == "flagged" else entry.note]
        if entry.kind == "rival" and entry.threads == 1:
            notes.append("1 thread")
        if entry is not timed[0] and result.is_tie(entry, timed[0]) and not result.is_unstable:
            notes.append(f"ties with {timed[0].label}")
        if entry.idle_samples:
            last_cell = format_duration(statistics.median(entry.idle_samples))
        else:
            read_multiple = result.compute_read_multiple(entry)
            last_cell = f"{read_multiple:.1f}" if read_multiple else ""
        memory = "" if entry.memory is None else format_bytes(entry.memory)
        cells = [
            *_format_timing(entry),
            format_verdict(result, entry),
            _format_error(entry),
            memory,
            last_cell,
        ]
        table.add_row(cells, "; ".join(filter(None, notes)), entry.kind)
    if result.pack_seconds:
        calls = (
            f"{result.packing_cost_in_calls:.1f} of the best rival's calls"
            if result.packing_cost_in_calls
            else ""
        )
        table.add_row(["lk.pack, once", format_duration(result.pack_seconds)], calls, "skipped")
    for entry in timed:
        if entry.conversion_seconds:
            cells = ["conversion, once", format_duration(entry.conversion_seconds)]
            table.add_row(cells, f"for {entry.label}", "skipped")
    for entry in result.entries:
        if not entry.samples:
            _add_unranked(table, entry)
    return table


def create_ladder_table(result: Result) -> Table:
    table = Table(_format_heading(result), ["", "time", "spread", "gain", "error", ""])
    previous = None
    for entry in result.entries:
        if not entry.samples:
            _add_unranked(table, entry)
            continue
        gain = (
            "" if previous is None else format_ratio(result.estimate_speedup(entry, previous).value)
        )
        table.add_row([*_format_timing(entry), gain, _format_error(entry)], entry.note, entry.kind)
        previous = entry
    return table


def create_tables(run: Measurements) -> list[Table]:
    return [*map(create_ladder_table, run.ladder), *map(create_result_table, run.results)]


def collect_speedups(run: Measurements, operation: str, from_idle: bool = False) -> list[float]:
    """Return our speedup over the best rival in each stable case of `operation`."""
    speedups = (
        result.idle_speedup if from_idle else result.compute_speedup(result.ours)
        for result in run.results
        if result.case.operation == operation and not result.is_unstable
    )
    return list(filter(None, speedups))


def _format_speedup_summary(operation: str, ratios: list[float], idle_ratios: list[float]) -> str:
    speedup = format_ratio(statistics.geometric_mean(ratios))
    line = f"{operation}: logit-kernels runs at {speedup} the best rival's speed"
    if len(ratios) > 1:
        span = f"from {format_ratio(min(ratios))} to {format_ratio(max(ratios))}"
        line += f" (geometric mean of {len(ratios)} cases, {span})"
    if idle_ratios:
        line += f", and {format_ratio(statistics.geometric_mean(idle_ratios))} from idle"
    return line + "."


def _format_ranks(result: Result) -> Iterator[str]:
    timed = result.get_timed_entries()
    for rank, entry in enumerate(timed, 1):
        if entry.kind == "user":
            line = f"Your {entry.name} ranked {rank} of {len(timed)} in {_format_heading(result)}"
            if rank > 1:
                speedup = result.estimate_speedup(entry, timed[0]).value
                line += f", at {format_ratio(speedup)} the speed of {timed[0].label}"
            yield line + "."


def summarise_run(run: Measurements) -> list[str]:
    """Return sentences on our speedups, the cases where a rival is faster, and the user's ranks."""
    lines = []
    for result in run.ladder:
        timed = result.get_timed_entries()
        fastest, slowest = timed[0], timed[-1]
        speedup = format_ratio(result.estimate_speedup(fastest, slowest).value)
        lines.append(
            f"{_format_heading(result)}: {fastest.label} is {speedup} as fast as {slowest.label}."
        )
    for operation in OPERATIONS:
        if ratios := collect_speedups(run, operation):
            lines.append(
                _format_speedup_summary(
                    operation, ratios, collect_speedups(run, operation, from_idle=True)
                )
            )
    for result in run.results:
        ours = result.ours
        rival = result.best_rival
        is_slower = ours and rival and result.estimate_speedup(ours, rival).value < 1
        if ours and rival and is_slower and format_verdict(result, ours) != "tie":
            lines.append(
                f"Lost: {format_title(result)}, at {format_verdict(result, ours)} {rival.name}."
            )
    if unstable := "; ".join(format_title(result) for result in run.results if result.is_unstable):
        lines.append(f"Unstable, with noise over {MAX_UNCERTAINTY:.0%}, so in no mean: {unstable}.")
    if run.absent:
        lines.append(f"Rivals that were not installed: {', '.join(run.absent)}.")
    return lines + [
        line for result in (*run.ladder, *run.results) for line in _format_ranks(result)
    ]


def _format_durations(seconds: dict[str, float]) -> str:
    return "; ".join(f"{name} {format_duration(value)}" for name, value in seconds.items())


def format_remarks(run: Measurements) -> list[str]:
    """Return lines on the start-up times, which the tables exclude, and on kernels' faults."""
    first_calls: dict[str, float] = {}
    tail_faults = []
    for result in run.results:
        for entry in result.get_timed_entries():
            if entry.first_call and result.case.operation not in ESTIMATORS:
                first_calls.setdefault(entry.label, entry.first_call)
            if entry.status == "flagged" and entry.kind == "user":
                tail_faults.append(
                    f"{entry.name} is wrong in the tails as {result.case.operation}: {entry.note}"
                )
    lines = [
        f"{heading}: {_format_durations(seconds)}."
        for heading, seconds in (
            ("New process", run.startup),
            ("First call, with import and JIT", first_calls),
        )
        if seconds
    ]
    return [*lines, *dict.fromkeys(tail_faults), *run.faults]
