"""`fieldwise compile` covers every kernel. conftest.py checks the types that callers pass."""

import re
from typing import NamedTuple

import numpy as np
from kernels.cached_signatures import remove_undeclared_signatures
from numba import typeof

from fieldwise.arrays import BoolArray, Float32Array3D, Int16Array
from fieldwise.kernels.base.cache_key import PACKAGE_DIRECTORY
from fieldwise.kernels.base.jit import kernel
from fieldwise.kernels.base.signatures import derive_signature
from fieldwise.kernels.compilation import find_kernels
from fieldwise.kernels.parsing.cells import compute_number_keys


def test_compile_covers_every_kernel_in_the_source(cli):
    sources = {path: path.read_text() for path in PACKAGE_DIRECTORY.rglob("*.py")}
    expected = sorted(re.findall(r"@kernel\s+def (\w+)", "\n".join(sources.values())))
    kernels = [function for functions in find_kernels().values() for function in functions]
    assert sorted(function.__name__ for function in kernels) == expected
    numba_users = [path for path in sources if re.search("(import|from) numba", sources[path])]
    assert {path.parent for path in numba_users} == {PACKAGE_DIRECTORY / "kernels" / "base"}

    assert cli("compile").startswith(f"Compiled {len(expected)} kernels")
    for function in kernels:
        signature = derive_signature(function.py_func)
        assert function._cache.find_entry(signature, function.targetctx.codegen()), function


class Pair(NamedTuple):
    table: Float32Array3D
    rate: np.float32


def test_a_signature_has_the_types_that_numba_infers():
    def function(
        a: int, b: float, c: bool, d: BoolArray, e: Pair, f: tuple[Int16Array, Int16Array]
    ) -> None:
        pass

    pair = Pair(np.zeros((2, 2, 2), np.float32), np.float32(1))
    arguments = 1, 1.0, True, np.zeros(2, bool), pair, (np.zeros(2, np.int16),) * 2
    assert derive_signature(function) == tuple(map(typeof, arguments))


def test_a_call_with_other_types_is_detected(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    copy = kernel(compute_number_keys.py_func)
    monkeypatch.setattr("kernels.cached_signatures.find_kernels", lambda: {"cells": [copy]})
    copy(np.zeros(4)[::2], np.zeros(2, np.int64))
    [description] = remove_undeclared_signatures()
    assert description.startswith("compute_number_keys(Array(float64, 1, 'A'")
    assert remove_undeclared_signatures() == []
