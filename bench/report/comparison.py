"""Finding and reporting the changes between two saved runs."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data import BenchError
from ..results import MAX_UNCERTAINTY, MIN_DIFFERENCE, Entry, Measurements, Result
from .table import Table, format_duration, format_title

SIGNIFICANCE_LEVEL = 0.01  # This is for the Mann-Whitney test.
REGRESSION_FACTOR = 1.10  # A larger slowdown gives the exit status 1.
MIN_REPORTED_DRIFT = 0.05  # A larger change of the machine's speed gets a note.
MIN_SAMPLE_COUNT = 5  # With fewer samples on each side, the test cannot reach SIGNIFICANCE_LEVEL.


@dataclass
class Change:
    """The two entries of a backend or a user's kernel in a case that both runs have."""

    case: str
    before: Entry
    after: Entry
    # These are the smallest and the largest ratio of the fixed workloads' times, and 1.
    drift: tuple[float, float]
    scatter: float  # Unchanged code differs between the two runs by up to this factor.

    @property
    def ratio(self) -> float:
        return self.after.seconds / self.before.seconds

    @property
    def p_value(self) -> float:
        from scipy.stats import mannwhitneyu

        return float(mannwhitneyu(self.before.samples, self.after.samples).pvalue)

    def _classify_change(self, factor: float) -> str:
        """Return "slower" or "faster" for a change beyond `factor`, or else "unchanged".

        Noise only adds time, so the fastest samples must agree with the medians.
        """
        ratios = self.ratio, min(self.after.samples) / min(self.before.samples)
        if not self.p_value < SIGNIFICANCE_LEVEL:
            return "unchanged"
        min_drift, max_drift = self.drift
        if min(ratios) > max(factor * max_drift, self.scatter):
            return "slower"
        if max(ratios) < min(min_drift / factor, 1 / self.scatter):
            return "faster"
        return "unchanged"

    @property
    def verdict(self) -> str:
        noise = max(MIN_DIFFERENCE, self.before.spread + self.after.spread)
        return self._classify_change(1 + noise)

    @property
    def is_regression(self) -> bool:
        return self.verdict == "slower" and self._classify_change(REGRESSION_FACTOR) == "slower"

    @property
    def note(self) -> str:
        notes = []
        if self.is_regression:
            notes.append("over 10%")
        if max(self.before.spread, self.after.spread) > MAX_UNCERTAINTY:
            notes.append("unstable")
        drift = max(self.drift) if self.ratio > 1 else min(self.drift)
        if abs(drift - 1) > MIN_REPORTED_DRIFT:
            notes.append(f"the machine: {drift - 1:+.0%}")
        if REGRESSION_FACTOR < self.ratio <= self.scatter:
            notes.append("within the rivals' scatter")
        if min(len(self.before.samples), len(self.after.samples)) < MIN_SAMPLE_COUNT:
            notes.append("too few samples")
        return "; ".join(notes)

    def to_record(self) -> dict[str, Any]:
        return {
            "case": self.case,
            "contestant": self.after.label,
            "a_seconds": self.before.seconds,
            "b_seconds": self.after.seconds,
            "ratio": self.ratio,
            "p_value": self.p_value,
            "verdict": self.verdict,
            "note": self.note,
        }


def _compute_drift(before: Result, after: Result) -> tuple[float, float]:
    pairs = (
        (before.control_seconds, after.control_seconds),
        (before.read_seconds, after.read_seconds),
    )
    ratios = [1.0, *(new / old for old, new in pairs if old and new)]
    return min(ratios), max(ratios)


def _compute_scatter(pairs: list[tuple[Result, Result]]) -> float:
    """Return the factor that bounds 95% of the rivals' changes, relative to their median change.

    The rivals' code is the same in both runs, so this measures the noise.
    """
    log_ratios = np.log(
        [
            min(new.samples) / min(old.samples)
            for before, after in pairs
            for new in after.get_timed_entries("rival")
            if (old := before.find_entry(new.name))
        ]
        or [1]
    )
    return float(
        np.exp(np.percentile(np.abs(log_ratios - np.median(log_ratios)), 95, method="higher"))
    )


def _flatten_machine(run: Measurements) -> dict[str, Any]:
    """Return the machine's description with the versions and settings as top-level keys."""
    description = dict(run.machine)
    versions = description.pop("versions", {})
    settings = description.pop("settings", {})
    return description | versions | settings


def find_changes(before: Measurements, after: Measurements) -> list[Change]:
    """Return a Change for each backend and user's kernel that both runs timed in the same case.

    On the same machine, a change must exceed the drift of the fixed workloads and the rivals'
    scatter.
    """
    is_same_machine = all(
        before.machine.get(key) == after.machine.get(key) for key in ("cpu", "cores", "threads")
    )
    pairs = [
        (old, new)
        for old_results, new_results in (
            (before.ladder, after.ladder),
            (before.results, after.results),
        )
        for new in new_results
        for old in old_results
        if old.case.id == new.case.id
    ]
    changes = []
    scatter = _compute_scatter(pairs) if is_same_machine else 1.0
    for old, new in pairs:
        drift = _compute_drift(old, new) if is_same_machine else (1.0, 1.0)
        for entry in new.get_timed_entries("ours", "user"):
            if other := old.find_entry(entry.name):
                changes.append(Change(format_title(new), other, entry, drift, scatter))
    if not changes:
        raise BenchError("the two runs have no timed case in common.")
    return changes


def create_machine_table(before: Measurements, after: Measurements) -> Table:
    def format_value(value: object) -> str:
        if isinstance(value, list):
            return "; ".join(value)
        return "none" if value is None else str(value)

    table = Table("What differs between A and B", ["", ""])
    old = _flatten_machine(before)
    new = _flatten_machine(after)
    for name in old | new:
        if old.get(name) != new.get(name):
            table.add_row([name], f"{format_value(old.get(name))} → {format_value(new.get(name))}")
    if not table.rows:
        table.add_row(["nothing"], "")
    return table


def create_change_table(changes: list[Change]) -> Table:
    table = Table("B against A", ["", "A", "B", "time", "p", "", ""])
    current_case = None
    for change in changes:
        if change.case != current_case:
            current_case = change.case
            table.add_row([current_case], "")
        times = format_duration(change.before.seconds), format_duration(change.after.seconds)
        cells = [
            f"  {change.after.label}",
            *times,
            f"{change.ratio - 1:+.0%}",
            f"{change.p_value:.0e}",
        ]
        table.add_row([*cells, change.verdict], change.note)
    return table


def summarise_changes(changes: list[Change]) -> list[str]:
    counts = Counter(change.verdict for change in changes)
    lines = [
        ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("faster", "slower", "unchanged"))
        + "."
    ]
    return lines + [
        f"Slower by {change.ratio - 1:.0%}: {change.after.label} in {change.case}."
        for change in changes
        if change.is_regression
    ]
