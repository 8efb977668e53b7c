"""Small models that use every column role and input format, and rows that exercise them."""

from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache

import numpy as np

from fieldwise.data.spec import DataSpec
from fieldwise.model.parameters import Parameters
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings

COLUMN_VALUES = {
    "user": [*range(1, 9), -3, 2**62 + 1, 2**63 + 5, None],
    "city": ["Oslo", "Zürich", "NA", "007", "7", "1.5", None],
    "stars": [0.1, 2.5, 4, None],
    "member": [True, False],
    "genres": [[], ["folk"], ["jazz", "folk"], ["pop", "pop", "jazz"], None],
    "tags": [[1], [2, 3], [3, 1, 2]],
}
ROLES = {"user": "category", "stars": "category", "tags": "list-sum", "price": "number"}
ENTRY_VALUES = [1, 1, 1, 0.5, -2, 0, 40]  # An encoder drops 0, and scales or clips 40.
MAX_HASHED_PAIRS = 997  # Keeps a Poly2 model small. Not a power of 2, so a bit mask would fail.


def make_table_rows(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            **{name: values[rng.integers(len(values))] for name, values in COLUMN_VALUES.items()},
            "price": None if rng.random() < 0.1 else round(rng.lognormal(2, 1), 2),
            "when": str(datetime(2024, 1, 1) + timedelta(minutes=int(rng.integers(90_000)))),
            "label": int(rng.random() < 0.4),
        }
        for _ in range(n_rows)
    ]


def make_edge_case_rows():
    """Return typical rows, followed by rows with unseen, missing and non-canonical values."""
    rows = make_table_rows(40, seed=1)
    overrides = [
        {"user": 999, "city": "Newtown", "stars": 3.25, "genres": ["ska"], "tags": [9, 1]},
        dict.fromkeys(rows[0].keys() - {"label"}),
        {"genres": ["folk", None], "tags": [], "price": -1e9, "when": "1969-12-28 23:59:59"},
        {"user": "+7", "city": " Oslo ", "stars": "2.50", "member": "TRUE", "price": 1e9},
        {"user": "n/a", "city": 7, "when": "2031-05-04T01:30:00+02:00"},
    ]
    return rows + [row | override for row, override in zip(rows, overrides)]


def make_entry_text(n_rows, seed=0, fielded=True, n_ids=12, n_fields=3):
    """Return libffm text, or libsvm text unless `fielded`. A row may repeat a field."""
    rng = np.random.default_rng(seed)

    def make_entry():
        field = rng.integers(n_fields)
        prefix = f"{field}:" if fielded else ""
        return f"{prefix}{rng.integers(n_ids)}:{rng.choice(ENTRY_VALUES)}"

    rows = [[make_entry() for _ in range(rng.integers(1, 7))] for _ in range(n_rows)]
    return "".join(f"{rng.integers(2)} {' '.join(entries)}\n" for entries in rows)


def _fit_and_randomize(data, spec, family):
    """Use random weights, so that each term changes the score by far more than any tolerance."""
    settings = Settings(solver="sgd", family=family, n_factors=3, max_epochs=1, threads=1)
    model = fit(data, replace(spec, min_count=1), settings)
    trained = model.parameters
    n_weights = min(len(trained.linear), model.encoder.n_features + MAX_HASHED_PAIRS)
    rng = np.random.default_rng(0)
    parameters = Parameters.create_zeros(n_weights, trained.n_fields, trained.n_factors)
    parameters.bias = -0.3
    parameters.linear[:] = rng.normal(0, 0.2, n_weights)
    parameters.factors[:] = rng.normal(0, 0.25, parameters.factors.shape)
    return replace(model, parameters=parameters, training={"seed": 0}, state={})


@cache
def get_table_model(family="ffm", task="binary", pooled=True):
    """Return a cached model of `make_table_rows`. Callers must not modify it.

    Unless `pooled`, every row has exactly one feature in each field.
    """
    fields = {"who": ["user", "member", "price"], "what": ["stars", "genres"]} if pooled else {}
    roles = ROLES if pooled else ROLES | {"genres": "ignore", "tags": "ignore"}
    spec = DataSpec(task=task, fields=fields, columns=roles)
    return _fit_and_randomize(make_table_rows(300), spec, family)


def fit_entry_model(directory, family="ffm", fielded=True):
    """Return a model of `make_entry_text`, whose training file is written to `directory`."""
    path = directory / "train.txt"
    path.write_text(make_entry_text(300, fielded=fielded))
    fields = {"both": [0, 2]} if fielded else {"low": ["0-3"], "high": ["8-9", "11"]}
    return _fit_and_randomize(path, DataSpec(fields=fields), family)
