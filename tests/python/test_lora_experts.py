"""LoRA on experts and on packed weights, against PEFT on the plain model of floats."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

import overspill
from gguf_support import tiny_config, tiny_gguf
from overspill._decoding import expert_groups
from overspill._models.recomputing import recompute_activations
from support import assert_identical_weights, peak_of

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
TOKENS = torch.arange(3, 243, 3).view(2, -1)
MANY = {"num_local_experts": 16, "intermediate_size": 256}
pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type")


def adapt(model, rank=4, stacks=STACKS, **settings):
    torch.manual_seed(1)
    settings = {"target_modules": ["q_proj"], "target_parameters": stacks} | settings
    config = peft.LoraConfig(r=rank, lora_alpha=3, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


@pytest.fixture
def pair(tmp_path, device):
    """The offloaded model and its twin. `room` is the budget where it computes."""

    def pair(architecture, room=None, packed=True, dtype=torch.float32, **settings):
        tiny = tiny_gguf(architecture, **settings)
        budgets = {"gpu": room, "ram": "4MiB"} if device == "cuda" and room else {"ram": room}
        if packed:
            path = tiny.write(tmp_path / "model.gguf")
        else:
            tiny.model.save_pretrained(path := tmp_path / "floats")
        model = overspill.load(path, device=device, dtype=dtype, disk=tmp_path / "disk", **budgets)
        return model, tiny.model.to(device)

    return pair


def assert_close(actual, expected, share=1e-3):
    atol = share * expected.float().square().mean().sqrt().item()
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=atol)


def gradients(model, tokens=TOKENS):
    model.train()(tokens := tokens.to(model.device), labels=tokens).loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def assert_same_gradients(model, plain, tokens=TOKENS):
    actual, expected = gradients(model, tokens), gradients(plain, tokens)
    assert actual.keys() == expected.keys()
    assert any("experts.lora_A" in name for name in expected)
    for name, gradient in expected.items():
        assert gradient.any()
        assert_close(actual[name], gradient)


@pytest.mark.parametrize(
    ("architecture", "room", "settings", "adapter"),
    [
        ("gpt-oss", "4MiB", MANY, {}),
        ("gpt-oss", None, {"packed": False}, {"rank": 8}),
        ("granitemoe", "5MiB", {"encodings": ["Q8_0"] * 7 + ["F32"]}, {"stacks": STACKS[1:]}),
        ("granitemoe", "12MiB", {"packed": False}, {"rank": 64}),
        ("qwen3moe", None, {}, {"target_modules": "all-linear", "stacks": None}),
    ],
)
def test_gradients_are_those_of_the_plain_model(pair, architecture, room, settings, adapter):
    model, plain = (adapt(each, **adapter) for each in pair(architecture, room, **settings))
    if room:
        recompute_activations(model.get_base_model())
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("piece", [1, 3 << 19])
def test_a_stack_in_many_pieces_with_idle_experts(pair, monkeypatch, device, piece):
    monkeypatch.setitem(expert_groups.STACK_PIECE_BYTES, device, piece)
    model, plain = map(adapt, pair("gpt-oss", num_hidden_layers=1, **MANY))
    assert_same_gradients(model, plain, TOKENS[:1, :7])


@pytest.mark.parametrize("adapts_first", [False, True])
def test_a_model_from_offload_with_widths_that_no_grouped_kernel_takes(device, adapts_first):
    config = tiny_config("granitemoe", hidden_size=36, intermediate_size=20, head_dim=10)
    base = hf.AutoModelForCausalLM.from_config(config).to(device)
    plain = adapt(copy.deepcopy(base))
    if adapts_first:
        model = overspill.offload(adapt(base), device=device)
    else:
        model = adapt(overspill.offload(base, device=device))
    with torch.profiler.profile() as profile:
        model(TOKENS.to(device))
    assert "aten::baddbmm" not in {event.name for event in profile.events()}
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("packed", [False, True])
def test_nothing_as_large_as_a_stack_is_made_or_kept(pair, device, packed):
    if device == "cuda":
        pytest.skip("a GPU's pieces are larger than this model")
    model = adapt(pair("gpt-oss", packed=packed, num_local_experts=32, num_hidden_layers=1)[0])
    gradients(model)
    with torch.profiler.profile(profile_memory=True) as profile:
        gradients(model)
    made = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < made <= 32 * 256 * 512 * 4 / 3

    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda _: None):
        model(TOKENS[:1, :4])
    assert 0 < max(kept) < 256 * 1024 + 1
    assert overspill.report(model).to_dict()["moved_bytes"]["disk_written"] == 0


@pytest.mark.parametrize("room", ["auto", "12MiB"])
def test_llama_4s_experts_get_no_full_size_update(tmp_path, device, room):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_local_experts": 16, "head_dim": 32}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.Llama4TextConfig(vocab_size=256, intermediate_size_mlp=128, **sizes)
    torch.manual_seed(0)
    (plain := hf.Llama4ForCausalLM(config)).save_pretrained(tmp_path)
    model = overspill.load(tmp_path, device=device, **{"gpu" if device == "cuda" else "ram": room})
    model, plain, tokens = adapt(model), adapt(plain.to(device)), TOKENS[:1, :8]
    assert_same_gradients(model, plain, tokens)
    assert_close(*(logits_of_generating(each, tokens) for each in (model, plain)))

    def largest_made(model):
        with torch.profiler.profile(profile_memory=True) as profile:
            gradients(model, tokens)
        return max(event.self_cpu_memory_usage for event in profile.events())

    if device == "cpu":
        assert 0 < 4 * largest_made(model) <= 16 * 128 * 256 * 4 <= largest_made(plain)


def test_in_16_bits_it_is_as_near_to_fp32_as_peft_is(pair):
    model, plain = pair("granitemoe", dtype=torch.bfloat16, num_local_experts=2)
    rounded = copy.deepcopy(plain).bfloat16()
    ours, theirs, exact = (gradients(adapt(each)) for each in (model, rounded, plain))
    errors = [
        sum((each[n] - exact[n]).norm() / exact[n].norm() for n in exact) for each in (ours, theirs)
    ]
    assert errors[0] < 1.5 * errors[1]


def logits_of_generating(model, tokens):
    settings = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.eval().generate(tokens.to(model.device), **settings).logits)


@pytest.mark.parametrize(
    ("architecture", "room", "packed"),
    [
        ("gpt-oss", None, True),
        ("gpt-oss", "4MiB", True),
        ("granitemoe", None, False),
        ("granitemoe", "10MiB", False),
    ],
)
@torch.no_grad()
def test_it_generates_alike_and_is_replayed(pair, architecture, room, packed):
    model, plain = map(adapt, pair(architecture, room, packed, **MANY))
    for tokens in TOKENS[:1], TOKENS.repeat(2, 1):
        assert_close(logits_of_generating(model, tokens), logits_of_generating(plain, tokens))
    if room is None:
        assert overspill.report(model).replayed == ["model.layers.0", "model.layers.1"]


def test_an_adapter_that_is_cast_outside_its_block_is_replayed(tmp_path):
    sizes = {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 64}
    base = hf.AutoModelForCausalLM.from_config(tiny_config("qwen3moe", **sizes)).bfloat16()
    plain = adapt(copy.deepcopy(base), 32)
    model = adapt(overspill.offload(base, device="cpu", ram="1200KiB", disk=tmp_path), 32)
    assert_close(*(logits_of_generating(each, TOKENS[:1, :9]) for each in (model, plain)), 0.1)
    assert overspill.report(model).replayed == ["model.layers.0", "model.layers.1"]


@torch.no_grad()
def test_a_token_reads_only_its_experts(pair, tmp_path):
    model = adapt(pair("granitemoe", "5MiB", num_local_experts=64, intermediate_size=256)[0], 1)
    model(TOKENS[:1, :1].to(model.device))
    before = overspill.report(model).to_dict()["moved_bytes"]["disk_read"]
    model(TOKENS[:1, 1:2].to(model.device))
    read = overspill.report(model).to_dict()["moved_bytes"]["disk_read"] - before
    assert 0 < read < (tmp_path / "model.gguf").stat().st_size / 12


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


@torch.no_grad()
def test_adapters_can_be_switched_and_summed_and_hooks_still_run(pair):
    def variants(model):
        tokens = TOKENS[:1].to(model.device)
        model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
        yield logits_of_generating(model, tokens)
        with model.disable_adapter():
            yield logits_of_generating(model, tokens)
        for names in ["other"], ["default", "other"]:
            model.base_model.set_adapter(names)
            yield logits_of_generating(model, tokens)
        with Watching():
            yield model(tokens).logits
        experts = model.get_base_model().model.layers[0].mlp.experts.get_base_layer()
        experts.register_forward_hook(lambda _, __, result: 2 * result)
        yield logits_of_generating(model, tokens)

    models = pair("gpt-oss", num_hidden_layers=1, intermediate_size=256)
    actual, expected = (list(variants(adapt(each))) for each in models)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


def test_saving_copies_no_more_than_a_shard_of_the_experts(tmp_path):
    config = tiny_config("qwen3moe", hidden_size=64, num_hidden_layers=8, moe_intermediate_size=64)
    (plain := hf.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path / "first")
    model = overspill.load(tmp_path / "first", device="cpu")
    stack = plain.model.layers[0].mlp.experts.gate_up_proj
    peak = peak_of(lambda: model.save_pretrained(tmp_path / "again", max_shard_size=stack.nbytes))
    assert peak < 3 * stack.nbytes
    assert_identical_weights(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "again"), plain)


def test_a_checkpoint_does_not_recompute_the_experts_last_product(pair, monkeypatch):
    model, plain = map(adapt, pair("gpt-oss", num_hidden_layers=1))
    recompute_activations(model.get_base_model())
    products, stock = [], expert_groups._encoded_product
    monkeypatch.setattr(
        expert_groups, "_encoded_product", lambda *args: products.append(args[-1]) or stock(*args)
    )
    assert_same_gradients(model, plain)
    assert products == [False] * 3 + [True] * 2
