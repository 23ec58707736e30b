"""Writes that PyTorch does not record reach the engine."""

import ctypes

import numpy as np
import pytest
import torch
from torch import nn

import overspill
from support import (
    adamw_for,
    assert_identical_weights,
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
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("in_a_pass", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_of_a_weight(tight, name, in_a_pass, frozen):
    if tight["device"] != "cpu" and (in_a_pass or "storage" not in name):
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
@pytest.mark.parametrize("to_array", [lambda view: view.numpy(), np.from_dlpack])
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


def test_the_compiler_still_traces_arrays():
    overspill.offload(mlp(), device="cpu")
    doubled = torch.compile(
        lambda x: torch.from_numpy(x.numpy() * 2), backend="eager", fullgraph=True
    )
    assert doubled(torch.ones(3)).tolist() == [2, 2, 2]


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
