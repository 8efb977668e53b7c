"""`n_features_in_`, `feature_names_in_` and `feature_importances_`."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from positive_logs import make_purchases
from random_models import fit_random_model
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_selection import RFE, SelectFromModel

from fieldwise import DataSpec, FFMClassifier, FFMRanker, FFMRegressor

SGD = {"learning_rate": 0.3, "l2": 0.1, "n_factors": 2, "max_epochs": 8, "n_jobs": 1}
RNG = np.random.default_rng(0)
# Column 1 has a main effect, columns 2 and 4 act only as a pair, and the others are noise.
MATRIX = RNG.integers(2, size=(1200, 6))
LABELS = MATRIX[:, 1] + (MATRIX[:, 2] ^ MATRIX[:, 4]) + RNG.normal(0, 0.1, len(MATRIX))
FRAME = pl.DataFrame(MATRIX, list("abcdef"))


def find_top_columns(estimator, count=3):
    return sorted(np.argsort(estimator.feature_importances_)[-count:])


@pytest.mark.parametrize("family", ["ffm", "fm", "poly2", "linear"])
def test_importances_are_the_changes_of_the_score_when_a_column_is_shuffled(family):
    rng = np.random.default_rng(0)
    n_rows = 3000
    rows = pl.DataFrame(
        {
            "site": rng.choice(list("abcd"), n_rows, p=[0.85, 0.05, 0.05, 0.05]),
            "slot": rng.choice(list("abc"), n_rows),
            "price": rng.uniform(size=n_rows),
            "tags": rng.integers(40, size=(n_rows, 2)).astype(str).tolist(),
            "ignored": rng.integers(2, size=n_rows),
            "label": rng.integers(2, size=n_rows),
        }
    )
    spec = DataSpec(fields={"page": ["site", "slot"]}, columns={"ignored": "ignore"})
    model = fit_random_model(rows, spec, family)
    scores = model.decision_function(rows)
    changes = [
        np.std(model.decision_function(rows.with_columns(pl.col(name).shuffle(0))) - scores)
        for name in rows.columns[:-1]
    ]
    importances = FFMClassifier.load(model.to_bytes()).feature_importances_
    assert_allclose(importances, changes / np.sum(changes), rtol=0.15)


def test_feature_selectors_keep_the_columns_that_act_as_a_pair():
    regressor = FFMRegressor(**SGD)
    selector = SelectFromModel(regressor).fit(FRAME, LABELS)
    assert selector.get_feature_names_out().tolist() == ["b", "c", "e"]
    selector = RFE(regressor, n_features_to_select=3, step=2).fit(MATRIX, LABELS)
    assert selector.get_support(indices=True).tolist() == [1, 2, 4]


def test_a_cross_counts_for_its_columns():
    regressor = FFMRegressor(**SGD | {"n_factors": 0, "crosses": [("c", "e")]})
    assert find_top_columns(regressor.fit(FRAME, LABELS)) == [1, 2, 4]


@pytest.mark.parametrize("form", ["path", "stream", "columns", "records", "lazy"])
def test_every_form_of_input_and_every_copy_describes_its_columns(form, tmp_path):
    rows = FRAME.with_columns(y=LABELS)
    rows.write_csv(tmp_path / "rows.csv")
    arguments = {
        "path": (tmp_path / "rows.csv", "y"),
        "stream": (rows.iter_slices(500), "y"),
        "columns": (FRAME.to_dict(as_series=False), LABELS),
        "records": (FRAME.to_dicts(), LABELS),
        "lazy": (FRAME.lazy(), LABELS),
    }
    regressor = FFMRegressor(**SGD).fit(*arguments[form])
    loaded = FFMRegressor.load(regressor.model_.to_bytes()).partial_fit(FRAME, LABELS)
    for copy in regressor, pickle.loads(pickle.dumps(regressor)), loaded:
        assert copy.n_features_in_ == len(copy.feature_importances_) == 6
        assert copy.feature_names_in_.tolist() == FRAME.columns
        assert find_top_columns(copy) == [1, 2, 4]


def test_sparse_input_has_a_column_for_each_id(tmp_path):
    matrix = sparse.csr_matrix(np.column_stack([MATRIX, np.zeros(len(MATRIX))]))
    dump_svmlight_file(matrix, LABELS, str(tmp_path / "rows.svm"))
    for arguments, width in ((matrix, LABELS), 7), ((tmp_path / "rows.svm", "label"), 6):
        regressor = FFMRegressor(**SGD).fit(*arguments)
        for copy in regressor, FFMRegressor.load(regressor.model_.to_bytes()):
            assert copy.n_features_in_ == len(copy.feature_importances_) == width
            assert not hasattr(copy, "feature_names_in_")
            assert find_top_columns(copy) == [1, 2, 4]
            assert len(copy.predict(matrix)) == len(LABELS)


def test_a_group_and_a_struct_are_one_column_each():
    X = FRAME.select(query=pl.int_range(pl.len()) // 6, noise="a", item=pl.struct("b", "d"))
    ranker = FFMRanker(group="query", **SGD).fit(X, FRAME["b"]).partial_fit(X, FRAME["b"])
    for copy in ranker, FFMRanker.load(ranker.model_.to_bytes()):
        assert copy.feature_names_in_.tolist() == ["query", "noise", "item"]
        assert_allclose(copy.feature_importances_, [0, 0, 1], atol=0.15)


def test_a_ranker_of_positives_has_importances():
    log = make_purchases(n_users=40).with_columns(noise=RNG.choice(["a", "b"], 400))
    ranker = FFMRanker(item_columns=["item", "style"], context_id="user", max_epochs=5).fit(log)
    importances = dict(zip(ranker.feature_names_in_, ranker.feature_importances_))
    assert importances["style"] > 3 * importances["noise"]
