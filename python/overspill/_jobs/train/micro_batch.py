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


def choose_joined(planner: Planner, batch: int, earlier: int | None) -> int:
    """How many micro-batches run as one. A resumed run keeps its number, if that still fits."""
    if roles.count() > 1 or earlier == 1:  # Ranks could not recover if memory ran out.
        return 1
    if earlier is None or planner.slices(batch * earlier):
        return joined_count(planner, batch)
    predicted = planner.memory(batch * earlier)
    is_short = predicted.obstacles or predicted.missing_ram_bytes
    return joined_count(planner, batch) if is_short else earlier


def for_a_rank(batch: int) -> int:
    return math.ceil(batch / roles.count())
