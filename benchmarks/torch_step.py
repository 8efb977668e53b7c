"""Time a training step of fieldwise.torch against one table per field and a loop over pairs.

python benchmarks/torch_step.py [--device cuda] [--threads N]

Every figure is a ratio of median times from one run, in which the implementations alternate.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

from fieldwise.arrays import Int64Array
from fieldwise.torch import FieldAwareFactorizationMachineModel, LazyAdam, vectorized
from fieldwise.torch.feature_batch import FeatureBatch

# The workload, as docs/pytorch.md reports it.
N_FEATURES = 100_000
FIELD_AND_FACTOR_COUNTS = ((39, 4), (39, 10), (2, 4), (2, 10))
CPU_BATCH_SIZE = 2048
GPU_BATCH_SIZE = 8192
ZIPF_EXPONENT = 1.05  # A few ids are in most rows, as in a click log.
POSITIVE_RATE = 0.25  # Arbitrary: the labels do not affect the time.
CLICK_LOG_SIZE_RATIO = 5000  # Of the largest field to the smallest.
USER_ITEM_SIZE_RATIO = 2  # The same ratio for two fields, which are of similar size.

SLOW_STEP_COUNT = 7  # The baseline's step is slow with many fields on the CPU.
FAST_STEP_COUNT = 40  # Short steps need more samples for a stable median.
WARMUP_STEP_COUNT = 2  # Excluded from the median, as they include compilation and allocation.


class BaselineFFM(nn.Module):
    """The usual formulation. Its `state_dict` has the keys of torchfm's."""

    def __init__(self, field_dims: Sequence[int], embed_dim: int) -> None:
        super().__init__()
        n_features = sum(field_dims)
        offsets = torch.tensor([0, *field_dims[:-1]]).cumsum(0)
        self.register_buffer("offsets", offsets, persistent=False)
        self.linear = nn.Module()
        self.linear.fc = nn.Embedding(n_features, 1)
        self.linear.bias = nn.Parameter(torch.zeros(1))
        self.ffm = nn.Module()
        self.ffm.embeddings = nn.ModuleList(nn.Embedding(n_features, embed_dim) for _ in field_dims)
        nn.init.zeros_(self.linear.fc.weight)
        for embedding in self.ffm.embeddings:
            nn.init.xavier_uniform_(embedding.weight)

    def compute_pair_products(self, x: Tensor) -> Tensor:
        features = x + self.offsets
        vectors = [embedding(features) for embedding in self.ffm.embeddings]
        field_pairs = combinations(range(len(vectors)), 2)
        return torch.stack([vectors[g][:, f] * vectors[f][:, g] for f, g in field_pairs], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        linear_term = self.linear.fc(x + self.offsets).sum((1, 2)) + self.linear.bias
        return torch.sigmoid(linear_term + self.compute_pair_products(x).sum((1, 2)))


class VectorizedFFM(FieldAwareFactorizationMachineModel):
    """Optimized plain PyTorch: one table, no loop, and no validation of the ids."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        ffm = self.ffm
        batch = FeatureBatch(x + ffm.offsets, values=None, widths=[1] * ffm.num_fields)
        pair_term = vectorized.compute_pair_sum(ffm.table, ffm.layout, batch, sparse=False)
        return torch.sigmoid(self.linear.score_batch(batch).squeeze(1) + pair_term)


def compute_field_sizes(n_fields: int) -> list[int]:
    """Return sizes in a geometric progression that sum to `N_FEATURES`."""
    size_ratio = CLICK_LOG_SIZE_RATIO if n_fields > 2 else USER_ITEM_SIZE_RATIO
    relative_sizes = np.geomspace(1, size_ratio, n_fields)
    sizes = np.ceil(relative_sizes / relative_sizes.sum() * N_FEATURES).astype(int)
    sizes[-1] -= sizes.sum() - N_FEATURES
    return sizes.tolist()


def sample_zipf_ids(
    field_sizes: Sequence[int], n_rows: int, exponent: float = ZIPF_EXPONENT, seed: int = 0
) -> Int64Array:
    """Return ids of shape (n_rows, n_fields). An `exponent` of 0 makes them uniform."""
    rng = np.random.default_rng(seed)
    columns = []
    for size in field_sizes:
        cumulative_weights = np.cumsum(np.arange(1.0, size + 1) ** -exponent)
        thresholds = rng.random(n_rows) * cumulative_weights[-1]
        columns.append(np.searchsorted(cumulative_weights, thresholds))
    return np.column_stack(columns)


def create_step_timer(
    module: nn.Module, create_optimizer: Callable[..., torch.optim.Optimizer]
) -> Callable[[Tensor, Tensor], float]:
    """Return a function that trains `module` on one batch and returns the elapsed seconds."""
    optimizer = create_optimizer(module.parameters())

    def time_step(ids: Tensor, labels: Tensor) -> float:
        start_time = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy(module(ids), labels).backward()
        optimizer.step()
        if ids.is_cuda:
            torch.cuda.synchronize(ids.device)
        return time.perf_counter() - start_time

    return time_step


def measure_speedups(
    n_fields: int, n_factors: int, device: str, zipf_exponent: float
) -> dict[str, float]:
    """Return the baseline's step time divided by that of each implementation."""
    is_cpu = device == "cpu"
    field_sizes = compute_field_sizes(n_fields)
    fused_adam = partial(torch.optim.Adam, fused=True)
    baseline = BaselineFFM(field_sizes, n_factors)
    dense_module = FieldAwareFactorizationMachineModel(field_sizes, n_factors)
    sparse_module = FieldAwareFactorizationMachineModel(field_sizes, n_factors, sparse=True)
    timers = {
        "baseline": create_step_timer(baseline.to(device), fused_adam),
        "dense": create_step_timer(dense_module.to(device), fused_adam),
        "sparse": create_step_timer(sparse_module.to(device), LazyAdam),
    }
    if not is_cpu:
        compiled_module = torch.compile(VectorizedFFM(field_sizes, n_factors).to(device))
        timers["compiled"] = create_step_timer(compiled_module, fused_adam)

    batch_size = CPU_BATCH_SIZE if is_cpu else GPU_BATCH_SIZE
    step_count = SLOW_STEP_COUNT if n_fields > 2 and is_cpu else FAST_STEP_COUNT
    durations: dict[str, list[float]] = {name: [] for name in timers}
    for seed in range(step_count):
        ids = torch.from_numpy(sample_zipf_ids(field_sizes, batch_size, zipf_exponent, seed))
        ids = ids.to(device)
        labels = (torch.rand(batch_size, device=device) < POSITIVE_RATE).float()
        for name, time_step in timers.items():
            durations[name].append(time_step(ids, labels))
    medians = {
        name: statistics.median(seconds[WARMUP_STEP_COUNT:]) for name, seconds in durations.items()
    }
    return {name: medians["baseline"] / median for name, median in medians.items()}


def print_speedups(device: str, zipf_exponent: float = ZIPF_EXPONENT) -> None:
    print(f"Speed of a step against the baseline: {device}, {torch.get_num_threads()} threads")
    print("Dense: both use Adam(fused=True). Sparse: sparse=True with LazyAdam.")
    for n_fields, n_factors in FIELD_AND_FACTOR_COUNTS:
        speedups = measure_speedups(n_fields, n_factors, device, zipf_exponent)
        line = f"{n_fields:2} fields, k = {n_factors:2}: "
        line += f"dense {speedups['dense']:5.1f}x, sparse {speedups['sparse']:5.1f}x"
        if "compiled" in speedups:
            line += f"; dense against torch.compile {speedups['dense'] / speedups['compiled']:.1f}x"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--skew", type=float, default=ZIPF_EXPONENT, help="Zipf exponent of the ids; 0 is uniform"
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print_speedups(options.device, options.skew)


if __name__ == "__main__":
    main()
