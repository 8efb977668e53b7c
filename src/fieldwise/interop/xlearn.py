"""Import xLearn's binary FFM, FM and linear models.

The header is followed by the linear weights, the bias and the factors. Each weight has `n_slots`
floats (xLearn's `aux_size`): the weight itself, and then the optimizer's state.
"""

from collections.abc import Mapping

from fieldwise.data.encoding.imported_encoder import ImportedEncoder
from fieldwise.interop.imported_file import (
    SSE_LANES,
    ImportedFile,
    copy_grouped_factors,
    open_imported_file,
)
from fieldwise.kernels.base.layout import pad_factor_count
from fieldwise.locations.paths import PathOrUrl
from fieldwise.losses import LOGISTIC, SQUARED, Loss
from fieldwise.model.family import FFM, FM, LINEAR, Family
from fieldwise.model.model import Model
from fieldwise.model.parameters import Parameters

FAMILIES_BY_XLEARN_NAME: Mapping[bytes, Family] = {b"linear": LINEAR, b"fm": FM, b"ffm": FFM}
LOSSES_BY_XLEARN_NAME: Mapping[bytes, Loss] = {b"cross-entropy": LOGISTIC, b"squared": SQUARED}
MAX_NAME_BYTES = 32  # Longer than any of those names. It bounds the read if a length is corrupt.
FTRL_SLOTS = 3  # The maximum among xLearn's optimizers.


def import_xlearn(path: PathOrUrl, normalise: bool = True) -> Model:
    """Return a model that scores as xLearn does, followed by a sigmoid if it is a classifier.

    Parameters
    ----------
    path : str or path
        xLearn's binary FFM, FM or linear model.
    normalise : bool, default True
        False if it was trained with `--no-norm`, which the file does not record.

    Examples
    --------
    A linear regressor with the weight 2 and the bias 1 stands in for a model here.

    >>> import struct
    >>> from pathlib import Path
    >>> from fieldwise.interop import import_xlearn
    >>> names = struct.pack("<Q6sQ7s", 6, b"linear", 7, b"squared")
    >>> _ = Path("model.out").write_bytes(names + struct.pack("<5I2f", 1, 0, 0, 1, 1, 2, 1))
    >>> import_xlearn("model.out").predict_one({0: 3})
    7.0
    """
    with open_imported_file(path, "xlearn") as file:
        family, loss = _read_family_and_loss(file)
        n_ids, declared_fields, declared_factors, n_slots = file.read_struct("4I")
        is_field_aware = family.has_factors and family.keeps_fields
        n_fields = declared_fields if is_field_aware else 1
        file.check_counts(n_ids, n_fields, declared_factors if family.has_factors else 1)
        padded_factors = pad_factor_count(declared_factors) if family.has_factors else 0

        linear_size = n_ids * n_slots
        factor_size = n_ids * n_fields * padded_factors * n_slots
        expected_sizes = (linear_size, factor_size) if family.has_factors else (linear_size,)
        declared_sizes = file.read_struct(f"{len(expected_sizes)}I")
        if not 1 <= n_slots <= FTRL_SLOTS:
            raise file.create_error(
                f"it declares {n_slots:,} floats for each weight; expected 1 to {FTRL_SLOTS}"
            )
        if declared_sizes != expected_sizes:
            raise file.create_error(
                f"it declares the array sizes {list(declared_sizes)}, but the rest of its header "
                f"implies {list(expected_sizes)}"
            )
        floats = file.map_remaining_floats(linear_size + n_slots + factor_size)

        def copy_weights(parameters: Parameters) -> None:
            parameters.linear[:n_ids] = floats[:linear_size:n_slots]
            parameters.bias = float(floats[linear_size])
            factor_floats = floats[linear_size + n_slots :]
            if is_field_aware:
                groups = factor_floats.reshape(n_ids, n_fields, -1, n_slots, SSE_LANES)
                copy_grouped_factors(groups[:, :, :, 0], parameters)
            elif family.has_factors:
                vectors = factor_floats.reshape(n_ids, n_slots, padded_factors)[:, 0]
                # With `has_separate_factor_features`, only the last `n_ids` features have vectors.
                parameters.factors[-n_ids:, 0] = vectors[:, : parameters.n_factors]

        encoder = ImportedEncoder(
            "xlearn",
            n_ids,
            n_known_fields=n_fields if is_field_aware else 0,
            normalise=bool(normalise) and family.has_factors,
        )
        # FTRL also trains the lanes that pad a vector to a multiple of 4, and xLearn scores them.
        is_ftrl = n_slots == FTRL_SLOTS
        n_factors = padded_factors if is_ftrl else min(declared_factors, padded_factors)
        return file.build_model(encoder, n_factors, copy_weights, family, loss)


def _read_family_and_loss(file: ImportedFile) -> tuple[Family, Loss]:
    family_name = _read_name(file)
    loss_name = _read_name(file)
    if family_name not in FAMILIES_BY_XLEARN_NAME:
        raise file.create_error(f"its model type is {family_name!r}; expected linear, fm or ffm")
    if loss_name not in LOSSES_BY_XLEARN_NAME:
        raise file.create_error(f"its loss is {loss_name!r}; expected cross-entropy or squared")
    return FAMILIES_BY_XLEARN_NAME[family_name], LOSSES_BY_XLEARN_NAME[loss_name]


def _read_name(file: ImportedFile) -> bytes:
    """Read a string that is prefixed by its length, a little-endian uint64."""
    (length_bytes,) = file.read_struct("8s")
    if length_bytes.startswith(b"bias:"):
        raise file.create_error(
            "it is a text model, which omits the loss", remedy="Give the binary model"
        )
    return file.stream.read(min(int.from_bytes(length_bytes, "little"), MAX_NAME_BYTES))
