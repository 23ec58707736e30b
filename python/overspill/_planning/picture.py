"""Drawing speed against the tokens in a step."""

from typing import Any

from .plan import Plan, tokens_in_a_step
from .planner import Planner

_CEILINGS = {
    "compute": ["compute"],
    "link": ["link"],
    "host update": ["host_update"],
    "host products": ["host_products"],
    "disk": ["disk_read", "disk_write"],
}
_POWERS = range(-5, 8)  # Of two, times the plan's batch.


def draw(axes: Any, planner: Planner, plan: Plan) -> None:
    """On matplotlib's `axes`. A ceiling is the speed if nothing else took any time."""
    least = 1 / plan.seq if planner.request.trains else 1
    scales = sorted({max(2.0**power, least / plan.batch) for power in _POWERS})
    timings = [planner.predict(plan.batch, scale).timing for scale in scales]
    tokens = [tokens_in_a_step(planner, plan.batch * scale) for scale in scales]
    speeds = [n / timing.step_seconds for n, timing in zip(tokens, timings, strict=True)]
    for label, names in _CEILINGS.items():
        seconds = [sum(timing.busy_seconds[name] for name in names) for timing in timings]
        if points := [(n, n / s) for n, s in zip(tokens, seconds, strict=True) if s]:
            axes.plot(*zip(*points, strict=True), "--", linewidth=1.2, label=f"{label} ceiling")
    axes.plot(tokens, speeds, color="black", linewidth=2, label="predicted")
    here = tokens_in_a_step(planner, plan.batch)
    axes.plot(here, plan.tokens_per_second, "o", color="black", label=f"batch {plan.batch:,}")
    axes.set(xscale="log", yscale="log", ylim=(min(speeds) / 2, max(speeds) * 8))
    axes.set(xlabel="tokens in a step, whether or not their activations fit", ylabel="tokens/s")
    axes.set_title(f"{plan.task}, {plan.parameters:,} parameters, on {plan.machine}")
    axes.grid(alpha=0.3)
    axes.legend()
