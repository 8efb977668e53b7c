"""Columns that only some batches of a JSON file or of a stream have."""

import json

import pandas as pd
import polars as pl
import pytest
from data.encoded import encode_training_data, read_batches, write_file
from data.sample_files import set_chunk_size
from numpy.testing import assert_array_equal

from fieldwise import DataSpec, FFMClassifier, Settings, evaluate, fit
from fieldwise.data.caching.source import open_cached_source
from fieldwise.data.readers import json_reader
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.data.readers.text import TextFile
from fieldwise.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:.*are missing, far more than in training")

SETTINGS = Settings("sgd", max_epochs=1, threads=1, effort=0.01, validation_fraction=0)
SPEC = DataSpec(columns={"late": "category"}, keep_copies=True)
PARTS = [
    [{"label": i % 2, "site": f"s{i % 3}", "early": f"e{i % 4}"} for i in range(20)],
    [{"site": f"s{i % 5}", "label": i % 2, "late": f"l{i % 2}"} for i in range(20)],
    [{"label": i % 2, "site": f"s{i % 7}"} for i in range(20)],
]
RECORDS = [record for part in PARTS for record in part]
FRAME = pl.DataFrame(RECORDS)
CREATE_FRAME = {
    "polars": pl.DataFrame,
    "pandas": pd.DataFrame,
    "arrow": lambda records: pl.DataFrame(records).to_arrow(),
    "dicts": list,
}


@pytest.fixture(scope="module")
def model():
    return fit(FRAME, SPEC, SETTINGS)


@pytest.fixture
def json_path(tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 200)
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, RECORDS)))
    return path


@pytest.mark.parametrize("create_frame", CREATE_FRAME.values(), ids=CREATE_FRAME)
def test_a_stream_equals_one_frame_with_all_columns(create_frame, model):
    stream_model = fit(map(create_frame, PARTS), SPEC, SETTINGS)
    assert set(stream_model.encoder.required_columns) == {"site", "early", "late"}
    assert_array_equal(stream_model.predict(FRAME), model.predict(FRAME))
    assert_array_equal(model.predict(map(create_frame, PARTS)), model.predict(FRAME))
    assert evaluate(model, map(create_frame, PARTS)) == pytest.approx(evaluate(model, FRAME))


def test_separate_labels_and_catalogues_get_late_columns():
    frames = [pl.DataFrame(part).drop("label") for part in PARTS]
    classifier = FFMClassifier(solver="sgd", max_epochs=1, n_jobs=1, effort=0.01)
    classifier.fit(iter(frames), FRAME["label"])
    assert list(classifier.feature_names_in_) == ["site", "early", "late"]
    assert InMemoryTable(iter(frames), "items").frame.equals(FRAME.drop("label"))


def test_a_column_that_no_frame_has_is_rejected(model):
    with pytest.raises(DataError, match="has no column 'late'; it has 'label', 'site', 'early'"):
        model.predict(map(pl.DataFrame, PARTS[::2]))


def test_a_wrong_label_fails_before_the_stream_is_read():
    frames = iter([pd.DataFrame(part) for part in PARTS])
    with pytest.raises(DataError, match="no column 'click'"):
        fit(frames, DataSpec(label="click"))
    assert len(list(frames)) == 2


def test_a_frame_of_another_table_is_rejected():
    with pytest.raises(DataError, match="no column 'label'"):
        fit([FRAME, pl.DataFrame({"price": [1]})], SPEC, SETTINGS)


def test_json_is_parsed_once(json_path, model, monkeypatch):
    parsed_lines = []
    parse_lines = json_reader._parse_lines

    def record_lines(lines, file_name):
        parsed_lines.extend(lines)
        return parse_lines(lines, file_name)

    monkeypatch.setattr(json_reader, "_parse_lines", record_lines)
    expected = model.predict(FRAME)
    assert_array_equal(fit(json_path, SPEC, SETTINGS).predict(FRAME), expected)
    assert_array_equal(model.predict(json_path), expected)
    assert evaluate(model, json_path) == pytest.approx(evaluate(model, FRAME))
    assert parsed_lines == 3 * list(range(1, len(RECORDS) + 1))


def test_predict_keeps_a_late_key_that_the_model_does_not_use(json_path, cli, tmp_path):
    fit(FRAME.drop("late"), DataSpec(keep_copies=True), SETTINGS).save(tmp_path / "m.fw")
    output = cli("predict", tmp_path / "m.fw", json_path, "--keep", "site,late")
    assert pl.read_csv(output.encode())["late"].equals(FRAME["late"])


def test_json_files_of_one_source_share_their_keys(tmp_path):
    for index, part in enumerate(PARTS):
        (tmp_path / f"{index}.json").write_text(json.dumps(part))
    assert encode_training_data(open_cached_source(tmp_path)) == encode_training_data(FRAME)


def test_vowpal_text_is_read_once(tmp_path, monkeypatch):
    calls = []
    iter_chunks = TextFile.iter_chunks
    monkeypatch.setattr(TextFile, "iter_chunks", lambda x: calls.append(x) or iter_chunks(x, 50))
    source = open_cached_source(write_file(tmp_path, "1 |a x y\n-1 |a z\n" * 20))
    assert {tuple(batch.names) for batch in read_batches(source)} == {("label",)}
    assert len(calls) == 1
