"""Select the SGD backend for a device name."""

import re

from fieldwise.errors import FieldwiseError, quote_value, require_extra
from fieldwise.training.base.backend import BackendFactory


def create_backend_factory(device: str) -> BackendFactory | None:
    """Return the factory for `device`, or None for "cpu", whose backend is the default."""
    if device == "cpu":
        return None
    if not re.fullmatch(r"cuda(:\d+)?", str(device)):
        raise FieldwiseError(f"{quote_value(device)} is not a device. Use cpu, cuda, or cuda:N.")
    with require_extra("torch", "Training on a GPU"):
        from fieldwise.torch.gpu.factory import create_gpu_backend_factory
    return create_gpu_backend_factory(device)
