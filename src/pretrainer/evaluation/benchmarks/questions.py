"""Multiple choice by log-likelihood, and open questions by their replies."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pretrainer.evaluation.benchmarks.answer_matching import character_f1, normalized
from pretrainer.evaluation.benchmarks.config import Choice, Questions
from pretrainer.evaluation.benchmarks.items import Question
from pretrainer.tasks.data.qa import LETTERS
from pretrainer.tokenization.chat import shared_start
from pretrainer.tokenization.word_boundaries import CHINESE

if TYPE_CHECKING:
    from pretrainer.evaluation.benchmarks.evaluated_model import Subject

Result = tuple[dict[str, Any], list[dict[str, Any]]]  # the summary, and a line for each item


def _asked(item: Question, more: Sequence[str] = ()) -> tuple[str, str]:
    """Return the question, and the cue after which a plain text goes on with the answer."""
    ask, cue = (
        ("問題：", "\n答案：") if CHINESE.search(item.question) else ("Question: ", "\nAnswer:")
    )
    return "\n".join([*[item.passage] * bool(item.passage), ask + item.question, *more]), cue


def _means(lines: list[dict[str, Any]], *names: str) -> Result:
    return {name: fmean(line[name] for line in lines) for name in names} | {
        "count": len(lines)
    }, lines


def choose(subject: "Subject", items: Sequence[Question], options: Choice) -> Result:
    rows, starts, written = [], [], []
    for item in items:
        lettered = [f"{x}. {y}" for x, y in zip(LETTERS, item.answers, strict=False)]
        by_letter = options.style == "letters"
        written.append(list(LETTERS[: len(lettered)]) if by_letter else item.answers)
        text, cue = _asked(item, lettered * by_letter)
        own = [subject.prompt(text, cue, answer) for answer in written[-1]]
        # A token that joins the prompt's end to an answer is scored, in every choice alike.
        start = shared_start(subject.prompt(text, cue), *own)
        rows += own
        starts += [max(1, start)] * len(own)
    found, lines = iter(subject.log_likelihoods(rows, starts)), []
    for item, answers in zip(items, written, strict=True):
        sums = list(islice(found, len(answers)))
        each = [total / len(answer) for total, answer in zip(sums, answers, strict=True)]
        line = {"question": item.question, "answer": item.correct, "log_likelihoods": sums}
        hits = {"acc": sums.index(max(sums)), "acc_norm": each.index(max(each))}
        lines.append(line | {name: int(pick == item.correct) for name, pick in hits.items()})
    summary, lines = _means(lines, "acc", "acc_norm")
    return summary | {"chance": fmean(1 / len(item.answers) for item in items)}, lines


def answer(subject: "Subject", items: Sequence[Question], options: Questions) -> Result:
    prompts, lines = [subject.prompt(*_asked(item)) for item in items], []
    for item, reply in zip(items, subject.replies(prompts, options.max_new_tokens), strict=True):
        reply = reply if subject.chat else reply.partition("\n")[0]  # it would go on to ask more
        ours, theirs = normalized(reply), list(map(normalized, item.answers))
        lines.append(
            {
                "question": item.question,
                "answers": item.answers,
                "reply": reply,
                "exact_match": int(ours in theirs),
                "f1": max(character_f1(reply, reference) for reference in item.answers),
                "contains": int(any(reference in ours for reference in theirs)),
            }
        )
    return _means(lines, "exact_match", "f1", "contains")
