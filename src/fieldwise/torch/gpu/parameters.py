"""`Parameters` whose arrays are on a device, and which score rows there."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.model.parameters import Parameters
from fieldwise.torch.gpu.examples import iter_validation_windows
from fieldwise.torch.gpu.memory import DeviceArray, upload_array, use_device
from fieldwise.torch.gpu.rows import DeviceRows
from fieldwise.torch.table_layout import TableLayout


class DeviceParameters(Parameters):
    """They exist only during training: a `Snapshot` of them restores plain `Parameters`."""

    linear: Any  # Both are a `DeviceArray`.
    table: Any

    def __init__(self, host: Parameters, linear: Tensor) -> None:
        """Upload the factors of `host` to the device of `linear`, which has the linear weights."""
        self.bias = host.bias
        self.n_fields = host.n_fields
        self.n_factors = host.n_factors
        self.layout = TableLayout.create_padded(host.n_fields, host.n_factors)
        self.linear = DeviceArray(linear)
        self.table = DeviceArray(upload_array(host.table, linear.device))
        self._device = linear.device

    @property
    def factors(self) -> Any:
        return DeviceArray(self.layout.get_factor_view(self.table.tensor))

    def is_finite(self) -> bool:
        """A sum is finite only if all its terms are, and needs no temporary mask."""
        total = self.linear.tensor.sum() + self.table.tensor.sum()
        return math.isfinite(self.bias) and bool(torch.isfinite(total))

    def take(self, features: Int64Array) -> Parameters:
        linear, table = self.linear[features], np.ascontiguousarray(self.table[features])
        return Parameters(self.bias, linear, table, self.n_fields, self.n_factors)

    def score_unchecked(self, rows: Rows, threads: int = 1) -> Float64Array:
        with use_device(self._device):
            return self._score_device_rows(DeviceRows.upload(rows, self._device))

    def iter_scored_windows(
        self, examples: ExampleStore, threads: int = 1
    ) -> Iterator[tuple[Examples, Float64Array]]:
        with use_device(self._device):
            for window in iter_validation_windows(examples, self._device):
                yield window, self._score_device_rows(window.rows)

    def _score_device_rows(self, rows: DeviceRows) -> Float64Array:
        scores = rows.compute_scores(self.table.tensor, self.layout, self.linear.tensor)
        return scores.numpy(force=True) + np.float64(self.bias)
