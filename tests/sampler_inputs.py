"""Tables, problems and Markov chains for the tests of the sampler."""

from itertools import product

import polars as pl

from fieldwise.kernels.solvers.gibbs_arrays import FACTOR_MULTIPLE, LINEAR
from fieldwise.training.bayes.chain import MarkovChain
from fieldwise.training.bayes.design_matrix import build_design_matrix
from fieldwise.training.preparation.loading import prepare_training_data
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.settings import Settings


def make_factorial_table(**value_counts):
    """Return a row for each combination of the columns' values, with alternating labels."""
    columns = [[f"{name}{i:02}" for i in range(count)] for name, count in value_counts.items()]
    table = pl.DataFrame(list(product(*columns)), schema=list(value_counts), orient="row")
    return table.with_columns(label=pl.int_range(pl.len()) % 2)


def build_problem(table, spec=None):
    request = TrainingRequest.open(table, spec, Settings(solver="bayes"))
    return prepare_training_data(request).problem


def build_design(problem):
    return build_design_matrix(problem, problem.examples.load_all().rows, with_pairs=True)


def create_chain(problem, padded_factors):
    """Return a chain that samples every component, with `padded_factors` for each field pair."""
    design = build_design(problem)
    chain = MarkovChain(design, problem.examples.load_all(), problem.loss, bias=0.0, seed=[0])
    chain.set_allocation(
        {
            component: FACTOR_MULTIPLE if g == LINEAR else padded_factors
            for component, (_, g) in enumerate(design.components)
        }
    )
    return chain


def run_sweeps(chain, sweep_count):
    for _ in range(sweep_count):
        chain.run_sweep(check_cancelled=lambda: None)
