"""What the meta device lacks: fused kernels, and routing that depends on values."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from ..._decoding import expert_gate
from ..._decoding.expert_updates import apply_by_groups
from ..._decoding.experts import stack_names
from ..._files.encoded import encoded_of
from ..._models.adapters.batched_experts import multiplies_in_batches, run_with_terms
from ..._models.adapters.experts import terms_of, updates_of
from ..._models.adapters.watching import wraps_a_parameter
from ..._models.loss import chunked_loss
from ..._models.loss.cross_entropy import FusedCrossEntropy
from ..._torch import private
from .counter import Counter

_SCALED_DOT_PRODUCT = functional.scaled_dot_product_attention


@contextlib.contextmanager
def as_on(device_type: str, model: nn.Module, counter: Counter, packed: bool) -> Iterator[None]:
    """Within it, a meta model works and allocates as it would on that device."""
    attention = functools.partial(_attention, counter, device_type, packed)
    logits = chunked_loss.CHUNK_LOGITS
    patches: list[Any] = [
        mock.patch.object(functional, "scaled_dot_product_attention", attention),
        mock.patch.dict(logits, meta=logits[device_type]),
        *_patches_of_experts(model),
    ]
    if device_type == "cuda":
        loss = functools.partial(_fused_loss, counter)
        patches.append(mock.patch.object(chunked_loss, "summed_cross_entropy", loss))
        norm = functools.partial(_fused_norm, counter)
        patches.append(mock.patch.object(functional, "rms_norm", norm))
        gate = functools.partial(_GateKernel, counter)
        patches.append(mock.patch.object(expert_gate, "kernels_for", gate))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def _attention(
    counter: Counter,
    device_type: str,
    packed: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **more: Any,
) -> Any:
    counter.is_random |= dropout_p > 0
    if device_type == "cpu":
        is_fused = dropout_p == 0
    else:
        is_fused = query.dtype != torch.float32 or query.shape[1] == key.shape[1]
    if not is_fused:
        return _SCALED_DOT_PRODUCT(query, key, value, attn_mask, dropout_p, is_causal, **more)
    # PyTorch makes a copy of a mask in the scores' dtype. A packed row's own mask is a byte each.
    pairs = len(query) * query.shape[2] * key.shape[2]
    mask_bytes = query.itemsize + 1 if packed else query.itemsize * (attn_mask is not None)
    mask = query.new_empty(pairs * mask_bytes, dtype=torch.uint8)
    return _Attention.apply(query, key, value, mask, counter, is_causal, device_type == "cuda")


class _Attention(torch.autograd.Function):
    """Keeps no scores. Its backward pass has five products where the forward has two."""

    @staticmethod
    def forward(
        context: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor,
        counter: Counter,
        is_causal: bool,
        on_gpu: bool,
    ) -> torch.Tensor:
        rows, heads, length, _ = query.shape
        result = query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        normalizers = query.new_empty(rows, heads, length, dtype=torch.float32)
        context.save_for_backward(query, key, value, result, normalizers, mask)
        context.counter, context.on_gpu = counter, on_gpu
        context.flops = 2 * (query.numel() + result.numel()) * key.shape[2] / (1 + is_causal)
        if on_gpu and mask.numel():  # The kernels that take one pad a head to a power of two.
            width = query.shape[-1]
            context.flops *= 2 ** (width - 1).bit_length() / width
        if length == 1:
            counter.add_traffic(key, value)
        else:
            counter.add_attention(query.dtype, length, context.flops)
        return result

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, *_kept = context.saved_tensors
        context.counter.add_attention(query.dtype, query.shape[2], 2.5 * context.flops)
        gradients = list(map(torch.empty_like, (query, key, value)))
        if context.on_gpu:
            # The kernel sums the queries' gradient in fp32, and gives each head keys of its own.
            copies = 2 * (key.shape[1] < query.shape[1])
            context.counter.add_temporaries(4 * query.numel(), *[query.nbytes] * copies)
        return *gradients, None, None, None, None


def _fused_norm(
    counter: Counter, inputs: torch.Tensor, _: Any, weight: Any = None, eps: Any = None
) -> Any:
    # An operator with the weight tells the counter that it is used.
    return _Norm.apply(inputs.contiguous(), None if weight is None else weight * 1, counter)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: Any, counter: Counter) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        context.counter = counter
        counter.add_traffic(inputs, inputs)
        return torch.empty_like(inputs)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        trains = context.needs_input_grad[1]
        context.counter.add_traffic(*[inputs] * (3 + 2 * trains))
        return torch.empty_like(inputs), torch.empty_like(weight) if trains else None, None


class _LossKernels:
    def __init__(self, counter: Counter, logits: torch.Tensor) -> None:
        self._counter = counter
        self._size = logits.nbytes

    def normalize(self, *_: Any) -> None:
        self._counter.add_bytes(self._size, self._size)

    def differentiate(self, *_: Any) -> None:
        self._counter.add_bytes(self._size, 2 * self._size)


class _GateKernel:
    def __init__(self, counter: Counter, inputs: torch.Tensor) -> None:
        self._counter = counter
        self._size = inputs.nbytes

    def gate(self, *_: Any) -> None:
        """It moves 1.5 times its inputs forwards, twice with a checkpoint, and 2.5 times back."""
        self._counter.add_bytes(self._size, self._size * 11 // 6)


def _fused_loss(counter: Counter, logits: torch.Tensor, targets: torch.Tensor, ignored: int) -> Any:
    return FusedCrossEntropy.apply(logits, targets, ignored, _LossKernels(counter, logits))


def holds_experts(module: nn.Module) -> bool:
    stacks = [p for p in module.parameters(recurse=False) if p.dim() == 3]
    return len(stacks) >= 2 and all(len(p) == getattr(module, "num_experts", 0) for p in stacks)


def experts_used(experts: int, per_token: int, tokens: int) -> float:
    """The expected number that get any token, if each token chooses at random."""
    return experts * (1 - (1 - min(per_token / experts, 1)) ** tokens)


def _patches_of_experts(module: nn.Module) -> Iterator[Any]:
    if (forward := _forward_for(module)) is not None:
        yield mock.patch.object(module, "forward", functools.partial(forward, module))
    else:
        for child in module.children():
            yield from _patches_of_experts(child)


def _forward_for(module: Any) -> Callable[..., Any] | None:
    """In place of its own, if that looks at values or is not what a run would use."""
    if wraps_a_parameter(module):
        names = stack_names(layer := module.get_base_layer())
        if names is None and multiplies_in_batches(layer):
            return _adapted_in_batches
        return _adapted if names and module.parameter_name in names else None
    if not holds_experts(module):
        return None
    if module.training and (names := stack_names(module)):
        if any(encoded_of(module.get_parameter(name)) for name in names):
            return _by_groups
        if private.experts_implementation(module.config) in ("auto", "grouped_mm"):
            return None
    return _evenly_routed


def _by_groups(layer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    names: Any = stack_names(layer)
    return apply_by_groups(layer, names, *args, **kwargs)


def _adapted(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    names: Any = stack_names(layer := wrapper.get_base_layer())
    if updates := updates_of(wrapper, names):
        return _by_groups(layer, *args, **kwargs, updates=updates)
    return type(wrapper).forward(wrapper, *args, **kwargs)


def _adapted_in_batches(wrapper: Any, *operands: torch.Tensor) -> Any:
    if terms := terms_of(wrapper):
        return run_with_terms(wrapper.get_base_layer(), terms, operands)
    return type(wrapper).forward(wrapper, *operands)


def _evenly_routed(module: nn.Module, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Each expert that is used gets the same number of rows."""
    if not (args or kwargs):  # The caller has dealt the rows out.
        return type(module).forward(module, hidden)
    routing = cast(torch.Tensor, (*args, *kwargs.values())[-1])
    tokens, per_token = routing.shape
    stacks = [p for p in module.parameters(recurse=False) if p.dim() == 3]
    used = round(experts_used(len(stacks[0]), per_token, tokens))
    chosen = torch.empty(tokens * per_token, dtype=torch.long, device="meta")
    dealt = chosen.new_empty(used, max(1, round(len(chosen) / used)))
    rows = hidden.reshape(tokens, -1)[dealt]
    first, *_, last = (stack if used == len(stack) else stack[:used] for stack in stacks)
    inner = rows @ (first.mT if first.shape[2] == rows.shape[2] else first)
    if inner.shape[2] == 2 * last[0].numel() // rows.shape[2]:
        gate, up = inner.chunk(2, -1)
        inner = functional.silu(gate) * up
    outer = (inner @ (last.mT if last.shape[2] == inner.shape[2] else last)).flatten(0, 1)[chosen]
    weighted = outer.view(tokens, per_token, -1) * routing.unsqueeze(-1)
    return weighted.sum(1).to(hidden.dtype).view(hidden.shape)
