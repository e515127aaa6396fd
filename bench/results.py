"""A run's measurements, the statistics derived from them, and their saved format."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from ._migrations import migrate_run
from .cases import Case
from .data import BenchError
from .ratios import Ratio, estimate_ratio

FORMAT_VERSION = 3
MAX_UNCERTAINTY = 0.12  # A case is unstable if a ratio in its verdict is less certain than this.
MIN_DIFFERENCE = 0.03  # Two processes that run the same code can differ by this much.
MIN_READ_BYTES = 1_000_000  # Reading a smaller input mostly measures the overhead of a call.


@dataclass
class Entry:
    """The measurements of one implementation in one case.

    The field names are part of the saved format.
    """

    name: str
    kind: str  # The kind is "ours", "rival" or "user".
    # The other statuses are "flagged" (ranked, but wrong in the tails), "wrong", "skipped" and
    # "absent".
    status: str = "ranked"
    note: str = ""
    samples: list[float] = field(default_factory=list)  # Each sample is the seconds of one call.
    error: float | None = None
    memory: int | None = None
    first_call: float | None = None  # These seconds include imports and compilation.
    # Each item is the (seconds, gap) of one trial fit.
    trace: list[tuple[float, float]] = field(default_factory=list)
    threads: int | None = None  # This is the thread limit, if there was one.
    # These are the seconds of single fits that start with the threads asleep.
    idle_samples: list[float] = field(default_factory=list)
    conversion_seconds: float | None = None  # This is the time to make a rival's copy of X.

    @property
    def label(self) -> str:
        if self.kind != "ours" or self.name.startswith("lk "):
            return self.name
        return "logit-kernels" if self.name == "auto" else f"lk {self.name}"

    def mark_wrong(self, fault: str) -> None:
        self.status = "wrong"
        self.note = fault
        self.samples = []

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the interquartile range, relative to the median."""
        low, high = np.percentile(self.samples, [25, 75])
        return float(high - low) / 2 / self.seconds


@dataclass
class Result:
    """The measurements of every implementation in one case."""

    case: Case
    entries: list[Entry]
    input_bytes: int = 0
    read_seconds: float | None = None
    control_seconds: float | None = None  # This is the time of a fixed workload.
    pack_seconds: float | None = None
    is_paired: bool = False  # Samples with the same index are from one round, as of format 3.

    def get_timed_entries(self, *kinds: str) -> list[Entry]:
        """Return the timed entries of `kinds`, or of every kind, with the fastest first."""
        timed = [
            entry for entry in self.entries if entry.samples and (not kinds or entry.kind in kinds)
        ]
        return sorted(timed, key=lambda entry: entry.seconds)

    def find_entry(self, *names: str) -> Entry | None:
        return next((entry for entry in self.get_timed_entries() if entry.name in names), None)

    @property
    def best_rival(self) -> Entry | None:
        return next(iter(self.get_timed_entries("rival")), None)

    @property
    def ours(self) -> Entry | None:
        """The entry of the default backend, or else of our fastest backend that ran."""
        return self.find_entry("cython", "auto", "lk cython, all threads") or next(
            iter(self.get_timed_entries("ours")), None
        )

    def estimate_speedup(self, entry: Entry, other: Entry) -> Ratio:
        """Return the time of `other` over that of `entry`."""
        if not self.is_paired:
            return Ratio(other.seconds / entry.seconds, entry.spread + other.spread)
        pair_count = min(len(entry.samples), len(other.samples))
        if pair_count == 1:  # A slow rival's only sample is compared with each of the other's.
            return estimate_ratio(np.divide(other.samples, entry.samples))
        return estimate_ratio(np.divide(other.samples[:pair_count], entry.samples[:pair_count]))

    def is_tie(self, entry: Entry, other: Entry) -> bool:
        speedup = self.estimate_speedup(entry, other)
        tolerance = min(max(MIN_DIFFERENCE, speedup.uncertainty), 2 * MAX_UNCERTAINTY)
        return abs(math.log(speedup.value)) <= math.log1p(tolerance)

    @property
    def uncertainty(self) -> float:
        """The largest among the speedups of our default and the user's kernels.

        For samples that are not paired, it is the largest spread behind those speedups.
        """
        entries = [entry for entry in (self.ours, *self.get_timed_entries("user")) if entry]
        rival = self.best_rival
        if not self.is_paired:
            return max((entry.spread for entry in (*entries, rival) if entry), default=0.0)
        reference = rival or self.ours
        uncertainties = (
            self.estimate_speedup(entry, reference).uncertainty
            for entry in entries
            if reference and entry is not reference
        )
        return max(uncertainties, default=0.0)

    @property
    def is_unstable(self) -> bool:
        return self.uncertainty > MAX_UNCERTAINTY

    @property
    def idle_speedup(self) -> float | None:
        rivals = [
            statistics.median(entry.idle_samples)
            for entry in self.get_timed_entries("rival")
            if entry.idle_samples
        ]
        if not (rivals and self.ours and self.ours.idle_samples):
            return None
        return min(rivals) / statistics.median(self.ours.idle_samples)

    @property
    def packing_cost_in_calls(self) -> float | None:
        """The cost of packing, in calls of the best rival."""
        rival = self.best_rival
        return self.pack_seconds / rival.seconds if rival and self.pack_seconds else None

    def compute_speedup(self, entry: Entry | None) -> float | None:
        rival = self.best_rival
        return self.estimate_speedup(entry, rival).value if rival and entry else None

    def compute_read_multiple(self, entry: Entry | None) -> float | None:
        """Return the time of `entry` as a multiple of the time to read the input once."""
        return entry.seconds / self.read_seconds if entry and self.read_seconds else None


@dataclass
class Measurements:
    """All the data of a run. `Run` documents the fields, and adds the reports."""

    machine: dict[str, Any]
    results: list[Result] = field(default_factory=list)
    startup: dict[str, float] = field(default_factory=dict)
    studies: dict[str, Any] = field(default_factory=dict)
    ladder: list[Result] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # These are notes on the input data.

    @property
    def absent(self) -> list[str]:
        """The names of the rivals that were not installed."""
        entries = (entry for result in (*self.ladder, *self.results) for entry in result.entries)
        return list(
            dict.fromkeys(entry.name for entry in entries if entry.note.startswith("not installed"))
        )

    @property
    def faults(self) -> list[str]:
        """The reason why each wrong backend or user's kernel was not ranked.

        Returns
        -------
        list of str
            One message for each distinct fault. The list is empty if there were none.

        Examples
        --------
        >>> import numpy as np
        >>> from logit_bench import compare
        >>> kernels = {"score": lambda X, w: X @ w}
        >>> run = compare(np.eye(4), [0, 1, 0, 1], kernels=kernels, backends="numpy")
        >>> run.faults[0].partition(":")[0]
        '<lambda> is wrong as score'
        """
        messages = (
            f"{entry.name} is wrong as {result.case.operation}: {entry.note}"
            for result in (*self.ladder, *self.results)
            for entry in result.entries
            if entry.status == "wrong" and entry.kind != "rival"
        )
        return list(dict.fromkeys(messages))

    def save(self, path: str | Path) -> None:
        """Write every sample and the machine's description to a JSON file.

        Parameters
        ----------
        path : str or pathlib.Path
            The file to write. An existing file is replaced.

        Raises
        ------
        OSError
            If `path` cannot be written.

        Examples
        --------
        >>> import json, pathlib, tempfile
        >>> from logit_bench import Run
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "run.json")
        ...     Run({"cpu": "example"}).save(path)
        ...     print(json.loads(path.read_text())["format"])
        3
        """
        text = json.dumps({"format": FORMAT_VERSION, **asdict(self)}, allow_nan=False)
        Path(path).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a run that `Run.save` or ``logit-bench --json`` wrote.

        Parameters
        ----------
        path : str or pathlib.Path
            A JSON file of format 1, 2 or 3.

        Returns
        -------
        Run
            The saved run. Formats 1 and 2 have no paired samples, so their spreads replace the
            confidence intervals.

        Raises
        ------
        ValueError
            If `path` cannot be read, is not a saved run, or has an unknown format.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> from logit_bench import Run
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "run.json")
        ...     Run({"cpu": "example"}).save(path)
        ...     print(Run.load(path).machine)
        {'cpu': 'example'}
        """
        try:
            saved = json.loads(Path(path).read_bytes())
            if (version := saved.pop("format")) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"its format is {version}, and this version reads 1 to {FORMAT_VERSION}"
                )
            migrate_run(saved, version)
            for part in ("results", "ladder"):
                saved[part] = list(map(_load_result, saved.get(part, ())))
            return cls(**saved)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BenchError(f"cannot read {path} as a saved run: {error}") from None


def _load_result(saved: dict[str, Any]) -> Result:
    case = Case(**saved.pop("case"))
    entries = [Entry(**entry) for entry in saved.pop("entries")]
    return Result(case, entries, **saved)
