"""Reading DeepSpeed configs."""

import dataclasses
import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import overspill
from overspill.deepspeed import _keys as keys
from overspill.deepspeed._config import read_config
from overspill.deepspeed._loss_scale import LossScale
from overspill.deepspeed._settings import Adam, Auto

BATCH = {"train_micro_batch_size_per_gpu": 2}
AUTO = Auto(2, 3, 0.5, 1e-4, (0.8, 0.9), 1e-6, 0.1, torch.bfloat16)
AUTOMATIC = {
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto"),
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
        ),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "nvme", "nvme_path": "/a//b#c", "pin_memory": True},
        "offload_param": {"device": "cpu", "nvme_path": "/unused"},
        "sub_group_size": 0,
        "stage3_prefetch_bucket_size": "auto",
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def adam(**params):
    return {"optimizer": {"type": "Adam", "params": params}}


def schedule(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


def test_auto_is_filled_from_the_caller():
    read = read_config(AUTOMATIC, AUTO)
    assert (read.micro_batch, read.accumulation, read.clip) == (2, 3, 0.5)
    assert (read.dtype, read.scaling.initial) == (torch.bfloat16, 1)
    assert read.adam == Adam(1e-4, (0.8, 0.9), 1e-6, 0.1, decoupled=True)
    assert read.schedule.for_run(10, 2).rates(7, [1.0]) == pytest.approx([0.5e-4])
    assert read.offload_arguments == {"disk": ("/a/b#c",)}
    assert read.notice.split(": ")[1].split(", ") == [
        "zero_optimization.offload_optimizer.pin_memory",
        "zero_optimization.sub_group_size",
        "zero_optimization.stage3_prefetch_bucket_size",
    ]
    with pytest.raises(overspill.FormatError, match="warmup_num_steps is 'auto'"):
        read.schedule.rates(0, [1.0])


def test_the_defaults_are_deepspeeds():
    read = read_config(BATCH | adam() | {"fp16": {"enabled": True, "hysteresis": "auto"}})
    assert (read.clip, read.accumulation, read.stage, read.notice) == (1.0, 1, 0, "")
    assert read.adam == Adam(1e-3, (0.9, 0.999), 1e-8, 0.0, decoupled=True)
    assert dataclasses.astuple(read.scaling) == (65536, True, 1000, 2, False, 1)
    assert read_config(BATCH | adam(torch_adam=True)).adam.weight_decay == 0.01
    assert read_config(BATCH | {"bf16": {"enabled": "auto"}}).dtype is None


def test_budgets_come_before_the_nvme_path():
    blocks = nested("activation_checkpointing.cpu_checkpointing", True)
    blocks["overspill"] = {"ram": "1GiB", "disk": ["/a", "/b"]}
    expected = {"ram": "1GiB", "disk": ("/a", "/b"), "offload_activations": True}
    assert read_config(AUTOMATIC | blocks, AUTO).offload_arguments == expected


def test_legacy_keys_and_features_that_are_off():
    zero = {"cpu_offload": True, "stage3_gather_fp16_weights_on_model_save": True, "zenflow": None}
    old = {"bfloat16": {"enabled": True}, "aio": {"thread_count": 1}, "amp": {"enabled": False}}
    read = read_config(BATCH | old | {"zero_optimization": zero, "_comment": "for one GPU"})
    assert (read.dtype, len(read.unused)) == (torch.bfloat16, 3)
    assert read_config(BATCH | {"zero_optimization": True}).stage == 1


@pytest.mark.parametrize(
    ("total", "micro", "steps", "expected"),
    [
        (12, 3, None, (3, 4)),
        (12, None, 4, (3, 4)),
        (None, 3, 4, (3, 4)),
        (1.2e1, "auto", 4, (3, 4)),
        (12, 3, "auto", (3, 4)),
        (12, None, None, (12, 1)),
    ],
)
def test_any_two_batch_keys_give_the_third(total, micro, steps, expected):
    names = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    read = read_config(dict(zip(names, (total, micro, steps), strict=True)))
    assert (read.micro_batch, read.accumulation) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gradient_cliping": 1}, "gradient_cliping. Did you mean gradient_clipping?"),
        ({"zero_optimisation": {"stage": 2}}, "Did you mean zero_optimization?"),
        (
            nested("zero_optimization.offload_params.device", "cpu"),
            "zero_optimization.offload_param?",
        ),
        (nested("zero_optimization.gradient_clipping", 1), "Did you mean gradient_clipping?"),
        (adam(weightdecay=0.1), "Did you mean optimizer.params.weight_decay?"),
        (schedule("WarmupDecayLR", total_steps=9), "mean scheduler.params.total_num_steps?"),
        ({"optimizer": {"typ": "Adam"}}, "Did you mean optimizer.type?"),
        ({"optimizer": {"type": "Lamb", "params": {"max_coeff": 1}}}, "optimizer.type is 'Lamb'"),
        (adam(adam_w_mode=False, weight_decay=0.1), "adam_w_mode is False"),
        (adam(bias_correction=False), "bias_correction is False"),
        (adam(betas=[0.9]), "two numbers"),
        (adam(lr="auto"), "optimizer.params.lr is 'auto'"),
        (adam(lr=float("nan")), "finite number"),
        (schedule("OneCycle", cycle_min_lr=0), "scheduler.type is 'OneCycle'"),
        (schedule("WarmupDecayLR"), "total_num_steps is missing"),
        (schedule("WarmupLR", total_num_steps=9), "WarmupLR does not take it"),
        (schedule("WarmupLR", warmup_type="lin"), "only log, linear"),
        ({"train_batch_size": 32, "gradient_accumulation_steps": 2}, "accumulation_steps to 16"),
        ({"gradient_clipping": None}, "gradient_clipping is None"),
        ({"train_batch_size": 5}, "a multiple of 2"),
        ({"gradient_accumulation_steps": 1.5}, "whole number"),
        ({"bf16": True}, "bf16 is True, but it must be a block"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both bf16 and fp16"),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, "only to bfloat16"),
        (nested("zero_optimization.zenflow", {}), "zenflow"),
        (
            {"bf16": {"enabled": True}, "gradient_accumulation_steps": 2}
            | nested("data_types.grad_accum_dtype", "fp32"),
            "grad_accum_dtype is 'fp32'",
        ),
    ],
)
def test_a_mistake_names_its_key(change, message):
    with pytest.raises(overspill.FormatError, match=re.escape(message)):
        read_config(BATCH | change)


def test_each_unsupported_feature_is_refused_only_when_on():
    def config(key, value):
        block = nested(key, value)
        if "optimizer" in block:
            block["optimizer"]["type"] = "Adam"
        return BATCH | block

    for key in keys.REFUSED:
        assert read_config(config(key, False)).unused == ()
        with pytest.raises(overspill.FormatError, match=f"{key} is True.*does not support"):
            read_config(config(key, True))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_write_them(tmp_path, encoding):
    text = json.dumps(AUTOMATIC, indent=2).replace('"stage": 3,', '"stage": "3", // "é", }')
    text = "# ours\n" + text[:-2] + ", /* the\nend */ }"
    (tmp_path / "ds.json").write_text(text, encoding=encoding, newline="\r\n")
    read, expected = read_config(tmp_path / "ds.json", AUTO), read_config(AUTOMATIC, AUTO)
    assert dataclasses.replace(read, name=expected.name, schedule=expected.schedule) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("/* a\nb */ {\n stage }", "line 3, column 2"),
        ("[]", "one JSON object"),
        ('{"gradient_clipping": 1, "gradient_clipping": 2}', "gradient_clipping twice"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "ds.json").write_text(text)
    with pytest.raises(overspill.FormatError, match=f"ds.json.*{message}"):
        read_config(tmp_path / "ds.json")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["auto", "x", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("enabled"), inner),
    max_leaves=3,
)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(sorted(keys.HONOURED | keys.BLOCKS)), VALUES)
def test_any_value_is_read_or_refused_clearly(key, value):
    config = block = json.loads(json.dumps(AUTOMATIC))
    *path, name = key.split(".")
    for step in path:
        block = block.setdefault(step, {})
    block[name] = value
    try:
        read = read_config(config, dataclasses.replace(AUTO, dtype=torch.float16))
    except overspill.FormatError as error:
        assert "the DeepSpeed config" in str(error)
    else:
        assert min(read.micro_batch, read.accumulation) >= 1 and read.clip >= 0


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (schedule("WarmupLR", warmup_num_steps=4), [0, 0, 1, 1.58496, 2, 2, 2]),
        (
            schedule("WarmupLR", warmup_num_steps=4, warmup_type="linear", warmup_min_lr=[1]),
            [1, 1, 1.25, 1.5, 1.75, 2, 2],
        ),
        (
            schedule("WarmupDecayLR", warmup_num_steps=1, total_num_steps=4),
            [0, 0, 1e-3, 1e-3, 5e-4, 0, 0],
        ),
        (
            schedule("WarmupCosineLR", warmup_num_steps=2, total_num_steps=5, warmup_min_ratio=0.5),
            [0, 1, 2, 1.50005, 0.50015, 2e-4, 2e-4],
        ),
    ],
)
def test_schedules_from_an_optimizer_rate_of_two(block, expected):
    rates = [read_config(BATCH | block).schedule.rates(updates, [2.0])[0] for updates in range(7)]
    assert rates == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("consecutive", "expected"),
    [(False, [8, 8, 4, 2, 2, 2, 4, 4, 8, 8]), (True, [8, 8, 8, 4, 4, 4, 8, 8, 16, 16])],
)
def test_the_loss_scale_waits_falls_and_grows(consecutive, expected):
    fp16 = {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 2}
    scale = LossScale(
        read_config(BATCH | {"fp16": fp16 | {"consecutive_hysteresis": consecutive}}).scaling
    )
    values = []
    for outcome in "x.xx.....x":
        scale.update(overflowed=outcome == "x")
        values.append(scale.value)
    assert values == expected
    with pytest.raises(overspill.Error, match="min_loss_scale"):
        for _ in range(6):
            scale.update(overflowed=True)


def test_keys_that_deepspeed_ignores_are_listed_as_unused():
    ignored = {
        "comms_config": {"timeout": 1800},
        "cuda_visible_devices": "0,1",
        "gradient_checkpointing": True,
        "eval_batch_size": 4,
        "weight_decay": 0.1,
        "offload_optimizer": {"device": "cpu"},
    }
    read = read_config(BATCH | ignored | nested("aio.threads", 2))
    assert read.unused == (*ignored, "aio.threads")
    assert dataclasses.replace(read, unused=(), given=frozenset(BATCH)) == read_config(BATCH)
    for slip in ("BF16", "optimiser", "gradient_accumulation_step", "data_types.bufer_dtype"):
        with pytest.raises(overspill.FormatError, match="Did you mean"):
            read_config(BATCH | nested(slip, 1))


def test_summing_over_ranks_is_refused():
    config = BATCH | {"gradient_allreduce_op": "sum"}
    assert read_config(config).unused == ("gradient_allreduce_op",)
    with pytest.raises(overspill.FormatError, match="gradient_allreduce_op is 'sum'"):
        read_config(config, ranks=2)
