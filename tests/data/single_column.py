"""Build and apply an encoder for a table whose only input column is `x`."""

from datetime import datetime, timedelta

import numpy as np
from data.encoded import build_encoder_and_target, convert_rows_to_lists

# 31 hours apart, so they cover every weekday and every hour.
DATETIMES = [datetime(2024, 1, 1) + timedelta(hours=31 * i) for i in range(40)]
LONG_IDS = [1_234_567_890_123_456_789 + 10**9 * i for i in range(4)]  # Above 2^53.


def make_labeled_table(**columns):
    n_rows = len(next(iter(columns.values())))
    return {**columns, "label": np.arange(n_rows) % 2}


def build_column_encoder(values, role=None):
    roles = {"x": role} if role else {}
    encoder, _ = build_encoder_and_target(make_labeled_table(x=values), columns=roles)
    return encoder


def encode_as_records(encoder, values):
    """Call `encode_records` once for each value. Return each row's (field, feature, value) list."""
    return [convert_rows_to_lists(encoder.encode_records([{"x": value}]))[0] for value in values]
