"""The options that give `evaluate` and `report` a baseline: a model, or another tool's scores."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from fieldwise.cli.options import LocationValue, create_option_group, create_path_option


@dataclass(frozen=True, slots=True)
class BaselineFlags:
    model_file: LocationValue | None
    score_paths: list[str] | None
    column: str | None
    scale: str | None
    scored_class: str | None

    @property
    def score_flags(self) -> dict[str, object]:
        """The value of each option that gives scores, by its flag."""
        return {"--against-scores": self.score_paths, "--against-column": self.column}

    @property
    def is_given(self) -> bool:
        return self.model_file is not None or any(self.score_flags.values())

    def open_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of `evaluate` and `write_report`."""
        from fieldwise.model.model import load
        from fieldwise.training.analysis.score_files import open_score_files

        return {
            "against": load(self.model_file) if self.model_file else None,
            "against_scores": open_score_files(self.score_paths) if self.score_paths else None,
            "against_column": self.column,
            "against_scale": self.scale,
            "against_class": self.scored_class,
        }


def _build_baseline_flags(
    against: Annotated[
        LocationValue | None,
        create_path_option(help="A baseline model: report the differences, with their intervals."),
    ] = None,
    against_scores: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Another tool's score for each row of DATA, as the baseline."),
    ] = None,
    against_column: Annotated[
        str | None,
        Option(help="The column of those scores: in that file if it is given, and else in DATA."),
    ] = None,
    against_scale: Annotated[
        Literal["prediction", "raw", "rate", "rank"] | None,
        Option(
            help="raw: those scores are logits. rate: they exclude the exposure. "
            "rank: they only order the rows of a --group."
        ),
    ] = None,
    against_class: Annotated[
        str | None, Option(help="The class that those scores are for. Default: the positive one.")
    ] = None,
) -> BaselineFlags:
    flags = BaselineFlags(against, against_scores, against_column, against_scale, against_class)
    has_scores = any(flags.score_flags.values())
    if against is not None and has_scores:
        raise BadParameter(
            "it cannot be combined with --against-scores or --against-column.",
            param_hint="--against",
        )
    for flag, value in ("--against-scale", against_scale), ("--against-class", against_class):
        if value is not None and not has_scores:
            raise BadParameter("it requires --against-scores or --against-column.", param_hint=flag)
    return flags


add_baseline_options = create_option_group("baseline", _build_baseline_flags)
