"""Getting values out of an open checkpoint."""

from collections.abc import Iterable
from typing import Any

import torch

from .._native import Error, FormatError
from .._runtime.tracker import find_tracker
from . import live, tree
from .entry import Form
from .manifest import Manifest

Targets = dict[int, torch.Tensor]  # By the index of their saved values.


class Reading:
    def __init__(self, saved: Manifest, carrier: live.Carrier) -> None:
        self._saved = saved
        self._carrier = carrier

    def check_fingerprints(self, weights: Targets) -> None:
        for index in sorted(weights.keys() - self._matching(weights)):
            raise FormatError(
                f"cannot resume from {self._saved.path}: it relies on the frozen weight "
                f"{self._saved.tensors[index].name}, which has other values in this model. Load "
                "the model from the files that the run started from."
            )

    def unchanged(self, weights: Targets) -> set[int]:
        """Those that have the saved values already."""
        try:
            return self._matching(weights)
        except Error:  # They cannot be read, which restoring them may cure.
            return set()

    def verify(self, indices: Iterable[int]) -> None:
        entries = [e for index in sorted(indices) if (e := self._saved.tensors[index]).form.nbytes]
        names, sections = [e.name for e in entries], [e.section for e in entries]
        self._carrier.handle.verify(names, sections, self._saved.reader)

    def decode(self, encoded: list[Any], into: Targets | None = None) -> list[Any]:
        """The values, with the tensors of `into`, and otherwise new ones on the CPU."""
        made: Targets = {}

        def allocate(index: int) -> torch.Tensor:
            form = self._saved.tensors[index].form
            made[index] = into[index] if into and index in into else form.allocate()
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
        for carrier, values in live.by_handle(named, self._carrier).items():
            sections = [self._saved.tensors[index].section for index in values]
            carrier.handle.restore(
                list(values.values()), sections, self._saved.reader, carrier.stream
            )
        for index, target in targets.items():
            if named[index][1] is not target:
                # An expanded tensor is filled through the part of it that has memory.
                part = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
                target.detach()[part].copy_(named[index][1][part])

    def _matching(self, weights: Targets) -> set[int]:
        entries = self._saved.tensors
        named = {
            i: (entries[i].name, self._as_saved(i, w, keep_values=True)) for i, w in weights.items()
        }
        checksums = live.fingerprints(named, self._carrier)
        return {
            index for index, checksum in checksums.items() if checksum == entries[index].checksum
        }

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
    if (tracker := find_tracker(tensor)) is not None:
        tracker.count_change(tensor)
    elif (held := live.held_in_engine(tensor)) is not None:
        held[0].note_change()
    else:
        torch.autograd.graph.increment_version(tensor)
