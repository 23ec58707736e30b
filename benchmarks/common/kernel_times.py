"""Where the GPU's time went, by kernel."""

import collections

_LINES = 32


class KernelTimes:
    def start(self) -> None:
        from torch import cuda, profiler

        self._on_gpu = cuda.is_available()
        kind = profiler.ProfilerActivity.CUDA if self._on_gpu else profiler.ProfilerActivity.CPU
        self._profile = profiler.profile(activities=[kind])
        self._profile.start()

    def stop(self) -> str:
        """A table. The raw events are summed, since PyTorch's own table takes minutes."""
        self._profile.stop()
        seconds: collections.Counter[str] = collections.Counter()
        calls: collections.Counter[str] = collections.Counter()
        for event in self._profile.profiler.kineto_results.events():
            if event.device_type().name == ("CUDA" if self._on_gpu else "CPU"):
                name = event.name().replace("at::native::", "").removeprefix("void ")[:170]
                seconds[name] += event.duration_ns() / 1e9
                calls[name] += 1
        total = sum(time for name, time in seconds.items() if not name.startswith("Memcpy"))
        lines = (f"{t:7.3f} s {calls[name]:6} {name}" for name, t in seconds.most_common(_LINES))
        return "\n".join([f"{total:7.3f} s in kernels", *lines])
