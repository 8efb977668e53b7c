"""The rows of a first fit or of its trials, and what follows from them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.target import Target
from fieldwise.training.positives.cold_start import transfer_to_side_features
from fieldwise.training.positives.inputs.log import Log, extract_ids, get_feature_range
from fieldwise.training.positives.penalties import PenaltyScales, compute_penalties
from fieldwise.training.positives.periods import Period, choose_period_rows, split_into_periods
from fieldwise.training.positives.popularity import Popularity
from fieldwise.training.positives.solver import (
    DEFAULT_LEARNING_RATE,
    Embeddings,
    SoftmaxSolver,
    estimate_epoch_scores,
)
from fieldwise.training.positives.state import RankerState
from fieldwise.training.positives.validation import Validator
from fieldwise.training.settings import Settings

INITIAL_NORM = 0.4  # Of an item's vector. Contexts start at zero.
# A run computes about this many scores: the first, or the second for each row if that is more.
RUN_SCORES = 3.5e8
RUN_SCORES_PER_ROW = 800
EPOCH_RANGE = 4, 60  # Fewer underfit, and more gain nothing.
LATEST_FRACTION = 0.05  # These last rows show how often a context id is new.
MAX_REPEAT_FRACTION = 0.1  # Of the rows. With no more, a repeated pair is an exception.


@dataclass(frozen=True, eq=False)
class LogProblem:
    """Rows to train on, in time order if `is_ordered`."""

    encoder: Encoder
    target: Target
    log: Log
    is_ordered: bool
    settings: Settings

    @cached_property
    def item_range(self) -> slice:
        return get_feature_range(self.encoder, self.target.item_columns[0])

    @cached_property
    def context_range(self) -> slice:
        return get_feature_range(self.encoder, self.target.context_id)

    @cached_property
    def popularity(self) -> Popularity:
        empty = Popularity.create_empty(self.item_range.stop - self.item_range.start)
        add_rows = empty.learn_first_rows if self.is_ordered else empty.add_rows
        return add_rows(self.log.positive_item_ids, self.log.weights)

    @cached_property
    def periods(self) -> list[Period]:
        return split_into_periods(self.log, choose_period_rows(self.popularity))

    @cached_property
    def counts(self) -> Float64Array:
        return self.log.count_features(self.encoder.n_features)

    @cached_property
    def row_weight(self) -> float:
        """The weight of one independent row. Repeats of a pair are not independent."""
        weights = np.concatenate([period.positives.weights for period in self.periods], dtype=float)
        return float(weights @ weights / weights.sum())

    @cached_property
    def n_epochs(self) -> int:
        budget = max(RUN_SCORES, RUN_SCORES_PER_ROW * len(self.log))
        n_epochs = np.clip(budget / estimate_epoch_scores(self.periods), *EPOCH_RANGE)
        return self.settings.max_epochs or math.ceil(n_epochs * self.settings.effort)

    @property
    def learning_rate(self) -> float:
        return self.settings.learning_rate or DEFAULT_LEARNING_RATE

    def create_solver(self, scales: PenaltyScales, n_factors: int) -> SoftmaxSolver:
        rng = np.random.default_rng(self.settings.seed)
        embeddings = Embeddings.create_zeros(self.encoder.n_features, n_factors)
        item_features = self.item_range.start + np.flatnonzero(self.counts[self.item_range])
        embeddings.randomize_vectors(item_features, INITIAL_NORM, rng)
        penalties = compute_penalties(
            self.encoder, self.target, self.counts, self.row_weight, scales
        )
        log = self.log
        return SoftmaxSolver(log.contexts, log.items, self.periods, embeddings, penalties, rng)

    def create_state(self, embeddings: Embeddings) -> RankerState:
        log = self.log
        counts = self.counts.astype(np.float32)
        state = RankerState(
            self.encoder,
            self.target,
            embeddings,
            counts,
            self.popularity,
            log.select_latest_items(),
        )
        if not self.is_ordered:
            return state
        earlier, later = np.split(log.positive_context_ids, [int((1 - LATEST_FRACTION) * len(log))])
        return state.expect_unseen_contexts(1 - np.isin(later, earlier).mean())

    def prepare_cold_start(self, state: RankerState) -> None:
        """Modify the side features of items, and those of contexts if each id has constant ones."""
        sides = [(state.items, self.item_range)]
        context_rows = np.unique(self.log.context_rows)
        if len(context_rows) == len(np.unique(self.log.context_ids[context_rows])):
            sides.append((self.log.contexts.take(context_rows), self.context_range))
        for rows, id_range in sides:
            counts = state.counts[id_range][extract_ids(rows, id_range)]
            reliabilities = counts / (counts + counts.mean())  # A rare id has a shrunken vector.
            transfer_to_side_features(state.embeddings.table, rows, id_range, reliabilities)

    def create_validator(self, validation: Log) -> Validator:
        """Unless contexts often repeat an item, their training items are not candidates."""
        log = self.log
        n_pairs = len(
            np.unique(log.positive_context_ids.astype(np.int64) << 32 | log.positive_item_ids)
        )
        excluded = log if n_pairs >= (1 - MAX_REPEAT_FRACTION) * len(log) else None
        items, ids = log.select_latest_items(), np.unique(log.positive_item_ids)
        return Validator.from_log(items, ids, validation, self.popularity, excluded)
