"""Says which mixture, batch size and sequence length hold at each step of a run."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from pretrainer.core.config import Section


class Phase(Section):
    """The settings that hold from the step `start`, which counts from 1, until the next phase."""

    start: int
    stage: int | None = None  # the index in `stages`, if the config has any
    batch_size: int
    seq_len: int
    weights: tuple[float, ...]  # each source's relative number of examples; a missing one is 0
    example_tokens: float  # of an average example

    @property
    def step_tokens(self) -> float:
        return self.batch_size * self.example_tokens


class Skip(Section):
    """Batches that are drawn just before the step `before`, and are not trained on."""

    before: int
    batches: int
    phase: Phase  # the settings with which they are drawn


class Draw(NamedTuple):
    """Consecutive batches with the same settings."""

    step: int  # that gets the first batch or, if they are skipped, the one after them
    batches: int | None  # None for the last draw, which has no end
    phase: Phase
    skipped: bool = False


class Timeline(Section):
    """A run's phases in absolute steps. With the seed and the data, it decides every batch.

    A run stores it, so that a new budget or a branch can add phases without changing earlier ones.
    """

    # The fingerprint of every source that the run has had. `Phase.weights` are in this order.
    sources: tuple[str, ...]
    phases: tuple[Phase, ...]
    skips: tuple[Skip, ...] = ()
    # If the sequence length may change, the longest. The sources are then read in `Lanes`.
    longest_seq_len: int | None = None

    @property
    def starts(self) -> tuple[int, ...]:
        """The first step of each phase."""
        return tuple(phase.start for phase in self.phases)

    def phase(self, step: int) -> Phase:
        return self.phases[max(0, bisect_right(self.starts, step) - 1)]

    def spans(self, last_step: int) -> list[tuple[Phase, int]]:
        """Return each phase that begins by `last_step`, with its number of steps until then."""
        stops = [min(start, last_step + 1) for start in (*self.starts[1:], last_step + 1)]
        pairs = zip(self.phases, stops, strict=False)
        return [(phase, stop - phase.start) for phase, stop in pairs if stop > phase.start]

    def tokens(self, last_step: int) -> float:
        """Return the tokens through `last_step`. It is an estimate if examples differ in length."""
        return sum(steps * phase.step_tokens for phase, steps in self.spans(last_step))

    def draws(self) -> Iterator[Draw]:
        """Yield all batches, trained on or skipped, in the order in which they use up the data."""
        steps = sorted({*self.starts, *(skip.before for skip in self.skips)})
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            for skip in self.skips:
                if skip.before == step:
                    yield Draw(step, skip.batches, skip.phase, skipped=True)
            yield Draw(step, following - step if following else None, self.phase(step))

    def with_sources(self, fingerprints: Sequence[str]) -> Self:
        """Append those of the sources that the timeline does not have yet."""
        sources = list(self.sources)
        for fingerprint in fingerprints:
            if sources.count(fingerprint) < fingerprints.count(fingerprint):
                sources.append(fingerprint)
        return self.replace(sources=tuple(sources))

    def slots(self, fingerprints: Sequence[str]) -> list[int]:
        """Return each source's index in `sources`. A source that is listed twice has two."""
        slots: list[int] = []
        for fingerprint in fingerprints:
            matches = (slot for slot, known in enumerate(self.sources) if known == fingerprint)
            slots.append(next(slot for slot in matches if slot not in slots))
        return slots

    def without_batches(self, first: int, last: int) -> Self:
        """Leave out the batches of the steps `first` to `last`. The phases keep their steps."""
        skips = []
        for step, batches, phase, skipped in self.draws():
            if skipped:
                assert batches is not None
                # The data after the gap is reached sooner, and so are the later skips.
                before = step if step <= first else max(first, step - (last - first + 1))
                skips.append(Skip(before=before, batches=batches, phase=phase))
                continue
            stop = last + 1 if batches is None else min(last + 1, step + batches)
            if stop > max(first, step):
                skips.append(Skip(before=first, batches=stop - max(first, step), phase=phase))
        return self.replace(skips=tuple(skips))
