import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fieldwise import FFMClassifier, FieldwiseError
from fieldwise.data import negatives
from fieldwise.data.negatives import WithNegatives, sample_negatives
from fieldwise.training.fit import fit
from fieldwise.training.retrieval import evaluate_ranking
from fieldwise.training.settings import Settings

LOG = pl.DataFrame({"user": ["a", "a", "b", "c"], "item": [1, 2, 3, 1], "hour": [9, 10, 11, 12]})


def read_rows(source):
    """Return every row of `source` as a tuple of strings."""
    rows = []
    for load_batch in source.iter_batch_loaders():
        batch = load_batch()
        rows += zip(*(batch.read_column(name).to_strings() for name in batch.names), strict=True)
    return rows


def make_tags(item):
    return [f"t{item}"] * (item % 3)


@given(
    pairs=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9))), n_negatives=st.integers(1, 5)
)
def test_negatives_are_logged_items_that_the_log_never_pairs_with_the_context(pairs, n_negatives):
    pairs = [*pairs, (7, 0), (8, 1)]  # These two ensure that a negative exists.
    rows = [(user, item, make_tags(item)) for user, item in pairs]
    log = pl.DataFrame(rows, ["user", "item", "tags"], orient="row")
    X, y = sample_negatives(log, ["item", "tags"], n_negatives)
    assert X.filter(y == 1).equals(log)
    assert 0 < np.sum(y == 0) <= n_negatives * len(log)
    for user, item, tags in X.filter(y == 0).rows():
        assert (user, item) not in pairs
        assert item in log["item"]
        assert tags == make_tags(item)


def test_items_are_sampled_uniformly_with_the_columns_of_any_of_their_rows():
    log = pl.DataFrame({"user": range(400), "item": [0] * 380 + [*range(1, 21)]})
    X, y = sample_negatives(log.with_columns(price=pl.col("user") % 2), ["item", "price"], 50)
    assert np.sum(y == 0) == 50 * 400
    item_counts = np.bincount(X.filter(y == 0, pl.col("user") < 380)["item"])
    expected_count = 380 * 50 / 20
    assert item_counts[0] == 0
    assert np.abs(item_counts[1:] - expected_count).max() < 130
    assert set(X.filter(y == 0, item=0)["price"]) == {0, 1}


def test_the_source_is_deterministic_and_matches_sample_negatives():
    source = WithNegatives(LOG, ["item"], 6, seed=3)
    rows = read_rows(source)
    assert read_rows(source) == rows
    assert read_rows(WithNegatives(LOG, ["item"], 6, seed=4)) != rows
    X, y = sample_negatives(LOG, ["item"], 6, seed=3)
    assert X.with_columns(label=y).cast(pl.String).rows() == rows
    pandas_log = LOG.to_pandas().set_index(pd.Index([5, 5, 1, 0]))
    pandas_X, _ = sample_negatives(pandas_log, "item", 6, seed=3)
    assert pl.from_pandas(pandas_X).equals(X)


def test_items_are_sampled_across_files_of_different_formats(tmp_path, monkeypatch):
    monkeypatch.setattr(negatives, "BATCH_ROWS", 31)
    (tmp_path / "1.csv").write_text("user,item,tags,label\na,1,x|y,1\na,2,z,1\n")
    parquet_columns = {"tags": [["p", "q"]], "item": [3], "user": ["b"], "label": [True]}
    pl.DataFrame(parquet_columns).write_parquet(tmp_path / "2.parquet")
    rows = read_rows(WithNegatives(tmp_path, ["item", "tags"], 30))
    negative_rows = {(user, item, tags) for user, item, tags, label in rows if label == "0"}
    assert negative_rows == {("a", "3", "p|q"), ("b", "1", "x|y"), ("b", "2", "z")}
    positive_rows = [(user, item) for user, item, _, label in rows if label == "1"]
    assert positive_rows == [("a", "1"), ("a", "2"), ("b", "3")]


@pytest.mark.parametrize(
    ("log", "item_columns", "n_negatives", "message"),
    [
        (LOG, ["item"], 0, "`negatives` is 0"),
        (LOG, ["sku"], 1, "no column 'sku'"),
        (LOG, [], 1, "needs both item columns and a context column"),
        (LOG, LOG.columns, 1, "needs both item columns and a context column"),
        (LOG.with_columns(label=pl.Series([1, 1, 0, 1])), ["item"], 1, "row 2.*log of positives"),
        (LOG.head(2), ["item"], 1, "pairs every 'user' with every 'item'"),
        (LOG.head(0), ["item"], 1, "has no rows"),
        (np.zeros((3, 2)), ["x0"], 1, "table with a header"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(log, item_columns, n_negatives, message):
    with pytest.raises(FieldwiseError, match=message):
        WithNegatives(log, item_columns, n_negatives)


def test_a_model_learns_user_preferences_from_a_log_of_positives():
    # There are 4 groups of 12 items. Each user chooses 8 items from one group.
    rng = np.random.default_rng(0)
    rows = [
        (f"u{user}", f"i{item}")
        for user in range(60)
        for item in rng.permutation(12)[:8] * 4 + user % 4
    ]
    log = pl.DataFrame(rows, ["user", "item"], orient="row")
    validation_log = log[::8]
    training_log = log.filter(pl.int_range(pl.len()) % 8 > 0)
    items = log.select("item").unique()
    estimator = FFMClassifier(random_state=0, n_jobs=1)
    estimator.fit(*sample_negatives(training_log, ["item"]))
    source_model = fit(WithNegatives(training_log, ["item"]), settings=Settings(threads=1))
    for model in source_model, estimator.model_:
        metrics = evaluate_ranking(model, validation_log, items, 5, training_log)
        # 5 of the 41 candidates are in the user's group. A random ranking has a recall of 12%.
        assert metrics["recall@5"] > 0.8
