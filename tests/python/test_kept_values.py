"""Values that a script keeps after they have left the engine take little memory."""

import copy
from pathlib import Path

import pytest
import torch

import overspill
from support import adamw_for, mlp, pair, regression_loss, train, values_of


def bytes_in_memory(tensors):
    """Of those that no file is behind."""
    addresses = [(tensor.holder.values.data_ptr(), tensor.nbytes) for tensor in tensors]
    lines = Path("/proc/self/maps").read_text().splitlines()
    files = {int(line.partition("-")[0], 16) for line in lines if line.endswith("(deleted)")}
    return sum(size for address, size in addresses if address not in files)


def gradients(model):
    regression_loss(model, 0).backward()
    kept = [layer.weight.grad for layer, _ in model]
    model.zero_grad()
    regression_loss(model, 1).backward()
    return kept


def weights(model):
    kept = [layer.weight.data for layer, _ in model]
    for parameter in model.parameters():
        parameter.data = parameter.data * 2
    return kept


def moments(model):
    train(model, first := adamw_for(model), regression_loss, [0])
    train(model, adamw_for(model), regression_loss, [1])
    return [first.state[layer.weight]["exp_avg"] for layer, _ in model]


@pytest.mark.parametrize("keep", [gradients, weights, moments])
def test_beyond_a_sixteenth_of_the_budget_they_go_to_files(tight, keep):
    plain, offloaded = pair(mlp(layers=24), tight | {"gpu": "2MiB", "ram": "2MiB"})
    expected, kept = keep(plain), keep(offloaded)
    assert bytes_in_memory(kept) <= 2**21 / 16
    for tensor in (*expected, *kept):
        tensor[0].add_(1)
    torch.testing.assert_close([tensor.clone() for tensor in kept], expected)


def test_assigned_gradients_go_to_the_engine_once_they_are_let_go(tight):
    model = overspill.offload(mlp(), **tight)
    regression_loss(model, 0).backward()
    for parameter in model.parameters():
        parameter.grad = parameter.grad * 2
        assert len(overspill.report(model).shared_bytes) == 1
    for parameter in model.parameters():
        parameter.grad.data = parameter.grad * 2
        assert len(overspill.report(model).shared_bytes) <= 1
    parameter.grad = kept = torch.ones_like(parameter)
    adamw_for(model).step()
    assert parameter.grad is kept


@pytest.mark.parametrize("source", ["a copy", "a stock optimizer", "another model's"])
def test_optimizers_that_load_one_state_all_update_it(tight, source):
    def job(place):
        torch.manual_seed(0)
        first = mlp(layers=4).to(tight["device"])
        models = [place(copy.deepcopy(first)) for _ in range(2)]
        models.insert(0, place(first) if source == "another model's" else first)
        jobs = [(model, adamw_for(model)) for model in models]
        train(*jobs[0], regression_loss, [0])
        saved = jobs[0][1].state_dict()
        saved = copy.deepcopy(saved) if source == "a copy" else saved
        for _, optimizer in jobs[1:]:
            optimizer.load_state_dict(saved)
        del saved
        for step, index in enumerate([1, 0, 2, 2, 1, 0]):
            train(*jobs[index], regression_loss, [step])
        return [(values_of(m), copy.deepcopy(o.state_dict()["state"])) for m, o in jobs]

    expected = job(lambda model: model)
    assert expected[1][1][0]["step"] == (5 if source == "a copy" else 7)
    torch.testing.assert_close(job(lambda model: overspill.offload(model, **tight)), expected)


def test_a_state_stops_being_shared_once_its_optimizer_has_gone(tight):
    first, second = (overspill.offload(mlp(), **tight) for _ in range(2))
    train(first, old := adamw_for(first), regression_loss, [0])
    (new := adamw_for(second)).load_state_dict(old.state_dict())
    assert overspill.report(second).shared_bytes
    del old
    train(second, new, regression_loss, [1])
    assert not overspill.report(second).shared_bytes


def test_a_tiled_weight_and_its_gradient_keep_their_values(tmp_path):
    def job(model):
        rows = torch.linspace(-1, 1, 2048).view(2, 1024).requires_grad_()
        model(rows).sum().backward()
        gradient, array = model.weight.grad, model.weight.detach().numpy()
        gradient.numpy()[-1] = 3
        array[-1] = 0.5
        model.zero_grad()
        loss = model(rows).square().mean()
        model.weight.data = model.weight.data * 2
        loss.backward()
        return rows.grad, gradient.clone(), torch.tensor(array), model.weight.grad.clone()

    models = pair(torch.nn.Linear(1024, 1024), {"device": "cpu", "ram": "3MiB", "disk": tmp_path})
    torch.testing.assert_close(*map(job, models))
