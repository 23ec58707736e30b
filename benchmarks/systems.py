"""One training step in each system that the GPU benchmarks compare."""

import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

LEARNING_RATE = 1e-5
WEIGHT_DECAY = 0.01
CLIP = 1.0


class System(NamedTuple):
    step: Callable[[torch.Tensor], tuple[torch.Tensor, Any]]  # Returns the loss and gradient norm.
    finish: Callable[[], Any] = lambda: None  # Waits for deferred work, and may return a report.


def floor(model: nn.Module) -> System:
    """Forward and backward alone, with everything resident."""

    def step(tokens: torch.Tensor) -> tuple[torch.Tensor, Any]:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        model.zero_grad()
        return loss, 0.0

    return System(step)


def pytorch(model: nn.Module) -> System:
    """Everything on the GPU, with fused AdamW on fp32 masters."""
    pairs = [(parameter, parameter.detach().float()) for parameter in model.parameters()]
    masters = [master for _, master in pairs]
    optimizer = torch.optim.AdamW(masters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def step(tokens: torch.Tensor) -> tuple[torch.Tensor, Any]:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        for parameter, master in pairs:
            master.grad, parameter.grad = parameter.grad.float(), None
        norm = nn.utils.clip_grad_norm_(masters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        for parameter, master in pairs:
            parameter.data.copy_(master)
        return loss, norm

    return System(step)


def overspill(model: nn.Module, loss: str = "stock", **budgets: str) -> System:
    import overspill

    overspill.offload(model, **budgets)
    if loss == "chunked":
        overspill.chunked_loss(model)
    optimizer = overspill.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def step(tokens: torch.Tensor) -> tuple[torch.Tensor, Any]:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return System(step, lambda: overspill.report(model).to_dict())


def zero2(model: nn.Module) -> System:
    """DeepSpeed ZeRO-2 with its CPU Adam and pinned memory, as its offload tutorial sets it up."""
    import deepspeed

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo")
    rendezvous = f"file://{tempfile.mkdtemp()}/rendezvous"
    torch.distributed.init_process_group("nccl", rendezvous, rank=0, world_size=1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": True},
        "optimizer": {
            "type": "AdamW",
            "params": {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY},
        },
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
            "overlap_comm": True,
            "contiguous_gradients": True,
        },
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step(tokens: torch.Tensor) -> tuple[torch.Tensor, Any]:
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss, engine.get_global_grad_norm()

    return System(step, lambda: {"deepspeed": deepspeed.__version__})


SYSTEMS: dict[str, Callable[..., System]] = {
    "floor": floor,
    "pytorch": pytorch,
    "overspill": overspill,
    "zero2": zero2,
}
