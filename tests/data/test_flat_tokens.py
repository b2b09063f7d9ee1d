"""Flat token files give their documents exactly, and anything else is refused.

The writers here follow the descriptions of the formats, and share no code with the readers.
"""

import gzip
import io
import pickle
import shutil
import struct
from itertools import accumulate, chain
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from pretrainer.data.discovery import listing
from pretrainer.data.saved.flat import index, scan
from pretrainer.tokenization.train import train_tokenizer
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.load_config import load_config

from support import assert_same_run, command, refused, stories, succeed, train

TOKENIZER = "tokenizer.path=tok"
TEXTS = [*stories(150), "臺灣的 café 🙂"]


@pytest.fixture(autouse=True)
def _saved_tokenizer(_temporary_working_folder, tokenizer):
    tokenizer.save(Path("tok"))
    Path("data").mkdir()


@pytest.fixture
def documents(tokenizer):
    return [tokenizer.encode(text) for text in TEXTS]


@pytest.fixture
def stream(documents, tokenizer):
    return [token for document in documents for token in (*document, tokenizer.end_id)]


def write_megatron(prefix, documents, code=8, sentence=10**6):
    letter = {8: "H", 4: "i"}[code]
    split = [[x[at : at + sentence] for at in range(0, len(x), sentence)] for x in documents]
    sequences = list(chain(*split))
    ids, sizes = list(chain(*sequences)), list(map(len, sequences))
    pointers = list(accumulate((x * struct.calcsize(letter) for x in sizes[:-1]), initial=0))
    firsts = list(accumulate(map(len, split), initial=0))
    Path(f"{prefix}.bin").write_bytes(struct.pack(f"<{len(ids)}{letter}", *ids))
    Path(f"{prefix}.idx").write_bytes(
        b"MMIDIDX\x00\x00"
        + struct.pack("<QBQQ", 1, code, len(sizes), len(firsts))
        + struct.pack(f"<{len(sizes)}i{len(sizes)}q{len(firsts)}q", *sizes, *pointers, *firsts)
    )


def llm_c(ids, magic=20240520, version=1, letter="H"):
    return struct.pack(f"<256i{len(ids)}{letter}", magic, version, len(ids), *[0] * 253, *ids)


def raw(ids, dtype="<u2"):
    return np.array(ids, dtype).tobytes()


def written_by(save, value):
    buffer = io.BytesIO()
    save(buffer, value)
    return buffer.getvalue()


def loaded(path, *args):
    return prepare_data(load_config(None, [f"data.train={path}", TOKENIZER, *args]), quiet=True)


def rows(*datasets):
    return [x.texts[row].tolist() for x in datasets for row in range(len(x))]


def assert_holds(path, documents, *args):
    (corpus,) = loaded(path, *args).train
    assert sorted(rows(corpus.main, corpus.held_out)) == sorted(documents)
    assert 0 < corpus.held_out.tokens < corpus.main.tokens / 4
    assert corpus.summary()["bytes"] == len("".join(TEXTS).encode())


@pytest.mark.parametrize("dtype", ["<u2", "<u4", "<i4", "<i8"])
def test_the_width_of_headerless_ids_is_found(dtype, stream, documents):
    Path("part-0-00000.npy").write_bytes(raw(stream, dtype))
    assert_holds("part-0-00000.npy", documents)


def test_files_with_a_header(stream, documents, tokenizer):
    leading = [tokenizer.end_id, *stream[:-1]]
    width = max(map(len, documents))
    padded = [x + [tokenizer.end_id] * (width - len(x)) for x in documents]
    for name, content in {
        "gpt2.bin": llm_c(leading),
        "llama3.bin": llm_c(leading, 20240801, 7, "I"),
        "real.npy": written_by(np.save, np.array(stream, ">u2")),
        "rows.npy": written_by(np.save, np.array(padded, np.int64)),
    }.items():
        Path(name).write_bytes(content)
        assert_holds(name, documents)


@pytest.mark.parametrize("name", ["data/a", "data/a.bin", "data/a.idx", "data", "data/*.idx"])
def test_megatron_files_by_any_name(name, documents, tokenizer):
    write_megatron("data/a", [[*x, tokenizer.end_id] for x in documents], code=4)
    cache = Path("data/a/cache/GPTDataset_indices")
    cache.mkdir(parents=True)
    np.save(cache / "0f-GPTDataset-train-shuffle_index.npy", np.arange(50))
    (cache / "0f-GPTDataset-train-description.txt").write_text("{}")
    assert_holds(name, documents)


def test_megatron_documents_need_no_separator_and_may_be_split_into_sentences(documents):
    write_megatron("data/a", [[], *documents[:70], []], sentence=7)
    write_megatron("data/b", documents[70:])
    assert_holds("data", documents)


def test_stated_boundaries_hold_across_blocks(documents, monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_TOKENS", 16)
    write_megatron("a", documents, sentence=7)
    assert_holds("a", documents)
    np.save("rows.npy", rows_of_24 := np.arange(5, 245).reshape(-1, 24))
    (corpus,) = loaded("rows.npy").train
    assert sorted(rows(corpus.main, corpus.held_out)) == rows_of_24.tolist()


@pytest.mark.parametrize("block", [16, 2**20])
def test_documents_continue_across_shards_and_blocks(block, stream, documents, monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_TOKENS", block)
    monkeypatch.setattr(index, "BATCH_PIECES", 5)
    monkeypatch.setattr(index, "HALVE_SHARE_FROM", 4096)
    monkeypatch.setattr(index, "MAX_SHARE", 0.2)
    for number, shard in enumerate(np.array_split(stream, 5)):
        Path(f"data/web_train_{number:06}.bin").write_bytes(llm_c(shard.tolist()))
    assert_holds("data", documents)


def test_dolma_lists_and_pickles_beside_the_tokens_are_ignored(stream, documents):
    Path("data/part-0.npy").write_bytes(raw(stream, "<u4"))
    Path("data/part-0.csv.gz").write_bytes(gzip.compress(b"0,9,id,a.json.gz,1\n"))
    Path("data/meta.pkl").write_bytes(b"cos\nmkdir\n(S'executed'\ntR.")
    torch.save({"weight": torch.ones(3)}, "data/pytorch_model.bin")
    assert_holds("data", documents)
    assert not Path("executed").exists()


def test_val_bin_is_validated_on_and_no_copy_of_it_is_trained_on(stream, documents, tokenizer):
    Path("data/train.bin").write_bytes(raw(stream))
    Path("data/val.bin").write_bytes(raw(documents[3]))
    Path("data/test.bin").write_bytes(raw(documents[4]))
    Path("five.txt").write_text(TEXTS[5])
    data = loaded("data")
    assert rows(data.valid[0].main) == [documents[3]] and not data.train[0].held_out.tokens
    assert rows(*data.datasets) == documents[:3] + documents[5:]
    assert rows(*loaded("data/train.bin", "data.valid=five.txt").datasets) == (
        documents[:5] + documents[6:]
    )
    Path("all.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    assert rows(*loaded("all.txt", "data.valid=data").datasets) == documents[:3] + documents[4:]


def test_a_mixture_with_its_text_holds_out_nothing_that_it_trains_on(stream):
    Path("a.bin").write_bytes(raw(stream))
    Path("a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    data = loaded("[a.bin, a.txt]")
    trained = rows(*data.datasets)
    assert not any(x in trained for x in rows(*(corpus.held_out for corpus in data.train)))


def test_a_file_without_separators_holds_out_its_end(tokenizer):
    text = " ".join(stories(150))
    Path("a.bin").write_bytes(raw(ids := tokenizer.encode(text)))
    assert "each file is one document" in command("prepare", "data.train=a.bin", TOKENIZER).err
    (corpus,) = loaded("a.bin").train
    start, end = rows(corpus.main, corpus.held_out)
    assert start + end == ids and corpus.held_out.bytes == len(tokenizer.decode(end).encode())


@pytest.mark.parametrize("kind", ["unigram", "wordpiece"])
def test_bytes_are_those_of_the_decoded_text(kind):
    tokenizer = train_tokenizer(stories(60), kind, 330)
    tokenizer.save(Path("other"))
    documents = [tokenizer.encode(text) for text in stories(40)]
    write_megatron("a", documents)
    expected = sum(len(tokenizer.decode(x).encode()) for x in documents)
    assert (
        succeed("prepare", "data.train=a", "tokenizer.path=other")["train"][0]["bytes"] == expected
    )


def test_a_later_start_scans_only_new_or_changed_files(stream, monkeypatch):
    Path("data/a.bin").write_bytes(raw(stream))
    loaded("data")
    scanned, original = [], scan._scan
    monkeypatch.setattr(scan, "_scan", lambda *x: scanned.append(x[1]) or original(*x))
    loaded("data")
    Path("data/b.bin").write_bytes(raw(stream[::-1]))
    loaded("data")
    assert scanned == ["data/b.bin"]
    Path("data/a.bin").write_bytes(raw([*stream, 999]))
    assert "999" in refused("prepare", "data.train=data", TOKENIZER)


def test_what_is_not_a_whole_token_file_is_refused(stream):
    weights = np.random.default_rng(0).normal(0, 0.02, 4000)
    for content, message in [
        (raw([*stream, 320]), f"token {len(stream):,} has the id 320"),
        (raw([*stream, 2**16 + 5], "<u4"), "the id 65,541"),
        (raw([x + 2**16 for x in stream], "<u4"), "read as uint32"),
        (raw([*stream, -100], "<i4"), "has the id"),
        (raw(stream)[:-1], "truncated"),
        (raw(stream, "<u4")[:-2], "truncated"),
        (llm_c(stream)[:-2], "its header describes"),
        (written_by(np.save, np.array(stream))[:-8], "not a whole NumPy array"),
        (written_by(np.save, weights), "float64"),
        (written_by(np.save, np.array([{}])), "not a whole NumPy array"),
        (written_by(lambda file, x: torch.save(x, file), torch.ones(3)), "weights"),
        (pickle.dumps({"vocab_size": 65}), "pickle"),
        (llm_c(stream, magic=20240326), "weights"),
        (raw(weights, "<f2"), "16-bit floats"),
        (raw(weights > 0, "?"), "mask"),
        (b"", "no tokens"),
    ]:
        Path("x.bin").write_bytes(content)
        error = refused("prepare", "data.train=x.bin", TOKENIZER)
        assert message in error and "x.bin" in error


def test_text_under_a_token_files_name_is_never_read_as_ids(documents, stream):
    text = "\n".join(TEXTS)
    for content in text.encode(), text.encode("utf-16"), gzip.compress(text.encode()):
        Path("corpus.bin").write_bytes(content)
        (corpus,) = loaded("corpus.bin").train
        assert sorted(rows(corpus.main, corpus.held_out)) == sorted(documents)
    (corpus,) = loaded("corpus.bin", "data.version=1").train
    assert sorted(rows(corpus.main, corpus.held_out)) == sorted(documents)
    Path("data/a.bin").write_text("Just one line\n")
    assert "set data.format" in refused("prepare", "data.train=data")
    Path("data/a.bin").write_text(text)
    Path("data/b.bin").write_bytes(raw(stream))
    assert "a.bin holds text" in refused("prepare", "data.train=data", TOKENIZER)


def test_the_summary_shows_what_the_tokenizer_makes_of_the_ids(documents, stream):
    Path("a.bin").write_bytes(raw(stream))
    Path("b.bin").write_bytes(raw(documents[-1]))
    printed = command("prepare", "data.train=a.bin", "data.valid=b.bin", TOKENIZER).err
    training, validation = printed.split("For validation:")
    assert TEXTS[0][:12] in training and TEXTS[-1][:3] in validation


def test_a_folder_of_text_is_listed_once(monkeypatch):
    Path("data/a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    monkeypatch.setattr(listing, "_walk", walk := Mock(wraps=listing._walk))
    succeed("prepare", "data.train=data", TOKENIZER, "--save", "saved")
    assert walk.call_count == 1


def test_the_shards_of_a_saved_corpus_are_not_token_files():
    Path("a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    succeed("prepare", "data.train=a.txt", TOKENIZER, "--save", "saved")
    for path in "saved/pretrainer-shards", "saved/pretrainer-shards/*/main/tokens-*.bin":
        assert "saved corpus" in refused("prepare", f"data.train={path}", TOKENIZER)


def test_a_broken_megatron_pair_is_refused(documents):
    for name, change, message in [
        ("a.bin", lambda x: x[:-2], "a.idx describes"),
        ("a.idx", lambda x: x[:-8], "a.idx is truncated"),
        ("a.idx", lambda x: x[:34] + b"\x01" + x[35:], "a.idx is truncated or damaged"),
        ("a.idx", lambda x: b"TNTIDX\0\0" + x[8:], "--dataset-impl mmap"),
    ]:
        write_megatron("a", documents)
        Path(name).write_bytes(change(Path(name).read_bytes()))
        assert message in refused("prepare", "data.train=a", TOKENIZER)
    Path("a.bin").unlink()
    assert "a.bin is missing" in refused("prepare", "data.train=a.idx", TOKENIZER)


def test_keys_that_cannot_apply_are_refused(stream):
    Path("a.bin").write_bytes(raw(stream, "<u4"))
    assert "tokenizer.path: a.bin holds token ids" in refused("prepare", "data.train=a.bin")
    for override, message in {
        "data.token_dtype=uint16": "holds uint32 ids",
        "objective=bert": "reads sentences",
        "data.max_records=3": "read whole",
    }.items():
        assert message in refused("prepare", "data.train=a.bin", TOKENIZER, override)


def test_a_file_that_was_allocated_and_not_filled_is_refused(stream, tokenizer):
    Path("a.bin").write_bytes(raw(stream + [0] * 5000))
    roles = {f"{role}_token": tokenizer.id_to_token(1) for role in tokenizer.special_ids}
    tokenizer.with_settings(**roles).save(Path("tok"))
    assert "not written to its end" in refused("prepare", "data.train=a.bin", TOKENIZER)


def test_bytes_are_read_as_ids_only_on_request():
    Path("a.bin").write_bytes(bytes(range(20, 220)))
    assert "has the id" in refused("prepare", "data.train=a.bin", TOKENIZER)
    (corpus,) = loaded("a.bin", "data.token_dtype=uint8").train
    assert list(chain(*rows(corpus.main, corpus.held_out))) == list(range(20, 220))


def test_the_characters_of_a_meta_pickle_are_not_taken_for_another_vocabulary():
    Path("data/train.bin").write_bytes(raw(list(range(2, 30)) * 40))
    Path("data/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 30}))
    assert "tokenizer.kind=char" in refused("prepare", "data.train=data", TOKENIZER)


def test_a_folder_with_text_is_still_read_as_text(stream):
    Path("data/train.bin").write_bytes(raw(stream))
    Path("data/input.txt").write_text("\n".join(stories(30)), encoding="utf-8")
    result = command("prepare", "data.train=data", TOKENIZER)
    assert "30 records" in result.err and "name 'data/*.bin'" in result.err


@pytest.mark.integration
def test_files_on_a_store(s3, documents, monkeypatch):
    write_megatron("data/a", documents)
    s3.put("data/", "bucket/data/", recursive=True)
    for name in ("data", "data/a", "data/*.bin"):
        assert_holds(f"s3://bucket/{name}", documents)
    keys, call = [], type(s3)._call_s3
    monkeypatch.setattr(
        type(s3), "_call_s3", lambda *x, **named: keys.append(named.get("Key")) or call(*x, **named)
    )
    loaded("s3://bucket/data")
    assert keys and not {"data/a.bin", "data/a.idx"} & set(keys)


@pytest.mark.integration
def test_training_on_them_is_training_on_their_text(stream, tokenizer):
    valid = stories(10, seed=1)
    Path("data/train.bin").write_bytes(raw(stream))
    write_megatron("data/val", [tokenizer.encode(text) for text in valid])
    Path("text").mkdir()
    Path("text/train.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    Path("text/val.txt").write_text("\n".join(valid), encoding="utf-8")
    args = TOKENIZER, "train.steps=4", "data.isolate_documents=true"
    expected = train("text", "from-text", *args)["valid"]
    train("data", "run", *args, "train.stop_at=2")
    shutil.copytree("data", "copy")
    assert train("copy", "run", *args)["valid"] == expected
    assert_same_run(Path("run"), Path("from-text"))
    scores = succeed("eval", "run", "--data", "copy/val")
    assert scores["bits_per_byte"] == pytest.approx(expected["bits_per_byte"])
