"""Planning for a model that lies on another drive than scratch does."""

from collections.abc import Sequence
from pathlib import Path

import torch

from .._files.machine.description import Machine
from .planner import Planner
from .probe.measure import glance_at_model


def with_model_drive(
    planner: Planner, batch: int, path: Path, folders: Sequence[str], device: torch.device
) -> Machine:
    """A plan knows one rate of reading. This makes it that of both drives, by their shares."""
    request, machine = planner.request, planner.machine
    stay_in_files = (request.lora or not request.trains) and not (
        request.random_weights or request.packing
    )
    if not stay_in_files:
        return machine
    on_disk = {role: at["disk"] for role, at in planner.memory(batch).placement_bytes.items()}
    if not on_disk["weights"] or (rate := glance_at_model(path, folders, device)) is None:
        return machine
    disk = machine.description["disk"]
    share = on_disk["weights"] / sum(on_disk.values())
    mixed = 1 / (share / rate + (1 - share) / disk["read_bytes_per_second"])
    found = machine.description | {"disk": disk | {"read_bytes_per_second": mixed}}
    return Machine(found, device.type == "cuda")
