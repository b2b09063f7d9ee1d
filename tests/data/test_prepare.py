"""Tokenizing a corpus into cached shards."""

import json
import os
from pathlib import Path

import pytest

from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess import prepare, tokenize
from pretrainer.data.preprocess import train_tokenizer as learning
from pretrainer.data.preprocess.validation_split import choose_rule
from pretrainer.data.readers.base import Candidate, content_digest
from pretrainer.data.store import token_shards
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.train import train_tokenizer

from support import command, refused, shared, spawn, stories, succeed, thorough


def prepared(path, tokenizer, split=False):
    corpus_files = locate(Corpus(path=path), "data.train")
    corpus_files.holds_out = split
    return prepare.prepare_corpus(corpus_files, Processor(tokenizer))


def texts(dataset, tokenizer):
    return [tokenizer.decode(dataset.texts[n].tolist()) for n in range(len(dataset.texts))]


def test_documents_survive_the_edges_of_shards_and_batches(
    corpus, tokenizer, empty_cache, monkeypatch
):
    monkeypatch.setattr(token_shards, "SHARD_TOKENS", 37)
    monkeypatch.setattr(tokenize, "BATCH_CHARS", 300)
    store = prepared(corpus, tokenizer).main
    assert texts(store, tokenizer) == stories(120)
    assert store.bytes == sum(len(text.encode()) for text in stories(120))
    assert len(list(empty_cache.glob("tokens/*/main/tokens-*"))) == -(-store.tokens // 37)


def test_ids_above_65535_are_stored_whole(tokenizer):
    description = json.loads(tokenizer.files["tokenizer.json"])
    description["model"]["vocab"]["Z"] = 70_000
    wide = Tokenizer(tokenizer.files | {"tokenizer.json": json.dumps(description).encode()})
    Path("a.txt").write_text("Z")
    assert prepared("a.txt", wide).main.texts[0].tolist() == [70_000]


def test_the_held_out_slice_and_the_rest_are_the_whole_corpus(corpus, tokenizer):
    both = prepared(corpus, tokenizer, split=True)
    kept, held = texts(both.main, tokenizer), texts(both.held_out, tokenizer)
    assert held and sorted(kept + held) == sorted(stories(120))


@pytest.mark.parametrize("size", [50, 5_000, 500_000])
def test_about_two_percent_is_held_out_whatever_the_documents(size):
    documents = [Candidate(None, content_digest(str(n)), size) for n in range(2_000_000 // size)]
    rule, _ = choose_rule(iter(documents), lambda: 1.0, divisible=True)
    held = list(map(rule.decide, documents))
    assert 0.01 < sum(held) / 2_000_000 < 0.04 and any(held[len(held) // 2 :])


@pytest.mark.integration
@pytest.mark.parametrize("many", ["16", *thorough("2")])
def test_the_output_does_not_depend_on_the_workers(many):
    Path("a.txt").write_text("\n".join(stories(5)), encoding="utf-8")
    stored = []
    for workers in ("1", many):
        environment = os.environ | {"RAYON_NUM_THREADS": workers, "PRETRAINER_CACHE": workers}
        assert spawn("prepare", "data.train=a.txt", env=environment).wait() == 0
        stored.append([path.read_bytes() for path in sorted(Path(workers).rglob("*.bin"))])
    assert stored[0] and stored[0] == stored[1]


def test_a_failed_worker_leaves_nothing_usable(corpus, tokenizer, empty_cache, monkeypatch):
    def fail(self, texts):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(Tokenizer, "encode_batch", fail)
    assert command("prepare", f"data.train={corpus}").status == 1
    assert [path for path in (empty_cache / "tokens").iterdir() if path.is_dir()] == []


def test_the_cache_follows_content_and_tokenizer(tokenizer, empty_cache, monkeypatch):
    Path("a.txt").write_text("The ferry counts the tide.")
    first = prepared("a.txt", tokenizer).main
    other = train_tokenizer([text[::-1] for text in stories(120)], "bpe", 320)
    assert other.size == tokenizer.size
    assert texts(prepared("a.txt", other).main, other) == ["The ferry counts the tide."]
    Path("moved.txt").write_bytes(Path("a.txt").read_bytes())
    stamp = os.stat("a.txt")
    Path("a.txt").write_text("The heron counts the tide.")
    os.utime("a.txt", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert texts(prepared("a.txt", tokenizer).main, tokenizer) == ["The heron counts the tide."]
    monkeypatch.delattr(Tokenizer, "encode_batch")
    assert prepared("moved.txt", tokenizer).main.fingerprint == first.fingerprint


def test_a_truncated_shard_is_prepared_again(corpus, tokenizer, empty_cache):
    prepared(corpus, tokenizer)
    os.truncate(next(empty_cache.glob("tokens/*/main/tokens-00000.bin")), 10)
    assert texts(prepared(corpus, tokenizer).main, tokenizer) == stories(120)


def test_the_tokenizers_sample_comes_from_all_through_the_corpus(empty_cache, monkeypatch):
    monkeypatch.setattr(learning, "SAMPLE_BYTES", 60_000)
    Path("a.txt").write_text("early words\n" * 20_000 + "belated phrase\n" * 20_000)
    learned = learning.learn_tokenizer([locate(Corpus(path="a.txt"), "")], TokenizerConfig())
    assert len(learned.encode("early")) == len(learned.encode("belated")) == 1


def test_the_summary_counts_what_was_read_and_skipped():
    lines = [json.dumps({"text": text}) for text in [*stories(30), ""]] + ["{oops"]
    Path("a.jsonl").write_text("\n".join(lines))
    assert "a.jsonl, line 32" in refused("prepare", "data.train=a.jsonl")
    result = succeed("prepare", "data.train=a.jsonl", "data.on_error=skip")
    assert (result["records"], result["skipped"]) == (30, 2)
    assert result["train"][0]["skipped_reasons"] == {"empty": 1, "broken JSON": 1}
    size = sum(len(text.encode()) for text in stories(30))
    assert result["train"][0]["bytes_per_token"] == size / result["tokens"]


def test_out_on_the_command_line_gets_a_notice_but_out_in_a_config_file_does_not(corpus):
    result = command("prepare", f"data.train={corpus}", "out=tokens")
    assert result.status == 0 and "in the cache" in result.err and "--save DIR" in result.err
    assert not Path("tokens").exists()
    Path("run.yaml").write_text(f"data.train: {corpus}\nout: run\n")
    result = command("prepare", "run.yaml")
    assert result.status == 0 and "--save" not in result.err
    assert "--save DIR" in command("prepare", "run.yaml", "out=tokens").err


@pytest.mark.integration
def test_real_text_gives_the_same_tokens_however_it_was_saved():
    text = shared("data/zh-tw/valid.txt").read_text(encoding="utf-8")
    text = text.encode("cp950", "ignore").decode("cp950")
    fingerprints = set()
    for encoding, end in [
        *[("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")],
        *[("utf-16", "\r\n"), ("cp950", "\r\n"), ("gb18030", "\n")],
    ]:
        Path("a.txt").write_text(text, encoding=encoding, newline=end)
        fingerprints.add(succeed("prepare", "data.train=a.txt")["train"][0]["fingerprint"])
    assert len(fingerprints) == 1


def test_a_record_range_does_not_apply_to_the_validation_data():
    for name in "ab":
        Path(f"{name}.txt").write_text(f"one {name}\ntwo {name}\nthree {name}\n")
    result = succeed(
        "prepare", "data={train: a.txt, valid: b.txt, skip_records: 1, max_records: 1}"
    )
    assert (result["records"], result["valid"][0]["records"]) == (1, 3)
