"""Memory that other tensors share with a parameter stays shared, until they let go."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn

import overspill
from support import (
    adamw_for,
    assert_identical_weights,
    assert_same_weights,
    assert_trains_alike,
    language_loss,
    llama,
    mlp,
    pair,
    regression_loss,
    train,
)


def shared_in(model):
    return set(overspill.report(model).shared_bytes)


def run(model, steps=range(2), optimizer=None):
    return train(model, optimizer, regression_loss, steps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_dict_from_before_follows_and_letting_go_changes_no_bit(tight, dtype):
    def steps(model, optimizer, count):
        for step in range(count):
            model(torch.ones(2, 160, dtype=dtype, device=tight["device"]) + step).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    model = mlp().to(tight["device"], dtype)
    unshared, kept = overspill.offload(copy.deepcopy(model), **tight), model.state_dict()
    overspill.offload(model, **tight)
    jobs = [(each, adamw_for(each, lr=1e-4)) for each in (model, unshared)]
    for job in jobs:
        steps(*job, 3)
    torch.testing.assert_close(kept, unshared.state_dict(), atol=0, rtol=0)
    assert shared_in(model) == kept.keys()
    assert "0.0.weight and 23 more" in str(overspill.report(model))
    assert overspill.report(model).placement_bytes["gradients"]["disk"] > 0

    view = kept["3.0.weight"][5]
    del kept
    for job in jobs:
        steps(*job, 3)
    assert shared_in(model) == {"3.0.weight"}
    assert_identical_weights(model, unshared)
    assert torch.equal(view, unshared[3][0].weight[5])


def test_parts_of_one_buffer_are_offloaded_once_it_is_dropped(tight):
    def job(model):
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat, model.parameters())
        for step in range(3):
            model.zero_grad()
            regression_loss(model, step).backward()
            flat -= nn.utils.parameters_to_vector(p.grad for p in model.parameters())
        del flat
        return run(model)

    plain, offloaded = pair(mlp(), tight)
    assert_trains_alike(plain, offloaded, run=job)
    assert not shared_in(offloaded)


def test_assigning_to_every_parameter_keeps_only_the_last_in_memory(tight):
    model = overspill.offload(mlp(), **tight)
    loss = regression_loss(model, 0)
    loss.backward()
    for parameter in model.parameters():
        parameter.data = parameter.data - parameter.grad
        assert len(shared_in(model)) == 1


@pytest.mark.parametrize("remake", [nn.Parameter, "weight_norm"])
def test_a_parameter_made_of_an_offloaded_ones_data_trains(tight, remake):
    def job(model):
        for layer, _ in model:
            if remake == "weight_norm":
                nn.utils.weight_norm(layer)
            else:
                layer.weight = remake(layer.weight.data)
        return run(model)

    models = pair(mlp(), tight)
    torch.testing.assert_close(*map(job, models))
    assert_same_weights(*models)


def test_much_shared_memory_is_warned_of_unless_it_is_let_go_before_the_first_pass(recwarn):
    for keeps in (False, True):
        model = nn.Linear(4096, 4097)
        kept = model.state_dict()
        overspill.offload(model, device="cpu")
        kept = kept if keeps else None
        model(torch.ones(4096)), model(torch.ones(4096))
        assert sum("outside the budgets" in str(each.message) for each in recwarn) == keeps


def test_a_model_from_transformers_shares_nothing(tmp_path):
    llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    (loss := language_loss(model, 0)).backward()
    assert loss.grad_fn and not shared_in(overspill.offload(model, device="cpu"))


def test_a_shared_parameter_is_saved_and_resumed(tight, tmp_path):
    def job():
        model = mlp().to(tight["device"])
        return model.state_dict(), overspill.offload(model, **tight), adamw_for(model)

    (first_kept, first, optimizer), (kept, second, other) = job(), job()
    run(first, optimizer=optimizer)
    first_kept["2.0.bias"].fill_(0.5)
    overspill.save(tmp_path / "saved", first, optimizer)
    overspill.resume(tmp_path / "saved", second, other)
    run(first, optimizer=optimizer), run(second, optimizer=other)
    torch.testing.assert_close(kept, first_kept, atol=0, rtol=0)
    torch.save(first, pickled := io.BytesIO())
    assert_identical_weights(torch.load(io.BytesIO(pickled.getvalue()), weights_only=False), first)


def test_calling_only_parts_offloads_what_was_let_go(tight):
    model = mlp().to(tight["device"])
    plain, kept = copy.deepcopy(model), model.state_dict()
    overspill.offload(model, **tight)
    assert shared_in(model) == kept.keys()
    del kept
    torch.testing.assert_close(run(nn.Sequential(*model)), run(plain))
    assert not shared_in(model)


@pytest.mark.parametrize("step", [160, 100])
def test_columns_of_one_matrix_are_offloaded_unless_they_overlap(tight, step):
    def job(model):
        fused = torch.linspace(-0.1, 0.1, 160 * 480, device=tight["device"]).view(160, 480)
        for index in range(3):
            model[index][0].weight.data = fused[:, index * step :][:, :160]
        del fused
        return run(model)

    plain, offloaded = pair(mlp(), tight)
    assert_trains_alike(plain, offloaded, run=job)
    assert len(shared_in(offloaded)) == (0 if step == 160 else 3)
