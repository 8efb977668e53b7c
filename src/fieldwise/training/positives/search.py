"""Select the penalties by NDCG on validation rows."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import repeat
from threading import Event
from typing import NamedTuple

import numpy as np

from fieldwise.losses import RANKING
from fieldwise.training.base.observer import Observer
from fieldwise.training.base.solver import ProgressCallback
from fieldwise.training.metrics import Record
from fieldwise.training.positives.penalties import PenaltyScales


class _Axis(NamedTuple):
    name: str  # A field of `PenaltyScales`.
    ratio: float  # Between the first trials.
    max_ratio: float  # Between any trial and the default.


# NDCG is sensitive to the first penalty, and much less to the second.
ID_AXIS = _Axis("l2", 1.25, 8)
SIDE_AXIS = _Axis("side_l2", 3, 30)
# Times sqrt(NDCG / validation rows): about the standard error of a difference between two trials.
RELATIVE_NOISE = 0.5
STEP_GROWTH = 1.6  # Of the logarithmic step, for as long as NDCG rises.


@dataclass(eq=False)
class PenaltySearch:
    # Trains, and returns the validation metrics.
    evaluate: Callable[[PenaltyScales, ProgressCallback], Record]
    n_validation_rows: int
    threads: int
    observer: Observer
    history: dict[PenaltyScales, Record] = field(default_factory=dict)

    def get_ndcg(self, scales: PenaltyScales) -> float:
        return float(self.history[scales][RANKING.primary_metric])

    @property
    def best_metrics(self) -> Record:
        return {RANKING.primary_metric: max(map(self.get_ndcg, self.history))}

    def select_scales(self, *, has_side_columns: bool) -> PenaltyScales:
        l2 = self._search_axis(PenaltyScales(), ID_AXIS)
        nearest_trial = min(self.history, key=lambda scales: abs(math.log(scales.l2 / l2)))
        if not has_side_columns:
            return nearest_trial._replace(l2=l2)
        return PenaltyScales(l2, self._search_axis(nearest_trial, SIDE_AXIS))

    def _run_trial(self, scales: PenaltyScales, stop_event: Event) -> Record:
        def check_stop_event(_: float) -> None:
            if stop_event.is_set():
                raise CancelledError

        return self.evaluate(scales, check_stop_event)

    def _run_trials(self, trials: Sequence[PenaltyScales]) -> None:
        pending = [scales for scales in trials if scales not in self.history]
        stop_event = Event()
        with ThreadPoolExecutor(self.threads) as pool:
            try:
                records = pool.map(self._run_trial, pending, repeat(stop_event))
                for scales, record in zip(pending, records, strict=True):
                    self.history[scales] = record
                    self.observer.on_message(
                        f"Trial {len(self.history)}: l2 {scales.l2:.3g}, side_l2 "
                        f"{scales.side_l2:.3g}, validation NDCG@10 {self.get_ndcg(scales):.5f}"
                    )
            finally:
                stop_event.set()  # After Ctrl-C, the pool must not wait for whole trials.

    def _search_axis(self, start: PenaltyScales, axis: _Axis) -> float:
        """Bracket the maximum along `axis`, and return its estimated position.

        Return that of `start` unless a trial beats it by more than noise.
        """
        origin: float = getattr(start, axis.name)
        limit = math.log(axis.max_ratio)

        def get_scales(offset: float) -> PenaltyScales:
            return start._replace(**{axis.name: origin * math.exp(offset)})

        step = math.log(axis.ratio)
        offsets = [0.0, -step, step]
        while True:
            self._run_trials(list(map(get_scales, offsets)))
            best = max(offsets, key=lambda offset: self.get_ndcg(get_scales(offset)))
            start_ndcg = self.get_ndcg(start)
            noise = RELATIVE_NOISE * math.sqrt(start_ndcg / self.n_validation_rows)
            if self.get_ndcg(get_scales(best)) <= start_ndcg + noise:
                return origin
            if min(offsets) < best < max(offsets) or abs(best) >= limit:
                break
            step *= STEP_GROWTH
            offsets.append(math.copysign(min(abs(best) + step, limit), best))
        offsets.sort()
        index = offsets.index(best)
        if 0 < index < len(offsets) - 1:
            bracket = offsets[index - 1 : index + 2]
            best = _interpolate_maximum(bracket, [self.get_ndcg(get_scales(x)) for x in bracket])
        return origin * math.exp(best)


def _interpolate_maximum(positions: Sequence[float], values: Sequence[float]) -> float:
    """Return the vertex of the parabola through three points, of which the middle is highest."""
    left_slope, right_slope = np.diff(values) / np.diff(positions)
    if left_slope == right_slope:
        return positions[1]
    fraction = left_slope / (left_slope - right_slope)
    return float((positions[0] + positions[1] + fraction * (positions[2] - positions[0])) / 2)
