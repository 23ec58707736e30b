"""What must stay the same for a resumed batch to write the same answers."""

import hashlib
import os
from pathlib import Path
from typing import Any

from ..._base.errors import storage_errors
from ..._files.model.hub import commit_of, find_file
from ..._torch.interop import dtype_name
from ..batching.source import Source
from ..language_model import LanguageModel
from .settings import GenerateSettings

_MODEL_FILES = "*.safetensors", "pytorch_model*.bin", "config.json", "generation_config.json"
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def identity_of(settings: GenerateSettings, source: Source, prompts: str) -> dict[str, Any]:
    """`prompts` is a hash of the rows and their tokens."""
    return {
        "--max-new-tokens": settings.max_new_tokens,
        "--temperature": settings.temperature,
        "--top-p": settings.top_p,
        "--seed": settings.seed,
        "--system": settings.system,
        "--quantize": settings.quantize and settings.quantize.value,
        "--dtype": dtype_name(source.dtype),
        "--sparse predicted": settings.sparse == "predicted" or None,
        "--random-weights": settings.random_weights or None,
        "the model's files": _of_model(source.model),
        "the prompts": prompts,
    }


def _of_model(model: LanguageModel) -> str:
    """Samples tell two models apart, wherever they lie, without reading them whole."""
    paths = [model.adapter.config_path, model.adapter.weights_path] if model.adapter else []
    digest = hashlib.sha256()
    if os.path.exists(model.name) and model.gguf:
        paths += map(Path, model.gguf.paths)
    elif os.path.isdir(model.name):
        paths += [path for kind in _MODEL_FILES for path in sorted(Path(model.name).glob(kind))]
    else:
        revision = model.adapter and model.adapter.base_revision
        config = None if model.gguf else find_file(model.name, "config.json", revision=revision)
        digest.update(f"{model.name}@{config and commit_of(model.name, config)}".encode())
    for path in paths:
        with storage_errors(f"cannot read {path}"), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for at in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, at))
    return digest.hexdigest()
