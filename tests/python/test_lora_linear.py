"""The command's LoRA on bf16 layers, against PEFT's in fp32."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers

import overspill
from gguf_support import tiny_config
from overspill._models.adapters.linear import compute_in_bf16
from overspill._models.recomputing import recompute_activations

CONFIGS = {
    "llama": transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    ),
    # Its layers have biases and transposed weights, and return views.
    "gpt2": transformers.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=2, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    ),
}
TOKENS = torch.randint(96, (2, 24), generator=torch.Generator().manual_seed(0))


def adapted(name, **options):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16)
    recompute_activations(base)
    settings = {"r": 4, "target_modules": "all-linear", "fan_in_fan_out": name == "gpt2"}
    model = peft.get_peft_model(base, peft.LoraConfig(**settings, **options))
    for path, parameter in model.named_parameters():
        if "lora_B" in path:
            torch.nn.init.normal_(parameter, std=0.02)
    return model.train()


def gradient_of(model, device="cpu"):
    tokens = TOKENS.to(device)
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    return [p.grad.cpu().clone() for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("gpt2", {}), ("llama", {"use_dora": True}), ("llama", {"use_rslora": True})],
)
def test_gradients_are_those_of_fp32_to_rounding(name, options, device):
    model = adapted(name, **options)
    expected = gradient_of(copy.deepcopy(model).float())
    overspill.offload(model, device=device, blocks=torch.nn.Linear if name == "llama" else None)
    compute_in_bf16(model)
    for found, wanted in zip(gradient_of(model, device), expected, strict=True):
        assert found.dtype == torch.float32
        assert (found - wanted).norm() < 0.04 * wanted.norm()


def test_a_checkpoint_does_not_recompute_its_last_product():
    def products(model):
        done = []
        last = model.get_base_model().model.layers[1].mlp.down_proj.base_layer
        last.register_forward_hook(lambda *_: done.append(1))
        gradient_of(model)
        return len(done)

    plain, ours = adapted("llama"), adapted("llama")
    compute_in_bf16(ours)
    assert (products(plain), products(ours)) == (2, 1)


def test_a_routers_adapter_gives_pefts_gradients_with_no_parametrization(device):
    base = transformers.AutoModelForCausalLM.from_config(tiny_config("qwen3moe")).to(device)
    settings = {"target_modules": [], "target_parameters": ["gate.weight"]}
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False, **settings))
    expected = gradient_of(copy.deepcopy(model.train()), device)
    compute_in_bf16(overspill.offload(model, device=device))
    with mock.patch.object(torch.nn.utils.parametrize, "register_parametrization") as register:
        torch.testing.assert_close(gradient_of(model, device), expected)
    assert all(each.any() for each in expected)
    assert not register.called
