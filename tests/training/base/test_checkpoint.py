"""A first fit, an update and a distributed run all resume from a checkpoint to the same bits."""

from dataclasses import replace
from functools import partial

import pytest
from numpy.testing import assert_array_equal

from fieldwise import FieldwiseError, Settings, fit
from fieldwise.datasets import ClickLog
from fieldwise.distributed import schedule, simulate
from fieldwise.model.tensors import read_tensors
from fieldwise.training.base import snapshot
from fieldwise.training.base.checkpoint import FORMAT_VERSION
from fieldwise.training.base.observer import Observer
from fieldwise.training.update import update

LOG = ClickLog(fields=6, largest=500)
OLD_ROWS = LOG.sample(4000)
ROWS = LOG.sample(16_000)
SETTINGS = Settings("sgd", max_epochs=2, effort=0.01, threads=1)


class ExitingObserver(Observer):
    """Ends the run, as a kill would, halfway through an epoch."""

    def __init__(self, epoch):
        self.task = f"Epoch {epoch}"

    def on_progress(self, task, done, total):
        if task == self.task and done >= 0.5:
            raise SystemExit


class MessageRecorder(Observer):
    def __init__(self):
        self.messages = []

    def on_message(self, text):
        self.messages.append(text)


@pytest.fixture
def checkpoint_settings(tmp_path):
    return replace(SETTINGS, checkpoint=tmp_path / "checkpoint", checkpoint_seconds=0)


def get_metrics(model):
    history = [{**epoch, "seconds": None} for epoch in model.training["history"]]
    return history, model.training.get("progressive")


@pytest.mark.parametrize("epoch", [1, 2])
@pytest.mark.parametrize("entry_point", ["fit", "update", "simulate"])
def test_a_run_resumes_to_the_same_model(entry_point, epoch, checkpoint_settings, monkeypatch):
    # Several cycles in an epoch give a distributed run safe points inside it.
    monkeypatch.setattr(schedule, "MIN_CYCLE_ROWS", 2000)
    monkeypatch.setattr(schedule, "MIN_CYCLE_ROWS_PER_FEATURE", 0)
    train = {
        "fit": fit,
        "update": partial(update, fit(OLD_ROWS, settings=SETTINGS)),
        "simulate": partial(simulate, workers=2),
    }[entry_point]
    with pytest.raises(SystemExit):
        train(ROWS, settings=checkpoint_settings, observer=ExitingObserver(epoch))
    recorder = MessageRecorder()
    resumed = train(ROWS, settings=checkpoint_settings, observer=recorder)
    expected = train(ROWS, settings=SETTINGS)

    assert recorder.messages == [
        f"Resuming from {checkpoint_settings.checkpoint}, in epoch {epoch}."
    ]
    assert_array_equal(resumed.parameters.table, expected.parameters.table)
    assert_array_equal(resumed.parameters.linear, expected.parameters.linear)
    assert get_metrics(resumed) == get_metrics(expected)
    for name, array in expected.state.items():
        assert_array_equal(resumed.state[name], array)


def test_an_update_ignores_the_checkpoint_of_another_starting_model(checkpoint_settings):
    model = fit(OLD_ROWS, settings=SETTINGS)
    update(model, ROWS, settings=checkpoint_settings)
    model.parameters.linear[1] += 1
    recorder = MessageRecorder()
    updated = update(model, ROWS, settings=checkpoint_settings, observer=recorder)
    assert "is from other data or settings" in recorder.messages[0]
    expected = update(model, ROWS, settings=SETTINGS)
    assert_array_equal(updated.parameters.linear, expected.parameters.linear)


@pytest.mark.parametrize(
    ("change", "is_resumed"),
    [
        ({"max_epochs": 1}, False),
        ({"patience": 5}, False),
        ({"negative_rate": 0.5}, False),
        ({"threads": 2, "checkpoint_seconds": 1000}, True),
    ],
)
def test_only_settings_that_cannot_change_the_model_may_differ(
    change, is_resumed, checkpoint_settings
):
    model = fit(OLD_ROWS[:500], settings=SETTINGS)
    update(model, OLD_ROWS[500:1000], settings=checkpoint_settings)
    recorder = MessageRecorder()
    settings = replace(checkpoint_settings, **change)
    updated = update(model, OLD_ROWS[500:1000], settings=settings, observer=recorder)
    assert recorder.messages[0].startswith("Resuming") == is_resumed
    assert len(updated.training["history"]) == settings.max_epochs


def test_a_truncated_checkpoint_is_an_error(checkpoint_settings):
    fit(OLD_ROWS, settings=checkpoint_settings)
    path = checkpoint_settings.checkpoint
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FieldwiseError, match="not a complete checkpoint"):
        fit(OLD_ROWS, settings=checkpoint_settings)


def test_a_best_table_on_disk_is_saved_in_chunks(checkpoint_settings, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(snapshot, "CHUNK_FLOATS", 1000)
    saved_tables = []

    class Recorder(ExitingObserver):
        def on_progress(self, task, done, total):
            if task == self.task and not saved_tables:  # The first epoch has just been saved.
                saved_tables.append(read_tensors(checkpoint_settings.checkpoint, FORMAT_VERSION)[1])
            super().on_progress(task, done, total)

    monkeypatch.delattr(snapshot.Snapshot, "restore_parameters")  # It would load the whole table.
    with pytest.raises(SystemExit):
        fit(ROWS, settings=checkpoint_settings, observer=Recorder(2))
    assert saved_tables[0]["best.factors"].any()
    assert_array_equal(saved_tables[0]["best.factors"], saved_tables[0]["solver.mean_factors"])
