"""Byte-level BPE, which llama.cpp calls `gpt2`."""

from pretrainer.model_io.gguf.vocabulary.table import (
    Spec,
    Vocabulary,
    describe,
    steps_of,
    unsupported,
)

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NAMES = {(_GPT2,): "gpt-2", (r"\p{N}", _GPT2): "smollm", (_QWEN2,): "qwen2"}


def convert_byte_level(spec: Spec, vocabulary: Vocabulary) -> None:
    steps = steps_of(spec["pre_tokenizer"])
    patterns = []
    for step in steps:
        if step["type"] == "ByteLevel":
            patterns += [_GPT2] if step.get("use_regex", True) else []
        elif step["type"] == "Digits":
            patterns.append(r"\p{N}")
        else:
            patterns.append(step.get("pattern", {}).get("Regex"))
    if tuple(patterns) not in _NAMES:
        raise unsupported(f"it splits text with {describe(steps)}, which llama.cpp lacks")
    if (normalizers := describe(steps_of(spec["normalizer"]))) not in ("none", "NFC"):
        raise unsupported(f"it normalizes text with {normalizers}")
    vocabulary.model, vocabulary.pre = "gpt2", _NAMES[tuple(patterns)]
    merges = spec["model"]["merges"]
    vocabulary.merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
