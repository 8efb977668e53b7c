"""Callbacks, with each solver and each kind of run."""

import io
import pickle
import threading
from dataclasses import replace
from operator import itemgetter

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from pair_log import PairLog
from positive_logs import make_purchases
from sklearn.base import clone

from fieldwise import FFMClassifier, FFMRanker, FieldwiseError, Settings, evaluate, fit
from fieldwise.data.encoding import store
from fieldwise.training.base.observer import attach_callbacks
from fieldwise.training.crosses.structure import create_minimal_structure
from fieldwise.training.driver import run_solver
from fieldwise.training.hybrid import HybridFactory
from fieldwise.training.preparation.loading import prepare_training_data
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.search.finishing import finish_run

LOG = PairLog(8, 6)
ROWS, VALIDATION = LOG.sample(1500), LOG.sample(600)
SEARCH = Settings(solver="sgd", n_factors=2, max_epochs=4, threads=1)
POSITIVES = make_purchases(n_users=60)


class Recorder(list):
    """A callback that keeps its records, and stops training at the step `last_step`."""

    def __init__(self, last_step=None):
        self.last_step = last_step

    def __call__(self, record):
        self.append(record)
        return record["step"] == self.last_step

    def get_values(self, name):
        return list(map(itemgetter(name), self))


def test_callbacks_follow_the_pilot_and_then_get_the_result_of_the_search():
    recorder = Recorder()
    # `write` returns a positive number, which is not a request to stop.
    callbacks = [lambda record: io.StringIO().write(str(record)), recorder]
    model = fit(ROWS, settings=SEARCH, valid=VALIDATION, callbacks=callbacks)
    assert recorder.get_values("step") == [1, 2, 3, 4, 101]
    assert recorder[-1]["logloss"] == pytest.approx(evaluate(model, VALIDATION)["logloss"])
    expected = fit(ROWS, settings=SEARCH, valid=VALIDATION)
    assert_array_equal(model.predict(ROWS), expected.predict(ROWS))


@pytest.mark.parametrize("solver", ["sgd", "bayes"])
def test_a_stop_gives_the_best_reported_epoch_without_a_search_or_a_refit(solver):
    recorder = Recorder(last_step=2)
    settings = replace(SEARCH, solver=solver, validation_fraction=0.4)
    model = fit(ROWS, settings=settings, callbacks=[recorder])
    history = model.training["history"]
    assert recorder == [{"step": record["epoch"], **record} for record in history]
    assert len(history) == 2
    assert "refitted" not in model.training
    assert evaluate(model, VALIDATION)["auc"] > 0.6


def test_a_stop_truncates_a_finished_trial():
    recorder = Recorder(last_step=1)
    observer = attach_callbacks(None, [recorder])
    request = TrainingRequest.open(ROWS, None, SEARCH, VALIDATION, observer)
    data = prepare_training_data(request)
    factory = HybridFactory(data.target, replace(SEARCH, max_epochs=3), n_sampler_rows=200)
    trial = run_solver(data, factory, 3, SEARCH, observer.without_callbacks)
    trial.is_reported = False
    assert trial.state.best_epoch > 1
    state = finish_run(trial, data, create_minimal_structure(data), request).state
    assert (len(state.history), state.best_loss) == (1, recorder[0]["logloss"])


def test_steps_increase_after_a_retry_and_an_undefined_metric_is_nan():
    recorder = Recorder()
    observer = attach_callbacks(None, [recorder])
    for epoch in 1, 2, 1, 2:
        observer.on_epoch_end({"epoch": epoch, "auc": None})
    assert recorder.get_values("step") == [1, 2, 101, 102]
    assert np.isnan(recorder.get_values("auc")).all()


def test_an_estimator_with_callbacks_is_cloned_saved_and_updated():
    recorder = Recorder()
    callbacks = [recorder, lambda record: record["epoch"] == np.int64(2)]
    classifier = clone(FFMClassifier(solver="sgd", callbacks=callbacks)).fit(ROWS, "label")
    classifier.partial_fit(VALIDATION, "label")
    assert pickle.loads(pickle.dumps(classifier)).callbacks is None
    loaded = FFMClassifier.load(classifier.model_.to_bytes()).set_params(callbacks=callbacks)
    loaded.partial_fit(VALIDATION, "label")
    assert recorder.get_values("step") == [1, 2, 101, 102]
    assert recorder[-1]["logloss"] == loaded.model_.training["progressive"]["logloss"]


@pytest.mark.parametrize("validation", [None, POSITIVES[:100]], ids=["split", "given"])
def test_callbacks_get_the_ndcg_of_a_log_of_positives(validation):
    recorder = Recorder()
    ranker = FFMRanker(item_columns=["item", "style"], max_epochs=3, n_factors=4)
    expected = ranker.fit(POSITIVES[100:], X_val=validation).predict(POSITIVES)
    ranker.set_params(callbacks=[recorder]).fit(POSITIVES[100:], X_val=validation)
    assert_array_equal(ranker.predict(POSITIVES), expected)
    ranker.partial_fit(POSITIVES[:100]).partial_fit(POSITIVES[:100])
    assert recorder.get_values("step") == [1, 2, 3, 101, 102]
    assert min(recorder.get_values("ndcg@10")) > 0
    ranker.set_params(callbacks=[Recorder(last_step=2)]).fit(POSITIVES[100:], X_val=validation)
    assert ranker.n_iter_ == ranker.model_.training["best_epoch"] == 2


def test_an_exception_propagates_and_leaks_nothing(monkeypatch):
    def raise_error(record):
        raise LookupError

    monkeypatch.setattr(store, "MAX_IN_MEMORY_BYTES", 0)
    classifier = FFMClassifier(solver="sgd", max_epochs=1, effort=0.01).fit(ROWS, "label")
    model = classifier.model_
    resources = psutil.Process().num_fds(), threading.active_count()
    classifier.set_params(callbacks=[raise_error])
    with pytest.raises(LookupError):
        classifier.partial_fit(ROWS.iter_slices(500), "label")
    assert classifier.model_ is model
    with pytest.raises(LookupError):
        classifier.fit(ROWS.iter_slices(500), "label")
    assert not hasattr(classifier, "model_")
    assert np.less_equal((psutil.Process().num_fds(), threading.active_count()), resources).all()


@pytest.mark.parametrize("callbacks", [print, [None]])
def test_callbacks_must_be_a_list_of_functions(callbacks):
    with pytest.raises(FieldwiseError, match="`callbacks` is .* Pass a list of functions"):
        fit(ROWS, callbacks=callbacks)
