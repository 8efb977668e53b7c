"""`class_weight` gives the model that the equivalent sample weights give."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pair_log import CROSS_SPEC, PairLog
from sklearn.base import clone
from sklearn.utils.class_weight import compute_sample_weight

from fieldwise import DataSpec, FFMClassifier, FieldwiseError, Settings, fit
from fieldwise.training.update import update

SGD = {"learning_rate": 0.3, "l2": 1.0, "n_factors": 2, "crosses": None, "n_jobs": 1}


def make_clicks(n_rows, seed):
    rng = np.random.default_rng(seed)
    sites, slots = rng.integers(8, size=(2, n_rows))
    labels = (rng.logistic(size=n_rows) < sites / 2 - 4).astype(int)
    return pl.DataFrame({"site": sites.astype(str), "slot": slots.astype(str)}), labels


X, Y = make_clicks(800, seed=0)
NEW_X, NEW_Y = make_clicks(400, seed=1)


def assert_equal_logits(classifier, expected_classifier, shift=0):
    expected = expected_classifier.decision_function(NEW_X) + shift
    assert_allclose(classifier.decision_function(NEW_X), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("class_weight", "parameters"),
    [("balanced", SGD), ({0: 3, 1: 0.5, 2: 9}, {"max_epochs": 3, "n_jobs": 1})],
)
def test_class_weights_equal_the_sample_weights_of_scikit_learn(class_weight, parameters):
    weighted = FFMClassifier(class_weight=class_weight, **parameters).fit(X, Y)
    sample_weights = compute_sample_weight(class_weight, Y)
    assert_equal_logits(weighted, FFMClassifier(**parameters).fit(X, Y, sample_weights))


@pytest.mark.parametrize(("class_weight", "pos_label"), [("balanced", "ad"), ({"ad": 4}, "post")])
def test_the_weights_follow_the_labels_of_a_file_or_a_stream(class_weight, pos_label, tmp_path):
    rows = X.with_columns(kind=np.array(["post", "ad"])[Y])
    rows.write_csv(tmp_path / "rows.csv")
    sample_weights = compute_sample_weight(class_weight, rows["kind"].to_numpy())
    expected = FFMClassifier(pos_label=pos_label, **SGD).fit(rows, "kind", sample_weights)
    classifier = clone(expected).set_params(class_weight=class_weight)
    for source in tmp_path / "rows.csv", rows.iter_slices(300):
        assert_equal_logits(classifier.fit(source, "kind"), expected)


def test_balanced_counts_impressions_and_sample_weights():
    impressions = np.full(len(X), 20)
    clicks = np.random.default_rng(0).binomial(impressions, 0.02 + 0.1 * Y)
    sample_weights = 1 + 3 * Y
    classifier = FFMClassifier(class_weight="balanced", weight_kind="counts", **SGD)
    classifier.fit(X, clicks, sample_weights, impressions=impressions)
    odds = sample_weights @ clicks / (sample_weights @ (impressions - clicks))
    assert classifier.model_.target.shift == pytest.approx(-np.log(odds))


def test_an_update_keeps_the_weights_and_applies_new_ones_at_once():
    plain = FFMClassifier(validation_fraction=0, **SGD).fit(X, Y).partial_fit(NEW_X, NEW_Y)
    weighted = clone(plain).set_params(class_weight={1: 5}).fit(X, Y)
    resumed = update(weighted.model_, NEW_X.with_columns(label=NEW_Y))
    assert_equal_logits(weighted.partial_fit(NEW_X, NEW_Y), plain, shift=np.log(5))
    assert_equal_logits(FFMClassifier.load(resumed.to_bytes()), plain, shift=np.log(5))
    for class_weight, shift in ({0: 2}, -np.log(2)), (None, 0), ({1: 3}, np.log(3)):
        weighted.set_params(class_weight=class_weight).partial_fit(X, Y)
        assert_equal_logits(weighted, plain.partial_fit(X, Y), shift)


def test_new_weights_do_not_change_how_target_statistics_count_rows():
    log = PairLog(30, 20)
    plain = FFMClassifier(**SGD | {"crosses": CROSS_SPEC.crosses}).fit(log.sample(1500), "label")
    weighted = FFMClassifier.load(plain.model_.to_bytes()).set_params(class_weight={1: 9})
    for rows in log.sample(500), log.sample(500):
        expected = plain.partial_fit(rows, "label").decision_function(rows) + np.log(9)
        assert_allclose(weighted.partial_fit(rows, "label").decision_function(rows), expected, 1e-3)


def test_balanced_counts_the_rows_of_every_update():
    classifier = FFMClassifier(class_weight="balanced", **SGD)
    classifier.partial_fit(X.filter(Y == 0), Y[Y == 0], classes=[1, 0])
    classifier = FFMClassifier.load(classifier.model_.to_bytes())
    classifier.partial_fit(X.filter(Y == 1), Y[Y == 1]).partial_fit(NEW_X, NEW_Y)
    rate = np.concatenate([Y, NEW_Y]).mean()
    assert classifier.model_.target.shift == pytest.approx(np.log((1 - rate) / rate))


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ("auto", "`class_weight` is 'auto'. Pass 'balanced'"),
        ({1: 0}, r"`class_weight\['1'\]` is 0"),
        ({1: np.nan}, r"`class_weight\['1'\]` is nan"),
        ({"yes": 2}, "has the key 'yes', but the classes are '0' and '1'"),
    ],
)
def test_invalid_class_weights_are_rejected(class_weight, message):
    with pytest.raises(FieldwiseError, match=message):
        FFMClassifier(class_weight=class_weight, **SGD).fit(X, Y)


@pytest.mark.parametrize("spec", [DataSpec(task="regression"), DataSpec(item_columns=["slot"])])
def test_class_weights_need_classes(spec):
    with pytest.raises(FieldwiseError, match="class_weight"):
        fit(X.with_columns(label=Y), spec, Settings(class_weight="balanced"))
