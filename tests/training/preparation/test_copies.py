"""Copies of rows are left out, and repeated events are kept."""

import warnings

import numpy as np
import polars as pl
import pytest
from additive_log import sample_clicks
from cross_tables import add_times
from numpy.testing import assert_array_equal

from fieldwise import DataSpec, Settings, evaluate, fit
from fieldwise.data.readers import frames
from fieldwise.distributed.simulation import simulate
from fieldwise.errors import FieldwiseWarning
from fieldwise.training.preparation import row_keys
from fieldwise.training.preparation.loading import prepare_training_data
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.update import update

N_ROWS = 2000
TABLE = sample_clicks(N_ROWS)
NARROW_TABLE = TABLE.select("item_id", "slot", "label")
RNG = np.random.default_rng(0)
ROW_INDICES = {
    "twice": np.tile(np.arange(N_ROWS), 2),
    "thrice, shuffled": RNG.permutation(np.tile(np.arange(N_ROWS), 3)),
    "overlap": np.concatenate([np.arange(N_ROWS), np.arange(N_ROWS // 10)]),
    "join": np.repeat(np.arange(N_ROWS), RNG.geometric(0.4, N_ROWS)),
}
SETTINGS = Settings("sgd", validation_fraction=0, threads=1)


def load_data(table, valid=None, **spec_options):
    request = TrainingRequest.open(table, DataSpec(**spec_options), SETTINGS, valid)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FieldwiseWarning)
        return prepare_training_data(request)


def count_training_rows(table, **spec_options):
    return len(load_data(table, **spec_options).problem.examples)


@pytest.mark.parametrize("pattern", ROW_INDICES)
def test_copies_are_left_out(pattern):
    assert count_training_rows(TABLE[ROW_INDICES[pattern]]) == N_ROWS


@pytest.mark.parametrize("pattern", ["twice", "thrice, shuffled", "join"])
def test_copies_are_told_from_repeats_in_a_narrow_table(pattern):
    row_count = count_training_rows(NARROW_TABLE[ROW_INDICES[pattern]])
    assert row_count == pytest.approx(N_ROWS, rel=0.01)


@pytest.mark.parametrize("pattern", ROW_INDICES)
def test_copies_are_found_across_batches_from_a_thinned_sample(pattern, monkeypatch):
    monkeypatch.setattr(row_keys, "MAX_SAMPLE_ROWS", 1500)
    monkeypatch.setattr(frames, "choose_batch_size", lambda _: 700)
    assert count_training_rows(TABLE[ROW_INDICES[pattern]]) == N_ROWS


@pytest.mark.parametrize(
    "table",
    [
        NARROW_TABLE,
        NARROW_TABLE.sort("item_id", "slot"),
        NARROW_TABLE.sort("label", "item_id", "slot"),
        NARROW_TABLE.sort("item_id", "slot", "label"),
        # The label is a function of one skewed id.
        pl.DataFrame({"item_id": RNG.zipf(1.3, 8000) % 900}).with_columns(
            label=pl.col("item_id") % 2
        ),
        # A title is an alias of an id, so it does not make rows less likely to recur.
        pl.DataFrame({"user": np.arange(2000) * 7 % 31, "item": np.arange(2000) // 3 % 20})
        .with_columns(title=pl.format("t{}", "item"), label=pl.col("item") % 2)
        .sample(fraction=1, with_replacement=True, seed=0),
        # Most positives recur, some of them often.
        TABLE[np.repeat(np.arange(N_ROWS), 1 + TABLE["label"] * (RNG.geometric(0.3, N_ROWS) - 1))],
        # A few distinct rows, many times each.
        TABLE[np.tile(np.arange(40), 50)],
        # Some positives recur, among negatives that do not.
        pl.concat([TABLE, TABLE.filter(label=1)[:100], TABLE.filter(label=1)[:30]]),
    ],
)
def test_repeated_events_are_kept(table):
    assert count_training_rows(table) == len(table)


def test_copies_are_found_in_lists_numeric_labels_and_beside_a_unique_id():
    table = TABLE.with_columns(
        tags=pl.concat_list("slot", "item_id").cast(pl.List(pl.String)),
        label=pl.col("label") + pl.col("price"),
    )[ROW_INDICES["twice"]]
    table = table.with_columns(request=pl.format("r{}", pl.int_range(len(table))))
    assert count_training_rows(table, task="regression") == N_ROWS


def test_copies_are_found_in_libffm_text(tmp_path):
    path = tmp_path / "rows.ffm"
    lines = [f"{y} 0:{u}:1 1:{i}:1 2:0:{price}\n" for u, i, _, price, y in TABLE.iter_rows()]
    path.write_text("".join(lines * 2))
    assert count_training_rows(path) == N_ROWS


def test_copies_of_aggregated_rows_are_left_out():
    table = TABLE.group_by("item_id", "slot").agg(pl.col("label").sum(), views=pl.len())
    data = load_data(pl.concat([table, table]), impressions="views")
    assert data.problem.statistics.weight_sum == pytest.approx(N_ROWS)


def test_an_oversampled_class_keeps_its_base_rate():
    table = pl.concat([TABLE, *[TABLE.filter(label=1)] * 3])
    data = load_data(table)
    assert len(data.problem.examples) == N_ROWS
    assert data.target.shift == pytest.approx(np.log(4))


def test_validation_rows_that_copy_training_rows_do_not_validate():
    new_rows = sample_clicks(300, seed=1)
    data = load_data(TABLE, valid=pl.concat([TABLE[:500], new_rows]))
    assert (len(data.problem.examples), len(data.validator.examples)) == (N_ROWS, 300)
    assert load_data(TABLE, valid=TABLE).validator is None


@pytest.mark.parametrize("solver", ["bayes", "sgd"])
def test_a_doubled_table_gives_the_model_and_the_metrics_of_the_table(solver):
    settings = Settings(solver, threads=1, max_epochs=3)
    expected = fit(TABLE, settings=settings)
    with pytest.warns(FieldwiseWarning, match="2,000 of 4,000 rows are copies"):
        actual = fit(TABLE[ROW_INDICES["twice"]], settings=settings)
    assert_array_equal(actual.predict(TABLE), expected.predict(TABLE))
    assert actual.training["metrics"] == expected.training["metrics"]


def test_workers_find_copies_in_other_shards():
    table = TABLE[ROW_INDICES["join"]]
    with pytest.warns(FieldwiseWarning, match="copies"):
        model = simulate(table, settings=Settings(threads=1), workers=3)
    assert model.training["rows"] + model.training["validation_rows"] == N_ROWS
    assert evaluate(model, sample_clicks(5000, seed=1))["normalized_entropy"] < 0.95


def test_an_update_leaves_out_copies():
    model = fit(sample_clicks(1000, seed=1), settings=SETTINGS)
    with pytest.warns(FieldwiseWarning, match="copies"):
        actual = update(model, TABLE[ROW_INDICES["twice"]])
    assert_array_equal(actual.predict(TABLE), update(model, TABLE).predict(TABLE))


def add_random_tags(table, *names):
    rng = np.random.default_rng(len(table))
    return table.with_columns(
        **{name: rng.integers(50, size=len(table)).astype(str) for name in names}
    )


@pytest.mark.parametrize(
    "table",
    [
        add_random_tags(TABLE[ROW_INDICES["join"]], "tag", "color", "size"),
        add_random_tags(TABLE[ROW_INDICES["thrice, shuffled"]], "tag"),
        add_times(TABLE[ROW_INDICES["twice"]]),
    ],
)
def test_copies_that_differ_in_added_columns_are_left_out(table):
    assert count_training_rows(table) == N_ROWS
    assert count_training_rows(table, keep_copies=True) == len(table)


def test_events_that_recur_in_the_validation_rows_are_kept():
    table = add_random_tags(TABLE[ROW_INDICES["thrice, shuffled"]], "tag").unique(
        maintain_order=True
    )
    assert load_data(table[:5000], valid=table[5000:]).n_copies == 0
    other_events = add_random_tags(sample_clicks(500, seed=1), "tag")
    assert len(load_data(table, valid=other_events).problem.examples) == N_ROWS


def test_the_rows_of_a_session_or_of_a_frequent_id_are_kept():
    sessions = TABLE[ROW_INDICES["join"]]
    labels = np.random.default_rng(0).permutation(sessions["label"])
    users = TABLE[np.repeat(np.arange(150), 20)]  # The user determines the label.
    for table in sessions.with_columns(label=labels), users:
        table = add_random_tags(table, "page", "color", "size")
        assert count_training_rows(table) == len(table)
