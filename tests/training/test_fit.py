"""Properties of a first fit, for both solvers."""

import threading
from functools import cache

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss, roc_auc_score

from fieldwise import FFMClassifier, FFMRegressor, FieldwiseError, evaluate, system
from fieldwise.datasets import ClickLog, load_movielens
from fieldwise.errors import DivergedError
from fieldwise.training.bayes.chain import MarkovChain
from fieldwise.training.comparison import compare_families
from fieldwise.training.sgd.cpu_backend import CpuBackend

LOG = ClickLog(fields=6, largest=200)
TRAIN = LOG.sample(12_000)
VALID = LOG.sample(3000)
TEST = LOG.sample(8000)
both_solvers = pytest.mark.parametrize("solver", ["sgd", "bayes"])


def fit_classifier(table=TRAIN, valid=None, sample_weight=None, **parameters):
    validation = {} if valid is None else {"X_val": valid.drop("label"), "y_val": valid["label"]}
    estimator = FFMClassifier(**parameters)
    return estimator.fit(table.drop("label"), table["label"], sample_weight, **validation).model_


@cache
def get_default_model(solver):
    return fit_classifier(solver=solver)


def compute_log_loss(model, table=TEST):
    return evaluate(model, table)["logloss"]


@both_solvers
def test_interactions_are_learned_and_probabilities_are_calibrated(solver):
    model = get_default_model(solver)
    linear_model = fit_classifier(solver=solver, family="linear")
    assert compute_log_loss(model) < 0.985 * compute_log_loss(linear_model)
    assert model.predict(TEST).mean() == pytest.approx(TRAIN["label"].mean(), abs=0.01)
    assert model.training["solver"] == solver


@both_solvers
def test_pairs_inside_a_pooled_field_and_with_lists_are_learned(solver):
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(0, 4, (3, 4000))
    tags = [[f"t{value}", "common"] for value in c]
    table = pl.DataFrame({"a": a, "b": b, "tags": tags, "label": (a == b) | (a == c)})
    model = fit_classifier(table[:3000], solver=solver, fields={"both": ["a", "b"]})
    assert evaluate(model, table[3000:])["auc"] > 0.98


@both_solvers
def test_the_regressor_predicts_in_the_units_of_its_label(solver):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 20, (6000, 2))
    left_factors, right_factors = rng.normal(size=(2, 20, 2))
    expected = 1e9 + 500 * (left_factors[X[:, 0]] * right_factors[X[:, 1]]).sum(axis=1)
    model = FFMRegressor(solver=solver).fit(X, expected + rng.normal(0, 100, 6000))
    assert np.sqrt(np.mean((model.predict(X) - expected) ** 2)) < 60


@pytest.mark.parametrize(("solver", "row_count"), [("sgd", 40_000), ("bayes", 3000)])
def test_a_seed_gives_the_same_weights_on_any_number_of_threads(solver, row_count, monkeypatch):
    """SGD uses a second thread only for a table and a round of at least about this size."""
    table = ClickLog(fields=16, largest=100).sample(row_count)
    backends = set()
    chain_threads = set()
    run_steps = CpuBackend.run_steps
    run_sweep = MarkovChain.run_sweep

    def record_steps(backend, *arguments):
        backends.add(backend)
        run_steps(backend, *arguments)

    def record_sweep(chain, *arguments):
        # The name ends in the thread's index in its pool. Each epoch has a new pool.
        chain_threads.add(threading.current_thread().name.rpartition("_")[2])
        run_sweep(chain, *arguments)

    def fit_parameters(n_jobs, seed):
        backends.clear()
        chain_threads.clear()
        model = fit_classifier(
            table, solver=solver, max_epochs=2, effort=0.02, n_jobs=n_jobs, random_state=seed
        )
        used_threads = max([len(chain_threads), *(backend.peak_threads for backend in backends)])
        assert used_threads == n_jobs
        return model.parameters

    monkeypatch.setattr(system, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(CpuBackend, "run_steps", record_steps)
    monkeypatch.setattr(MarkovChain, "run_sweep", record_sweep)
    one_thread = fit_parameters(n_jobs=1, seed=3)
    two_threads = fit_parameters(n_jobs=2, seed=3)
    assert one_thread.table.any()
    assert_array_equal(two_threads.table, one_thread.table)
    assert_array_equal(two_threads.linear, one_thread.linear)
    assert not np.array_equal(fit_parameters(n_jobs=1, seed=4).linear, one_thread.linear)


@both_solvers
def test_the_model_is_that_of_the_best_epoch(solver):
    overfitting = {"learning_rate": 0.5, "l2": 0.5} if solver == "sgd" else {}
    model = fit_classifier(valid=VALID, solver=solver, **overfitting)
    losses = [epoch["logloss"] for epoch in model.training["history"]]
    best_epoch = model.training["best_epoch"]
    assert compute_log_loss(model, VALID) == pytest.approx(losses[best_epoch - 1], abs=1e-6)
    assert losses[best_epoch - 1] == min(losses)
    assert solver == "bayes" or len(losses) == best_epoch + 2


@both_solvers
def test_validation_rows_are_never_trained_on(solver):
    no_search = {"learning_rate": 0.5, "l2": 3, "n_factors": 4} if solver == "sgd" else {}
    no_search["crosses"] = None
    other_rows = VALID[:1500].with_columns(c5=pl.col("c5") + 10**6)
    expected, actual = (
        fit_classifier(valid=valid, solver=solver, max_epochs=1, **no_search).predict(TEST)
        for valid in (VALID, other_rows)
    )
    assert_array_equal(actual, expected)


@both_solvers
def test_one_column_gives_its_click_rates(solver):
    clicks = np.concatenate([np.arange(20_000) < 6000, np.arange(20_000) < 400])
    table = pl.DataFrame({"slot": ["top"] * 20_000 + ["side"] * 20_000, "label": clicks})
    model = fit_classifier(table, solver=solver)
    assert_allclose(model.predict({"slot": ["top", "side"]}), [0.3, 0.02], atol=0.01)


@both_solvers
def test_aggregated_counts_give_the_rates_of_their_events(solver):
    rng = np.random.default_rng(0)
    views = rng.integers(500, 3000, 200)
    clicks = rng.binomial(views, rng.uniform(0.02, 0.3, 200))
    banners = {"banner": [f"b{index}" for index in range(200)]}
    rows_by_label = pl.DataFrame({"banner": banners["banner"] * 2, "label": [1] * 200 + [0] * 200})
    event_counts = np.concatenate([clicks, views - clicks])
    weighted = fit_classifier(rows_by_label, sample_weight=event_counts, solver=solver)
    counted = FFMClassifier(solver=solver).fit(banners, clicks, impressions=views).model_
    for model in weighted, counted:
        assert np.abs(model.predict(banners) - clicks / views).mean() < 0.006


@both_solvers
def test_rows_of_weight_zero_do_not_affect_the_model(solver):
    noise = VALID.with_columns(label=pl.lit(1, pl.Int8), c0=pl.col("c0") + 10**6)
    table = pl.concat([noise, TRAIN[:2000]])
    model = fit_classifier(table, sample_weight=[0] * 3000 + [1] * 2000, solver=solver)
    expected = fit_classifier(TRAIN[:2000], solver=solver).predict(TEST)
    assert_allclose(model.predict(TEST), expected, atol=1e-6)


@pytest.mark.parametrize("weight", [-1, np.nan, 0])
def test_invalid_sample_weights_are_rejected(weight):
    with pytest.raises(FieldwiseError, match="weight"):
        fit_classifier(sample_weight=np.full(len(TRAIN), weight))


@both_solvers
def test_downsampled_negatives_give_true_probabilities(solver):
    is_sampled = np.random.default_rng(0).random(len(TRAIN)) < 0.25
    table = TRAIN.filter((pl.col("label") == 1) | is_sampled)
    model = fit_classifier(table, solver=solver, negative_rate=0.25)
    assert model.predict(TEST).mean() == pytest.approx(TRAIN["label"].mean(), rel=0.05)


@both_solvers
def test_random_labels_and_random_columns_cause_little_overfitting(solver):
    rng = np.random.default_rng(0)
    train, test = (part.with_columns(label=rng.random(len(part)) < 0.3) for part in (TRAIN, TEST))
    assert evaluate(fit_classifier(train, solver=solver), test)["normalized_entropy"] < 1.01
    train, test = (
        part.with_columns(
            bytes=rng.uniform(0, 4e9, len(part)), balance=rng.uniform(-8e4, 8e4, len(part))
        )
        for part in (TRAIN, TEST)
    )
    baseline_loss = compute_log_loss(get_default_model(solver))
    assert compute_log_loss(fit_classifier(train, solver=solver), test) < 1.01 * baseline_loss


@both_solvers
def test_an_unseen_value_scores_like_the_trained_values(solver):
    rng = np.random.default_rng(0)
    shop = rng.integers(0, 40, 6000)
    side = rng.integers(0, 2, 6000)
    labels = rng.random(6000) < 0.1 + 0.7 * side
    table = pl.DataFrame({"shop": shop.astype(str), "side": side, "label": labels})
    model = fit_classifier(table, solver=solver)
    predictions = model.predict({"shop": ["new", "other", "new"], "side": [0, 0, 1]})
    assert predictions[0] == predictions[1]
    assert_allclose(predictions, [0.1, 0.1, 0.8], atol=0.05)


@both_solvers
def test_huge_feature_values_give_a_finite_model(solver, tmp_path, cli):
    rng = np.random.default_rng(0)
    lines = (
        f"{i % 2} 0:{i % 2}:1 1:0:{rng.uniform(0, 4e9):.0f} 2:0:{rng.normal(0, 1e7):.0f}\n"
        for i in range(900)
    )
    (tmp_path / "rows.ffm").write_text("".join(lines))
    cli("train", tmp_path / "rows.ffm", "-o", tmp_path / "m.fw", "--solver", solver)
    output = cli("predict", tmp_path / "m.fw", tmp_path / "rows.ffm")
    assert roc_auc_score(np.arange(900) % 2, np.array(output.split(), float)) == 1


def test_a_huge_learning_rate_is_an_error_that_names_it():
    with pytest.raises(DivergedError, match=r"learning rate 1e\+06"):
        fit_classifier(learning_rate=1e6)


def test_a_time_column_puts_the_latest_rows_into_validation():
    rng = np.random.default_rng(0)
    day = rng.permutation(4000)
    x = rng.integers(0, 2, 4000)
    table = pl.DataFrame({"day": day, "x": x, "label": x ^ (day >= 3600)})
    model = fit_classifier(table, time_column="day", columns={"day": "ignore"})
    assert model.training["validation_rows"] == 400
    assert model.training["history"][0]["auc"] == 0


def test_the_job_size_selects_the_solver_and_explicit_settings_override_it():
    assert fit_classifier(max_epochs=1).training["solver"] == "bayes"
    assert fit_classifier(max_epochs=1, effort=0.01).training["solver"] == "sgd"
    training = fit_classifier(max_epochs=1, l2=7, n_factors=3).training
    assert (training["solver"], training["l2"], training["n_factors"]) == ("sgd", 7, 3)


def test_every_family_with_pairs_beats_the_linear_one():
    losses = {row["family"]: row["logloss"] for row in compare_families(TRAIN, TEST)}
    assert max(losses["poly2"], losses["fm"], losses["ffm"]) < losses["linear"]
    assert losses["ffm"] < losses["poly2"]


def test_movielens_beats_the_published_result(shared):
    ratings = load_movielens(shared / "ml-100k").select("user_id", "item_id", "label")
    splits = np.split(np.random.RandomState(0).permutation(100_000), [80_000, 90_000])
    train, _, test = (ratings[row_indices] for row_indices in splits)
    predictions = fit_classifier(train).predict(test)
    assert roc_auc_score(test["label"], predictions) > 0.7893
    assert log_loss(test["label"], predictions) < 0.55
