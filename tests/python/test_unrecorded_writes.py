"""Writes that PyTorch does not record reach the engine."""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import BaseTorchFunctionMode

import overspill
from conftest import needs_gpu
from support import (
    adamw_for,
    assert_identical_weights,
    assert_same_weights,
    mlp,
    pair,
    regression_loss,
    train,
)

WRITES = {
    "array": lambda p: p.detach().numpy().__imul__(0.9),
    "array of data": lambda p: p.data.numpy().__imul__(0.9),
    "array of a view": lambda p: p[3:].detach().numpy().__imul__(0.9),
    "array of a transpose": lambda p: np.asarray(p.T.detach())[5].fill(0.1),
    "storage": lambda p: p.untyped_storage()[:64].fill_(0),
    "storage of data": lambda p: p.data.untyped_storage()[:64].fill_(0),
    "address": lambda p: ctypes.memset(p.data_ptr(), 0, 64),
    "address of data": lambda p: ctypes.memset(p.data.data_ptr(), 0, 64),
    "address of a view": lambda p: ctypes.memset(p[3].data_ptr(), 0, 64),
    "storage of a view": lambda p: p.detach().T.untyped_storage()[:64].fill_(0),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("in_a_pass", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_of_a_weight(tight, name, in_a_pass, frozen):
    if tight["device"] != "cpu" and "storage" not in name:
        pytest.skip("the host cannot write a GPU's memory")

    class Writing(nn.Linear):
        def forward(self, inputs):
            if in_a_pass:
                WRITES[name](self.weight)
            return super().forward(inputs)

    stock = nn.Sequential(*(Writing(160, 160) for _ in range(12))).requires_grad_(not frozen)
    models = pair(stock, tight)
    for model in models:
        for layer in model[::4]:
            WRITES[name](layer.weight)
            regression_loss(model, 0)
    assert_identical_weights(*models)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "to_array",
    [lambda view: view.numpy(), np.from_dlpack, lambda v: torch.from_dlpack(torch.to_dlpack(v))],
)
@pytest.mark.parametrize("when", ["in the pass", "afterwards"])
def test_through_a_view_that_a_layer_took(tmp_path, when, to_array, mode):
    class Viewing(nn.Linear):
        def forward(self, inputs):
            self.row = self.weight[2]
            if when == "in the pass":
                to_array(vars(self).pop("row"))[:] += 0.5
            return super().forward(inputs)

    stock = nn.Sequential(Viewing(160, 160), *mlp()).requires_grad_(False)
    models = pair(stock, {"device": "cpu", "ram": "1MiB", "disk": tmp_path})
    before = stock[0].weight.clone()
    for model in models:
        for step in range(3):
            with mode():
                regression_loss(model, step)
                if when == "afterwards":
                    to_array(vars(model[0]).pop("row"))[:] += 0.5
    assert_identical_weights(*models)
    assert not before.equal(stock[0].weight)


def at(address, count, device):
    """What a kernel sees. PyTorch cannot tell whose memory it is."""
    if device == "cpu":
        memory = (ctypes.c_float * count).from_address(int(address))
        return torch.frombuffer(memory, dtype=torch.float32)
    interface = {"data": (int(address), False), "version": 2, "shape": (count,), "typestr": "<f4"}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def halve_by_address(tensor):
    at(tensor.data_ptr(), 160, tensor.device.type).mul_(0.5)


def halve_with_triton(tensor):
    pytest.importorskip("triton")
    import triton_support as kernels

    kernels.halve[(1,)](tensor, 128)


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight, halve):
        context.save_for_backward(weight)
        context.halve = halve
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        context.halve(context.saved_tensors[0][7])
        return gradient, None, None


def assert_kernel_writes_are_kept(tight, halve, frozen):
    class Writing(nn.Linear):
        def forward(self, inputs):
            for operand in (self.weight, self.weight[3], self.weight.data[4], self.bias):
                halve(operand)
            halve(self.others[0].weight[5])
            return super().forward(Halving.apply(inputs, self.weight, halve))

    stock = nn.Sequential(*(Writing(160, 160) for _ in range(12))).requires_grad_(not frozen)
    for index, layer in enumerate(stock):
        layer.others = [stock[index - 6]]
    models, before = pair(stock, tight), stock[0].weight.detach().clone()
    inputs = torch.ones(2, 160, device=tight["device"], requires_grad=True)
    for model in models:
        for _ in range(2):
            model(inputs).sum().backward()
        halve(model[0].weight)
        halve(model[0].weight[8])
        if halve is halve_with_triton:
            halve(model[0].weight.data[9])
    assert_identical_weights(*models)
    assert stock[0].weight[(3, 4, 5, 7), 0].equal(before[(3, 4, 5, 7), 0] / 4)


@pytest.mark.parametrize("frozen", [False, True])
def test_by_a_kernel_in_either_pass(tight, frozen):
    assert_kernel_writes_are_kept(tight, halve_by_address, frozen)


def test_by_an_operator_in_a_custom_backward_function(tight):
    assert_kernel_writes_are_kept(tight, lambda tensor: tensor.data.view(-1)[:160].mul_(0.5), False)


@needs_gpu
def test_by_triton(tmp_path):
    budgets = {"device": "cuda", "gpu": "512KiB", "ram": "600KiB", "disk": tmp_path}
    assert_kernel_writes_are_kept(budgets, halve_with_triton, frozen=False)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, BaseTorchFunctionMode])
def test_a_kernel_that_only_reads_writes_nothing(tight, mode):
    model = overspill.offload(mlp().requires_grad_(False), **tight)
    for layer, _ in model:
        layer.register_forward_hook(lambda own, *_: None if own.weight[1].data_ptr() else 0)
    regression_loss(model, 0)
    before = overspill.report(model).moved_bytes
    with mode():
        regression_loss(model, 0)
    after = overspill.report(model).moved_bytes
    assert all(after[lane] == before[lane] for lane in ("disk_written", "from_device"))


def test_an_address_can_be_taken_among_fake_tensors(tight):
    class Faking(nn.Linear):
        def forward(self, inputs):
            with FakeTensorMode():
                address = self.weight.data_ptr()
            at(address, 160, tight["device"]).mul_(0.5)
            return super().forward(inputs)

    models = pair(nn.Sequential(*(Faking(160, 160) for _ in range(12))), tight)
    torch.testing.assert_close(*(regression_loss(model, 0) for model in models))
    assert_identical_weights(*models)


class Pointing(nn.Linear):
    kept = None

    def forward(self, inputs):
        if self.kept is not None:
            self.kept.append(self.weight.data_ptr())
        return super().forward(inputs).tanh()


@pytest.mark.parametrize("room", ["2MiB", "64MiB"])
@pytest.mark.parametrize("taken", ["of it", "of a view", "of its data", "in a pass"])
def test_an_address_that_is_kept_follows_its_weight(tight, taken, room):
    if (tight["device"], taken) == ("cuda", "of its data"):
        pytest.skip("that is the host's, for code that saves")

    def job(model):
        train(model, optimizer := adamw_for(model), regression_loss, [0])
        layer, seen = model[15], []
        if taken == "in a pass":
            layer.kept = []
            regression_loss(model, 0)
            address = vars(layer).pop("kept").pop()
        else:
            sources = {"of it": layer.weight, "of a view": layer.weight[:9]}
            address = sources.get(taken, layer.weight.data).data_ptr()
        address = np.int64(8) + (1280 + address - 640 + np.int64(8) - np.int64(16))
        address = np.subtract(np.add(np.add(32, address), 32), 64)
        for step in range(3):
            train(model, optimizer, regression_loss, [step])
            seen.append(at(address, 160, tight["device"]).clone())
            at(address, 160, tight["device"]).mul_(2)
        return seen

    stock = nn.Sequential(*(Pointing(160, 160) for _ in range(24)))
    models = pair(stock, tight | {"gpu": room, "ram": room})
    torch.testing.assert_close(*map(job, models))
    assert_same_weights(*models, atol=1e-5)
    models[1][15].weight.data = models[1][15].weight.data.clone()
    regression_loss(models[1], 0)
    assert not overspill.report(models[1]).shared_bytes


def test_more_kept_addresses_than_fit_are_refused(tight, monkeypatch):
    monkeypatch.setattr(Pointing, "kept", [])
    model = overspill.offload(nn.Sequential(*(Pointing(160, 160) for _ in range(24))), **tight)
    with pytest.raises(overspill.BudgetError, match="views"):
        regression_loss(model, 0)
    assert len(set(Pointing.kept)) == len(Pointing.kept) > 1


def test_the_compiler_still_traces_arrays():
    overspill.offload(mlp(), device="cpu")

    @torch.compile(backend="eager", fullgraph=True)
    def scaled(x):
        x.data = x.data * 2
        return torch.from_numpy(x.numpy() * x.untyped_storage().size())

    assert scaled(torch.ones(3)).tolist() == [24, 24, 24]


def test_reading_this_way_writes_nothing(tmp_path):
    model = overspill.offload(mlp(), device="cpu", ram="1MiB", disk=tmp_path)
    written = overspill.report(model).moved_bytes["disk_written"]
    kept = [(p.detach().numpy(), p.data.untyped_storage()) for p in model.parameters()]
    regression_loss(model, 0)
    assert len(overspill.report(model).shared_bytes) >= len(kept) / 2
    assert overspill.report(model).moved_bytes["disk_written"] == written


def test_an_array_is_saved_and_follows_a_resume(tmp_path):
    model = overspill.offload(mlp(), device="cpu", ram="1MiB", disk=tmp_path)
    train(model, optimizer := adamw_for(model), regression_loss, [0])
    weight = model[3][0].weight
    arrays = weight.detach().numpy(), optimizer.state[weight]["exp_avg"].numpy()
    for array in arrays:
        array[:] = 0.25
    overspill.save(tmp_path / "saved", model, optimizer)
    train(model, optimizer, regression_loss, [1])
    assert (arrays[0] != 0.25).all()
    overspill.resume(tmp_path / "saved", model, optimizer)
    assert (arrays[0] == 0.25).all() and optimizer.state[weight]["exp_avg"].eq(0.25).all()


class Normalizing(nn.Linear):
    def __init__(self):
        super().__init__(160, 160)
        self.mean, self.variance = (nn.Parameter(torch.ones(160), False) for _ in range(2))

    def forward(self, inputs):
        outputs = super().forward(inputs)
        return nn.functional.batch_norm(outputs, self.mean, self.variance, training=self.training)


def test_running_statistics_that_are_frozen_parameters(tight):
    models = pair(nn.Sequential(*(Normalizing() for _ in range(12))), tight)
    inputs = torch.arange(320.0, device=tight["device"]).view(2, 160)
    for model in models:
        for is_training in (False, True, True):
            regression_loss(model.train(is_training), 0).backward()
        for layer in model[::2]:
            nn.functional.batch_norm(inputs, layer.mean, layer.variance, training=True)
    assert_identical_weights(*models)
