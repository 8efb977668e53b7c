"""Run `fieldwise serve` in a subprocess, on a free loopback port."""

import hashlib
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

TIMEOUT_SECONDS = 240  # The first start compiles the kernels.
RETRY_SECONDS = 0.03  # Shorter than the server's --poll.


def wait_until(condition):
    """Call `condition` until its result is truthy, and return that result."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS} seconds"
        time.sleep(RETRY_SECONDS)
    return result


def compute_model_id(model_path):
    return hashlib.sha256(model_path.read_bytes()).hexdigest()[:16]


@dataclass
class ServerProcess:
    model_path: Path
    log_path: Path
    process: subprocess.Popen
    client: httpx.Client
    expected_exit_code: int = 0

    def read_log(self):
        return self.log_path.read_text()

    def wait_for_log(self, pattern, count=1):
        """Wait until `pattern` has `count` matches in the log, and return the last of those."""

        def find_matches():
            assert self.process.poll() is None, self.read_log()
            return re.findall(pattern, self.read_log())[count - 1 :]

        return wait_until(find_matches)[0]

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def read_metric(self, name):
        pattern = rf"^fieldwise_{re.escape(name)} (.+)$"
        match = re.search(pattern, self.client.get("/metrics").text, re.MULTILINE)
        return float(match[1]) if match else 0

    def get_health(self):
        return self.client.get("/health").json()

    def post_invalid_request(self, path, expected_status=422, **request):
        """Send a request that must fail, and return the error's `detail`."""
        response = self.client.post(path, **request)
        assert response.status_code == expected_status, response.text
        return response.json()["detail"]


@contextmanager
def start_server(model, directory, *options, n_workers=1):
    """Yield a server of `model`. Afterwards, check that it exits cleanly and empties its TMPDIR."""
    model_path = directory / "m.fw"
    model.save(model_path)
    log_path = directory / "server.log"
    temporary_directory = directory / "tmp"
    temporary_directory.mkdir()
    command = [sys.executable, "-m", "fieldwise", "serve", model_path, "--port=0", "--poll=0.05"]
    with (
        log_path.open("w") as log_file,
        httpx.Client(timeout=TIMEOUT_SECONDS, trust_env=False) as client,
    ):
        process = subprocess.Popen(
            [*command, f"--workers={n_workers}", *options],
            stderr=log_file,
            env=os.environ | {"TMPDIR": str(temporary_directory)},
        )
        try:
            server = ServerProcess(model_path, log_path, process, client)
            client.base_url = server.wait_for_log(r"http://127\.0\.0\.1:\d+")
            server.wait_for_log("startup complete", count=n_workers)
            server.wait_for_log("running on")
            yield server
        finally:
            process.terminate()
            process.wait(TIMEOUT_SECONDS)
    log = server.read_log()
    assert process.returncode == server.expected_exit_code, log
    assert "Traceback" not in log, log
    assert not list(temporary_directory.iterdir())
