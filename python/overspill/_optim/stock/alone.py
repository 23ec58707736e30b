"""Running an optimizer's own `step` on one parameter."""

from collections import defaultdict
from typing import Any

import torch

from ..._torch import private

_Entries = dict[Any, Any]


class StepsAlone:
    """The steps of one update, each on a likeness of the optimizer that has one parameter.

    Whatever a step changes apart from that parameter's state, such as a count in its group,
    must change once for them all. So each starts from the same, and `conclude` keeps the last's.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        state = optimizer.state.items()
        self._shared_state = {k: v for k, v in state if not isinstance(k, torch.Tensor)}
        self._changes: dict[int, tuple[_Entries, _Entries]] = {}  # By the id of what they are to.

    def run(
        self, group: _Entries, position: int, parameter: torch.Tensor, state: _Entries
    ) -> _Entries:
        """With `parameter` in place of the group's. Returns its state."""
        optimizer, likeness = self._optimizer, object.__new__(type(self._optimizer))
        lists = (key for key in ("params", "param_names") if key in group)
        own_group = _copied(group) | {key: [group[key][position]] for key in lists}
        own_group["params"] = [parameter]
        own_state = defaultdict(dict, _copied(self._shared_state) | {parameter: state})
        attributes = vars(likeness)
        attributes.update(_copied(vars(optimizer)), state=own_state, param_groups=[own_group])
        attributes.pop("step", None)
        private.drop_step_hooks(likeness)
        pairs: list[tuple[_Entries, _Entries]] = [
            (vars(optimizer), attributes),
            (group, own_group),
            (optimizer.state, own_state),
        ]
        given = [dict(own) for _, own in pairs]
        private.step_without_hooks(likeness)
        state = own_state.pop(parameter, {})
        for (original, own), before in zip(pairs, given, strict=True):
            changed = {k: v for k, v in own.items() if k not in before or _differs(v, before[k])}
            self._changes[id(original)] = original, changed
        return state

    def conclude(self) -> None:
        for original, changed in self._changes.values():
            original.update(changed)


def _copied(entries: _Entries) -> _Entries:
    return {k: v.detach().clone() if type(v) is torch.Tensor else v for k, v in entries.items()}


def _differs(now: Any, given: Any) -> bool:
    return now is not given or (type(now) is torch.Tensor and private.version(now) > 0)
