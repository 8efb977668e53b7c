import gc
import os
import pickle
import weakref

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from s3_server import BUCKET, run_s3_server

import fieldwise
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.distributed.inputs.shards import split_files
from fieldwise.errors import DataError, FieldwiseError
from fieldwise.locations.paths import parse_location
from fieldwise.locations.remote_file import RemoteFile
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.snapshot import CatalogueStatus, map_snapshot
from fieldwise.serving.snapshot_publisher import SnapshotPublisher
from fieldwise.system import atomic_write


@pytest.fixture(scope="module")
def server():
    with run_s3_server() as server:
        yield server


def upload_part(client, key, frame):
    with client.open(f"{BUCKET}/{key}", "wb") as file:
        frame.write_parquet(file)


def test_where_requests_no_other_partition_and_sees_new_ones(server):
    client, requests = server
    for day in 1, 2, 3:
        upload_part(client, f"log/day={day}/part-0", pl.DataFrame({"a": [day * 10]}))
    for marker in "_SUCCESS", "day=3/", "day=3_$folder$", "day=3/part-1":
        client.call_s3("put_object", Bucket=BUCKET, Key=f"log/{marker}")
    requests.clear()
    source = fieldwise.scan_files(f"s3://{BUCKET}/log", where="day>latest-2")
    assert InMemoryTable(source, "").frame.rows() == [(20, 2), (30, 3)]
    assert requests and not any("day=1" in path for _, path in requests)

    upload_part(client, "log/day=3/part-0", pl.DataFrame({"a": [31]}))
    upload_part(client, "log/day=4/part-0", pl.DataFrame({"a": [40], "b": ["x"]}))
    source = fieldwise.scan_files(f"s3://{BUCKET}/log/day=[34]")
    shards = pickle.loads(pickle.dumps(split_files(source, 1)))  # As Ray's workers get them.
    assert InMemoryTable(shards[0], "").frame.to_dicts() == [
        {"a": 31, "b": None, "day": 3},
        {"a": 40, "b": "x", "day": 4},
    ]


def test_a_missing_object_does_not_keep_the_variables_of_its_callers(server):
    """`train` looks for a checkpoint in the function that has the solver's tables."""

    def look_for_object():
        table = np.zeros(1)
        assert not parse_location(f"s3://{BUCKET}/absent").exists()
        return weakref.ref(table)

    gc.disable()
    try:
        assert look_for_object()() is None
    finally:
        gc.enable()


def test_a_failed_multipart_upload_leaves_the_old_object(server, monkeypatch):
    async def fail_to_upload_parts(*_, **__):
        raise ConnectionResetError("Connection reset")

    client, _ = server
    client.pipe(f"{BUCKET}/large", b"old")
    monkeypatch.setattr(type(client), "_upload_file_part_concurrent", fail_to_upload_parts)
    with (
        pytest.raises(FieldwiseError, match="Cannot write s3://clicks/large: Connection reset"),
        atomic_write(f"s3://{BUCKET}/large") as path,
    ):
        os.truncate(path, 2 * RemoteFile.BLOCK_BYTES)
    assert client.cat(f"{BUCKET}/large") == b"old"
    assert not client.list_multipart_uploads(BUCKET)


def test_a_missing_bucket_is_reported_before_any_work(server, cli, models):
    message = cli("train", "absent.csv", "-o", "s3://absent/m.fw", ok=False)
    assert "Cannot write s3://absent/m.fw" in message
    with pytest.raises(DataError, match="There is no file at s3://absent/rows"):
        models[0].predict("s3://absent/rows")


def test_the_server_follows_a_remote_model_and_catalogue(server, models, clicks, tmp_path):
    def poll_twice():
        publisher.publish_if_changed()
        publisher.publish_if_changed()
        status = CatalogueStatus.read_file(config.catalogue_status_path)
        return map_snapshot(config.snapshot_path)[1].predict(clicks), status.item_count

    client, requests = server
    models[0].save(f"s3://{BUCKET}/m.fw")
    client.pipe(f"{BUCKET}/items.csv", b"c0\n1\n2\n")
    config = ServerConfig(items_path=f"s3://{BUCKET}/items.csv", private_directory=str(tmp_path))
    publisher = SnapshotPublisher(parse_location(f"s3://{BUCKET}/m.fw"), config)
    requests.clear()
    scores, item_count = poll_twice()
    assert_array_equal(scores, models[0].predict(clicks))
    assert (item_count, {method for method, _ in requests}) == (2, {"HEAD"})

    client.pipe(f"{BUCKET}/m.fw", models[1].to_bytes())
    client.pipe(f"{BUCKET}/items.csv", b"c0\n1\n2\n3\n")
    assert poll_twice()[1] == 3
    client.rm_file(f"{BUCKET}/m.fw")
    assert_array_equal(poll_twice()[0], models[1].predict(clicks))
    assert config.stale_marker_path.exists()
