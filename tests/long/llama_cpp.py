"""Calling llama.cpp's converter and programs."""

import argparse
import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source", type=Path, required=True, help="a checkout of llama.cpp")
    parser.add_argument("--bin", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--python", default=sys.executable, help="one that runs its converter")


@dataclasses.dataclass
class Scores:
    """llama-perplexity scores the second half of each window."""

    windows: torch.Tensor
    log_probabilities: torch.Tensor  # Of the first window. None is under its likeliest's less 16.
    perplexity: float


@dataclasses.dataclass
class LlamaCpp:
    source: Path
    bin: Path
    python: str

    def convert(self, model: Path, out: Path, kind: str, *flags: str) -> Path:
        script = self.source / "convert_hf_to_gguf.py"
        _run(self.python, script, model, "--outfile", out, "--outtype", kind, *flags)
        return out

    def quantize(self, path: Path, kind: str) -> Path:
        out = path.with_name(f"{path.stem}-{kind}.gguf")
        _run(self.bin / "llama-quantize", path, out, kind)
        return out

    def split(self, path: Path) -> Path:
        """Returns the first shard."""
        _run(self.bin / "llama-gguf-split", "--split-max-tensors", 9, path, path.with_suffix(""))
        return next(path.parent.glob(f"{path.stem}-00001-of-*.gguf"))

    def score(self, path: Path, text: Path, window: int, count: int, folder: Path) -> Scores:
        saved = folder / "logits"
        flags = ["-c", window, "-b", window, "--chunks", count, "--save-all-logits", saved]
        flags += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape"]
        output = _run(self.bin / "llama-perplexity", "-m", path, "-f", text, *flags)
        with open(saved, "rb") as file:
            _, vocabulary, count = np.fromfile(file, np.int32, 3, offset=8).tolist()
            windows = np.fromfile(file, np.int32, count * window).reshape(count, window)
            # Each row is a scale and a minimum in fp32, and then an even count of 16-bit steps.
            shape = window // 2 - 1, 4 + vocabulary + vocabulary % 2
            rows = np.fromfile(file, np.uint16, shape[0] * shape[1]).reshape(shape)
        saved.unlink()
        scales, least = rows[:, :4].copy().view(np.float32).T[..., None]
        return Scores(
            torch.tensor(windows).long(),
            torch.tensor(rows[:, 4 : 4 + vocabulary] * scales + least),
            float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0]),
        )


def _run(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr
