"""The snapshots of the model and of the items, in the server's private directory.

The model's snapshot is a model file that workers can memory-map, and so share. Its weights are
float32, whatever the precision of the original. Instead of the training metadata and the solver
state, it stores the model's id and the encoder's lookup tables, which each worker would otherwise
build for itself.

The items' snapshot is a copy of their file, with a status file that names it.
"""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from fieldwise.data.readers.files import FileSource
from fieldwise.data.readers.partitions.listing import DataFile
from fieldwise.errors import DataError
from fieldwise.locations.paths import parse_location
from fieldwise.model.model import Model, load
from fieldwise.model.ranking import Catalogue
from fieldwise.serving.config import ServerConfig
from fieldwise.system import atomic_write


def write_snapshot(path: Path, model_id: str, model: Model) -> None:
    lookup_tables = model.encoder.export_lookup_tables()
    replace(model, training={"id": model_id}, state=lookup_tables).save(path)


def map_snapshot(path: Path) -> tuple[str, Model]:
    """Return the model's id and the memory-mapped model."""
    model = load(path, mmap=True)
    model.encoder.attach_lookup_tables(model.state)
    return model.training["id"], model


@dataclass(frozen=True, slots=True)
class CatalogueStatus:
    """What a worker knows of the catalogue, which only its batch process loads."""

    catalogue_id: str
    item_count: int

    def write_file(self, path: Path) -> None:
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read_file(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))


def open_items_snapshot(config: ServerConfig, catalogue_id: str) -> FileSource:
    """Return the copy of the items file. Messages call it by the name of the original."""
    path = config.get_items_snapshot_path(catalogue_id)
    source = FileSource(path)
    source.name = parse_location(config.items_path or "").name
    source.files = [DataFile(path, source.name)]
    return source


def _ends_with_line_break(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() in b"\r\n"


def check_complete(catalogue: Catalogue, path: Path, served_path: Path) -> None:
    """Raise `DataError` if the file `path` of `catalogue` seems to be a prefix of a longer one.

    A reader rejects a prefix of Parquet or JSON, but not text that ends within a row's last cell.
    """
    batch = catalogue.input_table.first_batch
    if batch.frame is not None or batch.records is not None:
        return
    is_shorter = path.stat().st_size < served_path.stat().st_size
    if is_shorter and _ends_with_line_break(served_path) and not _ends_with_line_break(path):
        raise DataError(
            f"{catalogue.items.name} seems truncated: it has shrunk, and its last line has no line "
            "break. Write the rest, or end the last line."
        )
