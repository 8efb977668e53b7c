"""Train rankers on slates through `fit`, `update` and the command."""

import json
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import ndcg_score

from fieldwise import DataSpec, FieldwiseError, Settings, evaluate, fit, load
from fieldwise.data.encoding import store
from fieldwise.distributed import simulate
from fieldwise.training.base.observer import Observer
from fieldwise.training.crosses.folds import choose_folds
from fieldwise.training.preparation.loading import prepare_training_data
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.sgd import cpu_backend
from fieldwise.training.update import update

SLATE_SIZE = 6
SPEC = DataSpec(group="slate")
SETTINGS = Settings("sgd", max_epochs=3, learning_rate=0.5, l2=3, effort=0.5, threads=1)
ITEM_EFFECTS = np.random.default_rng(0).normal(0, 0.7, 40)


def make_slates(n_slates, seed=0, *, is_graded=False):
    """A high `price` lowers a row's rank, but marks the slates that have high labels."""
    rng = np.random.default_rng(seed)
    slates = np.repeat(np.arange(n_slates), SLATE_SIZE)
    levels = rng.normal(0, 2, n_slates)[slates]
    items = rng.integers(0, len(ITEM_EFFECTS), len(slates))
    prices = levels + rng.normal(0, 1, len(slates))
    utilities = ITEM_EFFECTS[items] - prices + 2 * levels + rng.logistic(0, 0.5, len(slates))
    return pl.DataFrame(
        {
            "slate": [f"s{slate}" for slate in slates],
            "item": [f"i{item}" for item in items],
            "price": prices,
            "label": np.digitize(utilities, [-1, 1, 3] if is_graded else [0]),
        }
    )


def compute_ndcg(model, table):
    """`table` has adjacent slates."""
    gains = 2.0 ** table["label"].to_numpy().reshape(-1, SLATE_SIZE) - 1
    scores = model.predict(table.drop("slate", "label")).reshape(-1, SLATE_SIZE)
    return ndcg_score(gains[gains.any(axis=1)], scores[gains.any(axis=1)], k=10)


def prepare_data(table, spec=SPEC):
    return prepare_training_data(TrainingRequest.open(table, spec, SETTINGS))


@cache
def get_ranker():
    return fit(TABLE, SPEC, SETTINGS)


TABLE = make_slates(600)
TEST = make_slates(400, seed=1)


@pytest.mark.parametrize("is_graded", [False, True])
def test_a_ranker_ignores_the_level_of_a_slate_that_misleads_a_pointwise_model(is_graded):
    table, test = (make_slates(600, seed, is_graded=is_graded) for seed in (0, 1))
    ranker = fit(table.sample(fraction=1, shuffle=True, seed=0), SPEC, SETTINGS)
    regressor = fit(table.drop("slate"), DataSpec(task="regression"), SETTINGS)
    assert ranker.encoder.field_names == ["item", "price"]
    assert compute_ndcg(ranker, test) > compute_ndcg(regressor, test) + 0.05


def test_training_keeps_the_epoch_with_the_highest_validation_ndcg():
    settings = replace(SETTINGS, max_epochs=40, patience=2, l2=0.01, learning_rate=1)
    model = fit(TABLE, SPEC, settings, valid=TEST.sample(fraction=1, shuffle=True, seed=0))
    ndcgs = [record["ndcg@10"] for record in model.training["history"]]
    assert model.training["best_epoch"] == np.argmax(ndcgs) + 1 < len(ndcgs) < 40
    assert_allclose(model.training["metrics"]["ndcg@10"], compute_ndcg(model, TEST))


def test_the_validation_ndcg_weights_groups_as_evaluate_does():
    weights = np.random.default_rng(0).uniform(0.5, 2, len(TABLE))
    table, valid = (rows.with_columns(weight=weights[: len(rows)]) for rows in (TABLE, TEST))
    model = fit(table, replace(SPEC, weight="weight"), SETTINGS, valid)
    assert_allclose(model.training["metrics"]["ndcg@10"], evaluate(model, valid)["ndcg@10"], 1e-6)


def test_the_search_keeps_the_softmax_where_the_pointwise_sampler_loses():
    model = fit(TABLE, SPEC, Settings(max_epochs=2, n_factors=4, threads=1), valid=TEST)
    assert model.training["solver"] == "sgd"


@pytest.mark.parametrize("is_graded", [False, True])
def test_the_sampler_ranks_if_the_labels_are_comparable_between_slates(is_graded):
    """Most slates have equal labels, so a softmax learns little."""
    table = make_slates(300).with_columns(pl.col("item").first().over("slate"))
    table, valid = (
        rows.drop("price").with_columns(
            label=(pl.col("item").str.slice(1).cast(int) % 2) * (1 + is_graded)
        )
        for rows in (pl.concat([table, TEST[-SLATE_SIZE:]]), TEST)
    )
    model = fit(table, SPEC, Settings(max_epochs=2, threads=1), valid=valid)
    assert (model.training["solver"], model.target.task) == ("bayes", "ranking")
    assert compute_ndcg(model, valid) > 0.99
    assert compute_ndcg(update(model, valid, settings=Settings(threads=1)), valid) > 0.99


def test_sample_weights_decide_between_slates_that_disagree():
    table = pl.DataFrame(
        {"slate": np.arange(400) // 2, "item": ["a", "b"] * 200, "label": [1, 0, 0, 1] * 100}
    )
    for weights, sign in ([3.5, 3.5, 1, 1], 1), ([1, 1, 3.5, 3.5], -1):
        weighted = table.with_columns(weight=np.tile(weights, 100))
        scores = fit(weighted, replace(SPEC, weight="weight"), SETTINGS).predict(table[:2])
        assert sign * (scores[0] - scores[1]) > 0.5


def test_scattered_groups_become_adjacent_in_windows_on_disk(monkeypatch):
    monkeypatch.setattr(store, "BLOCK_ENTRIES", 32)
    monkeypatch.setattr(store, "MAX_IN_MEMORY_BYTES", 0)
    data = prepare_data(TABLE.sample(fraction=1, shuffle=True, seed=0))
    windows = [*data.problem.examples.iter_windows(), *data.validator.examples.iter_windows()]
    assert len(windows) > 3
    assert all((np.diff(window.find_group_bounds()) == SLATE_SIZE).all() for window in windows)
    assert sum(map(len, windows)) == len(TABLE)
    assert sum(window.labels.sum() for window in windows) == TABLE["label"].sum()
    assert 0.07 < len(data.validator.examples) / len(TABLE) < 0.13


def test_validation_by_time_takes_the_latest_whole_groups():
    table = TABLE.with_columns(pl.col("slate").str.slice(1).cast(int), tick=-np.arange(len(TABLE)))
    data = prepare_data(table, replace(SPEC, time_column="tick"))
    groups = data.validator.examples.load_all().groups
    assert_array_equal(groups, table["slate"][: len(groups)])
    assert len(groups) % SLATE_SIZE == 0


@pytest.mark.parametrize("has_times", [False, True])
def test_the_rows_of_a_group_share_the_fold_of_their_target_statistics(has_times):
    hours = np.arange(len(TABLE)) + 200 * (np.arange(len(TABLE)) % SLATE_SIZE)
    times = [datetime(2024, 1, 1) + timedelta(hours=int(hour)) for hour in hours]
    data = prepare_data(TABLE.with_columns(time=pl.Series(times)) if has_times else TABLE)
    folds = choose_folds(data, None).assign_training_rows(data.problem.examples.load_all())
    assert len(set(folds)) > 5
    assert not np.ptp(folds.reshape(-1, SLATE_SIZE), axis=1).any()


def test_an_update_keeps_the_group_and_learns_a_new_item(tmp_path):
    get_ranker().save(tmp_path / "model.fw")
    is_first_row = pl.int_range(pl.len()) % SLATE_SIZE == 0
    rows = TEST.with_columns(
        item=pl.when(is_first_row).then(pl.lit("new")).otherwise("item"),
        label=is_first_row.cast(int),
    )
    model = update(load(tmp_path / "model.fw"), rows, settings=Settings(threads=1))
    assert model.target.group == "slate"
    assert compute_ndcg(get_ranker(), rows) < model.training["progressive"]["ndcg@10"]
    assert compute_ndcg(model, rows) > 0.9
    assert update(model, rows[1:3]).training["updates"] == 2  # Both labels are 0.
    with pytest.raises(FieldwiseError, match="no column 'slate'"):
        update(model, rows.drop("slate"))


def test_any_number_of_threads_gives_the_same_weights(monkeypatch):
    monkeypatch.setattr(cpu_backend, "MIN_PARALLEL_STEP_FLOATS", 0)
    columns = np.random.default_rng(0).integers(0, 5, (22, 300))
    table = TABLE[:300].with_columns(**{f"c{i}": values for i, values in enumerate(columns)})
    serial, parallel = (
        fit(table, SPEC, replace(SETTINGS, max_epochs=1, n_factors=4, threads=threads)).parameters
        for threads in (1, 2)
    )
    assert_array_equal(serial.table, parallel.table)
    assert_array_equal(serial.linear, parallel.linear)


class ExitingObserver(Observer):
    def on_progress(self, task, done, total):
        if task == "Epoch 1" and done >= 0.6:
            raise SystemExit


@pytest.mark.parametrize("is_update", [False, True])
def test_a_run_resumes_from_a_checkpoint_to_the_same_model(is_update, tmp_path):
    train = partial(update, get_ranker(), TEST) if is_update else partial(fit, TABLE)
    expected = train(SPEC, SETTINGS)
    settings = replace(SETTINGS, checkpoint=tmp_path / "checkpoint", checkpoint_seconds=0)
    with pytest.raises(SystemExit):
        train(SPEC, settings, observer=ExitingObserver())
    assert settings.checkpoint.exists()
    resumed = train(SPEC, settings)
    assert_array_equal(resumed.parameters.table, expected.parameters.table)
    assert resumed.training.get("progressive") == expected.training.get("progressive")


@pytest.mark.parametrize(
    ("table", "spec", "message"),
    [
        (TABLE, DataSpec(task="ranking"), "no group. Name the column .* `group`"),
        (TABLE.drop("slate"), SPEC, "has no column 'slate'"),
        (TABLE, DataSpec(group="label"), "both the group and the label"),
        (TABLE, replace(SPEC, columns={"slate": "category"}), "the group, which is not an input"),
        (TABLE.with_columns(pl.col("slate").replace("s1", None)), SPEC, "row 6.*has no group"),
        (TABLE.with_columns(pl.col("label") - 1), SPEC, "holds '-1', .* relevance from 0"),
        (TABLE.with_columns(slate="label"), SPEC, "no group .* has two different labels"),
        (TABLE, replace(SPEC, impressions="price"), "leave out `impressions`"),
    ],
)
def test_unusable_slates_are_rejected(table, spec, message):
    with pytest.raises(FieldwiseError, match=message):
        fit(table, spec, SETTINGS)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (partial(fit, settings=Settings("bayes")), "leave out `solver`"),
        (partial(fit, settings=Settings(negative_rate=0.5)), "leave out `negative_rate`"),
        (partial(fit, valid=TEST.with_columns(label=0)), "two different labels"),
        (partial(simulate, workers=2), "Leave out `workers`"),
    ],
)
def test_unusable_options_are_rejected(train, message):
    with pytest.raises(FieldwiseError, match=message):
        train(TABLE, SPEC)


def test_the_command_ranks_libsvm_text_by_its_query_ids(tmp_path, cli):
    data_path, model_path = tmp_path / "rows.libsvm", tmp_path / "model.fw"
    rows = TABLE.select("label", pl.col("slate", "item").str.slice(1).cast(int))
    data_path.write_text("".join(f"{y} qid:{query} {item}:1\n" for y, query, item in rows.rows()))
    options = "--task", "ranking", "--group", "qid", "--epochs", 2, "--threads", 1
    assert "validation NDCG@10 0." in cli("train", data_path, "-o", model_path, *options)
    assert json.loads(cli("info", model_path, "--json"))["group"] == "qid"
    assert np.corrcoef(load(model_path).predict(data_path), ITEM_EFFECTS[rows["item"]])[0, 1] > 0.7
