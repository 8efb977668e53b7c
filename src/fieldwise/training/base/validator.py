"""Measure a solver's parameters on validation rows."""

from collections.abc import Iterator
from dataclasses import dataclass

from fieldwise.arrays import Float64Array
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.data.encoding.target import Target
from fieldwise.model.parameters import Parameters
from fieldwise.training.metrics import (
    Record,
    compute_epoch_metrics,
)


@dataclass(frozen=True, eq=False)
class Validator:
    examples: ExampleStore
    target: Target
    threads: int

    def compute_metrics(self, parameters: Parameters) -> Record:
        """Return the epoch metrics, in the label's units."""
        return compute_epoch_metrics(self.target, self.iter_scored_windows(parameters))

    def iter_scored_windows(
        self, parameters: Parameters
    ) -> Iterator[tuple[Examples, Float64Array]]:
        return parameters.iter_scored_windows(self.examples, self.threads)


def create_validator(examples: ExampleStore, target: Target, threads: int) -> Validator | None:
    """Return None if `examples` is empty."""
    return Validator(examples.finish(), target, threads) if len(examples) else None
