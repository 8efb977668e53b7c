"""Format detection, directories and glob patterns."""

import io
import sys
import tempfile

import pytest
from data.encoded import encode_training_data, read_batches, write_file
from data.sample_files import (
    CSV_TEXT,
    ROWS,
    assert_equivalent_to_sample_table,
    assert_file_is_rejected,
    convert_csv_to_parquet,
    format_csv,
)

from fieldwise.data.readers.files import FileSource


@pytest.mark.parametrize(
    ("magic", "message"),
    [(b"\xd0\xcf\x11\xe0", "is a workbook"), (b"7z\xbc\xaf\x27\x1c", "is a 7z archive")],
)
def test_unsupported_binary_format_is_named(magic, message, tmp_path):
    assert_file_is_rejected(tmp_path, magic, message)


def test_header_may_start_with_the_magic_number_of_parquet(tmp_path):
    (batch,) = read_batches(write_file(tmp_path, "PAR1,label\na,1\nb,0\n"))
    assert batch.names == ["PAR1", "label"]


@pytest.mark.parametrize("header", ["label,time\n", ""])
def test_times_of_day_are_not_detected_as_libffm_entries(header, tmp_path):
    lines = [f"{i % 2},2024-03-01 {i + 10}:15:00\n" for i in range(10)]
    treatments, _, _ = encode_training_data(write_file(tmp_path, header + "".join(lines)))
    assert treatments == ["time", "hour"]


@pytest.mark.parametrize("line", ['{"label": 1}', "1 0:17:1"], ids=["json", "libffm"])
def test_separator_option_selects_csv_over_other_text_formats(line, tmp_path):
    (batch,) = read_batches(write_file(tmp_path, line, separator=";", header=False))
    assert batch.read_column("x0").to_strings() == [line]


def test_separator_option_does_not_affect_parquet_detection(tmp_path):
    assert_equivalent_to_sample_table(tmp_path, convert_csv_to_parquet(CSV_TEXT), separator=";")


def test_directory_and_glob_pattern_are_read_as_one_table(tmp_path):
    expected = encode_training_data(write_file(tmp_path, CSV_TEXT))
    directory = tmp_path / "dataset"
    directory.mkdir()
    write_file(directory, format_csv(ROWS[:25]), "part-0")
    write_file(directory, convert_csv_to_parquet(format_csv(ROWS[25:])), "part-1")
    write_file(directory, "", "_SUCCESS")
    assert encode_training_data(directory) == expected
    assert encode_training_data(directory / "part-*") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")
@pytest.mark.parametrize("convert", [str.encode, convert_csv_to_parquet], ids=["csv", "parquet"])
def test_the_copy_of_standard_input_has_no_name(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(convert(CSV_TEXT))))
    source = FileSource("-")
    assert not list(tmp_path.iterdir())
    assert encode_training_data(source) == encode_training_data(write_file(tmp_path, CSV_TEXT))
