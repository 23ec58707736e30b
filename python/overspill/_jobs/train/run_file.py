"""What a checkpoint, and `run.json`, say about the run that wrote them."""

import dataclasses
import datetime
import json
from pathlib import Path
from typing import Any

from ..._base import schema
from ..._base.errors import storage_errors
from ..._base.saves import replace_file
from ..._native import FormatError
from ..._sharding import roles
from .progress import Progress

FILE_NAME = "run.json"
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Run:
    began: datetime.datetime  # The "now" of chat templates, for as long as the run lasts.
    identity: dict[str, Any]
    progress: Progress
    finished: bool = False  # The model is written too.

    def to_dict(self) -> dict[str, Any]:
        plain = {"began": self.began.isoformat(), "progress": vars(self.progress)}
        return {"version": _VERSION} | vars(self) | plain

    @staticmethod
    def from_dict(fields: Any, source: Path) -> "Run":
        try:
            if fields["version"] > _VERSION:
                raise FormatError(
                    f"{source} holds a run of version {fields['version']}, and this overspill "
                    f"reads up to {_VERSION}. Upgrade overspill."
                )
            began = datetime.datetime.fromisoformat(fields["began"])
            return schema.parse(Run, fields | {"began": began})
        except (KeyError, TypeError, ValueError):
            raise _foreign(source) from None


def read(out: Path) -> Run | None:
    path = out / FILE_NAME
    with storage_errors(f"cannot read {path}"):
        try:
            return Run.from_dict(json.loads(path.read_bytes()), path)
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError):
            raise _foreign(path) from None


@roles.on_first
def write(out: Path, run: Run) -> None:
    replace_file(out / FILE_NAME, json.dumps(run.to_dict()).encode() + b"\n")


def _foreign(path: Path) -> FormatError:
    return FormatError(
        f"{path} is damaged, or not from overspill train. Move it away, or choose another --out."
    )
