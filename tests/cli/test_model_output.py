"""`train` and `save` discard neither a complete model nor another update, and widen no access."""

import stat
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pytest

import fieldwise
from fieldwise import FFMClassifier, FieldwiseError, ModelFileError, Settings, fit
from fieldwise.cli import model_output
from fieldwise.cli.model_output import open_model_output
from fieldwise.datasets import make_clicks
from fieldwise.training.sgd.optimizer import Optimizer
from fieldwise.training.update import update

ROWS = make_clicks(1000, fields=3, largest=20)
X, Y = ROWS.drop("label"), ROWS["label"]
TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def model():
    return fit(ROWS, settings=Settings("sgd", max_epochs=1, effort=0.01, threads=1))


@pytest.fixture
def model_path(model, tmp_path):
    model.save(tmp_path / "m.fw")
    return tmp_path / "m.fw"


@pytest.fixture
def data_path(tmp_path):
    ROWS.write_csv(tmp_path / "rows.csv")
    return tmp_path / "rows.csv"


@pytest.fixture
def interrupt_third_round(monkeypatch):
    finish_round = Optimizer.finish_round

    def finish_round_or_interrupt(optimizer):
        finish_round(optimizer)
        if optimizer.state.completed_rounds == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Optimizer, "finish_round", finish_round_or_interrupt)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.usefixtures("interrupt_third_round")
@pytest.mark.parametrize("is_update", [False, True])
def test_an_interrupted_run_keeps_the_model_and_writes_private_files(
    is_update, model_path, data_path, cli
):
    model_path.chmod(0o600)
    expected = model_path.read_bytes()
    options = ("--resume", model_path) if is_update else ("--solver", "sgd", "--effort", 0.01)
    cli("train", data_path, "-o", model_path, "--checkpoint-every", 0, *options, ok=False)
    assert model_path.read_bytes() == expected
    interrupted_path = model_path.with_name("m.fw.interrupted")
    assert fieldwise.load(interrupted_path).training["best_epoch"] == 0
    assert get_mode(interrupted_path) == 0o600
    if is_update:  # The first fit is interrupted in a trial, which writes no checkpoint.
        assert get_mode(model_path.with_name("m.fw.checkpoint")) == 0o600


def test_an_updated_model_has_no_wider_permissions_than_its_source(model_path, data_path, cli):
    model_path.chmod(0o600)
    cli("train", data_path, "--resume", model_path, "-o", model_path.with_name("cli.fw"))
    estimator = FFMClassifier.load(model_path).partial_fit(X, Y).partial_fit(X, Y)
    estimator.save(model_path.with_name("estimator.fw"))
    assert [get_mode(path) for path in model_path.parent.glob("*.fw")] == [0o600] * 3


@pytest.mark.usefixtures("interrupt_third_round")
def test_an_interrupted_update_writes_a_new_output_with_the_permissions_of_its_source(
    model_path, data_path, cli
):
    model_path.chmod(0o600)
    output_path = model_path.with_name("new.fw")
    cli("train", data_path, "--resume", model_path, "-o", output_path, ok=False)
    assert get_mode(output_path) == 0o600


def test_an_update_in_place_waits_for_another_and_starts_from_its_result(model_path, monkeypatch):
    messages = Queue()
    monkeypatch.setattr(model_output, "print_status", messages.put)
    link_path = model_path.with_name("link.fw")
    link_path.symlink_to(model_path)

    def run_update():
        with open_model_output(link_path, resume_path=model_path) as output:
            output.save_completed(update(fieldwise.load(model_path), ROWS))

    with ThreadPoolExecutor(1) as pool:
        with open_model_output(model_path, resume_path=model_path) as output:
            future = pool.submit(run_update)
            assert messages.get(timeout=TIMEOUT_SECONDS).startswith("Waiting for another update")
            output.save_completed(update(fieldwise.load(model_path), ROWS))
        future.result(TIMEOUT_SECONDS)
    assert fieldwise.load(model_path).training["updates"] == 2
    assert sorted(path.name for path in model_path.parent.iterdir()) == ["link.fw", "m.fw"]


def test_an_update_does_not_overwrite_a_file_that_was_replaced_without_the_lock(model, model_path):
    with open_model_output(model_path, resume_path=model_path) as output:
        model.save(model_path)
        with pytest.raises(FieldwiseError, match=r"changed .*m\.fw.*Run the command again"):
            output.save_completed(update(model, ROWS))
    assert "updates" not in fieldwise.load(model_path).training


def test_an_estimator_does_not_overwrite_another_update_of_its_file(model_path):
    first, second, original = (FFMClassifier.load(model_path) for _ in range(3))
    first.partial_fit(X, Y).model_.save(model_path)
    first.partial_fit(X, Y).save(model_path)
    with pytest.raises(ModelFileError, match=r"m\.fw was replaced.*Load it again"):
        second.partial_fit(X[:500], Y[:500]).save(model_path)
    assert fieldwise.load(model_path).training["updates"] == 2
    second.save(model_path.with_name("other.fw"))
    original.save(model_path)  # A rollback is not an update.
    assert "updates" not in fieldwise.load(model_path).training
