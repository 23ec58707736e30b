"""Fitting a low-rank predictor of which neurons fire.

There is far too little text to learn one from nothing. So it starts as the best low-rank stand-in
for the layer's own first matrix on inputs like those seen, and training only refines that.
"""

import math
import random
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..._files.pack.layout import LayerShape
from .capture import BATCH_ROWS, Inputs
from .neurons import Neurons
from .samples import Splits

_MOST_FRACTION = 1 / 6  # Of a layer's bytes, for its predictor.
_RANK_STEPS = (1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)  # Of the largest rank.
_RECORD_COST = 4  # A byte of predicted records, cached or read, against a byte of predictor.
_SHRINKAGE = 0.1  # Of the covariance towards its diagonal, for directions that the text lacks.
_EPOCHS = 3
_NOISE = 0.2  # Added to inputs, in standard deviations. The true layer labels the result.
_RATE_OF_A, _RATE_OF_B, _RATE_OF_C = 0.03, 0.006, 0.06
_BINS, _SCORE_LIMIT = 8192, 32.0


class PredictorWeights(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor

    def scores(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self.c, inputs @ self.a.T, self.b.T)


def largest_rank(shape: LayerShape) -> int:
    elements = _MOST_FRACTION * shape.neurons * shape.record_bytes / shape.predictor_dtype.itemsize
    return min(_round_rank(elements / (shape.neurons + shape.width)), shape.width)


def training_bytes(shape: LayerShape) -> int:
    """The most that `fit` and its `Neurons` hold, a batch's activations aside."""
    weights = (shape.vectors - 1) * shape.neurons * shape.width
    factorising = 8 * shape.width**2
    training = 6 * sum(count for count, _ in shape.predictor_parts(largest_rank(shape)))
    return 4 * (weights + factorising + training)


@torch.no_grad()
def fit(neurons: Neurons, inputs: Inputs, splits: Splits, recall: float) -> PredictorWeights:
    """In fp32, but with values that the pack's dtypes hold exactly."""
    shape = neurons.shape
    statistics = _Statistics(neurons, inputs.batches(_shuffled(splits.training, 0)))
    factors = _Factors(neurons, statistics)

    def tune(predictor: PredictorWeights) -> tuple[float, float]:
        return _threshold(predictor, neurons, inputs.batches(splits.tuning), recall)

    def cost(rank: int) -> float:
        _, predicted = tune(statistics.for_raw_inputs(factors.predictor(rank)))
        own_bytes = sum(count * dtype.itemsize for count, dtype in shape.predictor_parts(rank))
        return own_bytes + _RECORD_COST * predicted * shape.neurons * shape.record_bytes

    rank = min(sorted({_round_rank(step * largest_rank(shape)) for step in _RANK_STEPS}), key=cost)
    trained = _train(factors.predictor(rank), neurons, statistics, inputs, splits.training)
    a, b, c = statistics.for_raw_inputs(trained, shape.predictor_dtype)
    threshold, _ = tune(PredictorWeights(a, b, c))
    return PredictorWeights(a, b, _rounded(c - threshold, shape.dtype))


def _rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limit = torch.finfo(dtype).max
    return tensor.clamp(-limit, limit).to(dtype).float()


def _shuffled(rows: range, seed: int) -> list[int]:
    return random.Random(seed).sample(rows, len(rows))


def _round_rank(rank: float) -> int:
    return int(rank) // 16 * 16 or max(1, int(rank))


class _Statistics:
    """Of the training inputs. Predictors are fitted to standardised ones."""

    def __init__(self, neurons: Neurons, batches: Iterable[torch.Tensor]) -> None:
        width = neurons.shape.width
        total, products = neurons.first.new_zeros(width), neurons.first.new_zeros(width, width)
        origin, rows, fired, effect = None, 0, 0, 0.0
        for batch in batches:
            # Sums about a point near the mean lose no precision to a large one.
            origin = batch.mean(0) if origin is None else origin
            if rows < 4 * BATCH_ROWS:  # These figures need only be rough.
                levels = neurons.levels(batch)
                fired += int((levels > 0).sum())
                effect += float(neurons.effects(batch, levels).sum())
                self.active = (fired + 1) / ((rows + len(batch)) * neurons.shape.neurons + 2)
            offsets = batch - origin
            total += offsets.sum(0)
            products.addmm_(offsets.T, offsets)
            rows += len(batch)
        assert origin is not None
        self.mean_effect = effect / fired if effect else 1.0
        self.mean = origin + total / rows
        covariance = products.div_(rows).addr_(total / rows, total / rows, alpha=-1)
        variances = covariance.diagonal().clamp(min=0)
        self.deviation = (variances + 1e-4 * variances.median() + 1e-8).sqrt()
        self.correlation = covariance.div_(self.deviation).div_(self.deviation[:, None])
        self.correlation.mul_(1 - _SHRINKAGE).fill_diagonal_(1)

    def for_raw_inputs(
        self, predictor: PredictorWeights, dtype: torch.dtype = torch.float32
    ) -> PredictorWeights:
        a, b = _rounded(predictor.a / self.deviation, dtype), _rounded(predictor.b, dtype)
        return PredictorWeights(a, b, predictor.c - b @ (a @ self.mean))


class _Factors:
    """The directions of the whitened inputs that best explain the levels, best first."""

    def __init__(self, neurons: Neurons, statistics: _Statistics) -> None:
        root = torch.linalg.cholesky(statistics.correlation)
        colouring = statistics.deviation[:, None] * root
        gram, spreads = torch.zeros_like(root), []
        for rows in neurons.first.split(BATCH_ROWS):
            whitened = rows @ colouring
            spreads.append(whitened.norm(dim=1).clamp(min=1e-12))
            # Only a level's sign matters, so each neuron counts alike whatever its scale.
            whitened /= spreads[-1][:, None]
            gram.addmm_(whitened.T, whitened)
        spread = torch.cat(spreads)
        best = torch.linalg.eigh(gram).eigenvectors[:, -largest_rank(neurons.shape) :].flip(1)
        self._a = torch.linalg.solve_triangular(root.T, best, upper=True).T
        self._b = neurons.first @ (colouring @ best) / spread[:, None]
        self._c = (neurons.first @ statistics.mean + neurons.bias) / spread

    def predictor(self, rank: int) -> PredictorWeights:
        """A score is about the log odds of firing, if what the rank leaves out is Gaussian."""
        b = self._b[:, :rank]
        scale = 2 / (1 - b.square().sum(1)).clamp(min=1e-2).sqrt()
        # The limit keeps the score of a neuron that never or always fires within 16 bits.
        c = (self._c * scale).clamp(-1e3, 1e3) + 2
        return PredictorWeights(self._a[:rank].contiguous().clone(), b * scale[:, None], c)


def _train(
    predictor: PredictorWeights,
    neurons: Neurons,
    statistics: _Statistics,
    inputs: Inputs,
    rows: range,
) -> PredictorWeights:
    """Cross-entropy with the classes balanced, and each miss weighted by its effect."""
    a, b, c = predictor
    rates = _RATE_OF_A * float(a.square().mean().sqrt()), _RATE_OF_B, _RATE_OF_C
    optimizer = torch.optim.Adam([{"params": [tensor]} for tensor in predictor])
    balance = (1 - statistics.active) / statistics.active / statistics.mean_effect
    noise = torch.Generator(a.device).manual_seed(0)
    step, steps = 0, _EPOCHS * math.ceil(len(rows) / BATCH_ROWS)
    for epoch in range(_EPOCHS):
        for batch in inputs.batches(_shuffled(rows, epoch)):
            batch.addcmul_(
                torch.empty_like(batch).normal_(0, _NOISE, generator=noise), statistics.deviation
            )
            levels = neurons.levels(batch)
            weights = neurons.effects(batch, levels).mul_(balance)
            standard = (batch - statistics.mean) / statistics.deviation
            hidden = standard @ a.T
            chances = torch.addmm(c, hidden, b.T).sigmoid_()
            errors = torch.where(levels > 0, weights * (chances - 1), chances)
            a.grad, b.grad, c.grad = (errors @ b).T @ standard, errors.T @ hidden, errors.sum(0)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min((step + 1) / 5, 1 - step / steps)
            optimizer.step()
            step += 1
    return predictor


def _threshold(
    predictor: PredictorWeights, neurons: Neurons, batches: Iterable[torch.Tensor], recall: float
) -> tuple[float, float]:
    """The highest that reaches the recall, and the fraction of neurons that score above it."""
    firing = torch.zeros(_BINS, dtype=torch.int64, device=predictor.c.device)
    every, lowest, width = firing.clone(), 0.0, 2 * _SCORE_LIMIT / _BINS
    for batch in batches:
        scores = predictor.scores(batch)
        lowest = min(lowest, float(scores.min()))
        bins = scores.add_(_SCORE_LIMIT).div_(width).clamp_(0, _BINS - 1).int()
        firing += bins[neurons.levels(batch) > 0].bincount(minlength=_BINS)
        every += bins.flatten().bincount(minlength=_BINS)
    allowed = int((1 - recall) * int(firing.sum()))
    # Where nothing fired there is nothing to go by, and even odds will do.
    first = int((firing.cumsum(0) <= allowed).sum()) if firing.any() else _BINS // 2
    threshold = first * width - _SCORE_LIMIT if first else lowest - 1
    return threshold, int(every[first:].sum()) / int(every.sum())
