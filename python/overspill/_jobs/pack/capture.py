"""Running calibration text through a model, and keeping the inputs of its ReLU layers on disk."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._files.pack import files
from ..._files.pack.feed_forward import FeedForward
from ..._files.pack.layout import LayerShape
from ..._native import FormatError
from .samples import Sample

BATCH_ROWS = 256


class Inputs:
    """One layer's inputs, a row for each token."""

    def __init__(self, path: Path, shape: LayerShape, device: torch.device) -> None:
        self.path = path
        self._shape = shape
        self._device = device

    def write(self, row: int, values: torch.Tensor, earlier_checksum: int) -> int:
        """Extends the checksum of the rows before `row`."""
        data = files.bytes_of(values.to(self._shape.dtype)).tobytes()
        with files.writing_from(self.path, row * self._shape.vector_bytes) as file:
            file.write(data)
        return files.checksum(data, earlier_checksum)

    def verify(self, rows: int, checksum: int) -> None:
        if files.checksum_of_range(self.path, 0, rows * self._shape.vector_bytes) != checksum:
            raise FormatError(f"{self.path} fails its checksum. Run overspill pack again.")

    def batches(self, rows: Sequence[int]) -> Iterator[torch.Tensor]:
        """In fp32, on the device."""
        for start in range(0, len(rows), BATCH_ROWS):
            yield self._read(rows[start : start + BATCH_ROWS])

    def _read(self, rows: Sequence[int]) -> torch.Tensor:
        size = self._shape.vector_bytes
        with files.reading(self.path) as file:
            data = bytearray().join(files.read_exactly(file, row * size, size) for row in rows)
        values = torch.frombuffer(data, dtype=self._shape.dtype).view(len(rows), -1)
        return values.to(self._device).float()


@torch.no_grad()
def capture(
    model: Any,
    batch: Sequence[Sample],
    layers: Sequence[FeedForward],
    keep: Callable[[int, torch.Tensor], None],
    device: torch.device,
) -> None:
    """Gives `keep` each layer's index and inputs, sample after sample and without padding."""
    tokens, mask = _padded([sample.tokens for sample in batch], device)
    arguments = {"input_ids": tokens, "attention_mask": mask.long()}
    if model.config.is_encoder_decoder:
        arguments = {f"decoder_{name}": value for name, value in arguments.items()}
        source, source_mask = _padded([sample.source or [] for sample in batch], device)
        arguments |= {"input_ids": source, "attention_mask": source_mask.long()}
    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(_watching(model, layer, mask.flatten(), index, keep))
        # The logits are of no use, and would be the largest activation.
        hooks.enter_context(contextlib.suppress(_Seen))
        last = model.get_submodule(layers[-1].down)
        hooks.enter_context(last.register_forward_hook(_stop))
        model(**arguments, use_cache=False)


class _Seen(Exception):
    """Ends the pass after the last layer of interest."""


def _stop(*_: Any) -> None:
    raise _Seen


def _padded(rows: list[list[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    longest = max(map(len, rows))
    tokens = torch.tensor([row + [-1] * (longest - len(row)) for row in rows], device=device)
    return tokens.clamp(min=0), tokens >= 0


@contextlib.contextmanager
def _watching(
    model: Any,
    layer: FeedForward,
    real: torch.Tensor,
    index: int,
    keep: Callable[[int, torch.Tensor], None],
) -> Iterator[None]:
    """Also confirms that the layer runs once for each token, and computes what records assume."""
    seen: dict[str | None, tuple[torch.Tensor, torch.Tensor]] = {}
    passes = 0
    unlike = FormatError(
        f"{layer.name} does not compute down(relu(first(x)){' * up(x)' * bool(layer.up)}) once "
        "for each token, so this model cannot be packed. overspill generate streams it densely."
    )

    def rows(values: torch.Tensor) -> torch.Tensor:
        if values.shape[:-1].numel() != len(real):
            raise unlike
        return values.reshape(len(real), -1)[real]

    def note(path: str) -> Callable[..., None]:
        return lambda _, given, result: seen.update({path: (rows(given[0]), rows(result))})

    def confirm(_: Any, given: tuple[torch.Tensor, ...]) -> None:
        nonlocal passes
        passes += 1
        if passes > 1 or seen.keys() != {layer.first, layer.up or layer.first}:
            raise unlike
        inputs, expected = seen.pop(layer.first)
        expected, actual = expected.relu(), rows(given[0])
        if layer.up is not None:
            inputs_of_up, factor = seen.pop(layer.up)
            expected *= factor
        if not (inputs.isfinite().all() and expected.isfinite().all()):
            raise FormatError(
                f"the activations of {layer.name} are not finite in {inputs.dtype}. Use a wider "
                "dtype, or if there is none, check the model's weights."
            )
        if not torch.equal(actual, expected.to(actual.dtype)) or (
            layer.up is not None and not torch.equal(inputs, inputs_of_up)
        ):
            raise unlike
        keep(index, inputs)

    with contextlib.ExitStack() as hooks:
        for path in filter(None, (layer.first, layer.up)):
            hooks.enter_context(model.get_submodule(path).register_forward_hook(note(path)))
        hooks.enter_context(model.get_submodule(layer.down).register_forward_pre_hook(confirm))
        yield
    if not passes:
        raise unlike
