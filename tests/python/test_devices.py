"""Cards that cannot be used are named; a second card or another allocator does no harm."""

import copy
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import overspill
from conftest import needs_gpu
from support import assert_same_weights, assert_trains_alike, llama, mlp, pair, regression_loss

OLD_DRIVER = "the NVIDIA T4, whose driver runs CUDA up to 12.4"


def machine_with(monkeypatch, card, *, available=False, cuda="13.0", hip=None):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("overspill._torch.devices.describe_card", lambda: card)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(available))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Radeon RX 7900")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)


@pytest.mark.parametrize(
    ("card", "pytorch", "words"),
    [
        (OLD_DRIVER, {}, "CUDA 13.0.*T4.*up to 12.4.*driver 580"),
        (OLD_DRIVER, {"cuda": None}, "without CUDA.*T4"),
        ("an AMD card", {}, "AMD card.*only on NVIDIA"),
        ("an AMD card", {"available": True, "cuda": None, "hip": "7.0"}, "Radeon RX 7900.*ROCm"),
    ],
)
def test_a_card_that_cannot_be_used_is_named(monkeypatch, card, pytorch, words):
    machine_with(monkeypatch, card, **pytorch)
    with pytest.warns(UserWarning, match=f"Computing on the CPU.*{words}"):
        assert overspill.offload(nn.Linear(2, 2)).weight.is_cpu
    with pytest.raises(overspill.Error, match=words):
        overspill.offload(nn.Linear(2, 2), device="cuda")


def test_nothing_is_said_if_there_is_no_card_or_the_cpu_was_chosen(monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        machine_with(monkeypatch, "")
        overspill.offload(nn.Linear(2, 2))
        machine_with(monkeypatch, OLD_DRIVER)
        overspill.offload(nn.Linear(2, 2), device="cpu")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        overspill.offload(nn.Linear(2, 2))


@needs_gpu
def test_the_driver_names_a_real_card():
    assert torch.cuda.get_device_name() in overspill._native.describe_card()


@needs_gpu
def test_data_parallel_runs_each_share_in_turn(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(160), mlp())
    plain, offloaded = pair(model, {"device": "cuda", "gpu": "512KiB", "disk": tmp_path})
    wrapped = nn.DataParallel(offloaded, device_ids=[0, 0])

    def loss(model, step):
        def in_halves(x):
            second = torch.func.functional_call(
                plain, {name: b.clone() for name, b in plain.named_buffers()}, x[2:]
            )
            return torch.cat([plain(x[:2]), second])

        run = in_halves if model is plain else wrapped
        return regression_loss(mock.Mock(side_effect=run, parameters=model.parameters), step)

    with pytest.warns(UserWarning, match="torchrun"):
        assert_trains_alike(plain, offloaded, loss=loss)


@needs_gpu
@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize(("kind", "batch"), [("transformers", 4), ("overspill", 2)])
def test_a_trainer_that_sees_two_cards_trains_on_one(tmp_path, monkeypatch, kind, batch):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(99, (16, 12))]

    def run(kind, model, batch, cards):
        args = transformers.TrainingArguments(
            tmp_path, max_steps=3, per_device_train_batch_size=batch, learning_rate=1e-3
        )
        args.adam_epsilon, args.save_strategy, args._n_gpu = 1e-4, "no", cards
        kind(model, args, train_dataset=rows).train()

    plain = llama().cuda()
    offloaded = overspill.offload(copy.deepcopy(plain), gpu="512KiB")
    run(transformers.Trainer, plain, batch, 1)
    parallel = sys.modules["torch.nn.parallel.data_parallel"]
    monkeypatch.setattr(parallel, "_get_all_device_indices", lambda: [0, 0])
    with pytest.warns(UserWarning, match="torchrun"):
        run(sys.modules[kind].Trainer, offloaded, 2, 2)
    assert_same_weights(offloaded, plain, atol=1e-5)


@needs_gpu
def test_training_under_cudas_own_allocator(tmp_path):
    script = f"""
import overspill, support, torch, transformers
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
support.llama().save_pretrained({str(tmp_path)!r})
for gpu in ("auto", "512KiB"):
    plain = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}).cuda()
    support.assert_trains_alike(plain, overspill.load({str(tmp_path)!r}, gpu=gpu))
"""
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    command = [sys.executable, "-c", script]
    subprocess.run(command, env=os.environ | allocator, cwd=Path(__file__).parent, check=True)
