"""Fits the loss, the model's size and the learning rate against compute.

A ladder has only a few budgets, so each curve is a straight line in suitable coordinates. Whatever
so few points cannot determine, such as the lowest possible loss, is a constant here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from pretrainer.training.scaling_law.stored import DataFacts, Optimum, Source

FLOOR = 0.15  # the loss at infinite compute, as a share of the loss of guessing
ONSET = 0.25  # how much more slowly the loss falls while it is near that of guessing
# Size and tokens grow alike (Hoffmann et al., 2022), and `auto`'s learning rate is right. The
# strengths say how far the points must spread to outweigh that, as a sum of squares of log(FLOPs).
SIZE_SLOPE, SIZE_PRIOR_STRENGTH = 0.5, 4.0
LR_SLOPE, LR_PRIOR_STRENGTH = 0.0, 9.0
TREND_REACH = 100  # beyond this multiple of the largest budget, those two slopes hold again
DEFAULT_CURVATURE = 0.02  # see `Optimum.curvature`
# However much is spent on a corpus of U tokens, it teaches no more than 30 U² FLOPs would on new
# text. That is the limit of the law of Muennighoff et al. (2023), and small corpora agree with it.
SATURATION = 30
LM_EPOCHS = 4  # an objective with more default epochs gets that much more from a corpus


@dataclass(frozen=True)
class Repeats:
    """Says what compute is worth on a corpus that runs out."""

    sources: Sequence[Source]
    default_epochs: int  # of the objective

    def epochs(self, tokens: float) -> float:
        """Return how often a run passes over the corpus that its average token comes from."""
        return sum(x.share * (x.share * tokens / x.tokens) for x in self.sources)

    def worth(self, flops: float) -> float:
        """Return the share of `flops` that would reach the same loss on endless data."""
        worth = 0.0
        for source in self.sources:
            tokens = source.tokens / source.share * self.default_epochs / LM_EPOCHS
            worth += source.share / (1 + flops / (SATURATION * tokens**2))
        return worth


@dataclass(frozen=True)
class _Line:
    """A least-squares line over log(FLOPs), whose slope may be drawn towards a prior one."""

    center: float
    level: float
    slope: float
    prior: float
    last: float  # where the line turns to the prior slope

    @classmethod
    def fit(
        cls, flops: Sequence[float], values: Sequence[float], prior: float = 0, strength: float = 0
    ) -> "_Line":
        xs = np.log(flops)
        center, level = xs.mean(), np.mean(values)
        spread = (xs - center) @ (xs - center)
        covariance = (xs - center) @ (np.array(values) - level)
        slope = (covariance + strength * prior) / (spread + strength) if spread else prior
        last = xs.max() + math.log(TREND_REACH) if strength else math.inf
        return cls(float(center), float(level), float(slope), prior, float(last))

    def __call__(self, flops: float) -> float:
        x = math.log(flops)
        turn = min(x, self.last)
        return self.level + self.slope * (turn - self.center) + self.prior * (x - turn)


class _LossScale:
    """Stretches the loss so that it falls in a straight line over log(FLOPs).

    The line is log(loss - floor) - ONSET * log(guessing - loss). That is a power law with a floor
    once the model has learned much, and it levels off towards the loss of guessing at the smallest
    budgets (Alabdulmohsin et al., 2022). Without a loss of guessing, it is a plain power law.
    """

    def __init__(self, losses: Sequence[float], uniform_loss: float | None) -> None:
        self.ceiling = uniform_loss if uniform_loss and max(losses) < uniform_loss else None
        self.floor = min(FLOOR * (self.ceiling or 0), min(losses) * 2 / 3)

    def stretch(self, loss: float) -> float:
        value = math.log(loss - self.floor)
        if self.ceiling:
            value -= ONSET * math.log(self.ceiling - loss)
        return value

    def loss(self, value: float) -> float:
        if not self.ceiling:
            return self.floor + math.exp(value)
        low, high = self.floor, self.ceiling
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if self.stretch(middle) < value else (low, middle)
        return low


class Curves:
    """The curves through some budgets' optima.

    `lr_factors` are their best learning rates, as multiples of `auto`'s. The rate is fitted that
    way so that `auto` carries it to models and runs of any other shape.
    """

    def __init__(
        self,
        optima: Sequence[Optimum],
        lr_factors: Sequence[float],
        data: DataFacts,
        default_epochs: int,
    ) -> None:
        self.repeats = Repeats(data.sources, default_epochs)
        # A best size at the edge only bounds the optimum.
        sized = [x for x in optima if x.curvature is not None] or optima[-1:]
        sizes = [math.log(x.flops_per_token) for x in sized]
        self._size = _Line.fit([x.flops for x in sized], sizes, SIZE_SLOPE, SIZE_PRIOR_STRENGTH)
        self._curvature = median([DEFAULT_CURVATURE, *(x.curvature or 0 for x in sized)])
        factors = [math.log(factor) for factor in lr_factors]
        self._lr = _Line.fit([x.flops for x in optima], factors, LR_SLOPE, LR_PRIOR_STRENGTH)
        self._scale = _LossScale([x.loss for x in optima], data.uniform_loss)
        useful = [x.flops * self.repeats.worth(x.flops) for x in optima]
        self._loss = _Line.fit(useful, [self._scale.stretch(x.loss) for x in optima])

    @property
    def falls(self) -> bool:
        """Whether more compute has lowered the loss."""
        return self._loss.slope < 0

    def flops_per_token(self, flops: float) -> float:
        """Return the best size for a budget."""
        return math.exp(self._size(flops))

    def lr_factor(self, flops: float) -> float:
        return math.exp(self._lr(flops))

    def loss_on_new_data(self, flops: float) -> float:
        """Return the loss at the best size, if there were no end to the data."""
        return self._scale.loss(self._loss(flops))

    def loss(self, flops: float) -> float:
        """Return the loss at the best size, on the ladder's data."""
        return self.loss_on_new_data(flops * self.repeats.worth(flops))

    def size_penalty(self, flops: float, flops_per_token: float) -> float:
        """Return the share by which the loss rises, if the model is not of the best size."""
        return self._curvature * math.log(flops_per_token / self.flops_per_token(flops)) ** 2
