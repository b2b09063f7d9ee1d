"""Detects the encoding of a text file. UTF-8 is tried first, and then `charset_normalizer`."""

import codecs

from pretrainer.core.errors import NotData
from pretrainer.data.io.decompress import ByteSource

SAMPLE_BYTES = 2**14
_WITH_BOM = ["utf_16", "utf_32"]
# With more single-byte code pages to choose from, the library misreads Western European text.
_CANDIDATES = [
    *("utf_8", *_WITH_BOM, "utf_16_le", "utf_16_be"),
    *("cp1252", "cp950", "gb18030", "cp932", "euc_jp", "cp949"),
]


def _sample(source: ByteSource) -> bytes:
    """Return the file's first non-ASCII lines, or the start of the file if it has none."""
    start = sample = b""
    for block in source.intact_blocks():
        start = start or block[:SAMPLE_BYTES]
        has_bom = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if has_bom or 8 * start.count(0) > len(start):
            return start  # UTF-16 cannot be split into lines byte by byte
        if not block.isascii():
            sample += b"".join(
                line for line in block.splitlines(keepends=True) if not line.isascii()
            )
        if len(sample) >= SAMPLE_BYTES:
            # Cut after a space or a line end, which is never part of a multi-byte character.
            ends = (end for end in range(SAMPLE_BYTES, 0, -1) if sample[end - 1] < ord("0"))
            return sample[: next(ends, SAMPLE_BYTES)]
    return sample or start


def is_utf8(sample: bytes) -> bool:
    """Return whether a sample is mostly valid UTF-8.

    A few invalid bytes are allowed, since decoding reports them later with their line number. Many
    zero bytes indicate UTF-16.
    """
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

    sample = sample[: SAMPLE_BYTES // 8]
    era = chardet.EncodingEra.MODERN_WEB
    scores = [
        (codecs.lookup(guess["encoding"]).name, guess["confidence"])
        for guess in chardet.detect_all(sample, ignore_threshold=True, encoding_era=era)
        if guess["encoding"]
    ]
    western = max((score for name, score in scores if name == "cp1252"), default=0.0)
    rivals = [name for name, score in scores[:1] if 0.9 * score > max(western, 0.05)]
    as_western = sample.decode("cp1252", "replace")
    return [name for name in rivals if sample.decode(name, "replace") != as_western]


def detect_encoding(source: ByteSource, given: str) -> str:
    """Return the name of the codec for a file.

    `given` is `data.encoding`. It may apply to a folder of mixed encodings, so a file that is
    clearly UTF-8, or that has a byte order mark, overrides it.
    """
    from charset_normalizer import from_bytes

    sample = _sample(source)
    # The library is not asked about UTF-8: it misreads about 1 in 500 such files.
    if is_utf8(sample) and (given == "auto" or not sample.isascii()):
        return "utf-8"
    candidates = _CANDIDATES if given == "auto" else _WITH_BOM
    # Test the sample as one chunk. In small chunks, Windows-1252 apostrophes can look Japanese.
    guesses = from_bytes(
        sample, 1, len(sample), cp_isolation=candidates, preemptive_behaviour=False
    )
    scores = [(guess.chaos, guess.coherence) for guess in guesses]
    best = [x.encoding for x, score in zip(guesses, scores, strict=True) if score == scores[0]]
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
