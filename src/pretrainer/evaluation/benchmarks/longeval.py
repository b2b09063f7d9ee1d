"""LongEval's line and topic retrieval, by length and by the depth of what is asked for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from pretrainer.core.errors import BadRecord
from pretrainer.evaluation.benchmarks.answer_matching import normalized
from pretrainer.evaluation.benchmarks.config import Retrieval
from pretrainer.evaluation.benchmarks.questions import Result
from pretrainer.tasks.data.item import text

if TYPE_CHECKING:
    from pretrainer.evaluation.benchmarks.evaluated_model import Subject

DEPTHS = ("0-20%", "20-40%", "40-60%", "60-80%", "80-100%")


class Case(NamedTuple):
    prompt: str
    size: int
    index: int  # type: ignore[assignment]
    expected: str
    others: Sequence[str] | None = None  # the topics that are not asked for


def line_case(record: Mapping[str, Any]) -> Iterator[Case]:
    match record:
        case {
            "expected_number": int(value),
            "random_idx": [_, int(index)],
            "num_lines": int(size),
        } if 0 <= index < size:
            yield Case(text(record.get("prompt"), "prompt"), size, index, str(value))
        case _:
            fields = "prompt, expected_number, random_idx and num_lines"
            raise BadRecord("", f"expected a case of line retrieval, with {fields}. Correct it")


def topic_case(record: Mapping[str, Any]) -> Iterator[Case]:
    topics, index = record.get("topics"), record.get("asked", 0)
    if not isinstance(topics, list) or index not in range(len(topics)):
        raise BadRecord(
            "", "expected a case of topic retrieval, with prompt and topics. Correct it"
        )
    names = [text(topic, "topics") for topic in topics]
    expected = names.pop(index)
    yield Case(text(record.get("prompt"), "prompt"), len(topics), index, expected, names)


def chosen_cases(cases: Sequence[Case], options: Retrieval) -> list[Case]:
    """A limit takes evenly spaced cases, since they may be in the order of their depths."""
    by_size = defaultdict(list)
    for case in cases:
        if case.size in (options.sizes or [case.size]):
            by_size[case.size].append(case)
    kept = []
    for some in by_size.values():
        count = min(len(some), options.limit or len(some))
        kept += [some[int((n + 0.5) * len(some) / count)] for n in range(count)]
    return kept


def is_right(case: Case, reply: str) -> bool:
    if case.others is None:
        return [x.lstrip("0") for x in re.findall("[0-9]+", reply)[-1:]] == [case.expected]
    # A reply may repeat the topic before, which the question names, but not list any other.
    ours, expected = normalized(reply), normalized(case.expected)
    rivals = (normalized(x) for n, x in enumerate(case.others) if n != case.index - 1)
    return expected in ours and not any(x in ours and x not in expected for x in rivals)


def _grouped(lines: Sequence[dict[str, Any]], key: str) -> dict[Any, list[dict[str, Any]]]:
    groups = defaultdict(list)
    for line in sorted(lines, key=lambda line: line[key]):
        groups[line[key]].append(line)
    return groups


def _accuracy(lines: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"acc": fmean(line["correct"] for line in lines), "count": len(lines)}


def retrieve(subject: "Subject", cases: Sequence[Case], options: Any) -> Result:
    prompts = [subject.prompt(case.prompt, "\n") for case in cases]
    replies = subject.replies(prompts, options.max_new_tokens)
    lines = [
        {
            "size": case.size,
            "depth": DEPTHS[len(DEPTHS) * case.index // case.size],
            "tokens": len(prompt),
            "expected": case.expected,
            "reply": reply,
            "correct": is_right(case, reply),
        }
        for case, prompt, reply in zip(cases, prompts, replies, strict=True)
    ]

    def by_depth(part: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return {depth: _accuracy(some) for depth, some in _grouped(part, "depth").items()}

    by_size = [
        {"size": size, "tokens": round(fmean(x["tokens"] for x in part)), **_accuracy(part)}
        | {"by_depth": by_depth(part)}
        for size, part in _grouped(lines, "size").items()
    ]
    return _accuracy(lines) | {"by_size": by_size, "by_depth": by_depth(lines)}, lines
