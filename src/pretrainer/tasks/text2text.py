"""Writing a text for a text or a pair, with an encoder-decoder."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.core.config import Auto, Count, value_or
from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.objectives.base import Objective, Smoothing
from pretrainer.tasks.base import Answer, Task, about
from pretrainer.tasks.classifier import OnTexts, Pairs
from pretrainer.tokenization.word_boundaries import CHINESE

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase


class Writing(Task):
    """Its loss is the decoder's. Its outputs are texts, which come from greedy decoding."""

    decoder = True
    pretrained_lr_factor = 1.0

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        return Objective.loss(self, model, batch)

    def sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        return logits

    def outputs(self, logits: Any, batch: Batch) -> list[Any]:
        return [None] * len(batch["inputs"])

    def counts(self, batch: Arrays) -> dict[str, int]:
        return Objective.counts(self, batch)


def _has_sacrebleu() -> bool:
    return importlib.util.find_spec("sacrebleu") is not None


class TextToText(OnTexts, Writing):
    class Options(Pairs, Smoothing):
        target_len: Count | Auto = "auto"
        """The most tokens in a target. `auto` is `data.seq_len`."""

    layout = "rewrites"
    family = "t5"
    epochs = 10
    mask = "fully_visible"

    def measured(self, parts: Sequence[Any]) -> tuple[str, ...]:
        return ("exact_match", *("bleu", "chrf") * _has_sacrebleu(), "acc", "loss")

    def widths(self) -> dict[str, int]:
        return {
            "inputs": self.seq_len,
            "decoder_inputs": value_or(self.options.target_len, self.seq_len),
        }

    def longest_answer(self, records: Any) -> int:
        """While judging, a model that never ends gets twice the longest target."""
        longest = 8 + 2 * int(np.diff(records.pairs.offsets).max(initial=0))
        most = self.widths()["decoder_inputs"] - len(self.tokenizer.target.decoder_opening) + 1
        return max(1, min(longest, most) if records.answered else most)

    def truncation_counts(self, records: Any) -> dict[str, int]:
        first, second = records.lengths(0), records.lengths(1)
        cut = first + second + len(self.frame.between) * (second > 0) > self.room
        if records.answered:
            room = self.widths()["decoder_inputs"] - len(self.source_to_target([], [])["labels"])
            cut |= np.diff(records.pairs.offsets)[records.rows] > room
        return {"truncated": int(cut.sum())}

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        written, most = self.source_to_target([], source.records.target(index)), self.widths()
        # A target that is cut gets no closing token, which would teach a false end.
        sides = {
            key: written[key][: most["decoder_inputs"]] for key in ("decoder_inputs", "labels")
        }
        return sides | {"inputs": self.texts(source[index])["inputs"]}

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        return [
            about(facts) | {"label": own[0], "truth": facts.get("target")}
            for facts, own in source.by_record(outputs)
        ]

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """Spaces do not count in an exact match, nor does case where the tokenizer has none."""
        side = self.tokenizer.target
        spelt = str.lower if side.encode("A") == side.encode("a") else str
        given, true = ([spelt(answer[key]) for answer in answers] for key in ("label", "truth"))
        same = ["".join(a.split()) == "".join(b.split()) for a, b in zip(given, true, strict=True)]
        scores = {"exact_match": float(np.mean(same))}
        if _has_sacrebleu():
            import sacrebleu

            words = "zh" if 2 * sum(bool(CHINESE.search(x)) for x in true) > len(true) else "13a"
            scores["bleu"] = sacrebleu.corpus_bleu(given, [true], tokenize=words, force=True).score
            scores["chrf"] = sacrebleu.corpus_chrf(given, [true]).score
        return scores
