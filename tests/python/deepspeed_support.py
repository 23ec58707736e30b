"""A DeepSpeed job, and the plain PyTorch loop that does the same."""

import math
import os

import pytest
import torch

from overspill import deepspeed
from support import MasterAdamW, seeded

WIDTH = 160
ADAM = {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1}
CLIP = 0.02
# What the config's schedule gives.
RATES = [2e-4, 2e-4, 2e-4 + 8e-4 * math.log(2) / math.log(3), 1e-3, 1e-3, 2e-4 + 8e-4 * 2 / 3]


@pytest.fixture
def own_process_group(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def config_for(budgets, **changes):
    schedule = {"warmup_min_lr": 2e-4, "warmup_num_steps": 3, "total_num_steps": 6}
    return {
        "train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "Adam", "params": ADAM},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}},
        "overspill": budgets,
    } | changes


def start(model, budgets, **changes):
    return deepspeed.initialize(model=model, config=config_for(budgets, **changes))[0]


def loss_of(model, micro_step):
    weight = next(model.parameters())
    inputs = torch.randn(4, WIDTH, generator=seeded(micro_step)).to(weight.device)
    return (model(inputs.to(weight.dtype)).float() - inputs).square().mean()


def run_engine(engine, steps=range(6)):
    """Returns each step's last loss, its gradient norm and its rate."""
    history = []
    for micro_step in range(2 * steps.start, 2 * steps.stop):
        loss = loss_of(engine, micro_step)
        engine.backward(loss)
        boundary, rate = engine.is_gradient_accumulation_boundary(), engine.get_lr()[0]
        engine.step()
        if boundary:
            history.append((loss.item(), engine.get_global_grad_norm() or 0, rate))
    return torch.tensor(history, dtype=torch.float64)


def run_plain(model, rates=RATES, scale=1, optimizer=None):
    optimizer, history = optimizer or MasterAdamW(model.parameters(), **ADAM), []
    for step, rate in enumerate(rates):
        for micro_step in (2 * step, 2 * step + 1):
            loss = loss_of(model, micro_step)
            (loss / 2 * scale).backward()
        for parameter, master in optimizer.pairs:
            master.grad = parameter.grad.float() / scale
        norm = torch.nn.utils.clip_grad_norm_([master for _, master in optimizer.pairs], CLIP)
        assert norm > CLIP
        optimizer.param_groups[0]["lr"] = rate
        torch.optim.AdamW.step(optimizer)
        for parameter, master in optimizer.pairs:
            parameter.data.copy_(master)
        optimizer.zero_grad()
        history.append((loss.item(), norm.item(), rate))
    return torch.tensor(history, dtype=torch.float64)
