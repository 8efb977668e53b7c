"""The positive class, in the estimator and in the commands."""

import json
from contextlib import redirect_stderr
from io import StringIO

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from fieldwise import FFMClassifier, FieldwiseError

TABLE = pl.DataFrame({"x": ["a", "b"] * 100})
LABELS = np.array(["click", "no_click"] * 100)


@pytest.mark.parametrize(("pos_label", "row_index"), [(None, 0), ("no_click", 1)])
def test_only_the_model_follows_the_positive_class(pos_label, row_index, tmp_path):
    fitted = FFMClassifier(pos_label=pos_label, solver="sgd", n_jobs=1).fit(TABLE, LABELS)
    fitted.save(tmp_path / "model.fw")
    for estimator in fitted, FFMClassifier.load(tmp_path / "model.fw"):
        assert estimator.classes_.tolist() == ["click", "no_click"]
        assert np.sign(estimator.decision_function(TABLE[:2])).tolist() == [-1, 1]
        probabilities = estimator.model_.predict(TABLE[:2])
        assert probabilities.argmax() == row_index
        assert_allclose(estimator.predict_proba(TABLE[:2])[:, row_index], probabilities, rtol=1e-5)
    with pytest.raises(FieldwiseError, match="but the model's is"):
        fitted.set_params(pos_label=LABELS[1 - row_index]).partial_fit(TABLE, LABELS)


def test_train_and_info_name_the_positive_class(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.with_columns(label=LABELS).write_csv("rows.csv")
    with redirect_stderr(StringIO()) as stderr:
        cli("train", "rows.csv", "-o", "m.fw", "-q", "--pos-label", "no_click")
    assert "The positive label is 'no_click'." in stderr.getvalue()
    assert json.loads(cli("info", "m.fw", "--json"))["positive_class"] == "no_click"
