import numpy as np
import pytest
from data.single_column import build_column_encoder, encode_as_records

from fieldwise.data.profiling import value_counters


def test_downsampling_keeps_frequent_values_and_quantiles(monkeypatch):
    monkeypatch.setattr(value_counters, "MAX_VALUES", 500)
    rare_values = [f"u{i}" for i in range(3000)]
    encoder = build_column_encoder(rare_values + ["frequent"] * 99)
    assert encode_as_records(encoder, ["frequent"]) == [[(0, 1, 1)]]
    (transform,) = build_column_encoder(np.arange(4000) / 4000).transforms
    assert np.median(transform.edges) == pytest.approx(0.5, abs=0.1)
