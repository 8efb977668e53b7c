"""Each private name of Ray still has the effect that a local cluster relies on. No node starts."""

import ipaddress
from functools import partial
from unittest.mock import Mock

import pytest

ray = pytest.importorskip("ray")

from ray._private import services  # noqa: E402
from ray._private.authentication.authentication_utils import (  # noqa: E402
    is_token_auth_enabled,
    validate_request_token,
)
from ray._private.node import Node  # noqa: E402

from fieldwise.distributed.ray_internals import (  # noqa: E402
    disable_dashboard_process,
    force_loopback_address,
    reload_authentication_settings,
)

FIRST_TOKEN = "1" * 64
SECOND_TOKEN = "2" * 64


@pytest.fixture
def environment():
    """A `MonkeyPatch`. Ray's authentication settings are reloaded after it is undone."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_AUTH_TOKEN", FIRST_TOKEN)
        yield monkeypatch
    reload_authentication_settings()


def test_reloading_reads_the_authentication_mode(environment):
    environment.setenv("RAY_AUTH_MODE", "disabled")
    reload_authentication_settings()
    environment.setenv("RAY_AUTH_MODE", "token")
    assert not is_token_auth_enabled()
    reload_authentication_settings()
    assert is_token_auth_enabled()


def test_reloading_discards_the_cached_token(environment):
    environment.setenv("RAY_AUTH_MODE", "token")
    reload_authentication_settings()
    assert validate_request_token(f"Bearer {FIRST_TOKEN}")
    environment.setenv("RAY_AUTH_TOKEN", SECOND_TOKEN)
    assert not validate_request_token(f"Bearer {SECOND_TOKEN}")
    reload_authentication_settings()
    assert validate_request_token(f"Bearer {SECOND_TOKEN}")
    assert not validate_request_token(f"Bearer {FIRST_TOKEN}")


def test_nodes_get_the_loopback_address(monkeypatch):
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "network address")
    with force_loopback_address():
        assert ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    assert ray.util.get_node_ip_address() == "network address"


def start_mock_head_node():
    """Run Ray's start-up sequence on a mock, whose only real method is `start_api_server`."""
    node = Mock(_gcs_address=None, _gcs_client=None, all_processes={})
    node._ray_params.include_dashboard = False
    node.get_log_file_names.return_value = None, None
    node.start_api_server = partial(Node.start_api_server, node)
    Node.start_head_processes(node)


def test_a_head_node_launches_no_dashboard_process(monkeypatch):
    launch_dashboard = Mock(return_value=(None, None))
    monkeypatch.setattr(services, "start_api_server", launch_dashboard)
    monkeypatch.setattr(services, "start_ray_process", Mock(side_effect=AssertionError))
    with disable_dashboard_process():
        start_mock_head_node()
    launch_dashboard.assert_not_called()
    # If this fails, `include_dashboard=False` is sufficient and the override can be removed.
    start_mock_head_node()
    launch_dashboard.assert_called_once()


@pytest.mark.parametrize(
    ("override", "target"),
    [
        (force_loopback_address, "ray._private.ray_constants.ENABLE_RAY_CLUSTER"),
        (disable_dashboard_process, "ray._private.node.Node.start_api_server"),
    ],
)
def test_a_name_missing_from_ray_raises_an_error(monkeypatch, override, target):
    monkeypatch.delattr(target)
    with pytest.raises(AttributeError, match=target.rpartition(".")[2]), override():
        pass
