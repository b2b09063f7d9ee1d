"""Finds phone numbers that have a country code, a label or an unmistakable national format."""

import re
from collections.abc import Iterator

import phonenumbers

from pretrainer.curation.filters.masking.finding import Finding, text_after, text_before

STAND_IN = "+1 202-555-0100"  # North America reserves 555-0100 to 555-0199 for fiction
MIN_DIGITS, MAX_DIGITS = 7, 15

_GROUPS = r"\d{1,15}+(?:(?:[ .-]|\) ?-?| ?\(| ?/ ?| - )\d{1,12}+){0,7}"
_INTERNATIONAL = re.compile(rf"\+(?<![\d)\]+].) ?(?=[1-9]){_GROUPS}", re.A)
_NATIONAL = re.compile(
    r"(?<![\w/=+-])(?<!\d\.)(?:"
    r"(?:1[ -])?\([2-9]\d\d\) ?\d{3}[ .-]\d{4}"  # North America
    r"|(?:1[.-])?[2-9]\d\d([.-])\d{3}\1\d{4}"
    r"|09\d\d[ -]\d{3}[ -]?\d{3}|(?:\(0[2-8]\d?\) ?|0[2-8]\d?-)\d{3,4}-?\d{4}"  # Taiwan
    r"|1[3-9]\d([ -])\d{4}\2\d{4}|0(?:10|2\d|[3-9]\d\d)-[2-8]\d{6,7}"  # China
    r")(?![\w]|[.-]\d)",
    re.A,
)
_UNGROUPED_MOBILE = re.compile(r"1[3-9]\d{9}(?<!0000)|09\d{8}")  # in China and in Taiwan
_CHINESE_BEFORE = re.compile(r"[一-鿿][\s:,，(]{0,2}\Z")
_NUMBER = re.compile(rf"(?<![\d+])\+?\(?{_GROUPS}", re.A)
_LABEL = re.compile(
    r"(?:(?<![a-z])(?:tel|tél|(?:tele|télé|cell)?phone|tel[eé]fono?|(?:tele)?fax|mobile?|fon|handy"
    r"|whatsapp|hotline|please call|call (?:(?:me |us )?(?:at|on)|me|us))"
    r"(?:[ _-]?(?:number|nummer|no|nr))?(?: is)?"
    r"|(?:电话|電話|手机|手機|传真|傳真|致电|致電|拨打|撥打|热线|專線)(?:[号號][码碼]?)?[是为為]?"
    r")[\s.:=\"'#]{0,5}\Z",
    re.I,
)
_OTHER_LABEL = re.compile(r"(?:isbn|issn|sku|part|order)\W{0,3}(?:no\W{0,3})?\Z", re.I)
_DATE = re.compile(r"(?:(?:19|20)\d\d(?:[./-]\d\d?){2}|(?:\d\d?[./-]){2}\d{4}|20\d\d-20\d\d)\b")
_AMOUNT = re.compile(r"\+ ?\d+\.\d+|\+ ?\d{1,3}(?:\.\d{3})+|\+\d{1,3}(?: \d{3})* 000")


def _count_digits(number: str) -> int:
    return sum(map(str.isdigit, number))


def _is_international(number: str) -> bool:
    if _count_digits(number) <= MIN_DIGITS:
        return False
    try:
        parsed = phonenumbers.parse(number)
    except phonenumbers.NumberParseException:
        return False
    if phonenumbers.is_valid_number(parsed):
        return True
    # A number in a range that is newer than the library still has its country's length.
    length = phonenumbers.is_possible_number_with_reason(parsed)
    is_grouped = len(re.findall(r"[ ()-]+", number)) >= 2
    is_long = len(str(parsed.national_number)) >= 9
    return length == phonenumbers.ValidationResult.IS_POSSIBLE and is_grouped and is_long


def _prefixes(number: str) -> list[str]:
    """Return the number up to the end of each group of digits, longest first.

    Another number, such as a year or a time, may follow a phone number after a space.
    """
    prefixes = [number[: group.end()] for group in re.finditer(r"\d+", number)]
    return [x for x in reversed(prefixes) if MIN_DIGITS <= _count_digits(x) <= MAX_DIGITS]


def _finding(text: str, start: int, number: str) -> Finding:
    if number.count(")") > number.count("(") and text[start - 1 : start] == "(":
        return Finding(start - 1, start + len(number), "phone", STAND_IN)
    if number.startswith("(") and ")" not in number:
        return Finding(start + 1, start + len(number), "phone", STAND_IN)
    return Finding(start, start + len(number), "phone", STAND_IN)


def _is_arithmetic(match: re.Match[str]) -> bool:
    """Return whether a plus sign starts an amount, or adds a plain number to something."""
    if _AMOUNT.fullmatch(match[0]):
        return True
    is_operator = match[0][1] == " " or re.search(r"[A-Za-z_]\Z", text_before(match))
    return bool(is_operator) and match[0][1:].strip().isdigit()


def _is_ungrouped_mobile(match: re.Match[str]) -> bool:
    """Return whether bare digits in Chinese text have the form of a mobile number, and no unit."""
    if not _UNGROUPED_MOBILE.fullmatch(match[0]) or not _CHINESE_BEFORE.search(text_before(match)):
        return False
    return not text_after(match).startswith(("元", "股", "人"))  # yuan, shares, people


def find_phones(text: str, start: int, end: int) -> Iterator[Finding]:
    for match in _INTERNATIONAL.finditer(text, start, end):
        numbers = [] if _is_arithmetic(match) else _prefixes(match[0])
        if number := next(filter(_is_international, numbers), None):
            yield _finding(text, match.start(), number)
    for match in _NATIONAL.finditer(text, start, end):
        if not _OTHER_LABEL.search(text_before(match)):
            yield _finding(text, match.start(), match[0])
    for match in _NUMBER.finditer(text, start, end):
        if len(match[0]) < MIN_DIGITS or _DATE.match(match[0]):
            continue
        is_phone = _LABEL.search(text_before(match)) or _is_ungrouped_mobile(match)
        if is_phone and (numbers := _prefixes(match[0])):
            yield _finding(text, match.start(), numbers[0])
