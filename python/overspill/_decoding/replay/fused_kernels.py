"""The engine's kernels for chains of operators, and trials that they give PyTorch's bits."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from ..._native import Chain, Fused
from ..._pool import Handle
from ..._torch import private
from ..._torch.interop import DTYPES
from ..._torch.opaque import Kernel
from .program import Geometry

Order = tuple[int, bool]  # How many lanes sum a row's squares, and whether each takes neighbours.
_TRIED_ROWS = 64  # Another order changes about one row in three.
_MOST_GPU_LANES, _WARP = 512, 32
_orders: dict[object, Order | None] = {}
_gates: dict[object, bool] = {}


def describe(
    chain: Chain, dtype: torch.dtype, output: Geometry, operands: Sequence[tuple[Geometry, int]]
) -> Fused | None:
    """`operands` have their sizes in bytes. None unless all broadcast to contiguous rows."""
    shape = (1,) * (4 - len(output.shape)) + output.shape
    if len(shape) != 4 or not output.shape or dtype not in DTYPES or 0 in shape:
        return None
    strides = []
    for each in (*(geometry for geometry, _ in operands), output):
        if each.shape[-1:] != shape[-1:] or each.strides[-1] != 1:
            return None
        own = [stride * (size > 1) for size, stride in zip(each.shape, each.strides, strict=True)]
        strides.append(([0] * 4 + own)[-4:-1])
    offsets = [geometry.offset * itemsize for geometry, itemsize in operands]
    if len(operands) == 2:
        strides.insert(2, [0, 0, 0])
        offsets.append(0)
    return Fused(chain, DTYPES[dtype], shape, strides, offsets)


def kernel(handle: Handle, fused: Fused, output: Geometry, dtype: torch.dtype) -> Kernel:
    """It takes the tensors of which the operands are views."""
    device = handle.pool.device

    def arguments(result: int, first: int, second: int, third: int = 0) -> tuple[Any, ...]:
        return fused, first, second, third, result, private.current_stream(device)

    allocate = functools.partial(torch.empty_strided, *output[:2], dtype=dtype, device=device)
    return Kernel(allocate, handle.run_fused, arguments, Handle.run_each_fused)


def order_of_sums(handle: Handle, shape: tuple[int, ...]) -> Order | None:
    """The order in which PyTorch sums these rows, if ours can follow it."""
    key = handle.pool.device, math.prod(shape[:-1]), shape[-1]
    if key not in _orders:
        trial = functools.partial(_sums_alike, handle, key[1:])
        _orders[key] = next(filter(trial, _likely_orders(*key)), None)
    return _orders[key]


def _likely_orders(device: torch.device, rows: int, width: int) -> list[Order]:
    if device.type == "cpu":
        return [(lanes, False) for lanes in (8, 16, 4) if width % (4 * lanes) == 0]
    orders = []
    for takes_neighbours in (True, False) if width % 4 == 0 else (False,):
        most = min(_power_below(width // 4 if takes_neighbours else width), _MOST_GPU_LANES)
        height = min(_power_below(rows), _MOST_GPU_LANES // min(most, _WARP))
        orders.append((min(most, _MOST_GPU_LANES // height), takes_neighbours))
    return orders


def _power_below(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _random(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def _sums_alike(handle: Handle, shape: tuple[int, int], order: Order) -> bool:
    samples = _random((-(-_TRIED_ROWS // shape[0]), *shape), handle.pool.device)
    ones, rows = samples.new_ones(shape[1]), Geometry.of(samples[0])
    fused = describe(Chain.NORMALIZE, torch.float32, rows, [(rows, 4), (Geometry.of(ones), 4)])
    assert fused is not None
    fused.set_order(*order)
    run = kernel(handle, fused, rows, torch.float32)
    expected = [x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)) for x in samples]
    return torch.equal(torch.stack([run(x, ones) for x in samples]), torch.stack(expected))


def gates_alike(handle: Handle) -> bool:
    """Whether our silu has the bits of PyTorch's, which another compiler made."""
    device = handle.pool.device
    if device.type == "cuda" and device not in _gates:
        gate, up = 8 * _random((2, 1 << 14), device)
        row = Geometry.of(gate)
        fused = describe(Chain.GATE, torch.float32, row, [(row, 4), (row, 4)])
        assert fused is not None
        actual = kernel(handle, fused, row, torch.float32)(gate, up)
        _gates[device] = torch.equal(actual, functional.silu(gate) * up)
    return _gates.get(device, False)
