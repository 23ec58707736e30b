"""The model that comes out of `overspill train` is the model that went in."""

from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch

from cli_support import load, overspill, result_of, save_chat_model, write_lines
from overspill._jobs.train import command
from support import llama
from tests.long import train_architectures

pytestmark = pytest.mark.filterwarnings("ignore:This model has a loss of its own")


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "draw", lambda _: None)
    return train_architectures


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("gemma3", "full"),
        *((name, "lora") for name in ("llava", "llama4_text", "mamba", "reformer")),
    ],
)
def test_a_sample_of_the_sweep(sweep, tmp_path, name, mode):
    plain = sweep.save_tiny(name, tmp_path)
    assert sweep.try_one(plain, tmp_path, mode) == (sweep.HOLDS, "")
    if mode == "lora":
        adapted = safetensors.torch.load_file("lora/adapter/adapter_model.safetensors")
        assert all(value.any() for value in adapted.values()), "a layer's adapter was never used"


def test_a_numbered_layer_in_a_tower_is_not_taken_for_a_text_layer(sweep, tmp_path):
    plain = sweep.save_tiny("qwen3_omni_moe_thinker", tmp_path)
    assert sweep.try_one(plain, tmp_path, "lora") == (sweep.HOLDS, "")


@pytest.mark.parametrize("name", ["prophetnet", "xlnet"])
def test_a_model_that_is_not_causal_is_refused_though_rows_could_be_packed(sweep, tmp_path, name):
    sweep.save_tiny(name, tmp_path)
    write_lines("data.jsonl", [{"text": "abc"}, {"text": "defgh"}])
    run = sweep.train(tmp_path, "out")
    assert run.exit_code == 2
    assert "is not causal" in run.stderr


@pytest.mark.parametrize(
    ("name", "saved"), [("llama4", None), ("qwen3_5", ["lm_head"]), ("mllama", ["norm"])]
)
def test_merging_an_adapter_of_the_text_layers_keeps_the_towers(sweep, tmp_path, name, saved):
    plain = sweep.save_tiny(name, tmp_path)
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], modules_to_save=saved)
    adapted = peft.get_peft_model(load("model"), config).eval()
    with torch.no_grad():
        for parameter in (p for p in adapted.parameters() if p.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
    adapted.save_pretrained("adapter")
    result_of(overspill("merge", "adapter", "--out=out", "--ram=2MiB", "--json"))
    merged = sweep.load_whole(plain, tmp_path, "out")
    torch.testing.assert_close(sweep.logits_of(merged), sweep.logits_of(adapted))
    refused = overspill("train", "adapter", "--data=data.jsonl", "--out=other", "--merge")
    assert "run overspill merge afterwards" in refused.stderr


def test_a_router_is_refused_as_a_target(sweep, tmp_path):
    sweep.save_tiny("llama4_text", tmp_path)
    run = sweep.train(tmp_path, "out", "--lora=2", "--lora-targets=router")
    assert run.exit_code == 2
    assert "router is not a plain linear layer" in run.stderr


def test_an_adapter_that_peft_would_load_in_part_is_refused(sweep, tmp_path, monkeypatch):
    restore = peft.set_peft_model_state_dict

    def renaming(model, tensors):
        return restore(model, {n.replace(".mlp.", ".mlp.mlp."): t for n, t in tensors.items()})

    monkeypatch.setattr(peft, "set_peft_model_state_dict", renaming)
    sweep.save_tiny("llama", tmp_path)
    run = sweep.train(tmp_path, "out", "--lora=2")
    assert run.exit_code == 2
    assert "Give --lora-targets k_proj,o_proj,q_proj,v_proj." in run.stderr


def test_tensors_that_the_model_does_not_load_are_kept_but_not_a_stale_tied_one(sweep):
    save_chat_model(model=llama(layers=1))
    tensors = safetensors.torch.load_file("model/model.safetensors")
    extra = torch.randn(3, 5).bfloat16()
    tensors |= {"mtp.fc.weight": extra, "lm_head.weight": tensors["model.embed_tokens.weight"] + 0}
    safetensors.torch.save_file(tensors, "model/model.safetensors", {"format": "pt"})
    write_lines("data.jsonl", [{"text": "It is on floor"}])
    result_of(overspill("train", "model", "--data=data.jsonl", "--out=out", "--lr=1e-2", "--json"))

    assert torch.equal(sweep.tensors_in(Path("out"))["mtp.fc.weight"], extra)
    trained = load("out")
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    assert not torch.equal(trained.lm_head.weight, tensors["lm_head.weight"])
