"""Splits text into words and punctuation marks, for the quality rules.

FineWeb-2 measured its limits on the tokens of spaCy and, for Chinese, of jieba. A punctuation mark
is a token there. These patterns come close to those tokens, without loading a model.
"""

import re
from functools import cache

from pretrainer.tokenization.word_boundaries import chinese_segmenter

# Marks that are tokens of their own at the edge of a word, and that stay inside one.
_EDGE_MARKS = r"""!"#$%&'()*;?\[\]_`{}£¥§«´·»¿¡€‘’‚“”„،؛؟۔।॥。、！（），：；？～〈-】"""
# Marks that can also split a word: dashes, separators, signs such as ©, and emoji.
_INNER_MARKS = r"\-.,:<>=/~–—…©®°™←-⇿─-➿\U0001f000-\U0001faff"
_SPACES = r"\s\u200b་།፡"  # Khmer, Tibetan and Ethiopic have word separators of their own
_LETTER = r"[^\W\d_]"
_ADDRESS = r"""(?:https?://|www\.)\S*[^\s.,:;!?)\]"'”’>]"""
_ENGLISH_ENDING = r"['’](?:[stdmST]|ll|re|ve)\b"
_ENGLISH_ABBREVIATION = (
    r"(?:Mrs?|Ms|Dr|Prof|St|Jr|Inc|Ltd|Corp|Co|Gov|Sen|Rep|Gen|Rev|vs|e\.g|i\.e|[ap]\.m"
    r"|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)\."
)
_ELISION = r"(?i:[cdjlmnst]|qu|un|[dn][ae]ll|all|sull)['’](?=\w)"  # as in l'eau
_ELIDING_LANGUAGES = {"ca", "fr", "it"}
_LANGUAGES_WITH_ORDINAL_PERIODS = {"da", "de", "fi", "hu", "no"}  # as in 1. Mai
_HYPHENATING_LANGUAGES = {"ca", "da", "de", "es", "fi", "hu", "nl", "no", "ro", "sv"}
# All other languages share a pattern, since each takes a while to compile.
_SPECIAL_LANGUAGES = {"en"}.union(
    _ELIDING_LANGUAGES, _LANGUAGES_WITH_ORDINAL_PERIODS, _HYPHENATING_LANGUAGES
)
# Scripts without spaces, and Korean, are cut into pieces of about the length of their words.
_PIECES = {
    "\u3400-\u9fff々": 2,  # Han
    "ァ-ヺー": 8,  # Katakana
    "가-힣": 2,  # Hangul
    "\u0e01-\u0eff\u1000-\u1049\u104c-\u109f\u1780-\u17d3": 4,  # Thai, Lao, Burmese and Khmer
}
_HIRAGANA = "[のにをはがとでて]|[ぁ-ゖ][ぁ-かき-づどな-ねば-ゑんっ]?"  # particles stand alone
_UNSPACED = "".join(_PIECES) + "ぁ-ゖ"
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
# jieba splits Latin words and dates at these marks, and its Rust port does not.
_JOINING_MARK = re.compile(r"[-_.](?<=[0-9A-Za-z].)(?:(?<!\.)(?=[0-9])|(?=[A-Za-z]))")


def split_words(text: str, language: str | None) -> list[str]:
    """Return the words and punctuation marks of a text, in order."""
    if language == "zh":
        return " ".join(chinese_segmenter()(_JOINING_MARK.sub(r" \g<0> ", text))).split()
    pattern = _token_pattern(language if language in _SPECIAL_LANGUAGES else None)
    if _UNSPACED_CHARACTER.search(text):
        return pattern.findall(text)
    tokens = []
    for chunk in text.split():  # the same result in half the time
        if chunk.isalpha():
            tokens.append(chunk)
        else:
            tokens += pattern.findall(chunk)
    return tokens


@cache
def _token_pattern(language: str | None) -> re.Pattern[str]:
    """Build the pattern of one token. Matching takes linear time on any text."""
    is_english = language == "en"
    unspaced = "" if is_english else _UNSPACED
    run = f"[^{_SPACES}{_EDGE_MARKS}{_INNER_MARKS}{unspaced}]+"
    joiners = [
        (f"(?!{_ENGLISH_ENDING})" if is_english else "") + f"[{_EDGE_MARKS}]{{1,3}}",
        r"(?<![a-z])\.|\.(?![A-Z])",  # example.com and 3.5, but not end.Start
        f"[,:<>=/](?!{_LETTER})",  # 1,000 and 12:30
        rf"(?<!\d)-(?!{_LETTER})",  # COVID-19
    ]
    endings = [r"(?<=\b[A-Z])\.", r"-(?!\S)"]  # an initial, and as in "pre- and post-war"
    if language in _HYPHENATING_LANGUAGES:
        joiners.append(f"-(?={_LETTER})")
    if language in _LANGUAGES_WITH_ORDINAL_PERIODS:
        endings.append(r"(?<=\d)\.")
    tokens = [_ADDRESS]
    if is_english:
        tokens += [_ENGLISH_ENDING, _ENGLISH_ABBREVIATION]
    if language in _ELIDING_LANGUAGES:
        tokens.append(_ELISION)
    # Bounding the parts of a word bounds the matcher's memory.
    tokens.append(f"{run}(?:(?:{'|'.join(joiners)}){run}){{0,99}}(?:{'|'.join(endings)})?")
    if not is_english:
        tokens += [f"[{script}]{{1,{length}}}" for script, length in _PIECES.items()]
        tokens.append(_HIRAGANA)
    tokens += [r"\.+|-+|/+", f"[^{_SPACES}]"]
    return re.compile("|".join(tokens))
