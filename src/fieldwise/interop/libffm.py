"""Import the binary model that libffm's `ffm-train` writes.

The header has the numbers of features, fields and factors, and a normalization flag. The factors
follow, interleaved with their AdaGrad accumulators. A build with SSE alternates four factors and
four accumulators, and pads each vector to a multiple of 4. A build without alternates one of each.
"""

from functools import partial

from fieldwise.arrays import Float32Array
from fieldwise.data.encoding.imported_encoder import ImportedEncoder
from fieldwise.interop.imported_file import (
    FLOAT_BYTES,
    SSE_LANES,
    ImportedFile,
    copy_grouped_factors,
    open_imported_file,
)
from fieldwise.kernels.base.layout import pad_factor_count
from fieldwise.locations.paths import PathOrUrl
from fieldwise.model.model import Model
from fieldwise.model.parameters import Parameters

HEADER_FORMAT = "iiiB"
HEADER_BYTES = 13  # The size of HEADER_FORMAT.
MAX_TEXT_COUNT_BYTES = 20  # Enough for the feature count on the first line of a text model.
FLOATS_PER_FACTOR = 2  # The factor and its accumulator.
INITIAL_ACCUMULATOR = 1  # libffm starts each accumulator at this value, and only adds to it.
LAYOUT_SAMPLE_FLOATS = 1 << 19  # Bounds the part of the file that is read to detect the layout.


def import_libffm(path: PathOrUrl) -> Model:
    """Return a model that scores libffm text as `ffm-predict` does.

    Parameters
    ----------
    path : str or path
        The binary model of `ffm-train`.

    Examples
    --------
    A file with 2 features, 2 fields, 4 factors and zero weights stands in for a model here.

    >>> import struct
    >>> from pathlib import Path
    >>> from fieldwise.interop import import_libffm
    >>> _ = Path("train.model").write_bytes(
    ...     struct.pack("<3i?", 2, 2, 4, True) + struct.pack("<8f", 0, 0, 0, 0, 1, 1, 1, 1) * 4
    ... )
    >>> import_libffm("train.model").predict_one({0: 0, 1: 1})
    0.5
    """
    with open_imported_file(path, "libffm") as file:
        _reject_text_model(file)
        n_ids, n_fields, n_factors, normalization_flag = file.read_struct(HEADER_FORMAT)
        file.check_counts(n_ids, n_fields, n_factors)
        if normalization_flag > 1:
            raise file.create_error(
                f"its normalization flag is {normalization_flag}; expected 0 or 1"
            )
        n_vectors = n_ids * n_fields
        unpadded_size = HEADER_BYTES + FLOAT_BYTES * FLOATS_PER_FACTOR * n_vectors * n_factors
        padded_factors = n_factors if file.size == unpadded_size else pad_factor_count(n_factors)
        floats = file.map_remaining_floats(FLOATS_PER_FACTOR * n_vectors * padded_factors)
        encoder = ImportedEncoder("libffm", n_ids, n_fields, normalise=bool(normalization_flag))

        # If `n_factors` is a multiple of 4, both layouts have the same size, and only the positions
        # of the accumulators distinguish them.
        if padded_factors % SSE_LANES == 0 and _has_valid_accumulators(floats, SSE_LANES):
            groups = floats.reshape(n_ids, n_fields, -1, FLOATS_PER_FACTOR, SSE_LANES)
            copy_weights = partial(copy_grouped_factors, groups[:, :, :, 0])
        elif padded_factors == n_factors and _has_valid_accumulators(floats, group_size=1):
            pairs = floats.reshape(n_ids, n_fields, n_factors, FLOATS_PER_FACTOR)
            copy_weights = partial(_copy_factors, pairs[..., 0])
        else:
            raise file.create_error("its AdaGrad accumulators match neither of libffm's layouts")
        return file.build_model(encoder, n_factors, copy_weights)


def _reject_text_model(file: ImportedFile) -> None:
    """Raise if the file starts with a line such as "n 36". Otherwise, rewind it."""
    if file.read_struct("2s") == (b"n ",):
        feature_count, _, _ = file.stream.read(MAX_TEXT_COUNT_BYTES).partition(b"\n")
        if feature_count.isdigit():
            raise file.create_error("it is a text model", remedy="Give a binary model")
    file.stream.seek(0)


def _has_valid_accumulators(floats: Float32Array, group_size: int) -> bool:
    """Return whether every second group of `group_size` floats can consist of accumulators."""
    groups = floats[:LAYOUT_SAMPLE_FLOATS].reshape(-1, FLOATS_PER_FACTOR, group_size)
    return not (groups[:, 1] < INITIAL_ACCUMULATOR).any()


def _copy_factors(factors: Float32Array, parameters: Parameters) -> None:
    parameters.factors[:] = factors
