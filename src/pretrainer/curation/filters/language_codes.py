"""Gives each language one code, however a user or a model spells it."""

from functools import cache

from pretrainer.core.errors import missing_extra

UNKNOWN = "und"  # ISO 639's code for an undetermined language
# Models disagree on whether these are languages of their own.
_MERGED = {"nb": "no", "fil": "tl", "zxx": UNKNOWN}


@cache
def language_code(spelling: str) -> str:
    """Return the shortest ISO 639 code of a language: `zh` for `zho`, `zh-TW` or `cmn_Hani`.

    Text that is no language tag is returned as it is, since a model may have any labels.
    """
    try:
        from langcodes import Language
    except ImportError:
        raise missing_extra("Identifying languages", "curate") from None
    try:
        code = Language.get(spelling).prefer_macrolanguage().language or UNKNOWN
    except ValueError:
        return spelling
    return _MERGED.get(code, code)
