"""Multiplying by an encoded weight, and looking rows up in one, without decoding all of it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._native import MatrixForm, Memory
from .._torch import opaque, private
from .._torch.interop import DTYPES
from .encoded import EncodedWeight, Fetched
from .float_products import are_vectors, gains, multiply_vectors
from .rows import gather_rows, reads_rows
from .tiling import Tile
from .weight import Weight, weight_behind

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


def multiply(
    weight: EncodedWeight, fetched: Fetched, inputs: torch.Tensor, least_bytes: int = 0
) -> torch.Tensor:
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
    pieces = weight.pieces(fetched, least_bytes)
    product: Callable[..., torch.Tensor] = private.stock_linear
    if are_vectors(inputs, form.columns) and gains(weight.like):
        product, inputs = functools.partial(multiply_vectors, tiling.handle), inputs.resolve_neg()
    return _side_by_side(((at, product(inputs, rows)) for at, rows in pieces), shape)


def multiply_whole(
    weight: EncodedWeight, inputs: torch.Tensor, least_bytes: int = 0
) -> torch.Tensor:
    """As `multiply`, for a weight that is one matrix."""
    tiles = weight.tiling.tiles
    if len(tiles) == 1:
        return multiply(weight, weight.fetch(tiles[0]), inputs, least_bytes)
    parts = (
        (tile.rows, multiply(weight, weight.fetch(tile), inputs, least_bytes)) for tile in tiles
    )
    return _side_by_side(parts, (*inputs.shape[:-1], len(weight.like)))


def replayable_product(weight: EncodedWeight, inputs: torch.Tensor) -> torch.Tensor:
    """`multiply_whole`, of which a layer that is being recorded is told."""
    tiling = weight.tiling
    if tiling.is_tiled or not (
        opaque.listening.listener and tiling.handle.is_resident(tiling.first)
    ):
        return opaque.call(functools.partial(multiply_whole, weight), inputs, capturable=False)
    fetched = weight.fetch(tiling.tiles[0])
    vectors = inputs.numel() // fetched.form.columns
    if 0 < vectors <= MOST_FUSED_VECTORS and not torch.is_autocast_enabled(weight.device.type):
        product = product_kernel(weight, weight.form, fetched.address, inputs)
        return opaque.call(product, inputs.resolve_neg().contiguous(), capturable=True)
    unleased = fetched._replace(owner=Memory.unowned(fetched.address))
    return opaque.call(functools.partial(multiply, weight, unleased), inputs, capturable=True)


def product_kernel(
    weight: Weight, form: MatrixForm, address: int, like: torch.Tensor
) -> opaque.Kernel:
    """`multiply`, with all worked out beforehand that a replay cannot change."""
    vectors, device, dtype = like.numel() // form.columns, weight.device, DTYPES[like.dtype]
    shape = *like.shape[:-1], form.rows

    def arguments(outputs: int, inputs: int) -> tuple[Any, ...]:
        return form, address, vectors, inputs, outputs, dtype, private.current_stream(device)

    allocate = functools.partial(torch.empty, shape, dtype=like.dtype, device=device)
    handle = weight.tiling.handle
    return opaque.Kernel(allocate, handle.multiply_vectors, arguments, type(handle).multiply_each)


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


def multiply_back(
    weight: EncodedWeight, fetched: Fetched, gradient: torch.Tensor, least_bytes: int = 0
) -> torch.Tensor:
    """The gradient of the inputs of `multiply`, given that of its outputs."""
    pieces = weight.pieces(fetched, least_bytes)
    return _summed(gradient[..., at] @ rows.to(gradient.dtype) for at, rows in pieces)


def _summed(parts: Iterable[torch.Tensor]) -> torch.Tensor:
    """In fp32, if there are several."""
    return functools.reduce(lambda total, part: total.float().add_(part), parts)


def training_piece_bytes(matrix: torch.Tensor, vectors: torch.Tensor) -> int:
    """Those of the inputs or the outputs. Joining smaller pieces' products would take more."""
    return vectors.shape[:-1].numel() * max(matrix.shape) * matrix.itemsize


def no_gradient(context: Any, weight: EncodedWeight) -> torch.Tensor | None:
    """If the caller does want the weight's gradient, the function that comes next refuses."""
    if not context.needs_input_grad[1]:
        return None
    return torch.zeros((), dtype=weight.like.dtype, device=weight.device).expand(weight.like.shape)


class Product(torch.autograd.Function):
    """`linear` with a weight.

    The backward pass decodes again, since keeping the values would keep the whole model.
    """

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, stored: Any) -> torch.Tensor:
        weight = stored.holder
        context.weight, context.dtype = weight, inputs.dtype
        return multiply_whole(weight, inputs, training_piece_bytes(weight.like, inputs))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight: EncodedWeight = context.weight
        of_inputs, size = None, training_piece_bytes(weight.like, gradient)
        if context.needs_input_grad[0]:
            of_inputs = _summed(
                multiply_back(weight, weight.fetch(t), gradient[..., t.rows or slice(None)], size)
                for t in weight.tiling.tiles
            ).to(context.dtype)
        return of_inputs, no_gradient(context, weight)


def linear(inputs: torch.Tensor, stored: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    outputs: torch.Tensor
    if opaque.listening.listener and (weight := encoded_behind(stored)):
        outputs = replayable_product(weight, inputs)
    else:
        outputs = Product.apply(inputs, stored)
    return outputs if bias is None else outputs + bias.to(outputs.dtype)


class StackProduct(torch.autograd.Function):
    """`bmm` with a stack that holds transposes, as Llama 4's experts do. A matrix at a time."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, stored: Any) -> torch.Tensor:
        context.weight, context.dtype = stored.holder, inputs.dtype
        return _with_each_matrix(multiply, stored.holder, inputs)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_inputs = _with_each_matrix(multiply_back, context.weight, gradient)
        return of_inputs.to(context.dtype), no_gradient(context, context.weight)


def _with_each_matrix(
    product: Callable[..., torch.Tensor], weight: EncodedWeight, batch: torch.Tensor
) -> torch.Tensor:
    stack = weight.fetch(weight.tiling.tiles[0])
    return torch.stack([product(weight, stack.matrix(i), each) for i, each in enumerate(batch)])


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
        return None, no_gradient(context, context.table)
