"""Counts the open files and the store requests of very large jobs."""

import json
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from pretrainer.data.store import checksums
from pretrainer.data.store.token_shards import SHARD_TOKENS
from pretrainer.parallel import watchdog
from pretrainer.parallel.launchers import RankInfo
from pretrainer.parallel.spawn import run_ranks
from pretrainer.training.launch import PRELOAD

from support import stories, succeed, thorough, train_args, with_few_open_files

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and rlimits")


def run_with_1024_files(args):
    """Run a command in another process, with a hard limit of 1,024 open files."""
    done = run_ranks(partial(with_few_open_files, 1024, args), 1, PRELOAD, needs_main=False)
    assert done.status == 0, done.err
    return json.loads(done.out), done.err


def inflate(folder, tokens, documents):
    """Make a prepared corpus hold `tokens`, as zeros in sparse files."""
    manifest = json.loads((folder / "manifest.json").read_text())
    ends = np.arange(documents + 1) * (tokens // documents)
    np.stack([ends, 4 * ends], axis=1).astype("<i8").tofile(folder / "main" / "index.bin")
    for number, start in enumerate(range(0, tokens, SHARD_TOKENS)):
        with (folder / "main" / f"tokens-{number:05}.bin").open("wb") as shard:
            shard.truncate(2 * min(SHARD_TOKENS, tokens - start))
    manifest["main"]["texts"] |= {"documents": documents, "tokens": tokens, "bytes": 4 * tokens}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with patch.object(checksums, "file_digest", lambda path: "never compared"):  # 2.8 TB
        checksums.write_checksums(
            folder / ".seal", [x for x in folder.rglob("[!.]*") if x.is_file()]
        )


@pytest.mark.integration
@linux
@pytest.mark.parametrize(
    ("tokens", "min_shards"), [(300_000_000_000, 1100), *thorough((1_400_000_000_000, 5000))]
)
def test_a_corpus_of_many_shards_trains_with_1024_open_files(
    tokens, min_shards, corpus, empty_cache
):
    args = train_args(corpus, "run", "train.steps=3")
    succeed("prepare", *args[1:])
    (manifest,) = empty_cache.glob("tokens/*/manifest.json")
    inflate(manifest.parent, tokens=tokens, documents=1_000_000)
    assert len(list(manifest.parent.glob("main/tokens-*"))) > min_shards
    result, log = run_with_1024_files(args)
    assert result["finished"] and f"{tokens // 1000:,}," in log


@pytest.mark.integration
@linux
@pytest.mark.thorough
def test_a_mixture_of_300_sources_trains_with_1024_open_files():
    for number in range(300):
        Path(f"{number}.txt").write_text("\n".join(stories(8, seed=number)))
    sources = ", ".join(
        f"{{path: {number}.txt, weight: {1 + number % 3}}}" for number in range(300)
    )
    result, log = run_with_1024_files(train_args(f"[{sources}]", "run", "train.steps=3"))
    assert result["finished"] and "299.txt" in log


class CountingStore:
    def __init__(self, store, load):
        self._store, self._load = store, load

    def __getattr__(self, name):
        def request(keys, *values):
            self._load.update(requests=1, values=len(keys) if isinstance(keys, list) else 1)
            return getattr(self._store, name)(keys, *values)

        return request


@pytest.mark.parametrize("ranks", [8, 64, 512])
def test_the_load_on_the_store_grows_no_faster_than_the_ranks(ranks):
    load, cpu = Counter(), torch.device("cpu")
    store = CountingStore(dist.HashStore(), load)
    watchdogs = [
        watchdog.Watchdog(store, RankInfo(rank, ranks), cpu, 600, print) for rank in range(ranks)
    ]
    load.clear()
    for rank_watchdog in watchdogs:
        rank_watchdog.exchange_beats(1)
    assert load["requests"] == 2 * ranks and load["values"] <= 6 * ranks
    assert load["requests"] / watchdog.beat_seconds(ranks) <= 1024  # a second


@pytest.mark.integration
def test_the_modules_that_the_fork_server_loads_never_touch_cuda():
    """A process that has initialised CUDA cannot fork ranks that use it."""
    script = f"""
import importlib, traceback, torch
calls = []
def spy(name, answer):
    def call(*args, **options):
        caller = traceback.extract_stack()[-2].filename
        if name in ("_lazy_init", "init") or "/pretrainer/" in caller:
            calls.append(f"{{name}} from {{caller}}")
        return answer
    setattr(torch.cuda, name, call)
for name, answer in dict(_lazy_init=None, init=None, is_available=False, device_count=0).items():
    spy(name, answer)
for name in {[name for name in PRELOAD if "transformers" not in name]}:
    importlib.import_module(name)
assert not calls and not torch.cuda.is_initialized(), calls
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
