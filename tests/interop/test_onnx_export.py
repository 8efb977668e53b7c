from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from crossed_models import get_crossed_model
from external_model_files import make_weights, serialize_xlearn
from format_scorer import Scorer
from numpy.testing import assert_allclose
from random_models import fit_random_model
from sample_models import (
    fit_entry_model,
    get_table_model,
    make_edge_case_rows,
    make_entry_text,
    make_table_rows,
)

import fieldwise
from fieldwise.data.encoding.target_statistics import TargetStatistic
from fieldwise.data.spec import DataSpec
from fieldwise.datasets import make_clicks
from fieldwise.interop import (
    export_onnx,
    import_xlearn,
    onnx_export,
    onnx_inputs,
    onnx_table_adapter,
    save_for_serving,
)
from fieldwise.model.family import FAMILIES
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings
from fieldwise.training.update import update


@pytest.fixture
def onnx_path(tmp_path):
    return tmp_path / "model.onnx"


def run_graph(path, inputs):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    (predictions,) = onnxruntime.InferenceSession(path, options).run(None, inputs)
    return predictions


def assert_export_matches_model(model, data, path):
    export_onnx(model, path)
    expected = model.predict(data)
    assert expected.std() > 0.02
    assert_allclose(run_graph(path, onnx_inputs(model, data)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("pooled", [True, False])
def test_tables_with_unseen_missing_and_list_values_match(onnx_path, family, pooled):
    model = get_table_model(family, pooled=pooled)
    assert_export_matches_model(model, make_edge_case_rows(), onnx_path)


@pytest.mark.parametrize("pooled", [True, False])
def test_crosses_match_and_add_no_inputs(onnx_path, pooled):
    model = get_crossed_model(pooled)
    assert_export_matches_model(model, make_edge_case_rows(), onnx_path)
    input_names = [value.name for value in onnx.load(onnx_path).graph.input]
    assert input_names == model.encoder.required_columns


def test_unix_times_and_times_of_day_match(onnx_path):
    seconds = np.random.default_rng(0).integers(30 * 86_400, size=200)
    rows = {
        "sent": (1_700_000_000 + seconds) * 1000,
        "shown_at": [f"{value // 3600 % 24}:{value % 60:02}" for value in seconds],
        "label": seconds % 2,
    }
    model = fit_random_model(rows, DataSpec(columns={"sent": "date"}))
    assert {transform.time_format for transform in model.encoder.transforms} >= {"unix-ms", "clock"}
    assert_export_matches_model(model, rows, onnx_path)


def test_a_graph_of_keys_holds_no_text_and_matches(onnx_path, tmp_path, cli):
    model = get_crossed_model()
    rows = make_edge_case_rows()
    model.save(tmp_path / "full.fw")
    cli("export", tmp_path / "full.fw", "-o", onnx_path, "--keys")
    graph_bytes = onnx_path.read_bytes()
    assert b"Oslo" not in graph_bytes and b"jazz" not in graph_bytes
    predictions = run_graph(onnx_path, onnx_inputs(model, rows, keys=True))
    assert_allclose(predictions, model.predict(rows), atol=1e-5, rtol=0)

    save_for_serving(model, tmp_path / "small.fw")
    export_onnx(fieldwise.load(tmp_path / "small.fw"), onnx_path)
    assert onnx_path.read_bytes() == graph_bytes


def test_poly2_matches_after_an_update_has_added_features(onnx_path, tmp_path):
    rows = make_clicks(600, fields=3, largest=200)
    first = fit(rows[:300], settings=Settings(family="poly2", max_epochs=1, learning_rate=2))
    model = update(first, rows[300:])
    assert (model.encoder.pair_ids != np.arange(model.encoder.n_features)).any()
    assert_export_matches_model(model, rows, onnx_path)
    model.save(tmp_path / "m.fw")
    row = rows.row(-1, named=True)
    assert_allclose(Scorer(tmp_path / "m.fw").predict(row), model.predict_one(row), atol=1e-6)


def test_the_size_limit_counts_the_keys_of_statistics(onnx_path, monkeypatch):
    model = get_crossed_model()
    keys = np.random.default_rng(0).integers(2**62, size=20_000)
    counts = np.ones(len(keys), np.float32)
    last_index = len(model.encoder.transforms) - 1
    statistics = model.encoder.statistics | {last_index: TargetStatistic(keys, counts, counts)}
    model = replace(model, encoder=replace(model.encoder, statistics=statistics))
    export_onnx(model, onnx_path)
    monkeypatch.setattr(onnx_export, "MAX_FILE_BYTES", onnx_path.stat().st_size - 1)
    with pytest.raises(fieldwise.FieldwiseError, match="limited to 2 GB"):
        export_onnx(model, onnx_path)


def test_a_regressor_predicts_in_the_units_of_the_labels(onnx_path):
    model = get_table_model(task="regression")
    model = replace(model, target=replace(model.target, shift=100.0, scale=3.0))
    assert_export_matches_model(model, make_edge_case_rows(), onnx_path)


def test_inputs_built_without_onnx_inputs_match(onnx_path):
    model = get_table_model()
    export_onnx(model, onnx_path)
    string_columns = {
        "user": ["9223372036854775813", "-3", ""],
        "city": ["Zürich", "007", "Newtown"],
        "stars": ["0.1", "4", ""],
        "member": ["true", "0", ""],
        "genres": [["jazz", "ska"], ["folk", ""], ["", ""]],
        "tags": [["2"], ["3"], [""]],
    }
    inputs = {name: np.array(cells, object) for name, cells in string_columns.items()}
    inputs |= {"price": np.array([7.5, 0, np.nan]), "when": np.array([1704877200, 0, np.nan])}
    columns = string_columns | {
        "user": [2**63 + 5, -3, None],
        "genres": [["jazz", "ska"], ["folk"], []],
        "price": [7.5, 0, None],
        "when": ["2024-01-10 09:00", "1970-01-01", None],
    }
    assert_allclose(run_graph(onnx_path, inputs), model.predict(columns), atol=1e-5)


@pytest.mark.parametrize("family", ["ffm", "fm"])
@pytest.mark.parametrize("has_fields", [True, False])
def test_models_of_sparse_text_match(tmp_path, write_file, onnx_path, family, has_fields):
    data_path = write_file(make_entry_text(80, 1, has_fields, n_ids=15, n_fields=4), "rows.txt")
    assert_export_matches_model(fit_entry_model(tmp_path, family, has_fields), data_path, onnx_path)


@pytest.mark.parametrize("model_type", ["ffm", "fm", "linear"])
def test_imported_models_match(write_file, onnx_path, model_type):
    data_path = write_file(make_entry_text(80, n_fields=4), "rows.txt")
    model = import_xlearn(write_file(serialize_xlearn(model_type, *make_weights(4))))
    assert_export_matches_model(model, data_path, onnx_path)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("get_model", [get_table_model, get_crossed_model])
def test_quantized_weights_match_in_both_formats(cli, tmp_path, onnx_path, get_model, bits):
    model = get_model()
    rows = make_edge_case_rows()
    model.save(tmp_path / "model.fw")
    quantized_path = tmp_path / "quantized.fw"
    for output_path in onnx_path, quantized_path:
        cli("export", tmp_path / "model.fw", "-o", output_path, "--bits", bits)
    predictions = run_graph(onnx_path, onnx_inputs(model, rows))
    assert_allclose(predictions, fieldwise.load(quantized_path).predict(rows), atol=1e-5)
    assert 1e-5 < np.abs(predictions - model.predict(rows)).max() < 0.02


def test_column_names_may_collide_with_generated_names(onnx_path):
    rows = [
        {"score": row["city"], "_0": row["user"], "label": row["label"]}
        for row in make_table_rows(200)
    ]
    model = fit(rows, DataSpec(), Settings(solver="sgd", max_epochs=1, threads=1))
    export_onnx(model, onnx_path)
    assert_allclose(run_graph(onnx_path, onnx_inputs(model, rows)), model.predict(rows), rtol=1e-5)


def test_a_model_over_the_size_limit_is_rejected(tmp_path, onnx_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "MAX_FILE_BYTES", 1000)
    with pytest.raises(fieldwise.FieldwiseError, match="`bits`"):
        export_onnx(get_table_model(), onnx_path)
    assert not list(tmp_path.iterdir())


def test_onnx_inputs_rejects_data_in_another_format(tmp_path, write_file):
    model = fit_entry_model(tmp_path)
    with pytest.raises(fieldwise.DataError, match="takes sparse entries"):
        onnx_inputs(model, {"a": [1]})
    with pytest.raises(fieldwise.DataError, match="entries without fields"):
        onnx_inputs(model, write_file("1 3:1 4:1\n", "rows.svm"))


def test_a_transform_kind_without_operators_is_rejected(tmp_path, onnx_path, monkeypatch):
    monkeypatch.setattr(onnx_table_adapter, "SUPPORTED_KINDS", frozenset(["category"]))
    with pytest.raises(fieldwise.FieldwiseError, match="has no ONNX form"):
        export_onnx(get_table_model(), onnx_path)
    assert not list(tmp_path.iterdir())


def test_inputs_split_text_with_the_separator_of_the_model():
    lists = [["a", "b"], ["b"]] * 20
    texts = {"tags": list(map("^".join, lists))}
    spec = DataSpec(columns={"tags": "list"}, crosses=None)
    model = fit(texts | {"label": [0, 1] * 20}, spec, Settings("sgd", threads=1, max_epochs=1))
    (items,) = onnx_inputs(model, texts).values()
    assert items[:2].tolist() == [["a", "b"], ["b", ""]]
