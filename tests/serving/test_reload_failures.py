"""The publisher and the reader after temporary failures. The tests call their polls directly."""

import os
import shutil
from dataclasses import replace

import pytest
from random_models import get_shop_model
from sample_models import get_table_model
from serving.server_process import compute_model_id, wait_until

from fieldwise.errors import FieldwiseError
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.private_directory import ensure_private_directory
from fieldwise.serving.snapshot_publisher import SnapshotPublisher
from fieldwise.serving.snapshot_reader import SnapshotReader


class PolledServer:
    def __init__(self, directory):
        self.model_path = directory / "m.fw"
        self.private_directory = directory / "private"
        self.items_path = directory / "items.csv"
        self.items_path.write_text("city\nOslo\nZürich\n")
        self.config = ServerConfig(
            str(self.items_path), poll_seconds=0.01, private_directory=str(self.private_directory)
        )
        get_table_model().save(self.model_path)
        self.publisher = SnapshotPublisher(self.model_path, self.config)
        self.reader = SnapshotReader(self.config)

    def replace_model(self):
        model = get_table_model()
        replace(model, parameters=replace(model.parameters, bias=2.0)).save(self.model_path)
        return compute_model_id(self.model_path)

    def poll_state(self):
        self.publisher.publish_if_changed()
        self.reader.reload_if_changed()
        return self.reader.loaded_model.model_id, self.reader.is_stale

    def poll_catalogue(self):
        self.poll_state()
        return len(self.reader.loaded_model.catalogue), self.reader.is_catalogue_stale


@pytest.fixture
def server(tmp_path):
    return PolledServer(tmp_path)


@pytest.mark.parametrize(
    "function", ["snapshot_publisher.write_snapshot", "snapshot_reader.map_snapshot"]
)
def test_a_failed_reload_is_retried_and_logged_once(server, monkeypatch, caplog, function):
    calls = []

    def raise_os_error(*arguments):
        calls.append(arguments)
        raise OSError(24, "Too many open files")

    old_id = compute_model_id(server.model_path)
    with monkeypatch.context() as patch:
        patch.setattr(f"fieldwise.serving.{function}", raise_os_error)
        new_id = server.replace_model()
        wait_until(lambda: server.poll_state() == (old_id, True) and len(calls) > 1)
    assert caplog.text.count("Too many open files") == 1
    wait_until(lambda: server.poll_state() == (new_id, False))


def test_a_removed_directory_is_restored_with_the_last_valid_model(server):
    old_id = compute_model_id(server.model_path)
    server.model_path.write_text("not a model")
    wait_until(lambda: server.poll_state() == (old_id, True))
    shutil.rmtree(server.private_directory)
    server.publisher.restore_files()

    new_reader = SnapshotReader(server.config)  # As in a worker that restarts.
    assert (new_reader.loaded_model.model_id, new_reader.is_stale) == (old_id, True)
    assert len(new_reader.loaded_model.catalogue) == 2
    assert server.private_directory.stat().st_mode & 0o777 == 0o700

    shutil.rmtree(server.private_directory)
    new_id = server.replace_model()
    wait_until(lambda: server.poll_state() == (new_id, False))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot copy the items"),
        (b"", "items.csv"),
        (b"city,price\n", "items.csv has no rows"),
        (b"city,price\nOslo,1\nRo", "items.csv, line 3"),
        (b"city,price\nOslo,1\nRome,2", "items.csv seems truncated"),
        (b"city,price\nOslo,dear\n", "items.csv, line 2: column 'price'"),
        (b"city\nOslo\n", "items.csv lacks 'price'"),
        (b"PAR1\x15\x04\x15\x00", "items.csv is a corrupt or truncated Parquet file"),
    ],
)
def test_damaged_items_leave_the_old_catalogue_serving(server, caplog, content, message):
    server.items_path.write_text("city,price\nOslo,1\nRome,25\nLima,3\n")
    wait_until(lambda: server.poll_catalogue() == (3, False))
    server.items_path.unlink()
    if content is not None:
        server.items_path.write_bytes(content)
    wait_until(lambda: server.poll_catalogue() == (3, True))
    assert message in caplog.text
    assert not server.reader.is_stale

    server.items_path.write_text("city,price\nOslo,1\n")
    wait_until(lambda: server.poll_catalogue() == (1, False))
    assert len(list(server.private_directory.glob("items-*"))) == 2  # And the previous one.


def test_a_damaged_file_does_not_delay_the_other(server):
    server.items_path.write_text("title\nnot an input\n")
    new_id = server.replace_model()
    wait_until(lambda: server.poll_state() == (new_id, False))
    assert server.poll_catalogue() == (2, True)

    server.model_path.write_text("not a model")
    server.items_path.write_text("city\nOslo\n")
    wait_until(lambda: server.poll_catalogue() == (1, False))
    assert server.poll_state() == (new_id, True)


def test_a_model_and_items_that_need_each_other_are_published_together(server):
    old_id = compute_model_id(server.model_path)
    get_shop_model().save(server.model_path)
    wait_until(lambda: server.poll_state() == (old_id, True))
    server.items_path.write_text("sku,colour\n1,red\n")
    wait_until(lambda: server.poll_catalogue() == (1, False))
    assert server.poll_state() == (compute_model_id(server.model_path), False)


def test_the_directory_of_another_user_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(FieldwiseError, match="belongs to another user"):
        ensure_private_directory(tmp_path)
