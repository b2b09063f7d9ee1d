"""The encoding of a text file: UTF-8, or else what `charset_normalizer` finds."""

import codecs

from pretrainer.core.errors import NotData
from pretrainer.data.io.decompress import Bytes

SAMPLE = 2**14
_WITH_MARK = ["utf_16", "utf_32"]
# Given more code pages of one byte to choose from, the library misreads Western European text.
_CANDIDATES = [
    *("utf_8", *_WITH_MARK, "utf_16_le", "utf_16_be"),
    *("cp1252", "cp950", "gb18030", "cp932", "euc_jp", "cp949"),
]


def _sample(source: Bytes) -> bytes:
    """Return the file's first lines that are not ASCII or, if it has none, its start."""
    start = sample = b""
    for block in source.blocks():
        start = start or block[:SAMPLE]
        if 8 * start.count(0) > len(start) or start.startswith(
            (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        ):
            return start  # in UTF-16, a line does not end at a byte
        if not block.isascii():
            sample += b"".join(x for x in block.splitlines(keepends=True) if not x.isascii())
        if len(sample) >= SAMPLE:
            # No character of several bytes ends in a space or a line end.
            ends = (end for end in range(SAMPLE, 0, -1) if sample[end - 1] < ord("0"))
            return sample[: next(ends, SAMPLE)]
    return sample or start


def _is_utf8(sample: bytes) -> bool:
    """Allow for damage, which decoding reports with its line. UTF-16 is full of zero bytes."""
    text = codecs.getincrementaldecoder("utf-8")("ignore").decode(sample)
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    invalid = len(sample) - len(text.encode())
    return invalid <= beyond_ascii and 4 * sample.count(0) <= len(sample)


def _rival_code_pages(sample: bytes) -> list[str]:
    """Return the code page that reads a sample clearly better than Windows-1252 does, if any.

    charset_normalizer takes Czech, Croatian, Hungarian or Turkish for Windows-1252 whichever
    candidates it is given. chardet has a model of each language.
    """
    import chardet

    sample, era = sample[: SAMPLE // 8], chardet.EncodingEra.MODERN_WEB
    scores = [
        (codecs.lookup(found["encoding"]).name, found["confidence"])
        for found in chardet.detect_all(sample, ignore_threshold=True, encoding_era=era)
        if found["encoding"]
    ]
    western = max((score for name, score in scores if name == "cp1252"), default=0.0)
    rivals = [name for name, score in scores[:1] if 0.9 * score > max(western, 0.05)]
    as_western = sample.decode("cp1252", "replace")
    return [name for name in rivals if sample.decode(name, "replace") != as_western]


def encoding_of(source: Bytes, given: str) -> str:
    """Return the name of a codec. `given` is `data.encoding`, which may cover a mixed folder."""
    from charset_normalizer import from_bytes

    # The library is not asked about UTF-8: it takes about 1 in 500 such files for something else.
    if _is_utf8(sample := _sample(source)) and (given == "auto" or not sample.isascii()):
        return "utf-8"
    candidates = _CANDIDATES if given == "auto" else _WITH_MARK
    # Judged in the usual few chunks, the apostrophes of Windows-1252 can pass for Japanese.
    found = from_bytes(sample, 1, len(sample), cp_isolation=candidates, preemptive_behaviour=False)
    best = [
        x.encoding for x in found if (x.chaos, x.coherence) == (found[0].chaos, found[0].coherence)
    ]
    if best == ["cp1252"]:
        best = [*_rival_code_pages(sample), *best]
    if len(best) == 1:
        return codecs.lookup(best[0]).name
    if given == "auto":
        among = f" among {', '.join(best)}" if best else ""
        raise NotData(
            f"{source.file.name} is not UTF-8, and its encoding is ambiguous{among}. If it is "
            "text, set data.encoding to its encoding, or save it as UTF-8."
        )
    return {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(given, given)
