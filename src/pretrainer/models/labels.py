"""Converts a classifier's labels to and from the keys of a `transformers` config."""

from collections.abc import Mapping, Sequence
from typing import Any

from pretrainer.nn.config import Problem

LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")
_PROBLEMS = {"multi_label": "multi_label_classification", "regression": "regression"}


def write_labels(labels: Sequence[str], problem: Problem) -> dict[str, Any]:
    """Return `id2label`, `label2id` and, where it is not the default, `problem_type`."""
    if not labels:
        return {}
    label_ids = {label: index for index, label in enumerate(labels)}
    problem_type = {"problem_type": _PROBLEMS[problem]} if problem in _PROBLEMS else {}
    return {"id2label": dict(enumerate(labels)), "label2id": label_ids, **problem_type}


def read_labels(config: Mapping[str, Any], head: str) -> dict[str, Any]:
    """Return the settings `labels` and `problem` for a `transformers` config.

    A repeated label gets its index appended, since ImageNet has two classes named "crane".
    """
    id2label = {int(index): label for index, label in (config.get("id2label") or {}).items()}
    labels: dict[str, None] = {}
    for index in range(len(id2label) or config.get("num_labels", 2)):
        label = str(id2label.get(index, f"LABEL_{index}"))
        labels[f"{label} ({index})" if label in labels else label] = None
    default = "regression" if len(labels) == 1 and head == "cls" else "single_label"
    problems = (
        problem for problem, hf_name in _PROBLEMS.items() if hf_name == config.get("problem_type")
    )
    return {"labels": list(labels), "problem": next(problems, default)}
