"""The validated input of the modules and operators, and indexing helpers for it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class FeatureBatch(NamedTuple):
    """Rows of in-range features. Padding is a feature with the value 0."""

    features: Tensor  # (batch, columns)
    values: Tensor | None  # (batch, columns). None if each field has one column, of value 1.
    widths: list[int]  # The number of columns of each field.


def compute_column_fields(widths: Sequence[int], device: torch.device) -> Tensor:
    """Return the field of each column, given that field f has `widths[f]` columns."""
    fields = [f for f, width in enumerate(widths) for _ in range(width)]
    return torch.tensor(fields, dtype=torch.int64, device=device)


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether a transform of `torch.func`, such as `grad` or `vmap`, wraps one of `tensors`."""
    return not torch.compiler.is_compiling() and any(
        tensor is not None and torch.func.debug_unwrap(tensor, recurse=False) is not tensor
        for tensor in tensors
    )


def gather_table_rows(table: Tensor, features: Tensor, sparse: bool) -> Tensor:
    """Return `table[features]`. With `sparse`, the gradient of `table` is a sparse tensor."""
    if sparse:
        return nn.functional.embedding(features, table, sparse=True)
    # The backward pass of `index_select` is faster than that of `embedding`.
    return table.index_select(0, features.flatten()).view(*features.shape, table.shape[1])
