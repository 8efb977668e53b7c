"""CSV output guards formulas, and only the guards of such output are removed when it is read."""

import csv

import polars as pl
import pytest
from data.encoded import read_batches, write_file

from fieldwise.cli.table_writer import write_table

FORMULAS = ["-dQw4w9", "=1+1", "@user", "+a", "\t=1", '=A("x,y")', "'-abc", "''=x,y", "'-5"]
OTHER_VALUES = ["-2.5", "+7", "'tis", "'tis, a", "'", "a,b", 'a"b', "a\tb", "a\nb", "plain"]


@pytest.mark.parametrize(("file_name", "separator"), [("out.csv", ","), ("out.tsv", "\t")])
@pytest.mark.parametrize("score_column", ["score", "score_"])
def test_output_is_guarded_and_reads_back_unchanged(file_name, separator, score_column, tmp_path):
    values = FORMULAS + OTHER_VALUES
    path = tmp_path / file_name
    write_table([pl.DataFrame({"=id": values, "'=id": values, score_column: 0.5})], path)
    with path.open(newline="") as file:
        header, *rows = csv.reader(file, delimiter=separator)
    assert header == ["'=id", "''=id", score_column]
    assert [row[0] for row in rows] == [f"'{value}" for value in FORMULAS] + OTHER_VALUES

    [batch] = read_batches(path)
    assert batch.names == ["=id", "'=id", score_column]
    for _ in range(2):  # Reading a column again must not remove another apostrophe.
        assert batch.read_column("=id").to_strings() == values


def test_output_distinguishes_an_empty_string_from_a_missing_value(tmp_path):
    write_table([pl.DataFrame({"id": ["", None], "score": 0.5})], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == 'id,score\n"",0.5\n,0.5\n'


@pytest.mark.parametrize(
    ("content", "expected_value"),
    [
        ("id,score\n'-abc,1\n", "'-abc"),
        ('"id","score"\n"\'-abc",1\n', "'-abc"),
        ('id,label\n"\'-a,b",1\n', "'-a,b"),
    ],
    ids=["unquoted", "all text quoted", "quoted for its separator"],
)
def test_an_apostrophe_in_another_file_is_part_of_the_value(content, expected_value, tmp_path):
    [batch] = read_batches(write_file(tmp_path, content))
    assert batch.read_column("id").to_strings() == [expected_value]
