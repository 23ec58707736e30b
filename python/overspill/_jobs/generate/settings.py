"""What `overspill generate` was asked to do."""

import dataclasses
import enum
import functools
import os
import sys
from pathlib import Path
from typing import Any

from ..._data.paths import find_files
from ..._native import Error
from ..settings import ModelSettings


class Sparse(str, enum.Enum):
    OFF = "off"
    EXACT = "exact"
    PREDICTED = "predicted"


@dataclasses.dataclass(frozen=True)
class GenerateSettings(ModelSettings):
    prompt: str | None
    system: str | None
    max_new_tokens: int
    temperature: float | None
    top_p: float | None
    seed: int | None
    draft: str | None
    sparse: Sparse | None
    prompts: list[str] | None = None
    prompt_field: list[str] | None = None
    out: Path | None = None
    resume: bool = False

    def check(self) -> None:
        super().check()
        if self.top_p == 0:
            raise Error("--top-p cannot be 0. For the likeliest token each time, leave it out.")
        if not self.prompts:
            if self.out or self.resume or self.prompt_field:
                raise Error("--out, --resume and --prompt-field need --prompts FILE")
        elif self.out is None:
            raise Error("--prompts needs --out FILE, for the answers")
        elif self.prompt is not None:
            raise Error("give either --prompt, or a file of them with --prompts")
        elif self.draft is not None:
            raise Error("--draft does not go with --prompts: a batch already shares each pass")
        elif self.out.resolve() in (path.resolve() for path in self.prompt_files):
            raise Error(f"--out names {self.out}, which holds the prompts. Choose another.")

    @functools.cached_property
    def prompt_files(self) -> list[Path]:
        return find_files("--prompts", self.prompts or (), [self.out] if self.out else [])

    def tune_threads(self) -> None:
        """Before PyTorch is imported. Its idle threads spin on the cores that small reads need."""
        is_sparse = self.sparse in (Sparse.EXACT, Sparse.PREDICTED)
        if is_sparse and "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault("GOMP_SPINCOUNT", "10000")

    def sampling(self, own_temperature: float | None) -> dict[str, Any]:
        """Arguments for `generate`, which override what the model's own settings ask for."""
        if self.temperature == 0 or (self.temperature is None and self.top_p is None):
            return {"do_sample": False}
        limit = {} if self.top_p is None else {"top_p": self.top_p}
        temperature = float(self.temperature or own_temperature or 1)
        return {"do_sample": True, "temperature": temperature} | limit
