"""Each fault ends in recovery or a typed error, and never in wrong numbers."""

import contextlib
import copy
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import overspill
from support import (
    adamw_for,
    assert_identical_weights,
    assert_trains_alike,
    language_loss,
    llama,
    mlp,
    pair,
    regression_loss,
    train,
)


def scratch_files(folder):
    """They have no names, so they are reached through this process's descriptors."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    return [link for link in links if os.readlink(link).startswith(f"{folder}/")]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("clip", [1.0, None])
@pytest.mark.parametrize("offloaded", [True, False])
def test_a_non_finite_gradient_skips_the_step(tight, bad, clip, offloaded):
    def job(model):
        model = overspill.offload(model, **tight) if offloaded else model.to(tight["device"])
        optimizer = overspill.AdamW(model.parameters())
        train(model, optimizer, regression_loss, range(1))
        return model, optimizer

    model = mlp(layers=6)
    (spared, spared_optimizer), (model, optimizer) = job(copy.deepcopy(model)), job(model)
    (regression_loss(model, 0) + model[3][0].bias[5] * bad).backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.step()
    optimizer.zero_grad()
    train(model, optimizer, regression_loss, range(1, 3))
    train(spared, spared_optimizer, regression_loss, range(1, 3))
    assert_identical_weights(model, spared)


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_the_step_after_an_exception_is_right(tight, when, error):
    model = llama().train()
    model.gradient_checkpointing_enable()
    plain, model = pair(model, tight | {"offload_activations": True})

    def fail(*_):
        raise error

    def interrupted(model):
        optimizer = adamw_for(model)
        train(model, optimizer, steps=range(1))
        layer = model.model.layers[3].mlp
        hook = (
            layer.register_forward_hook if when == "forward" else layer.up_proj.weight.register_hook
        )
        tokens = torch.ones(8, 32, dtype=torch.long, device=tight["device"])
        with hook(fail), pytest.raises(error):
            model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.zero_grad()
        return train(model, optimizer, steps=range(1, 3))

    assert_trains_alike(plain, model, interrupted)


def test_scratch_is_private_and_a_flipped_bit_in_it_is_found(tight):
    model = overspill.offload(mlp(), **tight)
    optimizer = adamw_for(model)
    train(model, optimizer, regression_loss, range(1))
    overspill.report(model)
    (scratch,) = scratch_files(tight["disk"])
    assert scratch.stat().st_mode & 0o777 == 0o600
    with scratch.open("r+b") as file:
        byte = file.read(1)[0]
        file.seek(0)
        file.write(bytes([byte ^ 4]))
        file.flush()
        os.fsync(file.fileno())
    with pytest.raises(overspill.StorageError, match="other bytes than were written"):
        train(model, optimizer, regression_loss, range(2))


def test_a_source_file_that_changes_is_noticed(tight, tmp_path):
    llama().save_pretrained(tmp_path / "model")
    os.utime(tmp_path / "model" / "model.safetensors", (0, 0))
    model = overspill.load(tmp_path / "model", **tight)
    language_loss(model, 0)
    with (tmp_path / "model" / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\0\0")
    with pytest.raises(overspill.FormatError, match=r"model\.safetensors was changed"):
        language_loss(model, 0)


@contextlib.contextmanager
def files_limited_to(count):
    """Python ignores the signal, so a write beyond the limit fails as on a full disk."""
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (count, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


def test_a_step_or_save_that_finds_the_disk_full_can_be_tried_again(tight, tmp_path):
    def run(model):
        optimizer = adamw_for(model)
        loss = regression_loss(model, 0)
        loss.backward()
        if isinstance(optimizer, overspill.AdamW):
            overspill.save(tmp_path / "run", model, extra="whole")
            used = overspill.report(model).peak_bytes["disk"]
            with (
                files_limited_to(used + 2**16),
                pytest.raises(overspill.StorageError, match="Free"),
            ):
                optimizer.step()
        optimizer.step()
        optimizer.zero_grad()
        return train(model, optimizer, regression_loss)

    plain, model = pair(mlp(), tight)
    assert_trains_alike(plain, model, run)
    overspill.report(model)
    with files_limited_to(2**16), pytest.raises(overspill.StorageError, match="Free"):
        overspill.save(tmp_path / "run", model, extra="cut short")
    assert os.listdir(tmp_path / "run") == ["checkpoint.overspill"]
    assert overspill.resume(tmp_path / "run", model) == "whole"


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs a tmpfs")
def test_scratch_on_tmpfs_works_with_a_note(tight):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        plain, model = pair(mlp(), tight | {"disk": folder})
        assert_trains_alike(plain, model, loss=regression_loss)
        assert any("tmpfs" in advice for advice in overspill.report(model).advice)


@pytest.mark.parametrize("io", ["threads", "buffered"])
def test_training_and_resuming_without_io_uring_or_direct_io(tight, tmp_path, monkeypatch, io):
    monkeypatch.setenv("OVERSPILL_IO", io)
    plain, model = pair(mlp(), tight)
    assert_trains_alike(plain, model, loss=regression_loss)
    assert overspill.report(model).features["io"] == "threads"
    resumed = overspill.offload(mlp(), **tight)
    overspill.save(tmp_path / "run", model)
    overspill.resume(tmp_path / "run", resumed)
    assert_identical_weights(resumed, model)


def test_real_kills_and_exits_in_mid_update_lose_nothing(tmp_path):
    program = Path(__file__).parents[1] / "long/kills.py"
    command = [sys.executable, program, "--kills", "6", "--folder", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "6 kills" in result.stdout
