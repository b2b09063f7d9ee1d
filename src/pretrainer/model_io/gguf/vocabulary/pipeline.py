"""Reading the steps of a tokenizer.json, and refusing those that llama.cpp lacks."""

from typing import Any

from pretrainer.core.errors import UserError

Spec = dict[str, Any]  # a parsed tokenizer.json, or a part of one
_DEFAULT_FIX = "Serve the model with transformers, or train one with the default tokenizer."


def unsupported(reason: str, fix: str = _DEFAULT_FIX) -> UserError:
    """Return the error for a tokenizer that llama.cpp cannot reproduce."""
    return UserError(f"llama.cpp cannot reproduce this model's tokenizer: {reason}. {fix}")


def steps_of(step: Spec | None) -> list[Spec]:
    """Return the steps of a normalizer or pre-tokenizer as a flat list."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    parts = step.get("normalizers") or step.get("pretokenizers") or []
    return [inner for part in parts for inner in steps_of(part)]


def pattern_of(step: Spec) -> str | None:
    """Return the string or regular expression of a `Replace` or `Split` step."""
    return next(iter(step.get("pattern", {}).values()), None)


def replaces(step: Spec, pattern: str, content: str) -> bool:
    return step["type"] == "Replace" and (pattern_of(step), step["content"]) == (pattern, content)


def describe(steps: list[Spec]) -> str:
    """Name the steps of a pipeline for an error message."""
    names = []
    for step in steps:
        pattern = pattern_of(step)
        names.append(step["type"] if pattern is None else f"{step['type']}({pattern[:200]!r})")
    return " + ".join(names) or "no pre-tokenizer"


def merges_of(model: Spec) -> list[str]:
    """Return a BPE model's merges in the order of their ranks, with a space between the halves."""
    merges, known = model["merges"], model["vocab"]
    for rank, merge in enumerate(merges):  # in place, since the pairs take much memory
        halves = merge.split(" ") if isinstance(merge, str) else merge
        if len(halves) != 2 or not all(token in known for token in (*halves, "".join(halves))):
            raise UserError(
                f"The model's tokenizer.json is damaged: the merge {merge!r} does not fit its "
                "vocabulary. Restore the file."
            )
        merges[rank] = " ".join(halves)
    # Of a repeated merge, `tokenizers` takes the last rank, and llama.cpp the first.
    return list(dict.fromkeys(reversed(merges)))[::-1]
