"""`overspill merge`."""

from pathlib import Path
from typing import Any

from .._base.console import say
from .._models.adapters.merging import merge
from .._models.decoded_copy import DecodedCopy, is_packed, saved_bytes
from .._models.towers import take_back, text_part
from .._native import Error, StorageError
from .._torch import interop
from . import folder, lock
from .language_model import LanguageModel
from .saving.originals import Originals
from .saving.writing import saving, write_model
from .settings import ModelSettings


def run_merge(settings: ModelSettings, out: Path) -> str:
    """Returns the base model's name."""
    source = LanguageModel(settings, may_have_encoder=True)
    if source.adapter is None:
        raise Error(
            f"{settings.model} is a full model, not an adapter, so there is nothing to merge"
        )
    with lock.locking(out, "merge"):
        folder.check_kind(out, for_adapter=False)
        if folder.holds_weights(out):
            raise StorageError(
                f"{out} already holds a model, which this would overwrite. Choose another --out."
            )
        tokenizer = _tokenizer(source)
        base = source.load(
            None, interop.CPU, kind=source.whole_class if source.is_text_part else None
        )
        folder.check_room(out, saved_bytes(base))
        originals = Originals(source)
        if tokenizer is not None:
            source.stop_at_end_of_answer(base)
        say(f"Merging {settings.model}")
        copy = DecodedCopy(base, folder.existing_part(out)) if is_packed(base) else None
        merged = _merged(source, base, copy)
        say(f"Saving the merged model to {out}")
        with saving(out, tokenizer, originals) as pending:
            write_model(copy or merged, originals, pending)
    return source.name


def _merged(source: LanguageModel, base: Any, copy: DecodedCopy | None) -> Any:
    if not source.is_text_part:
        return merge(source.adapt(base), copy)
    take_back(base, merge(source.adapt(text_part(base, source.model_class)), copy))
    return base


def _tokenizer(source: LanguageModel) -> Any:
    """None if there is none to copy, since merging itself needs none."""
    if source.has_tokenizer:
        return source.tokenizer
    say("Neither the adapter nor its base has a tokenizer, so the merged model will have none.")
    return None
