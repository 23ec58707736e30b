"""Memory that other tensors share with a parameter stays shared, until they let go."""

import copy
import io
import random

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


class Script:
    """A model, its optimizer and the tensors that a script keeps. Each method is one call."""

    def __init__(self, model, kept):
        self.model, self.kept, self.optimizer = model, kept, adamw_for(model, eps=1e-3)

    def keep_data(self, parameter):
        self.kept.append(parameter.data)

    def keep_a_view(self, parameter):
        self.kept.append(parameter.detach()[1:3])

    def keep_a_copy(self, parameter):
        self.kept.append(parameter.detach().clone())

    def let_go(self, _):
        del self.kept[:2]

    def write_what_is_kept(self, _):
        for tensor in self.kept[-2:]:
            tensor.mul_(0.9)

    def write(self, parameter):
        parameter.data.add_(0.01)

    def assign_a_new_tensor(self, parameter):
        parameter.data = parameter.data * 0.9

    def assign_and_keep(self, parameter):
        self.kept.append(parameter.detach() + 0.01)
        parameter.data = self.kept[-1]

    def swap_and_put_back(self, parameter):
        earlier = parameter.data
        parameter.data = torch.zeros_like(earlier)
        regression_loss(self.model, 1)
        parameter.data = earlier

    def penalize_before_a_pass(self, parameter):
        ((parameter * parameter).sum() * 1e-3 + regression_loss(self.model, 2)).backward()

    def load_the_weights(self, _):
        self.model.load_state_dict({k: v * 0.9 for k, v in self.model.state_dict().items()})

    def load_the_state(self, _):
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))

    def step(self, _):
        run(self.model, [len(self.kept)], self.optimizer)


@pytest.mark.parametrize("seed", range(12))
def test_any_calls_give_plain_pytorchs_values(tight, seed):
    choices, stock = random.Random(seed), mlp(layers=6).to(tight["device"])
    scripts = []
    for place in (lambda model: model, lambda model: overspill.offload(model, **tight)):
        model = copy.deepcopy(stock)
        kept = list(model[0].state_dict().values())
        scripts.append(Script(place(model), kept))
    calls = [name for name in vars(Script) if not name.startswith("_")]
    history = []
    for _ in range(40):
        history.append((choices.choice(calls), choices.randrange(4)))
        for script in scripts:
            getattr(script, history[-1][0])(list(script.model.parameters())[history[-1][1]])
        values = ([t.detach().clone() for t in (*s.model.parameters(), *s.kept)] for s in scripts)
        torch.testing.assert_close(*values, atol=1e-5, rtol=1e-4, msg=str(history))
    scripts[1].kept.clear()
    scripts[1].step(None)
    assert not shared_in(scripts[1].model)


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
