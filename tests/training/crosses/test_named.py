"""Crosses that the user names, through the estimators and the command."""

import polars as pl
import pytest
from cross_tables import add_times, make_memory_table

import fieldwise
from fieldwise import FFMClassifier, FieldwiseError

TABLE = add_times(make_memory_table(600)).with_columns(tags=pl.lit(["a", "b"]))


def fit_classifier(**parameters):
    classifier = FFMClassifier(solver="sgd", max_epochs=1, **parameters)
    return classifier.fit(TABLE.drop("label"), TABLE["label"])


def test_members_are_names_in_any_case_or_indices_or_parts_of_dates():
    crosses = [("USER_ID", 1), ("item_id", "user_id"), ("time.weekday", "device_id")]
    names = [cross.name for cross in fit_classifier(crosses=crosses).model_.encoder.crosses]
    assert [name.removeprefix("mean(").removesuffix(")") for name in names] == [
        "item_id*user_id",
        "device_id*time.weekday",
    ]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"crosses": "none"}, "Give 'auto', None, or a list of tuples"),
        ({"crosses": ["user_id", "item_id"]}, "list of tuples"),
        ({"crosses": [("user_id",)]}, "2 to 6 columns"),
        ({"crosses": [("user_id", "item_id")] * 65}, "at most 64"),
        ({"crosses": [("user_id", "user_id")]}, "repeats a column"),
        ({"crosses": [("user_id", "shop")]}, "'shop', which is not an input"),
        ({"crosses": [("user_id", "tags")]}, "'tags', which holds lists"),
        ({"crosses": [("user_id", "item_id")], "family": "fm"}, "Use ffm or linear"),
    ],
)
def test_an_invalid_cross_is_refused_with_its_cause(parameters, message):
    with pytest.raises(FieldwiseError, match=message):
        fit_classifier(**parameters)


def test_the_command_takes_crosses(cli, tmp_path):
    data_path = tmp_path / "rows.parquet"
    model_path = tmp_path / "model.fw"
    TABLE.write_parquet(data_path)
    command = "train", data_path, "-o", model_path, "--solver", "sgd", "--cross", "user_id,item_id"
    cli(*command)
    assert fieldwise.load(model_path).encoder.field_names[-1] == "mean(item_id*user_id)"
    assert "contradicts --cross" in cli(*command, "--no-crosses", ok=False)


def test_sparse_text_has_no_columns_to_cross(cli, tmp_path):
    (tmp_path / "rows.ffm").write_text("1 0:1:1 1:2:1\n0 0:3:1 1:2:1\n")
    command = "train", tmp_path / "rows.ffm", "-o", tmp_path / "model.fw", "--cross", "0,1"
    assert "Give a table" in cli(*command, ok=False)
