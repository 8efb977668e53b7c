"""Validate a CUDA device name. Unlike `backend`, this module imports without Triton."""

import sys
from functools import partial
from importlib.util import find_spec

import torch

from fieldwise.errors import FieldwiseError, MissingExtraError
from fieldwise.training.base.backend import BackendFactory


def create_gpu_backend_factory(device_name: str) -> BackendFactory:
    """Check that the device exists before any data is read, and return a `GpuBackend` factory."""
    device = torch.device(device_name)
    device_count = torch.cuda.device_count()
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise FieldwiseError(
            f"Cannot train on {device_name}: PyTorch {torch.__version__} {cause}. "
            "Use `device='cpu'`, or a CUDA build of PyTorch on a machine with a GPU."
        )
    if (device.index or 0) >= device_count:
        raise FieldwiseError(
            f"There is no {device_name}. Choose from cuda:0 to cuda:{device_count - 1}."
        )
    if find_spec("triton") is None:
        raise MissingExtraError(
            "Training on a GPU needs Triton, which PyTorch's CUDA builds for Linux include, and "
            f"PyTorch {torch.__version__} on {sys.platform} does not. Install such a build, or use "
            "`device='cpu'`."
        )
    from fieldwise.torch.gpu.backend import GpuBackend

    return partial(GpuBackend, device=device)
