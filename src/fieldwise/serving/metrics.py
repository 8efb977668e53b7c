"""Prometheus metrics, summed over the workers."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, values
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from fieldwise.data.encoding.drift.monitor import DriftCounts
from fieldwise.serving.config import METRICS_DIRECTORY_ENV_VAR
from fieldwise.serving.drift_recorder import ColumnCounts, DriftRecorder
from fieldwise.serving.handlers import STATUS_OK, HandlerResult
from fieldwise.serving.private_directory import PinnedFile, ensure_private_directory
from fieldwise.serving.snapshot_reader import SnapshotReader

# In seconds. The client's default buckets start at 5 ms, far above the time of one prediction.
LATENCY_BUCKETS = 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0
# The name and the description of a counter for each array of `DriftCounts`, in order.
VALUE_COUNTERS = (
    ("fieldwise_values", "Values in scored requests."),
    ("fieldwise_missing_values", "Values that were missing."),
    ("fieldwise_unseen_values", "Categories that were unseen or rare in training."),
    ("fieldwise_out_of_range_values", "Numbers and dates outside the training range."),
)


class _ModelCollector(Collector):
    """Reports the model and the catalogue of the worker that handles the scrape."""

    def __init__(self, snapshot_reader: SnapshotReader) -> None:
        self._snapshot_reader = snapshot_reader

    def collect(self) -> Iterator[Metric]:
        model_id = self._snapshot_reader.loaded_model.model_id
        yield InfoMetricFamily("fieldwise_model", "The model being served.", {"id": model_id})
        yield GaugeMetricFamily(
            "fieldwise_model_stale",
            "1 if the latest model file could not be loaded.",
            self._snapshot_reader.is_stale,
        )
        if status := self._snapshot_reader.catalogue_status:
            labels = {"id": status.catalogue_id}
            yield InfoMetricFamily("fieldwise_catalogue", "The catalogue being served.", labels)
            yield GaugeMetricFamily(
                "fieldwise_catalogue_items", "Items in the catalogue.", status.item_count
            )
            yield GaugeMetricFamily(
                "fieldwise_catalogue_stale",
                "1 if the latest items file could not be loaded.",
                self._snapshot_reader.is_catalogue_stale,
            )


class _FractionCollector(Collector):
    """Adds the ratios of `VALUE_COUNTERS` to the metrics of another collector."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def collect(self) -> Iterator[Metric]:
        metrics = list(self._collector.collect())
        counts = {
            (sample.name, sample.labels["column"]): sample.value
            for metric in metrics
            for sample in metric.samples
            if "column" in sample.labels
        }
        total_name, *names = (f"{name}_total" for name, _ in VALUE_COUNTERS)
        fractions = GaugeMetricFamily(
            "fieldwise_drift_ratio",
            "The fraction of a column's values since the server started.",
            labels=["column", "kind"],
        )
        for (counter_name, column), total in counts.items():
            if counter_name == total_name and total:
                for name, kind in zip(names, DriftCounts._fields[1:], strict=True):
                    fractions.add_metric([column, kind], counts.get((name, column), 0) / total)
        yield from (*metrics, fractions)


class ServerMetrics:
    """Any thread may call `render_text`. The other methods belong to the event loop."""

    def __init__(self, snapshot_reader: SnapshotReader) -> None:
        self.drift_recorder = DriftRecorder(
            lambda: snapshot_reader.loaded_model, self._export_value_counts
        )
        directory = os.environ.get(METRICS_DIRECTORY_ENV_VAR)
        self._directory = Path(directory) if directory else None
        worker_registry = self._create_metrics()
        self._registry = CollectorRegistry()
        self._registry.register(_ModelCollector(snapshot_reader))
        self._registry.register(
            _FractionCollector(MultiProcessCollector(None) if directory else worker_registry)
        )
        paths = self._directory.glob(f"*_{os.getpid()}.db") if self._directory else ()
        self._files = list(map(PinnedFile, paths))

    def _create_metrics(self) -> CollectorRegistry:
        registry = CollectorRegistry()
        latency_histogram = Histogram(
            "fieldwise_request_seconds",
            "Time to handle a request.",
            ["path", "status"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        score_counter = Counter("fieldwise_scores", "Scores returned.", ["path"], registry=registry)
        value_counters = [Counter(*item, ["column"], registry=registry) for item in VALUE_COUNTERS]
        self._get_latency_histogram = cache(latency_histogram.labels)
        self._get_score_counter = cache(score_counter.labels)
        self._get_value_counters = cache(
            lambda column: [counter.labels(column) for counter in value_counters]
        )
        # With several workers, the first labels of each type of metric open that type's file.
        self._get_latency_histogram("/predict", STATUS_OK)
        self._get_score_counter("/predict")
        return registry

    def restore_missing_files(self) -> None:
        """Write this worker's metric files again if they were removed, with their counts."""
        if self._directory is None:
            return
        ensure_private_directory(self._directory)
        n_restored = 0
        try:
            for file in self._files:
                n_restored += file.restore_if_missing()
        finally:
            if n_restored:
                values.ValueClass = values.MultiProcessValue()  # The old one maps the old files.
                self._create_metrics()

    def record_request(self, path: str, result: HandlerResult, seconds: float) -> None:
        self._get_latency_histogram(path, result.status).observe(seconds)
        self._get_score_counter(path).inc(result.n_scores)
        for column_counts in result.column_counts:
            self.drift_recorder.add_counts(column_counts)

    def _export_value_counts(self, column_counts: ColumnCounts) -> None:
        columns, counts = column_counts
        for column, increments in zip(columns, counts.T.tolist(), strict=True):
            for counter, increment in zip(
                self._get_value_counters(column), increments, strict=True
            ):
                if increment:
                    counter.inc(increment)

    def render_text(self) -> bytes:
        """Return the metrics in the Prometheus text format."""
        return generate_latest(self._registry)
