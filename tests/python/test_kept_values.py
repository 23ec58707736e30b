"""Values that a script keeps after they have left the engine take little memory."""

import copy
from pathlib import Path

import pytest
import torch

import overspill
from support import adamw_for, mlp, pair, regression_loss, train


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


def test_two_models_that_load_one_state_each_go_on_from_it(tight):
    plain = mlp().to(tight["device"])
    train(plain, theirs := adamw_for(plain), regression_loss, [0])
    saved = copy.deepcopy(theirs.state_dict())
    models = [overspill.offload(copy.deepcopy(plain), **tight) for _ in range(2)]
    jobs = [(model, adamw_for(model)) for model in models]
    for _, optimizer in jobs:
        optimizer.load_state_dict(saved)
    expected = train(plain, theirs, regression_loss, range(1, 4))
    torch.testing.assert_close(train(*jobs[0], regression_loss, range(1, 4)), expected)
    with pytest.warns(UserWarning, match="Another optimizer has stepped"):
        torch.testing.assert_close(train(*jobs[1], regression_loss, range(1, 4)), expected)


@pytest.mark.parametrize("source", ["plain", "offloaded"])
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_state_that_its_own_optimizer_goes_on_with_is_warned_of(tight, recwarn, source, goes_on):
    plain, offloaded = pair(mlp(), tight)
    first = plain if source == "plain" else offloaded
    train(first, theirs := adamw_for(first), regression_loss, [0])
    ours = adamw_for(second := overspill.offload(copy.deepcopy(first), **tight))
    ours.load_state_dict(theirs.state_dict())
    train(first, theirs, regression_loss, [1] * goes_on)
    train(second, ours, regression_loss, [1, 2])
    assert any("Another optimizer" in str(each.message) for each in recwarn) == goes_on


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
