"""Every way to store a corpus of images or audio gives the same rows."""

import csv
import io
import json
import os
import tarfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.media.index import media_index

from pictures import encoded, media_corpus, picture, recording
from support import command, refused, shared, succeed, train, train_args, write_jsonl

IMAGES = [picture(number, np.random.default_rng(number)) for number in (0, 4, 8)]
FILES = {f"{number}.png": encoded(image) for number, (image, _, _) in enumerate(IMAGES)}
LABELLED = [(colour, image.tobytes()) for image, colour, _ in IMAGES]
CAPTIONS = ['a "red" square, again', "綠色 ring", "a blue bar"]
CAPTIONED = [(text, pixels) for text, (_, pixels) in zip(CAPTIONS, LABELLED, strict=True)]


def read(path, layout, **reading):
    index = media_index(locate(Corpus(path=str(path), **reading), "data.train", layout), layout)
    return [(annotation, index.data(item)) for item, annotation, _ in index.rows()]


@pytest.fixture
def folder():
    Path("set").mkdir()
    for name, data in FILES.items():
        Path("set", name).write_bytes(data)
    return Path("set")


def write_table(path, rows, encoding="utf-8", **style):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **style).writerows(rows)
    return path


def test_image_lists_are_read_with_and_without_a_header(folder):
    rows = list(zip(CAPTIONS, FILES, strict=True))
    (folder / "plain.tsv").write_text("\n".join(map("\t".join, rows)), encoding="utf-8")
    from_here = [(text, f"set\\{name}") for text, name in rows]
    Path("lists").mkdir()
    tables = [
        folder / "plain.tsv",
        write_table(folder / "turned.csv", [row[::-1] for row in rows]),
        write_table(
            folder / "a.csv",
            [["Emoji", ""], [" Text", "File Name"], *rows],
            "utf-16",
            delimiter=";",
        ),
        write_table("lists/b.csv", [["caption", "file_name"], *from_here], "utf-8-sig"),
        write_jsonl("set/c.jsonl", [{"id": 1, "image": name, "caption": x} for x, name in rows]),
    ]
    for table in tables:
        assert read(table, "captioned_images") == CAPTIONED
        assert read(table, "images") == [("", pixels) for _, pixels in CAPTIONED]
    (folder / "paths.txt").write_text("\n".join(FILES))
    assert len(read(folder / "paths.txt", "images")) == 3


def test_folders_with_caption_files_metadata_or_class_subfolders_are_read(folder):
    for text, name in zip(CAPTIONS, FILES, strict=True):
        (folder / name).with_suffix(".txt").write_text(f"{text}\n", encoding="utf-8")
    assert read(folder, "captioned_images") == CAPTIONED
    write_table(
        folder / "metadata.csv", [["file_name", "label"], ["1.png", "green"], ["2.png", "blue"]]
    )
    assert read(folder, "labelled_images") == LABELLED[1:]
    assert "skipped 1: not listed" in command("prepare", "objective=vit", "data.train=set").err
    for (colour, _), data in zip(LABELLED, FILES.values(), strict=True):
        Path("classes", colour).mkdir(parents=True)
        Path("classes", colour, "ONE.PNG").write_bytes(data)
    assert read("classes", "labelled_images") == sorted(LABELLED)


@pytest.mark.integration
def test_parquet_keeps_its_class_names_and_their_order():
    names = ["red", "unused", "green", "blue"]
    cells = [{"bytes": data, "path": None} for data in FILES.values()]
    table = pyarrow.table({"image": cells, "label": [0, 2, 3], "captions": [CAPTIONS] * 3})
    metadata = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(metadata)})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert read("a.parquet", "labelled_images") == LABELLED
    assert len(read("a.parquet", "captioned_images")) == 9
    assert read("a.parquet", "captioned_images", text_field="label") == LABELLED
    train("a.parquet", "run", "objective=vit", "train.steps=1")
    assert list(json.loads(Path("run/model/config.json").read_text())["label2id"]) == names


def tar(path, members):
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(f"../v1.0/{name}")).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return Path(path).read_bytes()


def test_webdataset_shards_are_read():
    members = {}
    for number, (name, data) in enumerate(FILES.items()):
        metadata = {"txt": CAPTIONS[number], "json": json.dumps({"label": LABELLED[number][0]})}
        members |= {name: data} | {f"{number}.{key}": x.encode() for key, x in metadata.items()}
    tar("part-0.tar.gz", members)
    assert read("part-*.tar.gz", "captioned_images") == CAPTIONED
    assert read(".", "labelled_images") == LABELLED
    Path("preview.png").write_bytes(FILES["0.png"])
    assert "lies beside loose files" in refused("prepare", "objective=beit", "data.train=.")


def test_no_part_of_a_tar_is_lost_silently():
    whole = tar("whole.tar", FILES)
    Path("twice.tar").write_bytes(2 * whole)
    assert len(read("twice.tar", "images")) == 6
    second = 512 + -(-len(FILES["0.png"]) // 512) * 512
    damaged = whole[:second] + b"x" * 200 + whole[second + 200 :]
    for content in (whole[:900], whole[:second], whole[: second + 99], damaged):
        Path("cut.tar").write_bytes(content)
        assert "cut short" in refused("prepare", "objective=beit", "data.train=cut.tar")
    tar("two.tar", {"a.png": FILES["0.png"], "a.mask.png": FILES["1.png"]})
    assert "its second image" in refused("prepare", "objective=beit", "data.train=two.tar")
    assert read("two.tar", "images", media_field="png") == [("", LABELLED[0][1])]


def test_a_remote_folder_is_labelled_by_its_metadata_file():
    files = FILES | {"metadata.csv": b"file_name,label\n0.png,red\n1.png,green\n2.png,blue\n"}
    fsspec.filesystem("memory").pipe({f"/remote-set/{name}": x for name, x in files.items()})
    assert read("memory://remote-set", "labelled_images") == LABELLED


def test_held_out_files_are_left_out_with_their_copies(folder):
    (folder / "red").mkdir()
    (folder / "red/3.png").write_bytes(FILES["0.png"])
    rows = [[name, label] for name, (label, _) in zip(FILES, LABELLED, strict=True)]
    write_table(folder / "metadata.csv", [["file_name", "label"], *rows, ["red/3.png", "red"]])
    log = command("prepare", "objective=vit", "data.train=set", "data.valid=set/red").err
    assert "skipped 1: of another split" in log and "skipped 1: copy of a validation" in log


def test_an_audio_array_with_an_invalid_sample_rate_is_refused():
    sounds = [{"array": [0, 1] * 500, "sampling_rate": sample_rate} for sample_rate in (8000, 0)]
    write_jsonl("a.jsonl", [{"audio": sound, "text": "hum"} for sound in sounds])
    assert "line 2: expected the audio" in refused("prepare", "objective=s2t", "data.train=a.jsonl")


def test_librispeech_folders_are_read():
    (chapter := Path("LibriSpeech/dev/19/198")).mkdir(parents=True)
    Path("LibriSpeech/SPEAKERS.TXT").write_text("; no transcript\n")
    for number in range(2):
        samples = recording(np.random.default_rng(number))[0]
        soundfile.write(chapter / f"19-198-{number}.flac", samples, 16000)
    (chapter / "19-198.trans.txt").write_text("19-198-0 IT'S LOW\n19-198-1 HIGH\n")
    rows = read("LibriSpeech", "transcribed")
    assert (
        rows[1] == ("high", (chapter / "19-198-1.flac").read_bytes()) and rows[0][0] == "it's low"
    )


@pytest.mark.integration
@pytest.mark.parametrize(
    ("objective", "name", "records"),
    [("beit", "images/photos", 40), ("s2t", "speech/sentences", 13)],
)
def test_real_files_are_prepared(objective, name, records):
    args = ["image_tokenizer.steps=2"] if objective == "beit" else []
    result = succeed(
        "prepare", f"objective={objective}", f"data.train={shared('data/' + name)}", *args
    )
    assert (result["records"], result["skipped"]) == (records, 0)


def test_bad_rows_are_named_or_counted(folder):
    (folder / "cut.png").write_bytes(FILES["0.png"][:200])
    (folder / "huge.ppm").write_bytes(b"P5 9000 9000 255 ")
    good = "".join(f"{n}\t{n}.png\n" for n in range(3))
    faults = {"gone.png": "there is no file", "cut.png": "damaged", "huge.ppm": "80,000,000 pixels"}
    args = ["prepare", "objective=vit", "data.train=set/list.tsv"]
    for name, problem in faults.items():
        (folder / "list.tsv").write_text(f"{good}1\t{name}\n")
        message = refused(*args)
        assert message.startswith(f"set/list.tsv, line 4 ({name}): ") and problem in message
    (folder / "list.tsv").write_text(
        good + "".join(f"1\t{name}\n" for name in faults) + "\t1.png\n"
    )
    reasons = succeed(*args, "data.on_error=skip")["train"][0]["skipped_reasons"]
    assert reasons == {"missing": 1, "corrupt": 1, "too large": 1, "no label": 1}
    (folder / "gone.png").write_bytes(FILES["1.png"])
    assert succeed(*args, "data.on_error=skip")["records"] == 4


def test_a_path_that_may_mean_two_files_is_refused(folder):
    Path("0.png").write_bytes(FILES["1.png"])
    (folder / "list.txt").write_text("0.png\n")
    assert "may be set/0.png or" in refused("prepare", "objective=beit", "data.train=set/list.txt")


def test_a_resume_notices_a_changed_image_but_not_a_touched_one():
    corpus, args = media_corpus("labelled_images", 12), ["objective=vit", "train.steps=4"]
    train(corpus, "run", *args, "train.stop_at=1")
    os.utime(first := corpus.with_suffix("") / "0.png", (1, 1))
    assert train(corpus, "run", *args, "train.stop_at=2")["resumed_from"] == 1
    first.write_bytes(FILES["2.png"])
    assert "has changed since" in refused(*train_args(corpus, "run", *args))
