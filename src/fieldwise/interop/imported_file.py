"""Shared by the importers: bounds-checked reads of an external file, and building the `Model`."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from fieldwise.arrays import Float32Array
from fieldwise.data.encoding.imported_encoder import ImportedEncoder, ToolName
from fieldwise.data.encoding.target import Target
from fieldwise.errors import ModelFileError
from fieldwise.kernels.base.layout import compute_row_stride
from fieldwise.limits import MAX_FACTORS, MAX_FEATURES, MAX_FIELDS
from fieldwise.locations.paths import Location, PathOrUrl, open_local_file, parse_location
from fieldwise.losses import LOGISTIC, Loss
from fieldwise.model.family import FFM, Family
from fieldwise.model.model import Model
from fieldwise.model.parameters import Parameters
from fieldwise.streams import describe_failure
from fieldwise.system import format_bytes, get_available_memory

FLOAT_BYTES = 4  # The weights are float32.
SSE_LANES = 4  # libffm and xLearn store factors in groups of one SSE register.
MAX_IMPORTED_IDS = MAX_FEATURES // 2  # A normalized FM has two features for each id.
MAX_IMPORTED_FIELDS = MAX_FIELDS - 1  # An xLearn FFM gains an overflow field.
SIGNATURE_BYTES = 64  # A fieldwise model file has the key "fieldwise" within this prefix.


@dataclass(frozen=True)
class ImportedFile:
    """An open model file of an external tool."""

    path: Location
    tool: ToolName
    stream: IO[bytes]
    size: int  # In bytes.

    def create_error(
        self, cause: str, remedy: str = "Check which tool wrote it, or copy it again"
    ) -> ModelFileError:
        return ModelFileError(f"Cannot import {self.path} from {self.tool}: {cause}. {remedy}.")

    def read_struct(self, struct_format: str) -> tuple[Any, ...]:
        """Read the next values, little-endian, in a format of the `struct` module."""
        parser = struct.Struct(f"<{struct_format}")
        try:
            return parser.unpack(self.stream.read(parser.size))
        except struct.error:
            raise self.create_error("it ends inside its header") from None

    def check_counts(self, n_ids: int, n_fields: int, n_factors: int) -> None:
        for count, name, maximum in (
            (n_ids, "features", MAX_IMPORTED_IDS),
            (n_fields, "fields", MAX_IMPORTED_FIELDS),
            (n_factors, "factors", MAX_FACTORS),
        ):
            if not 1 <= count <= maximum:
                raise self.create_error(f"it declares {count:,} {name}; expected 1 to {maximum:,}")

    def map_remaining_floats(self, count: int) -> Float32Array:
        """Memory-map the rest of the file, which must be exactly `count` floats."""
        offset = self.stream.tell()
        expected_size = offset + FLOAT_BYTES * count
        if expected_size != self.size:
            raise self.create_error(
                f"its header describes {expected_size:,} bytes, but it has {self.size:,}"
            )
        return np.memmap(self.stream, dtype="<f4", mode="r", offset=offset, shape=(count,))

    def build_model(
        self,
        encoder: ImportedEncoder,
        n_factors: int,
        copy_weights: Callable[[Parameters], None],
        family: Family = FFM,
        loss: Loss = LOGISTIC,
    ) -> Model:
        """Allocate zeroed parameters if they fit in memory, and fill them with `copy_weights`."""
        floats_per_feature = compute_row_stride(encoder.n_fields, n_factors) + 1
        required_bytes = FLOAT_BYTES * encoder.n_features * floats_per_feature
        available_bytes = get_available_memory()
        if required_bytes > available_bytes:
            raise self.create_error(
                f"its weights need {format_bytes(required_bytes)}, and "
                f"{format_bytes(available_bytes)} are available",
                remedy="Free some memory",
            )
        parameters = Parameters.create_zeros(encoder.n_features, encoder.n_fields, n_factors)
        copy_weights(parameters)
        if not parameters.is_finite():
            raise self.create_error(
                "some weights are not finite", remedy="Train it again with a lower learning rate"
            )
        training = {"imported_from": self.tool, "normalised_rows": encoder.normalise}
        source_path = self.path.absolute() if isinstance(self.path, Path) else None
        return Model(
            encoder, parameters, Target(loss.name), family.name, training, source_path=source_path
        )


@contextmanager
def open_imported_file(path: PathOrUrl, tool: ToolName) -> Iterator[ImportedFile]:
    """Open a model file of `tool`. An `OSError` inside the context becomes a `ModelFileError`."""
    path = parse_location(path)
    try:
        with open_local_file(path) as stream:
            file = ImportedFile(path, tool, stream, size=os.fstat(stream.fileno()).st_size)
            if b'"fieldwise"' in stream.read(SIGNATURE_BYTES):
                raise file.create_error(
                    "it is a fieldwise model already", remedy="Use it without importing"
                )
            stream.seek(0)
            yield file
    except OSError as error:
        failure = describe_failure(error, "Check the path")
        raise ModelFileError(f"Cannot read the model {path}: {failure}") from None


def copy_grouped_factors(grouped_factors: Float32Array, parameters: Parameters) -> None:
    """Copy factors of shape (features, fields, groups, SSE_LANES), dropping any padding lanes."""
    _, n_fields, n_groups, _ = grouped_factors.shape
    for group in range(n_groups):
        start = group * SSE_LANES
        destination = parameters.factors[:, :n_fields, start : start + SSE_LANES]
        destination[:] = grouped_factors[:, :, group, : destination.shape[2]]
