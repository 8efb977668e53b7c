"""The `import` command."""

import sys
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from fieldwise.cli.options import LocationValue, check_output_path, create_path_option
from fieldwise.errors import quote_value
from fieldwise.locations.paths import parse_location


def _parse_field_dims(text: str) -> list[int]:
    sizes = text.split(",")
    if not all(size.strip().isdecimal() for size in sizes):
        raise BadParameter(
            f"got {quote_value(text)}; expected comma-separated integers, as in 943,1682.",
            param_hint="--field-dims",
        )
    return list(map(int, sizes))


def import_model(
    file: Annotated[
        LocationValue,
        Argument(parser=parse_location, metavar="FILE", help="The external tool's model file."),
    ],
    tool: Annotated[
        Literal["libffm", "xlearn", "torchfm"], Option("--from", help="The tool that wrote it.")
    ],
    output: Annotated[
        LocationValue, create_path_option("--output", "-o", help="The model file to write.")
    ],
    no_norm: Annotated[
        bool, Option("--no-norm", help="xLearn: the model was trained with --no-norm.")
    ] = False,
    field_dims: Annotated[
        str | None, Option(help="torchfm: the size of each field, as in 943,1682.")
    ] = None,
    columns: Annotated[
        str | None, Option(help="torchfm: the name of each field, as in user,item.")
    ] = None,
) -> None:
    """Convert a model of libffm, xLearn or torchfm."""
    from fieldwise import interop

    if tool != "torchfm" and (field_dims or columns):
        raise BadParameter(f"--field-dims and --columns require --from torchfm, not {tool}.")
    field_sizes = _parse_field_dims(field_dims) if field_dims else None
    check_output_path(output, file)
    if tool == "libffm":
        model = interop.import_libffm(file)
    elif tool == "xlearn":
        model = interop.import_xlearn(file, normalise=not no_norm)
    else:
        column_names = columns.split(",") if columns else None
        model = interop.import_torchfm(file, field_sizes, column_names)

    normalizes_rows = model.training["normalised_rows"]
    if no_norm and normalizes_rows:
        raise BadParameter(f"{file} records that rows are normalized.", param_hint="--no-norm")
    model.save(output)
    summary = repr(model).strip("<>").removeprefix("Model: ")
    print(f"Wrote {output}: {summary}.", file=sys.stderr)
    if tool == "xlearn" and normalizes_rows:
        print(
            "xLearn does not record whether rows were normalized, so its default is assumed: they "
            "were. If the model was trained with --no-norm, import it again with --no-norm.",
            file=sys.stderr,
        )
    if tool == "torchfm" and not model.encoder.transforms:
        print(
            "The model takes global ids. Add --field-dims to score tables of indices.",
            file=sys.stderr,
        )
