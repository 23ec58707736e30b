"""What is known of a language model before its weights are loaded, and loading them."""

import contextlib
import datetime
import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from .. import _interop as interop
from .._hf.chat_template import ChatTemplate
from .._hf.fixed_time import AtFixedTime
from .._hf.load import load
from .._model_files import checkpoint
from .._native import BudgetError, Error, FormatError
from .._report import trace
from .console import say
from .settings import ModelSettings
from .tokenizer import load_tokenizer


class LanguageModel:
    def __init__(
        self,
        settings: ModelSettings,
        tokenizer_source: str | None = None,
        now: datetime.datetime | None = None,
        may_have_encoder: bool = False,
    ) -> None:
        self._now = now
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._settings = settings
        self._tokenizer_source = tokenizer_source or settings.model
        self.config, _ = checkpoint.read_config(settings.model)
        self._architectures: list[str] = self.config.architectures or []
        self.has_encoder: bool = (
            may_have_encoder
            and self.config.is_encoder_decoder
            and type(self.config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        )
        if not self.has_encoder and (
            self.config.is_encoder_decoder
            or type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            or any(name.endswith("ForMaskedLM") for name in self._architectures)
        ):
            raise Error(
                f"{settings.model} is a {self.config.model_type} model, and this command takes "
                "causal language models. Use overspill.load from Python."
            )
        self.text_config = self.config.get_text_config()
        self.vocabulary: int = self.text_config.vocab_size

    @property
    def context(self) -> int | None:
        """The most tokens that it takes, if there is a limit."""
        names = "max_position_embeddings", "max_seq_len", "max_target_positions"
        limits = (getattr(self.text_config, name, None) for name in names)
        return next((limit for limit in limits if limit and limit > 0), None)

    @functools.cached_property
    def tokenizer(self) -> Any:
        settings = self._settings
        return load_tokenizer(self._tokenizer_source, self.vocabulary, settings.random_weights)

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        if not self.tokenizer.chat_template:
            return None
        tokenizer = AtFixedTime(self.tokenizer, self._now) if self._now else self.tokenizer
        return ChatTemplate(tokenizer, [*self._stop_tokens, self.tokenizer.eos_token_id])

    @functools.cached_property
    def _stop_tokens(self) -> list[int]:
        try:
            stop = transformers.GenerationConfig.from_pretrained(self._settings.model).eos_token_id
        except OSError:
            stop = getattr(self.text_config, "eos_token_id", None)
        return [] if stop is None else [stop] if isinstance(stop, int) else list(stop)

    def stop_at_end_of_answer(self, model: Any) -> None:
        """A base model's settings may not list the token that its answers are trained to end in."""
        end = self.template.end_token if self.template else None
        end = self.tokenizer.eos_token_id if end is None else end
        if end is not None and end not in self._stop_tokens:
            model.generation_config.eos_token_id = [*self._stop_tokens, end]

    def check_token(self, largest: int) -> None:
        if largest >= self.vocabulary:
            raise FormatError(
                f"the tokenizer of {self._tokenizer_source} has tokens beyond the model's "
                "vocabulary"
            )

    def load(
        self,
        dtype: torch.dtype | None,
        device: torch.device,
        offload_activations: interop.Choice = "auto",
        sparse: Any = None,
    ) -> Any:
        settings = self._settings
        say(f"Loading {settings.model}")
        named = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in self._architectures)
        auto_class: Any = None if named else transformers.AutoModelForCausalLM
        return load(
            settings.model,
            auto_class=transformers.AutoModelForSeq2SeqLM if self.has_encoder else auto_class,
            dtype=dtype,
            sparse=sparse,
            gpu=settings.gpu,
            ram=settings.ram,
            disk=settings.disk,
            device=device,
            offload_activations=offload_activations,
            random_weights=settings.random_weights,
        )


def tracing(model: Any, settings: ModelSettings) -> contextlib.AbstractContextManager[None]:
    return trace(model, settings.trace) if settings.trace else contextlib.nullcontext()


@contextlib.contextmanager
def naming_the_remedy_for_memory(device: torch.device, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        budget = "--gpu" if device.type == "cuda" else "--ram"
        raise BudgetError(
            f"memory ran out for activations. {remedy}, or leave them more room by lowering "
            f"{budget}."
        ) from error
