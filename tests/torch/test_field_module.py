import pytest
import torch

from fieldwise import DataError, FieldwiseError
from fieldwise.torch import FeaturesLinear, FieldAwareFactorizationMachine
from fieldwise.torch import FieldAwareFactorizationMachineModel as FFM


@pytest.mark.parametrize("module_type", [FFM, FeaturesLinear, FieldAwareFactorizationMachine])
@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (torch.tensor([[0, 0], [3, 0]]), {}, r"x\[1, 0\] is 3, but that field has the ids 0 to 2"),
        (torch.tensor([[0, -1]]), {}, r"x\[0, 1\] is -1"),
        (torch.tensor([[0, 2**32]]), {}, r"x\[0, 1\] is 4294967296"),
        (torch.tensor([[0, 3, 3]]), {"widths": [2, 1]}, r"x\[0, 1\] is 3"),
        (torch.tensor([[0, -2, 3]]), {"widths": [2, 1]}, r"x\[0, 1\] is -2"),
        (torch.tensor([[0, 0]]), {"widths": [2, 0]}, "widths is .* positive int"),
        (torch.tensor([[0, 0]]), {"widths": [2]}, "widths is .* each of the 2 fields"),
        (torch.tensor([[0, 0]]), {"values": torch.ones(2)}, r"Give a tensor of shape \(1, 2\)"),
        (torch.tensor([[0, 0]]), {"values": [[1, 1]]}, "values is list"),
        (torch.tensor([0, 0]), {}, r"shape \(2,\), not \(batch, 2\)"),
        (torch.zeros(1, 2), {}, "x is torch.float32"),
        ([[0, 0]], {}, "x is list"),
        (torch.zeros(1, 2, dtype=torch.long, device="meta"), {}, "input is on meta"),
    ],
)
def test_invalid_input_is_rejected(module_type, ids, options, message):
    with pytest.raises(DataError, match=message):
        module_type([3, 4], 4)(ids, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field_dims": []}, "number of field_dims is 0"),
        ({"field_dims": 7}, "Give a list"),
        ({"field_dims": [3, 0]}, r"field_dims\[1\] is 0"),
        ({"field_dims": [3, 2.5]}, r"field_dims\[1\] is 2.5"),
        ({"embed_dim": 0}, "embed_dim is 0"),
        ({"pooling": "max"}, "pooling is 'max'"),
        ({"pooling": ["sum"]}, "pooling has length 1.* for each field"),
        ({"task": "multiclass"}, "`task` is 'multiclass'"),
    ],
)
def test_invalid_constructor_arguments_are_rejected(options, message):
    with pytest.raises(FieldwiseError, match=message):
        FFM(**{"field_dims": [3, 4], **options})
