"""`FFMRegressor` with `loss`, `power` and `exposure`."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import d2_tweedie_score

from fieldwise import FFMRegressor, FieldwiseError

SGD = {"solver": "sgd", "n_factors": 0, "validation_fraction": 0, "max_epochs": 20, "n_jobs": 1}
RNG = np.random.default_rng(0)
ROADS, DAYS = RNG.integers(1, 5, size=(2, 1000))
X = pl.DataFrame({"days": DAYS, "road": ROADS.astype(str)})
Y = RNG.poisson(ROADS * DAYS)


@pytest.mark.parametrize(
    ("parameters", "power"), [({"loss": "poisson"}, 1), ({"loss": "tweedie", "power": 1.3}, 1.3)]
)
def test_a_count_regressor_predicts_scores_and_is_restored(parameters, power):
    regressor = FFMRegressor(exposure="days", **parameters, **SGD).fit(X, Y)
    predictions = regressor.predict(X)
    assert_allclose(predictions, ROADS * DAYS, rtol=0.15)
    expected = d2_tweedie_score(Y, predictions, sample_weight=DAYS, power=power)
    assert regressor.score(X, Y, DAYS) == pytest.approx(expected)

    model = regressor.model_
    loaded = FFMRegressor.load(model.to_bytes())
    assert_array_equal(clone(loaded).fit(X, Y).predict(X), predictions)
    assert_allclose(loaded.partial_fit(X, Y).predict(X), predictions, rtol=0.1)
    assert loaded.feature_names_in_.tolist() == X.columns
    assert loaded.feature_importances_.tolist() == [0, 1]
    with pytest.raises(FieldwiseError, match="Cannot update the model: `loss` is 'squared'"):
        loaded.set_params(loss="squared").partial_fit(X, Y)

    del model.training["options"]
    inferred = FFMRegressor.load(model.to_bytes()).get_params()
    assert (parameters | {"exposure": "days"}).items() <= inferred.items()


def test_the_exposure_may_be_a_column_of_an_array():
    matrix = np.column_stack([DAYS, ROADS])
    regressor = FFMRegressor(loss="poisson", exposure="x0", **SGD).fit(matrix, Y)
    assert_allclose(regressor.predict(matrix), ROADS * DAYS, rtol=0.15)
