"""Reading or writing a parameter or gradient, anywhere and at any time, gives the right result."""

import copy
import gc
import io
import multiprocessing
import os
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import overspill
from overspill.deepspeed._loss_scale import LossScale
from overspill.deepspeed._settings import Scaling
from support import (
    MasterAdamW,
    adamw_for,
    assert_identical_weights,
    assert_trains_alike,
    llama,
    mlp,
    pair,
    regression_loss,
    train,
    values_of,
)

READS = {
    "sum": lambda p: p.sum(),
    "slice": lambda p: p[3:9, ::2] + 0,
    "transpose": lambda p: p.T.contiguous(),
    "item": lambda p: p[0, 1].item(),
    "tolist": lambda p: p.tolist(),
    "numpy": lambda p: p.detach().cpu().numpy().copy(),
    "data": lambda p: p.data.clone(),
    "bits": lambda p: p.data.view(torch.int32).clone(),
    "cast": lambda p: p.to(torch.float64),
    "same dtype": lambda p: p.float() is p,
    "reshape": lambda p: p.T.reshape(-1).clone(),
    "chunks": lambda p: [part.clone() for part in p.chunk(3)],
    "geometry": lambda p: (p.stride(), p.is_contiguous(), len(p), p.nbytes),
    "deepcopy": lambda p: copy.deepcopy(p),
}


def back_up_and_restore(p):
    old = p.data
    p.data = p.data + 1
    p.data = old * 0.5


WRITES = {
    "in place": lambda p: p.mul_(0.5),
    "augmented": lambda p: p.__iadd__(0.25),
    "through data": lambda p: p.data.add_(0.1),
    "assign data": lambda p: setattr(p, "data", torch.full_like(p, 0.01)),
    "item": lambda p: p.__setitem__(3, 0.5),
    "view of data": lambda p: p.data.view(-1)[5:50].zero_(),
    "detach": lambda p: p.detach()[:, 2].fill_(1),
    "init": lambda p: nn.init.eye_(p),
    "out": lambda p: torch.mul(p, 2, out=p.data),
    "set": lambda p: p.set_(torch.full_like(p, 0.02)),
    "transpose data": lambda p: setattr(p, "data", p.data.t()),
    "back up and restore": back_up_and_restore,
    "foreach": lambda p: torch._foreach_mul_(list(p.chunk(2)), 0.5),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_reads_give_true_values_and_write_nothing(tight, mode):
    plain, offloaded = pair(mlp(), tight)
    written = overspill.report(offloaded).moved_bytes["disk_written"]
    with mode():
        for name, read in READS.items():
            for layer in (0, 5, 11):
                actual, expected = read(offloaded[layer][0].weight), read(plain[layer][0].weight)
                torch.testing.assert_close(actual, expected, atol=0, rtol=0, msg=name)
    assert overspill.report(offloaded).moved_bytes["disk_written"] == written
    assert repr(plain[0][0].bias.data)[:40] in repr(offloaded[0][0].bias)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES.keys())
def test_writes_between_steps_are_kept(tight, write):
    def run(model):
        optimizer = adamw_for(model)
        train(model, optimizer, regression_loss, range(2))
        with torch.no_grad():
            for layer in model:
                write(layer[0].weight)
        return train(model, optimizer, regression_loss, range(2, 4))

    assert_trains_alike(*pair(mlp(), tight), run=run)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_write_reaches_the_master(tight, dtype):
    plain, offloaded = pair(nn.ParameterList([torch.randn(5000).to(dtype)]), tight)
    reference = MasterAdamW(plain.parameters(), lr=1e-3)
    for model, optimizer in (
        (plain, reference),
        (offloaded, overspill.AdamW(offloaded.parameters())),
    ):
        for step in range(6):
            if step == 3:
                model.load_state_dict({"0": torch.ones(5000)})
                reference.pairs[0][1].fill_(1) if model is plain else None
            model[0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_identical_weights(offloaded, plain)


def test_all_weights_and_gradients_can_be_viewed_at_once(tight):
    results = []
    for model in pair(mlp(), tight):
        regression_loss(model, 0).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        gradients = torch.cat([p.grad.view(-1) for p in model.parameters()])
        results.append((nn.utils.parameters_to_vector(model.parameters()), gradients))
    torch.testing.assert_close(*results, atol=1e-9, rtol=1e-5)


def test_state_dict_follows_the_weights_and_can_be_saved(tight, tmp_path):
    plain, offloaded = pair(mlp(), tight)
    state = offloaded.state_dict()
    safetensors.torch.save_file(state, tmp_path / "weights")
    train(offloaded, None, regression_loss)
    expected = values_of(offloaded)
    assert not torch.equal(expected["0.0.weight"], plain[0][0].weight.cpu())
    safetensors.torch.save_file(state, tmp_path / "weights")
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "weights"), expected, atol=0, rtol=0
    )


def test_copies_and_pickles_are_ordinary_models(tight):
    plain, offloaded = pair(mlp(), tight)
    file = io.BytesIO()
    torch.save(offloaded, file)
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False).to(tight["device"])
    copied = copy.deepcopy(offloaded)
    train(offloaded, None, regression_loss)
    for model in (copied, unpickled):
        assert all(type(p) is nn.Parameter for p in model.parameters())
        assert regression_loss(model, 0) == regression_loss(plain, 0)


GRADIENT_EDITS = {
    "clip by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-4),
    "clip by largest": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e-4, "inf"),
    "divide": lambda model: [p.grad.div_(3) for p in model.parameters()],
    "through data": lambda model: [p.grad.data[0].add_(1e-3) for p in model.parameters()],
    "replace": lambda model: [setattr(p, "grad", p.grad * 2 + 1e-4) for p in model.parameters()],
    "assign data": lambda model: [
        setattr(p.grad, "data", p.grad.data / 4) for p in model.parameters()
    ],
    "add weights": lambda model: [p.grad.add_(p.detach(), alpha=0.1) for p in model.parameters()],
    "foreach": lambda model: torch._foreach_mul_([p.grad for p in model.parameters()], -2.0),
}


@pytest.mark.parametrize("edit", GRADIENT_EDITS.values(), ids=GRADIENT_EDITS.keys())
def test_edits_of_gradients_are_kept(tight, edit):
    def run(model):
        optimizer, norms = adamw_for(model), []
        for step in range(3):
            regression_loss(model, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            edit(model)
            regression_loss(model, step + 1).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
            optimizer.step()
            optimizer.zero_grad()
        return norms

    assert_trains_alike(*pair(mlp(), tight), run=run)


def test_a_gradient_buffer_of_the_users_stays_the_gradient(tight):
    def run(model):
        optimizer, sizes = adamw_for(model), [p.numel() for p in model.parameters()]
        flat = torch.zeros(sum(sizes), device=tight["device"])
        for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
            parameter.grad = part.view(parameter.shape)
        for step in range(3):
            flat.zero_()
            regression_loss(model, step).backward()
            optimizer.step()
        return flat

    assert_trains_alike(*pair(mlp(), tight), run=run)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_mask_after_each_step_keeps_small_updates_elsewhere(tight, dtype):
    model = overspill.offload(nn.ParameterList([torch.ones(5000, dtype=dtype)]), **tight)
    optimizer = overspill.AdamW(model.parameters(), lr=2e-4, weight_decay=0)
    for _ in range(40):
        model[0].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        model[0].data[0] = 2
        model[0].data = model[0].data.clamp(min=0)
    assert model[0][:2].tolist() == [2, torch.tensor(0.992).to(dtype).item()]


def test_calls_that_reach_for_memory_raise_instead_of_reading_garbage(tight, tmp_path):
    model = overspill.offload(mlp(layers=40), **tight)
    weight = model[1][0].weight
    for tensor in (weight, weight.data[2]):
        with pytest.raises(overspill.Error, match=r"1\.0\.weight is offloaded"):
            torch.to_dlpack(tensor)
    with pytest.raises(overspill.Error, match="cannot share memory"):
        weight.data = model[2][0].weight.data
    with pytest.raises(overspill.BudgetError, match="use state_dict"):
        safetensors.torch.save_file(dict(model.named_parameters()), tmp_path / "weights")
    assert train(model, None, regression_loss).isfinite().all()


def test_a_forked_child_gets_an_error(tmp_path):
    model = overspill.offload(mlp(), device="cpu", ram="1MiB", disk=tmp_path)

    def child():
        with pytest.raises(overspill.Error, match="forked process"):
            regression_loss(model, 0)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert train(model, None, regression_loss).isfinite().all()


def test_a_gradient_that_is_kept_keeps_its_values(tight):
    kept = []
    for model in pair(mlp(), tight):
        regression_loss(model, 0).backward()
        first = [p.grad.flatten() for p in model.parameters()]
        model.zero_grad()
        regression_loss(model, 1).backward()
        kept.append((first, [p.grad for p in model.parameters()]))
    torch.testing.assert_close(*kept, atol=0, rtol=0)


def test_autograd_grad(tight):
    plain, offloaded = pair(mlp(), tight)

    def gradients(model):
        penalty = model[0][0].weight.square().sum()
        return torch.autograd.grad(regression_loss(model, 0) + penalty, list(model.parameters()))

    torch.testing.assert_close(gradients(offloaded), gradients(plain))
    assert all(p.grad is None for p in offloaded.parameters())


def test_changing_a_weight_that_backward_needs_is_an_error(tight):
    model = overspill.offload(mlp(), **tight)
    optimizer = adamw_for(model)
    regression_loss(model, 0).backward()
    stale = regression_loss(model, 1)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_what_cannot_be_done_says_so(tight):
    model = overspill.offload(mlp(), **tight)
    weight = model[0][0].weight
    assert model.to(tight["device"]).float() is model
    with pytest.raises(overspill.Error, match=r"0\.0\.weight is offloaded"):
        model.half()
    with pytest.raises(overspill.Error, match="already offloaded"):
        overspill.offload(model, **tight)
    with pytest.raises(overspill.Error, match="reshaped in place"):
        weight.data.t_()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        weight.add_(1)


@pytest.mark.parametrize("make", [mlp, llama])
def test_deleting_a_model_gives_back_threads_and_files(tight, make):
    def held():
        gc.collect()
        names = [(f"/proc/self/task/{task}/comm") for task in os.listdir("/proc/self/task")]
        threads = sum(Path(name).read_text().startswith("spill-") for name in names)
        links = [Path(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return threads, sum(
            link.is_symlink() and "scratch" in str(link.readlink()) for link in links
        )

    before = held()
    model = overspill.offload(make(), **tight)
    train(model, None, regression_loss) if make is mlp else train(model)
    assert all(now > then for now, then in zip(held(), before, strict=True))
    del model
    assert held() == before
    assert os.listdir(tight["disk"]) == []


def test_a_transposed_weight_accumulates_gradients_in_its_own_order(tight):
    stock = mlp()
    stock[0][0].weight.data = stock[0][0].weight.data.T.contiguous().T
    models = pair(stock, tight)
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*layout contract")
            assert_trains_alike(*models, loss=regression_loss, accumulate=2)
    finally:
        torch.set_warn_always(False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_cast_outside_its_block_has_the_values_and_passes_on_the_gradient(tight, dtype):
    results = []
    for model in pair(mlp(), tight):
        weight = model[0][0].weight
        weight.data.mul_(3)
        cast = weight.to(dtype)
        cast.square().sum().backward()
        results.append((cast.detach().clone(), weight.grad.clone()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_commands_clipping_moves_no_gradient(tight):
    plain, offloaded = pair(mlp(), tight)
    for model in plain, offloaded:
        regression_loss(model, 0).backward()
    before = overspill.report(offloaded).moved_bytes
    scale = LossScale(Scaling())
    norms = [scale.unscale_and_clip(model.parameters(), 1e-3) for model in (plain, offloaded)]
    assert overspill.report(offloaded).moved_bytes == before
    assert norms[1] == pytest.approx(norms[0])
    torch.testing.assert_close(offloaded[0][0].weight.grad.clone(), plain[0][0].weight.grad)
