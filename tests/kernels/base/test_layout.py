import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fieldwise.kernels.base import layout


@given(n_fields=st.integers(1, 130))
def test_parts_cover_every_tile_once(n_fields):
    tiles = layout.list_tiles(n_fields)
    n_blocks = math.ceil(n_fields / layout.BLOCK_FIELDS)
    assert len({tuple(tile) for tile in tiles}) == len(tiles) == n_blocks * (n_blocks + 1) // 2

    part_bounds = layout.split_tiles(tiles)
    assert (part_bounds[0], part_bounds[-1]) == (0, len(tiles))
    assert (np.diff(part_bounds) > 0).all()
