"""Decides whether a tokenizer can stand in for the one that a corpus was saved with."""

from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

# Text on which normalizers and pre-tokenizers differ: case, accents, spaces, digits and scripts.
_PROBE = "The CAT's  café,\n\n\tcafe\u0301 ﬁne: 1234567.89 (x_y)!  臺灣，ＡＢ。 🙂 "
PROBE_TOKENS = 2000


def _difference(saved: Tokenizer, other: Tokenizer) -> str | None:
    if saved.fingerprint == other.fingerprint:
        return None
    added = set(other.vocabulary.values()) - set(saved.vocabulary.values())
    if not saved.vocabulary.items() <= other.vocabulary.items() or added - other.all_special_ids:
        return f"the vocabularies differ ({saved.size:,} tokens there, {other.size:,} here)"
    ids = sorted(set(saved.vocabulary.values()) - saved.all_special_ids - other.all_special_ids)
    words = saved.decode(ids[:: 1 + len(ids) // PROBE_TOKENS])
    if any(saved.encode(text) != other.encode(text) for text in (_PROBE, words)):
        return "they have the same vocabulary, but split text differently"
    return None


def tokenizer_difference(saved: Processor, other: Processor, is_chat: bool) -> str | None:
    """Return how `other` would tokenize text differently from `saved`, or None if it would not.

    The files need not be equal: `transformers` rewrites them, and a model may add special tokens.
    """
    difference = _difference(saved.input_tokenizer, other.input_tokenizer)
    if saved.target_tokenizer or other.target_tokenizer:
        difference = difference or _difference(saved.output_tokenizer, other.output_tokenizer)
    if difference or not is_chat:
        return difference
    templates = {Chat(processor.input_tokenizer).fingerprint for processor in (saved, other)}
    return "the chat templates differ" if len(templates) > 1 else None
