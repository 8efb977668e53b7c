"""Count the missing, unseen and out-of-range values in requests, and log any drift."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.encoding.drift.monitor import DriftCounts, select_sample_rows
from fieldwise.errors import DataError
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.serving.polling import logger
from fieldwise.serving.request_body import JsonObject

MAX_BUFFERED_RECORDS = 2000  # Bounds memory between two calls of `flush_records`.
MAX_SAMPLED_RECORDS = 64  # Counting a record costs as much as scoring it twice.
MIN_WINDOW_VALUES = 1000  # A warning needs a longer window than the requests of one user.


class ColumnCounts(NamedTuple):
    columns: Sequence[str]
    counts: Float64Array  # (4, columns): the arrays of a `DriftCounts`.


def count_records(loaded_model: LoadedModel, records: list[JsonObject]) -> ColumnCounts | None:
    """Count valid records that all have the same subset of the model's columns.

    The counts of many records are estimated from a sample.
    """
    monitor = loaded_model.drift_monitor
    if monitor is None or not records:
        return None
    encoder = loaded_model.model.encoder.base
    indices = select_sample_rows(len(records), MAX_SAMPLED_RECORDS)
    sample = [encoder.drop_foreign_keys(records[index]) for index in indices]
    absent_cells = dict.fromkeys(loaded_model.required_columns.difference(records[0]))
    if absent_cells:
        sample = [{**record, **absent_cells} for record in sample]
    # Dates from different requests can each be valid, but have conflicting formats.
    with suppress(DataError):
        counts = np.array(monitor.count_values(encoder.encode_records(sample), sample))
        if absent_cells:
            counts *= [column not in absent_cells for column in monitor.columns]
        return ColumnCounts(monitor.columns, np.round(counts * len(records) / len(sample)))
    return None


class DriftRecorder:
    """Passes a worker's counts to `export_counts`. Only the event loop may call its methods."""

    def __init__(
        self,
        get_loaded_model: Callable[[], LoadedModel],
        export_counts: Callable[[ColumnCounts], None],
    ) -> None:
        self._get_loaded_model = get_loaded_model
        self._export_counts = export_counts
        self._buffered_records: list[JsonObject] = []
        self._reset_model(get_loaded_model())

    def _reset_model(self, loaded_model: LoadedModel) -> None:
        self._loaded_model = loaded_model  # The model that scored the buffered records.
        self._window_counts: Float64Array | float = 0.0
        self._warning_keys: set[str] = set()

    def buffer_records(self, loaded_model: LoadedModel, records: list[JsonObject]) -> None:
        """Defer the counting of complete rows, so that a sample can represent many requests."""
        if loaded_model is not self._loaded_model:
            self._count_buffered_records()
            self._reset_model(loaded_model)
        self._buffered_records += records
        if len(self._buffered_records) >= MAX_BUFFERED_RECORDS:
            self._count_buffered_records()

    def flush_records(self) -> None:
        """Count the buffered records, and release a model that has been replaced."""
        self._count_buffered_records()
        self.buffer_records(self._get_loaded_model(), [])

    def _count_buffered_records(self) -> None:
        records, self._buffered_records = self._buffered_records, []
        if column_counts := count_records(self._loaded_model, records):
            self.add_counts(column_counts)

    def add_counts(self, column_counts: ColumnCounts) -> None:
        self._export_counts(column_counts)
        monitor = self._loaded_model.drift_monitor
        if monitor is None or monitor.columns != column_counts.columns:  # During a reload.
            return
        self._window_counts = window_counts = self._window_counts + column_counts.counts
        is_complete = DriftCounts(*window_counts).values >= MIN_WINDOW_VALUES  # By column.
        if not is_complete.any():
            return
        self._window_counts = window_counts * ~is_complete
        for key, message in monitor.describe_drift(DriftCounts(*window_counts * is_complete)):
            if key not in self._warning_keys:
                self._warning_keys.add(key)
                logger.warning("%s", message)
