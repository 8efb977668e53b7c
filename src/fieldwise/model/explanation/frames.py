"""Build the frames of `Model.explain` and `Model.importance`.

Only operations on single Series are used: see `data.readers.polars_frames`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.data.base.batch import Batch, Source
from fieldwise.data.caching.source import open_scored_source
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.readers.files import open_source
from fieldwise.data.readers.frames import get_library_name
from fieldwise.data.readers.polars_frames import concat_frames
from fieldwise.errors import DataError
from fieldwise.model.explanation.contributions import Decomposer
from fieldwise.model.explanation.field_values import format_field_values
from fieldwise.model.explanation.mean_row import compute_mean_row
from fieldwise.model.top_k import select_top_k
from fieldwise.system import get_available_memory

if TYPE_CHECKING:
    import polars as pl

PAIR_SEPARATOR = " \N{MULTIPLICATION SIGN} "
KINDS = ("field", "pair", "rest", "bias")
FIELD, PAIR, REST, BIAS = range(len(KINDS))
NO_FIELD = -1

MAX_BLOCK_CELLS = 1 << 17  # Bounds the Python strings and the index arrays in memory at once.
BYTES_PER_LINE = 150  # Of an explanation with short names and values, while it is concatenated.
# With more parts for each row, the result is many times the size of the input,
MAX_UNRESTRICTED_PARTS = 100
MAX_RESTRICTED_LINES = 5_000_000  # so it is limited to under a gigabyte.


def explain_rows(decomposer: Decomposer, data: Any, top: int | None = None) -> Any:
    """See `Model.explain`."""
    if top is not None and (not isinstance(top, (int, np.integer)) or top < 1):
        raise DataError(f"top is {top!r}. Give an integer of 1 or more, or None for all parts.")
    encoder = decomposer.scorer.encoder
    n_selected = int(min(top or decomposer.n_parts, decomposer.n_parts))
    source = _open_rows(encoder, data)
    if not isinstance(source, Mapping):
        _check_result_size(source, n_selected)
    block_size = max(1, MAX_BLOCK_CELLS // max(encoder.n_fields, n_selected))
    frames = []
    first_row = 0
    for batch, rows in _iter_blocks(encoder, source, block_size):
        field_values = format_field_values(encoder, batch, rows)
        frames.append(_explain_block(decomposer, rows, field_values, n_selected, first_row))
        first_row += len(rows)
    if not frames:
        no_rows = Rows.from_dense(np.empty((0, encoder.n_fields), np.int32))
        frames.append(_explain_block(decomposer, no_rows, [], n_selected, first_row))
    return _convert_to_input_library(concat_frames(frames), data)


def _check_result_size(source: Source, n_selected: int) -> None:
    """Count the rows before any is explained, and raise `DataError` if there are too many."""
    max_lines = get_available_memory() // BYTES_PER_LINE
    if n_selected > MAX_UNRESTRICTED_PARTS:
        max_lines = min(max_lines, MAX_RESTRICTED_LINES)
    max_rows = max(1, max_lines // n_selected)
    n_rows = 0
    for load_batch in source.iter_batch_loaders():
        n_rows += len(load_batch())
        if n_rows > max_rows:
            raise DataError(
                f"{source.name} has over {max_rows:,} rows, and with {n_selected:,} parts each, "
                f"the explanation would exceed the limit of {max_lines:,} lines. "
                "Keep fewer parts with top, or explain fewer rows in one call."
            )


def _select_parts(contributions: Float64Array, n_selected: int) -> Int64Array:
    """Return the indices of each row's largest parts, in descending order of magnitude."""
    magnitudes = np.nan_to_num(np.abs(contributions), copy=False)
    if n_selected == contributions.shape[1]:
        return np.argsort(-magnitudes, axis=1, kind="stable")
    _, _, parts = select_top_k(magnitudes, n_selected)
    return parts.reshape(-1, n_selected)


def _explain_block(
    decomposer: Decomposer, rows: Rows, field_values: list[str], n_selected: int, first_row: int
) -> "pl.DataFrame":
    """Return the explanation of `rows`. `field_values` is (rows, fields), flattened."""
    import polars as pl

    trailing_kinds = [BIAS] if n_selected == decomposer.n_parts else [REST, BIAS]
    shape = len(rows), n_selected + len(trailing_kinds)
    contributions = np.full(shape, decomposer.bias)
    parts = np.empty((len(rows), n_selected), np.int64)
    chunk = slice(0)
    for all_contributions in decomposer.iter_contributions(rows):
        chunk = slice(chunk.stop, chunk.stop + len(all_contributions))
        parts[chunk] = _select_parts(all_contributions, n_selected)
        selected = np.take_along_axis(all_contributions, parts[chunk], axis=1)
        contributions[chunk, :n_selected] = selected
        if REST in trailing_kinds:
            contributions[chunk, n_selected] = all_contributions.sum(axis=1) - selected.sum(axis=1)

    left_fields, right_fields, kinds = np.full((3, *shape), NO_FIELD)
    left_fields[:, :n_selected] = decomposer.left_fields[parts]
    right_fields[:, :n_selected] = decomposer.right_fields[parts]
    kinds[:] = np.where(left_fields == right_fields, FIELD, PAIR)
    kinds[:, n_selected:] = trailing_kinds
    is_trailing = left_fields == NO_FIELD
    row_indices = np.arange(len(rows))[:, None]

    def join_by_part(texts: Sequence[str | None], offsets: Any, trailing_indices: Any) -> Any:
        left_indices = np.where(is_trailing, trailing_indices, offsets + left_fields).ravel()
        right_indices = np.where(is_trailing, trailing_indices, offsets + right_fields).ravel()
        return _join_texts(texts, left_indices, right_indices)

    names = [*decomposer.scorer.encoder.field_names, *KINDS]
    return pl.DataFrame(
        {
            "row": np.repeat(first_row + row_indices, shape[1]),
            "kind": pl.Series(KINDS).gather(kinds.ravel()),
            "part": join_by_part(names, 0, rows.n_fields + kinds),
            "value": join_by_part(
                [*field_values, None], row_indices * rows.n_fields, len(field_values)
            ),
            "contribution": contributions.ravel(),
        }
    )


def _join_texts(
    texts: Sequence[str | None], left_indices: Int64Array, right_indices: Int64Array
) -> "pl.Series":
    """Join the two texts of each part. A part whose indices are equal has only one."""
    import polars as pl

    series = pl.Series([*texts, "", PAIR_SEPARATOR], dtype=pl.String)
    is_pair = left_indices != right_indices
    empty_index = len(texts)
    return (
        series.gather(left_indices)
        + series.gather(empty_index + is_pair)
        + series.gather(np.where(is_pair, right_indices, empty_index))
    )


class ImportanceAccumulator:
    """Accumulates the mean and the standard deviation of each part's contribution over rows.

    Importance is the standard deviation, not the mean magnitude: a contribution that is constant
    over the rows is equivalent to a change of the bias, however large it is.
    """

    def __init__(self, decomposer: Decomposer) -> None:
        self.decomposer = decomposer
        self.n_rows = 0
        self._sums = np.zeros(decomposer.n_parts)
        self._squared_sums = np.zeros(decomposer.n_parts)

    def add_rows(self, rows: Rows) -> None:
        """Include rows from the scorer's encoder."""
        self.n_rows += len(rows)
        for contributions in self.decomposer.iter_contributions(rows):
            self._sums += contributions.sum(axis=0)
            self._squared_sums += np.square(contributions).sum(axis=0)

    @property
    def mean_contributions(self) -> Float64Array:
        return self._sums / self.n_rows

    @property
    def standard_deviations(self) -> Float64Array:
        return np.sqrt(np.maximum(self._squared_sums / self.n_rows - self.mean_contributions**2, 0))

    @property
    def variance_fractions(self) -> Float64Array:
        variances = self.standard_deviations**2
        return variances / (np.sum(variances) or 1)

    def to_frame(self) -> "pl.DataFrame":
        """Return a row for each part, in descending order of importance."""
        import polars as pl

        decomposer = self.decomposer
        parts = np.argsort(-self.standard_deviations, kind="stable")
        left_fields, right_fields = decomposer.left_fields[parts], decomposer.right_fields[parts]
        columns = {
            "kind": pl.Series(KINDS).gather(np.where(left_fields == right_fields, FIELD, PAIR)),
            "part": _join_texts(decomposer.scorer.encoder.field_names, left_fields, right_fields),
            "importance": self.standard_deviations[parts],
            "share": self.variance_fractions[parts],
            "mean": self.mean_contributions[parts],
        }
        return pl.DataFrame(columns)


def accumulate_importance(
    decomposer: Decomposer, iter_rows: Callable[[], Iterable[Rows]]
) -> ImportanceAccumulator:
    """An imported model has no record of its training rows, so it is centered on these rows."""
    scorer = decomposer.scorer
    if not scorer.encoder.has_vocabulary:
        decomposer = Decomposer(scorer, compute_mean_row(scorer.encoder, iter_rows()))
    accumulator = ImportanceAccumulator(decomposer)
    for rows in iter_rows():
        accumulator.add_rows(rows)
    return accumulator


def compute_importance(decomposer: Decomposer, data: Any) -> Any:
    """See `Model.importance`."""
    encoder = decomposer.scorer.encoder
    source = _open_rows(encoder, data)
    accumulator = accumulate_importance(
        decomposer, lambda: (rows for _, rows in _iter_encoded_batches(encoder, source))
    )
    if not accumulator.n_rows:
        raise DataError("The data has no rows. Give rows like those that the model will score.")
    return _convert_to_input_library(accumulator.to_frame(), data)


def _open_rows(encoder: Encoder, data: Any) -> Source | Mapping[Any, Any]:
    """A dict is one row."""
    return data if isinstance(data, Mapping) else open_scored_source(encoder.open_source(data))


def _iter_encoded_batches(
    encoder: Encoder, source: Source | Mapping[Any, Any]
) -> Iterator[tuple[Batch | None, Rows]]:
    """Yield each batch with its encoded rows.

    The dict of a non-tabular encoder may hold weighted features, not cells, so it has no batch.
    """
    if isinstance(source, Mapping):
        if not encoder.is_tabular:
            yield None, encoder.encode_records([source])
            return
        source = open_source([source])
    for load_batch in source.iter_batch_loaders():
        batch = encoder.align_columns(load_batch())
        batch = replace(batch, read_column_at=cache(batch.read_column_at))
        rows = encoder.encode(batch)
        encoder.warn_about_drift(rows, batch)
        yield batch, rows


def _iter_blocks(
    encoder: Encoder, source: Source | Mapping[Any, Any], block_size: int
) -> Iterator[tuple[Batch | None, Rows]]:
    """Like `_iter_encoded_batches`, with at most `block_size` rows at a time."""
    for batch, rows in _iter_encoded_batches(encoder, source):
        for start in range(0, len(rows), block_size):
            indices = np.arange(start, min(start + block_size, len(rows)))
            yield None if batch is None else batch.take(indices), rows.take(indices)


def _convert_to_input_library(frame: "pl.DataFrame", data: Any) -> Any:
    """Convert `frame` to pandas if `data` is a pandas object."""
    if get_library_name(data) != "pandas":
        return frame
    import pandas as pd

    return pd.DataFrame({column.name: column.to_numpy() for column in frame})
