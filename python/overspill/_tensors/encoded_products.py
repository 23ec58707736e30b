"""Multiplying by an encoded weight, and looking rows up in one, without decoding all of it."""

from collections.abc import Iterable
from typing import Any

import torch

from .._torch import private
from .._torch.interop import DTYPES
from .encoded import EncodedWeight, Fetched
from .rows import gather_rows, reads_rows
from .tiling import Tile
from .weight import weight_behind

# With more vectors than this, it is faster to decode the rows and let PyTorch multiply.
MOST_FUSED_VECTORS = 8


def encoded_behind(tensor: Any) -> EncodedWeight | None:
    """The encoded weight for the whole of which `tensor` stands, if it does."""
    weight = weight_behind(tensor)
    return weight if isinstance(weight, EncodedWeight) and tensor.is_whole else None


def can_multiply(weight: EncodedWeight, inputs: torch.Tensor) -> bool:
    """If not, PyTorch is left to work with the decoded values, or to say what is wrong."""
    return (
        type(inputs) is torch.Tensor
        and inputs.layout == torch.strided
        and not inputs.is_nested
        and inputs.shape[-1:] == (weight.form.columns,)
        and inputs.device == weight.device
        and (inputs.dtype == weight.like.dtype or torch.is_autocast_enabled(weight.device.type))
        and not private.transforms_functions()
    )


def multiply(weight: EncodedWeight, fetched: Fetched, inputs: torch.Tensor) -> torch.Tensor:
    """`linear` with one matrix. It takes no derivatives."""
    form, tiling = fetched.form, weight.tiling
    shape, vectors = (*inputs.shape[:-1], form.rows), inputs.numel() // form.columns
    if (
        0 < vectors <= MOST_FUSED_VECTORS
        and not torch.is_autocast_enabled(weight.device.type)
        and private.operators_are_stock()
    ):
        inputs, outputs = inputs.resolve_neg().contiguous(), inputs.new_empty(shape)
        tiling.handle.multiply_vectors(
            form,
            fetched.address,
            vectors,
            inputs.data_ptr(),
            outputs.data_ptr(),
            DTYPES[inputs.dtype],
            tiling.stream,
        )
        return outputs
    parts = ((at, private.stock_linear(inputs, rows)) for at, rows in weight.pieces(fetched))
    return _side_by_side(parts, shape)


def multiply_whole(weight: EncodedWeight, inputs: torch.Tensor) -> torch.Tensor:
    """As `multiply`, for a weight that is one matrix."""
    tiles = weight.tiling.tiles
    if len(tiles) == 1:
        return multiply(weight, weight.fetch(tiles[0]), inputs)
    parts = ((tile.rows, multiply(weight, weight.fetch(tile), inputs)) for tile in tiles)
    return _side_by_side(parts, (*inputs.shape[:-1], len(weight.like)))


def _side_by_side(
    parts: Iterable[tuple[Any, torch.Tensor]], shape: tuple[int, ...]
) -> torch.Tensor:
    outputs = None
    for columns, part in parts:
        if part.shape == shape:
            return part
        outputs = part.new_empty(shape) if outputs is None else outputs
        outputs[..., columns] = part
    assert outputs is not None
    return outputs


def _no_gradient(context: Any, weight: EncodedWeight) -> torch.Tensor | None:
    """If the caller does want the weight's gradient, the function that comes next refuses."""
    nothing = torch.zeros((), dtype=weight.like.dtype, device=weight.device)
    return nothing.expand(weight.like.shape) if context.needs_input_grad[1] else None


class Product(torch.autograd.Function):
    """`linear` with a weight, or with one fetched matrix of a stack and its index.

    The backward pass decodes again, since keeping the values would keep the whole model.
    """

    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, stored: Any, matrix: tuple[int, Fetched] | None
    ) -> torch.Tensor:
        weight = stored.holder
        context.index = 0 if matrix is None else matrix[0]
        context.weight, context.dtype = weight, inputs.dtype
        if matrix is None:
            return multiply_whole(weight, inputs)
        return multiply(weight, matrix[1], inputs)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight: EncodedWeight = context.weight
        of_inputs = None
        if context.needs_input_grad[0]:
            total = gradient.new_zeros((), dtype=torch.float32)
            for tile in weight.tiling.tiles:
                fetched = weight.fetch(tile).matrix(context.index)
                own = gradient[..., tile.rows or slice(None)]
                for at, rows in weight.pieces(fetched):
                    total = total + (own[..., at] @ rows.to(gradient.dtype)).float()
                del fetched  # There may be no room for the next beside it.
            of_inputs = total.to(context.dtype)
        return of_inputs, _no_gradient(context, weight), None


def linear(inputs: torch.Tensor, stored: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    outputs: torch.Tensor = Product.apply(inputs, stored, None)
    return outputs if bias is None else outputs + bias.to(outputs.dtype)


def can_look_up(weight: EncodedWeight) -> bool:
    """Whether each row is one run of bytes."""
    return (
        weight.is_matrix
        and weight.form.one_row() is not None
        and not private.transforms_functions()
    )


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ids: torch.Tensor, stored: Any) -> torch.Tensor:
        table: EncodedWeight = stored.holder
        context.table = table
        row = table.form.one_row()
        assert row is not None

        def read(tile: Tile, numbers: Any) -> torch.Tensor:
            if reads_rows(table) and not table.lent:
                fetched = table.read(tile, row, row.bytes, numbers)
            else:
                copy = table.as_bytes(table.fetch(tile)).view(-1, row.bytes)[numbers]
                fetched = Fetched(row, copy.data_ptr(), copy)
            return table.decode(fetched, 0, len(numbers))

        return gather_rows(table, ids, read)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, _no_gradient(context, context.table)
