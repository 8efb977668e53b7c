"""What a file that is written from a model discloses: raw values, and permissions."""

import os
import stat

import pytest
from crossed_models import get_crossed_model
from model.ranking_data import CONTEXTS, EVENTS, ITEMS
from numpy.testing import assert_array_equal
from random_models import get_shop_model
from sample_models import make_edge_case_rows

import fieldwise
from fieldwise.interop import export_onnx, save_for_serving


def test_a_scoring_only_model_holds_no_text_and_has_the_same_scores(tmp_path):
    model = get_crossed_model()
    save_for_serving(model, tmp_path / "m.fw")
    exported = fieldwise.load(tmp_path / "m.fw")
    for text in "Oslo", "Zürich", "jazz":
        assert text.encode() in model.to_bytes()
        assert text.encode() not in (tmp_path / "m.fw").read_bytes()
    assert exported.to_bytes() == (tmp_path / "m.fw").read_bytes()
    rows = make_edge_case_rows()
    assert_array_equal(exported.predict(rows), model.predict(rows))
    assert_array_equal(exported.predict_records(rows), model.predict_records(rows))


def test_a_scoring_only_model_has_the_same_recommendations(tmp_path):
    model = get_shop_model()
    save_for_serving(model, tmp_path / "m.fw")
    actual = fieldwise.load(tmp_path / "m.fw").recommend(CONTEXTS, ITEMS, exclude=EVENTS)
    assert actual.equals(model.recommend(CONTEXTS, ITEMS, exclude=EVENTS))


@pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX")
@pytest.mark.parametrize("write_output", [fieldwise.Model.save, save_for_serving, export_onnx])
@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_an_output_has_no_wider_permissions_than_its_model(
    write_output, mode, model_path, monkeypatch
):
    model_path.chmod(mode)
    monkeypatch.chdir(model_path.parent)
    model = fieldwise.load(model_path.name)
    monkeypatch.chdir(model_path.parent.parent)
    output_path = model_path.with_name("output")
    output_path.touch()
    output_path.chmod(0o666)
    write_output(model, output_path)
    assert stat.S_IMODE(output_path.stat().st_mode) == mode
