"""Ranking with each type of encoder, and with any split of its input."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model.ranking_data import EVENTS, ITEMS, assert_top_k
from numpy.testing import assert_allclose
from random_models import CONTEXT_COLUMNS, ITEM_COLUMNS, fit_random_model, get_shop_model

from fieldwise import FieldwiseError, Model
from fieldwise.data.encoding.imported_encoder import ImportedEncoder
from fieldwise.data.encoding.target import Target
from fieldwise.errors import FieldwiseWarning
from fieldwise.model.parameters import Parameters

COLUMNS = CONTEXT_COLUMNS + ITEM_COLUMNS


@given(item_columns=st.sets(st.sampled_from(COLUMNS), min_size=1))
def test_any_subset_of_columns_can_describe_the_items(item_columns):
    model = get_shop_model(pooled=True)
    items = EVENTS.select(sorted(item_columns)).head(9).unique(maintain_order=True)
    event = EVENTS.row(20, named=True)
    context = {name: event[name] for name in COLUMNS if name not in item_columns}
    item_rows, predictions = model.catalogue(items).top(context, k=len(items))
    expected = model.predict([context | item for item in items.to_dicts()])
    assert sorted(item_rows) == list(range(len(items)))
    assert_allclose(predictions, expected[item_rows], atol=1e-5)


@pytest.mark.parametrize("family", ["ffm", "fm"])
def test_libffm_text_is_ranked_with_values_and_a_field_on_both_sides(family, tmp_path):
    rng = np.random.default_rng(0)

    def make_lines(n_lines, fields):
        return [
            " ".join(f"{field}:{rng.integers(9)}:{rng.uniform(0.2, 2):.2f}" for field in fields)
            for _ in range(n_lines)
        ]

    def write_with_labels(name, lines):
        path = tmp_path / name
        path.write_text("".join(f"{index % 2} {line}\n" for index, line in enumerate(lines)))
        return path

    def parse_record(line):
        entries = (entry.split(":") for entry in line.split())
        return {field: {feature: float(value)} for field, feature, value in entries}

    training_path = write_with_labels("train", make_lines(200, fields=[0, 1, 1, 2, 3]))
    model = fit_random_model(training_path, family=family)
    contexts = make_lines(4, fields=[0, 1])
    items = make_lines(15, fields=[1, 2, 3])
    pair_lines = [f"{context} {item}" for context in contexts for item in items]
    expected = model.predict(write_with_labels("pairs", pair_lines)).reshape(len(contexts), -1)
    items_path = write_with_labels("items", items)
    for item_data in items_path, list(map(parse_record, items)):
        catalogue = model.catalogue(item_data)
        results = [catalogue.top(parse_record(context), k=5) for context in contexts]
        assert_top_k(results, expected, k=5)

    # Lines of text are identified by their row numbers.
    exclude = {"context": [0], "row": [expected[0].argmax()]}
    contexts_path = write_with_labels("contexts", contexts)
    result = model.recommend(contexts_path, items_path, k=1, exclude=exclude)
    assert result["context"].to_list() == [0, 1, 2, 3]
    assert result["row"].to_list() == [expected[0].argsort()[-2], *expected[1:].argmax(axis=1)]

    # A table has a column for each field, with lists as text and nulls for no entry.
    table = pl.DataFrame({"name": ["x", "y", "z"], "2": [1, 2, 3], "3": ["4|5", None, "6"]})
    records = [{2: 1, 3: [4, 5]}, {2: 2, 3: []}, {2: 3, 3: 6}]
    expected = np.array([[model.predict_one({0: 1} | record) for record in records]])
    assert_top_k([model.catalogue(table).top({0: 1}, k=10)], expected, k=10)


def make_imported_model(tool, normalise=False, **options):
    encoder = ImportedEncoder(tool, n_ids=9, n_known_fields=2, normalise=normalise, **options)
    parameters = Parameters.create_zeros(encoder.n_features, encoder.n_fields, n_factors=2)
    parameters.factors[:] = np.random.default_rng(0).normal(size=parameters.factors.shape)
    return Model(encoder, parameters, Target())


@pytest.mark.parametrize(
    ("tool", "options", "context", "item_column"),
    [
        ("torchfm", {"field_dims": (4, 5), "columns": ("user", "item")}, {"user": 3}, "item"),
        ("libffm", {}, {"0": 7}, "1"),
    ],
)
def test_imported_models_are_ranked(tool, options, context, item_column):
    model = make_imported_model(tool, **options)
    items = pl.DataFrame({"title": list("abcde"), item_column: range(5)})
    expected = np.array([[model.predict_one(context | {item_column: item}) for item in range(5)]])
    assert_top_k([model.catalogue(items).top(context, k=3)], expected, k=3)


def test_an_imported_model_that_normalizes_rows_is_rejected():
    model = make_imported_model("libffm", normalise=True)
    with pytest.raises(FieldwiseError, match="divides each row by its length.*Use predict"):
        model.recommend({0: 1}, [{1: 2}])


def test_a_catalogue_of_unseen_ids_warns():
    model = get_shop_model(seed=2)  # Not shared with other tests: an encoder warns only once.
    with pytest.warns(FieldwiseWarning, match="'sku' were not seen"):
        model.catalogue(ITEMS.with_columns(sku=pl.col("sku") + 1000))
