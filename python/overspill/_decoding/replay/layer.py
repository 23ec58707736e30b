"""Deciding, at each call of a decoder layer, whether to replay it, record it or just run it."""

import collections
import dataclasses
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import Cache

from ..._native import Holding, Pattern
from ..._runtime.runtime import Runtime
from ..._runtime.tracker import find_held, find_tracker
from ..._tensors.weight import Weight
from ..._torch import cast_cache, dispatch, opaque, private
from ..._torch.override import override
from .assumptions import CodeState, LayerState, arguments_pattern, code_state
from .checking import repeats
from .fusion import fused
from .graphs import Capture, graphs_for, with_graphs
from .observer import Observer
from .program import Geometry, Program, Refusal, as_function
from .recorder import Recorder

MOST_TOKENS = 16
_MOST_RECORDINGS = 8  # For each layer: one for each shape of its inputs.
# A recording takes about as long as this many replays save.
_REPLAYS_THAT_PAY = 32
_NOT_REPLAYED = object()


def replay_layers(model: nn.Module, runtime: Runtime) -> None:
    shared = _Shared(runtime, graphs_for(runtime.device))
    for name, layer in _layers_of(model, ""):
        runtime.not_replayed[name] = None
        override(layer, "forward", ReplayedLayer(name, layer, shared))


def _layers_of(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _layers_of(child, f"{prefix}{name}.")


@dataclasses.dataclass
class _Shared:
    runtime: Runtime
    capture: Capture | None
    # A graph's tensors serve one call at a time.
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass
class _Recording:
    """A program, and all that must still be true for it to stand for the layer."""

    run: Callable[..., Any]
    circumstances: object
    arguments: Pattern
    layouts: list[tuple[int, Geometry, torch.dtype]]  # Of the arguments that matter.
    layer: Pattern
    code: CodeState
    hooks: list[Callable[[], bool]]  # Whether each would collect something.
    outside: list[tuple[weakref.ref[torch.Tensor], object]]
    weights: list[Weight]
    ids: list[int]
    placement: object
    replays: int = 0

    def suits(self, args: Any, kwargs: Any, device: torch.device) -> list[Any] | None:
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
        return arguments

    def is_current(self, layer: nn.Module) -> bool:
        return (
            self.layer.match(layer) is not None
            and self.code.holds()
            and all(_place_of(tensor()) == place for tensor, place in self.outside)
        )


class ReplayedLayer:
    """Wraps a layer's forward method. A replay gives the same bits as the method would."""

    def __init__(self, name: str, layer: nn.Module, shared: _Shared) -> None:
        self._name = name
        self._layer = weakref.ref(layer)
        self._shared = shared
        self._recordings: list[_Recording] = []
        self._misses = collections.Counter[torch.Size]()
        self._patience = 2  # How often a shape must come before it is recorded.

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() or dispatch.compiler_callback()):
            hidden = args[0] if args else kwargs.get("hidden_states")
            if type(hidden) is torch.Tensor and hidden.dim() == 3 and not hidden.is_nested:
                batch, length, _ = shape = hidden.shape
                if 0 < batch * length <= MOST_TOKENS:
                    result = self._few_tokens(forward, shape, args, kwargs)
                    if result is not _NOT_REPLAYED:
                        return result
        return forward(*args, **kwargs)

    def _few_tokens(self, forward: Any, shape: torch.Size, args: Any, kwargs: Any) -> Any:
        shared = self._shared
        if opaque.listening.listener is not None or private.in_backward():
            return _NOT_REPLAYED
        if not private.operators_are_stock() or private.transforms_functions():
            self._note("a mode or a patch is watching PyTorch's operators", args, kwargs)
            return _NOT_REPLAYED
        if shared.lock.locked():
            return _NOT_REPLAYED
        with shared.lock:
            result = self._replay(args, kwargs)
        if result is not _NOT_REPLAYED or not _has_cache(args, kwargs):
            return result
        self._misses[shape] += 1
        if self._misses[shape] < self._patience:
            return _NOT_REPLAYED
        return self._record(forward, args, kwargs)

    def _replay(self, args: Any, kwargs: Any) -> Any:
        runtime, layer = self._shared.runtime, self._layer()
        circumstances = self._circumstances()
        for recording in self._recordings:
            if recording.circumstances == circumstances:
                arguments = recording.suits(args, kwargs, runtime.device)
                if arguments is not None:
                    break
        else:
            return _NOT_REPLAYED
        if layer is None or not recording.is_current(layer):
            return self._drop(recording)
        if recording.hooks and any(collects() for collects in recording.hooks):
            return _NOT_REPLAYED
        if (cache := cast_cache.in_use(runtime.device)) is not None:
            for weight in recording.weights:
                weight.note_use(cache)
            if any(weight.is_outdated_in(cache) for weight in recording.weights):
                return _NOT_REPLAYED
        runtime.begin_use()
        for weight in recording.weights:
            if weight.mirrors:
                weight.pull()
        holding = self._hold(recording.ids)
        try:
            if _placement(holding) != recording.placement:
                return self._drop(recording)
            recording.replays += 1
            if recording.replays == _REPLAYS_THAT_PAY:
                self._patience = 2
            runtime.not_replayed[self._name] = ""
            return recording.run(*arguments)
        finally:
            holding.end()

    def _drop(self, recording: _Recording) -> object:
        self._recordings = [each for each in self._recordings if each is not recording]
        self._shared.runtime.not_replayed[self._name] = "it or its memory has been changed"
        return _NOT_REPLAYED

    def _hold(self, ids: list[int]) -> Holding:
        runtime = self._shared.runtime
        stream = private.current_stream(runtime.device)
        # A split pass lets nothing move, and waits for the stream when it ends.
        fenced = None if runtime.handle.is_splitting(stream) else stream
        return runtime.handle.hold_resident(ids, fenced, self._name)

    def _circumstances(self) -> object:
        runtime = self._shared.runtime
        stream = private.current_stream(runtime.device)
        settings = dispatch.settings_of_operators(runtime.device)
        return stream, runtime.handle.is_splitting(stream), settings

    def _note(self, reason: str, args: Any, kwargs: Any) -> None:
        if _has_cache(args, kwargs):
            self._shared.runtime.not_replayed[self._name] = reason

    def _record(self, forward: Any, args: Any, kwargs: Any) -> Any:
        """Runs the layer, unless it is plain beforehand that no recording could be made."""
        result = _NOT_REPLAYED
        try:
            layer: Any = self._layer()
            if sys.getprofile() is not None:
                raise Refusal("a profiler was running when it was to be recorded")
            hooks = _idle_hooks(layer)
            # What fails, or is soon out of date, is tried less and less often.
            self._misses.clear()
            self._patience *= 2
            attempt = _Attempt(self._shared, self._hold, layer, args, kwargs)
            circumstances = self._circumstances()
            result = attempt.observer.run(forward, args, kwargs)
            if self._circumstances() != circumstances:
                raise Refusal("it ends a split pass, or changes PyTorch's settings")
            with self._shared.lock:
                recording = attempt.finish(result, circumstances, hooks)
            self._recordings = [recording, *self._recordings][:_MOST_RECORDINGS]
            self._note("", args, kwargs)
        except Refusal as refusal:
            self._note(str(refusal), args, kwargs)
        return result


class _Attempt:
    """From before the call that is recorded until after it."""

    def __init__(
        self,
        shared: _Shared,
        hold: Callable[[list[int]], Holding],
        layer: nn.Module,
        args: Any,
        kwargs: Any,
    ) -> None:
        self._shared, self._hold, self._layer, self._given = shared, hold, layer, (args, kwargs)
        self._pattern = arguments_pattern(self._given)
        self._arguments = self._pattern.match(self._given) or []
        self._state = LayerState(layer)
        ordinary = (each for each in self._state.tensors if not find_held(each))
        is_cached = any(each.requires_grad and each.dtype == torch.float32 for each in ordinary)
        if is_cached and cast_cache.in_use(shared.runtime.device) is not None:
            raise Refusal("autocast caches the casts of its adapters")
        trackers = filter(None, map(find_tracker, self._state.tensors))
        own = (each for each in trackers if each.runtime is shared.runtime and not each.is_shared)
        self._weights = [tracker.weight for tracker in own]
        self._ids = [weight.tiling.first for weight in self._weights]
        holding = hold(self._ids)
        holding.end()
        self._placement = _placement(holding)
        resident = {w: at for w, at in zip(self._weights, holding.addresses, strict=True) if at}
        device = shared.runtime.device
        self.observer = Observer(Recorder(self._arguments, self._state.tensors, resident, device))

    def finish(self, result: Any, circumstances: object, hooks: list[Any]) -> _Recording:
        if (recorder := self.observer.recorder) is None:
            raise Refusal(self.observer.refusal)
        if self._state.pattern.match(self._layer) is None:
            raise Refusal("it changes its own attributes")
        if list(map(id, self._pattern.match(self._given) or [])) != list(map(id, self._arguments)):
            raise Refusal("it changes its arguments")
        with private.without_torch_function():
            program = recorder.finish(result)
        holding = self._hold(self._ids)
        try:
            if _placement(holding) != self._placement:
                raise Refusal("its weights moved while it was recorded")
            program = self._checked(program, result)
        finally:
            holding.end()
        return _Recording(
            as_function(range(program.arguments), program.steps, program.result, program.constants),
            circumstances,
            self._pattern,
            [(number, *program.layouts[number]) for number in sorted(recorder.examined)],
            self._state.pattern,
            code_state(self.observer.code, self._state.classes),
            hooks,
            [(weakref.ref(tensor), _place_of(tensor)) for tensor in recorder.outside],
            self._weights,
            self._ids,
            self._placement,
        )

    def _checked(self, program: Program, result: Any) -> Program:
        capture, runtime = self._shared.capture, self._shared.runtime
        for each in fused(program, runtime.handle), program:
            form = with_graphs(each, capture, runtime.device) if capture else each
            if repeats(form, self._arguments, result):
                return form
        raise Refusal("a replay did not give the same bits")


def _has_cache(args: Any, kwargs: Any) -> bool:
    return any(isinstance(each, Cache) for each in (*args, *kwargs.values()))


def _placement(holding: Holding) -> object:
    return holding.arrangement, holding.addresses


def _place_of(tensor: Any) -> object:
    return dispatch.address(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _idle_hooks(layer: nn.Module) -> list[Callable[[], bool]]:
    """transformers leaves hooks behind that collect outputs, and that act only when asked to."""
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
