"""Byte-level BPE, which llama.cpp calls `gpt2`.

A GGUF file cannot hold the pattern that splits text into words. It holds the name of a pattern that
is built into llama.cpp, so a tokenizer is accepted only if its patterns are listed here.
"""

from tokenizers import pre_tokenizers

from pretrainer.model_io.gguf.vocabulary.pipeline import (
    Spec,
    describe,
    merges_of,
    pattern_of,
    steps_of,
    unsupported,
)
from pretrainer.model_io.gguf.vocabulary.table import Vocabulary
from pretrainer.tokenization.backends import byte_level_bytes
from pretrainer.tokenization.pipelines import QWEN_PATTERN

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_LLAMA3 = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_QWEN35 = QWEN_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The keys are the patterns in the order of their use, and `ignore_merges`, which the name implies.
_NAMES: dict[tuple[tuple[str | None, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((QWEN_PATTERN,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_BLOOM,), False): "bloom",
    ((_TEKKEN,), True): "tekken",
}
_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}


def _pattern(step: Spec) -> str | None:
    """Return the regular expression whose matches a step makes into words, if there is one."""
    if step["type"] == "ByteLevel":
        return _GPT2
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    if step["type"] != "Split" or "Regex" not in step["pattern"]:
        return None
    pattern = pattern_of(step)
    # Keeping only the matches is the same as isolating them, if they cover the whole text.
    keeps_matches = step["behavior"] == "Removed" and step["invert"]
    if step["behavior"] == "Isolated" or (keeps_matches and pattern not in (_BLOOM, _DIGIT)):
        return pattern
    return None


def _pattern_name(steps: list[Spec], ignore_merges: bool) -> str:
    *splitters, last = steps
    if last["type"] != "ByteLevel" or last.get("use_regex", True):
        splitters.append(last)
    patterns = tuple(map(_pattern, splitters))
    if last["type"] == "ByteLevel" and (name := _NAMES.get((patterns, ignore_merges))):
        return name
    if (patterns, not ignore_merges) in _NAMES:
        raise unsupported(
            f"it sets ignore_merges to {str(ignore_merges).lower()}, and llama.cpp has its "
            "pattern only with the opposite setting"
        )
    raise unsupported(
        f"it splits text with {describe(steps)}, which is none of the patterns of GPT-2, SmolLM, "
        "Qwen, Llama 3, BLOOM and Mistral"
    )


def convert_byte_level(spec: Spec, vocabulary: Vocabulary) -> None:
    """Fill in the merges and the name of the pattern."""
    model = spec["model"]
    normalizers, splitters = steps_of(spec.get("normalizer")), steps_of(spec["pre_tokenizer"])
    if any(x["type"] == "Prepend" or x.get("add_prefix_space") for x in normalizers + splitters):
        raise unsupported(
            "it puts a space before each text, which llama.cpp's byte-level BPE cannot do",
            "Serve the model with transformers, or train it again with a new tokenizer.",
        )
    if others := [step for step in normalizers if step["type"] != "NFC"]:
        raise unsupported(f"it normalizes text with {describe(others)}")
    vocabulary.model = "gpt2"
    vocabulary.pre = _pattern_name(splitters, model.get("ignore_merges", False))
    # llama.cpp needs at least one merge. No word is ever made of these two halves.
    vocabulary.merges = merges_of(model) or ["[none] [none]"]
    if vocabulary.pre != "bloom":
        # The pattern splits a text such as "</s>", so the tokenizer never gives Qwen's token of
        # that spelling. llama.cpp would find it in HTML, and take it for the end of the text.
        for token_id in vocabulary.reserved_ids():
            vocabulary.hide(token_id)

    # Nearly all text is in NFC already, so that normalizer is no reason to refuse a model.
    if normalizers:
        vocabulary.differs_on(
            "text that is not in Unicode's form NFC, such as a letter followed by its accent",
            "Normalize such text before you send it.",
        )
    if vocabulary.pre == "tekken":
        vocabulary.differs_on(
            "words with combining marks, as in Hindi and Thai, or with capitals beyond A to Z"
        )
    missing = set(pre_tokenizers.ByteLevel.alphabet()) - model["vocab"].keys()
    if model.get("unk_token") and set(byte_level_bytes("".join(missing))) - _NEVER_IN_UTF8:
        vocabulary.differs_on("bytes that are not in the vocabulary, which it leaves out")
