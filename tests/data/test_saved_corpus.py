"""`prepare --save` writes a corpus that stands in for its text, and is never read unless whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pretrainer
from pretrainer.core import storage
from pretrainer.data.preprocess import workers
from pretrainer.data.saved import local_files, save
from pretrainer.engine.base import open_engine
from pretrainer.engine.config import EngineConfig
from pretrainer.evaluation.source_names import source_names
from pretrainer.tokenization.train import train_tokenizer
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.load_config import load_config
from pretrainer.training.run_dir.manifest import describe_data

from support import (
    assert_same_run,
    command,
    corpus_for,
    refused,
    stories,
    succeed,
    thorough,
    train,
    write_jsonl,
)

MANIFEST = "pretrainer-corpus.json"


def write(name, texts):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(texts) + "\n", encoding="utf-8")
    return name


def tree(folder):
    files = (x for x in Path(folder).rglob("*") if x.is_file())
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in files}


def loaded(*args):
    return prepare_data(load_config(None, list(args)), quiet=True)


def batches(*args, count=12):
    """Return a run's first examples, its validation examples, and what a resume compares."""
    config = load_config(None, ["data.seq_len=96", "train.batch_size=1", *args])
    data = prepare_data(config, quiet=True)
    sampler = data.batch_sampler(data.with_options(config))
    examples = [
        {key: np.asarray(x).tolist() for key, x in sampler.example(position).items()}
        for position in range(count)
    ]
    validation = [x.fingerprint for x in data.held_out(sampler.objective)]
    return examples, validation, describe_data(data), data.processor.files


def texts_of(dataset, data):
    decode = data.processor.tokenizer.decode
    return [decode(dataset.texts[x].tolist()) for x in range(len(dataset.texts))]


@pytest.fixture
def named(tokenizer):
    tokenizer.save(Path("tok"))
    return "tokenizer.path=tok"


@pytest.fixture
def saved(named):
    succeed("prepare", f"data.train={write('raw/a.txt', stories(200))}", named, "--save", "saved")
    return Path("saved")


@pytest.mark.parametrize(
    "objective",
    ["lm", "bert", "mt", *thorough("cls", "dpo", "mlm", "t5", "bart", "prefixlm", "sft", "bilm")],
)
def test_it_gives_the_batches_of_its_text_without_text_or_cache(objective, empty_cache):
    source, args = corpus_for(objective), [f"objective={objective}", "tokenizer.vocab_size=320"]
    expected = batches(f"data.train={source}", *args)
    pretrainer.prepare(None, f"data.train={source}", *args, save=Path("first"))
    source.unlink()
    shutil.rmtree(empty_cache)
    Path("first").rename("moved [1]")
    assert batches("data.train=moved [1]", *args) == expected


def test_ready_made_examples_can_be_saved(named):
    write_jsonl("x.jsonl", [{"inputs": [9, 9 + x, 11], "labels": [5, 6, 7]} for x in range(60)])
    args = [named, "data.format=examples"]
    succeed("prepare", "data.train=x.jsonl", *args, "--save", "saved")
    assert batches("data.train=saved", *args) == batches("data.train=x.jsonl", *args)
    assert "data.format=examples" in refused("prepare", "data.train=saved")


@pytest.mark.parametrize(
    "sources",
    [
        ["data.train=[{path: a.txt, weight: 3}, {path: split, weight: 1}]"],
        ["data.train=[a.txt, split]", "data.valid=[v.txt, split/valid.txt]"],
    ],
)
def test_a_mixture_keeps_its_weights_and_validation_data(sources, named):
    write("a.txt", stories(150)), write("v.txt", stories(9, 3))
    write("split/train.txt", stories(90, 1)), write("split/valid.txt", stories(9, 2))
    succeed("prepare", *sources, named, "--save", "saved")
    assert batches("data.train=saved", count=40) == batches(*sources, named, count=40)


def test_a_saved_mixture_shares_the_weight_that_it_is_given(named):
    write("a.txt", stories(80)), write("b.txt", stories(80, 1)), write("c.txt", stories(80, 2))
    mixture = "data.train=[{path: a.txt, weight: 3}, {path: b.txt, weight: 1}]"
    succeed("prepare", mixture, named, "--save", "saved")
    data = loaded("data.train=[{path: saved, weight: 8}, {path: c.txt, weight: 5}]")
    assert [x["weight"] for x in describe_data(data)["train"]] == [6, 2, 5]
    assert "Give every entry a weight" in refused("prepare", "data.train=[saved, c.txt]")


def test_a_saved_mixture_keeps_its_names(named):
    write("a.txt", stories(80)), write("b.txt", stories(80, 1))
    succeed("prepare", "data.train=[{path: a.txt, name: web}, b.txt]", named, "--save", "saved")
    for entry, expected in (
        ("saved", ["web", "b.txt"]),
        ("{path: saved, name: old}", ["old/web", "old/b.txt"]),
    ):
        data = loaded(f"data.train=[{entry}]")
        assert source_names([x.corpus_files for x in data.train]) == expected


def test_as_validation_data_it_gives_what_was_held_out(saved, named):
    raw = loaded("data.train=raw", named)
    held_out = texts_of(raw.train[0].held_out, raw)
    data = loaded("data.train=raw", "data.valid=saved")
    assert texts_of(data.valid[0].main, data) == held_out
    assert set(texts_of(data.train[0].main, data)) == set(stories(200)) - set(held_out)
    write("other.txt", stories(20, 5))
    whole = loaded("data.train=other.txt", "data.valid=[{path: saved, split: all}]")
    assert sorted(x for part in whole.valid for x in texts_of(part.main, whole)) == sorted(
        stories(200)
    )


@pytest.mark.parametrize("objective", ["lm", "bert", *thorough("dpo")])
def test_records_that_it_trains_on_are_not_validated_on(objective):
    source, args = corpus_for(objective, 12), [f"objective={objective}", "tokenizer.vocab_size=320"]
    lines = list(dict.fromkeys(source.read_text().splitlines()))
    fresh = [
        line.replace("e", "ee") if objective != "dpo" else line.replace('"}', ' x"}')
        for line in lines[:3]
    ]
    write(f"fresh{source.suffix}", fresh), write(f"own{source.suffix}", fresh[:1])
    write(f"mixed{source.suffix}", [lines[0], fresh[0], lines[1], *fresh[1:]])
    succeed(
        "prepare",
        f"data.train={source}",
        f"data.valid=own{source.suffix}",
        *args,
        "--save",
        "saved",
    )
    data, clean = (
        loaded("data.train=saved", f"data.valid={x}{source.suffix}", *args)
        for x in ("mixed", "fresh")
    )
    left, right = data.valid[0].main, clean.valid[0].main
    assert texts_of(left, data) == texts_of(right, clean)
    assert (left.bytes, left.tokens, list(left.marks)) == (
        right.bytes,
        right.tokens,
        list(right.marks),
    )
    assert "every record" in refused("prepare", "data.train=saved", f"data.valid={source}", *args)


def test_what_it_cannot_serve_is_refused_with_the_fix(saved, tokenizer):
    train_tokenizer(stories(50, 1), "bpe", 300).save(Path("other"))
    spec = json.loads(tokenizer.files["tokenizer.json"]) | {"normalizer": {"type": "Lowercase"}}
    shutil.copytree("tok", "lower")
    Path("lower/tokenizer.json").write_text(json.dumps(spec))
    for override, message in {
        "tokenizer.path=other": "vocabularies differ",
        "tokenizer.path=lower": "split text differently",
        "tokenizer.vocab_size=999": "brings its own tokenizer",
        "objective=bert": "reads sentences",
        "objective=mlm": "again with objective=mlm",
        "data.max_records=5": "chosen when it was saved",
        "--save=again": "already tokens",
    }.items():
        assert message in refused("prepare", "data.train=saved", override)
    tokenizer.with_chat_template("{{ messages }}", ["<|user|>"]).save(Path("chat"))
    assert succeed("prepare", "data.train=saved", "tokenizer.path=chat")["vocab_size"] == 321
    assert succeed("prepare", "data.train=raw", "tokenizer.path=saved")["vocab_size"] == 320


@pytest.mark.integration
def test_every_damaged_file_is_refused_by_name_and_saving_repairs_it(saved, named):
    whole = tree(saved)
    for name, content in whole.items():
        middle = len(content) // 2
        flipped = (
            content[:middle] + bytes(x ^ 1 for x in content[middle:][:1]) + content[middle + 1 :]
        )
        for damaged in {None, content[:-2], flipped} - {content}:
            (saved / name).unlink(missing_ok=True)
            if damaged is not None:
                (saved / name).write_bytes(damaged)
            assert name in refused("prepare", "data.train=saved")
        succeed("prepare", "data.train=raw/a.txt", named, "--save", saved)
        assert tree(saved) == whole


def test_a_large_file_is_hashed_again_only_after_a_change(saved, monkeypatch):
    monkeypatch.setattr(local_files, "ALWAYS_HASHED", 0)
    hashed, digest = [], local_files.file_digest
    monkeypatch.setattr(local_files, "file_digest", lambda x: hashed.append(x) or digest(x))
    succeed("prepare", "data.train=saved")
    assert [x for x in hashed if x.stat().st_size] == []
    shard = next(saved.rglob("main/tokens-*"))
    shard.write_bytes(shard.read_bytes()[::-1])
    assert "is damaged" in refused("prepare", "data.train=saved")


def test_a_foreign_folder_is_left_alone(named):
    write("mine/notes.txt", stories(20))
    before = tree("mine")
    assert "holds other files" in refused("prepare", "data.train=mine", named, "--save", "mine")
    assert "is a file" in refused("prepare", "data.train=mine", named, "--save", "mine/notes.txt")
    assert tree("mine") == before


def test_a_corpus_inside_its_text_folder_is_not_read_as_text(named):
    write("raw/a.txt", stories(50))
    args = ("prepare", "data.train=raw", named, "--save", "raw/tokens")
    assert succeed(*args)["records"] == succeed(*args)["records"] == 50
    Path("raw/a.txt").unlink()
    assert "the saved corpus raw/tokens" in refused("prepare", "data.train=raw")


def test_a_stopped_save_keeps_the_earlier_corpus_and_resumes(named, monkeypatch, empty_cache):
    def save_to(folder, stop_at=None):
        copied = []

        def copy(source, target):
            if Path(source).name == stop_at:
                raise KeyboardInterrupt
            copied.append(Path(source).name)
            return Path(target).write_bytes(Path(source).read_bytes())

        with monkeypatch.context() as patch:
            patch.setattr(save.shutil, "copyfile", copy)
            status = command("prepare", "data.train=raw", named, "--save", folder).status
        assert (status == 0) == (stop_at is None)
        return copied

    write("raw/a.txt", stories(100))
    save_to("saved", stop_at="manifest.json")
    assert "unfinished" in refused("prepare", "data.train=saved")
    assert "tokens-00000.bin" not in save_to("saved")
    write("raw/b.txt", stories(100, 1))
    save_to("saved", stop_at="manifest.json")
    assert succeed("prepare", "data.train=saved")["records"] == 100
    save_to("saved")
    assert save_to("saved") == []
    write("raw/c.txt", stories(9, 2))
    assert (
        succeed("prepare", "data.train=raw", "tokenizer.path=saved", "--save", "saved")[
            "files_reused"
        ]
        == 2
    )
    shutil.rmtree(empty_cache)
    save_to("fresh")
    assert tree("saved") == tree("fresh")


@pytest.mark.integration
def test_a_store_is_asked_for_each_file_once(saved, named, s3, empty_cache, monkeypatch):
    url = "s3://bucket/corpus"
    write("old.txt", stories(30, 7))
    succeed("prepare", "data.train=old.txt", named, "--save", url)
    succeed("prepare", "data.train=raw/a.txt", named, "--save", url)
    assert {x.removeprefix("bucket/corpus/"): s3.cat(x) for x in s3.find(url)} == tree(saved)
    shutil.rmtree(empty_cache)
    shard = next(x for x in s3.find(url) if "main/tokens-" in x)
    content = s3.cat(shard)
    s3.pipe(shard, content[::-1])
    assert f"{shard} is damaged" in refused("prepare", f"data.train={url}")
    s3.pipe(shard, content)
    assert batches(f"data.train={url}") == batches("data.train=saved")
    keys, call = [], type(s3)._call_s3
    monkeypatch.setattr(
        type(s3), "_call_s3", lambda *x, **named: keys.append(named.get("Key")) or call(*x, **named)
    )
    next(empty_cache.glob("corpora/*/files/*/main/index.bin")).unlink()
    succeed("prepare", f"data.train={url}")
    assert {key.rpartition("/")[2] for key in keys if key} == {MANIFEST, "index.bin"}


@pytest.mark.parametrize("folder", ["cluster", "memory://bucket/cluster"])
def test_a_cluster_writes_the_same_bytes_without_the_cache(folder, named, empty_cache, monkeypatch):
    one_worker = EngineConfig(workers=1)
    monkeypatch.setattr(workers, "open_engine", lambda _: open_engine(one_worker))
    folder = folder.replace("bucket", empty_cache.parent.name)
    write("raw/a.txt", stories(200)), write("copy.txt", stories(3))
    args = ("prepare", "data.train=[raw, copy.txt]", named, "--save")
    cluster = "engine.ray=127.0.0.1:1"  # never contacted, since the engine is replaced
    assert succeed(*args, folder, cluster)["files_reused"] == 0
    write("raw/b.txt", stories(50, 1))
    summary = succeed(*args, folder, cluster)
    assert summary["files_reused"] == 2 and not list(empty_cache.glob("tokens/*"))
    assert succeed(*args, "local")["tokens"] == summary["tokens"]
    files = storage.list_files(storage.locate(folder))
    assert {name: file.read_bytes() for name, file in files.items()} == tree("local")


@pytest.mark.integration
def test_it_trains_resumes_evaluates_and_plans(corpus):
    raw = train(corpus, "raw", "train.steps=4")
    succeed("prepare", f"data.train={corpus}", "tokenizer.vocab_size=320", "--save", "saved")
    train("saved", "run", "train.steps=4", "train.stop_at=2")
    Path("saved").rename("moved")
    assert train("moved", "run", "train.steps=4")["valid"] == raw["valid"]
    assert_same_run(Path("run"), Path("raw"))
    scores = succeed("eval", "run", "--data", "moved")
    assert scores["bits_per_byte"] == pytest.approx(raw["valid"]["bits_per_byte"])
    assert succeed("prepare", "data.train=moved", "model.path=run")["vocab_size"] == 320
    plan = succeed("plan", "data.train=moved", "train.epochs=9", "data.seq_len=32", "--gpu", "h100")
    assert plan["vocab_size"] < 400 and plan["steps"]


def test_the_only_copy_of_a_text_is_not_replaced():
    first, second = write("a.txt", stories(40)), write("b.txt", stories(40, seed=1))
    saving = ["tokenizer.vocab_size=300", "--save", "tokens"]
    succeed("prepare", f"data.train={first}", *saving)
    before = tree("tokens")
    Path(first).unlink()
    assert "holds the tokens of a.txt" in refused("prepare", f"data.train={second}", *saving)
    assert tree("tokens") == before
