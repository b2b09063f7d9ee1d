"""Finds payment cards, IBANs and national ids. Their stand-ins are zeros, which nobody has."""

import re
from collections.abc import Callable, Iterator

from stdnum import iban, luhn
from stdnum.br import cpf
from stdnum.cn import ric
from stdnum.es import dni
from stdnum.kr import rrn
from stdnum.us import ssn

from pretrainer.curation.filters.masking.finding import Finding, text_after, text_before

_CARD = re.compile(
    r"(?<!\w)(?:\d{13,19}|\d{4}([ -])(?:\d{4}\1\d{4}\1\d{4}(?:\1\d{3})?|\d{6}\1\d{4,5}))(?!\w)",
    re.A,
)
_ISSUED = re.compile(
    r"(?:4\d{3}|5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}"  # Visa, Mastercard
    r"|3[47]\d{13}|3(?:0[0-5]|[68]\d)\d{11}"  # American Express, Diners Club
    r"|(?:6011|64[4-9]\d|65\d\d|35[2-8]\d)\d{12}|62\d{14}(?:\d{3})?"  # Discover, JCB, UnionPay
)
_CARD_WORD = re.compile(r"card|visa|amex|karte|carte|tarjeta|\b(?:cc|pan)\b|卡|カード|카드", re.I)
# Without a word such as "card", these show a URL, a decimal, a formula or a row of numbers.
_CODE_BEFORE = re.compile(r"(?:[/#-]|\d[.,]|[=*+<>%(\[{] ?|\d,? |\b(?:0x|id\W{0,4}))\Z", re.I)
_CODE_AFTER = re.compile(r"[.-]\d|\.[a-z]{3}\b| \d{4}\b| ?[*/+] ?\d|[)\]]")
_IBAN = re.compile(
    r"(?<![A-Z0-9])[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?", re.A | re.I
)
_TAIWAN_LETTERS = "ABCDEFGHJKLMNPQRSTUVXYWZIO"  # which stand for 10 to 35


def _is_taiwanese_id(number: str) -> bool:
    digits = f"{_TAIWAN_LETTERS.index(number[0]) + 10}{number[1:]}"
    weights = (1, 9, 8, 7, 6, 5, 4, 3, 2, 1, 1)
    return sum(int(digit) * weight for digit, weight in zip(digits, weights, strict=True)) % 10 == 0


def _is_chinese_id(number: str) -> bool:
    # `ric.is_valid` would refuse a person whose county was founded after their birth.
    return ric.calc_check_digit(number) == number[-1].upper()


_BIRTHDAY = r"\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_NATIONAL_IDS: dict[str, tuple[str, Callable[[str], bool]]] = {
    "china": (rf"[1-8]\d{{5}}(?:19|20){_BIRTHDAY}\d{{3}}[\dXx]", _is_chinese_id),
    "taiwan": (r"[A-Z][1289]\d{8}", _is_taiwanese_id),
    "korea": (rf"{_BIRTHDAY}-[1-8]\d{{6}}", rrn.is_valid),
    "brazil": (r"\d{3}\.\d{3}\.\d{3}-\d\d", cpf.is_valid),
    "spain": (r"\d{8}-?[A-Z]", dni.is_valid),
    "usa": (r"\d{3}-\d\d-\d{4}", ssn.is_valid),
}
_NATIONAL_ID = re.compile(
    r"(?<![\w/])(?<!\d[.-])(?:"
    + "|".join(f"(?P<{country}>{pattern})" for country, (pattern, _) in _NATIONAL_IDS.items())
    + r")(?!\w|[.-]\d)",
    re.A,
)


def _zeros(number: str) -> str:
    return re.sub(r"[^ .-]", "0", number)


def _is_card(match: re.Match[str], number: str) -> bool:
    digits = re.sub(r"\D", "", number)
    if not _ISSUED.fullmatch(digits) or not luhn.is_valid(digits):
        return False
    before, after = text_before(match), text_after(match)
    if _CARD_WORD.search(before):
        return True
    if match[1]:  # more groups of four digits would make it a row of a table
        return not re.search(r"\b\d{4}[ -]\Z", before) and not re.match(r"[ -]\d{4}\b", after)
    return not _CODE_BEFORE.search(before) and not _CODE_AFTER.match(after)


def find_cards(text: str, start: int, end: int) -> Iterator[Finding]:
    for match in _CARD.finditer(text, start, end):
        # A fifth group may be the security code.
        for number in (match[0], match[0][:19]):
            if _is_card(match, number):
                yield Finding(match.start(), match.start() + len(number), "card", _zeros(number))
                break


def find_ibans(text: str, start: int, end: int) -> Iterator[Finding]:
    for match in _IBAN.finditer(text, start, end):
        number = match[0]
        # The last groups may be other words, such as `BIC`.
        while number and not iban.is_valid(number, check_country=False):
            number = number.rpartition(" ")[0]
        if number:
            stand_in = number[:2] + _zeros(number[2:])
            yield Finding(match.start(), match.start() + len(number), "iban", stand_in)


def find_national_ids(text: str, start: int, end: int) -> Iterator[Finding]:
    for match in _NATIONAL_ID.finditer(text, start, end):
        _, is_valid = _NATIONAL_IDS[str(match.lastgroup)]
        if is_valid(match[0]):
            yield Finding(*match.span(), "national_id", _zeros(match[0]))
