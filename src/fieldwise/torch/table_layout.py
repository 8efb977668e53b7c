"""The memory layout of a factor table."""

from typing import NamedTuple

from torch import Tensor

from fieldwise.kernels.base.layout import BLOCK_FIELDS, compute_row_stride, pad_factor_count


class TableLayout(NamedTuple):
    """A feature's factor d for field f is at `f * padded_factors + d` in its table row."""

    n_fields: int
    n_factors: int
    padded_factors: int
    stride: int  # Floats in a table row.

    @classmethod
    def create_padded(cls, n_fields: int, n_factors: int) -> "TableLayout":
        """Return the layout of `Parameters.table`, which `kernels.base.layout` describes."""
        return cls(
            n_fields=n_fields,
            n_factors=n_factors,
            padded_factors=pad_factor_count(n_factors),
            stride=compute_row_stride(n_fields, n_factors),
        )

    @classmethod
    def create_for_module(cls, n_fields: int, n_factors: int) -> "TableLayout":
        """Return the padded layout, or an unpadded one for fewer than `BLOCK_FIELDS` fields.

        With so few fields, padding costs a dense optimizer more time than the kernels save.
        """
        if n_fields < BLOCK_FIELDS:
            return cls(n_fields, n_factors, padded_factors=n_factors, stride=n_fields * n_factors)
        return cls.create_padded(n_fields, n_factors)

    @property
    def is_padded(self) -> bool:
        return self == self.create_padded(self.n_fields, self.n_factors)

    def has_padding_values(self, table_rows: Tensor) -> bool:
        """Whether the padding of `table_rows` has a value other than zero."""
        return bool(table_rows.count_nonzero() > self.get_factor_view(table_rows).count_nonzero())

    def get_factor_view(self, table_rows: Tensor) -> Tensor:
        """Return a view of (..., stride) as (..., n_fields, n_factors)."""
        used_floats = self.n_fields * self.padded_factors
        # A slice costs a copy in the backward pass even if it selects every element.
        if used_floats != self.stride:
            table_rows = table_rows[..., :used_floats]
        vectors = table_rows.unflatten(-1, (self.n_fields, self.padded_factors))
        return vectors if self.padded_factors == self.n_factors else vectors[..., : self.n_factors]
