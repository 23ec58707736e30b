"""Choosing the micro-batch. Each one pays for all the transfers, so larger is faster."""

import math

from ..._base.joining import MOST_TOKENS
from ..._planning.fitting import joined_count, largest_batch
from ..._planning.planner import Planner
from ..._sharding import roles
from .settings import TrainSettings

FEWEST_STEPS = 50


def most_rows(planner: Planner, count: int, settings: TrainSettings) -> tuple[int, str]:
    """The lowest limit other than memory and its reason, for `count` rows like the planner's."""
    fastest = MOST_TOKENS[planner.machine.device_type] // planner.request.seq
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


def rows_in_a_pass(planner: Planner, batch: int) -> int:
    """With the micro-batches that run as one. Ranks could not recover if memory then ran out."""
    return batch * (joined_count(planner, batch) if roles.count() == 1 else 1)


def for_a_rank(batch: int) -> int:
    return math.ceil(batch / roles.count())
