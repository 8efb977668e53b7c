"""Behavior that all importers share."""

import struct
import tracemalloc

import numpy as np
import pytest
from external_model_files import make_weights, serialize_xlearn
from numpy.testing import assert_allclose

from fieldwise import ModelFileError
from fieldwise.interop import import_libffm, import_xlearn


@pytest.mark.parametrize(
    ("model_name", "options", "data_name"),
    [
        ("libffm_k4.model", [], "test.ffm"),
        ("libffm_k6_nonorm.model", [], "test.ffm"),
        ("xlearn_ffm.model", [], "test.ffm"),
        ("xlearn_ffm_k6_ftrl_nonorm.model", ["--no-norm"], "test.ffm"),
        ("xlearn_ffm_k5_sgd_reg.model", [], "test.ffm"),
        ("xlearn_fm.model", [], "test.svm"),
        ("xlearn_fm.model", [], "test.ffm"),
        ("xlearn_linear.model", [], "test.svm"),
        ("torchfm_ffm.pt", [], "torchfm_ffm.test.ffm"),
        ("torchfm_ffm.pt", [], "torchfm_ffm.test.csv"),
    ],
)
def test_predictions_match_the_external_tool(shared, cli, tmp_path, model_name, options, data_name):
    external_path = shared / "golden" / model_name
    output_path = tmp_path / "model.fw"
    tool = model_name.partition("_")[0]
    cli("import", external_path, "--from", tool, "-o", output_path, *options)
    output = cli("predict", output_path, external_path.with_name(data_name))
    expected = np.loadtxt(external_path.with_suffix(".expected.txt"))
    assert_allclose(np.array(output.split(), float), expected, atol=2e-6, rtol=0)


def test_declared_sizes_are_checked_before_allocation(write_file):
    n_ids = 50_000_000
    valid_content = serialize_xlearn("ffm", *make_weights(4), n_slots=1)
    names_size = 32  # "ffm" and "cross-entropy", each after its 8-byte length.
    sizes = struct.pack("<6I", n_ids, 3, 4, 1, n_ids, 12 * n_ids)
    xlearn_content = valid_content[:names_size] + sizes + valid_content[names_size + len(sizes) :]
    libffm_content = struct.pack("<iiiB", n_ids, 39, 4, 1)
    for import_model, content in (import_libffm, libffm_content), (import_xlearn, xlearn_content):
        tracemalloc.start()
        with pytest.raises(ModelFileError, match="header describes [0-9,]{13,} bytes, but it has"):
            import_model(write_file(content))
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak_bytes < 1 << 20


@pytest.mark.parametrize(
    ("tool", "content", "cause"),
    [
        ("libffm", b"", "ends inside its header"),
        ("libffm", b"n 36\nm 5\nk 4\n", "text model"),
        ("libffm", serialize_xlearn("ffm", *make_weights(4)), "Check which tool"),
        ("xlearn", b"bias: 0.1\ni_0: 0.2\n", "text model"),
        ("xlearn", serialize_xlearn("fm", *make_weights(4))[:-1], "but it has"),
        ("xlearn", serialize_xlearn("fm", *make_weights(4), loss_name="hinge"), "its loss is"),
        ("torchfm", b"\x80\x02 an old pickle", "not a valid PyTorch archive"),
    ],
    ids=["empty", "libffm-text", "other-tool", "xlearn-text", "truncated", "loss", "old-pickle"],
)
def test_an_error_names_the_file_and_the_cause(cli, write_file, tmp_path, tool, content, cause):
    external_path = write_file(content)
    output_path = tmp_path / "model.fw"
    message = cli("import", external_path, "--from", tool, "-o", output_path, ok=False)
    assert external_path.name in message
    assert cause in message
    assert not output_path.exists()
