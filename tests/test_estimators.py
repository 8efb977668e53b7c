import copy
import pickle
import pickletools

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import fieldwise
from fieldwise import FFMClassifier, FFMRegressor, FieldwiseError, ModelFileError

FAST_PARAMS = {"max_epochs": 8, "n_factors": 2, "n_jobs": 1}
MIN_AUC = 0.95  # The label is a function of one column, so a correct model is nearly perfect.


def make_purchases(n_rows=1000, seed=0):
    """Return features and labels. The label is 1 if and only if the shopper's id is odd."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "shopper": 70_400 + rng.integers(20, size=n_rows),
            "brand": rng.choice(["acme", "bolt", "cove"], n_rows),
            "price": rng.uniform(1, 50, n_rows).round(2),
        }
    )
    return frame, (frame["shopper"] % 2).rename("bought")


X_TRAIN, Y_TRAIN = make_purchases()
X_TEST, Y_TEST = make_purchases(200, seed=1)


@pytest.fixture(scope="module")
def fitted_classifier():
    return FFMClassifier(**FAST_PARAMS).fit(X_TRAIN, Y_TRAIN)


def get_expected_failures(estimator):
    reason = "Random draws depend on the rows, so a weight of 2 equals two rows only on average."
    return {
        "check_sample_weight_equivalence_on_dense_data": reason,
        "check_sample_weight_equivalence_on_sparse_data": reason,
    }


@pytest.mark.filterwarnings("ignore::fieldwise.errors.FieldwiseWarning")
@parametrize_with_checks(
    [FFMClassifier(**FAST_PARAMS), FFMRegressor(**FAST_PARAMS)],
    expected_failed_checks=get_expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_integer_ids_are_treated_as_categories(fitted_classifier):
    transforms = fitted_classifier.model_.encoder.describe()
    treatments = {transform["column"]: transform["treatment"] for transform in transforms}
    assert treatments == {"shopper": "category", "brand": "category", "price": "number"}
    assert roc_auc_score(Y_TEST, fitted_classifier.predict_proba(X_TEST)[:, 1]) > MIN_AUC


def test_columns_and_fields_configure_the_encoder():
    classifier = FFMClassifier(
        fields={"offer": ["brand", "price"]}, columns={"shopper": "number"}, **FAST_PARAMS
    ).fit(X_TRAIN, Y_TRAIN)
    transforms = pl.DataFrame(classifier.model_.encoder.describe())
    assert transforms.select("column", "field", "treatment").rows() == [
        ("brand", "offer", "category"),
        ("price", "offer", "number"),
        ("shopper", "shopper", "number"),
    ]


@pytest.mark.parametrize(
    "classes",
    [(-1, 1), (False, True), ("no", "yes"), (0.0, 1.0), ("0", "1"), ("false", "true"), (1, 2)],
    ids=str,
)
def test_every_label_encoding_gives_the_same_probabilities(fitted_classifier, classes, tmp_path):
    labels = np.array(classes)
    classifier = FFMClassifier(**FAST_PARAMS).fit(X_TRAIN, labels[Y_TRAIN])
    assert_array_equal(classifier.classes_, labels, strict=True)
    expected = fitted_classifier.predict_proba(X_TEST)
    assert_allclose(classifier.predict_proba(X_TEST), expected, atol=1e-6)
    assert_array_equal(classifier.predict(X_TEST), labels[Y_TEST], strict=True)

    classifier.save(tmp_path / "model.fw")
    loaded = FFMClassifier.load(tmp_path / "model.fw")
    assert loaded.classes_.tolist() == list(classes)
    assert fieldwise.evaluate(loaded.model_, X_TEST.assign(label=labels[Y_TEST]))["auc"] > MIN_AUC


@pytest.mark.parametrize("classes", [("no", "Yes"), ("ham", "Spam"), ("none", "click")], ids=str)
def test_classes_are_sorted_as_scikit_learn_metrics_assume(classes):
    labels = np.array(classes)
    classifier = FFMClassifier(**FAST_PARAMS).fit(X_TRAIN, labels[Y_TRAIN])
    assert classifier.classes_.tolist() == sorted(classes)
    assert get_scorer("roc_auc")(classifier, X_TEST, labels[Y_TEST]) > MIN_AUC
    assert_array_equal(classifier.predict(X_TEST), labels[Y_TEST])


def test_columns_are_matched_by_name(fitted_classifier):
    assert fitted_classifier.feature_names_in_.tolist() == ["shopper", "brand", "price"]
    expected = fitted_classifier.decision_function(X_TEST)
    # The extra column is named after an attribute of arrays, which pandas then exposes.
    reordered = X_TEST.assign(dtype="extra")[["dtype", "price", "brand", "shopper"]]
    lazy_frame = pl.from_pandas(reordered).lazy()
    for data in reordered, lazy_frame, reordered.to_dict("records"), X_TEST.to_numpy():
        assert_allclose(fitted_classifier.decision_function(data), expected, atol=1e-6)
    with pytest.raises(FieldwiseError, match="no column 'brand'"):
        fitted_classifier.predict(X_TEST.drop(columns="brand"))


def test_polars_trains_the_same_model_as_pandas(fitted_classifier):
    classifier = FFMClassifier(**FAST_PARAMS).fit(pl.from_pandas(X_TRAIN), pl.from_pandas(Y_TRAIN))
    expected = fitted_classifier.decision_function(X_TEST)
    assert_array_equal(classifier.decision_function(X_TEST), expected)


def test_a_clone_is_unfitted(fitted_classifier):
    with pytest.raises(NotFittedError):
        clone(fitted_classifier).predict(X_TEST)


@pytest.mark.parametrize("solver", ["sgd", "bayes"])
@pytest.mark.parametrize("estimator_class", [FFMClassifier, FFMRegressor])
def test_a_restored_estimator_predicts_and_resumes_identically(estimator_class, solver, tmp_path):
    # A parameter grid from `np.arange` supplies NumPy integers.
    estimator = estimator_class(solver=solver, min_count=np.int64(3), **FAST_PARAMS)
    estimator.fit(X_TRAIN, Y_TRAIN)
    path = tmp_path / "estimator.joblib"
    joblib.dump(estimator, path)
    restored_estimators = [
        pickle.loads(pickle.dumps(estimator)),
        joblib.load(path),
        joblib.load(path, mmap_mode="r"),
        copy.deepcopy(estimator),
    ]
    expected_scores = estimator.model_.decision_function(X_TEST)
    expected_history = estimator.history_
    expected_updated_scores = estimator.partial_fit(X_TEST, Y_TEST).model_.decision_function(X_TEST)
    assert not np.array_equal(expected_updated_scores, expected_scores)
    for restored in restored_estimators:
        assert restored.get_params() == estimator.get_params()
        assert restored.history_ == expected_history
        assert_array_equal(restored.model_.decision_function(X_TEST), expected_scores)
        restored.partial_fit(X_TEST, Y_TEST)
        assert_array_equal(restored.model_.decision_function(X_TEST), expected_updated_scores)


def test_a_pickle_preserves_the_class_order():
    labels = np.array(["no", "Yes"])  # Sorting reverses the model's order.
    classifier = FFMClassifier(**FAST_PARAMS).fit(X_TRAIN, labels[Y_TRAIN])
    restored = pickle.loads(pickle.dumps(classifier))
    assert_array_equal(restored.classes_, classifier.classes_, strict=True)
    assert_array_equal(restored.predict_proba(X_TEST), classifier.predict_proba(X_TEST))


@pytest.mark.parametrize("estimator_class", [FFMClassifier, FFMRegressor])
def test_a_pickle_names_only_public_modules(estimator_class):
    stream = pickle.dumps(estimator_class(**FAST_PARAMS).fit(X_TRAIN, Y_TRAIN))
    strings = [value for _, value, _ in pickletools.genops(stream) if isinstance(value, str)]
    modules = {string for string in strings if string.startswith("fieldwise")}
    assert modules == {"fieldwise", "fieldwise.estimators"}


def test_a_grid_search_over_a_pipeline_keeps_the_informative_column():
    pipeline = Pipeline([("copy", FunctionTransformer()), ("ffm", FFMClassifier(**FAST_PARAMS))])
    grid = {"ffm__columns": [{"shopper": "ignore"}, {"price": "ignore"}]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2).fit(X_TRAIN, Y_TRAIN)
    assert search.best_params_ == {"ffm__columns": {"price": "ignore"}}


def test_validation_rows_and_sample_weights_are_routed_through_a_pipeline():
    with config_context(enable_metadata_routing=True):
        classifier = FFMClassifier(**FAST_PARAMS)
        classifier.set_fit_request(X_val=True, y_val=True, sample_weight=True)
        renamer = FunctionTransformer(lambda frame: frame.add_prefix("new_"))
        pipeline = Pipeline([("rename", renamer), ("ffm", classifier)], transform_input=["X_val"])
        sample_weights = np.arange(len(X_TRAIN)) % 2
        pipeline.fit(X_TRAIN, Y_TRAIN, X_val=X_TEST, y_val=Y_TEST, sample_weight=sample_weights)
    assert classifier.model_.training["rows"] == np.count_nonzero(sample_weights)
    assert classifier.model_.training["validation_rows"] == len(X_TEST)


def test_fields_group_the_columns_of_a_sparse_matrix():
    columns = ["shopper", "brand"]
    one_hot_encoder = OneHotEncoder().fit(X_TRAIN[columns])
    training_matrix = one_hot_encoder.transform(X_TRAIN[columns])
    test_matrix = one_hot_encoder.transform(X_TEST[columns])
    fields = {"shopper": range(20), "brand": np.arange(20, 23)}
    classifier = FFMClassifier(fields=fields, **FAST_PARAMS).fit(training_matrix, Y_TRAIN)
    assert list(classifier.model_.encoder.field_names) == ["brand", "shopper"]
    probabilities = classifier.predict_proba(test_matrix)[:, 1]
    assert roc_auc_score(Y_TEST, probabilities) > MIN_AUC
    coo_probabilities = classifier.predict_proba(sparse.coo_array(test_matrix))[:, 1]
    assert_allclose(coo_probabilities, probabilities, atol=1e-6)
    first_record = dict.fromkeys(test_matrix[0].indices, 1.0)
    assert classifier.model_.predict_one(first_record) == pytest.approx(probabilities[0], abs=1e-6)


def test_a_regressor_predicts_in_the_units_of_the_label(tmp_path):
    regressor = FFMRegressor(**FAST_PARAMS).fit(X_TRAIN, 5000 + 300 * Y_TRAIN)
    predictions = regressor.predict(X_TEST)
    assert_allclose(predictions, 5000 + 300 * Y_TEST, atol=60)
    path = tmp_path / "model.fw"
    regressor.save(path)
    assert_array_equal(FFMRegressor.load(path).predict(X_TEST), predictions)
    with pytest.raises(ModelFileError, match="holds a regression model"):
        FFMClassifier.load(path)


@pytest.mark.parametrize(
    ("params", "fit_arguments", "message"),
    [
        ({}, {"y": Y_TRAIN.where(Y_TRAIN.index != 7)}, "row 7: column '<y>' has no label"),
        ({}, {"y": Y_TRAIN[:-1]}, "1000 rows, but <y> has 999"),
        ({}, {"y": 0 * Y_TRAIN}, "only one class"),
        ({}, {"X_val": X_TEST}, "both `X_val` and `y_val`"),
        ({}, {"sample_weight_val": Y_TEST}, "both `X_val` and `y_val`"),
        ({}, {"X_val": X_TEST, "y_val": Y_TEST + 5}, "X_val, row 0: .* the classes are"),
        ({}, {"X_val": X_TEST, "y_val": Y_TEST, "impressions": 3}, "impressions_val"),
        ({}, {"sample_weight": -1.0 * Y_TRAIN}, "a weight is a finite number of zero or more"),
        (
            {},
            {"X": X_TRAIN.assign(cart=[[{"n": 1}]] * len(X_TRAIN))},
            "column 'cart': A cell holds a dict",
        ),
        ({"fields": {"offer": ["brnd"]}}, {}, "no column 'brnd'"),
        ({"fields": ["brand"]}, {}, "`fields` must be a dict"),
        ({"columns": {"price": "float"}}, {}, "'float' is not a role"),
        ({"min_count": "2"}, {}, "`min_count` is '2'"),
    ],
)
def test_invalid_arguments_are_rejected_and_leave_the_estimator_unfitted(
    params, fit_arguments, message
):
    classifier = FFMClassifier(**params, **FAST_PARAMS)
    with pytest.raises(FieldwiseError, match=message):
        classifier.fit(**{"X": X_TRAIN, "y": Y_TRAIN, **fit_arguments})
    with pytest.raises(NotFittedError):
        classifier.predict(X_TEST)
