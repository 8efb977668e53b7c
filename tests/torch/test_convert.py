from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from crossed_models import get_crossed_model
from external_model_files import make_weights, serialize_xlearn
from numpy.testing import assert_allclose, assert_array_equal
from sample_models import make_edge_case_rows
from scipy import sparse

import fieldwise
from fieldwise import FFMClassifier, FieldwiseError
from fieldwise.data.spec import DataSpec
from fieldwise.datasets import make_clicks
from fieldwise.interop import import_xlearn
from fieldwise.torch import FieldAwareFactorizationMachineModel as FFM
from fieldwise.torch import from_model, to_model
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings


def fit_click_model(family="ffm", list_column_count=0, **spec_options):
    """Return a model with large random factors, so that every pair matters, and unseen rows."""
    frame = make_clicks(400, fields=6, largest=30, lists=list_column_count)
    if list_column_count:
        ragged_lists = [items[: r % 4] for r, items in enumerate(frame["c0"].to_list())]
        frame = frame.with_columns(c0=pl.Series(ragged_lists))
    settings = Settings(solver="sgd", family=family, n_factors=5, max_epochs=1, threads=1)
    model = fit(frame[:300], DataSpec(**spec_options), settings)
    factors = model.parameters.factors
    factors[:] = np.random.default_rng(0).normal(0, 0.2, factors.shape)
    model.target = replace(model.target, shift=-0.7, scale=1.8)
    return model, frame[300:]


def save_and_load(model, directory):
    model.save(directory / "model.fw")
    return fieldwise.load(directory / "model.fw")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"task": "regression"},
        {"list_column_count": 2, "fields": {"both": ["c1", "c4"]}, "columns": {"c1": "list-sum"}},
        {"family": "fm", "list_column_count": 1},
        {"family": "linear"},
    ],
    ids=str,
)
def test_a_model_and_its_module_match_before_and_after_training(options, tmp_path):
    model, rows = fit_click_model(**options)
    initial_predictions = model.predict(rows)
    module, encoder = from_model(model)
    inputs = encoder(rows)
    assert_allclose(module(*inputs).detach(), initial_predictions, atol=1e-5)

    module(*inputs.take(slice(50))).sum().backward()
    torch.optim.Adam(module.parameters(), lr=0.05).step()
    trained_predictions = module(*inputs).detach().numpy()
    assert np.abs(trained_predictions - initial_predictions).max() > 0.01
    trained_model = save_and_load(to_model(module, encoder), tmp_path)
    assert_allclose(trained_model.predict(rows), trained_predictions, atol=1e-5)
    assert_array_equal(model.predict(rows), initial_predictions)


def test_a_model_of_sparse_entries_converts():
    matrix = sparse.random(200, 12, density=0.4, format="csr", random_state=0) * 5
    fields = {"a": range(4), "b": range(4, 12)}
    estimator = FFMClassifier(fields=fields, solver="sgd", max_epochs=2, n_jobs=1)
    model = estimator.fit(matrix, np.arange(200) % 2).model_
    module, encoder = from_model(model)
    assert_allclose(module(*encoder(matrix)).detach(), model.predict(matrix), atol=1e-5)


@pytest.mark.parametrize("field_dims", [[4, 9], [3, 1, 8, 2, 5]])
def test_a_module_without_an_encoder_converts_to_a_model_of_ids(field_dims, tmp_path, cli):
    module = FFM(field_dims, embed_dim=3)
    for parameter in module.linear.parameters():
        torch.nn.init.normal_(parameter)
    ids = torch.stack([torch.randint(size, (15,)) for size in field_dims], dim=1)
    model = save_and_load(to_model(module), tmp_path)
    expected = module(ids).detach().numpy()
    assert_allclose(model.predict(ids.numpy()), expected, atol=1e-6)
    record = {f"f{f}": i for f, i in enumerate(ids[0].tolist())}
    assert model.predict_one(record) == pytest.approx(expected[0], abs=1e-6)
    assert "f1" in cli("info", tmp_path / "model.fw")

    # An id that the module lacks scores as padding does.
    ids[0, 0] = -1
    padded_prediction = module(ids, widths=[1] * len(field_dims))[0].item()
    unknown_id_prediction = model.predict_one(record | {"f0": field_dims[0]})
    assert unknown_id_prediction == pytest.approx(padded_prediction, abs=1e-6)


def test_list_columns_keep_their_pooling():
    module = FFM([4, 5, 6], pooling=["sum", "mean", "sum"])
    model = to_model(module, columns=["user", "tags", "seen"], lists=["tags", "seen"])
    rows = [{"user": 1, "tags": [0, 4], "seen": [5, 2]}, {"user": 0, "tags": [], "seen": [3]}]
    ids = torch.tensor([[1, 0, 4, 5, 2], [0, -1, -1, 3, -1]])
    assert_allclose(model.predict(rows), module(ids, widths=[1, 2, 2]).detach(), atol=1e-6)


def test_from_model_rejects_unsupported_models(tmp_path):
    poly2_model, _ = fit_click_model("poly2")
    ffm_model, _ = fit_click_model()
    xlearn_path = tmp_path / "xlearn.model"
    xlearn_path.write_bytes(serialize_xlearn("ffm", *make_weights(4)))
    for model, message in [
        (poly2_model, "cannot represent the hashed pairs of a Poly2"),
        (import_xlearn(xlearn_path), "cannot represent an imported model"),
        (replace(ffm_model, target=replace(ffm_model.target, scale=-1.0)), "scale is -1.0"),
    ]:
        with pytest.raises(FieldwiseError, match=message):
            from_model(model)


def test_to_model_rejects_inconsistent_arguments():
    model, _ = fit_click_model()
    module, encoder = from_model(model)
    regressor = FFM(encoder.field_dims, task="regression")
    mean_pooled_module = FFM(encoder.field_dims, pooling="mean")
    for argument, options, message in [
        (FFM([2, 2]), {"encoder": encoder}, "does not match the encoder: its field_dims"),
        (regressor, {"encoder": encoder}, "does not match the encoder: its task"),
        (mean_pooled_module, {"encoder": encoder}, "does not match the encoder: .* pooling"),
        (module, {"encoder": encoder, "columns": ["a"]}, "Omit columns"),
        (FFM([2, 2]), {"columns": ["a"]}, "one name for each of 2 fields"),
        (FFM([2, 2]), {"columns": ["a", "a"]}, "a different name"),
        (FFM([2, 2]), {"lists": ["a"]}, r"lists is \['a'\]"),
        (module.ffm, {}, "cannot be converted to a Model"),
    ]:
        with pytest.raises(FieldwiseError, match=message):
            to_model(argument, **options)


@pytest.mark.parametrize("pooled", [True, False])
def test_a_model_with_crosses_converts_in_both_directions(tmp_path, pooled):
    model = get_crossed_model(pooled)
    rows = make_edge_case_rows()
    module, encoder = from_model(model)
    assert_allclose(module(*encoder(rows)).detach(), model.predict(rows), atol=1e-5)
    converted = save_and_load(to_model(module, encoder), tmp_path)
    assert_allclose(converted.predict(rows), model.predict(rows), atol=1e-6)
