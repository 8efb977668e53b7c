"""Keep an estimator's update from overwriting another update of the file that it came from."""

from collections.abc import Collection

import numpy as np

from fieldwise.errors import ModelFileError
from fieldwise.locations.paths import Location, is_path, parse_location
from fieldwise.locking import lock_file
from fieldwise.model.model import Model, load
from fieldwise.streams import report_write_errors
from fieldwise.training.base.checkpoint import compute_checksum


def compute_version(model: Model) -> int:
    """Return a checksum that any training changes, and that saving and loading preserve."""
    return compute_checksum([np.array([model.parameters.bias]), model.parameters.linear])


def identify_file(path: object) -> str | None:
    """Return the resolved path, or the URL without its secrets. None for a file object or bytes."""
    return str(parse_location(path).resolve()) if is_path(path) else None


def save_update(model: Model, path: Location, ancestor_versions: Collection[int]) -> None:
    """Save `model`, unless `path` holds a model whose version is not in `ancestor_versions`."""
    with lock_file(path):
        with report_write_errors(path):
            is_file = path.is_file()
        if is_file and compute_version(load(path)) not in ancestor_versions:
            raise ModelFileError(
                f"{path} was replaced after this estimator was loaded from it, and saving would "
                "discard that model. Load it again and repeat partial_fit, or choose another path."
            )
        model.save(path)
