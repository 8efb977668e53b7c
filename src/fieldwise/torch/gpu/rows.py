"""Encoded rows on a device, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from fieldwise.data.encoding.rows import Rows
from fieldwise.torch.gpu import pair_kernels
from fieldwise.torch.gpu.memory import upload_array
from fieldwise.torch.gpu.tiling import choose_tiling, get_launch_options
from fieldwise.torch.table_layout import TableLayout


@dataclass(frozen=True, slots=True, eq=False)
class DeviceRows:
    """Flat entries, sorted by row-field. `pair_kernels` describes the arrays."""

    row_count: int
    features: Tensor
    values: Tensor | None = None
    offsets: Tensor | None = None

    @classmethod
    def upload(cls, rows: Rows, device: torch.device) -> "DeviceRows":
        offsets, fields, features, values = rows.arrays
        device_features = upload_array(features, device)
        if rows.is_dense:
            return cls(len(rows), device_features)
        row_lengths = upload_array(np.diff(offsets), device)
        entry_rows = torch.repeat_interleave(row_lengths, output_size=len(features))
        row_fields = entry_rows * rows.n_fields + upload_array(fields, device)
        row_fields, order = row_fields.sort(stable=True)
        all_row_fields = torch.arange(len(rows) * rows.n_fields + 1, device=device)
        return cls(
            len(rows),
            device_features[order],
            values=upload_array(values, device)[order],
            offsets=torch.searchsorted(row_fields, all_row_fields),
        )

    @classmethod
    def concat(cls, chunks: Sequence["DeviceRows"]) -> "DeviceRows":
        row_count = sum(chunk.row_count for chunk in chunks)
        features = torch.cat([chunk.features for chunk in chunks])
        if all(chunk.offsets is None for chunk in chunks):
            return cls(row_count, features)
        lengths = [torch.zeros(1, dtype=torch.int64, device=features.device)]
        values = []
        for chunk in chunks:
            if chunk.offsets is None or chunk.values is None:
                lengths.append(torch.ones_like(chunk.features, dtype=torch.int64))
                values.append(torch.ones_like(chunk.features, dtype=torch.float32))
            else:
                lengths.append(chunk.offsets.diff())
                values.append(chunk.values)
        return cls(row_count, features, torch.cat(values), torch.cat(lengths).cumsum_(0))

    def compute_scores(
        self, table: Tensor, layout: TableLayout, linear: Tensor | None = None
    ) -> Tensor:
        """Return the scores without the bias, and without the linear term if `linear` is None."""
        scores = table.new_empty(self.row_count)
        tiling = choose_tiling(layout)
        pair_kernels.score_rows[(cdiv(self.row_count, tiling.block_rows),)](
            table=table,
            linear=linear,
            features=self.features,
            values=self.values,
            offsets=self.offsets,
            scores=scores,
            row_count=self.row_count,
            LINEAR_STRIDE=1 if linear is None else linear.stride(0),
            BLOCK_FIELDS=tiling.block_fields,
            **get_launch_options(layout),
        )
        return scores
