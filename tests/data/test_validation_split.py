"""Neither the model nor a tokenizer is trained on validation data."""

import random
from pathlib import Path

import pytest

from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess import validation_split
from pretrainer.data.preprocess.assign_splits import assign_splits, open_reader
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.load_config import load_config

from pictures import media_corpus
from support import corpus_for, refused, stories, write_jsonl


def write(name, lines):
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return name


def split_corpus(path, layout="documents"):
    corpus_files = locate(Corpus(path=path), "data.train", layout)
    corpus_files.holds_out = True
    parts = [], []
    for held_out, _, record in assign_splits(
        open_reader(corpus_files, layout), corpus_files, layout
    ):
        parts[held_out].append(record if layout == "documents" else record.text)
    return parts


def inputs_of(*args):
    return prepare_data(load_config(None, ["tokenizer.vocab_size=320", *args]))


def documents(dataset):
    return {tuple(dataset.texts[number]) for number in range(len(dataset.texts))}


@pytest.mark.parametrize("layout", ["documents", "pairs", "labelled"])
def test_duplicates_land_in_the_same_split(layout):
    form = {"documents": "{1}", "pairs": "{1}\tand back", "labelled": "{0}\t{1}"}[layout]
    lines = [form.format(n % 2, text) for n, text in enumerate(stories(601) * 3)]
    trained, held_out = split_corpus(write("a.txt", lines), layout)
    assert len(trained) + len(held_out) == 1803 and 15 <= len(held_out) <= 75
    assert not set(trained) & set(held_out)


def test_a_records_split_depends_on_neither_its_position_nor_the_other_files():
    lines = stories(2000)
    whole = split_corpus(write("whole.txt", lines))[1]
    random.Random(0).shuffle(lines)
    halves = (
        split_corpus(write("a.txt", lines[:1000]))[1]
        + split_corpus(write("b.txt", lines[1000:]))[1]
    )
    assert sorted(whole) == sorted(halves)


def test_a_tiny_corpus_and_a_single_book_still_validate():
    assert list(map(len, split_corpus(write("a.txt", stories(8))))) == [7, 1]
    book = " ".join(stories(3000))
    (start,), (end,) = split_corpus(write("book.txt", [book]))
    assert start + end == book and len(end) < len(book) / 8


@pytest.mark.parametrize("objective", ["lm", "bert", "mt", "cls", "sft", "dpo", "classifier"])
def test_copies_of_the_validation_data_are_left_out_and_counted(objective):
    path = corpus_for("cls" if objective == "classifier" else objective)
    lines = list(dict.fromkeys(path.read_text().splitlines()))
    train, valid = write(path.name, lines), write(f"valid{path.suffix}", lines[:10])
    args = [f"objective={objective}", f"data.train={train}"]
    summary = inputs_of(*args, f"data.valid={valid}").train[0].summary()
    assert summary["skipped_reasons"] == {"copy of a validation or test record": 10}
    assert summary["records"] == len(lines) - 10
    assert "in the validation data too" in refused("prepare", *args, f"data.valid={train}")


@pytest.mark.parametrize("objective", ["lm", "mt", "classifier"])
def test_the_tokenizer_does_not_see_the_held_out_records(objective):
    form = {"lm": "{1}", "mt": "{1}\tsame", "classifier": "{0}\t{1}"}[objective]
    path = write("a.txt", [form.format(n % 2, f"common word{n}") for n in range(300)])
    args = ["tokenizer.kind=space", "tokenizer.vocab_size=1000", f"objective={objective}"]
    inputs = inputs_of(f"data.train={path}", *args)
    unseen = [n for n in range(300) if f"word{n}" not in inputs.processor.tokenizer.vocabulary]
    assert len(unseen) == len(inputs.train[0].held_out) > 0


def test_no_corpus_holds_out_a_document_that_another_trains_on(monkeypatch):
    monkeypatch.setattr(validation_split, "HALVE_SHARE_FROM", 2**16)
    lines = stories(3000)
    train = f"data.train=[{write('small.txt', lines[:500])}, {write('large.txt', lines)}]"
    small, large = inputs_of(train).train
    held_out = documents(small.held_out) | documents(large.held_out)
    assert held_out and not held_out & (documents(small.main) | documents(large.main))
    assert len(small.held_out) < len(split_corpus("small.txt")[1])


def test_copies_of_validation_images_are_left_out():
    listing = media_corpus("labelled_images", 12)
    valid = write("valid.tsv", listing.read_text().splitlines()[:3])
    (part,) = inputs_of("objective=vit", f"data.train={listing}", f"data.valid={valid}").train
    assert part.main.items.tolist() == list(range(3, 12)) and part.summary()["skipped"] == 3


@pytest.mark.integration
def test_the_image_tokenizer_does_not_see_the_held_out_images(monkeypatch):
    from pretrainer.data.media.index import MediaIndex

    seen, image = set(), MediaIndex.image

    def recording_image(self, item, min_size=None):
        if min_size:  # only VQGAN training passes a size
            seen.add(int(item))
        return image(self, item, min_size)

    monkeypatch.setattr(MediaIndex, "image", recording_image)
    small = ["image_tokenizer={steps: 1, width: 32, vocab_size: 8}"]
    (part,) = inputs_of("objective=beit", f"data.train={media_corpus('images', 11)}", *small).train
    assert len(part.held_out) and seen == set(part.main.items.tolist())


@pytest.mark.parametrize("with_blank_line", ["train", "valid"])
def test_a_stray_blank_line_does_not_hide_duplicates(with_blank_line):
    files = {"train": stories(100), "valid": stories(10)}
    files[with_blank_line].insert(5, "")
    inputs = inputs_of(*(f"data.{key}={write(f'{key}.txt', x)}" for key, x in files.items()))
    trained = "".join(
        inputs.processor.tokenizer.decode(ids) for ids in documents(inputs.datasets[0])
    )
    assert [text in trained for text in stories(100)] == [False] * 10 + [True] * 90


def test_test_records_in_a_combined_file_are_not_trained_on():
    Path("c").mkdir()
    for name, part in {"trainset": slice(60), "testset": slice(60, 70), "all": slice(70)}.items():
        write(f"c/{name}.txt", stories(70)[part])
    assert inputs_of("data.train=c").train[0].summary()["records"] == 120


def test_records_that_are_marked_for_validation_are_validated_on():
    rows = [{"text": text, "is_valid": number < 7} for number, text in enumerate(stories(60))]
    inputs = inputs_of(f"data.train={write_jsonl('a.jsonl', rows)}")
    assert [len(x) for x in (*inputs.datasets, inputs.train[0].held_out, inputs.valid[0].main)] == [
        53,
        0,
        7,
    ]
