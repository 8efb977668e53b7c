import json

import numpy as np
import polars as pl
import pytest
from external_model_files import (
    FIELD_DIMS,
    compute_reference_score,
    make_torchfm_state,
    make_weights,
    serialize_torch,
)

from fieldwise import DataError, ModelFileError
from fieldwise.interop import import_torchfm

WEIGHTS = make_weights(5)


@pytest.fixture
def checkpoint_path(write_file):
    """A nested checkpoint, with the key prefix that DataParallel adds."""
    state = {f"module.{key}": tensor for key, tensor in make_torchfm_state(*WEIGHTS).items()}
    return write_file(serialize_torch({"epoch": 3, "state_dict": state}), "model.pt")


def test_global_ids_match_the_reference(checkpoint_path, assert_reference_scores, libffm_text):
    model = import_torchfm(checkpoint_path)
    text_with_known_fields = libffm_text.replace(" 3:", " 2:")
    assert_reference_scores(model, "ffm", WEIGHTS, normalise=False, text=text_with_known_fields)
    with pytest.raises(DataError, match="`field_dims`"):
        model.predict(np.array([[1, 4, 0]]))


def test_tables_of_indices_match_the_reference(checkpoint_path, write_file):
    expected = compute_reference_score("1 0:1:1 1:6:1 2:7:1", "ffm", *WEIGHTS, normalise=False)
    named_model = import_torchfm(checkpoint_path, FIELD_DIMS, columns=["user", "item", "day"])
    write_file(json.dumps({"field_dims": FIELD_DIMS}), "model.json")
    sidecar_model = import_torchfm(checkpoint_path)
    for model, data in [
        (named_model, [{"day": 0, "item": 4, "user": 1, "other": "x"}]),
        (named_model, np.array([[1, 4, 0]])),
        (sidecar_model, pl.DataFrame({"a": [1], "label": [0], "b": [4], "c": [0]})),
    ]:
        assert model.decision_function(data) == pytest.approx([expected], abs=1e-6)
    with pytest.raises(DataError, match="'item' holds '5'.*0 to 4"):
        named_model.predict_one({"user": 1, "item": 5, "day": 0})


@pytest.mark.parametrize(
    ("field_dims", "columns", "message"),
    [
        ([2, 5, 4], None, "3 fields of 10 ids"),
        ([0, 5, 5], None, "`field_dims` contains 0"),
        (None, ["a", "b", "c"], "Pass `field_dims` with `columns`"),
        (FIELD_DIMS, ["a", "a", "b"], "3 different names"),
    ],
)
def test_invalid_options_are_rejected(checkpoint_path, field_dims, columns, message):
    with pytest.raises(ModelFileError, match=message):
        import_torchfm(checkpoint_path, field_dims, columns)


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_is_not_run(write_file, tmp_path):
    marker_path = tmp_path / "marker"
    path = write_file(serialize_torch({"x": CreatesFileWhenUnpickled(marker_path)}))
    with pytest.raises(ModelFileError, match="could run code.*state_dict"):
        import_torchfm(path)
    assert not marker_path.exists()


def test_invalid_checkpoints_are_rejected(write_file):
    state = make_torchfm_state(*WEIGHTS)
    bias = state["linear.bias"]
    for overrides, cause in [
        ({"mlp.mlp.0.weight": bias}, "mlp.mlp.0.weight"),
        ({"ffm.embeddings.0.weight": bias}, "differ in shape"),
        ({"linear.fc.weight": bias}, r"linear.fc.weight has shape \(1,\)"),
        ({"linear.fc.weight": bias.expand(10**12, 1)}, "tensors declare [0-9,]{17} bytes"),
        ({"linear.bias": bias / 0}, "not finite"),
    ]:
        with pytest.raises(ModelFileError, match=cause):
            import_torchfm(write_file(serialize_torch(state | overrides)))
