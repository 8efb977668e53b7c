"""The SGD backend for a GPU. `step_kernel` describes the step.

The rows, their order, the weights and their average stay on the device. A round costs one launch
for its steps and one for each bucket, and the host reads only sums and the bins of numbers.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from fieldwise.arrays import Int64Array, Tensors
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.errors import DeviceMemoryError
from fieldwise.kernels.solvers.shrinkage import SmoothingInputs, smooth_gathered_rows
from fieldwise.kernels.solvers.workspace import LINEAR_COLUMNS, WEIGHT, StepInputs
from fieldwise.torch.gpu import examples, shrinkage_kernel, step_kernel
from fieldwise.torch.gpu.memory import (
    MEMORY_REMEDY,
    DeviceArray,
    get_free_bytes,
    upload_array,
    use_device,
)
from fieldwise.torch.gpu.parameters import DeviceParameters
from fieldwise.torch.gpu.rows import DeviceRows
from fieldwise.torch.gpu.tiling import choose_tiling, get_launch_options
from fieldwise.training.base.backend import SharedWeights, ShrinkageInputs, ShrinkageResult

# The rows in flight grow with the square root of the rows so far, as AdaGrad's steps decay with it.
ROWS_IN_FLIGHT_MULTIPLIER = 4
MIN_ROWS_IN_FLIGHT = 16
MAX_ROWS_IN_FLIGHT = 1024  # A few for each multiprocessor. More would need more damping.
MIN_LAUNCH_ROWS = 256  # Until that maximum, a launch has this many rows, or as many as all before.
MAX_LAUNCH_UNITS = 1 << 32  # About a tenth of a second, so that Ctrl-C is handled promptly.
# Steps that are stale by d rows converge if they sum to less than about 2 / d of a Newton step.
DAMPING = 0.5
CURVATURE_ROWS = 1 << 16  # The curvature sums decay to this many rows, to follow the model.
UNDIVIDED_ROW_FACTORS = 32  # A table row with up to this many factors keeps its full curvature.
# At 39 fields and 4 factors, the full curvature raised the loss by 0.15%; a fifth of it did not.
MAX_CURVATURE_DIVISOR = 5.0
SHRINKAGE_BLOCK_SIZE = 32  # Both the features and the columns of a block of `shrinkage_kernel`.
RESERVED_BYTES = 512 << 20  # For a window of rows, and the temporary tensors that sort it.


def compute_curvature_divisor(n_fields: int, n_factors: int) -> float:
    """Return the divisor of the curvature along a feature's factors.

    The summed curvature assumes that the gradients of all rows are parallel. That overestimates it
    when a table row has many factors.
    """
    return min(max(n_fields * n_factors / UNDIVIDED_ROW_FACTORS, 1.0), MAX_CURVATURE_DIVISOR)


class GpuBackend:
    """Implements `Backend`. Under Triton's interpreter, `device` may also be the CPU."""

    threads = 1  # The solver scores rows on the device.

    def __init__(self, weights: SharedWeights, device: torch.device) -> None:
        _check_model_fits(weights, device)
        self._device = device
        with use_device(device):
            self._linear = torch.zeros(
                len(weights.linear), step_kernel.LINEAR_STRIDE.value, device=device
            )
            self._linear[:, :LINEAR_COLUMNS] = upload_array(weights.linear, device)
            self._current = DeviceParameters(weights.current, self._linear[:-1, WEIGHT])
            average_linear = upload_array(weights.average.linear, device)
            self._average = DeviceParameters(weights.average, average_linear)
        linear: Any = DeviceArray(self._linear[:, :LINEAR_COLUMNS])
        self.weights = SharedWeights(self._current, self._average, linear, weights.field_bounds)
        self._curvatures = self._linear[:, LINEAR_COLUMNS:]
        self._layout = self._current.layout
        self._processed_row_count = 0
        self._uploaded_rows: tuple[Rows, DeviceRows] | None = None
        # By the id of its features, which the first element keeps alive: each bucket's arrays.
        self._buckets: dict[int, tuple[Int64Array, list[Tensor]]] = {}

    def epoch_context(self) -> AbstractContextManager[None]:
        return use_device(self._device)

    def host_layout(self) -> AbstractContextManager[None]:
        return nullcontext()

    def export_state(self) -> Tensors:
        return {
            "curvatures": self._curvatures.contiguous().numpy(force=True),
            "row_count": np.array([self._processed_row_count]),
        }

    def import_state(self, tensors: Tensors) -> None:
        DeviceArray(self._curvatures)[:] = tensors["curvatures"]
        self._processed_row_count = int(tensors["row_count"][0])

    def iter_shuffled_windows(
        self, store: ExampleStore, rng: np.random.Generator
    ) -> Iterator[tuple[Examples, Int64Array]]:
        return examples.iter_shuffled_windows(store, rng, self._device)

    def run_steps(self, rows: Rows, inputs: StepInputs, on_rows: Callable[[int], None]) -> None:
        """The arrays may be on the host, or those of `iter_shuffled_windows`."""
        device_rows = self._load_rows(rows)
        table = self._current.table.tensor
        if len(inputs.raw_scores):
            scores = device_rows.compute_scores(table, self._layout, self._linear)
            inputs.raw_scores[:] = (scores + self._linear[-1, WEIGHT]).numpy(force=True)
            return
        row_order, labels, sample_weights, score_offsets = (
            upload_array(array, self._device) if len(array) else None
            for array in (inputs.order, inputs.labels, inputs.sample_weights, inputs.score_offsets)
        )
        tiling = choose_tiling(self._layout)
        divisor = compute_curvature_divisor(self._layout.n_fields, self._layout.n_factors)
        start = 0
        while start < len(inputs.order):
            rows_in_flight, launch_rows = self._plan_launch()
            stop = min(start + launch_rows, len(inputs.order))
            program_count = cdiv(min(rows_in_flight, stop - start), tiling.block_rows)
            damping = DAMPING * min(program_count * tiling.block_rows, stop - start)
            step_kernel.take_steps[(program_count,)](
                table=table,
                linear=self._linear,
                features=device_rows.features,
                values=device_rows.values,
                offsets=device_rows.offsets,
                labels=labels,
                sample_weights=sample_weights,
                score_offsets=score_offsets,
                row_order=row_order,
                start=start,
                stop=stop,
                bias_index=len(table),
                loss_parameter=float(inputs.loss_parameter),
                linear_rate=float(inputs.linear_rate),
                factor_rate=float(inputs.factor_rate),
                linear_damping=damping,
                factor_damping=damping / divisor,
                LOSS_CODE=int(inputs.loss_code),
                BLOCK_FIELDS=tiling.block_fields,
                **get_launch_options(self._layout),
            )
            self._curvatures.mul_(CURVATURE_ROWS / (CURVATURE_ROWS + stop - start))
            self._processed_row_count += stop - start
            on_rows(stop - start)
            start = stop

    def _plan_launch(self) -> tuple[int, int]:
        """Return the rows in flight of the next launch, and its maximum number of rows."""
        processed = self._processed_row_count
        rows_in_flight = max(ROWS_IN_FLIGHT_MULTIPLIER * math.isqrt(processed), MIN_ROWS_IN_FLIGHT)
        if rows_in_flight < MAX_ROWS_IN_FLIGHT:
            return rows_in_flight, max(processed, MIN_LAUNCH_ROWS)
        launch_rows = MAX_LAUNCH_UNITS // max(choose_tiling(self._layout).unit_count, 1)
        return MAX_ROWS_IN_FLIGHT, max(launch_rows, MAX_ROWS_IN_FLIGHT)

    def _load_rows(self, rows: Rows | DeviceRows) -> DeviceRows:
        """Upload `rows`, unless they are on the device or are those of the previous call."""
        if isinstance(rows, DeviceRows):
            return rows
        if self._uploaded_rows is None or self._uploaded_rows[0] is not rows:
            self._uploaded_rows = rows, DeviceRows.upload(rows, self._device)
        return self._uploaded_rows[1]

    def shrink_and_average(self, inputs: ShrinkageInputs) -> ShrinkageResult:
        n_fields, _, padded_factors, stride = self._layout
        if id(inputs.features) not in self._buckets:
            arrays = inputs.features, inputs.fields, inputs.prior_fractions, inputs.row_fractions
            tensors = [upload_array(array, self._device) for array in arrays]
            self._buckets[id(inputs.features)] = inputs.features, tensors
        features, fields, prior_fractions, row_fractions = self._buckets[id(inputs.features)][1]
        sums = self._linear.new_zeros(n_fields * stride + 1)
        shrinkage_kernel.shrink_and_average[(cdiv(len(features), SHRINKAGE_BLOCK_SIZE),)](
            table=self._current.table.tensor,
            average_table=self._average.table.tensor,
            linear=self._linear,
            average_linear=self._average.linear.tensor,
            features=features,
            fields=fields,
            prior_fractions=prior_fractions,
            row_fractions=row_fractions,
            penalties=upload_array(inputs.penalties, self._device),
            sums=sums,
            feature_count=len(features),
            epoch_fraction=float(inputs.epoch_fraction),
            linear_penalty=float(inputs.linear_penalty),
            factor_rate=float(inputs.factor_rate),
            averaging_weight=float(inputs.averaging_weight),
            N_FIELDS=n_fields,
            PADDED_FACTORS=padded_factors,
            STRIDE=stride,
            BLOCK_FEATURES=SHRINKAGE_BLOCK_SIZE,
            BLOCK_COLUMNS=SHRINKAGE_BLOCK_SIZE,
        )
        host_sums = sums.numpy(force=True)
        squares = host_sums[:-1].reshape(n_fields, stride)[:, : n_fields * padded_factors]
        squared_norms = squares.reshape(n_fields, n_fields, padded_factors).sum(axis=2)
        return ShrinkageResult(squared_norms, is_linear_bounded=not host_sums[-1])

    def smooth_factors(self, inputs: SmoothingInputs) -> None:
        """Smooth on the host: the solve is sequential, and the bins are few."""
        table_rows = self._current.table[inputs.features]
        smooth_gathered_rows(table_rows, self._layout.padded_factors, inputs)
        self._current.table[inputs.features] = table_rows


def _check_model_fits(weights: SharedWeights, device: torch.device) -> None:
    table_bytes = weights.current.table.nbytes + weights.average.table.nbytes
    # The device has twice the columns of `linear`, and each bucket's arrays.
    required_bytes = table_bytes + 5 * weights.linear.nbytes + RESERVED_BYTES
    if required_bytes > (free_bytes := get_free_bytes(device)):
        raise DeviceMemoryError(
            f"Training this model needs {required_bytes / 1e9:.1f} GB, and {device} has "
            f"{free_bytes / 1e9:.1f} GB free. {MEMORY_REMEDY}"
        )
