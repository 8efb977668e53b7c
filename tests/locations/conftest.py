import fsspec
import pytest

from fieldwise.datasets import make_clicks
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings


@pytest.fixture
def memory():
    """The file system of memory://, which is emptied after the test."""
    file_system = fsspec.filesystem("memory")
    yield file_system
    file_system.store.clear()
    file_system.pseudo_dirs[:] = [""]


@pytest.fixture(scope="package")
def clicks():
    return make_clicks(400, fields=3, largest=10)


@pytest.fixture(scope="package")
def models(clicks):
    """Two models with different scores."""
    settings = [
        Settings(solver="sgd", max_epochs=1, threads=1, effort=0.01, seed=s) for s in (0, 1)
    ]
    return [fit(clicks, settings=one) for one in settings]
