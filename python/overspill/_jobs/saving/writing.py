"""Writing a model or an adapter, with its tokenizer and processor, as one whole."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import transformers

from ..._base.saves import pending_folder
from ..._files.model.adapter import PACKING_NAME
from ..._models.decoded_copy import DecodedCopy
from ..._native import StorageError
from .originals import Originals


@contextlib.contextmanager
def saving(folder: Path, tokenizer: Any, originals: Originals) -> Iterator[Path]:
    """A pending folder to write weights in. The drive's failures are raised as StorageError."""
    try:
        with pending_folder(folder) as pending:
            yield pending
            if tokenizer is not None:
                tokenizer.save_pretrained(pending)
            originals.copy_processor(pending)
            if os.path.lexists(folder / "README.md"):  # It may be the user's. PEFT's is a blank.
                (pending / "README.md").unlink(missing_ok=True)
    except Exception as error:
        # The tokenizers library reports a full drive with the base class.
        if not (
            isinstance(error, OSError | safetensors.SafetensorError) or "os error" in str(error)
        ):
            raise
        cause = getattr(error, "strerror", None) or error
        raise StorageError(f"cannot write to {folder}: {cause}") from error


def write_model(saved: Any, originals: Originals, pending: Path) -> None:
    """`saved` is a model, or a decoded copy of one."""
    model = saved.model if isinstance(saved, DecodedCopy) else saved
    # transformers loads generation settings that it then refuses to save.
    generation, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        saved.save_pretrained(pending)
    finally:
        model.generation_config = generation
    generation.to_json_file(pending / "generation_config.json")
    originals.add_unused_tensors(model, pending)


def write_adapter(adapted: Any, originals: Originals, pending: Path) -> None:
    # Left to decide, PEFT asks the hub whether the vocabulary has changed.
    adapted.save_pretrained(pending, save_embedding_layers=originals.adapter_has_tables)
    if originals.base_packing:  # PEFT warns of any field in its own config that it does not know.
        (pending / PACKING_NAME).write_text(json.dumps(originals.base_packing) + "\n", "utf-8")
