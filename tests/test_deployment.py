"""Follow the Dockerfile of docs/deploying.md without Docker."""

import json
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from crossed_models import get_crossed_model
from doc_examples import ROOT, extract_blocks
from numpy.testing import assert_allclose
from sample_models import get_table_model, make_edge_case_rows, make_table_rows
from serving.server_process import compute_model_id, start_server, wait_until

from fieldwise import evaluate, load
from fieldwise.datasets import make_clicks
from fieldwise.kernels.base.cache_key import PACKAGE_DIRECTORY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux")

DOCKERFILE = extract_blocks((ROOT / "docs" / "deploying.md").read_text(), "dockerfile")
IGNORE_CACHES = shutil.ignore_patterns("__pycache__")
# Root obeys the mode bits of files only without this capability.
DROP_PRIVILEGES = "setpriv --bounding-set=-dac_override --inh-caps=-dac_override"
FORBID_COMPILATION = """
from numba.core.dispatcher import _FunctionCompiler

def reject_compilation(compiler, *arguments):
    raise AssertionError(f"{compiler.py_func} is not cached")

_FunctionCompiler.compile = reject_compilation
"""


def get_arguments(instruction):
    return re.findall(rf"^{instruction} (.*)", DOCKERFILE, re.M)


def build_image(image_directory):
    """Run the COPY and RUN instructions. Return the directory that has the installed package."""
    for *sources, destination in map(str.split, get_arguments("COPY")):
        destination = Path(f"{image_directory}{destination}")
        destination.mkdir(parents=True, exist_ok=True)
        for source in (ROOT / name for name in sources):
            if source.is_dir():
                shutil.copytree(source, destination, ignore=IGNORE_CACHES, dirs_exist_ok=True)
            else:
                shutil.copy(source, destination)
    site_directory = image_directory / "site"
    (*install_command, requirement), (program, *arguments) = map(shlex.split, get_arguments("RUN"))
    install_command += ["--no-deps", "--no-index", "--no-build-isolation", "-t", site_directory]
    subprocess.run(
        [sys.executable, "-m", *install_command, f"{image_directory}{requirement}"], check=True
    )
    # To save a minute, the kernels of all modules but one come from the source tree's cache.
    for path in PACKAGE_DIRECTORY.rglob("*.nb[ic]"):
        if not path.name.startswith("cross_corrections."):
            shutil.copy(path, site_directory / path.relative_to(PACKAGE_DIRECTORY.parent))
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    subprocess.run([site_directory / "bin" / program, *arguments], env=environment, check=True)
    return site_directory


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The install, at another path and with other timestamps, and read-only."""
    image_directory = tmp_path_factory.mktemp("image")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("NUMBA_CACHE_DIR", raising=False)
        directory = build_image(image_directory).rename(image_directory / "deployed")
    (directory / "sitecustomize.py").write_text(FORBID_COMPILATION)
    for path in (directory / "fieldwise" / "kernels").rglob("*.py"):
        os.utime(path, (0, 0))
    assert all(path.stat().st_mode & stat.S_IROTH for path in directory.rglob("*.nb[ic]"))
    subprocess.run(["chmod", "-R", "a-w", directory], check=True)
    yield directory
    subprocess.run(["chmod", "-R", "u+w", directory], check=True)


@pytest.fixture
def container(site_directory, tmp_path, monkeypatch):
    """Make `sys.executable` run the install on another CPU model, with nowhere to cache code."""
    interpreter = tmp_path / "python"
    interpreter.write_text(
        f"""#!/bin/sh
unset NUMBA_CACHE_DIR XDG_CACHE_HOME
export PYTHONPATH={site_directory} HOME={site_directory}/nonexistent NUMBA_CPU_NAME=core-avx2
exec {DROP_PRIVILEGES if os.geteuid() == 0 else ""} {sys.executable} "$@"
"""
    )
    interpreter.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(interpreter))


def list_modules(directory):
    return {path.relative_to(directory) for path in directory.rglob("*.py")}


def test_the_wheel_is_pure_python_and_has_every_module(site_directory):
    [metadata_path] = site_directory.glob("fieldwise-*.dist-info/WHEEL")
    assert "Tag: py3-none-any" in metadata_path.read_text()
    assert list_modules(site_directory / "fieldwise") == list_modules(PACKAGE_DIRECTORY)
    assert (site_directory / "fieldwise" / "report" / "page.html").exists()


@pytest.mark.usefixtures("container")
def test_training_compiles_nothing(process, tmp_path):
    clicks = make_clicks(2000, fields=3, largest=20, lists=1)
    clicks.write_parquet(tmp_path / "clicks.parquet")
    process("train", "clicks.parquet", "-o", "m.fw", "--solver=sgd", "--cross=c1,c2", cwd=tmp_path)
    assert evaluate(load(tmp_path / "m.fw"), clicks)["auc"] > 0.6


@pytest.mark.usefixtures("container")
def test_the_server_compiles_nothing_for_any_model_or_route(tmp_path):
    rows = make_edge_case_rows()
    items = pl.DataFrame(make_table_rows(30)).select("city", "stars", "genres").with_row_index("id")
    items.write_parquet(tmp_path / "items.parquet")
    context = {name: value for name, value in rows[0].items() if name not in items.columns}
    program, command, _, *options = json.loads(*get_arguments("CMD"))
    assert (program, command) == ("fieldwise", "serve")
    options += ["--host=127.0.0.1", f"--items={tmp_path}/items.parquet", "--item-id=id"]
    models = [get_crossed_model(), get_table_model("fm")]

    with start_server(models[0], tmp_path, *options) as server:

        def request_scores(path, **body):
            response = server.client.post(path, json=body)
            assert response.status_code == 200, server.read_log()
            return response.json()["scores"]

        for model in models:
            model.save(server.model_path)
            wait_until(lambda: server.get_health()["model"] == compute_model_id(server.model_path))
            for batch in rows[:1], rows, rows * 20:  # The last goes to the batch process.
                expected = model.predict_records(batch)
                assert_allclose(request_scores("/predict", rows=batch), expected, atol=1e-6)
            expected = model.catalogue(items, "id").recommend(context, k=3)["score"]
            assert_allclose(request_scores("/recommend", context=context, k=3), expected, atol=1e-6)
            assert len(request_scores("/similar", item_id=1, k=3)) == 3


@pytest.mark.usefixtures("container")
def test_compile_fails_if_no_directory_is_writable(process):
    result = process("compile", "--native", "--threads=1", ok=False)
    assert "set NUMBA_CACHE_DIR to a writable directory" in result.stderr
