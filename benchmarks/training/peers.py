"""One training step in DeepSpeed's offload modes and in FSDP2, set up as their manuals say."""

import os
import tempfile
from typing import Any

import torch

from ..common.workloads import WEIGHT_DECAY, Job, System, accumulate

_PINNED = {"device": "cpu", "pin_memory": True}
_scratch_folders: list[Any] = []


def zero2(job: Job) -> System:
    return _deepspeed(job, {"stage": 2, "offload_optimizer": _PINNED})


def zero3(job: Job) -> System:
    return _deepspeed(job, {"stage": 3, "offload_optimizer": _PINNED, "offload_param": _PINNED})


def reflow(job: Job) -> System:
    return _deepspeed(job, {"stage": 3, "offload_optimizer": _PINNED, "reflow": {}})


def infinity(job: Job, disk: str = tempfile.gettempdir()) -> System:
    """ZeRO-Infinity, with its optimizer on disk. It needs libaio."""
    folder = tempfile.TemporaryDirectory(dir=disk)  # Removed when the process ends.
    _scratch_folders.append(folder)
    on_disk = {"device": "nvme", "nvme_path": folder.name, "pin_memory": True}
    zero = {"stage": 3, "offload_optimizer": on_disk, "sub_group_size": 10**8}
    aio = {"block_size": 2**20, "queue_depth": 32, "intra_op_parallelism": 4}
    return _deepspeed(job, zero, aio=aio)


def _deepspeed(job: Job, zero: dict[str, Any], **more: Any) -> System:
    import deepspeed

    _start_process_group("nccl")
    model = job.finish_model(job.make_model())
    config = {
        "train_micro_batch_size_per_gpu": job.rows // job.accumulate,
        "gradient_accumulation_steps": job.accumulate,
        "gradient_clipping": job.clip,
        "bf16": {"enabled": True},
        "optimizer": {
            "type": "AdamW",
            "params": {"lr": job.lr, "weight_decay": WEIGHT_DECAY},
        },
        "zero_optimization": zero | {"overlap_comm": True, "contiguous_gradients": True},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config | more
    )

    def step(batches: list[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        losses = []
        for tokens in batches:
            loss = engine(input_ids=tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean(), engine.get_global_grad_norm() or 0.0

    return System(step, lambda: {"deepspeed": deepspeed.__version__})


def fsdp2(job: Job) -> System:
    from torch.distributed import fsdp

    _start_process_group("cuda:nccl,cpu:gloo")
    model = job.finish_model(job.make_model("cpu").float())
    policies = {
        "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16),
        "offload_policy": fsdp.CPUOffloadPolicy(),
    }
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, **policies)
    model.model.rotary_emb.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), job.lr, weight_decay=WEIGHT_DECAY, fused=True)

    def step(batches: list[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        loss = accumulate(model, batches)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm.full_tensor()

    return System(step)


def _start_process_group(backend: str) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    rendezvous = f"file://{tempfile.mkdtemp()}/rendezvous"
    torch.distributed.init_process_group(backend, rendezvous, rank=0, world_size=1)
