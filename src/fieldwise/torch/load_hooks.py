"""The hooks of `load_state_dict`: convert torchfm's checkpoints, and refuse mismatched ones."""

from typing import Any, cast

import torch
from torch import Tensor

from fieldwise.errors import FieldwiseError


def _check_saved_argument(state_dict: dict[str, Any], key: str, name: str, value: Any) -> None:
    """Refuse a checkpoint whose `key` shows another value of the constructor's argument `name`.

    The shapes of the weights cannot show it. Checkpoints of torchfm and of 0.1.0 have no such key.
    """
    saved = state_dict.setdefault(key, torch.tensor(value, device="cpu"))
    if not saved.is_meta and saved.tolist() != value:
        raise FieldwiseError(
            f"The checkpoint has {name}={saved.tolist()}, and this module has {name}={value}. "
            f"Build the module with the checkpoint's {name}."
        )


def check_saved_field_dims(module: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    _check_saved_argument(state_dict, f"{prefix}field_sizes", "field_dims", list(module.field_dims))


def reset_loaded_buffers(module: Any, incompatible_keys: Any) -> None:
    module.reset_buffers()


def check_saved_embed_dim(module: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    key = f"{prefix}factor_count"
    table = state_dict.get(f"{prefix}lines.weight")
    # Without the key, a larger `embed_dim` still shows, as factors where the padding should be.
    is_unidentified = (
        key not in state_dict and table is not None and table.shape == module.table.shape
    )
    if is_unidentified and module.layout.has_padding_values(cast(Tensor, table)):
        raise FieldwiseError(
            f"The checkpoint has more factors than this module's embed_dim={module.embed_dim}. "
            "Build the module with the checkpoint's embed_dim."
        )
    _check_saved_argument(state_dict, key, "embed_dim", module.embed_dim)


def merge_torchfm_embeddings(module: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """If `state_dict` has torchfm's embeddings, one for each field, replace them with one table."""
    embedding_keys = [key for key in state_dict if key.startswith(f"{prefix}embeddings.")]
    if not embedding_keys:
        return
    embeddings = {key: state_dict.pop(key) for key in embedding_keys}
    shapes = {embedding.shape for embedding in embeddings.values()}
    expected_keys = [f"{prefix}embeddings.{f}.weight" for f in range(module.num_fields)]
    expected_shape = module.n_features, module.embed_dim
    if set(embeddings) != set(expected_keys) or shapes != {expected_shape}:
        raise FieldwiseError(
            f"The checkpoint has {len(embeddings)} tables of shape {tuple(min(shapes))}, and this "
            f"module needs {len(expected_keys)} of shape {expected_shape}. Build it with the "
            "field_dims and embed_dim that the checkpoint was trained with."
        )
    table = embeddings[expected_keys[0]].new_zeros(module.table.shape)
    factors = module.layout.get_factor_view(table)
    for f, key in enumerate(expected_keys):
        factors[:, f] = embeddings[key].detach()
    state_dict[f"{prefix}lines.weight"] = table
