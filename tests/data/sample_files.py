"""A sample table and sample sparse rows, with functions that write them in several formats."""

import csv
import io
import re
from datetime import date, timedelta

import pytest
from data.encoded import build_encoder_and_target, encode_data, encode_training_data, write_file

from fieldwise import DataError
from fieldwise.data.readers.text import TextFile

COLUMN_NAMES = ["shop_id", "city", "zip", "price", "day", "label"]
ROWS = [
    [
        str(500 + 7 * (i % 4)),
        ["Zürich", "New York", "NA"][i % 3],
        ["00501", "90210"][i % 2],
        f"{(i - 8) * 61.37:.2f}",
        str(date(2024, 1, 1) + timedelta(3 * i)),
        str(i % 2),
    ]
    for i in range(40)
]


def format_csv(rows=ROWS, header=COLUMN_NAMES, separator=",", **formatters):
    """Return CSV text. `formatters` maps a column name to a function that rewrites its cells."""
    formatted_rows = [
        [formatters.get(name, str)(cell) for name, cell in zip(COLUMN_NAMES, row)] for row in rows
    ]
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
    writer.writerows([header, *formatted_rows])
    return stream.getvalue()


def format_csv_with_cell(column, cell, row_index=30):
    """Return the sample table with one cell replaced. The default row is on line 32."""
    rows = [list(row) for row in ROWS]
    rows[row_index][COLUMN_NAMES.index(column)] = cell
    return format_csv(rows)


def make_date_formatter(date_format):
    return lambda cell: date.fromisoformat(cell).strftime(date_format)


def format_with_decimal_comma(cell):
    return f"{float(cell):,.2f}".translate(str.maketrans(",.", ".,"))


def convert_csv_to_parquet(csv_text):
    """Return Parquet bytes with an unnamed pandas index, which is stored as it is not a range."""
    import pandas as pd

    frame = pd.read_csv(io.StringIO(csv_text), dtype={"zip": str}, keep_default_na=False)
    return frame.astype({"day": "M8[ns]"}).set_axis([*range(1, len(frame)), 0]).to_parquet()


CSV_TEXT = format_csv()
REVERSED_CSV_TEXT = "".join(",".join(row[::-1]) + "\n" for row in [COLUMN_NAMES, *ROWS])
LIBFFM_TEXT = "".join(f"{i % 2} 0:{i % 3}:1 1:{3 + i % 5}:1 2:9:0.0025\n" for i in range(30))
LIBSVM_TEXT = re.sub(r" \d:", " ", LIBFFM_TEXT)


def set_chunk_size(monkeypatch, chunk_size):
    """Split small files into many chunks. The head, used for detection, keeps its size."""
    monkeypatch.setattr(TextFile.iter_chunks, "__defaults__", (chunk_size,))


def assert_equivalent_to_sample_table(directory, content, **read_options):
    """Assert that a file with `content` trains and scores exactly as `CSV_TEXT` does."""
    reference = write_file(directory, CSV_TEXT, "reference")
    source = write_file(directory, content, **read_options)
    treatments, rows, labels = encode_training_data(reference)
    assert treatments == ["category", "time", "weekday", "number", "category", "category"]
    assert labels == [0, 1] * 20
    assert encode_training_data(source) == (treatments, rows, labels)
    reference_encoder, _ = build_encoder_and_target(reference)
    assert encode_data(reference_encoder, source) == rows


def assert_file_is_rejected(directory, content, message_pattern):
    """Assert that training on `content` raises an error with the file name and this pattern."""
    with pytest.raises(DataError, match=f"rows.txt.*{message_pattern}"):
        encode_training_data(write_file(directory, content))
