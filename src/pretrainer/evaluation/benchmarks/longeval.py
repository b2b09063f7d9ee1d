"""LongEval's line and topic retrieval, scored by context size and by the depth of the answer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from pretrainer.core.errors import BadRecord
from pretrainer.evaluation.benchmarks.answer_matching import normalize_answer
from pretrainer.evaluation.benchmarks.config import Retrieval
from pretrainer.evaluation.benchmarks.questions import Result
from pretrainer.tasks.data.item import require_text

if TYPE_CHECKING:
    from pretrainer.evaluation.benchmarks.evaluated_model import EvaluatedModel

DEPTHS = ("0-20%", "20-40%", "40-60%", "60-80%", "80-100%")


class Case(NamedTuple):
    """One retrieval question: the answer is at `index` among `size` lines or topics."""

    prompt: str
    size: int
    index: int  # type: ignore[assignment]
    expected: str
    others: Sequence[str] | None = None  # the topics that are not asked for


def parse_line_case(record: Mapping[str, Any]) -> Iterator[Case]:
    match record:
        case {
            "expected_number": int(value),
            "random_idx": [_, int(index)],
            "num_lines": int(size),
        } if 0 <= index < size:
            yield Case(require_text(record.get("prompt"), "prompt"), size, index, str(value))
        case _:
            fields = "prompt, expected_number, random_idx and num_lines"
            raise BadRecord("", f"expected a case of line retrieval, with {fields}. Correct it")


def parse_topic_case(record: Mapping[str, Any]) -> Iterator[Case]:
    topics, index = record.get("topics"), record.get("asked", 0)
    if not isinstance(topics, list) or index not in range(len(topics)):
        raise BadRecord(
            "", "expected a case of topic retrieval, with prompt and topics. Correct it"
        )
    names = [require_text(topic, "topics") for topic in topics]
    expected = names.pop(index)
    yield Case(require_text(record.get("prompt"), "prompt"), len(topics), index, expected, names)


def select_cases(cases: Sequence[Case], options: Retrieval) -> list[Case]:
    """Keep the cases of the requested sizes, and at most `options.limit` of each.

    The kept cases are evenly spaced, since a file may be sorted by depth.
    """
    by_size = defaultdict(list)
    for case in cases:
        if case.size in (options.sizes or [case.size]):
            by_size[case.size].append(case)
    kept = []
    for group in by_size.values():
        count = min(len(group), options.limit or len(group))
        kept += [group[int((n + 0.5) * len(group) / count)] for n in range(count)]
    return kept


def is_correct(case: Case, reply: str) -> bool:
    if case.others is None:
        numbers = re.findall("[0-9]+", reply)
        return bool(numbers) and numbers[-1].lstrip("0") == case.expected
    # The reply may repeat the preceding topic, which the question names, but no other topic.
    normalized_reply, expected = normalize_answer(reply), normalize_answer(case.expected)
    rivals = (normalize_answer(topic) for n, topic in enumerate(case.others) if n != case.index - 1)
    return expected in normalized_reply and not any(
        topic in normalized_reply and topic not in expected for topic in rivals
    )


def _group_by(results: Sequence[dict[str, Any]], key: str) -> dict[Any, list[dict[str, Any]]]:
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: result[key]):
        groups[result[key]].append(result)
    return groups


def _accuracy(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"acc": fmean(result["correct"] for result in results), "count": len(results)}


def score_retrieval(model: "EvaluatedModel", cases: Sequence[Case], options: Any) -> Result:
    """Generate a reply to each case, and return the accuracy by size and by depth."""
    prompts = [model.prompt(case.prompt, "\n") for case in cases]
    replies = model.replies(prompts, options.max_new_tokens)
    results = [
        {
            "size": case.size,
            "depth": DEPTHS[len(DEPTHS) * case.index // case.size],
            "tokens": len(prompt),
            "expected": case.expected,
            "reply": reply,
            "correct": is_correct(case, reply),
        }
        for case, prompt, reply in zip(cases, prompts, replies, strict=True)
    ]

    def by_depth(part: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return {depth: _accuracy(group) for depth, group in _group_by(part, "depth").items()}

    by_size = [
        {"size": size, "tokens": round(fmean(x["tokens"] for x in part)), **_accuracy(part)}
        | {"by_depth": by_depth(part)}
        for size, part in _group_by(results, "size").items()
    ]
    return _accuracy(results) | {"by_size": by_size, "by_depth": by_depth(results)}, results
