"""SentencePiece's two models: BPE, which llama.cpp calls `llama`, and Unigram, its `t5`."""

import base64
import math
import re
from dataclasses import dataclass, field
from itertools import pairwise

from gguf import TokenType

from pretrainer.model_io.gguf.vocabulary.pipeline import (
    Spec,
    describe,
    merges_of,
    pattern_of,
    replaces,
    steps_of,
    unsupported,
)
from pretrainer.model_io.gguf.vocabulary.table import Vocabulary
from pretrainer.tokenization.sentencepiece import EXTRA_SPACES, GRAPHEME_BREAK, SPACE

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_SYMBOL_LIST = re.compile(r"(\\x\{[0-9a-f]+\}|\|)+")  # how `load_sentencepiece` lists user symbols
_TRAINING_FIX = (
    "Serve the model with transformers, or use a SentencePiece BPE model that was trained with "
    "byte_fallback=true, normalization_rule_name=identity and remove_extra_whitespaces=false."
)


@dataclass
class _Options:
    """What a tokenizer's normalizer and pre-tokenizer do, in SentencePiece's terms."""

    character_map: bytes = b""
    maps_each_character: bool = False  # `tokenizers` alone maps whole graphemes
    escapes_spaces: bool = False
    adds_prefix: bool = False
    prefix_scheme: str = ""  # Metaspace's: "always", "first" or "never"
    merges_spaces: bool = False
    strips_end: bool = False
    strips_start: bool = False
    splits_words: bool = False
    user_symbols: set[str] = field(default_factory=set)


def _read_normalizer(steps: list[Spec], options: _Options) -> None:
    if any(step.get("content") == GRAPHEME_BREAK for step in steps):
        # `load_sentencepiece` adds these steps to apply the character map as llama.cpp does.
        options.maps_each_character = True
        steps = [x for x in steps if x["type"] != "NFC" and GRAPHEME_BREAK not in _texts_of(x)]
    for step in steps:
        if step["type"] == "Precompiled" and step is steps[0]:
            options.character_map = base64.b64decode(step["precompiled_charsmap"] or "")
        elif step["type"] == "Prepend" and step["prepend"] == SPACE:
            options.adds_prefix = True
        elif step["type"] == "Strip" and options.character_map:
            options.strips_start |= step["strip_left"]
            options.strips_end |= step["strip_right"]
        elif replaces(step, " ", SPACE):
            options.escapes_spaces = True
        elif replaces(step, EXTRA_SPACES, ""):
            options.merges_spaces = options.strips_start = options.strips_end = True
        elif replaces(step, " {2,}", " ") or replaces(step, " {2,}", SPACE):
            options.merges_spaces = True
        else:
            raise unsupported(f"it normalizes text with {describe([step])}")


def _texts_of(step: Spec) -> str:
    return (pattern_of(step) or "") + step.get("content", "")


def _read_pre_tokenizer(steps: list[Spec], options: _Options) -> None:
    for step in steps:
        pattern = (pattern_of(step) or "") if step["type"] == "Split" else ""
        if step["type"] == "Metaspace" and step["replacement"] == SPACE:
            older_scheme = "always" if step.get("add_prefix_space", True) else "never"
            options.prefix_scheme = step.get("prepend_scheme", older_scheme)
            options.adds_prefix |= options.prefix_scheme != "never"
            options.splits_words = step.get("split", True)
            options.escapes_spaces = True
        elif step["type"] == "WhitespaceSplit" and options.character_map:
            # The character map has turned tabs and newlines into spaces.
            options.merges_spaces = options.strips_start = options.strips_end = True
        elif _SYMBOL_LIST.fullmatch(pattern) and step["behavior"] == "Isolated":
            points = (re.findall("[0-9a-f]+", symbol) for symbol in pattern.split("|"))
            options.user_symbols = {"".join(chr(int(x, 16)) for x in row) for row in points}
        elif pattern != " " or not options.escapes_spaces:  # Gemma splits at spaces that are gone
            raise unsupported(f"it splits text with {describe([step])}")


def _read_options(spec: Spec, vocabulary: Vocabulary) -> _Options:
    """Read the pipeline, and fill in what both models have in common."""
    options = _Options()
    splitters = steps_of(spec.get("pre_tokenizer"))
    _read_normalizer(steps_of(spec.get("normalizer")), options)
    _read_pre_tokenizer(splitters, options)
    if not options.escapes_spaces:
        raise unsupported(
            f"it has {describe(splitters)}, and is neither byte-level nor SentencePiece"
        )
    vocabulary.add_space_prefix = options.adds_prefix
    if options.adds_prefix:
        _compare_prefix_spaces(spec, options, vocabulary)
    return options


def _compare_prefix_spaces(spec: Spec, options: _Options, vocabulary: Vocabulary) -> None:
    """Record where the prefix space differs. llama.cpp adds it always, also after added tokens."""
    # `Prepend` runs before normalized tokens are split off, and so adds nothing after them.
    normalized = any(x["special"] and x["normalized"] for x in spec["added_tokens"])
    only_first = options.prefix_scheme == "first" or (normalized and not options.prefix_scheme)
    if only_first and vocabulary.serves_chats:
        # `add_chat` turns the prefix space off, which makes chats exact.
        vocabulary.differs_on(
            "the first word of a prompt that is not a chat", "Start such a prompt with a space."
        )
        return
    if only_first:
        vocabulary.differs_on("the word after a special or added token, to which it adds a space")
    if options.prefix_scheme and not options.merges_spaces:
        vocabulary.differs_on("text that starts with a space, to which it adds another")


def _run_bpe(token: str, ranks: dict[str, int]) -> tuple[int, int]:
    """Run BPE on a token's text, and return the number of parts left and the last merge's rank."""
    parts, last = list(token), 0
    while len(parts) > 1:
        found = [ranks.get(f"{left} {right}", math.inf) for left, right in pairwise(parts)]
        if (best := min(found)) == math.inf:
            break
        last, at = int(best), found.index(best)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return len(parts), last


def _keep_user_symbols(symbols: set[str], vocabulary: Vocabulary) -> None:
    """Make llama.cpp match the symbols that no merge makes. Single characters need nothing."""
    long_symbols = {symbol for symbol in symbols if len(symbol) > 1}
    for token_id, token in enumerate(vocabulary.tokens):
        if token in long_symbols:
            if SPACE in token and vocabulary.add_space_prefix:
                raise unsupported(f"llama.cpp would add a space after its symbol {token!r}")
            vocabulary.tokens[token_id] = token.replace(SPACE, " ")
            vocabulary.types[token_id] = TokenType.USER_DEFINED
    if long_symbols and vocabulary.add_space_prefix:
        vocabulary.differs_on(
            f"text with a user-defined symbol, such as {min(long_symbols)!r}, after which it adds "
            "a space"
        )


def _place_added_tokens(spec: Spec, ranks: dict[str, int], vocabulary: Vocabulary) -> None:
    """Handle added tokens with SPACE in them, which llama.cpp would print and match literally."""
    normalized = {token["content"] for token in spec["added_tokens"] if token["normalized"]}
    for token_id in vocabulary.ids_of(TokenType.USER_DEFINED):
        token = vocabulary.tokens[token_id]
        if SPACE not in token:
            continue
        num_parts, rank = _run_bpe(token, ranks)
        if token in normalized and spec.get("normalizer"):  # it matches real spaces
            vocabulary.tokens[token_id] = token.replace(SPACE, " ")
        elif num_parts == 1:  # real spaces reach it through merges, as in Gemma
            vocabulary.types[token_id] = TokenType.NORMAL
            vocabulary.scores[token_id] = -1.0 - rank
        elif num_parts == 2:
            raise unsupported(f"llama.cpp would make its added token {token!r} out of spaces")


def convert_bpe(spec: Spec, vocabulary: Vocabulary) -> None:
    """Fill in scores that make llama.cpp merge in the same order as the tokenizer.

    llama.cpp has no list of merges here. It joins any two neighbours that spell a token, the best
    score first. BPE always reaches a given text through the same pair, so the score is the rank of
    that pair. This also holds for the tokens that `tokenizer extend` adds.
    """
    model, options = spec["model"], _read_options(spec, vocabulary)
    if options.character_map or options.merges_spaces:
        raise unsupported(
            "it normalizes characters or spaces, which llama.cpp does only for Unigram models",
            _TRAINING_FIX,
        )
    if not model.get("byte_fallback") or not model["vocab"].keys() >= _BYTE_TOKENS:
        raise unsupported(
            "it has no byte fallback, and llama.cpp fails on a character that has no token",
            _TRAINING_FIX,
        )
    if model.get("ignore_merges") and not options.user_symbols:
        raise unsupported("it sets ignore_merges, which llama.cpp has only for byte-level BPE")
    vocabulary.model = "llama"
    vocabulary.scores = [0.0] * len(vocabulary.tokens)
    _keep_user_symbols(options.user_symbols, vocabulary)
    ranks = {merge: rank for rank, merge in enumerate(merges_of(model))}
    for token_id in vocabulary.ids_of(TokenType.NORMAL):
        token = vocabulary.tokens[token_id]
        if token in _BYTE_TOKENS:
            vocabulary.types[token_id] = TokenType.BYTE
            continue
        num_parts, rank = _run_bpe(token, ranks)
        vocabulary.scores[token_id] = -1.0 - rank
        # The tokenizer never gives such a token, but llama.cpp would join its two parts.
        if num_parts == 2 or (options.splits_words and SPACE in token[1:]):
            vocabulary.hide(token_id)
    _place_added_tokens(spec, ranks, vocabulary)


def convert_unigram(spec: Spec, vocabulary: Vocabulary) -> None:
    """Fill in the scores, the character map and the treatment of spaces."""
    model, options = spec["model"], _read_options(spec, vocabulary)
    if model.get("byte_fallback") or model.get("unk_id") is None:
        raise unsupported(
            "llama.cpp's Unigram has no byte fallback, and needs an unknown token",
            f"{_TRAINING_FIX} A Unigram model with that library's default options also works.",
        )
    if options.merges_spaces and not options.adds_prefix:
        raise unsupported("it merges spaces but adds none before a text, and llama.cpp always does")
    if not options.merges_spaces and (options.strips_start or options.strips_end):
        raise unsupported("it strips a text without merging its spaces")
    if options.merges_spaces and not options.strips_end:
        vocabulary.differs_on("text that ends with a space, which it drops")
    if options.character_map and not options.maps_each_character:
        vocabulary.differs_on("some sequences of combining marks")
    vocabulary.model = "t5"
    vocabulary.character_map = options.character_map
    vocabulary.remove_extra_whitespaces = options.merges_spaces
    scores = [float(score) for _, score in model["vocab"]]
    vocabulary.scores = scores + [0.0] * (len(vocabulary.tokens) - len(scores))
    vocabulary.types[model["unk_id"]] = TokenType.UNKNOWN
    if options.splits_words:  # llama.cpp does not, and would use a token that spans two words
        for token_id in vocabulary.ids_of(TokenType.NORMAL):
            if SPACE in vocabulary.tokens[token_id][1:]:
                vocabulary.hide(token_id)
