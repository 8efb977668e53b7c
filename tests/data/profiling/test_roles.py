import numpy as np
import pytest
from data.encoded import build_encoder_and_target, get_treatments
from data.single_column import DATETIMES, LONG_IDS, build_column_encoder, make_labeled_table

from fieldwise import FieldwiseError
from fieldwise.data.spec import ROLES
from fieldwise.datasets import make_clicks
from fieldwise.errors import FieldwiseWarning


def test_each_type_of_column_gets_its_treatment():
    rng = np.random.default_rng(0)
    table = make_labeled_table(
        user=rng.integers(1000, 1040, 400),
        views=np.round(rng.lognormal(4, 2, 400)),
        ratio=rng.random(400),
        member=rng.random(400) < 0.5,
        city=["Oslo", None] * 200,
        host=[f"10.100.{100 + i % 40}.7" for i in range(400)],
        created=DATETIMES * 10,
        genres=[["folk", "jazz"], []] * 200,
        list_text=["['a', 'b']", "[]"] * 200,
        empty=[None] * 400,
        nested=[{"unread": 1}] * 400,
    )
    assert get_treatments(table, columns={"nested": "ignore"}) == {
        **dict.fromkeys(["user", "member", "city", "host"], "category"),
        **dict.fromkeys(["views", "ratio"], "number"),
        **dict.fromkeys(["genres", "list_text"], "list"),
        "created": "time",
        "created.weekday": "weekday",
        "created.hour": "hour",
    }


@pytest.mark.parametrize("role", ROLES)
def test_every_role_is_implemented(role):
    values = DATETIMES[:2] if role == "date" else [1, 2]
    treatments = get_treatments(make_labeled_table(x=values, other=["a", "b"]), columns={"x": role})
    assert ("x" in treatments) == (role != "ignore")


@pytest.mark.parametrize("n_rows", [500, 20_000, 100_000])
def test_frequent_ids_are_not_mistaken_for_a_trend(n_rows):
    treatments = get_treatments(make_clicks(n_rows, fields=10, largest=50_000))
    assert set(treatments.values()) == {"category"}


def test_a_label_trend_makes_a_quantity_unless_the_name_ends_in_id():
    rng = np.random.default_rng(0)
    ages = rng.integers(18, 80, 1500)
    columns = dict.fromkeys(["age", "paid", "user_id", "userId", "Order ID"], ages)
    treatments = get_treatments(columns | {"label": rng.random(1500) < 0.2 + ages / 200})
    assert {name for name, kind in treatments.items() if kind == "number"} == {"age", "paid"}


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"job": "number"}, "'job' holds 'cook' among numbers"),
        ({"age": "date"}, "'age' holds '30', which is not a date"),
        ({"tags": "text"}, "'tags' holds lists"),
        (dict.fromkeys(["age", "job", "tags"], "ignore"), "no column to learn from"),
    ],
)
def test_a_role_that_contradicts_the_values_is_rejected(roles, message):
    table = make_labeled_table(age=[30, 40], job=["cook", "vet"], tags=[["a"], []])
    with pytest.raises(FieldwiseError, match=message):
        build_encoder_and_target(table, columns=roles)


def test_long_ids_as_floats_get_a_warning():
    with pytest.warns(FieldwiseWarning, match="'x' holds long ids as floats"):
        build_column_encoder(np.array(LONG_IDS, float), "category")


def test_a_word_that_makes_a_quantity_categorical_gets_a_warning():
    counts = [*(np.arange(100) ** 3).tolist(), "many"]
    with pytest.warns(FieldwiseWarning, match="'x' holds 'many' among numbers"):
        assert get_treatments(make_labeled_table(x=counts)) == {"x": "category"}
