"""Two ordinary DeepSpeed jobs, which deepspeed_parity.py runs as they are and migrated."""

import deepspeed
import torch
import transformers

STEPS = 20


def make_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=136,
        num_hidden_layers=4,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def make_rows():
    """Counting from a random start, which is learnt fast enough for the loss to show a mistake."""
    starts = torch.randint(48, (8 * STEPS, 1), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in starts + torch.arange(16)]


def loop(config):
    model = make_model()
    engine, optimizer, loader, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=make_rows(), config=config
    )
    history, loss_sum = [], 0.0
    for batch in loader:
        engine.zero_grad()
        loss = engine(**{name: value.to(engine.device) for name, value in batch.items()}).loss
        loss_sum += engine.backward(loss).item()
        ends_step, lr = engine.is_gradient_accumulation_boundary(), engine.get_lr()[0]
        engine.step()
        if ends_step:
            norm = float(engine.get_global_grad_norm()) if engine.was_step_applied() else None
            history.append({"loss": loss_sum, "lr": lr, "norm": norm, "scale": optimizer.cur_scale})
            loss_sum = 0.0
    return history


class RecordRates(transformers.TrainerCallback):
    """Under DeepSpeed, Trainer logs the next step's rate. This is the rate that each step uses."""

    def __init__(self):
        self.rates = []

    def on_step_begin(self, *_, optimizer, **__):
        self.rates.append(optimizer.param_groups[0]["lr"])


def trainer(config, folder, **precision):
    args = transformers.TrainingArguments(
        folder,
        deepspeed=config,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        warmup_steps=5,
        weight_decay=0.1,
        max_grad_norm=0.5,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **precision,
    )
    record = RecordRates()
    job = transformers.Trainer(make_model(), args, train_dataset=make_rows(), callbacks=[record])
    job.train()
    return [
        {"loss": row["loss"], "lr": lr, "norm": row["grad_norm"], "scale": 1}
        for row, lr in zip(job.state.log_history[:STEPS], record.rates, strict=True)
    ]
