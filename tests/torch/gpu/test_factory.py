import pytest
import torch

from fieldwise import FFMClassifier, FieldwiseError


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is available")
def test_the_error_for_a_missing_gpu_gives_a_remedy():
    with pytest.raises(FieldwiseError, match="Cannot train on cuda: PyTorch .* Use `device='cpu'`"):
        FFMClassifier(device="cuda").fit([[0, 1], [1, 0]], [0, 1])
