"""A copy of a solver's parameters, kept while training continues."""

from collections.abc import Iterator

import numpy as np

from fieldwise.arrays import Float32Array, Tensors
from fieldwise.data.encoding.store import SpillFile
from fieldwise.model.parameters import Parameters
from fieldwise.model.tensors import ChunkedTensor

# A larger factor table is written to a temporary file: SGD already holds two in memory.
MAX_IN_MEMORY_BYTES = 64 << 20
CHUNK_FLOATS = 1 << 20


class Snapshot:
    def __init__(self, parameters: Parameters, resumable_state: Tensors) -> None:
        self.bias = parameters.bias
        self.linear = np.array(parameters.linear)
        self.n_fields = parameters.n_fields
        self.n_factors = parameters.n_factors
        self.resumable_state = resumable_state
        self._table_shape = parameters.table.shape
        self._file: SpillFile | None = None
        is_on_device = not isinstance(parameters.table, np.ndarray)
        if is_on_device or parameters.table.nbytes <= MAX_IN_MEMORY_BYTES:
            self._table = parameters.table.copy()
        else:
            self._file = SpillFile()
            self._file.append([parameters.table])

    def get_table(self) -> ChunkedTensor:
        """Return the factor table, for a checkpoint. Loading it whole would be a third table."""
        return ChunkedTensor(self._table_shape, self._iter_table_chunks)

    def _iter_table_chunks(self) -> Iterator[Float32Array]:
        row_count, stride = self._table_shape
        chunk_rows = CHUNK_FLOATS // max(stride, 1) + 1
        for start in range(0, row_count, chunk_rows):
            if self._file is None:
                yield self._table[start : start + chunk_rows]
            else:
                chunk = np.empty((min(chunk_rows, row_count - start), stride), np.float32)
                self._file.read(start * stride * chunk.itemsize, [chunk])
                yield chunk

    def restore_parameters(self) -> Parameters:
        parameters = Parameters.create_zeros(len(self.linear), self.n_fields, self.n_factors)
        parameters.bias = self.bias
        parameters.linear[:] = self.linear
        if self._file is None:
            parameters.table[:] = self._table
        else:
            self._file.read(0, [parameters.table])
        return parameters
