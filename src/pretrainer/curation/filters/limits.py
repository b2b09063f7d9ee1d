"""The limits of the quality rules for each language.

The numbers and stop words were measured by the authors of FineWeb-2 (Penedo et al., 2025,
github.com/huggingface/fineweb-2, Apache-2.0). Those for English are FineWeb's, most of which come
from Gopher (Rae et al., 2021).
"""

from functools import cache

TOP_NGRAM_RULES = {n: f"top_{n}gram" for n in range(2, 5)}
REPEATED_NGRAM_RULES = {n: f"repeated_{n}grams" for n in range(5, 11)}
_SHARED_LIMITS = {
    "too_few_words": 50,
    "too_many_words": 100_000,
    "repeated_line_characters": 0.1,
    "hash_signs": 0.1,
    "ellipses": 0.1,
    "bullet_lines": 0.9,
    "ellipsis_lines": 0.3,
    "stop_words": 2,
}
_COLUMNS = (
    "repeated_lines",
    *TOP_NGRAM_RULES.values(),
    *REPEATED_NGRAM_RULES.values(),
    "line_punctuation",
    "line_breaks",
    "alphabetic_words",
    "short_words",
    "long_words",
)
# Each limit in the row `other` is about as loose as nine in ten of FineWeb-2's 130 largest
# languages need. Vietnamese words are counted in syllables here, so they may be shorter.
_TABLE = """
ar    .304 .197 .172 .146 .165 .153 .142 .131 .120 .109 .143 .189 .787 2  9
bg    .317 .173 .157 .139 .170 .158 .144 .131 .120 .108 .154 .142 .756 3 10
bn    .203 .177 .158 .147 .118 .108 .099 .090 .082 .073 .125 .171 .800 3 24
ca    .294 .216 .189 .168 .159 .149 .137 .126 .116 .105 .154 .118 .832 2 11
cs    .311 .206 .183 .165 .168 .157 .145 .133 .121 .109 .060 .182 .781 3 11
da    .305 .367 .297 .232 .169 .158 .147 .134 .123 .112 .100 .182 .798 3 11
de    .263 .169 .153 .137 .141 .134 .126 .117 .108 .098 .000 .152 .774 0 15
el    .310 .194 .175 .156 .174 .163 .153 .142 .130 .119 .167 .116 .809 3 11
en    .300 .200 .180 .160 .150 .140 .130 .120 .110 .100 .120 .300 .800 3 10
es    .252 .156 .140 .125 .145 .136 .127 .117 .108 .099 .182 .138 .825 3 14
fa    .246 .189 .164 .143 .157 .147 .137 .127 .117 .107 .200 .150 .812 2  9
fi    .293 .253 .202 .179 .153 .143 .133 .122 .112 .101 .114 .161 .755 3 14
fr    .264 .161 .149 .134 .150 .141 .131 .121 .111 .100 .100 .185 .812 2 11
he    .340 .239 .202 .173 .160 .151 .140 .129 .118 .108 .200 .126 .799 2  9
hi    .206 .208 .198 .161 .135 .125 .116 .108 .099 .090 .091 .316 .837 2 21
hu    .322 .226 .198 .172 .169 .159 .148 .136 .124 .112 .067 .231 .766 3 15
id    .241 .194 .166 .145 .166 .155 .144 .133 .122 .111 .111 .157 .805 3 12
it    .246 .198 .156 .133 .144 .136 .127 .118 .109 .100 .025 .200 .807 3 21
ja    .328 .239 .196 .172 .243 .225 .207 .190 .175 .159 .096 .130 .759 1  6
ko    .374 .282 .228 .185 .201 .184 .168 .154 .140 .127 .062 .196 .791 1  6
nl    .296 .213 .182 .158 .156 .146 .136 .126 .115 .104 .102 .154 .828 3 17
no    .283 .204 .175 .150 .146 .139 .128 .119 .110 .099 .107 .167 .783 3 12
pl    .320 .222 .198 .176 .172 .160 .148 .136 .123 .111 .087 .158 .726 3 12
pt    .287 .371 .191 .163 .163 .153 .141 .130 .119 .108 .077 .186 .814 3 13
ro    .289 .161 .146 .131 .160 .149 .138 .127 .117 .106 .081 .207 .779 1 14
ru    .322 .184 .164 .146 .168 .156 .145 .133 .121 .109 .231 .139 .713 3 11
sk    .319 .316 .218 .171 .176 .165 .152 .140 .127 .115 .000 .214 .752 2 11
sv    .292 .242 .195 .174 .156 .147 .136 .125 .116 .105 .200 .135 .841 3 12
tr    .272 .214 .168 .147 .154 .144 .134 .124 .113 .103 .091 .222 .773 3 21
uk    .300 .189 .172 .153 .160 .148 .136 .124 .113 .102 .167 .175 .694 3 11
vi    .293 .223 .197 .171 .178 .163 .150 .136 .124 .111 .333 .103 .803 2 11
zh    .287 .256 .201 .171 .198 .182 .167 .154 .140 .127 .106 .178 .735 1  5
other .450 .800 .750 .540 .270 .240 .230 .210 .180 .170 .000 .350 .700 1 36
"""
_ROWS = {name: row for name, *row in map(str.split, _TABLE.strip().splitlines())}
# Korean has none, since its particles cannot be split off without a dictionary.
_STOP_WORDS = {
    "ar": "في من على إلى عام أن مع أو هو عن التي كان",
    "bg": "на и в е от за се с през да по",
    "bn": "এবং ও হয় করে একটি তিনি করা থেকে",
    "ca": "de el la a i d en que va els per un",
    "cs": "v a se na je z s do",
    "da": "i og af en til er den at som på for med",
    "de": "der und die in von im den des mit das er dem",
    "el": "του και το της η την από ο με τον να που",
    "en": "the be to of and that have with",
    "es": "de la en el y a que del los se por un",
    "fa": "در و به از که است این را با یک",
    "fi": "ja on oli hän vuonna myös joka se ei sen ovat sekä",
    "fr": "de la le et à en des du les est un une",
    "he": "של את על הוא עם בשנת גם היה היא לאחר לא ידי",
    "hi": "के में है की और से का को एक हैं पर",
    "hu": "a az és is egy volt hogy nem meg de magyar első",
    "id": "dan yang di pada dari ini dengan adalah untuk dalam",
    "it": "di e il la in a del che è della un per",
    "ja": "の に を は て が と で",
    "nl": "de van in het een en is op voor met door zijn",
    "no": "i og av som en er til på for ble med den",
    "pl": "w i na z do się roku od a jest przez po",
    "pt": "de a e o em do da que um no uma com",
    "ro": "de în a și din la o cu este un pe fost",
    "ru": "в и на с года по году из был к не от",
    "sk": "v a na sa je z roku s",
    "sv": "i och är av en som den med på till att för",
    "tr": "ve bir olarak bu ile için olan da de tarafından yılında sonra",
    "uk": "у в на і з та до року за що",
    "vi": "là và của một được trong năm các có loài này đã",
    "zh": "的 年 在 月 是 和 日 了 於 · 為 有 被 人 中 为 他 與 後 也 而 由",
}


def limits_of(language: str | None) -> dict[str, float]:
    """Return the limit of each rule that applies to a language."""
    row = _ROWS.get(language or "other", _ROWS["other"])
    limits = _SHARED_LIMITS | dict(zip(_COLUMNS, map(float, row), strict=True))
    if language not in _STOP_WORDS:
        del limits["stop_words"]
    return limits


@cache
def stop_words_of(language: str | None) -> frozenset[str]:
    """Return the commonest words of a language, or none if it has no list."""
    return frozenset(_STOP_WORDS.get(language or "other", "").split())
