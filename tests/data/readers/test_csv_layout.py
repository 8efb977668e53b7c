"""Detection of the separator, title rows, header and decimal mark."""

import pytest
from data.encoded import (
    build_encoder_and_target,
    encode_data,
    encode_training_data,
    read_batches,
    write_file,
)
from data.sample_files import (
    CSV_TEXT,
    assert_equivalent_to_sample_table,
    assert_file_is_rejected,
    format_csv,
    format_with_decimal_comma,
    set_chunk_size,
)

from fieldwise import DataError

LAYOUT_VARIANTS = {
    "semicolons": format_csv(separator=";"),
    "tabs": format_csv(separator="\t"),
    "vertical bars": format_csv(separator="|"),
    "double colons": format_csv(separator="\t").replace("\t", "::"),
    "hive": format_csv(separator="\x01"),
    "title": "Sales report\n\n" + CSV_TEXT,
    "padded title": "Report,,,,,\n,,,,,\n" + CSV_TEXT,
    "year as title": "2024,,,,,\n" + CSV_TEXT,
    "excel sep line": "sep=;\n" + format_csv(separator=";"),
    "pandas index": "".join(
        f"{index or ''},{line}\n" for index, line in enumerate(CSV_TEXT.splitlines())
    ),
    "decimal commas": format_csv(separator=";", price=format_with_decimal_comma),
}


@pytest.mark.parametrize("variant", LAYOUT_VARIANTS)
def test_layout_does_not_change_the_rows(variant, tmp_path):
    assert_equivalent_to_sample_table(tmp_path, LAYOUT_VARIANTS[variant])


@pytest.mark.parametrize(
    ("content", "read_options"),
    [
        ("from,Ann,to,Bo\n" + CSV_TEXT, {"skip_lines": 1}),
        (format_csv(separator="~").replace("~", "-§-"), {"separator": "-§-"}),
    ],
    ids=["skip_lines", "separator"],
)
def test_options_specify_a_layout_that_cannot_be_detected(content, read_options, tmp_path):
    assert_equivalent_to_sample_table(tmp_path, content, **read_options)


@pytest.mark.parametrize(("separator", "cell"), [(";", "1.250"), ("\t", "1,250")])
def test_ambiguous_decimal_mark_is_rejected(separator, cell, tmp_path):
    content = format_csv(separator=separator, price=lambda _: cell)
    message = f"line 2: '{cell}' may have a decimal mark or a thousands separator"
    assert_file_is_rejected(tmp_path, content, message)


def write_late_prices(directory, prices):
    lines = ["item;price", *["a;3"] * 400, *(f"a;{price}" for price in prices)]
    return write_file(directory, "\n".join(lines))


@pytest.mark.parametrize(("evidence", "expected"), [("12,5", 1.25), ("12.5", 1250)])
def test_decimal_mark_is_inferred_from_any_row(evidence, expected, tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 500)
    batches = read_batches(write_late_prices(tmp_path, ["1,250", *[3] * 400, evidence]))
    prices = [price for batch in batches for price in batch.read_numbers("price")]
    assert (prices[400], prices[-1]) == (expected, 12.5)


def test_late_ambiguous_number_is_rejected_only_in_a_used_column(tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 500)
    batch = read_batches(write_late_prices(tmp_path, ["1,250"]))[-1]
    assert batch.read_column("item").to_strings()[-1] == "a"
    with pytest.raises(DataError, match="line 402: '1,250' may have a decimal mark"):
        batch.read_column("price")


@pytest.mark.parametrize("cells", [["501,502", "7,8,9"], ["20,000", "Heroes", "Low"]])
def test_lists_and_words_are_not_ambiguous_numbers(cells, tmp_path):
    content = "label\tx\n" + "".join(f"1\t{cell}\n" for cell in cells)
    assert read_batches(write_file(tmp_path, content))[0].read_column("x").to_strings() == cells


def test_double_colon_wins_over_the_colons_bars_and_commas_of_cells(tmp_path):
    rows = [["1", "Alien: Covenant, The", "Horror|Sci-Fi"], ["2", '"Cats" (1998)', "Art|Musical"]]
    (batch,) = read_batches(write_file(tmp_path, "\n".join(map("::".join, rows))))
    columns = [batch.read_column(name).to_strings() for name in batch.names]
    assert list(map(list, zip(*columns))) == rows


def test_encoder_recognizes_its_own_numeric_column_name_as_a_header(tmp_path):
    encoder, _ = build_encoder_and_target({"city": ["a", "b"], "2024": [1, 2], "label": [0, 1]})
    write_file(tmp_path, "city,2024\na,1\nb,2\n")
    assert len(encode_data(encoder, encoder.open_source(tmp_path / "rows.txt"))) == 2


@pytest.mark.parametrize("separator", ["\t", ",", " "])
def test_first_column_of_a_headerless_table_is_the_label(separator, tmp_path):
    raw_rows = [[str(i % 2), str(i % 3), f"{i / 8}"] for i in range(30)]
    labeled = write_file(tmp_path, "\n".join(map(separator.join, raw_rows)))
    treatments, rows, labels = encode_training_data(labeled)
    assert treatments == ["category", "number"]
    assert labels == [0, 1] * 15
    unlabeled_text = "\n".join(separator.join(row[1:]) for row in raw_rows)
    encoder, _ = build_encoder_and_target(labeled)
    assert encode_data(encoder, write_file(tmp_path, unlabeled_text, "unlabeled")) == rows


def test_headerless_table_may_have_missing_cells_text_and_sample_weights(tmp_path):
    source = write_file(tmp_path, "1\t\t\t2\n" + "0\t3\t68fd1e64\t1\n1\t5\tab01\t1\n" * 3)
    _, _, labels = encode_training_data(source, weight="x3")
    assert labels == [1, 0, 1, 0, 1, 0, 1]


def test_first_row_of_recurring_words_is_not_a_header(tmp_path):
    _, _, labels = encode_training_data(write_file(tmp_path, "yes,red\nno,red\nyes,blue\n"))
    assert labels == [1, 0, 1]


def test_numeric_header_is_detected_from_the_expected_column_names(tmp_path):
    content = "2023,2024\n5,6\n"
    assert len(read_batches(write_file(tmp_path, content))[0]) == 2
    assert len(read_batches(write_file(tmp_path, content, columns=("2023", "2024")))[0]) == 1
