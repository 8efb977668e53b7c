"""Keep the rows of an `ExampleStore` on a device, or stream them if they do not fit.

Rows on a device are an `Examples` whose `rows` is a `DeviceRows`, so that the solver's driver
passes them on as it does the CPU's.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.torch.gpu.memory import get_free_bytes, upload_array
from fieldwise.torch.gpu.rows import DeviceRows

ENTRY_BYTES = 8  # A feature and a value.
ROW_FIELD_BYTES = 8  # An offset.
ROW_BYTES = 40  # A label, a sample weight, and the buffers of a permutation.
# Of the free memory. Joining the windows takes as much again, and later trials need their weights.
MAX_RESIDENT_FRACTION = 0.25

_WindowCache = WeakKeyDictionary[ExampleStore, dict[torch.device, list[Examples]]]
# The trials of a search share their stores, so each is uploaded once, and freed with its store.
_training_windows: _WindowCache = WeakKeyDictionary()
_validation_windows: _WindowCache = WeakKeyDictionary()


def upload_examples(examples: Examples, device: torch.device) -> Any:
    rows: Any = DeviceRows.upload(examples.rows, device)
    labels, sample_weights = (
        None if array is None else upload_array(array, device)
        for array in (examples.labels, examples.sample_weights)
    )
    return Examples(rows, labels, sample_weights)  # type: ignore[arg-type]


def _upload_store(store: ExampleStore, device: torch.device) -> Any:
    chunks = [upload_examples(window, device) for window in store.iter_windows()]
    rows = DeviceRows.concat([chunk.rows for chunk in chunks])
    labels = torch.cat([chunk.labels for chunk in chunks])
    sample_weights = None
    if any(chunk.sample_weights is not None for chunk in chunks):
        sample_weights = torch.cat(
            [
                torch.ones_like(chunk.labels)
                if chunk.sample_weights is None
                else chunk.sample_weights
                for chunk in chunks
            ]
        )
    return Examples(rows, labels, sample_weights)  # type: ignore[arg-type]


def _get_resident_windows(
    cache: _WindowCache,
    store: ExampleStore,
    device: torch.device,
    upload: Callable[[], list[Examples]],
) -> list[Examples] | None:
    """Return the cached result of `upload`, or None if `store` does not fit on `device`."""
    windows_by_device = cache.setdefault(store, {})
    if device not in windows_by_device:
        row_bytes = ROW_BYTES + ROW_FIELD_BYTES * store.n_fields
        byte_count = ENTRY_BYTES * store.n_entries + row_bytes * len(store)
        if byte_count > MAX_RESIDENT_FRACTION * get_free_bytes(device):
            return None
        windows_by_device[device] = upload()
    return windows_by_device[device]


def iter_shuffled_windows(
    store: ExampleStore, rng: np.random.Generator, device: torch.device
) -> Iterator[tuple[Examples, Any]]:
    """Like `ExampleStore.iter_shuffled_windows`. Rows that fit on `device` are one window.

    Nothing here waits for the device, so the host loads a window while the previous one trains.
    """
    generator = torch.Generator(device).manual_seed(int(rng.integers(1 << 63)))
    resident = _get_resident_windows(
        _training_windows, store, device, lambda: [_upload_store(store, device)]
    )
    streamed = (upload_examples(window, device) for window in store.iter_random_windows(rng))
    for window in resident or streamed:
        yield window, torch.randperm(len(window), generator=generator, device=device)


def iter_validation_windows(store: ExampleStore, device: torch.device) -> Iterator[Any]:
    """Like `ExampleStore.iter_windows`, with the rows on `device` and the labels on the host."""
    streamed = (
        replace(window, rows=DeviceRows.upload(window.rows, device))  # type: ignore[arg-type]
        for window in store.iter_windows()
    )
    resident = _get_resident_windows(_validation_windows, store, device, lambda: list(streamed))
    yield from resident or streamed
