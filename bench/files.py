"""Reading a user's own data file, in the format that its name gives."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from .cases import Case
from .data import BenchError, Inputs, convert_user_data, encode_table
from .table_columns import convert_columns
from .table_files import format_names, load_delimited, load_parquet, open_text


def _describe_error(error: Exception) -> str:
    return getattr(error, "strerror", None) or " ".join(str(error).splitlines()[:2])[:200]


def _read_npz(path: Path) -> tuple[Any, Any]:
    with np.load(path) as arrays:
        if not {"X", "y"} <= set(arrays):
            raise ValueError(f"its keys are {format_names(list(arrays))}")
        return arrays["X"], arrays["y"]


def _read_libsvm(path: Path) -> tuple[Any, Any]:
    from sklearn.datasets import load_svmlight_file

    with open_text(path, errors="replace") as file:
        content = file.read().encode()
    stream = io.BytesIO(content)
    try:
        return load_svmlight_file(stream)
    except ValueError as error:
        # The parser reads one line at a time, so it has stopped just after the invalid one.
        line_number = content.count(b"\n", 0, max(0, stream.tell() - 1)) + 1
        raise ValueError(f"line {line_number}: {error}") from None


def _read_table(path: Path, target: str | None, decimal: str) -> tuple[Any, Any, str]:
    import duckdb

    load_table = load_parquet if path.suffix.lower() == ".parquet" else load_delimited
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        # Optimising a query of 2,000 columns takes 100 times as long as running it.
        connection.execute("PRAGMA disable_optimizer")
        table = load_table(connection, path, target)
        columns = convert_columns(connection, table, decimal)
    # An empty column without a name is only a trailing delimiter.
    empty_names = [
        name
        for index, name in enumerate(table.names)
        if index not in columns and index not in table.row_label_indices + table.unnamed_indices
    ]
    y = columns.pop(table.target_index)
    X, encoded_names = encode_table((table.names[index], columns[index]) for index in columns)
    remarks = []
    if table.row_label_indices:
        row_label_names = [table.names[index] for index in table.row_label_indices]
        remarks.append(f"Left out as row labels: {format_names(row_label_names)}.")
    if empty_names:
        remarks.append(f"Left out as empty: {format_names(empty_names)}.")
    if encoded_names:
        remarks.append(f"One-hot encoded: {format_names(encoded_names)}.")
    return X, y, " ".join(remarks)


def read_file(
    path: Path, target: str | None = None, decimal: str = "."
) -> tuple[Case, Inputs, str]:
    """Return the file's case and inputs, and a remark on what was encoded or left out."""
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
    remark = ""
    try:
        if suffixes[-1:] == [".npz"]:
            file_format = "an .npz file with arrays X and y"
            X, y = _read_npz(path)
        elif target is not None or {".csv", ".tsv", ".parquet"} & set(suffixes):
            file_format = "a table"
            X, y, remark = _read_table(path, target, decimal)
        else:
            file_format = "a LIBSVM file"
            X, y = _read_libsvm(path)
    except BenchError as error:
        raise BenchError(f"{path.name}: {error}") from None
    except Exception as error:  # Each library raises its own types for an unreadable file.
        raise BenchError(f"cannot read {path} as {file_format}: {_describe_error(error)}") from None
    return *convert_user_data(X, y, path.name), remark
