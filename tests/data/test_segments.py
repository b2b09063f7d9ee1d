"""Preparing a corpus file by file gives what one pass over it gives, and redoes little."""

import gzip
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tokenizers

from pretrainer.core import storage
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess import prepare, sample_parts, validation_split, workers
from pretrainer.data.preprocess import train_tokenizer as learning
from pretrainer.data.preprocess.segments import assemble, encode, plan, select
from pretrainer.data.store import token_shards
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.load_config import load_config

from support import (
    command,
    corpus_for,
    refused,
    stories,
    succeed,
    thorough,
    train_args,
    write_jsonl,
)

GIVEN = "tokenizer.path=tokenizer"


@pytest.fixture(autouse=True)
def _tiny_units(monkeypatch, tokenizer, empty_cache):
    """Make a corpus of some kilobytes need several parts, tasks, blocks and selections."""
    monkeypatch.setattr(plan, "MIN_TASK_BYTES", 2**13)
    monkeypatch.setattr(plan, "MIN_SPLIT_BYTES", 2**14)
    monkeypatch.setattr(encode, "BLOCK_RECORDS", 50)
    monkeypatch.setattr(select, "SELECTION_CHARS", 2**12)
    monkeypatch.setattr(assemble, "MIN_CHARS_TO_SHARE", 1)
    tokenizer.save(Path("tokenizer"))


@pytest.fixture
def encoded(monkeypatch):
    """The texts that have been tokenized."""
    texts, encode_batch = [], Tokenizer.encode_batch
    monkeypatch.setattr(
        Tokenizer, "encode_batch", lambda self, x: texts.extend(x) or encode_batch(self, x)
    )
    return texts


def write_folder(count=6, each=40):
    Path("c").mkdir(exist_ok=True)
    texts = stories(count * each)
    for number in range(count):
        write_jsonl(f"c/{number}.jsonl", [{"text": x} for x in texts[number * each :][:each]])
    return texts


def contents(folder):
    return {name: path.read_bytes() for name, path in storage.list_files(folder).items()}


def stored(*args):
    """Prepare, and return the files of each corpus, with the manifest parsed."""
    data = prepare_data(load_config(None, list(args)))
    corpora = [contents(corpus.main.folder.parent) for corpus in data.train + data.valid]
    return [x | {".seal": None, "manifest.json": json.loads(x["manifest.json"])} for x in corpora]


def in_one_pass(*args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRETRAINER_CACHE", "other-cache")
        patch.setattr(prepare, "is_read_by_file", lambda *_: False)
        return stored(*args)


def reused(*args):
    return succeed("prepare", "data.train=c", GIVEN, *args)["files_reused"]


def test_the_tokens_are_those_of_the_library_across_many_shards(monkeypatch):
    monkeypatch.setattr(token_shards, "SHARD_TOKENS", 2500)
    texts = write_folder()
    Path("valid.txt").write_text("Something else.")
    config = load_config(None, ["data.train=c", "data.valid=valid.txt", GIVEN])
    main = prepare_data(config).train[0].main
    library = tokenizers.Tokenizer.from_file("tokenizer/tokenizer.json")
    expected = [library.encode(text, add_special_tokens=False).ids for text in texts]
    assert [main.texts[n].tolist() for n in range(len(main))] == expected
    assert main.tokens > 2500
    main.verify()


@pytest.mark.parametrize(
    ("objective", "with_valid"),
    [
        *[("lm", False), ("cls", False), ("mt", True), ("dpo", True)],
        *thorough(("lm", True), ("cls", True), ("mt", False), ("dpo", False)),
        *thorough(("bert", False), ("bert", True), ("sft", False), ("sft", True)),
    ],
)
def test_every_layout_is_stored_as_in_one_pass(objective, with_valid):
    source = corpus_for(objective, 200)
    lines = source.read_text().splitlines()
    Path("c").mkdir()
    for number, part in enumerate([lines[:3], lines[3:120], lines[120:], lines[:3]]):
        Path(f"c/{number}{source.suffix}").write_text("\n".join(part) + "\n")
    args = [f"objective={objective}", "data.train=c", "tokenizer.vocab_size=320"]
    if with_valid:
        Path(f"valid{source.suffix}").write_text("\n".join(lines[100:130:3]))
        args.append(f"data.valid=valid{source.suffix}")
    assert stored(*args) == in_one_pass(*args)


@pytest.mark.parametrize("objective", ["lm", "bert"])
def test_documents_that_are_cut_or_lose_lines_are_stored_as_in_one_pass(objective, monkeypatch):
    monkeypatch.setattr(validation_split, "MAX_SHARE", 0.1)
    lines = stories(1300)
    documents = ["\n".join(lines[n : n + 3]) for n in range(0, 300, 3)] + ["\n".join(lines[300:])]
    Path("c").mkdir()
    write_jsonl("c/train.jsonl", [{"text": text} for text in ["", *documents]])
    Path("c/test.txt").write_text("\n".join([lines[4], *lines[30:33], lines[-200]]))
    args = [f"objective={objective}", "data.train=c", "tokenizer.vocab_size=320"]
    (corpus,) = stored(*args)
    assert [corpus] == in_one_pass(*args)
    assert corpus["manifest.json"]["held_out"]["texts"]["bytes"] > 8000
    assert sum(corpus["manifest.json"]["counts"]["skipped"].values()) == 1 + 5


def test_a_book_whose_end_is_held_out_is_not_tokenized_twice(encoded):
    Path("book.md").write_text(book := " ".join(stories(3000)))
    corpora = stored("data.train=book.md", GIVEN)
    assert sum(map(len, encoded)) < 1.4 * len(book)
    assert corpora == in_one_pass("data.train=book.md", GIVEN)


def test_only_new_and_changed_files_are_tokenized(encoded):
    write_folder()
    assert (reused(), reused()) == (0, 6)
    encoded.clear()
    write_jsonl("c/2b.jsonl", [{"text": "A new file."}])
    assert reused() == 6
    write_jsonl("c/4.jsonl", [{"text": "A changed file."}])
    assert reused() == 6
    Path("c/0.jsonl").rename("c/9.jsonl")
    assert reused() == 7
    Path("c/1.jsonl").unlink()
    assert reused() == 6
    write_jsonl("valid.jsonl", [{"text": stories(1)[0]}])
    assert reused("data.valid=valid.jsonl") == 6
    assert encoded == ["A new file.", "A changed file.", stories(1)[0]]
    assert stored("data.train=c", GIVEN) == in_one_pass("data.train=c", GIVEN)


def test_a_corpus_that_holds_out_a_smaller_share_as_it_grows_reuses_its_files(monkeypatch):
    monkeypatch.setattr(validation_split, "HALVE_SHARE_FROM", 2**15)
    write_folder()
    reused()
    write_folder(12)
    assert reused() == 6
    assert stored("data.train=c", GIVEN) == in_one_pass("data.train=c", GIVEN)


def test_a_reused_file_is_reported_under_its_new_name():
    write_folder(2)
    Path("c/old.jsonl").write_text('{"text": "Fine."}\n{oops\n')
    Path("c/stray.txt").write_text("%PDF-1.4")
    reused("data.on_error=skip")
    Path("c/old.jsonl").rename("c/0-new.jsonl")
    result = command("prepare", "data.train=c", GIVEN, "data.on_error=skip", "--json")
    assert json.loads(result.out)["files_reused"] == 4
    assert "broken JSON (first: c/0-new.jsonl, line 2)" in result.err
    assert "not data (first: c/stray.txt is a PDF" in result.err


def test_the_first_error_in_file_order_is_reported_and_earlier_files_are_kept(monkeypatch):
    monkeypatch.setattr(validation_split, "LOOKAHEAD_RECORDS", 5)
    write_folder(6, each=100)
    good = {name: Path(name).read_text() for name in ("c/4.jsonl", "c/5.jsonl")}
    for name, text in good.items():
        Path(name).write_text(text + "{oops\n")
    text_only = "data.special_tokens=text"
    assert "c/4.jsonl, line 101" in refused("prepare", "data.train=c", GIVEN, text_only)
    for name, text in good.items():
        Path(name).write_text(text)
    assert reused(text_only) == 4


@pytest.mark.parametrize("name", ["big.jsonl", "big.jsonl.gz"])
def test_a_large_file_is_split_and_then_reused_whole(name, empty_cache, monkeypatch):
    monkeypatch.setattr(plan, "MIN_SPLIT_BYTES", 2**12)
    content = "".join(json.dumps({"text": x}) + "\n" for x in [*stories(400), ""]).encode()
    Path("c").mkdir()
    Path("c", name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert stored("data.train=c", GIVEN) == in_one_pass("data.train=c", GIVEN)
    assert len(list(empty_cache.glob("segments/*/packs/*"))) > 3
    assert not list(empty_cache.glob("segments/*/scratch/*"))
    monkeypatch.delattr(plan, "split_file")
    Path("c/small.txt").write_text("One more.")
    assert reused() == 1
    assert stored("data.train=c", GIVEN) == in_one_pass("data.train=c", GIVEN)


def test_tokens_are_stored_once(empty_cache, monkeypatch):
    monkeypatch.setattr(encode, "BLOCK_RECORDS", 1000)
    monkeypatch.setattr(plan, "MIN_TASK_BYTES", 2**20)
    write_folder(each=100)
    reused()
    in_blocks, in_corpus = (
        sum(path.stat().st_size for path in empty_cache.glob(pattern))
        for pattern in ("segments/*/blocks/*.tokens", "tokens/*/main/tokens-*")
    )
    assert in_blocks < in_corpus / 10


@pytest.mark.parametrize(
    ("lost", "is_deleted"),
    [
        ("tokens/*/main/tokens-*", True),
        ("segments/*/blocks/*-0.*", False),
        *thorough(("tokens/*/main/tokens-*", False), ("segments/*/blocks/*-0.*", True)),
        *thorough(("segments/*/packs/*", False)),
    ],
)
def test_files_whose_stored_tokens_are_lost_are_tokenized_again(empty_cache, lost, is_deleted):
    write_folder()
    Path("c/big.txt").write_text("\n".join(stories(300, seed=1)))
    reused()
    for path in empty_cache.glob(lost):
        path.write_bytes(path.read_bytes()[::-1])
        if is_deleted:
            path.unlink()
    Path("c/new.txt").write_text("One more.")
    assert reused() == 0
    assert stored("data.train=c", GIVEN) == in_one_pass("data.train=c", GIVEN)


@pytest.mark.parametrize("key", ["data.max_records=50", "data.version=1", "objective=classifier"])
def test_a_corpus_that_is_tokenized_in_one_pass_is_reused_whole(key):
    args = [f"data.train={corpus_for('cls')}", "tokenizer.vocab_size=300", key]
    assert [succeed("prepare", *args)["files_reused"] for _ in range(2)] == [0, 1]


def test_token_ids_are_stored_as_in_one_pass():
    Path("c").mkdir()
    for name in range(2):
        write_jsonl(f"c/{name}.jsonl", [{"input_ids": [5, 6 + name, 9 + n]} for n in range(80)])
    args = ["objective=tokenized", "data.train=c", GIVEN]
    assert stored(*args) == in_one_pass(*args)


def test_the_notice_about_a_trained_tokenizer_says_how_to_keep_it():
    write_folder()
    first = command("prepare", "data.train=c", "tokenizer.vocab_size=300")
    shutil.copytree(re.search("To keep this one, copy (.+) out of", first.err)[1], "kept")
    Path("c/new.txt").write_text("zebra zebra zebra\n" * 100)
    assert succeed("prepare", "data.train=c", "tokenizer.path=kept")["files_reused"] == 6


def test_a_large_corpus_is_sampled_without_its_validation_slice(monkeypatch):
    monkeypatch.setattr(validation_split, "MAX_SHARE", 0.2)
    monkeypatch.setattr(learning, "MAX_BYTES_READ_WHOLE", 0)
    for name, size in {"SLOT_BYTES": 2**9, "DRAWN_BYTES": 2**14, "PART_BYTES": 2**12}.items():
        monkeypatch.setattr(sample_parts, name, size)
    texts = stories(2000)
    corpus_files = locate(Corpus(path=str(write_jsonl("a.jsonl", texts))), "data.train")
    corpus_files.holds_out = True
    sample, size = learning.sample_text([corpus_files])
    numbers = [texts.index(text) for text in sample if text in texts]
    assert 50 < len(numbers) < 300 and {n // 500 for n in numbers} == {0, 1, 2, 3}
    assert 0.5 < size / sum(map(len, texts)) < 1.5
    tokenizer = Tokenizer.read(Path("tokenizer"))
    held_out = prepare.prepare_corpus(corpus_files, Processor(tokenizer)).held_out.texts
    assert not {tokenizer.decode(held_out[n]) for n in range(len(held_out))} & set(sample)


def test_a_run_warns_before_it_leaves_gpus_idle_for_long(monkeypatch):
    import torch

    monkeypatch.setattr(workers, "SLOW_SECONDS", -1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    Path("a.txt").write_text("")  # this ends each run before it has a model
    args = [x for x in train_args("a.txt", "run", GIVEN) if not str(x).startswith("train.device")]
    assert "first run `pretrainer prepare`" in command(*args).err
    assert "Warning" not in command(*args, "train.device=cpu").err


@pytest.mark.integration
def test_the_work_folder_and_the_target_may_be_on_an_object_store(s3, tokenizer, monkeypatch):
    monkeypatch.setattr(plan, "MIN_TASK_BYTES", 2**20)
    monkeypatch.setattr(encode, "BLOCK_RECORDS", 1000)
    root = storage.locate("s3://bucket/corpus")

    def write(name):
        corpus_files = locate(Corpus(path="c"), "data.train")
        corpus_files.holds_out = True
        arguments = corpus_files, Processor(tokenizer), "documents", root / name, root / "work"
        with workers.Workers() as local:
            return prepare.write_tokens(*arguments, local, keep_copy=False)

    write_folder(2)
    write("first")
    write_folder(3)
    written, files = write("second"), contents(root / "second")
    assert written.files_reused == 2
    assert {x: y[0] for x, y in written.checksums.items()} == {x: len(y) for x, y in files.items()}
    files |= {".seal": None, "manifest.json": json.loads(files["manifest.json"])}
    assert [files] == in_one_pass("data.train=c", GIVEN)


# It has no `__main__` guard, on purpose.
SCRIPT = """
import json, sys
import pretrainer
from pretrainer.data.preprocess import workers
from pretrainer.data.preprocess.segments import plan

workers.MIN_POOL_BYTES, plan.MIN_TASK_BYTES, plan.MIN_SPLIT_BYTES = 0, 2**13, 2**14
print(json.dumps(pretrainer.prepare(None, "data.train=c", *sys.argv[1:])))
"""


@pytest.mark.integration
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_two_workers_resume_what_one_was_killed_in(empty_cache):
    write_folder(20, each=100)
    Path("c/big.txt").write_text("\n".join(stories(500, seed=1)))
    Path("script.py").write_text(SCRIPT)
    script = [sys.executable, "script.py", GIVEN]
    with subprocess.Popen([*script, "engine.workers=1"]) as killed:
        while killed.poll() is None and len(list(empty_cache.glob("segments/*/packs/[!.]*"))) < 3:
            time.sleep(0.002)
        killed.kill()
    assert killed.returncode == -signal.SIGKILL
    result = json.loads(subprocess.check_output([*script, "engine.workers=2"]))
    assert 1 <= result["files_reused"] < 21
    with_two = stored("data.train=c", GIVEN)
    shutil.rmtree(empty_cache)
    assert with_two == stored("data.train=c", GIVEN, "engine.workers=1")
    assert with_two == in_one_pass("data.train=c", GIVEN)
