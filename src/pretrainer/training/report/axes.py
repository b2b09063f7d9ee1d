"""Chooses the range and the labelled ticks of a chart's axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

MAX_TICKS = 6  # as many labels as fit side by side on a phone
PADDING = 0.04  # the share of the range that is left free at each end


@dataclass(frozen=True)
class Axis:
    """What an axis shows. Its range follows from the values that are drawn."""

    title: str = ""
    label: Callable[[float], str] = "{:.4g}".format
    log: bool = False
    from_zero: bool = False
    whole_numbers: bool = False

    def can_show(self, value: float) -> bool:
        return math.isfinite(value) and (value > 0 or not self.log)


PLAIN_AXIS = Axis()


def _linear_ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / MAX_TICKS))
    gap = next(power * x for x in (1, 2, 5, 10, 20) if (high - low) / (power * x) < MAX_TICKS)
    return [gap * index for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    if high / low < 8:
        return _linear_ticks(low, high)
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for units in ((1, 2, 5), (1, 3), (1,)):
        ticks = [x for n in exponents for unit in units if low <= (x := unit * 10.0**n) <= high]
        if len(ticks) <= MAX_TICKS:
            return ticks
    return ticks[:: math.ceil(len(ticks) / MAX_TICKS)]


class Scale:
    """An axis with a range that holds the given values."""

    def __init__(self, axis: Axis, values: Sequence[float]) -> None:
        self.axis = axis
        low, high = self._stretch(min(values)), self._stretch(max(values))
        starts_at_zero = axis.from_zero and not axis.log and low >= 0
        if starts_at_zero:
            low = 0
        margin = (high - low) * PADDING
        if high - low <= 1e-9 * abs(high):
            margin = 0.2 if axis.log else abs(high) * 0.1 or 1
        self._low, self._high = 0 if starts_at_zero else low - margin, high + margin

    def _stretch(self, value: float) -> float:
        return math.log10(value) if self.axis.log else value

    def share(self, value: float) -> float:
        """Return where a value lies, from 0 at the start of the axis to 1 at its end."""
        return (self._stretch(value) - self._low) / (self._high - self._low)

    def ticks(self) -> list[tuple[float, str]]:
        """Return round values in the range with their labels, no two of which read the same."""
        if self.axis.log:
            values = _log_ticks(10**self._low, 10**self._high)
        else:
            values = _linear_ticks(self._low, self._high)
        if self.axis.whole_numbers:
            values = [value for value in values if abs(value - round(value)) < 1e-6]
        labels = [self.axis.label(value) for value in values]
        if any(left == right for left, right in pairwise(labels)):
            labels = [f"{value:.10g}" for value in values]
        return list(zip(values, labels, strict=True))
