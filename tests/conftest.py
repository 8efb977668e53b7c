import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", deadline=None, derandomize=True, max_examples=60, database=None)
settings.load_profile("quick")

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"

# Ray's default of 15 leaves its workers almost no CPU time while other tests are running.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
# By default, the idle threads of OpenMP and OpenBLAS spin on cores that other tests could use.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # The minimum: 2**4 cycles.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the objects of imported modules from garbage collection, to save scanning them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton reports its frozen objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def _check_kernel_signatures():
    """Fail if a test or a subprocess needed code that `fieldwise compile` does not generate."""
    from kernels.cached_signatures import remove_undeclared_signatures

    yield
    undeclared = remove_undeclared_signatures()
    assert not undeclared, "Pass the annotated types to these kernels:\n" + "\n".join(undeclared)


@pytest.fixture(scope="session")
def shared():
    """The directory of public data that may not be copied into the project."""
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip("the public data sets are not at ../shared/data")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def process():
    """Run the command in a subprocess, which takes about a second."""

    def run_command(*arguments, ok=True, **options):
        command = [sys.executable, "-m", "fieldwise", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
        assert "Traceback" not in result.stderr, result.stderr
        assert (result.returncode == 0) == ok, result.stderr
        return result

    return run_command


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command in this process. Returns stdout, or the error message if `ok` is False."""
    from fieldwise.cli.main import main

    def run_command(*arguments, ok=True):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["fieldwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        stdout, stderr = capsys.readouterr()
        exit_code = caught.value.code
        assert (not exit_code) == ok, (exit_code, stderr)
        if ok:
            return stdout
        return exit_code if isinstance(exit_code, str) else stderr

    return run_command
