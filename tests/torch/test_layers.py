import json
import math
import pickle
from collections import Counter
from copy import deepcopy
from functools import partial
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fieldwise import FieldwiseError
from fieldwise.torch import FeaturesLinear
from fieldwise.torch import FieldAwareFactorizationMachineModel as FFM

assert_close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="module")
def create_baseline(import_script):
    return import_script("benchmarks/torch_step").BaselineFFM


def sample_ids(field_dims, batch_size):
    return torch.stack([torch.randint(size, (batch_size,)) for size in field_dims], dim=1)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("n_fields", "embed_dim"), [(2, 10), (3, 4), (4, 1), (5, 4), (9, 10), (13, 16)]
)
def test_outputs_and_gradients_match_the_baseline(create_baseline, n_fields, embed_dim, sparse):
    field_dims = [2 + 3 * f for f in range(n_fields)]
    baseline = create_baseline(field_dims, embed_dim)
    module = FFM(field_dims, embed_dim, sparse=sparse)
    for parameter in baseline.linear.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    module.load_state_dict(baseline.state_dict())
    ids = sample_ids(field_dims, 33)
    for forward, baseline_forward in [
        (module.ffm, baseline.compute_pair_products),
        (module, baseline),
    ]:
        module.zero_grad()
        baseline.zero_grad()
        actual = forward(ids)
        expected = baseline_forward(ids)
        assert_close(actual, expected)
        output_gradients = torch.randn_like(actual)
        actual.backward(output_gradients)
        expected.backward(output_gradients)
        assert module.ffm.table.grad.is_sparse == sparse
        expected_gradient = torch.zeros_like(module.ffm.table)  # It stays zero in the padding.
        field_gradients = [embedding.weight.grad for embedding in baseline.ffm.embeddings]
        module.ffm.layout.get_factor_view(expected_gradient)[:] = torch.stack(field_gradients, 1)
        assert expected_gradient.abs().max() > 0.01
        assert_close(module.ffm.table.grad.to_dense(), expected_gradient)
    assert_close(module.linear.fc.weight.grad.to_dense(), baseline.linear.fc.weight.grad)
    assert_close(module.linear.bias.grad, baseline.linear.bias.grad)
    assert_close(module.logits(ids).sigmoid(), module(ids))


def list_entries(ffm, row_ids, row_values, widths):
    """Return one row's (field, feature, value) entries, with mean pooling applied."""
    column_fields = np.repeat(np.arange(len(widths)), widths)
    columns = [(f, i, value) for f, i, value in zip(column_fields, row_ids, row_values) if i >= 0]
    id_counts = Counter(f for f, _, _ in columns)
    return [
        (f, sum(ffm.field_dims[:f]) + i, value / (id_counts[f] if ffm.pooling[f] == "mean" else 1))
        for f, i, value in columns
    ]


def compute_reference_outputs(module, ids, values, widths):
    """Return the logits, summed pair by pair, and the pooled vectors, in float64."""
    factors = module.ffm.factors.double()
    linear = module.linear.fc.weight.double()[:, 0]
    pooled = factors.new_zeros(len(ids), len(widths), *factors.shape[1:])
    zero = 0 * (factors.sum() + values.sum())  # Connects even an empty row to the autograd graph.
    logits = []
    for r, row_ids in enumerate(ids.tolist()):
        entries = list_entries(module.ffm, row_ids, values[r], widths)
        pair_term = sum(
            factors[i, g] @ factors[j, f] * value_i * value_j
            for (f, i, value_i), (g, j, value_j) in combinations(entries, 2)
        )
        logits.append(zero + pair_term + sum(linear[i] * value for _, i, value in entries))
        for f, i, value in entries:
            pooled[r, f] += value * factors[i]
    return torch.stack(logits), pooled


@given(
    fields=st.lists(
        st.tuples(st.integers(1, 3), st.sampled_from(["sum", "mean"])), min_size=1, max_size=6
    ),
    embed_dim=st.sampled_from([1, 4, 7, 8]),
    variant=st.sampled_from(["dense", "sparse", "float64", "trainable values"]),
    seed=st.integers(0, 1000),
)
def test_pooled_fields_and_values_match_the_formula(fields, embed_dim, variant, seed):
    torch.manual_seed(seed)
    widths, pooling = zip(*fields)
    module = FFM([3] * len(fields), embed_dim, pooling=pooling, sparse=variant == "sparse")
    if variant == "float64":
        module = module.double()
    torch.nn.init.normal_(module.linear.fc.weight)
    ids = torch.randint(-1, 3, (3, sum(widths)))
    values = torch.tensor([1, 1, 0, -0.5, 1.5])[torch.randint(5, ids.shape)]
    leaf_tensors = [module.ffm.table]
    if variant == "trainable values":
        leaf_tensors.append(values.requires_grad_())

    logits = module.logits(ids, values, widths)
    expected_logits, pooled = compute_reference_outputs(module, ids, values, widths)
    assert_close(logits.double(), expected_logits)
    logit_gradients = torch.randn(len(ids))
    gradients = torch.autograd.grad((logits * logit_gradients).sum(), leaf_tensors)
    expected_gradients = torch.autograd.grad(
        (expected_logits * logit_gradients).sum(), leaf_tensors
    )
    assert_close([gradient.to_dense() for gradient in gradients], expected_gradients)
    f, g = torch.triu_indices(len(widths), len(widths), offset=1)
    assert_close(module.ffm(ids, values, widths).double(), pooled[:, f, g] * pooled[:, g, f])


def test_initial_linear_weights_are_zero_and_factors_are_xavier_uniform():
    module = FFM([400, 300, 200, 100], embed_dim=10)
    bound = math.sqrt(6 / (1000 + 10))
    assert not any(parameter.any() for parameter in module.linear.parameters())
    assert module.ffm.factors.shape == (1000, 4, 10)
    assert module.ffm.factors.abs().max().item() == pytest.approx(bound, rel=1e-3)
    assert module.ffm.factors.std().item() == pytest.approx(bound / math.sqrt(3), rel=0.02)


def test_the_linear_layer_has_output_dim_columns():
    layer = FeaturesLinear(np.array([3, 4]), output_dim=5)
    assert layer(sample_ids([3, 4], 7)).shape == (7, 5)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("batch_size", [0, 1])
def test_empty_and_single_row_batches_keep_their_shape(batch_size, sparse):
    module = FFM([3] * 5, sparse=sparse)
    ids = sample_ids([3] * 5, batch_size)
    assert module.ffm(ids).shape == (batch_size, 10, 10)
    assert module(ids).shape == (batch_size,)
    assert module(ids, torch.rand(ids.shape), widths=[1] * 5).shape == (batch_size,)
    module(ids).sum().backward()
    assert module.ffm.table.grad.to_dense().any() == bool(batch_size)


def test_a_sparse_gradient_has_only_the_features_of_the_batch():
    module = FFM([100] * 4, sparse=True)
    ids = torch.tensor([[5, -1, 1, 2, 3], [5, 6, -1, 2, 4]])
    module(ids, widths=[2, 1, 1, 1]).sum().backward()
    for parameter in module.ffm.table, module.linear.fc.weight:
        assert parameter.grad.coalesce().indices().tolist() == [[5, 6, 101, 202, 303, 304]]


def test_an_initializer_may_fill_the_padding():
    module = FFM([3] * 5, embed_dim=3)
    torch.nn.init.normal_(module.ffm.table)
    table = module.ffm.table.detach().clone()
    ids = sample_ids([3] * 5, batch_size=9)
    actual, expected = module.ffm.summed(ids), module.ffm(ids).sum((1, 2))
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(x.sum(), module.ffm.table) for x in (actual, expected)))
    assert torch.equal(module.ffm.table, table)


@pytest.mark.parametrize(
    ("field_dims", "embed_dim", "message"),
    [
        ([5, 6, 7, 8], 10, "has embed_dim=12, and this module has embed_dim=10"),
        ([8, 7, 6, 5], 12, r"has field_dims=\[5, 6, 7, 8\], and this module"),
    ],
)
def test_a_checkpoint_of_the_same_shapes_but_other_arguments_is_refused(
    field_dims, embed_dim, message
):
    with pytest.raises(FieldwiseError, match=message):
        FFM(field_dims, embed_dim).load_state_dict(FFM([5, 6, 7, 8], 12).state_dict())


def test_weights_alone_are_refused_if_they_have_more_factors():
    weights = dict(FFM([5] * 4, 12).named_parameters())
    FFM([5] * 4, 12).load_state_dict(weights)
    with pytest.raises(FieldwiseError, match="more factors than this module's embed_dim=10"):
        FFM([5] * 4, 10).load_state_dict(weights)


@pytest.mark.parametrize("method", ["load", "assign", "reset"])
def test_a_module_built_on_the_meta_device_works_once_it_has_weights(method):
    create_module = partial(FFM, [5, 6, 7, 8], embed_dim=3, pooling="mean")
    source = create_module()
    with torch.device("meta"):
        module = create_module()
    if method != "assign":
        module.to_empty(device="cpu")
        for tensor in *module.buffers(), *module.parameters():
            tensor.detach().fill_(0 if method == "load" else 7)
    if method == "reset":
        module.linear.reset_parameters()
        module.ffm.reset_parameters()
        source.load_state_dict(module.state_dict())
    else:
        module.load_state_dict(source.state_dict(), assign=method == "assign")
    ids = sample_ids([5, 5, 6, 7, 8], batch_size=9)
    assert_close(module(ids, widths=[2, 1, 1, 1]), source(ids, widths=[2, 1, 1, 1]))


def test_the_state_dict_keys_are_stable():
    assert list(FFM([3, 4]).state_dict()) == [
        "linear.bias", "linear.field_sizes", "linear.fc.weight",
        "ffm.field_sizes", "ffm.factor_count", "ffm.lines.weight",
    ]  # fmt: skip


def test_a_real_torchfm_checkpoint_reproduces_its_scores(shared):
    stem = shared / "golden" / "torchfm_ffm"
    module = FFM(**json.loads(stem.with_suffix(".json").read_text()))
    module.load_state_dict(torch.load(stem.with_suffix(".pt")))
    ids = np.loadtxt(stem.with_suffix(".test.csv"), np.int64, delimiter=",", skiprows=1)
    expected = np.loadtxt(stem.with_suffix(".expected.txt"), np.float32)
    assert_close(module(torch.tensor(ids)), torch.tensor(expected))


def test_checkpoints_load_inside_a_parent_module(create_baseline):
    baseline = create_baseline([3] * 4, embed_dim=5)
    ids = sample_ids([3] * 4, 6)
    torchfm_state = torch.nn.Sequential(baseline).state_dict()
    converted = torch.nn.Sequential(FFM([3] * 4, embed_dim=5))
    converted.load_state_dict(torchfm_state)
    reloaded = torch.nn.Sequential(FFM([3] * 4, embed_dim=5))
    reloaded.load_state_dict(converted.state_dict())
    assert_close(reloaded(ids), baseline(ids))
    assert "0.ffm.embeddings.0.weight" in torchfm_state  # The caller's dict is unchanged.


@pytest.mark.parametrize(("field_dims", "embed_dim"), [([3] * 4, 6), ([4] * 3, 5)])
def test_a_torchfm_checkpoint_of_another_shape_is_rejected(create_baseline, field_dims, embed_dim):
    state = create_baseline([3] * 4, embed_dim=5).state_dict()
    with pytest.raises(FieldwiseError, match=r"has 4 tables of shape \(12, 5\).* Build it"):
        FFM(field_dims, embed_dim).load_state_dict(state)


def copy_by_pickling(module):
    return pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize("copy_module", [deepcopy, copy_by_pickling])
def test_a_copy_keeps_its_task_and_loads_torchfm_checkpoints(create_baseline, copy_module):
    baseline = create_baseline([3] * 4, embed_dim=5)
    ids = sample_ids([3] * 4, 6)
    module = copy_module(FFM([3] * 4, embed_dim=5, task="regression"))  # The original is freed.
    module.load_state_dict(baseline.state_dict())
    assert_close(module(ids).sigmoid(), baseline(ids))
