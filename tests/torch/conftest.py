import os
from importlib import import_module
from pathlib import Path

import pytest
import torch

PROJECT_ROOT = Path(__file__).parents[2]

torch.set_num_threads(1)  # The tensors are small, and other tests run on the other cores.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported.


@pytest.fixture(scope="session")
def triton_device():
    """The device of the Triton kernels: a GPU, or else the CPU under Triton's interpreter."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def import_script():
    """Import a script of the project by its path, such as `benchmarks/torch_step`."""

    def import_path(relative_path):
        path = PROJECT_ROOT / relative_path
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(path.parent)
            return import_module(path.name)

    return import_path


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)
