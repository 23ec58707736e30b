"""Choosing the next token of many requests at once, each by its own settings.

Nothing here waits for the device or changes the logits. A sampled token is the one whose score is
highest after Gumbel noise is added. The noise is a hash of the seed, the position and the token, so
it does not depend on the batch or the device, and rounding changes a token only in a near tie.
"""

import collections
import copy
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..._native import Error
from .requests import Request, Sampling

_ELEMENTS_AT_A_TIME = {"cpu": 2**19, "cuda": 2**23}  # The noise takes 24 bytes for each.
# SplitMix64's constants, as signed numbers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_MIXERS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)
# Few models set these, so transformers applies them, to one request at a time.
_RARE_SETTINGS = {
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["sequence_bias", "bad_words_ids", "forced_bos_token_id"]),
    **dict.fromkeys(["forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens", "top_h"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
    "remove_invalid_values": False,
}


class Sampler:
    def __init__(self, model: Any) -> None:
        own = model.generation_config
        if own.guidance_scale not in (None, 1):
            raise Error("the model's guidance_scale needs one prompt at a time. Use --prompt.")
        self._model = model
        self._has_rare_settings = any(
            getattr(own, name, None) not in (None, [], off) for name, off in _RARE_SETTINGS.items()
        )

    def choose(self, logits: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
        """A token for each row, or -1 where the scores are not finite."""
        if not self._has_rare_settings and all(_takes_the_highest(r.sampling) for r in requests):
            return _highest(logits)
        return torch.cat([self._choose(logits[rows], requests[rows]) for rows in pieces(logits)])

    def _choose(self, logits: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
        scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if not self._has_rare_settings:
            _penalize_repetition(scores, requests)
        _add_biases(scores, requests)
        if self._has_rare_settings:
            scores = torch.cat(list(map(self._as_transformers_does, scores.split(1), requests)))
        tokens = _highest(scores)
        if sampled := [row for row, r in enumerate(requests) if r.sampling.temperature]:
            rows, drawing = on_device(sampled, scores), [requests[row] for row in sampled]
            scores = scores.index_select(0, rows)
            if not self._has_rare_settings:
                scores = _narrowed(scores, [request.sampling for request in drawing])
            tokens.index_copy_(0, rows, _highest(scores.add_(_noise(drawing, scores))))
        return tokens

    def _as_transformers_does(self, scores: torch.Tensor, request: Request) -> torch.Tensor:
        own, sampling = copy.copy(self._model.generation_config), request.sampling
        length = len(request.prompt)
        vars(own).update(
            do_sample=sampling.temperature > 0,
            temperature=float(sampling.temperature),
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=float(sampling.repetition_penalty),
            num_beams=1,
            max_length=length + request.most_tokens,
            min_length=own.min_length if own.min_new_tokens is None else 0,
        )
        tokens = on_device([request.prompt + request.tokens], scores)
        self._model._prepare_special_tokens(own, True, device=scores.device)
        processors = self._model._get_logits_processor(
            own, length, tokens[:, :length], device=scores.device
        )
        processed: torch.Tensor = processors(tokens, scores)
        return processed


def score(logits: torch.Tensor, tokens: torch.Tensor, alternatives: int) -> torch.Tensor:
    """For each row: its token's log probability, those of the likeliest, and their numbers."""
    tables = []
    for rows in pieces(logits):
        logprobs = logits[rows].log_softmax(-1, dtype=torch.float32)
        own = logprobs.gather(1, tokens[rows, None].clamp(min=0))
        likeliest = logprobs.topk(min(alternatives, logits.shape[1]))
        tables.append(torch.cat([each.double() for each in (own, *likeliest)], 1))
    return torch.cat(tables)


def pieces(logits: torch.Tensor) -> Iterator[slice]:
    count = max(1, _ELEMENTS_AT_A_TIME[logits.device.type] // logits.shape[1])
    return (slice(start, start + count) for start in range(0, len(logits), count))


def on_device(values: Any, like: torch.Tensor, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """A blocking copy would wait for all the work that is queued."""
    return torch.as_tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def _takes_the_highest(sampling: Sampling) -> bool:
    return not sampling.temperature and sampling.repetition_penalty == 1 and not _biases(sampling)


def _biases(sampling: Sampling) -> bool:
    return bool(sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias)


def _highest(scores: torch.Tensor) -> torch.Tensor:
    best, tokens = scores.max(-1)  # A NaN counts as the highest.
    return tokens.masked_fill_(~best.isfinite(), -1)


def _penalize_repetition(scores: torch.Tensor, requests: Sequence[Request]) -> None:
    places, penalties = [], []
    for row, request in enumerate(requests):
        if request.sampling.repetition_penalty != 1:
            seen = np.append(request.prompt_set, np.array(request.tokens, np.int64))
            places.append(seen + row * scores.shape[1])
            penalties.append(np.full(len(places[-1]), request.sampling.repetition_penalty))
    if places:
        at = on_device(np.concatenate(places), scores)
        penalty = on_device(np.concatenate(penalties), scores, torch.float32)
        old = scores.view(-1).gather(0, at)
        scores.view(-1).scatter_(0, at, torch.where(old < 0, old * penalty, old / penalty))


def _add_biases(scores: torch.Tensor, requests: Sequence[Request]) -> None:
    places: list[int] = []
    amounts: list[float] = []
    for row, request in enumerate(requests):
        if _biases(sampling := request.sampling):
            bias = dict(sampling.logit_bias)
            for token, count in collections.Counter(request.tokens).items():
                penalty = sampling.presence_penalty + sampling.frequency_penalty * count
                bias[token] = bias.get(token, 0) - penalty
            places += [token + row * scores.shape[1] for token in bias]
            amounts += bias.values()
    if places:
        added = on_device(amounts, scores, torch.float32)
        scores.view(-1).scatter_add_(0, on_device(places, scores), added)


def _narrowed(scores: torch.Tensor, settings: Sequence[Sampling]) -> torch.Tensor:
    """After the temperature, `top_k`, `top_p` and `min_p`, in transformers' order."""
    vocabulary = scores.shape[1]
    top_ks = [each.top_k if 0 < each.top_k < vocabulary else vocabulary for each in settings]
    columns = [
        (max(each.temperature, 1e-30), k, each.top_p, math.log(each.min_p or 1e-300))
        for each, k in zip(settings, top_ks, strict=True)
    ]
    temperature, top_k, top_p, least = on_device(columns, scores, torch.float32).split(1, 1)
    # With the highest at 0, a low temperature cannot overflow, and `min_p` is a plain bound.
    scores.sub_(scores.amax(-1, keepdim=True)).div_(temperature)
    limits = [
        k for each, k in zip(settings, top_ks, strict=True) if k < vocabulary or each.top_p < 1
    ]
    if limits:
        ranked = scores.topk(max(limits)).values
        kth = ranked.gather(1, top_k.long().clamp(max=max(limits)) - 1)
        kth.masked_fill_(top_k == vocabulary, -math.inf)
        # Tokens that tie with the last of the `top_k` stay, and so count in the total.
        total = scores.exp().masked_fill_(scores < kth, 0).sum(-1, keepdim=True)
        weights = ranked.exp()
        kept = (weights.cumsum(-1).sub_(weights) < top_p * total).sum(-1, keepdim=True)
        last = ranked.gather(1, kept.clamp(min=1) - 1).masked_fill_(top_p >= 1, -math.inf)
        least = least.maximum(kth).maximum(last)
    return scores.masked_fill_(scores < least, -math.inf)


def _noise(requests: Sequence[Request], like: torch.Tensor) -> torch.Tensor:
    texts = (f"{request.sampling.seed}/{len(request.tokens)}".encode() for request in requests)
    keys = [int.from_bytes(hashlib.sha256(t).digest()[:8], "little", signed=True) for t in texts]
    bits = (
        on_device(keys, like)[:, None] + torch.arange(like.shape[1], device=like.device) * _STRIDE
    )
    for shift, factor in _MIXERS:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    uniform = bits.bitwise_and_(2**63 - 1).float().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    # The largest noise comes from the smallest numbers, where floats are finest.
    return uniform.neg_().log1p_().neg_().log_().neg_()
