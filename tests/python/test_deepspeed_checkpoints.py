"""The engine's saves, and load_checkpoint."""

import os
from unittest import mock

import pytest
import torch

import overspill
import overspill.deepspeed as deepspeed
from deepspeed_support import (
    ADAM,
    RATES,
    config_for,
    loss_of,
    own_process_group,  # noqa: F401
    run_engine,
    start,
)
from overspill._checkpoint import live
from support import assert_identical_weights, mlp
from test_saves import copies_at_each_file_operation

pytestmark = pytest.mark.usefixtures("own_process_group")


def progress(engine):
    scale = engine.optimizer.cur_scale
    return engine.global_steps, engine.global_samples, engine.skipped_steps, scale, engine.get_lr()


@pytest.mark.parametrize("job", ["fp16", "the script's optimizer and scheduler"])
def test_a_resumed_run_is_the_uninterrupted_one(tight, tmp_path, job):
    def fresh():
        model = mlp(layers=2)
        if job == "fp16":
            fp16 = {"enabled": True, "initial_scale_power": 23, "loss_scale_window": 2}
            return start(model, tight, fp16=fp16)
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 7])
        config = config_for(tight, bf16={"enabled": True})
        return deepspeed.initialize(None, model, optimizer, lr_scheduler=scheduler, config=config)[
            0
        ]

    whole, resumed = fresh(), fresh()
    run_engine(whole, range(6))
    assert job != "fp16" or 0 < whole.skipped_steps < 6
    assert whole.save_checkpoint(tmp_path / "saved", client_state={"epoch": 3})
    assert (tmp_path / "saved" / "latest").read_text() == "global_step6"

    resumed.backward(loss_of(resumed, 0))  # Loading must drop this half of a step.
    resumed.step()
    path, client_state = resumed.load_checkpoint(tmp_path / "saved")
    assert (path, client_state) == (str(tmp_path / "saved" / "global_step6"), {"epoch": 3})
    for engine in (whole, resumed):
        run_engine(engine, range(6, 10))
    assert progress(resumed) == progress(whole)
    assert_identical_weights(resumed, whole)


def test_tags_and_partial_loads(tight, tmp_path):
    engine = start(mlp(layers=2), tight)
    engine.save_checkpoint(tmp_path, tag=0)
    run_engine(engine, range(3))
    engine.save_checkpoint(tmp_path, "best", save_latest=False)

    def loaded(**choices):
        other = start(mlp(layers=2), tight)
        other.load_checkpoint(tmp_path, "best", **choices)
        assert_identical_weights(other, engine)
        return other.global_steps, bool(other.optimizer.state), other.lr_scheduler.get_last_lr()

    assert loaded() == (3, True, [RATES[3]])
    assert loaded(load_optimizer_states=False) == (3, False, [RATES[3]])
    assert loaded(load_lr_scheduler_states=False) == (3, True, [RATES[0]])
    assert loaded(load_module_only=True) == (0, False, [RATES[0]])
    assert start(mlp(layers=2), tight).load_checkpoint(tmp_path) == (str(tmp_path / "0"), {})
    with pytest.raises(overspill.FormatError, match="worst"):
        engine.load_checkpoint(tmp_path, "worst")


def test_folders_without_a_checkpoint_of_ours(tight, tmp_path):
    engine = start(mlp(layers=2), tight)
    with pytest.warns(UserWarning, match="nothing is loaded"):
        assert engine.load_checkpoint(tmp_path / "new") == (None, None)
    (tmp_path / "latest").write_text("global_step5\n")
    (tmp_path / "global_step5").mkdir()
    (tmp_path / "global_step5" / "mp_rank_00_model_states.pt").touch()
    with pytest.raises(overspill.FormatError, match=r"saved by DeepSpeed.*zero_to_fp32"):
        engine.load_checkpoint(tmp_path)


def save_as(value, engine, folder, tag):
    """Marks the weights and the client state with `value`."""
    for parameter in engine.parameters():
        parameter.data.fill_(value)
    engine.save_checkpoint(folder, tag, {"mark": value})
    engine.save_16bit_model(folder)


def marks_in(folder, engine):
    """Those in the latest checkpoint, and those in the file of weights."""
    _, state = engine.load_checkpoint(folder)
    resumed = {state["mark"], *(int(p.detach().mean()) for p in engine.parameters())}
    return resumed, {int(w.mean()) for w in torch.load(folder / "pytorch_model.bin").values()}


@pytest.mark.parametrize("tag", ["first", "second"])
def test_a_kill_at_each_file_operation_of_the_engines_saves(tmp_path, tag):
    engine, out = start(mlp(width=8, layers=2), {"device": "cpu"}), tmp_path / "out"
    save_as(21, engine, out, "first")

    def with_a_kill_on_each_side(stock):
        def write(*args):
            (out / "latest").read_text()
            result = stock(*args)
            (out / "latest").read_text()
            return result

        return write

    with (
        mock.patch.object(live, "write_sections", with_a_kill_on_each_side(live.write_sections)),
        mock.patch.object(torch, "save", with_a_kill_on_each_side(torch.save)),
    ):
        copies = copies_at_each_file_operation(out, lambda: save_as(22, engine, out, tag))
    found = [marks_in(folder, engine) for folder in (*copies, out)]
    stages = [({21}, {21}), ({22}, {21}), ({22}, {22})]
    assert found == sorted(found, key=stages.index) and all(stage in found for stage in stages)
    for folder in copies:
        save_as(23, engine, folder, tag)
        assert marks_in(folder, engine) == ({23}, {23})
        assert set(os.listdir(folder)) == {"first", tag, "latest", "pytorch_model.bin"}


@pytest.mark.parametrize(
    ("cause", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, overspill.StorageError)]
)
def test_weights_that_are_half_written_leave_the_old_ones(tmp_path, cause, raised):
    engine, out = start(mlp(width=8, layers=2), {"device": "cpu"}), tmp_path / "out"
    save_as(21, engine, out, "first")

    def write_half(_, file):
        file.write(b"PK")
        raise cause

    with mock.patch.object(torch, "save", write_half), pytest.raises(raised):
        save_as(22, engine, out, "first")
    assert marks_in(out, engine) == ({22}, {21})
    assert set(os.listdir(out)) == {"first", "latest", "pytorch_model.bin"}
