"""A patch that wraps one of PyTorch's functions acts once, as it does on plain tensors."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.loss import loss_utils

import overspill
from support import DoubledProducts, assert_trains_alike, language_loss, llama, pair, train

WRAPPERS = {
    "lambda": lambda act, stock: lambda *args, **kw: act(*args, **kw),
    "wraps": lambda act, stock: functools.wraps(stock)(act),
    "autospec": lambda act, stock: mock.create_autospec(act, side_effect=act),
    "decorated": lambda act, stock: torch.enable_grad()(act),
}
USES = {
    "softmax": (functional, lambda p: functional.softmax(p, dim=1)),
    "normalize": (functional, lambda p: functional.normalize(p)),
    "einsum": (torch, lambda p: torch.einsum("ij,kj->ik", p, p)),
    "tanh": (torch, lambda p: torch.tanh(p)),
    "norm": (torch.Tensor, lambda p: p.norm(dim=0)),
    "unflatten": (torch.Tensor, lambda p: p.unflatten(0, (2, 4))),
    "sin": (torch.Tensor, lambda p: p.sin()),
    "mul": (torch.Tensor, lambda p: p.mul(2) + p * 2),
}


def scale_results(monkeypatch, owner, name, wrapper="lambda"):
    stock = getattr(owner, name)
    patch = WRAPPERS[wrapper](lambda *args, **kw: torch.mul(stock(*args, **kw), 1.5), stock)
    monkeypatch.setattr(owner, name, patch)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", USES)
def test_on_a_weight_outside_its_block(name, wrapper, tight, monkeypatch):
    owner, use = USES[name]
    models = pair(nn.Linear(8, 8), tight)
    before = use(models[0].weight)
    scale_results(monkeypatch, owner, name, wrapper)
    results = [use(model.weight) for model in models]
    monkeypatch.undo()
    for result in results:
        result.square().sum().backward()
    assert not results[0].equal(before)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(model.weight.grad.clone() for model in models))


def test_on_methods_that_are_made_anew_or_read_memory(tight, monkeypatch):
    models = pair(nn.Linear(8, 8), tight)
    sin, tolist, numpy = torch.Tensor.sin, torch.Tensor.tolist, torch.Tensor.numpy
    scaled = functools.partialmethod(lambda values, by: by * sin(values), 1.5)
    monkeypatch.setattr(torch.Tensor, "sin", scaled)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda values: tolist(values)[::-1])
    monkeypatch.setattr(torch.Tensor, "numpy", lambda values, **_: 2 * numpy(values, force=True))
    results = [(m.bias.sin(), m.bias.tolist(), m.bias.numpy(force=True)) for m in models]
    monkeypatch.undo()
    torch.testing.assert_close(*results)


class DoubledLookups(DoubledProducts):
    names = ("embedding.default",)


@pytest.mark.parametrize("change", ["patch", "mode"])
@torch.no_grad()
def test_on_a_table_that_is_read_by_rows(change, tmp_path, monkeypatch):
    plain = llama(vocabulary=8000, layers=1, tied=False)
    plain.save_pretrained(tmp_path)
    offloaded, tokens = overspill.load(tmp_path, device="cpu", ram="4MiB"), torch.tensor([[7]])
    before = offloaded(tokens).logits
    if change == "patch":
        scale_results(monkeypatch, torch, "embedding")
    with DoubledLookups() if change == "mode" else contextlib.nullcontext():
        expected, actual = (model(tokens).logits for model in (plain, offloaded))
    assert not torch.allclose(expected, before, atol=1e-3)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("owner", "name"), [(functional, "linear"), (functional, "embedding"), (torch, "embedding")]
)
def test_on_a_tiled_weight(owner, name, monkeypatch):
    plain, offloaded = pair(llama(vocabulary=8000, layers=1), {"device": "cpu", "ram": "2MiB"})
    with pytest.raises(overspill.Error, match="offloaded"):  # So it is tiled.
        offloaded.lm_head.weight.data_ptr()
    scale_results(monkeypatch, owner, name)
    results = []
    for model in (plain, offloaded):
        loss = language_loss(model, 0)
        loss.backward()
        results.append([loss, *(p.grad.clone() for p in model.parameters())])
        model.zero_grad()
    torch.testing.assert_close(*results)

    def run(model):
        if model is offloaded:
            return train(model)
        # In fp32, PyTorch 2.11's norm of so large a gradient is off by 1e-4.
        history = train(model.double())
        model.float()
        return history

    assert_trains_alike(plain, offloaded, run=run)


def test_on_asking_for_a_weights_gradient(tight, monkeypatch):
    models = pair(nn.Linear(8, 8), tight)
    stock = torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *args, **kw: 1.5 * stock(*args, **kw)[0])
    inputs = torch.ones(8, device=tight["device"])
    plain, offloaded = (torch.autograd.grad(each(inputs).sum(), each.weight) for each in models)
    assert plain.eq(1.5).all()
    assert offloaded.equal(plain)


@pytest.mark.filterwarnings("ignore:This model has a loss of its own")
@pytest.mark.parametrize("name", ["softmax", "sin"])
def test_on_logits_that_the_chunked_loss_has_put_off(name, tight, monkeypatch):
    owner, use = USES[name]
    plain, offloaded = pair(llama(layers=1), tight)
    for model in (plain, offloaded):
        model.loss_function = lambda logits, **_: use(logits).square().sum()
    scale_results(monkeypatch, owner, name)
    losses = language_loss(plain, 0), language_loss(overspill.chunked_loss(offloaded), 0)
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize(
    ("owner", "name"), [(functional, "cross_entropy"), (loss_utils, "fixed_cross_entropy")]
)
def test_on_a_loss_that_would_be_chunked(owner, name, tight, monkeypatch):
    plain, offloaded = pair(llama(layers=1), tight)
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda x, *args, **kw: stock(x, *args, **kw) + x.std())
    with pytest.warns(UserWarning, match="chunked_loss has no effect"):
        loss = language_loss(overspill.chunked_loss(offloaded), 0)
    torch.testing.assert_close(loss, language_loss(plain, 0))


def test_a_function_that_dispatches_for_itself_is_called_as_it_is(tight):
    def shifted(values, by=3):
        if torch.overrides.has_torch_function_unary(values):
            return torch.overrides.handle_torch_function(shifted, (values,), values)
        return values + by

    plain, offloaded = pair(nn.Linear(8, 8), tight)
    assert shifted(offloaded.weight).equal(plain.weight + 3)
