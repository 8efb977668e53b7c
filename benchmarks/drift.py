"""Daily updates compared with retraining, on a click log that drifts and gains new ids.

    python benchmarks/drift.py [--rows N] [--fields M] [--drift 0.01 0.03]

Both models are evaluated on the day after their last training day. `drift` is the fraction of each
effect's variance that is resampled each day. Each day also replaces 2% of the ids.
"""

import argparse
import time

import polars as pl

from fieldwise import evaluate
from fieldwise.datasets import ClickLog
from fieldwise.progress import format_table
from fieldwise.training.fit import fit
from fieldwise.training.update import update


def compare_update_with_retraining(
    rows_per_day: int, n_fields: int, n_days: int, drift: float
) -> dict:
    click_log = ClickLog(n_fields)
    daily_tables = []
    for _ in range(n_days + 1):
        daily_tables.append(click_log.sample(rows_per_day))
        click_log.next_day(drift)
    *train_tables, test_table = daily_tables

    updated_model = fit(train_tables[0])
    for table in train_tables[1:]:
        start = time.perf_counter()
        updated_model = update(updated_model, table)
        last_update_seconds = time.perf_counter() - start

    start = time.perf_counter()
    retrained_model = fit(pl.concat(train_tables))
    retraining_seconds = time.perf_counter() - start

    updated_loss = evaluate(updated_model, test_table)["logloss"]
    retrained_loss = evaluate(retrained_model, test_table)["logloss"]
    return {
        "drift": drift,
        "updated": updated_loss,
        "retrained": retrained_loss,
        "loss difference": f"{updated_loss / retrained_loss - 1:+.2%}",
        "time ratio": round(last_update_seconds / retraining_seconds, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--fields", type=int, default=39)
    parser.add_argument("--days", type=int, default=14)
    parser.add_argument("--drift", type=float, nargs="+", default=[0.01, 0.03, 0.1])
    args = parser.parse_args()
    if args.days < 2:
        parser.error("--days must be at least 2: one first fit and one update.")
    records = [
        compare_update_with_retraining(args.rows, args.fields, args.days, drift)
        for drift in args.drift
    ]
    print(format_table(records))


if __name__ == "__main__":
    main()
