"""Files that parse correctly, but have a cell that is invalid for its column's role."""

import pytest
from data.sample_files import (
    assert_file_is_rejected,
    format_csv,
    format_csv_with_cell,
    format_with_decimal_comma,
)


def format_negative_in_parentheses(cell):
    return f"({cell[1:]})" if cell.startswith("-") else cell


INVALID_CSV_BY_MESSAGE = {
    "line 32: column 'label' has no label": format_csv_with_cell("label", ""),
    "line 2: column 'label' has no label .'-'.": format_csv_with_cell("label", "-", row_index=0),
    "line 32: column 'label' has a third class, '2'": format_csv_with_cell("label", "2"),
    "'price' holds 'about 5' among numbers": format_csv_with_cell("price", "about 5"),
    "'day' holds '0000-00-00', which is not a date": format_csv_with_cell("day", "0000-00-00"),
    r"'price' holds '\$-490.96' among": format_csv(price="${}".format),
    "'price' holds '-490.96 kg' among": format_csv(price="{} kg".format),
    r"'price' holds '\(490.96\)' among": format_csv(price=format_negative_in_parentheses),
    "'-490,96' among": format_csv(
        separator=";", price=format_with_decimal_comma, zip=lambda _: "1.5"
    ),
}


@pytest.mark.parametrize("message", INVALID_CSV_BY_MESSAGE)
def test_invalid_cell_is_rejected_with_its_location_and_cause(message, tmp_path):
    assert_file_is_rejected(tmp_path, INVALID_CSV_BY_MESSAGE[message], message)
