"""The container of a model file: corruption, atomic writes and memory maps."""

import errno
import os
import stat
import sys

import numpy as np
import psutil
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal
from sample_models import get_table_model, make_edge_case_rows

import fieldwise
from fieldwise import FieldwiseError, ModelFileError
from fieldwise.model.file import FORMAT_VERSION, serialize_model
from fieldwise.model.tensors import write_tensors

TRUNCATION_STEP = 397  # A prime, so that the sizes cover every alignment.


def test_a_truncated_file_is_rejected(model_path):
    content = model_path.read_bytes()
    for size in [*range(0, len(content), TRUNCATION_STEP), len(content) - 1]:
        model_path.write_bytes(content[:size])
        with pytest.raises(ModelFileError, match="m.fw is (damaged|not a fieldwise model)"):
            fieldwise.load(model_path)


def test_a_flipped_bit_in_a_tensor_is_rejected(model_path):
    content = bytearray(model_path.read_bytes())
    content[-9] ^= 1
    model_path.write_bytes(content)
    with pytest.raises(ModelFileError, match="checksum does not match tensor '"):
        fieldwise.load(model_path)


def test_a_modified_description_is_rejected(model_path):
    model_path.write_bytes(model_path.read_bytes().replace(b"-0.3", b"-0.4"))  # The bias.
    with pytest.raises(ModelFileError, match="checksum does not match the description"):
        fieldwise.load(model_path)


def test_a_newer_format_asks_for_an_upgrade(model_path):
    description, tensors = serialize_model(get_table_model().scorer, training={}, state={})
    write_tensors(model_path, description | {"format": FORMAT_VERSION + 1}, tensors)
    with pytest.raises(ModelFileError, match="Upgrade fieldwise"):
        fieldwise.load(model_path)


@pytest.mark.parametrize(
    "content",
    [b"user,item\n1,2\n", safetensors.numpy.save({"w": np.zeros(3)})],
    ids=["csv", "safetensors"],
)
def test_another_file_format_is_not_reported_as_corruption(model_path, content):
    model_path.write_bytes(content)
    with pytest.raises(ModelFileError, match="not a fieldwise model.*fieldwise import"):
        fieldwise.load(model_path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ModelFileError, match="Cannot read the model .*missing.fw"):
        fieldwise.load(tmp_path / "missing.fw")


def test_a_new_file_follows_the_umask_and_a_replaced_file_keeps_its_mode(model_path):
    new_path = model_path.with_name("new.fw")
    model_path.chmod(0o604)
    original_umask = os.umask(0o027)
    try:
        get_table_model().save(new_path)
        get_table_model().save(model_path)
    finally:
        os.umask(original_umask)
    assert stat.S_IMODE(new_path.stat().st_mode) == 0o640
    assert stat.S_IMODE(model_path.stat().st_mode) == 0o604


def test_a_failed_write_keeps_the_old_file_and_removes_the_temporary_file(
    model_path, negated_model, monkeypatch
):
    def fail_with_full_disk(tensors, temporary_path, metadata):
        temporary_path.write_bytes(b"partial content")
        raise OSError(errno.ENOSPC, "No space left on device")

    original_content = model_path.read_bytes()
    monkeypatch.setattr(safetensors.numpy, "save_file", fail_with_full_disk)
    with pytest.raises(FieldwiseError, match="m.fw: No space left"):
        negated_model.save(model_path)
    assert model_path.read_bytes() == original_content
    assert list(model_path.parent.iterdir()) == [model_path]


def test_a_mapped_model_is_unaffected_when_its_file_is_replaced(model_path, negated_model):
    rows = make_edge_case_rows()
    model = fieldwise.load(model_path, mmap=True)
    negated_model.save(model_path)
    assert_array_equal(model.predict(rows), get_table_model().predict(rows))


def test_an_unmapped_model_is_unaffected_when_its_file_is_overwritten(model_path):
    rows = make_edge_case_rows()
    model = fieldwise.load(model_path)
    model_path.write_bytes(bytes(model_path.stat().st_size))
    assert_array_equal(model.predict(rows), get_table_model().predict(rows))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
def test_r20_mapped_weights_remain_in_shareable_pages(model_path):
    model = fieldwise.load(model_path, mmap=True)
    model.predict(make_edge_case_rows())
    regions = psutil.Process().memory_maps(grouped=False)
    (file_region,) = [region for region in regions if region.path == str(model_path)]
    start, stop = (int(address, 16) for address in file_region.addr.split("-"))
    assert start <= model.parameters.table.ctypes.data < stop
    assert file_region.anonymous == 0
