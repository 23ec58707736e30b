"""Counting one micro-batch of training, or one decoded token, of a model on the meta device."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ... import _native
from ..._base.errors import first_line
from ..._native import Call
from ..._torch import private
from .counter import ELEMENTWISE, Counter, MemoryEvent, Stage
from .stand_ins import as_on


@dataclasses.dataclass(frozen=True)
class Counts:
    tokens: int
    stages: list[Stage]
    activation_bytes: list[int]
    keeping: list[MemoryEvent]
    offloading: list[MemoryEvent]
    why_rough: str | None  # If the model itself could not be followed.
    is_random: bool  # As dropout is.

    @property
    def operators(self) -> int:
        return sum(stage.operators for stage in self.stages)

    @property
    def flops(self) -> float:
        """What does not grow with the batch is the reading of weights, and not arithmetic."""
        works = (each for stage in self.stages for each in stage.work.items())
        return sum(amount for (kind, _, _, grows), amount in works if grows and kind != ELEMENTWISE)

    def as_trace(self, resized: Mapping[int, int]) -> _native.Trace:
        """`resized` gives other sizes to some allocations, by their own."""
        stages = [
            (s.call, s.subject, s.operators, [(*k[:3], n, k[3]) for k, n in s.work.items()])
            for s in self.stages
        ]
        keeping, offloading = (
            [(identity, resized.get(size, size)) for identity, size in allocations]
            for allocations in (self.keeping, self.offloading)
        )
        return _native.Trace(self.tokens, stages, self.activation_bytes, keeping, offloading)


def count_pass(
    model: Any,
    weights: Sequence[torch.Tensor],
    device_type: str,
    rows: int,
    length: int,
    packed: bool = False,
    is_sliced: bool = False,
    keeps_cache: bool = True,
) -> Counts:
    """Trains if the model is in training mode. Otherwise it decodes after `length` tokens.

    `weights` are those that the engine would hold.
    """
    run = _train if model.training else functools.partial(_decode, keeps_cache)
    count = functools.partial(_count, model, weights, device_type, rows, length, packed, is_sliced)
    try:
        return count(run, None)
    except Exception as error:  # A model that looks at its values can raise anything.
        cause = f"{type(error).__name__}: {first_line(error)}"
    return count(_multiply_by_each_weight, cause)


def _count(
    model: Any,
    weights: Sequence[torch.Tensor],
    device_type: str,
    rows: int,
    length: int,
    packed: bool,
    is_sliced: bool,
    run: Callable[[Any, torch.Tensor, Counter], None],
    why_rough: str | None,
) -> Counts:
    counter = Counter(weights, rows * length, device_type, is_sliced, not model.training)
    inputs = _CheckpointInputs(counter)
    with (
        warnings.catch_warnings(),
        torch.random.fork_rng([]),
        torch.set_grad_enabled(model.training),
        as_on(device_type, model, counter, packed),
        _handing_over_gradients(weights, counter),
        torch.autograd.graph.saved_tensors_hooks(inputs.pack, inputs.unpack),
        counter,
    ):
        warnings.simplefilter("ignore")
        run(model, torch.empty(rows, length, dtype=torch.long, device="meta"), counter)
    offloading = list(counter.allocations)
    model.zero_grad()
    return Counts(
        counter.tokens,
        counter.stages,
        inputs.sizes,
        inputs.as_if_kept(offloading),
        offloading,
        why_rough,
        counter.is_random,
    )


def _train(model: Any, tokens: torch.Tensor, _: Counter) -> None:
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()


def _decode(keeps_cache: bool, model: Any, tokens: torch.Tensor, counter: Counter) -> None:
    takes = inspect.signature(model.forward).parameters
    only_last = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
    outputs = model(input_ids=tokens, use_cache=keeps_cache, **only_last)
    cache = {name: outputs[name] for name in outputs if "cache" in name or "past" in name}
    del outputs
    counter.restart(len(tokens))
    model(input_ids=tokens[:, :1], use_cache=True, **cache, **only_last).logits.float().argmax(-1)


def _multiply_by_each_weight(model: Any, tokens: torch.Tensor, counter: Counter) -> None:
    """A likeness of any model: the products with its matrices, and one saved input for each."""

    def layer(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        matrix = weight.flatten(0, -2)
        rows = hidden[:, :1].expand(-1, matrix.shape[1]).to(matrix.dtype)
        return hidden + functional.linear(rows, matrix).sum(1, keepdim=True).to(hidden.dtype)

    table = model.get_input_embeddings().weight
    count = tokens.numel() if model.training else len(tokens)
    counter.restart(count)
    hidden = table.new_empty(count, table.shape[-1]).requires_grad_(model.training)
    for weight in (p for p in model.parameters() if p.dim() > 1):
        hidden = checkpoint(layer, hidden, weight, use_reentrant=False)
    if model.training:
        hidden.sum().backward()


@contextlib.contextmanager
def _handing_over_gradients(weights: Sequence[torch.Tensor], counter: Counter) -> Iterator[None]:
    def hand_over(index: int, weight: torch.Tensor) -> None:
        counter.begin(Call.GRADIENT, index)
        weight.grad = None

    with contextlib.ExitStack() as hooks:
        for index, weight in enumerate(weights):
            if weight.requires_grad:
                hook = functools.partial(hand_over, index)
                hooks.enter_context(weight.register_post_accumulate_grad_hook(hook))
        yield


class _CheckpointInputs:
    """Offloads them, as the engine may, and can tell what keeping them would have allocated."""

    def __init__(self, counter: Counter) -> None:
        self.sizes: list[int] = []
        self._counter = counter
        self._originals: dict[int | None, int | None] = {}  # By the copy that was restored.

    def pack(self, tensor: torch.Tensor) -> Any:
        if not (
            tensor.requires_grad
            and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
            and private.is_saving_checkpoint_inputs()
        ):
            return tensor.detach()
        self._counter.begin(Call.OFFLOAD, len(self.sizes))
        self.sizes.append(tensor.nbytes)
        return len(self.sizes) - 1, self._counter.identity_of(tensor), tensor.shape, tensor.dtype

    def unpack(self, saved: Any) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        index, original, shape, dtype = saved
        self._counter.begin(Call.RESTORE, index)
        copy = torch.empty(shape, dtype=dtype, device="meta")
        if original is not None:
            self._originals[self._counter.identity_of(copy)] = original
        return copy

    def as_if_kept(self, allocations: list[MemoryEvent]) -> list[MemoryEvent]:
        """An original then lives until its copy would have died."""
        originals = set(self._originals.values())
        return [
            (self._originals.get(identity) or identity, size)
            for identity, size in allocations
            if identity not in (self._originals if size else originals)
        ]
