"""The `demo` command."""

from typing import Annotated

from typer import Option

from fieldwise.cli.options import ThreadsOption

DEMO_FIELDS = 8  # Few fields keep the demo short.
DEMO_MAX_VOCABULARY = 1000  # Small enough that the default rows repeat most values.
TRAINING_ROWS_PER_TEST_ROW = 4  # An 80/20 split.


def run_demo(
    rows: Annotated[int, Option(min=1000, help="The number of training rows.")] = 50_000,
    threads: ThreadsOption = None,
) -> None:
    """Compare an FFM with logistic regression on a synthetic click log."""
    from fieldwise.datasets import ClickLog
    from fieldwise.model.family import FFM, LINEAR
    from fieldwise.progress import format_table, open_observer, print_status
    from fieldwise.training.comparison import compare_families
    from fieldwise.training.settings import Settings

    click_log = ClickLog(fields=DEMO_FIELDS, largest=DEMO_MAX_VOCABULARY)
    training_rows = click_log.sample(rows)
    test_rows = click_log.sample(rows // TRAINING_ROWS_PER_TEST_ROW)
    print_status(f"Training on {rows:,} synthetic clicks, and testing on {len(test_rows):,} more.")
    with open_observer() as observer:
        results = compare_families(
            training_rows,
            test_rows,
            settings=Settings(threads=threads),
            families=(FFM.name, LINEAR.name),
            observer=observer,
        )
    print(format_table(results))
