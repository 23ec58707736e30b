"""How far a run has got. With the weights and the optimizer, it is all that the next step needs."""

import dataclasses

FP16_LOSS_SCALE = 1024.0
_STEPS_BEFORE_DOUBLING = 500


@dataclasses.dataclass
class Progress:
    """Holds only plain values, so that `vars(progress)` can be written as JSON."""

    data_fingerprint: str
    batch: int  # Rows in a micro-batch.
    steps: int  # In the whole run.
    step: int = 0  # Finished so far.
    position: int = 0  # Rows taken so far, over all epochs.
    # Keeps fp16 gradients from underflowing. Other dtypes need none.
    loss_scale: float | None = None
    good_steps_in_a_row: int = 0
    skips_in_a_row: int = 0
    losses: list[float] = dataclasses.field(default_factory=list)
    eval_losses: list[float] = dataclasses.field(default_factory=list)

    def count_step(self, rows: int, loss: float, skipped: bool) -> None:
        self.step += 1
        self.position += rows
        self.losses.append(loss)
        self.skips_in_a_row = self.skips_in_a_row + 1 if skipped else 0
        self.good_steps_in_a_row = 0 if skipped else self.good_steps_in_a_row + 1
        if self.loss_scale is None:
            return
        if skipped:
            self.loss_scale = max(self.loss_scale / 2, 2**-10)
        elif self.good_steps_in_a_row % _STEPS_BEFORE_DOUBLING == 0:
            self.loss_scale *= 2
