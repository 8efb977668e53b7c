"""A model that is ready to handle requests."""

from dataclasses import dataclass
from typing import Self, cast

from fieldwise.data.base.names import NESTING_SEPARATOR
from fieldwise.data.encoding.drift.monitor import DriftMonitor
from fieldwise.data.encoding.vocabulary_encoder import VocabularyEncoder
from fieldwise.errors import DataError
from fieldwise.model.model import Model
from fieldwise.model.ranking import Catalogue
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.snapshot import open_items_snapshot


@dataclass(frozen=True, slots=True, eq=False)
class LoadedModel:
    """A request uses one instance throughout, so its scores and its ids always match."""

    model_id: str
    model: Model
    required_columns: frozenset[str]  # The keys that every row must have.
    dotted_columns: frozenset[str]  # Those of them that a row may have in nested objects.
    list_columns: frozenset[str]
    drift_monitor: DriftMonitor | None  # None for an imported model.
    catalogue: Catalogue | None = None
    catalogue_id: str = ""

    @classmethod
    def from_model(cls, model_id: str, model: Model) -> Self:
        """Warm up, so that no request builds an index or compiles."""
        required_columns = frozenset(model.encoder.required_columns)
        null_row = dict.fromkeys(required_columns)
        warm_up_row = null_row | ({model.target.exposure: 1} if model.target.exposure else {})
        model.predict_records([warm_up_row])
        if required_columns:  # Ambiguous cells fall back to the table path, with other kernels.
            model.predict([warm_up_row], n_jobs=1)
        drift_monitor = None
        if model.encoder.has_vocabulary:
            drift_monitor = cast(VocabularyEncoder, model.encoder).drift_monitor
            drift_monitor.count_values(model.encoder.encode_records([null_row]), [null_row])
        dotted_columns = frozenset(name for name in required_columns if NESTING_SEPARATOR in name)
        list_columns = frozenset(item.column for item in model.encoder.transforms if item.is_list)
        return cls(model_id, model, required_columns, dotted_columns, list_columns, drift_monitor)

    def load_catalogue(self, config: ServerConfig, catalogue_id: str) -> Catalogue:
        """Prepare a snapshot of the items for this model, and warm it up."""
        catalogue = self.model.catalogue(open_items_snapshot(config, catalogue_id), config.item_id)
        if not len(catalogue):
            raise DataError(f"{catalogue.items.name} has no rows. Check the step that wrote it.")
        context_columns = self.required_columns.intersection(catalogue.context_encoder.columns)
        rows, _ = catalogue.top(dict.fromkeys(context_columns), k=1, exclude=[0])
        catalogue.records(rows)
        return catalogue
