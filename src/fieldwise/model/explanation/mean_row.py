"""The *mean row*, on which explanations are centered: one sparse row, sorted by field, in which
each feature has its mean value over the training rows.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fieldwise.arrays import Float64Array, FloatArray, Int64Array
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.model.pooling import compute_entry_rows


def record_feature_means(encoder: Encoder, sample: Examples, sample_fraction: float = 1) -> Encoder:
    """Return an encoder whose vocabulary has the mean value of each feature in `sample`.

    `sample_fraction` is the fraction of all training rows that `sample` represents. The means that
    `encoder` already has represent the others.
    """
    vocabulary = encoder.get_vocabulary()
    rows = sample.rows.to_sparse()
    sample_weights = sample.sample_weights_or_ones.astype(np.float64)
    if not sample_weights.any():
        return encoder
    entry_weights = sample_weights[compute_entry_rows(rows)] / sample_weights.sum()
    means = np.bincount(rows.arrays.features, entry_weights * rows.arrays.values, len(vocabulary))
    means = means[: len(vocabulary)]  # Without the hashed pairs of Poly2.
    if len(vocabulary.means):
        means = sample_fraction * means + (1 - sample_fraction) * vocabulary.means
    vocabulary = replace(vocabulary, means=means.astype(np.float32))
    return replace(encoder, vocabulary=vocabulary)  # type: ignore[type-var]


def build_mean_row(encoder: Encoder) -> Rows:
    """Return the mean row. It is empty if the features of an imported model have no fixed field."""
    if not encoder.transforms:
        return compute_mean_row(encoder, chunks=[])
    means: FloatArray = encoder.get_vocabulary().means if encoder.has_vocabulary else np.empty(0)
    if not len(means):
        means = _estimate_means(encoder)
    features = np.flatnonzero(means)
    fields = encoder.transform_fields[encoder.feature_transforms[features]].astype(np.int64)
    return _create_row(encoder.n_fields, fields, features, means[features])


def _estimate_means(encoder: Encoder) -> Float64Array:
    """For a model that records no means, assume one entry of value 1 for each transform.

    Features are as frequent as their counts say. Those with no counts, such as the quantile bins
    of a number, are equally frequent.
    """
    starts = encoder.feature_starts[:-1]
    transform_indices = encoder.feature_transforms
    counts = np.ones(encoder.n_features)
    if encoder.has_vocabulary:
        counts[starts] = 0  # The fallback feature of a number is not a bin.
        stored_counts = np.maximum(encoder.get_vocabulary().counts, 0)
        is_counted = np.logical_or.reduceat(stored_counts > 0, starts)
        counts = np.where(is_counted[transform_indices], stored_counts, counts)
    totals = np.add.reduceat(counts, starts)
    return counts / np.where(totals > 0, totals, 1)[transform_indices]


def compute_mean_row(encoder: Encoder, chunks: Iterable[Rows]) -> Rows:
    """Return the mean of rows from `encoder`, in which a feature may occur in several fields."""
    codes = np.empty(0, np.int64)  # field * n_features + feature
    sums: FloatArray = np.empty(0)
    n_rows = 0
    for rows in chunks:
        _, fields, features, values = rows.to_sparse().arrays
        entry_codes = fields.astype(np.int64) * encoder.n_features + features
        codes, indices = np.unique(np.concatenate([codes, entry_codes]), return_inverse=True)
        sums = np.bincount(indices, np.concatenate([sums, values])).astype(np.float64)
        n_rows += len(rows)
    return _create_row(
        encoder.n_fields, *np.divmod(codes, encoder.n_features), sums / max(n_rows, 1)
    )


def _create_row(
    n_fields: int, fields: Int64Array, features: Int64Array, values: FloatArray
) -> Rows:
    return Rows.from_sparse(n_fields, np.array([0, len(features)]), fields, features, values)  # type: ignore[arg-type]
