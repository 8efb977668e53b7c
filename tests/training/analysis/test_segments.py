import json
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from random_models import fit_random_model, get_shop_model, make_shop_table

from fieldwise import FieldwiseError, evaluate
from fieldwise.data.readers import frames
from fieldwise.training.analysis import segment_keys, segments

ROWS = make_shop_table(600, seed=1)
TIMES = pd.Series(pd.Timestamp("2023-12-01") + pd.to_timedelta(np.arange(600) * 317, "min"))


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(frames, "_MAX_BATCH_ROWS", 250)


def count_segment_rows(by, rows=ROWS, model=None):
    results = evaluate(model or get_shop_model(), rows, by=by)["segments"]
    return {segment["segment"]: segment["rows"] for segment in results}


def test_several_columns_give_a_segment_for_each_combination():
    model = get_shop_model()
    results = evaluate(model, ROWS, by=["colour", "tags"])["segments"]
    assert results == evaluate(model, ROWS, by="colour,tags")["segments"]
    pairs = Counter((row["colour"], tag) for row in ROWS.to_dicts() for tag in set(row["tags"]))
    assert [segment["rows"] for segment in results] == sorted(pairs.values(), reverse=True)
    for segment in results[:: len(results) - 1]:
        name = segment.pop("segment")
        has_colour = pl.col("colour").eq_missing(name["colour"])
        rows = ROWS.filter(has_colour & pl.col("tags").list.contains(name["tags"]))
        assert segment == pytest.approx(evaluate(model, rows))


def test_a_list_in_text_is_split_as_the_model_splits_it():
    rows = ROWS.filter(pl.col("tags").list.len() > 0)
    text_rows = rows.with_columns(pl.col("tags").list.join("|"))
    assert count_segment_rows("tags", text_rows) == count_segment_rows("tags", rows)


def test_a_column_name_precedes_a_suffix_and_a_comma():
    rows = ROWS.with_columns(**{"when.hour": pl.lit("x"), "a,b": pl.lit("y")})
    assert count_segment_rows("when.hour", rows) == {"x": 600}
    assert count_segment_rows("a,b", rows) == {"y": 600}


@pytest.mark.parametrize(("by", "n_bins"), [("price", 10), ("price.bins=4", 4), ("cost", 10)])
def test_numbers_get_quantile_bins_whose_names_give_their_rows(by, n_bins):
    rows = ROWS.with_columns(pl.when(pl.col("age") > 20).then("price")).with_columns(cost="price")
    counts = count_segment_rows(by, rows)
    assert counts.pop(None) == rows["price"].null_count()
    edges = [float(name.strip("[>= ").split(",")[0]) for name in list(counts)[1:]]
    expected, _ = np.histogram(rows["price"].drop_nulls(), [-np.inf, *edges, np.inf])
    assert list(counts.values()) == expected.tolist()
    assert expected == pytest.approx([expected.sum() / n_bins] * n_bins, rel=0.2)


def test_a_frequent_number_leaves_bins_for_the_others():
    rows = ROWS.with_columns(cost=np.maximum(np.arange(600) - 509, 0) / 4)
    assert list(count_segment_rows("cost", rows).values()) == [510, *[10] * 9]


def test_edges_and_values_override_the_bins():
    counts = Counter(ROWS["age"])
    expected = {"< 30": counts[20], "[30, 35.5)": counts[30], ">= 35.5": counts[40]}
    assert count_segment_rows("age.edges=30/35.5") == expected
    assert len(count_segment_rows("price.values")) == ROWS["price"].n_unique()


def test_ids_dates_and_few_numbers_keep_their_values():
    rows = ROWS.with_columns(
        price=np.arange(600) % 31 / 2,
        shop=np.arange(600) % 200,
        date=pl.col("when").dt.date(),
        code=pl.Series([*map(str, np.arange(599) % 9 / 2), "none of these"]),
    )
    for column in "sku", "price", "shop", "date", "code":
        counts = list(count_segment_rows(column, rows).values())
        assert counts == sorted(rows[column].unique_counts(), reverse=True)


@pytest.mark.parametrize(
    ("suffix", "names"),
    [
        (".hour", TIMES.dt.hour),
        (".day", TIMES.dt.date),
        (".week", TIMES.dt.to_period("W").dt.start_time.dt.date),
        ("", TIMES.dt.to_period("W").dt.start_time.dt.date),
        (".month", TIMES.dt.to_period("M")),
        (".quarter", TIMES.dt.to_period("Q")),
        (".year", TIMES.dt.year),
        (".day_of_month", TIMES.dt.day),
        (".month_of_year", TIMES.dt.month),
    ],
)
@pytest.mark.filterwarnings("ignore::fieldwise.errors.FieldwiseWarning")
def test_the_parts_of_a_time_match_pandas_in_time_order(suffix, names):
    expected = [(str(name), count) for name, count in sorted(Counter(names).items())]
    rows = ROWS.with_columns(when=TIMES.to_numpy(), logged=TIMES.astype(str).to_numpy())
    for column in ["when"] if suffix else ["when", "logged"]:
        assert list(count_segment_rows(column + suffix, rows).items()) == expected


def test_a_time_that_the_model_does_not_read_may_be_a_timestamp_or_a_clock():
    rows = ROWS.with_columns(
        unix=TIMES.to_numpy().astype("M8[ms]").astype(np.int64),
        clock=TIMES.dt.strftime("%H:%M:%S").to_numpy(),
    )
    weekdays = count_segment_rows("unix.weekday", rows)
    assert weekdays == Counter(TIMES.dt.day_name()) and next(iter(weekdays)) == "Monday"
    assert count_segment_rows("clock.hour", rows) == Counter(map(str, TIMES.dt.hour))
    with pytest.raises(FieldwiseError, match="times without dates"):
        count_segment_rows("clock.day", rows)


def test_seen_splits_by_the_vocabulary_of_training(tmp_path):
    rows = ROWS.with_columns(
        user=pl.Series(["new"] * 50 + [None] * 20 + ["u1"] * 530, dtype=pl.String),
        tags=pl.Series([["a", "new"]] * 30 + [[]] * 10 + [["a", "b"]] * 560),
    )
    assert count_segment_rows("user.seen", rows) == {"seen": 530, "unseen": 50, None: 20}
    assert count_segment_rows("tags.seen", rows) == {"seen": 560, "unseen": 30, None: 10}

    (tmp_path / "train").write_text("1 0:1:1 1:5:1\n0 0:2:1 1:6:1\n" * 50)
    (tmp_path / "test").write_text("1 0:1:1 1:7:1\n0 0:3:1 1:6:1\n0 0:4:1 1:6:1\n")
    model = fit_random_model(tmp_path / "train")
    assert count_segment_rows("0.seen", tmp_path / "test", model) == {"seen": 1, "unseen": 2}


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("sku", "'sku' has over 20 values"),
        (["user", "age"], "over 20 segments for 'user', 'age'"),
        ("nothing.hour", "no column 'nothing'"),
        ("when.hours", "suffix is unknown. Use one of .* hour,"),
        ("user.hour", "row 0: column 'user' holds .* not a date"),
        ("user.bins", "row 0: column 'user' holds .* not a number"),
        ("price.bins=1", "Give from 2"),
        ("price.edges=2/1", "increasing edges"),
        ("price.seen", "not read that column as categories"),
        ("label.seen", "does not read that column"),
        (3, "Give a column name"),
    ],
)
def test_an_invalid_key_raises_an_error_with_the_cause(by, message, monkeypatch):
    for module in segment_keys, segments:
        monkeypatch.setattr(module, "MAX_SEGMENTS", 20)
    with pytest.raises(FieldwiseError, match=message):
        evaluate(get_shop_model(), ROWS, by=by)


def test_the_command_prints_the_largest_segments_and_json_has_all(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.write_parquet("rows")
    get_shop_model().save("model.fw")
    command = "evaluate", "model.fw", "rows", "--by", "user", "--by", "when.weekday"
    results = json.loads(cli(*command, "--json"))["segments"]
    assert len(results) == ROWS.select("user", pl.col("when").dt.weekday()).n_unique()

    header, *lines, footer = cli(*command).split("\n\n")[1].splitlines()
    sizes = sorted((segment["rows"] for segment in results), reverse=True)
    assert header.split()[:3] == ["user", "when.weekday", "rows"]
    assert sorted((int(line.split()[2]) for line in lines), reverse=True) == sizes[:20]
    assert f"{len(sizes) - 20} smaller segments with {sum(sizes[20:])} rows" in footer
    assert len(cli(*command[:3], "--by", "when.hour").split("\n\n")[1].splitlines()) == 25
