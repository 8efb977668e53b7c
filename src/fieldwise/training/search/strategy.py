"""The order of a search, and the evidence that each of its stages needs."""

from fieldwise.data.negatives import WithNegatives
from fieldwise.model.family import get_family
from fieldwise.training.crosses.structure import Structure
from fieldwise.training.preparation.pipeline import TrainingData
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.search.cost import is_cheap_job, is_small_job
from fieldwise.training.search.evidence import is_overfitted, is_underfitted
from fieldwise.training.search.hyperparameters import (
    add_factors,
    list_search_axes,
    search_factor_count,
    search_penalty_and_rates,
)
from fieldwise.training.search.structure import Proposal, StructureProposer, create_candidate
from fieldwise.training.search.trials import Trials

MIN_VALIDATION_ROWS = 500  # With fewer, a search would fit their noise.
MIN_CLASS_WEIGHT = 20  # Likewise, for the validation rows of the rarer class.
MIN_STRUCTURE_ROWS = 4000  # With fewer training rows, hardly any cross has enough evidence.
MIN_STRUCTURE_GAIN = 3e-3  # Of the validation loss. A smaller gain does not justify more fields.
STATISTIC_ROUNDS = 2  # At an effort of 1, unless the job is small. Each screens new residuals.
MAX_STATISTIC_ROUNDS = 10  # Keeps the number of crosses below its limit.
MAX_HYBRID_MULTIPLE = 5  # Of the sampler's row limit. Beyond it, a subsample adds little to SGD.
MIN_PROPOSAL_GAIN = 4e-3  # The estimated gain for which a trial is worthwhile,
GAIN_PER_BUDGET_FRACTION = 0.05  # or more, for a trial that would take much of the budget.
# If target statistics lower the loss by more, neither more factors nor the sampler can match them.
DECISIVE_STATISTICS_GAIN = 0.15
MIN_GAIN_WITH_FEW_FACTORS = 0.05  # For statistics. More factors give a smaller gain for less work.
MIN_TRANSFERABLE_GAIN = 0.02  # The sampler's priors often give a smaller gain without new fields.
FEW_FACTORS_PER_ROW = 0.1  # A smaller model can hardly overfit, so more factors are tried first.


def can_search(request: TrainingRequest) -> bool:
    """Whether the structure and the number of factors may be searched for."""
    return request.settings.effort >= 1


def can_change_structure(request: TrainingRequest) -> bool:
    family = get_family(request.settings.family)
    return can_search(request) and family.keeps_fields and family.has_factors


def can_select_crosses(request: TrainingRequest) -> bool:
    """A sampled negative is never a logged pair, so a statistic would learn only the sampling."""
    return request.spec.crosses == "auto" and not isinstance(request.source, WithNegatives)


def has_enough_validation_rows(data: TrainingData) -> bool:
    if data.validator is None:
        return False
    examples = data.validator.examples
    class_weight = min(examples.label_sum, examples.weight_sum - examples.label_sum)
    has_both_classes = not data.problem.loss.is_classification or class_weight >= MIN_CLASS_WEIGHT
    return len(examples) >= MIN_VALIDATION_ROWS and has_both_classes


def has_structure_choices(data: TrainingData, request: TrainingRequest) -> bool:
    problem = data.problem
    return (
        can_change_structure(request)
        and problem.encoder.is_tabular
        and problem.has_pairs
        and request.settings.n_factors != 0
        and problem.statistics.n_rows >= MIN_STRUCTURE_ROWS
        and (can_select_crosses(request) or data.plan.n_optional_transforms > 0)
    )


def has_choices(data: TrainingData, request: TrainingRequest) -> bool:
    """Whether a search by SGD has anything to select, and validation rows to select by."""
    settings = request.settings
    if not has_enough_validation_rows(data):
        return False
    return (
        has_structure_choices(data, request)
        or bool(list_search_axes(data.plan.n_factors, settings))
        or (can_search(request) and settings.n_factors is None)
    )


class Search:
    """The stages of one search. Use it inside `Trials.catch_interrupt`."""

    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        # The fractions by which each stage of `search_structure` lowered the loss.
        self._fields_gain = 0.0
        self._statistics_gain = 0.0
        pilot = trials.best_run
        if pilot.state.is_interrupted:
            raise KeyboardInterrupt
        n_factors = trials.best.hyperparameters.n_factors
        self._is_cheap = is_cheap_job(pilot.problem, n_factors, trials.request.settings)
        n_table_factors = pilot.problem.n_weights * pilot.problem.n_fields * n_factors
        self._has_few_factors = (
            n_table_factors < FEW_FACTORS_PER_ROW * pilot.problem.statistics.n_rows
        )
        self._initial_structure = trials.best.structure

    @property
    def has_changed_structure(self) -> bool:
        return self.trials.best.structure != self._initial_structure

    @property
    def has_decisive_statistics(self) -> bool:
        return self._statistics_gain > DECISIVE_STATISTICS_GAIN

    def _is_small(self) -> bool:
        trials = self.trials
        n_factors = trials.best.hyperparameters.n_factors
        return is_small_job(trials.best_run.problem, n_factors, trials.request.settings)

    def get_sampler_structure(self) -> Structure:
        """Return the part of the best structure whose gain with SGD should carry over.

        The sampler does not stop early, so it gains less from statistics: it learns to
        reconstruct the labels of a row's fold from them.
        """
        structure = self.trials.best.structure
        if self.has_decisive_statistics:
            return structure
        if self._fields_gain < MIN_TRANSFERABLE_GAIN:
            return self._initial_structure
        return structure.drop_statistics()

    def search_structure(self) -> None:
        """Try optional transforms with embedded crosses, and then target statistics."""
        trials = self.trials
        if not has_structure_choices(trials.data, trials.request):
            return
        proposer = StructureProposer(trials, self._is_cheap)
        with_crosses = can_select_crosses(trials.request)
        pilot_loss = trials.best_run.state.best_loss
        fields = proposer.propose_fields(with_crosses)
        self._try_proposal(fields, MIN_PROPOSAL_GAIN, more_factors=self._has_few_factors)
        if self._has_few_factors and self._is_cheap and (structure := proposer.propose_entity()):
            trials.try_candidate(create_candidate(trials, structure), MIN_STRUCTURE_GAIN)
        min_gain = MIN_GAIN_WITH_FEW_FACTORS if self._has_few_factors else MIN_PROPOSAL_GAIN
        previous_loss = trials.best_run.state.best_loss
        self._fields_gain = 1 - previous_loss / pilot_loss if pilot_loss else 0
        n_rounds = STATISTIC_ROUNDS * trials.request.settings.effort
        for round_index in range(MAX_STATISTIC_ROUNDS if with_crosses else 0):
            if round_index >= n_rounds and not self._is_small():
                break
            if not self._try_proposal(proposer.propose_statistics(), min_gain, more_factors=False):
                break
            self._statistics_gain = 1 - trials.best_run.state.best_loss / previous_loss
        if structure := proposer.propose_without_time_bins():
            trials.try_candidate(create_candidate(trials, structure), MIN_STRUCTURE_GAIN)

    def _try_proposal(self, proposal: Proposal, min_gain: float, more_factors: bool) -> bool:
        trials = self.trials
        candidate = create_candidate(trials, proposal.structure)
        budget_fraction = trials.estimate_trial_floats(candidate) / max(trials.remaining_floats, 1)
        if proposal.relative_gain < max(min_gain, GAIN_PER_BUDGET_FRACTION * budget_fraction):
            return False
        if more_factors:  # New fields act through their pairs, which few factors cannot represent.
            candidate = add_factors(trials, candidate, scales_l2=False) or candidate
        return trials.try_candidate(candidate, MIN_STRUCTURE_GAIN)

    def try_sampler(self) -> None:
        """Run the sampler, on as many rows as it can afford. This must be the last stage."""
        trials = self.trials
        data = trials.data
        settings = trials.request.settings
        if not can_search(trials.request) or self.has_decisive_statistics:
            return
        structure = self.get_sampler_structure()
        n_planned = len(data.problem.encoder.transforms) - data.plan.n_optional_transforms
        row_limit = data.plan.sampler_row_limit * (n_planned / structure.n_transforms) ** 2
        n_rows = data.problem.statistics.n_rows
        if n_rows > MAX_HYBRID_MULTIPLE * row_limit:
            return
        # Imported here, so that an SGD run does not pay for the sampler's modules.
        from fieldwise.training.bayes.factory import SamplerFactory
        from fieldwise.training.bayes.pointwise import PointwiseSamplerFactory
        from fieldwise.training.hybrid import HybridFactory

        is_ranking = data.problem.loss.is_ranking
        if n_rows <= row_limit:
            factory_type = PointwiseSamplerFactory if is_ranking else SamplerFactory
            sampler = factory_type(data.target, settings)
            trials.try_solver(structure, sampler, sampler.epoch_limit)
        elif not is_ranking and is_overfitted(trials.best_run):  # The sampler regularizes better.
            hybrid = HybridFactory(data.target, settings, int(row_limit))
            trials.try_solver(structure, hybrid, hybrid.epoch_limit)

    def search_hyperparameters(self) -> None:
        """An expensive job gets trials only after some evidence that its pilot can be improved."""
        trials = self.trials
        request = trials.request
        is_small = self._is_small()
        if not can_search(request):
            if is_small:
                search_penalty_and_rates(trials, is_small)
            return
        has_evidence = self.has_changed_structure or self._has_few_factors
        if not (is_small or self._is_cheap or has_evidence or is_underfitted(trials.best_run)):
            return
        grows_first = self._has_few_factors and not self._statistics_gain
        if grows_first:
            search_factor_count(trials)
        search_penalty_and_rates(trials, is_small)
        if not grows_first and not self.has_decisive_statistics:
            search_factor_count(trials)
