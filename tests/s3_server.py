"""An S3-compatible server on loopback, and the environment in which clients reach only it."""

import logging
import os
import threading
from contextlib import contextmanager
from unittest.mock import patch

BUCKET = "clicks"


def create_environment(port):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "FSSPEC_"))
    }
    return environment | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def run_s3_server():
    """Yield a client of moto's server, which has the empty `BUCKET`, and a log of its requests."""
    from moto.server import create_backend_app
    from s3fs import S3FileSystem
    from werkzeug.serving import make_server

    requests = []

    def handle_request(environment, start_response):
        requests.append((environment["REQUEST_METHOD"], environment["PATH_INFO"]))
        return app(environment, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, handle_request, threaded=True)
    with patch.dict(os.environ, create_environment(server.server_port), clear=True):
        app = create_backend_app("s3")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        S3FileSystem.clear_instance_cache()
        try:
            # Not the instance that fieldwise gets, so that its writes are those of another program.
            client = S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
            client.mkdir(BUCKET)
            yield client, requests
        finally:
            S3FileSystem.clear_instance_cache()
            server.shutdown()
