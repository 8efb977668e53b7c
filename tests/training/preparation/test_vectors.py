"""Learning the projection of a vector column."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import roc_auc_score
from vector_tables import (
    LENGTH,
    SETTINGS,
    draw_vectors,
    fit_model,
    get_projection,
    get_vector_model,
    make_vector_clicks,
)

import fieldwise
from fieldwise.distributed.simulation import simulate
from fieldwise.training.preparation.loading import prepare_training_data
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.vectors import learning, sampling
from fieldwise.training.update import update

pytestmark = pytest.mark.filterwarnings("ignore:.*were not seen in training")


def measure_auc_gap(model, clicks):
    labels = clicks.unseen["label"]
    true_auc = roc_auc_score(labels, clicks.unseen_logits)
    assert true_auc > 0.8
    return true_auc - roc_auc_score(labels, model.predict(clicks.unseen))


@pytest.mark.parametrize(
    ("kind", "n_items"),
    [
        ("isotropic", 600),
        ("isotropic", 15_000),
        ("low rank", 80),
        ("unit norm", 600),
        ("unscaled", 600),
    ],
)
def test_unseen_items_nearly_reach_the_true_auc(kind, n_items):
    clicks = make_vector_clicks(kind, n_items)
    training = clicks.training.drop("item_id") if n_items == 15_000 else clicks.training
    model = fit_model(training)
    assert get_projection(model).rank <= learning.MIN_RANK + 1
    assert measure_auc_gap(model, clicks) < 0.02


def test_two_vector_columns_interact_without_ids():
    rng = np.random.default_rng(0)
    (users, tastes), (items, traits) = (draw_vectors("isotropic", 8000, rng) for _ in range(2))
    labels = (tastes * traits).sum(axis=1)
    frame = pl.DataFrame({"user": users, "item": items, "label": labels})
    model = fit_model(frame[:7000], task="regression")
    assert np.corrcoef(model.predict(frame[7000:]), labels[7000:])[0, 1] > 0.95


@pytest.mark.parametrize("spec", [{}, {"group": "slate"}, {"time_column": "slate"}])
def test_the_sample_has_exactly_the_rows_of_the_training_split(monkeypatch, spec):
    frame = make_vector_clicks(n_items=1000, n_rows=1000).training
    frame = frame.with_columns(slate=np.arange(1000) // 5)
    sampled_ids = []

    def record_sample(encoder, sample, *arguments):
        rows = sample.examples.rows.densify_if_possible()
        features = rows.matrix[:, encoder.field_names.index("item_id")]
        sampled_ids.extend(encoder.get_feature_names(features))
        return learn_projections(encoder, sample, *arguments)

    learn_projections = learning.learn_projections
    monkeypatch.setattr(learning, "learn_projections", record_sample)
    monkeypatch.setattr(learning, "choose_min_count", lambda _: 1)
    spec = fieldwise.DataSpec(columns={"item_id": "category"}, min_count=1, **spec)
    problem = prepare_training_data(TrainingRequest.open(frame, spec, SETTINGS), False).problem
    encoder = problem.encoder
    start, stop = encoder.field_bounds[encoder.field_names.index("item_id") :][:2]
    trained_ids = encoder.get_feature_names(
        start + np.flatnonzero(problem.feature_counts[start:stop])
    )
    assert 800 < len(trained_ids) < 950
    assert sorted(sampled_ids) == sorted(trained_ids)


def test_the_limit_on_stored_vectors_keeps_rows_of_sorted_data(monkeypatch):
    clicks = make_vector_clicks("isotropic", 15_000)
    monkeypatch.setattr(sampling, "MAX_SAMPLE_FLOATS", 7000 * LENGTH)
    model = fit_model(clicks.training.drop("item_id").sort("label"))
    assert measure_auc_gap(model, clicks) < 0.03


def test_the_weights_do_not_depend_on_the_thread_count():
    model = fit_model(make_vector_clicks().training, settings=replace(SETTINGS, threads=2))
    assert_array_equal(model.parameters.table, get_vector_model().parameters.table)


def test_workers_merge_their_samples():
    clicks = make_vector_clicks()
    spec = fieldwise.DataSpec(crosses=None)
    assert measure_auc_gap(simulate(clicks.training, spec, SETTINGS, workers=2), clicks) < 0.02


@pytest.mark.parametrize(
    ("vectors", "rank"),
    [
        ([[0.5, 1.5]] * 4, 1),
        ([[0.5, 1.5], None, [1.5, 0.25], [0.0, 9.0]], 2),
        ([[0.5] * 40, None] * 2, 1),
    ],
)
def test_vectors_that_span_few_dimensions_keep_all_of_them(vectors, rank):
    model = fit_model({"vector": vectors, "label": [0, 1, 1, 0]})
    assert get_projection(model).rank == rank
    assert np.isfinite(model.predict({"vector": vectors})).all()


def test_an_update_keeps_the_projection_and_trains_its_features():
    model, clicks = get_vector_model(), make_vector_clicks()
    flipped = clicks.training.with_columns(label=1 - pl.col("label")).drop("item_id")
    flipped = flipped.with_columns(item_id=np.arange(len(flipped)) + 10**6)
    settings = fieldwise.Settings(threads=1, max_epochs=3, max_memory=10**7)
    updated = update(model, flipped, settings=settings)
    assert_array_equal(get_projection(updated).weights, get_projection(model).weights)
    assert measure_auc_gap(updated, clicks) > 0.2


def test_a_column_with_the_role_list_stays_a_list_in_an_update():
    columns = {"sizes": [[0.5, 1.5], [1.5, 2.5]] * 4, "label": [0, 1] * 4}
    model = fit_model(columns, columns={"sizes": "list"})
    updated = update(model, columns | {"sizes": [[0.5, 3.5]] * 8})
    assert updated.encoder.n_features == model.encoder.n_features + 1


def measure_ranking_correlation(model, clicks):
    """Return the mean, over some users, of the correlation with the true logits of unseen items."""
    users, scores = clicks.unseen["user_id"].to_numpy(), model.predict(clicks.unseen)
    pairs = ((scores[users == user], clicks.unseen_logits[users == user]) for user in range(10))
    return np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs])


def test_slates_rank_unseen_items():
    clicks = make_vector_clicks()
    frame = clicks.training.sort("user_id").with_columns(slate=np.arange(15_000) // 10)
    assert measure_ranking_correlation(fit_model(frame, group="slate"), clicks) > 0.8


def test_positives_rank_unseen_items_by_the_vectors_of_a_catalogue():
    clicks = make_vector_clicks()
    log = clicks.training.filter(label=1).select("user_id", "item_id")
    items = clicks.training.unique("item_id", maintain_order=True).select("item_id", "vector")
    spec = fieldwise.DataSpec(item_columns=["item_id", "vector"])
    settings = fieldwise.Settings(threads=1, n_factors=8, l2=0.5, max_epochs=10)
    model = fieldwise.fit(log, spec, settings, items=items)
    assert measure_ranking_correlation(model, clicks) > 0.7
    updated = update(model, log.head(500), items=items)
    assert measure_ranking_correlation(updated, clicks) > 0.7
