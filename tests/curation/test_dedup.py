"""Deduplication, against Jaccard similarities that are computed with plain sets."""

import random
import runpy
import shutil
import tempfile
import tracemalloc
import unicodedata
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pretrainer
from pretrainer.core import storage
from pretrainer.core.files import DamagedFile
from pretrainer.curation.dedup import blocks, matching, minhash
from pretrainer.curation.dedup.config import DedupKeys
from pretrainer.curation.dedup.find import SignatureWriter, find_duplicates
from pretrainer.engine.base import open_engine
from pretrainer.engine.config import EngineConfig

from support import shared

planted = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/planted.py"))
)


def sign(texts, folder, keys, shards=1):
    cuts = [len(texts) * index // shards for index in range(shards + 1)]
    paths = [folder / f"{index}.signatures" for index in range(shards)]
    for path, start, stop in zip(paths, cuts, cuts[1:], strict=False):
        writer = SignatureWriter(keys, path)
        writer.add(texts[start:stop])
        writer.commit()
    return paths, np.diff(cuts).tolist()


def find(texts, folder=None, shards=1, workers=1, **settings):
    folder = folder or Path(tempfile.mkdtemp(dir="."))
    keys = DedupKeys(**settings)
    with open_engine(EngineConfig(workers=workers)) as engine:
        return find_duplicates(*sign(texts, folder, keys, shards), keys, folder / "work", engine)


def entries(texts, **settings):
    return find(texts, **settings).between(0, len(texts)).tolist()


def removed(texts, **settings):
    """Return the original of each removed document."""
    found = entries(texts, **settings)
    return {document: original for document, original, *_ in found if document != original}


def similarity(first, second):
    return planted.jaccard(planted.shingles(first), planted.shingles(second))


def words(count, rng):
    return [f"w{rng.getrandbits(24):x}" for _ in range(count)]


def paragraphs(name, lengths, count):
    lines = shared(f"data/{name}/train.txt").read_text(encoding="utf-8").splitlines()
    return list(dict.fromkeys(line for line in lines if len(line) in lengths))[:count]


def programs():
    files = sorted(Path(pretrainer.__file__).parent.rglob("*.py"))
    texts = [file.read_text(encoding="utf-8") for file in files]
    return [text for text in texts if 1000 < len(text) < 6000][:100]


@pytest.fixture
def mixed():
    """Groups of exact and near duplicates, in random order."""
    rng = random.Random(0)
    texts = [" ".join(words(60, rng)) for _ in range(60)]
    texts += [copy.text for copy in planted.plant(texts, 40, (0.7, 0.8, 0.9))] + ["", "Hello"]
    return rng.choices(texts, k=300)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "MIN_BLOCK_SIZE", 70)
    monkeypatch.setattr(matching, "_MAX_UNMERGED_PAIRS", 100)


CORPORA = {
    "English": lambda: paragraphs("english", range(1000, 3000), 400),
    "short English": lambda: paragraphs("english", range(80, 300), 400),
    "Chinese": lambda: paragraphs("zh-tw", range(300, 1000), 400),
    "short Chinese": lambda: paragraphs("zh-tw", range(30, 100), 400),
    "code": programs,
}


@pytest.mark.parametrize("corpus", CORPORA)
def test_planted_copies_are_removed_and_unlike_documents_stay(corpus):
    texts = CORPORA[corpus]()
    close = planted.plant(texts, len(texts) // 2, [0.85])
    distant = planted.plant(texts, len(texts) // 10, [0.45], seed=1)
    everything = texts + [copy.text for copy in close + distant]
    originals = removed(everything)
    found = sum(len(texts) + index in originals for index in range(len(close)))
    assert found >= 0.98 * len(close) >= 0.45 * len(texts)
    for document, original in originals.items():
        assert original < document and original not in originals
        assert similarity(everything[document], everything[original]) > 0.55


@pytest.mark.parametrize("length", [20, 100, 3000])
def test_sketches_and_bands_estimate_the_jaccard_similarity(length):
    rng = random.Random(length)
    firsts = [words(length, rng) for _ in range(100)]
    kept = length * 9 // 10
    seconds = [first[:kept] + words(length - kept, rng) for first in firsts]
    first, second = (minhash.sketch([" ".join(x) for x in side]) for side in (firsts, seconds))
    exact = (kept - 4) / (2 * length - kept - 4)
    errors = minhash.similarity(first, second) - (kept - 4) / (2 * length - kept - 3)
    assert abs(errors.mean()) < 0.01 and errors.std() < 0.03
    shares_band = minhash.band_keys(first, 0.75) == minhash.band_keys(second, 0.75)
    assert shares_band.mean() == pytest.approx(exact ** minhash.band_size(0.75), abs=0.04)


@pytest.mark.parametrize(("threshold", "expected"), [(0.5, {1, 2, 3}), (0.75, {2, 3}), (0.95, {3})])
def test_the_threshold_decides(threshold, expected):
    rng = random.Random(0)
    text = " ".join(words(1000, rng))
    copies = [planted.near_copy(text, target, "footer", rng)[0] for target in (0.62, 0.87, 0.99)]
    is_removed = [removed([text, copy], duplicate_similarity=threshold) for copy in copies]
    assert {index for index, result in enumerate(is_removed, 1) if result} == expected


@pytest.mark.parametrize(
    "letters",
    [
        "あいうえおかきくけこアイウエオ日本語学校",
        "กขคงจฉชซญดตถทนบปผพมยรลวสหอ",
        "資料模型訓練abc 12",
    ],
)
def test_text_without_spaces_needs_no_setting(letters):
    rng = random.Random(0)
    first, second = ("".join(rng.choices(letters, k=400)) for _ in range(2))
    edited = "".join("の" if index % 100 == 50 else x for index, x in enumerate(first))
    assert removed([first, second, edited]) == {2: 0}


def table(rng, values, rows, columns=8, weights=None):
    return "\n".join(",".join(rng.choices(values, weights, k=columns)) for _ in range(rows))


INTRODUCTION = "The following data was collected by our laboratory and may be used freely. "
LOOKALIKES = {
    "numbers": lambda rng: table(rng, [str(x) for x in range(1000)], 20),
    "bits": lambda rng: table(rng, "01", 300),
    "few bits": lambda rng: table(rng, "01", 10),
    "sparse bits": lambda rng: table(rng, "01", 500, weights=[99, 1]),
    "categories": lambda rng: table(rng, ["yes", "no", "maybe"], 300),
    "log": lambda rng: "\n".join(
        f"10:{rng.randrange(60)}:{rng.randrange(60)} INFO served a page in {rng.randrange(99)} ms"
        for _ in range(30)
    ),
    "operators": lambda rng: "\n".join(
        f"x{x} = a{x} {rng.choice('+-*/<>')} b{x}" for x in range(40)
    ),
    "Morse": lambda rng: table(rng, [".", "-", ".-", "-.", "..", "--"], 20).replace(",", " "),
    "maze": lambda rng: table(rng, "#.", 30, 30).replace(",", ""),
    "DNA": lambda rng: "".join(rng.choices("ACGT", k=3000)),
}


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_documents_that_only_look_alike_stay(kind):
    rng = random.Random(0)
    texts = [INTRODUCTION + LOOKALIKES[kind](rng) for _ in range(30)]
    assert removed([*texts, texts[7].upper()]) == {30: 7}


def test_short_documents_are_removed_only_if_equal():
    texts = [f"{a} {sign} {b} = ?" for a in range(9) for b in range(9) for sign in "+-"]
    texts += [f"What is the sum of the two numbers 12 and {x}" for x in range(9)]
    texts += [
        "Hello",
        "hello",
        "Hello!",
        "你好",
        "",
        "*" * 99,
        "*" * 100,
        "🙂",
        "🙃",
        "\ud800",
        "\0",
    ]
    assert removed(texts + texts) == {len(texts) + index: index for index in range(len(texts))}


@pytest.mark.parametrize("lines", [2, 20_000])
def test_exact_ignores_line_ends_outer_space_and_normal_form(lines):
    text = "\n".join(f"Café 한글 {index}" for index in range(lines))
    same = [text.replace("\n", "\r\n"), text.replace("\n", "\r"), f"\n\u3000{text} \r\n"]
    same.append(unicodedata.normalize("NFD", text))
    different = [text.replace("\n", "\n "), text.replace("é", "e"), text.lower(), text + "."]
    assert entries([text, *same, *different], deduplicate="exact") == [
        (0, 0, False, 5),
        *((index, 0, True, 0) for index in range(1, 5)),
    ]


def test_near_ignores_case_spacing_width_and_punctuation():
    text = 'She said, "It\'s 25 miles to the next town." Then we walked on (slowly) until dark.'
    copies = [
        text.upper(),
        text.replace(" ", " \n\u00a0"),
        "She said “It’s ２５ miles to the next town” then we walked on （slowly） until dark!",
    ]
    assert entries([text, *copies])[1:] == [(index, 0, False, 0) for index in (1, 2, 3)]


def test_a_chain_of_edits_does_not_link_unlike_documents():
    stream = words(1200, random.Random(0))
    versions = [" ".join(stream[start : start + 400]) for start in range(0, 800, 10)]
    originals = removed(versions)
    assert len(originals) > 0.8 * len(versions)
    for document, original in originals.items():
        assert original not in originals
        assert similarity(versions[document], versions[original]) > 0.65


def test_pages_of_one_template_stay_and_are_not_all_compared(tmp_path):
    rng = random.Random(0)
    template = words(140, rng)
    pages = [" ".join(template + words(60, rng)) for _ in range(2000)]
    copies = planted.plant(pages, 50, [0.87])
    found = removed(pages + [copy.text for copy in copies], folder=tmp_path)
    assert found == {len(pages) + index: copy.original for index, copy in enumerate(copies)}
    [pairs] = tmp_path.glob("work/*/pair_candidates/*")
    assert pairs.stat().st_size < 8 * 10 * len(pages)


@pytest.mark.parametrize("mode", ["exact", "near"])
def test_groups_equal_those_of_comparing_all_pairs(mode, small_blocks):
    rng = random.Random(0)
    bases = [words(50, rng) for _ in range(60)]
    texts = [" ".join([*rng.choice(bases), rng.choice("abc")]) for _ in range(250)]
    texts += ["many copies"] * 100
    rng.shuffle(texts)
    group = {text: text if mode == "exact" else text[:-1] for text in texts}
    groups = [group[text] for text in texts]
    sizes = Counter(groups)
    expected = []
    for index, name in enumerate(groups):
        first = groups.index(name)
        if first < index:
            expected.append((index, first, texts[index] == texts[first], 0))
        elif sizes[name] > 1:
            expected.append((index, index, False, sizes[name]))
    duplicates = find(texts, shards=3, deduplicate=mode)
    for start, stop in [(0, 350), (69, 71), (70, 140), (70, 70), (340, 999)]:
        inside = [entry for entry in expected if start <= entry[0] < stop]
        assert duplicates.between(start, stop).tolist() == inside


def test_nothing_is_found_in_no_documents_or_when_turned_off():
    assert entries([]) == entries(["a"]) == entries(["a", "a"], deduplicate="none") == []
    assert removed(["a", "a"], shards=5) == {1: 0}


def test_a_signature_does_not_depend_on_its_neighbours(mixed):
    texts = [
        *mixed[:20],
        "\u0301 starts with a mark, and has five words,",
        ".",
        "漢字" * 50_000,
        "",
    ]
    alone = np.concatenate([minhash.sketch([text]) for text in texts])
    assert (minhash.sketch(texts) == alone).all()


def test_the_result_does_not_depend_on_blocks_or_shards(mixed, monkeypatch):
    expected = entries(mixed)
    for size, shards in [(33, 1), (100, 7), (299, 2)]:
        monkeypatch.setattr(blocks, "MIN_BLOCK_SIZE", size)
        assert entries(mixed, shards=shards) == expected


def test_an_interrupted_run_redoes_only_the_missing_files(mixed, small_blocks, tmp_path):
    expected = entries(mixed, folder=tmp_path)
    contents = {file: file.read_bytes() for file in sorted(tmp_path.glob("work/*/*/*"))}
    for file in list(contents)[1::2]:
        file.unlink()
    inodes = {file: file.stat().st_ino for file in list(contents)[::2]}
    assert entries(mixed, folder=tmp_path) == expected
    assert {file: file.read_bytes() for file in contents} == contents
    assert {file: file.stat().st_ino for file in inodes} == inodes


@pytest.mark.parametrize("pattern", ["*.signatures", "work/*/verify_pairs/*"])
def test_a_truncated_file_is_named(pattern, mixed, tmp_path):
    keys = DedupKeys()
    with open_engine(EngineConfig(workers=1)) as engine:
        arguments = (*sign(mixed, tmp_path, keys), keys, tmp_path / "work", engine)
        find_duplicates(*arguments)
        [file] = tmp_path.glob(pattern)
        file.write_bytes(file.read_bytes()[:-8])
        shutil.rmtree(next(tmp_path.glob("work/*/partition_keys")))
        with pytest.raises(DamagedFile, match=file.name):
            find_duplicates(*arguments)


@pytest.mark.integration
def test_workers_and_an_object_store_give_the_same_result(mixed, s3, monkeypatch):
    expected = entries(mixed)
    monkeypatch.setattr(blocks, "MIN_BLOCK_SIZE", 150)
    assert entries(mixed, shards=3, workers=2) == expected
    assert entries(mixed, shards=3, folder=storage.locate("s3://bucket/out")) == expected


@pytest.mark.parametrize("unit", ["🙂 some words\r\n", "x", "\u0301\u0316"])
def test_a_huge_document_is_signed_in_little_memory(unit, tmp_path):
    text = " " + unit * (2_000_000 // len(unit))
    writer = SignatureWriter(DedupKeys(), tmp_path / "signatures")
    tracemalloc.start()
    writer.add([text])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    writer.commit()
    assert peak < 12_000_000


@pytest.mark.parametrize(
    "comment", ["# {}", "// {}", "-- {}", "/*\n * {}\n */", '"""{}"""', "<?php\n/* {} */"]
)
def test_a_shared_licence_header_does_not_make_programs_duplicates(comment):
    rng = random.Random(0)
    header = comment.format(f"Copyright 2020 A. {' '.join(words(400, rng))} under the License.")
    first, second = (" ".join(words(20, rng)) for _ in range(2))
    texts = [f"{header}\n{body}" for body in (first, second, "", first)]
    assert similarity(texts[0], texts[1]) > 0.85
    texts.append(f"# SPDX-License-Identifier: MIT\n{second}")
    assert removed(texts) == {3: 0, 4: 1}


def test_what_follows_a_licence_in_a_header_is_compared():
    rng = random.Random(0)
    lines = ["# Copyright A\n# {}\n", "// Copyright A\n#define {}\n#define LICENSE 1\n"]
    body = " ".join(words(20, rng))
    assert not removed([line.format(" ".join(words(50, rng))) + body for line in lines * 2])
