import pytest

from fieldwise import FFMClassifier, FieldwiseError, Settings
from fieldwise.cli.flag_names import replace_parameters

TRAIN_FLAGS = {"--column", "--cross", "--encoding", "--factors", "--keep-copies", "--solver"}
ALL_FLAGS = TRAIN_FLAGS | {"--columns", "--bits"}


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ("`n_factors`", "--factors"),
        ("`bits`", "--bits"),
        ("`solver='sgd'`", "--solver sgd"),
        ("`keep_copies=True`", "--keep-copies"),
        ("`crosses=None`", "--no-crosses"),
        ("`crosses=[('a', 'b')]`", "--cross a,b"),
        ("`columns={'zip code': 'text'}`", "--column 'zip code=text'"),
        ("`scan_files(encoding=...)`", "--encoding"),
        ("`scan_files(encoding='latin-1')`", "--encoding latin-1"),
        ("`predict`", "`predict`"),
        ("`fieldwise import`", "`fieldwise import`"),
    ],
)
def test_a_parameter_becomes_its_flag(parameter, expected):
    assert replace_parameters(f"Use {parameter}.", TRAIN_FLAGS, ALL_FLAGS) == f"Use {expected}."


def test_the_flag_of_the_running_command_takes_precedence():
    assert replace_parameters("`columns`", {"--columns"}, ALL_FLAGS) == "--columns"


def test_each_interface_names_its_own_option(cli, tmp_path):
    assert "--seed is -1" in cli("train", "rows.csv", "-o", tmp_path / "m", "--seed=-1", ok=False)
    with pytest.raises(FieldwiseError, match="`seed` is -1"):
        Settings(seed=-1)
    with pytest.raises(FieldwiseError, match="`random_state` is -1"):
        FFMClassifier(random_state=-1).fit([[0], [1]], [0, 1])
    with pytest.raises(FieldwiseError, match="use `y > threshold` or `FFMRegressor`"):
        FFMClassifier().fit({"a": [1, 2, 3], "y": [0.5, 1.5, 2.5]}, "y")
