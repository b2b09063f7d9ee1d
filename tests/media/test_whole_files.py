"""Audio segments, truncated files, images with over 8 bits, and archives that expand."""

import gzip
import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pretrainer.core.errors import BadRecord, UserError
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.io import limits
from pretrainer.data.media.index import media_index
from pretrainer.media import images

from pictures import encoded
from support import write_jsonl

soundfile = pytest.importorskip("soundfile")
audio = pytest.importorskip("pretrainer.media.audio")
SAMPLES = np.random.default_rng(0).uniform(-0.5, 0.5, 30_400).astype(np.float32)  # 1.9 seconds


def index_media(path, layout):
    return media_index(locate(Corpus(path=path), "data.train", layout), layout)


@pytest.mark.parametrize(
    ("fields", "part"),
    [
        ({"offset": 0, "duration": 1}, slice(0, 16_000)),
        ({"offset": 1, "duration": 1}, slice(16_000, None)),
        ({"start": 0.5, "end": 1.5}, slice(8_000, 24_000)),
        ({"duration": 1.9}, slice(None)),
        ({"start": 100, "end": 101.9}, slice(None)),  # the file is already the segment
    ],
)
def test_offset_and_duration_fields_select_an_audio_segment(fields, part):
    soundfile.write("a.wav", SAMPLES, 16_000, "FLOAT")
    path = write_jsonl("a.jsonl", [{"audio_filepath": "a.wav", "text": "words", **fields}])
    np.testing.assert_array_equal(
        audio.decode(index_media(path, "transcribed").data(0), 60)[0], SAMPLES[part]
    )


@pytest.mark.parametrize("file_format", ["MP3", "OGG"])
def test_truncated_compressed_audio_is_refused(file_format):
    soundfile.write(file := io.BytesIO(), SAMPLES, 16_000, format=file_format)
    whole = file.getvalue()
    assert len(audio.decode(whole, 60)[0]) == len(SAMPLES)
    with pytest.raises(BadRecord, match="cut short"):
        audio.decode(whole[: len(whole) * 3 // 4], 60)


@pytest.mark.parametrize(
    ("values", "file_format", "expected"),
    [
        (np.float32([0, 0.5, 1]), "TIFF", [0, 128, 255]),
        (np.float32([0, 0.5, 1.01]), "TIFF", [0, 128, 255]),
        (np.uint16([0, 25_700, 32_896]), "PPM", [0, 100, 128]),
        (np.float32([0, 100, 255]), "TIFF", None),
        (np.float32([-1, 0, 1]), "TIFF", None),
        (np.uint16([0, 2000, 4095]), "PNG", None),
    ],
)
def test_an_image_with_over_8_bits_is_scaled_by_its_dtype_or_refused(values, file_format, expected):
    data = encoded(Image.fromarray(values[None]), file_format)
    if expected:
        assert np.asarray(images.decode(data))[0].tolist() == expected
    else:
        with pytest.raises(BadRecord, match="scale is unclear"):
            images.decode(data)


def test_a_compressed_tar_may_not_expand_without_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**16)
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        (entry := tarfile.TarInfo("a.png")).size = len(data := encoded(Image.new("L", (8, 8))))
        archive.addfile(entry, io.BytesIO(data))
    Path("a.tar.gz").write_bytes(gzip.compress(file.getvalue() + bytes(2**24)))
    with pytest.raises(UserError, match="unpacks to over 200 times"):
        index_media("a.tar.gz", "images")


def test_class_folders_may_contain_the_split_folders():
    for number, name in enumerate(("cat/train", "cat/test", "dog/train", "dog/test")):
        Path("c", name).mkdir(parents=True)
        Image.new("L", (8, 8), number).save(f"c/{name}/0.png")
    files = locate(Corpus(path="c", split="train"), "data.train", "labelled_images")
    assert [label for _, label, _ in media_index(files, "labelled_images").rows()] == [
        "cat",
        "dog",
    ]
