"""Train and evaluate several model families on the same rows."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fieldwise.data.base.batch import Batch, Source
from fieldwise.data.base.derived_sources import MappedSource, RandomSubset
from fieldwise.data.base.key_counter import build_hash_table, look_up_keys
from fieldwise.data.caching.source import open_cached_source, open_scored_source
from fieldwise.data.spec import DataSpec
from fieldwise.errors import DataError, FieldwiseError, quote_value
from fieldwise.model.family import FAMILIES, get_family
from fieldwise.training.base.observer import Observer
from fieldwise.training.evaluation import evaluate, read_group_keys
from fieldwise.training.fit import fit
from fieldwise.training.metrics import Record, select_epoch_metrics
from fieldwise.training.settings import Settings

TEST_FRACTION = 0.2  # The conventional 80/20 split, used if there is no separate test data.


def compare_families(
    data: Any,
    test: Any = None,
    spec: DataSpec | None = None,
    settings: Settings | None = None,
    families: Sequence[str] = tuple(FAMILIES),
    observer: Observer | None = None,
) -> list[Record]:
    """Return each family's solver, test metrics and training time.

    Without `test`, a random `TEST_FRACTION` of the rows of `data`, or of its slates, is excluded
    from training and evaluated.
    """
    spec = spec or DataSpec()
    if spec.item_columns:
        raise FieldwiseError(
            "Families are compared on labeled rows, but `item_columns` is for a log of positives. "
            "Train two models, and compare them by their rankings of a catalogue."
        )
    settings = settings or Settings()
    train_source, test_source = _open_train_and_test(data, test, spec.group, settings.seed)
    results = []
    for family in families:
        family_settings = replace(settings, family=get_family(family).name)
        start_time = time.perf_counter()
        model = fit(train_source, spec, family_settings, observer=observer)
        seconds = round(time.perf_counter() - start_time, 1)
        metrics = select_epoch_metrics(evaluate(model, test_source, n_jobs=settings.threads))
        results.append(
            {"family": family, "solver": model.training["solver"], **metrics, "seconds": seconds}
        )
    return results


def _open_train_and_test(
    data: Any, test: Any, group: str | None, seed: int
) -> tuple[Source, Source]:
    source = open_cached_source(data)
    if test is not None:
        return source, open_scored_source(test)
    if group is not None:
        return _split_by_group(source, group, seed)
    train_source = RandomSubset(source, TEST_FRACTION, 1, seed)
    test_source = RandomSubset(source, 0, TEST_FRACTION, seed)
    return train_source, test_source


def _split_by_group(source: Source, group: str, seed: int) -> tuple[Source, Source]:
    """Return the training rows and the test rows. All rows of a group are on one side."""
    batch_keys = [np.unique(read_group_keys(load(), group)) for load in source.iter_batch_loaders()]
    keys = np.unique(np.concatenate([np.empty(0, np.int64), *batch_keys]))
    n_test_groups = round(TEST_FRACTION * len(keys))
    if not n_test_groups:
        raise DataError(
            f"{source.name} has too few groups in column {quote_value(group)} to hold some out: "
            f"{len(keys)}. Give more, or separate test rows as `valid`."
        )
    test_keys = build_hash_table(np.random.default_rng(seed).permutation(keys)[:n_test_groups])

    def select_rows(batch: Batch, *, is_test: bool) -> Batch:
        in_test_group = look_up_keys(test_keys, read_group_keys(batch, group)) >= 0
        return batch.take(np.flatnonzero(in_test_group == is_test))

    return (
        MappedSource(source, partial(select_rows, is_test=False)),
        MappedSource(source, partial(select_rows, is_test=True)),
    )
