"""Strict parsing of CSV records and cells."""

import csv
import io
import unicodedata

import pandas as pd
import pytest
from data.encoded import encode_training_data, read_batches, write_file
from data.sample_files import (
    COLUMN_NAMES,
    CSV_TEXT,
    REVERSED_CSV_TEXT,
    ROWS,
    assert_equivalent_to_sample_table,
    assert_file_is_rejected,
    format_csv,
    format_csv_with_cell,
    set_chunk_size,
)
from hypothesis import assume, given
from hypothesis import strategies as st

CSV_VARIANTS = {
    "quoted cells": "".join('"' + '","'.join(row) + '"\n' for row in [COLUMN_NAMES, *ROWS]),
    "padded cells": CSV_TEXT.replace(",", " , "),
    "empty rows": CSV_TEXT.replace("\n", "\n\n,,,,,\n  \n"),
    "trailing separator": CSV_TEXT.replace("\n", ",\n"),
    "reversed columns": REVERSED_CSV_TEXT,
    "decomposed accents": unicodedata.normalize("NFD", CSV_TEXT),
    "ids as floats": format_csv(shop_id=float),
    "exponents": format_csv(price=lambda cell: f"{float(cell):e}"),
    "thousands separators": format_csv(price=lambda cell: f"{float(cell):,.2f}"),
    "unicode minus": format_csv(price=lambda cell: cell.replace("-", "−")),
    "yes and no labels": format_csv(label={"0": "No", "1": "yes"}.get),
}
INVALID_CSV_BY_MESSAGE = {
    "line 41: 7 cells, where the table has 6": CSV_TEXT.rstrip() + ",1\n",
    "line 12: 5 cells": format_csv([*ROWS[:10], ROWS[10][:5], *ROWS[11:]]),
    "line 42: a quote is never closed": CSV_TEXT + '1,"Oslo,1,1,2024-01-01,1\n',
    "line 42: cell 2 has text after": CSV_TEXT + '1,"Old" Town,1,1,2024-01-01,1\n',
    "line 42: the last row starts with 'Total'": CSV_TEXT + "Total,,,99.5,,1\n",
    "has no rows": format_csv([]),
}
CELLS = st.text('ab7 ,;"\r\n\té', max_size=6).map(str.strip)


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_cell_formatting_does_not_change_the_rows(variant, tmp_path):
    assert_equivalent_to_sample_table(tmp_path, CSV_VARIANTS[variant])


@pytest.mark.parametrize("message", INVALID_CSV_BY_MESSAGE)
def test_invalid_csv_is_rejected_with_its_location_and_cause(message, tmp_path):
    assert_file_is_rejected(tmp_path, INVALID_CSV_BY_MESSAGE[message], message)


def test_reader_inverts_the_csv_module_writer(tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 50)
    header = ["x", "y", "z"]

    @given(
        rows=st.lists(st.lists(CELLS, min_size=3, max_size=3).filter(any), max_size=12),
        separator=st.sampled_from(",;\t|"),
        quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    def check_round_trip(rows, separator, quoting):
        stream = io.StringIO()
        csv.writer(stream, delimiter=separator, quoting=quoting).writerows([header, *rows])
        lines = list(filter(None, stream.getvalue().splitlines()))
        is_complete = [line.count(separator) == 2 for line in lines]
        # Otherwise, the quotes may be bare: the lines are also complete rows.
        assume(separator in ",;" or len(lines) == len(rows) + 1 or sum(is_complete[1:]) < 2)
        source = write_file(
            tmp_path, stream.getvalue(), separator=separator, header=True, decimal="."
        )
        actual_rows = [
            list(row)
            for batch in read_batches(source)
            for row in zip(*(batch.read_column(name).to_strings() for name in header))
        ]
        assert actual_rows == rows

    check_round_trip()


def read_titles(directory, content):
    batches = read_batches(write_file(directory, content))
    return [cell for batch in batches for cell in batch.read_column("title").to_strings()]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_quoted_line_ends_are_kept(line_end, tmp_path):
    lines = ["label,title", '1,"a\r\nb"', '0,"a\rb"', '1,"a\nb"', "0,c"]
    assert read_titles(tmp_path, line_end.join(lines)) == ["a\r\nb", "a\rb", "a\nb", "c"]


@pytest.mark.parametrize("n_plain_rows", [0, 2500], ids=["in the head", "after the head"])
@pytest.mark.parametrize("template", ["1\t{}\t7\r\n", "1\t7\t{}\n"], ids=["middle", "last"])
def test_bare_quotes_of_tsv_are_part_of_the_value(template, n_plain_rows, tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 5000 if n_plain_rows else 5)
    titles = ["Low" * 9] * n_plain_rows
    titles += ['"Evening songs', "Low", 'Remix 12"', '"Heroes" (live)', '"', '"Unclosed']
    header = template.format("title").replace("1", "label").replace("7", "user")
    assert read_titles(tmp_path, header + "".join(map(template.format, titles))) == titles


def test_quoted_tsv_cells_are_recognized_after_the_head(tmp_path):
    content = "label\ttitle\n" + f"1\t{'Low' * 9}\n" * 2500 + '0\t"a\nb"\n1\t"a\tb"\n0\t"12"""\n'
    assert read_titles(tmp_path, content)[-3:] == ["a\nb", "a\tb", '12"']


def test_line_numbers_count_titles_blank_lines_and_quoted_newlines(tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 50)
    content = "Title\n\n" + format_csv_with_cell("city", "two\nlines") + "\n1,2\n"
    assert_file_is_rejected(tmp_path, content, "line 46: 2 cells")


@pytest.mark.parametrize(("late_cell", "integer_cell"), [("1.6", "2"), ("1.6", "1"), ("007", "7")])
def test_late_cell_is_not_cast_to_the_type_of_earlier_cells(late_cell, integer_cell, tmp_path):
    lines = [f"{i % 2},{i % 9}\n" for i in range(30_000)]
    lines += [f"1,{late_cell}\n", f"1,{integer_cell}\n"]
    _, rows, _ = encode_training_data(write_file(tmp_path, "label,code\n" + "".join(lines)))
    assert rows[-2] != rows[-1] == rows[int(integer_cell)]


def test_single_column_table_keeps_the_row_of_a_missing_value(tmp_path):
    content = pd.DataFrame({"city": ["Oslo", None, "Bern"]}).to_csv(index=False)
    batch = read_batches(write_file(tmp_path, content))[0]
    assert batch.read_column("city").to_strings() == ["Oslo", "", "Bern"]
