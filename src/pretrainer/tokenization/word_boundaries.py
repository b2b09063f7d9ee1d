"""Finding which tokens start a word, for whole-word masking. Token ids are never changed."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np

from pretrainer.core.errors import missing_extra
from pretrainer.tokenization.backends import byte_level_bytes
from pretrainer.tokenization.tokenizer import Tokenizer

HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_PUNCTUATION = r"\0-/:-@\[-`{-\xbf\u2000-\u2bff\u3000-\u303f\ufe30-\ufe6f\uff00-\uff0f\uff1a-\uff20"
_WORD = re.compile(rf"(\s*)(?:([{HAN}]+)|[^\s{HAN}{_PUNCTUATION}]+|\S)")
CHINESE = re.compile(f"[{HAN}]{{2}}")  # text that needs a segmenter


def _token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """Return the bytes of each token id, with a leading space if the token implies one."""
    decoder = json.dumps(json.loads(tokenizer.files["tokenizer.json"])["decoder"])
    token_bytes = [b" \0"] * tokenizer.size
    for token, token_id in tokenizer.vocabulary.items():
        if token_id in tokenizer.all_special_ids:
            continue
        if "ByteLevel" in decoder:
            token_bytes[token_id] = byte_level_bytes(token)
        elif "WordPiece" in decoder:
            no_space = token.startswith("##") or re.match(f"[{HAN}]", token)
            token_bytes[token_id] = (token.removeprefix("##") if no_space else f" {token}").encode()
        elif byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
            token_bytes[token_id] = bytes.fromhex(byte[1])
        elif decoder == "null":
            token_bytes[token_id] = f" {token}".encode()
        else:
            token_bytes[token_id] = token.replace("▁", " ").encode()
    return token_bytes


def chinese_segmenter() -> Callable[[str], list[str]]:
    """Return jieba's function for splitting Chinese text into words, which needs an extra."""
    try:
        import rjieba
    except ImportError:
        raise missing_extra("Finding Chinese words", "chinese") from None
    return rjieba.cut


def _split_words(text: str) -> Iterator[str]:
    for match in _WORD.finditer(text):
        if len(match[2] or "") < 2:
            yield match[0]
            continue
        first, *rest = chinese_segmenter()(match[2])
        yield from (match[1] + first, *rest)


class WordFinder:
    """Finds the word boundaries in sequences of one tokenizer's ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._token_bytes = _token_bytes(tokenizer)

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        """Return whether each token starts a word. Punctuation marks are words of their own."""
        pieces = [self._token_bytes[token_id] for token_id in ids.tolist()]
        text = b"".join(pieces).decode(errors="surrogateescape")
        sizes = (len(word.encode(errors="surrogateescape")) for word in _split_words(text))
        starts = set(accumulate(sizes, initial=0))
        return np.array([at in starts for at in accumulate(map(len, pieces[:-1]), initial=0)])
