"""overspill.save and resume: a resumed run is the run that was never interrupted."""

import copy
import math
import os
import random

import numpy
import peft
import pytest
import torch
from torch import nn

import overspill
from support import (
    adamw_for,
    assert_identical_weights,
    language_loss,
    llama,
    mlp,
    regression_loss,
    seeded,
    train,
    values_of,
)


def placed(model, how, tight):
    """A copy of the model, spilled, all in memory, or never offloaded."""
    model, device = copy.deepcopy(model), tight["device"]
    if how == "plain":
        return model.to(device)
    return overspill.offload(model, **(tight if how == "spilled" else {"device": device}))


def grouped_adamw(model, **settings):
    parameters = list(model.parameters())
    groups = [{"params": parameters[:5], "weight_decay": 0.0}, {"params": parameters[5:]}]
    return overspill.AdamW(groups, **{"lr": 1e-3} | settings)


@pytest.mark.parametrize(
    ("dtype", "moments", "before", "after"),
    [
        (torch.float32, torch.float32, "spilled", "roomy"),
        (torch.bfloat16, torch.float32, "roomy", "spilled"),
        (torch.bfloat16, torch.bfloat16, "spilled", "roomy"),
        (torch.bfloat16, torch.int8, "roomy", "spilled"),
        (torch.float16, torch.float32, "spilled", "spilled"),
        (torch.bfloat16, torch.float32, "plain", "plain"),
    ],
)
def test_a_run_goes_on_bit_for_bit_under_other_budgets(
    tight, tmp_path, dtype, moments, before, after
):
    model = placed(llama(dtype), before, tight)
    optimizer = grouped_adamw(model, moments_dtype=moments)
    train(model, optimizer, steps=range(2))
    optimizer.param_groups[1]["lr"] = 3e-3
    overspill.save(tmp_path / "a" / "b", model, optimizer, extra={"step": 2})
    expected = train(model, optimizer, steps=range(2, 5))

    resumed = placed(llama(dtype), after, tight)
    other = grouped_adamw(resumed, moments_dtype=moments, lr=0.5, betas=(0.1, 0.2))
    train(resumed, other, steps=range(1))
    assert overspill.resume(tmp_path / "a" / "b", resumed, other) == {"step": 2}
    assert torch.equal(train(resumed, other, steps=range(2, 5)), expected)
    assert_identical_weights(resumed, model)
    report = overspill.report(resumed)
    assert report.peak_bytes["ram"] <= report.budget_bytes["ram"]


@pytest.mark.parametrize("moments", [torch.float32, torch.bfloat16, torch.int8])
def test_the_file_does_not_depend_on_placement_or_tiling(tight, tmp_path, moments):
    # Rows of an odd length, so that tiles start within a page.
    model = nn.Sequential(nn.Linear(601, 1500), nn.Linear(1500, 3)).bfloat16()
    budgets = tight | {"gpu": "1100KiB", "ram": "1800KiB"}
    files = []
    for how in ("spilled", "roomy", "plain"):
        each = placed(model, how, budgets)
        optimizer = overspill.AdamW(each.parameters(), moments_dtype=moments)
        for parameter in each.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=seeded(0)).to(parameter)
        optimizer.step()
        overspill.save(tmp_path / how, each, optimizer)
        files.append((tmp_path / how / "checkpoint.overspill").read_bytes())
    assert files[0] == files[1] == files[2]

    tiled = placed(model, "spilled", budgets)
    with pytest.raises(overspill.Error, match="offloaded"):
        tiled[0].weight.data_ptr()  # Only a tiled weight has no address.
    optimizer = overspill.AdamW(tiled.parameters(), moments_dtype=moments)
    overspill.resume(tmp_path / "roomy", tiled, optimizer)
    overspill.save(tmp_path / "again", tiled, optimizer)
    assert (tmp_path / "again" / "checkpoint.overspill").read_bytes() == files[0]


def test_saving_before_the_first_step_and_twice_to_one_place(tight, tmp_path):
    model = placed(mlp(), "spilled", tight)
    optimizer = adamw_for(model)
    overspill.save(tmp_path / "run", model, optimizer, extra=1)
    overspill.save(tmp_path / "run", model, optimizer, extra=2)
    assert os.listdir(tmp_path / "run") == ["checkpoint.overspill"]
    expected = train(model, optimizer, regression_loss)
    assert overspill.resume(tmp_path / "run", model, optimizer) == 2
    assert torch.equal(train(model, optimizer, regression_loss), expected)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(4)
        self.double_gain = nn.Parameter(torch.rand(4, dtype=torch.float64))
        self.empty = nn.Parameter(torch.empty(0))
        self.unused = nn.Parameter(torch.rand(3))
        self.register_buffer("strided", torch.rand(6)[::2])
        self.calls = 0

    def forward(self, images):
        self.calls += 1
        return self.norm(self.convolution(images)).mean((2, 3)) * self.double_gain * self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("kind", [overspill.AdamW, torch.optim.Adagrad])
@pytest.mark.filterwarnings("ignore:Adagrad gives")
def test_buffers_odd_parameters_extra_state_and_stock_optimizers(tight, tmp_path, kind):
    def job():
        model = overspill.offload(Odd(), **tight)
        temperature = nn.Parameter(torch.rand((), device=tight["device"]))

        def loss(model, step):
            images = torch.randn(2, 3, 5, 5, generator=seeded(step)).to(tight["device"])
            return (model(images) * temperature).square().mean()

        return model, kind([*model.parameters(), temperature], lr=0.01), loss

    model, optimizer, loss = job()
    train(model, optimizer, loss, range(2))
    overspill.save(tmp_path, model, optimizer)
    expected = train(model, optimizer, loss, range(2, 4))
    resumed, optimizer, loss = job()
    overspill.resume(tmp_path, resumed, optimizer)
    torch.testing.assert_close(train(resumed, optimizer, loss, range(2, 4)), expected)
    torch.testing.assert_close(dict(resumed.named_buffers()), dict(model.named_buffers()))


def test_an_edited_weight_keeps_the_master_that_it_would_have_had(tight, tmp_path):
    for how in ("spilled", "plain"):
        model, resumed = (placed(llama(torch.bfloat16), how, tight) for _ in range(2))
        optimizer, other = grouped_adamw(model), grouped_adamw(resumed)
        train(model, optimizer, steps=range(2))
        with torch.no_grad():
            model.model.norm.weight.mul_(0.5)
        overspill.save(tmp_path, model, optimizer)
        overspill.resume(tmp_path, resumed, other)
        for each in ((model, optimizer), (resumed, other)):
            train(*each, steps=range(2, 4))
        extras = [
            o.state[m.model.norm.weight]["master_extra"].clone()
            for m, o in ((model, optimizer), (resumed, other))
        ]
        assert torch.equal(*extras)


def test_frozen_weights_are_referenced_and_other_ones_are_refused(tight, tmp_path):
    for name in ("base", "other"):
        llama().save_pretrained(tmp_path / name)

    def job(name):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"])
        model = peft.get_peft_model(overspill.load(tmp_path / name, **tight), config)
        return model, overspill.AdamW([p for p in model.parameters() if p.requires_grad])

    model, optimizer = job("base")
    train(model, optimizer, steps=range(2))
    overspill.save(tmp_path / "run", model, optimizer)
    size = (tmp_path / "run" / "checkpoint.overspill").stat().st_size
    assert size < (tmp_path / "base" / "model.safetensors").stat().st_size / 4
    expected = train(model, optimizer, steps=range(2, 4))

    resumed, optimizer = job("base")
    overspill.resume(tmp_path / "run", resumed, optimizer)
    assert torch.equal(train(resumed, optimizer, steps=range(2, 4)), expected)
    with pytest.raises(overspill.FormatError, match=r"frozen weight .*embed_tokens"):
        overspill.resume(tmp_path / "run", *job("other"))


def test_a_frozen_weight_that_was_changed_is_copied(tight, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    model, resumed = (
        overspill.load(tmp_path / "base", **tight).requires_grad_(False) for _ in "ab"
    )
    overspill.save(tmp_path / "run", model)
    model.model.norm.weight.add_(1)
    overspill.save(tmp_path / "run", model)
    overspill.resume(tmp_path / "run", resumed)
    assert_identical_weights(resumed, model)


def test_extra_comes_back_as_it_was(tmp_path):
    model = nn.Linear(2, 2)
    plain = {"a": [1, (2.5, None)], 3: b"\0\xff", (1, 2): "é\ud800", "inf": -math.inf, "big": 2**80}
    plain["random"] = random.getstate()
    tensors = [torch.get_rng_state(), torch.tensor(True), torch.rand(3, 2).T, torch.empty(0, 2)]
    overspill.save(tmp_path, model, extra=(plain, tensors, numpy.random.get_state()[1]))
    found = overspill.resume(tmp_path, model)
    assert found[0] == plain
    torch.testing.assert_close(found[1], tensors, rtol=0, atol=0)
    numpy.testing.assert_array_equal(found[2], numpy.random.get_state()[1], strict=True)


def test_what_cannot_be_saved_is_named_and_the_last_checkpoint_stays(tmp_path):
    model = nn.Linear(2, 2)
    overspill.save(tmp_path, model, extra="first")
    loop = []
    loop.append(loop)
    for extra, message in [({"a": [object()]}, r"extra\['a'\]\[0\].*object"), (loop, "nested")]:
        with pytest.raises(overspill.Error, match=message):
            overspill.save(tmp_path, model, extra=extra)
    with pytest.raises(overspill.StorageError, match=r"checkpoint\.overspill"):
        overspill.save(tmp_path / "checkpoint.overspill" / "below", model)
    assert overspill.resume(tmp_path, model) == "first"


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: mlp(layers=3), {}, "nothing for 2.0.weight"),
        (lambda: mlp(layers=1), {}, "has 1.0.weight, which this model lacks"),
        (lambda: mlp(width=8, layers=2), {}, r"float32 \[160, 160\] there, and float32 \[8, 8\]"),
        (lambda: mlp(layers=2).bfloat16(), {}, "bfloat16"),
        (lambda: mlp(layers=2), {"skip": 1}, "differ in 0.0.weight"),
    ],
)
def test_another_model_or_optimizer_is_refused_with_nothing_changed(
    tmp_path, make, settings, message
):
    model = overspill.offload(mlp(layers=2), device="cpu")
    optimizer = adamw_for(model)
    train(model, optimizer, regression_loss, range(1))
    overspill.save(tmp_path, model, optimizer)

    other, settings = overspill.offload(make(), device="cpu"), dict(settings)
    before = values_of(other)
    optimizer = overspill.AdamW(list(other.parameters())[settings.pop("skip", 0) :], **settings)
    with pytest.raises(overspill.FormatError, match=message):
        overspill.resume(tmp_path, other, optimizer)
    torch.testing.assert_close(values_of(other), before, rtol=0, atol=0)


def test_a_folder_with_no_checkpoint_or_no_optimizer_is_refused(tmp_path):
    model = nn.Linear(2, 2)
    with pytest.raises(overspill.FormatError, match="no checkpoint in"):
        overspill.resume(tmp_path, model)
    overspill.save(tmp_path, model)
    with pytest.raises(overspill.FormatError, match="without an optimizer"):
        overspill.resume(tmp_path, model, overspill.AdamW(model.parameters()))


def test_two_optimizers_resume_from_a_checkpoint_each(tight, tmp_path):
    def job():
        model = overspill.offload(llama(torch.bfloat16), **tight)
        parameters = list(model.parameters())
        return model, [overspill.AdamW(parameters[:9]), overspill.AdamW(parameters[9:])]

    def go_on(model, optimizers):
        for step in range(3):
            language_loss(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    (model, optimizers), (resumed, others) = job(), job()
    go_on(model, optimizers)
    for name, optimizer, other in zip("ab", optimizers, others, strict=True):
        overspill.save(tmp_path / name, model, optimizer)
        overspill.resume(tmp_path / name, resumed, other)
    go_on(model, optimizers)
    go_on(resumed, others)
    assert_identical_weights(resumed, model)
    with pytest.raises(overspill.Error, match="optimizer is a list"):
        overspill.save(tmp_path / "a", model, optimizers)


def test_an_expanded_buffer_and_wide_state_of_a_narrow_weight(tmp_path):
    def job():
        model = nn.Linear(3, 2, dtype=torch.bfloat16)
        model.register_buffer("expanded", torch.rand(1, 3).expand(4, 3))
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.state[model.weight]["wide"] = torch.rand(2, 3)
        return model, optimizer

    saved, resumed = job(), job()
    overspill.save(tmp_path, *saved)
    overspill.resume(tmp_path, *resumed)
    assert_identical_weights(resumed[0], saved[0])
    torch.testing.assert_close(*(o.state[m.weight] for m, o in (saved, resumed)), rtol=0, atol=0)
