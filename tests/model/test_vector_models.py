"""Ranking, explaining, exporting and serving a model with a vector column."""

import json
from dataclasses import replace

import format_scorer
import numpy as np
import onnxruntime
import polars as pl
import pytest
from numpy.testing import assert_allclose
from vector_tables import (
    SETTINGS,
    fit_model,
    get_projection,
    get_vector_model,
    make_records,
    make_vector_clicks,
)

import fieldwise
from fieldwise.errors import ModelFileError
from fieldwise.interop import export_onnx, onnx_inputs, save_for_serving
from fieldwise.model.tensors import read_tensors, write_tensors
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.handlers import handle_predict, run_handler
from fieldwise.serving.loaded_model import LoadedModel

pytestmark = pytest.mark.filterwarnings("ignore:.*were not seen in training")


def make_extreme_records():
    records = make_records()
    records[2]["vector"] = [100 * element for element in records[2]["vector"]]  # It is clipped.
    return records


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-6), (16, 2e-3), (8, 3e-2)])
def test_files_score_as_the_format_specifies(tmp_path, bits, tolerance):
    path, records = tmp_path / "model.fw", make_extreme_records()
    save_for_serving(get_vector_model(), path, bits)
    predictions = fieldwise.load(path).predict(records)
    assert_allclose(predictions, list(map(format_scorer.Scorer(path).predict, records)), atol=1e-5)
    assert_allclose(predictions, get_vector_model().predict(records), atol=tolerance)


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[:-1], lambda x: x[:, :-1], lambda x: x.ravel(), lambda x: x * np.nan, np.float64],
)
def test_an_invalid_projection_is_refused(tmp_path, damage):
    path = tmp_path / "model.fw"
    get_vector_model().save(path)
    description, tensors = read_tensors(path, max_version=2)
    tensors["encoder.projection.2.weights"] = damage(tensors["encoder.projection.2.weights"])
    write_tensors(path, description, tensors)
    with pytest.raises(ModelFileError, match=r"projection|rank"):
        fieldwise.load(path)


@pytest.mark.parametrize(
    ("family", "spec"),
    [("ffm", {"crosses": [("user_id", "item_id")]}), ("fm", {}), ("poly2", {})],
)
def test_onnx_and_single_rows_match_predict(tmp_path, family, spec):
    settings = replace(SETTINGS, family=family, n_factors=None if family == "poly2" else 4)
    model = fit_model(make_vector_clicks().training.head(1500), settings=settings, **spec)
    records = make_records()
    expected = model.predict(records)
    assert_allclose(model.predict_records(records), expected, atol=1e-6)
    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = onnx_inputs(model, records)
    assert_allclose(session.run(None, inputs)[0], expected, atol=1e-5)
    inputs["vector"][0, 0] = np.inf
    assert np.isnan(session.run(None, inputs)[0]).tolist() == [True] + [False] * 11


@pytest.mark.parametrize("item_columns", [["item_id", "vector"], ["user_id"]])
def test_a_vector_may_be_on_either_side_of_recommend(item_columns):
    model, frame = get_vector_model(), pl.DataFrame(make_records())
    items = frame.select(item_columns).unique(item_columns[0], maintain_order=True)
    context = frame.drop(item_columns).row(0, named=True)
    expected = model.predict([context | item for item in items.to_dicts()])
    assert_allclose(model.recommend(context, items, k=5)["score"], np.sort(expected)[:-6:-1], 1e-5)


def test_an_unseen_item_is_most_similar_to_one_with_nearly_its_vector():
    items = make_vector_clicks().unseen.select("item_id", "vector").head(50).to_dicts()
    items.append({"item_id": -1, "vector": [x + 1e-3 for x in items[7]["vector"]]})
    similar = get_vector_model().catalogue(items).find_similar(-1, k=1)
    assert similar["item_id"].to_list() == [items[7]["item_id"]]


def test_similarity_is_the_correlation_over_the_vectors_of_contexts():
    frame = make_vector_clicks().training.drop("item_id")
    model = fit_model(frame)
    users, factors = frame.select("user_id").unique().sort("user_id"), model.parameters.factors
    rows = model.encoder.encode_records(
        users.join(frame[:1, "vector"].to_frame(), how="cross").to_dicts()
    )
    user_vectors = factors[rows.arrays.features[rows.arrays.offsets[:-1]], 1]
    projection = get_projection(model)
    coordinates = (frame["vector"].to_numpy() - projection.mean) @ projection.weights.T
    terms = user_vectors @ (coordinates @ factors[-projection.rank :, 0]).T
    similar = model.catalogue(users).find_similar(0, k=len(users)).sort("user_id")
    assert_allclose(similar[:, -1], np.corrcoef(terms)[0, 1:], atol=1e-3)


def test_an_explanation_has_one_contribution_for_the_column():
    model, records = get_vector_model(), make_records(2)
    parts = model.explain(records)
    assert parts.filter(part="vector")["value"].to_list() == ["(vector)", "(missing)"]
    sums = np.bincount(parts["row"], parts["contribution"])
    assert_allclose(sums, model.decision_function(records), atol=1e-5)


def test_http_scores_vectors_and_refuses_a_wrong_length():
    model, records = get_vector_model(), make_records()
    loaded_model = LoadedModel.from_model("id", model)

    def post_rows():
        body = json.dumps({"rows": records}).encode()
        return run_handler(handle_predict, loaded_model, body, ServerConfig())

    assert_allclose(json.loads(post_rows().body)["scores"], model.predict(records), atol=1e-6)
    records[3]["vector"].pop()
    response = post_rows()
    assert 400 <= response.status < 500
    assert b"row 3: column 'vector' holds a vector of length 47" in response.body
