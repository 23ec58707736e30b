"""Small models, and the plain PyTorch training that overspill is compared with."""

import copy
import itertools
import json
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import overspill

VOCABULARY = 128


def llama(dtype=torch.float32, tied=True, layers=6, vocabulary=384):
    """About 1 MiB of weights in fp32."""
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=136,
        num_hidden_layers=layers,
        num_attention_heads=4,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation="eager"
    )


def save_with_tokenizer(folder, texts, dtype=torch.float32):
    llama(dtype).save_pretrained(folder)
    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(texts, vocab_size=300, special_tokens=["<end>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(words.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.save_pretrained(folder)


def mlp(width=160, layers=12):
    """About 1.2 MiB of weights."""
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    )


def pair(model, budgets):
    """The model in memory, and a copy of it offloaded."""
    offloaded = overspill.offload(copy.deepcopy(model), **budgets)
    return model.to(budgets["device"]), offloaded


def device_of(model):
    return next(model.parameters()).device


def seeded(step):
    return torch.Generator().manual_seed(step)


def language_loss(model, step):
    tokens = torch.randint(VOCABULARY, (2, 12), generator=seeded(step)).to(device_of(model))
    return model(input_ids=tokens, labels=tokens).loss


def regression_loss(model, step, width=160):
    inputs = torch.randn(4, width, generator=seeded(step)).to(device_of(model))
    return (model(inputs) - inputs).square().mean()


class MasterAdamW(torch.optim.AdamW):
    """torch.optim.AdamW on fp32 copies of 16-bit weights."""

    def __init__(self, parameters, **settings):
        self.pairs = [(p, p.detach().to(torch.float32, copy=True)) for p in parameters]
        super().__init__([master for _, master in self.pairs], **settings)

    @torch.no_grad()
    def step(self):
        for parameter, master in self.pairs:
            master.grad = None if parameter.grad is None else parameter.grad.float()
        super().step()
        for parameter, master in self.pairs:
            parameter.copy_(master)

    def zero_grad(self):
        for parameter, _ in self.pairs:
            parameter.grad = None


def adamw_for(model, parameters=None, **settings):
    """overspill's optimizer for an offloaded model, and PyTorch's for any other.

    The large eps keeps rounding in tiny gradients from being scaled up into whole steps.
    """
    offloaded = any(type(p) is not nn.Parameter for p in model.parameters())
    kind = overspill.AdamW if offloaded else torch.optim.AdamW
    return kind(parameters or model.parameters(), **{"lr": 1e-3, "eps": 1e-5} | settings)


def train(model, optimizer=None, loss=language_loss, steps=range(4), accumulate=1, clip=0.05):
    """Returns each step's loss and gradient norm."""
    optimizer = optimizer or adamw_for(model)
    history = []
    for step in steps:
        for part in range(accumulate):
            torch.manual_seed(step)
            value = loss(model, 100 * step + part)
            value.backward()
            torch.manual_seed(step)
        norm = nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        history.append((value.item(), norm.item()))
    return torch.tensor(history)


def values_of(model):
    return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


class DoubledProducts(TorchDispatchMode):
    names = "mm.", "addmm."

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        return 2 * result if operator.__name__.startswith(self.names) else result


@torch.no_grad()
def assert_same_tangents(*models):
    """Of one token's logits, in forward mode."""
    token, direction = torch.randn(2, 1, 1, models[0].config.hidden_size)
    tangents = []
    for model in models:
        model.set_attn_implementation("eager")
        model(inputs_embeds=token)  # So that the engine is arranged for decoding.
        with forward_ad.dual_level():
            logits = model(inputs_embeds=forward_ad.make_dual(token, direction)).logits
            tangents.append(forward_ad.unpack_dual(logits).tangent)
    assert all(each.abs().max() > 0.01 for each in tangents)
    torch.testing.assert_close(*tangents, atol=1e-4, rtol=1e-4)


def assert_same_weights(actual, expected, atol=2e-6, rtol=1e-5):
    torch.testing.assert_close(values_of(actual), values_of(expected), atol=atol, rtol=rtol)


def assert_identical_weights(actual, expected):
    assert_same_weights(actual, expected, atol=0, rtol=0)


def assert_trains_alike(plain, offloaded, run=train, **arguments):
    before = values_of(plain)
    expected = run(plain, **arguments)
    torch.testing.assert_close(run(offloaded, **arguments), expected, atol=1e-5, rtol=1e-4)
    assert_same_weights(offloaded, plain)
    moved = max(
        (value - before[name]).abs().max()
        for name, value in values_of(plain).items()
        if value.is_floating_point() and value.numel()
    )
    assert moved > 1e-4, "training changed too little for the comparison to mean anything"


def peak_of(run):
    """The most that PyTorch has allocated on the CPU meanwhile."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/profile.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    sizes = (e["args"]["Bytes"] for e in events if e["name"] == "[memory]")
    return max(itertools.accumulate(sizes, initial=0))
