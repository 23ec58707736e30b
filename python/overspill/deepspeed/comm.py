"""The names of `deepspeed.comm`: `torch.distributed`, with DeepSpeed's names for arguments."""

import functools
from collections.abc import Callable
from typing import Any

from torch import distributed

from .._sharding.devices import local_rank
from . import _distributed

_FOR_DEEPSPEEDS_LOG = "prof", "log_name", "debug"


def _like(function: Callable[..., Any], **renamed: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        used = (name for name in kwargs if name not in _FOR_DEEPSPEEDS_LOG)
        return function(*args, **{renamed.get(name, name): kwargs[name] for name in used})

    return call


def _into_one(function: Callable[..., Any], **renamed: str) -> Callable[..., Any]:
    """By position, since PyTorch's releases differ in what they call the two tensors."""

    def call(output_tensor: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return function(output_tensor, tensor, *args, **kwargs)

    return _like(call, **renamed)


init_distributed = _distributed.init_distributed
get_local_rank = local_rank
P2POp, ProcessGroup, ReduceOp = distributed.P2POp, distributed.ProcessGroup, distributed.ReduceOp
is_available, is_initialized = distributed.is_available, distributed.is_initialized
get_rank, get_world_size = distributed.get_rank, distributed.get_world_size
get_backend = distributed.get_backend
new_group, destroy_process_group = distributed.new_group, distributed.destroy_process_group

all_gather = _like(distributed.all_gather)
all_gather_object = _like(distributed.all_gather_object)
all_reduce = inference_all_reduce = _like(distributed.all_reduce)
all_to_all = _like(distributed.all_to_all)
all_to_all_single = _like(distributed.all_to_all_single, tensor="input")
barrier = _like(distributed.barrier)
batch_isend_irecv = _like(distributed.batch_isend_irecv)
broadcast = _like(distributed.broadcast)
broadcast_object_list = _like(distributed.broadcast_object_list)
gather = _like(distributed.gather)
irecv = _like(distributed.irecv)
isend = _like(distributed.isend)
monitored_barrier = _like(distributed.monitored_barrier)
recv = _like(distributed.recv)
reduce = _like(distributed.reduce)
reduce_scatter = _like(distributed.reduce_scatter)
scatter = _like(distributed.scatter)
send = _like(distributed.send)
all_gather_into_tensor = allgather_fn = _into_one(
    distributed.all_gather_into_tensor, input_tensor="tensor"
)
reduce_scatter_tensor = reduce_scatter_fn = _into_one(distributed.reduce_scatter_tensor)


def get_world_group() -> Any:
    return distributed.group.WORLD


def get_global_rank(group: Any = None, group_rank: int = 0) -> int:
    return distributed.get_global_rank(group or get_world_group(), group_rank)


def get_all_ranks_from_group(group: Any = None) -> list[int]:
    return distributed.get_process_group_ranks(group or get_world_group())
