"""overspill's side: one load, and then each work through the stock `generate`."""

import dataclasses
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import overspill

from ...common.kernel_times import KernelTimes
from .job import Clock, Job, Result, Work

# transformers imports this lazily. Doing it here overlaps it with the writing of the model.
_ = transformers.LlamaForCausalLM
_LANES = "disk_read", "to_device", "host_products"
_PROFILED_STEPS = {"one": 10, "batch": 2, "prompt": 1}


def run(job: Job, await_quiet: Callable[[], None]) -> Iterator[Result]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # As `overspill generate` does.
    device = "cuda" if job.gpu_bytes else "cpu"
    began = time.perf_counter()
    model = overspill.load(job.path, device=device, **job.settings)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # Greedy, endless.
    common = {
        "load_seconds": time.perf_counter() - began,
        "settings": job.settings,
        "version": f"torch {torch.__version__}, transformers {transformers.__version__}",
    }
    # A full collection takes Python almost half a second, and would land in one step.
    gc.collect()
    gc.freeze()
    await_quiet()
    loaded = _moved_bytes(model)
    for work in job.works:
        clock = Clock(work, lambda: _moved_bytes(model), lambda: _busy_seconds(model, loaded))
        chosen = _perform(model, work, clock)
        result = clock.result() | {"chosen": chosen}
        yield common | result | {"report": overspill.report(model).to_dict()}
    # Last, since a profiler takes memory and slows every later launch.
    for work in job.works if job.profiles else ():
        _profile(model, work)


def _perform(model: Any, work: Work, clock: Clock) -> list[list[int]]:
    tokens = torch.from_numpy(work.tokens).to(model.device)
    return (_read_prompts if work.name == "prompt" else _decode)(model, work, tokens, clock)


class _ProfilingClock(Clock):
    def end_warm_up(self) -> None:
        self.kernels = KernelTimes()
        self.kernels.start()
        super().end_warm_up()


def _profile(model: Any, work: Work) -> None:
    warm_up = min(work.warm_up_steps, 3)
    tokens = work.tokens[: warm_up + _PROFILED_STEPS[work.name]]
    work = dataclasses.replace(work, tokens=tokens, warm_up_steps=warm_up)
    _perform(model, work, clock := _ProfilingClock(work))
    print(f"{work.name}: {clock.timed_steps} steps in {clock.seconds():.3f} s under the profiler")
    print(clock.kernels.stop(), flush=True)


def _moved_bytes(model: Any) -> dict[str, int]:
    moved = overspill.report(model).moved_bytes
    return {key: moved.get(key, 0) for key in _LANES}


def _busy_seconds(model: Any, loaded: dict[str, int]) -> dict[str, float]:
    """The report's bytes include those of loading, and its rates do not."""
    moved, rates = _moved_bytes(model), overspill.report(model).rates
    return {key: (moved[key] - loaded[key]) / rates[key] if key in rates else 0 for key in _LANES}


def _generate(model: Any, prompts: torch.Tensor, count: int, **options: Any) -> torch.Tensor:
    mask = torch.ones_like(prompts)
    return model.generate(input_ids=prompts, attention_mask=mask, max_new_tokens=count, **options)


def _read_prompts(model: Any, work: Work, tokens: torch.Tensor, clock: Clock) -> list[list[int]]:
    chosen = []
    for step, prompts in enumerate(tokens):
        if step == work.warm_up_steps:
            clock.end_warm_up()
        chosen.append(_generate(model, prompts, 1)[:, -1].tolist())
        clock.end_step()
    return chosen


def _decode(model: Any, work: Work, tokens: torch.Tensor, clock: Clock) -> list[list[int]]:
    prompts = tokens[0] if work.text is None else tokens.new_tensor([work.text])
    guide = _Guide(work, tokens, clock)
    # As for a real model, `generate` tries each token for an end. None is one.
    end = model.config.vocab_size
    _generate(model, prompts, len(tokens), logits_processor=[guide], eos_token_id=end)
    if len(guide.chosen) != len(tokens):
        raise RuntimeError(f"{len(guide.chosen)} steps were taken, of {len(tokens)}")
    for event in guide.ends[1:]:
        clock.end_step(guide.ends[0].elapsed_time(event) / 1000)
    return torch.stack(guide.chosen).tolist()


class _Guide(transformers.LogitsProcessor):
    """Notes each step's likeliest tokens and its end, and then makes the work's next ones win."""

    def __init__(self, work: Work, tokens: torch.Tensor, clock: Clock) -> None:
        self.chosen: list[torch.Tensor] = []
        self.ends: list[torch.cuda.Event] = []  # Python runs ahead, so a GPU times itself.
        self._work = work
        self._tokens = tokens
        self._clock = clock

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.chosen.append(scores.argmax(-1))
        done = len(self.chosen)
        if done == self._work.warm_up_steps:
            scores.cpu()  # This waits for the GPU, which is then idle when the clock starts.
            self._clock.end_warm_up()
        if scores.is_cuda and self._clock.is_warm:
            self.ends.append(torch.cuda.Event(enable_timing=True))
            self.ends[-1].record()
        elif done > self._work.warm_up_steps:
            self._clock.end_step()
        if self._work.text is None and done < len(self._tokens):
            return scores.scatter(1, self._tokens[done], torch.inf)
        return scores
