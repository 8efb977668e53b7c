import pytest
from data.encoded import build_encoder_and_target

from fieldwise import DataError, DataSpec, FieldwiseError
from fieldwise.errors import FieldwiseWarning


def infer_classes(labels, **spec_options):
    table = {"x": ["a"] * len(labels), "label": labels}
    return build_encoder_and_target(table, **spec_options)[1].classes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("no_click", "click"),
        ("noclick", "clicked"),
        ("NotFraud", "Fraud"),
        ("non-buyer", "buyer"),
        ("unpaid", "paid"),
        ("inactive", "active"),
        ("did not buy", "bought"),
        ("didn't buy", "bought"),
        ("none", "click"),
        ("tested negative", "tested positive"),
        ("churn_false", "churn_true"),
        ("class 0", "class 1"),
        ("No", "YES"),
        (1, 2),
    ],
)
def test_the_meaning_of_labels_overrides_their_frequency_and_order(negative, positive):
    assert infer_classes([negative, positive, positive]) == (negative, positive)
    assert infer_classes([positive, negative, negative]) == (negative, positive)


@pytest.mark.parametrize("labels", [("churned", "stayed"), ("normal", "notable"), ("F", "M")])
def test_the_rarer_class_is_otherwise_positive(labels):
    for common, rare in labels, labels[::-1]:
        for classes in None, labels:
            with pytest.warns(FieldwiseWarning, match=f"'{rare}' is taken as the positive class"):
                assert infer_classes([rare, common, common], classes=classes) == (common, rare)


def test_a_tie_does_not_depend_on_the_row_order():
    with pytest.warns(FieldwiseWarning, match="sorts after"):
        assert infer_classes(["cat", "dog"]) == infer_classes(["dog", "cat"]) == ("cat", "dog")


def test_pos_label_selects_the_positive_class():
    assert infer_classes(["paid", "unpaid"], pos_label="Unpaid") == ("paid", "unpaid")
    assert infer_classes([0, 1], pos_label="0") == (1, 0)
    with pytest.raises(DataError, match="`pos_label` is 'late', but the classes are 'paid' and"):
        infer_classes(["paid", "unpaid"], pos_label="late")
    with pytest.raises(FieldwiseError, match="Remove `pos_label"):
        DataSpec(task="regression", pos_label=1)
