from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from positive_logs import compute_style_precision, list_top_items, make_purchases, make_reads

from fieldwise import DataSpec, FFMRanker, FieldwiseError, Settings, evaluate_ranking, fit
from fieldwise.datasets import load_movielens
from fieldwise.training.base.observer import Observer
from fieldwise.training.driver import Interrupted
from fieldwise.training.positives import periods
from fieldwise.training.positives.penalties import PenaltyScales
from fieldwise.training.positives.search import PenaltySearch

PURCHASES = make_purchases()
IDS = PURCHASES.select("user", "item")
USERS = PURCHASES.select("user", "region").unique(maintain_order=True)
ITEMS = PURCHASES.select("item", "style").unique(maintain_order=True)
READS = make_reads()
MOVIELENS = Path(__file__).parents[4] / "shared/data/ml-100k"


def create_ranker(*item_columns, **options):
    return FFMRanker(item_columns=["item", *item_columns], **options)


def test_users_get_the_items_of_their_style():
    ranker = create_ranker().fit(IDS)
    assert compute_style_precision(ranker, USERS, ITEMS) > 0.98
    lists = ranker.recommend(USERS, ITEMS, 3, exclude=IDS)
    assert lists.join(IDS, on=["user", "item"]).is_empty()
    assert_allclose(lists["score"], ranker.predict(lists), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*not seen in training")
def test_side_columns_rank_unknown_items_and_users():
    ranker = create_ranker("style").fit(PURCHASES)
    new_items = ITEMS.with_columns(pl.col("item") + 1000)
    new_users = USERS.with_columns(pl.col("user") + 1000)
    assert compute_style_precision(ranker, USERS, new_items) > 0.98
    assert compute_style_precision(ranker, new_users, ITEMS) > 0.98


def test_a_catalogue_supplies_the_item_columns():
    expected = create_ranker("style").fit(PURCHASES).predict(PURCHASES)
    outdated = ITEMS.with_columns(style=pl.lit("old"))
    ranker = create_ranker("style").fit(PURCHASES.drop("style"), items=pl.concat([outdated, ITEMS]))
    assert_allclose(ranker.predict(PURCHASES), expected, atol=1e-5)


def test_column_order_and_a_date_of_birth_do_not_change_the_roles():
    days = [date(2020, 1, 1) + timedelta(int(day)) for day in np.arange(len(IDS)) // 7]
    log = IDS.with_columns(
        day=pl.Series(days),
        born=pl.date(1900 + pl.col("user"), 1, 1),
        order_id=pl.format("o{}", pl.int_range(pl.len()) // 2),
    )
    first, second = (
        create_ranker().fit(log.select(names)) for names in (log.columns, log.columns[::-1])
    )
    assert (first.model_.target.context_id, first.model_.training["time_column"]) == ("user", "day")
    assert set(first.model_.encoder.required_columns) == {"user", "item", "born", "order_id"}
    assert_allclose(first.predict(log), second.predict(log), atol=1e-5)


def test_a_weight_counts_like_repeated_rows_in_any_unit():
    weights = np.where(IDS["item"] == 7, 30.0, 1.0)
    ranker = create_ranker(n_factors=0).fit(IDS, sample_weight=weights)
    repeated = create_ranker(n_factors=0).fit(
        IDS[np.repeat(np.arange(len(IDS)), weights.astype(int))]
    )
    assert list_top_items(ranker, ITEMS["item"], 1) == [7]
    assert_allclose(ranker.predict(IDS), repeated.predict(IDS), atol=0.5)
    scaled = create_ranker(n_factors=0).fit(IDS, sample_weight=weights / 1024)
    assert_allclose(scaled.predict(IDS), ranker.predict(IDS), atol=0.2)


def test_a_context_with_many_positives_is_split_without_losing_any(monkeypatch):
    monkeypatch.setattr(periods, "MAX_CONTEXT_POSITIVES", 4)
    assert compute_style_precision(create_ranker().fit(IDS), USERS, ITEMS) > 0.98


@pytest.mark.parametrize(
    ("log", "time_column", "is_recent"),
    [
        (READS.drop("time"), None, True),
        (READS.sample(fraction=1, shuffle=True, seed=0), "time", True),
        (READS.drop("time").reverse(), None, False),
        (READS.drop("time").sort("item"), None, False),
        (READS.drop("time").sort(pl.col("user") % 2, maintain_order=True), None, False),
    ],
    ids=["ordered", "time column", "reversed", "by item", "by user group"],
)
def test_only_rows_in_time_order_give_recent_popularity(log, time_column, is_recent):
    ranker = create_ranker(time_column=time_column, l2=1, max_epochs=2).fit(log)
    if is_recent:
        assert min(list_top_items(ranker, range(200))) > 185
    else:
        assert_array_equal(ranker.model_.state["mixture"][:-1], 0)


def test_the_search_gives_the_same_model_on_any_number_of_threads():
    log = make_purchases(n_users=520).sort("item")
    first, second = (create_ranker("style", n_jobs=n, max_epochs=4).fit(log) for n in (1, 3))
    assert_array_equal(first.model_.parameters.table, second.model_.parameters.table)
    assert first.model_.training["trials"] >= 5
    # Validation rows are random, although the log is sorted by item.
    assert first.model_.training["metrics"]["ndcg@10"] > 0.3


@pytest.mark.parametrize(("l2", "side_l2"), [(0.55, 0.1), (0.1, 2.0), (2.0, 0.03)])
def test_the_search_finds_the_maximum_if_it_exceeds_noise(l2, side_l2):
    def evaluate_scales(scales, on_progress):
        return {"ndcg@10": 1 - (np.log(np.divide(scales, (l2, side_l2))) ** 2).sum() / 50}

    for n_rows, expected in (10**12, PenaltyScales(l2, side_l2)), (1, PenaltyScales()):
        search = PenaltySearch(evaluate_scales, n_rows, 1, Observer())
        assert search.select_scales(has_side_columns=True) == pytest.approx(expected)


def test_validation_rows_are_measured_like_evaluate_ranking():
    training, validation = IDS[:1000], IDS[1000:]
    model = create_ranker().fit(training, X_val=validation).model_
    expected = evaluate_ranking(model, validation, ITEMS, exclude=training)["ndcg@10"]
    assert model.training["metrics"] == {"ndcg@10": pytest.approx(expected)}
    assert (model.training["rows"], model.training["validation_rows"]) == (1000, 200)


def test_an_interrupt_gives_the_model_so_far():
    class InterruptingObserver(Observer):
        def on_progress(self, task, done, total):
            if task == "Training" and done >= 0.5:
                raise KeyboardInterrupt

    with pytest.raises(Interrupted) as caught:
        fit(
            IDS,
            DataSpec(item_columns=["item"]),
            Settings(max_epochs=20),
            None,
            InterruptingObserver(),
        )
    assert caught.value.model.training["best_epoch"] == 10
    assert compute_style_precision(caught.value.model, USERS, ITEMS) > 0.9


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (IDS[:0], {}, "has no rows"),
        (IDS.with_columns(item=3), {}, "'item' has fewer than two items"),
        (IDS, {"min_count": 1000}, "Lower `min_count`"),
        (IDS.select("item"), {}, "no column that identifies a context"),
        (IDS, {"context_id": "item"}, "both the context's id and an item column"),
        (IDS, {"context_id": "buyer"}, "no column 'buyer'"),
        (IDS, {"columns": {"item": "ignore"}}, "it is ignored"),
        (IDS, {"columns": {"item": "number"}}, "its role cannot be number"),
        (IDS, {"family": "fm"}, "`family` does not apply"),
        (IDS, {"learning_rate": 1e20}, "diverged"),
        (IDS.with_columns(label=0), {}, "row 0: column 'label' holds '0'.*log of positives"),
        (IDS.with_columns(pl.col("item").shift(-1)), {}, "row 1199: column 'item' has no item id"),
    ],
)
def test_bad_input_is_refused(log, options, message):
    with pytest.raises(FieldwiseError, match=message):
        create_ranker(**options).fit(log)


@pytest.mark.skipif(not MOVIELENS.exists(), reason="MovieLens 100K is absent")
def test_movielens_is_ranked_better_than_by_a_tuned_als():
    pairs = load_movielens(MOVIELENS).filter(label=1).select("user_id", "item_id")
    pairs = pairs[np.random.RandomState(0).permutation(len(pairs))]
    training, known = pairs[: int(0.8 * len(pairs))], pairs[: int(0.9 * len(pairs))]
    model = FFMRanker(item_columns=["item_id"]).fit(training).model_
    metrics = evaluate_ranking(model, pairs[len(known) :], training, exclude=known)
    assert metrics["ndcg@10"] > 0.241
