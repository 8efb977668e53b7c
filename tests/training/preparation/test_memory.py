import pytest

from fieldwise import FieldwiseError, Settings, fit
from fieldwise.datasets import make_clicks
from fieldwise.training.preparation import memory

TABLE = make_clicks(6000, fields=16, largest=300)


def test_a_model_that_cannot_fit_is_rejected_before_it_is_allocated(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 16 * 10**9)
    expected_message = r"needs 28\.7 GB, and 16 GB is available.*`max_memory`"
    with pytest.raises(FieldwiseError, match=expected_message):
        memory.check_model_memory(700_000, 80, 64)
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**7)
    with pytest.raises(FieldwiseError, match="1024 factors"):
        fit(TABLE, settings=Settings(n_factors=1024))


def test_max_memory_raises_the_minimum_count():
    unlimited, limited = (
        fit(TABLE, settings=Settings("sgd", max_epochs=2, effort=0.01, max_memory=max_memory))
        for max_memory in (None, 500_000)
    )
    assert 2 * limited.parameters.table.nbytes <= 500_000 < 2 * unlimited.parameters.table.nbytes
    assert limited.training["min_count"] > unlimited.training["min_count"]
