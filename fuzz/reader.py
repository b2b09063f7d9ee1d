"""Fuzz the pickle reader. CONTRIBUTING.md has the command.

An input's first byte says whether the rest is a whole file, or the pickle inside an otherwise valid
zip archive. The second mode is needed because few mutations of a whole archive pass its checksums.
"""

import io
import json
import resource
import sys
import zipfile
from contextlib import suppress

import atheris
import numpy  # noqa: F401  (the reader loads it late, which must not count as a file's import)
import safetensors

with atheris.instrument_imports(include=["pretrainer"]):
    from pretrainer.conversion.file_info import read_file_info
    from pretrainer.conversion.safetensors import file_bytes
    from pretrainer.pickles.byte_sources import Memory
    from pretrainer.pickles.limits import Unreadable

ADDRESS_SPACE = 2 * 2**30
MAX_COPIED = 2**20  # a view of stride 0 may rightly be far larger than its file
FORBIDDEN = {"import", "exec", "compile", "pickle.find_class", "os.system", "subprocess.Popen"}
events: list[tuple[str, object]] = []


def archive(pickled: bytes, byteorder: bytes) -> bytes:
    storages = {f"data/{number}": bytes(range(16)) for number in range(2)}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        for name, content in {"data.pkl": pickled, "byteorder": byteorder, **storages}.items():
            zipped.writestr(zipfile.ZipInfo(f"root/{name}"), content)
    return file.getvalue()


def read(content: bytes) -> None:
    info = read_file_info("file.pt", Memory(content))
    assert info.verdict != "plain" or not info.error
    tree = info.pickled.tree if info.pickled else None
    if tree and sum(tensor.size for tensor in tree.tensors.values()) <= MAX_COPIED:
        json.dumps(tree.value, allow_nan=False)
        with suppress(Unreadable):
            stored = dict(safetensors.deserialize(b"".join(file_bytes(tree.tensors))))
            assert stored.keys() == tree.tensors.keys()
    info.verify()


def try_input(data: bytes) -> None:
    mode, content = data[0] % 3 if data else 0, data[1:]
    content = archive(content, (b"little", b"big")[mode - 1]) if mode else content
    events.clear()
    read(content)
    assert not events, events


def record_forbidden(event: str, args: tuple[object, ...]) -> None:
    if event in FORBIDDEN:
        events.append((event, args[0]))


if __name__ == "__main__":
    "".encode("raw-unicode-escape")  # loads the one codec that Python has not loaded yet
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    sys.addaudithook(record_forbidden)
    atheris.Setup(sys.argv, try_input)
    atheris.Fuzz()
