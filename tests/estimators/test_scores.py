"""`score` with impressions, and evaluation of an estimator."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from positive_logs import make_purchases
from sklearn import config_context
from sklearn.metrics import d2_log_loss_score
from sklearn.model_selection import KFold, cross_validate

from fieldwise import FFMClassifier, FFMRanker, FieldwiseError, contrast, evaluate, evaluate_ranking

SGD = {"learning_rate": 0.3, "l2": 1.0, "n_factors": 0, "n_jobs": 1}
RNG = np.random.default_rng(0)
SITES = RNG.integers(5, size=300)
VIEWS = RNG.integers(1, 40, size=300)
CLICKS = RNG.binomial(VIEWS, 0.02 + SITES / 15)
X = pl.DataFrame({"site": SITES.astype(str)})


@pytest.fixture(scope="module")
def classifier():
    return FFMClassifier(**SGD).fit(X, CLICKS, impressions=VIEWS)


def test_the_score_of_counts_is_that_of_a_row_for_each_impression(classifier):
    events = X[np.repeat(np.arange(len(X)), VIEWS)]
    labels = np.concatenate([np.arange(views) < clicks for views, clicks in zip(VIEWS, CLICKS)])
    weights = 1 + SITES % 2
    expected = d2_log_loss_score(
        labels, classifier.predict_proba(events), sample_weight=np.repeat(weights, VIEWS)
    )
    assert expected > 0.03
    assert classifier.score(X, CLICKS, weights, impressions=VIEWS) == pytest.approx(expected)
    stream = X.with_columns(clicks=CLICKS, impressions=VIEWS, weight=weights).iter_slices(100)
    assert classifier.score(stream, "clicks", "weight") == pytest.approx(expected)
    assert classifier.score(events, labels) == np.mean(classifier.predict(events) == labels)
    with pytest.raises(FieldwiseError, match="`y` counts clicks, but `score` has no `impressions`"):
        classifier.score(X, CLICKS)


def test_cross_validation_scores_each_fold_with_its_impressions():
    def score_folds(X, impressions):
        options = {"cv": KFold(2), "params": {"impressions": impressions}}
        return cross_validate(FFMClassifier(**SGD), X, CLICKS, **options)["test_score"]

    scores = score_folds(X.with_columns(views=VIEWS), "views")
    assert scores.min() > 0.03
    with config_context(enable_metadata_routing=True):
        assert_allclose(score_folds(X, VIEWS), scores)


def test_evaluation_functions_accept_an_estimator(classifier):
    rows = X.with_columns(label=CLICKS, impressions=VIEWS)
    model = classifier.model_
    assert evaluate(classifier, rows) == evaluate(model, rows)
    assert contrast(classifier, classifier, rows) == contrast(model, model, rows)
    log = make_purchases(n_users=20).select("user", "item")
    ranker = FFMRanker(item_columns=["item"], max_epochs=1).fit(log)
    assert evaluate_ranking(ranker, log, log) == evaluate_ranking(ranker.model_, log, log)
    with pytest.raises(FieldwiseError, match="`other` has type FFMClassifier, and holds no"):
        contrast(classifier, FFMClassifier(), rows)
