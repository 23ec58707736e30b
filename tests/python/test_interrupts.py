"""Ctrl-C at any moment leaves a model that can train and save, with the right values."""

import copy
import io
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import overspill
from overspill._torch import private
from support import adamw_for, assert_same_weights, llama, regression_loss, train, values_of

PACKAGE = str(Path(overspill.__file__).parent)


@pytest.fixture(autouse=True)
def forgetting_errors_in_finalizers(monkeypatch):
    """Python prints and drops them, where pytest would keep them and all their frames."""
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)


def interruptions(work):
    """Runs `work` again and again, stopping it at each new place where a signal could be handled.

    Those are the start of a function and the return from one. Each error is kept with its
    traceback, as a notebook keeps it.
    """
    seen, struck = set(), True

    def is_new(frame, event, _):
        caller = frame if event == "c_return" else frame.f_back
        if event in ("c_call", "c_exception") or PACKAGE not in caller.f_code.co_filename:
            return False
        # The first block and a later one are met in different states.
        place = caller.f_code, caller.f_lasti, event
        visit, count = (place, place in visited), len(seen)
        visited.add(place)
        seen.add(visit)
        return len(seen) > count

    def strike(*moment):
        nonlocal struck
        if is_new(*moment):
            struck = True
            raise KeyboardInterrupt

    while struck:
        struck, visited = False, set()
        try:
            sys.setprofile(strike)
            work()
        except KeyboardInterrupt as error:
            sys.setprofile(None)
            drop_the_last_frame(error)
            # PyTorch's own context managers are not always left.
            torch.set_grad_enabled(True)
            yield error
        finally:
            sys.setprofile(None)
    assert len(seen) > 100


def drop_the_last_frame(error):
    """A real signal has none, and this one keeps the locals of a function that has returned."""
    step = error.__traceback__
    while step.tb_next.tb_next is not None:
        step = step.tb_next
    step.tb_next = None


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(160, 160) for _ in range(3))
        self.outside_any_block = nn.Parameter(torch.eye(160))

    def forward(self, x):
        x = self.layers[1](self.layers[0](x).tanh())
        return checkpoint(self.layers[2], x, use_reentrant=True) @ self.outside_any_block


def test_at_every_point_of_a_step(device, tmp_path):
    plain = Layers().to(device)
    budgets = {"gpu": "256KiB", "ram": "512KiB" if device == "cuda" else "768KiB"}
    model = overspill.offload(copy.deepcopy(plain), device=device, disk=tmp_path, **budgets)
    optimizer, stock = adamw_for(model), adamw_for(plain)

    def step(model, optimizer):
        count = int(optimizer.state[model.outside_any_block].get("step", 0))
        return train(model, optimizer, regression_loss, [count])

    step(model, optimizer), step(plain, stock)
    for _kept in interruptions(lambda: step(model, optimizer)):
        assert private.enclosing_saved_tensor_hooks() is None
        assert torch.is_autocast_cache_enabled()
        optimizer.zero_grad()
        # The step that was stopped has been taken whole, or not at all.
        (count,) = {int(state["step"]) for state in optimizer.state.values()}
        while int(stock.state[plain.outside_any_block]["step"]) < count:
            step(plain, stock)
        torch.testing.assert_close(step(model, optimizer), step(plain, stock), rtol=1e-3, atol=0)
        assert_same_weights(model, plain, atol=1e-5)
        plain.load_state_dict(model.state_dict())  # Or rounding would add up.
    torch.save((model.state_dict(), optimizer.state_dict()), io.BytesIO())


def test_at_every_point_of_a_token_of_routed_experts(tmp_path):
    settings = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 256}
    settings |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_local_experts=8, **settings)
    plain = transformers.MixtralForCausalLM(config).eval()
    plain.save_pretrained(tmp_path)
    model, token = overspill.load(tmp_path, ram="1MiB", device="cpu"), torch.tensor([[3]])
    run = torch.no_grad()(lambda model: model(token).logits)
    expected = run(plain)
    for _kept in interruptions(lambda: run(model)):
        torch.testing.assert_close(run(model), expected)


def test_at_every_point_of_a_save(tmp_path):
    model = overspill.offload(llama(layers=1, vocabulary=128), ram="600KiB", device="cpu")
    model.save_pretrained(tmp_path / "out")
    expected = values_of(model)
    for _kept in interruptions(lambda: model.save_pretrained(tmp_path / "out")):
        pass
    torch.testing.assert_close(values_of(model), expected)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(values_of(loaded), expected)
    model.model.norm.weight.data.fill_(2)
    assert model.state_dict()["model.norm.weight"].eq(2).all()
