import numpy as np
import pytest
from external_model_files import N_FEATURES, N_FIELDS, compute_reference_score
from numpy.testing import assert_allclose
from sample_models import make_entry_text


@pytest.fixture
def write_file(tmp_path):
    """Write bytes or text to a temporary file, and return its path."""

    def write_content(content, name="external.model"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture(scope="session")
def libffm_text():
    """Rows that include ids and a field beyond those of the models in `external_model_files`."""
    text = make_entry_text(60, n_ids=N_FEATURES + 2, n_fields=N_FIELDS + 1)
    return text.replace(":40", ":3")  # Keeps float32 errors within the absolute tolerance.


@pytest.fixture
def assert_reference_scores(write_file, libffm_text):
    """Assert that an imported model scores `text` by the external tool's formula."""

    def assert_scores(model, model_type, weights, normalise, text=libffm_text):
        expected = [
            compute_reference_score(line, model_type, *weights, normalise)
            for line in text.splitlines()
        ]
        assert np.std(expected) > 0.1
        assert_allclose(model.decision_function(write_file(text, "rows.ffm")), expected, atol=1e-5)

    return assert_scores
