"""Catching the calls that PyTorch makes without asking a tensor's `__torch_function__`.

`torch.tensor(p)` goes straight to the dispatcher, and `torch.func` wraps its arguments natively.
"""

import ctypes
import functools
import gc
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from .._native import Error
from . import private

_C: Any = torch._C
# PyTorch has no kernels for this key, which comes before autograd's.
_KEY = "TESTING_ONLY_GenericWrapper"
_KEYS = _C.DispatchKeySet(_C._dispatch_key_parse(_KEY))
_COPIES = "detach", "clone", "_to_copy"
_WRAPPERS = (
    ("torch._functorch.eager_transforms", "_wrap_for_grad"),
    ("torch._functorch.vmap", "_add_batch_dim"),
)
_FUNCTIONAL = "torch._functorch.eager_transforms", "_maybe_wrap_functional_tensor"

# Forward-mode derivatives by themselves do not count.
in_a_transform: Callable[[], bool] = _C._are_functorch_transforms_active
# Tensors that are made within it are not wrapped for `torch.func`.
outside_transforms = temporarily_clear_interpreter_stack
_Replace = Callable[[torch.Tensor], torch.Tensor]


class _Keyed(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def mark(placeholder: torch.Tensor) -> None:
    """Takes its memory away. A native copy of whatever has it as `data` is then caught."""
    keyed = torch.Tensor._make_wrapper_subclass(
        _Keyed,
        placeholder.shape,
        placeholder.stride(),
        dtype=placeholder.dtype,
        device=placeholder.device,
        _extra_dispatch_keys=_KEYS,
    )
    private.set_data(placeholder, keyed)


@functools.cache
def catch(kind: type[torch.Tensor], replace: _Replace) -> object:
    """Those calls get `replace(tensor)` for a tensor of this class. Call it before `mark`."""
    for (path, name), instead in (*((each, replace) for each in _WRAPPERS), (_FUNCTIONAL, _refuse)):
        module = importlib.import_module(path)
        if hasattr(module, name):
            setattr(module, name, _replacing(getattr(module, name), kind, instead))
    _keep_legacy_types(kind, replace)
    others, copies = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in _COPIES:
        operator = functools.partial(_past_the_key, getattr(torch.ops.aten, name).default)
        copies.impl(name, _replacing(operator, kind, replace), _KEY)
    return others, copies  # The kernels last as long as these.


def _keep_legacy_types(kind: type, replace: _Replace) -> None:
    """`isinstance(p, torch.FloatTensor)` would take our key for the device."""
    metaclass = type(torch.FloatTensor)
    (methods,) = gc.get_referents(vars(metaclass))  # It is native, so `setattr` refuses.
    stock = methods["__instancecheck__"]

    def is_instance(cls: type, thing: Any) -> Any:
        return stock(cls, replace(thing) if issubclass(type(thing), kind) else thing)

    methods["__instancecheck__"] = is_instance
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(metaclass)


def _replacing(call: Callable[..., Any], kind: type, replace: _Replace) -> Callable[..., Any]:
    def replacing(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return call(replace(tensor) if isinstance(tensor, kind) else tensor, *args, **kwargs)

    return replacing


def _refuse(_: torch.Tensor) -> torch.Tensor:
    """PyTorch would take any other tensor in its place for a change of it."""
    raise Error("torch.func.functionalize cannot take an offloaded weight. Pass it .clone().")


def _past_the_key(operator: private.Operator, *args: Any, **kwargs: Any) -> Any:
    with _C._ExcludeDispatchKeyGuard(_KEYS):
        return operator(*args, **kwargs)
