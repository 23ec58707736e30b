"""How far a run has got. With the weights and the optimizer, it is all that the next step needs."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Progress:
    """Holds only plain values, so that `vars(progress)` can be written as JSON."""

    batch: int  # Rows in a micro-batch.
    steps: int  # In the whole run.
    joined: int = 1  # The most micro-batches in a pass. Another number would round otherwise.
    step: int = 0  # Finished so far.
    updates: int = 0  # Those that were not skipped.
    position: int = 0  # Rows taken so far, over all epochs.
    loss_scale: dict[str, Any] = dataclasses.field(default_factory=dict)  # Its `state_dict`.
    skips_in_a_row: int = 0
    losses: list[float] = dataclasses.field(default_factory=list)
    eval_losses: list[float] = dataclasses.field(default_factory=list)

    def count_step(self, rows: int, loss: float, skipped: bool) -> None:
        self.step += 1
        self.updates += not skipped
        self.position += rows
        self.losses.append(loss)
        self.skips_in_a_row = self.skips_in_a_row + 1 if skipped else 0
