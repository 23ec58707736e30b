"""On a processor that lacks 16-bit products, the engine's kernel does those of linear layers."""

import pytest
import torch
import transformers as hf
from torch.nn import functional

import overspill
from overspill._decoding import float_linear
from overspill._pool import Handle
from overspill._runtime.tracker import tracker_of
from replay_support import PROMPT, assert_replayed, logits, without_replay
from support import DoubledProducts

WIDTH, WORDS = 384, 12000


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    # A layer that ran a function of the tests' would not be replayed.
    slow = {torch.bfloat16, torch.float16}
    monkeypatch.setattr(float_linear, "is_slow_in_pytorch", slow.__contains__)


@pytest.fixture
def products(monkeypatch):
    """The number of vectors in each of the engine's."""
    counts, stock = [], Handle.multiply_vectors

    def counted(handle, form, matrix, vectors, *rest):
        counts.append(vectors)
        stock(handle, form, matrix, vectors, *rest)

    monkeypatch.setattr(Handle, "multiply_vectors", counted)
    return counts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its matrices are fetched with their block, alone, or in tiles, as the budget has it."""
    config = hf.LlamaConfig(
        vocab_size=WORDS, hidden_size=WIDTH, intermediate_size=1400, num_hidden_layers=2,
        num_attention_heads=6, num_key_value_heads=2, attention_bias=True,
    )  # fmt: skip
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.nn.init.normal_(model.model.layers[0].self_attn.q_proj.bias)
    model.save_pretrained(path := tmp_path_factory.mktemp("dense"))
    return path


def pair(folder, dtype=torch.bfloat16, **budgets):
    plain = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return overspill.load(folder, dtype=dtype, device="cpu", **budgets), plain


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_product_is_the_true_one_rounded_whatever_is_beside_it(folder, dtype, products):
    model, plain = pair(folder, dtype)
    model(PROMPT)
    ours, theirs = (each.model.layers[0].self_attn.q_proj for each in (model, plain))
    inputs = torch.randn(WIDTH, 2, 35, dtype=dtype).permute(1, 2, 0)
    products.clear()
    actual = ours(inputs)
    assert sum(products) == 70
    expected = functional.linear(inputs.double(), theirs.weight.double(), theirs.bias.double())
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(actual.double(), expected, atol=eps, rtol=eps)
    assert torch.equal(actual[1, 33], ours(inputs[1, 33]))


def test_neither_budgets_nor_replay_change_a_bit(folder, products):
    model, plain = pair(folder)
    prompts = torch.cat((PROMPT, PROMPT + 1))
    with without_replay():
        expected = logits(model, prompts)
    assert len(products) == 6 * (2 * 5 + 1), "keys and values are too small to gain"
    torch.testing.assert_close(expected[0], logits(plain, prompts)[0], atol=0.03, rtol=0)
    assert torch.equal(logits(model, prompts), expected)
    assert_replayed(model)
    for ram in "20MiB", "8MiB", "3MiB":
        model = overspill.load(folder, device="cpu", ram=ram)
        assert torch.equal(logits(model, prompts), expected), ram
    assert tracker_of(model.lm_head.weight).weight.tiling.is_tiled


def test_a_layer_whose_large_matrices_stream_is_replayed_and_obeys_a_write(tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 768, "num_attention_heads": 6}
    config = hf.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    models = [overspill.load(tmp_path, device="cpu", ram=ram) for ram in ("12MiB", "64MiB")]
    before = logits(models[0])
    assert_replayed(models[0])
    read = overspill.report(models[0]).moved_bytes["disk_read"]
    assert torch.equal(logits(models[0]), before)
    assert overspill.report(models[0]).moved_bytes["disk_read"] - read > 6 * 2**20
    for parameter in (p for each in models for p in each.model.layers.parameters()):
        parameter.data.mul_(1.5)
    after = logits(models[0])
    assert torch.equal(after, logits(models[1]))
    assert not torch.equal(after, before)
    for each in models:
        for layer in each.model.layers:
            layer.mlp.up_proj.weight.data = torch.zeros(768, 768, dtype=torch.bfloat16)
    assert torch.equal(logits(models[0]), logits(models[1]))
    assert not torch.equal(logits(models[0]), after)


@pytest.mark.parametrize(
    "case", ["fp32", "fast processor", "gradients", "training", "mode", "autocast"]
)
def test_pytorch_keeps_its_products(case, folder, products, monkeypatch):
    if case == "fast processor":
        monkeypatch.setattr(float_linear, "is_slow_in_pytorch", lambda _: False)
    models = pair(folder, torch.float32 if case == "fp32" else torch.bfloat16)
    logits(models[0], tokens=1)
    if case not in ("fp32", "fast processor"):
        products.clear()
    contexts = {"mode": DoubledProducts(), "autocast": torch.autocast("cpu")}
    with torch.set_grad_enabled(case == "gradients"), contexts.get(case, torch.device("cpu")):
        actual, expected = (each.train(case == "training")(PROMPT).logits for each in models)
    assert torch.equal(actual, expected)
    assert not products
