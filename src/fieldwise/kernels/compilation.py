"""Compile every kernel ahead of time.

Numba reads its CPU target from the environment when it is imported. Compilation therefore runs in
new processes, and this module imports Numba only inside functions.
"""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from pathlib import Path
from typing import Any

from fieldwise.errors import FieldwiseError
from fieldwise.kernels.base.cache_key import PACKAGE_DIRECTORY, find_dependencies
from fieldwise.system import resolve_thread_count

MAX_PROCESSES = 4  # The slowest module takes about a fifth of the total time, so more would idle.


def find_kernels() -> dict[str, list[Any]]:
    """Return the kernels of each module that defines some, starting with the largest module."""
    from fieldwise.kernels.base.jit import is_kernel

    kernels: dict[str, list[Any]] = {}
    paths = sorted(Path(__file__).parent.rglob("[!_]*.py"))
    for path in sorted(paths, key=_count_source_bytes, reverse=True):
        module_name = ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
        for value in vars(import_module(module_name)).values():
            if is_kernel(value) and value.__module__ == module_name:
                kernels.setdefault(module_name, []).append(value)
    return kernels


def _count_source_bytes(path: Path) -> int:
    return sum(dependency.stat().st_size for dependency in find_dependencies(path))


def compile_kernels(native: bool = False, threads: int | None = None) -> tuple[int, list[str]]:
    """Cache the code of every kernel. Return the number of kernels and the names of the CPUs.

    The code is portable. It is for this CPU model instead if `native` is true, and in addition if
    this CPU cannot run portable code.
    """
    from fieldwise.kernels.base.jit import get_native_target

    native_target = get_native_target()
    targets = [] if native else [native_target.get_portable_target()]
    if native or not native_target.supports_portable_target():
        targets.append(native_target)
    names = {module: [k.__name__ for k in kernels] for module, kernels in find_kernels().items()}
    for target in targets:
        with ProcessPoolExecutor(
            min(resolve_thread_count(threads), MAX_PROCESSES),
            multiprocessing.get_context("spawn"),
            initializer=_configure_worker,
            initargs=(target.cpu_name, target.features),
        ) as pool:
            try:
                # `map` would cancel futures on Ctrl-C, and the broken pool then logs a traceback.
                for future in [pool.submit(_compile_module, *item) for item in names.items()]:
                    future.result()
            except BrokenProcessPool:
                raise FieldwiseError(
                    "A compiler process was killed. If memory ran out, reduce `threads`."
                ) from None
    return sum(map(len, names.values())), [target.cpu_name for target in targets]


def _configure_worker(cpu_name: str, features: str) -> None:
    os.environ.update(NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=features)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Exit at once on Ctrl-C, with no traceback.


def _compile_module(module_name: str, kernel_names: list[str]) -> None:
    from fieldwise.kernels.base.jit import compile_into_cache

    for name in kernel_names:
        if not compile_into_cache(getattr(import_module(module_name), name)):
            raise FieldwiseError(
                f"Cannot write compiled kernels to {PACKAGE_DIRECTORY} or to a cache directory. "
                "Run as the user who installed fieldwise, free disk space, or set NUMBA_CACHE_DIR "
                "to a writable directory, both now and when fieldwise runs."
            )
