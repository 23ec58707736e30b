"""Decoding on a GPU while the host's cores multiply by the weights that live in RAM."""

import concurrent.futures
import time

import peft
import pytest
import torch
import transformers as hf

import overspill
from conftest import needs_gpu
from overspill._decoding.split import _tokens_in

COMMON = {
    "vocab_size": 1200,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "initializer_range": 0.05,
    "eos_token_id": None,
    "pad_token_id": 0,
}
MODELS = {
    "llama": COMMON | {"intermediate_size": 2052, "mlp_bias": True},
    "qwen3_moe": COMMON
    | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 196, "head_dim": 64},
}
MIB = 2**20


def saved(folder, kind, dtype=torch.float32):
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **MODELS[kind]))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.to(dtype).save_pretrained(folder)
    return hf.AutoModelForCausalLM.from_pretrained(folder).cuda()


def generate(model, rows=1, count=12):
    prompts = torch.randint(1, 1200, (rows, 1), generator=torch.Generator().manual_seed(rows))
    result = model.generate(
        input_ids=prompts.cuda(),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(result.logits)


def assert_alike(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def on_the_host(model):
    return overspill.report(model).moved_bytes.get("host_products", 0)


def test_tokens_are_counted_however_they_are_passed():
    ids = torch.zeros(3, 2, dtype=torch.long)
    assert _tokens_in((ids,), {}) == _tokens_in((), {"input_ids": ids}) == 6
    assert _tokens_in((), {"input_ids": None, "decoder_input_ids": ids[:1]}) == 2
    assert _tokens_in((), {"inputs_embeds": torch.zeros(2, 5, 64)}) == 10
    assert _tokens_in((), {"pixel_values": ids}) == 0


@needs_gpu
@pytest.mark.parametrize("kind", MODELS)
def test_results_are_plain_pytorchs_to_rounding(kind, tmp_path):
    plain = saved(tmp_path, kind)
    model = overspill.load(tmp_path, gpu=40 * MIB, ram=256 * MIB)
    for rows in (1, 3, 16):
        before = on_the_host(model)
        assert_alike(generate(model, rows), generate(plain, rows))
        assert on_the_host(model) > before
    assert_alike(generate(model, 17), generate(plain, 17))


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", MODELS)
def test_where_a_product_runs_changes_no_bit(kind, dtype, tmp_path, monkeypatch):
    saved(tmp_path, kind, dtype)
    scale = MIB * dtype.itemsize // 4
    results = []
    for gpu, ram, pinning in ((32, 256, "on"), (48, 256, "on"), (32, 30, "on"), (32, 256, "off")):
        monkeypatch.setenv("OVERSPILL_PINNING", pinning)
        model = overspill.load(tmp_path, gpu=gpu * scale, ram=ram * scale)
        results += [generate(model, 2), generate(model, 2)]
        assert on_the_host(model) > 0
    assert all(torch.equal(each, results[0]) for each in results)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_that_ram_just_lacks_room_for_live_on_the_gpu(dtype, tmp_path):
    plain = saved(tmp_path, "qwen3_moe", dtype)
    experts = sum(p.nbytes for name, p in plain.named_parameters() if ".experts." in name)
    prompt = torch.randint(1, 1200, (1, 5000), device="cuda")
    results = []
    for ram in (4 * experts, experts):
        model = overspill.load(tmp_path, gpu=experts + 4 * MIB, ram=ram)
        loaded = overspill.report(model).moved_bytes["disk_read"]
        with torch.no_grad():
            results.append([generate(model, 2), model(prompt, use_cache=False).logits])
        report = overspill.report(model)
        assert report.moved_bytes["disk_read"] == loaded
        assert not report.not_replayed and on_the_host(model) > 0
    assert all(map(torch.equal, *results))
    if dtype == torch.float32:
        assert_alike(results[1][0], generate(plain, 2))


@needs_gpu
@pytest.mark.parametrize("kind", MODELS)
def test_a_logits_processor_can_use_the_model_from_any_thread(kind, tmp_path):
    models = saved(tmp_path, kind), overspill.load(tmp_path, gpu=40 * MIB, ram=256 * MIB)

    def scores_of(model):
        def guide(ids, scores):
            again = torch.no_grad()(lambda: model(ids[:, -2:]).logits[:, -1])
            return scores + (other.submit(again).result() if ids.numel() % 2 else again())

        with concurrent.futures.ThreadPoolExecutor(1) as other:
            result = model.generate(
                torch.tensor([[7]], device="cuda"),
                max_new_tokens=8,
                logits_processor=[guide],
                output_scores=True,
                return_dict_in_generate=True,
            )
        return torch.stack(result.scores)

    assert_alike(*map(scores_of, models))


@needs_gpu
def test_weights_changed_between_and_within_passes_are_used(tmp_path):
    plain = saved(tmp_path, "llama")
    model = overspill.load(tmp_path, gpu=40 * MIB, ram=256 * MIB)
    generate(model)

    @torch.no_grad()
    def shrink(module, *_):
        for parameter in module.parameters():
            parameter.mul_(0.98)

    for each in (model, plain):
        shrink(each)
    assert_alike(generate(model), generate(plain))
    for each in (model, plain):
        each.model.layers[2].register_forward_pre_hook(shrink)
    assert_alike(generate(model), generate(plain))


@needs_gpu
def test_an_adapter_is_applied_and_can_be_trained_in_between(tmp_path):
    models = [saved(tmp_path, "llama"), overspill.load(tmp_path, gpu=40 * MIB, ram=256 * MIB)]
    config = peft.LoraConfig(target_modules=["up_proj", "q_proj"], init_lora_weights=False)
    logits = []
    for base in models:
        torch.manual_seed(0)
        model = peft.get_peft_model(base, config)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
        tokens = torch.arange(1, 9).view(1, -1).cuda()
        first = generate(model)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        logits.append((first, generate(model)))
    assert_alike(*logits)
    assert on_the_host(models[1]) > 0


@needs_gpu
def test_a_model_that_is_being_trained_still_uses_the_cores(tmp_path):
    plain = saved(tmp_path, "llama")
    model = overspill.load(tmp_path, gpu=56 * MIB, ram=512 * MIB)
    optimizers = torch.optim.AdamW(plain.parameters()), overspill.AdamW(model.parameters())
    tokens = torch.arange(1, 9).view(1, -1).cuda()
    for _ in range(2):
        for each, optimizer in zip((plain, model), optimizers, strict=True):
            each(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        before = on_the_host(model)
        actual = generate(model)
        assert on_the_host(model) > before
        plain.load_state_dict(model.state_dict())
        assert_alike(actual, generate(plain))


@needs_gpu
@pytest.mark.parametrize("kind", MODELS)
def test_an_interrupted_token_leaves_the_model_usable_and_idle(kind, tmp_path):
    plain = saved(tmp_path, kind)
    model = overspill.load(tmp_path, gpu=40 * MIB, ram=256 * MIB)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[2].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate(model)
    hook.remove()
    assert_alike(generate(model), generate(plain))
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05


@needs_gpu
def test_a_failed_read_is_an_error(tmp_path):
    saved(tmp_path, "qwen3_moe")
    model = overspill.load(tmp_path, gpu=32 * MIB, ram=30 * MIB)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.truncate(8 * MIB)
    with pytest.raises(overspill.Error, match=r"model\.safetensors"):
        generate(model)
    torch.cuda.synchronize()
