import numpy as np
import pytest
from data.encoded import read_batches
from numpy.testing import assert_array_equal

from fieldwise import DataError
from fieldwise.data.encoding.target import Target


def test_regression_labels_are_standardized_and_restored_in_float64():
    target = Target("regression", shift=2.0**30, scale=4.0)
    labels = 2.0**30 + np.array([-4.0, 1.0])  # Not representable as float32.
    raw_labels = target.compute_raw_labels(labels)
    assert_array_equal(raw_labels, [-1, 0.25])
    assert_array_equal(target.restore_labels(raw_labels.astype(np.float32)), labels, strict=True)


def test_binary_labels_ignore_the_shift_of_the_logit():
    target = Target("binary", shift=-2.0)
    labels = np.array([0.0, 0.25, 1.0])
    assert_array_equal(target.compute_raw_labels(labels), labels)
    assert_array_equal(target.restore_labels(labels.astype(np.float32)), labels, strict=True)


def test_an_invalid_label_is_rejected_with_the_requirement_of_the_loss():
    target = Target("regression")
    (batch,) = read_batches({"label": [1.0, -1e31]})
    with pytest.raises(DataError, match="row 1: column 'label' holds") as error_info:
        target.read_labels(batch)
    assert target.loss.label_requirement in str(error_info.value)
