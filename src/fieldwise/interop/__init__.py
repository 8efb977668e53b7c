"""Import the models of other tools, and export to ONNX.

May import `training` and what that may import.
"""

from fieldwise.interop.libffm import import_libffm
from fieldwise.interop.onnx_export import export_onnx
from fieldwise.interop.onnx_feed import onnx_inputs
from fieldwise.interop.torchfm import import_torchfm
from fieldwise.interop.xlearn import import_xlearn
from fieldwise.model.model import save_for_serving

__all__ = [
    "export_onnx",
    "import_libffm",
    "import_torchfm",
    "import_xlearn",
    "onnx_inputs",
    "save_for_serving",
]
