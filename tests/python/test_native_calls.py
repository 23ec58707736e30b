"""Calls that PyTorch makes without asking a parameter: constructors, and `torch.func`."""

import copy

import pytest
import torch
from torch import func, nn

import overspill
from support import llama, mlp, pair, regression_loss

CONSTRUCTORS = {
    "tensor": torch.tensor,
    "tensor of another dtype": lambda p: torch.tensor(p, dtype=torch.float64, device="cpu"),
    "as_tensor": lambda p: torch.as_tensor(p, dtype=torch.float64),
    "asarray": lambda p: torch.asarray(p, copy=True, requires_grad=False),
    "new_tensor": lambda p: torch.ones(1).new_tensor(p),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("construct", CONSTRUCTORS.values(), ids=CONSTRUCTORS)
def test_a_tensor_can_be_made_of_a_weight(tight, construct):
    def job(model):
        made = construct(weight := model[3][0].weight)
        assert type(made) is torch.Tensor
        if made.requires_grad:
            made.square().sum().backward()
        return made.detach(), made.requires_grad, weight.grad

    torch.testing.assert_close(*map(job, pair(mlp(), tight)), atol=0, rtol=0)


def test_a_weight_is_of_its_legacy_type(tight):
    def job(model):
        kinds = torch.FloatTensor, torch.HalfTensor, torch.cuda.FloatTensor
        return [isinstance(each, kind) for each in (model[3][0].weight, 1.0) for kind in kinds]

    expected, actual = map(job, pair(mlp(), tight))
    assert actual == expected and sum(actual) == 1


def test_a_model_cannot_be_exported_but_its_copy_can(tight):
    model = overspill.offload(mlp(layers=2), **tight)
    inputs = (torch.randn(3, 160, device=tight["device"]),)
    with pytest.raises(overspill.Error, match=r"0\.0\.weight is offloaded, so torch\.export"):
        torch.export.export(nn.Sequential(model), inputs)
    exported = torch.export.export(copy.deepcopy(model), inputs)
    torch.testing.assert_close(exported.module()(*inputs), model(*inputs))


def loss_of(model):
    return lambda weights, x: func.functional_call(model, weights, x).square().sum()


TRANSFORMS = {
    "grad of a weight": lambda m, x: func.grad(lambda w: w.sin().sum())(m[3][0].weight),
    "vmap over a weight": lambda m, x: torch.vmap(torch.dot, (0, None))(m[3][0].weight, x[0]),
    "grad of the inputs": lambda m, x: func.grad(lambda x: m(x).square().sum())(x),
    "vmap": lambda m, x: torch.vmap(m)(x),
    "jacrev": lambda m, x: func.jacrev(m)(x[0]),
    "jvp": lambda m, x: func.jvp(m, (x,), (x,)),
    "vjp": lambda m, x: func.vjp(m, x)[1](x),
    "hessian": lambda m, x: func.hessian(lambda s: m(s * x).square().sum())(x[0, 0]),
    "grad of all": lambda m, x: func.grad(loss_of(m))(dict(m.named_parameters()), x),
    "grad of their values": lambda m, x: func.grad(loss_of(m))(dict(m.state_dict()), x),
    "for each sample": lambda m, x: torch.vmap(func.grad(loss_of(m)), (None, 0))(
        dict(m.named_parameters()), x
    ),
    "jvp of a weight": lambda m, x: func.jvp(torch.sin, (m[3][0].bias,), (x[0],)),
    "functionalize": lambda m, x: func.functionalize(m)(x),
    "an ensemble": lambda m, x: torch.vmap(loss_of(m), (0, None))(
        func.stack_module_state([m, m])[0], x
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_give_plain_pytorchs_values(tight, transform):
    inputs = torch.randn(3, 160, device=tight["device"])
    models = pair(mlp(), tight)
    torch.testing.assert_close(*(transform(model, inputs) for model in models))
    torch.testing.assert_close(*(regression_loss(model, 0) for model in models))
    report = overspill.report(models[1])
    assert all(report.peak_bytes[tier] <= most for tier, most in report.budget_bytes.items())


def test_a_weight_cannot_be_functionalized(tight):
    with pytest.raises(overspill.Error, match="functionalize cannot take an offloaded weight"):
        func.functionalize(torch.sin)(overspill.offload(mlp(), **tight)[3][0].weight)


def test_gradients_reach_the_weights_through_vmap(tight):
    stock = nn.Sequential(nn.Linear(160, 4000), nn.Linear(4000, 160), *mlp())
    models = pair(stock, tight | {"ram": "3MiB", "gpu": "3MiB"})
    inputs = torch.randn(3, 160, device=tight["device"])
    for model in models:
        torch.vmap(model)(inputs).square().sum().backward()
    torch.testing.assert_close(*([p.grad.clone() for p in model.parameters()] for model in models))


def test_a_language_models_gradient_for_its_embeddings(tight):
    def saliency(model):
        return func.grad(lambda x: model(inputs_embeds=x, use_cache=True).logits[0, -1, 5])(inputs)

    inputs = torch.randn(1, 4, 64, device=tight["device"])
    torch.testing.assert_close(*map(saliency, pair(llama(), tight)))


def test_the_compiler_still_traces_transforms():
    overspill.offload(mlp(), device="cpu")
    slopes = torch.compile(torch.vmap(func.grad(torch.sin)), backend="eager", fullgraph=True)
    torch.testing.assert_close(slopes(torch.arange(3.0)), torch.arange(3.0).cos())
