"""Attention for the packed tokens of many sequences, whose earlier tokens are pages in a pool."""

import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._native import CachedAttention, KvCache, Spans
from ..._torch import dispatch
from ..._torch.interop import DTYPES
from ..kv.rows import OnItsWay, as_rows, from_rows, host_buffer, read_rows
from .layout import Layout, Run, Starts

# cuDNN's takes longer to plan for each new shape than it takes to run.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MOST_SCORES = {"cpu": 2**20, "cuda": 2**24}
_MOST_KEYS = {"cpu": 512, "cuda": 8192}
_LEAST_KEYS = 128
_UNSEEN = torch.finfo(torch.float32).min


@dataclasses.dataclass
class Heads:
    """How one layer attends."""

    layer: int  # In the cache.
    dtype: torch.dtype
    heads: int
    key_heads: int
    width: int
    value_width: int
    scale: float
    softcap: float  # 0 for none.
    window: int  # Likewise.
    sinks: torch.Tensor | None

    @property
    def row_bytes(self) -> int:
        return self.key_heads * (self.width + self.value_width) * self.dtype.itemsize

    @functools.cached_property
    def native(self) -> CachedAttention:
        sizes = self.heads, self.key_heads, self.width, self.value_width
        sinks = [] if self.sinks is None else self.sinks.tolist()
        dtype = DTYPES[self.dtype]
        return CachedAttention(
            self.layer, dtype, sizes, self.scale, self.softcap, self.window, sinks
        )


class PagedAttention:
    """For one pass. Call `flush` after it."""

    def __init__(self, cache: KvCache, layout: Layout) -> None:
        self.layout = layout  # Of the piece that is being computed.
        self._cache = cache
        self._unwritten: tuple[int, Spans, OnItsWay] | None = None

    def __call__(
        self, heads: Heads, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """Operands are one row's, by head and token. The result is by token and head."""
        layout = self.layout
        queries = query[0].transpose(0, 1).to(heads.dtype)
        rows = as_rows(key.to(heads.dtype), value.to(heads.dtype))[0]
        # Rows are written a call later where they can be, so that the GPU has work meanwhile.
        unwritten = heads.layer, layout.spans, OnItsWay(rows)
        self.flush()
        self._unwritten = unwritten
        if layout.host_spans is not None and layout.host_rows is None:
            return self._on_host(heads, layout.host_spans, queries)
        results = queries.new_empty((*queries.shape[:2], heads.value_width))
        in_blocks = list(layout.continued)
        for starts in layout.starts:
            if heads.softcap or heads.sinks is not None or 0 < heads.window < starts.longest:
                in_blocks += starts.runs
            else:
                results[starts.rows] = _from_the_start(heads, starts, queries, rows)
        for run in in_blocks:
            own = slice(run.row, run.row + run.length)
            results[own] = self._in_blocks(heads, run, queries[own], rows[own])
        if layout.host_spans is not None:
            own_queries = queries[layout.host_rows]
            results[layout.host_rows] = self._on_host(heads, layout.host_spans, own_queries)
        return results

    def flush(self) -> None:
        if self._unwritten is not None:
            layer, spans, rows = self._unwritten
            self._cache.write(layer, spans, *rows.addresses())
            self._unwritten = None

    def _on_host(self, heads: Heads, spans: Spans, queries: torch.Tensor) -> torch.Tensor:
        sent = OnItsWay(queries)
        results = host_buffer((*queries.shape[:2], heads.value_width), heads.dtype, queries.device)
        self.flush()
        (address,) = sent.addresses()
        self._cache.attend(heads.native, spans, address, dispatch.address(results))
        return results.to(queries.device, non_blocking=True)

    def _in_blocks(
        self, heads: Heads, run: Run, queries: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        """A running softmax in fp32 over some keys at a time, so a long past takes no memory."""
        # By key head, token and the heads that share the key.
        grouped = queries.unflatten(1, (heads.key_heads, -1)).transpose(0, 1)
        grouped = grouped.float().contiguous() * heads.scale
        totals = grouped.new_zeros((*grouped.shape[:3], heads.value_width))
        sums = grouped.new_zeros((*grouped.shape[:3], 1))
        largest = torch.full_like(sums, _UNSEEN / 2)
        if heads.sinks is not None:
            largest[:], sums[:] = heads.sinks.view(heads.key_heads, 1, -1, 1), 1
        for keys, block in self._blocks(heads, run, rows):
            key, value = (t[0].float() for t in from_rows(block, heads.key_heads, heads.width))
            end = run.first + run.length
            seeing = range(
                max(keys.start, run.first), min(end, keys.stop - 1 + (heads.window or end))
            )
            own = slice(seeing.start - run.first, seeing.stop - run.first)
            scores = (grouped[:, own].flatten(1, 2) @ key.mT).unflatten(1, (len(seeing), -1))
            if heads.softcap:
                scores.div_(heads.softcap).tanh_().mul_(heads.softcap)
            _hide(scores, seeing, keys, heads.window)
            newest = scores.amax(-1, keepdim=True).maximum(largest[:, own])
            shrink = (largest[:, own] - newest).exp_()
            weights = scores.sub_(newest).exp_()
            largest[:, own] = newest
            sums[:, own].mul_(shrink).add_(weights.sum(-1, keepdim=True))
            weighted = (weights.flatten(1, 2) @ value).unflatten(1, (len(seeing), -1))
            totals[:, own].mul_(shrink).add_(weighted)
        results: torch.Tensor = totals.div_(sums)
        return results.transpose(0, 1).flatten(1, 2)

    def _blocks(
        self, heads: Heads, run: Run, rows: torch.Tensor
    ) -> Iterator[tuple[range, torch.Tensor]]:
        kind = rows.device.type
        step = _MOST_SCORES[kind] // (heads.heads * run.length)
        step = min(max(step, _LEAST_KEYS), _MOST_KEYS[kind])
        start = max(run.first + 1 - heads.window, 0) if heads.window else 0
        for at in range(start, run.first, step):
            keys = range(at, min(at + step, run.first))
            yield keys, read_rows(self._cache, heads.layer, [run.sequence], keys, rows)
        for at in range(0, run.length, step):
            block = rows[None, at : at + step]
            yield range(run.first + at, run.first + at + block.shape[1]), block


def _hide(scores: torch.Tensor, queries: range, keys: range, window: int) -> None:
    if keys[-1] <= queries[0] and not 0 < window <= queries[-1] - keys[0]:
        return
    later, earlier = (torch.arange(r.start, r.stop, device=scores.device) for r in (queries, keys))
    distances = later[:, None, None] - earlier
    scores.masked_fill_((distances < 0) | (distances >= (window or queries.stop)), _UNSEEN)


def _from_the_start(
    heads: Heads, starts: Starts, queries: torch.Tensor, rows: torch.Tensor
) -> torch.Tensor:
    shared = from_rows(rows[starts.padded_rows], heads.key_heads, heads.width)
    # Few of PyTorch's kernels can share keys among heads.
    key, value = (each.repeat_interleave(heads.heads // heads.key_heads, 1) for each in shared)
    query = queries[starts.padded_rows].transpose(1, 2)
    with sdpa_kernel(_BACKENDS):
        results = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=heads.scale
        )
    return results.transpose(1, 2).flatten(0, 1)[starts.real]
