"""Scoring multiple choice by log-likelihood, and open questions by generated replies."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pretrainer.evaluation.benchmarks.answer_matching import character_f1, normalize_answer
from pretrainer.evaluation.benchmarks.config import Choice, Questions
from pretrainer.evaluation.benchmarks.items import Question
from pretrainer.tasks.data.qa import LETTERS
from pretrainer.tokenization.chat import common_prefix_length
from pretrainer.tokenization.word_boundaries import CHINESE

if TYPE_CHECKING:
    from pretrainer.evaluation.benchmarks.evaluated_model import EvaluatedModel

Result = tuple[dict[str, Any], list[dict[str, Any]]]  # the summary, and each item's result


def _question_text(item: Question, choices: Sequence[str] = ()) -> tuple[str, str]:
    """Return the prompt, and the cue that leads a model without a chat template to answer."""
    is_chinese = CHINESE.search(item.question)
    prefix, cue = ("問題：", "\n答案：") if is_chinese else ("Question: ", "\nAnswer:")
    passage = [item.passage] if item.passage else []
    return "\n".join([*passage, prefix + item.question, *choices]), cue


def _means(results: list[dict[str, Any]], *names: str) -> Result:
    means = {name: fmean(result[name] for result in results) for name in names}
    return means | {"count": len(results)}, results


def score_choices(model: "EvaluatedModel", items: Sequence[Question], options: Choice) -> Result:
    """Choose each item's most likely answer. `acc_norm` divides by the answer's characters."""
    rows, starts, scored_answers = [], [], []
    for item in items:
        if options.style == "letters":
            listed = [
                f"{letter}. {answer}" for letter, answer in zip(LETTERS, item.answers, strict=False)
            ]
            answers = list(LETTERS[: len(listed)])
        else:
            listed, answers = [], item.answers
        scored_answers.append(answers)
        text, cue = _question_text(item, listed)
        item_rows = [model.prompt(text, cue, answer) for answer in answers]
        # If an answer merges with the prompt's last token, score that token in every choice.
        start = common_prefix_length(model.prompt(text, cue), *item_rows)
        rows += item_rows
        starts += [max(1, start)] * len(item_rows)
    log_likelihoods = iter(model.log_likelihoods(rows, starts))
    results = []
    for item, answers in zip(items, scored_answers, strict=True):
        sums = list(islice(log_likelihoods, len(answers)))
        per_char = [total / len(answer) for total, answer in zip(sums, answers, strict=True)]
        result = {"question": item.question, "answer": item.correct, "log_likelihoods": sums}
        picks = {"acc": sums.index(max(sums)), "acc_norm": per_char.index(max(per_char))}
        results.append(result | {name: int(pick == item.correct) for name, pick in picks.items()})
    summary, results = _means(results, "acc", "acc_norm")
    return summary | {"chance": fmean(1 / len(item.answers) for item in items)}, results


def score_replies(model: "EvaluatedModel", items: Sequence[Question], options: Questions) -> Result:
    """Generate a reply to each question, and compare it with the accepted answers."""
    prompts = [model.prompt(*_question_text(item)) for item in items]
    results = []
    for item, reply in zip(items, model.replies(prompts, options.max_new_tokens), strict=True):
        if not model.chat:  # a base model goes on to write further questions
            reply = reply.partition("\n")[0]
        predicted = normalize_answer(reply)
        references = list(map(normalize_answer, item.answers))
        results.append(
            {
                "question": item.question,
                "answers": item.answers,
                "reply": reply,
                "exact_match": int(predicted in references),
                "f1": max(character_f1(reply, reference) for reference in item.answers),
                "contains": int(any(reference in predicted for reference in references)),
            }
        )
    return _means(results, "exact_match", "f1", "contains")
