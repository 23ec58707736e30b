"""Any model trains as in plain PyTorch, with weights and state on disk and no code of its own."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import overspill
from support import (
    adamw_for,
    assert_identical_weights,
    assert_trains_alike,
    device_of,
    language_loss,
    llama,
    mlp,
    pair,
    regression_loss,
    seeded,
    train,
)

TEXT = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
GATED = TEXT | {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
SPEECH = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
SPEECH |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "num_mel_bins": 8}
SPEECH |= {"max_source_positions": 10, "pad_token_id": 0, "decoder_start_token_id": 1}


def noise(model, step, *shape):
    return torch.randn(*shape, generator=seeded(step)).to(device_of(model))


def speech_loss(model, step):
    labels = torch.randint(2, 99, (2, 6), generator=seeded(step)).to(device_of(model))
    return model(noise(model, step, 2, 8, 20), labels=labels).loss


def image_loss(model, step):
    labels = torch.tensor([0, 1, 1, 0], device=device_of(model))
    return model(noise(model, step, 4, 3, 32, 32), labels=labels).loss


PUBLISHED = {
    "Llama": (hf.LlamaForCausalLM, GATED, language_loss),
    "Qwen3": (hf.Qwen3ForCausalLM, GATED, language_loss),
    "Gemma": (hf.GemmaForCausalLM, GATED, language_loss),
    "GPT-2": (hf.GPT2LMHeadModel, TEXT, language_loss),
    "OPT": (
        hf.OPTForCausalLM,
        TEXT | {"ffn_dim": 128, "max_position_embeddings": 64},
        language_loss,
    ),
    "Mamba": (hf.MambaForCausalLM, TEXT | {"num_hidden_layers": 5}, language_loss),
    "Mixtral": (hf.MixtralForCausalLM, GATED | {"intermediate_size": 32}, language_loss),
    "BERT": (hf.BertForMaskedLM, TEXT | {"intermediate_size": 128}, language_loss),
    "T5": (
        hf.T5ForConditionalGeneration,
        {
            "vocab_size": 256,
            "d_model": 64,
            "d_ff": 128,
            "d_kv": 16,
            "num_heads": 4,
            "num_layers": 2,
            "decoder_start_token_id": 0,
        },
        language_loss,
    ),
    "Whisper": (
        hf.WhisperForConditionalGeneration,
        SPEECH | {"vocab_size": 256, "d_model": 64},
        speech_loss,
    ),
    "ViT": (
        hf.ViTForImageClassification,
        TEXT | {"intermediate_size": 128, "image_size": 32},
        image_loss,
    ),
    "ResNet": (
        hf.ResNetForImageClassification,
        {
            "embedding_size": 16,
            "hidden_sizes": [32, 48],
            "depths": [4, 4],
            "layer_type": "basic",
            # Rounding can flip a ReLU, and then even PyTorch's own two AdamW kernels disagree.
            "hidden_act": "silu",
        },
        image_loss,
    ),
}


@pytest.fixture(autouse=True)
def repeatable_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def unclipped(model, loss):
    """Sums in another order would change the clipping factor, which some models amplify."""
    return train(model, adamw_for(model, eps=1e-3), loss, steps=range(3), clip=1e9)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_architectures(tight, tmp_path, name):
    kind, settings, loss = PUBLISHED[name]
    kind(kind.config_class(**settings)).save_pretrained(tmp_path / "model")
    plain = kind.from_pretrained(tmp_path / "model").to(tight["device"]).train()
    offloaded = overspill.load(tmp_path / "model", **tight).train()
    assert overspill.report(offloaded).moved_bytes["disk_written"] == 0
    assert_trains_alike(plain, offloaded, run=unclipped, loss=loss)
    placement = overspill.report(offloaded).placement_bytes
    assert placement["weights"]["disk"] > 0 < placement["optimizer"]["disk"]
    offloaded.save_pretrained(tmp_path / "out")
    assert_identical_weights(kind.from_pretrained(tmp_path / "out"), offloaded)


class Irregular(nn.Module):
    """No container, a layer called twice, branches on data, and weights used from outside."""

    def __init__(self):
        super().__init__()
        self.first, self.twice = nn.Linear(160, 157), nn.Linear(157, 157)
        self.left, self.right, self.unused = (nn.Linear(157, 157) for _ in range(3))
        self.head = nn.Linear(157, 160, bias=False)
        self.attention = nn.MultiheadAttention(160, 4)
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.empty(0))
        self.table = nn.ParameterList([torch.randn(157), torch.randn(3, 160)])

    def forward(self, x):
        y = self.twice(self.twice(self.first(x)).tanh()) * self.scalar + self.table[0]
        y = self.left(y) if x[0, 0] > 0 else self.right(y)
        y = y @ self.head.weight.T + functional.linear(y, self.first.weight.t()) + self.table[1][1]
        return self.attention(y, y, y)[0] + self.empty.sum()


class MixedDTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.precise = nn.Linear(160, 160, dtype=torch.float64)
        self.frozen = nn.Linear(160, 160, dtype=torch.bfloat16).requires_grad_(False)
        self.order = nn.Parameter(torch.randperm(160), requires_grad=False)

    def forward(self, x):
        x = self.frozen(x.bfloat16()).float()[:, self.order]
        return self.precise(self.body(x).double()).float()


class Convolutions(nn.Sequential):
    def __init__(self):
        layers = [nn.Conv2d(n, 48, 3, padding=1) for n in (10, *[48] * 7)]
        super().__init__(*layers, nn.BatchNorm2d(48), nn.Conv2d(48, 10, 1))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return super().forward(x.view(4, 10, 4, 4)).reshape(4, 160)


class Translator(nn.Transformer):
    def __init__(self):
        super().__init__(80, 4, 2, 2, 128, batch_first=True)

    def forward(self, x):
        return super().forward(x.view(2, 4, 80), x.view(2, 4, 80).flip(1)).reshape(4, 160)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.cell, self.out = mlp(), nn.LSTM(160, 24, 2), nn.Linear(24, 160)

    def forward(self, x):
        return self.out(self.cell(self.body(x))[0])


class SelfChanging(nn.Module):
    """Writes its own weights as it runs, and keeps a view of one."""

    class Layer(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(-0.05, 0.05)
            self.bias.data.mul_(0.9)
            return super().forward(x)

    class Leaky(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.bias[:80]

    def __init__(self):
        super().__init__()
        self.leaky = self.Leaky(160, 160)
        self.layers = nn.Sequential(*(self.Layer(160, 160) for _ in range(8)))
        self.lookup = nn.Embedding(10, 160, max_norm=1.0)

    def forward(self, x):
        with torch.no_grad():
            self.leaky(x)[1].add_(0.01)
        return self.layers(x + self.lookup(torch.arange(4, device=x.device)) + self.leaky(x)[0])


class Parametrized(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.utils.parametrizations.weight_norm(nn.Linear(160, 160)) for _ in range(8))
        )


@pytest.mark.parametrize(
    "kind",
    [Irregular, MixedDTypes, Convolutions, Translator, Recurrent, SelfChanging, Parametrized],
)
def test_hand_written_modules(tight, kind):
    plain, offloaded = pair(kind(), tight)
    assert_trains_alike(plain, offloaded, run=unclipped, loss=regression_loss)
    assert overspill.report(offloaded).placement_bytes["weights"]["disk"] > 0
    for ours, theirs in zip(offloaded.parameters(), plain.parameters(), strict=True):
        assert ours.stride() == theirs.stride()


def test_writes_inside_a_block_are_kept_in_inference_mode(tight):
    plain, offloaded = pair(SelfChanging(), tight)
    with torch.inference_mode():
        for model in (plain, offloaded, plain, offloaded):
            regression_loss(model, 0)
    assert_identical_weights(offloaded, plain)


def test_a_layer_skipped_on_alternate_steps_is_not_updated_then(tight):
    def loss(model, step):
        layers = [layer for i, layer in enumerate(model) if (i + step // 100) % 2 or i > 6]
        return regression_loss(nn.Sequential(*layers), step)

    assert_trains_alike(*pair(mlp(), tight), loss=loss)


def test_an_expert_that_gets_no_token_is_not_updated(tight):
    def loss(model, step):
        return regression_loss(model[step // 100 % 3], step)

    plain, offloaded = pair(nn.ModuleList(mlp(layers=3) for _ in range(4)), tight)
    idle = copy.deepcopy(plain[3])
    assert_trains_alike(plain, offloaded, loss=loss)
    assert_identical_weights(offloaded[3], idle)


def test_a_loss_that_reads_the_heads_weight(tight):
    def loss(model, step):
        tokens = torch.randint(99, (2, 12), generator=seeded(step)).to(tight["device"])
        logits = model.model(tokens).last_hidden_state @ model.lm_head.weight.T
        return (
            functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
            + model.lm_head.weight.norm()
        )

    assert_trains_alike(*pair(llama(), tight), loss=loss)


@pytest.mark.parametrize("blocks", [[], nn.Linear, ["LlamaMLP", "model.layers.0.self_attn"]])
def test_any_choice_of_blocks_is_right(tight, blocks):
    assert_trains_alike(*pair(llama(), tight | {"blocks": blocks}))


def test_a_block_that_is_not_there_is_named(tight):
    with pytest.raises(overspill.Error, match="blocks names 'Absent'"):
        overspill.offload(mlp(), blocks=["Absent"], **tight)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("nested", [True, False])
def test_pytorchs_encoder_treats_padding_as_it_does_in_memory(tight, mode, nested):
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 6, nn.LayerNorm(64), enable_nested_tensor=nested)
    rows = torch.randn(3, 8, 64, device=tight["device"])
    is_padding = (torch.arange(8) >= torch.tensor([[7], [3], [1]])).to(rows.device)
    models = pair(encoder.eval(), tight)
    with mode():
        outputs = [model(rows, src_key_padding_mask=is_padding) for model in models]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    assert outputs[1][1, 3:].eq(0).all() == (nested and mode is not torch.enable_grad)


class Doubling(nn.TransformerEncoder):
    def forward(self, rows, **masks):
        return super().forward(2 * rows, **masks)


def encoder_layer():
    return nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)


# For these masks, PyTorch's fused code gives other values than its general code.
FUSED = {
    "subclass": (
        lambda: Doubling(encoder_layer(), 3),
        lambda model, x, mask: model(x, src_key_padding_mask=mask[:2]),
    ),
    "with a decoder": (
        lambda: nn.Transformer(128, 4, 2, 2, 256, batch_first=True),
        lambda model, x, mask: model(x, x, src_key_padding_mask=mask[:2]),
    ),
    "layer": (encoder_layer, lambda model, x, mask: model(x, src_key_padding_mask=mask[1:])),
    "nested rows": (
        encoder_layer,
        lambda model, x, _: model(torch.nested.nested_tensor([x[0], x[1, :3]])).unbind(),
    ),
    "attention": (
        lambda: nn.MultiheadAttention(128, 4, batch_first=True),
        lambda model, x, mask: model(x, x, x, key_padding_mask=mask[1:], need_weights=False)[0],
    ),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", FUSED)
@torch.no_grad()
def test_attention_takes_pytorchs_fused_paths(tight, name):
    make, call = FUSED[name]
    rows = torch.randn(2, 8, 128, device=tight["device"])
    is_padding = (torch.arange(8) >= torch.tensor([[8], [3], [0]])).to(rows.device)
    plain, offloaded = pair(make().eval(), tight | {"gpu": "1MiB"})
    for model in (offloaded, copy.deepcopy(offloaded)):
        outputs = call(model, rows, is_padding), call(plain, rows, is_padding)
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_a_compiled_encoder(tight):
    torch.compiler.reset()
    rows = torch.randn(2, 8, 128, device=tight["device"])
    layer = nn.TransformerEncoderLayer(128, 4, 64, dropout=0, batch_first=True)
    plain, offloaded = pair(nn.TransformerEncoder(layer, 2), tight | {"gpu": "2MiB", "ram": "2MiB"})
    offloaded.compile(backend="aot_eager")
    torch.testing.assert_close(offloaded(rows), plain(rows), atol=1e-4, rtol=1e-4)
