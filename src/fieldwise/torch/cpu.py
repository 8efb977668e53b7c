"""The fused pair term on the CPU. The Numba kernels run on the tensors' memory, with no copy."""

import numpy as np
import torch
from torch import Tensor

from fieldwise.arrays import BoolArray, compute_offsets
from fieldwise.data.encoding.rows import Rows
from fieldwise.errors import FieldwiseError
from fieldwise.kernels.base.layout import allocate_aligned_zeros
from fieldwise.kernels.scoring.gradient import add_gradient
from fieldwise.kernels.scoring.pooling import TableView
from fieldwise.model.parameters import Parameters, get_table_layout
from fieldwise.torch.feature_batch import FeatureBatch, compute_column_fields
from fieldwise.torch.table_layout import TableLayout


def compute_pair_sum(table: Tensor, layout: TableLayout, batch: FeatureBatch) -> Tensor:
    """Implement `ops.pair_sum_op`."""
    table, batch = _exclude_padding_values(table, layout, batch)
    parameters = Parameters(
        bias=0.0,
        linear=np.zeros(len(table), np.float32),
        table=table.numpy(),
        n_fields=layout.n_fields,
        n_factors=layout.n_factors,
    )
    rows, _ = _convert_to_rows(batch)
    return torch.from_numpy(parameters.score(rows, torch.get_num_threads())).float()


def compute_pair_gradient(
    table: Tensor,
    layout: TableLayout,
    batch: FeatureBatch,
    score_gradients: Tensor,
    slots: Tensor,
    n_slots: int,
) -> Tensor:
    """Implement `ops.pair_gradient_op`."""
    table, batch = _exclude_padding_values(table, layout, batch)
    rows, entry_selector = _convert_to_rows(batch)
    rows.check_bounds(layout.n_fields, len(table))
    entry_slots = np.require(slots.numpy().reshape(-1)[entry_selector], np.int64, "C")
    # As an unsigned integer, a negative slot exceeds any `n_slots`.
    if len(entry_slots) and entry_slots.view(np.uint64).max() >= n_slots:
        raise FieldwiseError(
            f"slots range from {entry_slots.min()} to {entry_slots.max()}. "
            f"Give non-negative slots below {n_slots}."
        )
    padded_factors, tiles, partition = get_table_layout(layout.n_fields, layout.n_factors)
    table_view = TableView(table.numpy(), layout.n_fields, padded_factors, partition)
    table_gradient = allocate_aligned_zeros(n_slots, layout.stride)
    add_gradient(
        rows.arrays,
        score_gradients.detach().numpy(),
        table_view,
        tiles,
        entry_slots,
        table_gradient,
    )
    return torch.from_numpy(table_gradient)


def _convert_to_rows(batch: FeatureBatch) -> tuple[Rows, BoolArray | slice]:
    """Return the entries with nonzero values, and their selector in the flattened batch."""
    features = batch.features.numpy()
    if batch.values is None:
        return Rows.from_dense(features), slice(None)
    values = batch.values.detach().numpy()
    is_nonzero = values != 0
    column_fields = compute_column_fields(batch.widths, batch.features.device)
    fields = column_fields.expand(is_nonzero.shape).numpy()
    rows = Rows.from_sparse(
        n_fields=len(batch.widths),
        offsets=compute_offsets(is_nonzero.sum(axis=1)),
        fields=fields[is_nonzero],
        features=features[is_nonzero],
        values=values[is_nonzero],
    )
    return rows, is_nonzero.reshape(-1)


def _exclude_padding_values(
    table: Tensor, layout: TableLayout, batch: FeatureBatch
) -> tuple[Tensor, FeatureBatch]:
    """If an initializer filled the whole table, copy the batch's table rows, with zero padding.

    The kernels read the padding, and training leaves it as it is. So the first and last table rows
    show whether it is zero.
    """
    table = table.detach()
    if not layout.has_padding_values(table[:: max(len(table) - 1, 1)]):
        return table, batch
    features, indices = batch.features.unique(return_inverse=True)
    table_rows = table.new_zeros(len(features), layout.stride)
    layout.get_factor_view(table_rows).copy_(layout.get_factor_view(table[features]))
    return table_rows, batch._replace(features=indices)
