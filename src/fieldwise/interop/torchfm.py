"""Import the `state_dict` of torchfm's `FieldAwareFactorizationMachineModel`."""

import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fieldwise.arrays import Float32Array, Tensors
from fieldwise.data.encoding.imported_encoder import ImportedEncoder
from fieldwise.errors import quote_value, require_extra
from fieldwise.interop.imported_file import ImportedFile, open_imported_file
from fieldwise.locations.paths import Location, PathOrUrl
from fieldwise.model.model import Model
from fieldwise.model.parameters import Parameters

LINEAR_KEY = "linear.fc.weight"
BIAS_KEY = "linear.bias"
# The keys under which training scripts commonly nest a `state_dict`.
CONTAINER_KEYS = ("state_dict", "model_state_dict", "model")
# The prefixes that DataParallel, torch.compile and Lightning add to its keys.
WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.|model\.)+")
SAVE_REMEDY = "Save it with torch.save(model.state_dict(), path) in PyTorch 1.6 or later"


def import_torchfm(
    path: PathOrUrl, field_dims: Sequence[int] | None = None, columns: Sequence[str] | None = None
) -> Model:
    """Return a model that gives the checkpoint's probabilities. No pickled code is run.

    It scores libffm text with global ids. With `field_dims`, it also scores tables of per-field
    indices.

    Parameters
    ----------
    path : str or path
        The saved `state_dict` of torchfm's `FieldAwareFactorizationMachineModel`.
    field_dims : sequence of int, optional
        The number of ids in each field, which a `state_dict` lacks. By default, it is read from
        `path` with the suffix `.json`, if that file exists.
    columns : sequence of str, optional
        The names of a table's columns.

    Examples
    --------
    >>> import torch
    >>> from fieldwise.interop import import_torchfm
    >>> state = {"linear.bias": torch.zeros(1), "linear.fc.weight": torch.zeros(7, 1)}
    >>> state |= {f"ffm.embeddings.{field}.weight": torch.zeros(7, 8) for field in range(2)}
    >>> torch.save(state, "ffm.pt")
    >>> import_torchfm("ffm.pt", [3, 4], ["user", "item"]).predict_one({"user": 2, "item": 0})
    0.5
    """
    with open_imported_file(path, "torchfm") as file:
        arrays = _read_arrays(file)
        embeddings = _select_embeddings(file, arrays)
        _check_shapes(file, arrays, embeddings)
        n_ids, n_factors = embeddings[0].shape
        n_fields = len(embeddings)
        file.check_counts(n_ids, n_fields, n_factors)

        if field_dims is None:
            field_dims = _read_sidecar_field_dims(file.path)
        field_sizes = tuple(map(int, field_dims))
        column_names = tuple(columns or ())
        if field_sizes:
            _check_field_dims(file, field_sizes, n_fields, n_ids)
        if column_names:
            _check_columns(file, column_names, n_fields, has_field_dims=bool(field_sizes))

        def copy_weights(parameters: Parameters) -> None:
            parameters.bias = arrays[BIAS_KEY].item()
            parameters.linear[:] = arrays[LINEAR_KEY][:, 0]
            for f, embedding in enumerate(embeddings):
                parameters.factors[:, f] = embedding

        encoder = ImportedEncoder(
            "torchfm",
            n_ids,
            n_known_fields=n_fields,
            normalise=False,
            field_dims=field_sizes,
            columns=column_names,
        )
        return file.build_model(encoder, n_factors, copy_weights)


def _load_checkpoint(file: ImportedFile) -> Any:
    with require_extra("torch", "Importing from torchfm"):
        import torch

    try:
        with zipfile.ZipFile(file.stream) as archive:
            # torch.save does not compress, so a valid archive never unpacks to more than its size.
            unpacked_size = sum(member.file_size for member in archive.infolist())
            if unpacked_size > file.size or archive.testzip():
                raise zipfile.BadZipFile
        file.stream.seek(0)
        with warnings.catch_warnings(action="ignore"):
            return torch.load(file.stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        cause = "it contains pickled objects other than tensors, whose loading could run code"
        raise file.create_error(cause, SAVE_REMEDY) from None
    except Exception:  # zipfile and PyTorch raise many exception types on corrupt input.
        raise file.create_error("it is not a valid PyTorch archive", SAVE_REMEDY) from None


def _read_arrays(file: ImportedFile) -> Tensors:
    """Return the checkpoint's floating-point tensors as float32, without wrappers' prefixes."""
    state_dict = _load_checkpoint(file)
    import torch  # After `_load_checkpoint`, which reports a missing extra.

    for key in CONTAINER_KEYS:
        if isinstance(state_dict, dict) and isinstance(state_dict.get(key), dict):
            state_dict = state_dict[key]
    tensors = {
        WRAPPER_PREFIXES.sub("", str(key)): value
        for key, value in (state_dict.items() if isinstance(state_dict, dict) else ())
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
    # With strides of 0 or shared storage, a small file can declare tensors of any size.
    declared_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    if declared_bytes > file.size:
        raise file.create_error(
            f"its tensors declare {declared_bytes:,} bytes, but it has {file.size:,}", SAVE_REMEDY
        )
    for key, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_meta:
            raise file.create_error(f"the tensor {quote_value(key)} has no dense data", SAVE_REMEDY)
    return {key: tensor.detach().float().numpy() for key, tensor in tensors.items()}


def _select_embeddings(file: ImportedFile, arrays: Tensors) -> list[Float32Array]:
    """Return the embedding of each field. Raise unless `arrays` has exactly an FFM's keys."""
    remedy = "Give the state_dict of a FieldAwareFactorizationMachineModel"
    linear_keys = {LINEAR_KEY, BIAS_KEY}
    embedding_keys = [f"ffm.embeddings.{f}.weight" for f in range(len(arrays) - len(linear_keys))]
    if unexpected_keys := set(arrays) - {*linear_keys, *embedding_keys}:
        raise file.create_error(
            f"it has the unexpected key {quote_value(min(unexpected_keys))}", remedy
        )
    if not embedding_keys:
        raise file.create_error("it lacks the key 'ffm.embeddings.0.weight'", remedy)
    return [arrays[key] for key in embedding_keys]


def _check_shapes(file: ImportedFile, arrays: Tensors, embeddings: list[Float32Array]) -> None:
    shape = embeddings[0].shape
    for embedding in embeddings:
        if embedding.shape != shape:
            raise file.create_error(
                f"its embeddings differ in shape: {shape} and {embedding.shape}"
            )
    if len(shape) != 2:
        raise file.create_error(f"its embeddings have shape {shape}; expected two dimensions")
    if arrays[LINEAR_KEY].shape != (shape[0], 1):
        raise file.create_error(
            f"{LINEAR_KEY} has shape {arrays[LINEAR_KEY].shape}; expected {(shape[0], 1)}"
        )
    if arrays[BIAS_KEY].size != 1:
        raise file.create_error(f"{BIAS_KEY} has {arrays[BIAS_KEY].size} elements; expected 1")


def _read_sidecar_field_dims(checkpoint_path: Location) -> list[int]:
    """Return the `field_dims` in the JSON file next to the checkpoint, or [] if that fails."""
    with suppress(OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        sidecar = json.loads(checkpoint_path.with_suffix(".json").read_bytes())
        return list(map(int, sidecar["field_dims"]))
    return []


def _check_field_dims(
    file: ImportedFile, field_dims: tuple[int, ...], n_fields: int, n_ids: int
) -> None:
    remedy = "Pass the `field_dims` that it was built with"
    if (len(field_dims), sum(field_dims)) != (n_fields, n_ids):
        raise file.create_error(
            f"it has {n_fields} fields of {n_ids:,} ids in total, but `field_dims` is "
            f"{quote_value(field_dims)}",
            remedy,
        )
    if min(field_dims) < 1:
        raise file.create_error(
            f"`field_dims` contains {min(field_dims)}; expected positive sizes", remedy
        )


def _check_columns(
    file: ImportedFile, columns: tuple[str, ...], n_fields: int, has_field_dims: bool
) -> None:
    if not has_field_dims:
        raise file.create_error(
            "`columns` is set, but `field_dims` is not", remedy="Pass `field_dims` with `columns`"
        )
    if not len(set(columns)) == len(columns) == n_fields:
        raise file.create_error(
            f"`columns` is {quote_value(columns)}", remedy=f"Give {n_fields} different names"
        )
