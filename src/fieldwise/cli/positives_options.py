"""The option group of `train` for a log of positives."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from fieldwise.cli.options import create_option_group

if TYPE_CHECKING:
    from fieldwise.data.base.batch import Source
    from fieldwise.data.spec import DataSpec
    from fieldwise.model.model import Model
    from fieldwise.training.settings import Settings


@dataclass(frozen=True, slots=True)
class PositivesOptions:
    item_columns: Annotated[
        str | None, Option(help="For a log of positives: the item's id, then its other columns.")
    ] = None
    context_id: Annotated[
        str | None, Option(help="For positives: the id of a user or session. Default: inferred.")
    ] = None
    items: Annotated[
        list[str] | None, Option(help="For positives: the catalogue, with the item columns.")
    ] = None
    negatives: Annotated[
        int | None, Option(help="Train a classifier on this many negatives for each positive.")
    ] = None

    def apply_options(
        self,
        spec: "DataSpec",
        settings: "Settings",
        model: "Model | None",
        training: "Source",
        validation: "Source | None",
    ) -> tuple["DataSpec", "Source", "Source | None"]:
        """Return the spec and the sources to train with. `model` is the one to update."""
        given: dict[str, Any] = {
            "item_columns": None if self.item_columns is None else self.item_columns.split(","),
            "context_id": self.context_id,
            "negatives": self.negatives,
        }
        given = {name: value for name, value in given.items() if value is not None}
        if model is not None and model.target.item_columns:
            if self.negatives is not None:
                raise BadParameter("this model samples none. Omit it.", param_hint="--negatives")
            given.setdefault("item_columns", model.target.item_columns)
            return replace(spec, **given), training, validation
        sampling = (model.training.get("sampling", {}) if model and given else {}) | given
        if "item_columns" not in sampling:
            for name in "negatives", "context_id", "items":
                if getattr(self, name) is not None:
                    flag = f"--{name.replace('_', '-')}"
                    raise BadParameter("it requires --item-columns.", param_hint=flag)
            return spec, training, validation
        if model is None and not self._requires_classifier(spec, settings):
            return replace(spec, **given), training, validation
        if self.items:
            raise BadParameter("it does not apply to sampled negatives.", param_hint="--items")

        from fieldwise.data.negatives import WithNegatives

        sampling["label"] = spec.label or (model.target.column if model else None)
        training = WithNegatives(training, **sampling, seed=settings.seed)
        if validation is not None:
            validation = WithNegatives(validation, **sampling, seed=settings.seed + 1)
        return spec, training, validation

    def _requires_classifier(self, spec: "DataSpec", settings: "Settings") -> bool:
        from fieldwise.defaults import is_given
        from fieldwise.losses import get_loss
        from fieldwise.progress import print_status
        from fieldwise.training.positives.options import find_unsupported_option

        if get_loss(spec.task).is_ranking:
            if self.negatives is not None:
                raise BadParameter("it trains a classifier. Omit it.", param_hint="--negatives")
            return False
        if self.negatives is not None or is_given(spec.task):
            return True
        if option := find_unsupported_option(spec, settings):
            print_status(f"With the option {option}, a classifier trains on sampled negatives.")
        return option is not None


add_positives_options = create_option_group("positives", PositivesOptions)
