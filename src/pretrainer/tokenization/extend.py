"""Extending a vocabulary with tokens for new text, without changing any existing id.

Candidates are made in two rounds. The first gives each character a token, and the second runs BPE
on top of that, over letters only. The sample is then encoded with all candidates, and the most
frequent ones are kept. So the extended tokenizer is known to produce every new token.
"""

import json
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from pretrainer.core.errors import UserError
from pretrainer.tokenization.backends import byte_level_bytes
from pretrainer.tokenization.tokenizer import Tokenizer, plain_text_backend

NewTokens = dict[str, tuple[str, ...]]  # each new token, with the pair that it merges, or ()
MAX_TOKEN_LENGTH = 8  # in characters or old tokens
FIRST_SYMBOL = 0x10000  # the BPE trainer reads text, so id N is passed as chr(FIRST_SYMBOL + N)


class ExtendedTokenizer(NamedTuple):
    """An extended tokenizer, and how the old one encoded each of the new tokens."""

    tokenizer: Tokenizer
    old_ids: list[list[int]]  # for each new token in id order, the old ids that it replaces


def _is_letters(text: str) -> bool:
    return bool(text) and all(unicodedata.category(char)[0] in "LM" for char in text)


class _Draft:
    """The base tokenizer with some new tokens added, and its encoding of the sample texts."""

    def __init__(
        self, base: Tokenizer, texts: Sequence[str], new: NewTokens, counts: Counter[str]
    ) -> None:
        self.texts = texts
        self.spec = json.loads(base.files["tokenizer.json"])
        model = self.spec["model"]
        self.model_type = model["type"]
        self.prefix = model.get("continuing_subword_prefix") or ""
        self.byte_level = '"ByteLevel"' in json.dumps(self.spec["pre_tokenizer"])
        self.tokens = [base.id_to_token(i) or f"<unused_{i}>" for i in range(base.size)] + list(new)
        self.known = set(self.tokens)
        # On loading, added tokens are numbered after the model's vocabulary. To keep their ids
        # fixed while that grows, the model's vocabulary must include them.
        if self.model_type == "Unigram":
            model["vocab"] = _unigram_vocab(model["vocab"], self.tokens, base.size, counts)
        else:
            model["vocab"] = {token: number for number, token in enumerate(self.tokens)}
        if self.model_type == "BPE":
            model["merges"] += [list(parts) for parts in new.values() if parts]
        self._encoder = plain_text_backend(json.loads(json.dumps(self.spec)))

    def words(self) -> Iterator[str]:
        """Yield the sample's words after normalization and pre-tokenization."""
        normalizer, splitter = self._encoder.normalizer, self._encoder.pre_tokenizer
        for text in self.texts:
            text = normalizer.normalize_str(text) if normalizer else text
            if splitter:
                yield from (word for word, _ in splitter.pre_tokenize_str(text))
            else:
                yield text

    @cached_property
    def encoded(self) -> tuple[np.ndarray, np.ndarray]:
        """The sample's token ids, and a mask of the tokens that continue the previous word."""
        ids, in_word = [], []
        for start in range(0, len(self.texts), 256):
            batch = self.texts[start : start + 256]
            for encoding in self._encoder.encode_batch(batch, add_special_tokens=False):
                ids.append(np.array(encoding.ids, np.int32))
                in_word.append(np.diff(np.array(encoding.word_ids, np.int32), prepend=-1) == 0)
        return np.concatenate(ids), np.concatenate(in_word)

    def token_counts(self) -> Counter[str]:
        counts = np.bincount(self.encoded[0], minlength=len(self.tokens)).tolist()
        return Counter(dict(zip(self.tokens, counts, strict=True)))

    def token_bytes(self, token: str) -> bytes:
        if self.byte_level:
            return byte_level_bytes(token)
        return token.removeprefix(self.prefix).replace("▁", " ").encode()

    def token_mask(self, test: Callable[[bytes], bool]) -> np.ndarray:
        """Return, for each position in the encoded sample, whether its token passes `test`."""
        return np.array([test(self.token_bytes(token)) for token in self.tokens])[self.encoded[0]]

    def symbol_runs(self, joins: np.ndarray) -> list[str]:
        """Return each run of two or more joined tokens as a string with one symbol per token.

        `joins` marks the positions whose token is joined to the previous one.
        """
        ids = self.encoded[0]
        kept = joins | np.append(joins[1:], False)
        points = np.insert(ids[kept] + FIRST_SYMBOL, np.flatnonzero(~joins[kept]), ord(" "))
        return points.astype("<u4").tobytes().decode("utf-32-le").split()

    def symbols_to_tokens(self, symbols: str) -> list[str]:
        return [self.tokens[ord(symbol) - FIRST_SYMBOL] for symbol in symbols]

    def join_tokens(self, tokens: Sequence[str]) -> str:
        return tokens[0] + "".join(token.removeprefix(self.prefix) for token in tokens[1:])


def _unigram_vocab(
    old: list[Any], tokens: list[str], first: int, counts: Counter[str]
) -> list[Any]:
    """Return a Unigram model's vocabulary with scores for the new pieces `tokens[first:]`.

    A piece's score is its log frequency, raised if needed so that the piece beats any split of
    itself.
    """
    scores = dict(map(tuple, old))
    total = max(1, counts.total())
    lowest = min(scores.values())
    for token in sorted(tokens[first:], key=len):
        best = [0.0]  # the best score for each prefix of the token, using other pieces
        for stop in range(1, len(token) + 1):
            ways = (best[n] + scores.get(token[n:stop], -math.inf) for n in range(stop))
            best.append(max(ways))
        scores[token] = max(math.log(max(counts[token], 1) / total), best[-1] + 0.01)
    return old + [[token, scores.get(token, lowest)] for token in tokens[len(old) :]]


def _missing_characters(old: _Draft) -> NewTokens:
    """Return the sample's characters that have no token, most frequent first."""
    counts: Counter[str] = Counter()
    for word in old.words():
        counts.update([word[0], *(old.prefix + char for char in word[1:])] if old.prefix else word)
    # Whitespace keeps its byte fallback, since a new token would change every text with a newline.
    return {x: () for x, _ in counts.most_common() if x not in old.known and not x.isspace()}


def _byte_merges(old: _Draft) -> NewTokens:
    """Return merges that join the byte-level tokens of each character, most frequent first."""
    new: NewTokens = {}
    ranks: dict[tuple[str, str], int] = {}
    continues = old.token_mask(lambda raw: b"\x80" <= raw[:1] < b"\xc0")
    for symbols, _ in Counter(old.symbol_runs(continues)).most_common():
        parts = old.symbols_to_tokens(symbols)
        # Apply the merges made so far by rank, and then add a merge for the first new pair.
        while pairs := [p for p in pairwise(parts) if p in ranks or "".join(p) not in old.known]:
            pair = min(pairs, key=lambda pair: ranks.get(pair, math.inf))
            ranks.setdefault(pair, len(ranks))
            token = "".join(pair)
            old.known.add(token)
            new[token] = pair
            at = list(pairwise(parts)).index(pair)
            parts[at : at + 2] = [token]
    return new


def _word_merges(old: _Draft, count: int) -> NewTokens:
    """Train BPE on the sample's runs of letters, and return the merges that make new tokens."""

    def decode(raw: bytes) -> str:
        return raw.decode(errors="replace")

    continues_word = old.encoded[1] & old.token_mask(lambda raw: _is_letters(decode(raw)))
    can_start = old.token_mask(
        lambda raw: raw == b" " or _is_letters(decode(raw).removeprefix(" "))
    )
    runs = old.symbol_runs(continues_word & np.append(False, can_start[:-1]))
    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # The trainer allocates for `vocab_size`, so cap it: there are fewer merges than symbols.
    size = len(set().union(*runs)) + min(2 * count, sum(map(len, runs)))
    options = {"min_frequency": 2, "max_token_length": MAX_TOKEN_LENGTH, "show_progress": False}
    bpe.train_from_iterator(runs, trainers.BpeTrainer(vocab_size=size, **options))
    new: NewTokens = {}
    for sides in json.loads(bpe.to_str())["model"]["merges"]:
        pair = tuple(old.join_tokens(old.symbols_to_tokens(side)) for side in sides)
        token = old.join_tokens(pair)
        if token not in old.known and old.known.issuperset(pair):
            old.known.add(token)
            new[token] = pair
    return new


def _keep_most_used(
    new: NewTokens, counts: Counter[str], limit: int, is_bpe: bool, priority: Container[str] = ()
) -> NewTokens:
    """Keep the `limit` most frequent new tokens, taking those in `priority` first.

    A BPE token needs the two tokens that it merges, so its frequency is added to theirs, which
    ranks them at least as high.
    """
    counts = counts.copy()
    if is_bpe:
        for token, parts in reversed(new.items()):
            for part in parts:
                counts[part] += counts[token]
    ranked = sorted(
        filter(counts.get, new), key=lambda token: (token not in priority, -counts[token])
    )
    kept = set(ranked[:limit])
    return {token: parts for token, parts in new.items() if token in kept}


def _old_ids(base: Tokenizer, new: NewTokens, prefix: str) -> dict[str, list[int]]:
    """Map each new token to the ids with which the base tokenizer encodes it."""
    vocabulary = base.vocabulary
    ids: dict[str, list[int]] = {}
    for token, parts in new.items():
        if parts:
            left, right = (ids.get(part) or [vocabulary[part]] for part in parts)
            ids[token] = left + right
        else:  # a character, which fell back to bytes or was unknown
            names = (f"<0x{byte:02X}>" for byte in token.removeprefix(prefix).encode())
            byte_ids = [vocabulary[name] for name in names if name in vocabulary]
            ids[token] = byte_ids or [base.unknown_id or 0]
    return ids


def extend_tokenizer(
    base: Tokenizer, texts: Sequence[str], count: int, name: str
) -> ExtendedTokenizer:
    """Add up to `count` tokens that shorten `texts`. `name` names the model in error messages."""
    model = json.loads(base.files["tokenizer.json"])["model"]
    if model.get("type") not in ("BPE", "Unigram", "WordPiece") or model.get("end_of_word_suffix"):
        raise UserError(
            f"The tokenizer of {name} cannot be extended. Use a model whose tokenizer is "
            "SentencePiece, byte-level BPE or WordPiece."
        )
    old = _Draft(base, texts, {}, Counter())
    candidates = _byte_merges(old) if old.byte_level else _missing_characters(old)
    candidates |= _word_merges(_Draft(base, texts, candidates, Counter()), count)
    # Frequencies for a Unigram model's scores come from a first pass, without them.
    counts = _Draft(base, texts, candidates, Counter()).token_counts()
    pieces = _old_ids(base, candidates, old.prefix)
    is_bpe = old.model_type == "BPE"
    # An unknown character loses text, which is worse than any number of tokens.
    unknown = {token for token, ids in pieces.items() if ids == [base.unknown_id]}
    new = _keep_most_used(candidates, counts, count, is_bpe, unknown)
    final = _Draft(base, texts, new, counts)
    while not is_bpe:  # dropping some pieces can leave others unused
        used = _keep_most_used(new, final.token_counts(), count, is_bpe)
        if used == new:
            break
        new = used
        final = _Draft(base, texts, new, counts)
    backend = tokenizers.Tokenizer.from_str(json.dumps(final.spec))
    files = base.files | {"tokenizer.json": backend.to_str().encode()}
    stale = (".model", "vocab.json", "vocab.txt", "merges.txt")  # copies of the old vocabulary
    tokenizer = Tokenizer({name: x for name, x in files.items() if not name.endswith(stale)})
    return ExtendedTokenizer(tokenizer, [pieces[token] for token in new])
