import pytest

from fieldwise import FieldwiseError
from fieldwise.data.spec import DataSpec


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "multiclass"}, "`task` is 'multiclass'. Use one of binary, regression, ranking"),
        ({"group": "g", "item_columns": ["i"]}, "Give one"),
        ({"context_id": "user"}, "Give `item_columns` too"),
        ({"item_columns": []}, "`item_columns` is empty"),
        ({"group": "g", "task": "binary"}, "`group` is for ranking, but `task` is 'binary'"),
        ({"classes": (0, 1), "task": "regression"}, "`classes` is set, but `task` is 'regression'"),
        ({"threshold": 3, "task": "regression"}, "two classes, but `task` is 'regression'"),
        ({"threshold": 3, "impressions": "views"}, "two classes, but with `impressions`"),
    ],
)
def test_an_invalid_spec_is_rejected(arguments, message):
    with pytest.raises(FieldwiseError, match=message):
        DataSpec(**arguments)
