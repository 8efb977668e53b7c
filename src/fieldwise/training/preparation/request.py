"""The arguments that every training entry point takes, with their defaults applied."""

from dataclasses import dataclass
from typing import Any, Self

from fieldwise.data.base.batch import Source, normalize_name
from fieldwise.data.caching.source import (
    fill_cache,
    find_all_columns,
    open_cached_source,
    open_scored_source,
)
from fieldwise.data.encoding.target import DEFAULT_LABEL_COLUMN
from fieldwise.data.profiling.profile import read_first_batch
from fieldwise.data.spec import DataSpec
from fieldwise.errors import FieldwiseError
from fieldwise.system import resolve_thread_count
from fieldwise.training.base.observer import Observer
from fieldwise.training.settings import Settings


def list_unused_columns(spec: DataSpec) -> list[str]:
    """Return the columns whose role is `ignore`, and which no other option of `spec` names."""
    options = spec.weight, spec.impressions, spec.exposure, spec.time_column, spec.group
    label = spec.label or DEFAULT_LABEL_COLUMN
    used_names = [label, *options, spec.context_id, *(spec.item_columns or ())]
    normalized_names = {normalize_name(str(name)) for name in used_names if name is not None}
    return [
        name
        for name, role in spec.columns.items()
        if role == "ignore" and isinstance(name, str)
        if normalize_name(name) not in normalized_names
    ]


@dataclass(frozen=True, eq=False)
class TrainingRequest:
    source: Source
    validation_source: Source | None
    spec: DataSpec
    settings: Settings
    observer: Observer

    @classmethod
    def open(
        cls,
        data: Any,
        spec: DataSpec | None = None,
        settings: Settings | None = None,
        valid: Any = None,
        observer: Observer | None = None,
    ) -> Self:
        """Open the sources, so that each is read once. The parameters are those of `fit`."""
        spec = spec or DataSpec()
        settings = settings or Settings()
        source = open_cached_source(data, list_unused_columns(spec))
        validation_source = None
        if valid is not None:
            # Fail before the pass over the training data, which may need the same connection.
            validation_source = open_scored_source(valid)
            fill_cache(validation_source, resolve_thread_count(settings.threads))
            read_first_batch(validation_source)
        request = cls(source, validation_source, spec, settings, observer or Observer())
        label = None if spec.item_columns else spec.label
        find_all_columns(source, request.threads, request.report_rows_read, label)
        return request

    def check_slate_options(self) -> None:
        """Refuse the options that cannot be applied to slates."""
        settings = self.settings
        conflicts = [
            (settings.solver == "bayes", "The sampler has no ranking loss", "solver"),
            (settings.negative_rate != 1, "A ranker's scores are not rates", "negative_rate"),
            (bool(self.spec.impressions), "A row of a slate is one impression", "impressions"),
        ]
        for is_given, cause, option in conflicts:
            if is_given:
                raise FieldwiseError(f"{cause}. With a group column, leave out `{option}`.")

    @property
    def threads(self) -> int:
        return resolve_thread_count(self.settings.threads)

    def report_rows_read(self, row_count: int) -> None:
        self.observer.on_progress("Reading", row_count, None)
