"""Sets a system's result beside its limits and beside the other systems, and puts it in words."""

import statistics
from typing import Any

from . import limits
from .job import Job

GIB = 2**30
Result = dict[str, Any]


def assess(job: Job, result: Result, earlier: list[Result]) -> Result:
    disk = statistics.mean(result["disk_rates"]) if result["disk_rates"] else None
    speed, moved = result["tokens_per_second"], result["bytes_per_token"]
    figures: Result = {
        "median_seconds": statistics.median(result["seconds"]),
        "same_tokens": {other["system"]: _agreement(result, other) for other in earlier},
    }
    if disk:
        figures["share_of_disk_rate"] = moved.get("disk_read", moved["kernel_read"]) * speed / disk
    if result["name"] == "plain":
        return figures
    if "routing" in result:
        figures["lru"] = limits.lru(job, result["routing"])
    elif not job.model.expert_bytes:
        link = result["link"] and result["link"]["rate"]
        if limit := limits.dense_limit(job, disk, link):
            figures["limit"] = limit | {"share": speed / limit["tokens_per_second"]}
    return figures


def _agreement(result: Result, other: Result) -> dict[str, int]:
    same = [a == b for a, b in zip(result["token_ids"], other["token_ids"], strict=False)]
    return {"first": [*same, False].index(False), "of": len(same)}


def describe(result: Result) -> str:
    seconds, tokens = result["seconds"], result["token_ids"]
    memory = {"GPU": "gpu_bytes", "peak resident": "host_bytes", "under the cap": "capped_bytes"}
    lines = [
        f"{result['tokens_per_second']:.3g} tokens/s; seconds a token: median "
        f"{result['median_seconds']:.3f} ({min(seconds):.3f} to {max(seconds):.3f}); "
        f"prompt {result['prompt_seconds']:.1f} s; whole process {result['wall_seconds']:.0f} s",
        "MB a token: "
        + ", ".join(f"{k} {n / 1e6:.1f}" for k, n in result["bytes_per_token"].items()),
        "GiB: " + ", ".join(f"{k} {result[v] / GIB:.2f}" for k, v in memory.items() if result[v]),
        f"{len(tokens)} tokens, {len(set(tokens))} distinct"
        + "".join(
            f"; the first {same['first']} of {same['of']} agree with {other}"
            for other, same in result["same_tokens"].items()
        ),
    ]
    if logits := result.get("logits"):
        lines.append(
            f"logits up to {logits['largest']:.3g} differ from plain's by at most "
            f"{logits['largest_difference']:.3g}"
        )
    if result["disk_rates"]:
        before, after = (rate / 1e9 for rate in result["disk_rates"])
        lines.append(
            f"reads at {result['share_of_disk_rate']:.0%} of the disk's rate "
            f"({before:.2f} GB/s before, {after:.2f} after)"
        )
    if limit := result.get("limit"):
        lines.append(
            f"{limit['share']:.0%} of the {limit['by']}'s limit, {limit['tokens_per_second']:.3g} "
            f"tokens/s at {limit['bytes_per_token'] / 1e6:.0f} MB a token"
        )
    if "lru" in result:
        lines += _describe_experts(result)
    return "\n  ".join([result["system"], *lines])


def _describe_experts(result: Result) -> list[str]:
    lru = result["lru"]
    lines = [
        f"decoding used {lru['experts_used']} of {lru['experts']} experts, "
        f"{lru['uses_per_token']:.0f} a token; an LRU cache of {lru['capacity']} hits "
        f"{lru['hit_rate']:.1%} and misses {lru['bytes_per_token'] / 1e6:.1f} MB a token"
    ]
    if "disk_read" in result["bytes_in_all"] and lru["bytes_per_token"]:
        decoding, in_all = (
            result[key]["disk_read"] / lru[key] for key in ("bytes_per_token", "bytes_in_all")
        )
        needed = lru["uses_per_token"] * result["model"]["bytes_per_expert"]
        hit_rate = max(0.0, 1 - result["bytes_per_token"]["disk_read"] / needed)
        lines.append(
            f"reads {decoding:.3f} times LRU's misses in decoding, and {in_all:.3f} times with "
            f"loading and the prompt; hits {hit_rate:.1%}, by its bytes"
        )
    return lines


def compare_speeds(results: list[Result]) -> list[str]:
    return [
        f"{own['system']} is {own['tokens_per_second'] / peer['tokens_per_second']:.2f} times as "
        f"fast as {peer['system']}"
        for own in results
        for peer in results
        if own["name"] == "overspill" and peer["name"] != "overspill"
    ]
