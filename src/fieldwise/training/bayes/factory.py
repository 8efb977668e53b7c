"""Create Gibbs samplers for the training driver."""

from dataclasses import dataclass, replace

from fieldwise.data.encoding.target import Target
from fieldwise.system import resolve_thread_count
from fieldwise.training.base.problem import Problem
from fieldwise.training.bayes.sampler import DEFAULT_EPOCHS, GibbsSampler
from fieldwise.training.settings import Settings


@dataclass(frozen=True, eq=False)
class SamplerFactory:
    """Implements `SolverFactory`."""

    target: Target
    settings: Settings

    @property
    def epoch_limit(self) -> int:
        return self.settings.max_epochs or DEFAULT_EPOCHS

    def create_solver(self, problem: Problem, max_epochs: int) -> GibbsSampler:
        settings = replace(self.settings, max_epochs=max_epochs)
        return GibbsSampler(problem, self.target, settings, resolve_thread_count(settings.threads))

    def reduce_learning_rate(self) -> None:
        """The sampler has no learning rate."""
