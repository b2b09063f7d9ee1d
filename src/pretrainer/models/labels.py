"""A classifier's labels, as a config of `transformers` holds them."""

from collections.abc import Mapping, Sequence
from typing import Any

from pretrainer.nn.config import Problem

LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")
_PROBLEMS = {"multi_label": "multi_label_classification", "regression": "regression"}


def write_labels(labels: Sequence[str], problem: Problem) -> dict[str, Any]:
    if not labels:
        return {}
    numbers = {label: number for number, label in enumerate(labels)}
    kind = {"problem_type": _PROBLEMS[problem]} if problem in _PROBLEMS else {}
    return {"id2label": dict(enumerate(labels)), "label2id": numbers, **kind}


def read_labels(config: Mapping[str, Any], head: str) -> dict[str, Any]:
    """ImageNet has two classes named crane. The later of such a pair gains its number."""
    named = {int(number): label for number, label in (config.get("id2label") or {}).items()}
    found: dict[str, None] = {}
    for number in range(len(named) or config.get("num_labels", 2)):
        label = str(named.get(number, f"LABEL_{number}"))
        found[f"{label} ({number})" if label in found else label] = None
    usual = "regression" if len(found) == 1 and head == "cls" else "single_label"
    problems = (ours for ours, theirs in _PROBLEMS.items() if theirs == config.get("problem_type"))
    return {"labels": list(found), "problem": next(problems, usual)}
