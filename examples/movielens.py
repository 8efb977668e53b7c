"""The published PyTorch FFM experiment on MovieLens 100K: will a user rate a film above 3?

python examples/movielens.py [DIRECTORY] [--splits 5]

With no directory, the data is downloaded from GroupLens.
"""

import argparse
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fieldwise import FieldwiseError
from fieldwise.datasets import load_movielens
from fieldwise.torch import FieldAwareFactorizationMachineModel
from fieldwise.training.metrics import auc

# The hyperparameters of the published experiment.
EMBED_DIM = 10
LEARNING_RATE = 0.003
WEIGHT_DECAY = 1e-5
BATCH_SIZE = 512

EARLY_STOPPING_EPOCHS = 3  # Stop after this many epochs without a higher validation AUC.
MAX_EPOCHS = 30  # Early stopping normally ends a run well before this.


class ExperimentResult(NamedTuple):
    best_epoch: float
    training_loss: float  # The mean over that epoch's steps.
    validation_auc: float
    test_auc: float


PUBLISHED_RESULT = ExperimentResult(
    best_epoch=6, training_loss=0.48356, validation_auc=0.78662, test_auc=0.78931
)


def read_ratings(directory: str | None) -> tuple[Tensor, Tensor]:
    """Return the zero-based user and item ids, and the labels."""
    ratings = load_movielens(directory)
    ids = ratings.select("user_id", "item_id").to_numpy() - 1
    return torch.tensor(ids), torch.tensor(ratings["label"].to_numpy()).float()


def run_experiment(ids: Tensor, labels: Tensor, seed: int) -> ExperimentResult:
    """Train on 80% of the rows, select the epoch on 10%, and test on the rest."""
    torch.manual_seed(seed)
    n_rows = len(ids)
    split_indices = [n_rows * 8 // 10, n_rows * 9 // 10]
    training_rows, validation_rows, test_rows = torch.randperm(n_rows).tensor_split(split_indices)
    model = FieldAwareFactorizationMachineModel(ids.amax(0) + 1, embed_dim=EMBED_DIM)
    optimizer = torch.optim.Adam(
        model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )

    @torch.no_grad()
    def compute_auc(rows: Tensor) -> float:
        return auc(labels[rows].numpy(), model.logits(ids[rows]).numpy())

    best_result = ExperimentResult(best_epoch=0, training_loss=np.inf, validation_auc=0, test_auc=0)
    for epoch in range(1, MAX_EPOCHS + 1):
        loss_sum = 0.0
        for rows in training_rows[torch.randperm(len(training_rows))].split(BATCH_SIZE):
            optimizer.zero_grad()
            loss = binary_cross_entropy_with_logits(model.logits(ids[rows]), labels[rows])
            loss.backward()
            optimizer.step()
            loss_sum += loss.item() * len(rows)
        validation_auc = compute_auc(validation_rows)
        if validation_auc > best_result.validation_auc:
            mean_loss = loss_sum / len(training_rows)
            best_result = ExperimentResult(epoch, mean_loss, validation_auc, compute_auc(test_rows))
        elif epoch >= best_result.best_epoch + EARLY_STOPPING_EPOCHS:
            break
    return best_result


def print_result(name: str, result: ExperimentResult) -> None:
    best_epoch, *metrics = result
    print(f"{name:10}{best_epoch:12g}", *(f"{metric:14.5f}" for metric in metrics), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", nargs="?", help="the directory that contains u.data")
    parser.add_argument("--splits", type=int, default=5, choices=range(1, 101), metavar="N")
    options = parser.parse_args()
    try:
        ids, labels = read_ratings(options.directory)
    except FieldwiseError as error:
        raise SystemExit(str(error)) from None
    metric_names = "train log loss", "valid AUC", "test AUC"
    print(f"{'best epoch':>22}", *(f"{name:>14}" for name in metric_names))
    results = []
    for seed in range(options.splits):
        results.append(run_experiment(ids, labels, seed))
        print_result(f"split {seed}", results[-1])
    print_result("mean", ExperimentResult(*np.mean(results, axis=0)))
    print_result("published", PUBLISHED_RESULT)


if __name__ == "__main__":
    main()
