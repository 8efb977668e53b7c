"""Load the training rows, and load them again if weights or copies need correcting."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

from fieldwise.data.base.batch import Source
from fieldwise.data.base.derived_sources import MappedSource
from fieldwise.data.encoding.target import Target
from fieldwise.data.negatives import WithNegatives
from fieldwise.data.profiling.profile import Profile
from fieldwise.errors import FieldwiseError
from fieldwise.losses import get_loss
from fieldwise.training.base.observer import Observer
from fieldwise.training.preparation.copies.originals import (
    find_exact_originals,
    find_partial_originals,
)
from fieldwise.training.preparation.copies.sources import (
    sample_encoded_rows,
)
from fieldwise.training.preparation.pipeline import (
    ProfiledData,
    TrainingData,
    plan_model,
    profile_source,
)
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.row_keys import RowSample
from fieldwise.training.preparation.unseen_values import encode_with_churn
from fieldwise.training.preparation.weights import Weighting, choose_weighting

T = TypeVar("T")


class Loader(Protocol):
    """Makes passes over the *shards* of `request.source`, in this process or in others."""

    def map_shards(self, function: Callable[[Source], T], shards: Sequence[Source]) -> Iterable[T]:
        """`function` is picklable."""

    def profile_shards(self, request: TrainingRequest, shards: Sequence[Source]) -> Profile: ...

    def add_shards(
        self, profile: Profile, request: TrainingRequest, shards: Sequence[Source]
    ) -> None:
        """Add their rows to `profile`, which has none. `request.source` has its first batch."""

    def encode_shards(
        self, request: TrainingRequest, shards: Sequence[Source], profiled: ProfiledData
    ) -> tuple[TrainingData, RowSample]:
        """Also return `sample_encoded_rows` of all training rows."""


class LocalLoader:
    """Implements `Loader` for one shard."""

    def map_shards(self, function: Callable[[Source], T], shards: Sequence[Source]) -> Iterable[T]:
        return map(function, shards)

    def profile_shards(self, request: TrainingRequest, shards: Sequence[Source]) -> Profile:
        (source,) = shards
        return profile_source(replace(request, source=source))

    def add_shards(
        self, profile: Profile, request: TrainingRequest, shards: Sequence[Source]
    ) -> None:
        (source,) = shards
        profile.add_source(source, request.threads, request.report_rows_read)

    def encode_shards(
        self, request: TrainingRequest, shards: Sequence[Source], profiled: ProfiledData
    ) -> tuple[TrainingData, RowSample]:
        (source,) = shards
        data = encode_with_churn(replace(request, source=source), profiled)
        return data, sample_encoded_rows(data.problem.examples)


@dataclass(frozen=True, eq=False)
class _ProgressObserver(Observer):
    """Forwards only progress, so that a repeated pass does not repeat its messages."""

    observer: Observer

    def on_progress(self, task: str, done: float, total: float | None) -> None:
        self.observer.on_progress(task, done, total)


def prepare_training_data(request: TrainingRequest, with_optional: bool = False) -> TrainingData:
    """Make every pass over the data in this process."""
    return load_training_data(request, [request.source], LocalLoader(), with_optional)


def load_training_data(
    request: TrainingRequest, shards: Sequence[Source], loader: Loader, with_optional: bool
) -> TrainingData:
    """`with_optional` is as for `plan_model`."""
    spec = request.spec
    if spec.group is not None:
        request.check_slate_options()
    elif get_loss(spec.task).is_ranking and not spec.item_columns:
        raise FieldwiseError(
            f"`task` is {spec.task!r}, but there is no group. Name the column that identifies each "
            "slate with `group`, or give `item_columns` for a log of positives."
        )
    load = partial(_load_shards, loader, with_optional)
    return load_without_copies(request, shards, loader, load)


def load_without_copies(
    request: TrainingRequest,
    shards: Sequence[Source],
    loader: Loader,
    load: Callable[[TrainingRequest, Sequence[Source], float], tuple[TrainingData, RowSample]],
) -> TrainingData:
    """Call `load` with a request, its shards and a logit shift, and again if there are copies."""
    data, sample = load(request, shards, 0)
    # In a log of positives, a pair that recurs is another event. So is a row of another slate.
    has_repeats = data.target.group is not None or isinstance(request.source, WithNegatives)
    if request.spec.keep_copies or has_repeats:
        return data
    if data.validator is not None:
        sample = sample.merge(sample_encoded_rows(data.validator.examples))
    logit_shift = 0.0
    n_copies = 0
    for find_originals in partial(find_exact_originals, sample), find_partial_originals:
        originals = find_originals(data, request, shards, loader.map_shards)
        if originals is None:
            continue
        request = replace(
            _set_positive_class(request, data.target),
            validation_source=originals.validation_source,
            observer=_ProgressObserver(request.observer),
        )
        shards = originals.shards
        logit_shift += originals.logit_shift
        n_copies += originals.n_copies
        del data
        data, _ = load(request, shards, logit_shift)
    return replace(data, n_copies=n_copies) if n_copies else data


def _set_positive_class(request: TrainingRequest, target: Target) -> TrainingRequest:
    """A correction can change which class is the rarer, and so the default positive one."""
    if not (request.spec.has_class_labels and target.loss.is_classification):
        return request
    return replace(request, spec=replace(request.spec, pos_label=target.classes[1]))


def _load_shards(
    loader: Loader,
    with_optional: bool,
    request: TrainingRequest,
    shards: Sequence[Source],
    logit_shift: float,
) -> tuple[TrainingData, RowSample]:
    profile = loader.profile_shards(request, shards)
    weighting = Weighting()
    if profile.target.weight:
        # Rows were not grouped by a column of distinct values, such as a row number.
        columns = [
            name
            for name, counter in profile.column_counters.items()
            if counter.is_list or len(counter.estimate_counts()) < profile.n_rows
        ]
        map_shards = partial(loader.map_shards, shards=shards)
        weighting = choose_weighting(profile.target, columns, request, map_shards)
        if normalizer := weighting.normalizer:
            shards = [MappedSource(shard, normalizer) for shard in shards]
            request = _set_positive_class(request, profile.target)
            del profile
            profile = loader.profile_shards(request, shards)
    profiled = plan_model(request, profile, with_optional, shards, loader.map_shards)
    profiled = weighting.record_weighting(profiled, logit_shift)
    return loader.encode_shards(request, shards, profiled)
