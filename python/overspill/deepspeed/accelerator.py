"""The names of `deepspeed.accelerator`."""

from typing import Any

import torch

from .._torch import interop

__all__ = ["get_accelerator"]


class _Accelerator:
    """What it lacks, such as `empty_cache` or `memory_allocated`, is `torch.cuda`'s."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._module = torch.get_device_module(kind)

    def __getattr__(self, name: str) -> Any:
        # With no GPU, `torch.cuda` frees nothing and counts no memory, which is right for the CPU.
        return getattr(self._module if hasattr(self._module, name) else torch.cuda, name)

    def device_name(self, device_index: int | None = None) -> str:
        is_bare = device_index is None or self._kind == "cpu"
        return self._kind if is_bare else f"{self._kind}:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device_name(self) -> str:
        return str(interop.resolve_device(self._kind))

    def communication_backend_name(self) -> str:
        return "nccl" if self._kind == "cuda" else "gloo"

    def is_bf16_supported(self) -> bool:
        return self._kind == "cpu" or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._kind


def get_accelerator() -> Any:
    """The GPU if there is one, and otherwise the CPU."""
    return _Accelerator(interop.resolve_device(None).type)
