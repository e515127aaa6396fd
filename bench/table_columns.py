"""Converting each column of a loaded table to numbers, seconds or text, or refusing it."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from .data import BenchError
from .table_files import Table

# This is a DuckDB string of the space, tab, no-break space and zero-width space.
PADDING = "' \t\u00a0\u200b'"
MISSING_VALUES = ("NA", "N/A")
MISSING_LABEL = re.compile(r"n/a|nan|null|<na>|\?", re.IGNORECASE)
SPREADSHEET_ERROR = re.compile(r"#N/A|#NV|#NAME\?|#[A-Z/0]+!|#{3,}|Err:\d{3}")
# This matches text that a person would read as a number, such as 1,5 or 1.234,50 or 12%.
CURRENCY_SIGNS = "$¢-¥\u20a0-\u20c0"
NUMBER_LIKE = re.compile(
    rf"[-+−(]?[{CURRENCY_SIGNS}]?\s*[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[-%{CURRENCY_SIGNS})]?"
)
CONTAINS_DIGIT = re.compile(r".*\d.*", re.DOTALL)
# Text with digits is not a category if it has more levels than this, and under two rows for each.
SMALL_LEVEL_COUNT = 10
MONTH_NAME = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_LIKE = re.compile(
    rf"""(\w+,?\s)?(
        \d{{1,4}}[-/]\d\d?[-/]\d{{2,4}} | \d{{4}}[-/.]\d\d?[-/.]\d\d? | \d\d?\.\s?\d\d?\.\s?\d{{4}}
        | \d\d\.\d\d\.\d\d | \d\d?\w{{0,2}}\.?[-\s][^\W\d]{{3,}}[-\s.,]+\d{{2,4}}
        | {MONTH_NAME}\.?\s+\d\d?\w{{0,2}},?\s\d{{2,4}} | \d\d?:\d\d | \d{{8}}T\d{{4,6}}
    )([\sT,:Z].*)?""",
    re.IGNORECASE | re.VERBOSE,
)
DATE_FORMATS = (
    *("%m/%d/%Y", "%d/%m/%Y", "%m-%d-%Y", "%d-%m-%Y", "%d.%m.%Y"),
    *("%m/%d/%y", "%d/%m/%y", "%y/%m/%d", "%m-%d-%y", "%d-%m-%y", "%y-%m-%d", "%d.%m.%y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
TEMPORAL_TYPES = ("DATE", "TIME", "INTERVAL")  # These prefixes also cover every TIMESTAMP type.


@dataclass(frozen=True)
class Column:
    """One column of the table `records`, with the rows that are not entirely empty."""

    connection: Any
    name: str
    identifier: str
    row_indices: np.ndarray

    def evaluate_sql(self, template: str) -> np.ma.MaskedArray:
        """Return an SQL expression's values, masked where NULL. `{}` stands for the column."""
        expression = template.replace("{}", self.identifier)
        result = self.connection.execute(f"SELECT {expression} AS value FROM records").fetchnumpy()
        return np.ma.asarray(result["value"])[self.row_indices]

    def reject_rows(self, is_invalid: np.ndarray, problem: str, advice: str = "") -> None:
        """Raise for the first invalid row, if any. In `problem`, `{}` stands for its value."""
        if is_invalid.any():
            index = int(is_invalid.argmax())
            text = str(self.evaluate_sql("{}::VARCHAR")[index])[:60]
            raise BenchError(
                f"column {self.name!r} {problem.format(repr(text))} in data row "
                f"{self.row_indices[index] + 1}. {advice}".rstrip()
            )


@dataclass(frozen=True)
class TextColumn:
    """A text column, as its distinct values and each row's index into them."""

    levels: np.ndarray
    codes: np.ndarray

    def match_rows(self, pattern: re.Pattern[str]) -> np.ndarray:
        return self._match_levels(pattern)[self.codes]

    def is_mostly(self, pattern: re.Pattern[str]) -> bool:
        """Return whether over half of the rows, or of the distinct values, match `pattern`."""
        is_match = self._match_levels(pattern)
        return bool(is_match.mean() > 0.5 or is_match[self.codes].mean() > 0.5)

    def _match_levels(self, pattern: re.Pattern[str]) -> np.ndarray:
        return np.array([bool(pattern.fullmatch(level)) for level in self.levels])


def _read_texts(column: Column) -> TextColumn:
    values = column.evaluate_sql(f"nfc_normalize(trim({{}}::VARCHAR, {PADDING}))").data
    level_indices: dict[str, int] = {}
    codes = np.array([level_indices.setdefault(value, len(level_indices)) for value in values])
    texts = TextColumn(np.array(list(level_indices), object), codes)
    column.reject_rows(texts.match_rows(SPREADSHEET_ERROR), "has the spreadsheet error {}")
    return texts


def _require_finite(column: Column, numbers: np.ma.MaskedArray) -> np.ndarray:
    column.reject_rows(~np.isfinite(numbers.filled(np.nan)), "has {}, which is not finite,")
    return numbers.data


def _parse_dates(column: Column) -> np.ndarray:
    """Return seconds since 1970 in UTC, or since midnight, if all rows have one clear format."""
    iso_seconds = column.evaluate_sql(
        r"""CASE WHEN regexp_matches({}, '^\d{4}[-/]') THEN epoch(TRY_CAST({} AS TIMESTAMPTZ))
        WHEN regexp_full_match({}, '[\d:.]+:[\d.]+') THEN epoch(TRY_CAST({} AS TIME)) END"""
    )
    candidates = [iso_seconds]
    if np.ma.is_masked(iso_seconds):
        # %Y also accepts two digits, as a year before 100, so years before 1000 are masked.
        min_seconds = np.datetime64("1000", "s").astype(float)
        for date_format in DATE_FORMATS:
            formats = [date_format + time_format for time_format in TIME_FORMATS]
            seconds = column.evaluate_sql(f"epoch(try_strptime({{}}, {formats}))")
            candidates.append(np.ma.masked_less(seconds, min_seconds))
    best = max(candidates, key=np.ma.count)
    advice = "Save dates as 2024-01-25 or 2024-01-25 13:05:00."
    column.reject_rows(np.ma.getmaskarray(best), "is mostly dates, but cannot parse {}", advice)
    for seconds in candidates:
        if not np.ma.is_masked(seconds):
            problem = "has {}, whose order of day, month and year is ambiguous,"
            column.reject_rows(seconds.data != best.data, problem, advice)
    return best.data


def _convert_labels(column: Column, texts: TextColumn, numbers: np.ma.MaskedArray) -> np.ndarray:
    labels = texts.levels[texts.codes]
    column.reject_rows(texts.match_rows(MISSING_LABEL), "has the missing label {}")
    column.reject_rows(labels == column.name, "repeats the header {}", "Delete that line.")
    is_text = np.ma.getmaskarray(numbers)
    numeric_level_count = len(np.unique(texts.codes[~is_text]))
    is_mostly_numeric = is_text.mean() < 0.5 or 2 * numeric_level_count > len(texts.levels)
    if numeric_level_count > 1 and is_mostly_numeric:
        advice = "Correct that label, or give every class a name that is not a number."
        column.reject_rows(is_text, "is mostly numbers, but has the label {}", advice)
    spellings: dict[str, str] = {}
    for index, level in enumerate(texts.levels):
        # Single letters are exempt, because a and A can be two classes.
        if (first := spellings.setdefault(level.casefold(), level)) != level and len(level) > 1:
            advice = f"Spell it as {first!r}, or rename one of the two classes."
            column.reject_rows(texts.codes == index, "has the label {}", advice)
    return labels


def _reject_merged_rows(column: Column, texts: TextColumn, table: Table) -> None:
    """Two stray quotes make one field of the lines between them, with all of their delimiters."""
    assert table.delimiter is not None
    delimiters_per_line = len(table.names) - 1
    is_merged = np.array(
        [
            "\n" in level
            and level.count(table.delimiter) == level.count("\n") * delimiters_per_line
            for level in texts.levels
        ]
    )
    advice = 'Write a quote inside a quoted field as "".'
    column.reject_rows(is_merged[texts.codes], "has a quote that encloses further rows", advice)


def _convert_text_features(column: Column, texts: TextColumn) -> np.ndarray:
    if texts.is_mostly(DATE_LIKE):
        return _parse_dates(column)
    level_count = len(texts.levels)
    row_count = len(texts.codes)
    # This rule covers the formats of dates and numbers that no pattern lists.
    if level_count > max(SMALL_LEVEL_COUNT, row_count / 2) and texts.is_mostly(CONTAINS_DIGIT):
        column.reject_rows(
            texts.match_rows(CONTAINS_DIGIT),
            f"has {level_count:,} distinct texts in {row_count:,} rows, such as {{}}",
            "Save dates as 2024-01-25 or 2024-01-25 13:05:00, and numbers without units. "
            "Delete a column of identifiers.",
        )
    return texts.levels[texts.codes]


def _convert_delimited(
    column: Column, numbers: np.ma.MaskedArray, table: Table, is_target: bool, decimal: str
) -> np.ndarray:
    if not np.ma.is_masked(numbers):
        return _require_finite(column, numbers)
    texts = _read_texts(column)
    _reject_merged_rows(column, texts, table)
    if is_target:
        return _convert_labels(column, texts, numbers)
    if texts.is_mostly(NUMBER_LIKE) and not texts.is_mostly(DATE_LIKE):
        other_mark = "comma, pass --decimal ," if decimal == "." else "point, drop --decimal"
        advice = f"For a decimal {other_mark}. Otherwise save plain numbers."
        column.reject_rows(np.ma.getmaskarray(numbers), "is mostly numbers, but has {}", advice)
    return _convert_text_features(column, texts)


def _convert_parquet(
    column: Column, numbers: np.ma.MaskedArray, column_type: str, is_target: bool
) -> np.ndarray:
    if column_type in ("VARCHAR", "UUID"):
        texts = _read_texts(column)
        if is_target:
            return _convert_labels(column, texts, numbers)
        return _convert_text_features(column, texts)
    if column_type.endswith(("]", "BLOB")) or column_type.startswith(("STRUCT", "MAP")):
        raise BenchError(
            f"column {column.name!r} has the type {column_type}. Save numbers, dates or text."
        )
    return _require_finite(column, numbers)


def _format_number_cast(identifier: str, column_type: str, decimal: str) -> str:
    """Return the SQL for a column's values as numbers, which is NULL where there is none."""
    if column_type.startswith(TEMPORAL_TYPES):
        return f"epoch({identifier})"
    if column_type == "VARCHAR":
        # DuckDB reads 1_0 as 10, so an underscore is replaced by a character that it rejects.
        # Swapping the marks makes 1.234 an error under a decimal comma, where it may mean 1234.
        if decimal == ",":
            return f"TRY_CAST(translate({identifier}, ',._', '.,?') AS DOUBLE)"
        return f"TRY_CAST(replace({identifier}, '_', '?') AS DOUBLE)"
    return f"TRY_CAST({identifier} AS DOUBLE)"


def _fetch_columns(connection: Any, expressions: str) -> list[np.ndarray]:
    """Evaluate all columns in one query, because a query's cost grows with the table's width."""
    return list(connection.execute(f"SELECT {expressions} FROM records").fetchnumpy().values())


def convert_columns(connection: Any, table: Table, decimal: str) -> dict[int, np.ndarray]:
    """Return the values of the target and of each feature, by the column's index in the file."""
    missing_test = "COLUMNS(*) IS NULL"
    if table.delimiter is not None:
        missing_test = f"coalesce(COLUMNS(*) IN {MISSING_VALUES}, true)"
    is_missing = np.array(_fetch_columns(connection, missing_test))
    # A spreadsheet saves the empty rows and columns that were once edited.
    row_indices = np.flatnonzero(~is_missing.all(axis=0))
    if not len(row_indices):
        raise BenchError("the table has no data rows.")
    column_types = list(map(str, connection.table("records").types))
    casts = [
        _format_number_cast(f"c{index}", column_type, decimal)
        for index, column_type in enumerate(column_types)
    ]
    number_columns = _fetch_columns(connection, ", ".join(casts))
    values = {}
    for index, column_type in enumerate(column_types):
        is_target = index == table.target_index
        if not is_target and (index in table.row_label_indices or is_missing[index].all()):
            continue
        column = Column(connection, table.names[index], f"c{index}", row_indices)
        column.reject_rows(is_missing[index, row_indices], "has no value")
        numbers = np.ma.asarray(number_columns[index])[row_indices]
        if table.delimiter is None:
            values[index] = _convert_parquet(column, numbers, column_type, is_target)
        else:
            values[index] = _convert_delimited(column, numbers, table, is_target, decimal)
    return values
