"""Random calls on a plain model and on a spilled one, which must end in the same values.

`python tests/python/differential.py FIRST LAST` tries a range of seeds.
"""

import contextlib
import copy
import ctypes
import io
import random
import sys
import tempfile
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import overspill
from support import mlp, regression_loss


class Script:
    """Two models, two optimizers and whatever a script keeps. Each public method is one call.

    It is given two parameters of one shape, which may be the same.
    """

    def __init__(self, model, place, adamw):
        self.kept = list(model[1].state_dict().values())
        self.other = place(copy.deepcopy(model))
        self.model, self._adamw, self._place = place(model), adamw, place
        self.optimizers = [self._new_optimizer(), self._new_optimizer()]
        self.arrays, self.storages, self.states, self.losses, self.seen = [], [], [], [], []
        self._numbers, self.addressed = {}, []

    def _new_optimizer(self):
        return self._adamw(self.model.parameters(), lr=1e-2, eps=1e-2, foreach=False)

    def _loss(self):
        loss = regression_loss(self.model, len(self.seen))
        self.seen.append(loss.detach())
        return loss

    def _state(self, p):
        return self.optimizers[0].state.get(p)

    def _parameter(self, number):
        model = self.model
        matrices = [model[index][0].weight for index in (0, 1, 3)]
        return [*matrices, model[1][0].bias, model[2].weight][number]

    def _new_layer(self):
        torch.manual_seed(len(self.seen))
        return nn.Linear(160, 160).to(self.model[2].weight.device)

    def _optimize_what_is_new(self):
        for optimizer in self.optimizers:
            known = {p for group in optimizer.param_groups for p in group["params"]}
            if new := [p for p in self.model.parameters() if p not in known]:
                optimizer.add_param_group({"params": new})

    def _form(self):
        """What a state dict must have in common with the optimizer that loads it."""
        groups = [group["params"] for group in self.optimizers[0].param_groups]
        return [
            [(self._numbers.setdefault(p, len(self._numbers)), p.shape) for p in g] for g in groups
        ]

    def _load(self, states):
        for form, state in states:
            if form == self._form():
                self.optimizers[0].load_state_dict(state)

    def _keep_memory(self, tensor):
        if tensor.is_cpu:
            self.arrays.append(tensor.numpy())

    # Weights

    def keep_data(self, p, _):
        self.kept.append(p.data)

    def keep_a_view(self, p, _):
        self.kept.append(p.detach()[1:3])

    def keep_a_copy(self, p, _):
        self.kept.append(p.detach().clone())

    def keep_an_array(self, p, _):
        self._keep_memory(p.detach()[2:])

    def keep_a_storage(self, p, _):
        self.storages.append(p.data.untyped_storage())

    def give_the_data_to_another_tensor(self, p, _):
        self.kept.append(torch.empty(0, device=p.device))
        self.kept[-1].data = p.data

    def write(self, p, _):
        p.data.add_(0.01)

    def write_unseen_by_autograd(self, p, q):
        torch.add(p.detach(), q.detach(), alpha=0.1, out=p.data)

    def write_in_place(self, p, _):
        with torch.no_grad():
            p[0] = 0.03

    def write_through_an_address(self, p, _):
        if p.is_cpu:
            self.addressed.append(p)
            ctypes.memset(p.data.data_ptr(), 0, 64)
        else:
            p.data.untyped_storage()[:64].fill_(0)

    def assign_a_new_tensor(self, p, _):
        p.data = p.data * 0.9

    def assign_and_keep(self, p, _):
        self.kept.append(p.detach() + 0.01)
        p.data = self.kept[-1]

    def assign_in_a_pass(self, p, _):
        def assign(*_):
            self.kept.append(p.detach() * 0.95)
            p.data = self.kept[-1]

        with self.model[0][0].register_forward_pre_hook(assign), torch.no_grad():
            self._loss()

    def assign_for_a_while(self, p, _):
        earlier = p.data
        p.data = torch.zeros_like(earlier)
        self._loss()
        p.data = earlier
        self.kept.append(earlier)

    def share_with_another(self, _, q):
        if q.shape != (p := self.model[0][0].weight).shape:
            return
        p.data = q.data
        p.data = p.data.clone()

    def load_the_weights(self, *_):
        self.model.load_state_dict({k: v * 0.9 for k, v in self.model.state_dict().items()})

    def freeze_or_thaw(self, p, _):
        if not self.losses:
            p.requires_grad_(not p.requires_grad)

    def transpose(self, p, _):
        if len(set(p.shape)) == 1:
            p.data = p.data.t()

    def flatten_into_one_buffer(self, p, q):
        self.kept.append(torch.cat([p.flatten(), q.flatten()]).detach())
        nn.utils.vector_to_parameters(self.kept[-1], [p, q])

    def pickle(self, p, _):
        state = self._state(p) or {}
        torch.save([p, p.grad, state.get("exp_avg")], file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        self.seen += [each.detach() for each in loaded if each is not None]

    def convert(self, *_):
        self.model.double().float()

    # Modules

    def add_a_layer(self, *_):
        self.model.append(self._new_layer())
        self._optimize_what_is_new()

    def delete_a_layer(self, *_):
        if len(self.model) > 5:
            del self.model[-1]

    def replace_a_layer(self, *_):
        self.model[1][0] = self._new_layer()
        self._optimize_what_is_new()

    def tie(self, *_):
        self.model[1][0].weight = self.model[0][0].weight

    def untie(self, *_):
        self.model[1][0].weight = nn.Parameter(self.model[1][0].weight.detach().clone())
        self._optimize_what_is_new()

    def resize(self, *_):
        first, second = self.model[3][0], self.model[4][0]
        self.losses.clear()
        for p, dim in ((first.weight, 0), (first.bias, 0), (second.weight, 1)):
            p.grad = None
            p.data = torch.cat([p.data, p.data.narrow(dim, 0, 4) / 2], dim)
            for optimizer in self.optimizers:
                optimizer.state.pop(p, None)

    def train_the_other_model(self, *_):
        self.other.zero_grad()
        (regression_loss(self.other, 0) * self._loss()).backward()
        self._adamw(self.other.parameters(), lr=1e-2, eps=1e-2).step()

    def copy_from_the_other_model(self, p, _):
        if p.shape == (160, 160):
            p.data.copy_(self.other[3][0].weight.data)

    def replace_the_other_model(self, *_):
        self.other = self._place(
            nn.Sequential(*(nn.Sequential(self._new_layer()) for _ in range(4)))
        )

    # What is kept

    def write_what_is_kept(self, *_):
        for tensor in self.kept[-2:]:
            tensor.data.mul_(0.9)

    def write_the_arrays(self, *_):
        for array in self.arrays[-2:]:
            array *= 0.8

    def write_a_storage(self, *_):
        for storage in self.storages[-1:]:
            storage[128:256].fill_(0)

    def let_go(self, *_):
        del self.kept[:2], self.arrays[:1], self.storages[:1], self.states[:1]

    # Passes and gradients

    def infer(self, *_):
        with torch.inference_mode():
            self._loss()

    def forward(self, p, _):
        self.losses.append(self._loss() + 1e-3 * p.t().sum())

    def backward(self, *_):
        (self.losses.pop() if self.losses else self._loss()).backward()

    def backward_with_checkpointing(self, p, _):
        rows = torch.ones(2, 160, device=p.device, requires_grad=True)
        checkpoint(self.model, rows, use_reentrant=False).square().mean().backward()

    def differentiate(self, p, _):
        if p.requires_grad:
            self.kept += torch.autograd.grad(self._loss(), p)

    def clear_gradients(self, *_):
        self.model.zero_grad()

    def zero_gradients(self, *_):
        self.model.zero_grad(set_to_none=False)

    def clip(self, *_):
        self.seen.append(nn.utils.clip_grad_norm_(self.model.parameters(), 0.1))

    def keep_a_gradient(self, p, _):
        if p.grad is not None:
            self.kept.append(p.grad)

    def keep_a_gradients_array(self, p, _):
        if p.grad is not None:
            self._keep_memory(p.grad)

    def assign_a_gradient(self, p, _):
        p.grad = p.detach() * 0.1

    def assign_a_gradient_and_keep_it(self, p, _):
        self.kept.append(p.detach() * 0.1)
        p.grad = self.kept[-1]

    def assign_a_gradients_data(self, p, _):
        if p.grad is not None:
            self.kept.append(p.grad / 2)
            p.grad.data = self.kept[-1]

    def swap_gradients(self, p, q):
        p.grad, q.grad = q.grad, p.grad

    def put_a_gradient_back(self, p, _):
        earlier, p.grad = p.grad, None
        self._loss().backward()
        p.grad = earlier

    # Optimizers

    def step(self, *_):
        self.optimizers[0].step()

    def train(self, *_):
        self._loss().backward()
        self.optimizers[0].step()
        self.optimizers[0].zero_grad()

    def change_optimizers(self, *_):
        self.optimizers.reverse()

    def make_an_optimizer(self, *_):
        self.optimizers = [self._new_optimizer(), self.optimizers[0]]

    def keep_the_state(self, *_):
        self.states.append((self._form(), self.optimizers[0].state_dict()))

    def copy_the_state(self, *_):
        self.states.append((self._form(), copy.deepcopy(self.optimizers[0].state_dict())))

    def load_the_last_state(self, *_):
        self._load(self.states[-1:])

    def load_the_first_state(self, *_):
        self._load(self.states[:1])

    def keep_a_moment(self, p, _):
        if state := self._state(p):
            self.kept.append(state["exp_avg"])

    def keep_a_moments_array(self, p, _):
        if state := self._state(p):
            self._keep_memory(state["exp_avg"])

    def assign_a_moment(self, p, _):
        if state := self._state(p):
            self.kept.append(state["exp_avg"] / 2)
            state["exp_avg"] = self.kept[-1]

    def swap_states(self, p, q):
        states = self.optimizers[0].state
        if states.get(p) and states.get(q):
            states[p], states[q] = states[q], states[p]

    def forget_a_state(self, p, _):
        self.optimizers[0].state.pop(p, None)

    def _values(self):
        parameters = [*self.model.parameters(), *self.other.parameters()]
        states = [*(each.state_dict() for each in self.optimizers), *(s for _, s in self.states)]
        return {
            "arrays": [torch.tensor(array) for array in self.arrays],
            "storages": [torch.empty(0).set_(each.cpu()).clone() for each in self.storages],
            "kept": [tensor.clone() for tensor in self.kept],
            "weights": [p.detach().clone() for p in parameters],
            "gradients": [None if p.grad is None else p.grad.clone() for p in parameters],
            "states": [copy.deepcopy(state["state"]) for state in states],
            "seen": self.seen,
        }


CALLS = [name for name in vars(Script) if not name.startswith("_")]
# Only these may raise `overspill.Error`, and they must then have changed nothing.
MAY_BE_REFUSED = {"share_with_another", "convert"}
# A weight keeps its memory order in the engine, so these tell that another was assigned.
SEE_MEMORY_ORDER = {"keep_a_storage", "write_through_an_address"}
CHANGE_MEMORY_ORDER = {"transpose", "flatten_into_one_buffer"}


def _make(script, call, first, second):
    """Whether autograd refused it, because a weight that it had saved has changed."""
    try:
        getattr(script, call)(script._parameter(first), script._parameter(second))
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        script.model.zero_grad()
        return True
    return False


def offloaded_stock_adamw(parameters, **settings):
    return overspill.offload(torch.optim.AdamW(parameters, **settings))


def scripts(seed, budgets, adamw):
    """The plain one, and one whose models share a pool."""
    torch.manual_seed(seed)
    budgets = dict(budgets)
    device, pool = budgets.pop("device"), overspill.Pool(**budgets)
    stock = mlp(layers=5).insert(2, nn.LayerNorm(160)).to(device)
    return Script(copy.deepcopy(stock), lambda model: model, torch.optim.AdamW), Script(
        stock, lambda model: overspill.offload(model, pool=pool, device=device), adamw
    )


def compare(seed, budgets, length=40, adamw=overspill.AdamW):
    """Returns the spilled model's script."""
    choices = random.Random(seed)
    plain, ours = scripts(seed, budgets, adamw)
    # A few kinds of call at a time meet each other more often than all would.
    calls = [*choices.sample(CALLS, 14), "train", "backward"]
    if SEE_MEMORY_ORDER.intersection(calls):
        calls = [call for call in calls if call not in CHANGE_MEMORY_ORDER]
    history = []
    for turn in range(length):
        pair = choices.sample(choices.choice([[0, 1], [0, 1], [2, 2], [3, 4]]), 2)
        history.append((choices.choice(calls), *pair))
        try:
            with contextlib.suppress(*[overspill.Error] * (history[-1][0] in MAY_BE_REFUSED)):
                assert _make(ours, *history[-1]) == _make(plain, *history[-1])
            # Looking after every call would hide what only a look brings up to date.
            if choices.random() < 0.1 or turn == length - 1:
                torch.testing.assert_close(ours._values(), plain._values(), atol=2e-5, rtol=1e-3)
        except Exception as error:
            if isinstance(error, overspill.Error) and "a storage or a view" in str(error):
                assert ours.storages or ours.arrays or ours.addressed
                break
            error.add_note(f"Seed {seed}, after {history}")
            raise
    return ours


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for number in range(*map(int, sys.argv[1:])):
            ram = ("1MiB", "64MiB")[number % 2]
            adamw = offloaded_stock_adamw if number % 3 == 0 else overspill.AdamW
            compare(number, {"device": "cpu", "ram": ram, "disk": folder}, 60, adamw)
