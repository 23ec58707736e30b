"""Getting values out of an open checkpoint."""

from collections.abc import Iterable
from typing import Any

import torch

from .._native import FormatError
from .._runtime import find_record
from . import live, tree
from .entry import Form
from .manifest import Manifest

Targets = dict[int, torch.Tensor]  # By the index of their saved values.


class Reading:
    def __init__(self, saved: Manifest, carrier: live.Carrier) -> None:
        self._saved = saved
        self._carrier = carrier

    def check_fingerprints(self, weights: Targets) -> None:
        named = {
            index: (
                self._saved.tensors[index].name,
                self._as_saved(index, weight, keep_values=True),
            )
            for index, weight in weights.items()
        }
        for index, checksum in live.fingerprints(named, self._carrier).items():
            if checksum != self._saved.tensors[index].checksum:
                raise FormatError(
                    f"cannot resume from {self._saved.path}: it relies on the frozen weight "
                    f"{named[index][0]}, which has other values in this model. Load the model from "
                    "the files that the run started from."
                )

    def verify(self, indices: Iterable[int]) -> None:
        entries = [e for index in sorted(indices) if (e := self._saved.tensors[index]).form.nbytes]
        names, sections = [e.name for e in entries], [e.section for e in entries]
        self._carrier.engine.verify(names, sections, self._saved.reader)

    def decode(self, encoded: list[Any]) -> list[Any]:
        """The values, with new tensors on the CPU."""
        made: Targets = {}

        def allocate(index: int) -> torch.Tensor:
            made[index] = self._saved.tensors[index].form.allocate()
            return made[index]

        values = [tree.decode(each, allocate) for each in encoded]
        self.restore(made)
        return values

    def restore(self, targets: Targets) -> None:
        named = {
            index: (self._saved.tensors[index].name, self._as_saved(index, target))
            for index, target in sorted(targets.items())
        }
        for target in targets.values():
            _note_change(target)
        for carrier, values in live.by_engine(named, self._carrier).items():
            sections = [self._saved.tensors[index].section for index in values]
            carrier.engine.restore(
                list(values.values()), sections, self._saved.reader, carrier.stream
            )
        for index, target in targets.items():
            if named[index][1] is not target:
                target.detach().copy_(named[index][1])

    def _as_saved(
        self, index: int, tensor: torch.Tensor, keep_values: bool = False
    ) -> torch.Tensor:
        """The tensor itself if it is laid out as the saved one, or else a stand-in that is."""
        form = self._saved.tensors[index].form
        if live.held_in_engine(tensor) or (
            live.is_within_reach(tensor, self._carrier) and Form.of(tensor) == form
        ):
            return tensor
        return form.allocate().copy_(tensor.detach()) if keep_values else form.allocate()


def _note_change(tensor: torch.Tensor) -> None:
    if (record := find_record(tensor)) is not None:
        record.count_change(tensor)
    elif (held := live.held_in_engine(tensor)) is not None:
        held[0].note_change()
    else:
        torch.autograd.graph.increment_version(tensor)
