"""A forked child has none of Polars' threads, so a call that needs them never returns."""

import faulthandler
import multiprocessing
import pickle
import sys

import numpy as np
import polars as pl
import pytest
from model.ranking_data import CONTEXT, CONTEXTS, EVENTS, ITEMS
from random_models import get_shop_model

import fieldwise
from fieldwise.model import pooling

TIMEOUT_SECONDS = 60

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forking with threads is unsafe elsewhere"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def convert_to_builtin(result):
    if isinstance(result, pl.DataFrame):
        return result.schema, result.rows()
    if isinstance(result, (tuple, list)):
        return list(map(convert_to_builtin, result))
    return np.asarray(result).tolist()


def assert_child_gets_the_same_result(function):
    expected = convert_to_builtin(function())

    def compare_results():
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
        assert convert_to_builtin(function()) == expected

    child = multiprocessing.get_context("fork").Process(target=compare_results, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("form", ["polars", "pandas", "dicts", "csv"])
def test_every_method_works_in_a_forked_child(form, tmp_path, monkeypatch):
    monkeypatch.setattr(pooling, "MAX_CHUNK_FLOATS", 1000)  # Forces several chunks of contexts.

    def convert_table(frame, name):
        if form != "csv":
            return {"polars": frame, "pandas": frame.to_pandas(), "dicts": frame.to_dicts()}[form]
        frame.with_columns(pl.col(pl.List(pl.String)).list.join("|")).write_csv(tmp_path / name)
        return tmp_path / name

    model = get_shop_model()
    rows = convert_table(EVENTS.head(15).with_columns(pl.col("age").shift()), "rows")
    items = convert_table(ITEMS, "items")
    repeated_items = convert_table(pl.concat([ITEMS, ITEMS[:2]]), "repeated")
    contexts = convert_table(CONTEXTS, "contexts")
    exclude = convert_table(EVENTS.select("user", "sku"), "exclude")
    records = EVENTS.head(2).to_dicts()

    def call_every_method():
        model.save(tmp_path / "m.fw")
        catalogue = model.catalogue(items)
        return [
            fieldwise.load(tmp_path / "m.fw").predict(rows),
            pickle.loads(pickle.dumps(model)).decision_function(rows),
            model.predict_records(records),
            model.predict_one(records[0]),
            model.explain(rows, top=3),
            model.explain(records[0]),
            model.importance(rows),
            model.recommend(CONTEXT, items, exclude=exclude),
            model.recommend(contexts, catalogue, exclude=exclude),
            catalogue.records(catalogue.top(CONTEXT)[0]),
            catalogue.find_similar(ITEMS["sku"][0], filter={"tags": "a", "price": {">": 1}}),
            model.recommend(contexts, repeated_items, candidates=exclude),
            catalogue.item_vectors(),
            catalogue.context_vectors(contexts),
        ]

    assert_child_gets_the_same_result(call_every_method)


def test_a_forked_child_reads_parquet_and_lazy_frames(tmp_path):
    model = get_shop_model()
    for index, part in enumerate([ITEMS[:5], ITEMS[5:].with_columns(added=1.5)]):
        part.write_parquet(tmp_path / f"part={index}" / "items.parquet", mkdir=True)
    assert_child_gets_the_same_result(
        lambda: [
            model.recommend(CONTEXT, tmp_path),
            model.predict(EVENTS.lazy().filter(pl.col("age") > 20)),
        ]
    )
