import re
from dataclasses import replace

import numpy as np
import pytest
from crossed_models import get_crossed_model
from fuzz_models import fuzz
from numpy.testing import assert_array_equal
from sample_models import get_table_model, make_edge_case_rows

import fieldwise
from fieldwise import ModelFileError
from fieldwise.interop import save_for_serving
from fieldwise.model.file import serialize_model
from fieldwise.model.tensors import write_tensors


@pytest.mark.parametrize("mmap", [False, True])
def test_a_loaded_model_has_the_same_predictions_and_saves_the_same_bytes(model_path, mmap):
    model = fieldwise.load(model_path, mmap=mmap)
    rows = make_edge_case_rows()
    assert_array_equal(model.predict(rows), get_table_model().predict(rows))
    copy_path = model_path.with_name("copy.fw")
    model.save(copy_path)
    assert copy_path.read_bytes() == model_path.read_bytes()


def test_training_state_is_saved_except_for_serving(model_path):
    state = {"sums": np.arange(6.0).reshape(2, 3).T, "step": np.array(7), "on": np.array([True])}
    model = replace(get_table_model(), state=state, training={"auc": float("nan"), "rate": 0.1})
    model.save(model_path)
    loaded = fieldwise.load(model_path)
    assert loaded.training == {"auc": None, "rate": 0.1}
    for name, array in state.items():
        assert_array_equal(loaded.state[name], array, strict=True)
    save_for_serving(model, model_path)
    assert not fieldwise.load(model_path).state


def test_numpy_scalars_are_saved_as_json_values(model_path):
    training = {
        "min_count": np.int64(3),
        "refit": np.True_,
        "history": [{"rate": np.float32(0.5), "auc": np.float32("nan")}],
    }
    replace(get_table_model(), training=training).save(model_path)
    expected = {"min_count": 3, "refit": True, "history": [{"rate": 0.5, "auc": None}]}
    assert fieldwise.load(model_path).training == expected


def test_non_finite_weights_are_not_saved(negated_model, model_path):
    original_content = model_path.read_bytes()
    negated_model.parameters.linear[0] = np.nan
    with pytest.raises(ModelFileError, match="not finite, so .*m.fw was not written"):
        negated_model.save(model_path)
    assert model_path.read_bytes() == original_content


def test_the_target_has_the_keys_of_format_1_and_those_of_format_2():
    description, _ = serialize_model(get_table_model().scorer, training={}, state={})
    expected = {"task", "column", "classes", "threshold", "weight", "impressions", "shift", "scale"}
    added = {
        "power",
        "exposure",
        "exposure_scale",
        "min_label",
        "max_label",
        "group",
        "item_columns",
        "context_id",
    }
    assert description["target"].keys() == expected | added


def assert_rejected(path, description, tensors, cause):
    write_tensors(path, description, tensors)
    with pytest.raises(ModelFileError, match=re.escape(f"{path} is damaged: {cause}")):
        fieldwise.load(path)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("family", "tree", "family is 'tree'; expected 'linear' or"),
        ("n_factors", -1, "n_factors is -1; expected an integer from 0 to 1024"),
        ("n_factors", 3.0, "n_factors is 3.0; expected an integer"),
        ("n_factors", 40, "the factor table has shape"),
        ("bias", float("inf"), "bias is inf; expected a finite number"),
        ("encoder.kind", "image", "encoder.kind is 'image'; expected 'table' or"),
        ("target.task", "foo", "target.task is 'foo'; expected 'binary' or 'regression'"),
        ("target.shift", "0", "target.shift is '0'; expected a finite number"),
        ("target.scale", None, "target.scale is None; expected a finite number"),
        pytest.param("target.threshold", 10**400, "target.threshold is 1000", id="huge integer"),
        ("target.column", 7, "target.column is 7; expected a column name"),
        ("target.weight", 7, "target.weight is 7; expected a column name"),
        ("target.impressions", 7, "target.impressions is 7; expected a column name"),
        ("target.classes", [1], "target.classes is [1]; expected two labels"),
        ("target.classes", [0, None], "target.classes[1] is None; expected a string or a number"),
        ("target", {}, "the key or tensor 'classes' is missing"),
        ("training", 7, "its header or description is malformed"),
    ],
)
def test_an_invalid_description_is_rejected_with_its_key_and_value(model_path, key, value, cause):
    description, tensors = serialize_model(get_table_model().scorer, training={}, state={})
    section, _, name = key.rpartition(".")
    (description[section] if section else description)[name] = value
    assert_rejected(model_path, description, tensors, cause)


@pytest.mark.parametrize(
    ("bits", "name", "mutate", "cause"),
    [
        (32, "linear", lambda array: array.astype("f8"), "linear has dtype float64; expected"),
        (32, "linear", lambda array: array + np.inf, "linear or factors contains NaN or infinity"),
        (32, "factors", lambda array: array.astype("i4"), "factors has dtype int32; expected"),
        (16, "factors", lambda array: array[1:], "factors has shape"),
        (8, "peaks", lambda array: array[:2], "peaks has shape (2,); expected"),
    ],
)
def test_an_invalid_tensor_is_rejected_with_its_name(model_path, bits, name, mutate, cause):
    description, tensors = serialize_model(get_table_model().scorer, {}, {}, bits=bits)
    tensors[name] = mutate(tensors[name])
    assert_rejected(model_path, description, tensors, cause)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("members", [0], "has the members"),
        ("members", [0, 0], "has the members"),
        ("members", [0, -1], "has the members"),
        ("members", [0, 2**40], "has the members"),
        ("members", [0, 0.5], "malformed"),
        ("members", None, "malformed"),
        ("members", ["user", "genres"], "has the members"),  # A list.
        ("members", ["user", "city*member"], "has the members"),  # A cross.
        ("members", ["member", "city"], "two crosses have the same members"),
        (
            "members",
            ["user", "city", "stars", "member", "price", "when", "when.hour"],
            "expected 2 to 6",
        ),
        ("field", "mean(user*city)", "a cross shares its field"),
        ("kind", "category", "a cross precedes the transform of a column"),
        ("prior", float("inf"), "has the prior inf"),
        ("edges", [0.5], "features; expected 15 for 1 bin edges"),
    ],
)
def test_an_invalid_cross_is_rejected(model_path, key, value, cause):
    model = get_crossed_model()
    description, tensors = serialize_model(model.scorer, training={}, state={})
    if isinstance(value, list):
        indices = {transform.name: i for i, transform in enumerate(model.encoder.transforms)}
        value = [indices.get(element, element) for element in value]
    description["encoder"]["terms"][-1][key] = value
    write_tensors(model_path, description, tensors)
    with pytest.raises(ModelFileError, match=f"is damaged: .*{cause}"):
        fieldwise.load(model_path)


@pytest.mark.parametrize(
    ("name", "mutate", "cause"),
    [
        ("keys", np.zeros_like, "two combinations of a cross have the same key"),
        ("keys", lambda array: array.astype("f8"), "a statistic's keys are float64"),
        ("keys", lambda array: array[None], "a statistic's keys are int64 of shape (1,"),
        ("counts", lambda array: array[1:], "a statistic's counts are float32 of shape"),
        ("sums", lambda array: array + np.nan, "a statistic has NaN or infinite values"),
        ("sums", None, "the key or tensor 'sums' is missing"),
    ],
)
def test_an_invalid_statistic_is_rejected(model_path, name, mutate, cause):
    model = get_crossed_model()
    description, tensors = serialize_model(model.scorer, training={}, state={})
    tensor_name = f"encoder.statistic.{len(model.encoder.transforms) - 1}.{name}"
    array = tensors.pop(tensor_name)
    if mutate:
        tensors[tensor_name] = mutate(array)
    assert_rejected(model_path, description, tensors, cause)


def test_weights_that_do_not_match_the_encoder_are_rejected(model_path):
    model = get_table_model()
    description, tensors = serialize_model(model.scorer, training={}, state={})
    tensors |= {name: tensors[name][:5] for name in ("linear", "factors")}
    cause = f"linear has 5 weights; expected {model.encoder.n_features}"
    assert_rejected(model_path, description, tensors, cause)


def test_mutated_files_are_rejected_or_usable(tmp_path):
    outcomes = fuzz(n_files=1200, seed=0, directory=tmp_path)
    assert outcomes["rejected"] > 300
    assert outcomes["accepted"] > 100
