"""A plan's counters, as a table."""

from collections.abc import Mapping

from .._native import format_bytes
from .plan import TIERS, Plan
from .text import duration, figure

_ALTERNATING = (
    "not all of that overlaps: the update has only a forward pass, and fetching needs room"
)


def _waits_though_it_is_busiest(plan: Plan) -> bool:
    busy = plan.busy_seconds
    others = busy["link"], busy["host_update"], busy["disk_read"] + busy["disk_write"]
    # Host products overlap nothing, whatever the budgets.
    return plan.bottleneck not in ("compute", "host_products") and busy["compute"] >= max(others)


def tabulate(plan: Plan) -> str:
    tiers = TIERS if plan.device == "cuda" else TIERS[1:]

    def row(label: str, sizes: Mapping[str, int]) -> str:
        cells = (format_bytes(sizes[tier]) if sizes.get(tier) else "-" for tier in tiers)
        return f"  {label:<12}" + "".join(f"{cell:>12}" for cell in cells)

    def budgets(sizes: Mapping[str, int]) -> str:
        return " ".join(f"--{tier} {format_bytes(sizes[tier])}" for tier in tiers[:-1])

    roles = plan.placement_bytes_by_role | {"expert cache": plan.expert_cache_bytes}
    roles["activations"] = dict(roles["activations"])
    roles["activations"][tiers[0]] += plan.activation_bytes
    order = "weights", "gradients", "optimizer", "expert cache", "activations"
    smallest = budgets(plan.smallest_budget_bytes)
    if plan.smallest_untiled_budget_bytes != plan.smallest_budget_bytes:
        smallest += f", or without tiling weights, {budgets(plan.smallest_untiled_budget_bytes)}"
    busy = (f"{name} {duration(s)}" for name, s in plan.busy_seconds.items() if s)
    facts = {
        "speed": f"{duration(plan.step_seconds)} a step, {figure(plan.tokens_per_second)} "
        f"tokens/s, bottleneck: {plan.bottleneck}",
        "busy": ", ".join(busy),
        **{
            route: f"{figure(flops['job'])} FLOPs a byte moved, and it needs "
            f"{figure(flops['needed'])} to keep up with this compute"
            for route, flops in plan.flops_per_byte.items()
        },
        **({"waits": _ALTERNATING} if _waits_though_it_is_busiest(plan) else {}),
        "smallest": smallest,
    }
    if plan.terabytes_written_per_day:
        facts["SSD writes"] = f"{figure(plan.terabytes_written_per_day)} TB a day"
    return "\n".join(
        [
            " " * 14 + "".join(f"{tier:>12}" for tier in tiers),
            *(row(role, roles[role]) for role in order if any(roles[role].values())),
            row("budget", plan.budget_bytes),
            row("process peak", plan.peak_bytes),
            *(f"  {label:<12}{text}" for label, text in facts.items()),
        ]
    )
