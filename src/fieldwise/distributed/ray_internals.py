"""The private names of Ray that a local cluster needs, as Ray has no public API for them.

Any Ray release may change these, so pyproject.toml bounds Ray's version, and this module is
imported only to start a local cluster. A missing name raises an error before any node starts.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)  # Raises if Ray has renamed it, unlike `setattr`.
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def reload_authentication_settings() -> None:
    """Make this process read RAY_AUTH_MODE and RAY_AUTH_TOKEN again. Ray caches both."""
    # The mode comes first: in token mode, a gRPC thread that finds no token aborts the process.
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def force_loopback_address() -> AbstractContextManager[None]:
    """Give the loopback address to the nodes that this process starts.

    Ray reads the environment variable behind this constant once, on import. The `_node_ip_address`
    option of `ray.init` is no substitute: it replaces 127.0.0.1 with the machine's network address.
    """
    return _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def disable_dashboard_process() -> AbstractContextManager[None]:
    """Keep a head node from launching the dashboard process.

    Ray launches it even with `include_dashboard=False` and usage statistics disabled, and it then
    queries the instance metadata services of three cloud providers.
    """
    return _override_attribute(Node, "start_api_server", lambda *args, **kwargs: None)
