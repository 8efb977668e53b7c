"""Test the Triton kernels on a GPU, then time them. It needs no Polars, pytest or data files.

PYTHONPATH=src python benchmarks/torch_gpu.py [--rows N ...] [--large DIRECTORY] [--checks-only]

The test suite runs the same checks under Triton's interpreter, with the CPU as the device.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_step import BaselineFFM, print_speedups, sample_zipf_ids

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.data.spec import DataSpec
from fieldwise.errors import FieldwiseError
from fieldwise.losses import Loss
from fieldwise.model.model import Model
from fieldwise.torch import FieldAwareFactorizationMachineModel, vectorized
from fieldwise.torch.gpu import operators
from fieldwise.torch.gpu.backend import GpuBackend
from fieldwise.torch.gpu.factory import create_gpu_backend_factory
from fieldwise.training.evaluation import evaluate
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings

Columns = dict[str, Int64Array]

# The synthetic click log.
MIN_FIELD_SIZE = 4  # The sizes of the fields rise geometrically from this one.
INTERACTION_RANK = 2  # Low enough for a model of 4 factors to represent.
INTERACTIONS_PER_FIELD = 2  # Only some pairs of fields interact.
EFFECT_SCALE = 0.8  # The standard deviation, in logits, of the main effects and of the pair term.
MEAN_LOGIT = -1.3  # Makes about a quarter of the labels positive.
TRAINING_ROWS_PER_VALIDATION_ROW = 5
MIN_VALIDATION_ROWS = 5000  # Limits the noise in the validation loss of a small fit.

# The checks.
CONTENDED_FIELD_SIZE = 3  # So small that the atomic additions of many rows collide.
KERNEL_BATCH_SIZE = 8191  # A multiple of no block size, so that the last block is masked.
FIT_ROW_COUNT = 50_000  # Enough to have hundreds of rows in flight.
MAX_CPU_LOSS_RATIO = 0.98  # To the constant's loss. Above it, a comparison would prove nothing.
MIN_IMPROVEMENT_RATIO = 0.8  # Of the GPU's improvement on the constant's loss to the CPU's.

# The timings.
REFERENCE_FIELD_COUNT = 39
REFERENCE_MAX_FIELD_SIZE = 300_000
LARGE_SETS = "frappe_x1", "ml1m", "flights"
TIMED_EPOCHS = 4

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def standardize_values(values: Float64Array) -> Float64Array:
    return (values - values.mean()) / values.std()


def generate_clicks(n_rows: int, n_fields: int, max_field_size: int) -> tuple[Columns, Columns]:
    """Return training and validation columns like those of `ClickLog`, which needs Polars."""
    rng = np.random.default_rng(0)
    field_sizes = np.geomspace(MIN_FIELD_SIZE, max_field_size, n_fields).astype(int)
    n_validation_rows = max(n_rows // TRAINING_ROWS_PER_VALIDATION_ROW, MIN_VALIDATION_ROWS)
    ids = sample_zipf_ids(field_sizes, n_rows + n_validation_rows).T.copy()
    main_effects = sum(rng.normal(size=size)[ids[f]] for f, size in enumerate(field_sizes))
    interactions = np.zeros_like(main_effects)
    for _ in range(INTERACTIONS_PER_FIELD * n_fields):
        field_pair = rng.choice(n_fields, 2, replace=False)
        left, right = (
            rng.normal(size=(field_sizes[f], INTERACTION_RANK))[ids[f]] for f in field_pair
        )
        interactions += (left * right).sum(axis=1)
    effects = standardize_values(main_effects) + standardize_values(interactions)
    logits = EFFECT_SCALE * effects + MEAN_LOGIT
    columns = {f"c{f}": column for f, column in enumerate(ids)}
    columns["label"] = (rng.logistic(size=len(logits)) < logits).astype(int)
    training = {name: column[:n_rows] for name, column in columns.items()}
    validation = {name: column[n_rows:] for name, column in columns.items()}
    return training, validation


def check_kernels(device: str, widths: list[int], n_factors: int, batch_size: int) -> None:
    """Compare the kernels' scores and gradients with those of plain PyTorch in float64."""
    torch.manual_seed(0)
    field_sizes = [CONTENDED_FIELD_SIZE] * len(widths)
    ffm = FieldAwareFactorizationMachineModel(field_sizes, n_factors).ffm.to(device)
    ids = torch.randint(CONTENDED_FIELD_SIZE, (batch_size, sum(widths)), device=device)
    score_gradients = (torch.randn(batch_size) / batch_size).to(device)
    if max(widths) == 1:
        batch = ffm.prepare_batch(ids, values=None, widths=None)
    else:
        padded_ids = ids - 1
        batch = ffm.prepare_batch(padded_ids, torch.randn(ids.shape, device=device), widths)
    table = ffm.table.detach()
    float64_table = table.double().requires_grad_()
    expected_scores = vectorized.compute_pair_sum(float64_table, ffm.layout, batch, sparse=False)
    expected_scores.backward(score_gradients.double())

    assert_close(operators.compute_pair_sum(table, ffm.layout, batch), expected_scores.float())
    gradient = operators.compute_pair_gradient(
        table, ffm.layout, batch, score_gradients, slots=batch.features, n_slots=len(table)
    )
    assert_close(gradient, float64_table.grad.float())


def check_module(device: str, sparse: bool) -> None:
    """Compare the module with the baseline under autocast, both eager and compiled."""
    field_sizes = [2, 50, 7, 300, 9]
    baseline = BaselineFFM(field_sizes, embed_dim=10).to(device)
    module = FieldAwareFactorizationMachineModel(field_sizes, embed_dim=10, sparse=sparse)
    module.to(device).load_state_dict(baseline.state_dict())
    ids = torch.from_numpy(sample_zipf_ids(field_sizes, n_rows=1000)).to(device)
    expected = baseline(ids)
    expected.sum().backward()
    embedding_gradients = [embedding.weight.grad for embedding in baseline.ffm.embeddings]
    expected_gradient = torch.stack(embedding_gradients, dim=1)
    for predict in module, torch.compile(module):
        module.zero_grad()
        with torch.autocast(ids.device.type):
            actual = predict(ids)
        actual.sum().backward()
        assert_close(actual, expected)
        table_gradient = module.ffm.table.grad.to_dense()
        assert_close(module.ffm.layout.get_factor_view(table_gradient), expected_gradient)


def get_best_loss(model: Model) -> float:
    """Return the lowest primary metric among the model's epochs."""
    return min(epoch[model.target.loss.primary_metric] for epoch in model.training["history"])


def compute_constant_loss(loss: Loss, labels: Int64Array) -> float:
    """Return the primary metric of the best constant score."""
    score = loss.compute_initial_score(label_sum=labels.sum(), weight_sum=len(labels))
    metric, _ = loss.compute_primary_metric(float(loss.compute_losses(labels, score).mean()))
    return metric


def check_fit(device: str, n_rows: int, spec: DataSpec, settings: Settings) -> None:
    """Check that a GPU fit improves on the best constant nearly as much as a CPU fit does."""
    training, validation = generate_clicks(n_rows, n_fields=4, max_field_size=12)
    # With every hyperparameter set, and no crosses, only the steps differ.
    cpu_settings = replace(
        settings, solver="sgd", n_factors=4, learning_rate=0.5, l2=1.0, threads=1
    )
    gpu_settings = replace(cpu_settings, backend=partial(GpuBackend, device=torch.device(device)))
    spec = replace(spec, crosses=None)
    cpu_model = fit(training, spec, cpu_settings, validation)
    cpu_loss = get_best_loss(cpu_model)
    gpu_loss = get_best_loss(fit(training, spec, gpu_settings, validation))
    constant_loss = compute_constant_loss(cpu_model.target.loss, validation["label"])
    message = f"{constant_loss=}, {cpu_loss=}, {gpu_loss=}"
    assert cpu_loss < MAX_CPU_LOSS_RATIO * constant_loss, message
    assert constant_loss - gpu_loss > MIN_IMPROVEMENT_RATIO * (constant_loss - cpu_loss), message


def run_checks(device: str) -> None:
    for widths in [1] * 4, [1] * 39, [1, 4, 1, 2, 1, 1, 1, 1, 3]:
        for n_factors in 1, 4, 10:
            check_kernels(device, widths, n_factors, KERNEL_BATCH_SIZE)
    for sparse in False, True:
        check_module(device, sparse)
    for spec in DataSpec(), DataSpec(task="regression", fields={"both": ["c0", "c1"]}):
        for family in "ffm", "fm", "linear":
            check_fit(device, FIT_ROW_COUNT, spec, Settings(family=family, max_epochs=3))
    print("All checks passed.", flush=True)


def read_large_set(path: Path) -> list[dict[str, Any]]:
    """Return the training, validation and test columns of a table with a column `part`."""
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    parts = table["part"].to_numpy()
    columns = {name: table[name].to_numpy() for name in table.column_names if name != "part"}
    return [
        {name: values[parts == part] for name, values in columns.items()}
        for part in ("train", "valid", "test")
    ]


def compare_devices(name: str, device: str, parts: list[dict[str, Any]], spec: DataSpec) -> None:
    """Print the speed of an epoch at k = 4, and the time and test loss of SGD's default fit."""
    training, validation, test = parts
    results = []
    for backend in None, create_gpu_backend_factory(device):
        settings = Settings(solver="sgd", backend=backend)
        # Without a search. The first epoch includes compilation, and the upload of the rows.
        fixed = replace(settings, n_factors=4, effort=0.01, max_epochs=TIMED_EPOCHS, patience=9)
        history = fit(training, spec, fixed, validation).training["history"]
        epoch_seconds = np.median([epoch["seconds"] for epoch in history[1:]])
        start_time = time.perf_counter()
        model = fit(training, spec, settings, validation)
        seconds = time.perf_counter() - start_time
        loss = evaluate(model, test)["logloss"]
        results.append((seconds, loss))
        print(
            f"{name}, {device if backend else 'cpu'}: "
            f"{len(training['label']) / epoch_seconds / 1e6:.1f}M rows/s by the epoch; default fit "
            f"{seconds:.1f} s, test log loss {loss:.5f}, k = {model.parameters.n_factors}, "
            f"{model.encoder.n_fields} fields",
            flush=True,
        )
    (cpu_seconds, cpu_loss), (gpu_seconds, gpu_loss) = results
    print(f"  {cpu_seconds / gpu_seconds:.2f}x as fast; loss {gpu_loss / cpu_loss - 1:+.2%}")


def compare_on_clicks(device: str, n_rows: int) -> None:
    training, held_out = generate_clicks(n_rows, REFERENCE_FIELD_COUNT, REFERENCE_MAX_FIELD_SIZE)
    validation, test = ({name: x[start::2] for name, x in held_out.items()} for start in (0, 1))
    spec = DataSpec(columns={name: "category" for name in training if name != "label"})
    compare_devices(f"{n_rows:,} clicks", device, [training, validation, test], spec)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--large", type=Path, help=f"a directory with {', '.join(LARGE_SETS)}")
    parser.add_argument("--checks-only", action="store_true")
    options = parser.parse_args()
    try:
        create_gpu_backend_factory(options.device)
    except FieldwiseError as error:
        raise SystemExit(str(error)) from None
    print(torch.cuda.get_device_name(options.device), "with torch", torch.__version__)
    run_checks(options.device)
    if options.checks_only:
        return
    print_speedups(options.device)
    for name in LARGE_SETS if options.large else ():
        parts = read_large_set(options.large / f"{name}.parquet")
        compare_devices(name, options.device, parts, DataSpec())
    for n_rows in options.rows:
        compare_on_clicks(options.device, n_rows)


if __name__ == "__main__":
    main()
