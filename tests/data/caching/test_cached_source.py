"""A cached source returns the cells of its input on every pass, and reads that input once."""

import pickle
from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import fieldwise
from fieldwise import DataError, DataSpec, Settings
from fieldwise.data.base.batch import map_batches
from fieldwise.data.base.cells import NumberCells, TextCells
from fieldwise.data.caching import source as caching
from fieldwise.data.caching.columns import pack_cells
from fieldwise.data.caching.source import CachedSource, open_cached_source
from fieldwise.data.readers.files import open_source
from fieldwise.training.base.observer import Observer
from fieldwise.training.update import update

SETTINGS = Settings(solver="sgd", max_epochs=1, n_factors=2, effort=0.01, threads=1)
SPELLINGS = ["", "7", "07", "7.0", " 7", "true", "\0", "\0\0", "é", "e\u0301", "2024-01-31", "a|b"]


class CountedSource:
    def __init__(self, data):
        self._source = open_source(data)
        self.name = self._source.name
        self.pass_count = 0

    def iter_batch_loaders(self):
        self.pass_count += 1
        yield from self._source.iter_batch_loaders()


def restore_cells(cells):
    return pickle.loads(pickle.dumps(pack_cells(cells))).unpack()


def describe_batch(batch):
    columns = {name: batch.read_column(name).to_strings() for name in batch.names}
    description = [batch.origin, batch.line_unit, batch.line_numbers.tolist(), columns]
    if entries := batch.entries:
        indices = np.arange(len(entries.features))
        arrays = entries.offsets, entries.fields, entries.features, entries.values
        description += [None if array is None else (array.dtype, *array) for array in arrays]
        if entries.fields is not None:
            description.append(list(map(entries.get_field_name, indices)))
        if entries.get_feature_names:
            description.append(entries.get_feature_names(indices).to_strings())
    return description


def make_clicks(row_count=400):
    rng = np.random.default_rng(0)
    users = rng.integers(20, size=row_count)
    return pl.DataFrame(
        {
            "user": [f"u{user}" for user in users],
            "price": rng.uniform(1, 9, row_count).round(2),
            "day": np.arange(row_count) // 40,
            "count": rng.integers(1, 4, row_count),
            "label": users % 2,
        }
    )


@given(st.lists(st.sampled_from(SPELLINGS) | st.text("ab", min_size=6, max_size=9), max_size=40))
def test_packed_text_behaves_like_the_original(strings):
    original = replace(TextCells.from_strings(strings * 2), day_first=True)
    restored = restore_cells(original)
    for select in (
        lambda cells: cells,
        lambda cells: cells.take(slice(1, None)),
        lambda cells: cells.as_lists().items,
        lambda cells: replace(cells, starts=cells.starts[::-1].copy(), stops=cells.stops[::-1] + 0),
    ):
        cells, expected = select(restored), select(original)
        assert (cells.to_strings(), cells.day_first) == (expected.to_strings(), True)
        for flag in False, True:
            assert_array_equal(cells.compute_keys(flag), expected.compute_keys(flag))
            assert_array_equal(cells.parse_times(flag), expected.parse_times(flag))
        assert_array_equal(cells.parse_numbers(), expected.parse_numbers())


@pytest.mark.parametrize(
    "values",
    [[0, 255], [0, 256], [-128, 127], [-1, 128], [-129, 0], [-(2**63), 2**63 - 1], [2**64 - 1]],
)
def test_packed_integers_keep_their_values_and_dtype(values):
    original = np.array(values)
    restored = restore_cells(NumberCells(original)).values
    assert (restored.tolist(), restored.dtype) == (values, original.dtype)


@pytest.mark.parametrize(
    "lines",
    [
        [f'{row % 2},u{row % 7},"a,{row}"\n' for row in range(90)],
        [f"{row % 2} {row // 30}:{row}:1 7:3:{row % 3}" for row in range(90)],
        [f"{row % 2} user:u{row % 7}:1 f{row // 30}:007:1 age:7:1" for row in range(90)],
        [f"{row % 2} {row}:0.5 {2**40}:1" for row in range(90)],
        [f'{{"label": {row % 2}, "tags": ["a", "t{row}"], "size": null}}' for row in range(90)],
    ],
    ids=["csv", "libffm", "names", "libsvm", "json"],
)
def test_every_pass_has_the_rows_of_deleted_files(lines, tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "MAX_IN_MEMORY_BYTES", 3000)  # Both in memory and spilled.
    paths = [tmp_path / f"part{index}" for index in range(6)]
    header = "" if " " in lines[0] else "label,user,tags\n"
    for index, path in enumerate(paths):
        path.write_text(header + "\n".join(lines[15 * index : 15 * index + 15]) + "\n")
    expected = list(map_batches(describe_batch, open_source(paths), 1))
    assert len(expected) == len(paths)
    source = open_cached_source(paths)
    next(source.iter_batch_loaders())()  # An unfinished pass consumes nothing.
    assert list(map_batches(describe_batch, source, 3)) == expected
    for path in paths:
        path.unlink()
    assert list(map_batches(describe_batch, source, 3)) == expected


def test_typed_columns_are_cached_and_unreadable_ones_fail_only_when_read():
    frame = pl.DataFrame(
        {
            "id": [2**60 + 1, None],
            "day": [date(2024, 1, 31), None],
            "sizes": [[1, 2], None],
            "nested": [[[1]], None],
        }
    )
    source = CachedSource(open_source(frame))
    for _ in range(2):
        (batch,) = map_batches(lambda batch: batch, source, 1)
        cells = [batch.read_column(name).to_strings() for name in ("id", "day", "sizes")]
        assert cells == [[str(2**60 + 1), ""], ["2024-01-31", ""], ["1|2", ""]]
        with pytest.raises(DataError, match="column 'nested'.*nested list"):
            batch.read_column("nested")


def test_a_failed_input_fails_on_every_pass():
    def iter_frames():
        yield {"a": [1]}
        raise ConnectionError("lost")

    source = open_cached_source(iter_frames())
    for _ in range(2):
        with pytest.raises(ConnectionError):
            list(source.iter_batch_loaders())


def test_a_frame_is_not_copied():
    source = open_source(make_clicks())
    assert open_cached_source(source) is source


@pytest.mark.parametrize(
    "options", [{"weight": "count"}, {"time_column": "day", "columns": {"day": "ignore"}}]
)
def test_fit_and_update_read_their_sources_once(options):
    clicks, spec = make_clicks(), DataSpec(**options)
    sources = [CountedSource(clicks) for _ in range(3)]
    model = fieldwise.fit(sources[0], spec, SETTINGS)
    expected = fieldwise.fit(clicks, spec, SETTINGS)
    assert_array_equal(model.predict(clicks), expected.predict(clicks))
    update(model, sources[1], valid=sources[2])
    assert [source.pass_count for source in sources] == [1, 1, 1]


def test_a_file_that_is_replaced_during_training_has_no_effect(tmp_path):
    path = tmp_path / "clicks.csv"
    make_clicks().write_csv(path)
    expected = fieldwise.fit(path, settings=SETTINGS)

    class Rotator(Observer):
        def on_encoder_built(self, encoder, target):
            make_clicks(10).write_csv(path)

    model = fieldwise.fit(path, settings=SETTINGS, observer=Rotator())
    assert len(pl.read_csv(path)) == 10
    assert_array_equal(model.parameters.linear, expected.parameters.linear)


def test_an_error_of_a_later_pass_names_the_line_and_the_cell(tmp_path):
    path = tmp_path / "clicks.csv"
    days = ["soon" if row == 300 else "2024-01-31" for row in range(400)]
    make_clicks().with_columns(day=pl.Series(days)).write_csv(path)
    spec = DataSpec(time_column="day", columns={"day": "ignore"})
    with pytest.raises(DataError, match="clicks.csv, line 302: column 'day' holds 'soon'"):
        fieldwise.fit(path, spec, SETTINGS)
