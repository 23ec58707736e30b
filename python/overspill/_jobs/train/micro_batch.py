"""Choosing the micro-batch. Each one pays for all the transfers, so larger is faster."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._base.console import say
from ..._data.batch_rows import BatchRows
from ..._data.batches import collate
from ..._data.encoding import unmarked
from ..._models.loss.chunked_loss import CHUNK_LOGITS
from ..._planning.probe import measure
from ..._runtime.report import report
from ..._sharding import roles
from ..settings import is_auto
from .loss import accumulate
from .settings import TrainSettings

FEWEST_STEPS = 50
# Beyond these, compute outweighs the transfers, and a larger batch only makes the steps fewer.
_MOST_TOKENS = {"cuda": 65536, "cpu": 4096}
_SHARE_KEPT_BY_AUTO = 0.25  # An automatic GPU budget gives way to activations, down to this.
_USABLE_SHARE = 0.8  # The rest is lost to fragmentation.
_MOST_TRIALS = 5
_MOST_GROWTH = 4  # From one trial to the next, beyond what is known to be safe.
_CLOSE_ENOUGH = 1.1


def free_bytes(device: torch.device) -> int:
    """What this process can have. Ask before the model is loaded."""
    sharers = roles.count_on_machine() if device.type == "cpu" else 1
    return measure.supply(device).available_bytes // sharers


def most_rows(
    device: torch.device, count: int, width: int, settings: TrainSettings
) -> dict[str, int]:
    """The limits other than memory, by their reasons, given `count` rows of `width` tokens."""
    caps = {
        "a larger one would be no faster": _MOST_TOKENS[device.type] // width * roles.count(),
        "that is all the data": math.ceil(count / settings.accum),
    }
    if settings.steps is None:
        reason = f"a larger one would leave the run fewer than {FEWEST_STEPS} steps"
        caps[reason] = int(settings.epochs * count / (settings.accum * FEWEST_STEPS))
    return caps


def choose_batch(model: Any, rows: BatchRows, settings: TrainSettings, free: int) -> int:
    """Prints the choice and its reason. Gradients and random state are left as they were."""
    device = model.device
    caps = most_rows(device, len(rows), rows.widest, settings)
    reason = min(caps, key=lambda each: caps[each])
    most = max(1, caps[reason])

    budgets = report(model).budget_bytes
    on_gpu = free * _SHARE_KEPT_BY_AUTO if is_auto(settings.gpu) else budgets["gpu"]
    room = (free - (budgets["ram"] if device.type == "cpu" else on_gpu)) * _USABLE_SHARE
    # A trial that ran out of memory on one rank would leave the others waiting for it.
    if device.type == "cpu" or roles.count() > 1:
        for_a_rank = max(1, min(roles.collect(_estimate(model, rows.widest, room, settings))))
        batch = min(most, for_a_rank * roles.count())
    else:
        batch = largest_that_fits(lambda count: _gpu_peak(model, rows, count), room, most)
    reason = reason if batch == most else "it is the largest whose activations fit"
    say(f"Chose --batch {batch}: {reason}.")
    return batch


def largest_that_fits(peak_bytes: Callable[[int], float], room: float, most: int) -> int:
    """Each trial is a pass over the weights, so this stops when it is close."""
    safe = size = 1
    earlier: tuple[int, float] | None = None
    for _ in range(_MOST_TRIALS):
        if safe >= most:
            break
        if (peak := max(peak_bytes(size), 1)) > room:
            most = size - 1
            likely = (safe + size) // 2
        else:
            # A peak grows no faster than the batch, so this much needs no trial.
            safe = min(most, int(size * room / peak))
            # Part of it does not grow at all, so more may fit.
            likely = 2
            if earlier is not None:
                for_a_row = max(peak - earlier[1], 1) / (size - earlier[0])
                likely = min(size * _MOST_GROWTH, size + int((room - peak) / for_a_row))
            earlier = size, peak
        size = min(most, max(safe, likely))
        if earlier is None or size <= earlier[0] * _CLOSE_ENOUGH:
            break
    return safe


def _gpu_peak(model: Any, rows: BatchRows, count: int) -> float:
    """What PyTorch allocates for `count` full rows in which every token counts."""
    tokens = np.resize(unmarked(np.concatenate(rows[0])), rows.widest)
    row = np.array_split(tokens, 2) if rows.sequence_count > len(rows) else [tokens]
    device = model.device
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        with torch.random.fork_rng([device]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "GPU memory ran out")
            accumulate(model, [collate([row] * count)])
        return torch.cuda.max_memory_allocated(device) - before
    except torch.OutOfMemoryError:
        return math.inf
    finally:
        model.zero_grad()


def _estimate(model: Any, width: int, room: float, settings: TrainSettings) -> int:
    """The rows that fit, by the shape of a typical decoder. The host has no peak to measure."""
    config = model.config.get_text_config()
    hidden = model.get_input_embeddings().weight.shape[-1]
    layers = getattr(config, "num_hidden_layers", 1)
    heads = getattr(config, "num_attention_heads", 0)
    in_a_layer = 32 * hidden + 3 * (heads if isinstance(heads, int) else 0) * width
    recomputes = settings.gradient_checkpointing and model.supports_gradient_checkpointing
    for_a_token = layers * hidden + 2 * in_a_layer if recomputes else layers * in_a_layer
    logits = 14 * CHUNK_LOGITS[model.device.type]
    return int((room - logits) // (4 * for_a_token * width))
