"""The pair term in plain PyTorch, for any device and dtype.

`kernels.scoring.pooling` has the formula. Feature i has the value x_i, and the vector v[i, g] for
field g. The pooled vector p[f, g] is the sum of x_i v[i, g] over a row's features in field f.
"""

import torch
from torch import Tensor

from fieldwise.torch.feature_batch import FeatureBatch, compute_column_fields, gather_table_rows
from fieldwise.torch.table_layout import TableLayout


def compute_pair_products(
    table: Tensor, layout: TableLayout, batch: FeatureBatch, sparse: bool
) -> Tensor:
    """Return p[f, g] * p[g, f] for the fields f < g, as (batch, pairs, factors)."""
    vectors = _gather_scaled_vectors(table, layout, batch, sparse)
    return _multiply_field_pairs(_pool_by_field(vectors, batch.widths))


def compute_pair_sum(
    table: Tensor, layout: TableLayout, batch: FeatureBatch, sparse: bool
) -> Tensor:
    """Return the sum over all pairs of features, as (batch,)."""
    if batch.values is None and not sparse and not layout.is_padded:
        return _compute_unpadded_products(table, layout, batch.features).sum(2).sum(0)
    vectors = _gather_scaled_vectors(table, layout, batch, sparse)
    pooled = _pool_by_field(vectors, batch.widths)
    cross_field_sum = _multiply_field_pairs(pooled).sum((1, 2))
    if pooled is vectors:  # No field has two columns.
        return cross_field_sum
    fields = compute_column_fields(batch.widths, table.device)
    same_field_vectors = vectors[:, torch.arange(len(fields), device=table.device), fields]
    partner_sums = pooled[:, fields, fields] - same_field_vectors
    return cross_field_sum + (same_field_vectors * partner_sums).sum((1, 2)) / 2


def _gather_scaled_vectors(
    table: Tensor, layout: TableLayout, batch: FeatureBatch, sparse: bool
) -> Tensor:
    """Return x_i v[i, g], as (batch, columns, fields, factors)."""
    vectors = layout.get_factor_view(gather_table_rows(table, batch.features, sparse))
    if batch.values is None:
        return vectors
    return vectors * batch.values.to(table.dtype)[:, :, None, None]


def _pool_by_field(vectors: Tensor, widths: list[int]) -> Tensor:
    """Return p[f, g], as (batch, fields, fields, factors): `vectors` itself if all widths are 1."""
    n_fields = len(widths)
    if vectors.shape[1] == n_fields:
        return vectors
    zeros = vectors.new_zeros(len(vectors), n_fields, *vectors.shape[2:])
    return zeros.index_add(1, compute_column_fields(widths, vectors.device), vectors)


def _multiply_field_pairs(pooled: Tensor) -> Tensor:
    n_fields = pooled.shape[1]
    flattened = pooled.flatten(1, 2)
    f, g = torch.triu_indices(n_fields, n_fields, offset=1, device=pooled.device)
    return flattened.index_select(1, f * n_fields + g) * flattened.index_select(1, g * n_fields + f)


def _compute_unpadded_products(table: Tensor, layout: TableLayout, features: Tensor) -> Tensor:
    """Return the products as (pairs, batch, factors), gathering only the vectors that they use.

    This views `table` as an array of vectors, so it must have no padding.
    """
    field_pairs = torch.triu_indices(
        layout.n_fields, layout.n_fields, offset=1, device=table.device
    )
    vector_indices = features.T[field_pairs] * layout.n_fields + field_pairs.flip(0)[:, :, None]
    vectors = gather_table_rows(table.view(-1, layout.n_factors), vector_indices, sparse=False)
    left, right = vectors.unbind()
    return left * right
