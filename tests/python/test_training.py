"""Training gives plain PyTorch's results, wherever the state lives."""

import copy

import pytest
import torch
import transformers

import overspill
from support import (
    MasterAdamW,
    adamw_for,
    assert_identical_weights,
    assert_same_weights,
    assert_trains_alike,
    language_loss,
    llama,
    pair,
    train,
    values_of,
)


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_clipped_steps_match_pytorch(tight, checkpointing, accumulate):
    model = llama()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    plain, offloaded = pair(model, tight)
    assert_trains_alike(plain, offloaded, accumulate=accumulate)

    placement = overspill.report(offloaded).placement_bytes
    assert all(placement[role]["disk"] > 0 for role in ("weights", "gradients", "optimizer"))
    assert offloaded.lm_head.weight is offloaded.model.embed_tokens.weight
    assert type(offloaded) is transformers.LlamaForCausalLM


def test_clipping_changes_the_result(tight):
    model = llama()
    clipped, unclipped = (overspill.offload(copy.deepcopy(model), **tight) for _ in range(2))
    assert (train(clipped)[:, 1] > 0.05).all()
    train(unclipped, clip=1e9)
    with pytest.raises(AssertionError):
        assert_same_weights(clipped, unclipped, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_match_fp32_masters(tight, dtype):
    plain, offloaded = pair(llama(dtype, layers=10), tight)
    start = values_of(plain)
    settings = {"lr": 1e-4, "eps": 1e-5}
    expected = train(plain, MasterAdamW(plain.parameters(), **settings), steps=range(10))
    actual = train(offloaded, overspill.AdamW(offloaded.parameters(), **settings), steps=range(10))
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-2)

    def change(model):
        return torch.cat(
            [(v.float() - start[k].float()).flatten() for k, v in values_of(model).items()]
        )

    assert (change(offloaded) - change(plain)).norm() < 0.1 * change(plain).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_too_small_for_16_bits_add_up_in_the_master(tight, dtype):
    plain, offloaded = pair(torch.nn.ParameterList([torch.ones(5000, dtype=dtype)]), tight)
    for model, kind in ((plain, MasterAdamW), (offloaded, overspill.AdamW)):
        optimizer = kind(model.parameters(), lr=1e-4)
        for _ in range(50):
            model[0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (plain[0] < 1).all()
    assert_identical_weights(offloaded, plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_placement_and_overlap_never_change_a_bit(tight, dtype, tmp_path, monkeypatch):
    model = llama(dtype)

    def trained(serial=False, **changes):
        offloaded = overspill.offload(copy.deepcopy(model), **tight | changes)
        optimizer = adamw_for(offloaded)
        if serial:
            optimizer.register_step_post_hook(lambda *_: overspill.report(offloaded) and None)
        train(offloaded, optimizer, accumulate=2, steps=range(3))
        return offloaded

    resident = trained(gpu="auto", ram="auto")
    assert overspill.report(resident).peak_bytes["disk"] == 0
    assert_identical_weights(trained(), resident)
    assert_identical_weights(trained(serial=True), resident)
    assert_identical_weights(trained(ram="64MiB"), resident)
    assert_identical_weights(trained(gpu="2MiB", ram="2MiB"), resident)
    assert_identical_weights(trained(disk=[tmp_path / "a", tmp_path / "b"]), resident)
    monkeypatch.setenv("OVERSPILL_IO", "buffered")
    monkeypatch.setenv("OVERSPILL_SIMD", "baseline")
    fallback = trained()
    assert_identical_weights(fallback, resident)
    features = overspill.report(fallback).features
    assert (features["io"], features["direct_io"], features["simd"]) == (
        "threads",
        "no",
        "baseline",
    )


@pytest.mark.hub
def test_ten_steps_of_a_pretrained_model_match_pytorch(device, tmp_path):
    name = "distilbert/distilgpt2"
    text = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest. "
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        text * 20, return_tensors="pt"
    ).input_ids

    def loss(model, step):
        batch = tokens[:, step // 100 :][:, :24].to(device)
        return model(input_ids=batch, labels=batch).loss

    plain = transformers.AutoModelForCausalLM.from_pretrained(name).to(device).train()
    offloaded = overspill.load(
        name, device=device, gpu="200MiB", ram="300MiB", disk=tmp_path
    ).train()
    expected, actual = (
        train(model, adamw_for(model, lr=5e-5, eps=1e-8), loss, range(10), clip=1.0)
        for model in (plain, offloaded)
    )
    assert (expected[:, 1] > 1.0).all()
    torch.testing.assert_close(actual[:, 0], expected[:, 0], atol=1e-4, rtol=1e-4)
    # PyTorch adds up the squares of a large tensor in fp32, and loses digits that we keep.
    torch.testing.assert_close(actual[:, 1], expected[:, 1], atol=0, rtol=2e-3)
    assert_same_weights(offloaded, plain, atol=2e-5)
    assert overspill.report(offloaded).placement_bytes["optimizer"]["disk"] > 2**29


def test_generating_between_steps(tight):
    def run(model):
        optimizer, prompt = adamw_for(model), torch.tensor([[1, 2, 3]], device=tight["device"])
        first = train(model, optimizer, steps=range(2))
        tokens = [
            model.generate(prompt, max_new_tokens=4, do_sample=False).tolist() for _ in range(3)
        ]
        return first, tokens, train(model, optimizer, steps=range(2, 4))

    assert_trains_alike(*pair(llama(), tight), run=run)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_training_goes_on_after_an_exception_in_a_layer(tight, error):
    def fail(*_):
        raise error

    def run(model):
        hook = model.model.layers[2].mlp.register_forward_hook(fail)
        with pytest.raises(error) as kept:
            language_loss(model, 0)
        hook.remove()
        history = train(model)
        assert kept.traceback
        return history

    assert_trains_alike(*pair(llama(), tight), run=run)
