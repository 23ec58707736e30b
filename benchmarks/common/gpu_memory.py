"""The first GPU's memory, by the driver's count."""

import threading

_SAMPLE_SECONDS = 0.1


class Meter:
    """Counts what all processes have taken since it was made, so the card must be idle."""

    def __init__(self, has_gpu: bool) -> None:
        self.device = None
        if has_gpu:
            import pynvml

            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByIndex(0)
            self.device = pynvml.nvmlDeviceGetName(card)
            self._read = lambda: pynvml.nvmlDeviceGetMemoryInfo(card).used
            self._idle_bytes = self._read()

    def used_bytes(self) -> int:
        return self._read() - self._idle_bytes if self.device else 0


class Peak:
    """The most that a `Meter` shows within a `with` block."""

    def __init__(self, has_gpu: bool) -> None:
        self.bytes = 0
        self._meter, self._ended = Meter(has_gpu), threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    def __enter__(self) -> "Peak":
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._sampler.join()

    def _sample(self) -> None:
        while not self._ended.wait(_SAMPLE_SECONDS):
            self.bytes = max(self.bytes, self._meter.used_bytes())
