import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

from fieldwise.losses import LOGISTIC, LOSSES, SQUARED
from fieldwise.training import metrics as metrics_module
from fieldwise.training.metrics import (
    MetricAccumulator,
    RankTable,
    auc,
    select_epoch_metrics,
)


def make_tied_rows(seed, n_rows=300):
    """Return labels, integer scores with many ties, and sample weights."""
    rng = np.random.default_rng(seed)
    labels = (np.arange(n_rows) % 2).astype(float)
    return labels, np.round(labels + rng.normal(size=n_rows)), rng.uniform(0.1, 3, n_rows)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [(None, [0, 0.5, 2, 3, 4]), (np.array([1.0, 2, 4, 8]), [0, 0.5, 4, 7, 15])],
)
def test_a_midrank_counts_lower_scores_fully_and_ties_half(weights, expected):
    table = RankTable(np.array([1, 2, 2, 4]), weights)
    assert table.compute_midranks(np.array([0, 1, 2, 3, 5])).tolist() == expected
    assert table.total_weight == expected[-1]


@given(seed=st.integers(0, 1000), weighted=st.booleans())
def test_auc_matches_scikit_learn_with_ties_and_weights(seed, weighted):
    labels, scores, weights = make_tied_rows(seed)
    weights = weights if weighted else None
    expected = roc_auc_score(labels, scores, sample_weight=weights)
    assert auc(labels, scores, weights) == pytest.approx(expected)


@pytest.mark.parametrize("weighted", [False, True])
def test_auc_does_not_depend_on_the_chunk_size(monkeypatch, weighted):
    labels, scores, weights = make_tied_rows(0)
    weights = weights if weighted else None
    expected = auc(labels, scores, weights)
    monkeypatch.setattr(metrics_module, "AUC_CHUNK_ROWS", 7)
    assert auc(labels, scores, weights) == pytest.approx(expected, rel=1e-12)


def test_auc_is_exact_for_more_than_2_to_the_32_pairs():
    labels, scores, _ = make_tied_rows(0, n_rows=400_000)
    assert auc(labels, scores) == pytest.approx(roc_auc_score(labels, scores), abs=1e-9)
    assert auc(labels, np.zeros(len(labels))) == 0.5


def test_grouped_auc_is_the_weighted_mean_over_groups_with_both_classes():
    labels, scores, weights = make_tied_rows(1)
    groups = np.arange(len(labels)) % 7
    groups[np.flatnonzero(labels)[:10]] = 99  # A group of positives only.
    masks = [groups == group for group in range(7)]
    aucs = [
        roc_auc_score(labels[mask], scores[mask], sample_weight=weights[mask]) for mask in masks
    ]
    expected = np.average(aucs, weights=[weights[mask].sum() for mask in masks])
    accumulator = MetricAccumulator(LOGISTIC)
    accumulator.add(labels, scores, weights, groups)
    metrics = accumulator.compute_metrics()
    assert metrics["grouped_auc"] == pytest.approx(expected)
    expected = np.average(aucs, weights=[weights[mask].mean() for mask in masks])
    assert metrics["mean_group_auc"] == pytest.approx(expected)


def test_the_grouped_auc_of_click_rates_is_that_of_their_impressions():
    groups, scores = np.array([0, 0, 0, 1, 1]), np.array([3.0, 2, 2, 1, 5])
    clicks, impressions = np.array([1, 2, 0, 1, 3]), np.array([4, 3, 2, 2, 4])
    aggregated, expanded = MetricAccumulator(LOGISTIC), MetricAccumulator(LOGISTIC)
    aggregated.add(clicks / impressions, scores, impressions, groups)
    for label, counts in (1.0, clicks), (0.0, impressions - clicks):
        expanded.add(np.full(5, label), scores, counts, groups)
    expected = expanded.compute_metrics()["grouped_auc"]
    assert aggregated.compute_metrics()["grouped_auc"] == pytest.approx(expected)


def test_extreme_logits_of_the_wrong_sign_have_a_finite_log_loss():
    accumulator = MetricAccumulator(LOGISTIC)
    accumulator.add(np.array([0.0, 1.0]), np.array([1000.0, -1000.0]))
    assert accumulator.compute_metrics()["logloss"] == 1000


def test_binary_metrics_of_batches_equal_those_of_all_rows():
    labels, scores, weights = make_tied_rows(2)
    weights[:100] = 1
    accumulator = MetricAccumulator(LOGISTIC)
    accumulator.add(labels[:100], scores[:100])
    accumulator.add(labels[100:], scores[100:], weights[100:])
    metrics = accumulator.compute_metrics()

    probabilities = 1 / (1 + np.exp(-scores))
    base_rate = np.average(labels, weights=weights)
    model_loss = log_loss(labels, probabilities, sample_weight=weights)
    baseline_loss = log_loss(labels, np.full(300, base_rate), sample_weight=weights)
    expected = {
        "rows": 300,
        "logloss": model_loss,
        "auc": roc_auc_score(labels, scores, sample_weight=weights),
        "normalized_entropy": model_loss / baseline_loss,
        "calibration": np.average(probabilities, weights=weights) / base_rate,
        "base_rate": base_rate,
    }
    assert metrics == pytest.approx(expected)
    assert list(metrics) == list(expected)
    assert list(select_epoch_metrics(metrics)) == ["logloss", "auc"]


def test_regression_metrics_of_batches_equal_those_of_all_rows():
    labels, scores, weights = make_tied_rows(2)
    accumulator = MetricAccumulator(SQUARED)
    for rows in slice(100), slice(100, None):
        accumulator.add(labels[rows], scores[rows], weights[rows])
    metrics = accumulator.compute_metrics()
    expected = {
        "rows": 300,
        "rmse": root_mean_squared_error(labels, scores, sample_weight=weights),
        "mean_label": np.average(labels, weights=weights),
        "mean_prediction": np.average(scores, weights=weights),
    }
    assert metrics == pytest.approx(expected)
    assert list(metrics) == list(expected)
    assert list(select_epoch_metrics(metrics)) == ["rmse"]


def test_click_rates_are_equivalent_to_a_row_for_each_impression():
    aggregated = MetricAccumulator(LOGISTIC)
    aggregated.add(np.array([0.25, 0.5]), np.array([-1.0, 0.5]), np.array([4.0, 2.0]))
    expanded = MetricAccumulator(LOGISTIC)
    expanded.add(np.array([1.0, 0, 0, 0, 1, 0]), np.array([-1.0] * 4 + [0.5] * 2))
    assert aggregated.compute_metrics() | {"rows": 6} == pytest.approx(expanded.compute_metrics())


def add_batch(accumulator, batch_type, seed, grouped=False):
    labels, scores, weights = make_tied_rows(seed, n_rows=40)
    accumulator.add(
        labels=0.1 + 0.7 * labels if batch_type == "click_rates" else labels,
        scores=scores / 3,
        sample_weights=weights if batch_type == "weighted" else None,
        groups=np.arange(40) % 3 if grouped else None,
    )


@pytest.mark.parametrize("task", LOSSES)
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "batch_types",
    [
        [],
        ["unweighted", "unweighted"],
        ["weighted", "weighted"],
        ["unweighted", "weighted"],
        ["click_rates", "unweighted"],
    ],
)
def test_a_restored_accumulator_continues_with_identical_metrics(task, grouped, batch_types):
    loss = LOSSES[task]
    saved = MetricAccumulator(loss)
    uninterrupted = MetricAccumulator(loss)
    for seed, batch_type in enumerate(batch_types):
        add_batch(saved, batch_type, seed, grouped)
        add_batch(uninterrupted, batch_type, seed, grouped)
    serialized = safetensors.numpy.save(saved.to_tensors())
    restored = MetricAccumulator.from_tensors(loss, safetensors.numpy.load(serialized))
    assert safetensors.numpy.save(restored.to_tensors()) == serialized
    assert restored.compute_metrics() == uninterrupted.compute_metrics()

    for seed, batch_type in enumerate(["unweighted", "weighted"], start=10):
        for accumulator in saved, restored, uninterrupted:
            add_batch(accumulator, batch_type, seed, grouped)
        expected = uninterrupted.compute_metrics()
        assert restored.compute_metrics() == expected
        assert saved.compute_metrics() == expected


def test_adding_rows_does_not_modify_exported_or_imported_tensors():
    original = MetricAccumulator(LOGISTIC)
    add_batch(original, "weighted", seed=0)
    tensors = original.to_tensors()
    expected = {name: tensor.copy() for name, tensor in tensors.items()}
    for accumulator in original, MetricAccumulator.from_tensors(LOGISTIC, tensors):
        add_batch(accumulator, "weighted", seed=1)
        accumulator.compute_metrics()
    for name, tensor in tensors.items():
        assert_array_equal(tensor, expected[name])
