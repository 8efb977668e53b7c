import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.training.slates import sampling
from fieldwise.training.slates.novelty import estimate_novelty_offset
from fieldwise.training.slates.objective import GroupSoftmax


def make_examples(sizes, labels, sample_weights=None):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    rows = Rows.from_dense(np.zeros((len(groups), 1), np.int32))
    return Examples(rows, np.asarray(labels, np.float32), sample_weights, groups)


def compute_reference_loss(examples, scores):
    loss = 0.0
    for group in set(examples.groups):
        mask = examples.groups == group
        gains = 2.0 ** examples.labels[mask].astype(float) - 1
        if np.ptp(gains):
            masses = examples.sample_weights[mask] * (gains - gains.min()) / np.ptp(gains)
            odds = examples.sample_weights[mask] * np.exp(scores[mask])
            for mass, probability in zip(masses, odds / odds.sum(), strict=True):
                loss += mass * np.log(mass / masses.sum() / probability) if mass else 0
    return loss


def test_logistic_rows_have_the_gradient_of_the_softmax_loss():
    rng = np.random.default_rng(0)
    labels = [1, 0, 0, 2, 2, 1, 1, 3, 0.5, 3, 0, 0]  # Three groups have no different labels.
    examples = make_examples([3, 2, 1, 4, 2], labels, rng.uniform(0.5, 2, 12).astype(np.float32))
    scores = rng.normal(0, 2, 12)
    softmax = GroupSoftmax(examples, scores)
    assert_allclose(softmax.sum_losses(), compute_reference_loss(examples, scores))
    expected = [
        compute_reference_loss(examples, scores + step)
        - compute_reference_loss(examples, scores - step)
        for step in 1e-5 * np.eye(12)
    ]
    rows, offsets = softmax.to_logistic_rows()
    gradients = rows.sample_weights * (expit(scores + offsets) - rows.labels)
    assert np.count_nonzero(gradients) == 7
    assert_allclose(gradients, np.array(expected) / 2e-5, atol=1e-5)


def test_extreme_scores_and_labels_give_finite_rows():
    examples = make_examples([2, 2], [0, 1e9, 1, 0])
    rows, offsets = GroupSoftmax(examples, np.array([1e4, -1e4, 1e4, -1e4])).to_logistic_rows()
    assert np.isfinite(offsets).all()
    assert_array_equal(rows.labels, [0, 1, 1, 0])


def test_a_shuffle_has_each_row_once_and_splits_only_large_groups():
    sizes = [5, 600, 1, 40]
    labels = np.concatenate([[0, 1, 0, 0, 0], np.arange(600) == 0, [1], np.arange(40) > 0])
    examples = make_examples(sizes, labels)
    offsets, rows = sampling.shuffle_slates(examples, np.random.default_rng(0))
    assert_array_equal(np.sort(rows), np.arange(sum(sizes)))
    slates = [
        (*set(groups), len(groups)) for groups in np.split(examples.groups[rows], offsets[1:-1])
    ]
    assert sorted(slates) == [(0, 5), *[(1, 200)] * 3, (2, 1), (3, 13), (3, 13), (3, 14)]


def test_a_sample_has_whole_groups():
    examples = make_examples([4] * 500, np.zeros(2000))
    mask = sampling.draw_row_mask(examples, 0.3, np.random.default_rng(0)).reshape(-1, 4)
    assert_array_equal(mask.all(axis=1), mask.any(axis=1))
    assert 0.25 < mask.mean() < 0.35


def test_the_novelty_offset_ignores_the_level_of_each_group():
    examples = make_examples([4] * 1000, np.zeros(4000))
    is_new = (np.arange(4000) % 4 == 0) & (examples.groups >= 500)
    scores = 2.0 * is_new + examples.groups
    assert_allclose(estimate_novelty_offset(examples, scores, is_new), 2 / 4, rtol=0.05)
