"""How often `curate` and datatrove decide alike on the same text, under FineWeb-2's rules.

The pages are in github.com/adbar/trafilatura, and `peer_filters.py` says what the peer needs. Every
page and Chinese article belongs to one of two halves. Tune on `develop`, and publish `report`.
"""

import argparse
import json
import random
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from subprocess import run
from typing import Any

from common import DATA, table

LANGUAGES = {"en": "English", "zh": "Chinese", "de": "German"}
MAX_GERMAN_DOCUMENTS = 300  # most pages are German, and the peer is slow
Case = dict[str, Any]  # a text, its kind, and later its language and each side's decisions


def is_in_half(name: str, half: str) -> bool:
    return zlib.crc32(name.encode()) % 2 == (half == "report")


def page_cases(folder: Path, half: str) -> Iterator[Case]:
    """Yield each page's main content, all its visible text, and an excerpt of each."""
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding
    from resiliparse.parse.html import HTMLTree

    for path in sorted(folder.rglob("*.html")):
        if not is_in_half(path.name, half):
            continue
        rng, content = random.Random(path.name), path.read_bytes()
        tree = HTMLTree.parse(bytes_to_str(content, detect_encoding(content)))
        for kind, is_main in (("main content", True), ("visible text", False)):
            text = extract_plain_text(tree, main_content=is_main)
            lines = text.split("\n")
            start = rng.randrange(len(lines))
            yield {"kind": kind, "text": text}
            yield {"kind": "excerpt", "text": "\n".join(lines[start : start + rng.randint(3, 40)])}


def damage(text: str, rng: random.Random) -> str:
    """Spoil a text in one way and to a random degree, so that many results lie near a limit."""
    lines, degree = text.split("\n"), rng.random()
    step = rng.randint(4, 40)
    pieces = [text[start : start + step] for start in range(0, len(text), step)]
    versions = [
        "\n".join(lines + rng.choices(lines, k=round(degree * len(lines) / 2))),
        text + text[: round(degree * len(text) / 2)],
        text + "立即購買，限時優惠。" * round(degree * len(text) / 50),
        "\n".join(pieces),
        "".join(f"{piece} {rng.randrange(9999)} " for piece in pieces),
        "".join(piece + rng.choice(("#", "……", " | ")) for piece in pieces),
        "\n".join(line + "…" if rng.random() < degree else line for line in lines),
        "\n".join(line.rstrip("。") if rng.random() < 2 * degree else line for line in lines),
    ]
    return rng.choice(versions)


def chinese_cases(path: Path, half: str) -> Iterator[Case]:
    """Yield pieces of Chinese articles of 60 to 4,000 characters, as they are and damaged."""
    for article in path.read_text(encoding="utf-8").strip().split("\n\n"):
        if not is_in_half(article, half):
            continue
        rng = random.Random(article)
        for _ in range(2):
            lines, length = article.split("\n"), 60 * (4000 / 60) ** rng.random()
            text = "\n".join(lines[rng.randrange(len(lines)) :])[: round(length)]
            text = text[: text.rfind("。") + 1] or text
            yield {"kind": "article", "text": text, "language": "zh"}
            yield {"kind": "damaged", "text": damage(text, rng), "language": "zh"}


def judge_as_peer(file: Path, configs: Path) -> None:
    """Rewrite a file of cases with datatrove's decisions. Its model gives each page's language."""
    from datatrove.data import Document

    from peer_filters import web_filters

    identify, rules = web_filters(configs)
    for language in LANGUAGES:  # loads the tokenizers
        rules.filter(Document("Warm up.", "", metadata={"language": language}))
    judged, counts = [], Counter()
    for case in json.loads(file.read_text(encoding="utf-8")):
        document, started = Document(case["text"], ""), time.process_time()
        is_confident, found = identify.filter(document), document.metadata["language"]
        language = document.metadata["language"] = case.setdefault("language", found)
        counts[language] += 1
        if language not in LANGUAGES or (language == "de" and counts["de"] > MAX_GERMAN_DOCUMENTS):
            continue
        verdict = rules.filter(document)
        rule = None if verdict is True else verdict[1]
        case["peer"] = {
            "rules": rule,
            "language and rules": rule if is_confident and found == language else "language",
            "seconds": time.process_time() - started,
        }
        judged.append(case)
    file.write_text(json.dumps(judged), encoding="utf-8")


def judge(cases: list[Case], language: str) -> float:
    """Add our decisions to the cases of one language, and return the CPU time of both stages."""
    from pretrainer.curation.document import Document
    from pretrainer.curation.filters.config import RuleKeys
    from pretrainer.curation.filters.web_stages import build_web_stages

    identify, rules = build_web_stages(RuleKeys(languages=(language,)), is_web=True)
    labelled = [Document(case["text"], "", "", language=language) for case in cases]
    rules(labelled)
    documents = [Document(case["text"], "", "") for case in cases]
    started = time.process_time()
    identify(documents)
    rules([document for document in documents if not document.rule])
    seconds = time.process_time() - started
    for case, alone, both in zip(cases, labelled, documents, strict=True):
        case["ours"] = {"rules": alone.rule, "language and rules": both.rule, "detail": both.detail}
    return seconds


def compare(cases: list[Case], stages: str) -> dict[str, object]:
    drops = [(bool(case["ours"][stages]), bool(case["peer"][stages])) for case in cases]
    return {
        "Stages": stages,
        "Documents": len(cases),
        "We drop": sum(ours for ours, _ in drops),
        "datatrove drops": sum(peer for _, peer in drops),
        "Agreement": f"{sum(ours == peer for ours, peer in drops) / len(cases):.1%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", type=Path, help="trafilatura's folder `tests`")
    parser.add_argument("--peer", required=True, help="the Python that has datatrove")
    parser.add_argument("--configs", type=Path, required=True, help="FineWeb-2's folder `configs`")
    parser.add_argument("--chinese", type=Path, default=DATA / "zh-tw" / "train.txt")
    parser.add_argument("--half", choices=("develop", "report"), default="report")
    parser.add_argument("--save", type=Path, help="a JSON file for the texts and the decisions")
    args = parser.parse_args()
    cases = [*page_cases(args.pages, args.half), *chinese_cases(args.chinese, args.half)]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "cases.json")
        file.write_text(json.dumps([x for x in cases if x["text"].strip()]), encoding="utf-8")
        run([args.peer, __file__, "peer", file, args.configs], check=True)
        cases = json.loads(file.read_text(encoding="utf-8"))

    decisions, speeds = [], []
    for language, name in LANGUAGES.items():
        if not (chosen := [case for case in cases if case["language"] == language]):
            continue
        ours, peer = judge(chosen, language), sum(case["peer"]["seconds"] for case in chosen)
        for stages in ("rules", "language and rules"):
            decisions.append({"Language": name} | compare(chosen, stages))
        units = sum(len(case["text"].encode()) for case in chosen) / 5000
        speeds.append(
            {
                "Language": name,
                "Pretrainer": f"{1000 * ours / units:.2f}",
                "datatrove": f"{1000 * peer / units:.1f}",
                "Ratio": f"{peer / ours:.0f}",
            }
        )
    table(f"Keep-or-drop decisions on the half `{args.half}`", decisions)
    table("CPU milliseconds for 5 kB of text, language and rules", speeds)
    if args.save:
        args.save.write_text(json.dumps(cases), encoding="utf-8")


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        judge_as_peer(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        main()
