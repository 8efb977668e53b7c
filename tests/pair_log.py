"""A click log whose labels depend on combinations of values, which a low rank cannot represent."""

import numpy as np
import polars as pl

from fieldwise import DataSpec

# The first cross is rare and becomes a statistic. The second is frequent and is embedded.
CROSS_SPEC = DataSpec(crosses=[("user", "item"), ("site", "slot")])
N_SITES = N_SLOTS = 6


class PairLog:
    def __init__(self, n_users=150, n_items=100, seed=0):
        self._rng = np.random.default_rng(seed)
        self._pair_effects = self._rng.normal(size=(n_users, n_items))
        self._placement_effects = self._rng.normal(size=(N_SITES, N_SLOTS))

    def apply_drift(self, fraction):
        """Renew `fraction` of the variance of each effect."""
        for effects in self._pair_effects, self._placement_effects:
            effects *= np.sqrt(1 - fraction)
            effects += np.sqrt(fraction) * self._rng.normal(size=effects.shape)

    def sample(self, n_rows):
        sizes = *self._pair_effects.shape, N_SITES, N_SLOTS
        users, items, sites, slots = indices = [self._rng.integers(n, size=n_rows) for n in sizes]
        scores = 2 * self._pair_effects[users, items] + self._placement_effects[sites, slots] / 2
        columns = {
            name: name[0] + pl.Series(values).cast(pl.String)
            for name, values in zip(("user", "item", "site", "slot"), indices, strict=True)
        }
        labels = self._rng.logistic(size=n_rows) < scores
        return pl.DataFrame(columns | {"label": labels.astype(int)})


def get_cross_tables(model):
    """Return a dict for each cross, from a key to its count and, for a statistic, its sum."""
    encoder = model.encoder
    tables = []
    for index in range(len(encoder.base.transforms), len(encoder.transforms)):
        if statistic := encoder.statistics.get(index):
            keys, values = statistic.keys, np.column_stack([statistic.counts, statistic.sums])
        else:
            section = encoder.vocabulary.select_transforms(index, index + 1)
            keys, values = section.keys[1:], section.counts[1:]
        tables.append(dict(zip(keys.tolist(), values.tolist(), strict=True)))
    return tables
