"""Choosing the micro-batch. Each one pays for all the transfers, so larger is faster."""

import math

from ..._planning.fitting import largest_batch
from ..._planning.planner import Planner
from ..._sharding import roles
from .settings import TrainSettings

FEWEST_STEPS = 50
# Beyond these, compute outweighs the transfers, and a larger batch only makes the steps fewer.
_MOST_TOKENS = {"cuda": 65536, "cpu": 4096}


def most_rows(planner: Planner, count: int, settings: TrainSettings) -> tuple[int, str]:
    """The lowest limit other than memory and its reason, for `count` rows like the planner's."""
    fastest = _MOST_TOKENS[planner.machine.device_type] // planner.request.seq
    caps = {
        "a larger one would be no faster": fastest * roles.count(),
        "that is all the data": math.ceil(count / settings.accum),
    }
    if settings.steps is None:
        reason = f"a larger one would leave the run fewer than {FEWEST_STEPS} steps"
        caps[reason] = int(settings.epochs * count / (settings.accum * FEWEST_STEPS))
    reason = min(caps, key=lambda each: caps[each])
    return max(1, caps[reason]), reason


def choose_batch(planner: Planner, count: int, settings: TrainSettings) -> tuple[int, str]:
    """And the reason. Every rank must call it."""
    most, reason = most_rows(planner, count, settings)
    fitting = min(roles.collect(largest_batch(planner, for_a_rank(most)))) * roles.count()
    return (
        (most, reason) if fitting >= most else (fitting, "it is the largest whose activations fit")
    )


def for_a_rank(batch: int) -> int:
    return math.ceil(batch / roles.count())
