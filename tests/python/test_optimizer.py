"""overspill.AdamW behaves as torch.optim.AdamW does."""

import copy
import io
import resource

import pytest
import torch
from torch import nn

import overspill
from support import (
    MasterAdamW,
    adamw_for,
    assert_identical_weights,
    assert_same_weights,
    assert_trains_alike,
    llama,
    mlp,
    pair,
    regression_loss,
    train,
)


def test_defaults_are_pytorchs():
    parameters = list(mlp().parameters())
    ours, theirs = overspill.AdamW(parameters), torch.optim.AdamW(parameters)
    assert isinstance(ours, torch.optim.Optimizer)
    assert ours.defaults.items() <= theirs.defaults.items()


def test_groups_frozen_parameters_and_a_scheduler(tight):
    def run(model):
        model[3].requires_grad_(False)
        groups = [
            {"params": model[:6].parameters(), "weight_decay": 0.5, "betas": (0.5, 0.9)},
            {"params": model[6:].parameters(), "lr": 3e-3, "maximize": True},
        ]
        optimizer = adamw_for(model, groups)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        history = []
        for step in range(4):
            model[3].requires_grad_(step >= 2)
            model[7].requires_grad_(step != 1)
            history.append(train(model, optimizer, regression_loss, [step], accumulate=step + 1))
            scheduler.step()
        return history

    assert_trains_alike(*pair(mlp(), tight), run=run)


@pytest.mark.parametrize("habit", ["model", "to zero", "never", "skip step", "two steps"])
def test_ways_of_clearing_gradients(tight, habit):
    def run(model):
        optimizer = adamw_for(model)
        for step in range(4):
            if habit != "to zero" or step != 2:
                regression_loss(model, step).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            if habit != "skip step" or step != 1:
                optimizer.step()
            if habit == "two steps":
                optimizer.step()
            if habit == "model":
                model.zero_grad()
            elif habit != "never":
                optimizer.zero_grad(set_to_none=habit != "to zero")

    assert_trains_alike(*pair(mlp(), tight), run=run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_was_never_offloaded(device, dtype):
    plain = torch.nn.ParameterList(torch.randn(n).to(device, dtype) for n in (1, 777, 70_000))
    model = copy.deepcopy(plain)
    addresses = [p.data_ptr() for p in model]
    for each, kind in ((plain, MasterAdamW), (model, overspill.AdamW)):
        optimizer = kind(each.parameters(), lr=1e-2)
        for step in range(5):
            for parameter in each:
                parameter.grad = torch.linspace(-1, step, len(parameter)).to(device, dtype)
            optimizer.step()
    assert_same_weights(model, plain, rtol=torch.finfo(dtype).eps * 4)
    assert addresses == [p.data_ptr() for p in model]
    report = overspill.report(model)
    assert report.placement_bytes["optimizer"]["ram"] >= 8 * 70_778
    assert report.peak_bytes["gpu"] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_resuming_from_state_dicts_under_other_budgets(tight, dtype):
    first = overspill.offload(llama(dtype), **tight)
    optimizer = adamw_for(first)
    train(first, optimizer, steps=range(2))
    file = io.BytesIO()
    torch.save((first.state_dict(), optimizer.state_dict()), file)
    train(first, optimizer, steps=range(2, 4))

    second = overspill.offload(llama(dtype), device=tight["device"])
    optimizer = adamw_for(second, lr=1.0)
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    second.load_state_dict(weights)
    optimizer.load_state_dict(state)
    train(second, optimizer, steps=range(2, 4))
    assert_identical_weights(second, first)


def test_state_saved_by_pytorch_is_taken_over(tight):
    plain = llama().to(tight["device"])
    theirs = adamw_for(plain)
    train(plain, theirs, steps=range(2))
    offloaded = overspill.offload(copy.deepcopy(plain), **tight)
    ours = adamw_for(offloaded)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(plain, theirs, steps=range(2, 4))
    train(offloaded, ours, steps=range(2, 4))
    assert_same_weights(offloaded, plain)


def test_replacing_and_editing_the_state(tight):
    def run(model):
        optimizer = adamw_for(model)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))  # Before the first step.
        train(model, optimizer, regression_loss, range(2))
        first, second, third = (optimizer.state[layer[0].weight] for layer in model[:3])
        first["exp_avg"] = torch.ones_like(first["exp_avg"]) * 1e-4
        second["exp_avg_sq"].mul_(4)
        third["step"].zero_()
        train(model, optimizer, regression_loss, range(2, 4))
        return first["exp_avg"]

    assert_trains_alike(*pair(mlp(), tight), run=run)


def test_state_of_another_model_is_refused(tight):
    other = mlp(width=8)
    theirs = adamw_for(other)
    train(other, theirs, lambda model, step: regression_loss(model, step, 8))
    with pytest.raises(overspill.FormatError, match=r"exp_avg of parameter 0 has shape \[8, 8\]"):
        adamw_for(overspill.offload(mlp(), **tight)).load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_optimizers_take_turns_on_the_same_parameters(tight, dtype):
    def run(model):
        first = adamw_for(model)
        ours = {"moments_dtype": dtype} if isinstance(first, overspill.AdamW) else {}
        optimizers = first, adamw_for(model, betas=(0.5, 0.9), **ours)
        return [train(model, optimizers[step % 2], regression_loss, [step]) for step in range(5)]

    plain, offloaded = pair(mlp(), tight)
    torch.testing.assert_close(run(offloaded), run(plain), atol=1e-5, rtol=1e-3)
    assert_same_weights(offloaded, plain, atol=2e-6 if dtype == torch.float32 else 2e-5)


def test_an_optimizer_goes_on_after_its_model_is_offloaded(tight):
    plain = mlp().to(tight["device"])
    model = copy.deepcopy(plain)
    jobs = (plain, adamw_for(plain)), (model, overspill.AdamW(model.parameters(), eps=1e-5))
    for job in jobs:
        train(*job, regression_loss, range(2))
    overspill.offload(model, **tight)
    for job in jobs:
        train(*job, regression_loss, range(2, 4))
    assert_same_weights(model, plain)


def test_one_tensor_as_the_state_of_two_parameters_is_refused(tight):
    model = overspill.offload(mlp(), **tight)
    train(model, optimizer := adamw_for(model), regression_loss, [0])
    first, second = (optimizer.state[layer[0].weight] for layer in model[:2])
    first["exp_avg"] = second["exp_avg"]
    with pytest.raises(overspill.Error, match="Give each a clone"):
        train(model, optimizer, regression_loss, [1])


def test_an_optimizer_made_before_offloading(tight):
    plain = mlp()
    offloaded = copy.deepcopy(plain)
    optimizer = overspill.AdamW(offloaded.parameters(), eps=1e-5)
    train(overspill.offload(offloaded, **tight), optimizer, regression_loss)
    train(plain.to(tight["device"]), None, regression_loss)
    assert_same_weights(offloaded, plain)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="lr=-1"):
        overspill.AdamW(mlp().parameters(), lr=-1)
    with pytest.raises(overspill.Error, match="amsgrad"):
        overspill.AdamW(mlp().parameters(), amsgrad=True)


def test_bf16_moments_are_smaller_and_follow_fp32_ones(tight):
    model = mlp()
    models = [overspill.offload(copy.deepcopy(model), **tight) for _ in range(2)]
    optimizers = [adamw_for(models[0]), adamw_for(models[1], moments_dtype=torch.bfloat16)]
    histories = [
        train(m, o, regression_loss, range(8)) for m, o in zip(models, optimizers, strict=True)
    ]
    torch.testing.assert_close(*histories, rtol=1e-3, atol=0)
    assert_same_weights(*models, atol=2e-4)
    long, short = (o.state[next(m.parameters())] for m, o in zip(models, optimizers, strict=True))
    assert short["exp_avg"].dtype == torch.bfloat16
    torch.testing.assert_close(
        short["exp_avg_sq"].float(), long["exp_avg_sq"].clone(), rtol=0.05, atol=1e-14
    )
    sizes = [sum(overspill.report(m).placement_bytes["optimizer"].values()) for m in models]
    assert sizes[1] < 0.6 * sizes[0]


def test_bf16_moments_decay_where_rounding_to_nearest_would_stall(device):
    parameter = nn.Parameter(torch.zeros(20_000, device=device))
    optimizer = overspill.AdamW([parameter], moments_dtype=torch.bfloat16)
    for step in range(201):
        parameter.grad = torch.full_like(parameter, 1.0 if step == 0 else 0.0)
        optimizer.step()
    mean = optimizer.state[parameter]["exp_avg_sq"].float().mean().item()
    assert mean == pytest.approx(0.001 * 0.999**200, rel=2e-3)


def test_bf16_moments_have_the_same_bits_in_any_place_and_after_reloading(tight):
    model = mlp()
    roomy = overspill.offload(copy.deepcopy(model), device=tight["device"])
    train(roomy, adamw_for(roomy, moments_dtype=torch.bfloat16), regression_loss, range(4))
    overspill.offload(model, **tight)
    first = adamw_for(model, moments_dtype=torch.bfloat16)
    train(model, first, regression_loss, range(2))
    saved = copy.deepcopy(first.state_dict())
    second = adamw_for(model, moments_dtype=torch.bfloat16)
    second.load_state_dict(saved)
    train(model, second, regression_loss, range(2, 4))
    assert_identical_weights(model, roomy)


def test_other_moments_are_refused():
    with pytest.raises(overspill.Error, match="moments_dtype"):
        overspill.AdamW(mlp().parameters(), moments_dtype=torch.float16)


def test_a_new_optimizer_that_fails_or_is_never_used_leaves_the_earlier_state(tmp_path):
    def job(model, **budgets):
        model = overspill.offload(model, device="cpu", **budgets)
        optimizer = overspill.AdamW(model.parameters(), moments_dtype=torch.bfloat16)
        train(model, optimizer, regression_loss, range(2))
        return model, optimizer

    stock = mlp()
    spared, model = job(copy.deepcopy(stock)), job(stock, ram="1MiB", disk=tmp_path)
    overspill.AdamW(model[0].parameters())
    too_large = overspill.offload(mlp(), device="cpu", ram="1MiB", disk=tmp_path)
    # This waits for the last step's writes. Unlike a full disk, the limit would fail those too.
    overspill.save(tmp_path / "checkpoint", *model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        with pytest.raises(overspill.StorageError):
            overspill.AdamW([*model[0].parameters(), *too_large.parameters()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for each in (spared, model):
        train(*each, regression_loss, range(2, 4))
    assert_identical_weights(model[0], spared[0])


def test_a_finite_gradient_whose_square_overflows_is_used(tight):
    """The reference stays on the CPU. On a GPU, PyTorch squares it before it scales it down."""
    plain = mlp(layers=3)
    models = plain, overspill.offload(copy.deepcopy(plain), **tight)
    before = models[0][0][0].bias.clone()
    for model in models:
        optimizer = adamw_for(model, foreach=False)
        sum((parameter * 2e19).sum() for parameter in model.parameters()).backward()
        optimizer.step()
    assert_same_weights(*models)
    assert not torch.equal(models[0][0][0].bias, before)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_updated_twice(tight, tmp_path):
    def run(model):
        def optimizer():
            return adamw_for(model, [*model.parameters(), model[1][0].weight], foreach=False)

        first, second, third = optimizer(), optimizer(), optimizer()
        train(model, first, regression_loss, range(2))
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        train(model, second, regression_loss, range(2, 3))
        overspill.save(tmp_path / "saved", model, second)
        overspill.resume(tmp_path / "saved", model, third)
        return train(model, third, regression_loss, range(3, 4))

    assert_trains_alike(*pair(mlp(layers=6), tight), run=run)
