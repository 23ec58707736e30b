"""Making a recording: a program, and all that must still be true for it to stand for its layer."""

import dataclasses
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._native import Holding, Pattern
from ..._runtime.runtime import Runtime
from ..._runtime.tracker import find_held, find_tracker
from ..._tensors.weight import Weight
from ..._torch import cast_cache, dispatch, private
from .assumptions import CodeState, LayerState, Partials, arguments_pattern, code_state
from .buffers import Buffers, with_buffers
from .checking import repeats
from .fusion import fused
from .graphs import Capture, with_graphs
from .observer import Observer
from .ports import Ported, with_ports
from .program import Geometry, Program, Refusal, as_function
from .recorder import Recorder
from .states import Question
from .together import with_joint_launches


class Circumstances(NamedTuple):
    stream: int
    is_splitting: bool
    settings: tuple[Any, ...]


@dataclasses.dataclass
class Replayer:
    """What the layers of one model share."""

    runtime: Runtime
    capture: Capture | None
    # A graph's tensors and the buffers serve one call at a time. Nobody waits for it: its holder
    # may be waiting for the end of their split pass.
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    buffers: Buffers = dataclasses.field(default_factory=Buffers)

    def circumstances(self) -> Circumstances:
        device = self.runtime.device
        stream = private.current_stream(device)
        is_splitting = self.runtime.handle.is_splitting(stream)
        return Circumstances(stream, is_splitting, dispatch.settings_of_operators(device))

    def hold(self, ids: list[int], name: str, now: Circumstances) -> Holding:
        # A split pass lets nothing move, and waits for the stream when it ends.
        return self.runtime.handle.hold_resident(
            ids, None if now.is_splitting else now.stream, name
        )


@dataclasses.dataclass
class Recording:
    run: Callable[..., Any]
    circumstances: Circumstances
    arguments: Pattern
    layouts: list[tuple[int, Geometry, torch.dtype]]  # Of the arguments that matter.
    suits_cache: Callable[[Sequence[Any]], bool] | None
    questions: list[Question]
    layer: Pattern
    partials: Partials
    code: CodeState
    hooks: list[Callable[[], bool]]  # Whether each would collect something.
    outside: list[tuple[weakref.ref[torch.Tensor], object]]
    weights: list[Weight]
    ids: list[int]
    placement: object
    replays: int = 0
    times_outdated: int = 0  # Since the last replay.

    def arguments_of(self, args: Any, kwargs: Any, device: torch.device) -> list[Any] | None:
        """The program's arguments, if it was made for such a call."""
        if (arguments := self.arguments.match((args, kwargs))) is None:
            return None
        for number, geometry, dtype in self.layouts:
            tensor = arguments[number]
            if tensor.shape != geometry.shape or tensor.dtype != dtype or tensor.device != device:
                return None
            if tensor.stride() != geometry.strides:
                # Only the stride of a dimension of one element may differ.
                steps = zip(geometry.shape, geometry.strides, tensor.stride(), strict=True)
                if any(size > 1 and own != given for size, own, given in steps):
                    return None
                arguments[number] = geometry.view(tensor)
        if self.questions and not all(each.holds(arguments) for each in self.questions):
            return None
        return arguments if self.suits_cache is None or self.suits_cache(arguments) else None

    def is_current(self, layer: nn.Module) -> bool:
        return (
            self.layer.still_matches(layer)
            and self.code.holds()
            and self.partials.hold()
            and not (self.outside and any(_place_of(t()) != place for t, place in self.outside))
        )


def placement_of(holding: Holding) -> object:
    return holding.arrangement, holding.addresses


def _place_of(tensor: Any) -> object:
    return dispatch.address(tensor), tensor.shape, tensor.stride(), tensor.dtype


class Attempt:
    """From before the call that is recorded until after it. Both steps raise Refusal."""

    def __init__(
        self, replayer: Replayer, name: str, layer: nn.Module, args: Any, kwargs: Any
    ) -> None:
        runtime = replayer.runtime
        self._replayer, self._name, self._layer, self._given = replayer, name, layer, (args, kwargs)
        self._circumstances = replayer.circumstances()
        self._pattern = arguments_pattern(self._given)
        self._arguments = self._pattern.match(self._given) or []
        self._state = LayerState(layer)
        ordinary = (each for each in self._state.tensors if not find_held(each))
        is_cached = any(each.requires_grad and each.dtype == torch.float32 for each in ordinary)
        if is_cached and cast_cache.in_use(runtime.device) is not None:
            raise Refusal("autocast caches the casts of its adapters")
        trackers = filter(None, map(find_tracker, self._state.tensors))
        self._weights = [t.weight for t in trackers if t.runtime is runtime and not t.is_shared]
        self._ids = [weight.tiling.first for weight in self._weights]
        holding = replayer.hold(self._ids, name, self._circumstances)
        holding.end()
        self._placement = placement_of(holding)
        resident = {w: at for w, at in zip(self._weights, holding.addresses, strict=True) if at}
        recorder = Recorder(self._arguments, self._state.tensors, resident, runtime.device)
        self.observer = Observer(recorder)

    def finish(self, result: Any, hooks: list[Callable[[], bool]]) -> Recording:
        if (recorder := self.observer.recorder) is None:
            raise Refusal(self.observer.refusal)
        if self._replayer.circumstances() != self._circumstances:
            raise Refusal("it ends a split pass, or changes PyTorch's settings")
        if not self._state.pattern.still_matches(self._layer):
            raise Refusal("it changes its own attributes")
        if list(map(id, self._pattern.match(self._given) or [])) != list(map(id, self._arguments)):
            raise Refusal("it changes its arguments")
        with private.without_torch_function():
            program = recorder.finish(result)
        if not self._replayer.lock.acquire(blocking=False):
            raise Refusal("another thread was using the model when it was recorded")
        try:
            program, suits_cache, _ = self._fastest_form_while_held(program, result)
        finally:
            self._replayer.lock.release()
        return Recording(
            as_function(range(program.arguments), program.steps, program.result, program.constants),
            self._circumstances,
            self._pattern,
            [(number, *program.layouts[number]) for number in sorted(recorder.examined)],
            suits_cache,
            recorder.questions,
            self._state.pattern,
            self._state.partials,
            code_state(self.observer.code, self._state.classes),
            hooks,
            [(weakref.ref(tensor), _place_of(tensor)) for tensor in recorder.outside],
            self._weights,
            self._ids,
            self._placement,
        )

    def _fastest_form_while_held(self, program: Program, result: Any) -> Ported:
        holding = self._replayer.hold(self._ids, self._name, self._circumstances)
        try:
            if placement_of(holding) != self._placement:
                raise Refusal("its weights moved while it was recorded")
            return self._fastest_form(program, result)
        finally:
            holding.end()

    def _fastest_form(self, program: Program, result: Any) -> Ported:
        capture, runtime = self._replayer.capture, self._replayer.runtime
        for is_fused in True, False:
            form = Ported(fused(program, runtime.handle) if is_fused else program)
            if capture is not None:
                if is_fused:
                    joint = with_joint_launches(form.program, runtime.handle)
                    form = with_ports(joint, runtime.handle, self._arguments)
                form = form._replace(program=with_graphs(form.program, capture, runtime.device))
            elif is_fused and runtime.device.type == "cpu":
                form = Ported(with_buffers(form.program, self._replayer.buffers))
            if repeats(form.program, form.rehearsal or self._arguments, result):
                return form
        raise Refusal("a replay did not give the same bits")


def idle_hooks(layer: nn.Module) -> list[Callable[[], bool]]:
    """transformers leaves hooks behind that collect outputs, and that act only when asked to.

    Raises Refusal if the layer has any other.
    """
    found: list[Callable[[], bool]] = []
    for name, hook in dispatch.hooks_within(layer):
        is_collector = getattr(hook, "__name__", "") == "output_capturing_hook"
        variables = inspect.getclosurevars(hook) if is_collector else None
        collector = variables and variables.globals.get("_active_collector")
        if not (variables and collector and "key" in variables.nonlocals):
            raise Refusal(f"{name} has a hook")
        found.append(functools.partial(_is_collecting, collector, variables.nonlocals["key"]))
        if found[-1]():
            raise Refusal(f"its {variables.nonlocals['key']} are wanted")
    return found


def _is_collecting(collector: Any, key: str) -> bool:
    return key in (collector.get() or ())
