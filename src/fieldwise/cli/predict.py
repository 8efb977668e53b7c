"""The `predict` command."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fieldwise.cli.options import (
    DataArgument,
    LocationValue,
    ModelArgument,
    ThreadsOption,
    WhereOption,
    add_read_options,
    check_output_path,
    create_path_option,
    list_source_paths,
)
from fieldwise.errors import FieldwiseWarning

if TYPE_CHECKING:
    from fieldwise.arrays import Float64Array
    from fieldwise.data.base.batch import Batch
    from fieldwise.data.readers.files import FileSource
    from fieldwise.data.readers.text import ReadOptions
    from fieldwise.model.model import Model


def _resolve_kept_names(batch: "Batch", keep: list[str]) -> list[str]:
    """Split each value of --keep at its commas, unless it is itself the name of a column."""
    names = []
    for text in keep:
        names += [text] if batch.find_column(text) is not None else text.split(",")
    return names


def _build_table(batch: "Batch", keep: list[str], scores: "Float64Array", is_parquet: bool) -> Any:
    """Return the columns in `keep` and then `scores`: for Parquet in Arrow, else in Polars."""
    import polars as pl

    from fieldwise.data.base.batch import make_unique_name
    from fieldwise.data.readers.formula_guard import SCORE_COLUMN

    if not keep:
        return pl.DataFrame({SCORE_COLUMN: scores})
    import pyarrow as pa

    from fieldwise.data.readers.columns import original_values

    requested_names = _resolve_kept_names(batch, keep)
    names = {original_values.resolve_original_name(batch, name): None for name in requested_names}
    score_column = pl.Series(make_unique_name(SCORE_COLUMN, names), scores)
    if not is_parquet:
        columns = [original_values.read_original_series(batch, name) for name in names]
        return pl.DataFrame([*columns, score_column])
    fields, arrays = zip(
        *(original_values.read_original_array(batch, name) for name in names), strict=True
    )
    table = pa.Table.from_arrays(list(arrays), schema=pa.schema(fields))
    return table.append_column(score_column.name, score_column.to_arrow())


def _iter_prediction_frames(
    model: "Model", source: "FileSource", keep: list[str], threads: int | None, is_parquet: bool
) -> Iterator[Any]:
    """Yield the result of `_build_table` for each batch."""
    has_warned = False
    for batch, raw_scores in model.score_batches(source, threads):
        if batch.first_empty_row_line and not has_warned:
            has_warned = True
            warnings.warn(
                f"{batch.origin}, line {batch.first_empty_row_line}: a row of empty cells gets no "
                "score. Add an id column and --keep it, to match the scores to the rows.",
                FieldwiseWarning,
                stacklevel=1,
            )
        predictions = model.target.compute_batch_predictions(batch, raw_scores)
        yield _build_table(batch, keep, predictions, is_parquet)


@add_read_options
def predict_rows(
    model_file: ModelArgument,
    data: DataArgument,
    output: Annotated[
        LocationValue | None, create_path_option("--output", "-o", help="Default: standard output.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(help="Write a table, with this column before the score.")
    ] = None,
    threads: ThreadsOption = None,
    where: WhereOption = None,
    *,
    read_options: "ReadOptions",
) -> None:
    """Print one score for each row, in order."""
    from fieldwise.cli.table_writer import is_parquet_path, write_table
    from fieldwise.data.readers.files import FileSource, await_columns, limit_read_ahead
    from fieldwise.model.model import load
    from fieldwise.progress import report_compilation

    model = load(model_file)
    read_options = replace(
        read_options, label=model.target.column, columns=tuple(model.encoder.training_columns)
    )
    kept_names = [name for text in keep or () for name in text.split(",")]
    source = await_columns(limit_read_ahead(FileSource(data, read_options, where)), kept_names)
    if output:
        check_output_path(output, model_file, *list_source_paths(source))
    with report_compilation():
        frames = _iter_prediction_frames(
            model, source, keep or [], threads, is_parquet_path(output)
        )
        write_table(frames, output, include_header=bool(keep), permissions_source=model_file)
