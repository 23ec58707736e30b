"""The first GPU's memory, by the driver's count."""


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
