"""Loading and timing one row. Each function runs in a process of its own, and yields results."""

import argparse
import functools
import gc
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers import FluxPipeline, WanTransformer3DModel
from diffusers.hooks import apply_group_offloading

import overspill
import overspill._models.loading.diffusion.pipeline  # Once, before the fork.
from benchmarks.common import drive, gpu_memory
from benchmarks.common.processes import process_figure

Result = dict[str, Any]
_DTYPE = torch.bfloat16
_SAMPLED_VALUES = 256
_meter = functools.cache(gpu_memory.Meter)

for library in (diffusers, transformers):
    library.utils.logging.disable_progress_bar()
    library.utils.logging.set_verbosity_error()


def flux(folder: Path, options: argparse.Namespace) -> Iterator[Result]:
    yield _flux(lambda: overspill.load(folder, **_budgets(options)), options)


def flux_resident(folder: Path, options: argparse.Namespace) -> Iterator[Result]:
    yield _flux(lambda: FluxPipeline.from_pretrained(folder, dtype=_DTYPE).to(_device()), options)


def flux_diffusers(folder: Path, options: argparse.Namespace) -> Iterator[Result]:
    """Whole models do not fit, which leaves groups. The small models stay on the GPU.

    The levels share a process, so that PyTorch pins their memory only once.
    """

    def load(level: str) -> FluxPipeline:
        pipeline, has_gpu = FluxPipeline.from_pretrained(folder, dtype=_DTYPE), _device() == "cuda"
        settings = {"offload_type": f"{level}_level", "num_blocks_per_group": 1}
        settings |= dict.fromkeys(["use_stream", "record_stream", "non_blocking"], has_gpu)
        apply_group_offloading(pipeline.transformer, _device(), **settings)
        # By blocks it would move whole, since its blocks are not its own children.
        apply_group_offloading(
            pipeline.text_encoder_2, _device(), **settings | {"offload_type": "leaf_level"}
        )
        pipeline.text_encoder.to(_device())
        pipeline.vae.to(_device())
        return pipeline

    for level in options.levels:
        yield {"level": level} | _flux(lambda level=level: load(level), options)
        gc.collect()
        torch.cuda.empty_cache()


def _flux(load: Callable[[], Any], options: argparse.Namespace) -> Result:
    side, steps = 64 if options.tiny else 1024, []

    def note_step(pipeline: Any, step: int, timestep: Any, values: Any) -> Any:
        steps[-1].append(_now())
        return values

    def run(pipeline: Any, is_warming: bool) -> torch.Tensor:
        steps.append([])
        pipeline.set_progress_bar_config(disable=True)
        return pipeline(
            "a red fox in the snow",
            height=side,
            width=side,
            max_sequence_length=16 if options.tiny else 512,
            num_inference_steps=2 if is_warming else options.steps,
            generator=torch.Generator().manual_seed(0),
            callback_on_step_end=note_step,
            output_type="pt",
        ).images

    result = _measure(load, run, options.images)
    between = [(each[-1] - each[0]) / (len(each) - 1) for each in steps[1:]]
    return result | {"steps": options.steps, "step_seconds": between}


def wan_resident(folder: Path, options: argparse.Namespace) -> Iterator[Result]:
    settings = {"torch_dtype": _DTYPE, "device_map": _device()}
    yield _wan(lambda: WanTransformer3DModel.from_pretrained(folder, **settings), options)


def wan_ram(folder: Path, options: argparse.Namespace) -> Iterator[Result]:
    yield _wan(lambda: overspill.load(folder, **_budgets(options)), options)


def wan_disk(folder: Path, options: argparse.Namespace) -> Iterator[Result]:
    budgets = _budgets(options) | {"ram": "2MiB" if options.tiny else options.disk_ram}
    yield _wan(lambda: overspill.load(folder, **budgets), options)


def _wan(load: Callable[[], Any], options: argparse.Namespace) -> Result:
    frames, height, width = (2, 8, 8) if options.tiny else (21, 60, 104)  # 81 frames of 480 x 832.

    @torch.no_grad()
    def run(model: Any, is_warming: bool) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        shapes = (
            (1, 16, 1 if is_warming else frames, height, width),
            (1, 512, model.config.text_dim),
        )
        video, text = (torch.randn(s, generator=generator).to(_device(), _DTYPE) for s in shapes)
        return model(video, torch.tensor([500.0], device=_device()), text).sample

    result = _measure(load, run, options.passes)
    return result | {"tokens": frames * height * width // 4}


def _measure(
    load: Callable[[], Any], run: Callable[[Any, bool], torch.Tensor], count: int
) -> Result:
    held_bytes = _meter(_device() == "cuda").used_bytes()  # By an earlier level, in this process.
    with gpu_memory.Peak(_device() == "cuda") as peak:
        times = [_now()]
        model = load()
        times.append(_now())
        run(model, True)
        before = drive.kernel_counters()
        times.append(_now())
        for _ in range(count):
            output = run(model, False).flatten().float()
            times.append(_now())
    load_seconds, warm_seconds, *seconds = (b - a for a, b in itertools.pairwise(times))
    try:
        report = str(overspill.report(model))
    except overspill.Error:
        report = None
    return {
        "seconds": seconds,
        "load_seconds": load_seconds,
        "warm_seconds": warm_seconds,
        "gpu_bytes": held_bytes + peak.bytes,
        "host_bytes": process_figure("self", "status", "VmHWM"),
        "disk_read_bytes": (drive.kernel_counters()["read"] - before["read"]) // count,
        "sample": output[:: max(1, len(output) // _SAMPLED_VALUES) | 1].tolist(),
        "report": report,
    }


def _budgets(options: argparse.Namespace) -> dict[str, Any]:
    tier = "gpu" if _device() == "cuda" else "ram"
    return {tier: "4MiB" if options.tiny else options.gpu, "disk": options.disk}


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _now() -> float:
    if _device() == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
