"""overspill.Trainer with a DeepSpeed config, against the stock Trainer."""

import copy
import json

import pytest
import torch
import transformers

import overspill
from support import MasterAdamW, assert_identical_weights, assert_same_weights, llama, seeded

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

ROWS = [
    {"input_ids": row, "labels": row} for row in torch.randint(99, (32, 12), generator=seeded(0))
]
ADAM = {"lr": 1e-3, "eps": 1e-4, "betas": (0.8, 0.9), "weight_decay": 0.1}
# The config's schedule, for two steps of warm-up in five.
SHARES = [0, 0, 1, 1, 2 / 3, 1 / 3]


def auto(names):
    return dict.fromkeys(names.split(), "auto")


def config_for(budgets, **changes):
    schedule = auto("warmup_min_lr warmup_max_lr warmup_num_steps total_num_steps")
    return {
        **auto("train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
        "gradient_clipping": "auto",
        "bf16": auto("enabled"),
        "fp16": auto("enabled"),
        "optimizer": {"type": "AdamW", "params": auto("lr betas eps weight_decay")},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}},
        "overspill": budgets,
    } | changes


def arguments(budgets, **changes):
    settings = {"max_steps": 5, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "adam_beta1": 0.8, "adam_beta2": 0.9}
    settings |= {"max_grad_norm": 0.05, "weight_decay": 0.1, "warmup_steps": 2, "logging_steps": 1}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "use_cpu": budgets["device"] == "cpu"}
    return transformers.TrainingArguments(budgets["disk"].with_name("out"), **settings | changes)


def trained(kind, model, args, **others):
    trainer = kind(model, args, train_dataset=ROWS, **others)
    trainer.train()
    return trainer


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def assert_same_logs(ours, theirs, tolerance):
    assert logged(ours, "learning_rate") == pytest.approx(logged(theirs, "learning_rate"))
    for key in ("loss", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=tolerance)


class Masters(MasterAdamW):
    def step(self, closure=None):
        super().step()


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [
        (torch.float32, {}, 1e-4),
        (torch.bfloat16, {"bf16": True}, 2e-2),
        (torch.float16, {"fp16": True}, 5e-3),
    ],
)
def test_a_migrated_script(tight, tmp_path, dtype, precision, tolerance):
    model = llama(layers=2)
    plain = copy.deepcopy(model).to(tight["device"])
    for parameter in plain.parameters():
        parameter.data = parameter.data.to(dtype)
    optimizer = Masters(plain.parameters(), **ADAM)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, SHARES.__getitem__)
    theirs = trained(
        transformers.Trainer, plain, arguments(tight), optimizers=(optimizer, scheduler)
    )

    (tmp_path / "ds.json").write_text(json.dumps(config_for(tight), default=str))
    args = arguments(tight, **precision)
    ours = trained(overspill.Trainer, model, args, deepspeed=str(tmp_path / "ds.json"))
    assert_same_logs(ours, theirs, tolerance)
    assert_same_weights(model, plain, atol=2e-6 if dtype == torch.float32 else 1e-3)
    assert overspill.report(model).placement_bytes["optimizer"]["disk"] > 0
    assert ours.accelerator.mixed_precision == "no"
    assert all(getattr(args, name) for name in precision)


def test_without_those_blocks_the_optimizer_and_schedule_are_trainers(tight):
    model = llama(layers=2)
    theirs = trained(transformers.Trainer, copy.deepcopy(model), arguments(tight))
    config = config_for(tight, optimizer=None, scheduler=None, gradient_accumulation_steps=2)
    args = arguments(tight, gradient_accumulation_steps=1)  # The default, so the config decides.
    ours = trained(
        overspill.Trainer, None, args, model_init=lambda: copy.deepcopy(model), deepspeed=config
    )
    assert_same_logs(ours, theirs, 1e-4)
    assert_same_weights(ours.model, theirs.model)


def test_fp16_skips_overflows_and_resumes(tight, tmp_path):
    config = config_for(tight, fp16={"enabled": True, "initial_scale_power": 19, "hysteresis": 1})
    args = arguments(tight, max_steps=8, save_strategy="steps", save_steps=6)
    whole = trained(overspill.Trainer, llama(layers=1), args, deepspeed=config)
    skipped = sum(not norm < 1e3 for norm in logged(whole, "grad_norm"))
    assert 0 < skipped < 6
    assert whole.lr_scheduler.last_batch_iteration == 7 - skipped
    resumed = overspill.Trainer(llama(layers=1), args, train_dataset=ROWS, deepspeed=config)
    resumed.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-6"))
    assert_identical_weights(resumed.model, whole.model)


def test_an_unused_weight_decays(tight):
    model = llama(layers=1)
    model.spare = torch.nn.Parameter(torch.ones(4))
    args = arguments(tight, max_steps=1, warmup_steps=0)
    trained(overspill.Trainer, model, args, deepspeed=config_for(tight, scheduler=None))
    assert model.spare.tolist() == pytest.approx([1 - 1e-3 * 0.1] * 4, abs=1e-7)


def test_disagreements_are_reported(tight):
    def trainer(args, **changes):
        return overspill.Trainer(llama(layers=1), args, deepspeed=config_for(tight, **changes))

    with pytest.raises(overspill.FormatError, match=r"max_grad_norm is 0\.05.*gradient_clipping"):
        trainer(arguments(tight), gradient_clipping=1)
    with pytest.raises(overspill.FormatError, match=r"bf16 is True.*bf16\.enabled"):
        trainer(arguments(tight, bf16=True), bf16={"enabled": False})
    with pytest.warns(UserWarning, match="leaves gradient_clipping to DeepSpeed's default"):
        silent = overspill.Trainer(
            llama(layers=1), arguments(tight), deepspeed={"overspill": tight}
        )
    assert silent.args.max_grad_norm == 1
    with pytest.raises(overspill.Error, match="give the optimizer"):
        overspill.Trainer(
            llama(layers=1),
            arguments(tight),
            optimizer_cls_and_kwargs=(overspill.AdamW, {}),
            deepspeed=config_for(tight),
        )
