"""What `overspill pack` was asked to do."""

import dataclasses
from pathlib import Path

from ..._data.settings import FieldSettings
from ..._native import Error
from ..settings import ModelSettings


@dataclasses.dataclass(frozen=True)
class PackSettings(ModelSettings, FieldSettings):
    calibrate: list[str]
    out: Path
    tokens: int
    recall: float | None

    def check(self) -> None:
        super().check()
        self.check_fields()
        if self.recall is not None and not 0 < self.recall < 1:
            raise Error(f"--recall is {self.recall:g}. Give a share between 0 and 1, such as 0.99.")
