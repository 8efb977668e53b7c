"""Input at a documented limit is accepted. Past it, input is rejected in bounded resources."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pytest
from data.encoded import build_encoder_and_target, encode_training_data, read_batches, write_file
from data.sample_files import set_chunk_size
from scipy.sparse import csr_matrix

from fieldwise import DataError
from fieldwise.data.readers import csv_reader, text
from fieldwise.data.readers.frames import FrameSource
from fieldwise.data.spec import DataSpec
from fieldwise.errors import FieldwiseError
from fieldwise.limits import MAX_COLUMNS, MAX_FIELDS, MAX_LINE_BYTES, MAX_ROW_FEATURES
from fieldwise.model.family import FFM
from fieldwise.training.crosses.named import resolve_named_crosses
from fieldwise.training.settings import Settings

# The first two arguments are valid files, which load the libraries and the kernels. The resource
# limits are relative to the usage after that.
RESOURCE_LIMITED_SCRIPT = """
import resource, sys, time, psutil
from data.encoded import encode_training_data
from fieldwise import DataError

for path in sys.argv[1:3]:
    encode_training_data(path)
max_bytes = psutil.Process().memory_info().vms + (400 << 20)
max_cpu_seconds = int(time.process_time()) + 20
resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
resource.setrlimit(resource.RLIMIT_CPU, (max_cpu_seconds, max_cpu_seconds))
for path in sys.argv[3:]:
    try:
        encode_training_data(path)
    except DataError as error:
        print(error)
"""
NEW_FIELD_TEMPLATE = "{}:1:1"  # Each entry has a different field.
NEW_FEATURE_TEMPLATE = "0:{}:1"  # Each entry has a different feature of field 0.


def make_wide_csv(n_input_columns):
    return "".join(f"{label}{f',{label}' * n_input_columns}\n" for label in (0, 1))


def make_wide_libffm(n_entries, entry_template):
    """Return libffm text whose second row has `n_entries` entries."""
    return "0 0:1:1\n1 " + " ".join(map(entry_template.format, range(n_entries))) + "\n"


def compress_repeated_gibibyte(pattern):
    """Return gzip data that decompresses to 1 GiB of `pattern`, as 64 members of 16 MiB."""
    return gzip.compress(pattern * ((1 << 24) // len(pattern))) * 64


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux resource limits")
def test_oversized_input_is_rejected_under_resource_limits(tmp_path, pytestconfig):
    valid_contents = [make_wide_csv(2), make_wide_libffm(2, NEW_FIELD_TEMPLATE)]
    contents_by_message = {
        "has 20,001 columns, and the limit is 20,000": make_wide_csv(MAX_COLUMNS),
        "has 2,001 fields, and the limit is 2,000": make_wide_csv(MAX_FIELDS + 1),
        "over 2,000 fields": make_wide_libffm(MAX_FIELDS + 1, NEW_FIELD_TEMPLATE),
        "line 2: over 100,000 features in one row": make_wide_libffm(
            MAX_ROW_FEATURES + 1, NEW_FEATURE_TEMPLATE
        ),
        f"a line of over {MAX_LINE_BYTES >> 20} MiB": compress_repeated_gibibyte(b"7"),
        "line 3: a quote is never closed": (
            gzip.compress(b'label,a\n1,x\n0,"')
            + compress_repeated_gibibyte(b"1,abcdefghijklmnopqrstuvwxyz\n")
        ),
    }
    paths = [
        write_file(tmp_path, content, str(index)).name
        for index, content in enumerate([*valid_contents, *contents_by_message.values()])
    ]
    result = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *paths],
        cwd=pytestconfig.rootpath / "tests",
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    for expected, actual in zip(contents_by_message, result.stdout.splitlines(), strict=True):
        assert expected in actual


def test_input_with_the_maximum_field_count_is_accepted(tmp_path):
    source = write_file(tmp_path, make_wide_libffm(MAX_FIELDS, NEW_FIELD_TEMPLATE))
    encoder, _ = build_encoder_and_target(source)
    assert encoder.n_fields == MAX_FIELDS


def test_a_cross_counts_as_a_field():
    columns = {f"c{index}": np.arange(2) for index in range(MAX_FIELDS - 1)}
    encoder, _ = build_encoder_and_target(columns | {"label": [0, 1]})
    assert resolve_named_crosses([("c0", "c1")], encoder, FFM)
    with pytest.raises(DataError, match="2,001 fields, and the limit is 2,000"):
        resolve_named_crosses([("c0", "c1"), ("c0", "c2")], encoder, FFM)


def test_the_weight_limit_is_exact():
    rows = {"a": ["x", "y"], "label": [0, 1]}
    build_encoder_and_target(rows | {"w": [1, 10**15]}, weight="w")
    with pytest.raises(DataError, match=r"at most 1e\+15"):
        build_encoder_and_target(rows | {"w": [1, 10**15 + 1]}, weight="w")


def test_the_value_limit_of_a_record_is_exact(tmp_path):
    encoder, _ = build_encoder_and_target(write_file(tmp_path, "0 0:1:1\n1 0:2:1\n"))
    encoder.encode_records([{"0": {"1": 1e30}}])
    with pytest.raises(DataError, match=r"magnitude 1e\+30"):
        encoder.encode_records([{"0": {"1": 1.0000001e30}}])


def test_row_with_the_maximum_feature_count_is_accepted(tmp_path):
    source = write_file(tmp_path, make_wide_libffm(MAX_ROW_FEATURES, NEW_FEATURE_TEMPLATE))
    _, rows, _ = encode_training_data(source)
    assert len(rows[1]) == MAX_ROW_FEATURES


def test_encode_records_enforces_the_feature_limit(tmp_path):
    table = {"0": [[1], []], "label": [0, 1]}
    libffm_source = write_file(tmp_path, make_wide_libffm(1, NEW_FEATURE_TEMPLATE))
    for training_data in table, libffm_source:
        encoder, _ = build_encoder_and_target(training_data)
        with pytest.raises(DataError, match="row 0: over 100,000 features"):
            encoder.encode_records([{"0": [1] * (MAX_ROW_FEATURES + 1)}])


def count_rows(data):
    return sum(map(len, read_batches(data)))


def pad_line(template, n_bytes, padding):
    """Replace the `*` in `template` with `padding`, to a length of `n_bytes` in UTF-8."""
    n_characters, n_extra_bytes = divmod(n_bytes - len(template) + 1, len(padding.encode()))
    return template.replace("*", padding * n_characters + "x" * n_extra_bytes)


@pytest.fixture
def line_limit(monkeypatch):
    """Reduce the line limit, and the chunks in proportion."""
    limit = 1 << 19  # Still over the `csv` module's default limit for a cell.
    for module in text, csv_reader:
        monkeypatch.setattr(module, "MAX_LINE_BYTES", limit)
    monkeypatch.setattr(text, "_MAX_READ_LENGTH", limit + text._MAX_READ_LENGTH - MAX_LINE_BYTES)
    set_chunk_size(monkeypatch, limit // 8)
    return limit


@pytest.mark.parametrize("padding", ["x", "\N{EURO SIGN}"], ids=["1 byte", "3 bytes"])
@pytest.mark.parametrize(
    ("prefix", "template", "suffix", "line_number", "row_count"),
    [
        ("label,a\r\n0,x\r\n", "1,*", "\r\n0,y\r\n", 3, 3),
        ("label,a\n0,x\n", "1,*", "", 3, 2),
        ("\ufeff", "1,*", "\n0,y\n1,y\n", 1, 3),
        ("label,a\n0,x\n", '1,"""a\nb\n*"', "\n,\n\n0,y\n", 3, 3),
        ("0 0:a:1\n" * 60, "1 0:*:1", "\n0 0:b:1\n", 61, 62),
        ('{"a": "x"}\n', '{"a": "*"}', "\n", 2, 2),
        ("[", '{"a": "*"}', ", {}]\n", 1, 2),
    ],
    ids=["csv", "no line end", "first line", "multi-line row", "libffm", "json lines", "json"],
)
def test_the_line_limit_is_exact(
    prefix, template, suffix, line_number, row_count, padding, line_limit, tmp_path
):
    content = prefix + pad_line(template, line_limit, padding) + suffix
    assert count_rows(write_file(tmp_path, content, encoding="utf-8")) == row_count
    content = prefix + pad_line(template, line_limit + 1, padding) + suffix
    with pytest.raises(DataError, match=f"line {line_number}: .* MiB, which is the limit"):
        count_rows(write_file(tmp_path, gzip.compress(content.encode(), 1)))


def test_the_line_limit_is_16_mebibytes(tmp_path):
    prefix = "label,a\n" + f"0,{'x' * text.HEAD_SIZE}\n"
    assert count_rows(write_file(tmp_path, prefix + pad_line("1,*", 16 << 20, "x"))) == 2
    with pytest.raises(DataError, match="line 3: a line of over 16 MiB"):
        count_rows(write_file(tmp_path, prefix + pad_line("1,*", (16 << 20) + 1, "x")))


@pytest.mark.parametrize("input_kind", ["csv", "csv with an index", "json", "array with labels"])
def test_the_column_limit_is_exact(input_kind, tmp_path):
    def create_source(column_count):
        if input_kind == "array with labels":
            return FrameSource(np.ones((1, column_count)), extras={"label": [1]})
        record = {f"c{index}": "1" for index in range(column_count)}
        if input_kind == "json":
            return write_file(tmp_path, json.dumps(record))
        if input_kind == "csv with an index":
            record = {"": "0"} | record
        content = f"{','.join(record)}\n{','.join(record.values())}\n"
        return write_file(tmp_path, content, separator=",", header=True)

    assert count_rows(create_source(20_000)) == 1
    with pytest.raises(DataError, match="20,001 columns, and the limit is 20,000"):
        count_rows(create_source(20_001))


@pytest.mark.parametrize("input_kind", ["libffm", "libsvm", "matrix", "label"])
def test_the_value_limit_is_exact(input_kind, tmp_path):
    def read_value(value):
        if input_kind == "matrix":
            return read_batches(csr_matrix([[float(value)]]))
        content = {
            "libffm": f"0 0:1:1\n1 0:2:{value}\n",
            "libsvm": f"0 1:1\n1 2:{value}\n",
            "label": f"label,a\n1,x\n{value},y\n",
        }[input_kind]
        return build_encoder_and_target(write_file(tmp_path, content), task="regression")

    read_value("-1e30")
    read_value(10**30)
    with pytest.raises(DataError, match=r"magnitude.* 1e\+30"):
        read_value("-1.0000001e30")


def test_the_feature_limit_of_a_list_is_exact():
    encoder, _ = build_encoder_and_target({"a": [[1], [2]], "label": [0, 1]})
    [batch] = read_batches({"a": [[2] * 100_000]})
    assert encoder.encode(batch).max_row_length == 100_000
    [batch] = read_batches({"a": [[2] * 100_001]})
    with pytest.raises(DataError, match="row 0: over 100,000 features"):
        encoder.encode(batch)


@pytest.mark.parametrize(
    ("create_options", "limit"),
    [
        (lambda count: Settings(n_factors=count), 1024),
        (lambda count: DataSpec(crosses=[("a", f"b{index}") for index in range(count)]), 64),
        (lambda count: DataSpec(crosses=[tuple("abcdefg"[:count])]), 6),
    ],
    ids=["factors", "crosses", "cross members"],
)
def test_the_limits_of_options_are_exact(create_options, limit):
    create_options(limit)
    with pytest.raises(FieldwiseError, match=rf"(to|at most) {limit}\b"):
        create_options(limit + 1)
