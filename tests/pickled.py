"""Helpers for the tests of pickled files: building such files, and reading a conversion back."""

import base64
import io
import json
import pickle
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from support import command, refused, succeed


@dataclass
class Inert:
    """A pickled call to an unknown class or function, which was recorded instead of run."""

    name: object
    args: list = field(default_factory=list)
    state: object = None
    entries: object = None
    items: object = None
    keywords: object = None


def decode(tree, tensors):
    """Decode a conversion's JSON as docs/guides/pickles.md describes, without Pretrainer's code."""

    def inner(x):
        return decode(x, tensors)

    if isinstance(tree, list):
        return [inner(x) for x in tree]
    if not isinstance(tree, dict):
        return tree
    tag, content = next(iter(tree.items()), ("", None))
    if tag == "$tensor":
        tensor, dtype = tensors[content], getattr(torch, tree["dtype"])
        tensor = tensor if tensor.dtype == dtype else tensor.view(dtype).reshape(tree["shape"])
        return tensor.numpy() if tree.get("kind") == "ndarray" else tensor
    if tag == "$object":
        return Inert(inner(content), **{k: inner(x) for k, x in tree.items() if k != tag})
    readers = {
        "$tuple": lambda: tuple(inner(content)),
        "$set": lambda: set(inner(content)),
        "$frozenset": lambda: frozenset(inner(content)),
        "$dict": lambda: dict(inner(content)),
        "$bytes": lambda: base64.b64decode(content),
        "$bytearray": lambda: bytearray(base64.b64decode(content)),
        "$float": lambda: float(content),
        "$complex": lambda: complex(*inner(content)),
        "$device": lambda: torch.device(content),
        "$name": lambda: tree,
        "$ref": lambda: tree,
    }
    return readers.get(tag, lambda: {k: inner(x) for k, x in tree.items() if k != "$state"})()


def read_back(folder, stem):
    """Return a converted file's object, its JSON and its tensors."""
    metadata = json.loads(Path(folder, f"{stem}.json").read_text())
    path = Path(folder, f"{stem}.safetensors")
    tensors = load_file(path) if path.exists() else {}
    return decode(metadata["value"], tensors), metadata, tensors


def converted(content, name="file.pt"):
    """Convert a file with this content, and return what `read_back` gives for the result."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        Path(folder, name).write_bytes(content)
        succeed("convert", Path(folder, name), Path(folder, "out"))
        return read_back(Path(folder, "out"), Path(name).stem)


def inspected(content, name="file.pt"):
    """Write `content` to a file, and return that file's entry in `inspect --json`."""
    Path(name).write_bytes(content)
    result = command("inspect", name, "--json")
    file = json.loads(result.out)["files"][name]
    assert result.status == (2 if file["error"] else 0)
    return file


def unreadable(content, name="file.pt"):
    """Check that `inspect` and `convert` refuse a file and leave no output. Return the error."""
    file = inspected(content, name)
    assert file["error"] and file["verdict"] in ("unreadable", "would run code if unpickled")
    before = set(Path().iterdir())
    message = refused("convert", name, "new/out")
    assert message.startswith(f"{name}: ")
    assert not list(Path("new").glob("*")) and set(Path().iterdir()) - before <= {Path("new")}
    return message


def saved(value, stream=False, protocol=2):
    file = io.BytesIO()
    torch.save(value, file, pickle_protocol=protocol, _use_new_zipfile_serialization=not stream)
    return file.getvalue()


def zipped(entries, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in entries.items() if isinstance(entries, dict) else entries:
            archive.writestr(name, content)
    return file.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def ops(value):
    """Return the opcodes that push a plain value, without the memo."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 3)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]


def storage(count=4, kind="Float", key="0", device="cpu"):
    """Return the opcodes that push a storage's persistent id, as `torch.save` writes them."""
    name = f"ctorch\n{kind}Storage\n".encode()
    return b"(" + ops("storage") + name + ops(key) + ops(device) + ops(count) + b"tQ"


def view(offset=0, shape=(4,), strides=(1,), of=None):
    """Return the opcodes that build a tensor as a view of the storage `of`."""
    rest = ops(offset) + ops(shape) + ops(strides) + b"\x89}"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + (of or storage()) + rest + b"tR"


def archive(opcodes, **more):
    """Return a zip checkpoint whose storage 0 holds the floats 0, 1, 2 and 3."""
    entries = {"data.pkl": b"\x80\x02" + opcodes + b".", "version": b"3\n"}
    entries |= {"data/0": np.arange(4, dtype="<f4").tobytes(), **more}
    return zipped({f"root/{name}": x for name, x in entries.items() if x is not None})


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def assert_equal(actual, expected):
    """Assert that two nested values are equal in type, in order and bit for bit."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        is_same = bits(actual) == bits(expected)  # pytest would take minutes to diff these bytes
        assert is_same, f"{actual} != {expected}"
    elif isinstance(expected, np.ndarray):
        native = expected.astype(expected.dtype.newbyteorder("="))
        assert (actual.dtype, actual.shape) == (native.dtype, native.shape)
        assert actual.tobytes() == native.tobytes()
    elif isinstance(expected, dict):
        assert_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert isinstance(actual, list) == isinstance(expected, list) and len(actual) == len(
            expected
        )
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(expected, set | frozenset):
        assert type(actual) is type(expected) and actual == expected
    else:
        expected = expected.item() if isinstance(expected, np.generic) else expected
        assert type(actual) is type(expected) and repr(actual) == repr(expected)
