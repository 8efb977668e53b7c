import pytest

from fieldwise import DataError
from fieldwise.data.encoding.target import Target
from fieldwise.data.profiling.profile import profile_data
from fieldwise.data.readers.files import open_source
from fieldwise.data.spec import DataSpec

ONE_CLASS_TABLE = {"x": ["a", "b"], "w": [1, 2], "label": ["no", "no"]}


def profile_table(table, spec, target=None):
    return profile_data(open_source(table), spec, threads=1, target=target)


def test_the_classes_of_a_spec_allow_data_with_only_one():
    with pytest.raises(DataError, match="only one class"):
        profile_table(ONE_CLASS_TABLE, DataSpec(weight="w"))
    profile = profile_table(ONE_CLASS_TABLE, DataSpec(weight="w", classes=("yes", "no")))
    assert profile.target == Target("binary", "label", classes=("no", "yes"), weight="w")


def test_a_label_outside_the_classes_of_a_spec_is_rejected():
    with pytest.raises(DataError, match="holds 'no', but the classes are 'dog' and 'cat'"):
        profile_table(ONE_CLASS_TABLE, DataSpec(classes=("dog", "cat")))


def test_the_target_of_a_model_takes_precedence_over_the_classes_of_a_spec():
    target = Target(classes=("maybe", "no"))
    assert profile_table(ONE_CLASS_TABLE, DataSpec(classes=(0, 1)), target).target == target
