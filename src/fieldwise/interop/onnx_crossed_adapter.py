"""The ONNX form of `CrossedEncoder`. It has the inputs of its base encoder, and no others."""

from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import TYPE_CHECKING

from fieldwise.data.encoding.cross_lookup import compute_feature_hashes
from fieldwise.data.encoding.crossed_encoder import CrossedEncoder
from fieldwise.interop.onnx_table_adapter import TableAdapter, TransformOutput

if TYPE_CHECKING:
    from fieldwise.interop.onnx_graph import GraphBuilder


@dataclass(frozen=True, eq=False)
class CrossedAdapter(TableAdapter):
    encoder: CrossedEncoder

    def _add_transforms(self, graph: "GraphBuilder") -> list[TransformOutput]:
        encoder = self.encoder
        outputs = super()._add_transforms(graph)
        feature_hashes = compute_feature_hashes(encoder.base)

        @cache  # A transform may be a member of several crosses.
        def add_member_hashes(transform_index: int) -> str:
            start, stop = encoder.feature_starts[transform_index : transform_index + 2].tolist()
            local_features = graph.add_node("Sub", outputs[transform_index].features, start)
            return graph.add_node("Gather", feature_hashes[start:stop], local_features)

        fallback_features = encoder.feature_starts[len(outputs) : -1].tolist()
        for cross, fallback_feature, (known_keys, features) in zip(
            encoder.crosses, fallback_features, encoder.iter_key_features(), strict=True
        ):
            # Add is exact for int64, whereas a runtime may evaluate ReduceSum in floating point.
            keys = reduce(partial(graph.add_node, "Add"), map(add_member_hashes, cross.members))
            features_by_key = dict(zip(known_keys.tolist(), features.tolist(), strict=True))
            cross_features = graph.look_up_keys(keys, features_by_key, default=fallback_feature)
            outputs.append(TransformOutput(cross_features))
        return outputs
