"""The uses of names that PyTorch keeps private, apart from `dispatch`'s and `native_calls`'."""

import contextlib
import datetime
import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, BinaryIO, TypeVar

import torch
from torch.nn import functional
from torch.utils import _device, _python_dispatch, _pytree

_Subclass = TypeVar("_Subclass", bound=torch.Tensor)

Operator = torch._ops.OpOverload
DispatchMode = _python_dispatch.TorchDispatchMode
SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

no_torch_function: Any = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
has_function_mode = torch._C._is_torch_function_mode_enabled
MODULE_CALL = "_call_impl"  # What calling a module looks up on it, to run its hooks and `forward`.
# Unlike the public one, it is entered and left natively, so Ctrl-C cannot come halfway.
inference_mode = torch._C._InferenceMode
without_modes: Any = _python_dispatch._disable_current_modes
norm_of_each, scale_each = torch._foreach_norm, torch._foreach_mul_
stock_linear = torch._C._nn.linear
stock_attention = torch._C._nn.scaled_dot_product_attention
stock_numpy = torch._C.TensorBase.numpy
_LEAVES = torch.Tensor, int, float, str, torch.dtype, torch.device, type(None)
MASK_PREPARATION = "_preprocess_mask_arguments"  # Every kind of attention mask begins with it.
SAMPLING_LOOP = "_sample"  # The method in which `generate` decodes greedily, or samples.
# What transformers' experts multiply with, besides `linear`.
EXPERT_PRODUCTS = (functional, "grouped_mm"), (torch, "_grouped_mm"), (torch, "bmm"), (torch, "mm")
# What `torch.save` opens its file with. `torch.load` uses the second too, with the mode "rb".
SAVE_OPENERS = [(torch.serialization, name) for name in ("_open_zipfile_writer", "_open_file_like")]
_DATA: Any = torch._C.TensorBase.data
_GRAD: Any = torch._C.TensorBase.grad


def tree_map_only(
    kind: type, function: Callable[[Any], Any], tree: Any, whole: type | tuple[type, ...] = ()
) -> Any:
    """As PyTorch's, which is too slow for every guarded operation. A `whole` is never opened."""
    if isinstance(tree, (_LEAVES, whole)):
        return function(tree) if isinstance(tree, kind) else tree
    if type(tree) in (tuple, list):
        return type(tree)([tree_map_only(kind, function, each, whole) for each in tree])
    if type(tree) is dict:
        return {key: tree_map_only(kind, function, each, whole) for key, each in tree.items()}
    return _pytree.tree_map_only(kind, function, tree, lambda each: isinstance(each, whole))


def tree_leaves(tree: Any) -> list[Any]:
    """Likewise."""
    if isinstance(tree, _LEAVES):
        return [tree]
    if type(tree) not in (tuple, list, dict):
        return _pytree.tree_leaves(tree)
    parts = tree.values() if type(tree) is dict else tree
    return [leaf for each in parts for leaf in tree_leaves(each)]


def get_data(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.data`, past any override in its class."""
    data: torch.Tensor = _DATA.__get__(tensor)
    return data


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, past any override in its class."""
    with without_torch_function():
        _DATA.__set__(tensor, data)


def wrap_data_setter(convert: Callable[[Any], Any]) -> None:
    """From now on `tensor.data = values` assigns `convert(values)`."""

    def assign(tensor: torch.Tensor, values: Any) -> None:
        _DATA.__set__(tensor, convert(values))

    setattr(torch.Tensor, "data", property(_DATA.__get__, assign))  # noqa: B010


def get_grad(tensor: torch.Tensor) -> torch.Tensor | None:
    with without_torch_function():
        gradient: torch.Tensor | None = _GRAD.__get__(tensor)
    return gradient


def set_grad(tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
    with without_torch_function():
        _GRAD.__set__(tensor, gradient)


def version(tensor: torch.Tensor) -> int:
    """Autograd's count of in-place changes. Inference tensors keep none."""
    with without_torch_function():
        return 0 if tensor.is_inference() else tensor._version


def is_inference(tensor: torch.Tensor) -> bool:
    with without_torch_function():
        return tensor.is_inference()


def leave_inference_mode(parameter: torch.Tensor) -> None:
    """Makes a parameter that was created in that mode count its changes. It loses its values."""
    with inference_mode(False):
        fresh = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
        torch._C._swap_tensor_impl(parameter, fresh.requires_grad_(parameter.requires_grad))


def run_last_gradient_hook_first(parameter: torch.Tensor) -> None:
    hooks: Any = parameter._post_accumulate_grad_hooks
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)


def make_subclass(cls: type[_Subclass], data: torch.Tensor) -> _Subclass:
    """Unlike `as_subclass`, it is no view, so it can be given other memory."""
    made: _Subclass = torch.Tensor._make_subclass(cls, data)
    return made


def make_wrapper(cls: type[_Subclass], like: torch.Tensor, device: torch.device) -> _Subclass:
    """A tensor with the geometry and dtype of `like`, and no memory."""
    wrapper: Any = torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    return wrapper  # type: ignore[no-any-return]


def forbid_memory_access(tensor: torch.Tensor, message: str) -> None:
    """Makes native code raise, where it would read memory that the tensor does not have."""
    with without_torch_function():
        storage = torch.Tensor.untyped_storage(tensor)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def enclosing_saved_tensor_hooks() -> SavedTensorHooks | None:
    hooks: SavedTensorHooks | None = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def as_internal(hooks: SavedTensorHooks) -> SavedTensorHooks:
    """To be pushed at once. Selective checkpointing looks past these, and refuses other hooks."""
    pack = functools.partial(hooks[0])
    vars(pack).update(_checkpoint_internal=True, _user_hooks=enclosing_saved_tensor_hooks())
    return pack, hooks[1]


def push_saved_tensor_hooks(hooks: SavedTensorHooks) -> None:
    torch._C._autograd._push_saved_tensors_default_hooks(*as_internal(hooks))


def restore_saved_tensor_hooks(enclosing: SavedTensorHooks | None) -> None:
    """Pops whatever has been pushed since `enclosing` was innermost, which may be nothing."""
    while (innermost := enclosing_saved_tensor_hooks()) is not None and innermost != enclosing:
        torch._C._autograd._pop_saved_tensors_default_hooks()


def is_saving_checkpoint_inputs() -> bool:
    """From a saved-tensor hook: whether the code that saves the tensor is `checkpoint` itself."""
    frame: Any = sys._getframe(1)
    go_betweens = "overspill.", "torch._dynamo.", "torch.autograd.function"
    while (name := frame.f_globals.get("__name__", "")).startswith(go_betweens) and frame.f_back:
        frame = frame.f_back
    return bool(name == "torch.utils.checkpoint")


def is_checkpoints_hook(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_backward_function() -> int | None:
    """Its number in the graph. None also in the hooks that follow a gradient's accumulation."""
    node = torch._C._current_autograd_node()
    is_function = node is not None and not node.name().endswith("AccumulateGrad")
    return int(node._sequence_nr()) if is_function else None


def in_a_strangers_backward() -> bool:
    """Whether the backward function that is running is in Python, and not PyTorch's or ours."""
    owner = getattr(torch._C._current_autograd_node(), "_forward_cls", None)
    return owner is not None and not owner.__module__.startswith(("torch.", "overspill."))


def call_last_in_backward(callback: Callable[[], None]) -> None:
    """At the end of the backward pass that is running, after the callbacks of other libraries."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def drop_failed_backward_passes() -> None:
    """Autograd keeps what they had queued until its next pass, or until Python has gone.

    By then, freeing a tensor that was saved through hooks crashes the process.
    """
    with contextlib.suppress(RuntimeError), torch.inference_mode(False):
        (torch.zeros((), device="cpu", requires_grad=True) + 1).backward()


def process_group_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def process_group_timeout() -> datetime.timedelta | None:
    """The default group's, which new groups do not inherit."""
    group: Any = torch.distributed.group.WORLD
    backends = (group._get_backend(device) for device in group._device_types)
    return max((b.options._timeout for b in backends if hasattr(b, "options")), default=None)


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


def on_gpu_out_of_memory(callback: Callable[..., None]) -> None:
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(callback)  # type: ignore[attr-defined]


def storage_address(tensor: torch.Tensor) -> int:
    """Past any mode or wrapper, which would cost time for every tensor that is saved."""
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.untyped_storage(tensor).data_ptr()


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None for a tensor that has no such thing."""
    has_one = tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return torch._C.TensorBase.untyped_storage(tensor) if has_one else None


def users_of_storage(tensor: torch.Tensor) -> int:
    """How many tensors have its storage, itself included, and one more if Python code has that."""
    storage = tensor.untyped_storage()
    is_kept = sys.getrefcount(storage) > _UNKEPT_STORAGE_REFERENCES
    return torch._C._storage_Use_Count(storage._cdata) - 1 + is_kept


def is_shared_with_processes(tensor: torch.Tensor) -> bool:
    """By `share_memory_`, or through a file. A private mapping passes `is_shared` too."""
    storage: Any = tensor.untyped_storage()
    if storage.device.type != "cpu" or not storage.is_shared():
        return False
    try:
        return storage.filename is not None or storage._get_shared_fd() >= 0
    except RuntimeError:  # It is shared by name, under the `file_system` strategy.
        return True


def _references_to_storage(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage)


_UNKEPT_STORAGE_REFERENCES = _references_to_storage(torch.empty(1, device="cpu"))


def is_saved_for_backward(parameter: torch.Tensor) -> bool:
    """Python has one reference to it, and the node that accumulates its gradient may have one."""
    return parameter._use_count() > 1 + parameter.requires_grad


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which it is a view, or itself."""
    return tensor if tensor._base is None else tensor._base


def leaf_that_was_cast(tensor: torch.Tensor) -> torch.Tensor | None:
    node: Any = tensor.grad_fn
    if node is None or not node.name().startswith("ToCopyBackward"):
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def keep_from_cast_cache(tensor: torch.Tensor) -> None:
    """As PyTorch does for the outputs of a CUDA graph, whose values change too."""
    torch._C._set_cached_tensors_enabled(True)
    torch._C._add_cached_tensor(tensor)


def allow_in_cast_cache(tensor: torch.Tensor) -> None:
    torch._C._set_cached_tensors_enabled(True)  # Removing asserts it, even with nothing to remove.
    torch._C._remove_cached_tensor(tensor)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one run of memory, in some order of dimensions."""
    return in_memory_order(tensor).is_contiguous()


def function_name(function: Any) -> str:
    """The name of the function, method or property that `__torch_function__` was given."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        name = getattr(function.__self__, "fget", function.__self__).__name__
    return name


def frame_that_dispatched(caller: FrameType) -> FrameType | None:
    """From the caller of a `__torch_function__`: the function that it serves, unless native."""
    while caller.f_globals.get("__name__", "").startswith("torch._dynamo.") and caller.f_back:
        caller = caller.f_back
    is_from_python = caller.f_code is torch.overrides.handle_torch_function.__code__
    return caller.f_back if is_from_python else None


def native_method(name: str) -> Callable[..., Any] | None:
    """A tensor's method, past any patch of `Tensor`."""
    return getattr(torch._C.TensorBase, name, None)


def operator_name(operator: Operator) -> str:
    return operator._schema.name.removeprefix("aten::")


def written_arguments(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The values that the operator changes, with lists flattened."""
    values = dict(zip(_names_of_arguments(operator), args, strict=False)) | kwargs
    names = _declared_writes(operator)
    # Batch norm does not declare that it updates these.
    if "running_mean" in values and values.get("training", "momentum" in values):
        names = (*names, "running_mean", "running_var")
    return tree_leaves([values.get(name) for name in names]) if names else []


@functools.cache
def _names_of_arguments(operator: Operator) -> tuple[str, ...]:
    return tuple(argument.name for argument in operator._schema.arguments)


@functools.cache
def _declared_writes(operator: Operator) -> tuple[str, ...]:
    arguments = operator._schema.arguments
    return tuple(a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write)


def own_members(module: torch.nn.Module) -> dict[str, Any]:
    """Its own parameters and its children."""
    return {**module._parameters, **module._modules}


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's live table of parameters, which unlike `setattr` runs no checks or hooks."""
    return module._parameters


def set_own_parameters(module: torch.nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether any would run before or after its forward method."""
    shared = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
    )


def has_onednn_products(dtype: torch.dtype) -> bool:
    """Whether PyTorch gives this processor's products in bf16 or fp16 to oneDNN."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)())


def takes_derivatives() -> bool:
    """In either direction: `no_grad` does not stop forward mode."""
    return torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0


def transforms_functions() -> bool:
    """Whether forward-mode derivatives or `torch.func` are at work."""
    return (
        torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    )


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def operators_are_stock() -> bool:
    """False under a mode, a tracer or a patched `linear`, which would miss the engine's work."""
    if torch._C._len_torch_function_stack() or has_dispatch_mode():
        modes = torch.overrides._get_current_function_mode_stack()
        for mode in (*modes, *_python_dispatch._get_current_dispatch_mode_stack()):
            # A passive one is recording a layer, and is told of that work.
            if not (isinstance(mode, _device.DeviceContext) or hasattr(mode, "is_passive")):
                return False
    return not torch._C._is_tracing() and functional.linear is stock_linear


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def persistent_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those of its own buffers that `state_dict` includes."""
    left_out = module._non_persistent_buffers_set
    return {
        name: b for name, b in module._buffers.items() if b is not None and name not in left_out
    }


def local_entries(interface: Any) -> dict[str, Any]:
    """Those of one of transformers' registries that take the place of the shared ones."""
    return interface._local_mapping  # type: ignore[no-any-return]


def experts_implementation(config: Any) -> object:
    """This and the next two are transformers' terms for an implementation of experts."""
    return config._experts_implementation


def apply_activation(experts: Any, projected: torch.Tensor) -> torch.Tensor:
    """With its gate, if it has one."""
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    return activate(projected)  # type: ignore[no-any-return]


def gate_function(experts: Any) -> Any:
    return getattr(experts._apply_gate, "__func__", experts._apply_gate)


def apply_post_expert_norm(experts: Any, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return experts._apply_post_expert_norm(rows, ids)  # type: ignore[no-any-return]


def is_callers_cache(cache: Any) -> bool:
    """Whether `generate` was given it."""
    return bool(getattr(cache, "_is_user_defined", False))


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def drop_step_hooks(optimizer: Any) -> None:
    """Of a shallow copy. The step of a base class would run them again."""
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = {}, {}


def is_schedulers_wrapper(step: object) -> bool:
    """That does what `note_step_for_schedulers` does, and calls the class's method."""
    return hasattr(step, "_wrapped_by_lr_sched")


def mark_as_schedulers_wrapper(step: Any) -> None:
    step._wrapped_by_lr_sched = True


def note_step_for_schedulers(optimizer: Any) -> None:
    optimizer._opt_called = True


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Lets stock clipping pass all gradients of this class in one call."""
    torch.utils._foreach_utils._foreach_supported_types.append(cls)


def hide_from_compiler(cls: type[torch.Tensor]) -> None:
    """Makes `torch.compile` end its graph at each use of such a tensor."""
    config: Any = torch._dynamo.config
    with contextlib.suppress(AttributeError, KeyError):
        config.nontraceable_tensor_subclasses.add(cls)
        # Other threads start from the default.
        config._config["nontraceable_tensor_subclasses"].default.add(cls)


CAST = torch.ops.aten._to_copy.default
FOREACH_NORM = torch.ops.aten._foreach_norm.Scalar
FOREACH_ZERO = torch.ops.aten._foreach_zero_.default
FOREACH_SCALINGS = torch.ops.aten._foreach_mul_.Tensor, torch.ops.aten._foreach_mul_.Scalar
UNSCALE_GRADIENTS = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def load_shapes(file: str | BinaryIO) -> Any:
    """`torch.load` that reads no values, and notes where in the file they are."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        return torch.load(file, map_location="cpu", weights_only=True)


def offset_in_file(tensor: torch.Tensor) -> int:
    """Where the storage of a tensor from `load_shapes` starts."""
    storage: Any = tensor.untyped_storage()
    return int(storage._checkpoint_offset)
