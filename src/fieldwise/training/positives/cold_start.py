"""Let side features predict the weights of an item or a context that has no history.

Training gives most of what is known about either to its id, which a new one lacks.
"""

import numpy as np

from fieldwise.arrays import FloatArray
from fieldwise.data.encoding.rows import Rows
from fieldwise.model.pooling import filter_entries

RIDGE = 15  # In ids: a side feature that fewer have is shrunk by over half.
MAX_ITERATIONS = 30  # The ids keep any residual, so the regression need not converge.
TOLERANCE = 1e-3


def transfer_to_side_features(
    table: FloatArray, rows: Rows, id_range: slice, row_weights: FloatArray
) -> None:
    """Move what a ridge regression on side features explains of the ids' rows of `table` to them.

    The sum over the entries of each of `rows`, which have distinct ids, does not change.
    """
    features = rows.arrays.features
    is_id = (features >= id_range.start) & (features < id_range.stop)
    if is_id.all():
        return
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import LinearOperator, cg

    offsets, _, side_features, values = filter_entries(rows, ~is_id).arrays
    side_features, columns = np.unique(side_features, return_inverse=True)
    design = csr_array((values, columns, offsets), (len(rows), len(side_features)), table.dtype)
    relative_weights = (row_weights / row_weights.mean()).astype(table.dtype)
    weighted_transpose = (design * relative_weights[:, None]).T.tocsr()
    right_side = weighted_transpose @ table[features[is_id]]
    diagonal = (weighted_transpose * design.T).sum(axis=1)[:, None] + RIDGE

    def multiply_vector(vector: FloatArray) -> FloatArray:
        matrix = vector.reshape(right_side.shape)
        return np.ravel(weighted_transpose @ (design @ matrix) + RIDGE * matrix)

    def apply_preconditioner(vector: FloatArray) -> FloatArray:
        return np.ravel(vector.reshape(right_side.shape) / diagonal)

    shape = right_side.size, right_side.size
    solution, _ = cg(
        LinearOperator(shape, multiply_vector, dtype=table.dtype),
        right_side.ravel(),
        rtol=TOLERANCE,
        maxiter=MAX_ITERATIONS,
        M=LinearOperator(shape, apply_preconditioner, dtype=table.dtype),
    )
    effects = solution.reshape(right_side.shape)
    table[side_features] += effects
    table[features[is_id]] -= design @ effects
