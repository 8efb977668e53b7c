"""Explanations are centered on the mean training row."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from random_models import POOLED_FIELDS, fit_random_model, get_shop_model, make_shop_table

import fieldwise
from fieldwise import Model
from fieldwise.data.encoding.imported_encoder import ImportedEncoder
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.target import Target
from fieldwise.data.readers.frames import FrameSource
from fieldwise.interop import save_for_serving
from fieldwise.model.explanation import pair_terms
from fieldwise.model.explanation.mean_row import record_feature_means
from fieldwise.model.parameters import Parameters
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings
from fieldwise.training.update import update

ROWS = make_shop_table(20, seed=1)


def center_on_rows(model, rows=ROWS, sample_fraction=1):
    encoded = model.encoder.encode(FrameSource(rows).read_batch(0, len(rows)))
    sample = Examples(encoded, np.zeros(len(rows), np.float32))
    return replace(model, encoder=record_feature_means(model.encoder, sample, sample_fraction))


def compute_interactions(model, rows, left_columns, right_columns):
    """Score each row's left cells with each row's right cells, and remove both main effects."""
    others = rows.drop(*left_columns, *right_columns).head(1)
    table = rows[left_columns].join(rows[right_columns], how="cross", maintain_order="left_right")
    scores = model.decision_function(table.join(others, how="cross", maintain_order="left"))
    scores = scores.reshape(len(rows), len(rows))
    return np.diag(scores) - scores.mean(axis=0) - scores.mean(axis=1) + scores.mean()


def get_contributions(model, rows, part):
    return model.explain(rows).filter(part=part)["contribution"].to_numpy()


@pytest.mark.parametrize("family", ["ffm", "fm", "poly2"])
def test_a_pair_holds_the_interaction_and_no_main_effect(family):
    model = center_on_rows(get_shop_model(family, "regression", pooled=True))
    expected = compute_interactions(model, ROWS, POOLED_FIELDS["who"], POOLED_FIELDS["taste"])
    assert expected.std() > 0.05
    assert_allclose(get_contributions(model, ROWS, "taste × who"), expected, atol=1e-5)
    assert get_contributions(model, ROWS, "sku").mean() == pytest.approx(0, abs=1e-5)


def test_a_field_holds_its_mean_effect_over_the_values_of_the_others():
    rows = ROWS.select("user", "sku", "label")
    model = center_on_rows(fit_random_model(make_shop_table()[rows.columns]), rows)
    table = rows.select("user").join(rows.select("sku"), how="cross", maintain_order="left_right")
    scores = model.decision_function(table).reshape(len(rows), len(rows))
    assert_allclose(get_contributions(model, rows, "bias"), scores.mean(), atol=1e-5)
    expected = scores.mean(axis=1) - scores.mean()
    assert_allclose(get_contributions(model, rows, "user"), expected, atol=1e-5)


def test_a_sampled_mean_row_of_poly2_preserves_the_sum(monkeypatch):
    monkeypatch.setattr(pair_terms, "MAX_MEAN_ENTRIES", 1)
    model = center_on_rows(get_shop_model("poly2"))
    pair_ids = np.arange(model.encoder.n_features, dtype=np.int32)[::-1]  # As after an update.
    model = replace(model, encoder=model.encoder.with_pair_ids(pair_ids))
    explanation = model.explain(ROWS)
    sums = np.bincount(explanation["row"], explanation["contribution"])
    assert_allclose(sums, model.decision_function(ROWS), atol=1e-5)


def test_the_means_of_an_update_are_weighted_by_its_fraction_of_the_rows():
    model = center_on_rows(center_on_rows(get_shop_model(), ROWS[:15]), ROWS[15:], 0.25)
    expected = center_on_rows(get_shop_model()).encoder.vocabulary.means
    assert_allclose(model.encoder.vocabulary.means, expected, atol=1e-6)


def test_a_scoring_only_model_has_the_same_explanation(tmp_path):
    model = center_on_rows(get_shop_model())
    save_for_serving(model, tmp_path / "m.fw")
    assert fieldwise.load(tmp_path / "m.fw").explain(ROWS).equals(model.explain(ROWS))


def test_a_model_without_recorded_means_is_centered_by_its_counts():
    rows = make_shop_table()
    model = get_shop_model()
    vocabulary = replace(model.encoder.vocabulary, means=np.empty(0, np.float32))
    model = replace(model, encoder=replace(model.encoder, vocabulary=vocabulary))
    expected = get_contributions(center_on_rows(model, rows), ROWS, "user × colour")
    assert_allclose(get_contributions(model, ROWS, "user × colour"), expected, atol=1e-5)


@pytest.mark.parametrize("field_dims", [(), (2, 2)])
def test_an_additive_imported_model_has_no_important_pair(field_dims, tmp_path):
    parameters = Parameters.create_zeros(n_features=4, n_fields=2, n_factors=1)
    parameters.factors[:, :, 0] = [[1], [3], [2], [2]]  # The second field's vector is constant.
    model = Model(ImportedEncoder("torchfm", 4, 2, False, field_dims), parameters, Target())
    path = tmp_path / "rows.ffm"
    path.write_text("1 0:0:1 1:2:1\n0 0:1:1 1:2:1\n1 0:0:1 1:3:1\n0 0:1:1 1:3:1\n")
    assert model.importance(path)["importance"].to_list() == [2, 0, 0]
    explanation = model.explain(path)
    assert np.bincount(explanation["row"], explanation["contribution"]).tolist() == [2, 6, 2, 6]


def test_training_and_updates_record_the_mean_values_of_sparse_entries(tmp_path):
    settings = Settings(solver="sgd", max_epochs=1, validation_fraction=0, threads=1)
    for name, value in ("first", 0.2), ("second", 0.6):
        lines = (f"{row % 2} 0:{row % 2}:1 1:7:{value}\n" for row in range(100))
        (tmp_path / name).write_text("".join(lines))
    fit(tmp_path / "first", settings=settings).save(tmp_path / "m.fw")
    model = fieldwise.load(tmp_path / "m.fw")
    assert_allclose(model.encoder.vocabulary.means, [0, 0.5, 0.5, 0, 0.2], atol=1e-6)
    updated = update(model, tmp_path / "second", settings=Settings(threads=1))
    assert_allclose(updated.encoder.vocabulary.means, [0, 0.5, 0.5, 0, 0.4], atol=1e-6)
