"""`curate` beside datatrove, on the same pages and cores, and how it scales.

Every figure is of a whole command, start-up included. `--pages` is the `tests` folder of
github.com/adbar/trafilatura, and peer_filters.py describes `--peer` and `--configs`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import pyarrow.parquet as pq

from common import DATA, HERE, table
from crawl import find_pages, passages, recombined, write_crawl, write_texts
from planted import jaccard, plant, shingles

PARTS = ("web", "minhash", "planted", "workers", "size")
WEB = "curate.preset=web"
ONLY_DUPLICATES = "curate.identify_language=false"


def measure(*words: object) -> dict[str, Any]:
    """Run a command. Return its JSON result, its time, and the peak memory of any one process."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = psutil.Popen(list(map(str, words)), stdout=out, stderr=log)
        peak = 0
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.25)
                break
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, *map(_peak_memory, family))
        seconds = time.perf_counter() - started
        out.seek(0)
        log.seek(0)
        if status:
            raise subprocess.SubprocessError(f"{words} failed:\n{log.read()[-3000:]}")
        return json.loads(out.readlines()[-1]) | {"seconds": seconds, "peak_mb": peak / 1e6}


def _peak_memory(process: psutil.Process) -> int:
    if sys.platform != "linux":
        return process.memory_info().rss
    with suppress(OSError, IndexError):  # the process has ended
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
    return 0


class Benchmark:
    """The measurements, which share their inputs in the working folder."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.pages = args, find_pages(args.pages)
        write_crawl(Path("crawl-1"), self.pages, 1)
        write_crawl(Path("crawl"), self.pages, args.copies)
        self.ours("crawl-1")
        self.extracted = pq.read_table("out/kept")["text"].to_pylist()
        write_texts(Path("text"), recombined(self.extracted, args.megabytes))

    def ours(self, source: str, *keys: str, workers: int = 0, out: str = "out") -> dict[str, Any]:
        shutil.rmtree(out, ignore_errors=True)
        keys += (f"data.train={source}", f"engine.workers={workers or self.args.workers}")
        return measure(sys.executable, "-m", "pretrainer", "curate", *keys, f"out={out}", "--json")

    def peer(self, kind: str, source: str) -> dict[str, Any]:
        shutil.rmtree("out", ignore_errors=True)
        options = ["--configs", self.args.configs, "--workers", self.args.workers]
        return measure(self.args.peer, HERE / "peer_curation.py", kind, source, "out", *options)

    def _race(self, title: str, kind: str, source: str, key: str) -> None:
        """Time Pretrainer before and after datatrove, and count the mean of the two."""
        first = self.ours(source, key)
        theirs, ours = self.peer(kind, source), self.ours(source, key)
        ours["seconds"] = (first["seconds"] + ours["seconds"]) / 2
        megabytes = sum(path.stat().st_size for path in Path(source).iterdir()) / 1e6
        rows = [
            {
                "": name,
                "seconds": f"{result['seconds']:.1f}",
                "documents/s": f"{ours['read'] / result['seconds']:.0f}",
                "speed": f"{theirs['seconds'] / result['seconds']:.1f}x",
                "kept": result["kept"],
                "peak MB": f"{result['peak_mb']:.0f}",
            }
            for name, result in {"datatrove": theirs, "Pretrainer": ours}.items()
        ]
        table(f"{title}: {ours['read']:,} documents in {megabytes:.0f} MB", rows)

    def web(self) -> None:
        self._race("From WARC to deduplicated text", "web", "crawl", WEB)

    def minhash(self) -> None:
        self._race("MinHash alone", "minhash", "text", ONLY_DUPLICATES)

    def planted(self) -> None:
        corpora = {
            "web pages": [text for text in self.extracted if 200 < len(text) < 50_000],
            "English": passages(DATA / "english" / "train.txt", 1000)[:3000],
            "Chinese": passages(DATA / "zh-tw" / "train.txt", 300),
        }
        rows = []
        for name, texts in corpora.items():
            copies = plant(texts, 1000, similarities=(0.85,))
            shutil.rmtree("planted", ignore_errors=True)
            write_texts(Path("planted"), [*texts, *(copy.text for copy in copies)], files=1)
            self.ours("planted")
            kept, removed = (pq.read_table(f"out/{x}").to_pylist() for x in ("kept", "removed"))
            originals = {row["duplicate_group"]: row["text"] for row in kept}
            found = sum(int(row["id"]) >= len(texts) for row in removed)
            similarities = [
                jaccard(shingles(row["text"]), shingles(originals[row["duplicate_group"]]))
                for row in removed
            ]
            rows.append(
                {
                    "": name,
                    "documents": len(texts),
                    "planted": len(copies),
                    "median similarity": f"{median(copy.similarity for copy in copies):.3f}",
                    "removed": f"{found / len(copies):.1%}",
                    "others removed": len(removed) - found,
                    "lowest similarity of any removed": f"{min(similarities):.2f}",
                }
            )
        table("Planted near-duplicates", rows)

    def _large_inputs(self) -> None:
        if not Path("crawl-10").exists():
            write_crawl(Path("crawl-10"), self.pages, 10)
            write_texts(Path("text-10"), recombined(self.extracted, 10 * self.args.megabytes))

    def _two_jobs(self, source: str, *keys: str) -> float:
        """Return the time of two separate jobs at once, each with one worker."""
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(self.ours, source, *keys, workers=1, out=out) for out in "ab"]
        return max(job.result()["seconds"] for job in jobs)

    def workers(self) -> None:
        """Compare two workers with one, and with what the machine gives two unrelated jobs."""
        self._large_inputs()
        rows = []
        for source, keys in (("crawl-10", [WEB]), ("text-10", [])):
            first, one, second = (self.ours(source, *keys, workers=n)["seconds"] for n in (2, 1, 2))
            two = (first + second) / 2
            times = {"1 worker, s": f"{one:.1f}", "2 workers, s": f"{two:.1f}"}
            ceiling = 2 * one / self._two_jobs(source, *keys)
            rows.append(
                {"": source, **times, "speed-up": f"{one / two:.2f}", "two jobs": f"{ceiling:.2f}"}
            )
        table("Two workers", rows)

    def size(self) -> None:
        self._large_inputs()
        rows = []
        for small, large, keys in (("crawl-1", "crawl-10", [WEB]), ("text", "text-10", [])):
            results = self.ours(small, *keys), self.ours(large, *keys)
            rows.append(
                {
                    "": large,
                    "documents": " and ".join(f"{x['read']:,}" for x in results),
                    "seconds": " and ".join(f"{x['seconds']:.1f}" for x in results),
                    "ratio": f"{results[1]['seconds'] / results[0]['seconds']:.1f}",
                    "peak MB": " and ".join(f"{x['peak_mb']:.0f}" for x in results),
                }
            )
        table("Ten times the corpus", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    for name in ("--pages", "--peer", "--configs"):
        parser.add_argument(name, type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--copies", type=int, default=4, help="of each page, in the race")
    parser.add_argument("--megabytes", type=int, default=50, help="of text, in the race")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["PRETRAINER_CACHE"] = f"{scratch}/cache"
        benchmark = Benchmark(args)
        for part in args.parts or PARTS:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
