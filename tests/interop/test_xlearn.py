import pytest
from external_model_files import make_weights, serialize_xlearn

import fieldwise
from fieldwise import DataError
from fieldwise.interop import import_xlearn
from fieldwise.interop.xlearn import FTRL_SLOTS


@pytest.mark.parametrize("model_type", ["ffm", "fm", "linear"])
@pytest.mark.parametrize(("n_slots", "normalise"), [(1, True), (2, False), (FTRL_SLOTS, True)])
def test_a_saved_import_matches_the_reference(
    write_file, assert_reference_scores, tmp_path, model_type, n_slots, normalise
):
    weights = make_weights(8 if n_slots == FTRL_SLOTS else 6)  # FTRL trains the padding lanes too.
    path = write_file(serialize_xlearn(model_type, *weights, n_slots, declared_factors=6))
    import_xlearn(path, normalise).save(tmp_path / "model.fw")
    assert_reference_scores(fieldwise.load(tmp_path / "model.fw"), model_type, weights, normalise)


def test_the_command_reports_that_it_assumes_normalization(write_file, process, tmp_path):
    path = write_file(serialize_xlearn("ffm", *make_weights(4)))
    result = process("import", path, "--from", "xlearn", "-o", tmp_path / "model.fw")
    assert "assumed" in result.stderr
    assert "--no-norm" in result.stderr


def test_a_record_scores_as_its_libffm_line(write_file):
    ffm = import_xlearn(write_file(serialize_xlearn("ffm", *make_weights(4))))
    fm = import_xlearn(write_file(serialize_xlearn("fm", *make_weights(4))))
    line_path = write_file("0:1:1 1:4:1 1:5:1 2:8:0.5 2:99:2\n", "row.ffm")
    ffm_record = {0: 1, "1": [4, 5], 2: {8: 0.5, 99: 2}}
    assert ffm.predict_one(ffm_record) == pytest.approx(ffm.predict(line_path)[0])
    fm_record = {1: 1, 4: 1, 5: 1, 8: 0.5, 99: 2}
    assert fm.predict_one(fm_record) == pytest.approx(fm.predict(line_path)[0])


def test_only_predict_ignores_keys_that_are_not_numbers(write_file):
    model = import_xlearn(write_file(serialize_xlearn("ffm", *make_weights(4))))
    record = {0: 1, 1: [4, 5]}
    assert model.predict([record | {"id": "a"}]) == pytest.approx([model.predict_one(record)])
    with pytest.raises(DataError, match="'user'.*only numbers"):
        model.predict_one({"user": 1})
