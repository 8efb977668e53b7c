import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from fieldwise import DataSpec, evaluate, fit, system
from fieldwise.errors import DivergedError
from fieldwise.training import hybrid
from fieldwise.training.base.observer import Observer
from fieldwise.training.driver import train_model
from fieldwise.training.hybrid import HybridFactory
from fieldwise.training.preparation import planning
from fieldwise.training.preparation.loading import prepare_training_data
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.search import evidence
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.solver import SgdSolver
from fieldwise.training.update import update

N_ROWS = 6000
N_VALUES = 100


def make_table(n_rows, seed):
    """Draw rows from a fixed model of rank 2, sorted by label."""
    factors = np.random.default_rng(0).normal(0, 1.3, (2, N_VALUES, 2))
    rng = np.random.default_rng(seed)
    users, items = rng.integers(N_VALUES, size=(2, n_rows))
    probabilities = expit((factors[0, users] * factors[1, items]).sum(axis=1))
    columns = {"user": [f"u{user}" for user in users], "item": [f"i{item}" for item in items]}
    labels = (rng.random(n_rows) < probabilities).astype(int)
    return pl.DataFrame({**columns, "label": labels}).sort("label", maintain_order=True)


TRAINING = make_table(N_ROWS, seed=1)
VALIDATION = make_table(4000, seed=2)


def prepare_data(validation=VALIDATION, **settings):
    request = TrainingRequest.open(TRAINING, None, Settings(threads=1, **settings), validation)
    return prepare_training_data(request)


@pytest.fixture(scope="module")
def data():
    return prepare_data(solver="sgd")


def train_hybrid(data, n_sampler_rows=N_ROWS // 2, threads=1):
    settings = Settings(threads=threads, effort=0.3)
    factory = HybridFactory(data.target, settings, n_sampler_rows)
    return train_model(data, factory, factory.epoch_limit, settings, Observer())


@pytest.fixture(scope="module")
def model(data):
    return train_hybrid(data)


def test_the_remaining_rows_improve_the_model_of_the_subsample(model):
    losses = [record["logloss"] for record in model.training["history"]]
    assert losses[0] < 0.9 * np.log(2)
    assert evaluate(model, VALIDATION)["logloss"] < 0.97 * losses[0]
    assert (model.training["solver"], model.training["sampler_rows"]) == ("hybrid", N_ROWS // 2)


def test_every_row_is_counted_once(data):
    subsample, remainder = hybrid._split_problem(data.problem, 1000, seed=0)
    assert len(subsample.examples) == 1000
    assert_allclose(
        subsample.feature_counts + remainder.feature_counts, data.problem.feature_counts
    )
    assert subsample.statistics.mean_label == pytest.approx(0.5, abs=0.06)


def test_the_weights_do_not_depend_on_the_thread_count(data, model, monkeypatch):
    monkeypatch.setattr(system, "count_usable_cores", lambda: 2)
    assert_array_equal(train_hybrid(data, threads=2).parameters.table, model.parameters.table)


def test_the_model_can_be_updated(model):
    updated = update(model, make_table(N_ROWS, seed=3), settings=Settings(threads=1))
    assert (updated.training["updates"], updated.training["rows"]) == (1, 2 * N_ROWS)
    assert evaluate(updated, VALIDATION)["logloss"] < evaluate(model, VALIDATION)["logloss"]


def test_with_no_remaining_rows_only_the_sampler_runs(data):
    model = train_hybrid(data, n_sampler_rows=N_ROWS + 1)
    assert len(model.training["history"]) == 1
    assert update(model, VALIDATION, settings=Settings(threads=1)).training["updates"] == 1


def test_divergence_restarts_sgd_with_a_lower_learning_rate(data, model, monkeypatch):
    run_epoch = SgdSolver.run_epoch

    def diverge_once(*arguments):
        monkeypatch.setattr(SgdSolver, "run_epoch", run_epoch)
        raise DivergedError("Training diverged.")

    monkeypatch.setattr(SgdSolver, "run_epoch", diverge_once)
    assert train_hybrid(data).training["learning_rate"] == model.training["learning_rate"] / 4


@pytest.mark.parametrize(
    ("row_limit", "max_rows_per_feature", "expected"),
    [(N_ROWS // 2, 200, [N_ROWS // 2]), (N_ROWS // 6, 200, []), (N_ROWS // 2, 20, [])],
)
def test_a_fit_tries_it_only_near_the_limit_and_if_sgd_overfits(
    monkeypatch, row_limit, max_rows_per_feature, expected
):
    monkeypatch.setattr(planning, "_compute_sampler_row_limit", lambda *arguments: row_limit)
    monkeypatch.setattr(evidence, "MAX_OVERFIT_ROWS_PER_FEATURE", max_rows_per_feature)
    sampler_rows = []
    split_problem = hybrid._split_problem

    def record_split(problem, n_rows, seed):
        sampler_rows.append(n_rows)
        return split_problem(problem, n_rows, seed)

    monkeypatch.setattr(hybrid, "_split_problem", record_split)
    fit(TRAINING, DataSpec(crosses=None), valid=VALIDATION)
    assert sampler_rows == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"effort": 6}, ("bayes", 6144)),
        ({"effort": 5}, ("sgd", 5120)),
        ({"effort": 1.25}, ("sgd", 1280)),
        ({"effort": 2, "max_memory": 400_000}, ("sgd", 2048)),
        ({"effort": 2, "max_memory": 300_000}, ("sgd", 0)),
        ({"effort": 2, "solver": "sgd"}, ("sgd", 0)),
        ({"effort": 2, "l2": 1}, ("sgd", 0)),
    ],
)
def test_the_plan_has_the_row_limit_of_the_sampler(monkeypatch, settings, expected):
    monkeypatch.setattr(planning, "MAX_SAMPLER_ENTRIES", 2 * 1024)  # 1,024 rows of two fields.
    plan = prepare_data(validation=None, **settings).plan
    assert (plan.solver, plan.sampler_row_limit) == expected


@pytest.mark.parametrize(("small_job_entries", "expected"), [(1024, 2048), (8192, 4096)])
def test_distinct_value_pairs_lower_the_limit_down_to_that_of_a_small_job(
    monkeypatch, small_job_entries, expected
):
    monkeypatch.setattr(planning, "MAX_SAMPLER_VALUE_PAIRS", 2048)  # Each row may add one.
    monkeypatch.setattr(planning, "SMALL_JOB_ENTRIES", small_job_entries)
    assert prepare_data().plan.sampler_row_limit == expected
