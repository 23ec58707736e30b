"""What recording and replaying operators needs of PyTorch's internals."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .private import Operator, has_hooks, operator_name

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_INDEXING = "index", "index_put", "index_put_", "_index_put_impl_"
_CHANGES_STORAGE = "resize_", "resize_as_", "set_"
_kernels_registered = 0

address = _C.TensorBase.data_ptr  # A parameter's own method would watch for writes.
share_storage = _C._is_alias_of
push_dispatch_mode = _C._push_on_torch_dispatch_stack
# Falsy unless `torch.compile` is at work on the frames that this thread enters.
compiler_callback = _C._dynamo.eval_frame.get_eval_frame_callback


def pop_passive_dispatch_mode() -> None:
    count = _C._len_torch_dispatch_stack()
    if count and hasattr(_C._get_dispatch_stack_at(count - 1), "is_passive"):
        _C._pop_torch_dispatch_stack(None)


def push_modes(functions: object, operators: object) -> None:
    """For this thread alone. Entering a dispatch mode would also set flags for all threads."""
    _C._push_on_torch_function_stack(functions)
    push_dispatch_mode(operators)


def pop_passive_modes() -> None:
    """However far `push_modes` got."""
    pop_passive_dispatch_mode()
    count = _C._len_torch_function_stack()
    if count and hasattr(_C._get_function_stack_at(count - 1), "is_passive"):
        _C._pop_torch_function_stack()


def is_composite(operator: Operator, device: torch.device) -> bool:
    """Whether it only calls other operators."""
    has_kernel = operator.has_kernel_for_dispatch_key
    own = _C.DispatchKey.CUDA if device.type == "cuda" else _C.DispatchKey.CPU
    name = operator.name()
    return bool(
        _C._dispatch_has_kernel(name)
        and _C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)
        and not (has_kernel(own) or has_kernel(_C.DispatchKey.CompositeExplicitAutograd))
    )


def call_composite(operator: Operator, args: Any, kwargs: Any) -> Any:
    """Unlike `decompose`, it never takes a version in Python, whose bits might differ."""
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def entry_of(operator: Operator) -> Callable[..., Any]:
    """The same call, without a Python frame."""
    return operator._op


def why_not_repeatable(operator: Operator, args: Sequence[Any]) -> str:
    """Empty if the same shapes always lead to the same work."""
    tags, name = operator.tags, operator_name(operator)
    if operator.namespace not in ("aten", "transformers"):
        return "is not one of PyTorch's operators"
    if torch.Tag.nondeterministic_seeded in tags:
        return "is random"
    if torch.Tag.data_dependent_output in tags:
        return "gives Python a tensor's values"
    if name in _INDEXING:
        masks = torch.bool, torch.uint8
        is_dynamic = any(each is not None and each.dtype in masks for each in args[1])
    else:
        is_dynamic = torch.Tag.dynamic_output_shape in tags or name in _CHANGES_STORAGE
    return "gives a shape that depends on values" if is_dynamic else ""


def changes_only_geometry(operator: Operator) -> bool:
    return torch.Tag.inplace_view in operator.tags


def can_be_captured(operator: Operator) -> bool:
    """Grouped products read their sizes on the host, except for some cards and dtypes."""
    return operator.namespace == "aten" and operator_name(operator) != "_grouped_mm"


def without_autocast(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _C._DisableAutocast():
        return function(*args, **kwargs)


@functools.cache
def count_registered_kernels() -> None:
    register: Callable[..., None] = torch.library.Library.impl

    @functools.wraps(register)
    def counting(*args: Any, **kwargs: Any) -> None:
        global _kernels_registered
        _kernels_registered += 1
        register(*args, **kwargs)

    torch.library.Library.impl = counting  # type: ignore[method-assign]


def settings_of_operators(device: torch.device) -> tuple[Any, ...]:
    """All that can change which operators some code calls, or which kernels those queue."""
    modes = range(_C._len_torch_function_stack())
    common = (
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.get_default_dtype(),
        len(torch.library._impls),  # With the next, it shows any kernel that comes or goes.
        _kernels_registered,
        modes and [_C._get_function_stack_at(at).device for at in modes],
    )
    if device.type != "cuda":
        return common
    return (
        *common,
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_blas_preferred_backend(),
        _C._get_deterministic_algorithms(),
    )


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """With one kernel, where it can."""
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    else:
        torch._foreach_copy_(targets, sources)


def stop_allocating_to(device: torch.device, pool: Any) -> None:
    """After a capture that failed, for which some versions of PyTorch do not."""
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device.index, pool)


def hooks_after(module: nn.Module) -> list[Any]:
    """Those that are given what its forward method returns."""
    shared = torch.nn.modules.module
    return [*shared._global_forward_hooks.values(), *module._forward_hooks.values()]


def own_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_any_hooks(modules: Sequence[nn.Module]) -> bool:
    """Whether calling one of them would run any, or set any for the backward pass."""
    shared = torch.nn.modules.module
    for_all = shared._global_backward_hooks or shared._global_backward_pre_hooks
    return any(
        for_all or has_hooks(m) or m._backward_hooks or m._backward_pre_hooks for m in modules
    )


def arguments_by_name(operator: Operator, args: Any, kwargs: Any) -> dict[str, Any]:
    """Without those that have their default values."""
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def hooks_within(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those that its forward method would run, each with a name for its owner."""
    shared = torch.nn.modules.module
    for hooks in shared._global_forward_hooks, shared._global_forward_pre_hooks:
        yield from (("every module", hook) for hook in hooks.values())
    for name, module in layer.named_modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks) if name else ():
            yield from ((f"its {name}", hook) for hook in hooks.values())
