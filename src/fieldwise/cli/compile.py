"""The `compile` command."""

from typing import Annotated

from typer import Option

from fieldwise.cli.options import ThreadsOption


def compile_ahead_of_time(
    native: Annotated[
        bool, Option("--native", help="Compile for this CPU model only, instead of portably.")
    ] = False,
    threads: ThreadsOption = None,
) -> None:
    """Compile every kernel now, so that no later run waits for the compiler."""
    from fieldwise.kernels.compilation import compile_kernels

    n_kernels, cpu_names = compile_kernels(native, threads)
    print(f"Compiled {n_kernels} kernels for {' and '.join(cpu_names)}.")
