"""Getting the model, optimizer and data ready to train, cheapest checks first."""

import dataclasses
import datetime
from typing import Any

import torch

from ... import _interop as interop
from ..._adamw import AdamW
from ..._hf import adapters, lora
from ..._hf.chunked_loss import chunked_loss
from ..._hf.recomputing import recompute_activations
from ..._machine.precision import has_fast_bf16
from ..._native import Error
from ..._ranks import roles
from ..console import say
from ..extras import require
from ..language_model import LanguageModel
from . import folder, forecast, space
from .dataset import DataFiles, Dataset
from .micro_batch import free_bytes
from .precision import choose_dtype
from .settings import TrainSettings


@dataclasses.dataclass(frozen=True)
class Job:
    model: Any  # With --lora, PEFT's wrapper.
    optimizer: AdamW
    tokenizer: Any
    dataset: Dataset
    free_bytes: int  # On the device, before the model was loaded.


def prepare(
    settings: TrainSettings, device: torch.device, began: datetime.datetime, starts: bool
) -> Job:
    """`starts` is false if an earlier run is resumed."""
    asked_dtype = interop.resolve_dtype(settings.dtype)
    if settings.lora:
        require("peft", "lora", "--lora")
    if adapters.base_of(settings.model) is not None:
        raise Error(
            f"{settings.model} is an adapter, and training starts from a full model. Give its "
            "base, or a model that was written with --merge."
        )
    source = LanguageModel(settings, now=began)
    files = DataFiles(settings, source)

    dtype, note = choose_dtype(asked_dtype, source.config.dtype, has_fast_bf16(device))
    if note:
        say(note)
    if roles.count() == 1:  # The planner knows nothing of ranks.
        forecast.announce(settings, source.config, dtype, device, files.estimate_rows(), starts)
    free = free_bytes(device)
    torch.manual_seed(settings.seed)
    offloading = settings.config.offload_arguments if settings.config else {}
    base = source.load(dtype, device, offloading.get("offload_activations", "auto"))
    model = _with_lora(base, settings) if settings.lora else base
    optimizer = _optimizer(model, settings)
    folder.check_room(settings.out, space.output_bytes(model, settings))

    dataset = files.prepare(model)
    if dataset.has_answers:
        source.stop_at_end_of_answer(base)
    if settings.gradient_checkpointing:
        recompute_activations(base)
    return Job(chunked_loss(model).train(), optimizer, source.tokenizer, dataset, free)


def _with_lora(base: Any, settings: TrainSettings) -> Any:
    assert settings.lora is not None
    alpha = settings.lora_alpha or 2 * settings.lora
    torch.manual_seed(settings.seed)
    model = lora.add_lora(base, settings.lora, alpha, settings.adapted_layers)
    if settings.merge and lora.adapts_a_tied_weight(model):
        raise Error(
            "--lora-targets names a layer whose weight another shares, so --merge would change "
            "both. Leave out that layer, or --merge."
        )
    return model


def _optimizer(model: Any, settings: TrainSettings) -> AdamW:
    parameters = [p for p in model.parameters() if p.requires_grad]
    settled: dict[str, Any] = {
        "lr": settings.peak_rate,
        "weight_decay": settings.weight_decay,
        "moments_dtype": getattr(torch, settings.moments_dtype.value),
    }
    if settings.config is not None and settings.config.adam is not None:
        # One group: DeepSpeed decays biases and norms too.
        return AdamW(parameters, **settings.config.adam.arguments() | settled)
    groups = [
        {"params": [p for p in parameters if p.dim() > 1]},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return AdamW(groups, **settled)
