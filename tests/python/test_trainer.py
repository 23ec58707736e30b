"""transformers' Trainer and its kin, unpatched."""

import copy
import os
import shutil

import pytest
import torch
import transformers

import overspill
from support import (
    assert_identical_weights,
    assert_same_weights,
    llama,
    save_with_tokenizer,
    seeded,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

ROWS = [
    {"input_ids": row, "labels": row} for row in torch.randint(99, (32, 12), generator=seeded(0))
]
ADAMW = {"lr": 1e-3, "eps": 1e-4, "betas": (0.8, 0.9)}


def arguments(folder, device, kind=transformers.TrainingArguments, **changes):
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "adam_beta1": 0.8, "adam_beta2": 0.9}
    settings |= {
        "max_grad_norm": 0.05,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    settings |= {"report_to": [], "disable_tqdm": True, "use_cpu": device == "cpu"}
    return kind(str(folder), **settings | changes)


def logged(trainer):
    keys = ("loss", "grad_norm", "eval_loss", "learning_rate")
    return [float(row[key]) for row in trainer.state.log_history for key in keys if key in row]


@pytest.mark.parametrize("route", ["class", "instance", "subclass", "subclass in bf16"])
def test_it_trains_evaluates_and_logs_as_in_memory(tight, tmp_path, route):
    in_bf16 = route.endswith("bf16")
    args = arguments(
        tmp_path,
        tight["device"],
        eval_strategy="steps",
        eval_steps=2,
        gradient_checkpointing=True,
        bf16=in_bf16,
    )
    if route == "instance":
        args.weight_decay = 0.0
    data = {"args": args, "train_dataset": ROWS, "eval_dataset": ROWS[:4]}
    plain = llama()
    model = overspill.offload(copy.deepcopy(plain), **tight)
    if route == "class":
        ours = transformers.Trainer(
            model, optimizer_cls_and_kwargs=(overspill.AdamW, ADAMW), **data
        )
    elif route == "instance":
        optimizer = overspill.AdamW(model.parameters(), weight_decay=0, **ADAMW)
        ours = transformers.Trainer(model, optimizers=(optimizer, None), **data)
    else:
        ours = overspill.Trainer(model, **data)
    ours.train()
    theirs = transformers.Trainer(plain, **data)
    theirs.train()

    assert theirs.state.log_history[0]["grad_norm"] > args.max_grad_norm
    assert logged(ours) == pytest.approx(logged(theirs), rel=2e-3 if in_bf16 else 1e-4)
    assert_same_weights(model, plain, atol=1e-4 if in_bf16 else 2e-6)
    assert overspill.report(model).placement_bytes["optimizer"]["disk"] > 2**20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_from_a_rotated_and_moved_checkpoint(tight, tmp_path, dtype):
    llama(dtype).save_pretrained(tmp_path / "model")

    def trainer(name, **changes):
        model = overspill.load(tmp_path / "model", attn_implementation="eager", **tight)
        return overspill.Trainer(
            model, arguments(tmp_path / name, tight["device"], **changes), train_dataset=ROWS
        )

    whole = trainer("first", save_strategy="steps", save_steps=1, save_total_limit=2)
    whole.train()
    assert sorted(p.name for p in (tmp_path / "first").glob("check*")) == [
        "checkpoint-3",
        "checkpoint-4",
    ]
    shutil.move(tmp_path / "first" / "checkpoint-3", tmp_path / "moved")
    shutil.rmtree(tmp_path / "first")
    resumed = trainer("second")
    resumed.train(resume_from_checkpoint=str(tmp_path / "moved"))
    assert_identical_weights(resumed.model, whole.model)


@pytest.mark.filterwarnings("error:.*outside the budget")
@pytest.mark.parametrize("optim", ["rmsprop", "adafactor"])
def test_another_optim_is_offloaded_and_resumed(tight, tmp_path, optim):
    start = llama(layers=2)

    def trainer(kind, model):
        changes = {"optim": optim, "learning_rate": 1e-4, "save_strategy": "steps", "save_steps": 2}
        args = arguments(tmp_path / kind.__module__, tight["device"], **changes)
        args.gradient_accumulation_steps, args.max_grad_norm = 1, 0
        return kind(model, args, train_dataset=ROWS)

    (stock := trainer(transformers.Trainer, copy.deepcopy(start))).train()
    whole, resumed = (
        trainer(overspill.Trainer, overspill.offload(copy.deepcopy(start), **tight)) for _ in "ab"
    )
    whole.train()
    resumed.train(f"{whole.args.output_dir}/checkpoint-2")
    assert type(whole.optimizer.optimizer) is type(stock.optimizer.optimizer)
    assert_same_weights(whole.model, stock.model)
    assert_identical_weights(resumed.model, whole.model)


def test_an_optim_that_updates_in_the_backward_pass_is_refused(tmp_path):
    args = arguments(tmp_path, "cpu", optim="lomo")
    with pytest.raises(overspill.Error, match="optim is 'lomo'"):
        overspill.Trainer(llama(), args, train_dataset=ROWS).train()


def test_trl(tight, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    texts = [f"Fact {i}: the door opens at {i % 7}." for i in range(16)]
    save_with_tokenizer(tmp_path / "model", texts)
    args = arguments(tmp_path, tight["device"], trl.SFTConfig, bf16=False)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    model = overspill.load(tmp_path / "model", **tight)
    logs = []
    for each, kind in ((plain, torch.optim.AdamW), (model, overspill.AdamW)):
        data = datasets.Dataset.from_dict({"text": texts})
        trainer = trl.SFTTrainer(
            each, args, train_dataset=data, optimizer_cls_and_kwargs=(kind, ADAMW)
        )
        trainer.train()
        logs.append(logged(trainer))
    assert logs[1] == pytest.approx(logs[0], rel=1e-4)
    assert_same_weights(model, plain)


def saving_trainer(folder, budgets, kind=overspill.Trainer, lora=None, **changes):
    if not (folder.parent / "model").exists():
        llama(layers=2).save_pretrained(folder.parent / "model")
    model = overspill.load(folder.parent / "model", attn_implementation="eager", **budgets)
    if lora == "on a base in memory":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder.parent / "model")
    if lora:
        peft = pytest.importorskip("peft")
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1)
        model = peft.get_peft_model(model, config)
    args = arguments(folder, budgets["device"], save_strategy="steps", save_steps=1, **changes)
    own = (
        {} if kind is overspill.Trainer else {"optimizer_cls_and_kwargs": (overspill.AdamW, ADAMW)}
    )
    return kind(model, args, train_dataset=ROWS, **own)


@pytest.mark.parametrize("lora", [None, "on a loaded base", "on a base in memory"])
def test_the_last_complete_checkpoint_is_resumed(tight, tmp_path, lora):
    out = tmp_path / "out"
    whole = saving_trainer(out, tight, lora=lora)
    whole.train()
    names = {path.name for path in (out / "checkpoint-2").iterdir()}
    assert names > {"checkpoint.overspill", "rng_state.pth", "trainer_state.json"}
    assert (out / "checkpoint-2" / "optimizer.pt").stat().st_size < 4096
    if lora:
        size = (out / "checkpoint-2" / "checkpoint.overspill").stat().st_size
        assert size < (tmp_path / "model" / "model.safetensors").stat().st_size / 2

    (out / "checkpoint-3" / "trainer_state.json").write_text('{"global_st')
    for name in ("trainer_state.json", "checkpoint.overspill"):
        (out / "checkpoint-4" / name).unlink()
    resumed = saving_trainer(out, tight, lora=lora)
    with pytest.raises(ValueError, match="not a complete checkpoint"):
        resumed.train(str(out / "checkpoint-4"))
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.log_history[0] == whole.state.log_history[0]
    assert logged(resumed) == logged(whole)
    assert_identical_weights(resumed.model, whole.model)


def test_rotation_never_keeps_a_partial_checkpoint_in_place_of_a_complete_one(device, tmp_path):
    out = tmp_path / "out"
    (out / "checkpoint-9").mkdir(parents=True)
    os.utime(out / "checkpoint-9", (2**32, 2**32))
    trainer = saving_trainer(out, {"device": device}, save_total_limit=1, max_steps=2)
    with pytest.raises(ValueError, match="No valid checkpoint"):
        trainer.train(resume_from_checkpoint=True)
    trainer.train()
    assert [path.name for path in out.glob("check*")] == ["checkpoint-2"]


def test_a_checkpoint_with_optimizer_pt_still_resumes(tight, tmp_path):
    whole = saving_trainer(tmp_path / "old", tight, kind=transformers.Trainer)
    whole.train()
    assert (tmp_path / "old" / "checkpoint-2" / "optimizer.pt").is_file()
    resumed = saving_trainer(tmp_path / "new", tight)
    resumed.train(resume_from_checkpoint=str(tmp_path / "old" / "checkpoint-2"))
    assert_identical_weights(resumed.model, whole.model)


def test_the_best_weights_of_an_adapter_that_load_applied(tmp_path):
    peft = pytest.importorskip("peft")
    llama(layers=1).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    model = overspill.load(tmp_path / "adapter", device="cpu")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora" in name)
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True}
    args = arguments(tmp_path / "out", "cpu", **settings)
    trainer = overspill.Trainer(model, args, train_dataset=ROWS[:4], eval_dataset=ROWS[:4])
    trainer.train()
    assert trainer.state.best_global_step == 1
    best = transformers.AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)
    assert_identical_weights(model, best)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_checkpoint_survives_a_failure_to_replace_it(device, tmp_path, monkeypatch, by_name):
    out = tmp_path / "out"
    first = saving_trainer(out, {"device": device}, save_total_limit=1, max_steps=2)
    first.train()

    def fail(_):
        raise overspill.StorageError("the disk is full")

    monkeypatch.setattr(first, "_save_optimizer_and_scheduler", fail)
    with pytest.raises(overspill.StorageError):
        first._save_checkpoint(first.model, None)
    resumed = saving_trainer(out, {"device": device}, max_steps=2)
    resumed.train(resume_from_checkpoint=str(out / "checkpoint-2") if by_name else True)
    assert_identical_weights(resumed.model, first.model)

    (out / "checkpoint-2" / "checkpoint.overspill").unlink()
    with pytest.warns(UserWarning, match="no optimizer state"):
        saving_trainer(out, {"device": device}).train(str(out / "checkpoint-2"))


@pytest.mark.parametrize("offloaded", [False, True])
def test_the_stock_trainer_refuses_state_that_it_cannot_read(tmp_path, offloaded):
    saving_trainer(tmp_path / "ours", {"device": "cpu"}, max_steps=1).train()
    stock = saving_trainer(tmp_path / "theirs", {"device": "cpu"}, kind=transformers.Trainer)
    if not offloaded:
        stock = transformers.Trainer(llama(layers=2), stock.args, train_dataset=ROWS)
    with pytest.raises(overspill.Error, match=r"overspill\.Trainer"):
        stock.train(str(tmp_path / "ours" / "checkpoint-1"))


def renamed_when_saved(name):
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    if name == "mixtral":  # Its experts are split.
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    tower = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=transformers.LlamaConfig(**sizes)
    )
    return transformers.LlavaForConditionalGeneration(config)


@pytest.mark.parametrize("name", ["mixtral", "llava"])
@pytest.mark.parametrize("way", ["load", "offload"])
def test_weights_that_a_checkpoint_renames_are_loaded_again(device, tmp_path, name, way):
    model = renamed_when_saved(name)
    model.config.get_text_config().use_cache = False
    model.save_pretrained(tmp_path / "model")
    budgets = {"device": device, "gpu": "512KiB", "ram": "1MiB"}
    model = getattr(overspill, way)(tmp_path / "model" if way == "load" else model, **budgets)
    changes = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    changes |= {"load_best_model_at_end": True, "metric_for_best_model": "earliness"}
    trainer = overspill.Trainer(
        model,
        arguments(tmp_path, device, save_only_model=True, **changes),
        train_dataset=ROWS,
        eval_dataset=ROWS[:2],
        compute_metrics=lambda _: {"earliness": -trainer.state.global_step},
        preprocess_logits_for_metrics=lambda _, labels: labels,
    )
    trainer.train()
    first, last = (type(model).from_pretrained(tmp_path / f"checkpoint-{i}") for i in (1, 2))
    assert_identical_weights(model, first)
    last.save_pretrained(tmp_path / "in shards", max_shard_size="20KB")
    trainer._load_from_checkpoint(str(tmp_path / "in shards"))
    assert_identical_weights(model, last)
    next((tmp_path / "in shards").glob("model-00002-*")).unlink()
    with pytest.raises(overspill.FormatError, match="lacks model-00002"):
        trainer._load_from_checkpoint(str(tmp_path / "in shards"))
