"""Sharding the parameters that a model gains, if they are too large for each rank to keep."""

import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._files.origin import Origin
from .._runtime import structure
from .._runtime.roster import Roster, aliased_values
from .._runtime.tracker import find_tracker
from .._torch import registrations
from .order import Order
from .replicas import replicas_of
from .roles import gathered
from .runtime import ShardedRuntime
from .sharding import Sharding
from .weight import refresh_mirrors

_growths: list[weakref.ref["Growth"]] = []  # In the same order on every rank.


class Growth:
    """Each lot becomes one more sharded model in the pool, with blocks in the same modules."""

    def __init__(
        self,
        order: Order,
        module: nn.Module,
        roster: Roster,
        runtime: ShardedRuntime,
        reserved_bytes: int,
    ) -> None:
        self._order, self._module, self._roster = order, weakref.ref(module), roster
        self._runtimes, self._reserved_bytes = [runtime], reserved_bytes
        self._whole = WeakIdKeyDictionary()  # Those that the ranks have agreed not to shard.
        self._keep_whole(module.parameters())
        self._seen = registrations.count()
        _growths[:] = [*(each for each in _growths if each()), weakref.ref(self)]

    def before_a_pass(self) -> None:
        if self._seen != registrations.count() and not self._order.is_serving:
            self.update()
        if torch.is_grad_enabled() and (module := self._module()) is not None:
            replicas_of(self._order).enrol(module.parameters())

    def update(self, wanted: set[torch.Tensor] | None = None) -> None:
        """A collective if the model has new parameters, and some of them are among any `wanted`."""
        if (module := self._module()) is None:
            return
        seen, roster = registrations.count(), self._roster
        new = {
            name: p
            for name, p in module.named_parameters()
            if roster.is_late(p) and p not in self._whole
        }
        if wanted is not None and wanted.isdisjoint(new.values()):
            return
        if new:
            roster.settle(set(new.values()))
            with self._order.unbroken:
                self._order.meet(f"the first use of {len(new)} added parameters")
                counted = self._order.world.collect(all(map(roster.counts, new.values())))
            if not all(counted):
                self._shard(module, structure.without_aliases(new))
            self._keep_whole(new.values())
        self._seen = seen

    def _keep_whole(self, parameters: Iterable[nn.Parameter]) -> None:
        self._whole.update({p: None for p in parameters if find_tracker(p) is None})

    def _shard(self, module: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
        with self._order.unbroken:
            spare = self._reserved_bytes - sum(each.retire_departed() for each in self._runtimes)
        origins = {name: Origin.of(parameter) for name, parameter in parameters.items()}
        pool, options = self._runtimes[0].handle.pool, _native.ModelOptions()
        sharding = Sharding(self._order, module, origins, pool, options, None)
        options.reserved_bytes = max(0, options.reserved_bytes - spare)
        aliased = aliased_values(parameters.values())
        self._runtimes.append(runtime := sharding.attach())
        self._reserved_bytes += options.reserved_bytes
        sharding.enclose(runtime, self.before_a_pass)
        mirror(aliased)
        registrations.note()  # This rank may have counted them.


def shard_late(parameters: Iterable[torch.Tensor]) -> None:
    """Every rank calls it, with parameters that a sharded model may have gained."""
    late = {p for p in parameters if find_tracker(p) is None}
    for reference in list(_growths) if late else ():
        if (growth := reference()) is not None:
            growth.update(late)


def mirror(aliased: dict[nn.Parameter, torch.Tensor]) -> None:
    """A sharded weight cannot stay in its memory, so that gets rank 0's values and each change."""
    # Only these: an earlier model's weights may be garbage that another rank has collected.
    weights = []
    with gathered():
        for parameter in list(aliased):
            if (tracker := find_tracker(parameter)) is not None:
                tracker.weight.follow(aliased.pop(parameter))
                weights.append(tracker.weight)
        refresh_mirrors(weights)
