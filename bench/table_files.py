"""Loading a CSV, TSV or Parquet file into a DuckDB table, without DuckDB's auto-detection."""

import bz2
import csv
import glob
import gzip
import json
import lzma
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from .arrow_schema import read_ticks_per_second
from .data import BenchError

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DELIMITERS = "\t;|,"  # The comma is last, because it also occurs inside names and numbers.
EMPTY_LINE = re.compile(r"[\s;|,]*")
NUMBERED_COLUMN = re.compile(r"column(\d+)")
NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Table:
    """A loaded file. Its rows are in the table `records`, whose columns are c0, c1 and so on."""

    names: list[str]
    target_index: int
    row_label_indices: list[int]
    delimiter: str | None  # It is None for Parquet.
    unnamed_indices: list[int]  # These columns have an empty field in the first record.


def format_names(names: list[str]) -> str:
    """Return the names as one line, abbreviated if there are more than 40."""
    return ", ".join(names if len(names) <= 40 else [*names[:30], "…", *names[-3:]])


def open_text(path: Path, errors: str) -> TextIO:
    """Open a UTF-8 file that may be compressed, with any line endings and byte-order mark."""
    return OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", errors=errors)


def _find_target(names: list[str], target: str | None, advice: str = "") -> int:
    if target is None or target not in names:
        problem = (
            "name the labels' column with --target" if target is None else f"no column {target!r}"
        )
        raise BenchError(f"{problem}. Its columns are {format_names(names)}.{advice}")
    if names.count(target) > 1:
        raise BenchError(f"{names.count(target)} columns are named {target!r}. Rename the others.")
    return names.index(target)


def _write_plain_copy(path: Path, copy_path: Path) -> None:
    """Write uncompressed text with LF line endings, and with the same line numbers."""
    with open_text(path, "surrogateescape") as source, copy_path.open("wb") as copy:
        for line_number, line in enumerate(source, 1):
            try:
                copy.write(b"\n" if EMPTY_LINE.fullmatch(line) else line.encode())
            except UnicodeEncodeError:
                raise BenchError(
                    f"line {line_number} is not UTF-8 text. Save the file as CSV UTF-8."
                ) from None


def _read_first_record(path: Path, delimiter: str) -> tuple[int, list[str]]:
    """Return the line number and the fields of the first record that is not empty."""
    with path.open(encoding="utf-8") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        for fields in filter(None, reader):
            return reader.line_num, [field.strip() for field in fields]
    raise BenchError("the file is empty.")


def _choose_delimiter(path: Path, target: str | None) -> str:
    """Return the delimiter that makes `target` a field of the first record, or that splits it."""
    records = {delimiter: _read_first_record(path, delimiter)[1] for delimiter in DELIMITERS}
    return max(records, key=lambda key: (target in records[key], len(records[key]) > 1))


def _describe_csv_error(error: Exception, first_line_number: int) -> str:
    """Return DuckDB's line and cause without its advice, which names DuckDB's own options."""
    message = str(error).partition("Possible ")[0].strip()
    if not (line := re.search(r"CSV Error on Line: (\d+)", message)):
        return message.splitlines()[0]
    if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
        comparison = "fewer" if int(counts[2]) < int(counts[1]) else "more"
        return (
            f"line {line[1]} has {comparison} fields than the {counts[1]} of line "
            f"{first_line_number}."
        )
    return f"line {line[1]}: {message.splitlines()[-1]}"


def _parse_header(
    fields: list[str], line_number: int, target: str | None, delimiter: str
) -> tuple[Table, bool]:
    """Return the table's description, and whether `fields` is a header. `target` decides that."""
    numbered_names = [f"column{index}" for index in range(len(fields))]
    unnamed_indices = [index for index, field in enumerate(fields) if not field]
    if target not in fields and (match := NUMBERED_COLUMN.fullmatch(target or "")):
        target_index = _find_target(numbered_names, f"column{int(match[1])}")
        return Table(numbered_names, target_index, [], delimiter, unnamed_indices), False
    advice = (
        f" Line {line_number} is read as the header, so delete any title above the real one. "
        f"Without a header, the columns are column0 to {numbered_names[-1]}."
    )
    names = [field or numbered for field, numbered in zip(fields, numbered_names, strict=True)]
    target_index = _find_target(names, target, advice)
    # pandas writes the header 0, 1, 2 for a frame without column names.
    is_default_header = fields == [str(index) for index in range(len(fields))]
    if all(map(NUMBER.fullmatch, fields)) and not is_default_header:
        raise BenchError(f"line {line_number} holds only numbers.{advice}")
    # pandas and R write the row labels as a first column with no name.
    return Table(names, target_index, [] if fields[0] else [0], delimiter, unnamed_indices), True


def load_delimited(connection: Any, path: Path, target: str | None) -> Table:
    """Load every field of a delimited file as text without padding, or as NULL if it is empty."""
    import duckdb

    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, "table.csv")
        _write_plain_copy(path, copy_path)
        delimiter = _choose_delimiter(copy_path, target)
        line_number, fields = _read_first_record(copy_path, delimiter)
        table, has_header = _parse_header(fields, line_number, target, delimiter)
        query = f"""
            CREATE TABLE records AS
            SELECT nullif(trim(COLUMNS(*)), '') FROM read_csv(
                $path, auto_detect = false, columns = $columns, delim = $delimiter, quote = '"',
                escape = '"', comment = '', skip = 0, header = false, strict_mode = true,
                hive_partitioning = false
            ) OFFSET {int(has_header)}
        """
        parameters = {
            "path": glob.escape(str(copy_path)),
            "columns": {f"c{index}": "VARCHAR" for index in range(len(fields))},
            "delimiter": delimiter,
        }
        try:
            connection.execute(query, parameters)
        except duckdb.InvalidInputException as error:
            raise BenchError(_describe_csv_error(error, line_number)) from None
    return table


def load_parquet(connection: Any, path: Path, target: str | None) -> Table:
    """Load one Parquet file, whose columns keep their types. Durations become seconds."""
    path.open("rb").close()  # This raises the system's own error for a missing file or a directory.
    pattern = glob.escape(str(path.absolute()))
    relation = connection.read_parquet(pattern, hive_partitioning=False)
    names = relation.columns
    target_index = _find_target(names, target)
    query = "SELECT key, value FROM parquet_kv_metadata(?)"
    metadata = dict(connection.execute(query, [pattern]).fetchall())
    expressions = [f"#{index + 1}" for index in range(len(names))]
    if schema := metadata.get(b"ARROW:schema"):
        for index, ticks_per_second in read_ticks_per_second(schema).items():
            if str(relation.types[index]) == "BIGINT":
                expressions[index] += f" / {ticks_per_second}"
    columns = ", ".join(f"{expression} AS c{index}" for index, expression in enumerate(expressions))
    relation.project(columns).to_table("records")
    index_names = json.loads(metadata.get(b"pandas", "{}")).get("index_columns", [])
    row_label_indices = [
        index
        for index, name in enumerate(names)
        if name != target and (name in index_names or name.startswith("__index_level_"))
    ]
    return Table(names, target_index, row_label_indices, None, [])
