"""Wrapping a method of one object, whose class stays as it is."""

import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._native import Error
from .packages import TRUSTED, package_of


class Override:
    """Calls `around(original, *args, **kwargs)` in place of a method.

    It makes no reference cycle, so the object is freed as promptly as before. Copies and pickles
    of the object get the method that it replaced.
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._name = name
        # The compiler takes whatever is called `_call_impl` for the stock function.
        self.__name__ = name.lstrip("_")
        self.__doc__ = getattr(owner, name).__doc__
        self._owner = weakref.ref(owner)
        self.earlier = vars(owner).get(name)
        self.around = around
        self.kept_owner: object = None  # Once nothing else refers to it.

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (owner := self._owner()) is None:
            return self._original()  # Which says that it is gone.
        original = self.earlier or getattr(type(owner), self._name).__get__(owner)
        return self.around(original, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original())

    @property
    def __self__(self) -> object:
        return self._owner()

    @property
    def __func__(self) -> Callable[..., Any]:
        """As a bound method has. accelerate wraps this, and later binds it to the object again."""

        def function(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            if instance is self._owner():
                return self(*args, **kwargs)
            # A copy of the object has been bound in its place.
            stock = getattr(type(instance), self._name)
            return getattr(beneath_overrides(self), "__func__", stock)(instance, *args, **kwargs)

        owner = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [owner, *self.__signature__.parameters.values()]
        vars(function)["__signature__"] = self.__signature__.replace(parameters=parameters)
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        replaced = beneath_overrides(self)
        if replaced is None:
            return getattr, (self._owner(), self._name)
        return operator.getitem, ([replaced], 0)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _original(self) -> Any:
        if (owner := self._owner()) is None:
            raise Error(
                f"the model is gone. Keep a reference to it, and not only to its {self._name}."
            )
        return self.earlier or getattr(type(owner), self._name).__get__(owner)


def override(owner: object, name: str, around: Callable[..., Any]) -> None:
    vars(owner)[name] = Override(owner, name, around)
    if isinstance(owner, torch.nn.Module) and "__getstate__" not in vars(owner):
        override(owner, "__getstate__", _state_without_overrides)
    is_kept_by_methods = isinstance(owner, torch.nn.Module | torch.optim.Optimizer)
    if is_kept_by_methods and not hasattr(type(owner), "__del__"):
        setattr(type(owner), "__del__", _live_on_in_methods)  # noqa: B010


def override_beneath(owner: object, name: str, around: Callable[..., Any]) -> None:
    """As `override`, but the earlier ones stay around it."""
    if not isinstance(last := vars(owner).get(name), Override):
        return override(owner, name, around)
    while isinstance(last.earlier, Override):
        last = last.earlier
    return _insert_beneath(last, Override(owner, name, around))


def override_within(owner: object, name: str, around: Callable[..., Any], kind: type) -> None:
    """As `override`, but an earlier one whose `around` is of that kind stays around it."""
    method = vars(owner).get(name)
    while isinstance(method, Override):
        if isinstance(method.around, kind):
            return _insert_beneath(method, Override(owner, name, around))
        method = method.earlier
    return override(owner, name, around)


def _insert_beneath(outer: Override, added: Override) -> None:
    added.earlier, outer.earlier = outer.earlier, added


def _live_on_in_methods(owner: object, is_ending: Callable[[], bool] = sys.is_finalizing) -> None:
    """A bound method keeps its object alive, as in `load(name).save_pretrained(folder)`.

    So a dying module gives itself to its overrides, and takes copies in their place. Unless a
    caller has one, they die at once and the module with them. Weak references to it stay good.
    """
    for name, method in () if is_ending() else list(vars(owner).items()):
        if type(method) is Override and method.__self__ is owner:
            vars(owner)[name] = copy = object.__new__(Override)
            vars(copy).update(vars(method))
            method.kept_owner = owner


def _state_without_overrides(stock: Callable[[], Any]) -> Any:
    """A shallow copy that kept them would run the original in its place."""
    state = stock()
    if not isinstance(state, dict):
        return state
    ours = {k for k, v in state.items() if isinstance(v, Override) and v._name == k}
    beneath = {name: each for name in ours if (each := beneath_overrides(state[name]))}
    return {name: value for name, value in state.items() if name not in ours} | beneath


def arounds_of(owner: object, name: str) -> Iterator[Callable[..., Any]]:
    """Those that a call of the method is known to pass through, outermost first."""
    method = vars(owner).get(name)
    while isinstance(method, Override):
        yield method.around
        method = method.earlier


def ends_in_its_class(method: Any, owner: object, name: str) -> bool:
    """Whether `method` is the class's own, apart from our overrides. If not, it must be called."""
    method = beneath_overrides(method)
    return method is None or getattr(method, "__func__", None) is getattr(type(owner), name)


def runs_trusted_code(module: Any) -> bool:
    """Whether its forward method is a known library's, and nobody has put another in its place."""
    names = getattr(type(module).forward, "__globals__", {})
    return package_of(names.get("__name__")) in TRUSTED and ends_in_its_class(
        vars(module).get("forward"), module, "forward"
    )


def beneath_overrides(method: Any) -> Any:
    while isinstance(method, Override):
        method = method.earlier
    return method
