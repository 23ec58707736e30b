"""The true behaviour of a layer's neurons, which its predictor is to foresee."""

import torch
from torch.nn import functional

from ..._files.pack.layout import PackFiles
from .records import LayerLayout, read_records


class Neurons:
    """In fp32. Of the down matrix, only the length of each neuron's vector is held."""

    def __init__(
        self, layout: LayerLayout, data: PackFiles, biases: torch.Tensor, device: torch.device
    ) -> None:
        self.shape = shape = layout.shape
        self._weights = torch.empty(shape.vectors - 1, shape.neurons, shape.width, device=device)
        self._biases = biases.to(device)
        self._lengths = torch.empty(shape.neurons, device=device)
        for part, records in read_records(layout, data):
            vectors = records.to(device).float()
            self._weights[:, part] = vectors[:, :-1].transpose(0, 1)
            self._lengths[part] = vectors[:, -1].norm(dim=1)
        self.first, self.bias = self._weights[0], self._biases[0]

    def levels(self, inputs: torch.Tensor) -> torch.Tensor:
        """A neuron fires where its level is positive."""
        return functional.linear(inputs, self.first, self.bias)

    def effects(self, inputs: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
        """The length of what each neuron adds to the layer's output."""
        effects = levels.relu().mul_(self._lengths)
        if len(self._weights) > 1:
            effects *= functional.linear(inputs, self._weights[1], self._biases[1]).abs_()
        return effects
