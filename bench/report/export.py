"""Exporting tables as CSV and Markdown. Both formats escape the names that users supply."""

import csv
import io
import re
import statistics
from typing import Any

from ..results import Entry, Measurements, Result
from .table import Table


def _get_interval_fields(result: Result, entry: Entry) -> dict[str, float | None]:
    """Return the confidence interval of `vs_best_rival`, which needs paired samples."""
    rival = result.best_rival
    if not (result.is_paired and rival and entry.samples):
        return {"vs_best_rival_lower": None, "vs_best_rival_upper": None}
    speedup = result.estimate_speedup(entry, rival)
    return {"vs_best_rival_lower": speedup.lower_bound, "vs_best_rival_upper": speedup.upper_bound}


def create_records(run: Measurements) -> list[dict[str, Any]]:
    return [
        {
            "table": table_name,
            "operation": result.case.operation,
            "data": result.case.label,
            "contestant": entry.label,
            "kind": entry.kind,
            "status": entry.status,
            "threads": entry.threads,
            "seconds": entry.seconds if entry.samples else None,
            "spread": entry.spread if entry.samples else None,
            "vs_best_rival": result.compute_speedup(entry) if entry.samples else None,
            "idle_seconds": statistics.median(entry.idle_samples) if entry.idle_samples else None,
            "error": entry.error,
            "conversion_seconds": entry.conversion_seconds,
            "memory_bytes": entry.memory,
            "unstable": result.is_unstable,
            "note": entry.note,
            **_get_interval_fields(result, entry),
        }
        for table_name, results in (("ladder", run.ladder), ("cases", run.results))
        for result in results
        for entry in result.entries
    ]


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
    return f"'{value}" if is_formula else value


def as_csv(records: list[dict[str, Any]]) -> str:
    """Return `records` as CSV, with the keys of the first as the header."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if records:
        writer.writerow(records[0].keys())
    writer.writerows(map(_escape_formula, record.values()) for record in records)
    return text.getvalue()


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def format_markdown_rows(rows: list[list[str]]) -> str:
    """Return a Markdown table whose headings are `rows[0]`. The cells must already be escaped."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_markdown(tables: list[Table]) -> str:
    return "\n".join(
        f"**{escape_markdown(table.title)}**\n\n"
        + format_markdown_rows(
            [list(map(escape_markdown, row)) for row in (table.headings, *table.rows)]
        )
        + "\n"
        for table in tables
    )
