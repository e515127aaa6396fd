"""A run as HTML: a fragment for a notebook, or one self-contained page."""

import re
import statistics
from html import escape
from importlib.resources import files

from ..cases import OPERATIONS
from ..results import Measurements
from . import charts, table
from .table import Table

TITLE_PREFIX = "Logistic regression on a CPU: logit-kernels"
SECTIONS = {
    "Everyone, on one case": charts.draw_implementations,
    "Against the best rival": charts.draw_speedups,
    "Time against size": charts.draw_sizes,
    "Distance from the limit": charts.draw_read_limit,
    "Thread scaling": charts.draw_thread_scaling,
    "Error across z": charts.draw_tail_errors,
    "Objective against time": charts.draw_fit_traces,
}
RUNG_SOURCE_FILES = {
    "Python loops, and with @njit(fastmath=True) the Numba loop": "loops.py",
    "NumPy": "arrays.py",
    "Cython loop": "typed_loops.pyx",
}
MAX_EXPANDED_CASES = 8  # With more cases, the tables start collapsed.


def _render_table(text_table: Table) -> str:
    lines = [
        "<tr>" + "".join(f"<th>{escape(heading)}</th>" for heading in text_table.headings) + "</tr>"
    ]
    for cells, style in zip(text_table.rows, text_table.styles, strict=True):
        row = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        lines.append(f'<tr class="{escape(style)}">{row}</tr>')
    return f"<table><caption>{escape(text_table.title)}</caption>{''.join(lines)}</table>"


def _render_paragraphs(lines: list[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines)


def _render_details(summary: str, body: str, is_open: bool = False) -> str:
    attribute = " open" if is_open else ""
    return f"<details{attribute}><summary>{escape(summary)}</summary>{body}</details>"


def render_fragment(run: Measurements) -> str:
    footer = [table.LEGEND, *run.remarks, *table.summarise_run(run), *table.format_remarks(run)]
    header = [table.format_machine(run.machine), *table.format_conditions(run.machine)]
    return (
        _render_paragraphs(header)
        + "".join(map(_render_table, table.create_tables(run)))
        + _render_paragraphs(footer)
    )


def _render_figure(chart: charts.Chart, run: Measurements) -> str:
    rendered = charts.render_chart(chart, run)
    if rendered is None:
        return ""
    svg, caption = rendered
    return f"<figure><figcaption>{escape(caption)}</figcaption>{svg}</figure>"


def _read_source(name: str, operations: set[str]) -> str:
    """Return the source of the functions for `operations` in the rival file `name`."""
    text = files(__package__.rpartition(".")[0]).joinpath("rivals", name).read_text("utf-8")
    functions = re.findall(
        r"^(c?def [^(]*?(\w+)\(.*?)\n+(?=^\S|\Z)", text, re.DOTALL | re.MULTILINE
    )
    return "\n\n".join(
        code for code, function_name in functions if function_name in operations | {"dot"}
    )


def _render_ladder(run: Measurements) -> str:
    operations = {result.case.operation for result in run.ladder}
    first_table, *other_tables = (
        _render_table(table.create_ladder_table(result)) for result in reversed(run.ladder)
    )
    parts = [
        _render_figure(charts.draw_ladder, run),
        first_table,
        f'<p class="quiet">{escape(table.LADDER_LEGEND)}</p>',
    ]
    if other_tables:
        parts.append(_render_details("The other operations and sizes", "".join(other_tables)))
    for rung, name in RUNG_SOURCE_FILES.items():
        parts.append(
            _render_details(
                f"Source: {rung}", f"<pre>{escape(_read_source(name, operations))}</pre>"
            )
        )
    return f'<h2>From loops to Cython</h2><div class="ladder">{"".join(parts)}</div>'


def format_headline(run: Measurements) -> str:
    operation = max(OPERATIONS, key=lambda name: len(table.collect_speedups(run, name)))
    if not (ratios := table.collect_speedups(run, operation)):
        return f"{TITLE_PREFIX} and the code that it replaces"
    speedup = table.format_ratio(statistics.geometric_mean(ratios))
    return f"{TITLE_PREFIX} runs {operation} at {speedup} the best rival's speed"


def render_page(run: Measurements) -> str:
    subtitle = f"{table.format_machine(run.machine)}, {run.machine['date']}"
    body = [f"<h1>{escape(format_headline(run))}</h1>", f'<p class="quiet">{escape(subtitle)}</p>']
    body += [f'<p class="wrong">{escape(fault)}</p>' for fault in run.faults]
    if run.ladder:
        body.append(_render_ladder(run))
    sentences = "".join(
        f"<li>{escape(line)}</li>" for line in run.remarks + table.summarise_run(run)
    )
    body.append(f'<h2>Summary</h2><ul class="summary">{sentences}</ul>')
    for heading, chart in SECTIONS.items():
        if figure := _render_figure(chart, run):
            body.append(f"<h2>{heading}</h2>{figure}")
    if run.results:
        body.append(f'<h2>Every case</h2><p class="quiet">{escape(table.LEGEND)}</p>')
    for operation in OPERATIONS:
        if tables := [
            _render_table(table.create_result_table(result))
            for result in run.results
            if result.case.operation == operation
        ]:
            is_open = len(run.results) <= MAX_EXPANDED_CASES
            body.append(_render_details(f"{operation} ({len(tables)})", "".join(tables), is_open))
    notes = [
        *table.format_conditions(run.machine),
        *table.format_remarks(run),
        table.format_versions(run.machine),
    ]
    body.append(
        f'<h2>Conditions and versions</h2><div class="quiet">{_render_paragraphs(notes)}</div>'
    )
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(format_headline(run))}</title><style>{style}</style>"
        f"<main>{''.join(body)}</main></html>\n"
    )
