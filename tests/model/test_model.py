"""Attribute assignment, pickling and copying."""

import copy
import pickle
import pickletools
from dataclasses import replace

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_models import get_table_model, make_edge_case_rows

import fieldwise
from fieldwise import Model, ModelFileError
from fieldwise.model.family import FAMILIES
from fieldwise.model.parameters import Parameters

ROWS = make_edge_case_rows()


@pytest.fixture
def resumable_model():
    """A model with a `state`, and with values in `training` that JSON does not preserve."""
    training = {"auc": float("nan"), "min_count": np.int64(3), "shape": (2, 3)}
    return replace(get_table_model(), training=training, state={"sums": np.arange(6.0)})


def list_pickled_strings(stream):
    return [value for _, value, _ in pickletools.genops(stream) if isinstance(value, str)]


@pytest.mark.parametrize(
    ("family", "task"), [*((family, "binary") for family in FAMILIES), ("ffm", "regression")]
)
def test_single_row_and_record_predictions_match_predict(family, task):
    model = get_table_model(family, task)
    expected = model.predict(ROWS)
    assert_allclose([model.predict_one(row) for row in ROWS], expected, atol=1e-6)
    assert_allclose(model.predict_records(ROWS), expected, atol=1e-6)


def test_assigned_attributes_take_effect_after_a_prediction(negated_model):
    model = replace(get_table_model())
    logit = model.decision_function(ROWS)[0]
    model.predict_one(ROWS[0])
    model.target = replace(model.target, task="regression", shift=10.0)
    assert model.predict_one(ROWS[0]) == pytest.approx(logit + 10, abs=1e-5)
    model.parameters = negated_model.parameters
    assert model.scorer.parameters is negated_model.parameters
    assert model.scorer.target is model.target


def test_parameters_that_do_not_match_the_encoder_are_rejected():
    model = get_table_model()
    with pytest.raises(ValueError, match="linear has 3 weights; expected"):
        replace(model, parameters=Parameters.create_zeros(3, model.encoder.n_fields, 2))
    with pytest.raises(ValueError, match="expected more than .* hashed pairs"):
        replace(model, family="poly2")
    with pytest.raises(ValueError, match=r"n_fields is \d+; expected 1 .* 'fm'"):
        replace(model, family="fm")
    with pytest.raises(ValueError, match="`family` is 'tree'"):
        replace(model, family="tree")


def test_to_bytes_returns_the_content_of_the_model_file(model_path):
    content = model_path.read_bytes()
    assert get_table_model().to_bytes() == content
    assert Model.from_bytes(content).to_bytes() == content


def test_from_bytes_rejects_corrupt_data_and_paths(model_path):
    with pytest.raises(ModelFileError, match="The byte string is damaged: it is truncated"):
        Model.from_bytes(model_path.read_bytes()[:-1])
    with pytest.raises(ModelFileError, match="The byte string is not a fieldwise model"):
        Model.from_bytes(b"user,item\n")
    with pytest.raises(TypeError, match="bytes-like"):
        Model.from_bytes(str(model_path))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_round_trip_equals_save_and_load(resumable_model, protocol, tmp_path):
    resumable_model.save(tmp_path / "m.fw")
    restored = pickle.loads(pickle.dumps(resumable_model, protocol))
    assert type(restored) is Model
    assert_array_equal(restored.predict(ROWS), resumable_model.predict(ROWS))
    assert restored.training == fieldwise.load(tmp_path / "m.fw").training
    assert_array_equal(restored.state["sums"], resumable_model.state["sums"], strict=True)


def test_a_pickle_holds_the_model_file_and_names_no_internal_module():
    model = get_table_model()
    stream = pickle.dumps(model)
    assert model.to_bytes() in stream
    expected = ["operator", "methodcaller", "from_bytes", "fieldwise", "Model"]
    assert list_pickled_strings(stream) == expected


def test_cloudpickle_names_no_internal_module():
    cloudpickle = pytest.importorskip("ray.cloudpickle")
    model = get_table_model()
    expected = list_pickled_strings(pickle.dumps(model))
    assert list_pickled_strings(cloudpickle.dumps(model)) == expected


@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_joblib_restores_writable_weights(resumable_model, mmap_mode, tmp_path):
    joblib.dump(resumable_model, tmp_path / "model.joblib")
    restored = joblib.load(tmp_path / "model.joblib", mmap_mode=mmap_mode)
    assert_array_equal(restored.predict(ROWS), resumable_model.predict(ROWS))
    assert restored.parameters.table.flags.writeable


def test_non_finite_weights_fail_at_pickling_but_can_be_copied(negated_model):
    negated_model.parameters.linear[0] = np.inf
    with pytest.raises(ModelFileError, match="not finite, so the model cannot be serialized"):
        pickle.dumps(negated_model)
    assert copy.deepcopy(negated_model).parameters.linear[0] == np.inf


def test_a_value_that_json_cannot_store_is_named_at_pickling():
    with pytest.raises(TypeError, match=r"cannot store \{1\} of type set"):
        pickle.dumps(replace(get_table_model(), training={"tags": {1}}))


@pytest.mark.parametrize("copy_model", [copy.copy, replace])
def test_a_shallow_copy_shares_its_attributes(resumable_model, copy_model):
    copied = copy_model(resumable_model)
    for name in "encoder", "parameters", "target", "training", "state":
        assert getattr(copied, name) is getattr(resumable_model, name)
    copied.target = replace(copied.target, shift=1.0)
    assert resumable_model.scorer.target.shift == 0


def test_a_deep_copy_is_independent_and_preserves_python_values(resumable_model):
    expected = resumable_model.predict(ROWS)
    copied, copied_training = copy.deepcopy((resumable_model, resumable_model.training))
    assert copied.training is copied_training
    assert copied.training is not resumable_model.training
    assert np.isnan(copied.training["auc"])
    assert copied.training["shape"] == (2, 3)
    assert_array_equal(copied.predict(ROWS), expected)
    assert copied.scorer.parameters is copied.parameters
    copied.parameters.table[:] = 0
    assert_array_equal(resumable_model.predict(ROWS), expected)
