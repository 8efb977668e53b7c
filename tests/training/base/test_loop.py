"""Early stopping, on scripted validation losses."""

from types import SimpleNamespace

import pytest

from fieldwise.losses import LOGISTIC
from fieldwise.model.parameters import Parameters
from fieldwise.training.base.loop import LARGE_VALIDATION_ROWS, run_epochs
from fieldwise.training.base.observer import Observer

FLATTENING = [0.30, 0.27, 0.269, 0.2689, 0.28, 0.29, 0.30]
STEADY = [0.30, 0.299, 0.2985, 0.298, 0.31, 0.32, 0.33]


@pytest.mark.parametrize(
    ("losses", "n_validation_rows", "patience", "expected_epochs"),
    [
        (FLATTENING, LARGE_VALIDATION_ROWS, None, 3),
        (FLATTENING, LARGE_VALIDATION_ROWS, 1, 5),
        (FLATTENING, LARGE_VALIDATION_ROWS - 1, None, 6),
        (STEADY, LARGE_VALIDATION_ROWS, None, 5),
    ],
)
def test_training_stops_early(losses, n_validation_rows, patience, expected_epochs):
    remaining_losses = iter(losses)
    validator = SimpleNamespace(
        examples=range(n_validation_rows),
        target=SimpleNamespace(loss=LOGISTIC),
        compute_metrics=lambda parameters: {"logloss": next(remaining_losses)},
    )
    solver = SimpleNamespace(
        max_epochs=len(losses),
        stops_early=True,
        run_epoch=lambda *callbacks: None,
        get_parameters=lambda: Parameters.create_zeros(1, 1, 0),
        get_resumable_state=dict,
    )
    assert len(run_epochs(solver, validator, patience, Observer()).history) == expected_epochs
