"""Convert a fitted `Model` to a module, and a module to a `Model`."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fieldwise.arrays import Int64Array, compute_offsets
from fieldwise.data.base.batch import map_batches
from fieldwise.data.base.cells import NumberCells, TextCells
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.table_encoder import TableEncoder
from fieldwise.data.encoding.target import Target
from fieldwise.data.encoding.transforms import ColumnTransform, TransformKind
from fieldwise.data.encoding.vocabulary import Vocabulary
from fieldwise.errors import DataError, FieldwiseError
from fieldwise.kernels.parsing.hash_table import FALLBACK_KEY
from fieldwise.model.model import Model
from fieldwise.model.parameters import Parameters
from fieldwise.torch.field_module import PADDING_ID, FieldModule
from fieldwise.torch.layers import FieldAwareFactorizationMachineModel

LIST_KINDS_BY_POOLING: Mapping[str, TransformKind] = {"mean": "list", "sum": "list-sum"}


class Inputs(NamedTuple):
    """The arguments of a module: call `module(*inputs)`.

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
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> from fieldwise.torch import from_model
    >>> module, encoder = from_model(model)
    >>> module(*encoder(clicks)).shape
    torch.Size([200])
    """

    x: Tensor
    values: Tensor | None = None
    widths: tuple[int, ...] | None = None

    def take(self, rows: Tensor | slice) -> "Inputs":
        """Return some of the rows, such as a batch.

        Parameters
        ----------
        rows : Tensor or slice
            The indices of the rows.

        Examples
        --------
        >>> import torch
        >>> from fieldwise.torch import Inputs
        >>> inputs = Inputs(torch.tensor([[2, 0], [1, 3]]))
        >>> inputs.take(slice(1, 2)).x.tolist()
        [[1, 3]]
        """
        values = None if self.values is None else self.values[rows]
        return Inputs(self.x[rows], values, self.widths)

    def to(self, device: torch.device | str) -> "Inputs":
        """Return the inputs on another device.

        Parameters
        ----------
        device : torch.device or str
            The device of the module.

        Examples
        --------
        >>> import torch
        >>> from fieldwise.torch import Inputs
        >>> inputs = Inputs(torch.tensor([[2, 0], [1, 3]]))
        >>> inputs.to("cpu").x.device.type
        'cpu'
        """
        values = None if self.values is None else self.values.to(device)
        return Inputs(self.x.to(device), values, self.widths)


@dataclass(frozen=True, eq=False)
class InputEncoder:
    """Converts any input of `Model.predict` to a module's `Inputs`. `from_model` creates it.

    Parameters
    ----------
    encoder : Encoder
        The model's encoder.
    target : object
        The model's target, which `to_model` restores.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> from fieldwise.torch import from_model
    >>> module, encoder = from_model(model)
    >>> len(encoder.field_dims)
    2
    """

    encoder: Encoder  # One that has a vocabulary.
    target: Target

    @property
    def field_dims(self) -> tuple[int, ...]:
        """The number of ids in each field."""
        return tuple(np.diff(self.encoder.field_bounds).tolist())

    def __call__(self, data: Any) -> Inputs:
        """Return the `Inputs` of raw rows.

        Parameters
        ----------
        data : frame, array, stream or path
            As in `Model.predict`.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> from fieldwise.torch import from_model
        >>> module, encoder = from_model(model)
        >>> encoder(clicks).x.shape
        torch.Size([200, 2])
        """
        encoded_batches = list(map_batches(self.encoder.encode, self.encoder.open_source(data), 1))
        if not sum(map(len, encoded_batches)):
            raise DataError("The data has no rows. Give at least one.")
        rows = Rows.concat(encoded_batches).densify_if_possible()
        field_starts = self.encoder.field_bounds[:-1]
        if rows.is_dense:
            return Inputs(torch.from_numpy(rows.matrix - field_starts))
        return _pad_sparse_rows(rows, field_starts)


def _pad_sparse_rows(rows: Rows, field_starts: Int64Array) -> Inputs:
    """Give each field as many columns as it has entries in any row, and pad the other rows."""
    offsets, fields, features, values = rows.arrays
    entry_rows = np.repeat(np.arange(len(rows)), np.diff(offsets))
    row_fields = entry_rows * rows.n_fields + fields
    order = np.argsort(row_fields, kind="stable")
    sorted_row_fields = row_fields[order]
    ranks = np.empty_like(order)  # Each entry's index among the entries of its row and field.
    ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_row_fields, sorted_row_fields)
    widths = np.ones(rows.n_fields, np.int64)
    np.maximum.at(widths, fields, ranks + 1)
    entry_columns = compute_offsets(widths)[fields] + ranks

    padded_ids = np.full((len(rows), widths.sum()), PADDING_ID, np.int64)
    padded_ids[entry_rows, entry_columns] = features - field_starts[fields]
    padded_values = np.zeros(padded_ids.shape, np.float32)
    padded_values[entry_rows, entry_columns] = values
    return Inputs(
        torch.from_numpy(padded_ids), torch.from_numpy(padded_values), tuple(widths.tolist())
    )


@torch.no_grad()
def from_model(
    model: Model, sparse: bool = False
) -> tuple[FieldAwareFactorizationMachineModel, InputEncoder]:
    """Return a module that gives the model's predictions, and the encoder of its input.

    The module has a copy of the weights, with the target's shift and scale folded in. If the model
    has an exposure column, the module predicts for an exposure of 1.

    Parameters
    ----------
    model : Model
        A model that fieldwise trained.
    sparse : bool, default False
        Whether the module's gradients contain only the features of the batch.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> from fieldwise.torch import from_model
    >>> module, encoder = from_model(model)
    >>> predictions = module(*encoder(clicks)).detach().numpy()
    >>> bool(abs(predictions - model.predict(clicks)).max() < 1e-5)
    True
    """
    _check_convertible(model)
    parameters = model.parameters
    target = model.target
    encoder = InputEncoder(model.encoder, target)
    module = FieldAwareFactorizationMachineModel(
        encoder.field_dims, embed_dim=max(parameters.n_factors, 1), sparse=sparse, task=target.task
    )
    module.power = target.power
    module.linear.bias.fill_(target.compute_scores(parameters.bias))
    module.linear.fc.weight[:, 0].copy_(torch.from_numpy(parameters.linear)).mul_(target.scale)
    if parameters.n_factors:  # An FM's single vector is broadcast to every field.
        module.ffm.factors.copy_(torch.from_numpy(parameters.factors)).mul_(math.sqrt(target.scale))
    else:
        module.ffm.factors.zero_()
    return module, encoder


def _check_convertible(model: Model) -> None:
    remedy = "Convert an FFM that fieldwise trained."
    family = model.scorer.family
    if family.has_hashed_pairs:
        raise FieldwiseError(
            f"A module cannot represent the hashed pairs of a {family.title}. {remedy}"
        )
    if not model.encoder.has_vocabulary:
        raise FieldwiseError(
            f"A module cannot represent an imported model, whose fields share features. {remedy}"
        )
    if model.target.scale <= 0:
        raise FieldwiseError(
            f"target.scale is {model.target.scale}, but a module needs a positive scale. {remedy}"
        )


@torch.no_grad()
def to_model(
    module: FieldAwareFactorizationMachineModel,
    encoder: InputEncoder | None = None,
    *,
    columns: Sequence[str] | None = None,
    lists: Collection[str] = (),
) -> Model:
    """Return a `Model` with the module's predictions, to save or serve.

    Parameters
    ----------
    module : FieldAwareFactorizationMachineModel
        The trained module.
    encoder : InputEncoder, optional
        From `from_model`. With it, the model reads raw rows. Otherwise it reads the module's ids,
        and an id that the module lacks adds nothing to the score.
    columns : sequence of str, optional
        The names of the columns of ids. By default, f0, f1, and so on.
    lists : collection of str
        The columns that contain several ids.

    Examples
    --------
    >>> import torch
    >>> from fieldwise.torch import FieldAwareFactorizationMachineModel
    >>> module = FieldAwareFactorizationMachineModel([3, 4], embed_dim=8)
    >>> from fieldwise.torch import to_model
    >>> model = to_model(module, columns=["user", "item"])
    >>> 0 < model.predict_one({"user": 2, "item": 0}) < 1
    True
    """
    if not isinstance(module, FieldAwareFactorizationMachineModel):
        raise FieldwiseError(
            f"A {type(module).__name__} cannot be converted to a Model. "
            "Give the FieldAwareFactorizationMachineModel itself, without any wrapper."
        )
    ffm = module.ffm
    model_features = np.arange(ffm.n_features)  # The model's index of each feature of the module.
    if encoder is None:
        names = [f"f{f}" for f in range(ffm.num_fields)] if columns is None else list(columns)
        _check_column_names(names, lists, ffm.num_fields)
        target = Target(module.task, power=module.power)
        encoder = InputEncoder(_create_id_encoder(ffm, names, lists), target)
        # Skip the fallback features of a feature's field and of all earlier fields.
        model_features += np.repeat(np.arange(ffm.num_fields) + 1, ffm.field_dims)
    elif columns is not None or lists:
        raise FieldwiseError("The encoder already names the columns. Omit columns and lists.")
    else:
        _check_module_matches_encoder(module, encoder)

    target = encoder.target
    parameters = Parameters.create_zeros(encoder.encoder.n_features, ffm.num_fields, ffm.embed_dim)
    parameters.bias = (module.linear.bias.item() - target.shift) / target.scale
    linear_weights = module.linear.fc.weight[:, 0].float().numpy(force=True)
    parameters.linear[model_features] = linear_weights / target.scale
    parameters.factors[model_features] = ffm.factors.float().numpy(force=True)
    parameters.table /= math.sqrt(target.scale)
    training = {"solver": "torch", "n_factors": ffm.embed_dim, "history": []}
    return Model(encoder.encoder, parameters, target, training=training)


def _check_module_matches_encoder(
    module: FieldAwareFactorizationMachineModel, encoder: InputEncoder
) -> None:
    mismatch = "The module does not match the encoder"
    if module.ffm.field_dims != encoder.field_dims:
        raise FieldwiseError(
            f"{mismatch}: its field_dims is {module.ffm.field_dims}. "
            f"Build it with the encoder's field_dims, {encoder.field_dims}."
        )
    if module.task != encoder.target.task:
        raise FieldwiseError(
            f"{mismatch}: its task is {module.task!r}. Build it with task={encoder.target.task!r}."
        )
    if module.power != (power := encoder.target.power):
        options = f"loss='tweedie', power={power}" if power else "loss='squared'"
        raise FieldwiseError(f"{mismatch}: it has another loss. Build it with {options}.")
    if "mean" in module.ffm.pooling:  # The encoder's values already include any division.
        raise FieldwiseError(f"{mismatch}: it has 'mean' pooling. Build it with pooling='sum'.")


def _check_column_names(columns: list[str], list_columns: Collection[str], n_fields: int) -> None:
    if len(columns) != n_fields:
        raise FieldwiseError(f"columns is {columns}. Give one name for each of {n_fields} fields.")
    if len(set(columns)) < len(columns):
        raise FieldwiseError(f"columns is {columns}. Give a different name to each field.")
    if not set(list_columns) <= set(columns):
        raise FieldwiseError(f"lists is {list(list_columns)}. Choose its names from {columns}.")


def _create_id_encoder(
    module: FieldModule, columns: Sequence[str], list_columns: Collection[str]
) -> TableEncoder:
    """Return an encoder with a column for each field: its fallback feature, and then its ids."""
    transforms = [
        ColumnTransform(
            column=column,
            kind=LIST_KINDS_BY_POOLING[pooling] if column in list_columns else "category",
            field=column,
            numeric_keys=True,
        )
        for column, pooling in zip(columns, module.pooling, strict=True)
    ]
    keys_by_field = [
        NumberCells(np.arange(size)).compute_keys(numeric_keys=True) for size in module.field_dims
    ]
    keys = np.concatenate([np.insert(field_keys, 0, FALLBACK_KEY) for field_keys in keys_by_field])
    vocabulary = Vocabulary(
        starts=compute_offsets([size + 1 for size in module.field_dims]),
        keys=keys,
        counts=np.zeros(len(keys), np.float32),
        texts=TextCells.from_offsets(np.empty(0, np.uint8), np.zeros(len(keys) + 1, np.int64)),
        scales=np.empty(0, np.float32),
    )
    return TableEncoder(transforms, vocabulary, training_columns=list(columns))
