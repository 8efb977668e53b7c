import json

import pytest

from fieldwise.datasets import make_clicks
from fieldwise.losses import TASKS
from fieldwise.model.family import FAMILIES

EXIT_USAGE_ERROR = 2


@pytest.fixture
def data_path(tmp_path):
    path = tmp_path / "rows.csv"
    make_clicks(3000, fields=4, largest=50).write_csv(path)
    return path


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "m.fw"


def test_demo_shows_a_lower_loss_for_ffm_than_for_logistic_regression(cli):
    header, *rows = (line.split() for line in cli("demo", "--rows", 20_000).splitlines())
    log_losses = {row[0]: float(row[header.index("logloss")]) for row in rows}
    assert log_losses["ffm"] < log_losses["linear"]


def test_info_lists_the_settings_and_each_epoch(cli, data_path, model_path):
    cli("train", data_path, "-o", model_path, "--epochs=3", "--factors=5", "--field", "both=c0,c1")
    description = json.loads(cli("info", model_path, "--json"))
    expected = {"solver": "bayes", "n_factors": 5, "n_fields": 3, "rows": 3000}
    assert {key: description[key] for key in expected} == expected
    assert [record["epoch"] for record in description["history"]] == [1, 2, 3]
    assert all(record["seconds"] > 0 for record in description["history"])
    assert "c1      both" in cli("info", model_path)


def test_compare_lists_the_four_families(cli, data_path):
    results = json.loads(cli("compare", data_path, "--json"))
    assert [result["family"] for result in results] == ["linear", "poly2", "fm", "ffm"]
    assert all(0.55 < result["auc"] < 0.9 for result in results)


def test_train_samples_negatives_for_a_log_of_positives(cli, model_path, tmp_path):
    log_path = tmp_path / "log.csv"
    log_path.write_text("user,item\n" + "".join(f"u{i % 8},i{i % 4}\n" for i in range(400)))
    cli("train", log_path, "-o", model_path, "--item-columns", "item", "--negatives", 3)
    query_path = tmp_path / "query.csv"
    query_path.write_text("user,item\nu1,i1\nu1,i2\n")
    positive_score, negative_score = map(float, cli("predict", model_path, query_path).split())
    assert positive_score > 2 * negative_score


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--factors", -1], "--factors is -1"),
        (["--epochs", 0], "--epochs is 0"),
        (["--learning-rate", "nan"], "--learning-rate is nan"),
        (["--solver", "bayes", "--l2", 1], "Use --solver sgd"),
        (["--max-memory", "10"], "Give at least"),
        (["--max-memory", "lots"], "such as 500MB"),
        (["--device", "tpu"], "is not a device"),
        (["--negatives", 2], "--item-columns"),
    ],
)
def test_train_names_an_invalid_setting(cli, data_path, model_path, options, expected_message):
    assert expected_message in cli("train", data_path, "-o", model_path, *options, ok=False)
    assert not model_path.exists()


@pytest.mark.parametrize(("flag", "choices"), [("--task", TASKS), ("--family", FAMILIES)])
def test_an_unknown_choice_is_a_usage_error(process, data_path, model_path, flag, choices):
    result = process("train", data_path, "-o", model_path, flag, "unknown", ok=False)
    assert result.returncode == EXIT_USAGE_ERROR
    assert all(text in result.stderr for text in (flag, "'unknown'", *choices))


@pytest.mark.parametrize(("flag", "choices"), [("--task", TASKS), ("--family", FAMILIES)])
def test_train_help_lists_every_choice(cli, flag, choices):
    words = cli("train", "--help").split()
    metavar = words[words.index(flag) + 1]
    assert set(metavar.strip("<>").split("|")) == set(choices)


def test_train_does_not_overwrite_its_input(cli, data_path):
    assert "also an input" in cli("train", data_path, "-o", data_path, ok=False)
