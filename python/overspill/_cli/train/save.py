"""Writing the trained model or adapter."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import transformers

from ..._native import StorageError
from ..._ranks import roles
from ..._ranks.order import gathered
from ..._sync import sync_folder
from ..console import say
from .job import Job
from .settings import TrainSettings


def save(job: Job, settings: TrainSettings) -> None:
    """Merging uses the adapter up, so that is saved first."""
    if settings.lora:
        _save_adapter(job, settings.out / "adapter" if settings.merge else settings.out)
    if settings.merge:
        with gathered():
            merged = job.model.merge_and_unload()
        _save_model(merged, job.tokenizer, settings.out, "the merged model")
    elif not settings.lora:
        _save_model(job.model, job.tokenizer, settings.out, "the model")


@roles.on_first
def _save_adapter(job: Job, folder: Path) -> None:
    with _saving("the adapter", folder):
        # Left to decide, PEFT asks the hub whether the vocabulary has changed.
        job.model.save_pretrained(folder, save_embedding_layers=False)
        job.tokenizer.save_pretrained(folder)


@roles.on_first
def _save_model(model: Any, tokenizer: Any, folder: Path, what: str) -> None:
    with _saving(what, folder):
        _save_in_full(model, folder)
        tokenizer.save_pretrained(folder)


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
