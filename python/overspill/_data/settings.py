"""Which data a command was asked to read."""

import dataclasses
import functools
import math
import os
from pathlib import Path

from .._native import Error, FormatError
from .paths import find_files


@dataclasses.dataclass(frozen=True)
class FieldSettings:
    """The fields that the user named. With none, the usual ones are read."""

    text_field: str | None
    prompt_field: list[str] | None
    answer_field: str | None

    @property
    def named_fields(self) -> tuple[str, ...]:
        """The last holds the answer."""
        names = [self.text_field, *(self.prompt_field or ()), self.answer_field]
        return tuple(name for name in names if name is not None)

    def check_fields(self) -> None:
        if bool(self.prompt_field) != (self.answer_field is not None):
            raise Error("--prompt-field and --answer-field go together. Give both.")
        if self.text_field is not None and self.prompt_field:
            raise Error("give either --text-field, or --prompt-field with --answer-field")


@dataclasses.dataclass(frozen=True)
class DataSettings(FieldSettings):
    data: list[str]
    eval_data: list[str] | None
    accept_new_tokens: bool
    out: Path
    resume: bool

    def check_data(self) -> None:
        self.check_fields()
        if self.accept_new_tokens and not self.resume:
            raise Error("--accept-new-tokens needs --resume")
        _ = self.data_files, self.evaluation

    @functools.cached_property
    def data_files(self) -> list[Path]:
        held_out = self.evaluation if isinstance(self.evaluation, list) else []
        return find_files("--data", self.data, [self.out, *held_out])

    @functools.cached_property
    def evaluation(self) -> list[Path] | float | None:
        """Files, or the fraction of the data to hold out."""
        if not self.eval_data:
            return None
        given, *others = self.eval_data
        if others or os.path.exists(os.path.expanduser(given)) or set(given) & set("*?["):
            return find_files("--eval-data", self.eval_data, [self.out])
        try:
            fraction = float(given.removesuffix("%")) / (100 if given.endswith("%") else 1)
        except ValueError:
            fraction = math.nan
        if not 0 < fraction < 1:
            raise FormatError(
                f"--eval-data is {given}, which is neither a file nor a fraction between 0 and 1"
            )
        return fraction
