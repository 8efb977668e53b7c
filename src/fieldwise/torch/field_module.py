"""The base class of the layers. It validates per-field ids and converts them to features."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fieldwise.errors import DataError, FieldwiseError
from fieldwise.limits import MAX_FEATURES, MAX_FIELDS
from fieldwise.torch import load_hooks
from fieldwise.torch.feature_batch import FeatureBatch, compute_column_fields, is_transformed

Pooling = Literal["sum", "mean"]
Widths = Sequence[int] | None  # The number of columns of each field. None means one each.
PADDING_ID = -1  # Fills the unused columns of a multi-valued field.
ID_DTYPES = (torch.int64, torch.int32, torch.int16)


def validate_count(name: str, value: object, maximum: int) -> int:
    """Return `value` as an int, or raise `FieldwiseError` unless it is from 1 to `maximum`."""
    if not isinstance(value, Integral) or not 1 <= int(value) <= maximum:
        raise FieldwiseError(f"{name} is {value!r}. Give an integer from 1 to {maximum:,}.")
    return int(value)


def _validate_ids(x: Tensor, field_sizes: Tensor, min_id: int) -> Tensor:
    """Return an int64 copy of `x`. Each id must be from `min_id` up to its field's size."""
    is_invalid = (x < min_id) | (x >= field_sizes)
    if is_invalid.any():
        row, column = is_invalid.nonzero()[0].tolist()
        raise DataError(
            f"x[{row}, {column}] is {int(x[row, column])}, but that field has the ids 0 to "
            f"{int(field_sizes[column]) - 1}. Number each field's ids from 0, or raise its "
            "field_dims."
        )
    return x.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


# As an operator, the check can also raise its error inside a compiled graph, and under `vmap`.
validate_ids_op = torch.library.custom_op("fieldwise::checked_ids", _validate_ids, mutates_args=())


@validate_ids_op.register_fake
def _create_fake_ids(x: Tensor, field_sizes: Tensor, min_id: int) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.int64)


@validate_ids_op.register_vmap
def _validate_mapped_ids(
    info: Any, in_dims: tuple[int | None, ...], x: Tensor, field_sizes: Tensor, min_id: int
) -> tuple[Tensor, int | None]:
    x_dim, sizes_dim, _ = in_dims
    if sizes_dim is not None:  # The stacked buffers of several modules.
        field_sizes = field_sizes.amin(sizes_dim)
    if x_dim is None:
        return validate_ids_op(x, field_sizes, min_id), None
    x = x.movedim(x_dim, 0)
    return validate_ids_op(x.flatten(0, 1), field_sizes, min_id).view(x.shape), 0


class FieldModule(nn.Module):
    """A module whose input is a batch of ids that start at 0 in every field.

    A subclass creates its weights, and then calls `reset_buffers`.
    """

    # Buffers of shape (num_fields,), which `reset_buffers` derives from the arguments.
    field_sizes: Tensor  # The only one in `state_dict`, where it identifies the fields.
    offsets: Tensor  # The first feature of each field.
    is_mean_pooled: Tensor

    def __init__(self, field_dims: Sequence[int], pooling: Pooling | Sequence[Pooling]) -> None:
        super().__init__()
        sizes = field_dims.tolist() if hasattr(field_dims, "tolist") else field_dims
        if not isinstance(sizes, Sequence):
            raise FieldwiseError(f"field_dims is {sizes!r}. Give a list of each field's size.")
        self.num_fields = validate_count("The number of field_dims", len(sizes), MAX_FIELDS)
        self.field_dims = tuple(
            validate_count(f"field_dims[{f}]", size, MAX_FEATURES) for f, size in enumerate(sizes)
        )
        self.n_features = validate_count("The sum of field_dims", sum(sizes), MAX_FEATURES)
        self.pooling = (pooling,) * self.num_fields if isinstance(pooling, str) else tuple(pooling)
        if len(self.pooling) != self.num_fields:
            raise FieldwiseError(
                f"pooling has length {len(self.pooling)}; expected {self.num_fields}. "
                "Give 'sum', 'mean', or one of them for each field."
            )
        if not set(self.pooling) <= {"sum", "mean"}:
            raise FieldwiseError(
                f"pooling is {pooling!r}. Give 'sum', 'mean', or one of them for each field."
            )
        self.register_load_state_dict_pre_hook(load_hooks.check_saved_field_dims)
        self.register_load_state_dict_post_hook(load_hooks.reset_loaded_buffers)

    def reset_buffers(self) -> None:
        """Create the buffers on the device of the weights. `to_empty` leaves them uninitialized."""
        device = next(self.parameters()).device
        field_sizes = torch.tensor(self.field_dims, device=device)
        is_mean_pooled = torch.tensor([mode == "mean" for mode in self.pooling], device=device)
        self.register_buffer("field_sizes", field_sizes)
        self.register_buffer("offsets", field_sizes.cumsum(0) - field_sizes, persistent=False)
        self.register_buffer("is_mean_pooled", is_mean_pooled, persistent=False)

    def prepare_batch(self, x: Tensor, values: Tensor | None, widths: Widths) -> FeatureBatch:
        """Validate the input, convert ids to features, and fold padding and means into `values`."""
        column_counts = [1] * self.num_fields if widths is None else list(widths)
        self._check_input(x, values, column_counts)
        is_traced = torch.compiler.is_compiling() or is_transformed(x, self.field_sizes)
        validate_ids = validate_ids_op if is_traced else _validate_ids
        if widths is None:
            features = validate_ids(x, self.field_sizes, min_id=0) + self.offsets
            return FeatureBatch(features, values, column_counts)

        fields = compute_column_fields(column_counts, x.device)
        ids = validate_ids(x, self.field_sizes[fields], min_id=PADDING_ID)
        is_present = ids != PADDING_ID
        features = torch.where(is_present, ids + self.offsets[fields], 0)
        # Padding repeats a feature of its row, so that it adds no table row to a sparse gradient.
        features = torch.where(is_present, features, features.amax(1, keepdim=True))
        values = is_present.float() if values is None else torch.where(is_present, values, 0)
        if "mean" in self.pooling:
            zeros = ids.new_zeros(len(ids), self.num_fields)
            id_counts = zeros.index_add(1, fields, is_present.long())
            divisors = torch.where(self.is_mean_pooled, id_counts.clamp(min=1), 1)
            values = values / divisors[:, fields]
        return FeatureBatch(features, values, column_counts)

    def _check_input(self, x: Tensor, values: Tensor | None, widths: list[int]) -> None:
        if len(widths) != self.num_fields:
            raise DataError(
                f"widths is {widths}. Give one width for each of the {self.num_fields} fields."
            )
        if not all(type(width) is int and width > 0 for width in widths):
            raise DataError(f"widths is {widths}. Give a positive int for each field.")
        if not isinstance(x, Tensor) or x.dtype not in ID_DTYPES:
            type_name = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise DataError(f"x is {type_name}; expected integer ids. Give a long tensor.")
        if x.dim() != 2 or x.shape[1] != sum(widths):
            raise DataError(
                f"x has shape {tuple(x.shape)}, not (batch, {sum(widths)}). Give one column for "
                "each field, or pass each field's number of columns as `widths`."
            )
        if values is not None and not isinstance(values, Tensor):
            raise DataError(
                f"values is {type(values).__name__}. Give a tensor of shape {tuple(x.shape)}."
            )
        if values is not None and values.shape != x.shape:
            raise DataError(
                f"values has shape {tuple(values.shape)}, which differs from that of x. "
                f"Give a tensor of shape {tuple(x.shape)}."
            )
        for tensor in x, values:
            if tensor is not None and tensor.device != self.offsets.device:
                raise DataError(
                    f"The input is on {tensor.device} and the module on {self.offsets.device}. "
                    "Move one of them with .to()."
                )
