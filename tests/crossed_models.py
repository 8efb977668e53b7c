"""A small model with crosses of both kinds and extra date transforms, for `make_table_rows`."""

from dataclasses import replace
from functools import cache

import numpy as np
from sample_models import get_table_model, make_edge_case_rows

from fieldwise.data.encoding.cross_lookup import CrossHasher
from fieldwise.data.encoding.crossed_encoder import CrossedEncoder
from fieldwise.data.encoding.target_statistics import TargetStatistic
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vocabulary import ValueCounts, Vocabulary, build_vocabulary
from fieldwise.data.readers.frames import FrameSource, as_records
from fieldwise.model.parameters import Parameters

DATE_TRANSFORMS = [
    ColumnTransform("when", "time", "when.month", edges=(1_706_745_599.5, 1_709_251_199.5)),
    ColumnTransform("when", "minute", "when.shift", edges=(89.5, 389.5, 869.5, 1349.5)),
]
CROSS_MEMBERS = {  # The members have every scalar kind. Some share a field if the model is pooled.
    "city*member": ("city", "member"),
    "price*when.shift": ("price", "when.shift"),
    "when.weekday*when.month": ("when.weekday", "when.month"),
    "mean(user*city)": ("user", "city"),
    "mean(six members)": ("user", "stars", "member", "price", "when", "when.hour"),
}
# One for each count level, including 0. Two of them are equal to an edge.
STATISTIC_COUNTS = [0.5, 1, 2.5, 3, 7, 12.25, 40, 300]
STATISTIC_EDGES = 0.25, 0.4, 0.6
STATISTIC_PRIOR = 0.4
UNSEEN_KEY_INTERVAL = 4  # One in this many of the rows' distinct keys is omitted from a cross.


def _add_date_transforms(encoder):
    sections = [encoder.vocabulary, build_vocabulary(DATE_TRANSFORMS, [None, None], min_count=0)]
    transforms = [*encoder.transforms, *DATE_TRANSFORMS]
    return replace(encoder, transforms=transforms, vocabulary=Vocabulary.concat(sections))


def _add_crosses(base, rng):
    records = make_edge_case_rows()
    rows = base.encode(FrameSource(as_records(records)).read_batch(0, len(records)))
    indices = {transform.name: index for index, transform in enumerate(base.transforms)}
    crosses = []
    tables = []
    for name, member_names in CROSS_MEMBERS.items():
        members = tuple(indices[member_name] for member_name in member_names)
        keys = np.unique(CrossHasher.create(base, [members]).compute_keys(rows))
        keys = rng.permutation(np.delete(keys, slice(None, None, UNSEEN_KEY_INTERVAL)))
        cross = ColumnTransform(name, "cross", field=name, members=members)
        if name.startswith("mean("):
            cross = replace(cross, kind="statistic", edges=STATISTIC_EDGES, prior=STATISTIC_PRIOR)
            counts = np.resize(np.float32(STATISTIC_COUNTS), len(keys))
            tables.append(TargetStatistic(keys, counts, counts * rng.random(len(keys), np.float32)))
        else:
            tables.append(ValueCounts(keys, np.ones(len(keys))))
        crosses.append(cross)
    return CrossedEncoder.from_base(base, crosses, tables)


@cache
def get_crossed_model(pooled=True, task="binary"):
    """Return a cached model with random weights. Callers must not modify it.

    Each cross has both known and unseen combinations in `make_edge_case_rows`.
    """
    model = get_table_model(task=task, pooled=pooled)
    rng = np.random.default_rng(0)
    encoder = _add_crosses(_add_date_transforms(model.encoder.base), rng)
    parameters = Parameters.create_zeros(encoder.n_features, encoder.n_fields, n_factors=3)
    parameters.bias = -0.3
    parameters.linear[:] = rng.normal(0, 0.2, encoder.n_features)
    parameters.factors[:] = rng.normal(0, 0.2, parameters.factors.shape)
    return replace(model, encoder=encoder, parameters=parameters)
