"""The best rates that this machine is known to reach."""

from .._files.machine import cached_description

_FIELDS = {
    "disk_read": ("disk", "read_bytes_per_second"),
    "disk_write": ("disk", "write_bytes_per_second"),
    "to_device": ("gpu", "to_device_bytes_per_second"),
    "from_device": ("gpu", "from_device_bytes_per_second"),
    "host_update": ("ram", "adamw_parameters_per_second"),
}
_IMPLAUSIBLE = 1e18


def known_ceilings() -> dict[str, float]:
    """From the last `overspill probe`, by the report's names. What it lacks is left out."""
    description = cached_description() or {}
    ceilings = {}
    for name, (part, field) in _FIELDS.items():
        fields = description.get(part)
        value = fields.get(field) if isinstance(fields, dict) else None
        if isinstance(value, int | float) and 1 < value < _IMPLAUSIBLE:
            ceilings[name] = float(value)
    return ceilings
