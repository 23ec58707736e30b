"""A job's plan: its prediction, and what follows from it."""

import dataclasses
import math
from typing import Any

import torch

from .. import _native
from .._torch.interop import dtype_name
from .counts.stand_ins import holds_experts
from .fitting import joined_count
from .planner import Planner

TIERS = "gpu", "ram", "disk"
RATED_TERABYTES = 1200  # What a good 2 TB consumer SSD is rated to take.
_MOST_TOKENS = 2**20  # In a micro-batch.
_MOST_COUNTS = 6
_SECONDS_A_DAY = 86400


@dataclasses.dataclass(frozen=True)
class Plan:
    """docs/planning.md describes the fields."""

    fits: bool
    obstacles: list[str]
    machine: str
    device: str
    task: str
    dtype: str
    batch: int
    seq: int
    accum: int
    parameters: int
    trained_parameters: int
    budget_bytes: dict[str, int]
    placement_bytes: dict[str, int]
    placement_bytes_by_role: dict[str, dict[str, int]]
    expert_cache_bytes: dict[str, int]
    adapter_bytes: dict[str, int]
    activation_bytes: int
    peak_bytes: dict[str, int]
    step_seconds: float
    tokens_per_second: float
    bottleneck: str
    busy_seconds: dict[str, float]
    moved_bytes: dict[str, int]
    flops: float
    flops_per_byte: dict[str, dict[str, float]]
    smallest_budget_bytes: dict[str, int]
    smallest_untiled_budget_bytes: dict[str, int]
    terabytes_written_per_day: float
    with_int8_moments: dict[str, float] | None
    warnings: list[str]
    assumptions: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def tokens_in_a_step(planner: Planner, batch: float) -> float:
    request = planner.request
    return batch * request.seq * request.accum if request.trains else batch


def make_plan(planner: Planner, batch: int) -> Plan:
    request, joined = planner.request, joined_count(planner, batch)
    predicted = _predict_joined(planner, batch, joined)
    timing, roles = predicted.timing, predicted.placement_bytes
    busy, moved = timing.busy_seconds, timing.moved_bytes
    flops = planner.counts(batch).flops * request.accum
    traffic = {
        "link": (moved["to_device"] + moved["from_device"], busy["link"]),
        "disk": (
            moved["disk_read"] + moved["disk_written"],
            busy["disk_read"] + busy["disk_write"],
        ),
    }
    wears = 0 if planner.machine.scratch_is_in_ram else moved["disk_written"]
    terabytes = wears / timing.step_seconds * _SECONDS_A_DAY / 1e12
    parameters = list(planner.model.parameters())
    return Plan(
        fits=not predicted.obstacles,
        obstacles=predicted.obstacles,
        machine=planner.machine.name,
        device=planner.machine.device_type,
        task="generate" if not request.trains else "lora" if request.lora else "train",
        dtype=dtype_name(request.dtype),
        batch=batch,
        seq=request.seq,
        accum=request.accum,
        parameters=sum(p.numel() for p in parameters),
        trained_parameters=sum(p.numel() for p in parameters if p.requires_grad),
        budget_bytes=predicted.budget_bytes,
        placement_bytes={tier: sum(role[tier] for role in roles.values()) for tier in TIERS},
        placement_bytes_by_role=roles,
        expert_cache_bytes=predicted.cache_bytes,
        adapter_bytes=predicted.late_bytes,
        activation_bytes=predicted.activation_bytes,
        peak_bytes=predicted.peak_bytes,
        step_seconds=timing.step_seconds,
        tokens_per_second=tokens_in_a_step(planner, batch) / timing.step_seconds,
        bottleneck=timing.bottleneck,
        busy_seconds=busy,
        moved_bytes={name: round(count) for name, count in moved.items()},
        flops=flops,
        flops_per_byte={
            route: {"job": flops / count, "needed": flops / busy["compute"] * seconds / count}
            for route, (count, seconds) in traffic.items()
            if count
        },
        smallest_budget_bytes=planner.least_budgets(tiled=True),
        smallest_untiled_budget_bytes=planner.least_budgets(tiled=False),
        terabytes_written_per_day=terabytes,
        with_int8_moments=_with_int8_moments(planner, batch)
        if roles["optimizer"]["disk"]
        else None,
        warnings=_wear(terabytes),
        assumptions=_assumptions(planner, batch, joined),
    )


def _with_int8_moments(planner: Planner, batch: int) -> dict[str, float] | None:
    """None if the job has them already, or would not fit even so."""
    if planner.request.moments_dtype == torch.int8:
        return None
    smaller = planner.with_moments(torch.int8)
    other = _predict_joined(smaller, batch, joined_count(smaller, batch))
    if other.obstacles:
        return None
    return {"step_seconds": other.timing.step_seconds, "disk_bytes": other.peak_bytes["disk"]}


def _predict_joined(planner: Planner, batch: int, joined: int) -> _native.Prediction:
    if joined == 1:
        return planner.predict(batch)
    passes = math.ceil(planner.request.accum / joined)
    filled = planner.request.accum / (passes * joined)  # The last pass may have fewer.
    return planner.on(planner.machine, accum=passes).predict(batch * joined, filled)


def smallest_hiding_batch(planner: Planner, batch: int) -> int | None:
    """With which compute is the bottleneck, if one fits."""
    # Counting a batch is slow, and scaling a count is exact only near it, so they take turns.
    counted: dict[int, _native.Prediction] = {}
    rows: int | None = batch
    while rows is not None and rows not in counted and len(counted) < _MOST_COUNTS:
        counted[rows] = found = planner.predict(rows)
        if found.obstacles and (rows == 1 or found.timing.bottleneck != "compute"):
            break
        rows = _estimate_hiding_batch(planner, rows, found.timing)
    fitting = (rows for rows, found in counted.items() if not found.obstacles)
    return min((n for n in fitting if counted[n].timing.bottleneck == "compute"), default=None)


def _estimate_hiding_batch(planner: Planner, batch: int, timing: _native.Timing) -> int | None:
    too_few, enough = 0, batch
    while timing.bottleneck != "compute":
        if enough * planner.request.seq >= _MOST_TOKENS:
            return None
        # Compute grows no faster than the batch, and must come to most of this step.
        short_by = 0.8 * timing.step_seconds / timing.busy_seconds["compute"]
        too_few = max(enough, min(int(enough * short_by), _MOST_TOKENS // planner.request.seq))
        enough = 2 * too_few
        timing = planner.predict(batch, enough / batch).timing
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        hides = planner.predict(batch, middle / batch).timing.bottleneck == "compute"
        too_few, enough = (too_few, middle) if hides else (middle, enough)
    return enough


def _wear(terabytes_a_day: float) -> list[str]:
    if terabytes_a_day * 365 <= RATED_TERABYTES:
        return []
    return [
        f"At {terabytes_a_day:,.1f} TB a day, a consumer SSD rated for {RATED_TERABYTES:,} TB "
        f"wears out in {RATED_TERABYTES / terabytes_a_day:,.1f} days. Write less with more RAM, "
        "more tokens in a step, 8-bit moments or LoRA."
    ]


def _assumptions(planner: Planner, batch: int, joined: int) -> list[str]:
    found = [f"Up to {joined:,} micro-batches run as one, and share their transfers."] * (
        joined > 1
    )
    if (cause := planner.counts(batch).why_rough) is not None:
        found.append(
            "Time and activations are rough, and count only the products with the weights, "
            f"because this model cannot be followed without values ({cause})."
        )
    if planner.slices(batch):
        found.append("Feed-forward parts and norms run over slices of the tokens, to save memory.")
    if any(map(holds_experts, planner.model.modules())):
        found.append("Tokens are assumed to choose their experts uniformly at random.")
    return found
