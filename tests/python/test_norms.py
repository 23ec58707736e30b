"""Fused RMS norms, against the models' own."""

import copy

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import overspill
from overspill._models.norms import fuse_norms
from support import llama


class ClampedRMSNorm(LlamaRMSNorm):
    def forward(self, values):
        return super().forward(values.clamp(-1000, 1000))


class HalvedRMSNorm(LlamaRMSNorm):
    def forward(self, values):
        return super().forward(values) / 2


class GatedRMSNorm(LlamaRMSNorm):
    def forward(self, values, gate=None):
        return super().forward(values) * (values if gate is None else gate).sigmoid()


USUAL = LlamaRMSNorm, GptOssRMSNorm, Gemma3RMSNorm


@pytest.mark.parametrize("kind", [*USUAL, ClampedRMSNorm, HalvedRMSNorm, GatedRMSNorm])
def test_only_the_usual_formula_is_fused_and_results_differ_by_rounding(kind, device, monkeypatch):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), kind(64)).bfloat16()
    torch.nn.init.normal_(model[1].weight, std=0.5)
    oracle, inputs = copy.deepcopy(model).float(), torch.randn(3, 5, 64).bfloat16()
    fuse_norms(overspill.offload(model, device=device))
    calls, stock = [], torch.nn.functional.rms_norm
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda *a: calls.append(1) or stock(*a))

    def results(of, values):
        outputs = of(values)
        outputs.float().sin().sum().backward()
        return [each.float().cpu() for each in (outputs, *(p.grad for p in of.parameters()))]

    found, expected = results(model, inputs.to(device)), results(oracle, inputs.float())
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert len(calls) == (kind in USUAL)


def test_norms_stay_fused_when_a_change_of_mode_resets_their_methods(tmp_path, monkeypatch):
    llama(torch.bfloat16, layers=1).save_pretrained(tmp_path)
    model = overspill.load(tmp_path, device="cpu", ram="1MiB")
    if not getattr(model, "use_kernels", False):
        pytest.skip("this transformers uses no kernels by default")
    fuse_norms(model)
    calls, stock = [], torch.nn.functional.rms_norm
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda *a: calls.append(1) or stock(*a))
    tokens = torch.arange(8)[None]
    expected = model(tokens).logits
    for trains in (True, False, True):
        calls.clear()
        assert torch.equal(model.train(trains)(tokens).logits, expected)
        assert len(calls) == 3
