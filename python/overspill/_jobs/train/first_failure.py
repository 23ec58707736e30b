"""One message for whatever fails before a run's first step is done."""

import contextlib
import traceback
from collections.abc import Iterator

from ..._base.errors import first_line
from ..._native import Error, StorageError
from .progress import Progress
from .settings import TrainSettings


@contextlib.contextmanager
def refusing_what_cannot_run(
    settings: TrainSettings, progress: Progress | None = None
) -> Iterator[None]:
    """A bad config, or a model that needs more than text, can raise anything in its first pass."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise StorageError(str(error)) from error
    except Exception as error:
        if progress is not None and progress.step > 0:
            raise
        raise Error(
            f"cannot train {settings.model}: it fails before its first step is done, with "
            f"{type(error).__name__}: {first_line(error).rstrip('.')}. {_likely_cause(error)}"
        ) from error


def _likely_cause(error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    calls = [(frame.f_globals.get("__name__", ""), line) for frame, line in frames]
    if any(module.startswith(("transformers.", "peft.")) for module, _ in calls):
        return "Its config may be damaged, or it may not be a model that learns from text alone."
    module, line = [call for call in calls if call[0].startswith("overspill.")][-1]
    return f"That was in overspill's own code ({module}, line {line}), so please report it."
