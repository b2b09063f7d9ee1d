"""Writes the made-up texts that the scenarios train on and curate."""

import json
import random
from itertools import accumulate
from pathlib import Path

CORPUS, SECOND_CORPUS = Path("corpus.txt"), Path("second.txt")


class _Language:
    """Random words with Zipf's frequencies."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._words = [
            "".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(3000)
        ]
        self._weights = list(accumulate(1 / rank for rank in range(1, len(self._words) + 1)))

    def text(self, min_words: int, max_words: int) -> str:
        count = self._rng.randint(min_words, max_words)
        return " ".join(self._rng.choices(self._words, cum_weights=self._weights, k=count))


def write_training_corpus(path: Path, rng: random.Random) -> None:
    language = _Language(rng)
    path.write_text("".join(f"{language.text(10, 80)}\n" for _ in range(400)))


def write_dirty_corpus(folder: Path, rng: random.Random) -> None:
    """Write files with duplicates and broken records, just large enough for every phase.

    A file is split if it has over 2 MiB, and duplicates are found in several blocks if there are
    over 32,768 documents. HTML is read in a worker process even under `engine.workers=1`.
    """
    language = _Language(rng)
    texts: list[str] = []
    for _ in range(34_000):
        draw = rng.random()
        if texts and draw < 0.05:
            texts.append(rng.choice(texts))
        elif texts and draw < 0.1:
            texts.append(f"{rng.choice(texts)} {language.text(1, 1)}")
        else:
            texts.append(language.text(6, 14))
    lines = [json.dumps({"text": text, "n": number}) for number, text in enumerate(texts)]
    for index in rng.sample(range(100, len(lines)), 5):
        lines[index] = lines[index][:-5]
    folder.mkdir()
    for number in range(3):
        page = f"<html><title>{number}</title><body><p>{language.text(80, 120)}</p></body></html>"
        (folder / f"a-{number}.html").write_text(page)
    (folder / "large.jsonl").write_text("\n".join(lines[:32_000]) + "\n")
    (folder / "small.jsonl").write_text("\n".join(lines[32_000:]) + "\n")
