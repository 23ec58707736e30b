"""Keeping leases out of tracebacks, which a notebook holds long after the error."""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def dropping_locals(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that takes leases."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            drop_our_locals(error)
            raise

    return call


def drop_our_locals(error: BaseException) -> None:
    """Clears the frames that `error` has left, but for the model's own, which a debugger needs."""
    step = error.__traceback__
    while step is not None:
        module = str(step.tb_frame.f_globals.get("__name__"))
        if module.startswith(("overspill.", "torch.")) and not module.startswith("torch.nn."):
            with contextlib.suppress(RuntimeError):  # It is still running.
                step.tb_frame.clear()
        step = step.tb_next
