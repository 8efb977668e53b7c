"""Compare the signatures in the kernel cache, which all processes share, with the annotations."""

from contextlib import suppress

from fieldwise.kernels.base.signatures import derive_signature
from fieldwise.kernels.compilation import find_kernels


def remove_undeclared_signatures():
    """Describe them, and remove them, so that the next run fails only if it needs them again."""
    descriptions = []
    for kernels in find_kernels().values():
        for kernel in kernels:
            declared = derive_signature(kernel.py_func)
            for cache_file in kernel._cache._files:
                index = cache_file._load_index()
                if undeclared := [key for key in index if key[0] != declared]:
                    descriptions += [f"{kernel.__name__}{key[0]}" for key in undeclared]
                    with suppress(OSError):
                        cache_file._save_index({k: index[k] for k in index.keys() - undeclared})
    return descriptions
