"""Measuring a layer's sparsity, and its predictor, on held-out text."""

import torch

from ..._files.pack.layout import WINDOWS
from ..._files.pack.manifest import Quality
from .capture import Inputs
from .neurons import Neurons
from .predictor import PredictorWeights


def measure(predictor: PredictorWeights, neurons: Neurons, inputs: Inputs, rows: range) -> Quality:
    """The samples follow one another, as replies do through a cache."""
    fired = predicted = found = 0
    recent = [0] * len(WINDOWS)
    last_fired = torch.full((1, neurons.shape.neurons), -max(WINDOWS), device=neurons.bias.device)
    start = 0
    for batch in inputs.batches(rows):
        fires, chosen = neurons.levels(batch) > 0, predictor.scores(batch) > 0
        fired += int(fires.sum())
        predicted += int(chosen.sum())
        found += int((fires & chosen).sum())
        now = torch.arange(start, start + len(batch), device=batch.device)[:, None]
        last_fired = torch.where(fires, now, last_fired[-1:]).cummax(0).values
        ages = now - last_fired
        recent = [n + int((ages < window).sum()) for n, window in zip(recent, WINDOWS, strict=True)]
        start += len(batch)
    total = len(rows) * neurons.shape.neurons
    return Quality(
        active_fraction=fired / total,
        predicted_fraction=predicted / total,
        recall=found / fired if fired else 1.0,
        false_positive_rate=(predicted - found) / max(total - fired, 1),
        window_fractions=[count / total for count in recent],
    )
