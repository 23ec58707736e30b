"""A replayed layer gives the bits that its own code would, and stops when that might not hold."""

import copy
import functools
import gc
import re
import sys
import threading
import weakref

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama

import overspill
from conftest import needs_gpu
from gguf_support import tiny_gguf
from overspill._decoding.replay.assumptions import LayerState
from overspill._decoding.replay.recorder import Recorder
from overspill._torch import opaque
from replay_support import (
    LAYERS,
    PROMPT,
    assert_replayed,
    assert_same_bits,
    generate,
    imitate_graphs,
    logits,
    reasons,
    twins,
    without_replay,
)
from support import DoubledProducts


@pytest.fixture(params=["cpu", "imitated graphs", pytest.param("cuda", marks=needs_gpu)])
def backend(request, monkeypatch):
    """A device. The second runs the GPU's form of a program on the CPU."""
    if request.param == "imitated graphs":
        imitate_graphs(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def replaying(device):
    model, plain = twins(device)
    assert_same_bits(model, plain, tokens=4)
    assert_replayed(model)
    return model, plain


@pytest.mark.parametrize(
    ("architecture", "dtype", "attention"),
    [
        ("llama", torch.float32, "sdpa"),
        ("qwen3", torch.float16, "eager"),
        ("qwen3moe", torch.bfloat16, "sdpa"),
        ("gpt-oss", torch.bfloat16, "eager"),
    ],
)
def test_floats_give_plain_pytorchs_bits(backend, architecture, dtype, attention):
    model, plain = twins(backend, architecture, dtype, attention)
    assert_same_bits(model, plain)
    assert_replayed(model)


@pytest.mark.parametrize(
    ("architecture", "room", "settings"),
    [
        ("qwen3", None, {"attention_bias": True}),
        ("granitemoe", None, {}),
        ("gpt-oss", None, {}),
        ("gpt-oss", "4MiB", {"num_local_experts": 32, "intermediate_size": 256}),
    ],
)
def test_quantized_models_keep_their_bits(backend, tmp_path, architecture, room, settings):
    path = tiny_gguf(architecture, **settings).write(tmp_path / "model.gguf")
    budget = {"gpu" if backend == "cuda" else "ram": room}
    model = overspill.load(path, device=backend, dtype=torch.bfloat16, disk=tmp_path, **budget)
    replayed = logits(model)
    assert_replayed(model)
    with without_replay():
        assert torch.equal(replayed, logits(model))


def test_a_choice_past_the_last_expert_adds_nothing(tmp_path):
    path = tiny_gguf("granitemoe").write(tmp_path / "model.gguf")
    model = overspill.load(path, device="cpu")
    experts = first(model).block_sparse_moe.experts
    operands = torch.randn(2, 256), torch.tensor([[3, 4], [9, 0]]), torch.rand(2, 2)
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        looped = experts(*operands)
        patch.setattr(opaque.listening, "listener", lambda function, given, _: function(*given))
        assert torch.equal(experts(*operands), looped)
        with pytest.raises(overspill.Error, match="the router chose expert -1"):
            experts(operands[0], operands[1] - 1, operands[2])


def test_a_layers_own_code_no_longer_runs(replaying):
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code))
    try:
        generate(replaying[0], PROMPT[:, :1], tokens=2)
    finally:
        sys.setprofile(None)
    assert modeling_llama.LlamaRMSNorm.forward.__code__ in called  # The model's last norm.
    assert modeling_llama.LlamaMLP.forward.__code__ not in called


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True},
        {"num_beams": 3},
        {"cache_implementation": "static", "disable_compile": True},
        {"prompt_lookup_num_tokens": 3},
    ],
)
def test_ways_of_generating(backend, settings):
    model, plain = twins(backend)
    assert_same_bits(model, plain, **settings)
    assert_replayed(model)


def test_padded_batches_of_changing_size_in_either_mode(backend):
    model, plain = twins(backend)
    for rows, mode in (16, torch.no_grad), (3, torch.inference_mode), (16, torch.inference_mode):
        prompt = torch.randint(3, 200, (rows, 7))
        mask = (torch.arange(7) >= torch.arange(rows)[:, None] % 3).long().to(backend)
        with mode():
            assert_same_bits(model, plain, prompt, tokens=10, attention_mask=mask)
        assert_replayed(model)


def test_autocast(replaying):
    with torch.autocast(replaying[0].device.type, torch.float16):
        assert_same_bits(*replaying, tokens=8)
    assert_replayed(replaying[0])


def test_a_write_inside_one_autocast_block_is_refused(backend):
    model, _ = twins(backend, dtype=torch.float32)
    with torch.autocast(backend, torch.float16):
        generate(model, PROMPT[:, :1], tokens=8)
    assert_replayed(model)
    with torch.autocast(backend, torch.float16), pytest.raises(overspill.Error, match="up_proj"):
        generate(model, PROMPT[:, :1], tokens=8)
        model.model.layers[1].mlp.up_proj.weight.data.mul_(2)
        generate(model, PROMPT[:, :1], tokens=8)


def test_what_escapes_is_not_overwritten(backend):
    class Keeping(hf.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            vars(self).setdefault("given", []).extend((keys, values))
            return super().update(keys, values, *args, **kwargs)

    def kept(model):
        cache = Keeping()
        states = generate(model, cache=cache, output_hidden_states=True).hidden_states
        return cache.given, states

    model, plain = twins(backend)
    torch.testing.assert_close(kept(model), kept(plain), rtol=0, atol=0)
    assert_replayed(model)


def test_collecting_attentions_stops_it_only_meanwhile(device):
    model, plain = twins(device, attention="eager")
    for _ in range(2):
        found = [generate(each, output_attentions=True).attentions for each in (model, plain)]
        torch.testing.assert_close(*found, rtol=0, atol=0)
        assert reasons(model) == dict.fromkeys(LAYERS, "its attentions are wanted")
        assert_same_bits(model, plain)
        assert_replayed(model)


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def doubled_attention(module, *args, **kwargs):
    return 2 * hf.integrations.sdpa_attention.sdpa_attention_forward(module, *args, **kwargs)[
        0
    ], None


def first(model):
    return model.model.layers[0]


CHANGES_TO_A_MODEL = {
    "attribute": lambda m: setattr(first(m).self_attn, "scaling", 0.9),
    "config": lambda m: setattr(m.config, "_attn_implementation", "eager"),
    "module": lambda m: setattr(first(m).mlp, "act_fn", nn.ReLU()),
    "class of a module": lambda m: setattr(first(m).mlp.act_fn, "__class__", nn.Tanh),
    "values": lambda m: first(m).mlp.up_proj.weight.data.mul_(2),
    "assigned data": lambda m: setattr(
        weight := first(m).mlp.up_proj.weight, "data", weight.data * 2
    ),
    "parameter": lambda m: setattr(
        norm := first(m).input_layernorm, "weight", nn.Parameter(norm.weight.data * 2)
    ),
    "hook": lambda m: first(m).mlp.register_forward_hook(lambda *call: 2 * call[2]),
    "forward": lambda m: setattr(first(m).mlp, "forward", doubled(first(m).mlp.forward)),
}


@pytest.mark.parametrize("change", CHANGES_TO_A_MODEL)
def test_a_change_to_the_model_is_obeyed(replaying, change):
    before = logits(replaying[1])
    for each in replaying:
        CHANGES_TO_A_MODEL[change](each)
    assert not torch.equal(before, logits(replaying[1]))
    assert_same_bits(*replaying)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama, "rotate_half"),
        (modeling_llama.LlamaMLP, "forward"),
        (functional, "silu"),
        (functional, "linear"),
        (torch, "rsqrt"),
        (torch.Tensor, "pow"),
    ],
)
def test_a_patch_is_obeyed_until_it_is_removed(replaying, monkeypatch, owner, name):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, doubled(getattr(owner, name)))
        assert_same_bits(*replaying)
        assert list(reasons(replaying[0])) == LAYERS
    assert_same_bits(*replaying, tokens=12)
    assert_replayed(replaying[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.names.append("b"),
        lambda m: m.names.__setitem__(0, "b"),
        lambda m: m.flags.add(2),
        lambda m: m.table["inner"].update(scale=3.0),
        lambda m: setattr(m.options, "depth", 2),
        lambda m: setattr(m.options, "__dict__", {"depth": 2}),
        lambda m: setattr(m, "extra", None),
        lambda m: delattr(m, "flags"),
    ],
)
def test_a_change_inside_an_attribute_is_noticed(change):
    class Options:
        pass

    module = nn.Identity()
    module.names, module.flags, module.table = ["a"], {1}, {"inner": {"scale": 2.0}}
    module.options = Options()
    module.options.depth = 1
    pattern = LayerState(module).pattern
    for _ in range(2):
        assert pattern.still_matches(module)
        module.table["inner"]["scale"] = float("2")  # Another object, of the same value.
    assert pattern.still_matches(module)
    change(module)
    assert not pattern.still_matches(module)


def test_code_that_is_swapped_inside_a_function_is_obeyed(replaying, monkeypatch):
    monkeypatch.setattr(modeling_llama.rotate_half, "__code__", (lambda x: x).__code__)
    assert_same_bits(*replaying)


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_is_registered_later_is_obeyed(replaying):
    key = replaying[0].device.type.upper()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mean.dim", lambda x, dim, keepdim: x.sum(dim, keepdim) / 9, key)
        assert_same_bits(*replaying)


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_takes_the_place_of_another_is_obeyed(device):
    models = twins(device)
    for name in "i0", "mean.dim":
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl(name, lambda x, dim, keepdim: x.sum(dim, keepdim) / 9, device.upper())
            assert_same_bits(*models)


def test_the_keywords_of_a_partial_in_a_global_are_followed(device, monkeypatch):
    models = twins(device)
    monkeypatch.setattr(functional, "silu", functools.partial(functional.elu))
    for alpha in 2.0, 0.2:
        functional.silu.keywords["alpha"] = alpha
        assert_same_bits(*models)
        assert_replayed(models[0])


def test_a_partials_keywords_are_followed(device):
    models = twins(device)
    for slope in 0.1, 0.9:
        for activation in (first(each).mlp.act_fn for each in models):
            vars(activation).setdefault("forward", functools.partial(functional.leaky_relu))
            activation.forward.keywords["negative_slope"] = slope
        assert_same_bits(*models)
        assert_replayed(models[0])


def test_a_scripts_module_is_not_trusted_for_its_name(replaying, tmp_path):
    names = {"__name__": "trace", "__file__": str(tmp_path / "trace.py"), "calls": []}
    first(replaying[0]).mlp.forward = eval("lambda x: calls.append(None) or 2 * x", names)
    generate(replaying[0], tokens=12)
    assert len(names["calls"]) == 12


def test_global_hooks_modes_and_registered_attention_are_obeyed(replaying, monkeypatch):
    def halve(module, _, output):
        return output / 2 if isinstance(module, nn.Linear) else None

    with DoubledProducts():
        assert_same_bits(*replaying)
    with nn.modules.module.register_module_forward_hook(halve):
        assert_same_bits(*replaying)
    assert reasons(replaying[0]) == dict.fromkeys(LAYERS, "every module has a hook")
    assert_same_bits(*replaying)
    assert_replayed(replaying[0])
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "sdpa", doubled_attention)
    assert_same_bits(*replaying)


def test_a_hook_sees_every_call_and_the_report_names_it(replaying):
    model, calls = replaying[0], []
    first(model).mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    generate(model, tokens=5)
    assert len(calls) == 5
    text = str(overspill.report(model))
    assert "replayed   1 of 2 layers" in text
    assert (
        "model.layers.0 decodes through Python, which is slower, because its mlp has a hook" in text
    )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"experts_implementation": "eager"}, "Python a tensor's values|depends on values"),
        ({"router_jitter_noise": 0.1}, "is random"),
    ],
)
def test_stock_code_that_cannot_be_repeated_is_not(device, settings, reason):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 256}
    config = hf.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes, **settings)
    plain = hf.AutoModelForCausalLM.from_config(config).train()
    model = overspill.offload(copy.deepcopy(plain), device=device)
    assert_same_bits(model, plain.to(device))
    assert [bool(re.search(reason, why)) for why in reasons(model).values()] == [True, True]


def test_an_adapter_is_followed_through_training_and_switching(backend):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    models = []
    for base in twins(backend):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(base, copy.deepcopy(config)).eval())
    model, plain = models
    assert_same_bits(model, plain)
    assert_replayed(model)
    with model.disable_adapter(), plain.disable_adapter():
        assert_same_bits(model, plain)
    for each in models:
        tokens = PROMPT.to(backend)
        each(tokens, labels=tokens).loss.backward()
        torch.optim.SGD([p for p in each.parameters() if p.requires_grad], lr=0.5).step()
    assert_same_bits(model, plain, tokens=12)
    assert_replayed(model)
    for parameter in (p for each in models for p in each.parameters() if p.requires_grad):
        parameter.data = parameter.data * 2
    assert_same_bits(model, plain)


def test_it_waits_for_each_update_of_a_model_in_training(backend):
    model, _ = twins(backend)
    optimizer, tokens = overspill.AdamW(model.parameters(), lr=1e-2), PROMPT.to(backend)
    seen = [logits(model)]
    for _ in range(2):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(logits(model, PROMPT[:, :1]))
        assert_replayed(model)
        with without_replay():
            assert torch.equal(seen[-1], logits(model, PROMPT[:, :1]))
    assert not torch.equal(seen[1], seen[2])


def test_weights_that_another_model_displaces_are_not_read_where_they_were(device, tmp_path):
    tier = "gpu" if device == "cuda" else "ram"
    pool = overspill.Pool(**{tier: "4MiB"}, disk=tmp_path)
    plain = twins(device)[1]
    model = overspill.offload(copy.deepcopy(plain), pool=pool, device=device)
    assert_same_bits(model, plain)
    assert_replayed(model)
    optimizer, tokens = overspill.AdamW(model.parameters(), lr=0), PROMPT.to(device)
    other = overspill.offload(twins(device)[1], pool=pool, device=device)
    for each in other, model:
        each(tokens, labels=tokens).loss.backward()
    optimizer.step()
    assert_same_bits(model, plain)
    assert "its weights do not all fit where it computes" in reasons(model).values()


def test_a_matrix_that_its_product_fetches_is_named_as_not_fitting(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2}
    config = hf.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    model = overspill.load(tmp_path / "model", device="cpu", ram="12MiB", disk=tmp_path)
    logits(model)
    assert set(reasons(model).values()) == {"its weights do not all fit where it computes"}


def test_threads_share_a_model(backend):
    model, plain = twins(backend)
    prompts, found = [PROMPT, PROMPT + 1], {}

    def work(index):
        found[index] = model.generate(prompts[index].to(backend), max_new_tokens=12)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    for index, prompt in enumerate(prompts):
        assert torch.equal(found[index], plain.generate(prompt.to(backend), max_new_tokens=12))


def test_an_error_in_a_recording_leaves_nothing_behind(device):
    class Failing(hf.DynamicCache):
        def update(self, *args, **kwargs):
            if sys.getprofile():
                raise KeyboardInterrupt
            return super().update(*args, **kwargs)

    model, plain = twins(device)
    with pytest.raises(KeyboardInterrupt):
        generate(model, cache=Failing())
    assert (sys.getprofile(), gc.isenabled()) == (None, True)
    assert_same_bits(model, plain, tokens=8)
    assert_replayed(model)


@pytest.mark.parametrize("stage", ["__init__", "operator", "finish"])
def test_a_fault_in_the_recorder_only_refuses(monkeypatch, stage):
    monkeypatch.setattr(Recorder, stage, lambda *_: [][0])
    model, plain = twins("cpu")
    assert_same_bits(model, plain)
    assert ["IndexError" in why for why in reasons(model).values()] == [True, True]


def test_recordings_do_not_keep_a_model_alive(backend):
    model = twins(backend)[0]
    generate(model)
    assert_replayed(model)
    gc.collect()
    parts = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    gc.disable()
    try:
        del model
        assert not any(each() is not None for each in parts)
    finally:
        gc.enable()
