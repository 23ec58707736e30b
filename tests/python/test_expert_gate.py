"""The experts' gate as one kernel, against the layer's own code."""

import pytest
import torch
import transformers as hf

from gguf_support import tiny_config
from overspill._decoding.expert_gate import form_of, gated


def experts_of(architecture, **settings):
    config = tiny_config(architecture, num_hidden_layers=1, **settings)
    model = hf.AutoModelForCausalLM.from_config(config)
    return next(module for module in model.modules() if hasattr(module, "_apply_gate"))


def results(function, inputs, factors):
    """With first and second derivatives."""
    operands = [each.clone().requires_grad_() for each in (inputs, factors)]
    outputs = function(*operands)
    incoming = inputs[:, : outputs.shape[1]].flip(0)
    first = torch.autograd.grad(outputs, operands, incoming, retain_graph=True)
    again = torch.autograd.grad(outputs, operands[0], incoming, create_graph=True)[0]
    return outputs, *first, *torch.autograd.grad(again.sum(), operands)


@pytest.mark.parametrize("architecture", ["gpt-oss", "qwen3moe"])
@pytest.mark.parametrize("width", [528, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_derivatives_are_as_exact_as_the_layers(device, architecture, width, dtype):
    layer = experts_of(architecture)
    assert form_of(layer) is not None
    inputs = (5 * torch.randn(37, width, device=device)).to(dtype)
    factors = torch.rand(37, 1, device=device).to(dtype)
    actual = results(lambda *each: gated(layer, *each), inputs, factors)

    def stock(rows, factors):
        return layer._apply_gate(rows) * factors

    exact = results(stock, inputs.double(), factors.double())
    for ours, theirs, true in zip(actual, results(stock, inputs, factors), exact, strict=True):
        assert (ours - true).norm() <= 1.5 * (theirs - true).norm() + 1e-6 * true.norm()
    is_fused = type(actual[0].grad_fn).__name__ == "_GateBackward"
    assert is_fused == (device == "cuda" and width == 528)


def test_a_nan_stays_one(device):
    inputs = torch.ones(2, 16, device=device)
    inputs[0, 0] = inputs[1, 3] = torch.nan
    outputs = gated(experts_of("gpt-oss"), inputs, torch.ones(2, 1, device=device))
    assert outputs.isnan().nonzero().tolist() == [[0, 0], [1, 1]]


def test_any_other_gate_runs_as_it_is():
    assert form_of(experts_of("qwen3moe", hidden_act="gelu")) is None
    layer = experts_of("qwen3moe")
    stock = form_of(layer)
    with layer.act_fn.register_forward_hook(lambda *_: None):
        assert form_of(layer) is None
    assert form_of(layer) == stock
    layer.act_fn = torch.nn.ReLU()
    assert form_of(layer) is None

    layer = experts_of("gpt-oss")
    assert form_of(layer).limit == 7
    layer.limit = 3.0
    assert form_of(layer).limit == 3
    layer._apply_gate = lambda inputs: inputs[:, ::2]
    assert form_of(layer) is None
