"""Writing the trained model or adapter."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import transformers

from ..._hf.sync import sync_folder
from ..._native import StorageError
from ..console import say
from .job import Job
from .settings import TrainSettings


def save(job: Job, settings: TrainSettings) -> None:
    """Merging uses the adapter up, so that is saved first."""
    model, out = job.model, settings.out
    if settings.lora:
        folder = out / "adapter" if settings.merge else out
        with _saving("the adapter", folder):
            # Left to decide, PEFT asks the hub whether the vocabulary has changed.
            model.save_pretrained(folder, save_embedding_layers=False)
            job.tokenizer.save_pretrained(folder)
    if settings.merge or not settings.lora:
        with _saving("the merged model" if settings.merge else "the model", out):
            _save_in_full(model.merge_and_unload() if settings.merge else model, out)
            job.tokenizer.save_pretrained(out)


def _save_in_full(model: Any, folder: Path) -> None:
    # transformers loads generation settings that it then refuses to save.
    generation, model.generation_config = model.generation_config, transformers.GenerationConfig()
    model.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")


@contextlib.contextmanager
def _saving(what: str, folder: Path) -> Iterator[None]:
    say(f"Saving {what} to {folder}")
    try:
        yield
        sync_folder(folder)
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(f"cannot save {what} to {folder}: {error}") from error
