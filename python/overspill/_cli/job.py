"""Getting the model, tokenizer and data ready to train, cheapest checks first."""

import dataclasses
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

from .. import _interop as interop
from .._adamw import AdamW
from .._hf import checkpoint
from .._hf.chunked_loss import chunked_loss
from .._hf.load import load
from .._native import Error, FormatError, StorageError
from .documents import read_documents
from .precision import choose_dtype, has_fast_bf16
from .progress import say
from .sequences import Encoding, Sequences
from .settings import TrainSettings

_DEFAULT_SEQUENCE_TOKENS = 512


@dataclasses.dataclass(frozen=True)
class Job:
    model: Any
    optimizer: AdamW
    tokenizer: Any  # None with random weights and no tokenizer.
    sequences: Sequences
    device: torch.device

    def save(self, folder: Path) -> None:
        # transformers loads generation settings that it then refuses to save.
        generation, self.model.generation_config = (
            self.model.generation_config,
            transformers.GenerationConfig(),
        )
        try:
            self.model.save_pretrained(folder)
            generation.to_json_file(folder / "generation_config.json")
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(folder)
        except (OSError, safetensors.SafetensorError) as error:
            raise StorageError(f"cannot save the model to {folder}: {error}") from error


def prepare(settings: TrainSettings) -> Job:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = interop.resolve_device(settings.device)
    asked_dtype = interop.resolve_dtype(settings.dtype)
    config, _ = checkpoint.read_config(settings.model)
    if (
        config.is_encoder_decoder
        or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or any(name.endswith("ForMaskedLM") for name in config.architectures or [])
    ):
        raise Error(
            f"{settings.model} is a {config.model_type} model, and overspill train takes causal "
            "language models. Use overspill.load from Python."
        )
    tokenizer = _tokenizer(settings)
    length = _sequence_length(settings, config.get_text_config())
    # Reading is quick and tokenizing is not, so that waits until all else is known to work.
    if not sum(bool(text.strip()) for text in read_documents(settings.data, settings.text_field)):
        raise FormatError(f"{settings.data} has no text to train on")

    dtype, note = choose_dtype(asked_dtype, config.dtype, has_fast_bf16(device))
    if note:
        say(note)
    say(f"Loading {settings.model}")
    torch.manual_seed(settings.seed)
    named = any(
        name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or []
    )
    model = load(
        settings.model,
        auto_class=None if named else transformers.AutoModelForCausalLM,
        dtype=dtype,
        gpu=settings.gpu,
        ram=settings.ram,
        disk=settings.disk,
        device=device,
        random_weights=settings.random_weights,
    )
    optimizer = _optimizer(model, settings)
    settings.check_room_for_output(sum(p.nbytes for p in model.parameters()))
    sequences = _sequences(settings, config.get_text_config(), tokenizer, length)
    if settings.gradient_checkpointing and model.supports_gradient_checkpointing:
        # transformers is renaming this method.
        enable = getattr(
            model, "activation_checkpointing_enable", model.gradient_checkpointing_enable
        )
        enable()
    say(
        f"Training {model.num_parameters():,} parameters in {str(dtype).removeprefix('torch.')} on "
        f"{device}, with {sequences.token_count:,} tokens in {len(sequences):,} sequences"
    )
    return Job(chunked_loss(model).train(), optimizer, tokenizer, sequences, device)


def _tokenizer(settings: TrainSettings) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            settings.model, trust_remote_code=False
        )
        # Given only a config, transformers may make one that knows nothing but special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
        cause = "its files are missing"
    except Exception as error:  # The tokenizers library raises this very class.
        cause = checkpoint.first_line(error)
    if not settings.random_weights:
        raise FormatError(f"cannot load the tokenizer of {settings.model}: {cause}")
    say("The model has no tokenizer, so each byte is a token.")
    return None


def _optimizer(model: Any, settings: TrainSettings) -> AdamW:
    parameters = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.dim() > 1]},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return AdamW(groups, lr=settings.lr, weight_decay=settings.weight_decay)


def _sequence_length(settings: TrainSettings, config: Any) -> int:
    context = getattr(config, "max_position_embeddings", None)
    length = settings.seq or (
        context if context and 0 < context < _DEFAULT_SEQUENCE_TOKENS else _DEFAULT_SEQUENCE_TOKENS
    )
    if context and 0 < context < length:
        raise Error(f"--seq is {length}, but {settings.model} takes at most {context} tokens")
    return length


def _sequences(settings: TrainSettings, config: Any, tokenizer: Any, length: int) -> Sequences:
    encoding = (
        Encoding.of_bytes(config.vocab_size)
        if tokenizer is None
        else Encoding.of_tokenizer(tokenizer)
    )
    sequences = Sequences(read_documents(settings.data, settings.text_field), encoding, length)
    if len(sequences) == 0:
        raise FormatError(f"{settings.data} has no text to train on")
    if sequences.largest_token() >= config.vocab_size:
        raise FormatError(
            f"the tokenizer of {settings.model} has tokens beyond the model's vocabulary"
        )
    if sequences.empty_documents:
        say(f"Left out {sequences.empty_documents:,} rows whose text is empty.")
    return sequences
