"""Tables and sentences for a terminal."""

import textwrap

from ..results import Measurements
from . import table
from .table import Table

WIDTH = 80
MAX_NAME_WIDTH = 24  # A longer name is printed on a separate line.


def wrap_paragraphs(lines: list[str], indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(WIDTH, indent, indent + "  ", break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, lines))


def format_table(text_table: Table) -> str:
    """Return `text_table` in aligned columns. A note that does not fit goes below its row."""
    rows = [text_table.headings, *text_table.rows] if any(text_table.headings) else text_table.rows
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    name_width = max((len(row[0]) for row in rows if len(row[0]) <= MAX_NAME_WIDTH), default=0)
    lines = [wrap_paragraphs([text_table.title])]
    for name, *cells, note in rows:
        if len(name) > name_width:
            lines.append(wrap_paragraphs([name], "  "))
            name = ""
        line = f"  {name.ljust(name_width)}"
        if any(cells):
            line += "".join(
                f"  {cell.rjust(width)}" for cell, width in zip(cells, widths[1:], strict=False)
            )
        if len(line) + 2 + len(note) <= WIDTH:
            lines.append(f"{line}  {note}".rstrip())
        else:
            lines += filter(None, [line.rstrip(), wrap_paragraphs([note], " " * 6)])
    return "\n".join(lines) + "\n"


def format_header(run: Measurements) -> str:
    lines = [table.format_machine(run.machine), table.format_versions(run.machine)]
    return wrap_paragraphs(lines + table.format_conditions(run.machine)) + "\n"


def format_footer(run: Measurements) -> str:
    legends = []
    if run.ladder:
        legends.append(table.LADDER_LEGEND)
    if run.results:
        legends.append(table.LEGEND)
    sentences = [*run.remarks, *table.summarise_run(run), *table.format_remarks(run)]
    return f"{textwrap.fill(' '.join(legends), WIDTH)}\n\n{wrap_paragraphs(sentences)}"


def as_text(run: Measurements) -> str:
    return "\n".join(
        [format_header(run), *map(format_table, table.create_tables(run)), format_footer(run)]
    )
