"""Restore the server's private directory, which a cleaner of TMPDIR may remove at any time."""

import os
import shutil
from pathlib import Path

from fieldwise.errors import FieldwiseError
from fieldwise.system import atomic_write

OWNER_ONLY_MODE = 0o700


def ensure_private_directory(directory: Path) -> None:
    """Create `directory` if it is missing. Raise an error if another user has reused its name."""
    directory.mkdir(OWNER_ONLY_MODE, parents=True, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise FieldwiseError(f"{directory} now belongs to another user. Restart the server.")


class PinnedFile:
    """Keeps a file open, so that its content outlives its removal."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("rb", buffering=0)

    def restore_if_missing(self) -> bool:
        """Return whether the file had to be written again."""
        if self._path.exists():
            return False
        self._path.parent.mkdir(exist_ok=True)
        self._file.seek(0)
        with atomic_write(self._path) as temporary_path, temporary_path.open("wb") as copy:
            shutil.copyfileobj(self._file, copy)
        removed_file, self._file = self._file, self._path.open("rb", buffering=0)
        removed_file.close()
        return True

    def close(self) -> None:
        self._file.close()
