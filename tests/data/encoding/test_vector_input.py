"""Reading, detecting and refusing vectors."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from vector_tables import LENGTH, fit_model, get_vector_model, make_records

from fieldwise.data.caching.columns import pack_cells
from fieldwise.data.caching.source import open_cached_source
from fieldwise.data.profiling.profile import profile_data, read_first_batch
from fieldwise.data.profiling.roles import choose_transforms
from fieldwise.data.readers import parquet_columns
from fieldwise.data.readers.files import open_source
from fieldwise.data.readers.frames import read_column_slice
from fieldwise.data.spec import DataSpec
from fieldwise.errors import DataError, FieldwiseError, FieldwiseWarning
from fieldwise.limits import MAX_VECTOR_LENGTH


def convert_cells(records, convert):
    frame = pd.DataFrame(records)
    return frame.assign(vector=[row["vector"] and convert(row["vector"]) for row in records])


def convert_to_arrow(records, data_type):
    """The table is a slice, so that its arrays have offsets."""
    table = pa.Table.from_pylist([records[0], *records])
    column = pa.array(table["vector"].to_pylist(), data_type)
    return table.set_column(table.column_names.index("vector"), "vector", column).slice(1)


def write_parquet(records, path):
    pq.write_table(convert_to_arrow(records, pa.list_(pa.float32())), path)
    return path


def write_json(records, path):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def write_csv(convert, **options):
    return lambda records, path: convert_cells(records, convert).to_csv(path, **options) or path


FORMS = {
    "dicts": lambda records, _: records,
    "pandas lists": lambda records, _: pd.DataFrame(records),
    "pandas tuples": lambda records, _: convert_cells(records, tuple),
    "pandas arrays": lambda records, _: convert_cells(records, np.float32),
    "polars lists": lambda records, _: pl.DataFrame(records),
    "arrow lists": lambda records, _: convert_to_arrow(records, pa.large_list(pa.float64())),
    "parquet": write_parquet,
    "json": write_json,
    "python csv": write_csv(list, index=False),
    "numpy csv": write_csv(np.array, index=False),
    "numpy repr csv": write_csv(lambda cell: repr(np.float32(cell)), index=False),
    "numpy scalars csv": write_csv(lambda cell: list(np.float32(cell)), index=False),
    "decimal comma csv": write_csv(list, index=False, sep=";", decimal=","),
}
FIXED_SIZE_FORMS = {
    "polars arrays": lambda records, _: pl.DataFrame(records).cast(
        {"vector": pl.Array(pl.Float32, LENGTH)}
    ),
    "arrow fixed size": lambda records, _: convert_to_arrow(
        records, pa.list_(pa.float32(), LENGTH)
    ),
}


def choose_kind(data, **roles):
    profile = profile_data(open_cached_source(data), DataSpec(columns=roles), threads=1)
    return next(item.kind for item in choose_transforms(profile) if item.column == "vector")


@pytest.mark.parametrize("form", FORMS | FIXED_SIZE_FORMS)
def test_every_form_is_detected_and_scores_like_a_dict(form, tmp_path):
    records = [record | {"label": index % 2} for index, record in enumerate(make_records())]
    data = (FORMS | FIXED_SIZE_FORMS)[form](records, tmp_path / "rows")
    model = get_vector_model()
    assert choose_kind(data) == "vector"
    assert_allclose(model.predict(data), list(map(model.predict_one, records)), atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ([0.5] * (LENGTH - 1), "of length 47; expected 48"),
        ([0.5] * (LENGTH - 1) + [float("nan")], "whose element 47 is not a number"),
        ([0.5] * (LENGTH - 1) + [float("-inf")], "whose element 47 is -inf"),
    ],
)
def test_an_invalid_vector_is_refused_with_its_row(form, cell, cause, tmp_path):
    records = make_records(3)
    records[0]["vector"] = cell
    location = {"parquet": "row 1", "json": "line 1"}.get(
        form, "line 2" if "csv" in form else "row 0"
    )
    with pytest.raises(DataError, match=f"{location}: column 'vector' holds a vector {cause}"):
        get_vector_model().predict(FORMS[form](records, tmp_path / "rows"))


@pytest.mark.parametrize(
    "cell", [[0.5], 0.5, "text", [None] * LENGTH, ["a"] * LENGTH, [1e300] * LENGTH]
)
def test_an_invalid_vector_is_refused_in_training_and_in_one_row(cell):
    records = [record | {"label": index % 2} for index, record in enumerate(make_records(40))]
    records[17]["vector"] = cell
    with pytest.raises(DataError, match="row 17: column 'vector' holds a vector"):
        fit_model(records, columns={"vector": "vector", "item_id": "category"})
    with pytest.raises(DataError, match="column 'vector' holds a vector"):
        get_vector_model().predict_one(records[17])


def test_a_wrong_length_does_not_change_the_inferred_role():
    vectors = np.random.default_rng(0).random((40, 4)).tolist()
    vectors[17].pop()
    with pytest.raises(DataError, match=r"row 17: column 'vector' .* length 3; expected 4"):
        fit_model({"vector": vectors, "label": [0, 1] * 20})


def test_every_spelling_of_a_missing_vector_has_the_fallback_feature():
    encoder = get_vector_model().encoder
    fallback_feature = encoder.feature_starts[encoder.field_names.index("vector")]
    for cell in None, [], float("nan"), pd.NA, "", "NA", "[]", np.empty(0):
        rows = encoder.encode_records([make_records()[0] | {"vector": cell}])
        assert rows.arrays.features[2:].tolist() == [fallback_feature]


@pytest.mark.parametrize(
    "cells",
    [
        [[1, 2], [3, 4]],
        [[1.0, 2.0], [3.0, 4.0]],
        [np.array([1.0, np.nan]), np.array([3.0, 4.0])],
        [["1.5", "2.5"], ["3.5", "4.5"]],
        ['["1.5", "2.5"]', '["3.5", "4.5"]'],
        ["[1, 2]", "[3, 4]"],
        [[0.5, 1.5], [0.5, 1.5, 2.5]],
        [[0.5], [1.5]],
    ],
)
def test_ids_tags_and_lists_of_other_lengths_stay_lists(cells):
    assert choose_kind({"vector": cells * 5, "label": [0, 1] * 5}) == "list"


@pytest.mark.parametrize("cells", [[[1, 0], [0, 1]], ["0.5 1", "1 2"], ["0.5|1", "1|2"]])
def test_the_role_reads_integers_and_text_without_brackets(cells):
    model = fit_model({"x": cells * 5, "label": [0, 1] * 5}, columns={"x": "vector"})
    assert model.encoder.transforms[0].projection.length == 2


def test_vectors_are_detected_after_a_batch_without_any():
    vectors = [None, None], ["[]", "[]"], [[0.5, 1.5], [1.5, 2.5]]
    frames = (pd.DataFrame({"vector": cells, "label": [0, 1]}) for cells in vectors)
    assert choose_kind(frames) == "vector"


def test_the_limit_on_the_length_and_a_cross_are_refused():
    with pytest.raises(DataError, match="length 4,097, and the limit is 4,096"):
        fit_model({"x": np.full((2, MAX_VECTOR_LENGTH + 1), 0.5), "label": [0, 1]})
    with pytest.raises(FieldwiseError, match="'x', which holds vectors"):
        fit_model({"x": np.eye(2) / 2, "y": ["a", "b"], "label": [0, 1]}, crosses=[("x", "y")])


def test_repeated_vectors_are_stored_once():
    vectors = np.sign(np.random.default_rng(0).standard_normal((50, 6))) / 2
    n_floats = np.unique(vectors, axis=0).size
    cached = pack_cells(read_column_slice(np.tile(vectors, (20, 1)), 0, 1000)).unpack()
    assert cached.elements.size == n_floats
    assert_allclose(cached.items.values, np.tile(vectors.ravel(), 20))
    assert read_column_slice(vectors.tolist() * 20, 0, 1000).elements.size == vectors.size


@pytest.mark.parametrize("last_cell", [[0.5, 1.5], [0.5], [None, 1.5]])
def test_a_large_parquet_row_group_is_read_as_its_distinct_lists(monkeypatch, tmp_path, last_cell):
    cells = [[0.5, 1.5], None, [], [1.5, 0.5]] * 10 + [last_cell]
    pq.write_table(pa.table({"x": cells}), tmp_path / "rows.parquet")
    monkeypatch.setattr(parquet_columns, "MAX_DECODED_FLOATS", 10)
    monkeypatch.setattr(parquet_columns, "CHUNK_FLOATS", 10)
    (column,) = read_first_batch(open_source(tmp_path / "rows.parquet")).frame.columns
    array = column.load_rows(0, len(cells))
    assert not isinstance(array, pa.ChunkedArray)  # The type of a column that is read whole.
    assert array.to_pylist() == cells


def test_missing_and_rescaled_vectors_count_as_drift():
    model = get_vector_model()
    model, monitor = model.from_bytes(model.to_bytes()), model.encoder.drift_monitor
    records = make_records(40)
    for record in records[10:]:
        record["vector"] = [100 * element for element in record["vector"]]
    counts = np.array(monitor.count_values(model.encoder.encode_records(records), records))
    assert counts[:, monitor.columns.index("vector")].tolist() == [40, 1, 0, 30]
    records = [record | {"item_id": 1} for record in records]
    with pytest.warns(FieldwiseWarning, match="77% of the values in 'vector' are unlike"):
        model.predict(records)
