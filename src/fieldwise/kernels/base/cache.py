"""Where the machine code of a kernel is cached, and for which CPUs it is valid.

Numba's own cache does not survive a deployment. It ignores a directory that it cannot write, it
requires the exact CPU model, and before version 0.68 it compares the timestamps of source files.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import config
from numba.core import caching
from numba.core.runtime import rtsys

from fieldwise.kernels.base.cache_file import VerifiedCacheFile

# The instruction sets of x86-64-v3, by their names in LLVM.
X86_64_V3_FEATURES = "avx avx2 bmi bmi2 cx16 f16c fma lzcnt movbe popcnt sahf sse4.2 ssse3 xsave"


class CpuTarget(NamedTuple):
    """What LLVM generates code for. The order is that of Numba's `magic_tuple`."""

    triple: str
    cpu_name: str
    features: str  # Differences from the features that `cpu_name` implies, such as "+avx,-fma".

    @property
    def is_x86_64(self) -> bool:
        return self.triple.startswith("x86_64")

    def get_portable_target(self) -> "CpuTarget":
        """Return the target that nearly every current CPU of this architecture supports."""
        return CpuTarget(self.triple, "x86-64-v3" if self.is_x86_64 else "generic", "")

    def supports_portable_target(self) -> bool:
        if not self.is_x86_64 or self == self.get_portable_target():
            return True
        features = self.features.split(",")
        return all(f"+{name}" in features for name in X86_64_V3_FEATURES.split())


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    def ensure_cache_path(self) -> None:
        """Do nothing: `KernelCache` creates a directory when it writes to it."""


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = (_ReadOnlyLocator,)


class KernelCache(caching.FunctionCache):
    """Reads from each of Numba's cache directories, and writes to the first that is writable.

    They are `NUMBA_CACHE_DIR`, the module's `__pycache__`, and the user's cache directory. If none
    has code for this CPU model, portable code is loaded. Only inlined functions take SIMD vectors
    as arguments, so both kinds of code have the same calling convention.
    """

    _impl_class = _CacheImplementation
    accepts_portable_code = True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        locator_classes = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
        if config.CACHE_DIR:
            locator_classes.insert(0, caching.UserProvidedCacheLocator)
        source_path = function.__code__.co_filename
        paths = [create(function, source_path).get_cache_path() for create in locator_classes]
        if paths[-1].startswith("~"):  # The user has no home directory.
            paths.pop()
        self._files = [VerifiedCacheFile(path, self._impl.filename_base) for path in paths]
        self._configured_file = self._files[0] if config.CACHE_DIR else None

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        entry = self.find_entry(signature, target_context.codegen())
        if entry is None:
            return None
        rtsys.initialize(target_context)  # The only effect of `refresh` that cached code needs.
        return self._impl.rebuild(_ContextWithoutRefresh(target_context), entry)

    def find_entry(self, signature: Any, codegen: Any) -> Any:
        """Return the serialized code for `signature`, or None."""
        native_target = CpuTarget(*codegen.magic_tuple())
        targets = [native_target]
        if self.accepts_portable_code and native_target.supports_portable_target():
            targets.append(native_target.get_portable_target())
        for key in (_create_index_key(signature, target) for target in targets):
            for cache_file in self._files:
                if (entry := cache_file.load(key)) is not None:
                    # `NUMBA_CACHE_DIR` gets every kernel in use, so that it is complete by itself.
                    if self._configured_file and self._configured_file is not cache_file:
                        self._configured_file.try_save(key, entry)
                    return entry
        return None

    def is_writable(self) -> bool:
        return any(cache_file.is_writable() for cache_file in self._files)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        if not self._impl.check_cachable(compile_result):
            return
        key = _create_index_key(signature, CpuTarget(*compile_result.codegen.magic_tuple()))
        entry = self._impl.reduce(compile_result)
        for cache_file in self._files:
            if cache_file.try_save(key, entry):
                return


def _create_index_key(signature: Any, target: CpuTarget) -> tuple[Any, ...]:
    """The key omits the function's code, because the name of the file has a hash of its source."""
    return signature, tuple(target), bool(config.BOUNDSCHECK), int(config.OPT)


class _ContextWithoutRefresh:
    """A proxy of a Numba target context that skips `refresh`, which imports the compiler."""

    def __init__(self, target_context: Any) -> None:
        self._target_context = target_context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target_context, name)

    def refresh(self) -> None:
        """Do nothing, which saves 0.3 seconds. After a cache miss, the compiler refreshes."""
