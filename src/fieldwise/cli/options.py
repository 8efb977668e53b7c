"""Arguments, options and option groups that several commands have in common."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.locations.paths import Location, is_same_file, parse_location

if TYPE_CHECKING:
    from fieldwise.data.readers.files import FileSource
    from fieldwise.data.readers.text import ReadOptions
    from fieldwise.data.spec import DataSpec

    LocationValue = Location
else:
    LocationValue = object  # Typer rejects a union, and `Path` would collapse the "//" of a URL.

Command = Callable[..., None]


def create_path_option(*flags: str, help: str) -> Any:
    """Return an option for a `LocationValue`."""
    return Option(*flags, parser=parse_location, metavar="PATH", help=help)


ModelArgument = Annotated[
    LocationValue,
    Argument(parser=parse_location, metavar="MODEL", help="A model file, or its URL."),
]
DataArgument = Annotated[
    list[str],
    Argument(metavar="DATA", help="Files, directories, globs or URLs; - is standard input."),
]
WhereOption = Annotated[
    list[str] | None,
    Option(
        metavar="CONDITION",
        help="Read only the partitions that meet this, as in country=no or 'day>latest-7'.",
    ),
]
ValidWhereOption = Annotated[
    list[str] | None, Option(metavar="CONDITION", help="Like --where, for --valid.")
]
ThreadsOption = Annotated[
    int | None, Option(min=1, help="Default: the cores that the process may use.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
LabelOption = Annotated[
    str | None, Option(help="Default: the column that the model was trained on.")
]
WeightOption = Annotated[str | None, Option(help="A column of sample weights.")]

RESERVED_SEPARATORS = '"\r\n\0'
SIZE_PATTERN = r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b?"
SIZE_PREFIX_EXPONENTS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def create_option_group(
    parameter_name: str, build_value: Callable[..., Any]
) -> Callable[[Command], Command]:
    """Return a decorator that adds the parameters of `build_value` to a command, as options.

    The command receives the result of `build_value` as its argument `parameter_name`.
    """
    group_parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(build_value).parameters.values()
    ]

    def add_options(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            group_arguments = {
                parameter.name: arguments.pop(parameter.name) for parameter in group_parameters
            }
            command(**arguments, **{parameter_name: build_value(**group_arguments)})

        # Typer derives the options from the signature and the annotations.
        command_parameters = dict(inspect.signature(command).parameters)
        del command_parameters[parameter_name]
        parameters = [*command_parameters.values(), *group_parameters]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    return add_options


def parse_size(text: str) -> int:
    """Convert a size such as 500MB or 2GiB to bytes."""
    match = re.fullmatch(SIZE_PATTERN, text.strip().lower())
    if not match:
        raise BadParameter(f"got {quote_value(text)}; expected a size such as 500MB or 2GiB.")
    base = 1024 if match["binary"] else 1000
    return int(float(match["number"]) * base ** SIZE_PREFIX_EXPONENTS[match["prefix"]])


# The next two parsers import their registry on use, because it imports NumPy and --help must not.


def parse_task(name: str) -> str:
    from fieldwise.losses import get_loss

    return _validate_name(name, get_loss)


def parse_family(name: str) -> str:
    from fieldwise.model.family import get_family

    return _validate_name(name, get_family)


def _validate_name(name: str, look_up: Callable[[str], object]) -> str:
    """Return `name`, or raise the error of `look_up`, which lists the choices, as a usage error."""
    try:
        look_up(name)
    except FieldwiseError as error:
        raise BadParameter(str(error)) from None
    return name


def _parse_separator(text: str) -> str:
    separator = "\t" if text in ("tab", "\\t") else text
    if not separator:
        raise BadParameter("expected one or more characters, or 'tab'.", param_hint="--separator")
    if any(character in RESERVED_SEPARATORS for character in separator):
        raise BadParameter(
            f"got {quote_value(text)}; a quote, a line break or NUL cannot separate cells.",
            param_hint="--separator",
        )
    return separator


def _parse_assignments(texts: list[str] | None, flag: str, example: str) -> list[tuple[str, str]]:
    """Split each NAME=VALUE at its last equals sign, since a column name may contain one."""
    assignments = []
    for text in texts or ():
        name, equals_sign, value = text.rpartition("=")
        if not equals_sign:
            raise BadParameter(
                f"got {quote_value(text)}; expected NAME=VALUE, as in {example}.", param_hint=flag
            )
        assignments.append((name, value))
    return assignments


def _build_read_options(
    encoding: Annotated[
        str, Option(help="The encoding of text files.", show_default=False)
    ] = "utf-8-sig",
    separator: Annotated[
        str | None, Option(help="The cell separator, such as ';', '::' or 'tab'.")
    ] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a table names its columns.")
    ] = None,
    skip_lines: Annotated[int | None, Option(min=0, help="Lines to skip before a table.")] = None,
    decimal: Annotated[Literal[".", ","] | None, Option(help="The decimal mark.")] = None,
    date_order: Annotated[
        Literal["dmy", "mdy"] | None, Option(help="How to read 01/02/2024.")
    ] = None,
) -> "ReadOptions":
    from fieldwise.data.readers.text import ReadOptions

    return ReadOptions(
        encoding=encoding,
        separator=None if separator is None else _parse_separator(separator),
        header=header,
        skip_lines=skip_lines,
        decimal=decimal,
        date_order=date_order,
    )


def _build_data_spec(
    label: Annotated[
        str | None, Option(help="Default: 'label', or the first column if there is no header.")
    ] = None,
    task: Annotated[
        str | None,
        Option(
            parser=parse_task,
            metavar="<binary|regression|ranking>",
            help="Two classes, a quantity, or the order within a --group.",
            show_default="binary",
        ),
    ] = None,
    loss: Annotated[
        Literal["squared", "poisson", "tweedie"] | None,
        Option(help="For regression: poisson for counts, tweedie for amounts. Default: squared."),
    ] = None,
    power: Annotated[
        float | None, Option(help="Of the tweedie loss: at least 1 and below 2. Default: 1.5.")
    ] = None,
    exposure: Annotated[
        str | None, Option(help="For poisson or tweedie: a column that multiplies the prediction.")
    ] = None,
    group: Annotated[
        str | None, Option(help="For ranking: the column whose rows form one slate.")
    ] = None,
    threshold: Annotated[float | None, Option(help="Labels above this are positive.")] = None,
    pos_label: Annotated[
        str | None,
        Option(help="The positive class. Default: the label that is not negated, or the rarer."),
    ] = None,
    weight: WeightOption = None,
    weight_kind: Annotated[
        Literal["auto", "counts", "importance"],
        Option(help="Whether --weight counts events. auto: if the rows are grouped by label."),
    ] = "auto",
    impressions: Annotated[
        str | None, Option(help="A column of impression counts; the label then counts clicks.")
    ] = None,
    time_column: Annotated[
        str | None, Option(help="Validate on the latest rows by this column.")
    ] = None,
    field: Annotated[
        list[str] | None, Option(help="Pool columns: user=age,job. For libsvm, ids: user=0-99.")
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(help="Set a role: zip=category. Or text, number, date, list, list-sum, vector."),
    ] = None,
    ignore: Annotated[list[str] | None, Option(help="Comma-separated columns to ignore.")] = None,
    cross: Annotated[
        list[str] | None, Option(help="Combine columns: origin,destination. Default: selected.")
    ] = None,
    no_crosses: Annotated[bool, Option("--no-crosses", help="Select no crosses.")] = False,
    min_count: Annotated[
        int | None, Option(help="Values with a lower count get the fallback feature.")
    ] = None,
    keep_copies: Annotated[
        bool, Option("--keep-copies", help="Train on rows that look like copies of others.")
    ] = False,
) -> "DataSpec":
    from fieldwise.data.spec import DEFAULT_LOSS, DEFAULT_TASK, DataSpec
    from fieldwise.losses import DEFAULT_POWER

    field_members: dict[str, list[str]] = {}
    for field_name, members in _parse_assignments(field, "--field", "user=age,occupation"):
        field_members.setdefault(field_name, []).extend(members.split(","))
    column_roles = dict(_parse_assignments(column, "--column", "zip=category"))
    column_roles |= {name: "ignore" for names in ignore or () for name in names.split(",")}
    if cross and no_crosses:
        raise BadParameter("it contradicts --cross. Give only one.", param_hint="--no-crosses")
    named_crosses = [names.split(",") for names in cross or ()]
    return DataSpec(
        label=label,
        task=task or DEFAULT_TASK,  # type: ignore[arg-type]  # `parse_task` has validated it.
        loss=loss or DEFAULT_LOSS,
        power=DEFAULT_POWER if power is None else power,
        exposure=exposure,
        group=group,
        threshold=threshold,
        pos_label=pos_label,
        weight=weight,
        weight_kind=weight_kind,
        keep_copies=keep_copies,
        impressions=impressions,
        time_column=time_column,
        fields=field_members,
        columns=column_roles,
        min_count=min_count,
        crosses=None if no_crosses else named_crosses or "auto",
    )


add_read_options = create_option_group("read_options", _build_read_options)
add_spec_options = create_option_group("spec", _build_data_spec)


def open_validation_files(
    paths: list[str] | None, read_options: "ReadOptions", where: list[str] | None
) -> "FileSource | None":
    from fieldwise.data.readers.files import FileSource

    if where and not paths:
        raise BadParameter("it requires --valid.", param_hint="--valid-where")
    return FileSource(paths, read_options, where) if paths else None


def list_source_paths(*sources: "FileSource | None") -> list[Location]:
    return [file.path for source in sources if source is not None for file in source.files]


def check_output_path(output_path: Location, *input_paths: Location) -> None:
    """Raise `FieldwiseError` if `output_path` is not writable, or is one of `input_paths`."""
    from fieldwise.system import check_writable

    if any(is_same_file(output_path, path) for path in input_paths):
        raise FieldwiseError(
            f"{output_path} is also an input, and would be overwritten. Choose another output."
        )
    check_writable(output_path)
