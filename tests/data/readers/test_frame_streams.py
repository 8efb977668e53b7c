"""Streams and Arrow files give the results of the same rows in memory."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pytest
from numpy.testing import assert_array_equal

import fieldwise
from fieldwise import (
    DataError,
    DataSpec,
    FFMClassifier,
    FFMRanker,
    FFMRegressor,
    FieldwiseError,
    Settings,
)
from fieldwise.data.readers.files import open_source
from fieldwise.data.readers.streams import source as streams
from fieldwise.training.update import update

# DuckDB recommends `sql` over `execute`.
pytestmark = pytest.mark.filterwarnings("ignore:Arrow output on a DB-API result")

PARAMETERS = {"max_epochs": 2, "n_factors": 2, "effort": 0.01}
SETTINGS = Settings(solver="sgd", threads=1, **PARAMETERS)


def make_clicks(row_count=600):
    rng = np.random.default_rng(0)
    users = rng.integers(20, size=row_count)
    return pl.DataFrame(
        {
            "user": [f"u{user}" for user in users],
            "item_id": rng.integers(30, size=row_count),
            "price": rng.uniform(1, 9, row_count).round(2),
            "label": (rng.random(row_count) < 0.1 + 0.8 * (users % 2)).astype(int),
        }
    )


CLICKS = make_clicks()


class CapsuleStream:
    """Has only the PyCapsule interface."""

    def __init__(self, frame):
        self._reader = open_reader(frame)

    def __arrow_c_stream__(self, requested_schema=None):
        return self._reader.__arrow_c_stream__(requested_schema)


def open_reader(frame):
    return frame.to_arrow().to_reader(max_chunksize=70)


def connect_to_table(frame):
    connection = duckdb.connect(config={"threads": 1})
    connection.register("clicks", frame.to_arrow(compat_level=pl.CompatLevel.oldest()))
    return connection


ONE_SHOT_STREAMS = {
    "reader": open_reader,
    "capsule": CapsuleStream,
    "duckdb result": lambda frame: connect_to_table(frame).execute("from clicks"),
    "polars generator": lambda frame: frame.iter_slices(70),
    "pandas map": lambda frame: map(pl.DataFrame.to_pandas, frame.iter_slices(250)),
    "dicts": lambda frame: iter(frame.to_dicts()),
}
STREAMS = ONE_SHOT_STREAMS | {
    "lazy frame": pl.DataFrame.lazy,
    "data set": lambda frame: pa.dataset.dataset(frame.to_arrow()),
    "duckdb relation": lambda frame: connect_to_table(frame).sql("from clicks"),
    "list": lambda frame: [frame[:100], frame[:0], frame[100:].to_arrow()],
}


@pytest.fixture(scope="module")
def model():
    return fieldwise.fit(CLICKS, settings=SETTINGS)


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_trains_and_scores_like_a_frame(kind, model):
    expected = model.predict(CLICKS)
    assert expected.std() > 0.01
    trained = fieldwise.fit(STREAMS[kind](CLICKS), settings=SETTINGS)
    assert_array_equal(trained.predict(STREAMS[kind](CLICKS)), expected)


def test_every_entry_point_takes_a_stream_that_can_be_read_once(model):
    updated = update(model, open_reader(CLICKS))
    assert_array_equal(updated.predict(CLICKS), update(model, CLICKS).predict(CLICKS))
    assert fieldwise.evaluate(model, open_reader(CLICKS)) == fieldwise.evaluate(model, CLICKS)
    expected = fieldwise.contrast(model, updated, CLICKS)
    assert fieldwise.contrast(model, updated, open_reader(CLICKS)) == expected
    assert model.explain(open_reader(CLICKS[:3])).equals(model.explain(CLICKS[:3]))


@pytest.mark.parametrize("kind", ONE_SHOT_STREAMS)
def test_a_second_read_is_refused(kind, model):
    stream = STREAMS[kind](CLICKS)
    model.predict(stream)
    with pytest.raises(DataError, match="has already been read. Create the stream again"):
        model.predict(stream)


@pytest.mark.parametrize("convert", [iter, lambda frames: (frame for frame in frames)])
def test_the_rest_of_a_partly_read_iterator_is_refused(convert):
    stream = convert([frame.to_pandas() for frame in CLICKS.iter_slices(100)])
    with pytest.raises(DataError, match="has no column 'clicked'"):
        fieldwise.fit(stream, DataSpec(label="clicked"), SETTINGS)
    with pytest.raises(DataError, match="can be read only once"):
        fieldwise.fit(stream, settings=SETTINGS)


def test_one_connection_serves_both_sources_even_after_an_error(monkeypatch):
    monkeypatch.setattr("fieldwise.data.readers.streams.arrow._CHUNK_ROWS", 50)
    monkeypatch.setattr(streams, "_MAX_JOINED_FRAMES", 2)
    connection = connect_to_table(CLICKS)
    training, validation = connection.sql("from clicks"), connection.sql("from clicks limit 250")
    with pytest.raises(DataError) as caught:
        fieldwise.fit(training, DataSpec(label="clicked"), SETTINGS)
    model = fieldwise.fit(training, DataSpec(keep_copies=True), SETTINGS, validation)
    assert caught.tb is not None  # It is still referenced, as in a notebook.
    assert (model.training["rows"], model.training["validation_rows"]) == (600, 250)


@pytest.mark.parametrize("kind", ["lazy frame", "data set", "duckdb relation", "duckdb result"])
def test_an_empty_query_has_no_scores(kind, model):
    assert len(model.predict(STREAMS[kind](CLICKS[:0]))) == 0


def test_a_stream_is_read_only_as_far_as_its_batches_are_needed():
    frames = (CLICKS.to_pandas() for _ in range(5))
    next(open_source(frames).iter_batch_loaders())
    assert len(list(frames)) == 4


def test_errors_number_the_rows_of_the_whole_stream(model):
    invalid = CLICKS[:9].to_pandas().assign(price=["1"] * 7 + ["free", "2"])
    with pytest.raises(DataError, match="The data, row 607: column 'price' holds 'free'"):
        model.predict(iter([CLICKS, invalid]))
    with pytest.raises(DataError, match="yields a Series; expected frames"):
        model.predict(iter([CLICKS["price"]]))


def test_a_key_that_later_dicts_lack_is_a_missing_value(model, monkeypatch):
    monkeypatch.setattr(streams, "_RECORDS_PER_FRAME", 2)
    rows = [{"user": "u1", "item_id": 3, "price": 2}, *[{"user": "u2", "item_id": 4}] * 4]
    assert_array_equal(model.predict(iter(rows)), model.predict(rows))


ARROW_WRITERS = {
    "polars": pl.DataFrame.write_ipc,
    "stream": lambda frame, path: frame.write_ipc_stream(path, compression="zstd"),
    "pandas": lambda frame, path: pa.feather.write_feather(
        frame.to_pandas().set_axis([f"r{row}" for row in range(len(frame))]), path, chunksize=70
    ),
}


@pytest.mark.parametrize("writer", ARROW_WRITERS)
def test_an_arrow_file_trains_like_a_frame_unless_it_is_truncated(writer, model, tmp_path):
    path = tmp_path / "clicks.data"
    ARROW_WRITERS[writer](CLICKS, path)
    assert_array_equal(fieldwise.fit(path, settings=SETTINGS).predict(path), model.predict(CLICKS))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataError, match="clicks.data is a corrupt or truncated Arrow file"):
        model.predict(path)
    ARROW_WRITERS[writer](CLICKS[:0], path)
    assert len(model.predict(path)) == 0


@pytest.mark.parametrize("estimator_type", [FFMClassifier, FFMRegressor, FFMRanker])
def test_an_estimator_takes_a_path_or_a_stream_with_column_names(estimator_type, tmp_path):
    def create_estimator():
        options = {"group": "item_id"} if estimator_type is FFMRanker else {"solver": "sgd"}
        return estimator_type(n_jobs=1, **options, **PARAMETERS)

    X, y, weights = CLICKS.drop("label"), CLICKS["label"], 1 + CLICKS["item_id"] % 2
    frame = X.with_columns(clicked=y, count=weights)
    frame.write_csv(path := tmp_path / "clicks.csv")
    validation = frame[:200].with_columns(pl.col("price") + 0.005)
    expected = create_estimator().fit(
        X, y, weights, validation[X.columns], y[:200], sample_weight_val=weights[:200]
    )
    for data in path, frame, open_reader(frame):
        estimator = create_estimator().fit(data, "clicked", "count", X_val=validation.lazy())
        assert_array_equal(estimator.model_.predict(X), expected.model_.predict(X))
        assert list(estimator.feature_names_in_) == list(estimator.model_.encoder.training_columns)
        assert "clicked" not in estimator.feature_names_in_
    assert_array_equal(estimator.predict(path), expected.predict(X))
    score = estimator.score(open_reader(frame), "clicked", "count")
    assert score == pytest.approx(expected.score(X, y, weights))
    estimator.partial_fit(path, "clicked")
    expected.partial_fit(X, y)
    assert_array_equal(estimator.model_.predict(X), expected.model_.predict(X))


def test_a_stream_takes_labels_as_an_array():
    X, y = CLICKS.drop("label"), CLICKS["label"].to_numpy().astype(bool)
    classifier = FFMClassifier(solver="sgd", n_jobs=1, **PARAMETERS)
    expected = classifier.fit(X, y, 2.0).predict_proba(X)
    classifier.fit(ONE_SHOT_STREAMS["pandas map"](X), y, 2.0)
    assert_array_equal(classifier.predict_proba(X), expected)
    assert (classifier.classes_.dtype, list(classifier.feature_names_in_)) == (bool, X.columns)
    for labels in y[:-1], np.append(y, True):
        with pytest.raises(DataError, match="600 rows, but <y> has .* inconsistent numbers"):
            classifier.fit(X.lazy(), labels)
    with pytest.raises(FieldwiseError, match="y and y_val differ in form"):
        classifier.fit(CLICKS, "label", X_val=X, y_val=y)


def test_a_ranker_trains_on_a_stream_of_positives():
    log = CLICKS.select("user", "item_id")
    ranker = FFMRanker(item_columns=["item_id"], n_jobs=1, **PARAMETERS)
    expected = ranker.fit(log).score(log)
    assert ranker.fit(open_reader(log)).score(open_reader(log)) == expected
