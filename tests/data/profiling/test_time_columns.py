import numpy as np
import polars as pl
import pytest

from fieldwise import DataSpec
from fieldwise.data.profiling.roles import choose_transforms
from fieldwise.data.profiling.time_columns import create_optional_time_transforms
from fieldwise.training.preparation.pipeline import profile_source
from fieldwise.training.preparation.request import TrainingRequest

START = 1_704_067_200  # 2024-01-01, in seconds.
DAY = 86_400


def create_transforms(seconds, row_weight=1000.0, extra_column="other", **spec_arguments):
    """Return the default transforms, and the optional ones by field."""
    table = pl.DataFrame({"date": (seconds * 1000).astype("datetime64[ms]")}).with_columns(
        pl.lit("a").alias(extra_column), weight=row_weight, label=pl.int_range(pl.len()) % 2
    )
    spec = DataSpec(weight="weight", **spec_arguments)
    profile = profile_source(TrainingRequest.open(table, spec, None, None))
    transforms = choose_transforms(profile)
    optional = create_optional_time_transforms(profile, transforms)
    return transforms, {transform.field: transform for transform in optional}


def draw_seconds(day_count, resolution):
    steps = np.random.default_rng(0).integers(day_count * DAY // resolution, size=5000)
    return START + steps * resolution


@pytest.mark.parametrize(
    ("day_count", "resolution", "row_weight", "expected"),
    [
        (180, 60, 1000.0, ["day", "6h", "2h", "15min", "5min"]),
        (180, 60, 10.0, ["day", "15min"]),
        (180, 60, 1.0, []),
        (180, 900, 1000.0, ["day", "6h", "2h", "15min"]),
        (180, DAY, 1000.0, ["day"]),
        (30, DAY, 1000.0, []),
        (7, 1, 1000.0, ["30min", "10min", "2min", "15min", "5min"]),
    ],
)
def test_steps_depend_on_span_resolution_and_row_count(day_count, resolution, row_weight, expected):
    _, optional = create_transforms(draw_seconds(day_count, resolution), row_weight)
    assert list(optional) == [f"date.{suffix}" for suffix in expected]


def test_bins_are_aligned_to_their_step():
    _, optional = create_transforms(draw_seconds(180, 60))
    assert optional["date.day"].edges[1:-1] == tuple(START + DAY * np.arange(1, 180) - 0.5)
    assert optional["date.15min"].edges == tuple(np.arange(15, 1440, 15) - 0.5)


def test_only_times_outside_the_training_range_are_in_the_outer_bins():
    seconds = np.append(draw_seconds(180, 1), 0)  # The outlier must add no empty bins.
    transforms, optional = create_transforms(seconds)
    assert len(optional["date.day"].edges) == 182
    for transform in transforms[0], optional["date.day"]:
        times = [-1, 0, seconds.max(), seconds.max() + 1]
        last_bin = len(transform.edges)
        assert np.searchsorted(transform.edges, times).tolist() == [0, 1, last_bin - 1, last_bin]


def test_pooled_columns_and_existing_field_names_are_skipped():
    seconds = draw_seconds(180, 60)
    assert not create_transforms(seconds, fields={"context": ["date", "other"]})[1]
    _, optional = create_transforms(seconds, extra_column="date.day")
    assert "date.6h" in optional and "date.day" not in optional
