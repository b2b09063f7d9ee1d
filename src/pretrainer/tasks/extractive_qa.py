"""Finding a question's answer inside its passage."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.core.config import Count, Section
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.tasks.base import Answer, Cases, TextTask, about
from pretrainer.tasks.metrics import answer_scores

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase


def by_id(answers: Sequence[Answer], key: str) -> str:
    """Return a JSON object. A record without an id goes by its number, from 0."""
    found: dict[str, Any] = {}
    for number, answer in enumerate(answers):
        if (name := str(answer.get("id", number))) in found:
            raise UserError(f"{answer['source']}: the id {name!r} is used twice. Change one.")
        found[name] = answer[key]
    return json.dumps(found, indent=2, ensure_ascii=False) + "\n"


class ExtractiveQa(TextTask):
    """A long passage is read in windows. One without the whole answer points at its first token."""

    class Options(Section):
        doc_stride: Count = 128
        """The most tokens from one window's start to the next one's."""
        max_answer_length: Count = 64
        """The most tokens in an answer."""

    layout = "spans"
    heads = ("span",)
    measures = ("em_f1", "exact_match", "f1")

    def _windows(self, question: Any, passage: Any) -> tuple[Any, Any, Any]:
        """Given lengths, return the windows' size, their stride and their number."""
        size = np.maximum(self.pair_room - question, np.minimum(passage, self.pair_room // 2))
        stride = np.clip(size * 3 // 4, 1, self.options.doc_stride)
        return size, stride, 1 + -(-np.maximum(passage - size, 0) // stride)

    def source(self, records: Any) -> Any:
        return Cases(records, self._windows(records.lengths(0), records.lengths(1))[2])

    def review(self, records: Any) -> list[str]:
        spans = (records.facts(index).get("span", (0, 0)) for index in range(len(records)))
        count = sum(last - first >= self.options.max_answer_length for first, last in spans)
        about = (
            f"{count:,} answer(s) of {records.name} are longer than objective.max_answer_length."
        )
        return [about] * bool(count)

    def truncation_counts(self, records: Any) -> dict[str, int]:
        size, _, counts = self._windows(questions := records.lengths(0), records.lengths(1))
        cut = questions + size > self.pair_room
        return {"windowed": int((counts > 1).sum()), "truncated": int(cut.sum())}

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        (question, passage), facts, window = source[index]
        size, stride, count = map(int, self._windows(len(question), len(passage)))
        shown = passage[(offset := window * stride) :][:size]
        row = self.framed_pair(question[: self.pair_room - size], shown)
        place = len(row["inputs"]) - len(self.frame.after) - len(shown)
        first, last = np.subtract(facts.get("span", (-1, -1)), offset)
        if 0 <= first < stride or (
            first >= 0 and window == count - 1
        ):  # no later window has it all
            last = min(last, len(shown) - 1) if first < len(shown) else last
        start, end = (place + first, place + last) if first >= 0 and last < len(shown) else (0, 0)
        return row | {
            "start": start,
            "end": end,
            "place": place,
            "size": len(shown),
            "offset": offset,
        }

    def counts(self, batch: Arrays) -> dict[str, int]:
        return super().counts(batch | {"class": batch["start"]})

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        from pretrainer.models.model import sequence_batch

        logits, real = super().logits(model, batch), sequence_batch(batch).real
        return logits if real is None else logits.masked_fill(~real[..., None], -np.inf)

    def sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        from pretrainer.nn.loss import plain_score

        start, end = (plain_score(logits[..., n], batch[x]) for n, x in enumerate(("start", "end")))
        return {"loss": (start.loss + end.loss) / 2, "acc": (start.correct + end.correct) / 2}

    def outputs(self, logits: Any, batch: Batch) -> list[Any]:
        """Each is the best span's score, and its first and last token in the passage."""
        found, layouts = [], (batch[key].tolist() for key in ("place", "size", "offset"))
        for row, place, size, offset in zip(logits, *layouts, strict=True):
            starts, ends = row[place : place + size].T
            sums = starts[:, None] + ends
            allowed = sums.new_ones(size, size).triu().tril(self.options.max_answer_length - 1)
            best = sums.masked_fill(allowed == 0, -np.inf).flatten()
            first, last = divmod(int(best.argmax()), size) if size else (0, -1)
            found.append([float(best.max()) if size else 0.0, offset + first, offset + last])
        return found

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        found = []
        for facts, own in source.by_record(outputs):
            (_, first, last), passage = max(own), facts["passage"]
            offsets = self.tokenizer.encode_with_offsets(passage)[1]
            start, stop = (offsets[first][0], offsets[last][1]) if offsets else (0, 0)
            start = stop - len(passage[start:stop].lstrip())
            answer = {"answer": passage[start:stop].rstrip(), "start": start}
            found.append(about(facts) | answer | {"truth": facts.get("answers")})
        return found

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        exact, f1 = np.mean([answer_scores(x["answer"], x["truth"]) for x in answers], 0).tolist()
        return {"em_f1": (exact + f1) / 2, "exact_match": exact, "f1": f1}

    def said(self, answer: Answer) -> tuple[Any, Any]:
        return answer["answer"], answer["truth"][0]

    def written(self, answers: Sequence[Answer], vectors: Sequence[str]) -> str:
        return by_id(answers, "answer")
