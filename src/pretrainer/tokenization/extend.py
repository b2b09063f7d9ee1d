"""Adding tokens for a new text to a vocabulary whose ids stay as they are.

Candidates come from two rounds. The first gives each character a token, and the second goes on
with BPE from there, over letters alone. The text is then encoded with all of them, and those that
it uses most are kept. So a new token is one that the tokenizer has been seen to make.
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
from pretrainer.tokenization.backends import spelt_bytes
from pretrainer.tokenization.tokenizer import Tokenizer, for_plain_text

Parts = dict[str, tuple[str, ...]]  # each new token, and the two that it joins, if it does
LONGEST = 8  # characters or old tokens in a new word
FIRST_SYMBOL = 0x10000  # stands for the id 0 before the library's trainer, which reads text


class Extended(NamedTuple):
    tokenizer: Tokenizer
    pieces: list[list[int]]  # for each new id in turn, the old ids that it replaces


def _letters(text: str) -> bool:
    return bool(text) and all(unicodedata.category(char)[0] in "LM" for char in text)


class _Vocabulary:
    """A tokenizer's description with some new tokens, and the sample as that encodes it."""

    def __init__(
        self, base: Tokenizer, texts: Sequence[str], new: Parts, uses: Counter[str]
    ) -> None:
        self.texts, self.description = texts, json.loads(base.files["tokenizer.json"])
        model = self.description["model"]
        self.kind, self.prefix = model["type"], model.get("continuing_subword_prefix") or ""
        self.bytes = '"ByteLevel"' in json.dumps(self.description["pre_tokenizer"])
        self.tokens = [base.token(x) or f"<unused_{x}>" for x in range(base.size)] + list(new)
        self.known = set(self.tokens)
        # Added tokens get their ids on loading, after the model's own, so those must hold them.
        if self.kind == "Unigram":
            model["vocab"] = _scored(model["vocab"], self.tokens, base.size, uses)
        else:
            model["vocab"] = {token: number for number, token in enumerate(self.tokens)}
        if self.kind == "BPE":
            model["merges"] += [list(parts) for parts in new.values() if parts]
        self._encoder = for_plain_text(json.loads(json.dumps(self.description)))

    def words(self) -> Iterator[str]:
        """Yield the sample as the model gets it."""
        normalizer, splitter = self._encoder.normalizer, self._encoder.pre_tokenizer
        for text in self.texts:
            text = normalizer.normalize_str(text) if normalizer else text
            yield from (x for x, _ in splitter.pre_tokenize_str(text)) if splitter else [text]

    @cached_property
    def encoded(self) -> tuple[np.ndarray, np.ndarray]:
        """All ids, and which of them go on with the word before."""
        ids, inside = [], []
        for start in range(0, len(self.texts), 256):
            for x in self._encoder.encode_batch(self.texts[start : start + 256], False, False):
                ids.append(np.array(x.ids, np.int32))
                inside.append(np.diff(np.array(x.word_ids, np.int32), prepend=-1) == 0)
        return np.concatenate(ids), np.concatenate(inside)

    def uses(self) -> Counter[str]:
        counts = np.bincount(self.encoded[0], minlength=len(self.tokens)).tolist()
        return Counter(dict(zip(self.tokens, counts, strict=True)))

    def raw(self, token: str) -> bytes:
        if self.bytes:
            return spelt_bytes(token)
        return token.removeprefix(self.prefix).replace("▁", " ").encode()

    def which(self, test: Callable[[bytes], bool]) -> np.ndarray:
        """Apply `test` to each token of the sample."""
        return np.array([test(self.raw(token)) for token in self.tokens])[self.encoded[0]]

    def runs(self, joins: np.ndarray) -> list[str]:
        """Spell each run of several ids, of which all but the first `joins` the one before."""
        ids, kept = self.encoded[0], joins | np.append(joins[1:], False)
        codes = np.insert(ids[kept] + FIRST_SYMBOL, np.flatnonzero(~joins[kept]), ord(" "))
        return codes.astype("<u4").tobytes().decode("utf-32-le").split()

    def spelt(self, symbols: str) -> list[str]:
        return [self.tokens[ord(symbol) - FIRST_SYMBOL] for symbol in symbols]

    def joined(self, tokens: Sequence[str]) -> str:
        return tokens[0] + "".join(token.removeprefix(self.prefix) for token in tokens[1:])


def _scored(old: list[Any], tokens: list[str], first: int, uses: Counter[str]) -> list[Any]:
    """Give each new piece of a Unigram model its frequency, or more, so that it beats its parts."""
    scores, total = dict(map(tuple, old)), max(1, uses.total())
    lowest = min(scores.values())
    for token in sorted(tokens[first:], key=len):
        best = [0.0]  # of each beginning of the token, in other pieces
        for stop in range(1, len(token) + 1):
            ways = (best[n] + scores.get(token[n:stop], -math.inf) for n in range(stop))
            best.append(max(ways))
        scores[token] = max(math.log(max(uses[token], 1) / total), best[-1] + 0.01)
    return old + [[token, scores.get(token, lowest)] for token in tokens[len(old) :]]


def _missing_characters(old: _Vocabulary) -> Parts:
    counts: Counter[str] = Counter()
    for word in old.words():
        counts.update([word[0], *(old.prefix + char for char in word[1:])] if old.prefix else word)
    # A blank stays in bytes, since a token for it would change every text with a line end.
    return {x: () for x, _ in counts.most_common() if x not in old.known and not x.isspace()}


def _split_characters(old: _Vocabulary) -> Parts:
    """Join the tokens that share a character's bytes, commonest first."""
    new: Parts = {}
    ranks: dict[tuple[str, str], int] = {}
    continues = old.which(lambda raw: b"\x80" <= raw[:1] < b"\xc0")
    for symbols, _ in Counter(old.runs(continues)).most_common():
        parts = old.spelt(symbols)
        while free := [x for x in pairwise(parts) if x in ranks or "".join(x) not in old.known]:
            pair = min(free, key=lambda pair: ranks.get(pair, math.inf))
            ranks.setdefault(pair, len(ranks))
            old.known.add(token := "".join(pair))
            new[token] = pair
            at = list(pairwise(parts)).index(pair)
            parts[at : at + 2] = [token]
    return new


def _words(old: _Vocabulary, count: int) -> Parts:
    def text(raw: bytes) -> str:
        return raw.decode(errors="replace")

    goes_on = old.encoded[1] & old.which(lambda raw: _letters(text(raw)))
    opens = old.which(lambda raw: raw == b" " or _letters(text(raw).removeprefix(" ")))
    runs = old.runs(goes_on & np.append(False, opens[:-1]))
    draft = tokenizers.Tokenizer(models.BPE())
    draft.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # The trainer reserves memory for the size that it is given, and each merge shortens the text.
    size = len(set().union(*runs)) + min(2 * count, sum(map(len, runs)))
    options = {"min_frequency": 2, "max_token_length": LONGEST, "show_progress": False}
    draft.train_from_iterator(runs, trainers.BpeTrainer(vocab_size=size, **options))
    new: Parts = {}
    for sides in json.loads(draft.to_str())["model"]["merges"]:
        pair = tuple(old.joined(old.spelt(side)) for side in sides)
        if (token := old.joined(pair)) not in old.known and old.known.issuperset(pair):
            old.known.add(token)
            new[token] = pair
    return new


def _most_used(
    new: Parts, uses: Counter[str], count: int, merges: bool, urgent: Container[str] = ()
) -> Parts:
    """A token that `merges` make needs its parts. They count its uses too, so they rank first."""
    uses = uses.copy()
    for token, parts in reversed(new.items()) if merges else ():
        for part in parts:
            uses[part] += uses[token]
    ranked = sorted(filter(uses.get, new), key=lambda x: (x not in urgent, -uses[x]))
    kept = set(ranked[:count])
    return {token: parts for token, parts in new.items() if token in kept}


def _pieces(base: Tokenizer, new: Parts, prefix: str) -> dict[str, list[int]]:
    old, found = base.vocabulary, dict[str, list[int]]()
    for token, parts in new.items():
        found[token] = [x for part in parts for x in found.get(part) or [old[part]]]
        if not parts:  # a character, which was spelt in bytes or was unknown
            in_bytes = [old.get(f"<0x{x:02X}>") for x in token.removeprefix(prefix).encode()]
            found[token] = [x for x in in_bytes if x is not None] or [base.unknown_id or 0]
    return found


def extend_tokenizer(base: Tokenizer, texts: Sequence[str], count: int, name: str) -> Extended:
    """Add up to `count` tokens that shorten `texts`. `name` is the model's, for messages."""
    model = json.loads(base.files["tokenizer.json"])["model"]
    if (
        model.get("type") not in ("BPE", "Unigram", "WordPiece")
        or model.get("end_of_word_suffix")
        or base.target is not base
    ):
        raise UserError(
            f"The tokenizer of {name} cannot be extended. Use a model with one vocabulary, of "
            "SentencePiece, byte-level BPE or WordPiece."
        )
    old = _Vocabulary(base, texts, {}, Counter())
    candidates = _split_characters(old) if old.bytes else _missing_characters(old)
    candidates |= _words(_Vocabulary(base, texts, candidates, Counter()), count)
    # Frequencies for a Unigram model's scores come from a first pass, without them.
    uses = _Vocabulary(base, texts, candidates, Counter()).uses()
    pieces, merges = _pieces(base, candidates, old.prefix), old.kind == "BPE"
    # An unknown character loses text, which is worse than any number of tokens.
    unknown = {token for token, ids in pieces.items() if ids == [base.unknown_id]}
    new = _most_used(candidates, uses, count, merges, unknown)
    while True:  # a piece may lose its place once others are gone
        final = _Vocabulary(base, texts, new, uses)
        if merges or (used := _most_used(new, final.uses(), count, merges)) == new:
            break
        new = used
    backend = tokenizers.Tokenizer.from_str(json.dumps(final.description))
    files = base.files | {"tokenizer.json": backend.to_str().encode()}
    stale = (".model", "vocab.json", "vocab.txt", "merges.txt")  # other forms of the old one
    tokenizer = Tokenizer({name: x for name, x in files.items() if not name.endswith(stale)})
    return Extended(tokenizer, [pieces[token] for token in new])
