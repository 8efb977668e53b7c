"""Connection options and worker sizing, with `ray.init` mocked. No node starts."""

import os
import sys
from unittest.mock import Mock

import pytest

from fieldwise.errors import FieldwiseError

ray = pytest.importorskip("ray")

from distributed.ray_mocks import intercept_metadata_queries  # noqa: E402
from ray._private.accelerators import tpu  # noqa: E402
from ray._private.resource_and_label_spec import ResourceAndLabelSpec  # noqa: E402

from fieldwise.distributed.cluster import choose_worker_threads, connect  # noqa: E402


@pytest.fixture(autouse=True)
def ray_init(monkeypatch):
    mock = Mock()
    monkeypatch.setattr(ray, "init", mock)
    monkeypatch.setattr(ray, "shutdown", Mock())
    return mock


def test_a_local_cluster_on_a_tpu_host_queries_no_metadata(ray_init, monkeypatch):
    query_metadata = Mock(return_value=None)
    monkeypatch.setattr(tpu, "_get_tpu_metadata", query_metadata)
    monkeypatch.setattr(tpu.TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)

    def resolve_resources(**options):
        ResourceAndLabelSpec(**options).resolve(is_head=True, node_ip_address="127.0.0.1")

    with intercept_metadata_queries() as attempts, connect(cpus=1):
        options = ray_init.call_args.kwargs
        resolve_resources(num_gpus=options["num_gpus"], resources=options["resources"])
        query_metadata.assert_not_called()
        resolve_resources(num_gpus=0)  # Shows that the mock does record accelerator detection.
        query_metadata.assert_called()
    assert attempts == []


def test_each_local_cluster_has_a_new_token():
    tokens = set()
    for _ in range(2):
        with connect():
            assert os.environ["RAY_AUTH_MODE"] == "token"
            tokens.add(os.environ["RAY_AUTH_TOKEN"])
    assert [len(token) for token in tokens] == [64, 64]


def test_a_failed_start_restores_the_environment(ray_init, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the user's token")
    expected = dict(os.environ)
    ray_init.side_effect = RuntimeError("start failed")
    with pytest.raises(RuntimeError, match="start failed"), connect():
        pass
    assert dict(os.environ) == expected
    ray.shutdown.assert_called_once()


def test_only_a_local_cluster_needs_the_private_names_of_ray(ray_init, monkeypatch):
    monkeypatch.setitem(sys.modules, "fieldwise.distributed.ray_internals", None)
    with pytest.raises(ImportError), connect():
        pass
    ray_init.assert_not_called()
    with connect("auto"):
        assert ray_init.call_args.args == ("auto",)


def mock_nodes(monkeypatch, node_cpus):
    nodes = [{"Alive": True, "Resources": {"CPU": float(cpus)}} for cpus in node_cpus]
    nodes.append({"Alive": True, "Resources": {}})
    nodes.append({"Alive": False, "Resources": {"CPU": 64.0}})
    monkeypatch.setattr(ray, "nodes", lambda: nodes)


@pytest.mark.parametrize(
    ("n_workers", "requested_threads", "expected"),
    [(1, None, 8), (2, None, 4), (3, -1, 3), (11, None, 1), (2, 2, 2)],
)
def test_workers_get_the_most_threads_that_fit(monkeypatch, n_workers, requested_threads, expected):
    mock_nodes(monkeypatch, [8, 3])
    assert choose_worker_threads(n_workers, requested_threads) == expected


def test_a_worker_cannot_span_nodes(monkeypatch):
    mock_nodes(monkeypatch, [8, 3])
    with pytest.raises(FieldwiseError, match="11 CPUs, too few for 2 workers of 5 each"):
        choose_worker_threads(2, 5)
