"""Where the GPU's time went: in which kernels, and waiting before which."""

import collections

import torch


class KernelTimes:
    def start(self) -> None:
        self._kind = "CUDA" if torch.cuda.is_available() else "CPU"
        activity = getattr(torch.profiler.ProfilerActivity, self._kind)
        self._profile = torch.profiler.profile(activities=[activity])
        self._profile.start()

    def stop(self) -> str:
        """Two tables. The raw events are summed, since PyTorch's own table takes minutes."""
        self._profile.stop()
        events = sorted(
            (event.start_ns() / 1e9, event.duration_ns() / 1e9, event.name())
            for event in self._profile.profiler.kineto_results.events()
            if event.device_type().name == self._kind and "Pinned" not in event.name()
        )
        busy, idle, end = collections.Counter(), collections.Counter(), events[0][0]
        for start, seconds, name in events:
            name = name.replace("at::native::", "").removeprefix("void ")[:170]
            busy[name] += seconds
            idle[name] += max(0, start - end)
            end = max(end, start + seconds)
        tables = ("in kernels", busy, 30), ("idle, before these", idle, 8)
        return "\n".join(
            f"{seconds:7.3f} s {name}"
            for title, table, lines in tables
            for name, seconds in [(title, table.total()), *table.most_common(lines)]
        )
