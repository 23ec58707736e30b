"""Keys and values as the engine keeps them: a row for each token, in RAM."""

import torch

from ..._native import KvCache, Spans
from ..._torch import dispatch


def as_rows(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """From by sequence, head and token to by sequence and token."""
    return torch.cat([each.transpose(1, 2).flatten(2) for each in (keys, values)], -1)


def from_rows(rows: torch.Tensor, heads: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views by sequence, head and token. `heads` and `width` are those of the keys."""
    keys, values = rows.tensor_split([heads * width], -1)
    return (
        keys.unflatten(-1, (heads, width)).transpose(1, 2),
        values.unflatten(-1, (heads, values.shape[-1] // heads)).transpose(1, 2),
    )


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """For copies to or from `device`. PyTorch does not reuse it while one is under way."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


class OnItsWay:
    """Tensors that are being copied to RAM, behind the work that makes them."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._event = None
        self._copies = [each.contiguous() for each in tensors]
        if (device := tensors[0].device).type == "cuda":
            self._copies = [
                host_buffer(each.shape, each.dtype, device).copy_(each, non_blocking=True)
                for each in self._copies
            ]
            self._event = torch.cuda.current_stream(device).record_event()

    def addresses(self) -> list[int]:
        """Waits for them. They are valid while this object lives."""
        if self._event is not None:
            self._event.synchronize()
        return list(map(dispatch.address, self._copies))


def read_rows(
    cache: KvCache, layer: int, sequences: list[int], tokens: range, like: torch.Tensor
) -> torch.Tensor:
    """`like` has the width, dtype and device of a row."""
    count = len(tokens)
    rows = host_buffer((len(sequences), count, like.shape[-1]), like.dtype, like.device)
    spans = Spans([(each, tokens.start, count, i * count) for i, each in enumerate(sequences)])
    cache.read(layer, spans, dispatch.address(rows))
    return rows.to(like.device, non_blocking=True)
