"""The `train` command."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import BadParameter, Exit, Option

from fieldwise.cli.options import (
    DataArgument,
    LocationValue,
    ThreadsOption,
    ValidWhereOption,
    WhereOption,
    add_read_options,
    add_spec_options,
    check_output_path,
    create_option_group,
    create_path_option,
    list_source_paths,
    open_validation_files,
    parse_family,
    parse_size,
)
from fieldwise.cli.positives_options import PositivesOptions, add_positives_options
from fieldwise.cli.ranking_options import open_optional_source

if TYPE_CHECKING:
    from fieldwise.data.readers.text import ReadOptions
    from fieldwise.data.spec import DataSpec
    from fieldwise.model.model import Model
    from fieldwise.training.settings import Settings

EXIT_INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it.


def _build_settings(
    solver: Annotated[
        Literal["auto", "sgd", "bayes"], Option(help="auto selects bayes for a small problem.")
    ] = "auto",
    family: Annotated[
        str | None,
        Option(
            parser=parse_family,
            metavar="<ffm|fm|poly2|linear>",
            help="The model family. Default: ffm.",
        ),
    ] = None,
    factors: Annotated[
        int | None, Option(help="The number of factors, k. Default: from the data.")
    ] = None,
    epochs: Annotated[int | None, Option(help="The maximum number of epochs.")] = None,
    learning_rate: Annotated[float | None, Option(help="For sgd. Default: from the data.")] = None,
    l2: Annotated[float | None, Option(help="For sgd. Default: from the data.")] = None,
    patience: Annotated[
        int | None, Option(help="Epochs without improvement before sgd stops.")
    ] = None,
    valid_fraction: Annotated[
        float | None,
        Option(help="The fraction of rows to validate on. Default: 0.1, or 0 with --resume."),
    ] = None,
    effort: Annotated[
        float | None, Option(help="Scales the work of the sampler and of the search. Default: 1.")
    ] = None,
    negative_rate: Annotated[
        float | None,
        Option(help="The fraction of negative rows kept. Default: 1, or that of --resume."),
    ] = None,
    max_memory: Annotated[
        int | None,
        Option(
            parser=parse_size,
            metavar="SIZE",
            help="Merge the rarest values until the weights fit in SIZE, such as 2GB.",
        ),
    ] = None,
    seed: Annotated[int, Option(help="The same seed gives the same model.")] = 0,
    threads: ThreadsOption = None,
    device: Annotated[str, Option(help="cpu, or cuda for gradient steps on a GPU.")] = "cpu",
) -> "Settings":
    from fieldwise.devices import create_backend_factory
    from fieldwise.training.settings import Settings

    # An update distinguishes the defaults of these from equal values that are given.
    optional: dict[str, Any] = {
        "family": family,
        "validation_fraction": valid_fraction,
        "effort": effort,
        "negative_rate": negative_rate,
    }
    return Settings(
        **{name: value for name, value in optional.items() if value is not None},
        solver=solver,
        n_factors=factors,
        max_epochs=epochs,
        learning_rate=learning_rate,
        l2=l2,
        patience=patience,
        max_memory=max_memory,
        seed=seed,
        threads=threads,
        backend=create_backend_factory(device),
    )


add_settings_options = create_option_group("settings", _build_settings)


def _check_ray_options(
    workers: int | None,
    ray_address: str | None,
    item_columns: str | None,
) -> None:
    if workers is None:
        if ray_address is not None:
            raise BadParameter("pass the number of --workers too.", param_hint="--ray-address")
        return
    if item_columns is not None:
        raise BadParameter(
            "it runs on one machine. Leave out --workers.", param_hint="--item-columns"
        )


def _select_fit_function(
    initial_model: "Model | None", workers: int | None, ray_address: str | None
) -> Callable[..., "Model"]:
    """Return a function with the parameters of `fit`: an update, a Ray run or a local run."""
    if workers is not None:
        from fieldwise import distributed

        if initial_model is None:
            return partial(distributed.fit, workers=workers, address=ray_address)
        return partial(distributed.update, initial_model, workers=workers, address=ray_address)
    if initial_model is not None:
        from fieldwise.training.update import update

        return partial(update, initial_model)
    from fieldwise.training.fit import fit

    return fit


def _format_summary(model: "Model", output: LocationValue) -> str:
    """Describe the saved epoch, its metrics and how they were estimated."""
    from fieldwise.progress import format_metrics

    training = model.training
    best_epoch = training["best_epoch"]
    if not best_epoch:
        return f"Saved part of the first epoch to {output}."
    if training["validation_rows"]:
        estimation_method = "validation"
    elif "updates" in training:
        estimation_method = "progressive"
    else:
        estimation_method = "leave-one-out"
    summary = f"Saved epoch {best_epoch} to {output}"
    if training.get("refitted"):
        summary += ", after a refit on all rows. Before the refit"
    metrics = format_metrics(training["metrics"])
    return f"{summary}: {estimation_method} {metrics}" if metrics else f"{summary}."


@add_read_options
@add_settings_options
@add_spec_options
@add_positives_options
def train_model(
    data: DataArgument,
    output: Annotated[
        LocationValue, create_path_option("--output", "-o", help="The model file to write.")
    ],
    where: WhereOption = None,
    valid: Annotated[list[str] | None, Option(help="Validation rows, for early stopping.")] = None,
    valid_where: ValidWhereOption = None,
    resume: Annotated[
        LocationValue | None,
        create_path_option(help="A model to continue training, on these new rows."),
    ] = None,
    checkpoint_every: Annotated[
        float, Option(metavar="SECONDS", help="Save OUTPUT.checkpoint at this interval.")
    ] = 60,
    workers: Annotated[
        int | None, Option(help="Train on this many Ray workers, each with --threads.")
    ] = None,
    ray_address: Annotated[
        str | None, Option(help="The Ray cluster to join. Default: a private one.")
    ] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    *,
    positives: PositivesOptions,
    spec: "DataSpec",
    settings: "Settings",
    read_options: "ReadOptions",
) -> None:
    """Train a model on a table, or on libffm or libsvm text.

    If a run is killed, the same command resumes from its last checkpoint.
    """
    from fieldwise.cli.model_output import open_model_output
    from fieldwise.data.readers.files import FileSource
    from fieldwise.model.model import load
    from fieldwise.progress import open_observer, print_positive_label
    from fieldwise.streams import RemoteError, is_stream
    from fieldwise.training.driver import Interrupted

    _check_ray_options(workers, ray_address, positives.item_columns)
    with open_model_output(output, resume) as model_output:
        initial_model = load(resume) if resume else None
        fit_model = _select_fit_function(initial_model, workers, ray_address)

        label = spec.label or (initial_model.target.column if initial_model else None)
        read_options = replace(read_options, label=label)
        training_files = FileSource(data, read_options, where)
        validation_files = open_validation_files(valid, read_options, valid_where)
        item_files = open_optional_source(positives.items, read_options)
        check_output_path(output, *list_source_paths(training_files, validation_files, item_files))

        spec, training_source, validation_source = positives.apply_options(
            spec, settings, initial_model, training_files, validation_files
        )
        if item_files is not None:
            fit_model = partial(fit_model, items=item_files)

        checkpoint_path = (
            None if is_stream(output) else output.with_name(f"{output.name}.checkpoint")
        )
        settings = replace(
            settings, checkpoint=checkpoint_path, checkpoint_seconds=checkpoint_every
        )
        try:
            with open_observer(verbose=not quiet) as observer:
                model = fit_model(training_source, spec, settings, validation_source, observer)
        except Interrupted as interruption:
            path = model_output.save_interrupted(interruption.model)
            print(f"Interrupted. {_format_summary(interruption.model, path)}")
            if path != output:
                print(f"{output} is unchanged.")
            raise Exit(EXIT_INTERRUPTED) from None
        model_output.save_completed(model)
        if checkpoint_path is not None:
            with suppress(RemoteError):  # A writer may have no permission to delete.
                checkpoint_path.unlink(missing_ok=True)
    if quiet and model.target.classes != (0, 1):
        print_positive_label(model.target)
    print(_format_summary(model, output))
