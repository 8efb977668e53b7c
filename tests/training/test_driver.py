"""The search, the refit, Ctrl-C and memory use of the training driver."""

import gc

import pytest
from numpy.testing import assert_array_equal

from fieldwise import DataSpec, Settings, fit
from fieldwise.datasets import make_clicks
from fieldwise.errors import DivergedError
from fieldwise.training.base.snapshot import Snapshot
from fieldwise.training.driver import Interrupted
from fieldwise.training.sgd.factory import SgdFactory
from fieldwise.training.sgd.solver import SgdSolver

TABLE = make_clicks(8000, fields=6, largest=200)
NO_SEARCH = Settings("sgd", n_factors=16, learning_rate=0.5, l2=3)
NO_CROSSES = DataSpec(crosses=None)
NO_REFIT = Settings("sgd", n_factors=16, learning_rate=0.5, l2=3, effort=0.01)


@pytest.fixture
def solver_calls(monkeypatch):
    """The row count and the epoch limit of every SGD solver that is created."""
    calls = []
    create_solver = SgdFactory.create_solver

    def record_call(factory, problem, max_epochs):
        calls.append((problem.statistics.n_rows, max_epochs))
        return create_solver(factory, problem, max_epochs)

    monkeypatch.setattr(SgdFactory, "create_solver", record_call)
    return calls


def fail_solver(monkeypatch, solver_calls, solver_number, exception_type=KeyboardInterrupt):
    """Raise `exception_type` in the first epoch of the solver with this number, from 1."""
    run_epoch = SgdSolver.run_epoch

    def run_or_fail(solver, *callbacks):
        if len(solver_calls) == solver_number:
            raise exception_type
        run_epoch(solver, *callbacks)

    monkeypatch.setattr(SgdSolver, "run_epoch", run_or_fail)


@pytest.mark.parametrize("trial_number", [2, 3])
def test_ctrl_c_in_any_trial_ends_the_search(trial_number, solver_calls, monkeypatch):
    fail_solver(monkeypatch, solver_calls, trial_number)
    with pytest.raises(Interrupted) as caught:
        fit(TABLE, settings=Settings("sgd"))
    assert len(solver_calls) == trial_number
    assert caught.value.model.training["best_epoch"] >= 1


def test_a_small_job_is_refitted_on_all_rows_for_its_best_number_of_epochs(solver_calls):
    training = fit(TABLE, NO_CROSSES, NO_SEARCH).training
    assert training["refitted"] and training["rows"] < len(TABLE)
    assert solver_calls[-1] == (len(TABLE), training["best_epoch"])
    assert set(solver_calls[:-1]) == {(training["rows"], 50)}


def test_validation_rows_that_were_given_cause_no_refit(solver_calls):
    training = fit(TABLE[:7000], settings=NO_SEARCH, valid=TABLE[7000:]).training
    assert "refitted" not in training
    assert set(solver_calls) == {(7000, 50)}


def test_ctrl_c_in_the_refit_keeps_the_validated_model(solver_calls, monkeypatch):
    expected = fit(TABLE, settings=NO_REFIT)
    assert len(solver_calls) == 1
    fail_solver(monkeypatch, solver_calls, 3)
    with pytest.raises(Interrupted) as caught:
        fit(TABLE, NO_CROSSES, NO_SEARCH)
    assert caught.value.model.training["refitted"] is False
    assert_array_equal(caught.value.model.parameters.table, expected.parameters.table)


def test_a_refit_that_diverges_keeps_the_validated_model(solver_calls, monkeypatch):
    expected = fit(TABLE, settings=NO_REFIT)
    fail_solver(monkeypatch, solver_calls, 3, DivergedError)
    model = fit(TABLE, NO_CROSSES, NO_SEARCH)
    assert model.training["refitted"] is False
    assert_array_equal(model.parameters.table, expected.parameters.table)


def test_the_solver_is_freed_before_the_best_parameters_are_restored(tmp_path, monkeypatch):
    solver_counts = []
    restore_parameters = Snapshot.restore_parameters

    def count_solvers_and_restore(snapshot):
        solver_counts.append(sum(type(item) is SgdSolver for item in gc.get_objects()))
        return restore_parameters(snapshot)

    gc.collect()
    monkeypatch.setattr(Snapshot, "restore_parameters", count_solvers_and_restore)
    fit(TABLE, settings=Settings("sgd", max_epochs=2, checkpoint=tmp_path / "checkpoint"))
    assert set(solver_counts) == {0}
