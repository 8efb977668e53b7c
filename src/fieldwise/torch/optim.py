"""An optimizer whose step costs time proportional to the batch, instead of the vocabulary."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from fieldwise.errors import FieldwiseError
from fieldwise.kernels.solvers.adam import apply_adam_step

ParameterGroup = dict[str, Any]  # An element of `Optimizer.param_groups`.


class _AdamTensors(NamedTuple):
    """The tensors that a step updates in place. All have the same shape."""

    parameter: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class LazyAdam(torch.optim.Optimizer):
    """Adam that updates only the rows in a sparse gradient. Dense gradients get plain Adam.

    Unlike `torch.optim.SparseAdam`, it accepts all of a model's parameters, and weight decay.

    Parameters
    ----------
    params : iterable
        Parameters, or dicts that define parameter groups.
    lr : float, default 1e-3
        The learning rate.
    betas : (float, float), default (0.9, 0.999)
        The decay rates of the first and second moments.
    eps : float, default 1e-8
        Added to the denominator of a step.
    weight_decay : float, default 0
        An L2 penalty on the rows that a step updates.

    Examples
    --------
    >>> from fieldwise.torch import FieldAwareFactorizationMachineModel, LazyAdam
    >>> module = FieldAwareFactorizationMachineModel([3, 4], sparse=True)
    >>> optimizer = LazyAdam(module.parameters(), lr=0.01)
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        # The comparisons are negated so that NaN fails them.
        if not lr >= 0:
            raise FieldwiseError(f"LazyAdam has lr={lr}; expected 0 or more.")
        if not all(0 <= beta < 1 for beta in betas):
            raise FieldwiseError(f"LazyAdam has betas={betas}; expected each in the range [0, 1).")
        if not eps > 0:
            raise FieldwiseError(f"LazyAdam has eps={eps}; expected a positive number.")
        if not weight_decay >= 0:
            raise FieldwiseError(f"LazyAdam has weight_decay={weight_decay}; expected 0 or more.")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their gradients.

        Parameters
        ----------
        closure : callable, optional
            Evaluates the model again, and returns the loss.

        Examples
        --------
        >>> import torch
        >>> from fieldwise.torch import FeaturesLinear
        >>> from fieldwise.torch import LazyAdam
        >>> layer = FeaturesLinear([3, 4], sparse=True)
        >>> optimizer = LazyAdam(layer.parameters(), lr=0.01)
        >>> layer(torch.tensor([[2, 0]])).sum().backward()
        >>> optimizer.step()
        """
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update_parameter(parameter, parameter.grad, group)
        return loss

    @torch.no_grad()
    def _update_parameter(self, parameter: Tensor, gradient: Tensor, group: ParameterGroup) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        tensors = _AdamTensors(parameter, state["exp_avg"], state["exp_avg_sq"])
        if not gradient.is_sparse:
            _apply_dense_step(tensors, gradient, state["step"], group)
        elif parameter.is_cpu and parameter.dtype == torch.float32 and parameter.is_contiguous():
            _apply_kernel_step(tensors, *coalesce_gradient(gradient), state["step"], group)
        else:
            _apply_gathered_step(tensors, *coalesce_gradient(gradient), state["step"], group)
        state["step"] += 1


def coalesce_gradient(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted, distinct row indices of a sparse gradient, and the gradient of each row.

    This is the package's only use of underscore methods of PyTorch. Autograd clears the
    `is_coalesced` flag of a gradient, and the public `indices()` and `values()` raise without it.
    Calling `coalesce()` first would sort and copy the table's already sorted gradient at each step.
    """
    if gradient.sparse_dim() != 1:
        raise FieldwiseError(
            f"A gradient has {gradient.sparse_dim()} sparse dimensions, but LazyAdam supports only "
            "gradients that are sparse by row. Use SparseAdam."
        )
    row_indices = gradient._indices()[0]
    row_gradients = gradient._values()
    if (row_indices[1:] > row_indices[:-1]).all():
        return row_indices, row_gradients.contiguous()
    distinct_indices, inverse = row_indices.unique(return_inverse=True)
    gradient_sums = row_gradients.new_zeros(len(distinct_indices), *row_gradients.shape[1:])
    return distinct_indices, gradient_sums.index_add_(0, inverse, row_gradients)


def _apply_dense_step(
    tensors: _AdamTensors, gradient: Tensor, completed_steps: int, group: ParameterGroup
) -> None:
    beta1, beta2 = group["betas"]
    device = tensors.parameter.device
    if gradient.stride() != tensors.parameter.stride():  # The fused kernel ignores strides.
        gradient = torch.empty_like(tensors.parameter).copy_(gradient)
    adam(
        params=[tensors.parameter],
        grads=[gradient],
        exp_avgs=[tensors.exp_avg],
        exp_avg_sqs=[tensors.exp_avg_sq],
        max_exp_avg_sqs=[],
        state_steps=[torch.full((), completed_steps, dtype=torch.float32, device=device)],
        fused=True,
        amsgrad=False,
        maximize=False,
        beta1=beta1,
        beta2=beta2,
        lr=group["lr"],
        eps=group["eps"],
        weight_decay=group["weight_decay"],
    )


def _apply_gathered_step(
    tensors: _AdamTensors,
    row_indices: Tensor,
    row_gradients: Tensor,
    completed_steps: int,
    group: ParameterGroup,
) -> None:
    """Gather the rows, update them with PyTorch's Adam, and scatter them. Works on any device."""
    gathered = _AdamTensors(*(tensor.index_select(0, row_indices) for tensor in tensors))
    _apply_dense_step(gathered, row_gradients, completed_steps, group)
    for tensor, updated_rows in zip(tensors, gathered, strict=True):
        tensor.index_copy_(0, row_indices, updated_rows)


def _apply_kernel_step(
    tensors: _AdamTensors,
    row_indices: Tensor,
    row_gradients: Tensor,
    completed_steps: int,
    group: ParameterGroup,
) -> None:
    """Update the rows in place. On the CPU, gathering and scattering take longer than the step."""
    if not len(row_indices):
        return
    _check_kernel_arguments(tensors, row_indices)
    beta1, beta2 = group["betas"]
    step_number = completed_steps + 1
    step_size = float(group["lr"]) / (1 - beta1**step_number)
    variance_correction = (1 - beta2**step_number) ** -0.5
    constants = step_size, variance_correction, beta1, beta2, group["eps"], group["weight_decay"]
    apply_adam_step(
        *(tensor.detach().view(len(tensor), -1).numpy() for tensor in tensors),
        row_indices.contiguous().numpy(),
        row_gradients.view(len(row_indices), -1).numpy(),
        tuple(map(np.float32, constants)),
    )
    # Autograd cannot detect a write through NumPy.
    torch.autograd.graph.increment_version(tensors.parameter)


def _check_kernel_arguments(tensors: _AdamTensors, sorted_indices: Tensor) -> None:
    """Check what `apply_adam_step` assumes, as it has no bounds checks."""
    shape = tensors.parameter.shape
    for moment in tensors.exp_avg, tensors.exp_avg_sq:
        if moment.shape != shape:
            raise FieldwiseError(
                f"LazyAdam's state has shape {tuple(moment.shape)}, but its parameter has shape "
                f"{tuple(shape)}. Create a new optimizer."
            )
        if moment.dtype != torch.float32:
            raise FieldwiseError(
                f"LazyAdam's state has dtype {moment.dtype}, but its parameter is torch.float32. "
                "Create a new optimizer."
            )
        if not moment.is_contiguous():
            raise FieldwiseError("LazyAdam's state is not contiguous. Create a new optimizer.")
    if sorted_indices[0] < 0 or sorted_indices[-1] >= shape[0]:
        raise FieldwiseError(
            f"A sparse gradient has the row indices {int(sorted_indices[0])} to "
            f"{int(sorted_indices[-1])}; expected 0 to {shape[0] - 1}. Compute it again."
        )
