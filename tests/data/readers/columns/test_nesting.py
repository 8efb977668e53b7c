"""Structs and nested dicts give the columns of their flat form."""

import json
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.encoded import encode_data, encode_training_data, get_treatments, read_batches
from data.single_column import build_column_encoder, encode_as_records
from numpy.testing import assert_allclose
from random_models import fit_random_model

from fieldwise import FFMClassifier
from fieldwise.errors import DataError
from fieldwise.limits import MAX_NESTED_KEYS, MAX_NESTING_DEPTH
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.handlers import handle_predict, run_handler
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.serving.ranking_handlers import handle_recommend

USERS = [{"job": "vet", "home": {"city": "Oslo"}}, {"job": "cook", "home": None}, None]
FLAT_USERS = [("vet", "Oslo"), ("cook", None), (None, None)]
ROWS = [{"user": USERS[i % 3], "ad": {"id": i % 4}, "label": i % 2} for i in range(48)]
FLAT_ROWS = [
    dict(zip(["user.job", "user.home.city"], FLAT_USERS[i % 3]), **{"ad.id": i % 4}, label=i % 2)
    for i in range(48)
]


@cache
def get_model():
    return fit_random_model(FLAT_ROWS)


def test_nested_rows_train_as_flat_rows_in_every_container(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    pq.write_table(table, tmp_path / "rows.parquet")
    expected = encode_training_data(FLAT_ROWS)
    for data in ROWS, table, tmp_path / "rows.parquet", pl.DataFrame(ROWS), pd.DataFrame(ROWS):
        assert encode_training_data(data) == expected, type(data)


def call_handler(handler, request):
    loaded_model = LoadedModel.from_model("id", get_model())
    return json.loads(
        run_handler(handler, loaded_model, json.dumps(request).encode(), ServerConfig()).body
    )


def test_nested_rows_score_as_flat_rows_alone_and_over_http():
    model, rows = get_model(), ROWS[:3]
    expected = model.predict(FLAT_ROWS[:3])
    assert len(set(expected)) == 3
    assert_allclose([model.predict_one(row) for row in rows], expected, rtol=1e-5)
    assert_allclose([model.predict([row])[0] for row in rows], expected, rtol=1e-5)
    assert_allclose(call_handler(handle_predict, {"rows": rows})["scores"], expected, rtol=1e-5)
    misspelled_row = {"user": {"jbo": "vet", "home": None}, "ad": {"id": 1}}
    assert "lacks 'user.job'" in call_handler(handle_predict, {"rows": [misspelled_row]})["detail"]
    with pytest.raises(DataError, match="no column 'user.job'"):
        model.predict_one(misspelled_row)


@pytest.mark.parametrize("user", USERS)
def test_nested_items_are_ranked_and_returned_unchanged(user, tmp_path):
    model = get_model()
    items = [{"ad": {"id": index}} for index in range(4)]
    expected = sorted(items, key=lambda item: -model.predict_one({"user": user, **item}))
    request = {"context": {"user": user}, "items": items}
    assert call_handler(handle_recommend, request)["items"] == expected
    pl.DataFrame(items).write_parquet(tmp_path / "items.parquet")
    for catalogue in items, tmp_path / "items.parquet":
        assert model.recommend({"user": user}, catalogue).select("ad").to_dicts() == expected


def test_the_name_of_a_struct_stands_for_its_fields():
    roles = {"user.job": "text", "user": "ignore"}
    assert list(get_treatments(ROWS, columns=roles)) == ["ad.id", "user.job"]


def test_a_dict_is_a_map_for_a_model_of_maps():
    pairs = [[("size", 3), ("new", True)], [("size", 4)], []]
    encoder = build_column_encoder(pairs * 2)
    expected = encode_data(encoder, {"x": pairs})
    assert encode_as_records(encoder, list(map(dict, pairs))) == expected
    assert encode_data(encoder, {"x": list(map(dict, pairs))}) == expected


def test_a_column_past_a_limit_stays_whole_and_fails_only_if_it_is_read():
    value = 1
    for _ in range(MAX_NESTING_DEPTH):
        value = {"a": value}
    wide = dict.fromkeys(range(MAX_NESTED_KEYS + 1), 1)
    (batch,) = read_batches([{"valid": value, "deep": {"a": value}, "wide": wide}])
    suffix = ".a" * MAX_NESTING_DEPTH
    assert batch.names == ["valid" + suffix, "deep" + suffix, "wide"]
    assert batch.read_column("valid" + suffix).to_strings() == ["1"]
    assert batch.read_column("wide").to_lists()[0][:2] == ["0=1", "1=1"]
    with pytest.raises(DataError, match=f"column 'deep.a.*up to {MAX_NESTING_DEPTH} deep"):
        batch.read_column("deep" + suffix)


def test_labelled_series_match_by_name():
    frame = pd.DataFrame({"user_id": np.arange(60) % 5, "item_id": np.arange(60) % 3})
    options = {"solver": "sgd", "max_epochs": 2, "learning_rate": 0.1, "l2": 1.0, "n_jobs": 1}
    classifier = FFMClassifier(**options).fit(frame, frame["item_id"] == 1)
    rows = [row for _, row in frame[["item_id", "user_id"]][:6].iterrows()]
    assert_allclose(classifier.predict_proba(rows), classifier.predict_proba(frame[:6]))
