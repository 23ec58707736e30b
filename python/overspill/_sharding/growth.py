"""Sharding the parameters that a model gains, if they are too large for each rank to keep."""

import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._runtime import structure
from .._runtime.roster import Roster, aliased_values
from .._runtime.tracker import find_tracker, tracker_of
from .._torch import registrations
from . import lobby
from .order import Order
from .portion import Portion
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
        runtime.keep_waiting = weakref.WeakMethod(self._keep_waiting)
        _growths[:] = [*(each for each in _growths if each()), weakref.ref(self)]

    def before_a_pass(self) -> None:
        if self._seen != registrations.count() and not self._order.is_serving:
            self.update()
        if torch.is_grad_enabled() and (module := self._module()) is not None:
            # Enrolling a trainable parameter takes every rank too.
            waiting = filter(lobby.is_waiting, module.parameters())
            if self._order.is_serving and any(each.requires_grad for each in waiting):
                self.update()
            replicas_of(self._order).enrol(module.parameters())

    def update(self, wanted: set[torch.Tensor] | None = None) -> None:
        """A collective if the model has new parameters, and some of them are among any `wanted`."""
        if (module := self._module()) is None:
            return
        seen, roster = registrations.count(), self._roster
        new = {
            name: p
            for name, p in module.named_parameters()
            if lobby.is_waiting(p) or (roster.is_late(p) and p not in self._whole)
        }
        if wanted is not None and wanted.isdisjoint(new.values()):
            return
        if new:
            roster.settle(set(new.values()))
            with self._order.unbroken:
                self._order.meet(f"the first use of {len(new)} added parameters")
                counted = self._order.world.collect(all(map(roster.counts, new.values())))
            if not all(counted):
                plain = {name: p for name, p in new.items() if not lobby.is_waiting(p)}
                tied = plain.keys() - structure.without_aliases(plain).keys()
                self._shard(module, {name: p for name, p in new.items() if name not in tied})
            self._keep_whole(new.values())
        self._seen = seen

    def _keep_waiting(self) -> None:
        """It is not a collective."""
        if (module := self._module()) is None:
            return
        first, world = self._runtimes[0], self._order.world
        registrations.watch(module, self._roster.expect)
        new = {
            name: p
            for name, p in module.named_parameters()
            if self._roster.is_late(p)
            and p not in self._whole
            and Portion(p, world.rank, world.size).reaches_every_rank
        }
        lobby.admit(module, new, first.handle.pool, first.expect_in_roster)

    def _keep_whole(self, parameters: Iterable[nn.Parameter]) -> None:
        self._whole.update({p: None for p in parameters if find_tracker(p) is None})

    def _shard(self, module: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
        with self._order.unbroken:
            spare = self._reserved_bytes - sum(each.retire_departed() for each in self._runtimes)
        origins = {name: lobby.origin_of(parameter) for name, parameter in parameters.items()}
        pool, options = self._runtimes[0].handle.pool, _native.ModelOptions()
        sharding = Sharding(self._order, module, origins, pool, options, None)
        options.reserved_bytes = max(0, options.reserved_bytes - spare)
        waiting = {p: tracker_of(p).weight for p in parameters.values() if lobby.is_waiting(p)}
        aliased = aliased_values(p for p in parameters.values() if p not in waiting)
        aliased |= {p: p.data for p in waiting if tracker_of(p).is_shared}
        for earlier in waiting.values():
            earlier.pull()
        self._runtimes.append(runtime := sharding.attach())
        for parameter, earlier in waiting.items():
            tracker_of(parameter).weight.take_over(earlier)
        self._reserved_bytes += options.reserved_bytes
        sharding.enclose(runtime, self.before_a_pass)
        mirror(aliased, waiting)
        registrations.note()  # This rank may have counted them.


def shard_late(parameters: Iterable[torch.Tensor]) -> None:
    """Every rank calls it, with parameters that a sharded model may have gained."""
    late = {p for p in parameters if find_tracker(p) is None or lobby.is_waiting(p)}
    for reference in list(_growths) if late else ():
        if (growth := reference()) is not None:
            growth.update(late)


def mirror(aliased: dict[nn.Parameter, torch.Tensor], others: Iterable[nn.Parameter] = ()) -> None:
    """A sharded weight cannot stay in its memory, so that gets rank 0's values and each change.

    The mirrors that `others` have already get those values too.
    """
    # Only these: an earlier model's weights may be garbage that another rank has collected.
    weights = [tracker_of(parameter).weight for parameter in others]
    with gathered():
        for parameter in list(aliased):
            if (tracker := find_tracker(parameter)) is not None:
                tracker.weight.follow(aliased.pop(parameter))
                weights.append(tracker.weight)
        refresh_mirrors(weights)
