"""One tensor of AdamW's state, as the engine holds it."""

from typing import Any

import torch

from .._native import Access, Error, Field, StorageError
from .._pickling import restore
from .holder import Gone, Holder, Occupant, with_mirrors
from .tiling import Tiling

# Larger state is saved to be streamed, since it may be resumed under any budget.
_PLAIN_PICKLE_BYTES = 2**24
EXTRA = "master_extra"
FIELDS = {"exp_avg": Field.EXP_AVG, "exp_avg_sq": Field.EXP_AVG_SQ, EXTRA: Field.MASTER_EXTRA}


class StateField(Occupant):
    """A moment, or the bits that complete the fp32 master. Operations work on a copy."""

    def __init__(self, tiling: Tiling, key: str) -> None:
        self.field = FIELDS[key]
        super().__init__(key, tiling.like_field(self.field), tiling)

    def move_in(self, values: torch.Tensor | None) -> None:
        """Takes the engine's place. Without values, the caller fills that."""
        if (earlier := self.tiling.state.get(self.field)) is not None:
            earlier.move_out()
        if values is not None:
            self.overwrite(values)
        self.tiling.state[self.field] = self

    def move_out(self) -> None:
        if self.is_sharded:  # Only some ranks may still refer to it.
            reason = "it is sharded, and other state has taken its place. Keep to one optimizer."
            Gone(self, f"this optimizer state is gone: {reason}").take_over(self)
        else:
            try:
                self.leave_behind(list(self.tensors.values()))
            except StorageError:
                raise
            except Error as error:  # A failed `resume` has lost it already.
                Gone(self, str(error)).take_over(self)
        self.vacate()

    def vacate(self) -> None:
        if self.tiling.state.get(self.field) is self:
            del self.tiling.state[self.field]

    def in_a_file(self) -> torch.Tensor:
        return self.tiling.snapshot(self.field)

    def lasting(self) -> torch.Tensor:
        return self.in_a_file()

    def _to_expose(self) -> torch.Tensor:
        return self.in_a_file()

    def lease(self, access: Access) -> torch.Tensor:
        return self.lasting().to(self.device)

    def commit(self, whole: torch.Tensor) -> None:
        self.tiling.write(self.field, whole)

    def overwrite(self, values: torch.Tensor) -> None:
        self.commit(values)

    def reduce(self, values: torch.Tensor, protocol: Any) -> Any:
        if self.tiling.handle.state_bytes() <= _PLAIN_PICKLE_BYTES:
            return super().reduce(values, protocol)
        return restore, (values,)


def mirrored_by(values: torch.Tensor) -> Holder | None:
    """The state of which it is already a mirror."""
    return next(
        (
            holder
            for holder in with_mirrors()
            for mirror in holder.mirrors
            if isinstance(holder, StateField)
            and mirror.values.device == values.device
            and mirror.values.is_set_to(values)
        ),
        None,
    )
