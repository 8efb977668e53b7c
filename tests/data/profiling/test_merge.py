"""Merging the profiles of shards gives the same encoder as one pass over the whole source."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise import DataError
from fieldwise.data.encoding.target import Target
from fieldwise.data.profiling.build import build_encoder, collect_value_counts
from fieldwise.data.profiling.merge import merge_shard_profile, profile_shard
from fieldwise.data.profiling.profile import Profile, profile_data, read_first_batch
from fieldwise.data.profiling.roles import choose_transforms
from fieldwise.data.readers.files import FileSource
from fieldwise.data.spec import DataSpec
from fieldwise.datasets import make_clicks


def merge_file_profiles(directory, spec):
    """Profile each file of `directory` as a shard, and merge the profiles after pickling them."""
    source = FileSource(directory)
    profile = Profile(read_first_batch(source), spec)
    for path in sorted(directory.iterdir()):
        shard = FileSource(path)
        pickled_profile = pickle.dumps(profile_shard(source, shard, spec, threads=1))
        merge_shard_profile(profile, pickle.loads(pickled_profile), shard, threads=1)
    profile.finish(source.name)
    return profile


def build_profile_encoder(profile):
    transforms = choose_transforms(profile)
    return build_encoder(
        profile, transforms, collect_value_counts(profile, transforms), min_count=2
    )


def assert_merge_matches_one_pass(directory, spec):
    expected_profile = profile_data(FileSource(directory), spec, threads=1)
    merged_profile = merge_file_profiles(directory, spec)
    for name in "n_rows", "n_entries", "weight_sum", "has_integer_weights", "target":
        assert getattr(merged_profile, name) == getattr(expected_profile, name), name
    for column in expected_profile.column_counters:
        assert_array_equal(
            merged_profile.samples.get_sample(column), expected_profile.samples.get_sample(column)
        )

    expected = build_profile_encoder(expected_profile)
    merged = build_profile_encoder(merged_profile)
    assert merged.describe() == expected.describe()
    assert merged.vocabulary.texts.to_strings() == expected.vocabulary.texts.to_strings()
    assert_array_equal(merged.vocabulary.keys, expected.vocabulary.keys)
    assert_array_equal(merged.vocabulary.counts, expected.vocabulary.counts)
    # A merge rounds each feature's root mean square to float32.
    assert_allclose(merged.vocabulary.scales, expected.vocabulary.scales, rtol=1e-6)


@pytest.mark.parametrize(
    "spec",
    [
        DataSpec("word", weight="w"),
        DataSpec("word", classes=("yes", "no")),
        DataSpec("price", "regression"),
    ],
    ids=["inferred classes", "fixed classes", "regression"],
)
def test_table_profiles_merge(tmp_path, spec):
    table = make_clicks(6000, 5, largest=500, lists=1).with_columns(
        word=pl.when(pl.col("label") == 1).then(pl.lit("yes")).otherwise(pl.lit("no")),
        price=pl.Series(np.random.default_rng(0).lognormal(size=6000)),
        site="s" + pl.col("c1").cast(pl.String),
        w=pl.col("c2") % 3 + 1,
    )
    for index, shard in enumerate(table.iter_slices(2000)):
        # The second shard starts with the other class, so its class indices are reversed.
        shard.sort("label", descending=index == 1).write_parquet(tmp_path / f"{index}.parquet")
    assert_merge_matches_one_pass(tmp_path, spec)


def test_libffm_profiles_merge(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(3):
        lines = [
            f"{item % 2} 0:{item}:1 user:u{user}:{amount / 4} 2:{amount + index}:1\n"
            for item, user, amount in rng.integers(1, 40, (500, 3))
        ]
        (tmp_path / f"{index}.ffm").write_text("".join(lines))
    assert_merge_matches_one_pass(tmp_path, DataSpec())


def test_the_classes_of_a_spec_allow_shards_with_only_one(tmp_path):
    for index in range(2):
        (tmp_path / f"{index}.csv").write_text("label,ad\nyes,a\nyes,b\n")
    profile = merge_file_profiles(tmp_path, DataSpec(classes=("yes", "no")))
    assert profile.target == Target(classes=("no", "yes"))
    assert profile.n_rows == 4


def test_a_third_class_across_shards_is_reported_with_its_line(tmp_path):
    (tmp_path / "0.csv").write_text("label,ad\n0,a\n1,b\n")
    (tmp_path / "1.csv").write_text("label,ad\n1,a\n2,b\n")
    with pytest.raises(DataError, match="1.csv, line 3: column 'label' has a third class, '2'"):
        merge_file_profiles(tmp_path, DataSpec())
