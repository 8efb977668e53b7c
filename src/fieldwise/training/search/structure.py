"""Propose optional transforms and crosses from the residuals of the best trial so far."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fieldwise.data.encoding.store import ExampleStore
from fieldwise.training.crosses.building import MIN_KEYS_PER_MEMBER_VALUE, Cross
from fieldwise.training.crosses.folds import N_FOLDS, TimeFolds, choose_folds
from fieldwise.training.crosses.screening import CrossScreener, Members, ScoredRows, SelectedCross
from fieldwise.training.crosses.structure import Structure
from fieldwise.training.search.trials import Candidate, Trials
from fieldwise.training.sgd.hyperparameters import round_value
from fieldwise.training.slates.sampling import draw_slate_rows

# The work of one screening, in lookups of a training row. A core does about 1e8 a second.
CHEAP_JOB_LOOKUPS = 1.5e8
EXPENSIVE_JOB_LOOKUPS = 3e7
LOOKUPS_PER_VALIDATION_ROW = 10
TRAINING_ROW_RANGE = 250_000, 600_000  # Fewer rows would miss the repeats of rare combinations.
VALIDATION_ROW_RANGE = 12_000, 30_000  # Enough to measure a gain of a few tenths of a percent.

MAX_INITIAL_TRIPLES = 20  # At an effort of 1: all triples of six columns.
MAX_SCREENED_COLUMNS = 40  # Bounds the triples to rank, and the fixed cost of the pairs.
MAX_SELECTED_CROSSES = 8  # By one screening.
STATISTICS_PER_TRIAL = 4  # Later ones are redundant, until a trial has fitted the earlier ones.
MAX_EMBEDDED_CROSSES = 2  # At an effort of 1. Each adds many features.
MIN_EMBEDDED_KEY_ROWS = 50  # The mean rows of a combination that can train its own vectors.
MAX_REFINEMENT_RATIO = 1.5  # A pair that determines another replaces it, up to this many more keys.
MIN_EMBEDDED_GAIN = 0.01  # Of the loss, for a longer cross to suggest embedding two of its members.


class Proposal(NamedTuple):
    structure: Structure
    relative_gain: float  # The estimated fall in validation loss, as a fraction of it.


class StructureProposer:
    def __init__(self, trials: Trials, is_cheap: bool) -> None:
        self._trials = trials
        self._problem = trials.data.problem
        self._transforms = self._problem.encoder.transforms
        self._effort = trials.request.settings.effort
        self._lookups = self._effort * (CHEAP_JOB_LOOKUPS if is_cheap else EXPENSIVE_JOB_LOOKUPS)
        folds = choose_folds(trials.data, trials.request.spec.time_column)
        self._time_folds = folds if isinstance(folds, TimeFolds) else None
        self._last_screening: tuple[Candidate | None, list[SelectedCross]] = None, []
        self._entity_pair: Members | None = None

    def propose_fields(self, with_crosses: bool) -> Proposal:
        """Add the optional transforms and the embedded crosses that the best crosses suggest."""
        structure = self._trials.best.structure
        screener, selected = self._screen(range(len(self._transforms)), None, MAX_SELECTED_CROSSES)
        if with_crosses:
            self._entity_pair = self._find_entity_pair(screener, selected)
        indices = set(structure.transform_indices)
        embedded: list[Members] = []
        related_indices = {index for members, _ in selected for index in members}
        gain = 0.0
        for members, relative_gain in selected:
            new_indices = set(members) - set(structure.transform_indices)
            indices.update(*map(self._list_resolutions, new_indices))
            pair = None
            has_capacity = len(embedded) < min(
                MAX_EMBEDDED_CROSSES * self._effort, MAX_SELECTED_CROSSES
            )
            if with_crosses and has_capacity and relative_gain >= MIN_EMBEDDED_GAIN:
                pair = self._choose_embedded_pair(screener, members, embedded, related_indices)
                embedded += [pair] if pair else []
            gain += relative_gain if new_indices or pair else 0
        crosses = *structure.crosses, *(Cross(pair, "cross") for pair in embedded)
        indices -= self._find_superseded_bins(indices - set(structure.transform_indices))
        indices.update(*(cross.members for cross in crosses))
        return Proposal(Structure(tuple(sorted(indices)), crosses), gain)

    def _find_entity_pair(
        self, screener: CrossScreener, selected: Sequence[SelectedCross]
    ) -> Members | None:
        """Return the best two categories whose combinations have effects and many rows each."""
        max_keys = self._problem.statistics.n_rows / MIN_EMBEDDED_KEY_ROWS
        for members, _ in selected:
            kinds = [self._transforms[index].kind for index in members]
            if kinds == ["category"] * 2 and screener.count_keys(members) <= max_keys:
                return members
        return None

    def propose_entity(self) -> Structure | None:
        """Embed a pair that identifies an entity, as two cities do a route. Call it second.

        No screening can estimate the gain of the entity's interactions with a third column, if
        each combination of the three has only one row, as in a table of daily totals.
        """
        structure = self._trials.best.structure
        if self._entity_pair is None or structure.crosses:
            return None
        return structure._replace(crosses=(Cross(self._entity_pair, "cross"),))

    def _find_superseded_bins(self, added_indices: set[int]) -> set[int]:
        """Return the quantile bins of the date columns that get periods, which are finer."""
        added = [self._transforms[index] for index in added_indices]
        columns = {transform.column for transform in added if transform.kind == "time"}
        return {
            index
            for index, transform in enumerate(self._transforms)
            if transform.kind == "time" and transform.field in columns
        }

    def propose_statistics(self) -> Proposal:
        structure = self._trials.best.structure
        is_split_by_time = (
            self._trials.request.spec.time_column and self._trials.data.is_validation_split
        )
        if is_split_by_time and self._time_folds is None:  # The encoded rows lack their times.
            return Proposal(structure, relative_gain=0)
        indices = [index for index in structure.transform_indices if self._can_be_member(index)]
        excludes_groups = self._trials.data.is_validation_split and not (
            is_split_by_time or self._problem.loss.is_ranking
        )
        selected = self._get_reusable_selection()
        # A stricter screening can only find less, so an empty selection needs no repeat.
        if selected is not None and not (selected and (self._time_folds or excludes_groups)):
            selected = [cross for cross in selected if set(cross.members) <= set(indices)]
        else:
            _, selected = self._screen(
                indices, self._time_folds, STATISTICS_PER_TRIAL, excludes_groups
            )
        selected = selected[:STATISTICS_PER_TRIAL]
        crosses = *structure.crosses, *(Cross(members, "statistic") for members, _ in selected)
        return Proposal(structure._replace(crosses=crosses), sum(gain for _, gain in selected))

    def _get_reusable_selection(self) -> list[SelectedCross] | None:
        """Return the last screening's result, unless a better trial has changed the residuals."""
        candidate, selected = self._last_screening
        return selected if candidate == self._trials.best else None

    def propose_without_time_bins(self) -> Structure | None:
        """Drop the bins of time if the validation rows are later, and no statistic needs them.

        Those bins let the other weights specialize to the periods, which later rows do not have.
        """
        structure = self._trials.best.structure
        validator = self._trials.data.validator
        assert validator is not None
        if self._time_folds is None or any(cross.kind != "cross" for cross in structure.crosses):
            return None
        folds = np.concatenate(
            [
                self._time_folds.assign_validation_rows(window.rows)
                for window in validator.examples.iter_windows()
            ]
        )
        index = int(self._problem.encoder.feature_transforms[self._time_folds.first_feature])
        n_field_transforms = sum(
            transform.field == self._transforms[index].field for transform in self._transforms
        )
        is_later = np.median(folds) >= N_FOLDS - 1
        if not is_later or self._transforms[index].kind != "time" or n_field_transforms > 1:
            return None
        indices = tuple(other for other in structure.transform_indices if other != index)
        return structure._replace(transform_indices=indices)

    def _can_be_member(self, index: int) -> bool:
        """A later row's period is unseen, so a cross with it helps only inside the period."""
        return self._time_folds is None or self._transforms[index].kind != "time"

    def _list_resolutions(self, optional_index: int) -> list[int]:
        """Return the transforms with the same column and kind, which work best together."""
        selected = self._transforms[optional_index]
        return [
            index
            for index, transform in enumerate(self._transforms)
            if (transform.column, transform.kind) == (selected.column, selected.kind)
        ]

    def _choose_embedded_pair(
        self,
        screener: CrossScreener,
        members: Members,
        embedded: Sequence[Members],
        related_indices: Iterable[int],
    ) -> Members | None:
        """With two of `members` as one field, the model's pairs can represent three of them.

        Return the pair with the fewest keys, or a pair of `related_indices` that refines it.
        """
        max_keys = self._problem.statistics.n_rows / MIN_EMBEDDED_KEY_ROWS

        def list_pairs(indices: Iterable[int]) -> list[Members]:
            return [
                pair
                for pair in combinations(sorted(filter(self._can_be_member, indices)), 2)
                if screener.count_keys(pair) <= max_keys
                and not _is_determined(screener, pair, [pair[:1], pair[1:]])
                and not any(
                    _is_determined(screener, (*pair, *other), [other]) for other in embedded
                )
            ]

        pairs = list_pairs(members) if len(members) > 2 else []
        if not pairs:
            return None
        coarsest = min(pairs, key=screener.count_keys)
        refinements = [
            pair
            for pair in list_pairs(related_indices)
            if screener.count_keys(pair) <= MAX_REFINEMENT_RATIO * screener.count_keys(coarsest)
            and _is_determined(screener, (*pair, *coarsest), [pair])
        ]
        return max(refinements, key=screener.count_keys)

    def _screen(
        self,
        indices: Sequence[int],
        time_folds: TimeFolds | None,
        max_crosses: int,
        excludes_groups: bool = False,
    ) -> tuple[CrossScreener, list[SelectedCross]]:
        trials = self._trials
        indices = self._limit_columns(indices)
        candidates = self._list_initial_candidates(indices)
        lookups = self._lookups / max(2 * len(candidates), 1)  # Half is for extensions.
        n_training = int(np.clip(lookups, *TRAINING_ROW_RANGE))
        n_validation = int(np.clip(lookups / LOOKUPS_PER_VALIDATION_ROW / 2, *VALIDATION_ROW_RANGE))
        best_data = trials.best_run.data
        assert trials.data.validator is not None
        assert best_data.validator is not None
        parameters = trials.best_run.restore_validated_parameters()

        def score_sample(store: ExampleStore, best_store: ExampleStore, size: int) -> ScoredRows:
            rng = np.random.default_rng(trials.request.settings.seed)
            if self._problem.loss.is_ranking:
                row_indices = draw_slate_rows(store, size, rng)
            else:
                row_indices = np.sort(rng.choice(len(store), min(size, len(store)), replace=False))
            examples = store.take(row_indices)
            rows = (examples if best_store is store else best_store.take(row_indices)).rows
            return ScoredRows(examples, parameters.score_unchecked(rows, trials.request.threads))

        screener = CrossScreener(
            self._problem,
            score_sample(self._problem.examples, best_data.problem.examples, n_training),
            score_sample(
                trials.data.validator.examples, best_data.validator.examples, n_validation
            ),
            time_folds,
            on_candidate=trials.report_progress,
        )
        selected = screener.select_crosses(
            candidates, indices, max_crosses, self._create_filter(screener, excludes_groups)
        )
        self._last_screening = trials.best, selected
        return screener, selected

    def _list_initial_candidates(self, indices: Sequence[int]) -> list[Members]:
        """Return all pairs, and the triples whose pairs are strongest in the best trial.

        A pair that the model fits has no gain, so extensions alone would miss its triples.
        """
        run = self._trials.best_run
        assert run.state.best is not None
        penalties = run.state.best.resumable_state["penalties"]  # Lower for a stronger pair.
        fields_by_name = {name: field for field, name in enumerate(run.problem.encoder.field_names)}
        fields = {index: fields_by_name.get(self._transforms[index].field) for index in indices}

        def sum_penalties(triple: Members) -> float:
            return sum(float(penalties[fields[a], fields[b]]) for a, b in combinations(triple, 2))

        pairs: list[Members] = list(combinations(indices, 2))
        trained_indices = [index for index in indices if fields[index] is not None]
        triples = heapq.nsmallest(
            int(MAX_INITIAL_TRIPLES * self._effort), combinations(trained_indices, 3), sum_penalties
        )
        return pairs + triples

    def _create_filter(
        self, screener: CrossScreener, excludes_groups: bool
    ) -> Callable[[Members], bool]:
        """Exclude a cross that one field determines, as that field's vector reveals its total."""
        crosses = self._trials.best.structure.crosses
        embedded = [cross.members for cross in crosses if cross.kind == "cross"]

        def is_allowed(members: Members) -> bool:
            if any(members == cross.members for cross in crosses):
                return False
            if excludes_groups and screener.identifies_groups(members):
                return False
            singles = [(index,) for index in members]
            return not _is_determined(screener, members, singles) and not any(
                _is_determined(screener, (*members, *other), [other]) for other in embedded
            )

        return is_allowed

    def _limit_columns(self, indices: Sequence[int]) -> list[int]:
        """Keep as many transforms as the budget can pair, those of the highest entropy first."""
        problem = self._problem
        assert self._trials.data.validator
        n_training = min(problem.statistics.n_rows, TRAINING_ROW_RANGE[0])
        n_validation = min(len(self._trials.data.validator.examples), VALIDATION_ROW_RANGE[0])
        max_pairs = self._lookups / (n_training + LOOKUPS_PER_VALIDATION_ROW * n_validation)
        starts = problem.encoder.feature_starts

        def compute_entropy(index: int) -> float:
            counts = problem.feature_counts[starts[index] : starts[index + 1]].astype(np.float64)
            fractions = counts[counts > 0] / counts.sum()
            return float(-(fractions * np.log(fractions)).sum())

        scalar_indices = [index for index in indices if self._transforms[index].is_scalar]
        scalar_indices.sort(key=compute_entropy, reverse=True)
        return sorted(scalar_indices[: min(int(math.sqrt(2 * max_pairs)), MAX_SCREENED_COLUMNS)])


def _is_determined(screener: CrossScreener, members: Members, parts: Sequence[Members]) -> bool:
    """Whether one of `parts` has nearly as many distinct combinations as all of `members`."""
    n_keys = screener.count_keys(tuple(sorted(set(members))))
    return any(n_keys < MIN_KEYS_PER_MEMBER_VALUE * screener.count_keys(part) for part in parts)


def create_candidate(trials: Trials, structure: Structure) -> Candidate:
    """Keep the best hyperparameters, except that the penalty is proportional to the fields."""
    best_structure, hyperparameters = trials.best
    if trials.request.settings.l2 is None:
        n_fields = trials.best_run.problem.n_fields
        ratio = (n_fields + structure.n_transforms - best_structure.n_transforms) / n_fields
        hyperparameters = replace(hyperparameters, l2=round_value(hyperparameters.l2 * ratio))
    return Candidate(structure, hyperparameters)
