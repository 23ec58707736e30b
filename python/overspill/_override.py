"""Wrapping a method of one object, whose class stays as it is."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ._native import Error


class Override:
    """Calls `around(original, *args, **kwargs)` in place of a method.

    It makes no reference cycle, so the object is freed as promptly as before. Copies and pickles
    of the object get the original method.
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self.__name__ = name
        self.__doc__ = getattr(owner, name).__doc__
        self._owner = weakref.ref(owner)
        self._earlier = vars(owner).get(name)
        self._around = around

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original(), *args, **kwargs)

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
            return getattr(type(instance), self.__name__)(instance, *args, **kwargs)

        owner = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [owner, *self.__signature__.parameters.values()]
        vars(function)["__signature__"] = self.__signature__.replace(parameters=parameters)
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner(), self.__name__)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _original(self) -> Any:
        if (owner := self._owner()) is None:
            raise Error(
                f"the model is gone. Keep a reference to it, and not only to its {self.__name__}."
            )
        return self._earlier or getattr(type(owner), self.__name__).__get__(owner)


def override(owner: object, name: str, around: Callable[..., Any]) -> None:
    vars(owner)[name] = Override(owner, name, around)
