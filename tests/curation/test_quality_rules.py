"""The rules on quality and repetition, against naive versions of their definitions."""

import random
import unicodedata
from collections import Counter

import pytest

from pretrainer.core.errors import UserError
from pretrainer.curation.document import Document
from pretrainer.curation.filters import quality
from pretrainer.curation.filters.config import RuleKeys
from pretrainer.curation.filters.quality import QualityStage, measure
from pretrainer.curation.filters.quality_rules import RULES
from pretrainer.curation.filters.web_stages import build_web_stages
from pretrainer.curation.filters.words import split_words

PROSE = """\
The ferry left the harbour at dawn with forty passengers and a load of timber.
Most of them slept until the wind rose and spray began to reach the upper deck.
An old fisherman explained that such weather rarely lasts beyond noon in early spring.
He was right, and by lunchtime everyone could see the green hills of their island.
Children ran along the pier to meet relatives whom they had not seen since autumn."""
MARKS = ["#", "...", "…", "!", "-", "•"]
WORDS = ["the", "of", "to", "a", "river", "extraordinarily", "42", "x1"]


def judged(text, language="en", score=None, **overrides):
    document = Document(text, "id", "file", language=language, language_score=score)
    QualityStage(overrides)([document])
    return document


def naive_measures(text):
    """Compute every rule's measure for a text whose tokens are separated by white space."""
    tokens = text.split()
    words = [token for token in tokens if token not in MARKS]
    lines = [line for line in text.split("\n") if line]
    repeats = [line for index, line in enumerate(lines) if line in lines[:index]]
    all_lines = text.splitlines()
    mean_length = sum(map(len, words)) / max(len(words), 1)
    result = {
        "too_few_words": len(words),
        "too_many_words": len(words),
        "repeated_lines": len(repeats) / len(lines),
        "repeated_line_characters": len("".join(repeats)) / len(text.replace("\n", "")),
        "line_punctuation": sum(line[-1] in ".!" for line in lines) / len(lines),
        "line_breaks": text.count("\n") / len(tokens),
        "short_words": mean_length,
        "long_words": mean_length,
        "hash_signs": tokens.count("#") / len(tokens),
        "ellipses": (tokens.count("...") + tokens.count("…")) / len(tokens),
        "bullet_lines": sum(line[:1] in ("-", "•") for line in all_lines) / len(all_lines),
        "ellipsis_lines": sum(line[-1:] in (".", "…") for line in all_lines) / len(all_lines),
        "alphabetic_words": sum(word != "42" for word in words) / len(tokens),
        "stop_words": len({"the", "of", "to"} & set(tokens)),
    }
    for n in (2, 3, 4):
        ngrams = Counter(" ".join(tokens[i : i + n]) for i in range(len(tokens) - n + 1))
        top = sum(len(ngram) * count for ngram, count in ngrams.most_common(1))
        result[f"top_{n}gram"] = top / len(text)
    for n in range(5, 11):
        seen, characters, index = [], 0, 0
        while index + n <= len(tokens):
            ngram = tokens[index : index + n]
            if ngram in seen:
                characters += len("".join(ngram))
                index += n
            else:
                seen.append(ngram)
                index += 1
        result[f"repeated_{n}grams"] = characters / len(text)
    return result


def random_text(rng):
    vocabulary = rng.sample(WORDS + MARKS, rng.randint(1, 14))
    lines = [" ".join(rng.choices(vocabulary, k=rng.randint(1, 14))) for _ in range(8)]
    chosen = rng.choices(lines, k=rng.randint(1, 10))
    return "".join(line + rng.choice(["\n", "\n", "\n\n"]) for line in chosen).strip()


def test_every_measure_equals_its_naive_definition():
    rng = random.Random(0)
    for text in (random_text(rng) for _ in range(300)):
        assert dict(measure(text, "en", {})) == pytest.approx(naive_measures(text)), text


@pytest.mark.parametrize("name", RULES)
def test_each_rule_removes_a_document_just_past_its_limit(name):
    text = "- the x1 # of a river ... to 42 the river …\n" * 3 + "extraordinarily !"
    value = naive_measures(text)[name]
    assert value > 0
    others_off = dict.fromkeys(RULES, False)
    past = value + 0.01 if RULES[name].is_minimum else value - 0.01
    assert judged(text, **others_off | {name: value}).rule is None
    removed = judged(text, **others_off | {name: past})
    assert removed.rule == name
    assert f"{round(value, 3):g}" in removed.detail
    assert removed.detail.endswith(f" is {past:.12g}")


def test_prose_is_kept_and_common_junk_is_removed():
    assert judged(PROSE).rule is None
    assert judged(PROSE[:100]).detail == "its word count is 20; the minimum is 50"
    assert judged(PROSE + "\nBuy now." * 5).rule == "repeated_lines"
    assert judged(PROSE + " cheap pills" * 30).rule == "top_2gram"
    assert judged(PROSE.replace(".", "")).rule == "line_punctuation"
    assert judged(PROSE + " ".join(map(str, range(40)))).rule == "alphabetic_words"


def test_a_detail_never_shows_the_value_as_equal_to_the_limit():
    assert RULES["repeated_lines"].detail(0.30002, 0.3).startswith("0.30002 of its lines")


def test_each_language_has_its_own_limits():
    unpunctuated = PROSE.replace(".", "")
    assert judged(unpunctuated, "de").rule == "stop_words"
    assert judged(unpunctuated + " und der", "de").rule is None
    assert judged(unpunctuated + " und der", "fr").rule == "line_punctuation"


def test_stop_words_are_not_required_of_an_unlisted_or_a_doubtful_language():
    assert judged(PROSE, "sw").rule is None
    assert judged(PROSE, "sw", stop_words=3).rule is None
    assert judged(PROSE, "es", score=0.9).rule == "stop_words"
    assert judged(PROSE, "es", score=0.4).rule is None


def test_a_doubtful_text_must_pass_the_rules_of_the_language_that_it_is_kept_as():
    document = Document(PROSE, "id", "file", language="es", language_score=0.4)
    build_web_stages(RuleKeys(languages=("spa",)), is_web=True)[-1]([document])
    assert document.rule == "stop_words"


@pytest.mark.parametrize(
    ("language", "first", "last", "end"),
    [("th", "ก", "ฮ", ""), ("km", "ក", "អ", "។"), ("my", "က", "အ", "။"), ("ko", "가", "힣", ".")],
)
def test_a_script_without_spaces_is_not_one_long_word(language, first, last, end):
    letters = [chr(code) for code in range(ord(first), ord(last))]
    assert judged("".join(random.Random(0).choices(letters, k=400)) + end, language).rule is None


def test_line_ends_trailing_spaces_and_decomposed_accents_change_no_decision():
    text = PROSE.replace(".", " été à Noël.") + " Voilà le café."
    expected = dict(measure(text, "fr", {}))
    assert expected["stop_words"] == 2
    for saved in (text.replace("\n", "\r\n"), unicodedata.normalize("NFD", text)):
        assert dict(measure(saved, "fr", {})) == expected
    assert judged(PROSE.replace(".", ". ")).rule is None


@pytest.mark.parametrize("text", ["", " \n\n", "!", "a", "\0", "\u200b"])
@pytest.mark.parametrize("language", ["en", "zh", None])
def test_a_text_with_hardly_any_word_can_be_measured(text, language):
    assert judged(text, language).rule == "too_few_words"
    assert all(value >= 0 for _, value in measure(text, language, {}))


def test_a_long_document_is_split_only_until_it_has_too_many_words(monkeypatch):
    pieces = []
    monkeypatch.setattr(quality, "MAX_JUDGED_CHARS", len(PROSE))
    monkeypatch.setattr(quality, "split_words", lambda text, _: pieces.append(text) or text.split())
    assert judged(PROSE * 100, too_many_words=200).rule == "too_many_words"
    assert len(pieces) == 3
    assert judged(PROSE * 100, too_many_words=False).rule is None
    assert len(pieces) == 4


# The expected tokens are spaCy's and jieba's, except that spaCy divides "don't" one letter earlier.
@pytest.mark.parametrize(
    ("language", "text", "tokens"),
    [
        ("en", 'He said: "Don\'t go."', 'He said : " Don \'t go . "'),
        ("en", "Mr. Lee's well-known U.S. firm", "Mr. Lee 's well - known U.S. firm"),
        ("en", "$1,000.50 (5%) at 12:30...", "$ 1,000.50 ( 5 % ) at 12:30 ..."),
        ("en", "See https://a.org/b-c?d=1, me@a.org", "See https://a.org/b-c?d=1 , me@a.org"),
        ("en", "COVID-19 in 2020-21.Then", "COVID-19 in 2020 - 21.Then"),
        ("de", "Am 3. Mai: „E-Mail“", "Am 3. Mai : „ E-Mail “"),
        ("fr", "L'eau d’ici", "L' eau d’ ici"),
        ("hi", "यह किताब है।", "यह किताब है ।"),
        ("zh", "我们在2010-01-02学习a_b。", "我们 在 2010 - 01 - 02 学习 a _ b 。"),
    ],
)
def test_words_are_split_as_fineweb_splits_them(language, text, tokens):
    assert split_words(text, language) == tokens.split()


def test_a_rule_is_changed_or_turned_off_by_key():
    keys = RuleKeys.parse({"rules": {"too_few_words": "10", "line_breaks": 0, "stop_words": False}})
    stage = build_web_stages(keys, is_web=True)[-1]
    documents = [Document(text, "", "", language="en") for text in (PROSE[:78], PROSE)]
    assert "stop_words" not in stage.rules
    stage(documents)
    assert [document.rule for document in documents] == ["top_4gram", "line_breaks"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            {"stopwords": False},
            "curate.rules: stopwords is not .* Did you mean stop_words",
        ),
        ({"repeated_lines": "30"}, "repeated_lines takes a share from 0 to 1"),
        ({"too_few_words": "-1"}, "too_few_words takes a number of 0 or more"),
        ({"too_few_words": "nan"}, "too_few_words takes a number"),
        ({"stop_words": True}, "or false to turn it off"),
        (False, "curate.rules: expected a mapping"),
    ],
)
def test_a_wrong_rule_or_limit_is_refused(rules, message):
    with pytest.raises(UserError, match=message):
        RuleKeys.parse({"rules": rules}, "curate.")


def test_a_limit_is_refused_while_the_rules_are_off():
    with pytest.raises(UserError, match=r"curate\.quality_rules=true"):
        build_web_stages(RuleKeys(rules={"too_few_words": 5}), is_web=False)
