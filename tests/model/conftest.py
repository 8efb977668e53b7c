from dataclasses import replace

import pytest
from sample_models import get_table_model


@pytest.fixture
def model_path(tmp_path):
    """The file of `get_table_model()`."""
    path = tmp_path / "m.fw"
    get_table_model().save(path)
    return path


@pytest.fixture
def negated_model():
    """`get_table_model()` with negated linear weights, which a test may modify."""
    model = get_table_model()
    return replace(model, parameters=replace(model.parameters, linear=-model.parameters.linear))
