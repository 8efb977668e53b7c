import numpy as np
from numpy.testing import assert_array_equal

from fieldwise.data.readers.files import FileSource
from fieldwise.datasets import make_clicks
from fieldwise.distributed.inputs.shards import split_files


def read_line_numbers(shard):
    return np.concatenate([load_batch().line_numbers for load_batch in shard.iter_batch_loaders()])


def test_files_of_equal_size_become_one_shard_each_in_order(tmp_path):
    for index in range(3):
        (tmp_path / f"{index}.csv").write_text(f"label,ad\n0,a{index}\n1,b{index}\n")
    for index, shard in enumerate(split_files(FileSource(tmp_path), 3)):
        (load_batch,) = shard.iter_batch_loaders()
        assert load_batch().read_column("ad").to_strings() == [f"a{index}", f"b{index}"]


def test_the_shards_of_one_large_file_have_every_row_once_with_its_line_number(tmp_path):
    make_clicks(250_000, 8, largest=5000).write_csv(tmp_path / "clicks.csv")
    line_numbers = list(map(read_line_numbers, split_files(FileSource(tmp_path), 3)))
    assert min(map(len, line_numbers)) > 20_000
    assert_array_equal(np.sort(np.concatenate(line_numbers)), np.arange(2, 250_002))
