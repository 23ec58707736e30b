"""Scripts written for DeepSpeed's engine, against plain PyTorch."""

import argparse
import copy
import json
import math
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import overspill
import overspill.deepspeed as deepspeed
from deepspeed_support import (
    ADAM,
    RATES,
    WIDTH,
    config_for,
    loss_of,
    own_process_group,  # noqa: F401
    run_engine,
    run_plain,
    start,
)
from overspill.deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from support import (
    MasterAdamW,
    assert_identical_weights,
    assert_same_weights,
    llama,
    mlp,
    values_of,
)

pytestmark = pytest.mark.usefixtures("own_process_group")

BF16 = {"bf16": {"enabled": True}}


def small():
    return mlp(layers=2)


def master_of(parameter, optimizer):
    """A 16-bit weight moves by a few roundings in these steps, which would drown a comparison."""
    weight, extra = parameter.detach().float(), optimizer.state[parameter].get("master_extra")
    if parameter.dtype == torch.bfloat16:
        return (weight.view(torch.int32) + extra.int()).view(torch.float32)
    return weight if extra is None else extra


def flat(tensors):
    return torch.cat([tensor.clone().flatten().float() for tensor in tensors])


@pytest.mark.parametrize(
    ("dtype", "block", "scale", "tolerance"),
    [
        (torch.float32, {}, 1, 1e-4),
        (torch.bfloat16, BF16, 1, 2e-2),
        (torch.float16, {"fp16": {"enabled": True}}, 2**16, 5e-3),
        (torch.float16, {"fp16": {"enabled": True, "loss_scale": 2**20}}, 2**20, 5e-3),
    ],
)
def test_it_trains_as_plain_pytorch_does(tight, dtype, block, scale, tolerance):
    model = mlp(layers=6)
    plain = copy.deepcopy(model).to(tight["device"], dtype)
    before = flat(plain.parameters())
    reference = MasterAdamW(plain.parameters(), **ADAM)
    engine = start(model, tight, **block)
    assert (engine.module, engine.device.type) == (model, tight["device"])
    torch.testing.assert_close(
        run_engine(engine),
        run_plain(plain, scale=scale, optimizer=reference),
        rtol=tolerance,
        atol=0,
    )
    expected = flat(master for _, master in reference.pairs)
    actual = flat(master_of(parameter, engine.optimizer) for parameter in model.parameters())
    assert (actual - expected).norm() < tolerance * (expected - before).norm()
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (6, 12, 48)
    assert overspill.report(engine).placement_bytes["optimizer"]["disk"] > 0


def test_an_overflow_skips_the_update_and_the_schedule(tight):
    fp16 = {"enabled": True, "initial_scale_power": 25}
    engine = start(small(), tight, fp16=fp16)
    before = values_of(engine)
    run_engine(engine, range(2))
    assert (engine.skipped_steps, engine.was_step_applied()) == (2, False)
    assert (engine.optimizer.cur_scale, engine.get_lr()) == (2**24, [RATES[0]])
    torch.testing.assert_close(values_of(engine), before, rtol=0, atol=0)
    run_engine(engine, range(2, 8))
    assert engine.was_step_applied()
    assert engine.get_lr() == pytest.approx([RATES[8 - engine.skipped_steps]])


def test_a_bad_batch_is_skipped_with_a_warning(tight):
    engine = start(small(), tight, train_batch_size=2, gradient_accumulation_steps=1)
    before = values_of(engine)
    engine.backward(loss_of(engine, 0) * math.nan)
    with pytest.warns(UserWarning, match="Step 1 is skipped"):
        engine.step()
    torch.testing.assert_close(values_of(engine), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, DeepSpeedCPUAdam, FusedAdam, "callable"])
def test_the_scripts_optimizer_and_scheduler_get_fp32_masters(tight, kind):
    def scheduler_for(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: RATES[step] / ADAM["lr"])

    model = small()
    expected = start(copy.deepcopy(model), tight, **BF16)
    if kind == "callable":
        optimizer, scheduler = lambda groups: torch.optim.AdamW(groups, **ADAM), scheduler_for
    else:
        optimizer = kind(model.parameters(), **ADAM)
        scheduler = scheduler_for(optimizer)
    config = config_for(tight, optimizer=None, scheduler=None, **BF16)
    engine, optimizer, _, scheduler = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )
    optimizer.load_state_dict(optimizer.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        history = run_engine(engine, range(4))
    torch.testing.assert_close(history, run_engine(expected, range(4)))
    assert_identical_weights(model, expected.module)
    assert isinstance(optimizer, overspill.AdamW) and scheduler.last_epoch == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: torch.optim.SGD(p), "SGD would lose small updates"),
        (lambda p: torch.optim.Adam(p, weight_decay=0.1), "always decoupled"),
        (lambda p: DeepSpeedCPUAdam(p, weight_decay=0.1, adamw_mode=False), "always decoupled"),
        (lambda p: FusedAdam(p, bias_correction=False), "bias_correction"),
    ],
)
def test_other_mathematics_is_refused(tight, make, message):
    with pytest.raises(overspill.Error, match=message):
        deepspeed.initialize(model=small(), optimizer=make, config=config_for(tight, **BF16))


@pytest.mark.parametrize("style", ["stage 1", "zero_grad", "own boundary", "unmanaged"])
def test_ways_of_accumulating(tight, style):
    model = small()
    plain = copy.deepcopy(model).to(tight["device"])
    changes = {"zero_optimization": {"stage": 1}} if style == "stage 1" else {}
    if style == "own boundary":
        changes["gradient_accumulation_steps"] = 8
    engine = start(model, tight, managed_gradient_accumulation=style != "unmanaged", **changes)
    for micro_step in range(6):
        loss = loss_of(engine, micro_step)
        if style == "own boundary":
            engine.set_gradient_accumulation_boundary(micro_step % 2 == 1)
            engine.backward(loss / 2, scale_wrt_gas=False)
        else:
            assert engine.backward(loss) == loss / 2
        if style == "zero_grad":
            engine.optimizer.zero_grad(set_to_none=False)
            engine.zero_grad()
        if style != "unmanaged" or micro_step % 2:
            engine.step()
    norm = run_plain(plain, RATES[:3])[-1, 1].item()
    assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-4)
    assert_same_weights(model, plain)


def test_an_unused_weight_has_a_gradient_of_zero(tight):
    model = small()
    plain = copy.deepcopy(model).to(tight["device"])
    optimizer = torch.optim.AdamW(plain.parameters(), **ADAM)
    engine = start(model, tight, gradient_accumulation_steps=1, gradient_clipping=0, scheduler=None)
    for step, layers in enumerate((2, 1, 1)):
        engine.backward(loss_of(model[:layers], step))
        engine.step()
        loss_of(plain[:layers], step).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert_same_weights(model, plain)


def test_activations_are_offloaded_on_request(tight):
    plain, model = small(), small()
    model.load_state_dict(plain.state_dict())
    engine = start(model, tight, activation_checkpointing={"cpu_checkpointing": True})
    run_engine(engine, range(2))
    run_plain(plain.to(tight["device"]), RATES[:2])
    assert_same_weights(model, plain)


def test_going_round_the_engine_is_an_error(tight):
    engine = start(small(), tight)
    with pytest.raises(overspill.Error, match=r"engine.backward\(loss\)"):
        for micro_step in range(2):
            loss_of(engine, micro_step).backward()
            engine.step()
    engine.backward(loss_of(engine, 0))
    with pytest.raises(overspill.Error, match=r"call engine.step\(\)"):
        engine.optimizer.step()


def test_arguments_the_loader_and_one_notice(tight, tmp_path):
    config = config_for({"device": tight["device"]}, dataloader_drop_last=True, steps_per_print=5)
    (tmp_path / "ds.json").write_text(json.dumps(config | {"aio": {"queue_depth": 8}}))
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(tmp_path / "ds.json")])
    with pytest.warns(UserWarning, match="ds.json: steps_per_print, aio.queue_depth") as caught:
        _, _, loader, _ = deepspeed.initialize(
            args, small(), training_data=range(9), collate_fn=list
        )
    assert len(caught) == 1
    order = torch.randperm(9, generator=torch.Generator().manual_seed(0)).tolist()
    assert list(loader) == [order[:4], order[4:8]]
    assert (torch.distributed.get_rank(), torch.distributed.get_world_size()) == (0, 1)


def test_several_processes_are_refused(tight, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(overspill.Error, match="2 were launched"):
        start(small(), tight)


def test_a_loaded_model_generates_without_an_optimizer(tight, tmp_path):
    plain = llama(layers=2).eval().to(tight["device"])
    plain.save_pretrained(tmp_path / "model")
    model = overspill.load(tmp_path / "model", **tight)
    with pytest.raises(overspill.Error, match=r"Pass dtype=torch\.bfloat16 to overspill\.load"):
        start(model, None, **BF16)
    with pytest.warns(UserWarning, match="keeps its own settings"):
        engine = start(model, {"ram": "1GiB"}, optimizer=None)
    prompt = {"inputs": torch.tensor([[5, 6]], device=engine.device), "max_new_tokens": 3}
    assert engine.generate(**prompt).equal(plain.generate(**prompt))
    with pytest.raises(overspill.Error, match="needs an optimizer"):
        engine.step()


@pytest.mark.parametrize(
    ("block", "dtype"),
    [
        ({"fp16": {"enabled": True, "auto_cast": True}}, torch.float16),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, torch.bfloat16),
        ({}, torch.float32),
    ],
)
def test_the_config_decides_the_casts(tight, block, dtype):
    engine = start(small(), tight, **block)
    with torch.autocast(tight["device"], torch.bfloat16, enabled=not block):
        assert engine(torch.ones(WIDTH, device=engine.device)).dtype == dtype


def is_in_a_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        first, last = (int(address, 16) for address in line.split()[0].split("-"))
        if first <= tensor.data_ptr() < last:
            return "scratch" in line
    raise AssertionError("it has no memory")


def test_init_builds_beyond_the_budget_in_scratch(tight):
    torch.manual_seed(1)
    plain = mlp().to(tight["device"], torch.bfloat16)
    torch.manual_seed(1)
    with deepspeed.zero.Init(
        remote_device="cpu", config_dict_or_path=config_for(tight | {"ram": "1MiB"})
    ):
        model = mlp()
    assert not is_in_a_file(model[0][0].weight) and is_in_a_file(model[-1][0].weight)
    engine = start(model, tight, **BF16)
    assert_identical_weights(model, plain)

    with deepspeed.zero.GatheredParameters(model[-1].parameters(), modifier_rank=0):
        nn.init.zeros_(model[-1][0].weight)
        model[-1][0].bias.data.fill_(100)
    assert engine(torch.ones(WIDTH, device=engine.device).bfloat16()).eq(1).all()


def test_init_gives_the_configs_dtype():
    config = BF16 | {"train_batch_size": "auto", "gradient_clipping": "auto"}
    for enabled, dtype in ((True, torch.bfloat16), (False, torch.float32)):
        with deepspeed.zero.Init(config_dict_or_path=config, enabled=enabled):
            assert nn.Linear(2, 2).weight.dtype == dtype
        assert torch.get_default_dtype() == torch.float32


def test_save_16bit_model(tight, tmp_path):
    model = llama(layers=2)
    model.model.norm.weight.requires_grad_(False)
    expected = values_of(copy.deepcopy(model).bfloat16())
    engine = start(model, tight, **BF16)
    assert engine.save_16bit_model(tmp_path / "out")
    saved = torch.load(tmp_path / "out" / "pytorch_model.bin")
    torch.testing.assert_close(dict(saved), expected, rtol=0, atol=0)
    assert {type(value) for value in saved.values()} == {torch.Tensor}
    assert saved["lm_head.weight"].data_ptr() == saved["model.embed_tokens.weight"].data_ptr()

    engine.save_16bit_model(tmp_path / "out", "some.bin", exclude_frozen_parameters=True)
    assert saved.keys() - torch.load(tmp_path / "out" / "some.bin").keys() == {"model.norm.weight"}
    with pytest.raises(overspill.StorageError, match=r"some\.bin"):
        engine.save_16bit_model(tmp_path / "out" / "some.bin")


def test_the_scripts_own_optimizer_cannot_step_behind_the_engine(tight):
    model = small()
    own = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=own, config=config_for(tight))
    engine.backward(loss_of(engine, 0))
    with pytest.raises(overspill.Error, match=r"call engine.step\(\)"):
        own.step()


def test_buffer_dtype_lets_batch_norm_train_in_16_bits(tight):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    plain = copy.deepcopy(model).to(tight["device"], torch.bfloat16)
    unused = {"enabled": "auto"}
    engine = start(model, tight, **BF16, data_types={"buffer_dtype": "bf16"}, amp=unused)
    torch.testing.assert_close(run_engine(engine), run_plain(plain), rtol=2e-2, atol=0)
    assert [b.dtype for b in model.buffers()] == [b.dtype for b in plain.buffers()]


@pytest.mark.parametrize("stage", [0, 3])
def test_no_sync_adds_to_the_next_update(tight, stage):
    model = small()
    plain = copy.deepcopy(model).to(tight["device"])
    engine = start(model, tight, gradient_accumulation_steps=1, zero_optimization={"stage": stage})
    for step in range(3):
        with engine.no_sync():
            engine.backward(loss_of(engine, 2 * step) / 2)
            with pytest.raises(overspill.Error, match="inside no_sync"):
                engine.step()
        engine.backward(loss_of(engine, 2 * step + 1) / 2)
        engine.step()
    run_plain(plain, RATES[:3])
    assert_same_weights(model, plain)


def test_the_batch_size_can_be_changed(tight):
    model = small()
    plain = copy.deepcopy(model).to(tight["device"])
    engine = start(model, tight, gradient_accumulation_steps=8)
    engine.set_train_micro_batch_size(4)
    with pytest.raises(overspill.Error, match="multiple of 4"):
        engine.set_train_batch_size(6)
    engine.set_train_batch_size(8)
    assert engine.get_batch_info() == (8, 4, 2)
    torch.testing.assert_close(
        run_engine(engine, range(3)), run_plain(plain, RATES[:3]), rtol=1e-4, atol=0
    )


def test_what_scripts_ask_of_the_engine(tight):
    model, args = llama(layers=1), argparse.Namespace(local_rank=-1)
    model.model.norm.weight.requires_grad_(False)
    expected, config = values_of(model), config_for(tight)
    engine, *_ = deepspeed.initialize(args, model, config=config)
    assert engine.config is config and engine.module.config.hidden_size == 64
    assert (args.local_rank, engine.dp_world_size, engine.steps_per_print()) == (0, 1, None)
    assert (engine.optimizer_name(), engine.scheduler_name()) == ("adam", "WarmupDecayLR")
    assert (engine.optimizer_params(), engine.get_mom()) == (ADAM, [(0.9, 0.999)])
    assert engine.zero_optimization_partition_weights()
    rows = engine.deepspeed_io(range(5), 2, route="eval", collate_fn=list)
    assert list(rows) == [[0, 1], [2, 3], [4]]
    engine.destroy()
    state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
    del expected["model.norm.weight"]
    torch.testing.assert_close({k: v.to("cpu", copy=True) for k, v in state.items()}, expected)


def test_comm_and_the_accelerator_in_one_process():
    deepspeed.comm.init_distributed()
    own, everyone = torch.arange(2.0), torch.zeros(2)
    deepspeed.dist.all_gather_into_tensor(output_tensor=everyone, tensor=own, log_name="mine")
    assert everyone.equal(own) and deepspeed.comm.get_all_ranks_from_group() == [0]
    accelerator = deepspeed.get_accelerator()
    accelerator.set_device(deepspeed.comm.get_local_rank())
    accelerator.synchronize()
    accelerator.empty_cache()
    expected = "cuda:0" if torch.cuda.is_available() else "cpu"
    assert accelerator.current_device_name() == accelerator.device_name(0) == expected
    assert accelerator.max_memory_allocated() >= accelerator.memory_allocated()
