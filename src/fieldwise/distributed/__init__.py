"""Train and score on Ray. Ray is imported on first use, because `simulate` does not need it.

May import `training` and what that may import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fieldwise.errors import require_extra

if TYPE_CHECKING:
    from fieldwise.distributed.cluster import connect
    from fieldwise.distributed.scoring import predict
    from fieldwise.distributed.simulation import simulate
    from fieldwise.distributed.training import fit, update

__all__ = ["connect", "fit", "predict", "simulate", "update"]
_DEFINING_MODULES = {
    "connect": "cluster",
    "fit": "training",
    "predict": "scoring",
    "simulate": "simulation",
    "update": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with require_extra("ray", "Working on several machines"):
        return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
