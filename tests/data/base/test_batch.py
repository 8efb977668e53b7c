"""Column lookup by name, and the order of day and month in dates."""

from functools import partial

import pytest
from data.encoded import build_encoder_and_target, encode_data, write_file
from data.sample_files import (
    COLUMN_NAMES,
    ROWS,
    assert_equivalent_to_sample_table,
    assert_file_is_rejected,
    format_csv,
    make_date_formatter,
)

from fieldwise import DataError


def test_column_names_match_regardless_of_case_and_whitespace(tmp_path):
    header = [f" {name.replace('_', ' ').title()} " for name in COLUMN_NAMES]
    assert_equivalent_to_sample_table(tmp_path, format_csv(header=header))


def test_duplicate_column_names_are_rejected(tmp_path):
    content = format_csv(header=["city", *COLUMN_NAMES[1:]])
    assert_file_is_rejected(tmp_path, content, "2 columns named 'city'")


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%m/%d/%Y", "%d %b %Y"])
def test_date_format_does_not_change_the_encoding(date_format, tmp_path):
    assert_equivalent_to_sample_table(tmp_path, format_csv(day=make_date_formatter(date_format)))


def test_ambiguous_training_dates_are_rejected(tmp_path):
    content = format_csv(ROWS[:4], day=make_date_formatter("%d/%m/%Y"))
    assert_file_is_rejected(tmp_path, content, "may have the day or the month first")


@pytest.mark.parametrize("file_template", ["day\n{}\n", '{{"day": "{}"}}\n'], ids=["csv", "json"])
def test_scoring_uses_the_training_date_order_unless_overridden(file_template, tmp_path):
    def build_date_encoder(date_format):
        format_date = make_date_formatter(date_format)
        dates = [format_date(row[COLUMN_NAMES.index("day")]) for row in ROWS]
        encoder, _ = build_encoder_and_target({"day": dates, "label": [0, 1] * 20})
        return encoder

    def encode_date(encoder, cell, **read_options):
        source = write_file(tmp_path, file_template.format(cell), **read_options)
        return encode_data(encoder, source)

    encode_day_first = partial(encode_date, build_date_encoder("%d/%m/%Y"))
    march_2 = encode_day_first("2024-03-02")
    february_3 = encode_day_first("2024-02-03")
    assert encode_day_first("02/03/2024") == march_2 != february_3
    assert encode_day_first("02/03/2024", date_order="mdy") == february_3
    with pytest.raises(DataError, match="order differs from the training data"):
        encode_day_first("02/20/2024")
    with pytest.raises(DataError, match="day or the month first"):
        encode_date(build_date_encoder("%Y-%m-%d"), "02/03/2024")
