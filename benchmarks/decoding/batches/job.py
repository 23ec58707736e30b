"""What both systems are asked to do."""

import dataclasses
from pathlib import Path

from ...common.shapes import Shape


@dataclasses.dataclass(frozen=True)
class Job:
    path: Path
    shape: Shape
    prompts: list[list[int]]  # Of one length.
    new_tokens: int
    gpu_bytes: int  # For the whole process. 0 where the CPU computes.
