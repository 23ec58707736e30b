"""Parameters that every rank holds whole, such as adapters that were added after loading."""

import functools
import weakref
from collections.abc import Iterable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._native import Error
from .._runtime.tracker import find_tracker
from .order import Order, current


class Replicas:
    """They start with rank 0's values, and their gradients are averaged after each backward."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._known = WeakIdKeyDictionary()
        self._parameters: list[weakref.ref[torch.Tensor]] = []
        self._with_gradients: set[int] = set()
        self._frozen: list[weakref.ref[torch.Tensor]] = []
        order.after_gathering.append(self._make_alike)

    def add_frozen(self, parameters: Iterable[torch.Tensor]) -> None:
        """A model's whole parameters, which are kept alike even if they are never trained."""
        self._frozen += [weakref.ref(p) for p in parameters if not find_tracker(p)]

    def enrol(self, parameters: Iterable[torch.Tensor]) -> None:
        """A collective, if any of them is trainable and new."""
        new = [
            p
            for p in parameters
            if not find_tracker(p) and p.requires_grad and p not in self._known
        ]
        if new:
            with self._order.unbroken:
                self._enrol(new)

    def _enrol(self, new: list[torch.Tensor]) -> None:
        elements = sum(parameter.numel() for parameter in new)
        self._order.meet(f"the first use of {len(new)} whole parameters, of {elements} elements")
        if not self._parameters:
            self._order.after_backward.append(self._average)
        for parameter in new:
            copy_from_rank(self._order, parameter)
            self._known[parameter] = True
            note = functools.partial(self._note_gradient, len(self._parameters))
            parameter.register_post_accumulate_grad_hook(note)
            self._parameters.append(weakref.ref(parameter))

    def _make_alike(self) -> None:
        """The script may have written to them, on one rank or with a seed for each."""
        parameters = [each() for each in (*self._frozen, *self._parameters)]
        own = {n: p for n, p in enumerate(parameters) if p is not None and not find_tracker(p)}
        # Ranks collect their garbage at different times.
        for number in sorted(set.intersection(*self._order.world.collect(set(own)))):
            copy_from_rank(self._order, own[number], self._order.writer or 0)

    def _note_gradient(self, number: int, parameter: torch.Tensor) -> None:
        if find_tracker(parameter) is None and self._order is current():
            self._with_gradients.add(number)
            self._order.note_backward()

    @torch.no_grad()
    def _average(self) -> None:
        """What earlier passes left is the same on every rank, so averaging leaves that as it is."""
        world = self._order.world
        noted, self._with_gradients = self._with_gradients, set()
        # A pass that failed may have noted some whose gradients have gone since.
        own = {n for n in noted if getattr(self._parameters[n](), "grad", None) is not None}
        collectives, sums = [], []
        for number in sorted(set().union(*world.collect(own))):
            if (parameter := self._parameters[number]()) is None:
                raise Error("another rank trains a parameter that this one has deleted")
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            portion = parameter.grad.div_(world.size).contiguous()
            collectives.append((parameter.grad, world.start_sum(portion)))
            sums.append(parameter.sum(dtype=torch.promote_types(parameter.dtype, torch.float64)))
        for gradient, collective in collectives:
            gradient.copy_(collective.finish())
        if sums:
            self._check_alike(torch.stack([each.real.to(sums[0].device) for each in sums]).tolist())

    def _check_alike(self, sums: list[float]) -> None:
        first, *others = map(_as_doubles, self._order.world.collect(sums))
        if not all(torch.allclose(first, each, 1e-9, 1e-9, equal_nan=True) for each in others):
            raise Error(
                "a parameter that every rank holds whole has different values on different ranks. "
                "Write to it inside `with overspill.gathered():`, at whose end all take rank 0's."
            )


def _as_doubles(values: list[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


@functools.lru_cache(maxsize=1)
def replicas_of(order: Order) -> Replicas:
    return Replicas(order)


@torch.no_grad()
def copy_from_rank(order: Order, tensor: torch.Tensor, source: int = 0) -> None:
    if tensor.numel() == 0 or tensor.layout != torch.strided or tensor.is_meta:
        return
    values = tensor.detach().clone(memory_format=torch.contiguous_format)
    order.world.broadcast(values, source)
    # Equal values are left alone: the tensor may be expanded, or saved for a backward pass.
    if not torch.equal(values, tensor):
        tensor.copy_(values)
