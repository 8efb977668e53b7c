from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from fieldwise import FieldwiseError
from fieldwise.torch import FieldAwareFactorizationMachineModel as FFM
from fieldwise.torch import LazyAdam
from fieldwise.torch.optim import coalesce_gradient


def run_step(module, optimizer, *batches):
    optimizer.zero_grad()
    for ids in batches:
        module(ids).square().sum().backward()
    optimizer.step()


def make_sparse_gradient(row_indices, row_gradients):
    """Return a gradient without the `is_coalesced` flag, as autograd leaves it."""
    indices = torch.tensor([row_indices])
    gradient = torch.sparse_coo_tensor(indices, row_gradients, (8, 2), check_invariants=True)
    assert not gradient.is_coalesced()
    return gradient


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # In place, and gathered.
def test_steps_match_adam_if_every_feature_is_in_the_batch(dtype):
    sparse_module = FFM([3] * 5, embed_dim=4, sparse=True).to(dtype)
    dense_module = FFM([3] * 5, embed_dim=4).to(dtype)
    dense_module.load_state_dict(sparse_module.state_dict())
    options = {"lr": 0.05, "weight_decay": 0.1, "betas": (0.8, 0.9)}
    lazy_adam = LazyAdam(sparse_module.parameters(), **options)
    adam = torch.optim.Adam(dense_module.parameters(), **options)
    for batch_count in 1, 2, 1:  # Two batches make a gradient with duplicate indices.
        batches = torch.randint(3, (batch_count, 60, 5))
        run_step(sparse_module, lazy_adam, *batches)
        run_step(dense_module, adam, *batches)
        saved_state = deepcopy(lazy_adam.state_dict())
        lazy_adam = LazyAdam(sparse_module.parameters())
        lazy_adam.load_state_dict(saved_state)
    assert_close(sparse_module.state_dict(), dense_module.state_dict())


def test_table_rows_outside_the_batch_are_unchanged():
    module = FFM([2] * 4, sparse=True)
    optimizer = LazyAdam(module.parameters(), weight_decay=0.1)
    run_step(module, optimizer, torch.zeros(1, 4).long())
    previous_table = module.ffm.table.detach().clone()
    run_step(module, optimizer, torch.ones(1, 4).long())
    assert (module.ffm.table != previous_table).any(1).tolist() == [False, True] * 4


def test_a_sorted_gradient_is_coalesced_without_a_copy():
    values = torch.randn(3, 2)
    row_indices, row_gradients = coalesce_gradient(make_sparse_gradient([1, 4, 6], values))
    assert row_indices.tolist() == [1, 4, 6]
    assert row_gradients.data_ptr() == values.data_ptr()


@pytest.mark.parametrize("indices", [[6, 1, 4, 0], [1, 4, 4, 6], [4, 1, 4, 1]])
def test_coalescing_matches_pytorch(indices):
    gradient = make_sparse_gradient(indices, torch.randn(4, 2))
    expected = gradient.coalesce()
    assert_close(coalesce_gradient(gradient), (expected.indices()[0], expected.values()))


def test_a_gradient_with_two_sparse_dimensions_is_rejected():
    with pytest.raises(FieldwiseError, match="2 sparse dimensions"):
        coalesce_gradient(torch.eye(2).to_sparse())


@pytest.mark.parametrize(
    ("name", "value"),
    [("lr", -1), ("lr", float("nan")), ("betas", (0.9, 1)), ("eps", 0), ("weight_decay", -1)],
)
def test_invalid_hyperparameters_are_rejected(name, value):
    with pytest.raises(FieldwiseError) as error:
        LazyAdam(FFM([2, 2]).parameters(), **{name: value})
    assert f"{name}={value}" in str(error.value)


def test_a_transposed_gradient_gets_the_step_of_adam():
    gradient = torch.randn(5, 8).T
    parameters = [torch.nn.Parameter(torch.zeros(8, 5)) for _ in range(2)]
    for parameter, optimizer_type in zip(parameters, [LazyAdam, torch.optim.Adam]):
        parameter.grad = gradient
        optimizer_type([parameter], lr=0.1).step()
    assert_close(*parameters)
