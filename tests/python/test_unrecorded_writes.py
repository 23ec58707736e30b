"""Writes that PyTorch does not record reach the engine."""

import ctypes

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
