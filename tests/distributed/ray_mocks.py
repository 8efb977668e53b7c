"""Mocks that keep a test from querying a cloud metadata service, even if the product would."""

from contextlib import contextmanager
from unittest.mock import patch

import requests
from ray._private import ray_constants, services


@contextmanager
def intercept_metadata_queries():
    """Block this process's HTTP requests and dashboard launches. Yield a list of the attempts."""
    attempts = []
    start_ray_process = services.start_ray_process

    def start_unless_dashboard(command, process_type, *args, **kwargs):
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            attempts.append(command)
            raise AssertionError("Ray tried to launch the dashboard process.")
        return start_ray_process(command, process_type, *args, **kwargs)

    def reject_request(session, method, url, *args, **kwargs):
        attempts.append(url)
        raise requests.ConnectionError(f"The test blocked {method} {url}.")

    with (
        patch.object(services, "start_ray_process", start_unless_dashboard),
        patch.object(requests.Session, "request", reject_request),
    ):
        yield attempts
