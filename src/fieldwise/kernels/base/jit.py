"""The decorators that compile all of fieldwise's Numba code.

Only this package uses private parts of Numba. None has a public equivalent:

- `Dispatcher._cache`, `numba.core.caching` and `rtsys`, to find and verify cached code, and to load
  it without importing the compiler.
- `cpu_target`, to identify the CPU as Numba does.
- The option `_nrt=False`, which compiles a function without reference counting.
- The options `no_cpython_wrapper` and `no_cfunc_wrapper`, which skip compiling unused wrappers.

tests/kernels/base/test_jit.py checks them, and pyproject.toml bounds the version of Numba.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event
from numba.core.registry import cpu_target

from fieldwise.kernels.base.cache import CpuTarget, KernelCache
from fieldwise.kernels.base.cache_key import compute_cache_key
from fieldwise.kernels.base.signatures import derive_signature

INLINE_OPTIONS: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True}
_COMMON_OPTIONS: dict[str, Any] = {
    # `fastmath=True` would also assume that NaN and infinity never occur, and remove their checks.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls, on first use, and cache it on disk where possible.

    Callers must pass exactly the annotated types, which are what `fieldwise compile` compiles.
    """
    # Numba names a cache file after the function's qualified name, so the key goes into that name.
    function.__qualname__ += "_" + compute_cache_key(Path(function.__code__.co_filename))
    dispatcher = njit(**_COMMON_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    return dispatcher


def is_kernel(value: object) -> bool:
    return isinstance(getattr(value, "_cache", None), KernelCache)


def get_native_target() -> CpuTarget:
    """Return the target that this process compiles for."""
    return CpuTarget(*cpu_target.target_context.codegen().magic_tuple())


def compile_into_cache(dispatcher: Any) -> bool:
    """Compile a kernel for the native target, unless it is cached. Return whether it now is."""
    cache, codegen = dispatcher._cache, dispatcher.targetctx.codegen()
    cache.accepts_portable_code = False
    signature = derive_signature(dispatcher.py_func)
    if cache.find_entry(signature, codegen) is None and cache.is_writable():
        dispatcher.compile(signature)
    return cache.find_entry(signature, codegen) is not None


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that kernels call. It has no reference counting, so it cannot allocate."""
    return njit(_nrt=False, no_cpython_wrapper=True, **_COMMON_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a `helper` that is inlined into its callers, to avoid the overhead of a call."""
    return njit(_nrt=False, **INLINE_OPTIONS, **_COMMON_OPTIONS)(function)


@contextmanager
def notify_on_first_compile(notify: Callable[[], None]) -> Iterator[None]:
    """Call `notify` when the first compilation starts. Loading from the cache does not count."""
    with event.install_listener("numba:compile", _FirstCompileListener(notify)):
        yield


class _FirstCompileListener(event.Listener):
    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self._has_notified = False

    def on_start(self, compile_event: object) -> None:
        if not self._has_notified:
            self._has_notified = True
            self._notify()

    def on_end(self, compile_event: object) -> None:
        pass
