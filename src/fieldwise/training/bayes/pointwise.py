"""Let the sampler compete for slates, as a classifier or a regressor of single rows.

It has no likelihood for a group. But where values have few rows, its priors can gain more NDCG
than the softmax does, and any model's scores are a ranking.
"""

from dataclasses import dataclass, replace

import numpy as np

from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.target import Target
from fieldwise.data.profiling.label_statistics import LabelStatistics
from fieldwise.losses import LOGISTIC, SQUARED
from fieldwise.training.base.problem import Problem
from fieldwise.training.bayes.factory import SamplerFactory
from fieldwise.training.bayes.sampler import GibbsSampler


@dataclass(frozen=True, eq=False)
class PointwiseSamplerFactory(SamplerFactory):
    def create_solver(self, problem: Problem, max_epochs: int) -> GibbsSampler:
        target = _choose_pointwise_target(problem.examples.load_all())

        def convert_window(window: Examples) -> Examples:
            labels = target.compute_raw_labels(window.labels.astype(np.float64))
            return replace(window, labels=labels.astype(np.float32), groups=None)

        examples = problem.examples.map_windows(convert_window)
        problem = Problem.from_examples(examples, problem.encoder, target.loss, problem.family)
        return SamplerFactory(target, self.settings).create_solver(problem, max_epochs)


def _choose_pointwise_target(examples: Examples) -> Target:
    if np.isin(examples.labels, (0, 1)).all():
        return Target(LOGISTIC.name)
    statistics = LabelStatistics()
    weights = examples.sample_weights_or_ones.astype(np.float64)
    statistics.add(examples.labels.astype(np.float64), weights)
    shift, scale = statistics.compute_shift_and_scale()
    return Target(SQUARED.name, shift=shift, scale=scale)
