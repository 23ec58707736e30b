"""A runner gives each sequence the logits that plain transformers gives it alone."""

import copy
import dataclasses

import pytest
import torch
import transformers as hf

import overspill
from benchmarks.common import random_gguf, shapes
from generate_support import FACTORS, HYBRID, lively, lively_hybrid, stretched
from overspill._models.batch.runner import Footprint, Runner, Step
from overspill._models.cutting import ARCHITECTURES, HYBRIDS, can_be_packed
from overspill._models.language_classes import language_classes
from overspill._native import Supply
from tests.long.tiny_configs import tiny_config


def text(count, seed=0):
    generator = torch.Generator().manual_seed(1000 * seed + count)
    return torch.randint(10, 90, (count,), generator=generator).tolist()


def plain_logits(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    settings = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    settings |= {"attention_mask": torch.ones_like(tokens), "use_cache": True}
    return torch.cat(model.generate(tokens, max_new_tokens=count, **settings).logits)


def run(runner, prompts, count):
    """The logits of greedy replies, by prompt. Each prompt joins one pass after the last."""
    sequences, rows = [], [[] for _ in prompts]
    while len(rows[-1]) < count:
        sequences += map(runner.open, prompts[len(sequences) : len(sequences) + 2])
        active = [i for i in range(len(sequences)) if len(rows[i]) < count]
        steps = [
            Step(sequences[i], [int(rows[i][-1].argmax())])
            if rows[i]
            else Step(sequences[i], prompts[i][sequences[i].length :])
            for i in active
        ]
        for index, logits in zip(active, runner.advance(steps).last, strict=True):
            rows[index].append(logits)
    for sequence in sequences:
        runner.close(sequence)
    return torch.stack([torch.stack(each) for each in rows])


def assert_right(runner, plain, prompts=None, count=4):
    prompts = prompts or [text(5), text(7), text(30), text(1)]
    expected = torch.stack([plain_logits(plain, prompt, count) for prompt in prompts])
    found = run(runner, prompts, count).to(expected.device)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * float(expected.std()) * 3)
    return found


def offloaded(plain, device="cpu", **budgets):
    return overspill.offload(copy.deepcopy(plain.eval()), device=device, **budgets)


def loaded(plain, folder, **budgets):
    plain.eval().save_pretrained(folder / "model")
    return overspill.load(folder / "model", **budgets)


def kv_bytes(model):
    return overspill.report(model).placement_bytes["kv_cache"]


@pytest.mark.parametrize("model_type", sorted(ARCHITECTURES))
def test_each_listed_architecture(model_type, monkeypatch):
    monkeypatch.setattr("overspill._models.batch.packed._MOST_PIECE_TOKENS", 12)
    monkeypatch.setattr("overspill._models.batch.layout._MOST_HOST_PAIRS", 100)
    monkeypatch.setattr("overspill._models.batch.alone.MOST_PASS_TOKENS", 13)
    config = tiny_config(model_type)
    own = config.get_text_config()
    for name in ("sliding_window", "attention_chunk_size", "window_size"):
        if getattr(own, name, None):
            setattr(own, name, 8)
    plain = language_classes(config)[0](config).eval()
    runner = Runner(offloaded(plain))
    assert_right(runner, plain, [text(5), text(30), text(2)], count=2)
    assert runner.open(text(30)).reused == 29 * can_be_packed(plain)


def shapes_given_to(model):
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda *c: seen.append(c[2].shape[:2]))
    return seen


@pytest.mark.parametrize("model_type", sorted(HYBRIDS))
def test_a_hybrid_takes_a_prompt_in_parts_and_its_replies_share_passes(
    model_type, device, monkeypatch
):
    monkeypatch.setattr("overspill._models.batch.alone.MOST_PASS_TOKENS", 13)
    plain = lively_hybrid(model_type)
    runner = Runner(model := offloaded(plain, device))
    seen = shapes_given_to(model)
    assert_right(runner, plain, [text(2), text(27), text(5)], count=4)
    assert seen == [(1, 2), (1, 13), (1, 13), (1, 1), (2, 1), (1, 5), (3, 1), (3, 1), (1, 1)]


def test_a_hybrids_shared_passes_spill_its_caches_and_survive_a_failure(tight):
    plain = lively(hf.Lfm2Config, **HYBRID, head_dim=64).eval()
    prompts = [text(count) for count in (300, 280, 500)]
    runner = Runner(model := offloaded(plain, **tight))
    steps = [Step(runner.open(prompt), prompt[:-2]) for prompt in prompts]
    runner.advance(steps)
    steps = [Step(step.sequence, p[-2:-1]) for step, p in zip(steps, prompts, strict=True)]
    hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runner.advance(steps)
    hook.remove()
    runner.advance(steps)
    steps = [Step(step.sequence, p[-1:]) for step, p in zip(steps, prompts, strict=True)]
    expected = torch.cat([plain_logits(plain, prompt, 1) for prompt in prompts])
    torch.testing.assert_close(runner.advance(steps).last.cpu(), expected, rtol=1e-3, atol=5e-3)
    assert kv_bytes(model)["disk"] > 0


def test_a_hybrid_with_experts_and_an_adapter_is_replayed_in_shared_passes(device, tmp_path):
    import peft

    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "out_proj"])
        return peft.get_peft_model(model, config).eval()

    plain = lively_hybrid("qwen3_5_moe_text")
    model = adapt(loaded(plain, tmp_path, device=device))
    runner, seen = Runner(model), shapes_given_to(model)
    assert_right(runner, adapt(plain), [text(20), text(9)], count=8)
    assert seen.count((2, 1)) == 7 and overspill.report(model).replayed


def test_every_position_of_a_hybrid_in_the_passes_that_have_room():
    plain, prompt = lively(hf.Lfm2Config, **HYBRID).eval(), text(350)
    runner = Runner(model := offloaded(plain), Footprint(3000, 20, 0, 0))
    sequence, seen = runner.open(prompt), shapes_given_to(model)
    runner.advance([Step(sequence, prompt[:30])])
    found = runner.advance([Step(sequence, prompt[30:], True)]).every[0]
    expected = plain(torch.tensor([prompt])).logits[0, 30:]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=5e-4)
    assert seen == [(1, 30), (1, 150), (1, 150), (1, 20)]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (hf.MambaConfig, {}),
        (hf.Lfm2Config, HYBRID),
        (hf.LlamaConfig, {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 252}),
        (hf.MistralConfig, {"sliding_window": 20, "num_key_value_heads": 2}),
        (
            hf.Gemma2Config,
            {"head_dim": 16, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
        ),
        (hf.GptOssConfig, {"head_dim": 16, "num_local_experts": 4, "sliding_window": 20}),
    ],
    ids=["mamba", "hybrid", "odd heads", "window", "softcap", "sinks"],
)
def test_kinds_of_state_and_attention(kind, settings, device):
    plain = lively(kind, **settings).eval()
    runner = Runner(offloaded(plain, device))
    assert_right(runner, plain, [text(5), text(7), text(150), text(1)])
    assert_right(runner, plain, [text(150) + text(60), text(150)[:99] + text(3)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_are_as_near_to_the_truth_as_transformers_is(dtype, device):
    plain = lively(hidden_size=128, num_attention_heads=2, num_key_value_heads=1).to(dtype).eval()
    runner, tokens = Runner(offloaded(plain, device)), text(200)
    sequence = runner.open(tokens)
    cuts = tokens[:100], tokens[100:180], *([token] for token in tokens[180:])
    found = torch.cat([runner.advance([Step(sequence, cut, True)]).every[0] for cut in cuts])
    with torch.no_grad():
        stock = plain(torch.tensor([tokens])).logits[0]
        truth = plain.float()(torch.tensor([tokens])).logits[0]
    for rows in slice(0, 100), slice(100, 180), slice(180, 200):
        assert (found.cpu() - truth)[rows].std() < 1.5 * (stock - truth)[rows].std()


@pytest.mark.parametrize("rope", [("longrope", FACTORS), ("dynamic", {"factor": 4.0})])
def test_frequencies_that_change_with_the_length(rope):
    plain = stretched(rope[0], **rope[1]).eval()
    runner = Runner(offloaded(plain))
    prompts = [text(70), text(46), text(55), text(9)]
    expected = [plain_logits(copy.deepcopy(plain), prompt, 6) for prompt in prompts]
    torch.testing.assert_close(run(runner, prompts, 6), torch.stack(expected), rtol=1e-3, atol=1e-3)


def test_a_model_that_drops_its_cache_when_its_frequencies_change():
    rope = FACTORS | {"rope_type": "longrope", "rope_theta": 1e4}
    settings = {"original_max_position_embeddings": 48, "pad_token_id": 0}
    plain = lively(hf.Phi3Config, rope_parameters=rope, **settings).eval()
    assert_right(Runner(offloaded(plain)), plain, [text(46), text(60)], count=6)


@pytest.mark.parametrize("name", ["qwen3-30b-q4k", "gpt-oss-120b"])
def test_quantized_experts_that_are_read_as_needed(name, device, tmp_path, monkeypatch):
    monkeypatch.setattr("overspill._models.batch.packed._MOST_PIECE_TOKENS", 16)
    shape = dataclasses.replace(shapes.SHAPES[name].narrowed(), layers=2, experts=16)
    random_gguf.write(shape, path := tmp_path / "model.gguf")
    budgets = {"gpu": "6MiB", "ram": "5MiB", "dtype": torch.float32}
    model = overspill.load(path, device=device, **budgets)
    assert_right(Runner(model), model, [text(50), text(9)], count=3)


def test_with_an_adapter(device, tmp_path):
    import peft

    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config).eval()

    runner = Runner(model := adapt(loaded(plain := lively(), tmp_path, device=device)))
    assert_right(runner, adapt(plain))
    assert kv_bytes(model)["ram"] > 0


def test_a_cache_on_disk_gives_the_bits_of_one_in_ram(tight, tmp_path):
    plain = lively(num_hidden_layers=4).eval()
    prompts = [text(count) for count in (300, 280, 500, 17, 333, 16)]
    model = offloaded(plain, **tight)
    found = assert_right(Runner(model), plain, prompts, count=20)
    report = overspill.report(model)
    assert kv_bytes(model)["disk"] > 2 * report.budget_bytes["ram"] and kv_bytes(model)["ram"] > 0
    assert report.peak_bytes["ram"] <= report.budget_bytes["ram"]
    assert "KV cache" in str(report)
    model = offloaded(plain, **tight | {"ram": "12MiB"})
    assert torch.equal(run(Runner(model), prompts, 20).cpu(), found)
    assert kv_bytes(model)["disk"] == 0


def test_a_second_turn_computes_only_its_new_tokens(tight, tmp_path):
    plain, first = lively().eval(), text(700)
    runner = Runner(loaded(plain, tmp_path, **tight))
    reply = run(runner, [first], 6)[0].argmax(-1).tolist()
    run(runner, [text(300, seed) for seed in (1, 2, 3)] + [first[:333] + text(40)], 3)
    before = runner.computed_tokens
    assert_right(runner, plain, [first + reply + text(21)], count=1)
    assert runner.computed_tokens - before == 1 + 21
    assert runner.open(first, reuse=False).reused == 0


def test_open_sequences_share_a_prefix_and_then_part(device):
    plain, start = lively().eval(), text(37)
    runner = Runner(offloaded(plain, device))
    prompts = [start + text(3), text(2), start + text(4), start[:20], start, start[:32] + text(1)]
    assert_right(runner, plain, prompts, count=18)
    assert runner.reused_tokens == 32 + 19 + 32 + 32


def test_every_position_over_several_passes(device, monkeypatch):
    monkeypatch.setattr("overspill._models.batch.packed._MOST_PASS_TOKENS", 50)
    plain, prompts = lively().eval(), [text(120), text(70), text(9)]
    runner = Runner(offloaded(plain, device))
    logits = runner.advance([Step(runner.open(p), p, len(p) < 100) for p in prompts])
    expected = [plain(torch.tensor([prompt])).logits[0].to(device) for prompt in prompts]
    close = {"rtol": 1e-3, "atol": 5e-4}
    torch.testing.assert_close(logits.every, {1: expected[1], 2: expected[2]}, **close)
    torch.testing.assert_close(logits.last, torch.stack([e[-1] for e in expected]), **close)


def test_a_pass_on_a_cpu_is_smaller_where_the_budget_leaves_little_ram(monkeypatch):
    monkeypatch.setattr(overspill._native, "host_memory", lambda: Supply(2**30, 2**23))
    plain, seen = lively().eval(), []
    runner = Runner(model := offloaded(plain, ram="8MiB"))
    model.model.embed_tokens.register_forward_hook(lambda *call: seen.append(call[2].shape[1]))
    assert_right(runner, plain, [text(300)], count=1)
    assert seen == [128, 128, 44]
    spare_bytes = sum(each.nbytes for each in plain.parameters())  # Those that were handed over.
    rows = max(runner.limits.sequences, runner.limits.logit_rows)
    assert rows * 4 * plain.config.vocab_size <= spare_bytes // 8


def test_a_long_prompt_is_cut_in_pieces_and_reads_each_weight_once(device, tmp_path):
    plain = lively(
        hidden_size=256, intermediate_size=1024, num_hidden_layers=6, num_key_value_heads=1
    )
    budgets = {"device": device, "gpu": "12MiB", "ram": "12MiB" if device == "cpu" else "99MiB"}
    model = loaded(plain, tmp_path, **budgets)
    runner, prompt, seen = Runner(model), text(2600 if device == "cuda" else 900), []
    run(runner, [text(len(prompt), 1)], 1)  # The pool makes room for the cache.
    model.model.layers[3].mlp.act_fn.register_forward_hook(lambda *call: seen.append(call[2].shape))
    moved = overspill.report(model).moved_bytes
    assert_right(runner, plain, [prompt], count=1)
    assert len(seen) >= 3 and sum(shape[1] for shape in seen) == len(prompt)
    lane = "disk_read" if device == "cpu" else "to_device"
    read = overspill.report(model).moved_bytes[lane] - moved[lane]
    cache_bytes = len(prompt) * 6 * 512  # Later pieces read the earlier ones' keys and values.
    assert read < sum(each.nbytes for each in plain.parameters()) + 2 * cache_bytes


def test_a_pass_that_fails_advances_nothing(device):
    plain, prompt = lively().eval(), text(40)
    runner = Runner(model := offloaded(plain, device))
    runner.advance([Step(sequence := runner.open(prompt), prompt[:20])])
    hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runner.advance([Step(sequence, text(50))])
    hook.remove()
    for steps in [], [Step(sequence, [])], [Step(sequence, [10**6])], [Step(sequence, [1])] * 2:
        with pytest.raises(ValueError, match="takes"):
            runner.advance(steps)
    found = runner.advance([Step(sequence, prompt[20:])]).last.cpu()
    torch.testing.assert_close(found, plain_logits(plain, prompt, 1), rtol=1e-3, atol=5e-4)
    torch.testing.assert_close(plain_logits(model, prompt, 1).cpu(), found, rtol=1e-3, atol=5e-4)


@pytest.mark.parametrize("gpu", ["auto", "24MiB"])
def test_a_few_sequences_are_replayed(gpu, device, tmp_path):
    # Each matrix has the 1 MiB from which the host's cores take it. A smaller one is fetched.
    plain = lively(hidden_size=512, intermediate_size=512, num_hidden_layers=4)
    for matrix in (each for each in plain.parameters() if each.dim() == 2):
        matrix.data /= 4  # At this width, rounding would grow with each layer.
    model = loaded(plain, tmp_path, device=device, gpu=gpu)
    assert_right(Runner(model), plain, [text(20), text(30)], count=8)
    assert len(overspill.report(model).replayed) == 4
