"""`logit-bench --data` reads a table whole, or refuses it with the line or column and the cause."""

import bz2
import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from logit_bench.data import BenchError
from logit_bench.files import read_file

HEADER = "age,town,paid\n"
ROWS = "31.5,Nîmes,no\n40,Oslo,yes\n27,Oslo,no\n"
TABLE = HEADER + ROWS
EXPECTED_X = [[31.5, 1, 0], [40, 0, 1], [27, 0, 1]]


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read_text(text, target="paid", decimal="."):
    Path("table.csv").write_bytes(text.encode(errors="surrogateescape"))
    return read_file(Path("table.csv"), target, decimal)[1]


def write_table(path, text):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pd.read_csv(io.StringIO(text)).to_parquet(path)
    else:
        path.write_text(text, "utf-8")


READABLE_VARIANTS = {
    "padded label": TABLE.replace("27,Oslo,no", "27,Oslo,no "),
    "padded fields": TABLE.replace(",", " ,\u00a0"),
    "leading zeros": TABLE.replace("40", "040").replace("27", "027"),
    "mixed line endings": TABLE.replace("no\n", "no\r\n", 1).replace("yes\n", "yes\r"),
    "line of spaces": TABLE.replace("yes\n", "yes\n   \n"),
    "empty rows above the header": "\n,,\n" + TABLE,
    "quoted fields": TABLE.replace("Oslo", '"Oslo, ""NO""\nEurope"').replace("age", '"age"'),
    "comment character": TABLE.replace("Nîmes", "#1"),
    "commas in the header": TABLE.replace(",", "\t").replace("age", "age, in years, at entry, x"),
    "semicolon in the header": TABLE.replace("age", "age;years"),
    "repeated name": TABLE.replace("town", "age"),
    "row labels": pd.read_csv(io.StringIO(TABLE)).to_csv(),
}


@pytest.mark.parametrize("variant", READABLE_VARIANTS)
def test_a_variant_reads_as_the_clean_table(variant):
    inputs = read_text(READABLE_VARIANTS[variant])
    assert inputs.X.tolist() == EXPECTED_X
    assert inputs.y.tolist() == [0, 1, 0]


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2)])
def test_a_compressed_table_is_read(suffix, module):
    path = Path(f"table.csv{suffix}")
    path.write_bytes(module.compress(TABLE.encode()))
    assert read_file(path, "paid")[1].X.tolist() == EXPECTED_X


def test_a_numbered_target_means_that_there_is_no_header():
    assert read_text(ROWS, "column2").X.tolist() == EXPECTED_X
    assert read_text(ROWS, "column02").X.tolist() == EXPECTED_X
    assert read_text("1,5;2,5;0\n3;4,5;1\n", "column2", ",").X.tolist() == [[1.5, 2.5], [3, 4.5]]
    with pytest.raises(BenchError, match=r"line 1 holds only numbers.*column0 to column2"):
        read_text("0.5,2.5,1\n3,4.5,0\n", "1")


def test_apostrophes_are_not_quotes():
    towns = np.resize(["'s-Hertogenbosch", "Oslo", "Bern", "St James'", "Rome"], 5000)
    rows = [f"{index},{town},{index % 2}\n" for index, town in enumerate(towns)]
    assert read_text(HEADER + "".join(rows)).X.shape == (5000, 6)


REFUSED_VARIANTS = {
    "#N/A": (TABLE + "#N/A,Oslo,no\n", "'age'.*'#N/A' in data row 4"),
    "#DIV/0!": (TABLE + "#DIV/0!,Oslo,no\n", "'age'.*'#DIV/0!' in data row 4"),
    "error among text": (TABLE + "5,#REF!,no\n", "'town'.*'#REF!'"),
    "infinity": (TABLE + "inf,Oslo,no\n", "'age' has 'inf'"),
    "many placeholders": (TABLE + "-,Oslo,no\n" * 9, "'age' is mostly numbers, but has '-'"),
    "wider export": (TABLE + "age,town,id,paid\n" + "1,Oslo,2,no\n" * 50, "line 5 has more fields"),
    "repeated header": ("town,paid\nOslo,no\nBern,yes\ntown,paid\n", "repeats the header"),
    "short row": (TABLE + "5,Oslo\n" + ROWS, "line 5 has fewer fields than the 3 of line 1"),
    "title": ("Customers\n" + TABLE, "Line 1 is read as the header, so delete any title"),
    "padded title": ("Customers,,\n,,\n" + TABLE, "Line 1 is read as the header"),
    "open quote": (TABLE + '5,"Oslo,no\n' + ROWS, "line 5: .*unterminated quote"),
    "two stray quotes": (TABLE + '5,",no\n6,Oslo,no\n7,",no\n', "'town'.*quote.*data row 4"),
    "Latin-1": (TABLE.replace("î", "\udcee"), "line 2 is not UTF-8"),
    "missing label": (TABLE + "5,Oslo,NULL\n", "'paid' has the missing label 'NULL'"),
    "capitalised label": (TABLE + "5,Oslo,Yes\n", "'Yes' in data row 4. Spell it as 'yes'"),
    "two targets": (TABLE.replace("town", "paid"), "2 columns are named 'paid'"),
    "header alone": (HEADER, "no data rows"),
    "empty": ("", "is empty"),
}


@pytest.mark.parametrize("variant", REFUSED_VARIANTS)
def test_a_refusal_names_the_location_and_the_cause(variant):
    text, message = REFUSED_VARIANTS[variant]
    with pytest.raises(BenchError, match=f"^table.csv: .*{message}"):
        read_text(text)


def format_date_table(*dates):
    return "seen;paid\n" + "".join(f"{date};{index % 2}\n" for index, date in enumerate(dates))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-01-25", "2024-01-25"),
        ("2024-01-01T10:00:00Z", "2024-01-01T10:00"),
        ("2024-01-01T10:00:00+02:00", "2024-01-01T08:00"),
        ("1/25/2024 13:05", "2024-01-25T13:05"),
        ("1/25/24 1:05 PM", "2024-01-25T13:05"),
        ("25/01/2024", "2024-01-25"),
        ("05.01.2024", "2024-01-05"),
        ("05 Jan 2024", "2024-01-05"),
        ("January 5, 2024", "2024-01-05"),
        ("13:05", "1970-01-01T13:05"),
    ],
)
def test_dates_become_seconds(text, expected):
    seconds = np.datetime64(expected, "s").astype(float)
    assert read_text(format_date_table(text, text)).X.tolist() == [[seconds]] * 2


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["01/02/2024", "03/04/2024"], "'01/02/2024', whose order .* is ambiguous"),
        (["2024-01-01", "2024-01-02", "soon"], "cannot parse 'soon' in data row 3"),
        (["5 janvier 2024", "6 janvier 2024"], "cannot parse '5 janvier 2024'"),
        (["Fri, 05 Jan 2024 10:00:00 GMT"] * 2, "cannot parse"),
    ],
)
def test_unclear_dates_are_refused(dates, message):
    with pytest.raises(BenchError, match=f"column 'seen' .*{message}"):
        read_text(format_date_table(*dates))


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("name", ["d[1]", "d?", "d*", "year=2024/d"])
def test_a_path_is_not_a_pattern_or_a_partition(name, suffix):
    write_table(Path("d1" + suffix), TABLE.replace("40", "99"))
    write_table(Path(name + suffix), TABLE)
    assert read_file(Path(name + suffix), "paid")[1].X.tolist() == EXPECTED_X


@pytest.mark.parametrize("index_name", [None, "customer"])
def test_a_pandas_index_in_parquet_is_left_out(index_name):
    frame = pd.read_csv(io.StringIO(TABLE)).set_axis(pd.Index([7, 2, 5], name=index_name))
    frame.to_parquet("table.parquet")
    _, inputs, remark = read_file(Path("table.parquet"), "paid")
    assert inputs.X.tolist() == EXPECTED_X
    assert f"Left out as row labels: {index_name or '__index_level_0__'}." in remark


def test_parquet_types_become_numbers_or_are_refused():
    frame = pd.DataFrame(
        {
            "zoned": pd.to_datetime(["1970-01-01T02:00+02:00", "1970-01-01T02:01+02:00"]),
            "text_date": ["1970-01-01", "1970-01-02"],
            "flag": [True, False],
            "paid": ["yes ", "no"],
        }
    )
    frame.to_parquet("table.parquet")
    assert read_file(Path("table.parquet"), "paid")[1].X.tolist() == [[0, 0, 1], [60, 86400, 0]]
    frame.assign(vector=[[1.0], [2.0]]).to_parquet("table.parquet")
    with pytest.raises(BenchError, match=r"'vector' has the type DOUBLE\[\]"):
        read_file(Path("table.parquet"), "paid")


def test_an_invalid_libsvm_line_is_named():
    Path("table.svm").write_text("1 1:2\n0 1:3\n1 1:x\n0 1:4\n")
    with pytest.raises(BenchError, match="line 3: could not convert"):
        read_file(Path("table.svm"))


MONTHS = pd.date_range("1980-01-05", periods=12, freq="MS")
UNLISTED_FORMATS = ("%Y-%m", "%b %Y", "%b-%y", "%m/%Y", "%d%b%Y", "%d/%b/%Y:%H:%M:%S +0000")


@pytest.mark.parametrize(
    "values",
    [
        *(MONTHS.strftime(date_format).tolist() for date_format in UNLISTED_FORMATS),
        *([text.format(n) for n in range(1, 13)] for text in ("1980年{}月5日", "¥{}", "{} kg")),
    ],
    ids=lambda values: ascii(values[0]),
)
def test_distinct_texts_with_digits_are_refused(values):
    with pytest.raises(BenchError, match=r"column 'seen' .* in data row 1\. .*[Ss]ave"):
        read_text(format_date_table(*values))
    pd.DataFrame({"seen": values, "paid": [0, 1] * 6}).to_parquet("table.parquet")
    with pytest.raises(BenchError, match="column 'seen' has 12 distinct texts in 12 rows"):
        read_file(Path("table.parquet"), "paid")


def test_repeated_codes_and_distinct_words_are_levels():
    assert read_text(format_date_table(*[f"A{n}" for n in range(12)] * 2)).X.shape == (24, 12)
    assert read_text(format_date_table(*"abcdefghijkl")).X.shape == (12, 12)


@pytest.mark.parametrize("label", ["-", "l"])
@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_a_stray_label_among_numbers_is_refused(name, label):
    write_table(Path(name), f"age,paid\n1,0\n2,1\n3,{label}\n4,1\n")
    with pytest.raises(BenchError, match=f"'paid' is mostly numbers.*'{label}' in data row 3"):
        read_file(Path(name), "paid")


def test_one_numeric_label_among_words_is_a_class():
    assert read_text("age,paid\n1,0\n2,0\n3,late\n").y.tolist() == [0, 0, 1]


@pytest.mark.parametrize("decimal", [".", ","])
def test_an_underscore_is_not_a_digit_separator(decimal):
    assert read_text(format_date_table("1_0", "1_1"), decimal=decimal).X.tolist() == [
        [1, 0],
        [0, 1],
    ]
    with pytest.raises(BenchError, match="'seen' is mostly numbers, but has '1_0'"):
        read_text(format_date_table("1", "2", "1_0"), decimal=decimal)


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_parquet_durations_become_seconds(unit, library):
    durations = np.array([90, -3], "m8[s]").astype(f"m8[{unit}]")
    frame = pd.DataFrame({"count": [7, 8], "wait": durations, "paid": [0, 1]})
    if library == "pandas":
        frame.to_parquet("table.parquet")
    else:
        pl.from_pandas(frame).write_parquet("table.parquet")
    assert read_file(Path("table.parquet"), "paid")[1].X.tolist() == [[7, 90], [8, -3]]


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_an_empty_column_gets_a_remark(name):
    write_table(Path(name), "age,income,paid\n1,NA,0\n2,NA,1\n")
    _, inputs, remark = read_file(Path(name), "paid")
    assert (inputs.X.tolist(), remark) == ([[1], [2]], "Left out as empty: income.")
