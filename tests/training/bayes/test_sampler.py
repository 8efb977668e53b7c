import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings

N_FIELDS = 6
N_VALUES = 30


def make_table(n_rows, seed):
    """Draw rows from a fixed model, with linear weights and one interacting field pair."""
    model_rng = np.random.default_rng(0)
    linear = model_rng.normal(0, 0.8, (N_FIELDS, N_VALUES))
    factors = model_rng.normal(0, 0.9, (2, N_VALUES, 2))
    rng = np.random.default_rng(seed)
    values = rng.integers(N_VALUES, size=(N_FIELDS, n_rows))
    logits = np.take_along_axis(linear, values, axis=1).sum(axis=0) - 2
    logits += (factors[0, values[0]] * factors[1, values[1]]).sum(axis=1)
    columns = {f"field_{f}": [f"v{value}" for value in values[f]] for f in range(N_FIELDS)}
    return pl.DataFrame({**columns, "label": (rng.random(n_rows) < expit(logits)).astype(int)})


@pytest.fixture(scope="module")
def model():
    return fit(make_table(3000, seed=1), settings=Settings("bayes", threads=1))


@pytest.fixture(scope="module")
def evaluation_table():
    return make_table(40_000, seed=2)


def test_predictions_are_calibrated_on_new_rows(model, evaluation_table):
    labels = evaluation_table["label"].to_numpy()
    logits = model.decision_function(evaluation_table)
    recalibration = LogisticRegression(C=1e6).fit(logits[:, None], labels)
    assert logits.std() > 0.5
    # Without calibration, the slope is about 0.7.
    assert recalibration.coef_[0, 0] == pytest.approx(1, abs=0.12)
    assert expit(logits).mean() == pytest.approx(labels.mean(), abs=0.015)


def test_the_leave_one_out_estimate_matches_the_loss_on_new_rows(model, evaluation_table):
    expected = log_loss(evaluation_table["label"], model.predict(evaluation_table))
    assert model.training["history"][-1]["logloss"] == pytest.approx(expected, rel=0.05)
