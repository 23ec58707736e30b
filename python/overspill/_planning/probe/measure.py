"""Measuring this machine."""

import functools
import gc
import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import _native
from ..._files.machine.cache import VERSION, Description, cached_description, keep
from ..._torch import interop
from ..._torch.interop import supply
from ..._torch.precision import has_fast_bf16
from .processor import Effort, Processor

_MIB = 2**20


class Thoroughness(NamedTuple):
    engine_seconds: float  # On each rate.
    processor_seconds: float
    memory_bytes: dict[str, int]  # By the type of device.
    disk_bytes: int
    layers: int  # Of the model that shows the time for an operator.


THOROUGH = Thoroughness(0.25, 0.07, {"cpu": 512 * _MIB, "cuda": 1024 * _MIB}, 4096 * _MIB, 16)
# For a CPU beside a GPU, which few jobs use.
MODERATE = THOROUGH._replace(processor_seconds=0.01, memory_bytes={"cpu": 128 * _MIB}, layers=2)
BRIEF = Thoroughness(0.003, 0.004, {"cpu": 16 * _MIB, "cuda": 256 * _MIB}, 32 * _MIB, 2)
# For `with_present_room` to fill in, where only memory is to be planned.
UNMEASURED: Description = {"disk": {}, "ram": {}, "gpu": {"process_bytes": 0}}


def probe(folders: Sequence[str]) -> Description:
    """Measures all of it, and keeps the result if it can."""
    at_first = _resident_bytes()
    best = interop.resolve_device(None)
    description = _measure_engine(best, folders, THOROUGH)
    _add_processor(description, best, interop.DTYPES, THOROUGH)
    if description["gpu"]:
        before = _resident_bytes()
        _add_processor(description, interop.CPU, interop.DTYPES, MODERATE)
        # A job on the CPU would not load what the GPU needs.
        added = description["cpu"]["process_ram_bytes"] - before
        description["cpu"]["process_ram_bytes"] = at_first + max(0, added)
    description = with_present_room(description, folders, best)
    keep(description)
    return description


def cached_for(device: torch.device, folders: Sequence[str]) -> Description | None:
    """The last probe's result, if it is of the same GPU, cores and drives."""
    found = cached_description()
    try:
        is_same = (
            found is not None
            and found["cpu"]["cores"] == _native.usable_cores()
            and _drives(found["disk"]["folders"]) == _drives(folders)
            and (device.type == "cpu" or found["gpu"]["name"] == torch.cuda.get_device_name(device))
        )
        return with_present_room(found, folders, device) if found and is_same else None
    except (KeyError, TypeError):
        return None


@functools.cache
def glance(device: torch.device, dtype: torch.dtype) -> Description:
    """Rough rates in a second or two, with little memory, for one device and without the disk."""
    description = _measure_engine(device, None, BRIEF)
    _add_processor(description, device, {dtype, torch.float32}, BRIEF)
    return description


def glance_at_disk(description: Description, folders: Sequence[str]) -> Description:
    """A copy, with rough rates for the disk."""
    engine = _engine_probe(interop.CPU, BRIEF)
    disk = description["disk"] | engine.disk(folders)
    return description | {"disk": disk, "features": description["features"] | engine.features()}


def glance_at_model(path: Path, folders: Sequence[str], device: torch.device) -> float | None:
    """How fast a model's file or folder is read, if it is not on a drive that has scratch."""
    files = filter(Path.is_file, path.iterdir() if path.is_dir() else [path])
    largest = max(files, key=os.path.getsize, default=None)
    # Reading a small file, as in a folder that has no weights yet, times only the drive's latency.
    if largest is None or largest.stat().st_size < BRIEF.disk_bytes:
        return None
    if largest.stat().st_dev in _drives(folders):
        return None
    return _engine_probe(device, BRIEF._replace(engine_seconds=0.1)).file(str(largest))


def with_present_room(
    description: Description, folders: Sequence[str], device: torch.device
) -> Description:
    """A copy, with the memory and space that are free now."""
    now: dict[str, dict[str, Any]] = {"disk": {"free_bytes": _native.free_scratch_bytes(folders)}}
    for each in {interop.CPU, device}:
        found = supply(each)
        now["ram" if each.type == "cpu" else "gpu"] = {
            "total_bytes": found.total_bytes,
            "available_bytes": found.available_bytes,
        }
    if "gpu" in now:
        # Kernels that are yet to be loaded will take some of it.
        gpu, loaded = now["gpu"], description["gpu"]["process_bytes"]
        gpu["available_bytes"] -= min(gpu["available_bytes"], max(0, loaded - _in_use(device)))
        gpu["shares_ram"] = bool(torch.cuda.get_device_properties(device).is_integrated)
    return description | {part: description[part] | fields for part, fields in now.items()}


def _resident_bytes() -> int:
    _native.release_freed_memory()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _in_use(gpu: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(gpu)
    return total - free


def _drives(folders: Sequence[str]) -> list[int]:
    paths = [Path(folder).absolute() for folder in folders or [_native.default_scratch_folder()]]
    found = (next(filter(os.path.exists, (path, *path.parents))) for path in paths)
    return sorted(path.stat().st_dev for path in found)


def _memory_bytes(device: torch.device, how: Thoroughness) -> int:
    return max(4 * _MIB, min(how.memory_bytes[device.type], supply(device).available_bytes // 4))


def _engine_probe(device: torch.device, how: Thoroughness) -> _native.Probe:
    memory_bytes = min(_memory_bytes(device, how), supply(interop.CPU).available_bytes // 4)
    return _native.Probe(device.index, how.engine_seconds, memory_bytes, how.disk_bytes)


def _measure_engine(
    device: torch.device, folders: Sequence[str] | None, how: Thoroughness
) -> Description:
    has_gpu, engine = device.type == "cuda", _engine_probe(device, how)
    disk: dict[str, Any] = {}
    if folders is not None:
        disk = {"folders": list(folders) or [_native.default_scratch_folder()]}
        disk |= engine.disk(folders)
        disk["random_read_bytes_per_second"] = {str(n): r for n, r in engine.random_reads().items()}
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _native.host_memory().total_bytes
    return {
        "version": VERSION,
        "name": platform.node(),
        "disk": disk,
        "ram": engine.ram() | {"cgroup_limit_bytes": limit if limit < installed else None},
        "cpu": {"cores": _native.usable_cores()},
        "gpu": {"name": torch.cuda.get_device_name(device)} | engine.gpu() if has_gpu else None,
        "features": engine.features(),
    }


def _add_processor(
    description: Description, device: torch.device, dtypes: Iterable[torch.dtype], how: Thoroughness
) -> None:
    has_gpu = device.type == "cuda"
    part = description["gpu" if has_gpu else "cpu"]
    effort = Effort(how.processor_seconds, _memory_bytes(device, how))
    processor = Processor(device, effort)
    first, *others = sorted(dtypes, key=lambda dtype: dtype != processor.usual_dtype)
    with torch.random.fork_rng([device] if has_gpu else []), torch.enable_grad():
        part["work_per_second"] = processor.elementwise_rates() | processor.rates_in(first)
        part["seconds_per_operator"] = processor.seconds_per_operator(how.layers)
        # What is left now is the libraries, and the kernels that a job in one dtype loads.
        gc.collect()
        part["process_ram_bytes"] = _resident_bytes()
        if has_gpu:
            torch.cuda.empty_cache()
            part["process_bytes"] = _in_use(device)
        part["fast_bf16"] = has_fast_bf16(device)
        hasty = Processor(device, effort._replace(seconds=effort.seconds / 2))
        for dtype in others:
            part["work_per_second"] |= hasty.rates_in(dtype)
    if has_gpu:
        torch.cuda.empty_cache()
