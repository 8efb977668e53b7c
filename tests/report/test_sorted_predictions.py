import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

pytest.importorskip("matplotlib")
from fieldwise.report.sorted_predictions import SortedPredictions

# A prediction, a label and a sample weight. Few distinct predictions produce many ties.
ROW_STRATEGY = st.tuples(st.integers(0, 5), st.booleans(), st.floats(0.1, 9))


@given(st.lists(ROW_STRATEGY, max_size=40))
def test_the_curves_are_consistent_with_the_metrics(rows):
    rows = sorted([*rows, (1, True, 1), (2, False, 1)], reverse=True)  # Both classes occur.
    predictions, labels, sample_weights = np.array(rows, float).T
    sorted_predictions = SortedPredictions(predictions, labels, sample_weights)

    roc_curve = sorted_predictions.compute_roc_curve()
    area = np.trapezoid(roc_curve.true_positive_rates, roc_curve.false_positive_rates)
    assert area == pytest.approx(roc_auc_score(labels, predictions, sample_weight=sample_weights))

    mean_predictions, mean_labels, _ = sorted_predictions.compute_calibration_curve()
    assert (np.diff(mean_predictions) < 0).all()
    base_rate = np.average(labels, weights=sample_weights)
    assert mean_labels.min() - 1e-9 <= base_rate <= mean_labels.max() + 1e-9


def test_true_probabilities_lie_on_the_diagonal():
    n_rows = 30_000
    rng = np.random.default_rng(0)
    probabilities = np.sort(rng.beta(1, 4, n_rows))[::-1]
    labels = rng.random(n_rows) < probabilities
    curve = SortedPredictions(probabilities, labels, np.ones(n_rows)).compute_calibration_curve()
    assert len(curve.mean_predictions) == 15
    z_scores = (curve.mean_labels - curve.mean_predictions) / curve.standard_errors
    assert 0.5 < np.std(z_scores) < 1.6
