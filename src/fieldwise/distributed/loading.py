"""Profile and encode shards on a group of workers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from fieldwise.data.base.batch import Source
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.data.profiling.merge import copy_for_pickle, merge_shard_profile, profile_shard
from fieldwise.data.profiling.profile import Profile, read_first_batch
from fieldwise.distributed.worker import ShardEncoder, T, WorkerGroup
from fieldwise.model.family import get_family
from fieldwise.system import count_usable_cores
from fieldwise.training.base.observer import Observer
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.statistics import DatasetStatistics
from fieldwise.training.base.validator import create_validator
from fieldwise.training.crosses.encoded_shards import ShardConverter
from fieldwise.training.preparation.copies.sources import sample_encoded_rows
from fieldwise.training.preparation.pipeline import (
    ProfiledData,
    TrainingData,
    create_example_store,
    encode_training_data,
)
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.row_keys import RowSample


@dataclass(frozen=True, eq=False)
class WorkerLoader:
    """Implements `Loader` and `EncodedShards`."""

    workers: WorkerGroup

    def map_shards(self, function: Callable[[Source], T], shards: Sequence[Source]) -> Iterable[T]:
        return self.workers.map_sources(function, shards)

    def profile_shards(self, request: TrainingRequest, shards: Sequence[Source]) -> Profile:
        profile = Profile(read_first_batch(request.source), request.spec)
        self.add_shards(profile, request, shards)
        profile.finish(request.source.name)
        return profile

    def add_shards(
        self, profile: Profile, request: TrainingRequest, shards: Sequence[Source]
    ) -> None:
        profile_one = partial(
            profile_shard,
            request.source,
            spec=profile.spec,
            threads=request.threads,
            target=profile.target if profile.has_fixed_target else None,
            id_fields=profile.id_fields,
        )
        for shard_profile, shard in zip(self.map_shards(profile_one, shards), shards, strict=True):
            merge_shard_profile(profile, shard_profile, shard, request.threads)
            request.report_rows_read(profile.n_rows)

    def encode_shards(
        self, request: TrainingRequest, shards: Sequence[Source], profiled: ProfiledData
    ) -> tuple[TrainingData, RowSample]:
        self.workers.start_workers(_create_shard_encoders(request, profiled, shards))
        data = _collect_training_data(request, profiled, self.workers, len(shards))
        return data, reduce(RowSample.merge, self.workers.map_shards(_sample_encoded_shard))

    def map_problems(self, data: TrainingData, function: Callable[[Problem], T]) -> Iterable[T]:
        return self.workers.map_shards(partial(_call_with_problem, function))

    def convert_shards(self, data: TrainingData, convert: ShardConverter) -> TrainingData:
        self.workers.add_converter(convert)
        summarize = partial(_summarize_shard, data.problem.statistics.n_rows)
        summaries = self.workers.map_shards(summarize)
        statistics = reduce(DatasetStatistics.merge, (statistics for statistics, _ in summaries))
        # `convert` requires training rows, and the coordinator has only those of the statistics.
        data = convert(replace_training_rows(data, data.problem.statistics.sample_chunks))
        no_examples = ExampleStore(data.problem.n_fields, statistics.mean_row_length)
        problem = replace(data.problem, examples=no_examples, statistics=statistics)
        return replace(data, problem=problem)


def replace_training_rows(data: TrainingData, windows: Iterable[Examples]) -> TrainingData:
    problem = data.problem
    examples = ExampleStore(problem.n_fields, problem.statistics.mean_row_length)
    for window in windows:
        examples.append(window)
    problem = Problem.from_examples(
        examples.finish(), problem.encoder, problem.loss, problem.family, problem.n_hashed_pairs
    )
    return replace(data, problem=problem)


def _create_shard_encoders(
    request: TrainingRequest, profiled: ProfiledData, shards: Sequence[Source]
) -> list[ShardEncoder]:
    """Return picklable functions. The first also encodes the validation source, if there is one."""
    settings = request.settings
    if request.validation_source is not None:
        settings = replace(settings, validation_fraction=0)
    profiled = profiled._replace(profile=copy_for_pickle(profiled.profile))
    shard_requests = [
        TrainingRequest(
            source=shard,
            validation_source=request.validation_source if rank == 0 else None,
            spec=request.spec,
            settings=replace(settings, seed=settings.seed + rank),
            observer=Observer(),
        )
        for rank, shard in enumerate(shards)
    ]
    return [partial(encode_training_data, shard, profiled) for shard in shard_requests]


def _collect_training_data(
    request: TrainingRequest, profiled: ProfiledData, workers: WorkerGroup, n_workers: int
) -> TrainingData:
    """Merge the workers' statistics, and gather their validation rows."""
    profile, encoder = profiled.profile, profiled.encoder
    plan = profiled.create_plan(request.settings)
    target = profiled.create_target(request.settings)
    statistics: DatasetStatistics | None = None
    validation = create_example_store(request, profiled)
    request.observer.on_progress("Encoding", 0, n_workers)
    summaries = workers.map_shards(partial(_summarize_shard, profile.n_rows))
    for count, (shard_statistics, validation_windows) in enumerate(summaries, 1):
        statistics = statistics.merge(shard_statistics) if statistics else shard_statistics
        for examples in validation_windows:
            validation.append(examples)
        request.observer.on_progress("Encoding", count, n_workers)
    assert statistics is not None
    problem = Problem(
        examples=create_example_store(request, profiled),
        statistics=statistics,
        encoder=encoder,
        loss=target.loss,
        family=get_family(request.settings.family),
        n_hashed_pairs=plan.n_hashed_pairs,
    )
    validator = create_validator(validation, target, count_usable_cores())
    is_validation_split = validator is not None and request.validation_source is None
    return TrainingData(problem, target, plan, validator, is_validation_split)


def _summarize_shard(
    n_total_rows: int, shard: TrainingData
) -> tuple[DatasetStatistics, list[Examples]]:
    """Return the statistics of the training rows, and the validation rows."""
    validation_windows = list(shard.validator.examples.iter_windows()) if shard.validator else []
    return shard.problem.statistics.limit_sample(n_total_rows), validation_windows


def _call_with_problem(function: Callable[[Problem], T], shard: TrainingData) -> T:
    return function(shard.problem)


def _sample_encoded_shard(shard: TrainingData) -> RowSample:
    return sample_encoded_rows(shard.problem.examples)
