"""Decides on the device whether a step's loss or gradient norm is a spike.

All ranks get the same loss and norm from an all-reduce. The rule only sorts, compares and does
correctly rounded arithmetic, with no logarithm and no long sum, so they all decide alike.

The constants were chosen by replaying healthy runs. Run `benchmarks/spikes.py` after a change.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

WINDOW = 128  # applied steps
MIN_STEPS = 8  # in the window before any step is judged
RECENT_STEPS = 5  # whose median follows a steeply falling loss
# A spike also exceeds three times the third-largest rise from one step of the window to the next.
RISE_FACTOR = 3
RISE_RANK = 3
MIN_LOSS_SHARE = 0.15  # of the current loss, by which a spike exceeds it
MIN_NORM_RATIO = 10
# Skipping stops after this many spikes. Four applied steps cancel one spike.
MAX_SPIKES = 10
SPIKES_CANCELLED_PER_STEP = 0.25


class BatchTraits(NamedTuple):
    """What the host knows about a global batch. It says how far a healthy step may stray."""

    examples: int
    targets: list[int]  # the number that each of the objective's losses averages over
    shuffled: bool = True
    imbalance: float = 0.0  # the share of the batch in which it differs from its mixture

    def loss_margin(self) -> float:
        """Return the rise of the loss, in nats, that good data can cause."""
        # Consecutive examples come from a few documents, however many examples there are.
        documents = self.examples if self.shuffled else min(self.examples, 4)
        return max(
            6 / documents,  # one document in another language
            12 / math.sqrt(min(self.targets)),  # a few unlikely targets
            20 * self.imbalance,  # a harder source, which most batches have less of
        )

    def loss_share(self) -> float:
        """Return the rise that good data can cause, as a share of the current loss."""
        # With one label or score for each example, a single one can outweigh thousands.
        if max(self.targets) <= self.examples:
            return max(MIN_LOSS_SHARE, 4096 / self.examples)
        return MIN_LOSS_SHARE

    def norm_ratio(self) -> float:
        """Return the factor by which good data can raise the gradient norm."""
        few = 1 / self.examples + 16 / min(self.targets)
        return MIN_NORM_RATIO * (1 + few + 10 * self.imbalance)

    def peak_norm_share(self) -> float:
        """Return the share of the run's highest gradient norm that counts as ordinary.

        A model that fits a few targets has a gradient near 0, until it gets one of them wrong.
        """
        return min(1.0, 64 / min(self.targets))


class SpikeDetector:
    """Scores each step against the last applied ones, without making the host wait.

    A score is the rise over the current level, divided by the rise that healthy steps stay below.
    A step is a spike if its score for the loss or for the gradient norm exceeds `threshold`.
    """

    def __init__(self, threshold: float, device: torch.device, stored: Mapping[str, Any]) -> None:
        """`stored` is the result of `state`, or is empty."""
        self._threshold = threshold
        rows = [stored.get("losses", []), stored.get("grad_norms", [])]
        # The newest step is the last column, and infinity marks an empty place.
        self._window = torch.tensor([([math.inf] * WINDOW + x)[-WINDOW:] for x in rows]).to(device)
        lowest_loss = stored.get("lowest_loss")
        self._lowest_loss, self._peak_norm, self._spikes = torch.tensor(
            [
                math.inf if lowest_loss is None else lowest_loss,
                stored.get("peak_grad_norm", 0.0),
                stored.get("spikes", 0.0),
            ]
        ).to(device)
        self.scores: dict[str, Tensor] = {}  # of the last step

    def state(self) -> dict[str, Any]:
        """Return the window as JSON values, which hold fp32 exactly. This waits for the device."""
        losses, norms = ([x for x in row if x != math.inf] for row in self._window.tolist())
        lowest_loss = self._lowest_loss.item()
        return {
            "losses": losses,
            "grad_norms": norms,
            "lowest_loss": None if lowest_loss == math.inf else lowest_loss,
            "peak_grad_norm": self._peak_norm.item(),
            "spikes": self._spikes.item(),
        }

    def restart(self) -> None:
        """Forget all steps, because the next ones are not comparable with them."""
        self._restart_if(torch.ones_like(self._spikes, dtype=torch.bool))

    def _restart_if(self, condition: Tensor) -> None:
        self._window = self._window.masked_fill(condition, math.inf)
        self._lowest_loss = self._lowest_loss.masked_fill(condition, math.inf)
        self._peak_norm = self._peak_norm.masked_fill(condition, 0)
        self._spikes = self._spikes.masked_fill(condition, 0)

    def _medians(self) -> tuple[Tensor, Tensor]:
        """Return the (loss, norm) medians of the last few steps, and those of the whole window.

        They are found by sorting, since `torch.median` has no deterministic CUDA kernel.
        """
        recent = self._window[:, -RECENT_STEPS:].sort().values[:, RECENT_STEPS // 2]
        middle = (self._window < math.inf).sum(1, keepdim=True) // 2
        return recent, self._window.sort().values.gather(1, middle)[:, 0]

    def _tolerated_rises(self) -> Tensor:
        """Return the loss's difference and the norm's ratio that the window's own noise allows."""
        losses, norms = self._window
        rises = torch.stack([losses[1:] - losses[:-1], norms[1:] / norms[:-1]]).nan_to_num(0, 0, 0)
        return RISE_FACTOR * rises.sort().values[:, -RISE_RANK]

    @torch.no_grad()
    def is_spike(self, batch: BatchTraits, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Judge one step, and add it to the window unless it is a spike or is not finite."""
        values = torch.stack([loss, grad_norm]).float()
        loss, grad_norm = values
        (recent_loss, recent_norm), (median_loss, median_norm) = self._medians()
        loss_rise, norm_rise = self._tolerated_rises()
        is_finite = values.isfinite().all()
        is_judged = is_finite & (self._window[0, -MIN_STEPS] < math.inf)

        margin = (recent_loss.abs() * batch.loss_share()).maximum(loss_rise)
        margin = margin.clamp(min=batch.loss_margin())
        # The return from a few easy batches to the window's usual loss is no spike.
        loss_level = recent_loss.maximum(median_loss - margin / 2)
        loss_score = (loss - loss_level) / margin

        ordinary_norm = self._peak_norm * batch.peak_norm_share()
        norm_level = torch.stack([recent_norm, median_norm, self._window[1, -1], ordinary_norm])
        # Near a loss of 0, the gradient of a hard batch grows in proportion to its loss.
        expected_norm = norm_level.amax() * (loss / loss_level).clamp(min=1)
        norm_score = grad_norm / expected_norm / norm_rise.clamp(min=batch.norm_ratio())
        # A high norm is more suspect beside an unusual loss, which may be low: one repeated token.
        norm_score = norm_score * (1 + 2 * loss_score.abs().clamp(max=1))

        # Nothing can be said of a norm whose level is 0.
        scores = torch.stack([loss_score, norm_score]).nan_to_num(0, 0, 0) * is_judged
        is_spike = scores.amax() > self._threshold
        is_applied = is_finite & ~is_spike
        appended = torch.cat([self._window[:, 1:], values[:, None]], 1)
        self._window = appended.where(is_applied, self._window)
        self._peak_norm = self._peak_norm.maximum(recent_norm.where(is_judged, 0))
        self._lowest_loss = self._lowest_loss.minimum(median_loss.where(is_judged, math.inf))
        spikes = self._spikes + is_spike - SPIKES_CANCELLED_PER_STEP * is_applied
        self._spikes = spikes.clamp(min=0)

        # Skipping cures neither a lasting rise, nor one that came too slowly to be a spike.
        has_climbed = is_judged & (recent_loss - self._lowest_loss > 2 * margin)
        has_shifted = has_climbed | (self._spikes >= MAX_SPIKES)
        self._restart_if(has_shifted)
        self.scores = {"loss_spike": scores[0], "grad_norm_spike": scores[1]}
        self.scores["lasting_rise"] = has_shifted.float()
        return is_spike
