"""The FFM layer as the input of an MLP, trained on a synthetic click log.

python examples/neural_ffm.py
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from fieldwise.datasets import make_clicks
from fieldwise.torch import FeaturesLinear, FieldAwareFactorizationMachine
from fieldwise.training.metrics import auc

# Small enough to train in seconds on a CPU.
TRAINING_ROW_COUNT = 25_000
VALIDATION_ROW_COUNT = 5000
EPOCH_COUNT = 3

BATCH_SIZE = 250  # Divides TRAINING_ROW_COUNT, so that BatchNorm gets no short final batch.
LEARNING_RATE = 0.003  # As in movielens.py.


class NeuralFFM(nn.Module):
    def __init__(self, field_dims: list[int], embed_dim: int = 4, hidden_dim: int = 32) -> None:
        super().__init__()
        self.linear = FeaturesLinear(field_dims)
        self.ffm = FieldAwareFactorizationMachine(field_dims, embed_dim)
        pair_count = len(field_dims) * (len(field_dims) - 1) // 2
        input_dim = pair_count * embed_dim
        self.mlp = nn.Sequential(
            nn.Flatten(),
            nn.BatchNorm1d(input_dim),
            nn.Linear(input_dim, hidden_dim),
            nn.ReLU(),
            nn.Linear(hidden_dim, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.linear(x) + self.mlp(self.ffm(x))).squeeze(1)


def main() -> float:
    """Train the model, and return its final validation AUC."""
    torch.manual_seed(0)
    clicks = make_clicks(TRAINING_ROW_COUNT + VALIDATION_ROW_COUNT, fields=6, largest=50)
    ids = torch.tensor(clicks.drop("label").to_numpy()).long()
    labels = torch.tensor(clicks["label"].to_numpy()).float()
    model = NeuralFFM((ids.amax(0) + 1).tolist())
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    for epoch in range(1, EPOCH_COUNT + 1):
        model.train()
        for rows in torch.randperm(TRAINING_ROW_COUNT).split(BATCH_SIZE):
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(model(ids[rows]), labels[rows]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            logits = model(ids[TRAINING_ROW_COUNT:])
        validation_auc = auc(labels[TRAINING_ROW_COUNT:].numpy(), logits.numpy())
        print(f"epoch {epoch}: validation AUC {validation_auc:.4f}")
    return validation_auc


if __name__ == "__main__":
    main()
