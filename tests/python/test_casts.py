"""Under autocast a backward pass uses the forward pass's weights, even if they have changed."""

import pytest
import torch
from torch import nn

import overspill
from support import adamw_for, mlp, pair, regression_loss


def step(model, outputs):
    outputs.sum().backward(retain_graph=True)
    adamw_for(model, lr=0.05).step()


def scale(model, _):
    for parameter in model.parameters():
        parameter.data.mul_(2)


def load(model, _):
    model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()})


def assign(model, _):
    for parameter in model.parameters():
        parameter.data = parameter.data * 2


class Shrinking(nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        with torch.no_grad():
            self.weight.mul_(0.9)
        return outputs


def gradient_of_inputs(model, device, change):
    inputs = torch.ones(2, 160, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        outputs = model(inputs).float()
    change(model, outputs)
    return torch.autograd.grad(outputs.square().sum(), inputs)


@pytest.mark.parametrize("change", [step, scale, load, assign])
def test_a_change_between_the_passes(tight, change):
    results = (gradient_of_inputs(each, tight["device"], change) for each in pair(mlp(), tight))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_layer_that_changes_its_own_weight(tight, frozen):
    model = nn.Sequential(*(Shrinking(160, 160) for _ in range(12))).requires_grad_(not frozen)
    results = (gradient_of_inputs(m, tight["device"], lambda *_: None) for m in pair(model, tight))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_layer_that_changes_its_weight_only_in_a_later_call(tight):
    def call_again(model, outputs):
        for layer, _ in model:
            layer.forward = lambda x, layer=layer: x @ layer.weight.data.mul_(2)
        model(outputs.detach())

    models = pair(mlp(), tight)
    results = (gradient_of_inputs(each, tight["device"], call_again) for each in models)
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("kind", [overspill.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("blocks", ["one", "one for each step", "one with no cache"])
def test_a_pass_after_a_step_in_one_block_is_warned_of(tight, recwarn, kind, blocks):
    model = overspill.offload(mlp(), **tight)
    optimizer, losses = kind(model.parameters(), lr=0.01), []
    for steps in (1, 1) if blocks == "one for each step" else (2,):
        with torch.autocast(tight["device"], torch.bfloat16, cache_enabled="no" not in blocks):
            for _ in range(steps):
                losses.append(regression_loss(model, 0))
                losses[-1].backward()
                optimizer.step()
    assert losses[1] < losses[0]
    assert any("one autocast block" in str(each.message) for each in recwarn) == (blocks == "one")
