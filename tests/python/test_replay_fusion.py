"""Chains of operators become one kernel each, with PyTorch's bits."""

import collections
import operator

import pytest
import torch
import transformers as hf

import overspill
from conftest import needs_gpu
from gguf_support import tiny_gguf
from overspill._decoding.replay import fusion, recording, together
from overspill._torch import dispatch
from replay_support import (
    assert_replayed,
    assert_same_bits,
    imitate_graphs,
    logits,
    reasons,
    twins,
    without_replay,
)

OVERLOADS = (
    "mm.default",
    "add.Tensor",
    "mean.dim",
    "rsqrt.default",
    "cat.default",
    "neg.default",
    "silu.default",
)
NAMES = {
    id(dispatch.entry_of(operator.attrgetter(each)(torch.ops.aten))): each.partition(".")[0]
    for each in OVERLOADS
}


@pytest.fixture
def operators(monkeypatch):
    """How often each is in the programs that passed their check."""
    found, repeats = collections.Counter(), recording.repeats
    fused = []

    def fuse(*args):
        fused.append(fusion.fused(*args))
        return fused[-1]

    def check(*args):
        assert repeats(*args)
        found.update(NAMES.get(id(step.function)) for step in fused.pop().steps)
        return True

    monkeypatch.setattr(recording, "fused", fuse)
    monkeypatch.setattr(recording, "repeats", check)
    return found


@pytest.mark.parametrize(
    ("dtype", "rows", "width"),
    [(torch.bfloat16, 1, 2048), (torch.float16, 3, 256), (torch.float32, 16, 1280)],
)
def test_norms_rotations_and_gates(device, operators, dtype, rows, width):
    model, plain = twins(device, "qwen3", dtype, hidden_size=width, intermediate_size=300)
    assert_same_bits(model, plain, torch.randint(3, 200, (rows, 17)))
    assert_replayed(model)
    assert not operators.keys() & {"mean", "rsqrt", "cat", "neg"}
    assert (operators["mm"], operators["silu"]) == (14, 2 * (device == "cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scaled_residuals(device, operators, dtype):
    assert_same_bits(*twins(device, "granite", dtype))
    assert (operators["mm"], operators["add"]) == (14, 0)


def test_kernels_that_do_not_wait_for_each_other_share_a_launch(device, tmp_path, monkeypatch):
    if device == "cpu":
        imitate_graphs(monkeypatch)
    counts, launch = [], together._launch
    monkeypatch.setattr(together, "_launch", lambda *a: counts.append(len(a[1])) or launch(*a))
    path = tiny_gguf("qwen3").write(tmp_path / "model.gguf")
    model = overspill.load(path, device=device, dtype=torch.bfloat16, pool=overspill.Pool())
    replayed = logits(model)
    assert_replayed(model)
    # Queries, keys and values; the norms of two of those; their rotations; the gate and up.
    assert counts[-4:] == [3, 2, 2, 2]
    with without_replay():
        assert torch.equal(replayed, logits(model))


def test_a_sum_whose_order_is_unknown_is_left_to_pytorch(device, operators, monkeypatch):
    monkeypatch.setattr(fusion, "order_of_sums", lambda *_: None)
    assert_same_bits(*twins(device), torch.randint(3, 200, (2, 17)))
    assert (operators["mean"], operators["rsqrt"]) == (4, 0)


@pytest.mark.parametrize("kind", [hf.Gemma3TextConfig, hf.Olmo2Config])
def test_norms_that_round_after_their_weight(device, operators, kind):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 256, "head_dim": 64}
    config = kind(num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, **sizes)
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval())
        for parameter in models[-1].parameters():
            parameter.data.normal_(0, 0.3)
    assert_same_bits(overspill.offload(models[0], device=device), models[1].to(device))
    assert operators["mm"] > 0 == operators["rsqrt"]


def test_a_kernel_that_gives_other_bits_is_not_used(device, monkeypatch):
    kernel = fusion.kernel
    monkeypatch.setattr(fusion, "kernel", lambda *a: lambda *b: kernel(*a)(*b) * 1.01)
    model, plain = twins(device)
    assert_same_bits(model, plain)
    assert_replayed(model)


@needs_gpu
def test_a_capture_that_fails_leaves_the_gpu_usable(monkeypatch):
    def waiting(*description):
        run = kernel(*description)
        return lambda *operands: (operands[0].sum().item(), run(*operands))[1]

    kernel = fusion.kernel
    model, plain = twins("cuda")
    with monkeypatch.context() as patch:
        patch.setattr(fusion, "kernel", waiting)
        assert_same_bits(model, plain, do_sample=True)
    assert [why[:25] for why in reasons(model).values()] == ["CUDA could not capture it"] * 2
    torch.cuda.empty_cache()
    assert_same_bits(model, plain, tokens=12, do_sample=True)
    assert_replayed(model)
