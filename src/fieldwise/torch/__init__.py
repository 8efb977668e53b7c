"""Field-aware factorization machines as PyTorch modules, and the GPU backend of SGD.

May import `training` and what that may import.
"""

from fieldwise.errors import require_extra

with require_extra("torch", "fieldwise.torch"):
    from fieldwise.torch.convert import InputEncoder, Inputs, from_model, to_model
    from fieldwise.torch.layers import (
        FeaturesLinear,
        FieldAwareFactorizationMachine,
        FieldAwareFactorizationMachineModel,
    )
    from fieldwise.torch.optim import LazyAdam

__all__ = [
    "FeaturesLinear",
    "FieldAwareFactorizationMachine",
    "FieldAwareFactorizationMachineModel",
    "InputEncoder",
    "Inputs",
    "LazyAdam",
    "from_model",
    "to_model",
]
