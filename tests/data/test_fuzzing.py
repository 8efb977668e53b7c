import os
import subprocess
import sys
from pathlib import Path

import fuzzing
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fieldwise import Settings, fit
from fieldwise.data.base.cells import TextCells
from fieldwise.datasets import make_clicks

# Both subprocesses below use these settings, so they compile their kernels once between them.
CHECKED_KERNELS = {
    "NUMBA_BOUNDSCHECK": "1",
    "NUMBA_CPU_NAME": "generic",  # Has the narrowest vectors.
    "NUMBA_OPT": "1",  # Compiles in about half the time.
    "NUMBA_CACHE_DIR": str(Path(fuzzing.__file__).parent / "__pycache__" / "bounds-checked"),
}


def run_with_checked_kernels(*arguments, cwd=None):
    command, environment = [sys.executable, *arguments], os.environ | CHECKED_KERNELS
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_cpu_with_narrow_vectors_gets_the_same_predictions(tmp_path):
    table = make_clicks(6000, fields=16, largest=300)
    table.write_csv(tmp_path / "rows.csv")
    options = {"solver": "sgd", "max_epochs": 2, "effort": 0.01}
    model = fit(table, settings=Settings(**options))
    model.save(tmp_path / "native.fw")
    program = f"""
import numpy as np, fieldwise
settings = fieldwise.Settings(**{options})
models = fieldwise.load("native.fw"), fieldwise.fit("rows.csv", settings=settings)
np.save("scores.npy", [model.predict("rows.csv") for model in models])
"""
    run_with_checked_kernels("-c", program, cwd=tmp_path)
    loaded, retrained = np.load(tmp_path / "scores.npy")
    assert_allclose(loaded, model.predict(table), atol=1e-5)
    assert_allclose(retrained, loaded, atol=1e-3)


def test_mutated_input_gives_a_result_or_a_fieldwise_error():
    run_with_checked_kernels(fuzzing.__file__, "400")


@pytest.mark.filterwarnings("ignore::fieldwise.errors.FieldwiseWarning")
def test_fuzzer_detects_an_injected_reader_bug(tmp_path, monkeypatch):
    original_compute_keys = TextCells.compute_keys

    def compute_keys_with_bug(cells, numeric_keys):
        if b"xxx" in cells.text.tobytes():
            raise IndexError
        return original_compute_keys(cells, numeric_keys)

    monkeypatch.setattr(TextCells, "compute_keys", compute_keys_with_bug)
    n_failures = fuzzing.fuzz_readers(n_inputs=300, seed=0, output_directory=tmp_path)
    assert n_failures > 0
    assert len(list(tmp_path.glob("data-*"))) == n_failures
