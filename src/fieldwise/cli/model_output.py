"""Write the model of `train`, without discarding a complete model or another run's update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from fieldwise.errors import FieldwiseError
from fieldwise.locations.paths import Location
from fieldwise.locking import lock_file
from fieldwise.model.model import Model
from fieldwise.progress import print_status
from fieldwise.system import check_writable
from fieldwise.training.base.checkpoint import create_private_file

INTERRUPTED_SUFFIX = ".interrupted"


@dataclass(frozen=True)
class ModelOutput:
    path: Location
    # Holds the lock of `path`, and yields whether that file has changed since it was locked.
    lock: Callable[[], AbstractContextManager[Callable[[], bool]]]

    def save_completed(self, model: Model) -> None:
        with self.lock() as has_changed:
            if has_changed():
                raise FieldwiseError(
                    f"Another program changed {self.path} during this run, so it was not "
                    "overwritten. Run the command again."
                )
            model.save(self.path)

    def save_interrupted(self, model: Model) -> Location:
        """Save a partly trained model, beside `path` if that has content. Return its path."""
        if not (self.path.is_file() and self.path.stat().st_size):
            model.save(self.path)
            return self.path
        path = self.path.with_name(self.path.name + INTERRUPTED_SUFFIX)
        with create_private_file() as private_path:
            replace(model, source_path=private_path).save(path)
        return path


@contextmanager
def open_model_output(path: Location, resume_path: Location | None) -> Iterator[ModelOutput]:
    """An update in place locks `path` for the whole block. Any other run locks it only to save."""
    check_writable(path)
    lock = partial(lock_file, path, lambda: print_status(f"Waiting for another update of {path}."))
    if resume_path is None or resume_path.resolve() != path.resolve():
        yield ModelOutput(path, lock)
        return
    with lock() as has_changed:
        yield ModelOutput(path, lambda: nullcontext(has_changed))
