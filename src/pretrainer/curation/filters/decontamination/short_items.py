"""Decides whether a text that is shorter than an n-gram is distinctive enough to match.

"Who wrote the novel Pride and Prejudice?" is. "Thank you very much for your help" is not, and
would remove a large part of any corpus.
"""

from collections.abc import Sequence

from pretrainer.curation.filters.letters import DIGIT, IDEOGRAPH, SPACED, UNSPACED

# What a word of each kind counts towards a length, in tenths of a word.
WORD_WEIGHTS = {SPACED: 10, DIGIT: 10, IDEOGRAPH: 6, UNSPACED: 3}
MIN_WORDS = 5
MIN_RARE_LETTERS = 12
MIN_SCORE = 30  # the rare letters, and two for each word
MAX_RARE_DIGITS = 8

# Words of up to three letters are common anyway.
_COMMON_WORDS = """
about above after again also always another answer anything around available back because been
before being below best better between both call cannot choose come comes correct could course days
didn different does doesn doing done down each else enough even ever every everyone everything
example false feel find first following free from give given glad goes going good great happy have
haven having hear hello help here hope however important information into just keep kind know last
least less life like likely little long look looking looks love made make makes many maybe mean
means might more most much must need never next nice none nothing often okay once only other others
over part people please pretty probably question questions quite rather really right said same says
seem seems seen sense should since some someone something sorry sounds statement statements still
such sure take talking tell than thank thanks that their them then there these they thing things
think this those though thought through time today true trying under until used very want wanted
wasn welcome well were what when where whether which while will with without work world would wrong
year years your
"""
_COMMON_IDEOGRAPHS = """
的一是不了在有我你您他她它们們这這那哪个個些什么麼吗嗎呢吧啊和与與或也都就还還很非常可以能会會要
想请請问問谢謝帮幫助忙好对對没沒为為上下中来來去到说說知道得着著过過人大小多少时時候列正确確错錯
误誤选選项項答案题題关關于於何者如果需真感太再见見意思事情怎样樣叙敘述法
"""
_COMMON = frozenset([*_COMMON_WORDS.split(), *_COMMON_IDEOGRAPHS])


def _rare_letters(word: str, kind: int) -> int:
    """Return how many Latin letters of a rare word would say as much as this word."""
    if word in _COMMON:
        return 0
    if kind == SPACED:
        return len(word) if len(word) > 3 else 0
    return 3 if kind == IDEOGRAPH and word > "\u3400" else 1


def is_distinctive(words: Sequence[tuple[str, int]]) -> bool:
    """Return whether these (word, kind) pairs are unlikely to follow each other by chance."""
    length = sum(WORD_WEIGHTS[kind] for _, kind in words) / 10
    rare = sum(_rare_letters(word, kind) for word, kind in set(words) if kind != DIGIT)
    digits = sum(len(word) for word, kind in set(words) if kind == DIGIT)
    rare += min(digits, MAX_RARE_DIGITS)
    has_text = sum(WORD_WEIGHTS[kind] for _, kind in set(words) if kind != DIGIT) >= 30
    is_long_enough = length >= MIN_WORDS and rare >= MIN_RARE_LETTERS
    return has_text and is_long_enough and rare + 2 * length >= MIN_SCORE
