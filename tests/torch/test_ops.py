"""The fused operator with autograd, torch.compile, autocast and DistributedDataParallel."""

from copy import deepcopy

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

from fieldwise import DataError, FieldwiseError
from fieldwise.torch import FieldAwareFactorizationMachineModel as FFM
from fieldwise.torch.field_module import validate_ids_op
from fieldwise.torch.ops import pair_gradient_op, pair_sum_op

N_FIELDS = 6
FIELD_SIZE = 5
FIELD_DIMS = [FIELD_SIZE] * N_FIELDS
POOLED_WIDTHS = [1, 2, 1, 1, 3, 1]


def sample_ids(batch_size=7, widths=None):
    return torch.randint(FIELD_SIZE, (batch_size, sum(widths) if widths else N_FIELDS))


def compute_output_and_gradients(forward, module, *inputs):
    """Call `forward`, which is `module` or wraps it, and backpropagate."""
    module.zero_grad()
    output = forward(*inputs)
    output.square().sum().backward()
    return [output, *(parameter.grad.to_dense() for parameter in module.parameters())]


@pytest.mark.parametrize("widths", [None, POOLED_WIDTHS])
def test_operators_pass_opcheck(widths):
    ffm = FFM(FIELD_DIMS, embed_dim=5).ffm
    ids = sample_ids(widths=widths)
    batch = ffm.prepare_batch(ids, values=None, widths=widths)
    torch.library.opcheck(pair_sum_op, (ffm.table, *batch, ffm.embed_dim), {"sparse": False})
    torch.library.opcheck(
        pair_gradient_op,
        (ffm.table.detach(), *batch, ffm.embed_dim),
        {"score_gradients": torch.rand(len(ids)), "slots": ids, "n_slots": FIELD_SIZE},
    )
    torch.library.opcheck(validate_ids_op, (ids[:, :N_FIELDS], ffm.field_sizes), {"min_id": 0})


def test_the_forward_pass_saves_no_tensor_of_pairs():
    module = FFM([5] * 12, embed_dim=8)
    ids = torch.randint(5, (500, 12))
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        pack_hook=lambda tensor: saved_sizes.append(tensor.numel()),
        unpack_hook=lambda packed: packed,
    ):
        module(ids)
    assert max(saved_sizes) <= max(ids.numel(), module.ffm.table.numel())


@pytest.mark.parametrize(
    ("sparse", "widths", "task"),
    [
        (False, None, "binary"),
        (False, None, "regression"),
        (False, POOLED_WIDTHS, "binary"),
        (True, None, "binary"),
    ],
)
def test_a_compiled_module_matches_and_validates_ids(sparse, widths, task):
    torch.compiler.reset()
    module = FFM(FIELD_DIMS, embed_dim=4, sparse=sparse, pooling="mean", task=task)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=not sparse)
    for batch_size in 7, 12:
        ids = sample_ids(batch_size, widths)
        actual = compute_output_and_gradients(compiled, module, ids, None, widths)
        assert_close(actual, compute_output_and_gradients(module, module, ids, None, widths))
    with pytest.raises(DataError, match="ids 0 to 4"):
        compiled(ids + FIELD_SIZE, None, widths)


def test_the_score_stays_float32_under_autocast():
    module = FFM(FIELD_DIMS)
    ids = sample_ids()
    values = torch.rand(ids.shape).bfloat16()
    expected = compute_output_and_gradients(module, module, ids, values.float())
    autocast_forward = torch.autocast("cpu")(module.forward)
    assert_close(compute_output_and_gradients(autocast_forward, module, ids, values), expected)


def test_other_dtypes_use_the_vectorized_implementation():
    module = FFM(FIELD_DIMS)
    ids = sample_ids()
    actual = deepcopy(module).bfloat16()(ids)
    assert actual.dtype == torch.bfloat16
    assert_close(actual.float(), module(ids), atol=0.02, rtol=0)


@pytest.mark.parametrize("sparse", [False, True])
def test_distributed_data_parallel_receives_the_gradients(tmp_path, sparse):
    module = FFM(FIELD_DIMS, sparse=sparse)
    ids = sample_ids()
    expected = [
        tensor.detach().clone() for tensor in compute_output_and_gradients(module, module, ids)
    ]
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapper = torch.nn.parallel.DistributedDataParallel(module)
        for _ in range(2):  # The second pass fails if a parameter's hook did not run.
            assert_close(compute_output_and_gradients(wrapper, module, ids), expected)
    finally:
        distributed.destroy_process_group()


@pytest.fixture
def operator_arguments():
    """Valid values of the arguments that both operators have."""
    return {
        "table": FFM(FIELD_DIMS, embed_dim=4).ffm.table.detach(),
        "features": torch.zeros(2, N_FIELDS).long(),
        "values": None,
        "widths": [1] * N_FIELDS,
        "n_factors": 4,
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"features": torch.full((2, N_FIELDS), 30)}, "30 features"),
        ({"features": torch.zeros(2, 5).long()}, r"features has shape \(2, 5\)"),
        ({"n_factors": 8}, "table has shape .* 48 columns"),
        ({"table": torch.zeros(30, 32).double()}, "table has dtype torch.float64"),
        ({"values": torch.ones(2, 5)}, r"values has shape \(2, 5\)"),
        ({"values": torch.ones(2, N_FIELDS).double()}, "values has dtype torch.float64"),
        ({"widths": [0, 2, 1, 1, 1, 1]}, "positive integers"),
        ({"widths": [2, 1, 1, 1, 1]}, "only 1s when values is None"),
    ],
)
def test_pair_sum_rejects_invalid_arguments(operator_arguments, overrides, message):
    with pytest.raises(ValueError, match=message):
        pair_sum_op(**operator_arguments | overrides, sparse=False)


@pytest.mark.parametrize("slot", [3, -1])
def test_pair_gradient_rejects_slots_out_of_range(operator_arguments, slot):
    slots = torch.full((2, N_FIELDS), slot)
    with pytest.raises(FieldwiseError, match="slots below 3"):
        pair_gradient_op(
            **operator_arguments, score_gradients=torch.ones(2), slots=slots, n_slots=3
        )


def test_torch_func_gives_the_gradient_of_each_row():
    module = FFM(FIELD_DIMS, embed_dim=4)
    ids = sample_ids()

    def score_row(parameters, row):
        return torch.func.functional_call(module, parameters, row[None]).sum()

    parameters = dict(module.named_parameters())
    compute_gradients = torch.func.vmap(torch.func.grad(score_row), in_dims=(None, 0))
    actual = compute_gradients(parameters, ids)["ffm.lines.weight"]
    expected = [torch.autograd.grad(module(row[None]), module.ffm.table)[0] for row in ids]
    assert_close(actual, torch.stack(expected))
    with pytest.raises(DataError, match=r"x\[0, 0\] is"):
        compute_gradients(parameters, ids + FIELD_SIZE)


@pytest.mark.filterwarnings("error")
def test_a_sparse_step_with_adagrad_gives_no_warning(request):
    torch.set_warn_always(True)
    request.addfinalizer(lambda: torch.set_warn_always(False))
    module = FFM(FIELD_DIMS, embed_dim=4, sparse=True)
    initial_table = module.ffm.table.detach().clone()
    module(sample_ids()).sum().backward()
    torch.optim.Adagrad(module.parameters()).step()
    assert not torch.equal(module.ffm.table, initial_table)
