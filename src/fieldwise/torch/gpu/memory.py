"""The memory of a device: its limits, transfers, and NumPy-style access to a tensor."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fieldwise.errors import DeviceMemoryError

NO_CUDA_DEVICE = -1  # Makes `torch.cuda.device` a no-op.
MAX_PINNED_BYTES = 64 << 20  # PyTorch keeps page-locked buffers, so a larger array gets none.
MAX_COPY_FRACTION = 0.25  # Of the free memory. A larger copy is kept on the host.
MEMORY_REMEDY = (
    "Pass a lower `n_factors` or `max_memory` or a higher `min_count`, or use `device='cpu'`."
)


def get_free_bytes(device: torch.device) -> int:
    """Return the memory that this process can still allocate, including what PyTorch has cached."""
    if device.type != "cuda":
        return sys.maxsize
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Make `device` current, and convert an out-of-memory error to `DeviceMemoryError`."""
    try:
        with torch.cuda.device(device if device.type == "cuda" else NO_CUDA_DEVICE):
            yield
    except torch.OutOfMemoryError:
        raise DeviceMemoryError(
            f"Training ran out of memory on {device}. {MEMORY_REMEDY}"
        ) from None


def upload_array(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy an array to `device`, without waiting for its running kernels. A tensor is there."""
    if isinstance(array, Tensor):
        return array
    if device.type != "cuda" or array.nbytes > MAX_PINNED_BYTES:
        return torch.tensor(array, device=device)
    pinned = torch.from_numpy(np.require(array, requirements=["C", "W"])).pin_memory()
    return pinned.to(device, non_blocking=True)


class DeviceArray:
    """Stands in for a NumPy array in code that reads or writes a few rows of the weights.

    Indexing copies only the selected elements, so its result is never a view.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)
        self.nbytes = tensor.numel() * tensor.element_size()

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: Any) -> Any:
        return self.tensor[index].to("cpu", copy=True).numpy()[()]

    def __setitem__(self, index: Any, values: Any) -> None:
        self.tensor[index] = torch.tensor(
            values, dtype=self.tensor.dtype, device=self.tensor.device
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def copy(self) -> Any:
        """Return a copy, on the device if it has memory to spare."""
        if self.nbytes > MAX_COPY_FRACTION * get_free_bytes(self.tensor.device):
            return np.asarray(self)
        return DeviceArray(self.tensor.clone())
