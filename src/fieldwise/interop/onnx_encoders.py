"""The ONNX adapter of each encoder. No other module depends on an encoder's type."""

from collections.abc import Callable, Mapping
from typing import Any

from fieldwise.data.encoding.crossed_encoder import CrossedEncoder
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.entry_encoder import EntryEncoder
from fieldwise.data.encoding.imported_encoder import ImportedEncoder
from fieldwise.data.encoding.table_encoder import TableEncoder
from fieldwise.errors import FieldwiseError
from fieldwise.interop.onnx_adapter import OnnxAdapter
from fieldwise.interop.onnx_crossed_adapter import CrossedAdapter
from fieldwise.interop.onnx_entry_adapters import EntryAdapter, ImportedAdapter
from fieldwise.interop.onnx_table_adapter import TableAdapter

ADAPTERS_BY_ENCODER_TYPE: Mapping[type[Encoder], Callable[[Any], OnnxAdapter]] = {
    TableEncoder: TableAdapter,
    CrossedEncoder: CrossedAdapter,
    EntryEncoder: EntryAdapter,
    ImportedEncoder: ImportedAdapter,
}


def create_onnx_adapter(encoder: Encoder) -> OnnxAdapter:
    adapter_type = ADAPTERS_BY_ENCODER_TYPE.get(type(encoder))
    if adapter_type is None:
        raise FieldwiseError(f"{type(encoder).__name__} has no ONNX form. Export a model file.")
    return adapter_type(encoder)
