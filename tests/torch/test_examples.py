import pytest


def test_movielens_approaches_the_published_auc(import_script, shared):
    example = import_script("examples/movielens")
    result = example.run_experiment(*example.read_ratings(shared / "ml-100k"), seed=0)
    # With the 10,000 test rows of one split, the AUC has a standard error of 0.005.
    assert result.test_auc == pytest.approx(example.PUBLISHED_RESULT.test_auc, abs=0.012)


def test_the_layer_trains_as_the_input_of_an_mlp(import_script):
    assert import_script("examples/neural_ffm").main() > 0.72


def test_the_step_benchmark_runs(import_script, monkeypatch):
    benchmark = import_script("benchmarks/torch_step")
    monkeypatch.setattr(benchmark, "N_FEATURES", 6000)
    assert sum(benchmark.compute_field_sizes(39)) == 6000
    speedups = benchmark.measure_speedups(n_fields=4, n_factors=4, device="cpu", zipf_exponent=1.05)
    assert set(speedups) == {"baseline", "dense", "sparse"}
