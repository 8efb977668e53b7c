import numpy as np
import polars as pl
import pytest
from data.encoded import get_treatments

from fieldwise.data.readers.files import FileSource
from fieldwise.errors import FieldwiseWarning

N_ROWS = 600
INDICES = np.arange(N_ROWS)
RNG = np.random.default_rng(0)
INDICES_WITH_GAPS = np.cumsum(RNG.geometric(0.3, N_ROWS))


def make_table(name, values):
    return pl.DataFrame({name: values, "other": ["a", "b"] * 300, "label": INDICES // 400})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("k", INDICES),
        ("k", 5_000_000 - INDICES),
        ("k", 10 * INDICES),
        ("k", INDICES_WITH_GAPS),
        ("k", RNG.permutation(INDICES_WITH_GAPS)),
        ("k", [f"{index:06}" for index in INDICES]),
        ("k", [f"row-{index}" for index in INDICES]),
        ("k", INDICES % 350),
        ("event_id", INDICES + 1),
        ("Unnamed: 0", RNG.choice(10**7, N_ROWS, replace=False)),
        ("index", RNG.permutation(INDICES % 200)),
    ],
)
def test_a_row_number_is_left_out(name, values):
    with pytest.warns(FieldwiseWarning, match=f"column '{name}' is a running row number"):
        assert list(get_treatments(make_table(name, values))) == ["other"]


def test_a_row_number_is_detected_across_files(tmp_path):
    for index, rows in enumerate(make_table("k", INDICES).iter_slices(25)):
        rows.write_csv(tmp_path / f"{index}.csv")
    with pytest.warns(FieldwiseWarning, match="running row number"):
        assert list(get_treatments(FileSource(tmp_path))) == ["other"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("k", np.sort(RNG.lognormal(3, 1, N_ROWS))),
        ("k", np.sort(RNG.integers(2000, size=N_ROWS))),
        ("k", np.sort(RNG.choice(10**7, N_ROWS, replace=False))),
        ("k", 1_700_000_000 + INDICES),
        ("k", 1_700_000_000_000 + 1000 * INDICES_WITH_GAPS),
        ("k", INDICES // 2),
        ("k", INDICES % 200),
        ("row", INDICES % 40),
        ("user_id", INDICES % 350),
        ("unitPrice", INDICES_WITH_GAPS),
        ("elapsed_seconds", INDICES),
    ],
)
def test_a_sorted_quantity_or_a_recurring_id_is_kept(name, values):
    assert name in get_treatments(make_table(name, values))


@pytest.mark.parametrize(
    "spec_options",
    [
        {"columns": {"k": "number"}},
        {"fields": {"pooled": ["k", "other"]}},
        {"crosses": [("k", "other")]},
        {"time_column": "k"},
    ],
)
def test_a_row_number_that_the_spec_refers_to_is_kept(spec_options):
    assert "k" in get_treatments(make_table("k", INDICES), **spec_options)
