"""Write the fuzzer's seed inputs to a folder. Each begins with the mode byte of reader.py."""

import argparse
import collections
import io
import pickle
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save


def objects() -> Iterator[object]:
    base, marked = torch.arange(4.0), torch.nn.Parameter(torch.ones(4))
    marked.note, loop = "a", [1]
    loop.append({"loop": loop})
    tagged = base.clone()
    tagged.note = 1
    yield {"a": base, "b": base, "c": base.view(2, 2).T, "d": base[1:3], "e": base[0].expand(3)}
    yield [marked, tagged, base.untyped_storage()[:0]]
    yield torch.ones(2, dtype=torch.cfloat).conj()
    yield torch.ones(8, dtype=torch.uint16)
    yield [torch.Size([1]), torch.device("cpu", 0), torch.half]
    yield [np.eye(2, dtype=">i2").T, np.float32(1), np.complex64(1), np.array([None, "a"])]
    yield [np.ones((2, 1, 2)).swapaxes(0, 1), np.array(["a"])]
    yield {1: (None, True, -(2**70), 0.5, 1j), "é": {b"a", frozenset({2})}, (): bytearray(b"a")}
    yield [loop, collections.OrderedDict(a=1), collections.deque([1]), argparse.Namespace(a=base)]
    yield torch.nn.Linear(4, 1, bias=False)


def files() -> Iterator[tuple[int, bytes]]:
    for value in objects():
        for protocol in (0, 2, 4, 5):
            yield 0, pickle.dumps(value, protocol)
        for protocol, zipped in ((2, False), (2, True), (5, False), (5, True)):
            file = io.BytesIO()
            torch.save(value, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
            yield 0, file.getvalue()
            if zipped:
                archive, packed = zipfile.ZipFile(file), io.BytesIO()
                yield from ((mode, archive.read("archive/data.pkl")) for mode in (1, 2))
                with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as again:
                    for name in archive.namelist():
                        again.writestr(name, archive.read(name))
                yield 0, packed.getvalue()
    np.save(file := io.BytesIO(), np.array([None]))
    yield 0, file.getvalue()
    yield 0, save({"a": torch.ones(2), "b": torch.ones(0, 2, dtype=torch.int8)}, {"format": "pt"})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for number, (mode, content) in enumerate(files()):
        (folder / f"seed-{number}").write_bytes(bytes([mode]) + content)
