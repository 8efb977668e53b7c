import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import expit
from sklearn.metrics import mean_tweedie_deviance

from fieldwise import FieldwiseError
from fieldwise.limits import MAX_VALUE
from fieldwise.links import SCALAR_OPS
from fieldwise.losses import LOGISTIC, LOSSES, get_loss

LABELS = np.array([0, 1, 1, 0, 0.25, 0, 0])  # Valid for every loss.
SCORES = np.array([-3, -0.5, 2, 1.5, 0, -1, 0.3])
SAMPLE_WEIGHTS = np.array([1, 2, 0.5, 3, 4, 1, 6])
STEP = 1e-4  # Of the finite differences.

# By task: the ratio of the training objective to the loss, and the inverse link.
OBJECTIVE_SCALES = {"binary": 1, "regression": 0.5}
INVERSE_LINKS = {"binary": expit, "regression": np.positive}


@pytest.fixture(params=LOSSES)
def loss(request):
    return LOSSES[request.param]


@pytest.mark.parametrize(
    ("task", "label", "score", "expected"),
    [
        ("binary", 1, 0.0, math.log(2)),
        ("binary", 0, math.log(3), math.log(4)),
        ("binary", 0.25, math.log(3), 0.25 * math.log(4 / 3) + 0.75 * math.log(4)),
        ("binary", 0, 1000.0, 1000),
        ("binary", 1, -1000.0, 1000),
        ("regression", 2, -1.0, 9),
    ],
)
def test_losses_have_known_values(task, label, score, expected):
    assert get_loss(task).compute_losses([label], [score]) == pytest.approx([expected])


def test_derivatives_match_finite_differences(loss):
    below, center, above = (
        OBJECTIVE_SCALES[loss.name] * loss.compute_losses(LABELS, SCORES + offset)
        for offset in (-STEP, 0, STEP)
    )
    gradients, hessians = loss.compute_derivatives(LABELS, SCORES)
    assert_allclose(gradients, (above - below) / (2 * STEP), atol=1e-7)
    assert_allclose(hessians, (above - 2 * center + below) / STEP**2, atol=1e-5)


@pytest.mark.parametrize("power", [1, 1.001, 1.5, 1.99])
def test_the_tweedie_loss_is_the_deviance_and_has_its_derivatives(power):
    loss = get_loss("regression", power)
    below, center, above = (
        np.array(
            [
                mean_tweedie_deviance([label], [math.exp(score + offset)], power=power) / 2
                for label, score in zip(LABELS, SCORES, strict=True)
            ]
        )
        for offset in (-1e-2, 0, 1e-2)
    )
    assert_allclose(loss.compute_objective(LABELS, SCORES), center)
    gradients, hessians = loss.compute_derivatives(LABELS, SCORES)
    assert_allclose(gradients, (above - below) / 2e-2, rtol=1e-3)
    assert_allclose(hessians, (above - 2 * center + below) / 1e-4, rtol=1e-3)


@pytest.mark.parametrize("dispersion", [0.01, 30])
def test_the_dispersion_of_scaled_poisson_rates_is_their_scale(dispersion):
    rng = np.random.default_rng(0)
    scores, exposures = rng.normal(0, 0.5, 100_000), rng.uniform(0.01, 1.9, 100_000)
    rates = dispersion * rng.poisson(exposures * np.exp(scores) / dispersion) / exposures
    estimate = get_loss("regression", 1).estimate_dispersion(rates, scores, exposures)
    assert estimate == pytest.approx(dispersion, rel=0.1)


def test_the_primary_metric_derivative_matches_a_finite_difference(loss):
    below, _ = loss.compute_primary_metric(0.6 - STEP)
    above, _ = loss.compute_primary_metric(0.6 + STEP)
    _, derivative = loss.compute_primary_metric(0.6)
    assert derivative == pytest.approx((above - below) / (2 * STEP))
    assert np.isfinite(loss.compute_primary_metric(0.0)).all()


def test_the_initial_score_minimizes_the_loss_of_a_constant(loss):
    weights = 1e6 * SAMPLE_WEIGHTS  # Large enough to make any pseudo-count negligible.
    optimum = minimize_scalar(
        lambda score: np.average(loss.compute_losses(LABELS, score), weights=weights)
    )
    initial_score = loss.compute_initial_score(weights @ LABELS, weights.sum())
    assert initial_score == pytest.approx(optimum.x, abs=1e-5)


@pytest.mark.parametrize(("label_sum", "expected_odds"), [(0, 0.5 / 10.5), (10, 10.5 / 0.5)])
def test_the_initial_logit_of_one_class_is_finite(label_sum, expected_odds):
    initial_score = LOGISTIC.compute_initial_score(label_sum, weight_sum=10)
    assert initial_score == pytest.approx(math.log(expected_odds))


@pytest.mark.parametrize("sample_weights", [None, SAMPLE_WEIGHTS])
@pytest.mark.parametrize("mean_label", [0.2, 0.7])
def test_the_bias_correction_makes_the_mean_prediction_the_mean_label(
    loss, sample_weights, mean_label
):
    correction = loss.compute_bias_correction(SCORES, sample_weights, mean_label)
    predictions = INVERSE_LINKS[loss.name](SCORES + correction)
    assert np.average(predictions, weights=sample_weights) == pytest.approx(mean_label, abs=1e-4)


@pytest.mark.parametrize("mean_label", [0, 1])
def test_the_logistic_bias_correction_of_one_class_is_zero(mean_label):
    assert LOGISTIC.compute_bias_correction(SCORES, None, mean_label) == 0


def test_the_logistic_bias_correction_is_bounded_for_saturated_scores():
    assert LOGISTIC.compute_bias_correction(np.full(3, 100.0), None, mean_label=0.5) == -4


def test_the_squared_gradient_estimate_is_exact_at_the_initial_score(loss):
    labels = np.array([1.0, 0, 0, 0, 0])
    if loss.standardizes_labels:
        labels = (labels - labels.mean()) / labels.std()
    initial_score = loss.compute_initial_score(1e9 * labels.sum(), 1e9 * len(labels))
    gradients, _ = loss.compute_derivatives(labels, np.full(len(labels), initial_score))
    assert loss.estimate_squared_gradient(labels.mean()) == pytest.approx(np.mean(gradients**2))


@pytest.mark.filterwarnings("error")
def test_the_inverse_link_matches_its_reference_on_arrays_and_scalars(loss):
    scores = np.array([-1e6, -800, *SCORES, 800, 1e6])  # exp(800) overflows a float64.
    expected = INVERSE_LINKS[loss.name](scores)
    assert_allclose(loss.link.apply_inverse(scores), expected, atol=1e-300)
    predictions = [loss.link.apply_inverse(score, SCALAR_OPS) for score in scores.tolist()]
    assert_allclose(predictions, expected, atol=1e-300)
    assert {type(prediction) for prediction in predictions} == {float}


def test_labels_above_max_value_are_invalid(loss):
    labels = np.array([0, 1, 2.0 * MAX_VALUE, -2.0 * MAX_VALUE])
    assert loss.find_invalid_labels(labels).tolist() == [False, False, True, True]


def test_get_loss_returns_the_loss_with_that_name(loss):
    assert get_loss(loss.name) is loss


def test_kernel_codes_are_distinct():
    assert len({loss.kernel_code for loss in LOSSES.values()}) == len(LOSSES)


@pytest.mark.parametrize("task", ["poisson", "Binary", "", None, 1, ["binary"]])
def test_get_loss_names_an_unknown_task_and_the_valid_ones(task):
    with pytest.raises(FieldwiseError) as error:
        get_loss(task)
    assert str(error.value) == f"`task` is {task!r}. Use one of binary, regression, ranking."
