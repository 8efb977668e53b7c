"""The weights of a factorization machine, and the raw scores of encoded rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int64Array
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.kernels.base import layout
from fieldwise.kernels.scoring.score import score_rows
from fieldwise.system import map_in_order

if TYPE_CHECKING:  # Scoring does not need the kernels that it imports.
    from fieldwise.data.encoding.store import ExampleStore

# Floats that one kernel call reads: tens of milliseconds, so that Ctrl-C is handled promptly.
MAX_FLOATS_PER_CALL = 1 << 26
MAX_SERIAL_FLOATS = MAX_FLOATS_PER_CALL // 16  # Less work does not justify starting threads.
ENTRY_OVERHEAD_FLOATS = 16  # An entry's cost apart from its table row: one cache line.
FINITE_CHECK_FLOATS = 1 << 18  # The chunk size that bounds the temporary mask of `is_finite`.


@cache
def get_table_layout(n_fields: int, n_factors: int) -> tuple[int, Int64Array, Int64Array]:
    """Return the padded factor count, the tiles and the partition that cover a whole table."""
    tiles = layout.list_tiles(n_fields)
    partition = layout.compute_partition(tiles, n_fields, n_factors)
    return layout.pad_factor_count(n_factors), tiles, partition


@dataclass(eq=False)
class Parameters:
    bias: float
    linear: Float32Array  # (n_features,)
    table: Float32Array  # The factor table, (n_features, stride). See `kernels.base.layout`.
    n_fields: int
    n_factors: int

    def __post_init__(self) -> None:
        if self.n_fields < 1:
            raise ValueError(f"n_fields is {self.n_fields}; expected 1 or more")
        if self.n_factors < 0:
            raise ValueError(f"n_factors is {self.n_factors}; expected 0 or more")
        if self.linear.ndim != 1:
            raise ValueError(f"linear has shape {self.linear.shape}; expected one dimension")
        expected_shape = len(self.linear), layout.compute_row_stride(self.n_fields, self.n_factors)
        if self.table.shape != expected_shape:
            raise ValueError(
                f"the factor table has shape {self.table.shape}; expected {expected_shape}"
            )
        for name, array in ("linear", self.linear), ("the factor table", self.table):
            if array.dtype != np.float32:
                raise ValueError(f"{name} has dtype {array.dtype}; expected float32")
            if not array.flags.c_contiguous:
                raise ValueError(f"{name} has strides {array.strides}; expected C-contiguous data")

    @classmethod
    def create_zeros(cls, n_features: int, n_fields: int, n_factors: int) -> "Parameters":
        stride = layout.compute_row_stride(n_fields, n_factors)
        table = layout.allocate_aligned_zeros(n_features, stride)
        return cls(0.0, np.zeros(n_features, np.float32), table, n_fields, n_factors)

    @property
    def factors(self) -> Float32Array:
        """A writable view of `table` without padding: (n_features, n_fields, n_factors)."""
        return layout.get_factor_view(self.table, self.n_fields, self.n_factors)

    def is_finite(self) -> bool:
        table_chunks = np.array_split(self.table, self.table.size // FINITE_CHECK_FLOATS + 1)
        return math.isfinite(self.bias) and all(
            np.isfinite(array).all() for array in (self.linear, *table_chunks)
        )

    def take(self, features: Int64Array) -> "Parameters":
        """Return a copy with the weights of `features`, in that order."""
        selected = Parameters.create_zeros(len(features), self.n_fields, self.n_factors)
        selected.bias = self.bias
        selected.linear[:] = self.linear[features]
        # The default mode would buffer `out`. The previous line has checked the indices.
        np.take(self.table, features, axis=0, out=selected.table, mode="clip")
        return selected

    def score(self, rows: Rows, threads: int = 1) -> Float64Array:
        """Return the raw scores of `rows`, after checking their fields and features."""
        rows.check_bounds(self.n_fields, len(self.linear))
        return self.score_unchecked(rows, threads)

    def iter_scored_windows(
        self, examples: "ExampleStore", threads: int = 1
    ) -> Iterator[tuple[Examples, Float64Array]]:
        """Yield the windows of rows from the matching encoder, each with its raw scores."""
        for window in examples.iter_windows():
            yield window, self.score_unchecked(window.rows, threads)

    def score_unchecked(self, rows: Rows, threads: int = 1) -> Float64Array:
        """Like `score`, for rows from the matching encoder, whose indices are in range."""
        n_rows = len(rows)
        raw_scores = np.empty(n_rows)
        kernel_inputs = (
            *rows.arrays,
            self.bias,
            self.linear,
            self.table,
            *get_table_layout(self.n_fields, self.n_factors),
        )
        n_floats = len(rows.arrays.features) * (self.table.shape[1] + ENTRY_OVERHEAD_FLOATS)
        if n_floats <= MAX_SERIAL_FLOATS:
            score_rows(*kernel_inputs, 0, n_rows, raw_scores)
            return raw_scores

        calls_per_thread = -(-n_floats // (MAX_FLOATS_PER_CALL * threads))
        rows_per_call = -(-n_rows // (threads * calls_per_thread))

        def score_chunk(start: int) -> None:
            score_rows(*kernel_inputs, start, min(start + rows_per_call, n_rows), raw_scores)

        list(map_in_order(score_chunk, range(0, n_rows, rows_per_call), threads))
        return raw_scores
