"""`overspill.offload` of an optimizer, against the same class in memory."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn, optim

import overspill
from support import assert_identical_weights, assert_same_weights, mlp, pair, regression_loss, train

pytestmark = pytest.mark.filterwarnings("error:.*outside the budget", "error:.*optimizer.step")

KINDS = [getattr(optim, name) for name in optim.__all__]
DENSE = [k for k in KINDS if isinstance(k, type) and k.__name__ not in ("LBFGS", "SparseAdam")]
DENSE.remove(optim.Optimizer)
SETTINGS = {
    optim.SGD: {"momentum": 0.9, "nesterov": True, "foreach": True},
    optim.Muon: {"ns_steps": 1},
    optim.AdamW: {"amsgrad": True},
    optim.RAdam: {"foreach": True},
    optim.Adam: {"fused": True},
    optim.RMSprop: {"momentum": 0.5, "centered": True},
}


def run(model, optimizer, steps=range(3), scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        regression_loss(model, step).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def matrices(model):
    return [p for p in model.parameters() if p.dim() == 2]


def state_of(optimizer):
    states = optimizer.state_dict()["state"].items()
    return {(i, key): torch.as_tensor(v).clone() for i, state in states for key, v in state.items()}


def assert_identical(offloaded, plain):
    """Each is a model and its optimizer."""
    assert_identical_weights(offloaded[0], plain[0])
    torch.testing.assert_close(state_of(offloaded[1]), state_of(plain[1]), atol=0, rtol=0)


@pytest.mark.parametrize("kind", DENSE, ids=lambda kind: kind.__name__)
def test_each_class_gives_its_own_bits_with_state_four_times_the_budget(kind, tight):
    plain, offloaded = pair(mlp(layers=45), tight)
    theirs, ours = (
        kind(matrices(m), lr=0.01, **SETTINGS.get(kind, {})) for m in (plain, offloaded)
    )
    assert overspill.offload(ours) is ours
    before = matrices(plain)[-1].detach().clone()
    run(plain, theirs, range(2))
    run(offloaded, ours, range(2))
    assert not matrices(plain)[-1].equal(before)
    assert_identical((offloaded, ours), (plain, theirs))
    assert matrices(offloaded)[-1].grad.equal(matrices(plain)[-1].grad)

    report = overspill.report(offloaded)
    large = sum(
        each.nbytes for each in state_of(theirs).values() if each.dim() == 2 and min(each.shape) > 1
    )
    assert sum(report.placement_bytes["optimizer"].values()) == large
    assert large >= 4 * sum(report.budget_bytes.values()) or kind.__name__ in ("Adafactor", "ASGD")
    assert all(report.peak_bytes[tier] <= size for tier, size in report.budget_bytes.items())


def test_state_gets_its_homes_after_weights_and_gradients(tmp_path):
    model = overspill.offload(mlp(), device="cpu", ram="4MiB", disk=tmp_path)
    optimizer = overspill.offload(optim.Adam(model.parameters()))
    run(model, optimizer)
    placed = overspill.report(model).placement_bytes
    assert placed["weights"]["disk"] == placed["gradients"]["disk"] == 0
    assert placed["optimizer"]["disk"] > 0


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers_hooks_closures_and_new_groups(tight, scheduler_first):
    def train(model, offload):
        optimizer, calls = optim.NAdam(model[:2].named_parameters(), lr=0.01), []
        optimizer.register_step_pre_hook(lambda own, *_: calls.append(own is optimizer))
        if not scheduler_first:
            offload(optimizer)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        offload(optimizer)
        optimizer.register_step_post_hook(lambda own, *_: calls.append(len(own.state)))
        run(model, optimizer, scheduler=scheduler)
        optimizer.add_param_group({"params": list(model[2:].named_parameters()), "lr": 0.1})

        def closure():
            (loss := regression_loss(model, 9)).backward()
            return loss

        calls.append(optimizer.step(closure).item())
        return (model, optimizer), calls

    plain, offloaded = pair(mlp(layers=4), tight)
    theirs, expected = train(plain, lambda _: None)
    ours, calls = train(offloaded, overspill.offload)
    assert calls == expected
    assert_identical(ours, theirs)


@pytest.mark.parametrize("route", ["checkpoint", "torch.save", "plain checkpoint"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_is_saved_and_loaded_within_the_budgets(tight, tmp_path, route, dtype):
    start = mlp(layers=4).to(dtype)
    start.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    plain, first = pair(copy.deepcopy(start), tight)
    theirs, ours = (
        optim.Adamax(plain.parameters()),
        overspill.offload(optim.Adamax(first.parameters())),
    )
    run(plain, theirs)
    run(first, ours)
    second = overspill.offload(start, **tight)
    resumed = overspill.offload(optim.Adamax(second.parameters()))
    if route == "torch.save":
        torch.save([first.state_dict(), ours.state_dict()], file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        second.load_state_dict(weights)
        resumed.load_state_dict(state)
    else:
        overspill.save(
            tmp_path / "saved", *((first, ours) if route == "checkpoint" else (plain, theirs))
        )
        overspill.resume(tmp_path / "saved", second, resumed)
    held = overspill.report(second).placement_bytes["optimizer"]
    assert sum(held.values()) == 2 * sum(p.nbytes for p in matrices(plain))
    run(plain, theirs, [3, 4])
    run(second, resumed, [3, 4])
    assert_identical((second, resumed), (plain, theirs))


def test_state_larger_than_the_budget_is_tiled_and_is_freed_when_cleared(tight):
    model = nn.Sequential(nn.Linear(160, 8192), nn.Linear(8192, 160))
    plain, offloaded = pair(model, tight | {"gpu": "4MiB", "ram": "4MiB"})
    theirs, ours = (
        optim.Adam(plain.parameters()),
        overspill.offload(optim.Adam(offloaded.parameters())),
    )
    for _ in range(2):
        for model, optimizer in (plain, theirs), (offloaded, ours):
            optimizer.state.clear()
            for parameter in model.parameters():
                parameter.grad = (
                    torch.arange(parameter.numel()).view(parameter.shape).sin().to(tight["device"])
                )
            optimizer.step()
            optimizer.step()
    assert_identical((offloaded, ours), (plain, theirs))
    held = overspill.report(offloaded).placement_bytes["optimizer"]
    assert sum(held.values()) == 2 * 4 * (2 * 160 + 1) * 8192


def test_a_model_that_is_not_offloaded_can_give_the_state_budgets(tight):
    device = tight.pop("device")
    plain = mlp().to(device)
    other = copy.deepcopy(plain)
    theirs, ours = optim.Adam(plain.parameters()), optim.Adam(other.parameters())
    run(plain, theirs)
    run(other, overspill.offload(ours, **tight))
    assert_identical((other, ours), (plain, theirs))
    assert overspill.report(other).placement_bytes["optimizer"]["disk"] > 0


class Counting(optim.Optimizer):
    """Counts its steps in each group, in itself and beside the parameters' state."""

    def __init__(self, parameters, clips=False):
        super().__init__(parameters, {"lr": 0.1, "steps": 0})
        self.steps, self.clips = 0, clips

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        self.state.setdefault("steps", torch.zeros(())).add_(1)
        for group in self.param_groups:
            group["steps"] += 1
            norm = sum(p.grad.norm() for p in group["params"]) if self.clips else 1
            count = self.steps + group["steps"] + self.state["steps"].item()
            for parameter in group["params"]:
                state = self.state[parameter]
                state["sum"] = state.get("sum", 0) + parameter.grad / norm
                parameter.data = parameter.data - group["lr"] / count * state["sum"]


def test_a_class_that_counts_steps_and_replaces_tensors(tight):
    plain, offloaded = pair(mlp(layers=3), tight)
    run(plain, Counting(plain.parameters()))
    run(offloaded, ours := overspill.offload(Counting(offloaded.parameters())))
    assert_identical_weights(offloaded, plain)
    assert (ours.steps, ours.param_groups[0]["steps"], ours.state["steps"]) == (3, 3, 3)


def test_what_cannot_be_offloaded_is_refused_by_name():
    model = overspill.offload(mlp(layers=2), device="cpu", ram="2MiB")
    wrapper = Counting(model.parameters())
    wrapper.inner = optim.SGD(model.parameters())
    for optimizer, message in (
        (optim.LBFGS(model.parameters()), "LBFGS couples its parameters"),
        (Counting(model.parameters(), clips=True), "Counting couples its parameters"),
        (wrapper, "Counting wraps another optimizer"),
        (optim.Adam(model.parameters(), differentiable=True), "Adam is differentiable"),
    ):
        with pytest.raises(overspill.Error, match=message):
            overspill.offload(optimizer)
    with pytest.raises(overspill.Error, match="goes to its model's pool"):
        overspill.offload(wrapper.inner, ram="1MiB")


class Rebinding(optim.Optimizer):
    """Each step puts a new tensor in its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"]):
            state = self.state[parameter]
            state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + parameter.grad
            parameter.sub_(0.01 * state["exp_avg"])


@pytest.mark.parametrize("kind", [optim.Adam, Rebinding])
@pytest.mark.parametrize("way", ["kept", "loaded", "assigned", "from before"])
def test_state_that_a_script_has_does_what_it_does_in_pytorch(tight, kind, way):
    def job(model, offload):
        optimizer, weight = kind(model.parameters()), model[3][0].weight
        train(
            model, optimizer if way == "from before" else offload(optimizer), regression_loss, [0]
        )
        kept = optimizer.state[weight]["exp_avg"]
        offload(optimizer)
        if way == "loaded":
            optimizer.load_state_dict(saved := copy.deepcopy(optimizer.state_dict()))
            kept = saved["state"][6]["exp_avg"]
            del saved
        elif way == "assigned":
            kept = optimizer.state[weight]["exp_avg"] = kept / 2
        for step in (1, 2):
            train(model, optimizer, regression_loss, [step])
            kept.mul_(0.5)
        return kept, optimizer

    plain, offloaded = pair(mlp(), tight)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*outside the budget")
        theirs, ours = job(plain, lambda optimizer: optimizer), job(offloaded, overspill.offload)
    torch.testing.assert_close(ours[0].clone(), theirs[0])
    assert_same_weights(offloaded, plain)
    is_shared = kind is optim.Adam and way != "kept"
    assert list(overspill.report(offloaded).shared_bytes) == ["3.0.weight.exp_avg"] * is_shared
