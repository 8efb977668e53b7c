"""Whole runs on `GpuBackend`: on a GPU if there is one, and otherwise under the interpreter."""

from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise import DataSpec, Settings, evaluate, fit
from fieldwise.data.encoding import store
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.training.base.observer import Observer
from fieldwise.training.driver import Interrupted
from fieldwise.training.search import strategy
from fieldwise.training.search.trials import PROGRESS_TASK
from fieldwise.training.sgd import schedule
from fieldwise.training.update import update

pytest.importorskip("triton")
from fieldwise.torch.gpu import backend, examples, tiling

CPU_SETTINGS = Settings("sgd", n_factors=4, learning_rate=0.8, l2=0.5, max_epochs=1, threads=1)
SPEC = DataSpec(crosses=None, keep_copies=True)


@pytest.fixture
def gpu_settings(triton_device, monkeypatch):
    """The interpreter's time is proportional to the number of blocks, so they are large."""
    if triton_device == "cpu":
        monkeypatch.setattr(tiling, "MAX_BLOCK_UNITS", 4096)
        monkeypatch.setattr(tiling, "MAX_BLOCK_ROWS", 64)
        # NumPy can read a tensor on the CPU, but not one on a GPU.
        monkeypatch.setattr(torch.Tensor, "__array__", Mock(side_effect=TypeError))
    caches = tiling.choose_tiling, tiling.get_launch_options
    for cache in caches:
        cache.cache_clear()
    device = torch.device(triton_device)
    yield replace(CPU_SETTINGS, backend=partial(backend.GpuBackend, device=device))
    for cache in caches:
        cache.cache_clear()


def make_parity_rows(parity=0, row_count=1000):
    """The label depends only on the interaction of the two columns."""
    user, item = np.random.default_rng(parity).integers(4, size=(2, row_count))
    return {"user": user.astype(str), "item": item.astype(str), "label": (user + item + parity) % 2}


class RaisingObserver(Observer):
    """Raises `error_type` in the last quarter of the first epoch."""

    def __init__(self, error_type):
        self.error_type = error_type

    def on_progress(self, task, done, total):
        if task == "Epoch 1" and done > 0.75:
            raise self.error_type


@pytest.mark.usefixtures("gpu_settings")
@pytest.mark.parametrize(
    "spec", [DataSpec(), DataSpec(task="regression", fields={"both": ["c0", "c1"]})]
)
def test_a_fit_approaches_the_loss_of_the_cpu(import_script, triton_device, spec):
    benchmark = import_script("benchmarks/torch_gpu")
    benchmark.check_fit(triton_device, n_rows=700, spec=spec, settings=Settings(max_epochs=1))


def test_a_fit_is_searched_and_refitted(gpu_settings, monkeypatch):
    monkeypatch.setattr(strategy, "MIN_VALIDATION_ROWS", 50)
    observer = Observer()
    observer.on_progress = Mock()
    settings = replace(gpu_settings, l2=None, validation_fraction=0.5)
    model = fit(make_parity_rows(row_count=128), SPEC, settings, observer=observer)
    observer.on_progress.assert_any_call(PROGRESS_TASK, 2, None)  # The second trial.
    assert model.training["refitted"]


def test_ctrl_c_in_the_first_epoch_keeps_the_trained_factors(gpu_settings):
    rows = make_parity_rows()
    settings = replace(gpu_settings, validation_fraction=0)
    with pytest.raises(Interrupted) as caught:
        fit(rows, SPEC, settings, observer=RaisingObserver(KeyboardInterrupt))
    assert evaluate(caught.value.model, rows)["logloss"] < 0.3  # Without factors, it is 0.69.


def test_a_checkpoint_resumes_to_the_same_model(gpu_settings, triton_device, tmp_path):
    if triton_device != "cpu":
        pytest.skip("the order of a GPU's atomic additions varies between runs")
    train = partial(fit, make_parity_rows(row_count=4 * schedule.MIN_ROUND_ROWS), SPEC)
    settings = replace(gpu_settings, validation_fraction=0)
    saving = replace(settings, checkpoint=tmp_path / "checkpoint", checkpoint_seconds=0)
    with pytest.raises(SystemExit):
        train(saving, observer=RaisingObserver(SystemExit))
    assert saving.checkpoint.exists()
    assert_array_equal(train(saving).parameters.table, train(settings).parameters.table)


def test_an_update_scores_rows_with_the_latest_average(gpu_settings):
    model = fit(make_parity_rows(), SPEC, replace(CPU_SETTINGS, validation_fraction=0))
    cpu_loss, gpu_loss = (
        update(model, make_parity_rows(parity=1), settings=settings).training["progressive"][
            "logloss"
        ]
        for settings in (Settings(threads=1), Settings(backend=gpu_settings.backend))
    )
    assert gpu_loss < 1.5 * cpu_loss < evaluate(model, make_parity_rows(parity=1))["logloss"]


def test_heavy_tailed_labels_are_clipped(gpu_settings):
    rows = make_parity_rows(row_count=500)
    rows["label"] = rows["label"] + np.random.default_rng(0).standard_cauchy(500)
    spec = replace(SPEC, task="regression")
    cpu_predictions, gpu_predictions = (
        fit(rows, spec, replace(settings, validation_fraction=0)).predict(rows)
        for settings in (CPU_SETTINGS, gpu_settings)
    )
    assert_allclose(gpu_predictions, cpu_predictions, atol=0.05 * rows["label"].std())


def test_slates_are_ranked(gpu_settings):
    rows = make_parity_rows(row_count=240) | {"slate": np.arange(240) // 6}
    settings = replace(gpu_settings, validation_fraction=0, max_epochs=2)
    scores = fit(rows, replace(SPEC, group="slate"), settings).predict(rows)
    assert scores[rows["label"] == 1].min() > scores[rows["label"] == 0].max()


@pytest.mark.parametrize("is_resident", [True, False])
def test_an_epoch_has_each_row_once(triton_device, monkeypatch, is_resident):
    monkeypatch.setattr(store, "BLOCK_ENTRIES", 16)
    monkeypatch.setattr(store, "WINDOW_BLOCKS", 2)
    if not is_resident:
        monkeypatch.setattr(examples, "get_free_bytes", lambda _: 0)
    indices = np.arange(100)
    rows = store.ExampleStore(n_fields=1, entries_per_row=1)
    all_rows = Examples(Rows.from_dense(indices[:, None]), np.float32(indices))
    rows.append(all_rows.take(slice(64)))
    rows.append(replace(all_rows, sample_weights=np.full(100, 2, np.float32)).take(slice(64, 100)))
    device = torch.device(triton_device)
    windows = list(examples.iter_shuffled_windows(rows.finish(), np.random.default_rng(0), device))
    assert len(windows) == (1 if is_resident else 4)
    features = torch.cat([window.rows.features[order] for window, order in windows]).tolist()
    assert torch.cat([window.labels[order] for window, order in windows]).tolist() == features
    assert sorted(features) == indices.tolist() != features
    if is_resident:
        assert windows[0][0].sample_weights.tolist() == [1] * 64 + [2] * 36
    validation_windows = list(examples.iter_validation_windows(rows, device))
    assert_array_equal(np.concatenate([window.labels for window in validation_windows]), indices)
