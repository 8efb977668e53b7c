"""The fused pair term as PyTorch operators, which never materialize a tensor of all the pairs."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fieldwise.errors import FieldwiseError
from fieldwise.torch import cpu, vectorized
from fieldwise.torch.feature_batch import FeatureBatch, is_transformed
from fieldwise.torch.table_layout import TableLayout

HAS_TRITON = find_spec("triton") is not None
VALUES_ARGUMENT = 2  # The index of `values` among the arguments of `pair_sum_op`.


def compute_pair_sum(
    table: Tensor, layout: TableLayout, batch: FeatureBatch, sparse: bool
) -> Tensor:
    """Return each row's pair term, using the fused operator if it supports the arguments."""
    features, values, widths = batch
    has_kernels = layout.is_padded and (table.is_cpu or (table.is_cuda and HAS_TRITON))
    values_require_grad = values is not None and values.requires_grad
    needs_autograd = values_require_grad or is_transformed(table, features, values)
    if not has_kernels or table.dtype != torch.float32 or needs_autograd:
        return vectorized.compute_pair_sum(table, layout, batch, sparse)
    values = None if values is None else values.float()
    operator: Any = torch.ops.fieldwise.pair_sum
    if sparse and torch.compiler.is_compiling():  # A compiled graph cannot have a sparse gradient.
        operator = torch.compiler.disable(operator)
    return operator(table, features, values, widths, layout.n_factors, sparse)


@torch.library.custom_op("fieldwise::pair_sum", mutates_args=())
def pair_sum_op(
    table: Tensor,
    features: Tensor,
    values: Tensor | None,
    widths: list[int],
    n_factors: int,
    sparse: bool,
) -> Tensor:
    """Return each row's pair term. With `sparse`, the gradient of `table` is a sparse tensor."""
    arguments = _prepare_arguments(table, features, values, widths, n_factors)
    return _get_implementation(table).compute_pair_sum(*arguments)


@torch.library.custom_op("fieldwise::pair_gradient", mutates_args=())
def pair_gradient_op(
    table: Tensor,
    features: Tensor,
    values: Tensor | None,
    widths: list[int],
    n_factors: int,
    score_gradients: Tensor,
    slots: Tensor,
    n_slots: int,
) -> Tensor:
    """Return the gradient of the pair terms, weighted by `score_gradients`, as (n_slots, stride).

    A *slot* is a row of the result. The gradient by the table row of `features[r, c]` is added to
    the slot `slots[r, c]`.
    """
    _check_shape("score_gradients", score_gradients, features.shape[:1])
    _check_shape("slots", slots, features.shape)
    arguments = _prepare_arguments(table, features, values, widths, n_factors)
    return _get_implementation(table).compute_pair_gradient(
        *arguments, score_gradients.float().contiguous(), slots, n_slots
    )


def _get_implementation(table: Tensor) -> ModuleType:
    """Return the module `cpu`, or `gpu.operators`, which needs Triton and is imported on demand."""
    return import_module("fieldwise.torch.gpu.operators") if table.is_cuda else cpu


def _create_argument_error(cause: str) -> FieldwiseError:
    return FieldwiseError(
        f"{cause}. Call FieldAwareFactorizationMachine.summed, which prepares the arguments."
    )


def _check_shape(name: str, tensor: Tensor, expected: torch.Size) -> None:
    if tensor.shape != expected:
        raise _create_argument_error(
            f"{name} has shape {tuple(tensor.shape)}; expected {tuple(expected)}"
        )


def _check_matrix(name: str, tensor: Tensor, n_columns: int) -> None:
    if tensor.shape[1:] != (n_columns,):
        raise _create_argument_error(
            f"{name} has shape {tuple(tensor.shape)}; expected a matrix of {n_columns} columns"
        )


def _check_float32(name: str, tensor: Tensor) -> None:
    if tensor.dtype != torch.float32:
        raise _create_argument_error(f"{name} has dtype {tensor.dtype}; expected torch.float32")


def _prepare_arguments(
    table: Tensor, features: Tensor, values: Tensor | None, widths: list[int], n_factors: int
) -> tuple[Tensor, TableLayout, FeatureBatch]:
    """Check the shapes and dtypes that the kernels assume, and make the tensors contiguous."""
    layout = TableLayout.create_for_module(len(widths), n_factors)
    if not widths or min(widths) < 1:
        raise _create_argument_error(f"widths is {widths}; expected one or more positive integers")
    if not layout.is_padded:
        raise _create_argument_error(f"The kernels do not support a table of {len(widths)} fields")
    _check_float32("table", table)
    _check_matrix("table", table, layout.stride)
    _check_matrix("features", features, sum(widths))
    if values is not None:
        _check_float32("values", values)
        _check_shape("values", values, features.shape)
        values = values.contiguous()
    elif max(widths) > 1:
        raise _create_argument_error(f"widths is {widths}; expected only 1s when values is None")
    return table.contiguous(), layout, FeatureBatch(features.contiguous(), values, widths)


@pair_sum_op.register_fake
def _create_fake_pair_sum(table: Tensor, features: Tensor, *_: Any) -> Tensor:
    return table.new_empty(features.shape[0])


@pair_gradient_op.register_fake
def _create_fake_pair_gradient(table: Tensor, *other_arguments: Any) -> Tensor:
    n_slots = other_arguments[-1]
    return table.new_empty(n_slots, table.shape[1])


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    table, features, values, ctx.widths, ctx.n_factors, ctx.sparse = inputs
    ctx.save_for_backward(table, features, values)


def _compute_input_gradients(ctx: Any, score_gradients: Tensor) -> tuple[Tensor | None, ...]:
    """The backward pass of `pair_sum_op`. Only `table`, its first argument, has a gradient."""
    table, features, values = ctx.saved_tensors
    if values is not None and ctx.needs_input_grad[VALUES_ARGUMENT]:
        raise FieldwiseError(
            "values requires a gradient, which the fused operator does not compute. "
            "Call FieldAwareFactorizationMachine.summed instead."
        )
    arguments = table, features, values, ctx.widths, ctx.n_factors, score_gradients
    if ctx.sparse:
        distinct_features, slots = features.unique(return_inverse=True)
        sums = pair_gradient_op(*arguments, slots=slots, n_slots=len(distinct_features))
        # Unlike the argument `check_invariants`, this keeps every version of PyTorch from warning.
        with torch.sparse.check_sparse_tensor_invariants(enable=False):
            table_gradient = torch.sparse_coo_tensor(
                distinct_features[None], sums, table.shape, is_coalesced=True
            )
    else:
        table_gradient = pair_gradient_op(*arguments, slots=features, n_slots=table.shape[0])
    return table_gradient, None, None, None, None, None


pair_sum_op.register_autograd(_compute_input_gradients, setup_context=_save_context)
