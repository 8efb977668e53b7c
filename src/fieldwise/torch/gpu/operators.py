"""The fused pair term of the modules on a GPU. It needs a padded `TableLayout`."""

import torch
from torch import Tensor
from triton import cdiv

from fieldwise.torch.feature_batch import FeatureBatch
from fieldwise.torch.gpu import pair_kernels
from fieldwise.torch.gpu.rows import DeviceRows
from fieldwise.torch.gpu.tiling import choose_tiling, get_launch_options
from fieldwise.torch.table_layout import TableLayout


def compute_pair_sum(table: Tensor, layout: TableLayout, batch: FeatureBatch) -> Tensor:
    """Implement `ops.pair_sum_op`."""
    with torch.cuda.device_of(table):
        return _convert_to_device_rows(batch, len(table)).compute_scores(table, layout)


def compute_pair_gradient(
    table: Tensor,
    layout: TableLayout,
    batch: FeatureBatch,
    score_gradients: Tensor,
    slots: Tensor,
    n_slots: int,
) -> Tensor:
    """Implement `ops.pair_gradient_op`."""
    table_gradient = table.new_zeros(n_slots, layout.stride)
    if not table_gradient.numel():
        return table_gradient
    rows = _convert_to_device_rows(batch, len(table))
    tiling = choose_tiling(layout)
    grid = cdiv(rows.row_count, tiling.block_rows), cdiv(tiling.unit_count, tiling.block_units)
    with torch.cuda.device_of(table):
        pair_kernels.add_gradient[grid](
            table=table,
            features=rows.features,
            values=rows.values,
            offsets=rows.offsets,
            slots=slots.clamp(0, n_slots - 1).contiguous(),
            score_gradients=score_gradients,
            table_gradient=table_gradient,
            row_count=rows.row_count,
            **get_launch_options(layout),
        )
    return table_gradient


def _convert_to_device_rows(batch: FeatureBatch, n_features: int) -> DeviceRows:
    # The modules have validated the ids. The clamp only keeps a direct call of an operator inside
    # the table: a second validation would synchronize the host with the device again.
    features = batch.features.clamp(0, n_features - 1)
    if batch.values is None:
        return DeviceRows(len(features), features)
    lengths = torch.tensor(batch.widths, device=features.device).repeat(len(features))
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return DeviceRows(len(features), features, batch.values, offsets)
