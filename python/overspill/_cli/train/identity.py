"""What must stay the same for a resumed run to be the same run, each under its name in messages."""

import dataclasses
import hashlib
import json
from typing import Any

import torch

from ..._interop import dtype_name
from ..._native import FormatError
from ..._ranks import roles
from .job import Job
from .settings import TrainSettings

_NOT_OF_THE_MATHEMATICS = {"transformers_version", "_name_or_path", "use_cache", "dtype"}
_DATA, _EVALUATION, _WEIGHTS = "data", "evaluation", "weights"


def of_settings(settings: TrainSettings) -> dict[str, Any]:
    config = settings.config
    adam, schedule = config and config.adam, config and config.schedule
    return {
        "--steps": settings.steps,
        "--epochs": None if settings.steps else settings.epochs,
        "--seq": settings.seq,
        "--accum": settings.accum,
        "--packing": settings.packing,
        "--seed": settings.seed,
        "--random-weights": settings.random_weights,
        "--lora": settings.lora,
        "--lora-alpha": settings.lora and (settings.lora_alpha or 2 * settings.lora),
        "--lora-targets": ",".join(sorted(settings.adapted_layers)) or None,
        "--deepspeed": config is not None,
        "--lr": settings.peak_rate,
        "--warmup": settings.warmup,
        "--schedule": settings.schedule.value,
        "--weight-decay": settings.weight_decay,
        "--clip": settings.clip,
        "--moments-dtype": settings.moments_dtype.value,
        "the optimizer of --deepspeed": _as_text(adam),
        "the scheduler of --deepspeed": _as_text(schedule),
        "the loss scale of --deepspeed": _as_text(config and config.scaling),
    }


def of_job(job: Job, settings: TrainSettings) -> dict[str, Any]:
    """Call it before the weights change."""
    config = json.loads(job.model.config.get_text_config().to_json_string(use_diff=False))
    evaluation = job.dataset.evaluation
    return {
        "--dtype": dtype_name(job.model.dtype),
        **{
            f"the model's {key}": json.dumps(value, sort_keys=True)
            for key, value in config.items()
            if key not in _NOT_OF_THE_MATHEMATICS
        },
        _WEIGHTS: None if settings.random_weights else _sample_of_weights(job.model),
        _DATA: job.dataset.training.fingerprint,
        _EVALUATION: None if evaluation is None else evaluation.fingerprint,
    }


def check_same(earlier: dict[str, Any], now: dict[str, Any], settings: TrainSettings) -> None:
    """Compares what both have, since a release of transformers may add to a model's config."""
    tokens = "gives other tokens than it did: the file has changed, or"
    causes = {
        _WEIGHTS: f"the model {settings.model} has other weights than those that it started from",
        _DATA: f"--data {tokens} --text-field, --eval-data or the tokenizer",
        _EVALUATION: f"--eval-data {tokens} the flag",
    }
    for name, value in now.items():
        if name in earlier and earlier[name] != value:
            change = f"{name} was {_shown(earlier[name])}, and is now {_shown(value)}"
            raise FormatError(
                f"cannot resume the run in {settings.out}: {causes.get(name, change)}. Put that "
                "back as it was, or choose another --out for a new run."
            )


def check_same_on_all_ranks(marks: dict[str, Any]) -> None:
    """Each machine reads its own copy of the data, and is given its own command."""
    first, *others = roles.collect(marks)
    for rank, theirs in enumerate(others, 1):
        for name in (name for name in first if theirs.get(name) != first[name]):
            raise FormatError(
                f"ranks 0 and {rank} differ in {name}. Give each the same command and files."
            )


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value is None else str(value)


def _as_text(block: Any) -> str | None:
    """Without the config's name, which may change."""
    if block is None:
        return None
    fields = dataclasses.asdict(block)
    return json.dumps({key: value for key, value in fields.items() if key != "source"})


@roles.on_first
def _sample_of_weights(model: Any) -> str:
    """A checkpoint replaces or checks them all, so this only has to tell two models apart."""
    own = [p for name, p in model.named_parameters() if "lora_" not in name and p.numel()]
    matrices = [parameter for parameter in own if parameter.dim() > 1]
    digest = hashlib.sha256()
    for parameters in (own, matrices, matrices[::-1]):
        values = min(parameters, key=torch.Tensor.numel).detach().to("cpu", torch.float32)
        digest.update(values.numpy().tobytes())
    return digest.hexdigest()
