"""The interface between `FileSource` and the reader of each file format."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fieldwise.data.base.batch import BatchLoader
from fieldwise.data.readers.text import ReadOptions, TextFile, read_magic
from fieldwise.locations.remote_file import RemoteFile


class InputFile:
    """A file of unknown format. Binary formats inspect `magic`, and text formats `text.head`."""

    def __init__(
        self,
        path: Path | RemoteFile,
        name: str,
        options: ReadOptions,
        awaited_columns: Sequence[str] | None = None,
    ) -> None:
        self.path = path  # `open("rb")` returns a seekable stream.
        self.name = name  # The file's name in messages.
        self.options = options
        # A format with an open schema reads ahead until it has seen these. None stands for all.
        self.awaited_columns = awaited_columns
        self.magic = read_magic(path)
        self.text = TextFile(path, name, options)  # Decodes nothing until it is used.


# Returns the batch loaders of a file, or None if the file is not in this reader's format.
FormatReader = Callable[[InputFile], Iterator[BatchLoader] | None]
