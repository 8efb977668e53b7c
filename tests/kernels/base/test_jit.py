"""Tests of the kernel cache and of the private Numba options. Run them after upgrading Numba."""

import errno
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numba import config, njit
from numba.core.caching import IndexDataCacheFile, InTreeCacheLocator
from numba.core.codegen import JITCPUCodegen

from fieldwise.kernels.base import jit
from fieldwise.kernels.base.cache import X86_64_V3_FEATURES
from fieldwise.kernels.base.cache_key import PACKAGE_DIRECTORY

# The kernel allocates an array, so loading it needs Numba's runtime to be initialized.
SCRIPT = """
import json, sys
import numpy as np
from fieldwise.kernels.base.jit import kernel, notify_on_first_compile
from fieldwise.limits import MAX_FIELDS

@kernel
def get_limit():
    values = np.empty(1, np.int64)
    values[0] = MAX_FIELDS
    return values

notifications = []
with notify_on_first_compile(lambda: notifications.append(1)):
    [limit] = get_limit().tolist()
print(json.dumps({
    "limit": limit,
    "cache_hits": sum(get_limit.stats.cache_hits.values()),
    "notifications": len(notifications),
    "imported_compiler": "numba.np.linalg" in sys.modules,
}))
"""


def run_script(directory):
    """Run `directory/script.py` in a new process, with the package and cache in `directory`."""
    environment = {
        **os.environ,
        "PYTHONPATH": str(directory),
        "NUMBA_CACHE_DIR": str(directory / "cache"),
    }
    command = [sys.executable, directory / "script.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_second_process_uses_the_cache_until_an_imported_module_changes(tmp_path):
    package_directory = tmp_path / PACKAGE_DIRECTORY.name
    shutil.copytree(
        PACKAGE_DIRECTORY, package_directory, ignore=shutil.ignore_patterns("__pycache__")
    )
    (tmp_path / "script.py").write_text(SCRIPT)
    compiled = {"cache_hits": 0, "notifications": 1, "imported_compiler": True}
    loaded = {"cache_hits": 1, "notifications": 0, "imported_compiler": False}

    first_run = run_script(tmp_path)
    limit = first_run.pop("limit")
    assert first_run == compiled
    assert run_script(tmp_path) == {"limit": limit, **loaded}

    with (package_directory / "limits.py").open("a") as file:
        file.write("MAX_FIELDS += 1\n")
    assert run_script(tmp_path) == {"limit": limit + 1, **compiled}


def test_a_kernel_runs_without_a_writable_cache_directory(monkeypatch):
    def reject_write(*args, **kwargs):
        raise PermissionError("read-only file system")

    def increment(value):
        return value + 1

    monkeypatch.setattr(os, "makedirs", reject_write)
    for _ in range(2):
        compiled_increment = jit.kernel(increment)
        increment.__qualname__ = increment.__qualname__.rpartition("_")[0]
        assert compiled_increment(1) == 2
        assert not compiled_increment.stats.cache_hits


@pytest.mark.parametrize("decorator", [jit.helper, jit.inline])
def test_a_helper_has_no_reference_counting_and_cannot_allocate(decorator):
    @decorator
    def allocate_array(size):
        return np.empty(size)

    @njit
    def get_array_size(size):
        return allocate_array(size).size

    with pytest.raises(Exception, match="NRT required but not enabled|Only accept returning"):
        get_array_size(1)


@pytest.fixture
def create_kernel(tmp_path, monkeypatch):
    """Return a function that defines the same kernel again, as a new process would."""
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))

    def define_kernel():
        def double_value(value):
            return value + value

        return jit.kernel(double_value)

    return define_kernel


def is_loaded_from_cache(double_value):
    assert double_value(21) == 42
    return bool(double_value.stats.cache_hits)


def test_code_without_bounds_checks_is_not_loaded_when_they_are_on(create_kernel, monkeypatch):
    assert [is_loaded_from_cache(create_kernel()) for _ in range(2)] == [False, True]
    monkeypatch.setattr(config, "BOUNDSCHECK", 1)
    assert [is_loaded_from_cache(create_kernel()) for _ in range(2)] == [False, True]


def test_the_configured_directory_gets_a_copy_of_code_from_another(
    create_kernel, tmp_path, monkeypatch
):
    def use_directories(configured, in_tree):
        monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / configured) if configured else "")
        monkeypatch.setattr(InTreeCacheLocator, "get_cache_path", lambda _: str(tmp_path / in_tree))
        return is_loaded_from_cache(create_kernel())

    assert not use_directories(None, "install")
    assert use_directories("configured", "install")
    assert use_directories("configured", "empty")


@pytest.mark.parametrize("missing_feature", [None, "avx2", "fma", "bmi2"])
def test_portable_code_is_loaded_only_if_the_cpu_has_its_instructions(
    create_kernel, monkeypatch, missing_feature
):
    def set_cpu(name, features):
        target = "x86_64-unknown-linux-gnu", name, features
        monkeypatch.setattr(JITCPUCodegen, "magic_tuple", lambda _: target)

    set_cpu("x86-64-v3", "")
    create_kernel()(1)
    names = [*X86_64_V3_FEATURES.split(), "avx512f"]
    set_cpu("other", ",".join("+-"[name == missing_feature] + name for name in names))
    assert is_loaded_from_cache(create_kernel()) == (missing_feature is None)


def invert_middle_bit(content):
    damaged = bytearray(content)
    damaged[len(damaged) // 2] ^= 1
    return damaged


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_file_is_rebuilt(pattern, create_kernel, tmp_path):
    create_kernel()(1)
    [path] = tmp_path.rglob(pattern)
    content = path.read_bytes()
    for damaged in b"", content[:-9], bytes(len(content)), invert_middle_bit(content):
        path.write_bytes(damaged)
        for expected_hit_count in 0, 1:
            double_value = create_kernel()
            assert double_value(21) == 42
            assert sum(double_value.stats.cache_hits.values()) == expected_hit_count


def test_a_full_cache_disk_neither_fails_nor_leaves_the_code_of_another_signature(
    create_kernel, tmp_path, monkeypatch
):
    def reject_write(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    create_kernel()(1)
    next(tmp_path.rglob("*.nbi")).unlink()
    monkeypatch.setattr(IndexDataCacheFile, "_save_data", reject_write)
    for _ in range(2):  # The first new index names the data file of the integer signature.
        assert create_kernel()(0.25) == 0.5
