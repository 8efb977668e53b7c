"""The blocks that Ray Data makes of NumPy cells read as those cells do. No node starts."""

import numpy as np
import pandas as pd
import pytest
from data.encoded import encode_training_data

ray = pytest.importorskip("ray")

from ray.data.block import BlockAccessor  # noqa: E402
from ray.data.util.data_batch_conversion import (  # noqa: E402
    _cast_ndarray_columns_to_tensor_extension,
)

from fieldwise.distributed.inputs.ray_types import convert_block  # noqa: E402

ROW_COUNT = 12
CELLS = {
    "fixed": lambda index: np.array([index % 3, 7]),
    "one item": lambda index: np.array([index % 3]),
    "ragged": lambda index: np.arange(index % 4),
    "fixed text": lambda index: np.array(["Köln", "ab"[index % 2]]),
    "ragged text": lambda index: np.array(["Köln", "a", "bc"][: 1 + index % 3]),
    "booleans": lambda index: np.arange(1 + index % 3) > 0,
    "fixed with nulls": lambda index: None if index % 5 == 4 else np.array([index % 3, 7]),
    "objects": lambda index: "a" if index % 2 else index % 3,
}


def create_frame(create_cell):
    cells = pd.Series(list(map(create_cell, range(ROW_COUNT))), dtype=object)
    return pd.DataFrame({"label": np.arange(ROW_COUNT) % 2, "tags": cells})


def create_block(frame, block_format):
    if block_format == "arrow":
        return BlockAccessor.batch_to_block({name: list(frame[name]) for name in frame})
    return _cast_ndarray_columns_to_tensor_extension(frame.copy())


@pytest.mark.parametrize("block_format", ["arrow", "pandas"])
@pytest.mark.parametrize("create_cell", CELLS.values(), ids=CELLS)
def test_a_slice_of_a_block_encodes_like_its_cells(create_cell, block_format):
    frame = create_frame(create_cell)
    block = convert_block(create_block(frame, block_format)[2:])
    assert encode_training_data(block) == encode_training_data(frame[2:])


def test_a_matrix_is_not_flattened():
    block = create_block(create_frame(lambda index: np.ones((2, 2), int)), "arrow")
    assert convert_block(block)["tags"][0].shape == (2, 2)
