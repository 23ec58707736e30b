"""Reading a machine's description, and turning it into the cost model's terms."""

import json
import math
import os
from pathlib import Path
from typing import Any

from ... import _native
from ..._native import FormatError
from .cache import VERSION, Description

_SHIPPED = Path(__file__).with_name("descriptions")
_MOST_FILE_BYTES = 2**20
_MOST = 2.0**62


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.json"))


def read(source: str) -> Description:
    """From a file, or by the name of a shipped one."""
    is_shipped = not os.path.isfile(source) and source in shipped_names()
    try:
        with open(_SHIPPED / f"{source}.json" if is_shipped else source, "rb") as file:
            description = json.loads(file.read(_MOST_FILE_BYTES))
    except OSError as error:
        raise FormatError(
            f"cannot read the machine {source}: {error.strerror}. Give a file from "
            f"`overspill probe --json`, or one of: {', '.join(shipped_names())}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the machine {source} is not valid JSON: {error}") from None
    if not isinstance(description, dict):
        raise FormatError(f"the machine {source} must be a JSON object")
    if description.get("version", VERSION) != VERSION:
        raise FormatError(
            f"the machine {source} has version {json.dumps(description['version'])[:40]}, and "
            f"this release reads {VERSION}. Probe it again."
        )
    for key in description:
        if key != "gpu" and key.lower() == "gpu":  # The one part that may be left out.
            raise FormatError(f"the machine {source} has a part called {key}. Call it gpu.")
    return description | {"name": source}


class Machine:
    """A description, as it serves a job on its GPU or on its CPU."""

    def __init__(self, description: Description, on_gpu: bool) -> None:
        self.description = description
        self.name = str(description.get("name"))
        self.device_type, self._processor = ("cuda", "gpu") if on_gpu else ("cpu", "cpu")
        self.ram = self._supply("ram")
        self.gpu = self._supply("gpu") if on_gpu else None
        self.has_fast_bf16 = self._find(self._processor, "fast_bf16") is not False
        self.scratch_is_in_ram = self._find("features", "scratch") == "in RAM"

    def with_more_ram(self, more: int) -> "Machine":
        ram = {
            "total_bytes": self.ram.total_bytes + more,
            "available_bytes": self.ram.available_bytes + more,
        }
        changed = self.description | {"ram": self.description["ram"] | ram}
        return Machine(changed, self.gpu is not None)

    def capacity(self) -> _native.Capacity:
        return _native.Capacity(
            self.gpu,
            self.ram,
            int(self._amount("disk", "free_bytes")),
            int(self._amount("gpu", "process_bytes", default=0)) if self.gpu else 0,
            int(self._amount(self._processor, "process_ram_bytes", default=0)),
            self.scratch_is_in_ram,
            self._find("gpu", "shares_ram") is True,
        )

    def rates(self, trains: bool) -> _native.Rates:
        rates = _native.Rates()
        rates.disk_read = self._rate("disk", "read_bytes_per_second")
        rates.disk_write = self._rate("disk", "write_bytes_per_second")
        rates.host_seconds_per_disk_byte = self._amount("disk", "host_seconds_per_byte", default=0)
        rates.ram_copy = self._rate("ram", "copy_bytes_per_second")
        rates.ram_read = self._amount("ram", "read_bytes_per_second", default=0)
        rates.adamw_parameters = self._rate("ram", "adamw_parameters_per_second")
        rates.adamw_int8_parameters = self._amount(
            "ram", "adamw_int8_parameters_per_second", default=0
        )
        if self.gpu:
            rates.to_gpu = self._rate("gpu", "to_device_bytes_per_second")
            rates.from_gpu = self._rate("gpu", "from_device_bytes_per_second")
            rates.both_ways = self._rate("gpu", "both_ways_bytes_per_second")
            rates.gpu_copy = self._rate("gpu", "copy_bytes_per_second")
            rates.host_seconds_per_link_byte = self._amount(
                "gpu", "host_seconds_per_byte", default=0
            )
        task = "train" if trains else "generate"
        rates.seconds_per_operator = self._amount(self._processor, "seconds_per_operator", task)
        work = self._processor, "work_per_second"
        curves = {kind: self._curve(*work, kind) for kind in self._table(*work)}
        # A processor has rates for the engine's products only if those replace PyTorch's.
        stock = {kind.replace("matmul_", "vectors_"): curve for kind, curve in curves.items()}
        rates.work = stock | curves
        return rates

    def _find(self, *path: str) -> Any:
        found: Any = self.description
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def _refuse(self, path: tuple[str, ...], wanted: str) -> FormatError:
        found = self._find(*path)
        state = "is missing" if found is None else f"is {json.dumps(found)[:40]}"
        return FormatError(f"in the machine {self.name}, {'.'.join(path)} {state}. Give {wanted}.")

    def _amount(self, *path: str, default: float | None = None) -> float:
        found = self._find(*path)
        if found is None and default is not None:
            return default
        if type(found) not in (int, float) or not 0 <= found <= _MOST:
            raise self._refuse(path, "a number that is not negative")
        return float(found)

    def _rate(self, *path: str) -> float:
        found = self._find(*path)
        if type(found) not in (int, float) or not 1 <= found <= _MOST:
            raise self._refuse(path, "a number from 1 up")
        return float(found)

    def _supply(self, part: str) -> _native.Supply:
        total = self._rate(part, "total_bytes")
        available = min(total, self._amount(part, "available_bytes", default=total))
        return _native.Supply(int(total), int(available))

    def _table(self, *path: str) -> dict[str, Any]:
        if not isinstance(found := self._find(*path), dict) or not found:
            raise self._refuse(path, "an object")
        return found

    def _curve(self, *path: str) -> dict[float, float]:
        try:
            curve = {float(size): self._rate(*path, size) for size in self._table(*path)}
        except ValueError:
            curve = {}
        if not curve or not all(0 < size < math.inf for size in curve):
            raise self._refuse(path, "rates by positive sizes")
        return curve
