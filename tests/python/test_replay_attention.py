"""With the engine's own attention, a layer is one graph, which adds to the cache itself."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from overspill._decoding.replay import attention, layer, recording
from overspill._decoding.replay.program import Kind
from overspill._runtime.tracker import tracker_of
from replay_support import (
    CACHE,
    PROMPT,
    assert_replayed,
    assert_same_bits,
    generate,
    imitate_graphs,
    logits,
    twins,
)


@pytest.fixture
def own(device, monkeypatch):
    """Attention is the engine's, as in a split pass. It lists how many calls each program has."""
    if device == "cpu":
        imitate_graphs(monkeypatch)
    monkeypatch.setattr(attention, "is_own", lambda *_: True)
    calls, repeats = [], recording.repeats

    def check(program, *rest):
        assert repeats(program, *rest)
        calls.append(sum(step.kind is Kind.BREAK for step in program.steps))
        return True

    monkeypatch.setattr(recording, "repeats", check)
    return calls


def through_python(work):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layer.ReplayedLayer, "_replay", lambda *_: layer._NOT_REPLAYED)
        patch.setattr(layer, "_has_cache", lambda *_: False)
        return work()


@pytest.mark.parametrize(
    ("dtype", "sequences", "heads", "key_heads", "tokens", "width"),
    [
        (torch.float32, 1, 4, 4, 1, 8),
        (torch.float32, 2, 6, 2, 1100, 80),
        (torch.bfloat16, 16, 32, 4, 97, 128),
        (torch.float16, 3, 2, 1, 32, 256),
    ],
)
def test_the_kernel_is_as_close_as_rounding(
    device, dtype, sequences, heads, key_heads, tokens, width
):
    handle = tracker_of(twins(device)[0].lm_head.weight).runtime.handle
    query = 3 * torch.randn(sequences, 1, heads, width).to(device, dtype).transpose(1, 2)
    key, value = torch.randn(2, sequences, key_heads, tokens + 3, width).to(device, dtype)[
        ..., 3:, :
    ]
    some = torch.rand(sequences, 1, 1, tokens, device=device) < 0.5
    some[0, ..., :70], some[1:, ..., -1] = False, True
    for mask in None, some:
        with torch.no_grad():
            assert attention.can_attend(query, key, value, mask, {})
            actual, _ = attention.own_attention_forward(
                None, query, key, value, mask, handle=handle
            )
        wide = [each.double() for each in (query, key, value)]
        expected = functional.scaled_dot_product_attention(*wide, mask, enable_gqa=True)
        torch.testing.assert_close(actual, expected.transpose(1, 2).to(dtype))


def test_a_layer_is_one_graph_however_long_the_text_grows(device, own):
    model, plain = twins(device, "qwen3", torch.float32)
    replayed = logits(model, PROMPT[:, :1], tokens=140)
    assert_replayed(model)
    assert own == [2, 2]  # Filling the table, and launching the graph.
    assert torch.equal(replayed, through_python(lambda: logits(model, PROMPT[:, :1], tokens=140)))
    torch.testing.assert_close(
        replayed, logits(plain, PROMPT[:, :1], tokens=140), rtol=0, atol=1e-4
    )
    assert torch.equal(replayed[:3], logits(model, PROMPT[:, :1], tokens=3))  # From an empty cache.
    assert own == [2, 2]


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_mask": (torch.arange(20) >= torch.arange(3)[:, None]).long()},
        {"num_beams": 2},
        {"cache_implementation": "static", "disable_compile": True},
    ],
)
def test_replay_changes_no_bit(device, own, settings):
    model, prompt = twins(device)[0], torch.randint(3, 200, (3, 20))
    settings = {k: v.to(device) if torch.is_tensor(v) else v for k, v in settings.items()}
    replayed = logits(model, prompt, **settings)
    assert_replayed(model)
    assert (own == [2, 2]) != ("cache_implementation" in settings)
    assert torch.equal(replayed, through_python(lambda: logits(model, prompt, **settings)))


def test_a_cache_can_be_cropped_copied_and_shared(device, own):
    model = twins(device)[0]

    @torch.no_grad()
    def work():
        def step(cache, token):
            found.append(model(torch.tensor([[token]], device=device), **{CACHE: cache}).logits)
            found.extend((cache.layers[1].keys, cache.layers[1].values))

        found, cache = [], hf.DynamicCache(config=model.config)
        generate(model, cache=cache)
        step(cache, 5)
        fork = copy.copy(cache)
        fork.layers = list(map(copy.copy, cache.layers))
        for token in 6, 7:
            step(cache, token)
            step(fork, token + 10)
        cache.crop(-2)
        step(cache, 8)
        step(copy.deepcopy(cache), 9)
        step(cache, 10)
        return found

    torch.testing.assert_close(work(), through_python(work), rtol=0, atol=0)
    assert set(own) == {2}


def test_patched_attention_is_obeyed(device, own, monkeypatch):
    model, plain = twins(device)
    generate(model)
    stock = functional.scaled_dot_product_attention
    monkeypatch.setattr(
        nn.functional, "scaled_dot_product_attention", lambda *a, **k: -stock(*a, **k)
    )
    assert_same_bits(model, plain)
