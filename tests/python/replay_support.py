"""Models that decode, and ways to tell whether their layers were replayed."""

import contextlib
import copy
import inspect

import pytest
import torch
import transformers as hf

import overspill
from gguf_support import tiny_config
from overspill._decoding.replay import layer
from overspill._pool import Handle

PROMPT = torch.arange(3, 203, 10)[None]
# transformers has renamed it.
CACHE = (
    "cache" if "cache" in inspect.signature(hf.LlamaModel.forward).parameters else "past_key_values"
)
LAYERS = ["model.layers.0", "model.layers.1"]


def with_twin(plain, device):
    """In the automatic pool, collecting another test's model would spoil a recording."""
    model = overspill.offload(copy.deepcopy(plain), device=device, pool=overspill.Pool())
    return model, plain.to(device)


def twins(device, architecture="llama", dtype=torch.bfloat16, attention="sdpa", **settings):
    """The model offloaded, with room for all of it, and in plain PyTorch."""
    plain = hf.AutoModelForCausalLM.from_config(
        tiny_config(architecture, **settings), dtype=dtype, attn_implementation=attention
    ).eval()
    with torch.no_grad():
        for parameter in plain.parameters():
            parameter.normal_(parameter.dim() == 1, 0.05)
    return with_twin(plain, device)


def generate(model, prompt=PROMPT, tokens=6, cache=None, **settings):
    if cache is not None:
        settings[CACHE] = cache
    torch.manual_seed(1)
    settings |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "output_logits": True}
    # cuDNN would plan its attention anew for each length.
    kernels = torch.nn.attention.SDPBackend
    usual = [kernels.FLASH_ATTENTION, kernels.EFFICIENT_ATTENTION, kernels.MATH]
    with torch.nn.attention.sdpa_kernel(usual):
        return model.generate(prompt.to(model.device), return_dict_in_generate=True, **settings)


def logits(model, *args, **settings):
    return torch.stack(generate(model, *args, **settings).logits)


def assert_same_bits(model, plain, *args, **settings):
    assert torch.equal(logits(model, *args, **settings), logits(plain, *args, **settings))


def assert_replayed(model):
    report = overspill.report(model)
    assert (report.replayed, report.not_replayed) == (LAYERS, {}), report.not_replayed


def reasons(model):
    return overspill.report(model).not_replayed


@contextlib.contextmanager
def without_replay():
    with pytest.MonkeyPatch.context() as patch:
        # A split pass keeps the engine's attention, as it does for a layer that cannot be replayed.
        patch.setattr(layer.ReplayedLayer, "_replay", lambda *_: layer._NOT_REPLAYED)
        patch.setattr(layer.ReplayedLayer, "_record", lambda _, run, args, kw: run(*args, **kw))
        yield


class _StaticTensors:
    """As a CUDA graph does, it fills the same tensors each time, and reads the same ones."""

    def __call__(self, function):
        with pytest.MonkeyPatch.context() as patch:  # A capture runs nothing.
            for follows_addresses in "pass_ports", "attend":
                patch.setattr(Handle, follows_addresses, lambda *_: None)
            results = function()

        def replay():
            for static, fresh in zip(results, function(), strict=True):
                static.copy_(fresh)

        return replay, results


def imitate_graphs(monkeypatch):
    monkeypatch.setattr(layer, "graphs_for", lambda device: _StaticTensors())
