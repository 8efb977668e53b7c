"""The part of a model that scoring, ranking, explaining and serialization depend on."""

from dataclasses import dataclass

from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.target import Target
from fieldwise.model.family import Family
from fieldwise.model.parameters import Parameters


@dataclass(frozen=True, slots=True, eq=False)
class Scorer:
    """An encoder and parameters of matching shapes, so that kernels need no bounds checks."""

    encoder: Encoder
    parameters: Parameters
    target: Target
    family: Family

    def __post_init__(self) -> None:
        n_weights = len(self.parameters.linear)
        n_features = self.encoder.n_features
        if self.family.has_hashed_pairs:
            if n_weights <= n_features:
                raise ValueError(
                    f"linear has {n_weights} weights; expected more than {n_features}, one for "
                    "each feature of the encoder and the rest for hashed pairs"
                )
        elif n_weights != n_features:
            raise ValueError(
                f"linear has {n_weights} weights; expected {n_features}, one for each feature of "
                "the encoder"
            )
        expected_fields = self.family.count_fields(self.encoder.n_fields)
        if self.parameters.n_fields != expected_fields:
            raise ValueError(
                f"parameters.n_fields is {self.parameters.n_fields}; expected {expected_fields} "
                f"for this encoder and the family {self.family.name!r}"
            )

    def transform_rows(self, rows: Rows) -> Rows:
        """Convert the encoder's rows to the rows that the parameters score."""
        n_weights = len(self.parameters.linear)
        return self.family.transform_rows(
            rows, self.encoder.n_features, n_weights, self.encoder.pair_ids
        )
