"""Telling a file's encoding, or saying that it cannot be told."""

import codecs
import re
from collections.abc import Iterator
from functools import cache

from pretrainer.core.errors import UserError
from pretrainer.data.streams import Bytes

SAMPLE = 2**17
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Each standard lists its everyday characters apart from the rare ones. Text read in the wrong
# encoding scatters over both lists. The ranges are of two-byte codes, punctuation first.
_EVERYDAY = {
    "Big5": ("cp950", [(0xA140, 0xA3BF), (0xA440, 0xC67E)]),
    "GB2312": ("gb2312", [(0xA1A1, 0xA3FE), (0xB0A1, 0xD7F9)]),
    "JIS": ("euc_jp", [(0xA1A1, 0xA5F6), (0xB0A1, 0xCFD3)]),
    "KS": ("euc_kr", [(0xA1A1, 0xA3FE), (0xB0A1, 0xC8FE)]),
}
_CANDIDATES = {
    "cp950": ("Big5",),
    "big5hkscs": ("Big5",),
    "gb18030": ("GB2312", "Big5"),
    "cp932": ("JIS",),
    "euc_jp": ("JIS",),
    "cp949": ("KS",),
}
_WIDE_RUN = re.compile(r"[^\x00-\x7f]{2,}")
ENOUGH_CHARACTERS = 16
EVERYDAY_SHARE = 0.9


@cache
def _everyday(standard: str) -> frozenset[str]:
    codec, ranges = _EVERYDAY[standard]
    codes = (code for first, last in ranges for code in range(first, last + 1))
    decoded = (code.to_bytes(2, "big").decode(codec, "replace") for code in codes)
    return frozenset(char for char in decoded if len(char) == 1) - {"\ufffd"}


def _decode(sample: bytes, encoding: str) -> str:
    return codecs.getincrementaldecoder(encoding)("replace").decode(sample)


def _first_non_ascii(source: Bytes) -> tuple[bytes, int]:
    """Return the bytes from the first one outside ASCII on, and that one's line."""
    sample, line = b"", 1
    for block in source.blocks():
        if not sample:
            found = None if block.isascii() else re.search(rb"[\x80-\xff]", block)
            before = block[: found.start()] if found else block
            line += before.count(b"\n") or before.count(b"\r")
            block = block[len(before) :]
        sample += block
        if len(sample) >= SAMPLE:
            break
    return sample[:SAMPLE], line


def _plausible(sample: bytes) -> Iterator[str]:
    """Yield the East Asian encodings in which the sample is everyday text."""
    for encoding, standards in _CANDIDATES.items():
        text = _decode(sample, encoding)
        wide = sum(not char.isascii() for char in text)
        # Accented Latin letters also pair up into valid codes, but seldom twice in a row.
        chars = "".join(_WIDE_RUN.findall(text))
        if len(chars) >= max(ENOUGH_CHARACTERS, wide / 2) and any(
            sum(char in _everyday(standard) for char in chars) >= EVERYDAY_SHARE * len(chars)
            for standard in standards
        ):
            yield encoding


def _wide_without_mark(head: bytes) -> str | None:
    """Recognise UTF-16 by the zero bytes beside its spaces and line ends."""
    if b"\0" not in head:
        return None
    if 10 * head.count(0) < len(head) and not re.search("[\1-\x08\ufffd]", _decode(head, "utf-8")):
        return None  # UTF-8 with a stray zero, which may stand beside a line end too
    breaks = {}
    for encoding in ("utf-16-le", "utf-16-be"):
        text = _decode(head, encoding)
        if not re.search("[\0-\x08\ufffd]", text):
            breaks[encoding] = len(re.findall("[ \r\n]", text))
    best = max(breaks, key=breaks.__getitem__, default=None)
    return best if best and breaks[best] > 0.9 * sum(breaks.values()) else None


def _undecided(name: str, line: int, sample: bytes, plausible: list[str]) -> UserError:
    from charset_normalizer import from_bytes

    guesses = plausible or [match.encoding for match in from_bytes(sample)][:2]
    high = re.findall(rb"[\x80-\xff]+", sample)
    if not plausible and max(map(len, high)) <= 3:
        guesses = ["cp1252"]  # lone bytes among ASCII: what Windows calls ANSI in the West
    likely = f" It may be {' or '.join(guesses)}." if guesses else ""
    return UserError(
        f"{name}, line {line}: byte 0x{sample[0]:02x} is not UTF-8, and the encoding is ambiguous."
        f"{likely} Set data.encoding to the right one, or save the file as UTF-8."
    )


def detect(source: Bytes, given: str) -> tuple[str, str | None]:
    """Return the file's encoding, and a remark for the user if it had to be inferred."""
    head = source.head(SAMPLE)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, None
    if given.startswith("utf"):
        return {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(given, given), None
    if wide := _wide_without_mark(head):
        return wide, f"read as {wide}"
    sample, line = _first_non_ascii(source)
    text = _decode(sample, "utf-8")
    bad = text.count("\ufffd") - sample.count("\ufffd".encode())
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if given != "auto":
        # One key covers a whole folder, whose other files may be UTF-8. Only in a double-byte
        # encoding can a few characters pass for it by chance.
        single_byte = len(_decode(b"\xb0\xa1", given)) == 2
        if not bad and beyond_ascii >= (1 if single_byte else 8):
            return "utf-8", f"read as UTF-8, which it is, and not as {given}"
        return given, None
    if b"\0" in head or not bad or 2 * bad <= beyond_ascii:
        return "utf-8", None  # perhaps with some damage, which decoding reports with its line
    plausible = list(_plausible(sample))
    if "big5hkscs" in plausible and "cp950" in plausible:
        errors = {name: _decode(sample, name).count("\ufffd") for name in ("cp950", "big5hkscs")}
        plausible.remove("cp950" if errors["big5hkscs"] < errors["cp950"] else "big5hkscs")
    if len(plausible) != 1:
        raise _undecided(source.file.name, line, sample, plausible)
    remark = f"read as {plausible[0]}"
    if plausible == ["cp950"]:
        pairs = zip(_decode(sample, "cp950"), _decode(sample, "big5"), strict=False)
        differing = next((f"{a} or {b}" for a, b in pairs if a != b and b != "\ufffd"), None)
        remark += ", Windows' Big5"
        if differing:
            remark += f"; a few marks are ambiguous ({differing}), and big5 gives the latter"
    return plausible[0], f"{remark}; data.encoding overrides this"
