"""A tag for each word, such as those that mark named entities."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.data.sampling.collate import Arrays, Example, real_tokens
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import concat_ids
from pretrainer.objectives.cls import Classes
from pretrainer.tasks.base import Answer, Cases, TextTask, about, sampled, tsv
from pretrainer.tasks.classifier import Classifying
from pretrainer.tasks.metrics import chunked, entities, set_scores

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.models.requirements import ModelRequirements


UNFRAMED = "no special tokens around its words"


class Tagging(TextTask, Classifying):
    """A word is judged at its first token. A long text is cut between words, into even windows."""

    class Options(Classes):
        crf: bool = False
        """Put a CRF over the tags."""
        framed: bool = True
        """Whether the opening and the closing token stand around the words."""

    layout = "tags"
    heads = ("tag",)
    vectors = ()

    def needs(self, name: str) -> ModelRequirements:
        unequal = None if self.options.framed else UNFRAMED
        return replace(super().needs(name), crf=self.options.crf, export_blocker=unequal)

    def measured(self, parts: Sequence[Any]) -> tuple[str, ...]:
        spans = ("f1", "precision", "recall", "macro_f1") * chunked(self.labels)
        return (*spans, "acc", "loss")

    def first_bias(self, records: Sequence[Any]) -> np.ndarray:
        tags = [number for facts in sampled(records) for number in self.numbers(facts)]
        given = np.bincount(tags, minlength=len(self.labels)) + 1
        return np.log(given / given.max())

    def _cuts(self, starts: list[int], tokens: int) -> list[int]:
        """Return the first word of each window, and then the number of words."""
        size, edges, cuts = -(-tokens // max(1, -(-tokens // self.room))), [*starts, tokens], [0]
        while cuts[-1] < len(starts):
            rest_fits = tokens - edges[cuts[-1]] <= self.room
            reach = bisect_right(edges, edges[cuts[-1]] + (self.room if rest_fits else size)) - 1
            cuts.append(max(reach, cuts[-1] + 1))
        return cuts

    def source(self, records: Any) -> Any:
        self.classes(records)
        lengths = records.lengths(0)
        windows = np.sign(lengths)
        for index in np.flatnonzero(lengths > self.room):
            windows[index] = len(self._cuts(records.facts(index)["starts"], lengths[index])) - 1
        return Cases(records, windows)

    def truncation_counts(self, records: Any) -> dict[str, int]:
        return {"windowed": int((records.lengths(0) > self.room).sum())}

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        (tokens,), facts, window = source[index]
        starts, tags = facts["starts"], self.numbers(facts) or [0] * len(facts["starts"])
        first, end = self._cuts(starts, len(tokens))[window : window + 2]
        own = tokens[starts[first] : [*starts, len(tokens)][end]][: self.room]
        before, _, after = self.frame if self.options.framed else ([], [], [])
        inputs = concat_ids(before, own, after)
        labels = np.full(len(inputs), IGNORE)
        labels[np.add(starts[first:end], len(before) - starts[first])] = tags[first:end]
        return {"inputs": inputs, "labels": labels}

    def counts(self, batch: Arrays) -> dict[str, int]:
        words = int((batch["labels"] != IGNORE).sum())
        return {"tokens": real_tokens(batch, "inputs"), "loss": words, "acc": words}

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        """Return the words' logits and tags, each row's at its start, and any transitions."""
        results, unscored = model(batch, returns="logits"), batch["labels"] == IGNORE
        order = unscored.byte().argsort(dim=1, stable=True)
        logits = results["tag"].take_along_dim(order[..., None], 1)
        return logits, batch["labels"].gather(1, order), results.get("transitions")

    def _best(self, logits: Tensor, tags: Tensor, transitions: Tensor | None) -> Tensor:
        from pretrainer.nn.crf import best_paths

        real = tags != IGNORE
        return logits.argmax(-1) if transitions is None else best_paths(logits, real, transitions)

    def sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        from pretrainer.nn.crf import path_loss
        from pretrainer.nn.loss import plain_score

        scores, tags, transitions = logits
        if transitions is None:
            loss = plain_score(scores.flatten(0, 1), tags.flatten()).loss
        else:
            loss = path_loss(scores, tags, transitions)
        return {"loss": loss, "acc": (self._best(*logits) == tags).sum().float()}

    def outputs(self, logits: Any, batch: Batch) -> list[Any]:
        rows = zip(self._best(*logits).tolist(), (logits[1] != IGNORE).sum(1).tolist(), strict=True)
        return [row[:count] for row, count in rows]

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        return [
            about(facts)
            | {"words": facts["words"], "tags": [self.labels[n] for n in chain.from_iterable(own)]}
            | {"truth": self.names(facts)}
            for facts, own in source.by_record(outputs)
        ]

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        hits = [a == b for x in answers for a, b in zip(x["tags"], x["truth"], strict=True)]
        given, true = (
            [((n, *x[:2]), x[2]) for n, answer in enumerate(answers) for x in entities(answer[key])]
            for key in ("tags", "truth")
        )
        spans = set_scores(given, true) if chunked(self.labels) else {}
        return {"acc": float(np.mean(hits))} | spans

    def said(self, answer: Answer) -> tuple[Any, Any]:
        return " ".join(answer["tags"]), " ".join(answer["truth"])

    def written(self, answers: Sequence[Answer], vectors: Sequence[str]) -> str:
        return tsv([["pred_label"], *([" ".join(answer["tags"])] for answer in answers)])
