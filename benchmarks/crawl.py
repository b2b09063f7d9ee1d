"""Writes the inputs of curation.py: WARC files of real pages, and JSON Lines of real sentences."""

import gzip
import json
import random
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

FILES = 8  # datatrove gives whole files to its workers


def find_pages(tests: Path) -> list[Path]:
    """Return the pages in the `tests` folder of github.com/adbar/trafilatura."""
    return sorted([*tests.glob("eval/*.htm*"), *tests.glob("cache/*.htm*")])


def _warc_record(number: int, page: Path) -> bytes:
    body = page.read_bytes()
    http = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: %d\r\n\r\n" % len(body)
    headers = [
        "WARC/1.0",
        "WARC-Type: response",
        f"WARC-Record-ID: <urn:uuid:{uuid.UUID(int=number)}>",
        "WARC-Date: 2024-01-01T00:00:00Z",
        f"WARC-Target-URI: https://example.org/{number}",
        "WARC-Identified-Payload-Type: text/html",
        "Content-Type: application/http; msgtype=response",
        f"Content-Length: {len(http) + len(body)}",
    ]
    record = "\r\n".join(headers).encode() + b"\r\n\r\n" + http + body + b"\r\n\r\n"
    return gzip.compress(record, 4, mtime=0)


def write_crawl(folder: Path, pages: Sequence[Path], copies: int) -> None:
    """Write each page `copies` times, with a gzip member for each record, as Common Crawl does."""
    records = [_warc_record(number, page) for number, page in enumerate(pages)] * copies
    random.Random(0).shuffle(records)
    folder.mkdir()
    for index in range(FILES):
        (folder / f"{index}.warc.gz").write_bytes(b"".join(records[index::FILES]))


def write_texts(folder: Path, texts: Iterable[str], files: int = FILES) -> None:
    """Write texts to JSON Lines files in turn. The id of each is its position."""
    folder.mkdir()
    handles = [(folder / f"{index}.jsonl").open("w", encoding="utf-8") for index in range(files)]
    for number, text in enumerate(texts):
        record = json.dumps({"text": text, "id": str(number)}, ensure_ascii=False)
        handles[number % files].write(record + "\n")
    for handle in handles:
        handle.close()


def recombined(texts: Sequence[str], megabytes: float) -> Iterator[str]:
    """Yield new documents made of the sentences of `texts`. A fifth repeat an earlier one."""
    sentences = [x for text in texts for x in re.split(r"(?<=[.!?]) ", text) if len(x) < 500]
    rng, size = random.Random(0), 0
    seeds: list[float] = []
    while size < megabytes * 1e6:
        is_copy = bool(seeds) and rng.random() < 0.2
        seeds.append(rng.choice(seeds) if is_copy else rng.random())
        own = random.Random(seeds[-1])
        text = " ".join(own.choices(sentences, k=own.randint(5, 50)))
        if is_copy and rng.random() < 0.5:
            text += f" Copy {len(seeds)}."
        size += len(text.encode())
        yield text


def passages(path: Path, min_chars: int) -> list[str]:
    """Cut a text file into documents of whole lines, each of at least `min_chars` characters."""
    documents = [""]
    for line in path.read_text(encoding="utf-8").splitlines(keepends=True):
        if len(documents[-1]) >= min_chars:
            documents.append("")
        documents[-1] += line.lstrip("\n")
    return [document.strip() for document in documents]
