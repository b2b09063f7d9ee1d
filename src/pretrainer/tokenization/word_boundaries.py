"""Where words start in a row of tokens. The ids themselves never change."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np

from pretrainer.core.errors import missing_extra
from pretrainer.tokenization.backends import spelt_bytes
from pretrainer.tokenization.tokenizer import Tokenizer

HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_MARKS = r"\0-/:-@\[-`{-\xbf\u2000-\u2bff\u3000-\u303f\ufe30-\ufe6f\uff00-\uff0f\uff1a-\uff20"
_WORD = re.compile(rf"(\s*)(?:([{HAN}]+)|[^\s{HAN}{_MARKS}]+|\S)")
CHINESE = re.compile(f"[{HAN}]{{2}}")  # text that needs a segmenter


def _spellings(tokenizer: Tokenizer) -> list[bytes]:
    """Return each token's bytes, with the space before it if it implies one."""
    decoder = json.dumps(json.loads(tokenizer.files["tokenizer.json"])["decoder"])
    spellings = [b" \0"] * tokenizer.size
    for token, number in tokenizer.vocabulary.items():
        if number in tokenizer.reserved:
            continue
        if "ByteLevel" in decoder:
            spellings[number] = spelt_bytes(token)
        elif "WordPiece" in decoder:
            glued = token.startswith("##") or re.match(f"[{HAN}]", token)
            spellings[number] = (token.removeprefix("##") if glued else f" {token}").encode()
        elif byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
            spellings[number] = bytes.fromhex(byte[1])
        else:
            spellings[number] = (
                f" {token}" if decoder == "null" else token.replace("▁", " ")
            ).encode()
    return spellings


def chinese_words() -> Callable[[str], list[str]]:
    try:
        import rjieba
    except ImportError:
        raise missing_extra("Finding Chinese words", "chinese") from None
    return rjieba.cut


def _words(text: str) -> Iterator[str]:
    for match in _WORD.finditer(text):
        if len(match[2] or "") < 2:
            yield match[0]
            continue
        first, *rest = chinese_words()(match[2])
        yield from (match[1] + first, *rest)


class WordFinder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._spellings = _spellings(tokenizer)

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        """Return whether each token starts a word. Punctuation marks are words of their own."""
        pieces = [self._spellings[number] for number in ids.tolist()]
        text = b"".join(pieces).decode(errors="surrogateescape")
        sizes = (len(word.encode(errors="surrogateescape")) for word in _words(text))
        starts = set(accumulate(sizes, initial=0))
        return np.array([at in starts for at in accumulate(map(len, pieces[:-1]), initial=0)])
