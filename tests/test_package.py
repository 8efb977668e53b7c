"""The top-level names and the optional dependencies. test_deployment.py checks the wheel."""

import pytest

import fieldwise
from fieldwise.errors import MissingExtraError, require_extra


@pytest.mark.parametrize(
    ("name", "documented_module"),
    [
        ("fit", "fieldwise.training.fit"),
        ("Settings", "fieldwise.training.settings"),
        ("DataSpec", "fieldwise.data.spec"),
        ("contrast", "fieldwise.training.contrast"),
        ("evaluate_ranking", "fieldwise.training.retrieval"),
        ("sample_negatives", "fieldwise.data.negatives"),
    ],
)
def test_a_top_level_name_is_defined_in_its_documented_module(name, documented_module):
    assert name in fieldwise.__all__
    assert getattr(fieldwise, name).__module__ == documented_module


def test_every_exported_name_can_be_imported():
    assert [getattr(fieldwise, name).__name__ for name in fieldwise.__all__] == fieldwise.__all__


def test_a_missing_extra_is_named():
    with (
        pytest.raises(MissingExtraError, match=r'pip install "\.\[serve\]"'),
        require_extra("serve", "Serving"),
    ):
        __import__("no_such_package")
