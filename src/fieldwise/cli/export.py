"""The `export` command."""

import sys
from typing import Annotated, Literal, cast

from typer import Option

from fieldwise.cli.options import (
    LocationValue,
    ModelArgument,
    check_output_path,
    create_path_option,
)

TEXT_NOTICE = "The graph takes categories as strings, so it holds their text. --keys omits it."
KEYS_NOTICE = "The model is for scoring only, so the graph takes categories as int64 keys."


def export_model(
    model_file: ModelArgument,
    output: Annotated[
        LocationValue, create_path_option("--output", "-o", help="The file to write.")
    ],
    output_format: Annotated[
        Literal["onnx", "fieldwise"] | None,
        Option("--format", help="Default: onnx if the output ends in .onnx."),
    ] = None,
    bits: Annotated[Literal["32", "16", "8"], Option(help="The bits in each weight.")] = "32",
    keys: Annotated[
        bool, Option("--keys", help="ONNX: hold and take int64 keys, and not the values' text.")
    ] = False,
) -> None:
    """Write a model for scoring only: ONNX, or a smaller model file."""
    from fieldwise.interop import export_onnx, save_for_serving
    from fieldwise.model.model import load
    from fieldwise.model.quantization import Bits
    from fieldwise.system import format_bytes

    model = load(model_file)
    check_output_path(output, model_file)
    is_onnx = output_format == "onnx" if output_format else output.suffix.lower() == ".onnx"
    bit_count = cast(Bits, int(bits))
    if is_onnx:
        export_onnx(model, output, bit_count, keys=keys)
    else:
        save_for_serving(model, output, bit_count)
    input_size = format_bytes(model_file.stat().st_size)
    output_size = format_bytes(output.stat().st_size)
    print(f"Wrote {output}: {output_size}, from {input_size}.", file=sys.stderr)
    encoder = model.encoder
    if is_onnx and not keys and encoder.is_tabular:
        print(TEXT_NOTICE if encoder.get_vocabulary().has_texts else KEYS_NOTICE, file=sys.stderr)
