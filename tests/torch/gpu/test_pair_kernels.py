"""The Triton kernels: on a GPU if there is one, and otherwise under the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fieldwise.kernels.solvers.loss import LOGISTIC_LOSS, TWEEDIE_LOSS

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("widths", "n_factors", "batch_size"),
    [
        ([1] * 4, 1, 11),  # Several rows in a block, and a last block that is masked.
        ([1] * 11, 4, 3),
        ([1] * 5, 400, 2),  # Several blocks of units.
        ([1, 3, 1, 2, 2], 10, 5),
    ],
)
def test_kernels_match_plain_pytorch(import_script, triton_device, widths, n_factors, batch_size):
    benchmark = import_script("benchmarks/torch_gpu")
    benchmark.check_kernels(triton_device, widths, n_factors, batch_size)


def test_kernels_compile_for_an_h100_with_vector_atomics_and_no_spills(tmp_path):
    """The interpreter accepts code that the compiler rejects."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    cases = [f"39,4,1,{LOGISTIC_LOSS}", f"5,10,0,{TWEEDIE_LOSS}"]
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *cases]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    expected_names = ["take_steps", "score_rows", "shrink_and_average", "add_gradient"]
    assert [kernel["name"] for kernel in kernels] == expected_names * len(cases)
    for kernel in kernels:
        assert kernel["STACK"] == kernel["LOCAL"] == 0, kernel
        has_vector_atomics = any(name.endswith(".v4.f32") for name in kernel["atomics"])
        assert has_vector_atomics == (kernel["name"] != "score_rows"), kernel
