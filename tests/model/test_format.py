"""docs/format.md is sufficient to score a model, and files of released formats still load."""

import json
from pathlib import Path

import external_model_files
import format_scorer
import pytest
from crossed_models import get_crossed_model
from numpy.testing import assert_allclose
from sample_models import fit_entry_model, get_table_model, make_edge_case_rows, make_entry_text

import fieldwise
from fieldwise.interop import import_libffm, import_xlearn, save_for_serving
from fieldwise.model.family import FAMILIES

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"


def assert_reference_matches(model, directory, data, reference_rows, bits=32):
    """`data` and `reference_rows` are the same rows, for fieldwise and for the reference scorer."""
    path = directory / "m.fw"
    save_for_serving(model, path, bits)
    expected = fieldwise.load(path).predict(data)
    assert expected.std() > 0.02
    reference = format_scorer.Scorer(path)
    assert_allclose([reference.predict(row) for row in reference_rows], expected, atol=1e-5, rtol=0)


def assert_reference_matches_on_text(model, directory, fielded=True):
    text = make_entry_text(60, seed=1, fielded=fielded, n_ids=15, n_fields=4)
    text_path = directory / "rows.txt"
    text_path.write_text(text)
    reference_rows = map(external_model_files.parse_line, text.splitlines())
    assert_reference_matches(model, directory, text_path, reference_rows)


@pytest.mark.parametrize(
    ("family", "task", "bits"),
    [
        *((family, "binary", 32) for family in FAMILIES),
        ("ffm", "regression", 32),
        ("ffm", "binary", 16),
        ("ffm", "binary", 8),
        ("linear", "binary", 8),
    ],
)
def test_r23_the_reference_scorer_matches_on_a_table(tmp_path, family, task, bits):
    rows = make_edge_case_rows()
    assert_reference_matches(get_table_model(family, task), tmp_path, rows, rows, bits)


@pytest.mark.parametrize(
    ("pooled", "task", "bits"),
    [(True, "binary", 32), (False, "regression", 32), (False, "binary", 16), (True, "binary", 8)],
)
def test_r23_the_reference_scorer_matches_with_crosses(tmp_path, pooled, task, bits):
    rows = make_edge_case_rows()
    assert_reference_matches(get_crossed_model(pooled, task), tmp_path, rows, rows, bits)


@pytest.mark.parametrize("fielded", [True, False])
def test_r23_the_reference_scorer_matches_on_sparse_text(tmp_path, fielded):
    assert_reference_matches_on_text(fit_entry_model(tmp_path, fielded=fielded), tmp_path, fielded)


@pytest.mark.parametrize("family", ["ffm", "fm"])
def test_r23_the_reference_scorer_matches_an_imported_xlearn_model(tmp_path, family):
    path = tmp_path / "xlearn.model"
    weights = external_model_files.make_weights(5)
    path.write_bytes(external_model_files.serialize_xlearn(family, *weights))
    assert_reference_matches_on_text(import_xlearn(path), tmp_path)


def test_r23_the_reference_scorer_matches_an_imported_libffm_model(tmp_path):
    path = tmp_path / "libffm.model"
    _, _, factors = external_model_files.make_weights(5)
    path.write_bytes(external_model_files.serialize_libffm(factors))
    assert_reference_matches_on_text(import_libffm(path), tmp_path)


@pytest.mark.parametrize(
    ("model_name", "rows_name"),
    [
        ("format1_table", "format1_rows.jsonl"),
        ("format1_table_8bit", "format1_rows.jsonl"),
        ("format1_libffm", "format1_rows.ffm"),
        ("format2_crosses_8bit", "format2_rows.jsonl"),
    ],
)
def test_files_of_released_formats_give_the_same_predictions(model_name, rows_name):
    """Never regenerate the fixtures: a failure means that users' predictions have changed."""
    format_name, _, _ = model_name.partition("_")
    scores_path = FIXTURE_DIRECTORY / f"{format_name}_scores.json"
    expected = json.loads(scores_path.read_text())[model_name]
    model = fieldwise.load(FIXTURE_DIRECTORY / f"{model_name}.fw")
    assert_allclose(model.predict(FIXTURE_DIRECTORY / rows_name), expected, atol=1e-6)
