"""The modules, with the interface of torchfm's.

Each takes `x`, a long tensor (batch, fields) of ids that start at 0 in every field, and optionally
`values` of the same shape. With `widths`, field f has `widths[f]` columns, padded with -1.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fieldwise.limits import MAX_FACTORS, MAX_FEATURES
from fieldwise.losses import DEFAULT_POWER, RegressionLossName, Task, get_loss, resolve_power
from fieldwise.torch import load_hooks, ops, vectorized
from fieldwise.torch.feature_batch import FeatureBatch, gather_table_rows
from fieldwise.torch.field_module import (
    FieldModule,
    Pooling,
    Widths,
    validate_count,
)
from fieldwise.torch.table_layout import TableLayout


def _create_zero_embedding(n_features: int, n_columns: int, sparse: bool) -> nn.Embedding:
    zeros = torch.zeros(n_features, n_columns)
    return nn.Embedding.from_pretrained(zeros, freeze=False, sparse=sparse)


class FeaturesLinear(FieldModule):
    """The bias and the first-order term, as (batch, output_dim). The weights start at zero.

    Parameters
    ----------
    field_dims : sequence of int
        The number of ids in each field.
    output_dim : int, default 1
        The number of outputs.
    pooling : {"sum", "mean"}, or one for each field, default "sum"
        How the ids of a multi-valued field are combined.
    sparse : bool, default False
        Whether a gradient contains only the features of the batch.

    Examples
    --------
    >>> import torch
    >>> from fieldwise.torch import FeaturesLinear
    >>> FeaturesLinear([3, 4])(torch.tensor([[2, 0]])).tolist()
    [[0.0]]
    """

    def __init__(
        self,
        field_dims: Sequence[int],
        output_dim: int = 1,
        *,
        pooling: Pooling | Sequence[Pooling] = "sum",
        sparse: bool = False,
    ) -> None:
        super().__init__(field_dims, pooling)
        output_dim = validate_count("output_dim", output_dim, MAX_FEATURES)
        self.fc = _create_zero_embedding(self.n_features, output_dim, sparse)
        self.bias = nn.Parameter(torch.zeros(output_dim))
        self.reset_buffers()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set the weights and the bias to zero.

        Examples
        --------
        >>> import torch
        >>> from fieldwise.torch import FeaturesLinear
        >>> FeaturesLinear([3, 4]).reset_parameters()
        """
        self.fc.weight.zero_()
        self.bias.zero_()
        self.reset_buffers()

    def forward(self, x: Tensor, values: Tensor | None = None, widths: Widths = None) -> Tensor:
        """Return the bias plus the weighted sum of the features' weights.

        Parameters
        ----------
        x : Tensor of shape (batch, columns)
            Integer ids, which start at 0 in every field. -1 pads a multi-valued field.
        values : Tensor of shape (batch, columns), optional
            A scale for each id. By default, 1.
        widths : sequence of int, optional
            The number of columns of each field. By default, 1.

        Examples
        --------
        >>> import torch
        >>> from fieldwise.torch import FeaturesLinear
        >>> FeaturesLinear([3, 4], 5)(torch.tensor([[2, 0, -1]]), widths=[1, 2]).shape
        torch.Size([1, 5])
        """
        return self.score_batch(self.prepare_batch(x, values, widths))

    def score_batch(self, batch: FeatureBatch) -> Tensor:
        """Return the result of `forward` for a batch from `prepare_batch`."""
        weights = gather_table_rows(self.fc.weight, batch.features, self.fc.sparse)
        if batch.values is not None:
            weights = weights * batch.values.to(weights.dtype)[:, :, None]
        return weights.sum(1) + self.bias


class FieldAwareFactorizationMachine(FieldModule):
    """The element-wise products of each pair of fields, as (batch, pairs, embed_dim).

    The pairs are in the order (0, 1), (0, 2), ..., (1, 2), ... The parameter `table` holds the
    factors with the padding that the kernels need. Read and write them through the view `factors`.

    Parameters
    ----------
    field_dims : sequence of int
        The number of ids in each field.
    embed_dim : int
        The number of factors in a vector.
    pooling : {"sum", "mean"}, or one for each field, default "sum"
        How the ids of a multi-valued field are combined.
    sparse : bool, default False
        Whether a gradient contains only the features of the batch.

    Examples
    --------
    >>> import torch
    >>> from fieldwise.torch import FieldAwareFactorizationMachine
    >>> layer = FieldAwareFactorizationMachine([3, 4, 5], embed_dim=8)
    >>> layer.factors.shape
    torch.Size([12, 3, 8])
    """

    def __init__(
        self,
        field_dims: Sequence[int],
        embed_dim: int,
        *,
        pooling: Pooling | Sequence[Pooling] = "sum",
        sparse: bool = False,
    ) -> None:
        super().__init__(field_dims, pooling)
        self.embed_dim = validate_count("embed_dim", embed_dim, MAX_FACTORS)
        self.layout = TableLayout.create_for_module(self.num_fields, self.embed_dim)
        # DistributedDataParallel accepts a sparse gradient only from an Embedding.
        # Checkpoints depend on the attribute's name: their key is `lines.weight`.
        self.lines = _create_zero_embedding(self.n_features, self.layout.stride, sparse)
        self.reset_parameters()
        self.register_load_state_dict_pre_hook(load_hooks.merge_torchfm_embeddings)
        self.register_load_state_dict_pre_hook(load_hooks.check_saved_embed_dim)

    def reset_buffers(self) -> None:
        super().reset_buffers()
        self.register_buffer("factor_count", torch.tensor(self.embed_dim, device=self.table.device))

    @property
    def table(self) -> Tensor:
        """The parameter that holds the factors, with the padding that the kernels need."""
        return self.lines.weight

    @property
    def factors(self) -> Tensor:
        """A writable view of `table`, with shape (features, fields, embed_dim)."""
        return self.layout.get_factor_view(self.table)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialize as Xavier-uniform would one (features, embed_dim) table for each field.

        Examples
        --------
        >>> import torch
        >>> from fieldwise.torch import FieldAwareFactorizationMachine
        >>> layer = FieldAwareFactorizationMachine([3, 4, 5], embed_dim=8)
        >>> layer.reset_parameters()
        """
        bound = math.sqrt(6 / (self.n_features + self.embed_dim))
        self.table.zero_()
        self.factors.uniform_(-bound, bound)
        self.reset_buffers()

    def forward(self, x: Tensor, values: Tensor | None = None, widths: Widths = None) -> Tensor:
        """Return the products of each pair of fields, as (batch, pairs, embed_dim).

        Parameters
        ----------
        x : Tensor of shape (batch, columns)
            Integer ids, which start at 0 in every field. -1 pads a multi-valued field.
        values : Tensor of shape (batch, columns), optional
            A scale for each id. By default, 1.
        widths : sequence of int, optional
            The number of columns of each field. By default, 1.

        Examples
        --------
        >>> import torch
        >>> from fieldwise.torch import FieldAwareFactorizationMachine
        >>> layer = FieldAwareFactorizationMachine([3, 4, 5], embed_dim=8)
        >>> layer(torch.tensor([[2, 0, 4]])).shape
        torch.Size([1, 3, 8])
        """
        batch = self.prepare_batch(x, values, widths)
        return vectorized.compute_pair_products(self.table, self.layout, batch, self.lines.sparse)

    def summed(self, x: Tensor, values: Tensor | None = None, widths: Widths = None) -> Tensor:
        """Return the fused sum over all pairs, including those inside a field, as (batch,).

        Parameters
        ----------
        x : Tensor of shape (batch, columns)
            Integer ids, which start at 0 in every field. -1 pads a multi-valued field.
        values : Tensor of shape (batch, columns), optional
            A scale for each id. By default, 1.
        widths : sequence of int, optional
            The number of columns of each field. By default, 1.

        Examples
        --------
        >>> import torch
        >>> from fieldwise.torch import FieldAwareFactorizationMachine
        >>> layer = FieldAwareFactorizationMachine([3, 4, 5], embed_dim=8)
        >>> x = torch.tensor([[2, 0, 4]])
        >>> torch.allclose(layer.summed(x), layer(x).sum((1, 2)), atol=1e-5)
        True
        """
        return self.score_batch(self.prepare_batch(x, values, widths))

    def score_batch(self, batch: FeatureBatch) -> Tensor:
        """Return the result of `summed` for a batch from `prepare_batch`."""
        return ops.compute_pair_sum(self.table, self.layout, batch, self.lines.sparse)

    def extra_repr(self) -> str:
        return f"{self.num_fields} fields, {self.n_features} features, embed_dim={self.embed_dim}"


class FieldAwareFactorizationMachineModel(nn.Module):
    """A complete FFM, whose submodules are `linear` and `ffm`.

    Parameters
    ----------
    field_dims : sequence of int
        The number of ids in each field.
    embed_dim : int, default 10
        The number of factors in a vector.
    pooling : {"sum", "mean"}, or one for each field, default "sum"
        How the ids of a multi-valued field are combined.
    sparse : bool, default False
        Whether a gradient contains only the features of the batch.
    task : str, default "binary"
        Selects the inverse link: "binary" gives probabilities, and "regression" gives values.
    loss : {"squared", "poisson", "tweedie"}, default "squared"
        For a regression. The last two give exp(score), which the caller multiplies by any exposure.
    power : float, default 1.5
        The power of the Tweedie loss.

    Examples
    --------
    >>> import torch
    >>> from fieldwise.torch import FieldAwareFactorizationMachineModel
    >>> module = FieldAwareFactorizationMachineModel([3, 4], embed_dim=8)
    >>> predictions = module(torch.tensor([[2, 0], [1, 3]]))
    >>> torch.nn.functional.binary_cross_entropy(predictions, torch.ones(2)).backward()
    """

    def __init__(
        self,
        field_dims: Sequence[int],
        embed_dim: int = 10,
        *,
        pooling: Pooling | Sequence[Pooling] = "sum",
        sparse: bool = False,
        task: Task = "binary",
        loss: RegressionLossName = "squared",
        power: float = DEFAULT_POWER,
    ) -> None:
        super().__init__()
        self.power = resolve_power(loss, power)
        self.task = get_loss(task, self.power).name  # Raises `FieldwiseError` for an unknown task.
        self.linear = FeaturesLinear(field_dims, pooling=pooling, sparse=sparse)
        self.ffm = FieldAwareFactorizationMachine(
            field_dims, embed_dim, pooling=pooling, sparse=sparse
        )

    def forward(
        self, x: Tensor, values: Tensor | None = None, widths: Widths = None, logits: bool = False
    ) -> Tensor:
        """Return the predictions, as (batch,).

        Parameters
        ----------
        x : Tensor of shape (batch, columns)
            Integer ids, which start at 0 in every field. -1 pads a multi-valued field.
        values : Tensor of shape (batch, columns), optional
            A scale for each id. By default, 1.
        widths : sequence of int, optional
            The number of columns of each field. By default, 1.
        logits : bool, default False
            Whether to return the scores before the inverse link. Unlike the method `logits`, this
            works through wrappers that only call `forward`.

        Examples
        --------
        >>> import torch
        >>> from fieldwise.torch import FieldAwareFactorizationMachineModel
        >>> module = FieldAwareFactorizationMachineModel([3, 4], embed_dim=8)
        >>> module(torch.tensor([[2, 0], [1, 3]])).shape
        torch.Size([2])
        """
        batch = self.ffm.prepare_batch(x, values, widths)
        scores = self.linear.score_batch(batch).squeeze(1) + self.ffm.score_batch(batch)
        if logits:
            return scores
        # `torch` has the functions of `ElementwiseOps`, but mypy does not accept it as one.
        return get_loss(self.task, self.power).link.apply_inverse(scores, torch)  # type: ignore[arg-type]

    def logits(self, x: Tensor, values: Tensor | None = None, widths: Widths = None) -> Tensor:
        """Return the scores before the inverse link, as (batch,).

        Parameters
        ----------
        x : Tensor of shape (batch, columns)
            Integer ids, which start at 0 in every field. -1 pads a multi-valued field.
        values : Tensor of shape (batch, columns), optional
            A scale for each id. By default, 1.
        widths : sequence of int, optional
            The number of columns of each field. By default, 1.

        Examples
        --------
        >>> import torch
        >>> from fieldwise.torch import FieldAwareFactorizationMachineModel
        >>> module = FieldAwareFactorizationMachineModel([3, 4], embed_dim=8)
        >>> x = torch.tensor([[2, 0]])
        >>> torch.allclose(module.logits(x).sigmoid(), module(x))
        True
        """
        return self(x, values, widths, logits=True)
