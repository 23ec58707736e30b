"""Checkpointed activations that wait for the backward pass in RAM or on disk."""

import copy
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import overspill
from overspill._runtime.report import expect_offloaded
from support import (
    VOCABULARY,
    assert_identical_weights,
    assert_trains_alike,
    device_of,
    language_loss,
    llama,
    pair,
    seeded,
    train,
)


def long_loss(model, step):
    """The length varies, so that activations end in part of a piece, and grow."""
    length = 48 + 37 * (step // 100 % 3)
    tokens = torch.randint(VOCABULARY, (4, length), generator=seeded(step)).to(device_of(model))
    return model(input_ids=tokens, labels=tokens).loss


def checkpointed_llama(reentrant=False):
    model = llama().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def offloaded_bytes(model):
    return overspill.report(model).placement_bytes["activations"]


class Chain(nn.Module):
    """Every layer also takes the first one's output. It notes which inputs are still alive."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))
        self.inputs = []

    def forward(self, values, spoil=False):
        values = shared = self.layers[0](values)
        self.inputs.clear()
        for layer in self.layers[1:]:
            self.inputs.append(weakref.ref(values.untyped_storage()))
            before = values
            values = checkpoint(self.mix, layer, values, shared, use_reentrant=False)
        if spoil:
            before.mul_(2)
        return values.square().mean()

    @staticmethod
    def mix(layer, values, shared):
        return (layer(values) + shared).tanh()


def rows(model, count=256):
    return torch.randn(count, 64, generator=seeded(0)).to(device_of(model))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_training_matches_pytorch(tight, reentrant, accumulate):
    plain, offloaded = pair(checkpointed_llama(reentrant), tight | {"offload_activations": True})
    assert_trains_alike(plain, offloaded, loss=long_loss, accumulate=accumulate)
    report = overspill.report(offloaded)
    assert report.placement_bytes["activations"]["disk"] > 0
    assert report.peak_bytes["ram"] <= report.budget_bytes["ram"]


def test_where_activations_wait_changes_no_bit(tight):
    model = checkpointed_llama()
    kept = overspill.offload(copy.deepcopy(model), **tight, offload_activations=False)
    in_ram = overspill.offload(model, **tight | {"ram": "8MiB"}, offload_activations=True)
    assert torch.equal(train(in_ram, loss=long_loss), train(kept, loss=long_loss))
    assert_identical_weights(in_ram, kept)
    assert not any(offloaded_bytes(kept).values())
    assert offloaded_bytes(in_ram)["ram"] > 0
    assert offloaded_bytes(in_ram)["disk"] == 0


def test_their_memory_is_freed_and_a_shared_input_is_offloaded_once(tight):
    plain, model = pair(Chain(), tight | {"offload_activations": True})
    model(rows(model)).backward()
    model.zero_grad()
    loss, expected = model(rows(model)), plain(rows(plain))
    assert [reference() is None for reference in plain.inputs] == [False] * 5
    assert [reference() is None for reference in model.inputs] == [True] * 5
    assert sum(offloaded_bytes(model).values()) == 5 * rows(model).nbytes

    for each in (loss, expected):
        each.backward(retain_graph=True)
        each.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.clone(), theirs.grad)


def test_a_pass_that_is_dropped_gives_its_room_back(tight):
    model = overspill.offload(Chain(), **tight, offload_activations=True)
    for _ in range(4):
        model(rows(model))
    assert sum(offloaded_bytes(model).values()) == 5 * rows(model).nbytes


def test_changing_an_offloaded_input_is_an_error_as_in_pytorch(tight):
    for model in pair(Chain(), tight | {"offload_activations": True}):
        loss = model(rows(model), spoil=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_activations_stay_without_checkpointing_or_when_memory_is_ample(tight):
    unchecked = overspill.offload(llama().train(), **tight, offload_activations=True)
    ample = overspill.offload(checkpointed_llama(), device=tight["device"])
    for model in (unchecked, ample):
        train(model, loss=long_loss, steps=range(2))
        assert not any(offloaded_bytes(model).values())


def test_an_unknown_choice_is_refused():
    with pytest.raises(overspill.Error, match="offload_activations is 'yes'"):
        overspill.offload(Chain(), offload_activations="yes")


def test_room_that_only_one_long_batch_needed_goes_back_to_the_state(tight):
    model = overspill.offload(Chain(), **tight | {"ram": "2MiB"}, offload_activations=True)
    optimizer = overspill.AdamW(model.parameters())
    on_disk = []
    for counts in ([2048] * 3, [128] * 64):
        train(model, optimizer, lambda model, count: model(rows(model, count // 100)), counts)
        on_disk.append(overspill.report(model).placement_bytes["optimizer"]["disk"])
    assert on_disk[0] > 0
    assert on_disk[1] == 0
    assert sum(offloaded_bytes(model).values()) == 5 * rows(model, 128).nbytes


@pytest.mark.parametrize("is_told", [False, True])
def test_expected_activations_displace_frozen_weights_and_never_reach_the_disk(
    is_told, device, tmp_path
):
    config = llama().config
    config.num_hidden_layers = 24
    type(llama())(config).save_pretrained(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    budgets = {"ram": size * 3 // 4, "gpu": size // 4, "device": device}
    model = overspill.load(tmp_path, **budgets, offload_activations=True).requires_grad_(False)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    tokens = torch.randint(VOCABULARY, (2, 32), generator=seeded(0)).to(device)
    if is_told:
        expect_offloaded(model, [tokens.numel() * config.hidden_size * 4] * 24)
    model(input_ids=tokens, labels=tokens).loss.backward()
    assert (overspill.report(model).moved_bytes["disk_written"] == 0) == is_told


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_a_layer_leases_its_weights_together(device, reentrant):
    model = overspill.offload(llama(layers=2), device=device).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    layer, seen = model.model.layers[0].mlp.up_proj, []
    with layer.register_forward_hook(lambda module, *_: seen.append(type(module.weight).__name__)):
        language_loss(model, 0).backward()
    assert seen == ["LeasedParameter"] * 2

    twin = copy.deepcopy(model)
    model.zero_grad()
    for each in model, twin:
        language_loss(each, 0).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.clone(), theirs.grad)


@pytest.mark.parametrize("room", [2**16, 2**30], ids=["sliced", "whole"])
def test_selective_checkpointing(device, monkeypatch, room):
    monkeypatch.setattr("overspill._models.offload.activation_room", lambda *_: room)
    models = pair(llama(layers=2), {"device": device, "offload_activations": True})
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    for model in models:
        model.train().gradient_checkpointing_enable(
            {"use_reentrant": False, "context_fn": contexts}
        )
        long_loss(model, 0).backward()
    torch.testing.assert_close(*([p.grad.clone() for p in each.parameters()] for each in models))
