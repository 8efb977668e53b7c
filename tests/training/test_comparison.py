import numpy as np
import polars as pl
import pytest
from random_models import make_shop_table
from ranking_references import get_slate_ranker

from fieldwise import DataSpec, FieldwiseError, evaluate
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.training import comparison

ROWS = make_shop_table(300).with_columns(slate=np.arange(300) % 50)


def test_whole_slates_are_held_out(monkeypatch):
    training_slates = []

    def record_training_slates(source, *_, **__):
        training_slates.extend(InMemoryTable(source, "Rows").frame["slate"])
        return get_slate_ranker()

    monkeypatch.setattr(comparison, "fit", record_training_slates)
    (result,) = comparison.compare_families(ROWS, spec=DataSpec(group="slate"), families=["ffm"])
    assert (len(training_slates), len(set(training_slates))) == (240, 40)
    test_rows = ROWS.filter(~pl.col("slate").is_in(training_slates))
    assert list(result) == ["family", "solver", "ndcg@10", "seconds"]
    assert result["ndcg@10"] == pytest.approx(evaluate(get_slate_ranker(), test_rows)["ndcg@10"])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (DataSpec(item_columns=["sku"]), "by their rankings of a catalogue"),
        (DataSpec(group="label"), "too few groups in column 'label'"),
    ],
)
def test_invalid_ranking_input_raises_an_error_with_the_cause(spec, message):
    with pytest.raises(FieldwiseError, match=message):
        comparison.compare_families(ROWS, spec=spec)
