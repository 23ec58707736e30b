"""`train --lora`, `generate` and `merge` on a packed base, and adapters on experts."""

import copy
import json
import re
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf

import overspill as library
import scaled_support
from cli_support import load, overspill, result_of, save_chat_model, turns, write_lines
from gguf_support import tiny_config, tiny_gguf
from overspill._jobs.train import command, job
from overspill._models import decoded_copy
from test_quantized import save_gpt_oss

CHATS = [turns(f"Where is door {i}?", f"On floor {i}.") for i in range(2)]
SMALL = {"num_hidden_layers": 1, "intermediate_size": 256, "vocab_size": 384}
OWN = r"(model|lm_head)\..*weight$"
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(tie_word_embeddings|save_embedding_layers|Unsupported layer type)"
)


@pytest.fixture(autouse=True)
def files(in_tmp_path):
    write_lines("data.jsonl", [{"messages": messages} for messages in CHATS])


def train(model, *flags):
    fixed = "--data=data.jsonl --out=out --batch=2 --lora=2 --lr=1e-2 --steps=3 --device=cpu"
    return overspill("train", model, *fixed.split(), "--dtype=float32", "--json", *flags)


def adapter_in(folder):
    return safetensors.torch.load_file(f"{folder}/adapter_model.safetensors")


def adapted_layers(folder):
    return {name.partition(".0.")[2].partition(".lora")[0] for name in adapter_in(folder)}


def assert_is_merged(folder, plain, adapter):
    expected = peft.PeftModel.from_pretrained(plain, adapter).merge_and_unload()
    merged = load(folder)
    assert merged.dtype == merged.config.dtype == torch.bfloat16
    for name, values in expected.state_dict().items():
        if (actual := merged.state_dict()[name]).dtype == torch.float32:  # DeepSeek's routers.
            torch.testing.assert_close(actual, values)
            continue
        torch.testing.assert_close(actual, values := values.bfloat16(), atol=1e-7, rtol=2**-7)
        assert (actual != values).float().mean() < 1e-3


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen3moe"])
def test_a_gguf_file_trains_as_its_floats_do_and_answers_and_merges(monkeypatch, architecture):
    monkeypatch.setattr(decoded_copy, "_PIECE_VALUES", 50_000)
    tiny = tiny_gguf(architecture, **SMALL)
    tiny.write("model.gguf")
    tiny.model.save_pretrained("floats")
    library.load_tokenizer("model.gguf").save_pretrained("floats")
    packed = result_of(train("model.gguf", "--ram=4MiB"))
    assert packed["losses"] == pytest.approx(result_of(train("floats", "--out=b"))["losses"], 1e-4)
    assert packed["losses"][2] < packed["losses"][0] - 0.05
    assert packed["report"]["moved_bytes"]["disk_written"] == 0
    assert sum(".experts" in layer for layer in adapted_layers("out")) == 2

    monkeypatch.chdir("floats")  # The adapter finds its base from anywhere.
    ask = "--prompt=Where?", "--max-new-tokens=4", "--device=cpu", "--json"
    answers = [result_of(overspill("generate", f"../{out}", *ask)) for out in ("out", "b")]
    assert answers[0]["token_ids"] == answers[1]["token_ids"]
    result_of(overspill("merge", "../out", "--out=../merged", "--ram=4MiB", "--json"))
    assert_is_merged("../merged", tiny.model, "../out")
    tokenizers = (hf.AutoTokenizer.from_pretrained(each) for each in ("../merged", "."))
    ours, theirs = (each.apply_chat_template(CHATS[0]) for each in tokenizers)
    assert ours == theirs


@pytest.mark.parametrize("route", ["merge", "train --merge", "modules_to_save"])
def test_a_router_that_loads_in_fp32_is_merged_in_fp32(route):
    if "gate.weight" not in hf.Glm4MoeForCausalLM._keep_in_fp32_modules_strict:
        pytest.skip("this transformers loads the router in the model's dtype")
    tiny = tiny_gguf("glm4moe", vocab_size=384, n_shared_experts=1)
    path, adapter = tiny.write("m.gguf"), "out"
    if route == "train --merge":
        result_of(train(path, "--steps=2", "--merge", "--out=merged"))
        adapter = "merged/adapter"
    elif route == "merge":
        result_of(train(path, "--steps=2"))
    else:
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["gate"])
        adapted = peft.get_peft_model(library.load(path, device="cpu"), config)
        adapted.save_pretrained("out", save_embedding_layers=False)
    assert adapter != "out" or overspill("merge", "out", "--out=merged").exit_code == 0
    assert load("merged").model.layers[1].mlp.gate.weight.dtype == torch.float32
    assert_is_merged("merged", tiny.model, adapter)


def test_an_adapter_that_fits_in_ram_never_goes_to_scratch():
    """It is over an eighth of the model."""
    sizes = {"num_hidden_layers": 6, "num_experts": 16, "vocab_size": 384}
    path = tiny_gguf("qwen3moe", ["Q4_K"], **sizes).write("m.gguf")
    report = result_of(train(path, "--steps=1", "--ram=20MiB"))["report"]
    assert report["moved_bytes"]["disk_written"] == report["peak_bytes"]["disk"] == 0
    assert report["placement_bytes"]["weights"]["disk"] > 0


def test_gpt_oss_resumes_to_the_bit_and_merges_as_it_ends():
    Path("oss").mkdir()
    plain = save_gpt_oss(Path("oss"))
    tiny_gguf(num_hidden_layers=1).write("tokenizer.gguf")
    library.load_tokenizer("tokenizer.gguf").save_pretrained("oss")
    flags = "oss", "--save-every=2", "--merge"
    whole = result_of(train(*flags))
    Path("again").mkdir()
    Path("out/checkpoints").rename("again/checkpoints")
    resumed = train(*flags[:2], "--out=again", "--resume", "--ram=6MiB")
    assert "step-2" in resumed.stderr
    assert result_of(resumed)["losses"] == whole["losses"]
    torch.testing.assert_close(adapter_in("again"), adapter_in("out/adapter"), atol=0, rtol=0)
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    assert_is_merged("out", plain, "out/adapter")


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["v_proj"], "use_dora": True, "trainable_token_indices": [300, 0]},
        {"target_modules": ["v_proj", "lm_head"], "modules_to_save": ["norm"]},
    ],
)
def test_other_adapters_merge_with_tied_packed_tables(monkeypatch, settings):
    monkeypatch.setattr(decoded_copy, "_PIECE_VALUES", 50_000)
    tiny = tiny_gguf("granite", **SMALL)
    tiny.model.save_pretrained("floats")
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(load("floats"), config)
    for parameter in (p for p in adapted.parameters() if p.requires_grad):
        parameter.data.add_(0.01 * torch.randn_like(parameter))
    config.base_model_name_or_path = tiny.write("model.gguf")
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    result_of(overspill("merge", "adapter", "--out=merged", "--json"))
    if "lm_head" in settings["target_modules"]:
        tiny.model.lm_head.weight = torch.nn.Parameter(tiny.model.lm_head.weight.clone())
    assert_is_merged("merged", tiny.model, "adapter")


@pytest.mark.parametrize(("name", "kind"), [("fp8", "qwen3_moe"), ("int4", "llama")])
def test_a_merge_decodes_the_tensors_that_the_model_does_not_load(name, kind):
    form = scaled_support.COMMON[name]
    config = scaled_support.tiny_config(kind, num_hidden_layers=1)
    parts, decoded = form.encode(torch.randn(192, 320).bfloat16())
    floats = {"mtp.fc.weight": torch.randn(4, 8).half(), "mtp.gate.bias": torch.randn(4)}
    stored = {f"mtp.up_proj.{end}": each for end, each in parts.items()} | floats
    stored["mtp.up_proj.input_scale"] = torch.ones(1)
    twin = scaled_support.save_quantized(Path("base"), form, config, lambda own: own.update(stored))
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(twin), lora)
    lora.base_model_name_or_path = "base"
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    result_of(overspill("merge", "adapter", "--out=merged", "--json"))

    shards = map(safetensors.torch.load_file, Path("merged").glob("*.safetensors"))
    unused = {k: v for shard in shards for k, v in shard.items() if not re.match(OWN, k)}
    expected = floats | {"mtp.up_proj.weight": decoded.bfloat16()}
    torch.testing.assert_close(unused, expected, atol=0, rtol=0)
    assert_is_merged("merged", twin, "adapter")


def save_experts():
    config = tiny_config("granitemoe", **SMALL | {"hidden_size": 32, "intermediate_size": 16})
    save_chat_model(model=hf.AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("down_proj", {"block_sparse_moe.experts"}),
        ("v_proj,gate_proj,up_proj", {"self_attn.v_proj", "block_sparse_moe.experts"}),
        ("up_proj", "the experts join gate_proj and up_proj"),
        ("w1", "some of: down_proj, gate_up_proj, k_proj"),
    ],
)
def test_targets_can_name_experts(targets, expected):
    save_experts()
    run = train("model", f"--lora-targets={targets}", "--steps=1")
    if isinstance(expected, str):
        assert (run.exit_code, expected in run.stderr) == (2, True), run.stderr
    else:
        result_of(run)
        assert adapted_layers("out") == expected


def test_a_run_that_left_experts_out_resumes_without_them(monkeypatch):
    save_experts()
    with monkeypatch.context() as earlier:
        earlier.setattr(command, "ADAPTS_EXPERTS", "something else")
        earlier.setattr(job.lora, "_stacks_of_experts", lambda _: {})
        whole = result_of(train("model", "--save-every=2"))
    Path("again").mkdir()
    Path("out/checkpoints").rename("again/checkpoints")
    resumed = train("model", "--save-every=2", "--out=again", "--resume")
    assert "step-2" in resumed.stderr
    assert result_of(resumed)["losses"] == whole["losses"]
    assert not any("experts" in layer for layer in adapted_layers("again"))


def test_a_gguf_file_of_floats_trains_in_full():
    tiny = tiny_gguf(encodings=["F32"], **SMALL)
    flags = "--data=data.jsonl", "--out=out", "--steps=1", "--lr=1e-3", "--device=cpu", "--json"
    result_of(overspill("train", tiny.write("model.gguf"), *flags))
    for name, values in load("out").state_dict().items():
        assert 0 < (values - tiny.model.state_dict()[name]).abs().max() < 1.1e-3
