"""A loaded estimator has the parameters that trained its model."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from fieldwise import DataSpec, FFMClassifier, ModelFileError, Settings, fit
from fieldwise.datasets import make_clicks
from fieldwise.training.update import update

ROWS = make_clicks(600, fields=5, largest=20)
X, Y = ROWS.drop("label"), ROWS["label"]
pytestmark = pytest.mark.filterwarnings("ignore::fieldwise.errors.FieldwiseWarning")


def test_a_clone_of_a_loaded_estimator_trains_the_same_model():
    classifier = FFMClassifier(
        n_factors=np.int64(3),
        l2=2.0,
        max_epochs=2,
        fields={"pooled": range(2)},
        columns={4: "ignore", "c3": "category"},
        crosses=[("c2", "c3")],
        negative_rate=0.5,
        class_weight={1: 2},
        pos_label=0,
        random_state=7,
        n_jobs=1,
    ).fit(X, Y)
    expected = classifier.predict_proba(X)
    loaded = FFMClassifier.load(classifier.model_.to_bytes())
    assert loaded.get_params() == classifier.get_params()
    assert_array_equal(clone(loaded).fit(X, Y).predict_proba(X), expected)
    resumed = FFMClassifier.load(update(loaded.partial_fit(X, Y).model_, ROWS).to_bytes())
    assert resumed.get_params() == classifier.get_params()


def test_a_drawn_seed_is_restored():
    classifier = FFMClassifier(max_epochs=1, random_state=np.random.RandomState(0)).fit(X, Y)
    loaded = FFMClassifier.load(classifier.model_.to_bytes())
    assert loaded.random_state == classifier.model_.training["seed"] != 0


def test_the_options_of_fit_become_parameters_or_are_inferred_from_the_model():
    spec = DataSpec(columns={"c4": "ignore"}, fields={"pooled": ["c0", "c1"]})
    model = fit(ROWS, spec, Settings(n_factors=3, l2=2.0, max_epochs=1, seed=5))
    parameters = {"fields": spec.fields, "n_factors": 3, "random_state": 5}
    expected = FFMClassifier(columns=spec.columns, l2=2.0, max_epochs=1, **parameters)
    assert FFMClassifier.load(model.to_bytes()).get_params() == expected.get_params()

    del model.training["options"]
    roles = dict.fromkeys(["c0", "c1", "c2", "c3"], "category") | spec.columns
    expected = FFMClassifier(columns=roles, **parameters)
    assert FFMClassifier.load(model.to_bytes()).get_params() == expected.get_params()

    model.training["options"] = {"fields": {"<range>": 3}}
    with pytest.raises(ModelFileError, match=r"training\.options is malformed"):
        FFMClassifier.load(model.to_bytes())


@pytest.mark.parametrize("name", ["format1_libffm.fw", "format1_table_8bit.fw"])
def test_a_released_model_has_the_fitted_attributes(name):
    classifier = FFMClassifier.load(Path(__file__).parents[1] / "fixtures" / name)
    importances = classifier.feature_importances_
    assert len(importances) == classifier.n_features_in_ == len(classifier.feature_names_in_)
    assert importances.sum() == pytest.approx(1)
