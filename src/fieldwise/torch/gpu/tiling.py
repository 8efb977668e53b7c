"""The block sizes of the kernels in `pair_kernels` and `step_kernel`."""

from functools import cache
from typing import NamedTuple

from triton import next_power_of_2

from fieldwise.kernels.base.layout import VECTOR_LANES
from fieldwise.torch.table_layout import TableLayout

WARP_THREADS = 32
# A row with more units loads its partners twice: for its score, and for its step. Larger blocks
# need so many registers that a multiprocessor runs only one program.
MAX_BLOCK_UNITS = 512
# Narrow rows share a block. With more, the rows in flight would not occupy every multiprocessor.
MAX_BLOCK_ROWS = 8
UNITS_PER_THREAD = 2  # With four, the step of sparse rows spills registers.
MAX_WARPS = MAX_BLOCK_UNITS // (WARP_THREADS * UNITS_PER_THREAD)


class Tiling(NamedTuple):
    block_rows: int
    block_units: int
    block_fields: int
    warp_count: int
    unit_count: int  # Of one row.


@cache
def choose_tiling(layout: TableLayout) -> Tiling:
    unit_count = layout.n_fields * layout.stride // VECTOR_LANES
    block_units = min(next_power_of_2(max(unit_count, 1)), MAX_BLOCK_UNITS)
    block_fields = next_power_of_2(layout.n_fields)
    row_size = max(block_units, block_fields)
    block_rows = min(max(MAX_BLOCK_UNITS // row_size, 1), MAX_BLOCK_ROWS)
    warp_count = block_rows * row_size // (WARP_THREADS * UNITS_PER_THREAD)
    warp_count = min(max(warp_count, 1), MAX_WARPS)
    return Tiling(block_rows, block_units, block_fields, warp_count, unit_count)


@cache
def get_launch_options(layout: TableLayout) -> dict[str, int]:
    """Return the keyword arguments that all those kernels take."""
    tiling = choose_tiling(layout)
    return {
        "N_FIELDS": layout.n_fields,
        "N_FACTORS": layout.n_factors,
        "PADDED_FACTORS": layout.padded_factors,
        "STRIDE": layout.stride,
        "BLOCK_ROWS": tiling.block_rows,
        "BLOCK_UNITS": tiling.block_units,
        "num_warps": tiling.warp_count,
    }
