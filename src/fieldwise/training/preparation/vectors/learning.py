"""Replace the projections of rank 0 that profiling creates by learned ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from fieldwise.arrays import Float32Array, Float64Array
from fieldwise.data.base.batch import Source
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.transforms import ColumnTransform, NumberSummary
from fieldwise.data.encoding.vectors.projection import COORDINATE_DEVIATION, Projection
from fieldwise.data.encoding.vectors.reading import Vectors
from fieldwise.data.encoding.vocabulary import ValueCounts
from fieldwise.data.profiling.build import build_encoder
from fieldwise.data.profiling.merge import copy_for_pickle
from fieldwise.data.profiling.profile import Profile
from fieldwise.losses import Loss
from fieldwise.training.preparation.planning import choose_min_count
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.vectors.design import VectorDesign, compute_vector_weights
from fieldwise.training.preparation.vectors.pilot import MAX_RANK, Pilot
from fieldwise.training.preparation.vectors.regression import VectorRegression
from fieldwise.training.preparation.vectors.sampling import (
    SAMPLE_STREAM,
    SeededSource,
    ShardSampler,
    VectorSample,
)

MIN_RANK = 4  # Principal axes complete fewer components, so that later rows can add to the model.
MIN_PILOT_ROWS = 200  # Fewer rows cannot show a significant component.
MIN_NEW_FRACTION = 0.1  # Of an axis's norm. With less, it duplicates the earlier components.

# Calls a picklable function on each shard, in this process or in others.
ShardMapper = Callable[[Callable[[Source], VectorSample], Sequence[Source]], Iterable[VectorSample]]


def learn_table_projections(
    request: TrainingRequest,
    profile: Profile,
    transforms: list[ColumnTransform],
    value_counts: Sequence[ValueCounts | None],
    shards: Sequence[Source],
    map_shards: ShardMapper,
) -> list[ColumnTransform]:
    """Return `transforms` with learned projections. Add their entries to `profile.n_entries`."""
    if not any(transform.is_vector for transform in transforms):
        return transforms
    settings = request.settings
    fraction = settings.validation_fraction if request.validation_source is None else 0
    encoder, sample = sample_vectors(
        request, profile, transforms, value_counts, fraction, shards, map_shards
    )
    transforms = learn_projections(encoder, sample, profile.target.loss, settings.seed)
    ranks = [transform.get_projection().rank for transform in transforms if transform.is_vector]
    profile.n_entries += profile.n_rows * (sum(ranks) - len(ranks))
    return transforms


def sample_vectors(
    request: TrainingRequest,
    profile: Profile,
    transforms: Sequence[ColumnTransform],
    value_counts: Sequence[ValueCounts | None],
    validation_fraction: float,
    shards: Sequence[Source],
    map_shards: ShardMapper = map,
) -> tuple[Encoder, VectorSample]:
    """Return a sample without the rows that the validation split takes, and its encoder."""
    encoder = build_encoder(profile, transforms, value_counts, choose_min_count(profile.n_rows))
    shard_profile = copy_for_pickle(profile)
    shard_profile.release_value_counts()
    sampler = ShardSampler(
        shard_profile, encoder, validation_fraction, len(shards), request.threads
    )
    seed = request.settings.seed
    seeded_shards = [SeededSource(shard, seed + rank) for rank, shard in enumerate(shards)]
    return encoder, VectorSample.concat(list(map_shards(sampler.sample_shard, seeded_shards)))


def learn_projections(
    encoder: Encoder, sample: VectorSample, loss: Loss, seed: int
) -> list[ColumnTransform]:
    """Return the transforms of `encoder` with learned projections. Overwrites `sample.vectors`."""
    examples = sample.examples
    if loss.is_ranking:  # The squared error needs labels of variance 1.
        deviation = examples.labels.std() if len(examples) else 0
        examples = replace(examples, labels=examples.labels / (deviation or 1))
    transforms = list(encoder.transforms)
    indices = [index for index, transform in enumerate(transforms) if transform.is_vector]
    rng = np.random.default_rng([seed, SAMPLE_STREAM, 1])
    with threadpool_limits(1, "blas"):  # More threads would change the rounding.
        designs = list(map(_create_design, sample.vectors))
        for index, design in zip(indices, designs, strict=True):
            others = [other for other in designs if other is not design]
            components = _fit_components(examples, encoder, design, others, loss, rng)
            transforms[index] = _attach_projection(transforms[index], design, components)
    return transforms


def _create_design(vectors: Vectors) -> VectorDesign:
    matrix, codes = vectors
    if not (codes >= 0).any():
        matrix = np.zeros((1, matrix.shape[1]), np.float32)
    row_counts = np.maximum(np.bincount(codes[codes >= 0], minlength=len(matrix)), 1)
    regression = VectorRegression(
        np.asarray(matrix, np.float32), compute_vector_weights(row_counts)
    )
    return VectorDesign.create(regression, codes)


def _fit_components(
    examples: Examples,
    encoder: Encoder,
    design: VectorDesign,
    other_designs: Sequence[VectorDesign],
    loss: Loss,
    rng: np.random.Generator,
) -> Float32Array:
    """Return (length, rank) coefficients. Vectors that span few dimensions keep all of them."""
    regression = design.regression
    rows = np.flatnonzero(design.codes >= 0)
    if regression.n_axes <= MAX_RANK or len(rows) < MIN_PILOT_ROWS:
        return regression.whitening[:, :MAX_RANK]
    other_designs = [other for other in other_designs if other.regression.n_axes]
    if len(rows) < len(examples):
        examples = examples.take(rows)
        design, *other_designs = (
            VectorDesign.create(item.regression, item.codes[rows])
            for item in (design, *other_designs)
        )
    pilot = Pilot(examples, encoder.feature_transforms, design, other_designs, loss, rng)
    return pilot.fit_components()


def _attach_projection(
    transform: ColumnTransform, design: VectorDesign, components: Float32Array
) -> ColumnTransform:
    """Make the components uncorrelated, and add principal axes up to `MIN_RANK`."""
    regression = design.regression
    rank = max(components.shape[1], MIN_RANK)
    candidates = np.hstack([components, regression.whitening[:, :MIN_RANK]])
    outputs = (regression.matrix @ candidates).astype(np.float64)
    row_scales = np.sqrt(regression.weights / len(outputs))[:, None]
    mixing = _orthonormalize_columns(outputs * row_scales)[:, :rank] * COORDINATE_DEVIATION
    if not mixing.size:  # All vectors are equal.
        projection = Projection(regression.mean, np.zeros((1, len(regression.mean)), np.float32))
        return replace(transform, projection=projection)
    weights = (candidates @ mixing).T * regression.scales
    projection = Projection(regression.mean, np.ascontiguousarray(weights, np.float32))
    norms = np.linalg.norm(outputs @ mixing, axis=1)
    order = np.argsort(norms)
    counts = design.row_counts[order].astype(np.float64)
    summary = NumberSummary.from_histogram(norms[order], counts, len(design.codes))
    return replace(transform, projection=projection, summary=summary)


def _orthonormalize_columns(matrix: Float64Array) -> Float64Array:
    """Return M, for which `matrix @ M` is the Gram-Schmidt basis of the independent columns."""
    gram = matrix.T @ matrix
    basis = np.empty((len(gram), 0))
    for index, column in enumerate(np.eye(len(gram))):
        remainder = column - basis @ (basis.T @ gram @ column)
        squared_norm = remainder @ gram @ remainder
        if squared_norm > MIN_NEW_FRACTION**2 * gram[index, index]:
            basis = np.column_stack([basis, remainder / np.sqrt(squared_norm)])
    return basis
