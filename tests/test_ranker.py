import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from positive_logs import make_purchases
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GroupKFold, cross_val_score

from fieldwise import FFMClassifier, FFMRanker, FieldwiseError, ModelFileError

POSITIVES = make_purchases(n_users=40).drop("region").to_pandas()


def make_slates():
    """The grade of a row is its item's. The rows of a group are not adjacent."""
    rng = np.random.default_rng(0)
    X = pl.DataFrame({"query": np.arange(1200) % 200, "item": rng.integers(9, size=1200)})
    return X.to_pandas(), X["item"].to_numpy() // 3


SLATES, GRADES = make_slates()
CASES = {
    "positives": (FFMRanker(item_columns=["item", "style"], max_epochs=5), POSITIVES, None),
    "slates": (FFMRanker(group="query", solver="sgd", l2=0.1), SLATES, GRADES),
}


@pytest.mark.parametrize("case", CASES)
def test_a_ranker_can_be_saved_pickled_and_updated(case, tmp_path):
    estimator, X, y = CASES[case]
    ranker = clone(estimator).partial_fit(X, y)
    assert ranker.feature_names_in_.tolist() == list(X.columns)
    ranker.save(tmp_path / "ranker.fw")
    copies = FFMRanker.load(tmp_path / "ranker.fw"), pickle.loads(pickle.dumps(ranker))
    copies[0].set_params(l2=ranker.l2)
    scores = ranker.predict(X)
    updated_scores = ranker.partial_fit(X, y, sample_weight=2).predict(X)
    assert not np.allclose(updated_scores, scores)
    for copy in copies:
        assert_allclose(copy.predict(X), scores)
        assert_allclose(
            copy.partial_fit(X, y, sample_weight=2).predict(X), updated_scores, atol=1e-5
        )
        assert (copy.group, copy.item_columns) == (estimator.group, estimator.item_columns)
    with pytest.raises(ModelFileError, match="holds a ranking model"):
        FFMClassifier.load(tmp_path / "ranker.fw")


def test_slates_are_scored_by_ndcg_and_need_no_group_to_predict():
    ranker = CASES["slates"][0]
    assert (
        cross_val_score(ranker, SLATES, GRADES, groups=SLATES["query"], cv=GroupKFold(2)).min()
        > 0.99
    )
    ranker = clone(ranker).fit(SLATES, GRADES)
    assert ranker.score(SLATES, 2 - GRADES) < 0.7
    assert_allclose(ranker.predict(SLATES[["item"]]), ranker.predict(SLATES))


def test_positives_are_scored_among_their_items():
    ranker = FFMRanker(item_columns=["item", "style"]).fit(POSITIVES)
    shifted = POSITIVES.assign(user=(POSITIVES["user"] + 1) % 40)
    assert ranker.score(POSITIVES) > 0.5 > 0.1 > ranker.score(shifted)
    model = ranker.model_
    assert ranker.partial_fit([]).model_ is model


def test_missing_arguments_are_named():
    with pytest.raises(FieldwiseError, match="neither `item_columns` nor `group`"):
        FFMRanker().fit(POSITIVES)
    with pytest.raises(FieldwiseError, match="requires y"):
        FFMRanker(group="query").fit(SLATES)
    with pytest.raises(FieldwiseError, match="no column 'slate'"):
        FFMRanker(group="slate").fit(SLATES, GRADES)
    with pytest.raises(FieldwiseError, match="`items` is for a log of positives"):
        FFMRanker(group="query").fit(SLATES, GRADES, items=POSITIVES)
    with pytest.raises(NotFittedError):
        FFMRanker(group="query").recommend({}, POSITIVES)
