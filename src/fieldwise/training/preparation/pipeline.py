"""From a request to training data: profile the source, build the encoder, encode the rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from fieldwise.data.base.batch import Source
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.data.encoding.target import Target
from fieldwise.data.profiling.build import build_encoder, collect_value_counts
from fieldwise.data.profiling.profile import Profile, profile_data, read_first_batch
from fieldwise.data.profiling.rare_values import RareValues, collect_rare_values
from fieldwise.data.profiling.roles import choose_transforms
from fieldwise.data.profiling.time_columns import create_optional_time_transforms
from fieldwise.errors import DataError, FieldwiseError
from fieldwise.model.family import get_family
from fieldwise.training.base.churn import Churn
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.unseen import Extrapolator
from fieldwise.training.base.validator import Validator, create_validator
from fieldwise.training.metrics import Record, get_logit_shift
from fieldwise.training.preparation.class_ratio import (
    compute_class_shift,
    describe_class_weights,
    match_class_ratio,
)
from fieldwise.training.preparation.examples import (
    ExampleReader,
    TimedExamples,
    choose_max_row_weight,
    split_weighted_rows,
)
from fieldwise.training.preparation.memory import reserve_cross_memory
from fieldwise.training.preparation.planning import Plan, plan_training
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.validation_split import split_batches
from fieldwise.training.preparation.vectors.learning import ShardMapper, learn_table_projections
from fieldwise.training.settings import Settings
from fieldwise.training.slates.collector import SlateCollector

RowConverter = Callable[[Examples], Rows]  # Returns the new rows of a window.


class ProfiledData(NamedTuple):
    """The result of the first pass over the data, which the second pass needs."""

    profile: Profile  # Its value counts are released.
    encoder: Encoder
    plan: Plan
    logit_shift: float = 0.0  # Undoes the reweighting of the classes in the profiled rows.
    rare_values: RareValues | None = None

    def _compute_sampling_shift(self, settings: Settings) -> float:
        return self.logit_shift + math.log(settings.negative_rate)

    def _describe_class_weights(self, settings: Settings) -> Record:
        shift = self._compute_sampling_shift(settings)
        return describe_class_weights(settings.class_weight, self.profile, shift)

    def create_target(self, settings: Settings) -> Target:
        """Return the model's target, whose shift undoes downsampling and applies class weights."""
        target = self.profile.target
        class_shift = compute_class_shift(self._describe_class_weights(settings))
        shift = self._compute_sampling_shift(settings) + class_shift
        return replace(target, shift=target.shift + shift)

    def create_plan(self, settings: Settings) -> Plan:
        """Return `plan`, with the class weights of `create_target` among its recorded options."""
        options = self.plan.recorded_options | self._describe_class_weights(settings)
        return replace(self.plan, recorded_options=options)


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Encoded rows, ready for a solver."""

    problem: Problem
    target: Target
    plan: Plan
    validator: Validator | None
    is_validation_split: bool  # There is a validator, and its rows came from the training data.
    n_previous_rows: int = 0  # For an update: the rows that the model was trained on before.
    n_copies: int = 0  # Rows that were left out as copies of others.
    churn: Churn = field(default_factory=dict)

    @property
    def is_update(self) -> bool:
        return self.n_previous_rows > 0

    @cached_property
    def epoch_extrapolator(self) -> Extrapolator | None:
        """None unless the validation loss depends on extrapolated time bins or unseen values."""
        if self.is_update or self.validator is None:
            return None
        extrapolator = Extrapolator(self.problem, self.churn)
        return extrapolator if extrapolator.affects_examples(self.validator.examples) else None

    def map_rows(
        self,
        encoder: Encoder,
        convert_training_rows: RowConverter,
        convert_validation_rows: RowConverter,
    ) -> "TrainingData":
        """Return the same examples, with their rows converted to those of `encoder`."""

        def convert_store(store: ExampleStore, convert: RowConverter) -> ExampleStore:
            return store.map_windows(lambda window: replace(window, rows=convert(window)))

        problem = self.problem
        examples = convert_store(problem.examples, convert_training_rows)
        problem = Problem.from_examples(examples, encoder, problem.loss, problem.family)
        validator = self.validator
        if validator is not None:
            examples = convert_store(validator.examples, convert_validation_rows)
            validator = replace(validator, examples=examples)
        return replace(self, problem=problem, validator=validator)


def profile_source(request: TrainingRequest) -> Profile:
    return profile_data(
        request.source, request.spec, request.threads, on_rows=request.report_rows_read
    )


def plan_model(
    request: TrainingRequest,
    profile: Profile,
    with_optional: bool = False,
    shards: Sequence[Source] = (),
    map_shards: ShardMapper = map,
) -> ProfiledData:
    """Choose the transforms, the vocabulary, the solver and the size of a new model.

    `with_optional` adds finer transforms of dates, which the plan does not budget for. Vector
    columns need a sample of the `shards` of `request.source`.
    """
    settings = request.settings
    if settings.negative_rate != 1 and not profile.target.loss.is_classification:
        raise FieldwiseError("`negative_rate` applies to binary labels only. Leave it out.")
    transforms = choose_transforms(profile)
    value_counts = collect_value_counts(profile, transforms)
    transforms = learn_table_projections(
        request, profile, transforms, value_counts, shards or [request.source], map_shards
    )
    settings = reserve_cross_memory(settings, len(transforms), len(profile.spec.named_crosses))
    plan = plan_training(profile, transforms, value_counts, settings)
    encoder = build_encoder(profile, transforms, value_counts, plan.min_count)
    rare_values = collect_rare_values(transforms, value_counts, plan.min_count)
    request.observer.on_encoder_built(encoder, profile.target)
    if with_optional and (optional := create_optional_time_transforms(profile, transforms)):
        plan = replace(plan, n_optional_transforms=len(optional))
        value_counts += [None] * len(optional)
        encoder = build_encoder(profile, transforms + optional, value_counts, plan.min_count)
    profile.release_value_counts()
    return ProfiledData(profile, encoder, plan, rare_values=rare_values)


def create_example_store(request: TrainingRequest, profiled: ProfiledData) -> ExampleStore:
    n_fields = get_family(request.settings.family).count_fields(profiled.encoder.n_fields)
    return ExampleStore(n_fields, profiled.profile.n_entries / profiled.profile.n_rows)


def encode_training_data(request: TrainingRequest, profiled: ProfiledData) -> TrainingData:
    """Make the second pass: encode the training rows and the validation rows."""
    encoder, plan = profiled.encoder, profiled.create_plan(request.settings)
    target = profiled.create_target(request.settings)
    family = get_family(request.settings.family)
    n_weights = encoder.n_features + plan.n_hashed_pairs
    reader = ExampleReader(
        encoder,
        target,
        partial(
            family.transform_rows,
            n_features=encoder.n_features,
            n_weights=n_weights,
            pair_ids=encoder.pair_ids,
        ),
        request.threads,
    )
    training, validation = _encode_source(request, profiled, reader)
    if (validation_source := request.validation_source) is not None:
        for examples in _iter_validation_examples(request, profiled, reader, validation_source):
            validation.append(examples)
        if not len(validation):
            raise DataError(
                f"{validation_source.name} has no rows. Give validation rows, or none at all."
            )
        if get_logit_shift(target) and len(training):
            validation = match_class_ratio(validation.finish(), training.finish(), target, request)
    if not len(training):  # The random split took every row.
        training, validation = validation, training
    problem = Problem.from_examples(
        training.finish(), encoder, target.loss, family, plan.n_hashed_pairs
    )
    validator = create_validator(validation, target, request.threads)
    is_validation_split = validator is not None and validation_source is None
    return TrainingData(problem, target, plan, validator, is_validation_split)


def _encode_source(
    request: TrainingRequest, profiled: ProfiledData, reader: ExampleReader
) -> tuple[ExampleStore, ExampleStore]:
    """Return the training rows of `request.source`, and the validation rows split off them."""
    profile = profiled.profile
    settings = request.settings
    time_column = profile.spec.time_column
    is_sgd = profiled.plan.solver == "sgd"
    # The sampler estimates its own accuracy, so it needs a split only to validate by time, or
    # on rows whose labels no projection has seen.
    has_vectors = any(transform.is_vector for transform in profiled.encoder.transforms)
    needs_split = request.validation_source is None and (
        is_sgd or time_column is not None or has_vectors
    )
    fraction = settings.validation_fraction if needs_split else 0
    max_row_weight = choose_max_row_weight(profile) if is_sgd else math.inf
    reader = replace(reader, time_column=time_column)

    def iter_batches() -> Iterator[TimedExamples]:
        row_count = 0
        for examples, times in reader.iter_examples(request.source):
            yield examples, times
            row_count += len(examples)
            request.observer.on_progress("Encoding", row_count, profile.n_rows)

    create_store = partial(create_example_store, request, profiled)
    splits = split_batches(
        iter_batches(),
        profile,
        request.source,
        fraction,
        settings.seed,
        request.threads,
        create_store,
    )
    training, validation = create_store(), create_store()
    for training_examples, validation_examples in splits:
        training.append(split_weighted_rows(training_examples, max_row_weight))
        validation.append(validation_examples)
    return training, validation


def _iter_validation_examples(
    request: TrainingRequest, profiled: ProfiledData, reader: ExampleReader, source: Source
) -> Iterator[Examples]:
    target = reader.target.adapt_to_batch(read_first_batch(source))
    batches = replace(reader, target=target).iter_examples(source)
    if target.group is None:
        return (examples for examples, _ in batches)
    slates = SlateCollector(batches, partial(create_example_store, request, profiled))
    if len(slates.row_counts):
        slates.check_labels(source.name, target)
    return slates.iter_windows()
