"""Field-aware factorization machines, from a raw table to a served model.

May import any sub-package, but only lazily: loading a model must not import scikit-learn, and
`fieldwise --help` must not import NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fieldwise.version import __version__ as __version__

if TYPE_CHECKING:
    from fieldwise.data.negatives import sample_negatives
    from fieldwise.data.readers.files import scan_files
    from fieldwise.data.spec import DataSpec
    from fieldwise.errors import DataError, FieldwiseError, ModelFileError
    from fieldwise.estimators import FFMClassifier, FFMRegressor
    from fieldwise.estimators.ranker import FFMRanker
    from fieldwise.model.model import Model, load
    from fieldwise.training.contrast import contrast
    from fieldwise.training.evaluation import evaluate
    from fieldwise.training.fit import fit
    from fieldwise.training.retrieval import evaluate_ranking
    from fieldwise.training.settings import Settings

__all__ = [
    "DataError",
    "DataSpec",
    "FFMClassifier",
    "FFMRanker",
    "FFMRegressor",
    "FieldwiseError",
    "Model",
    "ModelFileError",
    "Settings",
    "contrast",
    "evaluate",
    "evaluate_ranking",
    "fit",
    "load",
    "sample_negatives",
    "scan_files",
]

_DEFINING_MODULES = {
    "DataError": "errors",
    "DataSpec": "data.spec",
    "FFMClassifier": "estimators",
    "FFMRanker": "estimators.ranker",
    "FFMRegressor": "estimators",
    "FieldwiseError": "errors",
    "Model": "model.model",
    "ModelFileError": "errors",
    "Settings": "training.settings",
    "contrast": "training.contrast",
    "evaluate": "training.evaluation",
    "evaluate_ranking": "training.retrieval",
    "fit": "training.fit",
    "load": "model.model",
    "sample_negatives": "data.negatives",
    "scan_files": "data.readers.files",
}


def __getattr__(name: str) -> Any:
    if name == "datasets":
        return import_module("fieldwise.datasets")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'fieldwise' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"fieldwise.{_DEFINING_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
