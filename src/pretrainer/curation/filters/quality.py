"""The stage that applies FineWeb-2's rules on quality and repetition."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import filterfalse

import regex

from pretrainer.curation.document import Document, Stage
from pretrainer.curation.filters import repetition
from pretrainer.curation.filters.language import MIN_CONFIDENT_SCORE
from pretrainer.curation.filters.limits import (
    REPEATED_NGRAM_RULES,
    TOP_NGRAM_RULES,
    limits_of,
    stop_words_of,
)
from pretrainer.curation.filters.quality_rules import RULES
from pretrainer.curation.filters.words import split_words

# A longer document is judged by its beginning, except that all its words count towards the maximum.
MAX_JUDGED_CHARS = 2**20
_ELLIPSES = ("...", "…")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")


class QualityStage(Stage):
    """Removes each document that breaks a rule, at the limits of the document's language."""

    title = "Quality and repetition"

    def __init__(self, overrides: Mapping[str, float | bool], wanted: Sequence[str] = ()) -> None:
        self.rules = {
            name: rule.sentence for name, rule in RULES.items() if overrides.get(name) is not False
        }
        self._overrides, self._wanted = dict(overrides), wanted
        self._limits: dict[str | None, dict[str, float]] = {}

    def __call__(self, documents: Sequence[Document]) -> None:
        for document in documents:
            # At a low score, the text may be in a related language, with other stop words.
            # But what is kept as a wanted language must pass as that language.
            language, score = document.language, document.language_score
            is_doubtful = score is not None and score < MIN_CONFIDENT_SCORE
            has_own_limits = not is_doubtful or language in self._wanted
            limits = self._limits_of(language if has_own_limits else None)
            for name, value in measure(document.text, language, limits):
                if name in limits and RULES[name].is_broken(value, limits[name]):
                    document.remove(name, RULES[name].detail(value, limits[name]))
                    break

    def _limits_of(self, language: str | None) -> dict[str, float]:
        if language not in self._limits:
            self._limits[language] = {
                name: self._overrides.get(name, limit)
                for name, limit in limits_of(language).items()
                if name in self.rules
            }
        return self._limits[language]


def measure(
    text: str, language: str | None, limits: Mapping[str, float]
) -> Iterator[tuple[str, float]]:
    """Yield each rule's name with its measure of the text, computing each only when asked for it.

    `limits` only says how far the words of a very long text need to be counted.
    """
    whole_text, text = text, _normalize(text[:MAX_JUDGED_CHARS])
    tokens = split_words(text, language)
    marks, numbers = _tokens_without_letters(tokens)
    words = len(tokens) - marks.total()
    yield "too_few_words", words
    yield "too_many_words", _count_on(whole_text, language, words, limits.get("too_many_words", 0))
    if not tokens:
        return

    lines = [line for line in text.split("\n") if line]
    written = [line for line in lines if not line.isspace()]
    yield "repeated_lines", (len(lines) - len(set(lines))) / len(lines)
    yield "repeated_line_characters", repetition.repeated_characters(written) / sum(map(len, lines))
    for repeats in repetition.find_repeats(tokens, max(REPEATED_NGRAM_RULES)):
        if repeats.n in TOP_NGRAM_RULES:
            characters = repetition.top_ngram_characters(tokens, repeats)
            yield TOP_NGRAM_RULES[repeats.n], characters / len(text)
        else:
            characters = repetition.repeated_ngram_characters(tokens, repeats)
            yield REPEATED_NGRAM_RULES[repeats.n], characters / len(text)

    last_characters = "".join(line.rstrip()[-1] for line in written)
    yield "line_punctuation", len(_SENTENCE_END.findall(last_characters)) / len(written)
    yield "line_breaks", text.count("\n") / len(tokens)
    word_characters = len("".join(tokens)) - len("".join(marks.elements()))
    yield "short_words", word_characters / max(words, 1)
    yield "long_words", word_characters / max(words, 1)
    yield "hash_signs", text.count("#") / len(tokens)
    yield "ellipses", sum(map(text.count, _ELLIPSES)) / len(tokens)
    stripped = [line.strip() for line in text.splitlines()]  # blank lines count here
    yield "bullet_lines", sum(line.startswith(("•", "-")) for line in stripped) / len(stripped)
    yield "ellipsis_lines", sum(line.endswith(_ELLIPSES) for line in stripped) / len(stripped)
    yield "alphabetic_words", (words - numbers) / len(tokens)
    yield "stop_words", len(stop_words_of(language).intersection(tokens))


def _normalize(text: str) -> str:
    """Give a text Unix line ends and composed accents, so that neither changes a decision."""
    text = text.replace("\r\n", "\n")
    if unicodedata.is_normalized("NFC", text):
        return text
    # In one piece, a long run of combining marks would take quadratic time.
    pieces = (text[start : start + 512] for start in range(0, len(text), 512))
    return "".join(unicodedata.normalize("NFC", piece) for piece in pieces)


def _tokens_without_letters(tokens: Sequence[str]) -> tuple[Counter[str], int]:
    """Return the tokens that have only punctuation or symbols, and the count of the numbers."""
    marks: Counter[str] = Counter()
    numbers = 0
    for token, count in Counter(filterfalse(str.isalpha, tokens)).items():
        if not any(map(str.isalnum, token)):
            marks[token] = count
        elif not any(map(str.isalpha, token)):
            numbers += count
    return marks, numbers


def _count_on(text: str, language: str | None, words: int, limit: float) -> int:
    """Add the words after the judged part of a text to `words`, until they exceed `limit`."""
    for start in range(MAX_JUDGED_CHARS, len(text), MAX_JUDGED_CHARS):
        if words > limit:
            break
        tokens = split_words(text[start : start + MAX_JUDGED_CHARS], language)
        words += len(tokens) - _tokens_without_letters(tokens)[0].total()
    return words
