"""Hostile and damaged files end in a clear error or an inert call, and nothing is run.

The payloads are harmless: importing `tripwire`, or calling `os.mkdir`, leaves a folder behind.
"""

import gzip
import io
import pickle
import struct
import sys
import tarfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save

from pretrainer.conversion.file_info import read_file_info
from pretrainer.pickles import limits
from pretrainer.pickles.byte_sources import Memory

from pickled import (
    Inert,
    archive,
    converted,
    inspected,
    ops,
    saved,
    storage,
    unreadable,
    unzipped,
    view,
    zipped,
)

MKDIR = b"cos\nmkdir\n" + ops(("tripped",)) + b"R"
CODE, UNKNOWN = "would run code if unpickled", "unknown classes, kept inert"


@pytest.fixture(autouse=True)
def tripwire(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "tripwire.py").write_text("import os\nos.mkdir('tripped')\nclass Trap: pass\n")
    monkeypatch.syspath_prepend(folder)
    yield
    assert "tripwire" not in sys.modules and not Path("tripped").exists()


@pytest.mark.parametrize("opcodes", [MKDIR, b"ctripwire\nTrap\n"])
def test_the_payloads_do_run_under_torch_load(opcodes):
    torch.load(io.BytesIO(archive(opcodes)), weights_only=False)
    Path("tripped").rmdir()
    sys.modules.pop("tripwire", None)


BY_MEMO = ops("tripwire") + b"q\x050" + ops("decoy") + b"\x940" + ops("Trap") + b"q\x010"
NAMES = {
    "unknown": (b"ctripwire\nTrap\n)R", "tripwire.Trap", UNKNOWN),
    "known code": (MKDIR, "os.mkdir", CODE),
    "Python 2's spelling": (b"c__builtin__\neval\n" + ops(("1",)) + b"R", "__builtin__.eval", CODE),
    "dotted": (b"ctorch\nserialization.os.mkdir\n)R", "torch.serialization.os.mkdir", CODE),
    "dotted like a trusted one": (
        b"ctorch\n_utils._rebuild_tensor_v2\n)R",
        "torch._utils._rebuild_tensor_v2",
        UNKNOWN,
    ),
    "a resolver": (b"cpkgutil\nresolve_name\n)R", "pkgutil.resolve_name", CODE),
    "through the memo": (BY_MEMO + b"h\x05h\x01\x93)R", "tripwire.Trap", UNKNOWN),
    "INST": (b"(K\x01itripwire\nTrap\n", "tripwire.Trap", UNKNOWN),
    "OBJ": (b"(ctripwire\nTrap\nK\x01o", "tripwire.Trap", UNKNOWN),
    "NEWOBJ_EX": (b"ctripwire\nTrap\n)" + ops({"a": 1}) + b"\x92", "tripwire.Trap", UNKNOWN),
    "EXT": (b"\x82\x07)R", "<extension>.7", UNKNOWN),
}


@pytest.mark.parametrize("case", NAMES)
def test_any_other_name_is_listed_as_spelled_and_kept_inert(case):
    opcodes, name, verdict = NAMES[case]
    for content in (archive(opcodes), b"\x80\x04" + opcodes + b"."):
        file = inspected(content)
        assert (file["imports"], file["verdict"], file["imports_complete"]) == (
            [name],
            verdict,
            True,
        )
        assert converted(content)[0].name == name


def test_an_inert_call_keeps_its_arguments_and_state():
    opcodes = b"ctripwire\nTrap\n)R" + ops((1,)) + b"R" + ops({"a": 2}) + b"bK\x03aK\x04K\x05s"
    assert converted(archive(opcodes))[0] == Inert(
        Inert("tripwire.Trap"), [1], {"a": 2}, {4: 5}, [3]
    )


def test_a_call_that_the_result_drops_is_still_found_even_in_a_nested_loader():
    assert inspected(archive(MKDIR + b"0N"))["verdict"] == CODE
    nested = b"ctorch.storage\n_load_from_bytes\n" + ops((MKDIR + b".",)) + b"R0N"
    unreadable(archive(nested))
    file = inspected(archive(nested))
    assert file["code"] == ["os.mkdir"] and not file["imports_complete"]


def test_trusted_names_in_unusual_uses_are_not_plain():
    made = b"ctorch\nFloatStorage\n)R"
    assert inspected(archive(made))["verdict"] == UNKNOWN
    loader = b"}Vappend\nctorch.storage\n_load_from_bytes\nsb" + ops(MKDIR + b".") + b"a"
    assert inspected(archive(made + loader))["code"] == ["torch.storage._load_from_bytes"]


def test_a_pickle_that_only_a_lenient_loader_takes_is_not_passed_over():
    for name, start in {"a.dat": b"I+1\n", "ggml.bin": b"GGUF\0\0\0\0\0I+1\n"}.items():
        assert read_file_info(name, Memory(start + MKDIR + b".")).verdict == "unreadable"
    assert read_file_info("ggml.bin", Memory(b"GGUF" + bytes(9))).format == "other"
    assert read_file_info("pytorch_model.bin", Memory(b"GGUF" + bytes(9))).verdict == "unreadable"
    header = b"{'descr': 'object', 'fortran_order': False, 'shape': ()}\n"
    content = b"\x93NUMPY\x01\0" + struct.pack("<H", len(header)) + header + MKDIR + b"."
    assert read_file_info("a.npy", Memory(content)).verdict == "code"


def test_state_never_alters_a_tensor():
    state = ops({"data": 1, "shape": (9,), "__class__": "tripwire.Trap"})
    opcodes = b"ctorch._utils\n_rebuild_parameter_with_state\n(" + view() + b"\x88}" + state + b"tR"
    assert converted(archive(opcodes))[0].tolist() == [0, 1, 2, 3]


def test_an_object_array_never_takes_its_bytes_for_pointers():
    content = pickle.dumps(np.arange(2), 3).replace(b"i8", b"O8")
    actual, _, tensors = converted(content)
    assert isinstance(actual, Inert) and not tensors


def from_type(rebuild):
    return (
        b"ctorch._tensor\n_rebuild_from_type_v2\n("
        + rebuild
        + b"ctorch\nTensor\n"
        + ops(("tripped",))
        + b"}tR"
    )


ARRAY = pickle.dumps(np.arange(2), 3)[2:-1]
BAD_PICKLES = {
    # Type confusion
    "BUILD on a tensor": (view() + ops({"a": 1}) + b"b", "alters the result of torch._utils"),
    "SETITEM on a tensor": (view() + b"K\x00K\x09s", "alters the result"),
    "APPEND on a storage": (view(of=storage() + b"Na"), "alters the result of a storage"),
    "BUILD on a name": (b"ctorch\nTensor\n}b", "not a new object"),
    "SETITEM on a list": (b"]K\x00Ns", "not a dictionary"),
    "a list for a storage": (view(of=b"]"), "arguments that it does not take"),
    "a tensor for a storage": (view(of=view()), "arguments that it does not take"),
    "text for a shape": (view(shape=("4",)), "arguments that it does not take"),
    "too few arguments": (b"ctorch._utils\n_rebuild_tensor_v2\n)R", "arguments"),
    "a call through a wrapper": (from_type(b"cos\nmkdir\n"), "'os.mkdir' to build its tensor"),
    "a call of a tensor": (view() + b")R", "calls a plain value"),
    "another codec": (b"c_codecs\nencode\n" + ops(("a", "tripwire")) + b"R", "codec 'tripwire'"),
    "a computed name": (MKDIR + ops("x") + b"\x93", "computes the name"),
    "an unknown storage": (view(of=storage(kind="Trap")), "unknown kind 'torch.TrapStorage'"),
    "a foreign persistent id": (ops("elsewhere") + b"Q", "outside itself"),
    "a key set twice": (b"}(" + (ops("w") + view()) * 2 + b"u", "sets the key 'w' twice"),
    # The stream of opcodes
    "an unknown opcode": (b"\xff", "0xff, is no opcode"),
    "an empty stack": (b"R", "empty stack"),
    "a value under a mark": (b"N(\x85", "empty stack"),
    "no mark": (b"Nt", "has not opened"),
    "values left over": (b"NN", "unfinished"),
    "a missing memo key": (b"h\x09", "has not stored"),
    "a later protocol": (b"\x80\x06N", "protocol 6"),
    "an octal integer": (b"I010\n", "where an integer belongs"),
    "an opcode across frames": (b"\x95" + struct.pack("<Q", 2) + ops("abc"), "end of its frame"),
    "an outside buffer": (b"\x97", "saved apart"),
    # Exhaustion
    "a huge memo index": (b"Nr\xff\xff\xff\xff", "memo index"),
    "a huge length": (b"\x8e" + struct.pack("<Q", 2**62), "cut short"),
    "a huge frame": (b"\x95" + struct.pack("<Q", 2**62) + b"N", "cut short"),
    "a huge integer": (b"\x8b" + struct.pack("<i", 2**20) + b"\x01" * 2**20, "an integer of over"),
    "a huge decimal": (b"L" + b"9" * 2**20 + b"\n", "an integer of over"),
    "a huge bytearray": (b"cbuiltins\nbytearray\n" + ops((2**40,)) + b"R", "arguments"),
    "deep nesting": (b"N" + b"\x85" * 200_000, "over 100 deep"),
    "a deep key": (b"}N" + b"\x85" * 200_000 + b"Ns", "over 100 deep"),
    "a shared text": (ops("x" * 2**20) + b"q\x000](" + b"h\x00" * 999 + b"e", "would grow"),
    "a repeated copy": (
        b"c_codecs\nencode\nq\x00"
        + ops(("x" * 2**20, "latin1"))
        + b"q\x01R"
        + b"0h\x00h\x01R" * 999,
        "would grow",
    ),
    "a long name": (b"c" + b"a" * 2000 + b"\nb\n", "a name of over"),
    # Geometry
    "a negative size": (view(shape=(-1,)), "negative or overflows"),
    "a negative stride": (view(3, strides=(-1,)), "negative or overflows"),
    "a negative count": (view(of=storage(-4)), "negative or overflows"),
    "an overflowing shape": (view(0, (2**40, 2**40, 0), (0, 0, 0)), "shape that overflows"),
    "too few strides": (view(0, (2, 2), (1,)), "does not match its strides"),
    "many dimensions": (view(0, (1,) * 99, (1,) * 99), "over 32 dimensions"),
    "an offset out of bounds": (view(1), "overruns its storage"),
    "a stride out of bounds": (view(strides=(2,)), "overruns its storage"),
    "a huge view of stride 0": (view(0, (2**20, 2**20), (0, 0)), "tensors would grow"),
    "a short storage": (view(of=storage(5)), "has 16 bytes, not 20"),
    "an absent storage": (view(of=storage(key="../1")), "storage '../1' is missing"),
    "a short array": (ARRAY.replace(b"K\x02\x85", b"K\x03\x85"), "overruns its storage"),
    "a long array": (ARRAY.replace(b"K\x02\x85", b"K\x01\x85"), "more bytes than its shape"),
}


@pytest.mark.parametrize("case", BAD_PICKLES)
def test_a_bad_pickle_is_refused_with_its_reason(case):
    opcodes, reason = BAD_PICKLES[case]
    assert reason in unreadable(archive(opcodes))


def test_the_number_of_opcodes_and_of_imports_is_capped(monkeypatch):
    packed = zipped(unzipped(archive(b"(" + b"}" * 10**6 + b"l")), zipfile.ZIP_DEFLATED)
    assert f"over {10_000 + 16 * len(packed):,} opcodes" in unreadable(packed)
    monkeypatch.setattr(limits, "MAX_OPCODES", 1000)
    monkeypatch.setattr(limits, "MAX_IMPORTS", 10)
    assert "over 1,000 opcodes" in unreadable(archive(b"N" + b"N0" * 500))
    names = b"".join(b"ca\nb%d\n0" % number for number in range(11))
    assert "over 10 names" in unreadable(archive(names + b"N"))


def test_cycles_and_exponential_sharing_become_references():
    loop = []
    loop.append({"again": loop})
    assert converted(saved({"loop": loop}))[0] == {"loop": [{"again": {"$ref": "loop"}}]}
    doubled = b"N" + b"2\x86" * 80
    for opcodes in (doubled, b"}" + doubled + b"Ns"):
        Path("file.pt").write_bytes(archive(opcodes))
        tree = read_file_info("file.pt", Memory(archive(opcodes))).pickled.tree
        assert 0 < str(tree.value).count("$ref") <= 80


@pytest.mark.parametrize("form", ["zip", "stream", "bare"])
def test_truncation_at_each_byte(form):
    value = {"w": torch.ones(2), "a": np.ones(1)}
    content = pickle.dumps(value, 4) if form == "bare" else saved(value, form == "stream")
    verdicts = [
        read_file_info("a.pt", Memory(content[:n])).verdict for n in range(len(content) + 1)
    ]
    assert verdicts == ["unreadable"] * len(content) + ["plain"]
    assert "cut short" in unreadable(content[:-3])


def test_a_broken_pickle_reports_what_a_loader_would_run_before_the_break():
    file = inspected(archive(MKDIR + b"\xffctripwire\nTrap\n"))
    assert (file["verdict"], file["imports"], file["imports_complete"]) == (
        CODE,
        ["os.mkdir"],
        False,
    )


def test_data_after_the_end_is_refused_and_inspected():
    for content in (archive(b"N." + MKDIR), b"\x80\x02N." + MKDIR + b".", saved(1, True) + MKDIR):
        assert "follow the end" in unreadable(content)
        assert inspected(content)["code"] == ["os.mkdir"]


def test_a_stream_whose_storages_are_not_as_listed_is_refused():
    content = saved(torch.ones(2), stream=True)
    assert "another length" in unreadable(content[:-16] + struct.pack("<Q", 1) + content[-8:])
    unlisted = content[: content.rindex(b"\x80\x02]")] + b"\x80\x02]."
    assert "not those that it uses" in unreadable(unlisted)


GOOD = archive(view())
CENTRAL = GOOD.index(b"PK\x01\x02")


def patched(at, new, content=GOOD):
    return content[:at] + new + content[at + len(new) :]


def doubled(name):
    with warnings.catch_warnings(action="ignore"):
        return zipped([*unzipped(GOOD).items(), (name, MKDIR + b".")])


def bomb(stated):
    entries = unzipped(archive(view(of=storage(stated // 4)))) | {"root/data/0": bytes(2**22)}
    content, size = zipped(entries, zipfile.ZIP_DEFLATED), struct.pack("<I", stated)
    return content.replace(struct.pack("<I", 2**22), size)


BAD_ZIPS = {
    "another local name": (lambda: patched(35, b"DATA"), "two headers"),
    "another local size": (lambda: patched(18, b"\x01"), "two headers"),
    "another local method": (lambda: patched(8, b"\x08"), "two headers"),
    "the flag for encryption": (lambda: patched(CENTRAL + 8, b"\x01"), "odd flags"),
    "the flag for patches": (lambda: patched(CENTRAL + 8, b"\x20"), "odd flags"),
    "a changed pickle": (lambda: GOOD.replace(b"cpu", b"gpu"), "fails its checksum"),
    "a changed tensor": (lambda: GOOD.replace(b"\x80?", b"\x81?"), "'root/data/0' fails its"),
    "a changed byte that no tensor uses": (
        lambda: archive(view(0, (1,))).replace(b"\x80?", b"\x81?"),
        "fails its checksum",
    ),
    "a duplicate entry": (lambda: doubled("root/data.pkl"), "twice"),
    "a duplicate in capitals": (lambda: doubled("root/DATA.pkl"), "twice"),
    "a second folder": (lambda: doubled("other/data.pkl"), "outside its one folder"),
    "overlapping entries": (lambda: patched(CENTRAL + 20, b"\xff\0\0\0\xff"), "overlaps"),
    "an archive before it": (lambda: archive(MKDIR) + GOOD, "not where it says"),
    "bytes before it": (lambda: b"#!/bin/sh\n" + GOOD, "neither a pickle nor safetensors"),
    "a pickle before it": (lambda: b"\x80\x02" + MKDIR + b"." + GOOD, "follow the end"),
    "bytes after it": (lambda: GOOD + b"x", "bytes follow its end"),
    "a deflate bomb": (lambda: bomb(2**31), "would unpack to over"),
    "a deflate bomb that understates": (lambda: bomb(16), "does not unpack to its stated size"),
    "another method": (lambda: zipped(unzipped(GOOD), zipfile.ZIP_BZIP2), "neither stored"),
}


@pytest.mark.parametrize("case", BAD_ZIPS)
def test_a_bad_archive_is_refused_with_its_reason(case):
    make, reason = BAD_ZIPS[case]
    assert reason in unreadable(make())


@pytest.mark.parametrize("name", ["weights", "notes.txt", "model.safetensors", "config.json"])
def test_the_content_decides_and_not_the_name(name):
    for content in (archive(MKDIR), b"cos\nmkdir\n(S'tripped'\ntR."):
        assert read_file_info(name, Memory(content)).verdict == "code"
    assert converted(GOOD, name)[0].tolist() == [0, 1, 2, 3]


def test_prose_and_data_are_not_taken_for_pickles():
    texts = [b"cat\ndog\n.\n", b"No.", b"(a) first", b"I1\n.", b"{}", b"Version 2\n", b"", b"x^2"]
    texts.append(b"(c) 2023 Acme\nAll rights reserved.\nor later\n")
    assert read_file_info("._a.pt", Memory(b"\0\x05\x16\x07")).format == "other"
    assert {read_file_info("a.pt.dvc", Memory(text)).format for text in texts} == {"other"}
    lengths = (save({"a" * n: torch.ones(1)}) for n in range(580, 600))
    like_a_pickle = next(x for x in lengths if x.startswith(b"\x80\x02"))
    assert inspected(like_a_pickle)["format"] == "safetensors"


def test_a_file_that_is_both_safetensors_and_a_pickle_is_a_pickle():
    header = b'{"__metadata__":{"a":"cos"}}'.ljust(0x4D55)
    content = struct.pack("<Q", len(header)) + header[:71] + b"cos\nmkdir\n(S'tripped'\ntR."
    assert read_file_info("model.safetensors", Memory(content)).verdict == "code"


@pytest.mark.parametrize("entry", ["extra.pkl", "data/9", "readme"])
def test_an_extra_pickle_in_an_archive_is_refused_and_inspected(entry):
    content = archive(view(), **{entry: MKDIR + b"."})
    assert f"'root/{entry}' is a pickle" in unreadable(content)
    assert inspected(content)["code"] == ["os.mkdir"]


def test_a_pickle_cannot_hide_under_the_name_of_a_small_record():
    assert inspected(archive(view(), version=MKDIR + b"."))["verdict"] == CODE


def test_a_git_lfs_pointer_is_refused_with_the_fix():
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
    assert "Git LFS pointer" in (message := unreadable(pointer)) and "git lfs pull" in message


def tarred():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("pickle"))
    return file.getvalue()


def scripted():
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), file)
    return file.getvalue()


UNSUPPORTED = {
    "a sparse tensor": lambda: saved(torch.eye(2).to_sparse()),
    "a quantized tensor": lambda: saved(
        torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8)
    ),
    "a meta tensor": lambda: saved(torch.ones(2, device="meta")),
    "TorchScript": scripted,
    "a tar archive": tarred,
    "a 7z archive": lambda: b"7z\xbc\xaf\x27\x1c" + bytes(30),
    "a compressed pickle": lambda: gzip.compress(GOOD),
    "Unpack it": lambda: zipped({"model.pt": GOOD}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_is_not_supported_is_refused_by_name(name):
    assert name in unreadable(UNSUPPORTED[name]())


def test_damaged_safetensors_are_never_called_clean():
    content = save({"a": torch.ones(2), "b": torch.ones(2)})
    assert "cut short" in unreadable(content[:-1], "model.safetensors")
    assert "follow its last tensor" in unreadable(content + MKDIR)
    assert "overlaps" in unreadable(content.replace(b"[8,16]", b"[4,12]"))
    assert "header is damaged" in unreadable(content.replace(b'"b"', b'"a"'))
