"""Estimate the work of training, in floats read, and decide what a search can afford."""

from fieldwise.kernels.base.layout import compute_row_stride
from fieldwise.training.base.problem import Problem
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.hyperparameters import SMALL_JOB_FLOATS

ENTRY_OVERHEAD_FLOATS = 64  # Shuffling and the linear step take as long as this many factors.
MIN_FLOATS_PER_ENTRY = 32  # The fixed cost of an entry in `is_small_job`.
# The work that a search may do at an effort of 1. A core reads about 5e9 floats a second.
BUDGET_FLOATS_PER_ROW = 80_000
MIN_BUDGET_FLOATS = 3e10
SLATE_STEP_COST = 1.7  # Relative to other steps, as a row of a slate is scored twice.
# A job is cheap below either size, so that trials need no evidence that they can succeed.
CHEAP_FLOATS_PER_ROW = 3000
CHEAP_EPOCH_FLOATS = 2e9
# A search runs on a sample of at most these sizes, if the data is several times as large.
SAMPLE_ROWS = 2_500_000
SAMPLE_EPOCH_FLOATS = 1e10
MIN_SAMPLING_RATIO = 3


def estimate_row_floats(row_length: float, n_fields: int, n_factors: int) -> float:
    """Return the work of one SGD step."""
    return row_length * (compute_row_stride(n_fields, n_factors) + ENTRY_OVERHEAD_FLOATS)


def estimate_epoch_floats(problem: Problem, n_factors: int) -> float:
    return estimate_row_floats(problem.statistics.n_entries, problem.n_fields, n_factors)


def compute_budget(problem: Problem, settings: Settings) -> float:
    budget = max(BUDGET_FLOATS_PER_ROW * problem.statistics.n_rows, MIN_BUDGET_FLOATS)
    return settings.effort * budget / (SLATE_STEP_COST if problem.loss.is_ranking else 1)


def is_small_job(problem: Problem, n_factors: int, settings: Settings) -> bool:
    """Whether a run is so short that repeating it is negligible."""
    floats_per_entry = max(problem.n_fields * n_factors, MIN_FLOATS_PER_ENTRY)
    return problem.statistics.n_entries * floats_per_entry <= SMALL_JOB_FLOATS * settings.effort


def is_cheap_job(problem: Problem, n_factors: int, settings: Settings) -> bool:
    max_floats = max(CHEAP_FLOATS_PER_ROW * problem.statistics.n_rows, CHEAP_EPOCH_FLOATS)
    return estimate_epoch_floats(problem, n_factors) <= max_floats * settings.effort**2


def choose_sample_size(problem: Problem, n_factors: int, settings: Settings) -> int:
    """Return the number of training rows to search on, which may be all."""
    n_rows = problem.statistics.n_rows
    row_floats = estimate_epoch_floats(problem, n_factors) / n_rows
    sample_size = int(settings.effort * min(SAMPLE_ROWS, SAMPLE_EPOCH_FLOATS / row_floats))
    return sample_size if n_rows > MIN_SAMPLING_RATIO * sample_size else n_rows
