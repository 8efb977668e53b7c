"""The options that do not apply to a log of positives."""

from fieldwise.data.spec import DataSpec
from fieldwise.errors import FieldwiseError
from fieldwise.model.family import FFM
from fieldwise.training.settings import Settings


def find_unsupported_option(spec: DataSpec, settings: Settings) -> str | None:
    """Return the name of an option that is set, and that only a classifier can apply."""
    is_set = {
        "solver": settings.solver == "bayes",
        "family": settings.family != FFM.name,
        "patience": settings.patience is not None,
        "negative_rate": settings.negative_rate != 1,
        "class_weight": settings.class_weight is not None,
        "device": settings.backend is not None,
        "threshold": spec.threshold is not None,
        "pos_label": spec.pos_label is not None,
        "impressions": spec.impressions is not None,
        "fields": bool(spec.fields),
        "crosses": bool(spec.named_crosses),
    }
    return next((name for name in is_set if is_set[name]), None)


def check_options(spec: DataSpec, settings: Settings) -> None:
    if name := find_unsupported_option(spec, settings):
        raise FieldwiseError(
            f"`{name}` does not apply to a log of positives. Omit it, or train a "
            "classifier on sampled negatives, with `sample_negatives`."
        )


def check_no_catalogue(items: object) -> None:
    if items is not None:
        raise FieldwiseError("`items` is for a log of positives. Omit it, or give `item_columns`.")
