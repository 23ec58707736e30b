"""The caches of a model's own passes are counted in its pool, and spill without any change."""

import copy
import functools
import gc
import io

import pytest
import torch
import transformers as hf

import overspill
from generate_support import HYBRID, lively, lively_hybrid
from overspill._models.cutting import ARCHITECTURES, HYBRIDS, can_be_packed
from overspill._models.kv.pieces import decoder_layers
from overspill._models.kv.spilled import SpilledLayer, SpilledWindowLayer
from overspill._models.language_classes import language_classes
from tests.long.tiny_configs import tiny_config

SETTINGS = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
CACHE = "cache" if "cache" in hf.generation.utils.ALL_CACHE_NAMES else "past_key_values"
WIDE = {"head_dim": 128, "num_hidden_layers": 4}  # 16 KiB a token.


def prompts(rows, count):
    return torch.randint(10, 90, (rows, count), generator=torch.Generator().manual_seed(count))


def reply(model, tokens, count=6, padding=0, **settings):
    mask = torch.ones_like(tokens, device=model.device)
    mask[0, :padding] = 0
    settings |= SETTINGS | {"attention_mask": mask, "max_new_tokens": count, "use_cache": True}
    return model.generate(tokens.to(model.device), pad_token_id=0, **settings)


def assert_same(found, expected):
    assert found.sequences.tolist() == expected.sequences.tolist()
    close = {"rtol": 1e-3, "atol": 1e-3 * float(expected.logits[0].std()), "check_device": False}
    torch.testing.assert_close(found.logits, expected.logits, **close)


def spilled(cache):
    return sum(isinstance(each, SpilledLayer | SpilledWindowLayer) for each in cache.layers)


@pytest.fixture
def small(device, tmp_path):
    """Gives a model and its offloaded copy, with room for about 1 MiB of cache."""

    def both(kind=hf.LlamaConfig, **settings):
        plain = lively(kind, **WIDE | settings).eval()
        budgets = {"gpu": "2MiB", "ram": "2MiB", "disk": tmp_path / "scratch"}
        return plain, overspill.offload(copy.deepcopy(plain), device=device, **budgets)

    return both


@pytest.mark.parametrize(
    ("kind", "config", "settings"),
    [
        (hf.LlamaConfig, {}, {"padding": 7}),
        (hf.LlamaConfig, {}, {"num_beams": 3}),
        (hf.MistralConfig, {"sliding_window": 110}, {"count": 30}),
        (hf.MistralConfig, {"sliding_window": 70}, {"num_beams": 2}),
        (hf.Lfm2Config, {"layer_types": HYBRID["layer_types"] * 2}, {}),
    ],
    ids=["padding", "beams", "window", "window and beams", "hybrid"],
)
def test_generate_with_a_cache_that_spills(small, kind, config, settings):
    plain, model = small(kind, **config)
    found = reply(model, prompts(3, 100), **settings)
    assert_same(found, reply(plain, prompts(3, 100), **settings))
    report = overspill.report(model)
    assert spilled(found[CACHE]) and report.placement_bytes["kv_cache"]["disk"] > 0
    assert all(report.peak_bytes[tier] <= report.budget_bytes[tier] for tier in ("gpu", "ram"))


@pytest.mark.parametrize("window", [None, 150])
def test_a_drafts_wrong_guesses_are_taken_back(small, window):
    plain, model = small(hf.MistralConfig, sliding_window=window)
    # In transformers 5.17, a draft with a window fails at its second guess, with any model.
    draft = lively(hf.MistralConfig, **WIDE, sliding_window=None).to(model.device).eval()
    draft.load_state_dict(plain.state_dict())
    draft.generation_config.assistant_confidence_threshold = 0.0  # Several guesses at a time.
    draft.lm_head.weight.data += 0.05 * torch.randn_like(draft.lm_head.weight)
    found = reply(model, prompts(1, 200), 20, assistant_model=draft)
    assert spilled(found[CACHE])
    assert found.sequences.tolist() == reply(plain, prompts(1, 200), 20).sequences.tolist()


def test_layers_spill_as_the_cache_grows_and_it_can_be_kept_copied_and_saved(small):
    plain, model = small(head_dim=16, num_key_value_heads=2, num_hidden_layers=8)
    expected, found = (reply(each, prompts(4, 20)) for each in (plain, model))
    assert not spilled(found[CACHE])
    tier = "gpu" if model.device.type == "cuda" else "ram"
    assert overspill.report(model).placement_bytes["kv_cache"][tier] == 4 * 25 * 2048
    while not spilled(found[CACHE]) and expected.sequences.shape[1] < 300:
        longer = torch.cat([expected.sequences, prompts(4, 30)], 1)
        expected = reply(plain, longer, 2)
        assert_same(found := reply(model, longer, 2, **{CACHE: found[CACHE]}), expected)
    cache = found[CACHE]
    assert 0 < spilled(cache) < 8
    for own, stock in zip(copy.deepcopy(cache).layers, expected[CACHE].layers, strict=True):
        torch.testing.assert_close(own.values.cpu(), stock.values, rtol=1e-3, atol=1e-3)

    torch.save(cache, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not spilled(saved)
    for count, each in enumerate([copy.deepcopy(cache), saved, cache], 3):
        longest = torch.cat([expected.sequences, prompts(4, count)], 1)
        assert_same(reply(model, longest, 2, **{CACHE: each}), reply(plain, longest, 2))


def test_a_spilled_cache_takes_gradients_and_outlives_its_model(small):
    plain, model = small()
    caches = [hf.DynamicCache(), hf.DynamicCache()]
    for each, cache in zip((plain, model), caches, strict=True):
        with torch.no_grad():
            each(prompts(2, 90).to(each.device), **{CACHE: cache})
    kept = copy.deepcopy(caches[1])
    assert spilled(kept)
    for each, cache in zip((plain, model), caches, strict=True):
        each(prompts(2, 3).to(each.device), **{CACHE: cache}).logits.square().mean().backward()
    gradients = [each.model.layers[3].self_attn.k_proj.weight.grad.cpu() for each in (plain, model)]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-4)
    del model, each
    gc.collect()
    expected = caches[0].layers[3].keys[:, :, :90]
    torch.testing.assert_close(kept.layers[3].keys.cpu(), expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_a_spilled_cache_can_be_changed_in_place(small):
    logits = []
    for each in small():
        each(prompts(2, 100).to(each.device), **{CACHE: (cache := hf.DynamicCache())})
        before = spilled(cache)
        for layer in cache.layers:
            layer.values[:, :, :50] = 0
        logits.append(each(prompts(2, 5).to(each.device), **{CACHE: cache}).logits.cpu())
    torch.testing.assert_close(*logits, rtol=1e-3, atol=2e-3)
    assert before and spilled(cache)


def test_a_cache_that_fits_takes_its_room_from_the_weights(device, tmp_path):
    plain = lively(**WIDE, hidden_size=256, intermediate_size=1024).eval()
    plain.save_pretrained(tmp_path / "model")
    model = overspill.load(tmp_path / "model", device=device, gpu="16MiB", ram="16MiB")
    tier = "gpu" if device == "cuda" else "ram"
    before = overspill.report(model).placement_bytes["weights"][tier]
    assert_same(found := reply(model, prompts(1, 200)), reply(plain, prompts(1, 200)))
    report = overspill.report(model)
    assert not spilled(found[CACHE]) and report.placement_bytes["kv_cache"][tier] == 205 * 2**14
    assert report.placement_bytes["weights"][tier] < before - 2**21
    assert report.peak_bytes[tier] <= report.budget_bytes[tier]


def cut_small(monkeypatch):
    monkeypatch.setattr("overspill._models.kv.passes.piece_tokens", lambda *_: 16)
    monkeypatch.setattr("overspill._models.kv.passes._LEAST_CUT_TOKENS", 0)
    monkeypatch.setattr("overspill._models.kv.passes.idle_hooks", lambda _: [])


def lengths_in_the_first_layer(model):
    seen, part = [], next(decoder_layers(model)[0][0].children())

    def note(_module, _args, result):
        seen.append((result[0] if isinstance(result, tuple) else result).shape[1])

    part.register_forward_hook(note)
    return seen


@pytest.mark.parametrize("model_type", sorted(ARCHITECTURES))
def test_a_long_prompt_of_each_listed_architecture(model_type, monkeypatch):
    cut_small(monkeypatch)
    config = tiny_config(model_type)
    if getattr(config.get_text_config(), "sliding_window", None):
        config.get_text_config().sliding_window = 20
    plain = language_classes(config)[0](config).eval()
    if can_be_packed(plain):
        model = overspill.offload(copy.deepcopy(plain), device="cpu")
        seen = lengths_in_the_first_layer(model)
        assert_same(reply(model, prompts(1, 50), 2), reply(plain, prompts(1, 50), 2))
        assert seen == [16, 16, 16, 2, 1]


@pytest.mark.parametrize("model_type", sorted(HYBRIDS))
def test_a_long_padded_prompt_of_each_listed_hybrid(model_type, device, monkeypatch):
    cut_small(monkeypatch)
    plain = lively_hybrid(model_type)
    model = overspill.offload(copy.deepcopy(plain), device=device)
    seen = lengths_in_the_first_layer(model)
    settings = {"count": 2, "padding": 19}
    found = reply(model, prompts(2, 49), **settings)
    assert_same(found, reply(plain, prompts(2, 49), **settings))
    assert seen == [16, 16, 16, 1, 1]


def kv_bytes(model):
    return sum(overspill.report(model).placement_bytes["kv_cache"].values())


def test_a_static_cache_and_a_recurrent_state_are_counted(small):
    plain, model = small(num_hidden_layers=1)
    settings = {"cache_implementation": "static", "disable_compile": True}
    assert_same(found := reply(model, prompts(2, 20), **settings), reply(plain, prompts(2, 20)))
    assert kv_bytes(model) == 2 * found[CACHE].layers[0].keys.nbytes
    plain, model = small(hf.MambaConfig, num_hidden_layers=1, state_size=16, conv_kernel=4)
    assert_same(reply(model, prompts(2, 5)), reply(plain, prompts(2, 5)))
    assert kv_bytes(model) == 2 * plain.config.intermediate_size * (16 + 4) * 4


@pytest.mark.parametrize("beams", [1, 2])
def test_the_cache_of_a_model_with_an_encoder_is_counted_and_spills(beams, device, tmp_path):
    sizes = {"vocab_size": 99, "d_model": 32, "d_ff": 32, "d_kv": 512, "num_heads": 4}
    config = hf.T5Config(**sizes, num_layers=2, decoder_start_token_id=0)
    plain = hf.T5ForConditionalGeneration(config).eval()
    budgets = {"gpu": "3MiB", "ram": "3MiB", "disk": tmp_path}
    model = overspill.offload(copy.deepcopy(plain), device=device, **budgets)
    found = reply(model, prompts(2, 5), 30, num_beams=beams)
    assert_same(found, reply(plain, prompts(2, 5), 30, num_beams=beams))
    assert spilled(found[CACHE].self_attention_cache)
    assert kv_bytes(model) >= 2 * (5 * beams + 30) * 2 * 2**14


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_padded_prompt_is_cut_in_pieces_while_its_cache_spills(small, attention, monkeypatch):
    cut_small(monkeypatch)
    plain, model = small(hf.MistralConfig, sliding_window=60, attn_implementation=attention)
    seen = []
    model.model.layers[2].mlp.act_fn.register_forward_hook(lambda *c: seen.append(c[2].shape[1]))
    found = reply(model, prompts(3, 100), 2, padding=21)
    assert_same(found, reply(plain, prompts(3, 100), 2, padding=21))
    assert seen == [16] * 6 + [4, 1] and spilled(found[CACHE])


@pytest.mark.parametrize("patch", ["an object", "a class", "causality"])
def test_a_patch_that_looks_at_the_whole_prompt_is_given_it_whole(small, patch, monkeypatch):
    cut_small(monkeypatch)
    plain, model = small()
    kind = type(plain.model.layers[0].mlp)
    stock = kind.forward

    @functools.wraps(stock)
    def centered(self, hidden):
        return stock(self, hidden - hidden.mean(1, keepdim=True))

    if patch == "a class":
        monkeypatch.setattr(kind, "forward", centered)
    for layer in (*plain.model.layers, *model.model.layers):
        if patch == "an object":
            layer.mlp.forward = functools.partial(centered, layer.mlp)
        layer.self_attn.is_causal = patch != "causality"
    assert_same(reply(model, prompts(1, 50), 2), reply(plain, prompts(1, 50), 2))
